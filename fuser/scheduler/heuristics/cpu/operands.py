"""What a CPU's register tiles need to know of a product's operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuser.ir import (
    Copy,
    IterDomain,
    Merge,
    Pointwise,
    Sizes,
    TensorView,
    ancestors,
    producers,
    typical_count,
)
from fuser.scheduler.heuristics.analysis import Facts, read_along
from fuser.scheduler.heuristics.axes import SHORT_AXIS, find_seams, largest_input
from fuser.symbolic import DataType, Op
from fuser.target import Target
from fuser.transforms.contractions import Contraction, Role

M, N, K = Role.m, Role.n, Role.k


@dataclass(frozen=True)
class Side:
    """The operands that vary along m, or those along n."""

    operands: tuple[TensorView, ...]
    size: int
    runs_along_k: bool  # in the memory of its largest input, rather than along its own axis
    is_plain: bool  # whether it is only loaded
    itemsize: int  # of its largest input


class Pieces(NamedTuple):
    """How weights that are unpacked lie along k, as nibbles and groups do."""

    length: int  # of a piece that is dense
    turns: int  # how many such take turns, element by element
    period: int  # after which the seams repeat


def narrow_factors(product: Contraction, target: Target) -> list[TensorView]:
    """The bytes or BFloat16s behind the two factors, if a dot-product instruction takes those."""
    (term, *others), operands = product.between, (*product.rows, *product.weights)
    is_product = isinstance(term.definition, Pointwise) and term.definition.op is Op.MUL
    if others or not is_product or len(operands) != 2:
        return []
    types = {DataType.Int32: {DataType.Int8, DataType.UInt8}} if target.dot else {}
    types |= {DataType.Float: {DataType.BFloat16}} if target.bfloat16_lanes else {}
    found = []
    for tv in operands:
        while tv.dtype is term.dtype and _only_moves_or_widens(tv):
            (tv,) = producers(tv)
        found.append(tv)
    is_narrow = all(x.dtype in types.get(term.dtype, ()) for x in found)
    return found if is_narrow and found[0] is not found[1] else []  # a cache is of one tensor


def _only_moves_or_widens(tv: TensorView) -> bool:
    expr = tv.definition
    is_cast = isinstance(expr, Pointwise) and expr.op is Op.CAST
    return (is_cast or isinstance(expr, Copy)) and len(producers(tv)) == 1


def source_of(operands: Sequence[TensorView], sizes: Sizes) -> TensorView:
    """The largest input behind them, if they have any."""
    return max(ancestors(operands), key=lambda x: 0 if x.definition else typical_count(x, sizes))


def find_sides(product: Contraction, facts: Facts, narrow: list[TensorView]) -> dict[Role, Side]:
    sizes, total = facts.fusion.sizes, product.total

    def side(role: Role, operands: tuple[TensorView, ...]) -> Side:
        operands = (narrow[role is N],) if narrow else operands
        behind = ancestors(operands)
        _, axes = read_along(total.logical, behind, facts.graph, sizes, {})
        largest, itemsize = largest_input(axes), source_of(operands, sizes).dtype.itemsize
        if largest is None:
            return Side(operands, product.size(role, sizes), True, False, itemsize)
        own = (x for x in axes if x.id in product.axes(role) and x.size > 1)
        runs_along_k = all(x.input_strides[largest] != 1 for x in own)
        is_plain = all(isinstance(x.definition, Copy | None) for x in behind)
        return Side(operands, product.size(role, sizes), runs_along_k, is_plain, itemsize)

    return {M: side(M, product.rows), N: side(N, product.weights)}


def find_pieces(product: Contraction, facts: Facts, longest: int) -> Pieces:
    """From the reshapes that merged k, as far as `longest` terms."""
    graph, tvs = facts.graph, ancestors(product.weights)
    steps = (x for tv in tvs for x in tv.root_to_logical if isinstance(x, Merge))
    merges, seams = {graph.group(x.outputs[0]): x for x in steps}, find_seams(tvs, graph)

    def parts(x: IterDomain) -> list[IterDomain]:
        merge = merges.pop(graph.group(x), None)
        return [y for each in merge.inputs for y in parts(each)] if merge else [x]

    piece, turns, period, inside = 0, 1, 1, 1
    for x in reversed(parts(product.axes(K)[-1])[1:]):
        if not x.extent.is_const or inside * x.extent.arg > longest:
            break
        size, seam = x.extent.arg, seams.get(graph.group(x), 0)
        if not piece and inside * size <= SHORT_AXIS:
            turns *= size
        elif not piece:
            piece = math.gcd(seam, size)
        inside *= size
        period = inside if seam else period
    return Pieces(piece or product.size(K, facts.fusion.sizes), turns, period)
