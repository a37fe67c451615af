"""The "cpu" device: LLVM IR, run on all cores.

A kernel is `void name(ptr arguments, i64 first, i64 end)`, which runs those blocks. The arguments
are slots of 8 bytes: the addresses, then the scalars, floats as doubles and all else as int64.
Every launch has slots of its own, so launches may overlap.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fuser.errors import DeviceError
from fuser.lower.count import count_instructions
from fuser.lower.kernel import Kernel
from fuser.runtime.cpu.llvm import default_target, llvm_identity, load_llvm
from fuser.runtime.cpu.shares import join, new_table
from fuser.runtime.cpu.threads import bytes_for_a_team, cores
from fuser.runtime.libraries.arrays import Array
from fuser.symbolic import ZERO, Node, Number, proves, simplify
from fuser.target import WORD_BYTES, Target

_TERMS_FOR_A_BYTE = 2  # a cycle does 32 multiply-adds, or moves 16 bytes of L2
_LIGHT_BYTES = 8  # for each instruction: with more, a core waits for its L2

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def work_in_bytes(kernel: Kernel) -> Node:
    """What it moves, and for its products as much as a core could move in their time."""
    moved = sum((x.size * x.node.dtype.itemsize for x in kernel.buffers), ZERO)
    return simplify(moved + kernel.terms // _TERMS_FOR_A_BYTE)


def least_for_a_team(kernel: Kernel, target: Target) -> int:
    """In bytes of work. One core beats a team at a light kernel in half of its L2."""
    if target.processors < 2:
        return sys.maxsize
    least, work = bytes_for_a_team(target), work_in_bytes(kernel)
    most = min(target.l2_bytes, target.parallel_work * WORD_BYTES) // 2
    if not (work.is_const and least <= work.arg < most):
        return least
    is_light = proves(count_instructions(kernel, target.vector_bytes) * _LIGHT_BYTES <= work)
    return most if is_light else least


class CpuExecutable:
    def __init__(self, kernel: Kernel, source: str, target: Target, binary: bytes | None) -> None:
        self.code = load_llvm(source, kernel.name, target, binary)
        self.binary = self.code.binary
        self._entry = _Entry(self.code.address)
        self._target, self.bytes_for_a_team = target, least_for_a_team(kernel, target)
        types = [scalar.dtype for scalar in kernel.scalars]
        scalars = "".join("d" if x.is_float else "q" if x.is_signed else "Q" for x in types)
        self._pack = struct.Struct("=" + "Q" * len(kernel.buffers) + scalars).pack

    def launch(
        self,
        grid: tuple[int, int, int],
        arrays: Sequence[Any],
        addresses: Sequence[int],
        scalars: Sequence[Number],
        nbytes: int,
    ) -> None:
        if nbytes < self.bytes_for_a_team:  # each Python call then counts
            self._entry(self._pack(*addresses, *scalars), 0, grid[0])
        else:
            self.share(grid[0], nbytes, self._pack(*addresses, *scalars))

    def share(self, blocks: int, nbytes: int, arguments: bytes) -> None:
        threads = cores.team_size(nbytes, min(blocks, self._target.processors), self._target)
        if threads == 1:
            self._entry(arguments, 0, blocks)
        else:
            table = new_table(
                self.code.address, blocks, threads, cores.numbering(threads), arguments
            )
            cores.run(join(), table, threads)


@dataclass(frozen=True)
class CpuDevice:
    """This machine. A narrower target, such as `cpu_target("x86-64-v3")`, uses less of it."""

    target: Target = field(default_factory=default_target)
    name = "cpu"

    def __post_init__(self) -> None:
        if self.target.simt:
            raise DeviceError(f'{self.target.name} is a GPU: run its kernels on device="sim"')

    def compiler(self) -> object:
        return llvm_identity(self.target)

    def load(self, kernel: Kernel, source: str, binary: bytes | None = None) -> CpuExecutable:
        return CpuExecutable(kernel, source, self.target, binary)

    def takes(self, array: Array) -> bool:
        return array.device == "cpu"
