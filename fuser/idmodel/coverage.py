"""Coverage: which of the fusion's input axes, or pieces of them, an EXACT group ranges over.

Promotion compares coverage to find the widest ID of a loop. Extents could not tell: they may be
symbolic, or equal by chance.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from fuser.idmodel.graph import ExprGroup, ValGraph, ValGroup
from fuser.idmodel.visitor import ValGraphVisitor
from fuser.ir import Split


class Piece(NamedTuple):
    """One output of a split of `whole`."""

    side: int  # 0 for the outer output, 1 for the inner
    whole: Coverage


Coverage = frozenset[ValGroup | Piece]


class _CoverageVisitor(ValGraphVisitor):
    def __init__(self, graph: ValGraph, input_groups: Iterable[ValGroup]) -> None:
        super().__init__(graph, input_groups)
        self.coverage: dict[ValGroup, Coverage] = {}
        self.offered: dict[ValGroup, Coverage] = {g: frozenset([g]) for g in self.extra_starts}

    def handle_group(self, group: ValGroup) -> None:
        # Fixed from here on: a definition that comes round a cycle adds nothing.
        offered = self.offered.get(group, frozenset([group]))
        self.coverage[group] = frozenset() if is_broadcast(group) else offered

    def handle_expr(self, expr: ExprGroup) -> None:
        whole: Coverage = frozenset().union(*(self.coverage[g] for g in self.graph.inputs(expr)))
        is_split = isinstance(expr.members[0], Split)
        for side, group in enumerate(self.graph.outputs(expr)):
            covered = frozenset([Piece(side, whole)]) if is_split else whole
            self.offered[group] = self.offered.get(group, frozenset()) | covered


def is_broadcast(group: ValGroup) -> bool:
    return all(x.is_broadcast for x in group.members)


def compute_coverage(exact: ValGraph, input_groups: Iterable[ValGroup]) -> dict[ValGroup, Coverage]:
    visitor = _CoverageVisitor(exact, input_groups)
    visitor.traverse()
    return visitor.coverage


def dominates(wide: Coverage, narrow: Coverage) -> bool:
    """Whether `wide` ranges over all that `narrow` does."""
    return all(_dominates_item(wide, item) for item in narrow)


def _dominates_item(wide: Coverage, item: ValGroup | Piece) -> bool:
    if item in wide:
        return True
    if isinstance(item, Piece) and dominates(wide, item.whole):
        return True
    for piece in wide:
        if not isinstance(piece, Piece):
            continue
        if Piece(1 - piece.side, piece.whole) in wide and _dominates_item(piece.whole, item):
            return True
        same_side = isinstance(item, Piece) and item.side == piece.side
        if same_side and isinstance(item, Piece) and dominates(piece.whole, item.whole):
            return True
    return False
