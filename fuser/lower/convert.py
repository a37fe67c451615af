"""Casts, integer divisions and shifts that hardware does not do as the op table says.

After these rules, a back end may print every op as its instruction:
- The only casts of a half type are those that the target has.
- FLOORDIV and FLOORMOD are gone.
- No division traps and no shift amount is out of range. Index is trusted: its divisors are
  extents, which are positive wherever code runs.

A cast rounds once. Where it must pass through a third type, the first step rounds to odd: it
truncates, and sets the last bit if anything was lost. With two bits to spare, the second step
then gives what a single rounding would (Boldo and Melquiond).
"""

from __future__ import annotations

from fuser.symbolic import (
    DataType,
    Node,
    Op,
    Pattern,
    RuleSet,
    apply,
    bitcast,
    bounds,
    cast,
    rule,
    walk,
    where,
)
from fuser.target import Target

Half, BFloat16, Float, Double = DataType.Half, DataType.BFloat16, DataType.Float, DataType.Double
Int16, Int32, Int, Index = DataType.Int16, DataType.Int32, DataType.Int, DataType.Index

# Bit patterns.
FLOAT_SIGN, BFLOAT16_NAN = 0x80000000, 0x7FC0
HALF_LEAST_NORMAL, HALF_INFINITY, HALF_NAN, HALF_SIGN = 0x0400, 0x7C00, 0x7E00, 0x8000
HALF_SHIFT = 13  # the fraction bits that a Float has beyond a Half's
HALF_REBIAS = (127 - 15) << 23  # added twice, it turns a Half's top exponent into a Float's

_WRAPPING = [dtype for dtype in DataType if dtype.is_integer and dtype is not Index]
_OPERANDS = (Pattern(name="a"), Pattern(name="b"))


def conversion_rules(target: Target) -> RuleSet:
    """Rules that leave only the casts, divisions and shifts that `target` has."""
    rules = [floor_by_shifting, floor_by_truncating, guard_divisor, guard_shift]
    if not target.simt:
        rules += [route_double_cast, bfloat16_to_float, float_to_bfloat16]
        if not target.has_half_casts:
            rules += [half_to_float, float_to_half]
    return RuleSet([*rules, route_half_cast])


# Half types.


def _conversion(source: DataType, result: DataType) -> Pattern:
    return Pattern(Op.CAST, result, (Pattern(dtype=source, name="x"),))


def _drop_bits(bits: Node, count: int) -> Node:
    """`bits` over 2**count, rounded to nearest even."""
    odd = (bits >> count) & 1
    return (bits + ((1 << (count - 1)) - 1) + odd) >> count


def _from_bits(bits: Node, dtype: DataType) -> Node:
    return bitcast(cast(bits, Int16), dtype)


@rule(_conversion(BFloat16, Float))
def bfloat16_to_float(x: Node) -> Node:
    return bitcast(cast(bitcast(x, Int16), Int32) << 16, Float)


@rule(_conversion(Float, BFloat16))
def float_to_bfloat16(x: Node) -> Node:
    # Rounding could carry a NaN's payload into its sign, or leave an infinity.
    return _from_bits(where(x.eq(x), _drop_bits(bitcast(x, Int32), 16), BFLOAT16_NAN), BFloat16)


@rule(_conversion(Half, Float))
def half_to_float(x: Node) -> Node:
    bits = cast(bitcast(x, Int16), Int32)
    size = bits & (HALF_SIGN - 1)
    rebias = where(size < HALF_INFINITY, size.like(HALF_REBIAS), 2 * HALF_REBIAS)
    subnormal = bitcast(cast(size, Float) * 2**-24, Int32)
    magnitude = where(size < HALF_LEAST_NORMAL, subnormal, (size << HALF_SHIFT) + rebias)
    return bitcast(magnitude | (bits & FLOAT_SIGN), Float)


@rule(_conversion(Float, Half))
def float_to_half(x: Node) -> Node:
    size = apply(Op.ABS, x)
    normal = _drop_bits(bitcast(size, Int32) - HALF_REBIAS, HALF_SHIFT)
    # Floats above 1/2 are spaced as subnormal Halves are, so the addition does the rounding.
    subnormal = bitcast(size + 0.5, Int32) & 0x7FF
    beyond = where(x.eq(x), normal.like(HALF_INFINITY), HALF_NAN)
    magnitude = where(size < 2**-14, subnormal, where(size < 2**16, normal, beyond))
    return _from_bits(magnitude | ((bitcast(x, Int32) >> 16) & HALF_SIGN), Half)


def _odd_float(x: Node) -> Node:
    """A Double, rounded to odd."""
    nearest = cast(x, Float)
    bits, back = bitcast(nearest, Int32), cast(nearest, Double)
    truncated = where(apply(Op.ABS, back) > apply(Op.ABS, x), bits - 1, bits)
    return bitcast(where(back.eq(x), bits, truncated | 1), Float)


def _odd_double(x: Node) -> Node:
    """An Int, rounded to odd at bit 11 if it is too long for a Double."""
    below = (1 << 11) - 1
    odd = (x | ((x & below) + below)) & ~below
    return cast(where((x > -(2**53)) & (x < 2**53), x, odd), Double)


@rule(Pattern(Op.CAST, operands=(Pattern(name="x"),), name="root"))
def route_half_cast(root: Node, x: Node) -> Node | None:
    """Between a half type and anything but Float or Double, go through one of those."""
    ends = (x.dtype, root.dtype)
    if not (x.dtype.is_half or root.dtype.is_half) or Float in ends or Double in ends:
        return None
    if x.dtype is root.dtype:
        return x
    # An integer that Float would round is infinite as a Half either way.
    if x.dtype.is_half or root.dtype is Half or _fits(x, 24):
        return cast(cast(x, Float), root.dtype)
    if _fits(x, 53):
        return cast(cast(x, Double), root.dtype)
    return cast(_odd_double(x if x.dtype is Int else cast(x, Int)), root.dtype)


@rule(Pattern(Op.CAST, operands=(Pattern(name="x"),), name="root"))
def route_double_cast(root: Node, x: Node) -> Node | None:
    """Between a half type and Double, go through Float."""
    if x.dtype.is_half and root.dtype is Double:
        return cast(cast(x, Float), Double)
    if x.dtype is Double and root.dtype.is_half:
        return cast(_odd_float(x), root.dtype)
    return None


def _fits(x: Node, precision: int) -> bool:
    return max(map(abs, bounds(x))) <= 1 << precision


# Integer division and shifts.


@rule(Pattern((Op.FLOORDIV, Op.FLOORMOD), operands=_OPERANDS, name="root"))
def floor_by_shifting(root: Node, a: Node, b: Node) -> Node | None:
    """For a power of two. In two's complement, this holds for a negative dividend too."""
    divisor: int | None = b.uniform_value
    if divisor is None or divisor < 1 or divisor.bit_count() != 1:
        return None
    return a >> (divisor.bit_length() - 1) if root.op is Op.FLOORDIV else a & (divisor - 1)


@rule(Pattern((Op.FLOORDIV, Op.FLOORMOD), operands=_OPERANDS, name="root"))
def floor_by_truncating(root: Node, a: Node, b: Node) -> Node:
    """Truncation rounds up exactly when it leaves a remainder opposite in sign to the divisor."""
    remainder = apply(Op.TRUNCMOD, a, b)
    truncated = apply(Op.TRUNCDIV, a, b) if root.op is Op.FLOORDIV else remainder
    low, high = bounds(b)
    positive = low >= 0 or (b.dtype is Index and high > 0)
    if positive and bounds(a)[0] >= 0:
        return truncated
    rounded_up = remainder < 0 if positive else remainder.ne(0) & ((remainder ^ b) < 0)
    return where(rounded_up, truncated - 1 if root.op is Op.FLOORDIV else remainder + b, truncated)


def _unconditional(*values: Node) -> bool:
    """Whether their bounds hold even behind a false gate, where arithmetic still runs."""
    return all(each.op is not Op.WITHIN for each in walk(values))


def _may_trap(divisor: Node) -> Node:
    return divisor.eq(0) | divisor.eq(-1) if divisor.dtype.is_signed else divisor.eq(0)


def _safe_divisor(divisor: Node) -> Node:
    return where(_may_trap(divisor), divisor.like(1), divisor)


@rule(Pattern((Op.TRUNCDIV, Op.TRUNCMOD), _WRAPPING, _OPERANDS, name="root"))
def guard_divisor(root: Node, a: Node, b: Node) -> Node | None:
    """Divide by 1 in place of 0 or -1. The remainder is then right, and the quotient is a * b."""
    if b.op is Op.WHERE and b is _safe_divisor(b.operands[2]):
        return None
    low, high = bounds(b)
    if (low > 0 or high < -1) and _unconditional(b):
        return None
    if high < 0 and bounds(a)[0] > -(2 ** (a.dtype.bits - 1)) and _unconditional(a, b):
        return None
    result = apply(root.op, a, _safe_divisor(b))
    return where(_may_trap(b), a * b, result) if root.op is Op.TRUNCDIV else result


def _in_range(amount: Node) -> Node:
    return (amount & -amount.dtype.bits).eq(0)


def _safe_amount(amount: Node) -> Node:
    return where(_in_range(amount), amount, amount.dtype.bits - 1)


@rule(Pattern((Op.SHL, Op.SHR, Op.LSHR), _WRAPPING, _OPERANDS, name="root"))
def guard_shift(root: Node, a: Node, b: Node) -> Node | None:
    """A shift that is too long leaves zeros, or the sign as the longest legal shift does."""
    low, high = bounds(b)
    if low >= 0 and high < a.dtype.bits and _unconditional(b):
        return None
    if b.op is Op.WHERE and b is _safe_amount(b.operands[1]):
        return None
    result = apply(root.op, a, _safe_amount(b))
    return result if root.op is Op.SHR and a.dtype.is_signed else where(_in_range(b), result, 0)
