"""What shares a kernel with a scan, and scans in several kernels.

A kernel's scans all go one way along one axis, and its reductions along that axis too. A scan
never spans blocks. One with too few rows to keep the machine busy is divided into chunks: a first
kernel finds their totals, a second scans those, and the third starts each chunk from there.
"""

from __future__ import annotations

from collections.abc import Hashable

from fuser.idmodel import IdModel, ValGraph
from fuser.ir import (
    Copy,
    Fusion,
    IterDomain,
    IterType,
    Layout,
    Reduce,
    Scan,
    TensorView,
    ancestors,
    cast_of,
    define,
    descendants,
    is_state,
    producers,
    replace_operand,
    split,
    tensor_like,
    typical_count,
)
from fuser.scheduler.heuristics.analysis import Cut, NestFacts, analyze, describe_reduction
from fuser.scheduler.heuristics.axes import SHORT_AXIS, volume
from fuser.scheduler.heuristics.cpu import scans as cpu
from fuser.scheduler.heuristics.gpu import scans as gpu
from fuser.scheduler.heuristics.tiling import transposed_inputs
from fuser.scheduler.segmenter.parts import extract
from fuser.symbolic import DataType, const
from fuser.symbolic.combiners import nothing_like, running_type
from fuser.target import Target
from fuser.transforms.contractions import find_contraction
from fuser.transforms.online.rewrite import member
from fuser.transforms.rfactor import rfactor


def isolate_scans(part: Fusion, target: Target) -> Cut | None:
    """Why `part` cannot be one kernel with its last scan, if that is plain from the graph."""
    if not (scans := [x for x in part.exprs if isinstance(x, Scan)]):
        return None
    last, tvs, sizes = scans[-1], part.tvs, part.sizes
    graph, name = IdModel(part, allow_self_mapping=True).exact, scans[-1].output.name
    later = set(descendants([last.output], tvs))
    outputs = [tv for tv in part.outputs if tv in later]
    odd = [tv for tv in tvs if not _goes_along(tv, last, part, graph, target)]
    if not later.isdisjoint(odd):
        return Cut({last.output: "its results are then reduced in another order"})
    if max(typical_count(tv, sizes) for tv in later) > 2 * typical_count(last.output, sizes):
        return Cut({last.output: "its readers would scan it again and again"})
    if tied := set(odd).intersection(ancestors(outputs)):
        reason = f"it needs other loops than the scan {name}"
        # What joins their results, as a deviation does three, takes fewer kernels to store.
        terms, counts = last.producers[0], [typical_count(tv, sizes) for tv in tied]
        is_joined = tied <= set(ancestors([terms])) and typical_count(terms, sizes) <= max(counts)
        return Cut({terms: reason} if is_joined else {tv: reason for tv in odd if tv in tied})
    reason = "it comes from a scan, which needs other loops than the rest"
    return Cut(dict.fromkeys(outputs, reason), apart=True) if odd else None


def _goes_along(tv: TensorView, scan: Scan, part: Fusion, graph: ValGraph, target: Target) -> bool:
    def way(x: Scan) -> Hashable:
        return graph.group(x.output.logical[x.axis]), x.is_reversed, x.chunk

    if isinstance(tv.definition, Scan):
        return way(tv.definition) == way(scan)
    if not isinstance(tv.definition, Reduce):
        return True
    reduced = [graph.group(x) for x in tv.logical if x.is_reduction]
    if scan.chunk or reduced != [graph.group(scan.output.logical[scan.axis])]:
        return False
    rows = describe_reduction(tv, graph, part.sizes, target.simt)
    is_row = rows.is_inner or volume(rows.reduced) <= SHORT_AXIS
    return is_row and not (rows.is_dot or find_contraction(tv, part.sizes))


def divide_scans(part: Fusion, target: Target) -> dict[TensorView, str]:
    """Part scans from transposes, or divide those that need more blocks. Returns where to cut."""
    scans = [x for x in part.exprs if isinstance(x, Scan)]
    if not scans or scans[0].chunk or any(isinstance(x, Reduce) for x in part.exprs):
        return {}
    facts = analyze(extract(part, part.outputs), target.simt)
    nest, *others = (x for x in facts.nests if x.scans)
    if not all(len(x.row) == 1 for x in (nest, *others)):
        return {}
    if cuts := _at_transposes(part, nest, facts.graph, target):
        return cuts
    chunk = (gpu if target.simt else cpu).chunk_for(nest, target)
    for expr in scans if chunk else ():
        reason = f"{expr.output.name} has few rows, so it is scanned in chunks of {chunk}"
        cuts |= dict.fromkeys(_divide(expr, chunk, target), reason)
    return cuts


def _at_transposes(
    part: Fusion, nest: NestFacts, graph: ValGraph, target: Target
) -> dict[TensorView, str]:
    """A scan cannot go by a transpose's square tiles. `nest` is that of a copy of `part`."""
    *outer, last = nest.axes
    across = (nest.inputs[at] for x in outer for at in transposed_inputs(x, last))
    turned = set(across).intersection(nest.large)
    if not turned or volume(nest.axes) < target.parallel_work:
        return {}
    twin = nest.scans[0].output
    tv = next(x for x in part.tvs if isinstance(x.definition, Scan) and x.name == twin.name)
    innermost = [x for x in twin.axes if not x.is_broadcast][-1]
    if graph.mapped(innermost, last.id) and not turned.isdisjoint(ancestors([twin])):
        (terms,) = producers(tv)
        copy = TensorView(f"{tv.name}_turned", tv.dtype, [x.clone() for x in tv.axes])
        replace_operand(tv, terms, define(Copy("set", copy, (terms,))))
        return {copy: f"it is transposed for the scan {tv.name}"}
    return {tv: "a transpose follows its scan"} if part.consumers()[tv] else {}


def _divide(expr: Scan, chunk: int, target: Target) -> tuple[TensorView, TensorView]:
    """Let `expr` start each chunk from the ones before. Returns the totals, and their scan."""
    tv, terms, dtype = expr.output, expr.producers[0], expr.tile_type(target.simt)
    steps = [DataType.Float] * terms.dtype.is_reduced + [dtype]
    for number, step in enumerate(steps):
        if terms.dtype is not step:
            terms = cast_of(terms, f"{tv.name}_terms{number}", step)
    root = [x.clone() for x in tv.logical]
    root[expr.axis] = along = IterDomain(root[expr.axis].extent, IterType.reduction)
    whole = TensorView(tv.name, dtype, root)
    define(Reduce(expr.name, whole, (terms,), expr.op, is_divided=True))
    whole.loop = [*whole.axes, *split(along, chunk).outputs]
    totals = rfactor(whole, [-1], f"{tv.name}_totals")
    if is_state(totals):
        totals = member(totals, 0, dtype)
    *kept, chunks = range(totals.ndim)
    totals.layout = Layout.dense(totals.shape, [*kept[: expr.axis], chunks, *kept[expr.axis :]])

    starts = tensor_like(totals, f"{tv.name}_starts")
    # A GPU scans rows fastest, however few they are.
    starts.layout = Layout.dense(starts.shape, [*kept, chunks]) if target.simt else totals.layout
    nothing = nothing_like(expr.op, const(0, running_type(expr.op, dtype)))
    define(Scan(expr.name, starts, (totals, nothing), expr.op, chunks, expr.is_reversed))
    expr.operands, expr.chunk = (*expr.operands, starts), chunk
    return totals, starts
