"""An interpreter of the kernel IR that objects to every stray access.

It takes a kernel at any stage from the assignment of hardware to vectorisation, and runs one
thread at a time. A node's value is a tuple with one entry for each lane.
"""

import itertools
import math
import operator

import numpy as np

from fuser.ir import BLOCK, GRID, TensorView
from fuser.lower.kernel import For, If
from fuser.symbolic import Op, walk

LANEWISE = {
    Op.NEG: operator.neg,
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.MIN: min,
    Op.MAX: max,
    Op.FLOORDIV: operator.floordiv,
    Op.FLOORMOD: operator.mod,
    Op.NOT: operator.not_,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.WHERE: lambda condition, a, b: a if condition else b,
}


def interpret(kernel, fusion, inputs):
    """The outputs, and by name how many times each of their elements was stored."""
    machine = Machine(kernel, fusion, inputs)
    extents = [*(x.arg for x in kernel.grid), *kernel.block]
    for place in itertools.product(*map(range, extents)):
        machine.hardware = {parallel.value: at for parallel, at in zip(GRID + BLOCK, place)}
        machine.memory.update((x.node.arg, [None] * x.size.arg) for x in kernel.arrays)
        machine.run(kernel.body, {})
    return [machine.result(tv) for tv in fusion.outputs], machine.writes


class Machine:
    def __init__(self, kernel, fusion, inputs):
        tensors = [x for x in fusion.inputs if isinstance(x, TensorView)]
        self.memory = {tv.name: x.ravel().tolist() for tv, x in zip(tensors, inputs, strict=True)}
        self.writes = {x.node.arg: [0] * x.size.arg for x in kernel.buffers if x.written}
        self.memory.update((name, [None] * len(counts)) for name, counts in self.writes.items())
        self.hardware, self.orders = {}, {}

    def result(self, tv):
        assert None not in self.memory[tv.name], f"an element of {tv} is never stored"
        stored = np.array(self.memory[tv.name], tv.dtype.numpy)
        strides = [stride.arg * stored.itemsize for stride in tv.layout.strides]
        return np.lib.stride_tricks.as_strided(stored, [x.arg for x in tv.shape], strides)

    def run(self, body, values):
        """`values` holds the variables in scope, and the nodes computed from them so far."""
        for stmt in body:
            match stmt:
                case For(index, inner):
                    for trip in range(stmt.extent.arg):
                        self.run(inner, values | {index: (trip,)})
                case If(condition, inner, otherwise):
                    (taken,) = self.value(condition, values)
                    self.run(inner if taken else otherwise, dict(values))
                case _ if stmt.op is Op.STORE:
                    self.store(*(self.value(x, values) for x in stmt.operands))

    def value(self, root, values):
        if root not in self.orders:
            self.orders[root] = list(walk([root]))
        for x in self.orders[root]:
            if x not in values:
                values[x] = self.compute(x, [values[operand] for operand in x.operands])
        return values[root]

    def compute(self, x, operands):
        if function := LANEWISE.get(x.op):
            if x.lanes > 1:
                operands = [widen(operand, x.lanes) for operand in operands]
            return tuple(map(function, *operands))
        match x.op:
            case Op.CONST | Op.BUFFER:
                return (x.arg,)
            case Op.LOAD:
                return self.load(*operands)
            case Op.VERSION:
                return operands[0]
            case Op.POINTER:
                return operands[1] if operands[0][0] else operands[2]
            case Op.HARDWARE:
                return (self.hardware[x.arg],)
            case Op.WITHIN:
                return operands[1]
            case Op.SPLAT:
                return operands[0] * x.lanes
            case Op.PACK:
                return sum(operands, ())
            case Op.LANE:
                return (operands[0][x.arg],)
            case Op.SHUFFLE:
                return tuple(sum(operands, ())[lane] for lane in x.arg)
        raise AssertionError(f"{x} is out of scope, or unknown to the interpreter")

    def load(self, memory, offset, gate, fallback):
        loaded = list(fallback)
        for lane, at in self.places(memory[0], offset, gate, len(fallback)):
            value = self.memory[memory[0]][at]
            # A dense load may span gaps, whose poison must then reach no output.
            assert value is not None or len(loaded) > 1, f"{memory[0]}[{at}] was never written"
            loaded[lane] = math.nan if value is None else value
        return tuple(loaded)

    def store(self, memory, offset, value, gate):
        for lane, at in self.places(memory[0], offset, gate, len(value)):
            self.memory[memory[0]][at] = value[lane]
            if memory[0] in self.writes:
                self.writes[memory[0]][at] += 1

    def places(self, name, offset, gate, lanes):
        """The live lanes of an access, each with its offset."""
        offsets = range(offset[0], offset[0] + lanes) if len(offset) == 1 else offset
        for lane, (at, live) in enumerate(zip(offsets, widen(gate, lanes))):
            if live:
                assert 0 <= at < len(self.memory[name]), f"{name}[{at}] is out of bounds"
                yield lane, at


def widen(value, lanes):
    return value * lanes if len(value) == 1 else value
