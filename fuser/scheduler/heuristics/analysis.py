"""analyze: what the heuristics know of a kernel before they choose.

Outputs with the same axes share a loop *nest*, and so read their common inputs once.

The *level* of an output's axis counts the reductions whose results are broadcast along it:

    y[i, j] = exp(x[i, j] - peak[i]) / total[i]        i has level 0, and j has level 2

Axes of level 0 are *independent*: any block can take any of their indices. The others are
*normalised*, and form a *row*. They must run inside the reductions' loops over i, or every block
would compute `peak` and `total` again. A scan's axis is a row too, as one block must go through it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, replace

from fuser.idmodel import IdModel, ValGraph, ValGroup
from fuser.ir import (
    Copy,
    Fusion,
    Gather,
    Iota,
    IterDomain,
    IterType,
    Merge,
    Reduce,
    Scan,
    Sizes,
    TensorView,
    ancestors,
    is_state,
    lineage,
    producers,
    typical_count,
)
from fuser.scheduler.caches import materialize_outputs
from fuser.scheduler.heuristics.axes import (
    MAX_UNROLL,
    SHORT_AXIS,
    Axis,
    Seams,
    Stride,
    Strides,
    carry_strides,
    dependents,
    find_seams,
    input_volumes,
    largest_input,
    output_strides,
    volume,
)
from fuser.scheduler.reshapes import cancel_reshapes
from fuser.symbolic import ONE, DataType, Op, const
from fuser.transforms.contractions import Contraction, Role, find_contraction

CHEAP = 8  # work is cheap beside this many times as much
BULK = 64  # a tensor is in the bulk if none has over this many times its elements
MANY_ROWS = 64  # enough to fill the lanes of several vectors
LARGE = 4  # and large if none in memory has this many times its bytes


@dataclass(frozen=True)
class Reduction:
    """A reduction's axes, in the order of its largest input's memory."""

    reduced: list[Axis]
    kept: list[Axis]
    is_inner: bool  # whether that memory runs along a reduced axis, so that lanes should too
    is_dot: bool  # whether it adds, in Int32, what is computed from bytes
    itemsize: int  # of that input
    block: int  # if each of its terms holds such a dot product, the length of that; or else 0
    is_state: bool  # whether it has several accumulators, which are costly to combine
    is_light: bool  # whether its terms are only loaded and cast

    @property
    def is_packed(self) -> bool:
        """Whether it is a dot product in which a byte's low and high nibbles take turns."""
        return self.is_dot and self.reduced[-1].seam == 1


@dataclass(frozen=True)
class NestFacts:
    """The outputs of one loop nest, and all that they are computed from."""

    outputs: list[TensorView]  # the first is the one that is tiled
    axes: list[Axis]  # the first output's concrete loops, in the order of its memory
    tvs: list[TensorView]  # producers first, so the last is an output
    inputs: list[TensorView]  # one for each of an axis's `input_strides`; see `read_along`
    bulk: list[TensorView]  # the tensors that most arithmetic is done on
    large: list[TensorView]  # the inputs and outputs that most traffic is for
    reductions: dict[TensorView, Reduction]
    normalizers: dict[TensorView, Reduction]  # those whose results are broadcast along some axis
    scans: list[Scan]
    row_level: int  # the axes of this level are tiled as the reductions are; there may be none
    row_limit: float  # the most elements that a row can have while the guards hold
    work: int  # the terms of the largest reduction, for each element of the output
    sizes: Sizes
    short_axis: int = SHORT_AXIS  # the longest that is unrolled, so that the next gets the lanes

    def roles(self, products: Collection[Contraction], graph: ValGraph) -> dict[Axis, set[Role]]:
        """What each axis is to the products that it varies along. A reshape may give it several."""
        groups, found = [graph.group(x.id) for x in self.axes], dict[Axis, set[Role]]()
        for role in (Role.batch, Role.m, Role.n):
            ids = [x for each in products for x in each.axes(role) if x.extent is not ONE]
            # Where a reshape was cancelled, the loops are the parts that it had merged.
            reached = dependents(graph, list(map(graph.group, lineage(ids))), groups).reached
            for axis in (x for x, group in zip(self.axes, groups) if group in reached):
                found.setdefault(axis, set()).add(role)
        return found

    @property
    def independent(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.level]

    @property
    def row(self) -> list[Axis]:
        return [axis for axis in self.axes if axis.level]

    @property
    def inner_reductions(self) -> list[Reduction]:
        return [each for each in self.reductions.values() if each.is_inner]

    @property
    def only_inner_reductions(self) -> bool:
        return all(each.is_inner for each in self.reductions.values())

    @property
    def has_rows(self) -> bool:
        """Whether lanes and threads go along what is reduced, and not along the results."""
        row_is_innermost = volume(self.row) > self.short_axis and self.axes[-1].level > 0
        return row_is_innermost or bool(self.inner_reductions)

    @property
    def scans_columns(self) -> bool:
        """Whether each lane or thread scans by itself."""
        return bool(self.scans and self.row) and not (self.has_rows or self.reductions)

    @property
    def has_dots(self) -> bool:
        return any(each.is_dot for each in self.inner_reductions)

    def large_strides(self, axis: Axis) -> list[Stride]:
        """The strides of the large inputs."""
        inputs = (tv for tv in self.large if tv.definition is None)
        return [axis.input_strides[self.inputs.index(tv)] for tv in inputs]


@dataclass(frozen=True)
class Facts:
    fusion: Fusion
    graph: ValGraph  # EXACT
    tvs: list[TensorView]  # parameters name these by their positions,
    reductions: list[TensorView]  # and these,
    nests: list[NestFacts]  # and these
    cuttable: set[TensorView]  # those that some operation reads
    simt: bool
    contractions: dict[TensorView, Contraction]
    ready: Collection[TensorView] = ()  # the products that `nests` take as given

    def before(self, products: Iterable[Contraction]) -> NestFacts:
        """The facts of a prologue: a nest that makes the rows of `products`."""
        first, *others = (tv for x in products for tv in x.rows)
        return _describe([first], others, self.graph, self.fusion.sizes, self.simt)

    def after(self, nest: NestFacts, products: Collection[TensorView]) -> NestFacts:
        """The facts of an epilogue: a nest that finds the results of `products` ready."""
        return _describe(nest.outputs, [], self.graph, self.fusion.sizes, self.simt, products)

    def joined(self, leader: NestFacts, *followers: NestFacts) -> NestFacts:
        """The facts of a nest that also computes the outputs of `followers`."""
        extra = [tv for nest in followers for tv in nest.outputs]
        if not extra:
            return leader
        return _describe(
            leader.outputs, extra, self.graph, self.fusion.sizes, self.simt, self.ready
        )


@dataclass(frozen=True)
class Cut:
    """One kernel would be slow. These tensors should be stored first, each for its reason."""

    reasons: dict[TensorView, str]
    apart: bool = False  # whether they are outputs already, and only need a kernel of their own


def analyze(fusion: Fusion, simt: bool = False) -> Facts:
    """First, stores get tensors of their own, and loops go over the axes that reshapes merged."""
    readers = fusion.consumers()
    # A state is stored as its members, so a cut there needs a reader of those.
    cuttable = {
        tv for tv, own in readers.items() if any(readers[x] or not is_state(tv) for x in own)
    }
    materialize_outputs(fusion)
    graph = IdModel(fusion, allow_self_mapping=True).exact
    # A reshape's split only tells the axes apart better, so it stays.
    cancel_reshapes(fusion, keep=lambda transform: not isinstance(transform, Merge), graph=graph)
    alike: dict[Hashable, list[TensorView]] = {}
    for tv in fusion.outputs:
        groups = distinct_groups(tv.loop, graph)
        alike.setdefault(tv if groups is None else groups, []).append(tv)
    nests = [_describe(outputs, [], graph, fusion.sizes, simt) for outputs in alike.values()]
    tvs = fusion.tvs
    reductions = [tv for tv in tvs if isinstance(tv.definition, Reduce)]
    found = {tv: x for tv in reductions if (x := find_contraction(tv, fusion.sizes))}
    return Facts(fusion, graph, tvs, reductions, nests, cuttable, simt, found)


def distinct_groups(ids: Iterable[IterDomain], graph: ValGraph) -> frozenset[ValGroup] | None:
    """The groups of the concrete `ids`, or None if two of them share one."""
    groups = [graph.group(x) for x in ids if not x.is_broadcast]
    return frozenset(groups) if len(set(groups)) == len(groups) else None


def _describe(
    outputs: list[TensorView],
    followers: list[TensorView],
    graph: ValGraph,
    sizes: Sizes,
    simt: bool,
    ready: Collection[TensorView] = (),
) -> NestFacts:
    tvs, reference = ancestors(outputs + followers, ready), outputs[0]
    seams = find_seams(tvs, graph)
    inputs, axes = read_along(reference.loop, tvs, graph, sizes, seams)
    axes = axes if simt else _with_followed(axes, tvs, graph, sizes)
    loops = [graph.group(axis.id) for axis in axes]
    reductions = {
        tv: describe_reduction(tv, graph, sizes, simt, seams, ready)
        for tv in tvs
        if isinstance(tv.definition, Reduce) and tv not in ready
    }
    domains = {tv: tv.axes if tv in ready else tv.logical for tv in tvs}
    counts = {tv: math.prod(sizes.typical(x.extent) for x in domains[tv]) for tv in tvs}
    work = max([1, *(counts[tv] // counts[reference] for tv in reductions)])
    # The loops that each result varies along. A cheap one raises no level: it is just recomputed.
    varies = {
        tv: dependents(graph, kept_groups(tv, graph), loops).reached
        for tv, each in reductions.items()
        if volume(each.reduced) * CHEAP > work
    }

    own = output_strides(reference, sizes) if reference.layout else {x.id: 0 for x in axes}
    levels = (sum(group not in along for along in varies.values()) for group in loops)
    axes = [replace(axis, stride=own[axis.id], level=level) for axis, level in zip(axes, levels)]
    axes.sort(key=lambda axis: -abs(own[axis.id]))
    if scans := [x for tv in tvs if isinstance(x := tv.definition, Scan)]:
        axes = _with_scanned_rows(axes, scans, graph)

    if axes and axes[-1].level:
        # Lanes or threads go along the row, and each would otherwise add up all its terms.
        for tv, along in varies.items():
            if graph.group(axes[-1].id) not in along and _reads_no_terms(reductions[tv]):
                reductions[tv] = replace(reductions[tv], is_inner=True)

    along_memory = [x for x in reductions.values() if x.is_inner]
    is_plain = along_memory and not (simt or scans or ready)
    if are_short := is_plain and all(map(_has_short_rows, along_memory)):
        reductions = {tv: replace(x, is_inner=False) for tv, x in reductions.items()}

    row_level = max([1, *(axis.level for axis in axes)])
    if inner := [tv for tv in varies if reductions[tv].is_inner]:
        # The largest reduction needs the lanes for its terms, so its results cannot have them.
        longest = max(map(counts.__getitem__, inner))
        varied = {x for tv in inner if counts[tv] == longest for x in varies[tv]}
        if any(axis.level == row_level and graph.group(axis.id) in varied for axis in axes):
            row_level += 1

    most = max(counts.values())
    bulk = [tv for tv in tvs if counts[tv] * BULK >= most]
    return NestFacts(
        outputs=outputs,
        axes=axes,
        tvs=tvs,
        inputs=inputs,
        bulk=bulk,
        large=_large(bulk, sizes),
        sizes=sizes,
        reductions=reductions,
        normalizers={tv: reductions[tv] for tv in varies if len(varies[tv]) < len(set(loops))},
        scans=scans,
        row_level=row_level,
        row_limit=math.prod(sizes.upper_bound(axis.id.extent) for axis in axes if axis.level),
        work=work,
        short_axis=MAX_UNROLL if are_short else SHORT_AXIS,
    )


def _with_scanned_rows(axes: list[Axis], scans: list[Scan], graph: ValGraph) -> list[Axis]:
    """Unrolling a scanned axis at its seams would upset its order. Its chunks are independent."""
    groups = [graph.group(x.output.logical[x.axis]) for x in scans]
    scanned = dependents(graph, groups, [graph.group(axis.id) for axis in axes]).reached
    found = []
    for axis in axes:
        if graph.group(axis.id) in scanned:
            if chunk := scans[-1].chunk:
                chunks, axis = axis.split(chunk)
                assert axis.id.definition
                graph.add_transform(axis.id.definition)
                found.append(chunks)
            axis = replace(axis, level=max(axis.level, 1), seam=0)
        found.append(axis)
    return found


def read_along(
    ids: Iterable[IterDomain], tvs: list[TensorView], graph: ValGraph, sizes: Sizes, seams: Seams
) -> tuple[list[TensorView], list[Axis]]:
    """The inputs among `tvs`, and the concrete `ids` as axes that have those inputs' strides.

    An input that is also read as a broadcast, as in `x + x[0]`, is listed again at the end with
    the strides of that read. Otherwise the axes would merge, and each lane would take a modulo.
    """
    groups = {x: graph.group(x) for x in ids if not x.is_broadcast}
    loops = list(groups.values())
    whole: dict[TensorView, Strides] = {}
    for tv in tvs:
        if tv.layout and tv.definition is None:
            strides = zip(tv.axes, map(sizes.typical, tv.layout.strides))
            own: Strides = {graph.group(x): step for x, step in strides if not x.is_broadcast}
            whole[tv] = carry_strides(own, loops, graph, sizes)
    reads = list(whole.items())
    for part in (tv for tv in tvs if isinstance(tv.definition, Copy) and tv.definition.added):
        kept = {graph.group(x) for x in part.axes}
        sources = _sources(part, lambda x: isinstance(x.definition, Reduce | Gather))
        for tv in filter(whole.__contains__, sources):
            own = {group: step for group, step in whole[tv].items() if group in kept}
            own = carry_strides(own, loops, graph, sizes)
            if any(whole[tv].get(x) and x not in own for x in loops) and (tv, own) not in reads:
                reads.append((tv, own))
    axes = []
    for x, group in groups.items():
        steps = tuple(each.get(group, 0) for _, each in reads)
        size = sizes.typical(x.extent)
        axes.append(Axis(x, frozenset([x]), size, 0, steps, seams.get(group, 0)))
    return [tv for tv, _ in reads], axes


def _with_followed(
    axes: list[Axis], tvs: list[TensorView], graph: ValGraph, sizes: Sizes
) -> list[Axis]:
    """Say which axes run on at other values of the symbols too, and in each iota's count.

    Merging any others would cost a CPU a division for each lane.
    """
    iotas = [tv for tv in tvs if isinstance(tv.definition, Iota)]
    if len(axes) < 2 or not (iotas or sizes.typicals):
        return axes
    typicals = enumerate(sizes.typicals.items())
    moved = {x: const(2 * size.arg + 2 * at + 1) for at, (x, size) in typicals}
    sizes, ids = replace(sizes, typicals=moved), [x.id for x in axes]
    loops = [*map(graph.group, ids)]
    counts = [carry_strides({graph.group(tv.axes[0]): 1}, loops, graph, sizes) for tv in iotas]
    others = [
        replace(x, input_strides=(*x.input_strides, *(each.get(group, 0) for each in counts)))
        for x, group in zip(read_along(ids, tvs, graph, sizes, {})[1], loops)
    ]
    return [
        replace(axis, follows=frozenset(x.id for x in others if other.continues(x)))
        for axis, other in zip(axes, others)
    ]


def _large(bulk: list[TensorView], sizes: Sizes) -> list[TensorView]:
    nbytes = {
        tv: tv.dtype.itemsize * typical_count(tv, sizes)
        for tv in [tv for tv in bulk if tv.layout] or bulk
    }
    most = max(nbytes.values())
    return [tv for tv in nbytes if nbytes[tv] * LARGE > most]


def describe_reduction(
    tv: TensorView,
    graph: ValGraph,
    sizes: Sizes,
    simt: bool,
    seams: Seams | None = None,
    ready: Collection[TensorView] = (),
) -> Reduction:
    behind = ancestors([tv], ready)
    inputs, axes = read_along(tv.logical, behind, graph, sizes, seams or {})
    axes = axes if simt else _with_followed(axes, behind, graph, sizes)
    axes = _with_gathered(axes, inputs, behind, graph, sizes)
    itemsize = tv.dtype.itemsize
    if (largest := largest_input(axes)) is not None:
        itemsize = inputs[largest].dtype.itemsize
        axes = [replace(axis, stride=axis.input_strides[largest]) for axis in axes]
    # A broadcast goes outermost, and an axis of uneven steps is taken for a dense one.
    axes.sort(key=lambda axis: -math.inf if axis.stride == 0 else -abs(axis.stride or 1))
    reduced = [axis for axis in axes if axis.id.is_reduction]
    kept = [axis for axis in axes if not axis.id.is_reduction]
    # A few kept elements may lie inside the reduced axes, as the channels of pixels do. They would
    # not fill a CPU's lanes, but a warp takes them for several rows at once.
    inside = volume(axes[axes.index(reduced[-1]) + 1 :])
    is_inner = inside <= (1 if simt else SHORT_AXIS) and volume(reduced) // inside > SHORT_AXIS
    blocks = (
        math.prod(sizes.typical(x.extent) for x in each.logical if x.is_reduction)
        for each in _sources(tv, lambda x: isinstance(x.definition, Reduce))
        if _is_dot(each) and graph.group(reduced[-1].id) in kept_groups(each, graph)
    )
    block = max(blocks, default=0)
    is_light = not is_state(tv) and len(behind) <= 3
    return Reduction(reduced, kept, is_inner, _is_dot(tv), itemsize, block, is_state(tv), is_light)


def _with_gathered(
    axes: list[Axis], inputs: list[TensorView], tvs: list[TensorView], graph: ValGraph, sizes: Sizes
) -> list[Axis]:
    """A gather's axis is paired with none of its table's, but lies where the indexed one does.

    Its stride is given as a flip's would be, so that it runs on into no other axis.
    """
    loops = [graph.group(x.id) for x in axes]
    for expr in (x for tv in tvs if isinstance(x := tv.definition, Gather)):
        table, own = expr.producers[0], expr.output.root[expr.axis]
        if table.layout and table in inputs and not own.is_broadcast:
            start: Strides = {graph.group(own): -sizes.typical(table.layout.strides[expr.axis])}
            steps, at = carry_strides(start, loops, graph, sizes), inputs.index(table)
            for number, (axis, group) in enumerate(zip(axes, loops)):
                strides = list(axis.input_strides)
                strides[at] = strides[at] or steps.get(group, 0)
                axes[number] = replace(axis, input_strides=tuple(strides))
    return axes


def _has_short_rows(reduction: Reduction) -> bool:
    """Whether many rows lie end to end, and can be unrolled.

    A CPU then gives each lane a row: shuffling the loads costs less than combining lanes does.
    """
    length, rows = volume(reduction.reduced), reduction.kept[-1:]
    is_short = length <= MAX_UNROLL and all(x.is_constant for x in reduction.reduced)
    are_many = any(x.stride == length and x.size >= MANY_ROWS for x in rows)
    return is_short and are_many and not (reduction.is_dot or reduction.block)


def _reads_no_terms(reduction: Reduction) -> bool:
    """Whether memory has no say, since many terms come from their indices, or serve every row."""
    pairs = zip(input_volumes(reduction.reduced), input_volumes(reduction.kept))
    is_read = any(terms > 1 and (rows > 1 or not reduction.kept) for terms, rows in pairs)
    return volume(reduction.reduced) > SHORT_AXIS and not is_read


def _is_dot(tv: TensorView) -> bool:
    expr = tv.definition
    if not (isinstance(expr, Reduce) and expr.op is Op.ADD and tv.dtype is DataType.Int32):
        return False
    sources = _sources(tv, lambda x: x.dtype.itemsize == 1 or isinstance(x.definition, Reduce))
    return all(x.dtype in (DataType.Int8, DataType.UInt8) for x in sources)


def _sources(tv: TensorView, is_source: Callable[[TensorView], bool]) -> list[TensorView]:
    """The nearest tensors before `tv` that are inputs, or for which `is_source` holds."""
    sources, seen, stack = [], set(), list(producers(tv))
    while stack:
        if (x := stack.pop()) not in seen:
            seen.add(x)
            if x.definition is None or is_source(x):
                sources.append(x)
            else:
                stack += producers(x)
    return sources


def kept_groups(tv: TensorView, graph: ValGraph) -> list[ValGroup]:
    """The groups of a reduction's result, and of the parts of any reshape cancelled there."""
    return [graph.group(x) for x in (*tv.logical, *tv.loop) if x.kind is IterType.iteration]


def result_bytes(tv: TensorView) -> int:
    """Of one result of a reduction, with all its accumulators."""
    assert tv.definition
    return sum(x.dtype.itemsize for x in tv.definition.operands)
