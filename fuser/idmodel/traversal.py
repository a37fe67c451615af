"""Breadth-first search between groups, along transforms in either direction.

The search yields a Path whose every step needs only the sources and earlier steps' results. It
takes the first route that it finds, so on a cycle it leaves out the long way round.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from fuser.errors import ScheduleError
from fuser.idmodel.graph import ExprGroup, ValGraph, ValGroup


class Direction(Enum):
    forward = "forward"  # from a transform's inputs to its outputs
    backward = "backward"


class Dependence(Enum):
    """What must be reached before a transform, or a group, is."""

    default = "default"  # a transform needs one whole side; a group, one transform
    permissive = "permissive"  # a transform needs any one group, and only crosses from its side
    strict = "strict"  # as default, but a group needs all its definitions or all its uses


Step = tuple[ExprGroup, Direction]


@dataclass(frozen=True, slots=True)
class Path:
    steps: list[Step]  # to the targets that were reached, in dependency order
    reached: list[ValGroup]  # those targets, in the order given
    complete: bool  # whether they are all the targets


def bfs(
    graph: ValGraph,
    sources: Iterable[ValGroup],
    targets: Iterable[ValGroup],
    *,
    direction: Direction | None = None,
    dependence: Dependence = Dependence.default,
    exclude: Callable[[ExprGroup], bool] | None = None,
    require_all: bool = True,
) -> Path:
    """A path from `sources` to `targets`, as if the transforms that `exclude` names were absent."""
    starts, wanted = list(dict.fromkeys(sources)), list(dict.fromkeys(targets))
    search = _Search(graph, dependence, exclude)
    search.run(starts, wanted, tuple(Direction) if direction is None else (direction,))
    reached = [group for group in wanted if group in search.reached_by]
    if require_all and len(reached) < len(wanted):
        missed = [group for group in wanted if group not in search.reached_by]
        way = "" if direction is None else f"{direction.value} "
        raise ScheduleError(
            f"no {way}path leads from {starts} to {missed}: start from IDs that determine them, "
            "or pass require_all=False"
        )
    return Path(search.steps_to(reached), reached, len(reached) == len(wanted))


class _Search:
    def __init__(
        self, graph: ValGraph, dependence: Dependence, exclude: Callable[[ExprGroup], bool] | None
    ) -> None:
        self.graph, self.dependence, self.exclude = graph, dependence, exclude
        self.reached_by: dict[ValGroup, Sequence[ExprGroup]] = {}
        self.crossed: dict[ExprGroup, tuple[Direction, list[ValGroup]]] = {}  # and from where

    def run(
        self, sources: list[ValGroup], targets: list[ValGroup], directions: Sequence[Direction]
    ) -> None:
        self.reached_by.update(dict.fromkeys(sources, ()))
        missing = set(targets).difference(sources)
        # A group counts only once it leaves the queue, which keeps the search breadth first.
        queue, visited = deque(sources), set()
        while queue and missing:
            group = queue.popleft()
            visited.add(group)
            for direction in directions:
                for expr in self._adjacent(group, uses=direction is Direction.forward):
                    if expr not in self.crossed:
                        found = self._cross(expr, direction, visited)
                        queue.extend(found)
                        missing.difference_update(found)

    def steps_to(self, targets: list[ValGroup]) -> list[Step]:
        needed: set[ExprGroup] = set()
        stack = list(targets)
        while stack:
            for expr in self.reached_by[stack.pop()]:
                if expr not in needed:
                    needed.add(expr)
                    stack += self.crossed[expr][1]
        return [(expr, way) for expr, (way, _) in self.crossed.items() if expr in needed]

    def _adjacent(self, group: ValGroup, uses: bool) -> list[ExprGroup]:
        exprs = self.graph.uses(group) if uses else self.graph.definitions(group)
        return exprs if self.exclude is None else [e for e in exprs if not self.exclude(e)]

    def _cross(
        self, expr: ExprGroup, direction: Direction, visited: set[ValGroup]
    ) -> list[ValGroup]:
        """Cross `expr` if it is ready, and return the groups which that reaches."""
        near, far = self.graph.inputs(expr), self.graph.outputs(expr)
        if direction is Direction.backward:
            near, far = far, near
        known = [group for group in near if group in visited]
        if len(known) < len(near) and self.dependence is not Dependence.permissive:
            return []
        self.crossed[expr] = direction, known
        found = []
        for group in far:
            if group in self.reached_by:
                continue
            needs = [expr]
            if self.dependence is Dependence.strict:
                needs = self._adjacent(group, uses=direction is Direction.backward)
            if all(need in self.crossed for need in needs):
                self.reached_by[group] = needs
                found.append(group)
        return found
