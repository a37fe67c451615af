"""Dot products on a CPU: a short sum of products of bytes, in every lane at once.

A lane that adds 32 neighbouring bytes would load each with a stride. So lanes and terms are laid
end to end, as they lie in memory, and cut into whole vectors of bytes:

    bytes    | lane 0: 32 terms | lane 1: 32 terms |     one dense load
    DOT      |  8 partial sums  |  8 partial sums  |
    fold     neighbours are added, two vectors at a time, until each lane has one sum

Pairs of BFloat16s go the same way, on machines that have an instruction for them.

The vectoriser widens the factors, each over a lane variable that is made here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fuser.ir import TILE, ParallelType
from fuser.lower.kernel import Block, roots
from fuser.lower.opt.products import Int8, Int32, Product, UInt8, dot, products, words
from fuser.symbolic import (
    ONE,
    ZERO,
    DataType,
    Node,
    Op,
    bounds,
    cast,
    const,
    lane,
    loop,
    pack,
    shuffle,
    simplify,
    splat,
    split_terms,
    substitute,
    walk,
)
from fuser.symbolic.combiners import identity, takes_total
from fuser.target import DOT_TERMS, SHUFFLE_BYTES, WORD_BYTES, Target

CHEAP_LANES = SHUFFLE_BYTES // WORD_BYTES

Fold = tuple[Node, ParallelType]  # the loop of a reduction
Widen = Callable[[Node, int], Node]  # a scalar that varies by lane, as a vector of so many


def is_dot(x: Node) -> bool:
    """Whether `x` sums products of bytes over a loop that groups of four fill, or is a pair."""
    if _pair(x):
        return True
    if not (x.op is Op.REDUCE and x.arg is Op.ADD and x.dtype is Int32):
        return False
    _, term, index = x.operands
    extent = index.operands[0]
    if not extent.is_const or extent.arg % DOT_TERMS or products(term) is None:
        return False
    return not any(y.op is Op.REDUCE and index in y.free for y in walk([term]))


def _pair(x: Node) -> Product | None:
    """The factors, if `x` is a contraction's sum of two products of BFloat16s."""
    if x.op is not Op.REDUCE or x.arg is not Op.ADD or x.dtype is not DataType.Float:
        return None
    _, term, index = x.operands
    if term.op is not Op.FMA or not takes_total(term) or index.operands[0].uniform_value != 2:
        return None
    a, b = (y.operands[0] if y.op is Op.CAST else y for y in term.operands[:2])
    return Product(1, a, b) if a.dtype is b.dtype is DataType.BFloat16 else None


def paired_loops(body: Block, target: Target) -> set[Node]:
    """The loops over pairs that a longer sum adds first, which is how a schedule asks for dots.

    The instruction takes subnormals for zeros, as PyTorch's products do, so no other sum uses it.
    """
    sums = (x for x in walk(roots(body) if target.bfloat16_lanes else ()) if x.op is Op.REDUCE)
    return {x.operands[1].operands[2] for x in sums if _pair(x.operands[1])}


def dots_first(term: Node, folds: list[Fold]) -> tuple[Node, list[Fold]]:
    """Reorder the loops of a sum, which are listed innermost first, to start with a dot product.

    Integers add exactly in any order. A loop over lanes is split: groups of four terms go
    innermost, and the groups stay lanes.
    """
    if not folds or folds[0][1] is not ParallelType.serial or products(simplify(term)) is None:
        return term, folds
    for at, (index, parallel) in enumerate(folds):
        if parallel in TILE and index.operands[0].is_const and _extent(index) % DOT_TERMS == 0:
            before, after = folds[:at], folds[at + 1 :]
            if parallel is ParallelType.unroll or _extent(index) == DOT_TERMS:
                return term, [folds[at], *before, *after]
            word = loop(f"{index.arg}_word", _extent(index) // DOT_TERMS)
            byte = loop(f"{index.arg}_byte", DOT_TERMS)
            folds = [(byte, ParallelType.unroll), *before, (word, parallel), *after]
            return substitute(term, {index: word * DOT_TERMS + byte}), folds
    return term, folds


class _Bytes(NamedTuple):
    """One vector of a factor: `picks` from the lanes of `pieces`, which are `lanes` wide."""

    pieces: list[Node]
    lanes: int
    picks: Sequence[int]

    def words(self, widen: Widen, count: int) -> Node:
        vectors = [widen(x, self.lanes) for x in self.pieces]
        if len(vectors) == 1:
            whole = words(vectors[0])
            return whole if whole.lanes == count else splat(whole, count)
        return words(pack(*vectors) if self.lanes == 1 else shuffle(vectors, self.picks))


class DotPlan:
    """How to compute `root`, for which `is_dot` holds, in each lane of `row`, if it has lanes."""

    def __init__(self, root: Node, row: Node | None, target: Target) -> None:
        self.initial, term, self.index = root.operands
        self.row, self.rows = row, _extent(row) if row is not None else 1
        pair = _pair(root)
        phases = [term] if pair else self._phases(term)
        self.products = [pair] if pair else [y for x in phases for y in _for_target(x, target)]
        self.terms = 2 if pair else DOT_TERMS  # in a word
        length, most = _extent(self.index), target.vector_bytes // WORD_BYTES * self.terms
        by_columns = any(self._step(x, self.index) > DOT_TERMS for x in phases) and row is not None
        # A vector holds `run` terms of each of `together` lanes.
        self.run = self.terms if by_columns else math.gcd(length, most)
        self.together = math.gcd(self.rows, most // self.run)
        self.variables: set[Node] = set()
        factors = dict.fromkeys(x for each in self.products for x in (each.a, each.b))
        self.starts, self.firsts = range(0, length, self.run), range(0, self.rows, self.together)
        self.bytes = {(x, *at): each for x in factors for at, each in self._cut(x)}

    @property
    def operands(self) -> list[Node]:
        """What must be widened first."""
        return [self.initial, *(x for each in self.bytes.values() for x in each.pieces)]

    def build(self, widen: Widen) -> Node:
        lanes = self.together * self.run // self.terms
        zero = splat(identity(Op.ADD, self.initial.dtype), lanes)
        partial = []
        for first in self.firsts:
            # What is subtracted comes first: it is often the same for many rows.
            total = zero
            for sign in (-1, 1):
                total = total if total is zero else -total
                for _, a, b in (x for x in self.products if x.sign == sign):
                    for start in self.starts:
                        x, y = (self.bytes[z, first, start].words(widen, lanes) for z in (a, b))
                        total = dot(total, x, y, (a.dtype is Int8, b.dtype is Int8))
            partial.append(total)
        total = add_neighbours(partial, self.run // self.terms)
        return total if self.initial.uniform_value == 0 else widen(self.initial, self.rows) + total

    def _phases(self, term: Node) -> list[Node]:
        """Terms that take turns, as a byte's two nibbles do, are summed apart over fewer trips."""
        turns = (x for x in walk([term]) if x.op in (Op.FLOORMOD, Op.FLOORDIV))
        period = max(
            (x.operands[1].uniform_value or 1 for x in turns if x.operands[0] is self.index),
            default=1,
        )
        length, rest = divmod(_extent(self.index), period)
        if 1 < period <= DOT_TERMS and not rest and length % DOT_TERMS == 0:
            shorter = loop(f"{self.index.arg}_turn", length)
            phases = [substitute(term, {self.index: shorter * period + at}) for at in range(period)]
            if all(map(products, phases)):
                self.index = shorter
                return phases
        return [term]

    def _step(self, value: Node, index: Node) -> float:
        """The most elements that a load under `value` moves by, from one trip to the next."""
        offsets = (x.operands[1] for x in walk([value]) if x.op is Op.LOAD and index in x.free)
        parts = (split_terms(x, index)[1] for x in offsets)
        steps = (
            simplify(substitute(x, {index: ONE}) - substitute(x, {index: ZERO})) for x in parts
        )
        return max((abs(x.arg) if x.is_const else math.inf for x in steps), default=0)

    def _cut(self, factor: Node) -> Iterator[tuple[tuple[int, int], _Bytes]]:
        """The vectors of one factor, each by its first row and its first term."""
        run, together, row = self.run, self.together, self.row
        size = run * together
        picks: Sequence[int] = range(size)
        if run == self.terms and row not in factor.free:  # one word serves all lanes
            lanes, places = run, [(ZERO, self._variable(run))]
        elif row is not None and row in factor.free and self._step(factor, self.index) > DOT_TERMS:
            lanes, at = together, self._variable(together)  # terms lie far apart: interleave them
            places = [(at, const(k)) for k in range(run)]
            picks = [k % run * together + k // run for k in range(size)]
        elif row is not None and self._step(factor, row) > 2 * DOT_TERMS * run:
            lanes, at = run, self._variable(run)  # lanes lie far apart: join them
            places = [(const(k), at) for k in range(together)]
        else:
            lanes, at = size, self._variable(size)
            places = [(at // run, at % run)]
        for first in self.firsts:
            for start in self.starts:
                values = (
                    {self.index: k + start} | ({} if row is None else {row: n + first})
                    for n, k in places
                )
                yield (first, start), _Bytes([substitute(factor, x) for x in values], lanes, picks)

    def _variable(self, lanes: int) -> Node:
        if lanes == 1:
            return ZERO
        self.variables.add(variable := loop("dot.lane", lanes))
        return variable


def _extent(index: Node) -> int:
    return int(index.operands[0].arg)


def _for_target(term: Node, target: Target) -> Iterator[Product]:
    """The products of `term`, with factors of the signs that the instruction takes.

    Flipping a byte's top bit changes its sign and moves it by 128, for a second product to undo.
    """

    def readings(x: Node) -> list[Node]:
        both = x.dtype is UInt8 and bounds(x)[1] < 128
        return [x, cast(x, Int8)] if both else [x]

    def fit(sign: int, a: Node, b: Node) -> Product | None:
        pairs = (pair for x in readings(a) for y in readings(b) for pair in ((x, y), (y, x)))
        taken = (x for x in pairs if (x[0].dtype is Int8, x[1].dtype is Int8) in target.dot_signs)
        return next((Product(sign, *pair) for pair in taken), None)

    def legal(sign: int, a: Node, b: Node) -> Iterator[Product]:
        if a.is_const and -128 < a.arg < 0:
            sign, a = -sign, const(-a.arg, UInt8)
        if found := fit(sign, a, b):
            yield found
        elif a.is_const and a.arg in (128, -128):
            yield from 2 * list(legal(sign * a.arg // 128, const(64, UInt8), b))
        else:
            other = UInt8 if a.dtype is Int8 else Int8
            yield from legal(sign, cast(a, other) ^ 128, b)
            yield from legal(-sign if other is UInt8 else sign, const(128, UInt8), b)

    for sign, *factors in products(term) or ():
        # The factor that changes more often is flipped, so that the correction can be hoisted.
        a, b = sorted(factors, key=lambda x: (not x.is_const, -len(x.free)))
        yield from legal(sign, a, b)


def add_neighbours(vectors: list[Node], count: int) -> Node:
    """One vector of the sums of each `count` lanes in a row, which is a power of two.

    Shuffles within 128 bits are the cheapest, so the sums are put in order only when they must be.
    """
    width = vectors[0].lanes
    places = [range(at * width, (at + 1) * width) for at in range(len(vectors))]
    sums = [(x, list(each)) for x, each in zip(vectors, places)]  # and the place of each lane
    for step in range(count.bit_length() - 1):
        each = 1 if len(sums) % 2 else 2
        in_blocks = each == 2 and width % CHEAP_LANES == 0 and 2 << step <= CHEAP_LANES
        sums = [_add_pairs(sums[at : at + each], in_blocks) for at in range(0, len(sums), each)]
    vectors, order = [x for x, _ in sums], [place for _, each in sums for place in each]
    picks = sorted(range(len(order)), key=order.__getitem__)
    if len(vectors) == 1 and picks == order == sorted(order):
        return vectors[0]
    return pack(*vectors) if len(order) == len(vectors) else shuffle(vectors, picks)


def _add_pairs(sums: list[tuple[Node, list[int]]], in_blocks: bool) -> tuple[Node, list[int]]:
    """Add the lanes whose places are 2k and 2k + 1, for place k of one vector."""
    vectors = [x for x, _ in sums]
    at = {place: k for k, place in enumerate(place for _, each in sums for place in each)}
    evens = sorted(place for place in at if place % 2 == 0)
    if in_blocks:
        evens.sort(key=lambda place: (at[place] % vectors[0].lanes // CHEAP_LANES, at[place]))
    even, odd = (
        shuffle(vectors, picks) if len(picks) > 1 else lane(vectors[0], picks[0])
        for picks in ([at[place + first] for place in evens] for first in (0, 1))
    )
    return even + odd, [place // 2 for place in evens]
