"""Indexing: from loop variables to the index of every ID, and to the guards that they need.

Indices are keyed by ID, never by group, and travel only along a tensor's own transforms and
across one producer-consumer edge. So no cycle or rival resize elsewhere can interfere.

For each tensor, `point` starts with the variables of its loops and solves its transforms for the
logical and root IDs. A loop that is *promoted* ranges over an ID of some other tensor, so its
variable is first carried back, along the ALMOSTEXACT graph, to IDs that this tensor has.
That is the graphs' own search, `bfs`. Every path between IDs is found by `_solve`.

A read of a tensor in memory needs an `offset`: indices times strides. A read of an intermediate
needs `subscripts`: for each of the producer's own loops, the trip that made the element.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from fuser.errors import ScheduleError
from fuser.idmodel import Direction, Edge, IdModel, ValGroup, bfs
from fuser.ir import (
    BLOCK,
    GRID,
    IterDomain,
    Merge,
    Reduce,
    Resize,
    Split,
    TensorView,
    Transform,
    Window,
    history,
    lineage,
)
from fuser.lower.build.loops import Loop
from fuser.symbolic import (
    ONE,
    TRUE,
    ZERO,
    Node,
    Op,
    bounds,
    conjunction,
    divides,
    simplify,
    weighted_sum,
)

Indices = dict[IterDomain, Node]
Step = tuple[Transform, Direction]


@dataclass(frozen=True)
class Point:
    """The element of a tensor that one trip of its loops computes."""

    indices: Indices
    guard: Node  # whether the element exists, and this trip is the only one to visit it
    steps: list[Step]  # the route from the loop domain to the logical one


class Indexer:
    def __init__(self, model: IdModel, loops: dict[TensorView, list[Loop]]) -> None:
        self.model, self.loops = model, loops
        # Copies of a tensor, and its neighbours, repeat the same arithmetic many times.
        self._crossed: dict[Hashable, list[Node]] = {}
        self._upstream: dict[tuple[Loop, ...], dict[ValGroup, Node]] = {}
        self._in_range: dict[tuple[Node, Node], Node] = {}
        self.overhangs: set[Node] = set()  # the guards of promoted loops

    def point(self, tv: TensorView) -> Point:
        indices, promoted_guards = self._leave_promoted_space(tv)
        self.overhangs.update(promoted_guards)
        steps = self._solve(tv.transforms, indices)
        # An axis of one element needs no loop.
        if units := [x for x in tv.logical if x.extent is ONE and x not in indices]:
            indices.update(dict.fromkeys(units, ZERO))
            steps += self._solve(tv.transforms, indices)
        # The root of an rfactor has axes that its logical domain may overhang.
        reduces = isinstance(tv.definition, Reduce)
        steps = _needed(steps, tv.logical + tv.root if reduces else tv.logical)
        if missing := [x for x in tv.logical + tv.root if x not in indices]:
            raise ScheduleError(
                f"the loops of {tv} do not determine {missing[0]}: a loop domain must cover "
                "every axis"
            )
        guard = self.in_bounds([*tv.logical, *_guarded(steps)], indices)
        return Point(indices, conjunction([guard, *promoted_guards]), steps)

    def precedes(self, point: Point, x: IterDomain, end: Node) -> Node:
        """Whether the index of `x` is below `end`, wherever the guard of `point` holds.

        Ranges alone cannot tell which piece a trip is in, if a piece's last tile overhangs it.
        """
        for split, direction in point.steps:
            if isinstance(split, Split) and direction is Direction.backward:
                (whole,), (outer, inner) = split.inputs, split.outputs
                shift = simplify(point.indices[x] - point.indices[whole])
                is_fixed = all(y.op is Op.VAR for y in shift.free)
                if is_fixed and (tiles := divides(end - shift, inner.extent)) is not None:
                    return point.indices[outer] < tiles
        return point.indices[x] < end

    def in_bounds(self, ids: Iterable[IterDomain], indices: Indices) -> Node:
        concrete = (x for x in ids if not x.is_broadcast and x in indices)
        return conjunction(self.in_range(indices[x], x.extent) for x in concrete)

    def in_range(self, index: Node, extent: Node) -> Node:
        if (index, extent) not in self._in_range:
            low, high = bounds(index)
            holds = low >= 0 and high < bounds(extent)[0]
            guard = TRUE if holds else simplify((index >= 0) & (index < extent))
            self._in_range[index, extent] = guard
        return self._in_range[index, extent]

    def offset(self, tv: TensorView, at: TensorView, point: Point, skip: int | None = None) -> Node:
        """Where in memory the statement of `at` reads `tv`, or writes it if they are one.

        The axis `skip` counts for nothing.
        """
        assert tv.layout and at.definition
        strides = {x: s for x, s in zip(tv.axes, tv.layout.strides) if not x.is_broadcast}
        if skip is not None:
            strides.pop(tv.axes[skip], None)
        if at is not tv:
            strides = {c: strides[p] for p, c in at.definition.pairs(tv) if p in strides}
        # Contiguous merging: whole neighbours in memory need no division to tell them apart.
        for transform in at.transforms:
            if isinstance(transform, Merge) and transform.outputs[0] in point.indices:
                outer, inner = transform.inputs
                both = outer in strides and inner in strides
                if both and strides[outer] is simplify(strides[inner] * inner.extent):
                    del strides[outer]
                    strides[transform.outputs[0]] = strides.pop(inner)
        return weighted_sum((point.indices[x], stride) for x, stride in strides.items())

    def subscripts(self, edge: Edge, point: Point) -> dict[Loop, Node]:
        """The trip of each of the producer's own loops that made what the consumer reads."""
        producer, consumer = edge.producer, edge.consumer
        found: dict[Loop, Node] = {}
        matched = list(zip(producer.loop, consumer.loop))
        crossing: list[Loop] = []
        for depth in range(producer.position, len(producer.loop)):
            own, loop = producer.loop[depth], self.loops[producer][depth]
            if loop.index is ZERO or own.is_reduction:
                continue
            # The reader's loop is usually at the same depth, unless a reduction's loops intervene.
            alike = (x for x in reversed(consumer.loop) if x.parallel is own.parallel)
            candidates = (
                x for x in (*consumer.loop[depth : depth + 1], *alike) if x in point.indices
            )
            theirs = next((x for x in candidates if edge.same_index(own, x)), None)
            if own.is_broadcast and loop.parallel not in GRID + BLOCK:
                found[loop] = ZERO
            elif theirs is None or self._is_promoted(own, loop):
                crossing.append(loop)
            else:
                found[loop] = point.indices[theirs]
                matched.append((own, theirs))
        indices = self._cross(edge, point, matched) if crossing else {}
        return found | {x: self._promoted_index(x.promotion, edge, indices) for x in crossing}

    def _cross(
        self, edge: Edge, point: Point, matched: Sequence[tuple[IterDomain, IterDomain]]
    ) -> Indices:
        """The producer's indices, from the consumer's.

        Loops in `matched` have taken the consumer's trip along a clone, so the others must too.
        """
        known = {p: point.indices[c] for p, c in edge.pairs if not p.is_broadcast}
        for own, theirs in matched:
            pairs = edge.match(own, theirs) or []
            # The other part of a shared split needs no remainder to find it.
            splits = (x for x in pairs if all(isinstance(y.definition, Split) for y in x))
            parts = (x for p, c in splits for x in zip(_made_with(p), _made_with(c)))
            for p, c in (*pairs, *parts):
                if c in point.indices and not p.is_broadcast and edge.same_index(p, c):
                    known.setdefault(p, point.indices[c])
        # Unpaired axes have one element, and any trip along a clone has the same value.
        tied = _tied(edge.producer.loop, edge.producer.position)
        for x in edge.producer.ids:
            if x.extent is ONE or (x.stands_for and x not in tied):
                known.setdefault(x, ZERO)
            elif x.stands_for in point.indices:
                known.setdefault(x, point.indices[x.stands_for])
        self._solve(edge.producer.transforms, known)
        return known

    def _promoted_index(self, target: IterDomain, edge: Edge, indices: Indices) -> Node:
        """The index of an ID that may belong to neither tensor, forward along its definitions."""
        behind = lineage([target])
        found = {x: at for x in behind if (at := self._look_up(x, edge, indices)) is not None}
        steps = history([target], list(found))
        for x in (target, *(x for step in steps for x in step.inputs)):
            if x not in found and x.definition is None:
                if not self._only_widens(x, edge.producer):
                    raise _undetermined(edge, x)
                found[x] = ZERO
        self._solve(steps, found)
        if target not in found:  # it lies past a window
            raise _undetermined(edge, target)
        return found[target]

    def _only_widens(self, x: IterDomain, tv: TensorView) -> bool:
        """Whether `x` merely widens a broadcast of `tv`, so that a reader may pick any index."""
        promotions = [loop.promotion for loop in self.loops[tv]]
        real = any(self.model.loop.mapped(x, own) for own in tv.ids if not own.is_broadcast)
        return not real and x not in _tied(promotions, tv.position)

    def _look_up(self, x: IterDomain, edge: Edge, indices: Indices) -> Node | None:
        """The index of `x`, if an ID of the producer or a loop of the consumer gives it."""
        model = self.model
        if x.extent is ONE:
            return ZERO
        for own, index in indices.items():
            if own is x or (model.loop.mapped(own, x) and model.exact.mapped(own, x)):
                return index
        if any(model.loop.mapped(x, theirs) for theirs in edge.consumer.ids):
            reached = self._walk_promotions(self.loops[edge.consumer])
            return reached.get(model.almost_exact.group(x))
        return None

    def _is_promoted(self, x: IterDomain, loop: Loop) -> bool:
        """Whether the loop of `x` ranges over something other than `x` does."""
        same = x is loop.promotion or x.extent is loop.promotion.extent is ONE
        return not (same or self.model.exact.mapped(x, loop.promotion))

    def _leave_promoted_space(self, tv: TensorView) -> tuple[Indices, list[Node]]:
        """Indices for enough of the tensor's own IDs to determine the rest, and their guards.

        The tensor's own transforms cannot see a promoted loop overhang: the index wraps around
        in a merge, or lands on an element whose producers belong to another trip.
        """
        guards: list[Node] = []
        indices = {x: ZERO for x in tv.ids if x.is_broadcast}
        loops = {x: loop for x, loop in zip(tv.loop, self.loops[tv]) if not x.is_broadcast}
        promoted = [x for x, loop in loops.items() if self._is_promoted(x, loop)]
        indices.update((x, loop.index) for x, loop in loops.items() if x not in promoted)
        # Pieces go one at a time: loops that no transform links may still share a group.
        while promoted:
            group_of, piece = self.model.almost_exact.group, _piece(promoted[0], tv)
            linked = [y for x, y in zip(tv.loop, self.loops[tv]) if x in piece]
            reached = self._walk_promotions(linked)
            splits = _real_splits([loop.promotion for loop in linked])
            undone = [(t, Direction.backward) for t in splits if group_of(t.inputs[0]) in reached]
            overhung = _guarded(undone[::-1])
            guards += (self.in_range(reached[group_of(x)], x.extent) for x in overhung)
            stack, crossed = [x for x in promoted if x in piece], set()
            promoted = [x for x in promoted if x not in piece]
            while stack:
                x = stack.pop()
                if group_of(x) in reached:
                    indices.setdefault(x, reached[group_of(x)])
                elif x.definition and x.definition not in crossed:
                    crossed.add(x.definition)
                    stack += x.definition.inputs
        return indices, guards

    def _walk_promotions(self, loops: Sequence[Loop]) -> dict[ValGroup, Node]:
        """Indices of the ALMOSTEXACT groups upstream of some loops, short of a resize or window."""
        if (known := self._upstream.get(tuple(loops))) is not None:
            return known
        graph = self.model.almost_exact
        reached = {graph.group(loop.promotion): loop.index for loop in loops}
        path = bfs(
            graph,
            list(reached),
            graph.groups,
            direction=Direction.backward,
            exclude=lambda expr: isinstance(expr.members[0], Resize | Window),
            require_all=False,
        )
        for expr, direction in path.steps:
            outputs = [reached[group] for group in graph.outputs(expr)]
            inputs = self._step(expr.members[0], direction, outputs)
            reached = dict(zip(graph.inputs(expr), inputs)) | reached
        self._upstream[tuple(loops)] = reached
        return reached

    def _solve(self, transforms: list[Transform], indices: Indices) -> list[Step]:
        """Extend `indices` as far as `transforms` go, and list the steps."""
        steps: list[Step] = []
        pending, count = transforms, -1
        while pending and count < len(indices):
            count, waiting = len(indices), []
            for t in reversed(pending):
                if all(x in indices for x in t.outputs):
                    direction, near, far = Direction.backward, t.outputs, t.inputs
                elif all(x in indices for x in t.inputs) and not isinstance(t, Window):
                    direction, near, far = Direction.forward, t.inputs, t.outputs
                else:
                    waiting.append(t)
                    continue
                if any(x not in indices for x in far):
                    steps.append((t, direction))
                    for x, index in zip(far, self._step(t, direction, [indices[x] for x in near])):
                        indices.setdefault(x, index)
            pending = waiting
        return steps

    def _step(self, transform: Transform, direction: Direction, indices: list[Node]) -> list[Node]:
        """The indices on the far side of `transform`, given those on the near side."""
        forward = direction is Direction.forward
        key = (transform.key, transform.inputs[-1].extent, forward, *indices)
        if key not in self._crossed:
            crossed = transform.forward(indices) if forward else transform.backward(indices)
            self._crossed[key] = [simplify(index) for index in crossed]
        return self._crossed[key]


def _undetermined(edge: Edge, x: IterDomain) -> ScheduleError:
    return ScheduleError(
        f"{edge.consumer} cannot tell where {edge.producer} stores what it reads, since nothing "
        f"that it loops over determines {x}: schedule the two alike"
    )


def _made_with(x: IterDomain) -> Sequence[IterDomain]:
    return x.definition.outputs if x.definition else ()


def _guarded(steps: Sequence[Step]) -> list[IterDomain]:
    """The IDs whose indices must be in range, on the way from loops to logical IDs."""
    guarded: list[IterDomain] = []
    whole: dict[IterDomain, IterDomain] = {}  # from an outer tile to the axis that was split
    for transform, direction in reversed(steps):
        backward = direction is Direction.backward
        if isinstance(transform, Resize | Window):
            guarded += transform.inputs if backward else transform.outputs
        elif isinstance(transform, Split) and backward:
            # An inner tile that overhangs lands on elements that other trips visit. An outer one
            # is past the end of its whole axis, so one test there serves for both.
            axis = whole.get(transform.inputs[0], transform.inputs[0])
            whole[transform.outputs[0]] = axis
            guarded += [] if transform.divisible else [axis]
    return guarded


def _needed(steps: list[Step], targets: Sequence[IterDomain]) -> list[Step]:
    """Those of `steps` that the indices of `targets` depend on."""
    wanted, needed = {x for x in targets if not x.is_broadcast}, []
    for transform, direction in reversed(steps):
        near, far = transform.inputs, transform.outputs
        if direction is Direction.backward:
            near, far = far, near
        if not wanted.isdisjoint(far):
            wanted.update(near)
            needed.append((transform, direction))
    return needed[::-1]


def _real_splits(loop: Sequence[IterDomain]) -> Iterator[Split]:
    """The splits behind `loop` that divide more than clones and broadcasts."""
    real: dict[IterDomain, bool] = {}
    for transform in history(loop):
        inputs = (real.get(x, not (x.stands_for or x.is_broadcast)) for x in transform.inputs)
        real.update(dict.fromkeys(transform.outputs, any(inputs)))
        if isinstance(transform, Split) and real[transform.outputs[0]]:
            yield transform


def _tied(loop: Sequence[IterDomain], position: int) -> set[IterDomain]:
    """The IDs whose index a reader may not choose: a shared loop, resize or window needs it."""
    resized = [t.outputs[0] for t in history(loop) if isinstance(t, Resize | Window)]
    return set(lineage([*loop[:position], *resized]))


def _piece(start: IterDomain, tv: TensorView) -> set[IterDomain]:
    """The IDs that the tensor's loop transforms link to `start`."""
    piece, count = {start}, 0
    linked = [{*t.inputs, *t.outputs} for t in history(tv.loop, tv.logical)]
    while count < len(piece):
        count = len(piece)
        piece = piece.union(*(ids for ids in linked if not ids.isdisjoint(piece)))
    return piece
