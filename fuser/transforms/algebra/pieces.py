"""Unpacked weights are joined from pieces. Joined as bytes, they keep a range to reason with.

cat([float(p & 15) - 8, float(p >> 4) - 8])  =  float(cat([int8(p & 15) - 8, ...]))
"""

from __future__ import annotations

from fuser.ir import (
    Cat,
    Copy,
    Fusion,
    Pointwise,
    Reduce,
    TensorView,
    ancestors,
    clone_tensor,
    define,
    producers,
    replace_operand,
)
from fuser.ops.moving import views
from fuser.ops.pointwise.elementwise import tensor_cast
from fuser.symbolic import DataType, Op
from fuser.transforms.algebra.ranges import Range, fits_in, integer_range
from fuser.transforms.algebra.retype import change_type
from fuser.transforms.algebra.term import Term


def join_as_bytes(fusion: Fusion, total: TensorView) -> TensorView:
    """`total`, or a twin that reads its own copies of the cats whose pieces fit a byte."""
    above = ancestors(producers(total))
    opaque = {tv for tv in above if not isinstance(tv.definition, Pointwise | Copy)}
    opaque |= {tv for tv in above if tv.definition and tv.definition.name == "segment_set"}
    twins: dict[TensorView, TensorView] = {}
    for tv in ancestors([total], opaque):
        if isinstance(tv.definition, Cat) and tv.dtype.bits > 8:
            if joined := _narrowed(fusion, tv):
                twins[tv] = tensor_cast(fusion, joined, tv.dtype)
        elif tv not in opaque and any(x in twins for x in producers(tv)):
            twins[tv] = clone_tensor(tv, f"{tv.name}_for_{total.name}", twins)
    return twins.get(total, total)


def range_of(fusion: Fusion, tv: TensorView) -> Range | None:
    """The bounds of the elements of `tv`, if they are all integers."""
    return integer_range(Term(_as_sum(fusion, tv)).value)


def _as_sum(fusion: Fusion, tv: TensorView) -> TensorView:
    """A sum over no axes is its term, so the analyses and directives apply to any tensor."""
    return define(Reduce("sum", fusion.tensor(tv.dtype, views.clones(tv)), (tv,), Op.ADD))


def _narrowed(fusion: Fusion, cat: TensorView) -> TensorView | None:
    assert cat.definition
    pads = producers(cat)
    pieces = [piece for (piece,) in map(producers, pads)]
    ranges = [range_of(fusion, piece) for piece in pieces]
    fitting = (x for x in (DataType.Int8, DataType.UInt8) if all(fits_in(y, x) for y in ranges))
    if (byte := next(fitting, None)) is None:
        return None
    joined = _retyped(fusion, cat, byte)
    for pad, tv in zip(pads, pieces):
        (piece,) = producers(change_type(_as_sum(fusion, tv), DataType.Int32, fusion))
        narrow = _retyped(fusion, pad, byte)
        replace_operand(narrow, producers(pad)[0], tensor_cast(fusion, piece, byte))
        replace_operand(joined, pad, narrow)
    return joined


def _retyped(fusion: Fusion, tv: TensorView, dtype: DataType) -> TensorView:
    twin = clone_tensor(tv, fusion.tensor(dtype, ()).name)
    twin.dtype = dtype
    return twin
