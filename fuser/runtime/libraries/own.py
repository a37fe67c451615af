"""fuser's own GPU array, for callers whose library cannot be asked for memory.

It does no arithmetic: it is handed to another library by DLPack or `__cuda_array_interface__`,
or copied to NumPy. All work on it is ordered on one stream, which is also where it is freed. As
with any DLPack producer, a consumer on another stream keeps the array until its work is done.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fuser.errors import DeviceError, InputError
from fuser.runtime.gpu.drivers.protocol import Driver
from fuser.runtime.libraries import dlpack
from fuser.runtime.libraries.arrays import DESCRIBERS, Array, Ints, numpy_address, row_major
from fuser.runtime.libraries.common import bytes_for, follow, in_bytes
from fuser.symbolic import DataType


@dataclass(frozen=True, eq=False, repr=False)
class GpuArray:
    layout: Array
    driver: Driver
    stream: int
    base: object = None  # what keeps the memory alive

    @classmethod
    def empty(
        cls, shape: Ints, strides: Ints, dtype: DataType, driver: Driver, stream: int = 0
    ) -> GpuArray:
        with driver.current():
            address = driver.allocate(bytes_for(shape, strides, dtype), stream)
        layout = Array(shape, strides, dtype, address, "foreign", f"cuda:{driver.ordinal}")
        return cls(layout, driver, stream, _Memory(driver, address, stream))

    @classmethod
    def from_numpy(cls, values: Any, driver: Driver, stream: int = 0) -> GpuArray:
        """A row-major copy, which has arrived when this returns."""
        dtype = DESCRIBERS["numpy"](np.asanyarray(values)).dtype
        dense = np.asarray(values, order="C")
        array = cls.empty(dense.shape, row_major(dense.shape), dtype, driver, stream)
        if dense.size:
            with driver.current():
                driver.upload(array.layout.address, numpy_address(dense), dense.nbytes, stream)
                driver.synchronize(stream)
        return array

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host, once the work on this array is done."""
        start, nbytes = self.layout.span
        block = np.empty(nbytes, np.uint8)
        if nbytes:
            with self.driver.current():
                self.driver.download(numpy_address(block), start, nbytes, self.stream)
                self.driver.synchronize(self.stream)
        address = numpy_address(block) + self.layout.address - start
        return replace(self.layout, address=address).as_numpy(block)

    def item(self) -> Any:
        return self.numpy().item()

    @property
    def shape(self) -> Ints:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype.numpy

    def __repr__(self) -> str:
        return f"GpuArray(shape={self.shape}, dtype={self.dtype}, device={self.layout.device!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError(f"{self!r} is not in host memory: call its numpy() for a copy")

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.driver.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"{self!r} is only ever shared where it is: call numpy() for a copy")
        if stream != dlpack.NO_STREAM:
            follow(self.driver, from_exchange(stream), self.stream)
        return dlpack.export(self.layout.as_numpy(self), self.layout.dtype, device, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = self.layout
        if layout.dtype.is_reduced and layout.dtype is not DataType.Half:
            raise AttributeError(f"the CUDA array interface has no {self.dtype}: use DLPack")
        return {
            "version": 3,
            "shape": layout.shape,
            "strides": in_bytes(layout.strides, layout.dtype),
            "typestr": self.dtype.str,
            "data": (0 if 0 in layout.shape else layout.address, layout.read_only),
            "stream": to_exchange(self.stream),
        }


@dataclass(frozen=True)
class HostExport:
    """NumPy's own export refuses bfloat16 and the 8-bit floats."""

    array: np.ndarray[Any, Any]

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, 0

    def __dlpack__(
        self,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != device:
            raise BufferError("a result in host memory is only shared there")
        array = self.array.copy() if copy else self.array
        return dlpack.export(array, DESCRIBERS["numpy"](array).dtype, device, max_version)


def to_exchange(stream: int) -> int:
    """A stream as both exchange protocols name it."""
    return stream or dlpack.LEGACY_STREAM


def from_exchange(stream: int | None) -> int:
    """The reverse. Their 2, the per-thread default stream, is the driver's handle for it too."""
    if stream is None or stream == dlpack.LEGACY_STREAM:
        return 0
    if not isinstance(stream, int) or stream < 1:
        raise InputError(
            f"arrays cannot be exchanged on stream {stream!r}: name the legacy default stream as "
            "1, the per-thread one as 2, and any other by its handle"
        )
    return stream


@dataclass(eq=False, slots=True)
class _Memory:
    """It is freed with this object, which is quicker than by `weakref.finalize`."""

    driver: Driver
    address: int
    stream: int

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            try:
                with self.driver.current():
                    self.driver.free(self.address, self.stream)
            except DeviceError:
                pass  # a context that is gone took its memory along
