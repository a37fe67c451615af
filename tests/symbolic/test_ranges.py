import itertools
from math import inf

import pytest

from fuser.symbolic import (
    DataType,
    Op,
    apply,
    bounds,
    cast,
    const,
    const_factor,
    divides,
    loop,
    simplify,
    var,
    where,
)
from tests.symbolic import oracle

x, i, N = var("x"), loop("i", 10), var("N", low=2)


def between(low, high, dtype=DataType.Index, name="a"):
    return var(name, dtype, low, high)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (between(-2, 3) * between(1, 4), (-8, 12)),
        (x * between(0, 0), (0, 0)),
        (loop("v", N), (0, inf)),
        (x % 4, (0, 3)),
        (apply(Op.TRUNCMOD, x, const(4)), (-3, 3)),
        (between(-7, 7) // 2, (-4, 3)),
        (apply(Op.TRUNCDIV, between(-7, 7), const(2)), (-3, 3)),
        (i // N, (0, 4)),
        ((i - 20) // N, (-10, -1)),
        (where(x < 0, i + 5, -1), (-1, 14)),
        (apply(Op.MIN, apply(Op.MAX, x, const(-1)), i), (-1, 9)),
        (i << 2, (0, 36)),
        (i >> 2, (0, 2)),
        (x & 7, (0, 7)),
        (cast(i, DataType.Int8), (0, 9)),
        (cast(i + 120, DataType.Int8), (-128, 127)),
        (between(0, 100, DataType.Int8) + 28, (-128, 127)),
        (-between(1, 5, DataType.UInt8), (0, 255)),
        (cast(var("f", DataType.Float), DataType.UInt8), (0, 255)),
        (apply(Op.ABS, var("f", DataType.Float)) >= 0, (0, 1)),
    ],
    ids=repr,
)
def test_bounds(value, expected):
    assert bounds(value) == expected


@pytest.mark.parametrize("op", oracle.INTEGER_BINARY_OPS)
@pytest.mark.parametrize("dtype", [DataType.Int8, DataType.UInt8, DataType.Index])
def test_every_value_lies_in_range(op, dtype):
    spans = [(0, 0), (0, 3), (2, 5), (125, 127), (-3, 2), (-5, -1), (-128, -126)]
    spans = spans if dtype.is_signed else [*spans[:4], (253, 255)]
    for a, b in itertools.product(spans, repeat=2):
        value = apply(op, between(*a, dtype), between(*b, dtype, "b"))
        low, high = bounds(value)
        assert all(low <= oracle.run(value, point) <= high for point in oracle.all_inputs(value))


def test_const_factor_is_the_gcd_of_all_terms():
    assert const_factor(4 * i + 1) == 1
    assert const_factor(12 * i + N * 8 * x) == 4
    assert const_factor(const(0)) == 0


def test_wraparound_destroys_a_factor():
    assert const_factor(between(0, 9, DataType.Int8) * 3) == 3
    assert const_factor(var("n", DataType.Int8) * 3) == 1
    assert divides(var("n", DataType.Int8) * 3, 3) is None


def test_divides_gives_the_exact_quotient():
    assert divides(8 * i + N * 16 * x - 24, 8) is simplify(i + 2 * N * x - 3)
    assert divides(N * i + N, N) is simplify(i + 1)
    assert divides(8 * i + 4, 8) is None
    assert divides(const(0), 0) is None
