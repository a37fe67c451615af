"""Constants, casts, floats and the integers that wrap.

Wrapping integers form a ring, so laws of `+` and `*` always hold; laws of division and order
need a proof that nothing wrapped. Floats obey almost no laws: `x*0`, `x-x`, `x/x` and `x+0.0`
each change for some infinity, NaN or signed zero, and merged constants round differently.
"""

from __future__ import annotations

import math

from fuser.symbolic.dtype import DataType
from fuser.symbolic.evaluate import evaluate
from fuser.symbolic.node import Node, apply, bitcast, cast, const, where
from fuser.symbolic.pattern import Pattern
from fuser.symbolic.ranges import LIMITS, bounds, may_wrap
from fuser.symbolic.rewrite import RuleSet, rule
from fuser.symbolic.table import APPROXIMATE, COMMUTATIVE, POINTWISE, RING, Op

INTEGERS = frozenset(dtype for dtype in DataType if dtype.is_integer)
EXACT = INTEGERS | {DataType.Bool}
FLOATS = frozenset(dtype for dtype in DataType if dtype.is_float)

anything = Pattern(name="x")
integer = Pattern(dtype=INTEGERS, name="x")
wrapping = Pattern(dtype=INTEGERS - {DataType.Index}, name="x")
real = Pattern(dtype=FLOATS, name="x")
c, d = Pattern.constant("c"), Pattern.constant("d")


def _fits(value: int, dtype: DataType) -> bool:
    return LIMITS[dtype][0] <= value <= LIMITS[dtype][1]


@rule(Pattern(POINTWISE - APPROXIMATE, operands=Pattern(Op.CONST), name="root"))
def fold_constants(root: Node) -> Node | None:
    """Approximate ops are left to the kernel, so that every copy of a value rounds alike."""
    if any(x.dtype is DataType.Index and not _fits(x.arg, DataType.Int) for x in root.operands):
        return None
    value = evaluate(root).item()
    if root.op is Op.BITCAST and math.isnan(value):
        return None  # a constant would lose the payload
    return const(value, root.dtype)


@rule(Pattern(POINTWISE | {Op.VAR, Op.WITHIN}, EXACT, name="root"))
def fold_by_range(root: Node) -> Node | None:
    low, high = bounds(root)
    return root.like(low) if low == high else None


@rule(
    Pattern(COMMUTATIVE - {Op.AND, Op.OR}, EXACT, name="root"),
    Pattern((Op.AND, Op.OR), INTEGERS, name="root"),
    Pattern((Op.ADD, Op.MUL), FLOATS, name="root"),  # MIN and MAX may tell 0.0 from -0.0 by place
)
def sort_operands(root: Node) -> Node | None:
    """One order, with a constant last, lets `a*b` and `b*a` merge."""
    a, b = root.operands
    if (a.uniform_value is not None, a.order) > (b.uniform_value is not None, b.order):
        return root.with_operands((b, a))
    return None


@rule(
    (-anything).apply(Op.NEG),
    ~(~anything),
    anything * 1,
    integer + 0,
    integer - 0,
    integer // 1,
    integer.apply(Op.TRUNCDIV, 1),
    integer | 0,
    integer ^ 0,
    integer & -1,
    Pattern((Op.SHL, Op.SHR, Op.LSHR), operands=(anything, Pattern.constant(value=0))),
    Pattern((Op.MIN, Op.MAX, Op.AND, Op.OR), operands=(anything, anything)),
)
def identity(x: Node) -> Node:
    return x


@rule(integer - integer, integer ^ integer, integer % integer, integer * 0, integer % 1)
def annihilate(x: Node) -> Node:
    return x.like(0)


@rule(anything * -1, integer // -1, 0 - integer)
def negate(x: Node) -> Node:
    return -x


@rule((real + c).named("root"), (real - c).named("root"))
def add_signed_zero(root: Node, x: Node, c: Node) -> Node | None:
    """Only `x + -0.0` and `x - 0.0` keep the sign of a zero."""
    is_negative = math.copysign(1, c.uniform_value) < 0
    return x if c.uniform_value == 0 and is_negative == (root.op is Op.ADD) else None


@rule(real / c)
def divide_by_power_of_two(x: Node, c: Node) -> Node | None:
    """Any other reciprocal is inexact."""
    if abs(math.frexp(c.uniform_value)[0]) != 0.5:
        return None
    reciprocal = x.like(1 / c.uniform_value)
    return x * reciprocal if reciprocal.uniform_value * c.uniform_value == 1 else None


@rule(integer - c)
def subtract_constant(x: Node, c: Node) -> Node:
    return x + -c


@rule((integer + c) + d)
def merge_addends(x: Node, c: Node, d: Node) -> Node:
    return x + (c + d)


@rule((integer * c) * d)
def merge_factors(x: Node, c: Node, d: Node) -> Node:
    return x * (c * d)


@rule(integer * c + integer * d, integer + integer * c)
def merge_multiples(x: Node, c: Node, d: Node | None = None) -> Node:
    return x * (c + (1 if d is None else d))


@rule(integer // integer, integer.apply(Op.TRUNCDIV, integer))
def divide_by_itself(x: Node) -> Node | None:
    low, high = bounds(x)
    return None if low <= 0 <= high else x.like(1)


@rule((integer * c).named("product") // c)
def cancel_factor(product: Node, x: Node, c: Node) -> Node | None:
    return None if c.uniform_value == 0 or may_wrap(product) else x


@rule((integer // c) // d)
def merge_divisors(x: Node, c: Node, d: Node) -> Node | None:
    first, second = c.uniform_value, d.uniform_value
    both = first * second
    return x // both if first > 0 and second > 0 and _fits(both, x.dtype) else None


@rule((integer // c) * c + integer % c)
def rejoin_division(x: Node, c: Node) -> Node | None:
    return None if c.uniform_value == 0 else x


@rule(
    Pattern(
        (Op.FLOORDIV, Op.FLOORMOD),
        INTEGERS,
        (((integer * c).named("product") + Pattern(name="low")).named("total"), c),
        name="root",
    )
)
def read_digit(root: Node, total: Node, product: Node, x: Node, c: Node, low: Node) -> Node | None:
    """`(x*c + low) // c` is `x`, and the remainder is `low`."""
    least, greatest = bounds(low)
    if least < 0 or greatest >= c.uniform_value or may_wrap(product) or may_wrap(total):
        return None
    return x if root.op is Op.FLOORDIV else low


@rule(Pattern((Op.FLOORMOD, Op.TRUNCMOD), INTEGERS, (integer, Pattern(name="divisor"))))
def small_remainder(x: Node, divisor: Node) -> Node | None:
    low, high = bounds(x)
    return x if low >= 0 and high < bounds(divisor)[0] else None


@rule((wrapping + c).named("total") < d)
def move_addend(total: Node, x: Node, c: Node, d: Node) -> Node | None:
    limit = d.uniform_value - c.uniform_value
    return x < limit if _fits(limit, x.dtype) and not may_wrap(total) else None


@rule((-wrapping).named("negated") < c)
def move_negation(negated: Node, x: Node, c: Node) -> Node | None:
    limit = -c.uniform_value
    return x > limit if _fits(limit, x.dtype) and not may_wrap(negated) else None


@rule(Pattern((Op.MIN, Op.MAX), EXACT, name="root"))
def choose_by_range(root: Node) -> Node | None:
    for smaller, larger in (root.operands, root.operands[::-1]):
        if bounds(smaller)[1] <= bounds(larger)[0]:
            return smaller if root.op is Op.MIN else larger
    return None


@rule(Pattern(Op.ABS, INTEGERS, (integer,)))
def absolute_by_range(x: Node) -> Node | None:
    low, high = bounds(x)
    return x if low >= 0 else apply(Op.NEG, x) if high <= 0 else None


@rule(Pattern((Op.CAST, Op.BITCAST), operands=(anything,), name="root"))
def cast_to_own_type(root: Node, x: Node) -> Node | None:
    return x if x.dtype is root.dtype else None


@rule(
    Pattern(Op.CAST, operands=(Pattern(Op.CAST, operands=(anything,), name="wide"),), name="root")
)
def cast_there_and_back(root: Node, wide: Node, x: Node) -> Node | None:
    """A narrowing cast rounds or wraps, and always stays."""
    return x if root.dtype is x.dtype and _holds(wide.dtype, x) else None


@rule(Pattern(Op.CAST, FLOATS, (Pattern(Op.WHERE, DataType.Double, name="x"),), name="root"))
def cast_choice_of_numbers(root: Node, x: Node) -> Node | None:
    """Python's floats are Doubles, which a kernel is better without: ptxas 13.0 miscompiles one."""
    test, *arms = x.operands
    if not all(map(_is_choice_of_numbers, arms)):
        return None
    return where(test, *(cast(arm, root.dtype) for arm in arms))


def _is_choice_of_numbers(x: Node, depth: int = 8) -> bool:
    if x.op is Op.WHERE and depth:
        return all(_is_choice_of_numbers(arm, depth - 1) for arm in x.operands[1:])
    return x.op in (Op.CONST, Op.VAR)


@rule(
    Pattern(Op.CAST, DataType.Index, (wrapping,), name="root"),
    Pattern((Op.LT, Op.LE), operands=(wrapping, Pattern()), lanes=1, name="root"),
)
def compute_as_index(root: Node, x: Node) -> Node | None:
    """An iota's arithmetic that never wraps is Index arithmetic.

    So a flip has a stride, and the mask of an assigned slice is a seam like that of a cat.
    """
    exact: dict[Node, Node] = {}
    # An ordering of indices becomes one of their difference, which must not wrap either.
    pending = [x if root.op is Op.CAST else x - root.operands[1]]
    while pending:
        if (y := pending.pop()) in exact:
            continue
        is_index = y.op is Op.CAST and y.operands[0].dtype is DataType.Index
        if not (y.is_const or is_index or y.op in RING) or may_wrap(y):
            return None
        if y.op not in RING:
            exact[y] = y.operands[0] if is_index else const(y.arg)
        elif missing := [z for z in y.operands if z not in exact]:
            pending += (y, *missing)
        else:
            exact[y] = apply(y.op, *(exact[z] for z in y.operands))
    return root.with_operands(exact[y] for y in root.operands)


_SMALL = 32
_index = Pattern(Op.CAST, DataType.Int, (Pattern(dtype=DataType.Index, name="x"),))


@rule(Pattern((Op.FLOORDIV, Op.FLOORMOD), operands=(_index, c), name="root"))
def divide_as_index(root: Node, x: Node, c: Node) -> Node | None:
    """So that lanes which have the same quotient of an iota are seen to."""
    if not (c.is_const and 0 < c.arg <= LIMITS[DataType.Int32][1]):
        return None
    return cast(apply(root.op, x, x.like(c.arg)), root.dtype)


@rule(Pattern(Op.CAST, DataType.Int32, (Pattern((Op.ADD, Op.MUL), DataType.Int, name="x"),)))
def step_as_index(x: Node) -> Node | None:
    """So that an iota's multiples are seen to be equal, as its neighbours' taps may be.

    Even a wrap would keep the low bits. The constants are small, so that no index grows much.
    """
    start, step = 0, 1
    if x.op is Op.ADD and x.operands[1].is_const:
        x, start = x.operands[0], x.operands[1].arg
    if x.op is Op.MUL and x.operands[1].is_const:
        x, step = x.operands[0], x.operands[1].arg
    if not _index.match(x) or max(abs(start), abs(step)) > _SMALL:
        return None
    return cast(cast(x.operands[0] * step + start, DataType.Int), DataType.Int32)


def _holds(dtype: DataType, x: Node) -> bool:
    """Whether every value of `x` is a value of `dtype`."""
    if x.dtype.is_float:
        while x.op in (Op.NEG, Op.ABS) and dtype is not DataType.Float8_e8m0fnu:
            (x,) = x.operands
        if x.op is Op.CAST and x.operands[0].dtype is dtype and x.dtype.holds(dtype):
            return dtype.is_float
        return dtype.is_float and dtype.holds(x.dtype)
    if dtype is DataType.Float8_e8m0fnu:
        return False
    least, greatest = LIMITS[dtype]
    if dtype.is_float:
        greatest = 2 << dtype.fraction_bits
        least = -greatest
    low, high = bounds(x)
    return least <= low and high <= greatest


@rule(Pattern(Op.BITCAST, operands=(Pattern(Op.BITCAST, operands=(anything,)),), name="root"))
def merge_bitcasts(root: Node, x: Node) -> Node:
    return bitcast(x, root.dtype)


RULES = RuleSet(
    [
        fold_by_range,
        fold_constants,
        sort_operands,
        identity,
        annihilate,
        negate,
        add_signed_zero,
        divide_by_power_of_two,
        subtract_constant,
        merge_addends,
        merge_factors,
        merge_multiples,
        divide_by_itself,
        cancel_factor,
        merge_divisors,
        rejoin_division,
        read_digit,
        small_remainder,
        move_addend,
        move_negation,
        choose_by_range,
        absolute_by_range,
        cast_to_own_type,
        cast_there_and_back,
        cast_choice_of_numbers,
        compute_as_index,
        divide_as_index,
        step_as_index,
        merge_bitcasts,
    ]
)
