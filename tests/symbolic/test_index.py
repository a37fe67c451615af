"""The algebra of splits, merges and guards. Each expected form is also checked by the oracle."""

import random

import pytest

from fuser.symbolic import (
    FALSE,
    TRUE,
    ZERO,
    DataType,
    Op,
    apply,
    conjunction,
    conjuncts,
    const,
    loop,
    node,
    proves,
    simplify,
    split_constant,
    split_terms,
    var,
    walk,
    where,
)
from tests.symbolic import oracle

N, M = var("N", low=2), var("M", low=2)
x, y = var("x"), var("y")
a, v, k = loop("a", M), loop("v", N), loop("k", N * M)
i, j, lane = loop("i", 1000), loop("j", 100), loop("lane", 16)
vector = loop("vector", N // 16)


def within(extent, value):
    return node(Op.WITHIN, DataType.Index, (ZERO.like(extent), value))


POLYNOMIALS = [
    ((x + 1) * (y - 2), y - 2 + x * y - 2 * x),
    ((x + y) * (x - y), x * x - y * y),
    (3 - (x + 3) + x, ZERO),
    (N * (M * 4), (2 * M) * (N * 2)),
]
DIVISIONS = [
    ((16 * i + lane) // 16, i),
    ((16 * i + lane) % 16, lane),
    ((16 * x + y) // 16, x + y // 16),
    ((a * N + v) // N, a),
    ((a * N + v) % N, v),
    ((a * N + N - 1 - v) // N, a),
    ((a * (N + 1) + loop("w", N + 1)) // (N + 1), a),
    ((a * (N // 16) + vector) % (N // 16), vector),
    ((i * N + v) // (N * M), i // M),
    ((16 * i + lane) // (16 * N), i // N),
    (N * 128 // 128, N),
    ((N * 128 + 127) // 128, N),
    (N * M // N, M),
    (N * 128 % 8, ZERO),
    ((16 * i + lane) // 48, i // 3),
    ((16 * i + lane) % 48, 16 * (i % 3) + lane),
    ((2 * j + 1) // 2, j),
    (x // 3 // 4, x // 12),
    (x // N // M, x // (N * M)),
    (x % 12 % 4, x % 4),
    (x % 12 // 4, x // 4 % 3),
    (k // N % M, k // N),
    ((lane + 40) // 32, const(1)),
    ((lane - 20) % 32, lane + 12),
    (x // -4, -x // 4),
    (x // 0 + x % 0, ZERO),
    (apply(Op.TRUNCDIV, 4 * i + 1, const(4)), i),
]
RECOMBINATIONS = [
    (x // 4 * 4 + x % 4, x),
    (y + 3 * (x % 4) + 5 + 12 * (x // 4), y + 3 * x + 5),
    (-4 * N * (x // 4) - N * (x % 4), -N * x),
    (x // 24 * 24 + x // 6 % 4 * 6 + x % 6, x),
    (x // 24 * 4 + x // 6 % 4, x // 6),
    (x // 3 % 5 * 3 + x % 3, x % 15),
    ((x + 7) // 4 * 4 + (x + 7) % 4, x + 7),
    ((6 * y + x) // 6 % 4 * 6 + (6 * y + x) % 6, (6 * y + x) % 24),
    ((x % 8 + y) // 4 * 4 + (x % 8 + y) % 4, x % 8 + y),
    ((16 * i + lane) // 48 * 48 + (16 * i + lane) % 48, 16 * i + lane),
    (x // N * N + x % N, x),
    ((x - N) // 2 // N * N + (x - N) // 2 % N, (x - N) // 2),
    ((x - N) // (4 * N) * 4 * N + (x - N) // N % 4 * N + (x - N) % N, x - N),
    (x // (N + 1) * (N + 1) + x % (N + 1), x),
    (x // (N * M) * N * M + x // N % M * N + x % N, x),
]
COMPARISONS = [
    (v < N, TRUE),
    (v >= N, FALSE),
    (v - 1 < N, TRUE),
    (a * 128 + j < M * 128, TRUE),
    (a * N + v < M * N, TRUE),
    (16 * vector + lane < N, TRUE),
    (k // N < M, TRUE),
    (x % N < N, TRUE),
    (apply(Op.MIN, x, N) <= N, TRUE),
    (16 * i + lane < 64, i < 4),
    (16 * i + lane - 64 >= 0, i > 3),
    (16 * i + lane < 16 * N, i < N),
    (i * N + v < M * N, i < M),
    (x // 4 < 3, x < 12),
    (x // 4 >= 3, x > 11),
    (i // 8 < N, i < 8 * N),
    (~(x <= y), y + 1 <= x),
    (N.eq(1), FALSE),
    (N.eq(N), TRUE),
    ((N * M).ne(N), TRUE),
    ((2 * x).eq(2 * y + 1), FALSE),
    ((2 * x + 2).eq(2 * y), y.eq(x + 1)),
]
CONDITIONS = [
    ((x < 3) & (y < 2) & (x < 3) & TRUE, (y < 2) & (x < 3)),
    ((x < 3) & (x < 9), x < 3),
    ((x < 3) | (x < 9), x < 9),
    ((x < 3) & (x >= 3), FALSE),
    ((x < 3) | (x >= 3), TRUE),
    (where(x < 3, where(x < 3, i, j), y), where(x < 3, i, y)),
    (where(x < 3, y, where(x >= 3, i, j)), where(x < 3, y, i)),
    (apply(Op.MIN, v, N), v),
    (apply(Op.MAX, N, const(1)), N),
    (loop("one", 1) + within(1, x), ZERO),
]


@pytest.mark.parametrize(
    ("before", "after"),
    POLYNOMIALS + DIVISIONS + RECOMBINATIONS + COMPARISONS + CONDITIONS,
    ids=repr,
)
def test_equal_indices_become_one_node(before, after):
    assert simplify(before) is simplify(after)
    if any(each.op is Op.WITHIN for each in walk([before])):
        return
    for values in oracle.some_inputs(before, random.Random(0), 30):
        assert oracle.run(before, values) == oracle.run(after, values)


@pytest.mark.parametrize(
    "open_question",
    [v + 3 < N, v < M, 16 * i + lane < 70, 16 * vector + lane + 1 < N, (N % 8).eq(0)],
    ids=repr,
)
def test_what_can_go_either_way_is_not_decided(open_question):
    assert not proves(open_question)
    assert not proves(~open_question)


def test_a_divisor_that_may_be_zero_is_not_cancelled():
    size = var("size", low=0, high=2)
    for index in (size * y // size, y // size * size + y % size):
        assert oracle.run(simplify(index), {size: 0, y: 5}) == 0


def test_orderings_compare_a_polynomial_with_a_constant():
    assert simplify(16 * i + lane <= 63) is (i < 4)
    guard = simplify(v + 3 < N)
    assert guard is (v - N < -3)


def test_a_loop_that_may_not_run_keeps_its_variable():
    for extent in (const(0), var("n", low=0, high=1)):
        assert simplify(loop("i", extent)) is loop("i", extent)


def test_lanes_stay_outside_a_promise():
    assert simplify(within(64, 16 * i + lane - 64)) is simplify(16 * within(4, i - 4) + lane)
    assert simplify(within(N, v)) is v
    assert proves(within(N, x) < N)


def test_split_constant_gives_neighbours_one_base():
    base = simplify(8 * i + j)
    assert split_constant(j + 8 * (i + 2) - 19) == (base, -3)
    assert split_constant(base) == (base, 0)
    assert split_constant(const(7)) == (ZERO, 7)


def test_split_terms():
    fixed, varying = split_terms((i + j) * N + j // 4 + 5, j)
    assert (fixed, varying) == (simplify(i * N + 5), simplify(j * N + j // 4))
    assert split_terms(i + 1, j) == (i + 1, ZERO)


def test_conjunctions():
    assert conjunction([]) is TRUE
    assert conjuncts(TRUE) == []
    assert set(conjuncts(conjunction([i < 4, v < N, j < 3, i < 4]))) == {i < 4, j < 3}


def test_repeated_squaring_is_not_expanded():
    index = x
    for _ in range(40):
        index = index * index + x
    assert oracle.run(simplify(index), {x: -2}) == 2
