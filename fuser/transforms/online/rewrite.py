"""A leader and its followers become one state, and a formula of its members for each of them."""

from __future__ import annotations

import math
from itertools import count

from fuser.ir import (
    Copy,
    Member,
    Pointwise,
    Reduce,
    TensorView,
    Value,
    cast_of,
    define,
    tensor_like,
)
from fuser.symbolic import (
    ONE,
    DataType,
    Node,
    Op,
    cast,
    const,
    simplify,
    var,
    walk,
    where,
)
from fuser.symbolic.combiners import (
    Combiner,
    Exponentials,
    Extreme,
    Moments,
    Places,
    identity,
    safe_scale,
)
from fuser.transforms.exponentials import LOWEST_NORMAL
from fuser.transforms.online.laws import Chain, Follower


def reduce_online(chain: Chain, for_gpu: bool) -> TensorView:
    """Compute the reductions of `chain` from one new state, and return that."""
    leader = chain.leader
    expr = leader.definition
    assert isinstance(expr, Reduce)
    state = TensorView(f"{leader.name}_state", leader.dtype, [x.clone() for x in leader.root])
    if expr.op is Op.ADD:
        _from_moments(chain, state, expr.operands[0], for_gpu)
    else:
        _from_extreme(chain, state, expr, for_gpu)
    return state


def member(state: TensorView, number: int, dtype: DataType) -> TensorView:
    tv = tensor_like(state, f"{state.name}{number}", dtype)
    return define(Member("member", tv, (state,), number))


def _from_extreme(chain: Chain, state: TensorView, leader: Reduce, for_gpu: bool) -> None:
    assert isinstance(leader.op, Op)
    laws = tuple(x.law for x in chain.followers if not isinstance(x.law, int))
    if for_gpu:
        laws = tuple(Exponentials(LOWEST_NORMAL) if x == Exponentials() else x for x in laws)
    terms = [  # the law has made sure that places fit 32 bits
        cast_of(x.terms, f"{x.tv.name}_places", DataType.Int32)
        if isinstance(x.law, Places)
        else const(1, state.dtype)
        for x in chain.followers
    ]
    _define(state, Extreme(leader.op, laws), leader.operands[0], *terms)
    formulas = _Formulas()
    peak = formulas.of(member(state, 0, state.dtype))
    for number, (follower, law, term) in enumerate(zip(chain.followers, laws, terms), 1):
        value, given = formulas.of(member(state, number, term.dtype)), formulas.given(follower)
        if isinstance(law, Places):
            # No term equals a NaN peak, and the state then still holds its identity.
            result = where(value.eq(identity(law.op, value.dtype)), given, cast(value, given.dtype))
        else:
            result = law.result(value, peak, given)
        formulas.redefine(follower.tv, result)
    formulas.redefine(chain.leader, peak)


def _from_moments(chain: Chain, state: TensorView, summed: Value, for_gpu: bool) -> None:
    """The last correction is made in Double, so that it adds no rounding."""
    x = chain.followers[0].terms
    sums = (each.tv.definition for each in chain.followers)
    asked = (
        y.output.dtype for y in sums if isinstance(y, Reduce) and not (for_gpu and y.is_widened)
    )
    wide = max([x.dtype, *asked], key=lambda dtype: dtype.bits)
    terms = math.prod((y.extent for y in state.root if y.is_reduction), start=ONE)
    totals, scale = [summed], min(chain.scale, safe_scale(simplify(terms)))
    if scale < chain.scale:
        scaled = tensor_like(x, f"{state.name}_scaled", x.dtype)
        totals.insert(0, define(Pointwise("mul", scaled, (x, const(scale, x.dtype)), Op.MUL)))
    total, *others = totals
    zero, moments = identity(Op.ADD, wide), Moments(x.dtype, scale, for_gpu, len(others))
    _define(state, moments, const(1, wide), total, x, zero, zero, *others)
    types = [DataType.Double, x.dtype, x.dtype, *[DataType.Double] * 2, *[x.dtype] * len(others)]
    formulas = _Formulas()
    final = tuple(formulas.of(member(state, *each)) for each in enumerate(types))
    for follower in chain.followers:
        assert isinstance(follower.law, int)
        results = moments.results(final, formulas.given(follower))
        formulas.redefine(follower.tv, results[follower.law - 1])
    formulas.redefine(chain.leader, final[-1 if others else 1] + 0)  # a sum is never -0.0


def _define(state: TensorView, combiner: Combiner, *terms: Value) -> None:
    define(Reduce(type(combiner).__name__.lower(), state, terms, combiner))


class _Formulas:
    """Scalar formulas over tensors of one shape, and the tensors that compute them."""

    def __init__(self) -> None:
        self._tensors: dict[Node, TensorView] = {}
        self._given: dict[TensorView, Node] = {}

    def of(self, tv: TensorView) -> Node:
        self._tensors[symbol := var(f"%{tv.name}", tv.dtype)] = tv
        return symbol

    def given(self, follower: Follower) -> Node:
        """`follower.given`, without the reduced axes."""
        value, tv = follower.given, follower.tv
        if isinstance(value, Node):
            return value
        if value not in self._given:
            reduced = tuple(at for at, x in enumerate(tv.root) if x.is_reduction)
            kept = tensor_like(tv, f"{tv.name}_given", value.dtype)
            self._given[value] = self.of(define(Copy("squeeze", kept, (value,), reduced)))
        return self._given[value]

    def redefine(self, tv: TensorView, formula: Node) -> None:
        formula, tensors, numbers = simplify(cast(formula, tv.dtype)), self._tensors, count()
        for x in walk([formula]):
            if x not in tensors and any(y in tensors for y in x.operands):
                step = tensor_like(tv, f"{tv.name}_step{next(numbers)}", x.dtype)
                operands = tuple(tensors.get(y, y) for y in x.operands)
                tensors[x] = define(Pointwise(x.op.name.lower(), step, operands, x.op))
        tv.root = tv.logical = tv.loop = tv.axes
        define(Copy("set", tv, (tensors[formula],)))
