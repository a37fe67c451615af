import math
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.sim import exact
from tests.sim.harness import (
    BF16,
    assert_same,
    dtype_of,
    evaluate,
    integers,
    random_bits,
    special_floats,
    wrap,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INTEGERS = [f"{sign}{bits}" for sign in "su" for bits in (8, 16, 32, 64)]
FLOATS = ["f16", "bf16", "f32", "f64"]


def in_every_mode(target, source, values, suffix=""):
    body = "; ".join(
        f"cvt.{mode}{suffix}.{target}.{source} d{i}, a" for i, mode in enumerate(exact.MODES)
    )
    return zip(exact.MODES, evaluate(body, f"{target} " * 4, values))


def around(values):
    """Each value with its two neighbours."""
    bits = values.view(f"u{values.itemsize}")
    return np.concatenate([bits - 1, bits, bits + 1]).view(values.dtype)


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_float_to_float_rounds_once(target, source):
    rng, to, of = random.Random(0), dtype_of(target), dtype_of(source)
    points = np.concatenate([special_floats(to), random_bits(rng, to, 20)])
    neighbours = (points.view(f"u{to.itemsize}") + 1).view(to)
    ties = (points.astype(float) + neighbours.astype(float)) / 2
    a = np.concatenate([special_floats(of), random_bits(rng, of, 30), around(ties.astype(of))])

    for mode, result in in_every_mode(target, source, a):
        expected = [
            exact.rounded(Fraction(x), to, mode) if math.isfinite(x) and x else x
            for x in a.astype(float).tolist()
        ]
        assert_same(result, np.array(expected).astype(to), a)


@pytest.mark.parametrize("source", INTEGERS)
@pytest.mark.parametrize("target", FLOATS)
def test_integer_to_float_rounds_once(target, source):
    to, of = dtype_of(target), dtype_of(source)
    top = 1 << 8 * of.itemsize - 2
    tie = top + (top >> ml_dtypes.finfo(to).nmant + 1)
    a = np.concatenate([integers(random.Random(0), of, 30), around(wrap([tie, -tie], of))])

    for mode, result in in_every_mode(target, source, a):
        expected = [exact.rounded(Fraction(n), to, mode) for n in a.tolist()]
        assert_same(result, np.array(expected).astype(to), a)


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", INTEGERS)
def test_float_to_integer_saturates(target, source):
    to, of = dtype_of(target), dtype_of(source)
    info = np.iinfo(to)
    limits = np.array([info.min, info.max, info.max // 2, info.max * 2], float).astype(of)
    a = np.concatenate([special_floats(of), around(limits)])
    # PTX: NaN gives 0, unless either type has 64 bits.
    for_nan = 1 << info.bits - 1 if "64" in target + source else 0

    for mode, result in in_every_mode(target, source, a, "i"):
        expected = [
            for_nan if math.isnan(x) else exact.TO_WHOLE[mode](min(max(x, info.min), info.max))
            for x in a.astype(float).tolist()
        ]
        assert_same(result, wrap(expected, to), a)


@pytest.mark.parametrize("t", FLOATS)
def test_rounding_to_a_whole_float_keeps_the_sign(t):
    a = special_floats(dtype_of(t))

    for mode, result in in_every_mode(t, t, a, "i"):
        expected = [
            math.copysign(exact.TO_WHOLE[mode](x), x) if math.isfinite(x) else x
            for x in a.astype(float).tolist()
        ]
        assert_same(result, np.array(expected).astype(a.dtype), a)


@pytest.mark.parametrize("source", INTEGERS)
@pytest.mark.parametrize("target", INTEGERS)
def test_integer_to_integer_wraps_or_saturates(target, source):
    a, info = integers(random.Random(0), dtype_of(source), 30), np.iinfo(dtype_of(target))
    body = f"cvt.{target}.{source} d0, a; cvt.sat.{target}.{source} d1, a"

    wrapped, clamped = evaluate(body, f"{target} {target}", a)

    assert_same(wrapped, wrap(a.tolist(), wrapped.dtype), a)
    assert clamped.tolist() == [min(max(n, info.min), info.max) for n in a.tolist()]


def test_a_narrow_operand_is_truncated_from_its_register_and_extended_into_it():
    a = np.array([0x1234_5680, 0x7F], np.uint32)

    results = evaluate("cvt.s32.s8 d0, a; cvt.s8.u32 d1, a; cvt.u8.u32 d2, a", "s32 s32 s32", a)

    np.testing.assert_array_equal(results, [[-128, 127], [-128, 127], [128, 127]])


@pytest.mark.parametrize("half", ["f16", "bf16"])
def test_a_pair_has_its_first_operand_in_the_upper_half(half):
    a = special_floats(np.float32)
    b = a[::-1] / np.float32(3)

    pairs = evaluate(f"cvt.rn.{half}x2.f32 d0, a, b", "b32", a, b).view(dtype_of(half))

    assert_same(pairs[1::2], a.astype(pairs.dtype))
    assert_same(pairs[0::2], b.astype(pairs.dtype))


def test_a_pair_of_e4m3_rounds_to_even_and_saturates():
    a = np.array([1.0625, 1.1875, -(2.0**-9), 2.0**-10, 464, -1e9, np.inf, -np.nan], np.float32)
    expected = [0x38, 0x3A, 0x81, 0x00, 0x7E, 0xFE, 0x7E, 0x7F]

    pairs = evaluate("cvt.rn.satfinite.e4m3x2.f32 d0, a, b", "b16", a, a[::-1].copy())

    assert (pairs >> 8).tolist() == expected and (pairs & 0xFF).tolist() == expected[::-1]


@pytest.mark.parametrize(
    ("opcode", "expected"),
    [
        ("sat.f32", np.array([0, 0.5, 1, 0, 1e-40], np.float32)),
        ("ftz.f64", np.array([-2, 0.5, 2.0**20, np.nan, 0])),
        ("rn.relu.bf16", np.array([0, 0.5, 2.0**20, np.nan, 2.0**-133], BF16)),
        ("rn.satfinite.f16", np.array([-2, 0.5, 65504, np.nan, 0], np.float16)),
        ("rpi.s32", np.array([-2, 1, 2**20, 0, 1], np.int32)),
        ("rpi.ftz.s32", np.array([-2, 1, 2**20, 0, 0], np.int32)),
    ],
)
def test_clamps_and_flushing(opcode, expected):
    a = np.array([-2, 0.5, 2.0**20, np.nan, 1e-40], np.float32)

    assert_same(evaluate(f"cvt.{opcode}.f32 d0, a", opcode.split(".")[-1], a), expected, a)
