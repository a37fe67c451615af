"""Contractions: sums whose operands are broadcast along different axes of the result.

    total[b, m, n] = sum(x[b, m, k] * w[b, n, k] over k)        x lacks n, and w lacks m

A matrix product is one, and so is a distance, `sum((x - w) ** 2)`. What makes them special is
reuse: each element of x serves every n, so a schedule can load it once for a whole tile of results.

An *operand* is a largest part of the term that lacks some of the result's axes. With one row there
is only x, and the rest of the term is used once. That counts only if x multiplies the rest, since
many a sum has a bias or a mask somewhere in it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from fuser.ir import (
    Cat,
    Copy,
    Fusion,
    IterDomain,
    Pad,
    Pointwise,
    Reduce,
    Sizes,
    TensorView,
    is_cast,
    is_sum,
    operands_of,
    producers,
    replace_operand,
    typical_count,
)
from fuser.symbolic import ONE, Op


class Role(IntEnum):
    """What an axis of the term is to a contraction."""

    batch = 0  # both sides vary along it
    m = 1  # the rows: the side with fewer of them, which the weights lack
    n = 2  # the columns, which the rows' operands lack
    k = 3  # it is summed


@dataclass(frozen=True)
class Contraction:
    total: TensorView
    roles: tuple[Role, ...]  # by axis of the term
    rows: tuple[TensorView, ...]  # the operands that vary along k and lack n
    weights: tuple[TensorView, ...]  # the rest of what varies along k; with one row, its loads
    between: tuple[TensorView, ...]  # what is computed from those for each term

    def axes(self, role: Role) -> list[IterDomain]:
        return [x for x, own in zip(self.total.root, self.roles) if own is role]

    def size(self, role: Role, sizes: Sizes) -> int:
        """The typical one, of all the axes with that role together."""
        return math.prod(sizes.typical(x.extent) for x in self.axes(role))


def find_contraction(total: TensorView, sizes: Sizes) -> Contraction | None:
    """`total` as a contraction, if it is one. It must not have been scheduled."""
    if not (is_sum(total) and total.root == total.logical):
        return None
    real = {at for at, x in enumerate(total.root) if x.extent is not ONE}
    summed = {at for at in real if total.root[at].is_reduction}
    lacks: dict[TensorView, frozenset[int]] = {}
    between: dict[TensorView, None] = {}
    stack = list(producers(total))
    while stack:
        if (tv := stack.pop()) in between:
            continue
        lacked = frozenset(at for at in real if tv.axes[at].is_broadcast)
        if not lacked and isinstance(tv.definition, Pointwise):
            between[tv] = None
            stack += producers(tv)
        elif not summed <= lacked:  # or else it only scales a result
            lacks[tv] = lacked - summed

    def volume(axes: frozenset[int]) -> int:
        return math.prod(sizes.typical(total.root[at].extent) for at in axes)

    # What lacks both m and n, such as a weight for each k, goes with the rows.
    sides = [x for x in lacks.values() if not any(y and y < x for y in lacks.values())]
    n = max(sides, key=volume, default=frozenset())
    if not n:
        return None
    rows = tuple(tv for tv in lacks if n <= lacks[tv])
    weights = tuple(tv for tv in lacks if tv not in rows)
    m = frozenset(real).intersection(*(lacks[tv] for tv in weights)) - n if weights else frozenset()
    roles = tuple(
        Role.k if x.is_reduction else Role.n if at in n else Role.m if at in m else Role.batch
        for at, x in enumerate(total.root)
    )
    scales = any(x in rows for x in operands_of(producers(total)[0], Op.MUL))
    if not (weights and (m or scales)):
        return None
    return Contraction(total, roles, rows, weights, tuple(between))


def find_contractions(fusion: Fusion) -> list[Contraction]:
    return [x for tv in fusion.tvs if (x := find_contraction(tv, fusion.sizes))]


def mark_products(fusion: Fusion) -> None:
    """Mark the contractions that are spelled out, so that a last multiply fuses with its add."""
    for expr in fusion.exprs:
        if isinstance(expr, Reduce) and not expr.is_product:
            expr.is_product = find_contraction(expr.output, fusion.sizes) is not None


def share_operands(fusion: Fusion) -> None:
    """Let products that cast and broadcast one tensor alike share that operand."""
    first: dict[Hashable, TensorView] = {}

    def shared(tv: TensorView) -> TensorView:
        expr = tv.definition
        adds_axes = isinstance(expr, Copy) and expr.added and tv.root == tv.logical
        if not (is_cast(tv) or adds_axes) or len(sources := producers(tv)) != 1:
            return tv
        replace_operand(tv, sources[0], source := shared(sources[0]))
        places = (expr.added, expr.removed) if isinstance(expr, Copy) else None
        return first.setdefault((source, tv.dtype, tv.shape, places), tv)

    for product in find_contractions(fusion):
        for reader, operand in itertools.product(product.between, product.rows):
            replace_operand(reader, operand, shared(operand))


def end_of_epilogue(total: TensorView, fusion: Fusion) -> TensorView:
    """The last tensor through which all uses of `total` pass, and which is no larger than it.

    Storing that one keeps the bias, the activation and the residual with the product.
    """
    consumers, outputs = fusion.consumers(), set(fusion.outputs)
    count = partial(typical_count, sizes=fusion.sizes)
    end, open_edges = total, {total: len(consumers[total])}
    for tv in consumers if total not in outputs else ():
        if not (read := [x for x in producers(tv) if x in open_edges]):
            continue
        is_view = isinstance(tv.definition, Copy)
        if not isinstance(tv.definition, Pointwise | Copy | Pad | Cat) or count(tv) > count(total):
            break
        for x in read:
            open_edges[x] -= 1
        open_edges = {x: left for x, left in open_edges.items() if left}
        is_widened = tv.dtype.bits > end.dtype.bits
        if not (open_edges or is_view or is_widened or isinstance(tv.definition, Pad)):
            end = tv
        if tv in outputs:
            break
        open_edges[tv] = len(consumers[tv])
    return end
