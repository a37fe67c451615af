import itertools
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import fuser
from fuser.lower.legalize import legal_rules
from fuser.symbolic import (
    ELEMENT_TYPES,
    DataType,
    Op,
    apply,
    cast,
    const,
    evaluate,
    node,
    rewrite,
    splat,
    var,
    walk,
)
from fuser.target import H100, Target

Half, BFloat16, Float, Double = DataType.Half, DataType.BFloat16, DataType.Float, DataType.Double
Int32, Int, Index = DataType.Int32, DataType.Int, DataType.Index
HALVES = [Half, BFloat16]
INTEGERS = [DataType.Int8, DataType.UInt8, DataType.Int16, Int32, Int, DataType.UInt64]

CPU = Target("cpu", vector_bytes=64)
OLD_CPU = Target("old", vector_bytes=16, has_fma=False, has_half_casts=False)
NATIVE_CASTS = {
    CPU: [{Half, Float}],
    OLD_CPU: [],
    H100: [{half, wide} for half in HALVES for wide in (Float, Double)],
}

each_target = pytest.mark.parametrize("target", NATIVE_CASTS, ids=lambda target: target.name)
each_half = pytest.mark.parametrize("half", HALVES)
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered in cast")


def lower(root, target=CPU):
    return rewrite(root, legal_rules(target))


def ops(root):
    return [each.op for each in walk([root])]


def converted(values, source, result, target):
    x = var("x", source)
    return evaluate(lower(cast(x, result), target), {x: values})


def assert_same_floats(actual, expected):
    """Equal bits, except that any NaN is as good as another."""
    assert actual.dtype == expected.dtype
    nan = np.isnan(expected.astype(np.float64))
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float64)), nan)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual[~nan].view(bits), expected[~nan].view(bits))


def every_value(half):
    return np.arange(1 << 16, dtype=np.uint16).view(half.numpy)


def ties(half):
    """The Double midway between each value from 0 up and the next, which ends as infinity."""
    values = every_value(half)[: 1 << 15].astype(np.float64)
    values = np.append(values[np.isfinite(values)], 2.0 ** ml_dtypes.finfo(half.numpy).maxexp)
    return (values[:-1] + values[1:]) / 2


def around_ties(half, ties, below, above):
    """Inputs on both sides of the first ties and on them, and how each must round."""
    down = np.arange(len(ties), dtype=np.uint16)
    inputs = np.concatenate([below, ties, above])
    bits = np.concatenate([down, down + down % 2, down + 1])
    return np.concatenate([inputs, -inputs]), np.concatenate([bits, bits | 0x8000]).view(half.numpy)


@each_target
def test_only_native_half_casts_are_left(target):
    dtypes = [*ELEMENT_TYPES, Index]
    for source, result, lanes in itertools.product(dtypes, dtypes, (1, 8)):
        original = cast(splat(var("x", source), lanes), result)
        lowered = lower(original, target)

        assert (lowered.dtype, lowered.lanes) == (result, lanes)
        assert lower(lowered, target) is lowered
        if {source, result} in NATIVE_CASTS[target] or not (source.is_reduced or result.is_reduced):
            assert lowered is original
        for each in walk([lowered]):
            ends = {each.dtype, *(operand.dtype for operand in each.operands)}
            if each.op is Op.CAST and any(end.is_reduced for end in ends):
                narrows = each.dtype is DataType.Float8_e4m3fn and Float in ends
                assert ends in NATIVE_CASTS[target] or (narrows and target.has_float8_cast)


@each_target
@each_half
@pytest.mark.parametrize("result", [Half, BFloat16, Float, Double])
def test_every_half_value_becomes_the_right_float(half, result, target):
    values = every_value(half)
    expected = values.astype(np.float32).astype(result.numpy)
    assert_same_floats(converted(values, half, result, target), expected)


@each_half
@pytest.mark.parametrize("result", [DataType.Bool, *INTEGERS])
def test_every_half_value_truncates_and_saturates(half, result):
    values = every_value(half)
    exact = values.astype(np.float64)
    if result is DataType.Bool:
        expected = (exact != 0).tolist()
    else:
        low, high = np.iinfo(result.numpy).min, np.iinfo(result.numpy).max
        expected = [int(min(max(value, low), high)) for value in np.nan_to_num(exact).tolist()]
    assert converted(values, half, result, OLD_CPU).tolist() == expected


@each_target
@each_half
@pytest.mark.parametrize("source", [Float, Double])
def test_floats_round_once_at_every_tie(source, half, target):
    middle = ties(half).astype(source.numpy)
    neighbours = np.nextafter(middle, 0), np.nextafter(middle, np.inf)
    inputs, expected = around_ties(half, middle, *neighbours)
    assert_same_floats(converted(inputs, source, half, target), expected)


@each_half
def test_floats_of_every_exponent_and_payload_narrow_as_numpy_does(half):
    nans = [0x7F800001, 0x7F807FFF, 0x7FC00000, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF]
    bits = [*range(0, 1 << 32, 40_009), *range(0, 1 << 32, 1 << 23), *nans]
    values = np.array(bits, np.uint32).view(np.float32)
    assert_same_floats(converted(values, Float, half, OLD_CPU), values.astype(half.numpy))


@each_half
def test_doubles_beyond_the_range_of_float_narrow(half):
    low_nan = np.uint64(0x7FF0000000000001).view(np.float64)
    values = np.array([0, -0.0, 1e-300, -5e-324, 1e300, -1e39, np.inf, np.nan, low_nan])
    expected = np.array([0, -0.0, 0, -0.0, np.inf, -np.inf, np.inf, np.nan, np.nan], half.numpy)
    assert_same_floats(converted(values, Double, half, OLD_CPU), expected)


def round_integer(value, half):
    info = ml_dtypes.finfo(half.numpy)
    step = 1 << max(value.bit_length() - info.nmant - 1, 0)
    return float(round(Fraction(value, step)) * step)


@each_target
@each_half
@pytest.mark.parametrize("source", [*INTEGERS, Index])
def test_integers_round_once_at_every_tie(source, half, target):
    low, high = np.iinfo(source.numpy).min, np.iinfo(source.numpy).max
    middles = [int(tie) for tie in ties(half) if 2**8 < tie < high and tie.is_integer()]
    near = [sign * (tie + step) for tie in middles for step in (-1, 0, 1) for sign in (1, -1)]
    values = [value for value in (*near, *range(-300, 300), low, high) if low <= value <= high]

    actual = converted(np.array(values, source.numpy), source, half, target)

    expected = np.array([round_integer(value, half) for value in values]).astype(half.numpy)
    assert_same_floats(actual, expected)


@each_half
def test_bools_become_zero_and_one(half):
    actual = converted(np.array([False, True]), DataType.Bool, half, OLD_CPU)
    assert_same_floats(actual, np.array([0, 1], half.numpy))


def test_a_small_integer_needs_no_double():
    lowered = lower(cast(var("i", Int, 0, 4096), BFloat16))
    assert Double not in {each.dtype for each in walk([lowered])}


def truncated(a, b):
    return int(Fraction(a, b))


DIVISIONS = {
    Op.FLOORDIV: lambda a, b: a // b,
    Op.FLOORMOD: lambda a, b: a % b,
    Op.TRUNCDIV: truncated,
    Op.TRUNCMOD: lambda a, b: a - b * truncated(a, b),
}
SHIFTS = [Op.SHL, Op.SHR, Op.LSHR]


def by_the_table(op, a, b, dtype):
    if op in DIVISIONS:
        exact = DIVISIONS[op](a, b) if b else 0
    else:
        amount = b if 0 <= b < dtype.bits else dtype.bits
        exact = (
            a << amount if op is Op.SHL else (a if op is Op.SHR else a % 2**dtype.bits) >> amount
        )
    low = np.iinfo(dtype.numpy).min
    return (exact - low) % 2**dtype.bits + low


def run_as_hardware(root, values):
    """The value of `root`, if it has no step that would trap or be undefined on a machine."""
    for each in walk([root]):
        assert each.op not in (Op.FLOORDIV, Op.FLOORMOD)
        if each.op in DIVISIONS or each.op in SHIFTS:
            a, b = (evaluate(operand, values) for operand in each.operands)
            if each.op in SHIFTS:
                assert np.all((b >= 0) & (b < each.dtype.bits))
            else:
                assert not np.any((b == 0) | (b == -1) & (a == np.iinfo(a.dtype).min))
    return evaluate(root, values)


def check(op, a, b, dividends, divisors):
    """Lower `a op b`, and compare it with Python on all pairs. `b` may be a constant."""
    pairs = list(itertools.product(dividends, divisors))
    columns = np.array(pairs, a.dtype.numpy).T
    values = {leaf: column for leaf, column in zip((a, b), columns) if not leaf.is_const}
    actual = run_as_hardware(lower(apply(op, a, b)), values)
    assert actual.tolist() == [by_the_table(op, *pair, a.dtype) for pair in pairs]


def interesting(dtype):
    low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    values = [*range(-9, 10), dtype.bits - 1, dtype.bits, -dtype.bits, 64, 100, high // 2 + 1]
    return [value for value in (*values, low, low + 1, high - 1, high) if low <= value <= high]


each_integer_op = pytest.mark.parametrize("op", [*DIVISIONS, *SHIFTS])


@each_integer_op
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_ops_are_total_and_never_trap(op, dtype):
    a, values = var("a", dtype), interesting(dtype)
    check(op, a, var("b", dtype), values, values)
    for value in values:
        check(op, a, const(value, dtype), values, [value])


@each_integer_op
def test_integer_ops_are_right_whatever_the_ranges_prove(op):
    rng = random.Random(0)
    ends = [-128, -127, -9, -2, -1, 0, 1, 2, 7, 8, 127]
    for _ in range(60):
        ranges = [sorted(rng.choices(ends, k=2)) for _ in "ab"]
        a, b = (var(name, DataType.Int8, *limits) for name, limits in zip("ab", ranges))
        check(op, a, b, *([end for end in ends if low <= end <= high] for low, high in ranges))


@each_integer_op
def test_vectors_are_lowered_like_scalars_and_only_once(op):
    a, b = var("a", Int32), var("b", Int32)
    vector = lower(apply(op, splat(a, 8), splat(b, 8)))
    assert [each for each in ops(vector) if each is not Op.SPLAT] == ops(lower(apply(op, a, b)))
    assert lower(vector) is vector


@pytest.mark.parametrize("op", [Op.FLOORDIV, Op.FLOORMOD])
def test_an_index_may_be_negative(op):
    i = var("i", Index)
    check(op, i, var("n", Index), range(-20, 20), range(1, 9))
    for divisor in (1, 3, 8, -3):
        check(op, i, const(divisor), range(-20, 20), [divisor])


@pytest.mark.parametrize("lanes", [1, 8])
def test_proven_cases_are_one_instruction(lanes):
    i, n = splat(var("i", Index, 0), lanes), splat(var("n", Index, 0), lanes)
    a, small = splat(var("a", Int32), lanes), splat(var("b", Int32, 1, 31), lanes)

    assert lower(i // n) is apply(Op.TRUNCDIV, i, n)
    assert lower(i % 3) is apply(Op.TRUNCMOD, i, i.like(3))
    assert lower(a // 8) is a >> 3
    assert lower(a % 8) is a & 7
    assert lower(a << small) is a << small
    assert lower(apply(Op.TRUNCDIV, a, small)) is apply(Op.TRUNCDIV, a, small)


@each_integer_op
def test_a_range_that_needs_a_guard_does_not_excuse_a_divisor(op):
    # In the padding around `a // (iota + 1)`, the index is -1 and the result is thrown away.
    a, i = var("a", Int), var("i", Index)
    iota = cast(node(Op.WITHIN, Index, (const(10), i)), Int)
    actual = run_as_hardware(lower(apply(op, a, iota + 1)), {a: 7, i: np.arange(-3, 10)})
    assert actual[3:].tolist() == [by_the_table(op, 7, b, Int) for b in range(1, 11)]


@pytest.mark.parametrize(("high", "is_narrowed"), [(2**30, True), (2**31, False)])
def test_a_vector_of_small_integers_is_converted_from_32_bits(high, is_narrowed):
    x = var("x", Int, -5, high)

    lowered = lower(cast(splat(x, 8), Float))

    assert any(each.dtype is Int32 for each in walk([lowered])) == is_narrowed


@pytest.mark.parametrize("start", [-(2**30), 2**30 - 64, 2**31 - 32])
def test_positions_become_the_nearest_floats(start):
    f = fuser.jit(lambda x: x + fuser.arange(start, start + 64).float())

    assert_same_floats(f(np.zeros(64, np.float32)), np.arange(start, start + 64).astype(np.float32))
