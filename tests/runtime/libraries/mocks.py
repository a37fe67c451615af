"""GPU libraries, as far as fuser uses them, over a driver whose addresses are the host's.

Only the simulator and the stand-in driver are such. Read results with `fetch`: a mock tensor's
own arithmetic runs at once on the host, and waits for no stream.
"""

import ctypes
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from fuser.runtime import dlpack
from fuser.runtime.arrays import describe, describe_capsule
from fuser.runtime.libraries import GpuArray
from fuser.runtime.libraries.common import follow
from fuser.runtime.libraries.own import from_exchange


def fill(driver, address, values, stream=0):
    """Queue an upload. The caller keeps `values` until the stream gets there."""
    with driver.current():
        driver.upload(address, values.ctypes.data, values.nbytes, stream)


def fetch(driver, value, stream=0):
    """The elements of any library's GPU array, as work on `stream` sees them."""
    return GpuArray(describe(value), driver, stream, value).numpy()


class InterfaceArray:
    """It has `__cuda_array_interface__` alone, as Numba's arrays do."""

    def __init__(self, values, driver, stream=None, **overrides):
        self.array = GpuArray.from_numpy(values, driver)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (self.array.layout.address, False),
            "strides": None,
            "stream": stream,
            **overrides,
        }


class DLPackArray:
    """It has DLPack alone, and works on `stream`. `asked` lists the streams of its consumers."""

    def __init__(self, array, stream=0):
        self.array, self.stream, self.asked = array, stream, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **options):
        self.asked.append(stream)
        if stream != -1:
            follow(self.array.driver, from_exchange(stream), self.stream)
        return self.array.__dlpack__(stream=-1, **options)


class StandardArray(DLPackArray):
    """It also has the array API's namespace, as JAX's arrays do."""

    def __array_namespace__(self):
        def from_dlpack(other):
            other.__dlpack__(stream=self.stream or 1)
            return StandardArray(other, self.stream)

        return SimpleNamespace(from_dlpack=from_dlpack)


class _Library:
    """Each thread has a current stream. Memory is kept, as by a caching allocator."""

    def __init__(self, driver):
        self.driver, self.blocks, self._local = driver, [], threading.local()

    @property
    def stream(self):
        return getattr(self._local, "stream", 0)

    @stream.setter
    def stream(self, stream):
        self._local.stream = stream

    @contextmanager
    def on(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def _allocate(self, nbytes):
        with self.driver.current():
            self.blocks.append(self.driver.allocate(nbytes, self.stream))
        return self.blocks[-1]

    def _settle(self):
        with self.driver.current():
            self.driver.synchronize(self.stream)

    def _upload(self, address, values):
        fill(self.driver, address, values, self.stream)
        self._settle()


class MockTorch(_Library):
    """The real PyTorch, with tensors that lie in the driver's memory and say so."""

    def __init__(self, driver, monkeypatch):
        super().__init__(driver)
        gpu, empty_strided = torch.device("cuda", driver.ordinal), torch.empty_strided

        class CudaTensor(torch.Tensor):
            is_cpu, is_cuda, device = False, True, gpu

        def wrap(address, shape, strides, dtype):
            items = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
            address = address or self._allocate(items * dtype.itemsize)
            memory = (ctypes.c_char * (items * dtype.itemsize)).from_address(address)
            flat = torch.frombuffer(memory, dtype=dtype)
            return flat.as_strided(shape, strides).as_subclass(CudaTensor)

        def empty(shape, strides, *, dtype, device):
            if torch.device(device).type != "cuda":
                return empty_strided(shape, strides, dtype=dtype, device=device)
            assert device == gpu
            if np.prod(shape, dtype=float) * dtype.itemsize > driver.properties.memory_bytes:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return wrap(None, shape, strides, dtype)

        def from_dlpack(other):
            capsule = other.__dlpack__(stream=self.stream or 1, max_version=(1, 0))
            self.blocks.append(capsule)
            x = describe_capsule(capsule)
            return wrap(x.address, x.shape, x.strides, getattr(torch, x.dtype.numpy.name))

        def current_stream(ordinal):
            assert ordinal == driver.ordinal
            return self.stream

        monkeypatch.setattr(torch, "empty_strided", empty)
        monkeypatch.setattr(torch, "from_dlpack", from_dlpack)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", current_stream, raising=False)

    def array(self, values):
        values = np.asarray(values, order="C")
        strides = describe(values).strides
        dtype, gpu = getattr(torch, values.dtype.name), torch.device("cuda", self.driver.ordinal)
        tensor = torch.empty_strided(values.shape, strides, dtype=dtype, device=gpu)
        self._upload(tensor.data_ptr(), values)
        return tensor


class MockCupy(_Library):
    """A module in CuPy's place, whose arrays have a layout and no arithmetic."""

    def __init__(self, driver, monkeypatch):
        super().__init__(driver)
        mock = self
        self.device_id = None

        class MemoryPointer:
            def __init__(self, ptr):
                self.ptr = ptr

            def __add__(self, offset):
                return MemoryPointer(self.ptr + offset)

        class Device:
            def __init__(self, ordinal):
                self.id = ordinal

            def __enter__(self):
                self._before, mock.device_id = mock.device_id, self.id

            def __exit__(self, *_):
                mock.device_id = self._before

        class ndarray:
            def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
                self.shape, self.dtype, self.strides = tuple(shape), np.dtype(dtype), strides
                self.data, self.device = memptr, Device(driver.ordinal)

        def alloc(size):
            assert self.device_id == driver.ordinal
            if size > driver.properties.memory_bytes:
                raise MemoryError("Out of memory allocating")
            return MemoryPointer(self._allocate(size))

        def get_current_stream(device_id=-1):
            assert device_id == driver.ordinal
            return SimpleNamespace(ptr=self.stream)

        def from_dlpack(other):
            capsule = other.__dlpack__(stream=self.stream or 1, max_version=dlpack.VERSION)
            self.blocks.append(capsule)
            x = describe_capsule(capsule)
            steps = tuple(stride * x.dtype.itemsize for stride in x.strides)
            return ndarray(x.shape, x.dtype.numpy, MemoryPointer(x.address), steps)

        cuda = SimpleNamespace(Device=Device, alloc=alloc, get_current_stream=get_current_stream)
        self.module = SimpleNamespace(ndarray=ndarray, cuda=cuda, from_dlpack=from_dlpack)
        monkeypatch.setitem(sys.modules, "cupy", self.module)

    def array(self, values):
        values, cuda = np.asarray(values, order="C"), self.module.cuda
        with cuda.Device(self.driver.ordinal):
            memory = cuda.alloc(values.nbytes)
        self._upload(memory.ptr, values)
        return self.module.ndarray(values.shape, values.dtype, memory, values.strides)
