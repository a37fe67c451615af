"""Values: the element of each tensor at one trip of its loops, as a scalar expression.

An operand is a load from memory, a read of an array, or else the producer's own expression with
the reader's subscripts in place of its variables. Nodes are interned, so equal loads and products
merge. `statements` decides where each value is kept, and records that here for its readers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from fuser.errors import ScheduleError
from fuser.idmodel import IdModel
from fuser.ir import (
    Cat,
    Check,
    CheckIndex,
    Earlier,
    Gather,
    Iota,
    Member,
    Pad,
    ParallelType,
    Pointwise,
    Reduce,
    Scan,
    Scatter,
    TensorView,
    Value,
)
from fuser.lower.build.arrays import Array, Version
from fuser.lower.build.index import Indexer, Point
from fuser.lower.build.legality import (
    check_owner,
    check_shuffles,
)
from fuser.lower.build.loops import Loop
from fuser.lower.build.scans import check_tiles, converted
from fuser.lower.gpu.products import mma
from fuser.lower.kernel import FLAG
from fuser.ops.moving.resampling import BLEND
from fuser.scheduler.nests.scans import chunks_of
from fuser.symbolic import (
    ZERO,
    DataType,
    Node,
    Op,
    apply,
    buffer,
    cast,
    const,
    load,
    node,
    simplify,
    store,
    substitute,
    where,
)
from fuser.symbolic.combiners import (
    combine,
    joined,
    members,
    nothing_like,
    product_term,
)
from fuser.target import Target


class Values:
    def __init__(self, model: IdModel, loops: dict[TensorView, list[Loop]], target: Target) -> None:
        self.model, self.loops, self.target = model, loops, target
        self.indexer = Indexer(model, loops)
        self.outputs = set(model.fusion.outputs)
        products = (x for x in model.tv_exprs if isinstance(x, Reduce) and x.is_product)
        self.terms = {tv for x in products for tv in x.producers}
        self.has_scans = any(isinstance(x, Scan) for x in model.tv_exprs)
        self.registers: dict[TensorView, Node] = {}
        self.arrays: dict[TensorView, tuple[Array, Version]] = {}  # once each is complete
        # For each Leading fold, its array and the one of earlier values, as its own loop has them.
        self.running: dict[TensorView, list[tuple[Array, Version]]] = {}
        self.folded: dict[Node, ParallelType] = {}  # the loops that the values' folds bind
        # For each tensor, the types of loop along which only its owner can read it. An array is
        # private to a block or a thread, and so is any value in registers that is made from one.
        self.bound_to: dict[TensorView, set[ParallelType]] = defaultdict(set)

    def of(self, tv: TensorView, point: Point) -> Node:
        """The element at `point`, or for a reduction the term there. A scan needs statements."""
        expr, indices = tv.definition, point.indices
        assert expr
        if isinstance(expr, Pad):
            inside = self.indexer.in_bounds(tv.root, indices)
            gate = simplify(point.guard & inside)
            value, *fill = (self.read(x, tv, point, gate) for x in expr.operands)
            if not fill or (self.target.simt and _is_filled(value, gate, fill[0])):
                return value
            return where(inside, value, fill[0])
        if isinstance(expr, Iota):
            return cast(indices[tv.root[0]], tv.dtype)
        if isinstance(expr, Gather):
            return self._gather(expr, point)
        operands = [self.read(x, tv, point, point.guard) for x in expr.operands]
        if isinstance(expr, Pointwise):
            if expr.op is Op.MUL and tv in self.terms and tv.dtype.is_float and self.target.has_fma:
                return product_term(*operands)
            if expr.name == BLEND and not self.target.has_fma:
                return operands[0] * operands[1] + operands[2]
            return node(expr.op, tv.dtype, tuple(operands), expr.arg)
        if isinstance(expr, Member):
            return cast(members(operands[0])[expr.number], tv.dtype)
        if isinstance(expr, Reduce):
            return joined(operands)
        value = operands.pop()
        if isinstance(expr, Cat):
            for piece, end in reversed(list(zip(operands, expr.ends))):
                value = where(self.indexer.precedes(point, tv.root[expr.axis], end), piece, value)
        return _clamped(value, expr.extent) if isinstance(expr, CheckIndex) else value

    def stores(self, tv: TensorView, value: Node, point: Point) -> Iterator[Node]:
        """What goes to global memory: the flag of a check, and the `value` of an output."""
        expr = tv.definition
        if isinstance(expr, Check):
            given = self.read(expr.operands[0], tv, point, point.guard)
            bad = value.ne(given) if isinstance(expr, CheckIndex) else ~value
            yield store(FLAG, const(expr.fault.byte), const(1, FLAG.dtype), point.guard & bad)
        if isinstance(expr, Scatter):
            yield self._scatter(expr, value, point)
        elif tv in self.outputs:
            offset = self._offset(tv, tv, point)
            yield store(buffer(tv.name, tv.dtype), offset, value, point.guard)

    def start_of(self, expr: Scan, point: Point) -> Node:
        """What a scan starts from: in a divided one, that includes the chunks before."""
        _, start, *totals = expr.operands
        assert isinstance(start, Node)
        if not (
            totals and isinstance(source := totals[0], TensorView) and (split := chunks_of(expr))
        ):
            return start
        chunks = split.outputs[0]
        at = point.indices[chunks] + (1 if expr.is_reversed else -1)
        gate = self.indexer.in_bounds((x for _, x in expr.pairs(source)), point.indices)
        gate = simplify(gate & self.indexer.in_range(at, chunks.extent))
        offset = self._offset(source, expr.output, point, (source.ndim - 1, at))
        earlier = converted(load(buffer(source.name, source.dtype), offset, gate), start.dtype)
        return combine(expr.op, start, where(gate, earlier, nothing_like(expr.op, start)))

    def _gather(self, expr: Gather, point: Point) -> Node:
        source, index = expr.operands
        if not (isinstance(source, TensorView) and source.definition is None and source.layout):
            raise ScheduleError(
                f"{expr} reads a tensor that is not in memory: cut the fusion there"
            )
        at = cast(self.read(index, expr.output, point, point.guard), DataType.Index)
        offset = self._offset(source, expr.output, point, (expr.axis, at))
        return load(buffer(source.name, source.dtype), offset, point.guard)

    def _scatter(self, expr: Scatter, value: Node, point: Point) -> Node:
        tv, gate = expr.output, point.guard
        assert tv.layout
        offset = self.indexer.offset(tv, tv, point, skip=expr.axis) + expr.offset
        if expr.axis is not None:
            given = self.read(expr.operands[0], tv, point, gate)
            at = cast(_clamped(given, expr.extent), DataType.Index)  # so that it has a range
            offset, gate = offset + at * tv.layout.strides[expr.axis], gate & (given >= 0)
        return store(buffer(tv.name, tv.dtype), offset, value, gate)

    def _offset(
        self, tv: TensorView, at: TensorView, point: Point, *picked: tuple[int, Node]
    ) -> Node:
        """Where in global memory `at` finds `tv`. A gather has `picked` the index of an axis."""
        assert tv.layout and at.definition
        given = {axis: index for axis, index in picked if not tv.axes[axis].is_broadcast}
        if not tv.allocation_domain:
            steps = (index * tv.layout.strides[axis] for axis, index in given.items())
            return sum(steps, self.indexer.offset(tv, at, point))
        pairs = zip(tv.axes, tv.axes) if at is tv else at.definition.pairs(tv)
        paired = {own: point.indices[theirs] for own, theirs in pairs if not own.is_broadcast}
        element = [given.get(axis, paired.get(x, ZERO)) for axis, x in enumerate(tv.axes)]
        return tv.allocation_domain.offset(element)

    def read(self, operand: Value, reader: TensorView, point: Point, gate: Node) -> Node:
        """What `reader` takes from `operand`: a scalar, a load, or a node at other indices."""
        if isinstance(operand, Node):
            return operand
        if operand.definition is None:
            offset = self._offset(operand, reader, point)
            return load(buffer(operand.name, operand.dtype), offset, gate)
        subscripts = self.indexer.subscripts(self.model.edge(operand, reader), point)
        check_owner(operand, reader, self.loops[reader], subscripts, self.bound_to[operand])
        if operand in self.running and self.loops[operand][operand.position] in self.loops[reader]:
            running, version = self.running[operand][isinstance(reader.definition, Earlier)]
            return running.read(version, subscripts)
        if operand in self.arrays:
            array, version = self.arrays[operand]
            return array.read(version, subscripts, gate)
        # The value's own guards assume that its variables are in range.
        moved = {
            loop.index: where(self.indexer.in_range(index, loop.promotion.extent), index, 0)
            for loop, index in subscripts.items()
            if index is not loop.index
        }
        value, loops = self.registers[operand], self.loops[reader]
        if not moved:
            return value
        if self.has_scans:
            check_tiles(operand, reader, loops, value, moved)
        if self.folded.keys() & mma.THREADS.values():
            mma.check_reader(operand, reader, self.loops, value, moved)
        check_shuffles(operand, reader, loops, value, moved, self.folded)
        return substitute(value, moved)


def _clamped(index: Node, extent: Node) -> Node:
    return apply(Op.MIN, apply(Op.MAX, index, index.like(0)), cast(extent - 1, index.dtype))


def _is_filled(value: Node, gate: Node, fill: Node) -> bool:
    """Whether `value` is the `fill` already where `gate` is shut, as a load gives zero there."""
    source = value = simplify(value)
    while source.op is Op.CAST:
        (source,) = source.operands
    is_gated = source.op is Op.LOAD and source.operands[2] is gate
    return is_gated and substitute(value, {source: source.operands[3]}) is simplify(fill)
