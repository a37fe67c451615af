"""The LoopDomainScheduler: give tensors loop domains that mirror a reference's.

An ID graph says which of a tensor's IDs correspond to the reference's, and which transforms
lie between. Only loop domains change here; root and logical domains never do.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fuser.errors import ScheduleError
from fuser.idmodel import Direction, ExprGroup, ValGraph, ValGroup, bfs
from fuser.ir import IterDomain, Merge, Resize, Split, TensorView, Transform, merge, split
from fuser.symbolic import ONE

Step = tuple[ExprGroup, Direction]
Ids = dict[ValGroup, IterDomain]


class LoopDomainScheduler:
    """Schedules tensors like `reference`, as far as `graph` relates them."""

    def __init__(self, reference: TensorView, graph: ValGraph) -> None:
        self.reference, self.graph = reference, graph
        self.groups = [graph.group(x) for x in reference.loop]

    def replay(self, tv: TensorView) -> None:
        """Give `tv` the reference's very loops, on the EXACT graph.

        Axes that `tv` lacks are cloned. If the reference does not lie downstream of the current
        loop domain, the new one is connected to the root domain from upstream.
        """
        own = self._by_group(tv, (x for x in tv.loop if _must_be_covered(x)))
        path = bfs(self.graph, self.groups, own, direction=Direction.backward, require_all=False)
        downstream: list[Step] = []
        if not path.complete:
            own = self._by_group(tv, (x for x in tv.root if _must_be_covered(x)))
            downstream, sources = self._route_to_root(tv, own)
            path = bfs(self.graph, self.groups, sources, direction=Direction.backward)
        models = self._models(path.steps)
        ids = dict(own)
        for expr, _ in downstream:
            self._define(expr, ids, own)
        for expr, direction in reversed(path.steps):
            self._extend(models[expr], expr, direction, ids, concrete=True)
        for group, model in zip(self.groups, self.reference.loop):
            if group not in ids:
                ids[group] = _extra(model, concrete=True)
        self._finish(tv, ids, [x for x in tv.loop if x.is_reduction])

    def update(self, tv: TensorView, *, concrete: bool = False) -> None:
        """Extend the current loop domain of `tv`, on a BROADCAST graph.

        A broadcast stands in for the reference's concrete axis, and a placeholder for an axis
        that `tv` lacks; loop promotion widens them later. With `concrete`, whatever would be
        merged with a real axis is a clone instead, and then no promotion is needed.
        """
        own = self._by_group(tv, (x for x in tv.loop if not (concrete and x.is_broadcast)))
        path = bfs(self.graph, self.groups, own, direction=Direction.backward, require_all=False)
        if any(_must_be_covered(own[group]) for group in own.keys() - set(path.reached)):
            # The reference has cancelled a reshape, so its loops lie upstream.
            targets = [group for group, x in own.items() if _must_be_covered(x)]
            path = bfs(self.graph, self.groups, targets, require_all=False)
            if not path.complete:
                missed = [own[group] for group in targets if group not in path.reached]
                raise self._unreachable(tv, missed)
        models = self._models(path.steps)
        ids = {group: own[group] for group in path.reached}
        for expr, direction in reversed(path.steps):
            self._extend(models[expr], expr, direction, ids, concrete)
        if not concrete and any(_resizes_a_partial_axis(ids.get(group)) for group in self.groups):
            return self.update(tv, concrete=True)
        for group, model in zip(self.groups, self.reference.loop):
            if group not in ids:
                ids[group] = _extra(model, concrete=False)
        rest = [x for group, x in own.items() if group not in path.reached and not x.is_broadcast]
        self._finish(tv, ids, rest)

    def _by_group(self, tv: TensorView, ids: Iterable[IterDomain]) -> Ids:
        found: Ids = {}
        for x in ids:
            twin = found.setdefault(self.graph.group(x), x)
            if twin is not x:
                raise ScheduleError(
                    f"{twin} and {x} of {tv.name} are mapped to each other, so the graph cannot "
                    "tell their loops apart: give each use of the shared producer its own copy"
                )
        return found

    def _models(self, steps: Sequence[Step]) -> dict[ExprGroup, Transform]:
        """For each step, the member transform that has the reference's extents."""
        known = dict(zip(self.groups, self.reference.loop))
        models = {}
        for group, direction in steps:
            backward = direction is Direction.backward
            near = self.graph.outputs(group) if backward else self.graph.inputs(group)
            wanted = [(known[g].extent, known[g].kind) for g in near]
            models[group] = group.members[0]
            for member in group.members:
                ends = member.outputs if backward else member.inputs
                if [(x.extent, x.kind) for x in ends] == wanted:
                    models[group] = member
                    break
            for x in models[group].inputs + models[group].outputs:
                known.setdefault(self.graph.group(x), x)
        return models

    def _extend(
        self, model: Transform, group: ExprGroup, direction: Direction, ids: Ids, concrete: bool
    ) -> None:
        """Take one step of a path from the reference, in reverse, as a new transform."""
        undo = direction is Direction.forward
        sources, results = self.graph.inputs(group), self.graph.outputs(group)
        if undo:
            sources, results = results, sources
        like = model.outputs if undo else model.inputs
        inputs = [ids.get(g) or _extra(x, concrete) for g, x in zip(sources, like)]
        new = self._inverse(model, inputs) if undo else model.replay(inputs)
        ids.update(zip(results, new.outputs))

    def _inverse(self, model: Transform, inputs: Sequence[IterDomain]) -> Transform:
        if isinstance(model, Merge):
            return split(inputs[0], model.inputs[1].extent, rest=model.inputs[0].extent)
        if isinstance(model, Split) and model.divisible:
            return merge(*inputs)
        raise ScheduleError(
            f"the loops of {self.reference.name} lie upstream of {model}, which cannot be undone "
            "by a forward transform: schedule by replay, not by update"
        )

    def _route_to_root(self, tv: TensorView, root: Ids) -> tuple[list[Step], list[ValGroup]]:
        """A forward path to `root` from the reference's ancestors, and those that it needs."""
        everything = self.graph.groups
        ancestors = bfs(
            self.graph, self.groups, everything, direction=Direction.backward, require_all=False
        ).reached
        path = bfs(self.graph, ancestors, root, direction=Direction.forward, require_all=False)
        if not path.complete:
            raise self._unreachable(tv, [x for g, x in root.items() if g not in path.reached])
        made = {g for group, _ in path.steps for g in self.graph.outputs(group)}
        needed = [g for group, _ in path.steps for g in self.graph.inputs(group)]
        return path.steps, [g for g in (*needed, *root) if g not in made]

    def _define(self, group: ExprGroup, ids: Ids, root: Ids) -> None:
        """Replay a transform upstream of the root domain, unless the tensor already has it."""
        model = group.members[0]
        for g, x in zip(self.graph.outputs(group), model.outputs):
            existing = ids[g].definition if g in root else None
            if existing and existing in group.members:
                ids.update(zip(self.graph.inputs(group), existing.inputs))
                return
            ids.setdefault(g, x.clone())
        inputs = [ids.setdefault(self.graph.group(x), x.clone()) for x in model.inputs]
        model.link(inputs, [ids[g] for g in self.graph.outputs(group)])

    def _finish(self, tv: TensorView, ids: Ids, rest: list[IterDomain]) -> None:
        """Order the loops like the reference's, with `rest` innermost."""
        loop = [ids[group] for group in self.groups]
        for x, model in zip(loop, self.reference.loop):
            x.parallel = model.parallel
        while any(x.is_reduction for x in rest) and loop and loop[-1].is_broadcast:
            loop.pop()
        tv.loop = loop + [x for x in rest if x not in loop]

    def _unreachable(self, tv: TensorView, ids: list[IterDomain]) -> ScheduleError:
        return ScheduleError(
            f"no path leads from the loops of {self.reference} to {ids} of {tv.name}: pick a "
            "reference that covers every axis of the tensors to schedule"
        )


def _must_be_covered(x: IterDomain) -> bool:
    return x.extent is not ONE and not x.is_reduction


def _extra(model: IterDomain, concrete: bool) -> IterDomain:
    extra = model.clone() if concrete else IterDomain.broadcast()
    extra.stands_for = (model,)
    return extra


def _resizes_a_partial_axis(x: IterDomain | None) -> bool:
    """Whether `x` derives from a resize of an ID whose extent leaves out a broadcast's share."""
    stack = [(x, False)] if x else []
    while stack:
        current, resized = stack.pop()
        transform = current.definition
        if transform is None:
            continue
        if resized and len({y.is_broadcast for y in transform.inputs}) == 2:
            return True
        stack.extend((y, resized or isinstance(transform, Resize)) for y in transform.inputs)
    return False
