"""Following the axes of a product's results through all that is computed from them.

Callers reshape and permute between any two steps of an attention, so its tensors have no axes in
common. They do have *dims*: the finest parts into which any reshape divides those axes. A tensor's
*placement* lists, for each of its axes, the dims that it is a merge of.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fuser.ir import (
    Copy,
    Fusion,
    Gather,
    Pointwise,
    Reduce,
    TensorView,
    is_sum,
    operands_of,
    producers,
)
from fuser.symbolic import ONE, ZERO, Node, Op, simplify
from fuser.transforms.online.cascades import Leaf, Result


@dataclass(eq=False)
class Dim:
    size: Node
    is_whole: bool = False  # it is reduced, or the width of a product, and so may not be divided
    parts: tuple[Dim, ...] = ()  # once a reshape has divided it


Placement = tuple[tuple[Dim, ...], ...]  # an axis has none if the tensor is the same along it


def finest(dims: Iterable[Dim]) -> list[Dim]:
    return [x for dim in dims for x in (finest(dim.parts) if dim.parts else [dim])]


def dims_of(placement: Placement) -> list[Dim]:
    return finest(x for dims in placement for x in dims)


def of_operand(operand: TensorView, placement: Placement) -> Placement:
    """For the operand of a pointwise op, whose result has `placement`."""
    return tuple(() if x.size is ONE else dims for x, dims in zip(operand.axes, placement))


def across(view: TensorView, placement: Placement, forward: bool) -> Placement | None:
    """From the operand of `view` to it, or back. None unless it only rearranges and repeats."""
    expr = view.definition
    if not (isinstance(expr, Copy) and expr.producers) or expr.name == "segment_set":
        return None
    if isinstance(expr, Leaf | Result):  # of another cascade
        return None
    (source,) = expr.producers
    near, far = (source, view) if forward else (view, source)
    if expr.name == "reshape":
        return _regrouped(dims_of(placement), far.shape)
    if set(view.root) != set(view.logical):
        return None
    own = dict(zip(near.axes, placement))
    known = {y: own[x] for x, y in (p if forward else p[::-1] for p in expr.pairs(source))}
    return of_operand(far, tuple(known.get(x, ()) for x in far.axes))


def _regrouped(dims: list[Dim], shape: Sequence[Node]) -> Placement | None:
    placement = []
    for left in shape:
        own = []
        while left is not ONE:
            if not dims:
                return None
            dim = dims.pop(0)
            if simplify(left % dim.size) is not ZERO:
                if dim.is_whole or simplify(dim.size % left) is not ZERO:
                    return None
                dim.parts = Dim(left), Dim(simplify(dim.size // left))
                dim, dims = dim.parts[0], [dim.parts[1], *dims]
            own.append(dim)
            left = simplify(left // dim.size)
        placement.append(tuple(own))
    return None if dims else tuple(placement)


class Reach:
    """The tensors that follow from the *scores* of one product, as far as they can be placed.

    The *keys* are the dim that is reduced first. The scores' other dims are the *rows*.
    """

    def __init__(
        self,
        fusion: Fusion,
        scores: TensorView,
        consumers: Mapping[TensorView, list[TensorView]],
        order: Mapping[TensorView, int],
    ) -> None:
        self.scores, self.consumers, self._order = scores, consumers, order
        self.outputs = set(fusion.outputs)
        own: Placement = tuple(() if x is ONE else (Dim(x),) for x in scores.shape)
        self.placed = {scores: own}
        self.keys: Dim | None = None
        self._follows: dict[TensorView, bool] = {}

    @property
    def rows(self) -> list[Dim]:
        return [x for x in dims_of(self.placed[self.scores]) if x is not self.keys]

    def has_keys(self, placement: Placement) -> bool:
        return self.keys is None or self.keys in dims_of(placement)

    def grow(self) -> bool:
        """Place what can be. Returns whether all that varies along the keys is only reduced."""
        pending, seen = [(0, self.scores)], {self.scores}
        while pending:
            _, tv = heapq.heappop(pending)
            placement = self.placed[tv] if tv is self.scores else self._place(tv)
            if placement is None:
                if any(self.has_keys(self.placed[x]) for x in producers(tv) if x in self.placed):
                    return False
                continue
            if tv in self.outputs and self.has_keys(placement):
                return False
            self.placed[tv] = placement
            for reader in self.consumers[tv]:
                if reader not in seen:
                    seen.add(reader)
                    heapq.heappush(pending, (self._order[reader], reader))
        return self.keys is not None

    def _place(self, tv: TensorView) -> Placement | None:
        expr = tv.definition
        inside = [self.placed[x] for x in producers(tv) if x in self.placed]
        if any(self._comes_from_scores(x) for x in producers(tv) if x not in self.placed):
            return None
        if isinstance(expr, Pointwise):
            return self._joined(tv, inside)
        if isinstance(expr, Reduce) and isinstance(expr.op, Op) and tv.root == tv.logical:
            reduced = [dims for x, dims in zip(tv.root, inside[0]) if x.is_reduction]
            kept = tuple(dims for x, dims in zip(tv.root, inside[0]) if not x.is_reduction)
            return kept if len(reduced) == 1 and self._are_keys(reduced[0]) else None
        if isinstance(expr, Gather) and expr.operands[1] not in self.placed:
            picked = tuple(() if at == expr.axis else dims for at, dims in enumerate(inside[0]))
            is_one = all(dims or x is ONE for x, dims in zip(tv.shape, picked))
            return picked if is_one and self._are_keys(inside[0][expr.axis]) else None
        return across(tv, inside[0], forward=True)

    def _joined(self, tv: TensorView, operands: list[Placement]) -> Placement | None:
        """Only the term of a second product may bring in a dim: its *width*."""
        placement, known = [], dims_of(self.placed[self.scores])
        for axis, given in zip(tv.axes, zip(*operands)):
            dims, *others = {tuple(finest(x)) for x in given if x} or [()]
            if others:
                return None
            if not (dims or axis.is_broadcast or axis.size is ONE):
                if not (self._is_term(tv) and any(map(self.has_keys, operands))):
                    return None
                dims = (Dim(axis.size, is_whole=True),)
            placement.append(dims)
        dims = tuple(x for each in placement for x in each)
        widths = [x for x in dims if x not in known]
        is_mixed = bool(widths) and self.has_keys(tuple(placement)) and not self._is_term(tv)
        is_regular = len(set(dims)) == len(dims) and len(widths) <= 1 and not is_mixed
        return tuple(placement) if is_regular else None

    def _is_term(self, tv: TensorView) -> bool:
        """Whether it is a placed tensor times another, and is only summed."""
        is_mixed = sorted(x in self.placed for x in producers(tv)) == [False, True]
        return is_mixed and bool(operands_of(tv, Op.MUL)) and all(map(is_sum, self.consumers[tv]))

    def _are_keys(self, dims: Iterable[Dim]) -> bool:
        own = finest(dims)
        if self.keys is None and len(own) == 1 and own[0] in self.rows:
            self.keys, own[0].is_whole = own[0], True
        return own == [self.keys]

    def _comes_from_scores(self, tv: TensorView) -> bool:
        """For a tensor that is not placed."""
        stack, first = [tv], self._order[self.scores]
        while stack:
            if (x := stack[-1]) in self.placed or self._order[x] < first:
                self._follows[x] = x in self.placed
            elif missing := [y for y in producers(x) if y not in self._follows]:
                stack += missing
                continue
            else:
                self._follows[x] = any(self._follows[y] for y in producers(x))
            stack.pop()
        return self._follows[tv]
