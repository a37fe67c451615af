"""The Driver protocol on NVIDIA's cuda-bindings, in the primary context that PyTorch and CuPy use.

No release waits for a stream, or touches one that a capture has (see `release`). A kernel that was
ever captured stays loaded, since nothing tells when the caller's graph is gone. The context is
retained for the life of the process.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from fuser.errors import DeviceError
from fuser.locks import in_forked_child
from fuser.runtime.gpu import nvrtc
from fuser.runtime.gpu.drivers.protocol import ATTRIBUTES, Dim3, Properties, Region, fills
from fuser.runtime.gpu.drivers.release import Releases
from fuser.runtime.gpu.drivers.status import bad_values, check_block, failure, no_such_gpu
from fuser.runtime.interrupts import Undone
from fuser.runtime.libraries.arrays import captured_stream
from fuser.symbolic import Number

_LEGACY, _PER_THREAD = 1, 2  # stream handles; 0 also means the legacy stream
_IDLE_MODULES = 32  # unloaded in batches, so that most programs never meet a fence
_DEPENDENT_GRAPHS = 12, 3  # the first CUDA that can capture a dependent launch
_UNCHANGED = contextlib.nullcontext()


def device_count() -> int:
    """At least 1: where there is no GPU to be had, a DeviceError says why."""
    return int(_call(_api().cuDeviceGetCount))


def current_ordinal() -> int | None:
    """The GPU whose context is current on this thread, if one is."""
    cu = _api()
    return int(_call(cu.cuCtxGetDevice)) if int(_call(cu.cuCtxGetCurrent)) else None


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(
            f"device 'cuda' needs cuda-bindings, which did not load ({error}): install fuser with "
            "its 'cuda' extra, or run `pip install cuda-bindings nvidia-cuda-nvrtc`"
        ) from error
    try:
        _call(driver.cuInit, 0)  # the first call loads the library
    except DeviceError:
        raise
    except (OSError, RuntimeError) as error:
        raise DeviceError(
            f"no NVIDIA driver for CUDA 12 or later was found ({error}): install one (in a "
            "container, pass `--gpus all`), or use device='cpu' or 'sim'"
        ) from error
    return driver


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """The call's one result, if it has any."""
    result = function(*arguments)
    if result[0]:
        raise failure(result[0].name, function.__name__)
    return result[-1]


@functools.lru_cache(1024)
def _dependent_config(grid: Dim3, block: Dim3, stream: int) -> Any:
    """For a kernel that itself waits for the one before it. Nothing changes it afterwards."""
    cu = _api()
    config, attribute = cu.CUlaunchConfig(), cu.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.hStream = stream
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [attribute], 1
    return config


@functools.cache
def _pointer_attribute() -> Callable[..., int]:
    """The driver's own entry. Through some releases of cuda-bindings, every ordinal is 0."""
    name = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
    return ctypes.CDLL(name)["cuPointerGetAttribute"]


class BindingsDriver:
    name = "cuda-bindings"

    def __init__(self, ordinal: int = 0) -> None:
        cu = self._cu = _api()
        if not 0 <= ordinal < (count := device_count()):
            raise no_such_gpu(ordinal, count)
        device = _call(cu.cuDeviceGet, ordinal)

        def attribute(name: str) -> int:
            which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_call(cu.cuDeviceGetAttribute, which, device))

        version = _call(cu.cuDriverGetVersion)
        self.ordinal = ordinal
        self.properties = gpu = Properties(
            name=_call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(),
            capability=(
                attribute("COMPUTE_CAPABILITY_MAJOR"),
                attribute("COMPUTE_CAPABILITY_MINOR"),
            ),
            memory_bytes=_call(cu.cuDeviceTotalMem, device),
            driver_version=(version // 1000, version % 1000 // 10),
            **{field: attribute(name) for field, name in ATTRIBUTES.items()},
        )
        nvrtc.require_support(gpu.name, gpu.capability, gpu.driver_version)
        self._pooled = bool(attribute("MEMORY_POOLS_SUPPORTED"))
        context = _call(cu.cuDevicePrimaryCtxRetain, device)
        self._context = int(context)
        self._push = functools.partial(_call, cu.cuCtxPushCurrent, context)
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._relax = functools.partial(_call, cu.cuThreadExchangeStreamCaptureMode, relaxed)
        self._process = os.getpid()
        self._forks: list[None] = []  # for each call to look at, as `getpid` is a system call
        in_forked_child(functools.partial(self._forks.append, None))
        self._get_current = cu.cuCtxGetCurrent
        self._code, self._memory = Releases(self, self._is_done), Releases(self, self._is_done)
        self._graph_memory: set[int] = set()  # allocated within a capture

    def current(self) -> contextlib.AbstractContextManager[object]:
        if self._forks:
            raise failure("CUDA_ERROR_NOT_INITIALIZED", "entering the GPU's context")
        status, context = self._get_current()
        if status:
            raise failure(status.name, "cuCtxGetCurrent")
        if int(context) == self._context:
            return _UNCHANGED
        return Undone(self._push, lambda _: self._cu.cuCtxPopCurrent())

    def is_alive(self) -> bool:
        return os.getpid() == self._process

    def _beside_captures(self) -> Undone[Any]:
        """Allow calls that no graph will replay; otherwise they would spoil any open capture."""
        return Undone(self._relax, self._cu.cuThreadExchangeStreamCaptureMode)

    def _is_taken(self, stream: int) -> bool:
        """Whether work on `stream` would join a capture, or spoil one.

        The legacy stream would, while a blocking stream is captured. Asking spoils nothing.
        """
        refusal, status = self._cu.cuStreamIsCapturing(stream)
        return bool(refusal or status.value)

    def _unload_idle(self, stream: int) -> None:
        """Unloading waits for the GPU, which no capture allows. So it needs the caller's stream."""
        if len(self._code) < _IDLE_MODULES or captured_stream(self.ordinal):
            return
        if not (self._is_taken(stream) or self._is_taken(_LEGACY)):
            with self._beside_captures():
                self._code.collect()

    def load(self, binary: nvrtc.CudaBinary, name: str, signature: str, block: Dim3) -> _Function:
        cu = self._cu
        with self._beside_captures():
            module = _call(cu.cuModuleLoadData, binary.cubin)
            try:
                handle = _call(cu.cuModuleGetFunction, module, name.encode())
                which = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
                most = _call(cu.cuFuncGetAttribute, which, handle)
                check_block(name, block, binary.registers, self.properties.name, most)
            except DeviceError:
                self._code.after(set(), functools.partial(_call, cu.cuModuleUnload, module))
                raise
        is_early = binary.is_dependent and self.properties.driver_version >= _DEPENDENT_GRAPHS
        return _Function(self, module, handle, is_early, name, signature, block)

    def allocate(self, nbytes: int, stream: int) -> int:
        cu, nbytes, capturing = self._cu, max(nbytes, 1), self.is_capturing(stream)
        if capturing and not self._pooled:
            raise DeviceError(
                f"{self.properties.name} has no stream-ordered allocator, so it cannot allocate "
                "within a capture: pass arrays of a library that can, such as PyTorch"
            )
        with self._beside_captures():
            if self._memory and not capturing:
                self._memory.collect()
                self._fence(stream)
            status, address = self._try_allocating(nbytes, stream)
            if status and not capturing:  # frees that are still queued may make room
                self.synchronize(stream)
                status, address = self._try_allocating(nbytes, stream)
        if status:
            doing = f"allocating {nbytes} bytes on GPU {self.ordinal}"
            unknown, free, total = cu.cuMemGetInfo()
            raise failure(status.name, doing if unknown else f"{doing} ({free} of {total} free)")
        if capturing:
            self._graph_memory.add(int(address))
        return int(address)

    def _try_allocating(self, nbytes: int, stream: int) -> Any:
        cu = self._cu
        return cu.cuMemAllocAsync(nbytes, stream) if self._pooled else cu.cuMemAlloc(nbytes)

    def free(self, address: int, stream: int) -> None:
        cu, taken = self._cu, self._is_taken(stream)
        # A graph may free only what a graph allocated.
        if self._pooled and (address in self._graph_memory or not taken):
            self._graph_memory.discard(address)
            with self._beside_captures():
                _call(cu.cuMemFreeAsync, address, stream)
            return
        self._memory.after({stream}, functools.partial(_call, cu.cuMemFree, address))
        if not taken:
            self._memory.fence(stream)

    def allocate_mapped(self, nbytes: int) -> tuple[int, int]:
        cu = self._cu
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        with self._beside_captures():
            host = int(_call(cu.cuMemHostAlloc, max(nbytes, 1), flags))
            ctypes.memset(host, 0, nbytes)
            return host, int(_call(cu.cuMemHostGetDevicePointer, host, 0))

    def upload(self, address: int, host_address: int, nbytes: int, stream: int) -> None:
        _call(self._cu.cuMemcpyHtoDAsync, address, host_address, nbytes, stream)

    def download(self, host_address: int, address: int, nbytes: int, stream: int) -> None:
        _call(self._cu.cuMemcpyDtoHAsync, host_address, address, nbytes, stream)

    def copy(self, address: int, source: int, nbytes: int, stream: int) -> None:
        _call(self._cu.cuMemcpyDtoDAsync, address, source, nbytes, stream)

    def store(self, address: int, data: bytes, stream: int) -> None:
        for bits, at, value in fills(address, data):
            _call(getattr(self._cu, f"cuMemsetD{bits}Async"), at, value, 1, stream)

    def create_stream(self) -> int:
        cu = self._cu
        return int(_call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    def synchronize(self, stream: int) -> None:
        if self.is_capturing(stream):  # the driver would refuse too, and spoil the capture
            raise failure("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "waiting for a stream")
        with self._beside_captures():
            self._fence(stream)
            _call(self._cu.cuStreamSynchronize, stream)
            self._memory.collect()

    def synchronize_all(self) -> None:
        _call(self._cu.cuCtxSynchronize)

    def _fence(self, stream: int) -> None:
        for releases in (self._code, self._memory):
            if stream in releases.awaited and not self._is_taken(stream):
                releases.fence(stream)

    def create_event(self, timed: bool = False) -> int:
        flags = self._cu.CUevent_flags
        flag = flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
        return int(_call(self._cu.cuEventCreate, flag.value))

    def destroy_event(self, event: int) -> None:
        _call(self._cu.cuEventDestroy, event)

    def record(self, event: int, stream: int) -> None:
        _call(self._cu.cuEventRecord, event, stream)

    def wait(self, stream: int, event: int) -> None:
        _call(self._cu.cuStreamWaitEvent, stream, event, 0)

    def _is_done(self, event: int) -> bool:
        return not self._cu.cuEventQuery(event)[0]

    def seconds_between(self, start: int, end: int) -> float:
        with self._beside_captures():
            _call(self._cu.cuEventSynchronize, start)
            _call(self._cu.cuEventSynchronize, end)
            return float(_call(self._cu.cuEventElapsedTime, start, end)) / 1000

    def is_capturing(self, stream: int) -> bool:
        return stream > _LEGACY and bool(_call(self._cu.cuStreamIsCapturing, stream).value)

    def begin_capture(self, stream: int) -> None:
        cu = self._cu
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call(cu.cuStreamBeginCapture, stream, mode)

    def end_capture(self, stream: int) -> _Graph:
        cu = self._cu
        graph = _call(cu.cuStreamEndCapture, stream)
        # Without this flag, a graph that leaves memory allocated could be launched only once.
        flag = cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
        with self._beside_captures():
            try:
                self._memory.collect()
                return _Graph(self, _call(cu.cuGraphInstantiate, graph, flag.value))
            finally:
                cu.cuGraphDestroy(graph)

    def ordinal_of(self, address: int) -> int | None:
        cu, ask = self._cu, self._cu.CUpointer_attribute
        unknown, kind = cu.cuPointerGetAttribute(ask.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
        if unknown or kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST.value:
            return None
        ordinal, which = ctypes.c_int(), ask.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL.value
        unknown = _pointer_attribute()(ctypes.byref(ordinal), which, ctypes.c_uint64(address))
        return None if unknown else ordinal.value


class _Function:
    def __init__(
        self,
        driver: BindingsDriver,
        module: Any,
        handle: Any,
        is_early: bool,
        name: str,
        codes: str,
        block: Dim3,
    ) -> None:
        self._driver, self._handle, self._name, self._block = driver, handle, name, block
        self._layout = struct.Struct(codes)
        self._offsets = [
            struct.calcsize(codes[: i + 1]) - struct.calcsize(code) for i, code in enumerate(codes)
        ]
        self._spare: list[tuple[Any, Any, int]] = []  # one for each launch that ever overlapped
        self._streams: set[int] = set()
        self._settled: dict[
            int, Any
        ] = {}  # the legacy stream's handles, once `_note` has seen them
        self._awaited, self._is_early = driver._code.awaited, is_early
        self._launch = driver._cu.cuLaunchKernelEx if is_early else driver._cu.cuLaunchKernel
        unload = functools.partial(_call, driver._cu.cuModuleUnload, module)
        self._unload = weakref.finalize(self, driver._code.after, self._streams, unload)

    def _parameters(self) -> tuple[Any, Any, int]:
        """Room for the values, an array of pointers to each, and that array's address."""
        values = (ctypes.c_uint64 * (self._layout.size // 8 + 1))()
        starts = [ctypes.addressof(values) + offset for offset in self._offsets]
        pointers = (ctypes.c_void_p * len(starts))(*starts)
        return values, pointers, ctypes.addressof(pointers)

    def _note(self, stream: int) -> Any:
        """Keep track of what unloading must wait for. It returns the stream, for the driver."""
        driver = self._driver
        if not self._streams:  # the first launch, whose call has waited for the loading anyway
            driver._unload_idle(stream)
        # No one fence covers the per-thread streams, which share a handle.
        if stream == _PER_THREAD or driver.is_capturing(stream):
            self._unload.detach()
        elif stream in driver._code.awaited:
            driver._code.fence(stream)
        self._streams.add(stream)
        if stream <= _LEGACY:  # which no graph captures
            self._settled[stream] = driver._cu.CUstream(stream)
        return stream

    def launch(
        self, grid: Dim3, stream: int, values: Sequence[Number], regions: Sequence[Region] = ()
    ) -> None:
        queue = self._settled.get(stream)
        if queue is None or stream in self._awaited:
            queue = self._note(stream)
        try:
            parameters = self._spare.pop()
        except IndexError:
            parameters = self._parameters()
        try:
            self._layout.pack_into(parameters[0], 0, *values)
            if self._is_early:
                config = _dependent_config(grid, self._block, stream)
                (status,) = self._launch(config, self._handle, parameters[2], 0)
            else:
                (x, y, z), (width, height, depth) = grid, self._block
                (status,) = self._launch(
                    self._handle, x, y, z, width, height, depth, 0, queue, parameters[2], 0
                )
        except (struct.error, OverflowError) as error:
            raise bad_values(self._name, grid, values, error) from error
        finally:
            self._spare.append(parameters)  # the driver has copied them
        if status:
            raise self._failure(status, grid)

    def launch_source(
        self, refer: Callable[[object, str], str], grid: Dim3, addresses: Sequence[str]
    ) -> list[str]:
        """`launch` on `stream`, as lines of a function in which `refer` names objects.

        It is for a kernel that takes only addresses, and saves a tenth of such a call's time.
        """
        settled, awaited = refer(self._settled, "settled"), refer(self._awaited, "awaited")
        function, spare = refer(self, "function"), refer(self._spare, "spare")
        handle = refer(self._handle, "handle")
        if self._is_early:
            config = functools.lru_cache(functools.partial(_dependent_config, grid, self._block))
            shape = f"{refer(config, 'config')}(stream), {handle}"
        else:
            shape = ", ".join(map(str, (handle, *grid, *self._block, 0, "queue")))
        return [
            f"queue = {settled}.get(stream)",
            f"if queue is None or stream in {awaited}: queue = {function}._note(stream)",
            f"try: room = {spare}.pop()",
            f"except IndexError: room = {function}._parameters()",
            f"{refer(self._layout.pack_into, 'pack')}(room[0], 0, {', '.join(addresses)})",
            f"(status,) = {refer(self._launch, 'launch')}({shape}, room[2], 0)",
            f"{spare}.append(room)",
            f"if status: raise {function}._failure(status, {grid})",
        ]

    def _failure(self, status: Any, grid: Dim3) -> DeviceError:
        doing = f"launching {self._name} on a grid of {grid} with blocks of {self._block}"
        return failure(status.name, doing)


class _Graph:
    def __init__(self, driver: BindingsDriver, handle: Any) -> None:
        self._cu, self._handle = driver._cu, handle
        # It needs no fence: the driver frees a running graph when that ends.
        destroy = functools.partial(_call, self._cu.cuGraphExecDestroy, handle)
        weakref.finalize(self, driver._memory.after, set(), destroy)

    def launch(self, stream: int) -> None:
        _call(self._cu.cuGraphLaunch, self._handle, stream)
