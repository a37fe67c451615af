"""What the heuristics know of each loop of an unscheduled output: its strides and its seams.

Both are read off the whole fusion's EXACT graph, which may confuse two uses of one axis. That
can cost speed but not correctness: every order, split and merge of an output's loops is legal.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fuser.idmodel import Dependence, Direction, ValGraph, ValGroup, bfs
from fuser.ir import Fusion, IterDomain, Merge, Pad, Resize, Sizes, Split, TensorView, ancestors
from fuser.symbolic import ZERO, Node, simplify


@dataclass(frozen=True)
class Axis:
    """One loop. A stride is in elements: 0 along a broadcast, and None if there is no one step."""

    id: IterDomain
    size: int  # the example, if the extent is symbolic
    strides: tuple[int | None, ...]  # of the output, then of each input
    seam: int = 0  # pads begin and end only at multiples of this; 0 if nothing is padded

    @property
    def is_constant(self) -> bool:
        return self.id.extent.is_const

    @property
    def is_repeat(self) -> bool:
        """Whether every input is broadcast along it, so that all its trips store one value."""
        return not any(stride != 0 for stride in self.strides[1:])

    def continues(self, inner: Axis) -> bool:
        """Whether every tensor runs on from the end of `inner` into this axis."""
        steps = zip(self.strides, inner.strides)
        dense = all(b is not None and a == b * inner.size for a, b in steps)
        return dense and not (self.seam or inner.seam)


def describe_axes(fusion: Fusion, graph: ValGraph, output: TensorView) -> list[Axis]:
    """The concrete loops of `output`, in the order of its memory, outermost first."""
    tvs = ancestors([output])
    ids = [x for x in output.loop if not x.is_broadcast]
    groups = [graph.group(x) for x in ids]
    own = _output_strides(output, fusion.sizes)
    inputs = [_input_strides(tv, groups, graph, fusion.sizes) for tv in tvs if not tv.definition]
    seams = _seams(tvs, graph)
    axes = [
        Axis(x, fusion.sizes.estimate(x.extent), (own[x], *(s.get(g, 0) for s in inputs)))
        for x, g in zip(ids, groups)
    ]
    axes = [replace(axis, seam=seams.get(g, 0)) for axis, g in zip(axes, groups)]
    return sorted(axes, key=lambda axis: -own[axis.id])


def _output_strides(output: TensorView, sizes: Sizes) -> dict[IterDomain, int]:
    """By logical ID, and by the parts of those whose merge was cancelled."""
    assert output.layout
    strides = dict(zip(output.axes, map(sizes.estimate, output.layout.strides)))
    for transform in reversed(output.transforms):
        if isinstance(transform, Merge) and (step := strides.get(transform.outputs[0])):
            outer, inner = transform.inputs
            strides.update({outer: step * sizes.estimate(inner.extent), inner: step})
    return strides


def _input_strides(
    tv: TensorView, targets: list[ValGroup], graph: ValGraph, sizes: Sizes
) -> dict[ValGroup, int | None]:
    assert tv.layout
    strides: dict[ValGroup, int | None] = {
        graph.group(x): sizes.estimate(stride)
        for x, stride in zip(tv.axes, tv.layout.strides)
        if not x.is_broadcast
    }
    path = bfs(
        graph,
        list(strides),
        targets,
        direction=Direction.forward,
        dependence=Dependence.permissive,
        require_all=False,
    )
    for expr, _ in path.steps:
        transform = expr.members[0]
        steps = [strides.get(group, 0) for group in graph.inputs(expr)]
        if isinstance(transform, Split):
            tile = sizes.estimate(transform.outputs[1].extent)
            steps = [steps[0] and steps[0] * tile, steps[0]]
        elif isinstance(transform, Merge):
            outer, inner = steps
            tile = sizes.estimate(transform.inputs[1].extent)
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
