"""The "sim" device: the CUDA kernels that an H100 would get, interpreted on host arrays.

It is strict where a GPU is silent. A kernel may touch only the bytes between the first and last
element of each of its arrays, and write only those that it declares. It may not race, nor
read a part of a fresh array that no kernel has written yet. Fresh arrays also hold poison, so that
a result that nothing wrote cannot look right by luck.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser import sim
from fuser.lower.kernel import Kernel
from fuser.runtime.arrays import Library, describe
from fuser.runtime.memory import Allocation, Allocator, Ints, host_allocator
from fuser.runtime.nvrtc import compile_cuda
from fuser.symbolic import DataType, Number
from fuser.target import H100, Target

# Bytes that make a NaN of every float type, and an unlikely integer or an invalid Bool.
_FLOAT_POISON, _INTEGER_POISON = 0xFF, 0xA5

# By the id of each live array from an allocator that kernels have yet to fill: which bytes they
# have written. Any other array, such as an input that is updated in place, is written throughout.
_unfilled: dict[int, np.ndarray[Any, Any]] = {}


class SimExecutable:
    """`binary` is what NVRTC made, and `counts` what the last launch did."""

    def __init__(self, kernel: Kernel, source: str, target: Target) -> None:
        self.binary = compile_cuda(source, target.name)
        self.counts: sim.Counts | None = None
        self._kernel = kernel
        self._module = sim.parse(self.binary.ptx, source)

    def launch(
        self,
        grid: tuple[int, int, int],
        arrays: Sequence[Any],
        addresses: Sequence[int],
        scalars: Sequence[Number],
        nbytes: int,
    ) -> None:
        kernel, memory = self._kernel, sim.Memory()
        for buffer, value in zip(kernel.buffers, arrays, strict=True):
            array = describe(value)
            assert array
            memory.map(*array.span, buffer.node.arg, buffer.written, _unfilled.get(id(value)))
        arguments = [np.uint64(address).tobytes() for address in addresses]
        for scalar, number in zip(kernel.scalars, scalars, strict=True):
            arguments.append(np.array(number, scalar.dtype.numpy).tobytes())
        self.counts = sim.launch(self._module, kernel.name, grid, kernel.block, arguments, memory)
        for key in map(id, arrays):
            if key in _unfilled and _unfilled[key].all():
                del _unfilled[key]


@dataclass(frozen=True)
class SimDevice:
    target: Target = H100
    name = "sim"

    def load(self, kernel: Kernel, source: str) -> SimExecutable:
        return SimExecutable(kernel, source, self.target)

    def allocator(self, library: Library, dtype: DataType, alignment: int) -> Allocator:
        allocate = host_allocator(library, dtype, alignment)
        poison = _FLOAT_POISON if dtype.is_float else _INTEGER_POISON

        def allocate_poisoned(shape: Ints, strides: Ints) -> Allocation:
            array, address = allocate(shape, strides)
            ctypes.memset(address, poison, array.nbytes)
            _unfilled[id(array)] = np.zeros(array.nbytes, bool)
            weakref.finalize(array, _unfilled.pop, id(array), None)
            return array, address

        return allocate_poisoned
