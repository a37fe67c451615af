"""What the heuristics choose for a function, with nothing scheduled or compiled."""

import math

import numpy as np

import fuser
from fuser import ParallelType
from fuser.scheduler import analyze, choose
from fuser.target import Target

AVX512 = Target("x86-64-v4", vector_bytes=64, processors=2, masked_bytes=1)
AVX2 = Target("x86-64-v3", vector_bytes=32, processors=2, masked_bytes=4)


def empty(shape, dtype):
    """Aligned, and never touched."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


class Choice:
    """The parameters of a kernel of one nest, and the extents of its output's loops."""

    def __init__(self, function, target, *shapes, dtype=np.float32):
        self.facts = analyze(
            fuser.jit(function).bind([empty(x, dtype) for x in shapes]), target.simt
        )
        self.params = choose(self.facts, target)
        (self.nest,) = self.params.nests
        axes = [x for x in self.facts.nests[0].outputs[0].loop if not x.is_broadcast]
        loops = self.nest.tiling.applied(axes, self.params.block)
        self._loops = [(x.parallel, x.extent.arg) for x in loops]

    def extents(self, parallel):
        """Outermost first."""
        return [extent for kind, extent in self._loops if kind is ParallelType[parallel]]

    @property
    def lanes(self):
        return math.prod(self.extents("vectorize"))

    @property
    def unrolled(self):
        return math.prod(self.extents("unroll"))

    @property
    def elements(self):
        """That the loops cover, with their tails."""
        return math.prod(extent for _, extent in self._loops)
