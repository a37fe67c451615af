import itertools
import math
import random

import numpy as np
import pytest

from fuser.errors import InternalError
from fuser.symbolic import DataType, Op, apply, cast, const, evaluate, var
from tests.symbolic import oracle

TYPES = [DataType.Bool, *oracle.INTEGERS, *oracle.FLOATS]


def check(root, leaves, rows):
    columns = {x: np.array(column).astype(x.dtype.numpy) for x, column in zip(leaves, zip(*rows))}
    results = evaluate(root, columns)
    assert results.dtype == root.dtype.numpy
    for row, result in zip(rows, results.tolist()):
        assert oracle.bits(result) == oracle.bits(oracle.run(root, dict(zip(leaves, row)))), row


@pytest.mark.parametrize("dtype", oracle.INTEGERS)
def test_integer_ops_are_total(dtype):
    low, high = oracle.limits(dtype)
    values = [x for x in (low, high, -7, -1, 0, 1, 2, dtype.bits - 1, dtype.bits) if x >= low]
    leaves = var("a", dtype), var("b", dtype)
    for op in oracle.INTEGER_BINARY_OPS:
        check(apply(op, *leaves), leaves, list(itertools.product(values, repeat=2)))


def awkward_values(dtype):
    """Values on and beside the ties of every narrower float, and beside every integer limit."""
    if dtype is DataType.Bool:
        return [False, True]
    ties = [2**top + 2 ** (top - digits) for top in (12, 30, 62) for digits in (8, 11, 24)]
    values = [tie + step for tie in ties if isinstance(tie, int) for step in (-1, 0, 1)]
    values += [2**bits + step for bits in (0, 7, 8, 15, 31, 63) for step in (-1, 0)]
    if dtype.is_float:
        values += [1 + 2.0**-digits + step for digits in (8, 11) for step in (0, 2.0**-40)]
        values += [0.0, 0.9, 2.0**-134 + 2.0**-170, 2.0**-25 + 2.0**-70, 1e300, math.inf, math.nan]
    return [oracle.fit(signed, dtype) for value in values for signed in (value, -value)]


@pytest.mark.parametrize("source", TYPES)
def test_casts_round_once_and_saturate(source):
    x = var("x", source)
    for target in TYPES:
        check(cast(x, target), [x], [(value,) for value in awkward_values(source)])


def test_constants_round_once():
    assert const(1 + 2.0**-8 + 2.0**-40, DataType.BFloat16).arg == 1 + 2.0**-7
    assert const(2**62 + 2**38 + 1, DataType.Float).arg == 2**62 + 2**39


@pytest.mark.parametrize("dtype", [DataType.Float, DataType.Double])
def test_multiply_add_rounds_once(dtype):
    rng = random.Random(0)
    digits, top = oracle.FLOATS[dtype]
    special = [0.0, -0.0, 1.0, -1.0, 2.0**top, 2.0 ** (2 - top - digits), math.inf, math.nan]
    rows = list(itertools.product(special, special, [*special, -(2.0**top), -math.inf]))
    # The product falls just short of a tie, which rounding it first would reach.
    ulp = 2.0 ** (1 - digits)
    rows.append((1 + ulp, (1 - ulp) * ulp / 2, 1 + ulp))
    for _ in range(500):
        a, b = (rng.uniform(-2, 2) * 2.0 ** rng.randint(-top // 2, top // 2) for _ in "ab")
        c = -a * b * rng.choice([1, rng.random(), 2.0**-digits])
        rows.append(tuple(oracle.fit(value, dtype) for value in (a, b, c)))
    leaves = [var(name, dtype) for name in "abc"]
    check(apply(Op.FMA, *leaves), leaves, rows)


def test_arrays_broadcast():
    x, y = var("x"), var("y")
    result = evaluate(x * 10 + y, {x: np.arange(2)[:, None], y: np.arange(3)})
    assert result.tolist() == [[0, 1, 2], [10, 11, 12]]


def test_a_missing_leaf_is_named():
    with pytest.raises(InternalError, match="height"):
        evaluate(var("height") + 1, {})
