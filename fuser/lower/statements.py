"""Statements: the value of each tensor at one trip of its loops, and where that value is kept.

An intermediate tensor exists only for the loops right of its inline position. If none of those
is serial it lives in registers: its value is a node over their variables, and a read substitutes
the reader's subscripts. Nodes are interned, so equal loads and products merge. A reduction is
such a node too, which binds the variables of its reduction loops. Any other intermediate is an
array, and a reduction then adds into it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from fuser.errors import ScheduleError
from fuser.ir import (
    BLOCK,
    GRID,
    Cat,
    CheckIndex,
    Gather,
    Iota,
    MemoryType,
    Pad,
    ParallelType,
    Pointwise,
    Reduce,
    TensorView,
    Value,
    producers,
)
from fuser.lower.arrays import Array, allocate, check_sizes
from fuser.lower.index import Indexer, Point
from fuser.lower.kernel import BAD_INDEX, Block, Buffer, For, Kernel, Stmt
from fuser.lower.legality import check_coverage
from fuser.lower.loops import Loop, Nest, build_nests, find_loops
from fuser.lower.reductions import identity
from fuser.scheduler import MaxPosCalculator
from fuser.symbolic import (
    ONE,
    TRUE,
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
from fuser.target import Target

# Within one tensor, the cheapest kind of reduction loop is folded first.
_FOLDING = (ParallelType.serial, ParallelType.unroll, ParallelType.vectorize, *BLOCK, *GRID)


def build_statements(calc: MaxPosCalculator, target: Target, name: str) -> Kernel:
    """A kernel with the schedule's own loops. Only the flag of bad indices is a buffer yet."""
    builder = _Builder(calc, target)
    for tv in builder.loops:
        builder.compute(tv)
    body = builder.block(build_nests(list(builder.loops), builder.loops), depth=0)
    check_sizes(builder.arrays)
    checks = any(isinstance(expr, CheckIndex) for expr in calc.model.tv_exprs)
    flag = (Buffer(BAD_INDEX, ONE, BAD_INDEX.dtype.itemsize, written=True),) if checks else ()
    arrays = tuple(array.buffer for array in builder.arrays.values())
    return Kernel(name, flag, (), body, arrays, folded=builder.folded)


class _Builder:
    def __init__(self, calc: MaxPosCalculator, target: Target) -> None:
        self.calc, self.target = calc, target
        self.loops = find_loops(calc.model, target)
        self.indexer = Indexer(calc.model, self.loops)
        self.outputs = set(calc.model.fusion.outputs)
        self.registers: dict[TensorView, Node] = {}
        self.arrays: dict[TensorView, Array] = {}
        self.contents: dict[TensorView, Node] = {}  # each array's version, once it is complete
        self.versions = itertools.count()
        self.folded: dict[Node, ParallelType] = {}
        self.stores: dict[TensorView, list[Node]] = defaultdict(list)
        # Statements on either side of the loop at some depth that encloses a tensor.
        self.before: dict[tuple[TensorView, int], list[Stmt]] = defaultdict(list)
        self.after: dict[tuple[TensorView, int], list[Stmt]] = defaultdict(list)
        # The depth of the deepest loop that overwrites an array which a tensor's node reads.
        self.lifetime: dict[TensorView, int] = {}
        # The tensors that no other thread could compute again: local arrays, and their readers.
        self.private: set[TensorView] = set()

    def compute(self, tv: TensorView) -> None:
        point = self.indexer.point(tv)
        check_coverage(tv, point, self.calc)
        value = self._value(tv, point)
        if tv in self.outputs:
            offset = self.indexer.offset(tv, tv, point)
            self.stores[tv].append(store(buffer(tv.name, tv.dtype), offset, value, point.guard))
        if not self.calc.consumers[tv]:
            return
        right = list(zip(tv.loop, self.loops[tv]))[tv.position :]
        own = [loop for x, loop in right if loop.index is not ZERO and not x.is_reduction]
        reduced = [loop for x, loop in right if loop.index is not ZERO and x.is_reduction]
        lifetime = max((self.lifetime.get(x, 0) for x in producers(tv)), default=0)
        expands = all(loop.parallel is not ParallelType.serial for loop in own)
        if expands and lifetime <= tv.position and tv.memory is MemoryType.local:
            self.registers[tv] = self._fold(tv, value, point, reduced)
            self.lifetime[tv] = lifetime
            if not self.private.isdisjoint(producers(tv)):
                self.private.add(tv)
        else:
            self._keep_in_array(tv, value, point, own, reduced)

    def block(self, items: list[Nest | TensorView], depth: int) -> Block:
        body: list[Stmt] = []
        for item in items:
            inside = item.tvs if isinstance(item, Nest) else [item]
            body += (stmt for tv in inside for stmt in self.before.get((tv, depth), ()))
            if isinstance(item, TensorView):
                body += self.stores[item]
            elif inner := self.block(item.body, depth + 1):
                body += _in_loops([item.loop], inner)
            body += (stmt for tv in inside for stmt in self.after.get((tv, depth), ()))
        return tuple(body)

    def _value(self, tv: TensorView, point: Point) -> Node:
        """The element at `point`, or for a reduction the term there."""
        expr, indices = tv.definition, point.indices
        assert expr
        if isinstance(expr, Pad):
            inside = self.indexer.in_bounds(tv.root, indices)
            gate = simplify(point.guard & inside)
            value, *fill = (self._read(x, tv, point, gate) for x in expr.operands)
            return where(inside, value, fill[0]) if fill else value
        if isinstance(expr, Iota):
            return cast(indices[tv.root[0]], tv.dtype)
        if isinstance(expr, Gather):
            return self._gather(expr, point)
        operands = [self._read(x, tv, point, point.guard) for x in expr.operands]
        if isinstance(expr, Pointwise):
            return node(expr.op, tv.dtype, tuple(operands))
        value = operands.pop()
        if isinstance(expr, Cat):
            for piece, end in reversed(list(zip(operands, expr.ends))):
                value = where(indices[tv.root[expr.axis]] < end, piece, value)
        elif isinstance(expr, CheckIndex):
            last = cast(expr.extent - 1, tv.dtype)
            clamped = apply(Op.MIN, apply(Op.MAX, value, value.like(0)), last)
            bad = point.guard & clamped.ne(value)
            self.stores[tv].append(store(BAD_INDEX, ZERO, const(1, BAD_INDEX.dtype), bad))
            return clamped
        return value

    def _gather(self, expr: Gather, point: Point) -> Node:
        source, index = expr.operands
        if not (isinstance(source, TensorView) and source.definition is None and source.layout):
            raise ScheduleError(
                f"{expr} reads a tensor that is not in memory: cut the fusion there"
            )
        at = cast(self._read(index, expr.output, point, point.guard), DataType.Index)
        stride = ZERO if source.axes[expr.axis].is_broadcast else source.layout.strides[expr.axis]
        offset = self.indexer.offset(source, expr.output, point) + at * stride
        return load(buffer(source.name, source.dtype), offset, point.guard)

    def _read(self, operand: Value, reader: TensorView, point: Point, gate: Node) -> Node:
        if isinstance(operand, Node):
            return operand
        if operand.definition is None:
            offset = self.indexer.offset(operand, reader, point)
            return load(buffer(operand.name, operand.dtype), offset, gate)
        subscripts = self.indexer.subscripts(self.calc.edge(operand, reader), point)
        if array := self.arrays.get(operand):
            self._check_owner(
                operand, reader, subscripts, GRID if array.buffer.shared else GRID + BLOCK
            )
            return load(self.contents[operand], array.offset(subscripts), gate)
        if operand in self.private:
            self._check_owner(operand, reader, subscripts, GRID + BLOCK)
        # The value's own guards assume that its variables are in range.
        moved = {
            loop.index: where(self.indexer.in_range(index, loop.promotion.extent), index, 0)
            for loop, index in subscripts.items()
            if index is not loop.index
        }
        return substitute(self.registers[operand], moved) if moved else self.registers[operand]

    def _fold(self, tv: TensorView, value: Node, point: Point, reduced: list[Loop]) -> Node:
        if not isinstance(tv.definition, Reduce):
            return value
        op = tv.definition.op
        nothing = identity(op, tv.dtype)
        value = where(point.guard, value, nothing)
        inner_first = reduced[::-1]
        for loop in sorted(inner_first, key=lambda x: _FOLDING.index(x.parallel)):
            self.folded[loop.index] = loop.parallel
            value = node(Op.REDUCE, tv.dtype, (nothing, value, loop.index), op)
        # A sum starts from 0.0, and so is never -0.0. Only its last stage need say so.
        readers = (x.definition for x in self.calc.consumers[tv])
        is_last = not all(isinstance(x, Reduce) and x.op is op for x in readers)
        return value + 0 if op is Op.ADD and is_last else value

    def _keep_in_array(
        self, tv: TensorView, value: Node, point: Point, own: list[Loop], reduced: list[Loop]
    ) -> None:
        array = self.arrays[tv] = allocate(tv, own, self.target.simt)
        loops, memory = self.loops[tv], array.buffer.node
        offset = array.offset({loop: loop.index for loop in own})

        def version(depth: int) -> Node:
            return array.version(loops[:depth], next(self.versions))

        # Stating a version of shared memory is a barrier: the last trip's readers must be done.
        if array.buffer.shared and any(x.parallel not in GRID for x in loops[: tv.position]):
            self.before[tv, tv.position].append(version(tv.position))
        if reduced and isinstance(tv.definition, Reduce):
            if any(x.parallel not in (ParallelType.serial, ParallelType.unroll) for x in reduced):
                raise ScheduleError(
                    f"{tv} reduces across lanes or threads, so it must live in registers: inline "
                    "it inside its serial loops, or rfactor it"
                )
            op, depth = tv.definition.op, loops.index(reduced[-1]) + 1
            start = store(
                memory, offset, value.like(0) if op is Op.ADD else identity(op, tv.dtype), TRUE
            )
            self.before[tv, tv.position] += _in_loops(own, (start,))
            self.before[tv, depth].append(so_far := version(depth))
            value = apply(op, load(so_far, offset, point.guard), value)
        self.stores[tv].append(store(memory, offset, value, point.guard))
        self.contents[tv], self.lifetime[tv] = version(tv.position), tv.position
        self.after[tv, tv.position].append(self.contents[tv])
        if not array.buffer.shared:
            self.private.add(tv)

    def _check_owner(
        self,
        tv: TensorView,
        reader: TensorView,
        subscripts: dict[Loop, Node],
        types: tuple[ParallelType, ...],
    ) -> None:
        own = {loop.parallel: loop.index for loop in self.loops[reader]}
        for loop, index in subscripts.items():
            if loop.parallel in types and own.get(loop.parallel) is not index:
                raise ScheduleError(
                    f"{reader} reads {tv} at {index} along {loop.parallel.name}, which another "
                    "thread wrote to its own memory: parallelize the two alike"
                )


def _in_loops(loops: list[Loop], body: Block) -> Block:
    for loop in reversed(loops):
        if loop.index is not ZERO:
            body = (For(loop.index, body, loop.parallel),)
    return body
