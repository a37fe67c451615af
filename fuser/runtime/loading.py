"""Loading a kernel on a device, and the count of those that this process has compiled."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.errors import DeviceError
from fuser.ir import Sizes
from fuser.locks import Lock
from fuser.lower.kernel import Kernel
from fuser.runtime.device import Device
from fuser.runtime.libraries.arrays import Array
from fuser.runtime.plan import CompiledKernel
from fuser.target import H100, Target


@dataclass(frozen=True)
class AbsentDevice:
    """A machine that is not here. Its programs are only to be read, so it needs no compiler."""

    target: Target = H100
    binary = None

    @property
    def name(self) -> str:
        return self.target.name

    def compiler(self) -> None:
        return None

    def load(self, kernel: Kernel, source: str, binary: None = None) -> AbsentDevice:
        return self

    def takes(self, array: Array) -> bool:
        return False

    def launch(self, *arguments: object, **keywords: object) -> None:
        raise DeviceError(f'this {self.name} kernel was only printed: compile for "cuda" or "sim"')


def load_kernel(kernel: Kernel, source: str, sizes: Sizes, device: Device) -> CompiledKernel:
    executable = device.load(kernel, source)
    if not isinstance(device, AbsentDevice):
        _statistics.count_compile()
    return CompiledKernel(kernel, source, executable, sizes)


def describe_launch(kernel: CompiledKernel) -> str:
    return (
        f"{kernel.ir.name}: grid {kernel.ir.grid}, block {kernel.ir.block}, "
        f"{kernel.bytes_moved:,} bytes, {kernel.flops:,} flops"
    )


@dataclass(frozen=True)
class CacheInfo:
    compiles: int  # kernels compiled so far in this process; one from the disk cache is not


class _Statistics:
    def __init__(self) -> None:
        self.compiles, self._lock = 0, Lock()

    def count_compile(self) -> None:
        with self._lock:
            self.compiles += 1


_statistics = _Statistics()


def cache_info() -> CacheInfo:
    return CacheInfo(_statistics.compiles)
