"""Integer divisions and shifts, which hardware does not do as the op table says.

After these rules FLOORDIV and FLOORMOD are gone, no division traps, and no shift amount is out of
range. Index is trusted: its divisors are extents, which are positive wherever code runs.
"""

from __future__ import annotations

from fuser.symbolic import (
    DataType,
    Node,
    Op,
    Pattern,
    RuleSet,
    apply,
    bounds,
    cast,
    const,
    rule,
    splat,
    walk,
    where,
)
from fuser.target import Target

_WRAPPING = [dtype for dtype in DataType if dtype.is_integer and dtype is not DataType.Index]
_OPERANDS = (Pattern(name="a"), Pattern(name="b"))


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
    positive = low >= 0 or (b.dtype is DataType.Index and high > 0)
    if positive and bounds(a)[0] >= 0:
        return truncated
    rounded_up = remainder < 0 if positive else remainder.ne(0) & ((remainder ^ b) < 0)
    return where(rounded_up, truncated - 1 if root.op is Op.FLOORDIV else remainder + b, truncated)


def _unconditional(*values: Node) -> bool:
    """Whether their bounds hold even behind a false gate, where arithmetic still runs."""
    return all(each.op is not Op.WITHIN for each in walk(values))


@rule(Pattern((Op.TRUNCDIV, Op.TRUNCMOD), DataType.Index, _OPERANDS, name="root"))
def divide_lanes_in_32_bits(root: Node, a: Node, b: Node) -> Node | None:
    """A CPU divides by a constant through a product's upper half, which 64-bit lanes lack."""
    (low, high), limit = bounds(a), 1 << 31
    fits = -limit < low and high < limit and 0 < (b.uniform_value or 0) < limit
    if not (root.lanes > 1 and fits and _unconditional(a)):
        return None
    divisor = splat(const(b.uniform_value, DataType.Int32), root.lanes)
    return cast(apply(root.op, cast(a, DataType.Int32), divisor), DataType.Index)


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


INTEGER_RULES = RuleSet([floor_by_shifting, floor_by_truncating, guard_divisor, guard_shift])


def integer_rules(target: Target) -> RuleSet:
    return INTEGER_RULES if target.simt else INTEGER_RULES + RuleSet([divide_lanes_in_32_bits])
