"""Rules on wrapping integers, floats, casts, vectors, memory and reductions."""

import math

import pytest

from fuser.symbolic import (
    FALSE,
    NOTHING,
    TRUE,
    DataType,
    Op,
    apply,
    bitcast,
    buffer,
    cast,
    const,
    lane,
    load,
    loop,
    node,
    pack,
    shuffle,
    simplify,
    splat,
    store,
    substitute,
    var,
    where,
)
from tests.symbolic import oracle

Int8, UInt8, Float, Bool = DataType.Int8, DataType.UInt8, DataType.Float, DataType.Bool
n, small, digit = var("n", Int8), var("small", Int8, -9, 9), var("digit", Int8, 0, 3)
positive, byte = var("positive", Int8, 1, 9), var("byte", UInt8)
f, g, h = var("f", Float), var("g", Float), var("h", DataType.BFloat16)
p, q = var("p", Bool), var("q", Bool)


def assert_same_bits(before, after):
    for values in oracle.all_inputs(before):
        assert oracle.bits(oracle.run(before, values)) == oracle.bits(oracle.run(after, values))


LAWS = [
    (n.like(100) + 100, n.like(-56)),
    (cast(f.like(300.5), UInt8), byte.like(255)),
    *((x, n) for x in (cast(n, Int8), apply(Op.NEG, -n), n * 1, n + 0, n // 1, n & n)),
    *((x, n.like(0)) for x in (n * 0, n - n, n % 1, n % n)),
    (apply(Op.MAX, n, n.like(-128)), n),
    (apply(Op.MAX, p, FALSE), p),
    (apply(Op.MAX, small, positive + 8), positive + 8),
    (where(p, f, f), f),
    (where(FALSE, f, g), g),
    (where(~p, f, g), where(p, g, f)),
    (where(p, TRUE, FALSE), p),
    (p & ~p, FALSE),
    (p < FALSE, FALSE),
    (apply(Op.LT, TRUE, p), FALSE),
    (n * -1, -n),
    (n // -1, -n),
    (positive // positive, n.like(1)),
    (small * 3 // 3, small),
    (n // 3 // 5, n // 15),
    (n - 3 + 10, n + 7),
    (n * 3 * 50, n * -106),
    (n * 3 + 4 * n, n * 7),
    (n + n * 3, n * 4),
    (n // 5 * 5 + n % 5, n),
    ((4 * small + digit) // 4, small),
    ((4 * small + digit) % 4, digit),
    (3 + small < 5, small < 2),
    (-small < 5, small > -5),
    (small < 10, TRUE),
    (~(n < small), small <= n),
    *((x, f) for x in (f * 1, f + -0.0, f - 0.0, f / 1, apply(Op.NEG, -f))),
    (f * -1, -f),
    (f / 4, f * 0.25),
    (cast(cast(h, Float), h.dtype), h),
    (cast(cast(n, DataType.BFloat16), Int8), n),
    (lane(pack(f, g), 1), g),
    (lane(splat(f, 4), 3), f),
    (pack(f, f, f), splat(f, 3)),
    (splat(f, 4) * splat(g, 4) + 2, splat(simplify(f * g + 2), 4)),
    (where(splat(p, 2), pack(f, g), 0), where(p, pack(f, g), 0)),
]


@pytest.mark.parametrize(("before", "after"), LAWS, ids=repr)
def test_law(before, after):
    assert simplify(before) is after
    assert_same_bits(before, after)


FALLACIES = [
    # Floats.
    (f * 0, f.like(0)),
    (f - f, f.like(0)),
    (f / f, f.like(1)),
    (f * g / g, f),
    (f / g / 3, f / (g * 3)),
    (f + 0.0, f),
    (f + 1 + 1, f + 2),
    (f * 3 * 0.25, f * 0.75),
    (f / 7, f * (1 / 7)),
    (f / 2.0**-149, f * 2.0**149),
    (f.eq(f), TRUE),
    (f <= math.inf, TRUE),
    (~(f < g), g <= f),
    (f >= g, -f < 1 - g),
    (cast(cast(f, h.dtype), Float), f),
    (cast(cast(h, DataType.Half), h.dtype), h),
    # Wraparound.
    (n * 3 // 3, n),
    (n // n, n.like(1)),
    ((n * 4 + digit) // 4, n),
    ((small * 3 + digit) // 3, small),
    (n // 16 // 17, n // (16 * 17)),
    (n // 0 * 0 + n % 0, n),
    (n + 3 < 5, n < 2),
    (-n < 5, n > -5),
    (cast(cast(n, Bool), Int8), n),
    (apply(Op.MIN, byte, byte.like(5)), -apply(Op.MAX, -byte, -byte.like(5))),
    # Truncation is not floor.
    (apply(Op.TRUNCDIV, var("x"), const(2)), var("x") // 2),
    (apply(Op.TRUNCMOD, var("x"), const(4)) >= 0, TRUE),
]


@pytest.mark.parametrize(("before", "tempting"), FALLACIES, ids=repr)
def test_fallacy_is_resisted(before, tempting):
    with pytest.raises(AssertionError):
        assert_same_bits(before, tempting)
    assert_same_bits(before, simplify(before))


def test_an_iotas_neighbours_meet_in_32_bits():
    def tap(place, offset):
        return simplify(cast(cast(place, DataType.Int) * 2 + offset, DataType.Int32))

    at = var("at", low=0)
    assert tap(at + 1, -1) is tap(at, 1) is not tap(at, 2)
    assert substitute(tap(at, -3), {at: const(7)}) is const(11, DataType.Int32)


def test_commuted_operands_merge():
    assert simplify(f * g) is simplify(g * f)
    assert simplify(n.ne(small)) is simplify(small.ne(n))
    assert simplify(p | q) is simplify(q | p)


def test_bitcasts():
    assert simplify(bitcast(f.like(1.0), DataType.Int32)).arg == 0x3F800000
    assert simplify(bitcast(bitcast(f, DataType.Int32), Float)) is f


def test_approximate_functions_and_nan_payloads_are_not_folded():
    for kept in (apply(Op.SIN, f.like(1e9)), bitcast(const(0x7F800001, DataType.Int32), Float)):
        assert simplify(kept) is kept


memory = node(Op.VERSION, Float, (buffer("t", Float),), 0)
at = loop("at", 8)
left, right = load(memory, at, TRUE, 4), load(memory, at + 4, TRUE, 4)


def test_lanes_are_traced_through_shuffles():
    evens, odds = shuffle([left, right], [0, 2, 4, 6]), shuffle([left, right], [1, 3, 5, 7])
    assert simplify(lane(evens, 3)) is lane(right, 2)
    assert simplify(shuffle([evens, odds], [0, 4, 1, 5])) is left
    assert simplify(shuffle([left, right], [4, 5, 6, 7])) is right
    assert simplify(shuffle([left], [0, 1])) is shuffle([left], [0, 1])


def test_only_all_lanes_in_order_give_the_vector_back():
    total = node(Op.REDUCE, Float, (left.like(0), left, at), Op.ADD, 4)
    assert simplify(pack(*(lane(total, k) for k in range(4)))) is total
    for lanes in ([0, 1], [1, 0, 2, 3]):
        assert simplify(pack(*(lane(left, k) for k in lanes))).op is Op.PACK


def test_gates():
    def gated(gate):
        return node(Op.LOAD, Float, (memory, at, gate, splat(f, 4)), None, 4)

    assert simplify(gated(at < 0)) is splat(f, 4)
    assert simplify(gated(at < 8)) is left
    assert simplify(gated(splat(p, 4))) is gated(p)
    assert simplify(store(memory, at, right, splat(at < 0, 4))) is NOTHING


def test_storing_back_a_loaded_value():
    assert simplify(store(memory, at, left, p)) is NOTHING
    assert simplify(store(memory, at, where(p, right, left), TRUE)) is store(memory, at, right, p)
    expected = simplify(store(memory, at, right, q & ~p))
    assert simplify(store(memory, at, where(p, left, right), q)) is expected


def test_a_store_that_may_change_memory_stays():
    later, unversioned = node(Op.VERSION, Float, memory.operands, 1), memory.operands[0]
    for kept in (
        store(later, at, left, TRUE),
        store(memory, at, right, TRUE),
        store(memory, at, load(memory, at, p), TRUE),
        store(unversioned, at, load(unversioned, at, TRUE), TRUE),
    ):
        assert simplify(kept) is kept


def total(initial, term, index):
    return node(Op.REDUCE, term.dtype, (initial, term, index), Op.ADD)


def test_reductions_with_no_loop():
    assert simplify(total(f, g, loop("r", 1))) is simplify(f + g)
    assert simplify(total(f, g, loop("r", 0))) is f


def test_an_invariant_addend_is_multiplied_by_the_trips():
    index = loop("r", var("trips", low=-1, high=3))
    before = total(digit, cast(index, Int8) - small, index)
    after = simplify(before)
    assert total(digit, cast(index, Int8), index) in after.operands
    assert_same_bits(before, after)


def test_floats_and_loads_stay_in_a_sum():
    maybe_empty = loop("r", var("trips", low=0))
    loaded = load(buffer("u", Int8), const(0), TRUE)
    for kept in (total(f, g, at), total(n, loaded, maybe_empty)):
        assert simplify(kept) is kept


def test_an_iota_is_divided_as_an_index():
    row = var("row", DataType.Index)
    iota = cast(row * 8 + 5, DataType.Int)
    assert simplify(iota % 4) is iota.like(1)
    assert simplify(iota // 4) is simplify(cast(row * 2 + 1, DataType.Int))
    assert simplify(iota // -4).dtype is simplify(iota // -4).operands[0].dtype


def test_integer_arithmetic_on_an_index_is_an_index_unless_it_wraps():
    position = var("position", low=0, high=100)
    small = cast(position, DataType.Int8)

    assert simplify(cast(100 - small, DataType.Index)) is simplify(100 - position)
    assert simplify(cast(small * 2, DataType.Index)).op is Op.CAST


def test_an_ordering_of_iotas_is_one_of_indices_unless_it_wraps():
    row, column = var("row", low=0, high=100), var("column", low=0, high=100)
    above = cast(column, DataType.Int) - cast(row, DataType.Int)

    assert simplify(above > 3) is simplify(column - row > 3)
    assert simplify(above * 2**60 > 3).operands[1].dtype is DataType.Int


def test_a_flip_of_any_length_has_a_stride():
    size = var("size", low=2)
    position = loop("i", size)
    backwards = cast(size - 1, DataType.Int) - cast(position, DataType.Int)

    assert simplify(cast(backwards, DataType.Index)) is simplify(size - 1 - position)
