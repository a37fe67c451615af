"""Statements: the value of each tensor at one trip of its loops, and where that value is kept.

An intermediate tensor exists only for the loops right of its inline position. If none of those
is serial it lives in registers: its value is a node over their variables, and a read substitutes
the reader's subscripts. Nodes are interned, so equal loads and products merge. Any other
intermediate is a local array.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from fuser.errors import ScheduleError
from fuser.ir import BLOCK, GRID, Cat, Pad, ParallelType, Pointwise, TensorView, Value, producers
from fuser.lower.index import Indexer, Point
from fuser.lower.kernel import Block, Buffer, For, Stmt
from fuser.lower.legality import check_coverage
from fuser.lower.loops import Loop, Nest, build_nests, find_loops
from fuser.scheduler import MaxPosCalculator
from fuser.symbolic import (
    ZERO,
    Node,
    Op,
    buffer,
    const,
    load,
    node,
    simplify,
    store,
    substitute,
    where,
)
from fuser.target import Target

MAX_ARRAY_BYTES = 1 << 18  # local arrays live on a thread's stack


@dataclass(frozen=True)
class _Array:
    buffer: Buffer
    loops: list[Loop]  # those that it has a dimension for
    version: Node  # its contents, once its loops have run


def build_statements(calc: MaxPosCalculator, target: Target) -> tuple[Block, tuple[Buffer, ...]]:
    """The body of the kernel, with the schedule's own loops, and its local arrays."""
    builder = _Builder(calc, target)
    for tv in builder.loops:
        builder.compute(tv)
    body = builder.block(build_nests(list(builder.loops), builder.loops), depth=0)
    arrays = tuple(array.buffer for array in builder.arrays.values())
    if (size := sum(x.size.arg * x.node.dtype.itemsize for x in arrays)) > MAX_ARRAY_BYTES:
        raise ScheduleError(
            f"{[tv.name for tv in builder.arrays]} need {size} bytes in each thread, over the "
            f"limit of {MAX_ARRAY_BYTES}: inline them deeper"
        )
    return body, arrays


class _Builder:
    def __init__(self, calc: MaxPosCalculator, target: Target) -> None:
        self.calc = calc
        self.loops = find_loops(calc.model, target)
        self.indexer = Indexer(calc.model, self.loops)
        self.outputs = set(calc.model.fusion.outputs)
        self.registers: dict[TensorView, Node] = {}
        self.arrays: dict[TensorView, _Array] = {}
        self.stores: dict[TensorView, list[Node]] = {}
        # The depth of the deepest loop that overwrites an array which a tensor's node reads.
        self.lifetime: dict[TensorView, int] = {}
        # The tensors that no other thread could compute again: arrays, and nodes that read one.
        self.private: set[TensorView] = set()

    def compute(self, tv: TensorView) -> None:
        point = self.indexer.point(tv)
        check_coverage(tv, point, self.calc)
        value = self._value(tv, point)
        stores = self.stores[tv] = []
        if tv in self.outputs:
            offset = self.indexer.offset(tv, tv, point)
            stores.append(store(buffer(tv.name, tv.dtype), offset, value, point.guard))
        if not self.calc.consumers[tv]:
            return
        own = [loop for loop in self.loops[tv][tv.position :] if loop.index is not ZERO]
        lifetime = max((self.lifetime.get(x, 0) for x in producers(tv)), default=0)
        if lifetime <= tv.position and all(x.parallel is not ParallelType.serial for x in own):
            self.registers[tv], self.lifetime[tv] = value, lifetime
            if not self.private.isdisjoint(producers(tv)):
                self.private.add(tv)
        else:
            array = self.arrays[tv] = self._allocate(tv, own)
            offset = _flatten(array.loops, {loop: loop.index for loop in own})
            stores.append(store(array.buffer.node, offset, value, point.guard))
            self.lifetime[tv] = tv.position
            self.private.add(tv)

    def block(self, items: list[Nest | TensorView], depth: int) -> Block:
        body: list[Stmt] = []
        for item in items:
            if isinstance(item, TensorView):
                body += self.stores[item]
            elif inner := self.block(item.body, depth + 1):
                loop = item.loop
                body += inner if loop.index is ZERO else [For(loop.index, inner, loop.parallel)]
            done = item.tvs if isinstance(item, Nest) else [item]
            body += (
                self.arrays[x].version for x in done if x in self.arrays and x.position == depth
            )
        return tuple(body)

    def _value(self, tv: TensorView, point: Point) -> Node:
        expr = tv.definition
        assert expr
        if isinstance(expr, Pad):
            inside = self.indexer.in_bounds(tv.root, point.indices)
            gate = simplify(point.guard & inside)
            value, *fill = (self._read(x, tv, point, gate) for x in expr.operands)
            return where(inside, value, fill[0]) if fill else value
        operands = [self._read(x, tv, point, point.guard) for x in expr.operands]
        if isinstance(expr, Pointwise):
            return node(expr.op, tv.dtype, tuple(operands))
        value = operands.pop()
        if isinstance(expr, Cat):
            index = point.indices[tv.root[expr.axis]]
            for piece, end in reversed(list(zip(operands, expr.ends))):
                value = where(index < end, piece, value)
        return value

    def _read(self, operand: Value, reader: TensorView, point: Point, gate: Node) -> Node:
        if isinstance(operand, Node):
            return operand
        if operand.definition is None:
            offset = self.indexer.offset(operand, reader, point)
            return load(buffer(operand.name, operand.dtype), offset, gate)
        subscripts = self.indexer.subscripts(self.calc.edge(operand, reader), point)
        if operand in self.private:
            self._check_same_thread(operand, reader, subscripts)
        if array := self.arrays.get(operand):
            return load(array.version, _flatten(array.loops, subscripts), gate)
        # The value's own guards assume that its variables are in range.
        moved = {
            loop.index: where(self.indexer.in_range(index, loop.promotion.extent), index, 0)
            for loop, index in subscripts.items()
            if index is not loop.index
        }
        return substitute(self.registers[operand], moved) if moved else self.registers[operand]

    def _allocate(self, tv: TensorView, own: list[Loop]) -> _Array:
        loops = [loop for loop in own if loop.parallel not in GRID + BLOCK]
        if unknown := [loop.promotion for loop in loops if not loop.promotion.extent.is_const]:
            raise ScheduleError(
                f"{tv} needs a local array along {unknown[0]}, whose extent is not a constant: "
                "inline it inside that loop"
            )
        size = const(math.prod(loop.promotion.extent.arg for loop in loops))
        memory = buffer(f"{tv.name}_local", tv.dtype)
        enclosing = (loop.index for loop in self.loops[tv][: tv.position])
        version = node(Op.VERSION, tv.dtype, (memory, *enclosing), len(self.arrays))
        return _Array(Buffer(memory, size, tv.dtype.itemsize, written=True), loops, version)

    def _check_same_thread(
        self, tv: TensorView, reader: TensorView, subscripts: dict[Loop, Node]
    ) -> None:
        threads = {loop.parallel: loop.index for loop in self.loops[reader]}
        for loop, index in subscripts.items():
            if loop.parallel in GRID + BLOCK and threads.get(loop.parallel) is not index:
                raise ScheduleError(
                    f"{reader} reads {tv} at {index} along {loop.parallel.name}, which another "
                    "thread wrote to its own memory: parallelize the two alike"
                )


def _flatten(loops: list[Loop], subscripts: dict[Loop, Node]) -> Node:
    offset = ZERO
    for loop in loops:
        offset = offset * loop.promotion.extent + subscripts[loop]
    return offset
