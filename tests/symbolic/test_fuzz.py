"""Random expressions against the oracle: same bits, idempotence, ranges and factors."""

import math
import random

import pytest

from fuser.symbolic import (
    SIMPLIFY,
    DataType,
    Op,
    apply,
    bounds,
    cast,
    const,
    const_factor,
    divides,
    evaluate,
    lane,
    loop,
    node,
    pack,
    rewrite,
    shuffle,
    simplify,
    splat,
    substitute,
    var,
    where,
)
from tests.symbolic import oracle

N, M = var("N", low=2, high=40), var("M", low=1)
COMPARISONS = [Op.LT, Op.LT, Op.LE, Op.EQ, Op.NE]
INTEGER_OPS = [Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD] * 3 + [
    *(Op.MIN, Op.MAX, Op.TRUNCDIV, Op.TRUNCMOD, Op.AND, Op.OR, Op.XOR),
    *(Op.SHL, Op.SHR, Op.LSHR, Op.NEG, Op.ABS, Op.NOT),
]


def check(root, rng, points=12):
    simple = simplify(root)
    assert (simple.dtype, simple.lanes) == (root.dtype, root.lanes)
    assert rewrite(simple, SIMPLIFY) is simple  # with a fresh memo
    is_integer = root.dtype.is_integer and root.lanes == 1
    for values in oracle.some_inputs(root, rng, points):
        expected = oracle.run(root, values)
        # A loop whose extent was simplified is a new node with the same values.
        values |= {simplify(x): value for x, value in values.items() if x.op is Op.LOOP}
        assert oracle.bits(oracle.run(simple, values)) == oracle.bits(expected), (simple, values)
        if not root.dtype.is_float:
            for value in expected if root.lanes > 1 else [expected]:
                assert all(bounds(x)[0] <= value <= bounds(x)[1] for x in (root, simple)), values
        if is_integer:
            factor, half = const_factor(root), divides(root, 2)
            assert math.gcd(expected, factor) == factor or expected == 0
            assert half is None or 2 * oracle.run(half, values) == expected


def grow(rng, leaves, constants, ops, steps):
    """A DAG whose later nodes mostly build on the one before."""
    values, tests = list(leaves), []

    def pick():
        return rng.choice(values[-2:] if rng.random() < 0.6 else values)

    def other():
        return values[0].like(rng.choice(constants)) if rng.random() < 0.6 else rng.choice(values)

    for _ in range(steps):
        roll = rng.random()
        if roll < 0.15:
            tests.append(apply(rng.choice(COMPARISONS), *rng.sample([pick(), other()], 2)))
        elif roll < 0.22 and tests:
            a, b = rng.choice(tests), rng.choice(tests)
            tests.append(rng.choice([a & b, a | b, ~a, a ^ b, a & ~b]))
        elif roll < 0.3 and tests:
            values.append(where(rng.choice(tests), *rng.sample([pick(), other()], 2)))
        else:
            op = rng.choice(ops)
            values.append(apply(op, pick(), *(other() for _ in range(op.arity - 1))))
    return values[-2:] + tests[-2:]


def index_leaves(rng):
    choices = [
        *(loop(f"i{extent}", extent) for extent in (2, 3, 4, 8, 16, 48)),
        *(loop("n", N), loop("m", M), loop("k", N * M), loop("q", N // 4), loop("r", N + 1)),
        *(N, M, var("x"), var("y", low=-5, high=6), var("z", low=0, high=3)),
    ]
    return rng.sample(choices, 3)


def fuzz_index(rng):
    ops = [Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD] * 6
    ops += [Op.MIN, Op.MAX, Op.TRUNCDIV, Op.TRUNCMOD, Op.NEG, Op.ABS]
    for root in grow(rng, index_leaves(rng), [-4, -1, 0, 1, 2, 3, 4, 6, 8, 12, 16], ops, 9):
        check(root, rng)


def fuzz_reshapes(rng):
    """Digits written by splits and read by merges, under guards."""
    sizes = [*map(const, (2, 3, 4, 6, 8)), N, M, N + 1, N * 4]
    axes = [(loop(f"a{k}", size), size) for k, size in enumerate(rng.choices(sizes, k=3))]
    guards = []
    for _ in range(5):
        k = rng.randrange(len(axes))
        index, extent = axes[k]
        roll = rng.random()
        if roll < 0.4 and k + 1 < len(axes):
            inner, size = axes.pop(k + 1)
            axes[k] = index * size + inner, extent * size
        elif roll < 0.8:
            size = rng.choice(sizes)
            axes[k : k + 1] = [(index // size, (extent + size - 1) // size), (index % size, size)]
        else:
            shift = rng.choice([-4, -1, 2, 8])
            axes[k] = index + shift, extent
        index, extent = axes[k]
        guards.append((index >= 0) & (index < rng.choice([extent, extent - 1, *sizes])))
    flat = const(0)
    for index, extent in axes:
        flat = flat * extent + index
    for root in (flat, guards[-1] & guards[-2]):
        check(root, rng)


def fuzz_wrapping(rng):
    dtype = rng.choice([DataType.Int8, DataType.UInt8, DataType.Int32, DataType.Int])
    low, high = oracle.limits(dtype)
    leaves = [var("a", dtype), var("b", dtype, 0, 7), var("c", dtype, max(low, -6), 20)]
    leaves.append(cast(rng.choice([var("w", DataType.Int16), var("p", DataType.Bool), N]), dtype))
    constants = [low, high, -2, -1, 0, 1, 2, 3, 4, 8, 100]
    for root in grow(rng, rng.sample(leaves, 2), constants, INTEGER_OPS, 6):
        check(root, rng)
        for values in oracle.some_inputs(root, rng, 2):
            expected = oracle.run(root, values)
            assert evaluate(root, values) == expected
            assert substitute(root, {x: x.like(v) for x, v in values.items()}).arg == expected


def fuzz_floats(rng):
    dtype = rng.choice([DataType.Float, DataType.Double])
    narrow = rng.choice([DataType.Half, DataType.BFloat16, DataType.Int8])
    leaves = [var("f", dtype), cast(cast(var("g", dtype), narrow), dtype)]
    constants = [0.0, -0.0, 1.0, -1.0, 2.0, 3.0, 0.1, 2.0**-149, math.inf, math.nan]
    ops = [Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.ABS, Op.FMA]
    for root in grow(rng, leaves, constants, ops, 5):
        check(root, rng, 6)
        for values in oracle.some_inputs(root, rng, 2):
            expected = oracle.bits(oracle.run(root, values))
            assert oracle.bits(evaluate(root, values).item()) == expected


def fuzz_vectors(rng):
    dtype = rng.choice([DataType.Int8, DataType.Index])
    a, b = var("a", dtype, -9, 9), var("b", dtype, 0, 3)
    vectors = [splat(a, 4), pack(a, b, a + 1, b.like(2)), pack(b, b, b, b)]
    ops = [Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.MAX]
    for _ in range(2):
        vectors += grow(rng, vectors, [-1, 0, 1, 4], ops, 4)[:2]
        vectors.append(shuffle(rng.sample(vectors, 2), rng.choices(range(8), k=4)))
        source, order = rng.choice(vectors), rng.choice([range(4), rng.choices(range(4), k=4)])
        vectors.append(pack(*(lane(source, k) for k in order)))
    for root in (*vectors[-2:], lane(vectors[-2], 1), (vectors[-1] < 2) & (vectors[0] < 3)):
        check(root, rng, 4)


def fuzz_reductions(rng):
    dtype = rng.choice([DataType.Int8, DataType.Index])
    index = loop("r", rng.choice([0, 1, 3, var("n", low=-2, high=4), var("o", low=0, high=1)]))
    leaves = [cast(index, dtype), var("a", dtype, -9, 9)]
    term = grow(rng, leaves, [-1, 2, 100], [Op.ADD, Op.SUB, Op.MUL], 3)[1]
    check(node(Op.REDUCE, dtype, (leaves[1], term, index), rng.choice([Op.ADD, Op.MAX])), rng)


def fuzz_promises(rng):
    """A WITHIN may be assumed only where it holds, and there it must keep its value."""
    value = sum(x * rng.choice([1, 1, 4, 16]) for x in index_leaves(rng)) + rng.randrange(-20, 8)
    extent = rng.choice([const(1), const(16), const(48), N, N * 4])
    promised = node(Op.WITHIN, DataType.Index, (extent, value))
    inside = grow(rng, [promised], [2, 4, 16], [Op.ADD, Op.FLOORDIV, Op.FLOORMOD], 3)
    guard = (value >= 0) & (value < extent)
    for root in inside:
        check(guard & root if root.dtype is DataType.Bool else where(guard, root, -1), rng)


FUZZERS = [
    fuzz_index,
    fuzz_reshapes,
    fuzz_wrapping,
    fuzz_floats,
    fuzz_vectors,
    fuzz_reductions,
    fuzz_promises,
]


@pytest.mark.parametrize("fuzzer", FUZZERS)
def test_rewriting_keeps_values(fuzzer):
    for seed in range(150):
        fuzzer(random.Random(seed))
