"""Integer instructions against Python's unbounded integers."""

import math
import operator
import random
from fractions import Fraction

import numpy as np
import pytest

from tests.sim.harness import assert_same, combinations, dtype_of, evaluate, integers, wrap

INTEGERS = [f"{sign}{bits}" for sign in "su" for bits in (16, 32, 64)]
AMOUNTS = np.array([0, 1, 7, 15, 16, 31, 32, 33, 63, 64, 65, 255, 256 + 3, 2**32 - 1], np.uint32)


def values(t, count=20):
    return integers(random.Random(t), dtype_of(t), count)


def check(opcode, result_type, reference, *ranges):
    """Try every combination of the operands."""
    sources = combinations(*ranges)
    result = evaluate(f"{opcode} d0, {', '.join('abce'[: len(sources)])}", result_type, *sources)
    expected = [reference(*row) for row in zip(*(each.tolist() for each in sources))]
    assert_same(result, wrap(expected, result.dtype), *sources)


def bit(number, position):
    return number >> position & 1


def from_bits(count, function):
    return sum(function(i) << i for i in range(count))


def quotient(a, b):
    return math.trunc(Fraction(a, b))


@pytest.mark.parametrize("t", INTEGERS)
def test_arithmetic_wraps(t):
    bits, v, few = int(t[1:]), values(t), values(t, 2)
    check(f"add.{t}", t, operator.add, v, v)
    check(f"sub.{t}", t, operator.sub, v, v)
    check(f"min.{t}", t, min, v, v)
    check(f"max.{t}", t, max, v, v)
    check(f"mul.lo.{t}", t, operator.mul, v, v)
    check(f"mul.hi.{t}", t, lambda a, b: a * b >> bits, v, v)
    check(f"mad.lo.{t}", t, lambda a, b, c: a * b + c, few, few, few)
    check(f"mad.hi.{t}", t, lambda a, b, c: (a * b >> bits) + c, few, few, few)
    if bits < 64:
        wide = f"{t[0]}{2 * bits}"
        check(f"mul.wide.{t}", wide, operator.mul, v, v)
        check(f"mad.wide.{t}", wide, lambda a, b, c: a * b + c, few, few, values(wide, 2))
    if t[0] == "s":
        check(f"neg.{t}", t, operator.neg, v)
        check(f"abs.{t}", t, abs, v)


@pytest.mark.parametrize("t", INTEGERS)
def test_division_truncates_and_by_zero_gives_all_ones(t):
    v = values(t)
    check(f"div.{t}", t, lambda a, b: quotient(a, b) if b else -1, v, v)
    check(f"rem.{t}", t, lambda a, b: a - quotient(a, b) * b if b else -1, v, v)


@pytest.mark.parametrize("signs", ["uu", "us", "su", "ss"])
@pytest.mark.parametrize(
    ("name", "size", "start"), [("dp4a", 1, 0), ("dp2a.lo", 2, 0), ("dp2a.hi", 2, 2)]
)
def test_dot_products(name, size, start, signs):
    def pieces(word, size, sign):
        raw = word.to_bytes(4, "little")
        cuts = range(0, 4, size)
        return [int.from_bytes(raw[i : i + size], "little", signed=sign == "s") for i in cuts]

    def dot(a, b, c):
        return c + sum(map(operator.mul, pieces(a, size, signs[0]), pieces(b, 1, signs[1])[start:]))

    v = values("u32")
    check(f"{name}.{signs[0]}32.{signs[1]}32", "u32", dot, v, v, values("u32", 0))


def test_saturating_sums():
    v = values("s32")
    check("add.sat.s32", "s32", lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1), v, v)
    check("sub.sat.s32", "s32", lambda a, b: min(max(a - b, -(2**31)), 2**31 - 1), v, v)


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_logic_and_shifts(bits):
    t, v = f"b{bits}", values(f"b{bits}")
    check(f"and.{t}", t, operator.and_, v, v)
    check(f"or.{t}", t, operator.or_, v, v)
    check(f"xor.{t}", t, operator.xor, v, v)
    check(f"not.{t}", t, operator.invert, v)
    check(f"cnot.{t}", t, operator.not_, v)
    check(f"shl.{t}", t, lambda a, n: a << min(n, bits), v, AMOUNTS)
    for each in (t, f"u{bits}", f"s{bits}"):
        check(f"shr.{each}", each, operator.rshift, values(each), AMOUNTS)


@pytest.mark.parametrize(
    ("mode", "limit"), [("wrap", lambda n: n % 32), ("clamp", lambda n: min(n, 32))]
)
def test_funnel_shifts(mode, limit):
    ranges = values("b32", 2), values("b32", 2), AMOUNTS
    check(f"shf.l.{mode}.b32", "b32", lambda a, b, n: b << limit(n) | a >> 32 - limit(n), *ranges)
    check(f"shf.r.{mode}.b32", "b32", lambda a, b, n: b << 32 - limit(n) | a >> limit(n), *ranges)


@pytest.mark.parametrize("t", ["u32", "s32", "u64", "s64"])
def test_extracting_a_field(t):
    bits = int(t[1:])

    def extract(a, start, length):
        start, length = start % 256, length % 256
        fill = t[0] == "s" and length > 0 and bit(a, min(start + length, bits) - 1)
        return from_bits(
            bits, lambda i: bit(a, start + i) if i < min(length, bits - start) else fill
        )

    check(f"bfe.{t}", t, extract, values(t, 3), AMOUNTS, AMOUNTS)


@pytest.mark.parametrize("bits", [32, 64])
def test_inserting_a_field(bits):
    def insert(field, base, start, length):
        inside = range(start % 256, start % 256 + length % 256)
        return from_bits(bits, lambda i: bit(field, i - inside[0]) if i in inside else bit(base, i))

    v = wrap([0x9E3779B97F4A7C15, 0, -1], f"u{bits // 8}")
    check(f"bfi.b{bits}", f"b{bits}", insert, v, v, AMOUNTS, AMOUNTS)


@pytest.mark.parametrize("bits", [32, 64])
def test_counting_and_reversing_bits(bits):
    t, v = f"b{bits}", values(f"b{bits}")
    check(f"popc.{t}", "u32", int.bit_count, v)
    check(f"clz.{t}", "u32", lambda a: bits - a.bit_length(), v)
    check(f"brev.{t}", t, lambda a: int(f"{a:0{bits}b}"[::-1], 2), v)
    check(f"bfind.s{bits}", "u32", lambda a: max(a, ~a).bit_length() - 1, values(f"s{bits}"))
    check(f"bfind.shiftamt.u{bits}", "u32", lambda a: bits - a.bit_length() if a else -1, v)


def test_permuting_bytes():
    def permute(a, b, selectors):
        pool = (b << 32 | a).to_bytes(8, "little")
        pool += bytes(255 * (byte > 127) for byte in pool)
        return int.from_bytes(bytes(pool[int(d, 16)] for d in f"{selectors:08x}"[4:]), "big")

    low, high = wrap([0x83027180], "u4"), wrap([0x07F60594], "u4")
    check("prmt.b32", "b32", permute, low, high, values("b32", 200))


def test_every_truth_table():
    def look_up(a, b, c, table):
        return from_bits(32, lambda i: bit(table, 4 * bit(a, i) + 2 * bit(b, i) + bit(c, i)))

    a, b, c = (wrap([n], "u4") for n in (0x1234F0F0, 0x9ABCCCCC, 0x5678AAAA))
    check("lop3.b32", "b32", look_up, a, b, c, np.arange(256, dtype=np.uint32))


@pytest.mark.parametrize(("name", "operation"), [("add", operator.add), ("sub", operator.sub)])
def test_a_carry_runs_through_three_words(name, operation):
    v = values("u64", 2)[[0, 1, 4, 5, 8, 10, 11, 12]]
    sources = combinations(v, v, v, v)
    body = f"{name}.cc.u64 d0, a, c; {name}c.cc.u64 d1, b, e; {name}c.u64 d2, 0, 0"

    words = evaluate(body, "u64 u64 u64", *sources)

    rows = zip(*(each.tolist() for each in sources))
    expected = [operation(b << 64 | a, e << 64 | c) for a, b, c, e in rows]
    for i, word in enumerate(words):
        assert_same(word, wrap([n >> 64 * i for n in expected], "u8"), *sources)


def test_a_carry_runs_through_a_product():
    v = values("u32", 2)
    a, b, c = combinations(v, v, v)
    body = "mad.lo.cc.u32 d0, a, b, c; madc.hi.cc.u32 d1, a, b, c; madc.lo.u32 d2, 0, 0, 0"

    words = evaluate(body, "u32 u32 u32", a, b, c)

    expected = [x * y + (z << 32 | z) for x, y, z in zip(a.tolist(), b.tolist(), c.tolist())]
    for i, word in enumerate(words):
        assert_same(word, wrap([n >> 32 * i for n in expected], "u4"), a, b, c)


@pytest.mark.parametrize("t", INTEGERS)
def test_comparisons(t):
    names = {name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    if t[0] == "u":
        names |= {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
    v = values(t, 2)
    for name, meaning in names.items():
        check(
            f"set.{name}.s32.{t}", "s32", lambda a, b, m=meaning: -getattr(operator, m)(a, b), v, v
        )


@pytest.mark.parametrize("join", ["and", "or", "xor"])
def test_setp_joins_its_outcome_and_the_complement_with_a_predicate(join):
    a, b, c = combinations(values("s32", 2), values("s32", 2), np.array([False, True]))
    combine = getattr(np, f"logical_{join}")
    body = f"setp.lt.{join}.s32 d0|d1, a, b, !c; setp.lt.{join}.s32 d2, a, b, c"

    results = evaluate(body, "pred pred pred", a, b, c)

    expected = [combine(a < b, ~c), combine(a >= b, ~c), combine(a < b, c)]
    np.testing.assert_array_equal(results, expected)


def test_mov_packs_the_lowest_piece_first():
    a = np.array([0x4444_3333_2222_1111], np.uint64)
    body = "{ .reg .b16 x, y; mov.b64 {x, _, d0, y}, a; mov.b32 d1, {y, x}; } mov.b64 d2, {7, d1}"

    results = evaluate(body, "b16 b32 b64", a)

    assert [int(each[0]) for each in results] == [0x3333, 0x1111_4444, 0x1111_4444_0000_0007]
