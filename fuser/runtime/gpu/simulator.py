"""The "sim" device: the kernels, streams and arena that an H100 would get, on host arrays.

It is strict where a GPU is silent. A kernel may touch only the bytes between the first and last
element of each of its tensors, and write only those that it declares. It may not race, nor read
a part of an output or a temporary that no kernel has written yet, even if an earlier temporary
had those bytes. Fresh memory holds poison, so that a result that nothing wrote cannot look right
by luck. Each call runs its streams in another legal order, the same from run to run.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuser.errors import DeviceError, InternalError
from fuser.lower.kernel import Kernel
from fuser.runtime.call.mismatches import flagged
from fuser.runtime.cpu.memory import Allocation, NumpyBlock
from fuser.runtime.gpu.calls import Operand
from fuser.runtime.gpu.copied import CopiedCall
from fuser.runtime.gpu.device import GpuDevice, GpuExecutable, Resources
from fuser.runtime.gpu.drivers.protocol import ALIGNMENT
from fuser.runtime.gpu.drivers.simulated import SimDriver
from fuser.runtime.gpu.nvrtc import CudaBinary, compile_cuda
from fuser.runtime.libraries.arrays import Array, Ints, Library, describe
from fuser.runtime.libraries.host import host_window
from fuser.runtime.plan import TensorSpec
from fuser.target import H100, Target

# Bytes that make a NaN of every float type, and an unlikely integer or an invalid Bool.
_FLOAT_POISON, _INTEGER_POISON = 0xFF, 0xA5

_driver = SimDriver()  # one, so that equal devices can run each other's kernels
_resources = Resources(_driver)


class SimDevice(GpuDevice):
    def __init__(self, target: Target = H100) -> None:
        super().__init__(_driver, target, _resources)
        self.name = "sim"

    def load(self, kernel: Kernel, source: str, binary: CudaBinary | None = None) -> GpuExecutable:
        binary = binary or compile_cuda(source, self.target.name)
        return GpuExecutable(kernel, binary, partial(_driver.load, source=source))

    def takes(self, array: Array) -> bool:
        return array.device == "cpu"

    def __repr__(self) -> str:
        return f"SimDevice({self.target!r})"


class SimCall(CopiedCall):
    """A call whose kernels work on the host arrays where they lie."""

    def __init__(self, device: GpuDevice, results: Library, delegate: Library) -> None:
        super().__init__(device, results, delegate)
        self._tracked: list[tuple[Any, int]] = []  # kept alive while work on them is queued

    def upload(self, value: Any, written: bool) -> int:
        array = describe(value)
        assert array
        return array.address

    def reserve(self, nbytes: int) -> int:
        block = NumpyBlock(nbytes, ALIGNMENT)
        self._track(block, block.address, nbytes, _FLOAT_POISON)
        return block.address

    def allocate(self, spec: TensorSpec, shape: Ints, strides: Ints) -> Allocation:
        result, address = self.allocate_on_host(spec, shape, strides)
        poison = _FLOAT_POISON if spec.dtype.is_float else _INTEGER_POISON
        self._track(result, address, result.nbytes, poison)
        return result, address

    def _track(self, owner: object, address: int, nbytes: int, poison: int) -> None:
        """The poison is queued, as the memory's last user on a GPU may be: only a fork waits."""
        if nbytes:
            self._tracked.append((owner, address))
            _driver.gpu.track(address, nbytes)
            _driver.gpu.enqueue(partial(ctypes.memset, address, poison, nbytes), self.stream)

    def enter(self, step: int) -> int:
        stream = super().enter(step)
        for fresh in self.stream_plan.births[step]:
            _driver.gpu.unwrite(self.arena + fresh.start, len(fresh), stream)
        return stream

    def delegate(self, routine: Callable[..., None], operands: Sequence[Operand]) -> None:
        arrays = [operand.array for operand in operands]
        start, nbytes = arrays[0].span
        # The simulator does not see the library's stores, so the result counts as written now.
        _driver.gpu.fill(start, bytes([_FLOAT_POISON]), nbytes, self.stream)
        _driver.synchronize(self.stream)
        routine(*(host_window(self.delegate_to, x, x.address) for x in arrays))

    def protect_inputs(self) -> None:
        if self.waits:
            for stream in self.stream_set.streams:
                _driver.synchronize(stream)
            if flag := self.flag.take():
                raise flagged(flag)

    def finish(self) -> None:
        super().finish()
        if self.waits and not all(map(_driver.gpu.query, self.stream_set.streams)):
            raise InternalError("a side stream is still at work after the join")

    def close(self) -> None:
        for stream in self.stream_set.streams[1:]:
            with contextlib.suppress(DeviceError):  # only if the call has failed already
                _driver.synchronize(stream)
        for _, address in self._tracked:
            _driver.gpu.forget(address)
