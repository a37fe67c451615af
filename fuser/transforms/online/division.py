"""A cascade that is divided over its keys, as in flash-decoding, so that it has more blocks.

The *parts* become a first row axis, and take the chunks of keys in turn. They thus have equal
work, whichever run of keys a mask leaves. Each fold stores a result for each part, and becomes the
fold of those. A follower's are first corrected from the part's peak to the highest.
"""

from __future__ import annotations

from dataclasses import replace

from fuser import ir
from fuser.ir import (
    Copy,
    Fusion,
    IterDomain,
    IterType,
    Layout,
    Pad,
    Pointwise,
    Reduce,
    TensorView,
    Value,
    ancestors,
    define,
    is_cast,
    operands_of,
    producers,
    replace_operand,
)
from fuser.ops.moving import gathers, views
from fuser.ops.pointwise.elementwise import emit
from fuser.symbolic import ZERO, DataType, Op, cast, const, simplify
from fuser.symbolic.combiners import identity
from fuser.transforms.online.cascades import KEYS, Cascade, Leaf, Result, X, factor_of, has_keys


def divide_keys(fusion: Fusion, cascade: Cascade, parts: int, chunk: int) -> list[TensorView]:
    """Rewrite in place, and return the partial results, which are those of the new cascade."""
    divided = _Divided(fusion, cascade, parts, chunk)
    partials = {tv: divided.partial(tv) for tv in cascade.folds}
    terms = dict(partials)
    for tv in cascade.folds:
        if (leader := cascade.leader) and tv in cascade.followers:
            peak = views.broadcast(fusion, leader, [x.is_reduction for x in leader.root])
            lowest = const(-float(leader.dtype.finfo.max), leader.dtype)
            shift = divided.emit(Op.MAX, peak, lowest)
            factor = divided.emit(Op.EXP, divided.emit(Op.SUB, partials[leader], shift))
            terms[tv] = divided.emit(Op.MUL, partials[tv], factor)
        tv.root = tv.logical = tv.loop = (*tv.axes, IterDomain(const(parts), IterType.reduction))
        define(replace(_reduce(tv), operands=(terms[tv],), is_divided=True, is_product=False))
    for tv in cascade.results:
        expr = tv.definition
        assert isinstance(expr, Result)
        define(Copy(expr.name, tv, expr.operands, expr.removed, expr.added))
    return list(partials.values())


class _Divided:
    """Has a twin, with an axis of parts, of all that is behind the folds."""

    def __init__(self, fusion: Fusion, cascade: Cascade, parts: int, chunk: int) -> None:
        self.fusion, self.cascade, self.parts, self.chunk = fusion, cascade, parts, chunk
        self.padding = simplify(-cascade.keys % (parts * chunk))
        self.trips = simplify((cascade.keys + parts * chunk - 1) // (parts * chunk))
        self.keys = simplify(self.trips * chunk)
        self.twins: dict[TensorView, TensorView] = {}
        leaves = [tv for tv in cascade.tvs if isinstance(tv.definition, Leaf)]
        exists = None if self.padding is ZERO else self._exists()
        for tv in ancestors(cascade.folds, leaves):
            twin = self._leaf(producers(tv)[0]) if tv in leaves else self._twin(tv)
            self.twins[tv] = twin
            if exists and cascade.leader and tv is factor_of(cascade.leader):
                self.twins[tv] = self._where(exists, twin, cascade.leader)
        for tv in cascade.folds:
            fold = self.twins[tv]
            if exists and tv is not cascade.leader and not _is_weights(factor_of(tv), cascade):
                reader = fold if tv.root[X].is_broadcast else producers(fold)[0]
                factor = self.twins[factor_of(tv)]
                replace_operand(reader, factor, self._where(exists, factor, tv))

    def emit(self, op: Op, *operands: Value) -> TensorView:
        return emit(self.fusion, op.name.lower(), op, operands[-1].dtype, operands)

    def partial(self, fold: TensorView) -> TensorView:
        """With the parts in place of the keys."""
        twin = self.twins[fold]
        source = views.broadcast(self.fusion, twin, [x.is_reduction for x in twin.root])
        parts, *others, _ = views.clones(source)
        tv = self.fusion.tensor(fold.dtype, [parts, *others], [*others, parts])
        *rows, x, last = range(tv.ndim)
        tv.layout = Layout.dense(tv.shape, [*rows, last, x])
        return define(Result("partial", tv, (source,), (tv.ndim,), ()))

    def _exists(self) -> TensorView:
        """Whether a key is no padding."""
        fusion, count = self.fusion, self.cascade.keys
        places = gathers.iota(fusion, simplify(self.keys * self.parts))
        places = views.broadcast(fusion, places, [True] * (len(self.cascade.rows) + 1) + [False])
        operands = self._leaf(places, is_short=False), cast(count, DataType.Int)
        return emit(fusion, "lt", Op.LT, DataType.Bool, operands)

    def _where(self, exists: TensorView, tv: TensorView, fold: TensorView) -> TensorView:
        op = _reduce(fold).op
        assert isinstance(op, Op)
        return self.emit(Op.WHERE, exists, tv, identity(op, tv.dtype))

    def _leaf(self, tv: TensorView, is_short: bool = True) -> TensorView:
        fusion = self.fusion
        if not has_keys(tv) or tv.axes[KEYS].is_broadcast:
            tv = views.broadcast(fusion, tv, [True] + [False] * tv.ndim)
        else:
            if is_short and self.padding is not ZERO:
                *others, keys = root = views.clones(tv)
                padded = ir.resize(keys, ZERO, simplify(self.keys * self.parts - keys.extent))
                output = fusion.tensor(tv.dtype, root, [*others, padded])
                tv = define(Pad("pad", output, (tv, const(0, tv.dtype))))
            *others, keys = root = views.clones(tv)
            chunks, own = ir.split(keys, self.chunk, rest=simplify(self.trips * self.parts)).outputs
            trips, parts = ir.split(chunks, self.parts, rest=self.trips).outputs
            logical = [parts, *others, *ir.merge(trips, own).outputs]
            tv = define(Copy("divide", fusion.tensor(tv.dtype, root, logical), (tv,)))
        return define(Leaf("leaf", fusion.tensor(tv.dtype, views.clones(tv)), (tv,)))

    def _twin(self, tv: TensorView) -> TensorView:
        expr = tv.definition
        assert expr
        operands = [self.twins[x] if isinstance(x, TensorView) else x for x in expr.operands]
        if isinstance(expr, Pointwise):
            return emit(self.fusion, expr.name, expr.op, tv.dtype, operands, expr.arg)
        source = self.twins[producers(tv)[0]]
        if not isinstance(expr, Reduce):
            return views.broadcast(self.fusion, source, [x.is_reduction for x in source.root])
        *others, keys = (x.clone() for x in tv.root)
        root = [IterDomain(const(self.parts)), *others, IterDomain(self.keys, keys.kind)]
        total = self.fusion.tensor(tv.dtype, root)
        return define(replace(expr, output=total, operands=(source,), is_divided=True))


def _reduce(tv: TensorView) -> Reduce:
    assert isinstance(tv.definition, Reduce)
    return tv.definition


def _is_weights(tv: TensorView, cascade: Cascade) -> bool:
    """Whether it is p, perhaps rounded, which is 0 wherever the scores are -inf."""
    while is_cast(tv):
        (tv,) = producers(tv)
    return bool(operands_of(tv, Op.EXP)) and cascade.leader in ancestors([tv], cascade.scores)
