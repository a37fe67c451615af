"""Finding the reductions that obey a law, and the leaders that they depend on."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from fuser.ir import (
    Copy,
    Fusion,
    Iota,
    Pointwise,
    Reduce,
    Sizes,
    TensorExpr,
    TensorView,
    Value,
    operands_of,
)
from fuser.symbolic import (
    FALSE,
    DataType,
    Node,
    Op,
    cast,
    node,
    proves,
    simplify,
    var,
)
from fuser.symbolic.combiners import Exponentials, Places


@dataclass(frozen=True)
class Follower:
    tv: TensorView
    law: Exponentials | Places | int  # the last is a power of the deviations
    terms: TensorView  # x, or for `Places` the places
    given: Value  # u, or for `Places` what stands where there is no hit


@dataclass
class Chain:
    leader: TensorView
    scale: float = 1.0  # by which a leader that is a sum multiplies x
    followers: list[Follower] = field(default_factory=list)


def find_chains(fusion: Fusion) -> list[Chain]:
    """No reduction is in two of them."""
    plain = [x.output for x in fusion.exprs if _is_plain(x)]
    if len(plain) < 2:
        return []
    matcher, chains = _Matcher(fusion), dict[TensorView, Chain]()
    for tv in plain:
        if found := matcher.exponentials(tv) or matcher.places(tv) or matcher.deviations(tv):
            chain = chains.setdefault(found.leader, Chain(found.leader, found.scale))
            chain.followers += found.followers
    following = {x.tv for chain in chains.values() for x in chain.followers}
    return [
        chain
        for chain in chains.values()
        if chain.leader not in following and any(x.law != 1 for x in chain.followers)
    ]


def _is_plain(expr: TensorExpr | None) -> bool:
    return isinstance(expr, Reduce) and isinstance(expr.op, Op) and not expr.output.root_to_logical


def _holds(dtype: DataType, other: DataType) -> bool:
    return dtype.is_float == other.is_float and dtype.holds(other)


def _before_widening(value: Value) -> Value:
    while (source := operands_of(value, Op.CAST)) and _holds(value.dtype, source[0].dtype):
        value = source[0]
    return value


def _keeps(source: DataType, expr: Pointwise) -> bool:
    """Whether `expr` keeps every value of the type `source`."""
    return expr.op is Op.CAST and _holds(expr.output.dtype, source)


def _scales(expr: Pointwise) -> bool:
    """Whether `expr` keeps an infinity as it is, as the steps from a sum to a mean do."""
    numbers = [simplify(x) for x in expr.operands if isinstance(x, Node)]
    if not (expr.op is Op.MUL or (expr.op is Op.DIV and isinstance(expr.operands[1], Node))):
        return False
    is_size = (all(y.dtype is DataType.Index for y in x.free) for x in numbers)
    return len(numbers) == 1 and all(is_size) and not (numbers[0].is_const and numbers[0].arg <= 0)


def reduction_behind(value: Value, may_pass: Callable[[Pointwise], bool]) -> Reduce | None:
    """The one reduction that `value` is computed from, if it has its operand's axes again.

    Each element of `value` then belongs to the terms that lie at the same place in that operand.
    """
    if not isinstance(value, TensorView):
        return None
    found: set[Reduce] = set()
    pending = [(value, tuple(range(value.ndim)))]  # each with the place of every axis, or -1
    seen = set(pending)
    while pending:
        tv, places = pending.pop()
        expr, place = tv.definition, dict(zip(tv.axes, places))
        if isinstance(expr, Reduce):
            aligned = (
                x.is_reduction or x.is_broadcast or place.get(x) == at
                for at, x in enumerate(tv.root)
            )
            if len(tv.root) != value.ndim or not all(aligned):
                return None
            found.add(expr)
        elif isinstance(expr, Copy) or (isinstance(expr, Pointwise) and may_pass(expr)):
            for source in expr.producers:
                # An axis that a reshape or a slice made is in no pair.
                paired = {x: place.get(y, -1) for x, y in expr.pairs(source)}
                if (step := (source, tuple(paired.get(x, -1) for x in source.axes))) not in seen:
                    seen.add(step)
                    pending.append(step)
        else:
            return None
    return found.pop() if len(found) == 1 else None


class _Matcher:
    """Each law gives a chain of one follower, if `tv` obeys it."""

    def __init__(self, fusion: Fusion) -> None:
        self._sizes = fusion.sizes
        # Equal values get one number, so `x.float()` may be written twice.
        self._numbers: dict[Value, Hashable] = {}
        known: dict[Hashable, int] = {}
        for tv in fusion.tvs:
            key: Hashable = tv
            if isinstance(expr := tv.definition, Pointwise):
                key = (expr.op, expr.arg, tv.dtype, *map(self._number, expr.operands))
            self._numbers[tv] = known.setdefault(key, len(known))

    def _number(self, value: Value) -> Hashable:
        value = _before_widening(value)
        return self._numbers.get(value, value)

    def exponentials(self, tv: TensorView) -> Chain | None:
        match [operands_of(x, Op.SUB) for x in operands_of(_term(tv, Op.ADD), Op.EXP)]:
            case [(TensorView() as x, u)] if (
                (leader := _leader(tv, u, lambda _: True))
                and leader.op is Op.MAX
                and leader.output.dtype is tv.dtype
                and self._number(leader.operands[0]) == self._number(x)
            ):
                return Chain(leader.output, followers=[Follower(tv, Exponentials(), x, u)])
        return None

    def places(self, tv: TensorView) -> Chain | None:
        assert isinstance(tv.definition, Reduce) and isinstance(tv.definition.op, Op)
        op = tv.definition.op
        match operands_of(tv.definition.operands[0], Op.WHERE):
            case (hit, TensorView() as places, Node() as fill) if _never_wins(
                op, fill, places, self._sizes
            ):
                tests = [x for x in operands_of(hit, Op.OR) or [hit] if not _is_false(x)]
            case _:
                return None
        nans = [self._number(x) for test in tests for x in operands_of(test, Op.NE)]
        sides = [x for test in tests for x in operands_of(test, Op.EQ)]
        for x, u in (sides, sides[::-1]) if len(sides) == 2 else ():
            leader = _leader(tv, u, partial(_keeps, _before_widening(x).dtype))
            if (
                leader
                and leader.op in (Op.MIN, Op.MAX)
                and self._number(leader.operands[0]) == self._number(x)
                and nans == [self._number(x)] * 2 * (len(tests) - 1)
            ):
                follower = Follower(tv, Places(op, with_nans=bool(nans)), places, fill)
                return Chain(leader.output, followers=[follower])
        return None

    def deviations(self, tv: TensorView) -> Chain | None:
        term = _term(tv, Op.ADD)
        factors = operands_of(term, Op.MUL)
        is_square = len(set(map(self._number, factors))) == 1
        match operands_of(_before_widening(factors[0]) if is_square else term, Op.SUB):
            case (TensorView() as x, u) if x.dtype.is_float and (leader := _leader(tv, u, _scales)):
                pass
            case _:
                return None
        summed, scale = leader.operands[0], 1.0
        match operands_of(summed, Op.MUL):
            case (source, Node(op=Op.CONST, arg=factor)) if 0 < factor <= 1 and self._number(
                source
            ) == self._number(x):
                summed, scale = source, factor
        if (
            leader.op is Op.ADD
            and leader.output.dtype is x.dtype
            and self._number(summed) == self._number(x)
        ):
            return Chain(leader.output, scale, [Follower(tv, 1 + is_square, x, u)])
        return None


def _term(tv: TensorView, op: Op) -> Value:
    """What `tv` folds, if it does so by `op`; otherwise what no law matches."""
    assert isinstance(tv.definition, Reduce)
    return tv.definition.operands[0] if tv.definition.op is op else tv


def _leader(tv: TensorView, u: Value, may_pass: Callable[[Pointwise], bool]) -> Reduce | None:
    """The reduction behind `u`, if it has the very axes of `tv`."""

    def axes(x: TensorView) -> list[Hashable]:
        return [(axis.kind, axis.extent) for axis in x.root]

    leader = reduction_behind(u, may_pass)
    if not (isinstance(u, TensorView) and leader and _is_plain(leader)):
        return None
    is_invariant = all(y.is_broadcast for x, y in zip(tv.root, u.axes) if x.is_reduction)
    return leader if is_invariant and axes(leader.output) == axes(tv) else None


def _is_false(test: Value) -> bool:
    expr = test.definition if isinstance(test, TensorView) else None
    return isinstance(expr, Copy) and expr.operands[0] is FALSE


def _never_wins(op: Op, fill: Node, places: TensorView, sizes: Sizes) -> bool:
    """Whether `places` count from 0, and `op` prefers each to `fill`, which can wait until last."""
    while (expr := places.definition) and len(expr.producers) == 1 and not places.root_to_logical:
        if not (isinstance(expr, Copy) or (isinstance(expr, Pointwise) and _keeps_places(expr))):
            return False
        (places,) = expr.producers
    if not isinstance(expr, Iota) or op not in (Op.MIN, Op.MAX):
        return False
    number = fill.operands[0] if fill.op is Op.CAST else cast(fill, DataType.Index)
    last = places.shape[0] - 1
    if not (
        number.dtype is DataType.Index and proves(number >= last if op is Op.MIN else number <= 0)
    ):
        return False
    return bool(sizes.decide(last < 2**31 - 1))  # a place has 32 bits, and is never the identity


def _keeps_places(expr: Pointwise) -> bool:
    """Whether `expr` changes no number of 31 bits, as 0 + 1 * place does not."""
    dtype, place = expr.output.dtype, var("place", expr.producers[0].dtype)
    if expr.op is Op.CAST:
        return dtype in (DataType.Int32, DataType.Int)
    operands = tuple(x if isinstance(x, Node) else place for x in expr.operands)
    return simplify(node(expr.op, dtype, operands)) is place
