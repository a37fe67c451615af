"""Skip the roundings that nothing can tell, so that a chain of BFloat16 operations stays in Float.

The translation rounds after each operation, as the arrays' own library does. Going without is
quicker and more accurate, but it may show only as a rounding's size in a result of the same type.
So a fusion keeps all its roundings if one leads to a step function, or to a result of another
type. A value that is stored keeps its own, and has the same bits for every reader.

Half overflows and underflows long before Float, which shows as far more than a rounding's size.
Its roundings go only from sums of scaled bytes, which the algebra can then add as integers.

A matrix product takes its operands in their own type, so their last roundings stay. That of a
dequantised operand is marked as spare: the algebra may take the scale out through it, and a kernel
that multiplies Floats may go without.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from fuser.ir import (
    Cat,
    Copy,
    Delegated,
    Fusion,
    Pad,
    Pointwise,
    Reduce,
    TensorView,
    Value,
    ancestors,
    descendants,
    is_cast,
    is_sum,
    producers,
    replace_operand,
)
from fuser.ops.pointwise.elementwise import ROUNDING, SPARE_ROUNDING, cast, tensor_cast
from fuser.ops.reducing.products import is_delegated_product
from fuser.symbolic import DataType, Op
from fuser.transforms.algebra.automatic import BYTES
from fuser.transforms.algebra.pieces import range_of
from fuser.transforms.algebra.ranges import fits_in

Consumers = dict[TensorView, list[TensorView]]

_STEPS = frozenset(
    {Op.FLOOR, Op.CEIL, Op.ROUND, Op.TRUNC, Op.TRUNCMOD, Op.COPYSIGN, Op.NEXTAFTER}
)  # fmt: skip
_DEQUANTISING = frozenset({Op.CAST, Op.ADD, Op.SUB, Op.MUL, Op.DIV})
_CONTINUOUS = frozenset({"clamp", "lerp", "relu"})  # though their formulas compare


def skip_roundings(fusion: Fusion, algebra: bool) -> None:
    """Change `fusion` in place."""
    if not any(expr.name == ROUNDING for expr in fusion.exprs):
        return
    consumers, outputs = fusion.consumers(), set(fusion.outputs)
    roundings = [tv for tv in consumers if tv.definition and tv.definition.name == ROUNDING]
    skipped = [tv for tv in roundings if tv.dtype is DataType.BFloat16]
    if algebra:
        terms = _terms_from_bytes(consumers, outputs)
        skipped += (tv for tv in roundings if tv.dtype is DataType.Half and tv in terms)
    if not _can_be_told(skipped, consumers, outputs):
        _skip(fusion, set(skipped), consumers, outputs)
    if algebra and any(map(is_delegated_product, consumers)):
        _mark_spare(fusion)


def dequantise_in_floats(fusion: Fusion, operands: Collection[TensorView]) -> None:
    """Skip the spare roundings of these operands of spelled-out products, and their exact ones.

    A cast of small integers to a half type changes nothing, but takes as long as any other.
    """
    if not operands:
        return
    totals = {tv for tv in fusion.tvs if isinstance(tv.definition, Reduce | Delegated)}
    skipped = set()
    for tv in _dequantised(ancestors(operands, totals)):
        if not ((expr := tv.definition) and tv.dtype.is_half and is_cast(tv)):
            continue
        (source,) = expr.producers
        if expr.name == SPARE_ROUNDING or fits_in(range_of(fusion, source), tv.dtype):
            replace_operand(tv, source, tensor_cast(fusion, source, DataType.Float))
            skipped.add(tv)
    if skipped:
        _skip(fusion, skipped, fusion.consumers(), set(fusion.outputs))


def _can_be_told(
    roundings: list[TensorView], consumers: Consumers, outputs: set[TensorView]
) -> bool:
    types, reached = {tv.dtype for tv in roundings}, descendants(roundings, consumers)
    return any(_is_step(tv) or (tv in outputs and {tv.dtype} != types) for tv in reached)


def _is_step(tv: TensorView) -> bool:
    """Whether the least change in an operand may make a large one in `tv`."""
    expr = tv.definition
    assert expr
    if expr.name in _CONTINUOUS:
        return False
    is_float = tv.dtype.is_float and not tv.dtype.is_float8
    return not is_float or (isinstance(expr, Pointwise) and expr.op in _STEPS)


def _terms_from_bytes(consumers: Consumers, outputs: set[TensorView]) -> set[TensorView]:
    """The tensors that are computed from bytes, and serve only as terms of sums."""
    from_bytes: set[TensorView] = set()
    for tv in consumers:
        is_total = isinstance(tv.definition, Reduce | Delegated)
        if tv.dtype in BYTES or not (is_total or from_bytes.isdisjoint(producers(tv))):
            from_bytes.add(tv)
    terms: set[TensorView] = set()
    for tv in reversed(consumers):
        if tv not in outputs and all(x in terms or is_sum(x) for x in consumers[tv]):
            terms.add(tv)
    return terms & from_bytes


def _dequantised(tvs: Iterable[TensorView]) -> dict[TensorView, None]:
    """Those that are bytes, moved, cast, shifted or scaled. Producers come first in both."""
    found: dict[TensorView, None] = {}
    for tv in tvs:
        expr = tv.definition
        keeps = _moves(tv) or (isinstance(expr, Pointwise) and expr.op in _DEQUANTISING)
        if tv.dtype in BYTES or (keeps and any(x in found for x in producers(tv))):
            found[tv] = None
    return found


def _mark_spare(fusion: Fusion) -> None:
    """The roundings of scaled bytes that serve only as operands of matrix products."""
    consumers, outputs = fusion.consumers(), set(fusion.outputs)
    dequantised = _dequantised(consumers)
    operands: set[TensorView] = set()
    for tv in reversed(consumers):
        serves = (is_delegated_product(x) or (_moves(x) and x in operands) for x in consumers[tv])
        if tv in dequantised and tv not in outputs and all(serves):
            operands.add(tv)
            is_rounding = tv.definition and tv.definition.name == ROUNDING
            if tv.definition and is_rounding and not _can_be_told([tv], consumers, outputs):
                tv.definition.name = SPARE_ROUNDING


def _skip(
    fusion: Fusion, roundings: set[TensorView], consumers: Consumers, outputs: set[TensorView]
) -> None:
    """Bypass each rounding whose value is only moved about, and then widened to Float again."""
    stored: set[TensorView] = set()  # or read in some other way that needs its own type
    for tv in reversed(consumers):
        needs = (x in stored if _moves(x) else not _widens(x) for x in consumers[tv])
        if tv in outputs or any(needs):
            stored.add(tv)
    floats: dict[TensorView, TensorView] = {}  # what takes the place of each narrow tensor
    wide: dict[TensorView, TensorView] = {}  # and of each cast of one
    for tv in consumers:
        for x in (sources := producers(tv)):
            if x in wide:
                replace_operand(tv, x, wide[x])
        if tv in roundings and tv not in stored:
            (floats[tv],) = producers(tv)
        elif any(x in floats for x in sources):
            if _moves(tv):
                floats[tv] = _move_floats(fusion, tv, floats)
            else:
                wide[tv] = floats[sources[0]]


def _moves(tv: TensorView) -> bool:
    return isinstance(tv.definition, Copy | Pad | Cat)


def _widens(tv: TensorView) -> bool:
    return is_cast(tv) and tv.dtype is DataType.Float


def _move_floats(
    fusion: Fusion, tv: TensorView, floats: dict[TensorView, TensorView]
) -> TensorView:
    """Make `tv` a Float. The padded pieces of a cat change with it, having no other reader."""

    def widened(x: Value) -> Value:
        if isinstance(x, TensorView) and x in floats:
            return floats[x]
        if isinstance(x, TensorView) and isinstance(x.definition, Pad) and is_cat:
            return _move_floats(fusion, x, floats)
        return cast(fusion, x, DataType.Float)

    assert tv.definition
    is_cat, tv.dtype = isinstance(tv.definition, Cat), DataType.Float
    tv.definition.operands = tuple(map(widened, tv.definition.operands))
    return tv
