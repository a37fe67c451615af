"""A *cascade*: products whose results are only folded along one axis, and so need not be stored.

    s[rows, n] = f(sum(q[rows, d] * k[rows, d, n] over d), ...)      the scores
    peak = max(s over n)                                             the leader
    p = exp(s - peak)
    total = sum(p over n);  o[rows, e] = sum(p * v[rows, e, n] over n)      its followers
    result = o / total

That is the *normal form*, which `normal_form.py` makes. It is an ordinary graph, and means what it
says under any schedule. But all its tensors have the axes [rows..., x, keys], where x is a first
product's depth, a second's width, or else a broadcast. And a follower's terms are linear in p. So
the keys may come in chunks, with the peak so far in place of the last, if each new peak corrects
the followers' sums by exp(old - new).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fuser.ir import Copy, Reduce, TensorView, ancestors, is_cast, producers
from fuser.ops.extents import product
from fuser.symbolic import ONE, Node

X, KEYS = -2, -1  # the last two axes


@dataclass(eq=False, repr=False)
class Leaf(Copy):
    """Where a tensor from outside enters a cascade."""


@dataclass(eq=False, repr=False)
class Result(Copy):
    """Where one leaves it, merged and permuted back into its own axes."""

    cascade: int = 0  # which tells those of one fusion apart


@dataclass(frozen=True)
class Cascade:
    results: list[TensorView]
    tvs: list[TensorView]  # from the leaves to the results
    scores: list[TensorView]  # the first products
    folds: list[TensorView]  # the reductions of the keys, among which are the second products
    leader: TensorView | None
    followers: list[TensorView]
    operands: dict[TensorView, list[TensorView]]  # the leaves of each product

    @property
    def rows(self) -> list[Node]:
        return [x.extent for x in self.scores[0].root[:X]]

    @property
    def keys(self) -> Node:
        return self.folds[0].root[KEYS].extent

    @property
    def depths(self) -> list[Node]:
        return [tv.root[X].extent for tv in self.scores]

    @property
    def widths(self) -> list[Node]:
        return [tv.root[X].extent for tv in self.folds if tv in self.operands]

    @property
    def streamed(self) -> list[TensorView]:
        """The operands that vary along the keys."""
        return [x for own in self.operands.values() for x in own if has_keys(x)]

    @property
    def given(self) -> list[TensorView]:
        """The leaves that no product takes, such as masks."""
        operands = {x for own in self.operands.values() for x in own}
        return [x for x in self.tvs if isinstance(x.definition, Leaf) and x not in operands]

    @property
    def sharing(self) -> int:
        """How many of the last row axes all the streamed operands lack: queries, and groups."""
        varies = [
            any(not tv.axes[at].is_broadcast for tv in self.streamed)
            for at in range(len(self.rows))
        ]
        return [*reversed(varies), True].index(True)

    @property
    def queries(self) -> Node:
        """The rows that each streamed element serves."""
        return product(self.rows[len(self.rows) - self.sharing :])


def has_keys(tv: TensorView) -> bool:
    return tv.axes[KEYS].extent is not ONE


def factor_of(fold: TensorView) -> TensorView:
    """The term of a fold, or for a second product the factor that comes from the scores."""
    (term,) = producers(fold)
    if fold.root[X].is_broadcast:
        return term
    return next(x for x in producers(term) if not isinstance(x.definition, Leaf))


class _Leaves:
    def __contains__(self, tv: object) -> bool:
        return isinstance(tv, TensorView) and isinstance(tv.definition, Leaf)


def find_cascades(tvs: Iterable[TensorView]) -> list[Cascade]:
    """Those with results among `tvs`, unless a cut has gone through them."""
    results: dict[int, list[TensorView]] = {}
    for tv in tvs:
        if isinstance(tv.definition, Result):
            results.setdefault(tv.definition.cascade, []).append(tv)
    return [x for own in results.values() if (x := describe(own))]


def describe(results: Sequence[TensorView]) -> Cascade | None:
    tvs = ancestors(results, _Leaves())
    if not all(tv.definition for tv in tvs):
        return None
    reductions = [tv for tv in tvs if isinstance(tv.definition, Reduce)]
    scores = [tv for tv in reductions if tv.root[X].is_reduction]
    folds = [tv for tv in reductions if tv not in scores]
    behind = {tv: ancestors(producers(tv), _Leaves()) for tv in reductions}
    leader = next((x for tv in folds for x in behind[tv] if x in folds), None)
    operands = {tv: [x for x in behind[tv] if x in _Leaves()] for tv in scores}
    for tv in folds:
        if not tv.root[X].is_broadcast:
            operands[tv] = [x for x in producers(producers(tv)[0]) if x in _Leaves()]
    followers = [tv for tv in folds if leader in behind[tv]]
    return Cascade(list(results), tvs, scores, folds, leader, followers, operands)


def before_widening(tv: TensorView) -> TensorView:
    """The half-typed tensor of which `tv` is a cast, or else itself."""
    source = producers(tv)[0] if isinstance(tv.definition, Leaf) else tv
    narrow = [x for x in producers(source) if x.dtype.is_half]
    return narrow[0] if narrow and is_cast(source) else tv
