"""Visit a ValGraph from its inputs on, even if it has cycles.

A transform is visited after all its inputs. A group is visited after its definitions, except
that a start waits for none, and that a cycle has to be entered somewhere: a group on one waits
for its first definition, and for those that come from outside the cycle.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping

from fuser.errors import ScheduleError
from fuser.idmodel.graph import ExprGroup, ValGraph, ValGroup

Stmt = ValGroup | ExprGroup


class ValGraphVisitor:
    """Override the two handlers, then call `traverse`. Nothing is handled twice.

    On a cycle every group has a definition, so `extra_starts` must say where it begins.
    """

    def __init__(
        self, graph: ValGraph, extra_starts: Iterable[ValGroup] = (), allow_cycle: bool = True
    ) -> None:
        self.graph, self.extra_starts, self.allow_cycle = graph, list(extra_starts), allow_cycle

    def handle_group(self, group: ValGroup) -> None:
        """Called for each group."""

    def handle_expr(self, expr: ExprGroup) -> None:
        """Called for each transform group."""

    def traverse(self) -> None:
        graph = self.graph
        starts = list(dict.fromkeys(self.extra_starts + terminating_inputs(graph)))
        order = _sort(graph, starts, {})
        count = len(graph.groups) + len(graph.expr_groups)
        if len(order) < count and self.allow_cycle:
            order = _sort(graph, starts, cycles(graph))
        if len(order) < count:
            visited = set(order)
            stuck = [group for group in graph.groups if group not in visited]
            way_out = "" if self.allow_cycle else ", or allow cycles"
            raise ScheduleError(
                f"cannot visit {stuck}, which lie on or after a cycle: pass a group of the cycle "
                f"as an extra start{way_out}"
            )
        for stmt in order:
            if isinstance(stmt, ValGroup):
                self.handle_group(stmt)
            else:
                self.handle_expr(stmt)


class ValGraphStmtSort(ValGraphVisitor):
    """The order of a visit: `stmts`, and its two halves `groups` and `expr_groups`."""

    def __init__(
        self, graph: ValGraph, extra_starts: Iterable[ValGroup] = (), allow_cycle: bool = True
    ) -> None:
        super().__init__(graph, extra_starts, allow_cycle)
        self.stmts: list[Stmt] = []
        self.groups: list[ValGroup] = []
        self.expr_groups: list[ExprGroup] = []
        self.traverse()

    def handle_group(self, group: ValGroup) -> None:
        self.stmts.append(group)
        self.groups.append(group)

    def handle_expr(self, expr: ExprGroup) -> None:
        self.stmts.append(expr)
        self.expr_groups.append(expr)


def terminating_inputs(graph: ValGraph) -> list[ValGroup]:
    """The groups that are defined by nothing, or only from themselves."""
    return [
        group
        for group in graph.groups
        if all(group in graph.inputs(expr) for expr in graph.definitions(group))
    ]


def is_cyclic(graph: ValGraph) -> bool:
    order = _sort(graph, terminating_inputs(graph), {})
    return len(order) < len(graph.groups) + len(graph.expr_groups)


def cycles(graph: ValGraph) -> dict[Stmt, int]:
    """Each group and transform on a cycle, with the number of its strongly connected component."""
    import networkx as nx  # slow to import, and most compiles never get here

    digraph: nx.DiGraph[Stmt] = nx.DiGraph()
    for expr in graph.expr_groups:
        digraph.add_edges_from((group, expr) for group in graph.inputs(expr))
        digraph.add_edges_from((expr, group) for group in graph.outputs(expr))
    components = [c for c in nx.strongly_connected_components(digraph) if len(c) > 1]
    return {stmt: number for number, component in enumerate(components) for stmt in component}


def _sort(graph: ValGraph, starts: list[ValGroup], cycle_of: Mapping[Stmt, int]) -> list[Stmt]:
    """All that can be visited. Two queues take turns, and hold only what is ready."""
    awaited: dict[ValGroup, set[ExprGroup]] = {}
    for group in graph.groups:
        cycle = cycle_of.get(group, -1)
        awaited[group] = {expr for expr in graph.definitions(group) if cycle_of.get(expr) != cycle}
    for group in starts:
        if awaited.pop(group, None) is None:
            raise ScheduleError(f"{group} is not a group of this graph: look it up after mapping")

    visited: dict[Stmt, None] = {}
    groups: deque[ValGroup] = deque(starts)
    exprs: deque[ExprGroup] = deque()
    while groups:
        while groups:
            group = groups.popleft()
            visited[group] = None
            exprs.extend(e for e in graph.uses(group) if all(g in visited for g in graph.inputs(e)))
        while exprs:
            expr = exprs.popleft()
            visited[expr] = None
            for group in graph.outputs(expr):
                if group in awaited:
                    awaited[group].discard(expr)
                    if not awaited[group]:
                        del awaited[group]
                        groups.append(group)
    return list(visited)
