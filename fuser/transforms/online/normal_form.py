"""The rewrite that makes a cascade's normal form. It builds a second graph beside the first.

Views are pushed out to the leaves and the results. Whatever is the same for all keys is hoisted
out of a follower's sum, by these laws, where r and c are the same for all keys too:

    sum(exp(s - u) * w) = sum(exp(s - peak) * w) * exp(peak - u)
    sum(p / r * w) = sum(p * w) / r                      and likewise for p * r
    sum(where(c, 0, p) * w) = where(c, 0, sum(p * w))
    gather(s, label) = max(where(key == label, s, -inf))

A half type's rounding of the weights moves to p, or is skipped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial, reduce

from fuser.ir import (
    Copy,
    Fusion,
    Gather,
    IterDomain,
    IterType,
    Pointwise,
    Reduce,
    TensorView,
    Value,
    ancestors,
    define,
    merged,
    operands_of,
    producers,
    typical_count,
)
from fuser.ops.moving import gathers, views
from fuser.ops.moving.reshapes import reshape
from fuser.ops.pointwise.elementwise import emit
from fuser.symbolic import ONE, DataType, Node, Op, const, simplify
from fuser.transforms.contractions import find_contraction
from fuser.transforms.exponentials import below_peak
from fuser.transforms.online.cascades import (
    KEYS,
    Cascade,
    Leaf,
    Result,
    X,
    before_widening,
    describe,
    has_keys,
)
from fuser.transforms.online.placements import (
    Dim,
    Placement,
    Reach,
    across,
    dims_of,
    finest,
    of_operand,
)
from fuser.transforms.online.separation import rejoin, separate

MAX_DEPTH = 48  # of the ops that are looked through

Step = Callable[[TensorView], TensorView]  # what is done to a sum, in place of its terms


class _NoLawError(Exception):
    """A fold depends on another in a way that no law covers."""


def make_cascades(fusion: Fusion, pays: Callable[[Cascade], bool], has_pairs: bool) -> list[str]:
    """Rewrite in place those that pay, and return a note on each.

    With `has_pairs`, the machine multiplies BFloat16s faster than Floats.
    """
    notes: list[str] = []
    graph = cache(partial(_graph, fusion))

    def replacements(scores: TensorView) -> dict[TensorView, TensorView]:
        """Empty if no law applies, or it does not pay."""
        if not (reach := Reach(fusion, scores, *graph())).grow():
            return {}
        try:
            # The leaves divide the rows further, and tell which of them share the keys.
            trial = _Builder(fusion, reach, None, has_pairs)
            trial.results(0)
            rows = sorted(reach.rows, key=lambda x: not trial.is_streamed_along(x))
            results = _Builder(fusion, reach, rows, has_pairs).results(len(notes))
        except _NoLawError:
            return {}
        return results if (cascade := describe(list(results.values()))) and pays(cascade) else {}

    def rewrite(scores: TensorView) -> bool:
        if results := replacements(scores):
            for tv, result in results.items():
                views.redefine(fusion, tv, result)
            names = ", ".join(tv.name for tv in results)
            notes.append(f"the product {scores.name} is folded into {names}, and never stored")
            graph.cache_clear()
        return bool(results)

    for scores in filter(_is_product, fusion.tvs):
        if scores not in graph()[0] or not _is_product(scores) or rewrite(scores):
            continue
        copies, terms = separate(fusion, scores, *graph())
        if copies:
            graph.cache_clear()
            if all(map(replacements, copies)):
                for copy in copies:
                    rewrite(copy)
            else:
                rejoin(terms)
                graph.cache_clear()
    return notes


def _graph(fusion: Fusion) -> tuple[dict[TensorView, list[TensorView]], dict[TensorView, int]]:
    """Each tensor's consumers, and its place in a topological order."""
    consumers = fusion.consumers()
    return consumers, {tv: at for at, tv in enumerate(consumers)}


def _is_product(tv: TensorView) -> bool:
    expr = tv.definition
    if not (isinstance(expr, Reduce) and expr.is_product and tv.dtype.is_float):
        return False
    return tv.root == tv.logical and len(tv.root) == tv.ndim + 1


def _is_widening(tv: TensorView) -> bool:
    return any(x.dtype.bits < tv.dtype.bits for x in operands_of(tv, Op.CAST))


def _unrounded(value: Value) -> Value:
    """`value` before any casts to a half type and back."""
    while (narrow := operands_of(value, Op.CAST)) and narrow[0].dtype.is_half:
        wide = operands_of(narrow[0], Op.CAST)
        if not wide or wide[0].dtype is not value.dtype:
            break
        value = wide[0]
    return value


class _Builder:
    def __init__(
        self, fusion: Fusion, reach: Reach, rows: list[Dim] | None, has_pairs: bool
    ) -> None:
        """Without `rows` it is a trial, whose leaves are only stand-ins."""
        self.fusion, self.reach, self.has_pairs = fusion, reach, has_pairs
        self.is_trial, self.rows = rows is None, reach.rows if rows is None else rows
        self.made: dict[Hashable, TensorView] = {}  # so that equal values are one tensor
        self.late: set[TensorView] = set()  # those that depend on a fold
        self.streamed: list[Placement] = []
        self.leader: TensorView | None = None

    def is_streamed_along(self, dim: Dim) -> bool:
        return any(dim in dims_of(x) for x in self.streamed if self.reach.has_keys(x))

    def results(self, number: int) -> dict[TensorView, TensorView]:
        """For each tensor that others need, its replacement."""
        reach, twins = self.reach, dict[TensorView, TensorView]()
        # Readers do as well to widen and repeat a result for themselves.
        cheap: set[TensorView] = set()
        for tv, placement in reach.placed.items():
            twins[tv] = self._twin(tv, placement, twins)
            is_view = isinstance(tv.definition, Copy) and not cheap.isdisjoint(producers(tv))
            repeats = any(x is not ONE and not dims for x, dims in zip(tv.shape, placement))
            if repeats or (tv not in reach.outputs and (is_view or _is_widening(tv))):
                cheap.add(tv)
        needed: dict[TensorView, None] = {}
        for tv in reversed(reach.placed):
            outside = (x not in twins or (x in needed and x in cheap) for x in reach.consumers[tv])
            if tv in reach.outputs or any(outside):
                needed[tv] = None
        if any(has_keys(twins[tv]) for tv in needed):
            raise _NoLawError
        ends = [] if self.is_trial else [tv for tv in reversed(needed) if tv not in cheap]
        return {tv: self._result(tv, twins[tv], number) for tv in ends}

    def _twin(
        self, tv: TensorView, placement: Placement, twins: dict[TensorView, TensorView]
    ) -> TensorView:
        expr = tv.definition
        if tv is self.reach.scores:
            return self._scores(tv, placement)
        if isinstance(expr, Pointwise):
            is_term = self.reach.has_keys(placement) and self._width(placement) is not None

            def operand(x: TensorView) -> TensorView:
                own = of_operand(x, placement)
                return twins.get(x) or (self._operand if is_term else self._given)(x, own)

            return self._like(expr, operand)
        source = twins[producers(tv)[0]]
        if isinstance(expr, Reduce):
            return self._fold(expr, source)
        if isinstance(expr, Gather):
            index = expr.producers[1]
            return self._picked(source, self._given(index, of_operand(index, placement)))
        return source

    # The way in.

    def _scores(self, total: TensorView, placement: Placement) -> TensorView:
        (term,), kept = producers(total), iter(placement)
        product = find_contraction(total, self.fusion.sizes)
        if not product:
            raise _NoLawError
        whole = tuple((Dim(x.extent, True),) if x.is_reduction else next(kept) for x in total.root)
        if len(product.between) > MAX_DEPTH:
            raise _NoLawError
        mixed = set(product.rows)  # with one row, the weights' own arithmetic is between too
        for x in ancestors([term], {*product.rows, *product.weights}):
            if x in product.between and not mixed.isdisjoint(producers(x)):
                mixed.add(x)
        twins: dict[TensorView, TensorView] = {}

        def twin(tv: TensorView) -> TensorView:
            if tv not in twins:
                if tv in mixed and tv in product.between and isinstance(tv.definition, Pointwise):
                    twins[tv] = self._like(tv.definition, twin)
                else:
                    twins[tv] = self._operand(tv, of_operand(tv, whole))
            return twins[tv]

        return self._reduced("matmul", Op.ADD, twin(term), X)

    def _given(self, tv: TensorView, placement: Placement) -> TensorView:
        """An operand from outside, which may come from further products."""
        expr = tv.definition
        if self.reach.has_keys(placement) and self._has_scores(tv, MAX_DEPTH):
            if isinstance(expr, Reduce):
                return self._scores(tv, placement)
            if isinstance(expr, Pointwise):
                return self._like(expr, lambda x: self._given(x, of_operand(x, placement)))
            if (before := across(tv, placement, forward=False)) is not None:
                return self._given(producers(tv)[0], before)
        key = tv, tuple(tuple(finest(x)) for x in placement)
        if key not in self.made:
            self.made[key] = self._leaf(*self._behind_views(tv, placement))
        return self.made[key]

    def _has_scores(self, tv: TensorView, depth: int) -> bool:
        reach, sizes = self.reach, self.fusion.sizes
        is_own = len(reach.consumers[tv]) == 1 and tv not in reach.outputs
        if not (depth and is_own) or typical_count(tv, sizes) != typical_count(reach.scores, sizes):
            return False
        if isinstance(tv.definition, Pointwise | Copy):
            return any(self._has_scores(x, depth - 1) for x in producers(tv))
        return _is_product(tv) and tv.dtype is reach.scores.dtype

    def _operand(self, tv: TensorView, placement: Placement) -> TensorView:
        found = self._behind_views(tv, placement)
        self.streamed.append(found[1])
        return self._leaf(*found)

    def _behind_views(
        self, tv: TensorView, placement: Placement
    ) -> tuple[TensorView, Placement, DataType]:
        """That finds the heads that were repeated. The type is the one to widen to again."""
        dtype = tv.dtype
        while not tv.layout and producers(tv) and not isinstance(tv.definition, Result):
            is_cast = _is_widening(tv) and tv.dtype is dtype and producers(tv)[0].dtype.is_half
            if (before := placement if is_cast else across(tv, placement, False)) is None:
                break
            tv, placement = producers(tv)[0], before
        varying = (() if x.is_broadcast else dims for x, dims in zip(tv.axes, placement))
        return tv, tuple(varying), dtype

    def _leaf(self, tv: TensorView, placement: Placement, dtype: DataType) -> TensorView:
        fusion, dims = self.fusion, dims_of(placement)
        axes = [*self.rows, self._width(placement), self.reach.keys]
        if self.is_trial:
            root = [IterDomain(x.size) if x and x in dims else IterDomain.broadcast() for x in axes]
            return define(Leaf("leaf", fusion.tensor(dtype, root), (tv,)))
        if units := [at for at, own in enumerate(placement) if not own]:
            tv = views.squeeze(fusion, tv, units, squeeze_expanded=True)
        if len(dims) > tv.ndim:
            tv = reshape(fusion, tv, [x.size for x in dims])
        order = [dims.index(x) for x in axes if x and x in dims]
        if order != sorted(order):
            tv = views.permute(fusion, tv, order)
        tv = views.broadcast(fusion, tv, [x not in dims for x in axes])
        if tv.dtype is not dtype:
            tv = emit(fusion, "cast", Op.CAST, dtype, [tv])
        return define(Leaf("leaf", fusion.tensor(dtype, views.clones(tv)), (tv,)))

    def _width(self, placement: Placement) -> Dim | None:
        """The dim that goes on the axis x."""
        whole = (x for x in dims_of(placement) if x.is_whole and x is not self.reach.keys)
        return next(whole, None)

    # Folds.

    def _fold(self, expr: Reduce, term: TensorView) -> TensorView:
        assert isinstance(expr.op, Op)
        if term not in self.late:
            return self._reduced(expr.name, expr.op, term, KEYS)
        if expr.op is not Op.ADD:
            raise _NoLawError
        steps: list[Step] = []
        if is_plain := term.axes[X].is_broadcast:
            total = self._reduced(expr.name, Op.ADD, self._linear(term, steps), KEYS)
        else:
            factor, other = sorted(producers(term), key=lambda x: x not in self.late)
            weights = self._linear(factor, steps)
            types = {before_widening(x).dtype for x in (factor, other)}
            if self.has_pairs and types == {DataType.BFloat16}:
                weights = self._emit(Op.CAST, [weights], DataType.BFloat16)
                weights = self._emit(Op.CAST, [weights], term.dtype)
            total = self._reduced(expr.name, Op.ADD, self._emit(Op.MUL, [weights, other]), KEYS)
        if is_plain and self.leader:  # an infinite peak has left NaN in the sum
            is_infinite = self._emit(Op.EQ, [self.leader, math.inf], DataType.Bool)
            total = self._emit(Op.WHERE, [is_infinite, const(1, total.dtype), total])
        return reduce(lambda tv, step: step(tv), reversed(steps), total)

    def _linear(self, term: Value, steps: list[Step], depth: int = MAX_DEPTH) -> TensorView:
        """`term` as a multiple of p. What is hoisted goes into `steps`, outermost first."""
        term = _unrounded(term)
        expr = term.definition if isinstance(term, TensorView) else None
        if not (depth and isinstance(expr, Pointwise)):
            raise _NoLawError
        operands, op = list(expr.operands), expr.op
        late = [x for x in operands if isinstance(x, TensorView) and x in self.late]
        if len(along := [x for x in late if has_keys(x)]) != 1:
            raise _NoLawError
        at = operands.index(along[0])
        if op is Op.EXP:
            return self._exponentials(along[0], steps)

        def step(tv: TensorView) -> TensorView:
            return self._emit(op, [*operands[:at], tv, *operands[at + 1 :]])

        if op is Op.WHERE and at and _is_zero(operands[3 - at]):
            if isinstance(operands[0], TensorView) and has_keys(operands[0]):
                raise _NoLawError  # it might hide a NaN that is hoisted
            steps.append(lambda tv: self._emit(op, [operands[0], *_in_place(tv, at)]))
        elif not (op is Op.MUL or (op is Op.DIV and at == 0)):
            raise _NoLawError
        elif len(late) == 1:
            return step(self._linear(along[0], steps, depth - 1))
        else:
            steps.append(step)
        return self._linear(along[0], steps, depth - 1)

    def _exponentials(self, exponent: TensorView, steps: list[Step]) -> TensorView:
        match operands_of(_unrounded(exponent), Op.SUB):
            case (TensorView() as s, TensorView() as u) if s not in self.late and not has_keys(u):
                peak = self.made.get((Op.MAX, KEYS, s))
            case _:
                raise _NoLawError
        if peak is None or self.leader not in (None, peak):
            raise _NoLawError
        # Scores that are all -inf then add up to 0. The user's own u may yet make that NaN.
        self.leader, shift = peak, self._emit(Op.MAX, [peak, -float(s.dtype.finfo.max)])
        factor = self._emit(Op.EXP, [self._emit(Op.SUB, [shift, u])])
        steps.append(lambda tv: self._emit(Op.MUL, [tv, factor]))
        return self._emit(Op.EXP, [self._emit(Op.SUB, [s, shift])], arg=below_peak(s.dtype))

    def _picked(self, tv: TensorView, index: TensorView, depth: int = 8) -> TensorView:
        expr = tv.definition
        if not has_keys(tv):
            return tv
        if tv in self.late or tv.dtype.bits < 32:
            if not (depth and isinstance(expr, Pointwise)):
                raise _NoLawError
            return self._like(expr, lambda x: self._picked(x, index, depth - 1))
        if not (tv.dtype.is_float and (keys := self.reach.keys)):
            raise _NoLawError
        places = self._leaf(gathers.iota(self.fusion, keys.size), ((keys,),), DataType.Int)
        is_hit = self._emit(Op.EQ, [places, index], DataType.Bool)
        return self._reduced("max", Op.MAX, self._emit(Op.WHERE, [is_hit, tv, -math.inf]), KEYS)

    def _reduced(self, name: str, op: Op, term: TensorView, axis: int) -> TensorView:
        if (key := (op, axis, term)) not in self.made:
            root = [*(IterDomain(x.size) for x in self.rows), *views.clones(term)[X:]]
            if root[axis].is_broadcast or (axis == X and root[KEYS].is_broadcast):
                raise _NoLawError
            root[axis] = IterDomain(root[axis].extent, IterType.reduction)
            total = self.fusion.tensor(term.dtype, root)
            define(Reduce(name, total, (term,), op, is_product=not root[X].is_broadcast))
            self.made[key] = views.broadcast(self.fusion, total, [x.is_reduction for x in root])
            if axis == KEYS:
                self.late.add(self.made[key])
        return self.made[key]

    # Pointwise ops, and the way out.

    def _like(self, expr: Pointwise, twin: Callable[[TensorView], TensorView]) -> TensorView:
        operands = [twin(x) if isinstance(x, TensorView) else x for x in expr.operands]
        return self._emit(expr.op, operands, expr.output.dtype, expr.arg, expr.name)

    def _emit(
        self,
        op: Op,
        given: Sequence[Value | float],
        dtype: DataType | None = None,
        arg: tuple[float, float] | None = None,
        name: str | None = None,
    ) -> TensorView:
        """Numbers take the type of the last tensor, and by default so does the result."""
        last = [x for x in given if isinstance(x, TensorView)][-1].dtype
        operands = [const(x, last) if isinstance(x, float) else x for x in given]
        if (key := (op, dtype or last, arg, *operands)) not in self.made:
            tv = emit(self.fusion, name or op.name.lower(), op, dtype or last, operands, arg)
            self.made[key] = tv
            if not self.late.isdisjoint(operands):
                self.late.add(tv)
        return self.made[key]

    def _result(self, tv: TensorView, twin: TensorView, number: int) -> TensorView:
        placement = self.reach.placed[tv]
        dims = [*self.rows, self._width(placement)]
        ids = {x: IterDomain(x.size) for x in dims if x}
        if len(ids) != len(dims_of(placement)):
            raise _NoLawError
        logical = [
            merged(ids[x] for x in finest(own)) if own else axis.clone()
            for axis, own in zip(tv.axes, placement)
        ]
        root = [*ids.values(), *(x for x, own in zip(logical, placement) if not own)]
        removed, added = range(len(ids), twin.ndim), range(len(ids), len(root))
        output = self.fusion.tensor(tv.dtype, root, logical)
        return define(Result("result", output, (twin,), tuple(removed), tuple(added), number))


def _in_place(tv: TensorView, at: int) -> list[Value | float]:
    """The arms of a choice between `tv`, which is its operand `at`, and 0."""
    return [tv, 0.0] if at == 1 else [0.0, tv]


def _is_zero(value: Value) -> bool:
    while isinstance(value, TensorView) and (expr := value.definition):
        if not (isinstance(expr, Copy) or operands_of(value, Op.CAST)):
            return False
        value = expr.operands[0]
    return isinstance(value, Node) and simplify(value).uniform_value == 0
