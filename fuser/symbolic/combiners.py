"""Combiners: how a reduction with several accumulators joins its states.

A *state* is a tuple of *members*, and one term is a state too. A combiner says how any set of
states becomes one, as plain folds over that set, each of which may use the results of those before:

    peak = max(each.peak)        total = sum(each.total * exp(each.peak - peak))

So a tile, a vector's lanes or a block's threads need one correction for each state, and only folds
that lowering has anyway. Over two states the same formulas are the associative `combine`, which
a serial loop applies to its running state.

In the kernel IR a state is a TUPLE. The functions at the end take a plain value for a state of one
member, and an Op for its combiner, so that their callers need not tell the two apart.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add, itemgetter

from fuser.symbolic.dtype import DataType
from fuser.symbolic.node import Node, apply, cast, const, node, splat, where
from fuser.symbolic.table import Op

State = tuple[Node, ...]
Fold = Callable[[Op, Callable[[State], Node]], Node]  # by an op, of some function of each state


class Combiner(ABC):
    """A member of the result depends on no later member. So the first is a plain fold."""

    @property
    @abstractmethod
    def ops(self) -> tuple[Op, ...]:
        """For each member, the op whose identity it has in the state of no terms."""

    def is_sum(self, number: int) -> bool:
        """Whether that member adds its terms, which may therefore be given a wider type."""
        return self.ops[number] is Op.ADD

    @abstractmethod
    def merge(self, fold: Fold) -> State:
        """The state of all the states that `fold` ranges over."""

    def combine(self, a: State, b: State) -> State:
        return self.merge(_of_two(a, b))


def _of_two(a: State, b: State) -> Fold:
    return lambda op, term: apply(op, term(a), term(b))


@dataclass(frozen=True)
class Exponentials:
    """The sum of weight * exp(x - peak)."""

    lowest: float = -math.inf  # the exponential of less may be given as 0
    op = Op.ADD

    def corrected(self, value: Node, own: Node, peak: Node) -> Node:
        """`value`, which was found for the peak `own`, as it would be for `peak`."""
        arg = (self.lowest, 0.0) if own.dtype is DataType.Float else None
        factor = node(Op.EXP, own.dtype, (own - _above_lowest(peak),), arg, own.lanes)
        return value * cast(factor, value.dtype)

    def result(self, value: Node, peak: Node, shift: Node) -> Node:
        """The sum of exp(x - shift). An infinite peak has left NaN in `value`."""
        return where(peak.eq(math.inf), peak.like(1), value) * apply(
            Op.EXP, _above_lowest(peak) - shift
        )


def _above_lowest(peak: Node) -> Node:
    """So that terms which are all -inf add up to 0, and not to NaN."""
    return apply(Op.MAX, peak, peak.like(-float(peak.dtype.finfo.max)))


@dataclass(frozen=True)
class Places:
    """The least or greatest label among the terms that equal the peak."""

    op: Op
    with_nans: bool  # whether a NaN counts as equal

    def corrected(self, value: Node, own: Node, peak: Node) -> Node:
        hit = own.eq(peak) | own.ne(own) if self.with_nans else own.eq(peak)
        return where(hit, value, splat(identity(self.op, value.dtype), value.lanes))


@dataclass(frozen=True)
class Extreme(Combiner):
    """A minimum or maximum, the *peak*, and a member for each fold that depends on it."""

    op: Op
    followers: tuple[Exponentials | Places, ...]

    @property
    def ops(self) -> tuple[Op, ...]:
        return (self.op, *(x.op for x in self.followers))

    def merge(self, fold: Fold) -> State:
        peak = fold(self.op, lambda each: each[0])

        def corrected(at: int, each: State) -> Node:
            return self.followers[at].corrected(each[at + 1], each[0], peak)

        return (peak, *(fold(x.op, partial(corrected, at)) for at, x in enumerate(self.followers)))


def safe_scale(count: Node) -> float:
    """A power of two loses nothing, and keeps a sum of so many terms from overflowing."""
    return 2.0 ** -(count.arg.bit_length() if count.is_const else 32)


@dataclass(frozen=True)
class Moments(Combiner):
    """(count, total, centre, drift, squares), of which `total` is the plain sum of x * scale.

    The last two add up x - centre and its square. The centre is the mean, but for rounding, and
    the drift makes up for that when a state moves to another centre. So this is Welford's update
    with the accuracy of the corrected two-pass algorithm.

    The total gives the centre, and so must not overflow. A sum that may is a further member.
    """

    dtype: DataType  # of x, and of the centre
    scale: float
    fuses: bool  # whether the machine has a multiply-add
    sums: int = 0  # further members

    @property
    def ops(self) -> tuple[Op, ...]:
        return (Op.ADD,) * (5 + self.sums)

    def is_sum(self, number: int) -> bool:
        return number != 2

    def merge(self, fold: Fold) -> State:
        count, total = fold(Op.ADD, lambda each: each[0]), fold(Op.ADD, lambda each: each[1])
        terms = apply(Op.MAX, count, count.like(1))
        centre = cast(total / cast(terms * self.scale, total.dtype), self.dtype)
        drift = cast(fold(Op.ADD, lambda each: self.about(each, centre)[0]), count.dtype)
        if count.dtype is self.dtype:  # in which even the square of a rounding error may overflow
            rough, centre = centre, centre + drift / terms
            drift = self._add_product(drift, count, rough - centre)
        squares = fold(Op.ADD, lambda each: self.about(each, centre)[1])
        sums = (fold(Op.ADD, itemgetter(at)) for at in range(5, len(self.ops)))
        return count, total, centre, drift, squares, *sums

    def combine(self, a: State, b: State) -> State:
        """Two states have a centre that takes less work: a step from one to the other."""
        count = a[0] + b[0]
        start, end = (cast(x[2], count.dtype) for x in (a, b))
        share = b[0] / apply(Op.MAX, count, count.like(1))
        centre = cast(self._add_product(start, end - start, share), self.dtype)
        moved = zip(self.about(a, centre), self.about(b, centre))
        drift, squares = (cast(x, count.dtype) + cast(y, count.dtype) for x, y in moved)
        return count, a[1] + b[1], centre, drift, squares, *map(add, a[5:], b[5:])

    def about(self, state: State, centre: Node) -> tuple[Node, Node]:
        """The drift and the squares that `state` would have about `centre`."""
        count, _, own, drift, squares = state[:5]
        if squares.uniform_value == 0 and count.uniform_value == 1:  # one term
            wide = cast(own - centre, count.dtype)
            return own - centre, wide * wide
        step = cast(own, count.dtype) - cast(centre, count.dtype)
        moved = self._add_product(drift, count, step)
        return moved, self._add_product(squares, step, drift + moved)

    def results(self, state: State, centre: Node) -> tuple[Node, Node]:
        """The sums of x - centre and of its square. Finite terms overflow to infinity, not NaN."""
        drift, squares = self.about(state, centre)
        are_finite = apply(Op.ABS, state[1]) < math.inf
        overflowed = squares.ne(squares) & are_finite & centre.eq(centre)
        squares = where(overflowed, squares.like(math.inf), apply(Op.MAX, squares, drift.like(0)))
        if self.sums:  # from which an infinite centre may have come
            is_infinite = are_finite & apply(Op.ABS, centre).eq(math.inf)
            drift = where(is_infinite, cast(-centre, drift.dtype), drift)
        return drift, squares

    def _add_product(self, total: Node, a: Node, b: Node) -> Node:
        return apply(Op.FMA, a, b, total) if self.fuses else total + a * b


@dataclass(frozen=True)
class LogAddExp(Combiner):
    """One member: the logarithm of a sum of exponentials."""

    ops = (Op.MAX,)

    def merge(self, fold: Fold) -> State:
        peak = fold(Op.MAX, itemgetter(0))
        total = fold(Op.ADD, lambda x: apply(Op.EXP, x[0] - peak))
        return (self._above(peak, apply(Op.LOG, total)),)

    def combine(self, a: State, b: State) -> State:
        low, peak = (apply(op, a[0], b[0]) for op in (Op.MIN, Op.MAX))
        return (self._above(peak, apply(Op.LOG1P, apply(Op.EXP, low - peak))),)

    def _above(self, peak: Node, excess: Node) -> Node:
        return where(apply(Op.ABS, peak).eq(math.inf), peak, peak + excess)


def running_type(op: Op | Combiner, dtype: DataType) -> DataType:
    """Of a scan's carry. Floats are added one after another there, which takes a Double."""
    if dtype.is_float and op not in (Op.MIN, Op.MAX):
        return DataType.Double
    return dtype if dtype.bits >= 32 else DataType.Float if dtype.is_float else DataType.Int32


# States as nodes


def joined(state: Sequence[Node]) -> Node:
    if len(state) == 1:
        return state[0]
    return node(Op.TUPLE, DataType.Null, tuple(state), None, state[0].lanes)


def members(value: Node) -> State:
    if value.dtype is not DataType.Null:
        return (value,)
    if value.op is Op.SPLAT:
        return tuple(splat(x, value.lanes) for x in members(value.operands[0]))
    if value.op is Op.REDUCE:
        like = enumerate(members(value.operands[1]))
        return tuple(node(Op.MEMBER, x.dtype, (value,), at, value.lanes) for at, x in like)
    return value.operands


def identity(op: Op, dtype: DataType) -> Node:
    if op in (Op.ADD, Op.MUL):
        return const(1 if op is Op.MUL else -0.0, dtype)  # 0.0 would change a -0.0
    if dtype.is_float:
        return const(math.inf if op is Op.MIN else -math.inf, dtype)
    low = -(1 << dtype.bits - 1) if dtype.is_signed else 0
    return const(low - 1 if op is Op.MIN else low, dtype)  # one less wraps to the highest


def nothing_like(op: Op | Combiner, value: Node) -> Node:
    """The state of no terms, as a scalar with the types of `value`."""
    ops = op.ops if isinstance(op, Combiner) else (op,)
    return joined([identity(each, x.dtype) for each, x in zip(ops, members(value))])


def combine(op: Op | Combiner, initial: Node, value: Node) -> Node:
    if initial is nothing_like(op, value):
        return joined(members(value))
    if isinstance(op, Combiner):
        return joined(op.combine(members(initial), members(value)))
    if op is Op.ADD and takes_total(value):
        if value.op is Op.WHERE:
            return where(value.operands[0], combine(op, initial, value.operands[1]), initial)
        if value.op is Op.DOT:
            return value.with_operands((initial, *value.operands[1:]))
        return value.with_operands((*value.operands[:2], initial))
    return apply(op, initial, value)


def product_term(a: Node, b: Node) -> Node:
    """`a * b` as a multiply-add of nothing. A sum puts its total there, and so rounds once."""
    return apply(Op.FMA, a, b, identity(Op.ADD, a.dtype))


def takes_total(term: Node) -> bool:
    """Whether `term` is a `product_term`, one that a guard selects, or a dot product from zero."""
    if term.op is Op.DOT:
        return bool(term.operands[0].uniform_value == 0)
    if term.op not in (Op.FMA, Op.WHERE) or term.operands[2].uniform_value != 0:
        return False
    is_nothing = math.copysign(1, term.operands[2].uniform_value) < 0
    return is_nothing and (term.op is Op.FMA or takes_total(term.operands[1]))
