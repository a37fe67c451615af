"""A magnitude must bound its nodes at all sizes, and be close where intervals are not."""

import itertools
import random

import numpy as np
import pytest

from fuser.symbolic import (
    Op,
    apply,
    const,
    evaluate,
    greatest_magnitude,
    loop,
    simplify,
    substitute,
    var,
    walk,
    where,
)

M, N = var("m", low=1), var("n", low=2)


def magnitude(root, sizes):
    def at_sizes(x):
        return substitute(x, {symbol: const(size) for symbol, size in sizes.items()}).arg

    nodes = list(walk([root]))
    return greatest_magnitude(nodes, [root], at_sizes)


def random_index(rng, leaves, depth):
    if not depth:
        return rng.choice([*leaves, const(rng.randint(-9, 9))])
    a, b = (random_index(rng, leaves, depth - rng.randint(1, depth)) for _ in range(2))
    divisor = rng.choice([M, N, N - 1, N * 3 + M, (N + 3) // 4, const(3), const(-2)])
    forms = [a + b, a - b, a * b, a // divisor, a % divisor, a >> 2, where(a < b, a, -b)]
    return rng.choice([*forms, apply(Op.MIN, a, b), apply(Op.MAX, a, b)])


@pytest.mark.parametrize("seed", range(4))
def test_no_value_exceeds_the_magnitude(seed):
    rng, trip = random.Random(seed), loop("i", simplify((M * N + 3) // 4))
    for _ in range(60):
        root = random_index(rng, [M, N, trip, trip], 3)
        most = magnitude(root, {M: 50, N: 70})
        for m, n in itertools.product([1, 2, 13], [2, 3, 40]):
            values = {M: np.array(m), N: np.array(n), trip: np.arange((m * n + 3) // 4)}
            assert np.abs(evaluate(root, values)).max() <= evaluate(most, values), root


def test_a_quotient_is_below_the_other_factor():
    tiles = simplify((N + 31) // 32)
    block = loop("i", simplify(tiles * M))
    most = magnitude(simplify(block // tiles * N + block % tiles * 32), {M: 5000, N: 7000})
    assert evaluate(most, {M: np.array(5000), N: np.array(7000)}) < 1.01 * 5000 * 7000
