"""What a step reads and writes: a batch of whole blocks, and the frame of one call."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from fuser.sim.counts import Counts
from fuser.sim.lanes import WARP_SIZE, Lanes
from fuser.sim.memory.access import Access
from fuser.sim.memory.dependence import Dependence
from fuser.sim.memory.races import Clock
from fuser.sim.memory.spaces import Space, Stack
from fuser.sim.profiler import Profiler
from fuser.sim.ptx.syntax import Instruction
from fuser.sim.ptx.types import POISON, TYPES, UNSIGNED, Value, uniform

Dim3 = tuple[int, int, int]
Index = TypeVar("Index", int, Value)
SPECIAL_REGISTERS = frozenset(
    {f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"}
    | {"%laneid", "WARP_SZ"}
)
# What a register holds until it is written, by size in bytes; predicates have one byte.
UNSET = {size: np.full(size, POISON, np.uint8).view(dtype) for size, dtype in UNSIGNED.items()}
UNSET_PREDICATE = np.ones(1, bool)


@dataclass
class Batch:
    """Consecutive blocks that run together. Lanes go block by block, with x fastest."""

    grid: Dim3
    block: Dim3
    blocks: range
    stack: Stack
    spaces: dict[str, Space]
    parameters: int  # the address of the kernel's parameters
    counts: Counts
    clock: Clock
    profiler: Profiler | None
    dependence: Dependence | None = None
    _specials: dict[str, Value] = field(default_factory=dict)

    @property
    def threads(self) -> int:
        """In each block."""
        return math.prod(self.block)

    def special(self, name: str) -> Value:
        if name not in self._specials:
            self._specials[name] = self._compute_special(name)
        return self._specials[name]

    def _compute_special(self, name: str) -> Value:
        threads = np.arange(self.threads, dtype=np.uint32)
        if name == "WARP_SZ":
            return uniform(WARP_SIZE, TYPES["u32"])
        if name == "%laneid":
            return np.tile(threads % WARP_SIZE, len(self.blocks))
        stem, axis = name[:-2], "xyz".index(name[-1])
        extents = self.block if stem in ("%tid", "%ntid") else self.grid
        if stem in ("%ntid", "%nctaid"):
            return uniform(extents[axis], TYPES["u32"])
        if extents[axis] == 1:
            return uniform(0, TYPES["u32"])
        if stem == "%tid":
            return np.tile(coordinates(threads, extents)[axis], len(self.blocks))
        blocks = np.arange(self.blocks.start, self.blocks.stop)
        return np.repeat(coordinates(blocks, extents)[axis].astype(np.uint32), len(threads))

    def describe(self, block: int, thread: int) -> str:
        return f"block {coordinates(block, self.grid)}, thread {coordinates(thread, self.block)}"

    def describe_lane(self, lane: int) -> str:
        return self.describe(self.blocks[lane // self.threads], lane % self.threads)


def coordinates(index: Index, extents: Dim3) -> tuple[Index, Index, Index]:
    x, y, _ = extents
    return index % x, index // x % y, index // (x * y)


@dataclass(slots=True)
class Frame:
    """One call of a function by some of a batch's lanes."""

    batch: Batch
    base: int  # of its variables on the stack
    registers: list[Value]
    lanes: Lanes  # those that take the current step
    # Whether other lanes will still run in this call. If none will, a write need not spare
    # their part of a register.
    divergent: bool = False
    # Its loads of unwritten local memory. A register with a value from those has, for each lane,
    # the number of the load, from 1.
    stray_loads: list[tuple[Instruction, Access]] = field(default_factory=list)
    undefined: dict[int, Value] = field(default_factory=dict)
