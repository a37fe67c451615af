"""The segmenter: which tensors go through memory, and which share a kernel.

A tensor that is *cut* is stored by one kernel, and read by later ones as an input. One pass over
the whole graph makes the cuts that are plain from its shape; in particular, resize propagation
copies a tensor once for each way in which it is read, and k stacked rotations read their input in
3^k ways. That leaves parts of bounded depth, and `slabs` bounds their breadth. Each is offered to
the scheduler, and cut again where that declines, so the time taken is near linear in the graph. A
delegated operation is cut off on both sides, and becomes a library call between the kernels.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

import networkx as nx

from fuser.errors import InternalError
from fuser.ir import (
    Copy,
    Delegated,
    Fusion,
    Gather,
    Layout,
    Pad,
    Reduce,
    TensorView,
    ancestors,
    clone_tensor,
    producers,
    replace_operand,
)
from fuser.ops.resizes import CAT_OF_SOME, MAX_PIECES
from fuser.ops.strides import View, view_behind
from fuser.scheduler.algebra.automatic import use_integer_sums
from fuser.scheduler.automatic import MAX_COPIES, Declined, schedule
from fuser.scheduler.delegation import LibraryCall, plan_calls
from fuser.scheduler.inline import MaxPosCalculator
from fuser.scheduler.reductions import divide_long_reductions, narrow_accumulators
from fuser.scheduler.size_classes import choose_size_classes
from fuser.scheduler.slabs import find_slabs
from fuser.stages import report
from fuser.symbolic import ZERO, Op
from fuser.target import Target

Step = MaxPosCalculator | LibraryCall  # the first is a scheduled kernel
Tables = Mapping[TensorView, View]  # where in memory the sources of gathers are found

MUCH_WORK = 1 << 18  # values to reduce, beside which a second launch costs nothing
LONG_ROW = 64
MAX_TRANSFORMS = 48  # on a route: each tensor along it repeats all that follow
MAX_DEPTH = 1000  # ops in a row: NVRTC's time grows faster than a kernel's length


@dataclass
class Segments:
    steps: list[Step] = field(default_factory=list)  # in launch order
    cuts: dict[str, str] = field(default_factory=dict)  # the reason for each, by name
    temporaries: list[TensorView] = field(default_factory=list)  # the cuts that are not outputs
    rewrites: list[str] = field(default_factory=list)  # what the algebra did

    @property
    def kernels(self) -> list[MaxPosCalculator]:
        return [step for step in self.steps if isinstance(step, MaxPosCalculator)]


def partition(fusion: Fusion, target: Target, algebra: bool = True) -> Segments:
    """Cut `fusion` into kernels and schedule them. Tensors in memory are known by their names."""
    segments = Segments()
    names = {tv.name for tv in fusion.outputs}

    def store(whole: Fusion, cuts: dict[TensorView, str]) -> None:
        outputs = set(whole.outputs)
        for tv, reason in cuts.items():
            if tv not in outputs:
                while tv.name in names:  # another part has its own copy
                    tv.name += "_again"
                names.add(tv.name)
                tv.layout = tv.layout or Layout.dense(tv.shape, range(tv.ndim))
                segments.temporaries.append(tv)
            segments.cuts[tv.name] = reason
        report("segment", {tv.name: reason for tv, reason in cuts.items()}, _explain_cuts)

    def cut(whole: Fusion, cuts: dict[TensorView, str]) -> list[Fusion | TensorView]:
        store(whole, cuts)
        return _split(whole, cuts, tables)[::-1]

    choose_size_classes(fusion, target)
    if algebra:
        segments.rewrites = use_integer_sums(fusion, target.vector_bytes if target.simt else None)
    if target.simt:
        narrow_accumulators(fusion)
    report("algebra", fusion)
    calls = plan_calls(fusion)
    tables = _find_tables(fusion)
    pending = cut(fusion, _choose_cuts(fusion, tables))
    while pending:
        part = pending.pop()
        if isinstance(part, TensorView):
            segments.steps.append(calls[part])
            continue
        if len(slabs := find_slabs(part)) > 1:
            ends = dict.fromkeys(itertools.chain(*slabs[:-1]), "its part is too large for a kernel")
            store(part, ends)
            for outputs in reversed(slabs):
                for tv in outputs:
                    ends.pop(tv, None)
                pending.append(_extract(part, outputs, ends))
            continue
        try:
            if not (cuts := divide_long_reductions(part, target)):
                calc = _schedule_a_copy(report("part", part), target)
                segments.steps.append(calc)
                report("schedule", calc.model.fusion, context=calc)
        except Declined as declined:
            report("decline", declined.cuts, _explain_cuts)
            tvs = {name: tv for tv in part.tvs for name in (tv.name, f"{tv.name}_value")}
            named = {tvs[name]: reason for name, reason in declined.cuts.items()}
            if not (cuts := {} if declined.apart else _cuts_that_divide(part, named)):
                segments.cuts.update(declined.cuts)
                if not (rest := [tv for tv in part.outputs if tv not in named]):
                    raise InternalError(f"one op alone is declined: {declined}\n{part}") from None
                pending += (_extract(part, outputs, ()) for outputs in (list(named), rest))
        if cuts:
            pending += cut(part, cuts)
    return segments


def _cuts_that_divide(part: Fusion, named: dict[TensorView, str]) -> dict[TensorView, str]:
    """A cut at an output that nothing reads changes nothing, so its operands take its place."""
    consumers = part.consumers()
    if any(consumers[tv] for tv in named):
        return named
    return {
        x: f"{tv.name} reads it, and {reason}"
        for tv, reason in named.items()
        for x in producers(tv)
        if x.definition
    }


def _schedule_a_copy(part: Fusion, target: Target) -> MaxPosCalculator:
    try:
        return schedule(_extract(part, part.outputs, ()), target)
    except Declined:
        return schedule(_extract(part, part.outputs, ()), target, modest=True)


def _split(
    fusion: Fusion, cuts: Collection[TensorView], tables: Tables
) -> list[Fusion | TensorView]:
    """The parts between `cuts`, and the delegated tensors, in an order in which they can run."""
    # A part's stage is the longest chain of cuts before it.
    stage: dict[TensorView, int] = {}
    for tv in fusion.tvs:
        stage[tv] = max((stage[x] + (x in cuts) for x in producers(tv)), default=0)
    by_stage: dict[int, list[TensorView]] = defaultdict(list)
    for tv in dict.fromkeys((*fusion.outputs, *cuts)):
        if ZERO not in tv.shape:
            by_stage[stage[tv]].append(tv)

    parts: list[Fusion | TensorView] = []
    writer: dict[TensorView, int] = {}
    for _, stored in sorted(by_stage.items()):
        # Library calls go first, so that a kernel may then overwrite what they read.
        parts += (tv for tv in stored if isinstance(tv.definition, Delegated))
        stored = [tv for tv in stored if not isinstance(tv.definition, Delegated)]
        for outputs in _sharers(stored, cuts, writer):
            writer.update(dict.fromkeys(outputs, len(parts)))
            parts.append(_extract(fusion, outputs, cuts, tables))
    return parts


def _sharers(
    stored: list[TensorView], cuts: Collection[TensorView], writer: Mapping[TensorView, int]
) -> list[list[TensorView]]:
    """Tensors of a stage share a kernel if they read one input, or what one kernel wrote."""
    sets, own = nx.utils.UnionFind(), set(stored)
    source: dict[TensorView, Hashable] = {}  # one of the things in memory that a tensor reads
    for tv in ancestors(stored, cuts):
        if tv not in own and (tv in cuts or not tv.definition):
            source[tv] = writer.get(tv, tv)
        elif read := [source[x] for x in producers(tv) if x in source]:
            sets.union(*read)
            source[tv] = read[0]
    groups = defaultdict(list)
    for tv in stored:
        groups[sets[source.get(tv, tv)]].append(tv)
    return list(groups.values())


def _find_tables(fusion: Fusion) -> Tables:
    """A gather reads through strides, so `x[i, j]` needs no copy of the flattened `x`."""
    tables = {}
    for expr in fusion.exprs:
        if isinstance(expr, Gather):
            view = view_behind(fusion, table := expr.producers[0])
            tables[table] = view if view.offset is ZERO else View.whole(table)
    return tables


def _as_input(fusion: Fusion, table: TensorView, view: View) -> TensorView:
    """A tensor of the shape of `table`, in the memory of the one that it views."""
    assert view.source.layout
    axes = [x.clone() for x in table.axes]
    window = TensorView(view.source.name, table.dtype, axes, axes)
    order = sorted(range(table.ndim), key=lambda at: -abs(fusion.sizes.estimate(view.strides[at])))
    window.layout = Layout(tuple(order), view.strides, view.source.layout.alignment)
    return window


def _choose_cuts(fusion: Fusion, tables: Tables) -> dict[TensorView, str]:
    """Count, consumers first, the distinct routes by which stored tensors read each tensor."""
    tvs = fusion.tvs
    free: set[TensorView] = set()  # views and casts of inputs: reading them again costs nothing
    for tv in tvs:
        moves = isinstance(tv.definition, Copy) or getattr(tv.definition, "op", None) is Op.CAST
        if tv.definition is None or (moves and free.issuperset(producers(tv))):
            free.add(tv)

    numbers: dict[Hashable, int] = {}  # routes are numbered, so that long ones stay small

    def number(*route: Hashable) -> int:
        return numbers.setdefault(route, len(numbers))

    routes: dict[TensorView, set[int]] = defaultdict(set)
    lengths: dict[TensorView, int] = defaultdict(int)  # the transforms on the longest of them
    depths: dict[TensorView, int] = defaultdict(int)  # and the ops
    for tv in fusion.outputs:
        routes[tv].add(number(tv.shape))
    cuts: dict[TensorView, str] = {}
    read = {x for tv in tvs for x in producers(tv)}
    gathered = {view.source for view in tables.values()}
    delegated = [tv.definition for tv in tvs if isinstance(tv.definition, Delegated)]
    handed_over = {tv: expr.name for expr in delegated for tv in expr.producers}
    summaries = _summaries(fusion)
    for tv in reversed(tvs):
        if isinstance(tv.definition, Delegated):
            cuts[tv] = f"the delegated {tv.definition.name} writes it"
        elif tv.definition and tv in handed_over:
            cuts[tv] = f"the delegated {handed_over[tv]} reads it"
        elif tv.definition and tv.definition.name == "segment_set" and tv in read:
            cuts[tv] = "segment_set asks for it"
        elif tv.definition and tv.definition.name == CAT_OF_SOME:
            cuts[tv] = f"it joins some of a cat's pieces, of which there are over {MAX_PIECES}"
        elif tv.definition and tv in gathered:
            cuts[tv] = "a gather reads it by value, which only memory allows"
        elif tv in summaries:
            cuts[tv] = "it sums up long rows, which the one block that reduces it would do alone"
        elif isinstance(tv.definition, Reduce):
            # Most routes differ only along its broadcasts; the scheduler counts the others.
            routes[tv] = {number(tv)}
        elif tv not in free and len(routes[tv]) > MAX_COPIES:
            cuts[tv] = (
                f"it is read in {len(routes[tv])} ways, over the budget of {MAX_COPIES} copies"
            )
        elif lengths[tv] > MAX_TRANSFORMS and tv.definition and not isinstance(tv.definition, Pad):
            cuts[tv] = f"it is read through over {MAX_TRANSFORMS} splits, merges and resizes"
        elif depths[tv] >= MAX_DEPTH and tv not in free and not isinstance(tv.definition, Pad):
            cuts[tv] = f"{MAX_DEPTH} ops in a row follow it"
        if tv in cuts:
            routes[tv], lengths[tv], depths[tv] = {number(tv)}, 0, 0
        movement, length = _movement(tv), lengths[tv] + len(tv.root_to_logical)
        for producer in producers(tv):
            lengths[producer] = max(lengths[producer], length)
            depths[producer] = max(depths[producer], depths[tv] + 1)
            routes[producer] |= {number(x, movement) if movement else x for x in routes[tv]}
    return dict(reversed(cuts.items()))


def _summaries(fusion: Fusion) -> set[TensorView]:
    """Results of long reductions that are reduced again to one value, as losses are to a mean."""

    def count(tv: TensorView) -> int:
        return math.prod(map(fusion.sizes.typical, tv.shape))

    work: dict[TensorView, int] = {}  # the most values that any reduction behind a tensor reads
    found = set()
    for tv in fusion.tvs:
        work[tv] = max((work[x] for x in producers(tv)), default=0)
        if isinstance(tv.definition, Reduce):
            for operand in producers(tv):
                is_long = work[operand] >= max(MUCH_WORK, LONG_ROW * count(operand))
                if is_long and count(tv) == 1 < count(operand):
                    found.add(operand)
                work[tv] = max(work[tv], count(operand))
    return found


def _movement(tv: TensorView) -> Hashable:
    """How the definition of `tv` moves elements, or None if it keeps them in place."""
    unpaired = (
        (tv.definition.removed, tv.definition.added)
        if isinstance(tv.definition, Copy)
        else ((), ())
    )
    if tv.root == tv.logical and not any(unpaired):
        return None
    kept = tuple(tv.root.index(x) if x in tv.root else x.extent for x in tv.logical)
    return unpaired, kept, tuple(t.key for t in tv.root_to_logical)


def _extract(
    fusion: Fusion,
    outputs: list[TensorView],
    cuts: Collection[TensorView],
    tables: Tables | None = None,
) -> Fusion:
    """A fusion of its own that computes `outputs` from inputs and earlier cuts."""
    part, stored = Fusion(fusion.sizes), set(outputs)
    twins: dict[TensorView, TensorView] = {}
    for tv in ancestors(outputs, cuts):
        if tv in stored or (tv.definition and tv not in cuts):
            twin = clone_tensor(tv, tv.name)
            if isinstance(tv.definition, Gather) and tables:
                table = tv.definition.producers[0]
                if table in tables and table not in cuts and table.definition:
                    part.inputs.append(window := _as_input(fusion, table, tables[table]))
                    replace_operand(twin, table, window)
            for producer in producers(tv):
                replace_operand(twin, producer, twins[producer])
        else:
            axes = [x.clone() for x in tv.axes]
            part.inputs.append(twin := TensorView(tv.name, tv.dtype, axes, axes))
        twin.layout = tv.layout if tv in stored or twin.definition is None else None
        twins[tv] = twin
    part.outputs = [twins[tv] for tv in outputs]
    read = set(ancestors(part.outputs))
    part.inputs = [x for x in part.inputs if x in read]
    return part


def explain(segments: Segments) -> str:
    """The kernels with their schedules, the library calls, the rewrites, and why each cut is."""
    lines, numbers = [], itertools.count()
    for step in segments.steps:
        if isinstance(step, LibraryCall):
            lines.append(str(step))
            continue
        number, part = next(numbers), step.model.fusion
        reads = (
            ", ".join({x.name: x for x in part.inputs if isinstance(x, TensorView)}) or "nothing"
        )
        lines.append(f"kernel {number} reads {reads} and writes, by these loops:")
        for tv in part.outputs:
            loops = (f"{x.extent} {x.parallel.name}" for x in tv.loop if not x.is_broadcast)
            lines.append(
                f"  {tv.name} {tv.dtype.name}{list(tv.shape)}: {' x '.join(loops) or 'none'}"
            )
        for tv in part.tvs:
            if reduced := [f"{x.extent} {x.parallel.name}" for x in tv.loop if x.is_reduction]:
                lines.append(f"  {tv.name} reduces {' x '.join(reduced)}")
    lines += segments.rewrites
    lines += [_explain_cuts(segments.cuts)] if segments.cuts else []
    return "\n".join(lines) or "no kernels: every output is empty"


def _explain_cuts(cuts: Mapping[str, str]) -> str:
    return "\n".join(f"cut at {name}, because {why}" for name, why in cuts.items()) or "no cuts"
