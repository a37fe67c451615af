"""What the heuristics know of an unscheduled output: its loops' strides, seams and reductions.

All is read off the whole fusion's EXACT graph, which may confuse two uses of one axis. That can
cost speed but not correctness: every order, split and merge of a tensor's loops is legal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fuser.idmodel import Dependence, Direction, Path, ValGraph, ValGroup, bfs
from fuser.ir import (
    IterDomain,
    IterType,
    Merge,
    Pad,
    Reduce,
    Resize,
    Sizes,
    Split,
    TensorView,
    ancestors,
    producers,
)
from fuser.symbolic import ZERO, DataType, Node, Op, simplify

SHORT_AXIS = 4  # too short to fill lanes, so it is unrolled and the next axis gets them
CHEAP = 8  # work is cheap beside this many times as much

Strides = dict[ValGroup, int | None]


@dataclass(frozen=True)
class Axis:
    """One loop. A stride is in elements: 0 along a broadcast, and None if there is no one step."""

    id: IterDomain
    size: int  # the example, if the extent is symbolic
    strides: tuple[int | None, ...]  # of the tensor that sets the order, then of each input
    seam: int = 0  # pads begin and end only at multiples of this; 0 if nothing is padded
    level: int = 0  # how many reductions' results are broadcast along it

    @property
    def is_constant(self) -> bool:
        return self.id.extent.is_const

    @property
    def is_repeat(self) -> bool:
        """Whether every input is broadcast along it, so that all its trips store one value."""
        return all(stride == 0 for stride in self.strides[1:])

    def continues(self, inner: Axis) -> bool:
        """Whether every tensor runs on from the end of `inner` into this axis."""
        steps = zip(self.strides, inner.strides)
        dense = all(b is not None and a == b * inner.size for a, b in steps)
        return dense and self.level == inner.level and not (self.seam or inner.seam)


@dataclass(frozen=True)
class Reduction:
    """A reduction's axes, in the order of its largest input's memory."""

    reduced: list[Axis]
    kept: list[Axis]
    is_inner: bool  # whether that memory runs, or nearly, along a reduced axis: that wants lanes
    is_dot: bool = False  # whether it adds, in Int32, what is computed from bytes
    block: int = 0  # the terms of such a sum within each of its own terms, if there is one


@dataclass(frozen=True)
class Survey:
    """An output's concrete loops, in the order of its memory, and all that it is computed from."""

    axes: list[Axis]
    reductions: dict[TensorView, Reduction]
    normalizers: dict[TensorView, Reduction]  # those that are broadcast along some axis
    inputs: list[TensorView]
    tvs: list[TensorView]
    bulk: list[TensorView]  # those large enough for their types to matter
    row_limit: float  # the most elements that the axes above level 0 can have
    row_level: int  # that of the axes which can share lanes and threads with the reductions
    work: int  # the terms of the largest reduction, for each element of the output

    @property
    def has_rows(self) -> bool:
        """Whether lanes and threads go along what is reduced, and not along the results."""
        row = [axis for axis in self.axes if axis.level]
        normalized = volume(row) > SHORT_AXIS and self.axes[-1].level > 0
        return normalized or any(reduction.is_inner for reduction in self.reductions.values())

    @property
    def has_dots(self) -> bool:
        return any(each.is_dot and each.is_inner for each in self.reductions.values())


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def survey(outputs: Sequence[TensorView], graph: ValGraph, sizes: Sizes) -> Survey:
    """Describe the first of `outputs`, which share a loop nest."""
    tvs = ancestors(outputs)
    inputs = [tv for tv in tvs if not tv.definition]
    seams = _seams(tvs, graph)
    reductions = {
        tv: describe_reduction(tv, graph, sizes, seams)
        for tv in tvs
        if isinstance(tv.definition, Reduce)
    }
    groups = {x: graph.group(x) for x in outputs[0].loop if not x.is_broadcast}
    own = _output_strides(outputs[0], sizes)
    strides = [_input_strides(tv, list(groups.values()), graph, sizes) for tv in inputs]
    counts = {tv: math.prod(sizes.typical(x.extent) for x in tv.logical) for tv in tvs}
    work = max(1, *(counts[tv] // counts[outputs[0]] for tv in (*reductions, outputs[0])))
    # A reduction that is cheap beside the rest of an element's work is simply done again.
    spans = {
        tv: _forward(graph, _kept_groups(tv, graph), list(groups.values())).reached
        for tv, each in reductions.items()
        if volume(each.reduced) * CHEAP > work
    }
    axes = [
        Axis(
            x,
            sizes.typical(x.extent),
            (own[x], *(each.get(group, 0) for each in strides)),
            seams.get(group, 0),
            level=sum(group not in span for span in spans.values()),
        )
        for x, group in groups.items()
    ]
    axes.sort(key=lambda axis: -abs(own[axis.id]))
    partial = (tv for tv, span in spans.items() if len(span) < len(set(groups.values())))
    least = max(counts.values()) / 64
    bulk = [tv for tv in tvs if counts[tv] >= least]
    row_limit = math.prod(sizes.upper_bound(axis.id.extent) for axis in axes if axis.level)
    row_level = max([1, *(axis.level for axis in axes)])
    if inner := [tv for tv in spans if reductions[tv].is_inner]:
        span = spans[max(inner, key=counts.__getitem__)]
        row_level += any(axis.level == row_level and groups[axis.id] in span for axis in axes)
    normalizers = {tv: reductions[tv] for tv in partial}
    return Survey(axes, reductions, normalizers, inputs, tvs, bulk, row_limit, row_level, work)


def describe_reduction(
    tv: TensorView, graph: ValGraph, sizes: Sizes, seams: dict[ValGroup, int] | None = None
) -> Reduction:
    groups = {x: graph.group(x) for x in tv.logical if not x.is_broadcast}
    inputs = [x for x in ancestors([tv]) if not x.definition]
    strides = [_input_strides(x, list(groups.values()), graph, sizes) for x in inputs]

    def covered(each: Strides) -> int:
        return math.prod(sizes.typical(x.extent) for x, g in groups.items() if each.get(g, 0) != 0)

    largest = max(strides, key=covered, default={})
    axes = [
        Axis(
            x,
            sizes.typical(x.extent),
            tuple(each.get(group, 0) for each in (largest, *strides)),
            seams.get(group, 0) if seams else 0,
        )
        for x, group in groups.items()
    ]
    # An irregular axis is taken for a dense one, and a broadcast goes outermost.
    axes.sort(key=lambda axis: -math.inf if axis.strides[0] == 0 else -abs(axis.strides[0] or 1))
    reduced = [axis for axis in axes if axis.id.is_reduction]
    kept = [axis for axis in axes if not axis.id.is_reduction]
    inside = axes[axes.index(reduced[-1]) + 1 :]
    is_inner = volume(inside) <= SHORT_AXIS < volume(reduced) // volume(inside)
    blocks = (
        math.prod(sizes.typical(x.extent) for x in each.logical if x.is_reduction)
        for each in _sources(tv, lambda x: isinstance(x.definition, Reduce))
        if _is_dot(each) and groups[reduced[-1].id] in _kept_groups(each, graph)
    )
    return Reduction(reduced, kept, is_inner, _is_dot(tv), max(blocks, default=0))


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


def _kept_groups(tv: TensorView, graph: ValGraph) -> list[ValGroup]:
    """Those of a reduction's result, and of the parts of any reshape that was cancelled there."""
    return [graph.group(x) for x in (*tv.logical, *tv.loop) if x.kind is IterType.iteration]


def _forward(graph: ValGraph, sources: list[ValGroup], targets: list[ValGroup]) -> Path:
    """The transforms by which `targets` depend on `sources`, not going round through a target."""
    ends = set(targets)
    return bfs(
        graph,
        sources,
        targets,
        direction=Direction.forward,
        dependence=Dependence.permissive,
        exclude=lambda expr: not ends.isdisjoint(graph.inputs(expr)),
        require_all=False,
    )


def _output_strides(output: TensorView, sizes: Sizes) -> dict[IterDomain, int]:
    """By logical ID, and by the parts of those whose merge was cancelled."""
    assert output.layout
    strides = dict(zip(output.axes, map(sizes.typical, output.layout.strides)))
    for transform in reversed(output.transforms):
        if isinstance(transform, Merge) and (step := strides.get(transform.outputs[0])):
            outer, inner = transform.inputs
            strides.update({outer: step * sizes.typical(inner.extent), inner: step})
    return strides


def _input_strides(
    tv: TensorView, targets: list[ValGroup], graph: ValGraph, sizes: Sizes
) -> Strides:
    assert tv.layout
    strides: Strides = {
        graph.group(x): sizes.typical(stride)
        for x, stride in zip(tv.axes, tv.layout.strides)
        if not x.is_broadcast
    }
    for expr, _ in _forward(graph, list(strides), targets).steps:
        transform = expr.members[0]
        steps = [strides.get(group, 0) for group in graph.inputs(expr)]
        if isinstance(transform, Split):
            tile = sizes.typical(transform.outputs[1].extent)
            steps = [steps[0] and steps[0] * tile, steps[0]]
        elif isinstance(transform, Merge):
            outer, inner = steps
            tile = sizes.typical(transform.inputs[1].extent)
            dense = inner is not None and outer == inner * tile
            steps = [outer if tile == 1 else inner if dense else None]
        strides = dict(zip(graph.outputs(expr), steps)) | strides
    return strides


def _seams(tvs: list[TensorView], graph: ValGraph) -> dict[ValGroup, int]:
    """For each group, the gcd of the places where a pad that reaches it begins or ends."""
    seams: dict[ValGroup, int] = {}

    def seam(x: IterDomain) -> int:
        return seams.get(graph.group(x), 0)

    def add(x: IterDomain, *places: int) -> None:
        inside = (at for at in places if not x.extent.is_const or at < x.extent.arg)
        seams[graph.group(x)] = math.gcd(seam(x), *inside)

    for tv in tvs:
        for t in tv.root_to_logical:
            first, last = t.inputs[0], t.outputs[-1]
            if isinstance(t, Resize):
                if seam(first):
                    add(last, math.gcd(seam(first), _multiple(t.left)))
                if isinstance(tv.definition, Pad):
                    begin, end = t.left, simplify(t.left + first.extent)
                    add(
                        last, max(0, _multiple(begin)), _multiple(end) if t.right is not ZERO else 0
                    )
            elif isinstance(t, Split):
                whole_tiles, rest = divmod(seam(first), _multiple(last.extent))
                add(t.outputs[0], 1 if rest else whole_tiles)
                add(last, math.gcd(seam(first), _multiple(last.extent)))
            else:
                tile = _multiple(t.inputs[1].extent)
                add(
                    last,
                    seam(first) * tile,
                    seam(t.inputs[1]) and math.gcd(seam(t.inputs[1]), tile),
                )
    return seams


def _multiple(amount: Node) -> int:
    return int(amount.arg) if amount.is_const else 1
