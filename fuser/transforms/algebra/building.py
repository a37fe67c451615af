"""From scalar expressions back to tensors, which is the reverse of `term.py`.

A directive rewrites a reduction as `finish(f(accumulator(g), ...))`. The expressions g become
tensors in the shape of the reduction's terms, and f becomes tensors in the shape of its result.
Wherever some tensor already holds a subexpression, that one is read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fuser.errors import ScheduleError
from fuser.ir import (
    Copy,
    Fusion,
    Gather,
    Iota,
    IterDomain,
    Reduce,
    Sizes,
    TensorView,
    Value,
    check_not_inlined,
    clone_tensor,
    define,
)
from fuser.ops.moving import views
from fuser.ops.moving.gathers import rearranged
from fuser.ops.pointwise.elementwise import emit
from fuser.ops.reducing.reductions import identity
from fuser.symbolic import (
    ONE,
    TRUE,
    ZERO,
    DataType,
    Node,
    Op,
    apply,
    cast,
    simplify,
    substitute,
    walk,
    where,
)
from fuser.transforms.algebra.term import Read, Term
from fuser.transforms.rfactor import twin_ids


class _Namer(Fusion):
    """Names new tensors after the one that is being rewritten."""

    def __init__(self, prefix: str, sizes: Sizes) -> None:
        super().__init__(sizes)
        self._prefix = prefix

    def tensor(
        self,
        dtype: DataType,
        root: Sequence[IterDomain],
        logical: Sequence[IterDomain] | None = None,
    ) -> TensorView:
        tv = super().tensor(dtype, root, logical)
        tv.name = self._prefix + tv.name.removeprefix("T")
        return tv


class Builder:
    """Tensors that exist are read, never changed. Only `finish` touches the fusion."""

    def __init__(self, name: str, term: Term, suffix: str, sizes: Sizes) -> None:
        read = [x.tensor for reads in term.reads.values() for x in reads]
        check_not_inlined(name, term.tv, *read)
        self.term, self._fusion = term, _Namer(f"{term.tv.name}_{suffix}", sizes)
        self._in_terms: dict[Node, Value] = {}
        self._in_result: dict[Node, Value] = {}

    def accumulator(self, value: Node) -> TensorView:
        """A reduction of `value`, with the loops of the original."""
        tv, expr = self.term.tv, self.term.tv.definition
        assert isinstance(expr, Reduce)
        shape = expr.producers[0].shape
        operand = self._build(value, self._in_terms, self._as_terms)
        if isinstance(operand, Node):
            operand = views.filled(self._fusion, "full", [ONE] * len(shape), operand)
        operand = self._stretched(operand, shape)
        twins = twin_ids(tv)
        root, logical = [twins[x] for x in tv.root], [twins[x] for x in tv.logical]
        total = self._fusion.tensor(value.dtype, root, logical)
        total.loop = [twins[x] for x in tv.loop]
        is_product = expr.is_product and value.op is Op.MUL
        return define(Reduce(expr.name, total, (operand,), expr.op, is_product=is_product))

    def finish(self, value: Node, accumulators: dict[Node, TensorView], nonempty: Node) -> None:
        """Redefine the original as `value`, some of whose variables stand for `accumulators`."""
        tv = self.term.tv
        if nonempty is not TRUE:  # NaN * 0 is not 0, and an identity plus an offset may wrap
            value = where(nonempty, value, identity(self.term.op, tv.dtype))
        self._in_result.update(accumulators)
        result = self._build(value, self._in_result, self._as_result)
        assert isinstance(result, TensorView)
        assert result.definition
        for transform in tv.root_to_logical:
            for x in transform.outputs:
                x.definition = None
        tv.root = tv.logical = tv.axes
        tv.loop = [x for x in tv.loop if not x.is_reduction]
        is_copy = result in accumulators.values()
        define(Copy("set", tv, (result,)) if is_copy else replace(result.definition, output=tv))

    def _build(
        self, value: Node, built: dict[Node, Value], existing: Callable[[Node], Value | None]
    ) -> Value:
        """`value` as pointwise ops on what `existing` finds. `built` is the memo."""
        stack = [value]
        while stack:
            x = stack.pop()
            if x in built:
                continue
            if (found := existing(x)) is not None:
                built[x] = found
            elif missing := [y for y in x.operands if y not in built]:
                stack += [x, *reversed(missing)]
            else:
                dtype = DataType.Int if x.dtype is DataType.Index else x.dtype
                operands = [built[y] for y in x.operands]
                if x.op is Op.CAST and operands[0].dtype is dtype:
                    built[x] = operands[0]
                else:
                    built[x] = emit(self._fusion, x.op.name.lower(), x.op, dtype, operands)
        return built[value]

    def _as_terms(self, value: Node) -> Value | None:
        """A tensor that holds `value` already, brought to the shape of the terms."""
        if self.term.is_scalar(value):
            return _scalar(value)
        reads = [x for x in self.term.reads.get(value, ()) if x.path is not None]
        if not reads:
            return None
        read = min(reads, key=lambda x: len(x.path or ()))
        tv = read.tensor
        for step in read.path or ():
            tv = self._copied_like(step, tv)
        return tv

    def _copied_like(self, step: TensorView, operand: TensorView) -> TensorView:
        """The copy that defines `step`, made of another operand."""
        assert step.definition
        (original,) = step.definition.producers
        if operand is original:
            return step
        operand = self._stretched(operand, original.shape)
        twin = clone_tensor(step, "")
        assert twin.definition
        moved = {x for t in twin.root_to_logical for x in t.inputs}
        still = {
            c: IterDomain.broadcast(None if c.size is ONE else c.size)
            for p, c in twin.definition.pairs(operand)
            if p.is_broadcast and c not in moved
        }
        root, logical = ([still.get(x, x) for x in ids] for ids in (twin.root, twin.logical))
        output = self._fusion.tensor(operand.dtype, root, logical)
        return define(replace(twin.definition, output=output, operands=(operand,)))

    def _stretched(self, tv: TensorView, shape: Sequence[Node]) -> TensorView:
        wanted = [x.is_broadcast and x.size is not size for x, size in zip(tv.axes, shape)]
        root = [
            IterDomain.broadcast(size) if stretch else x.clone()
            for x, size, stretch in zip(tv.axes, shape, wanted)
        ]
        return views.copy(self._fusion, "expand", tv, root) if any(wanted) else tv

    def _as_result(self, value: Node) -> Value | None:
        """A tensor that holds the invariant `value` already, brought to the result's shape."""
        term = self.term
        known = (self._in_result.get(x) for x in value.free)
        is_tensor = any(isinstance(x, TensorView) for x in known) or any(map(_is_loop, value.free))
        if term.is_scalar(value) and not is_tensor:
            return _scalar(value)
        if _is_loop(value):
            return self._placed(self._iota(value), [value])
        for read in term.reads.get(value, ()):
            if term.irregular(read) == []:
                return self._placed(read.tensor, [x.at for x in read.subscripts])
        return self._gathered(term.leaves[value]) if value in term.leaves else None

    def _iota(self, variable: Node) -> TensorView:
        axis = IterDomain(variable.operands[0])
        return define(Iota("iota", self._fusion.tensor(DataType.Int, [axis]), ()))

    def _gathered(self, read: Read) -> TensorView:
        """The elements of `read`, whose one irregular axis takes a gather."""
        source, along = read.tensor, [x.at for x in read.subscripts]
        (axis,) = self.term.irregular(read) or []
        # A block with no terms may lie past the end.
        at = simplify(apply(Op.MIN, along[axis], source.axes[axis].extent - 1))
        known: dict[Node, Value] = {x: self._iota(x) for x in at.free if _is_loop(x)}
        index = self._build(at, known, lambda x: None if any(map(_is_loop, x.free)) else _scalar(x))
        if isinstance(index, Node):
            index = views.filled(self._fusion, "full", [ONE], index)
        along[axis] = next(filter(_is_loop, at.free), at)
        if source.ndim > 1:
            index = views.broadcast(self._fusion, index, [x != axis for x in range(source.ndim)])
        root = views.clones(source)
        root[axis] = index.axes[axis].clone()
        output = self._fusion.tensor(source.dtype, root)
        return self._placed(define(Gather("gather", output, (source, index), axis)), along)

    def _placed(self, tv: TensorView, along: Sequence[Node]) -> TensorView:
        """`tv`, whose axes run along these variables, with the axes of the result."""
        wanted = [self.term.variables[x] for x in self.term.tv.axes]
        own = [at for x, at in zip(tv.axes, along) if x.extent is not ONE]
        present = [at for at in wanted if at in own]
        removed = [axis for axis, x in enumerate(tv.axes) if x.extent is ONE]
        tv = rearranged(self._fusion, tv, removed, (), [own.index(at) for at in present])
        if len(own) < len(wanted):
            tv = views.broadcast(self._fusion, tv, [at not in own for at in wanted])
        return tv


def has_terms(name: str, term: Term) -> Node:
    """Whether a result has any term. The splits of an rfactor can leave a whole block masked."""
    first = substitute(term.exists, dict.fromkeys(term.reduced, ZERO))
    remainders = (x for x in walk([term.exists]) if x.op in (Op.FLOORMOD, Op.TRUNCMOD))
    if first is not TRUE and any(x.free & term.reduced for x in remainders):
        raise ScheduleError(
            f"{name}: cannot tell which blocks of {term.tv} are empty, since a split "
            f"with a tail was merged again: call {name} before that merge"
        )
    return first


def _is_loop(value: Node) -> bool:
    return value.op is Op.LOOP


def _scalar(value: Node) -> Node:
    return simplify(cast(value, DataType.Int) if value.dtype is DataType.Index else value)
