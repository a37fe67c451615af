"""Entry points for start-up, devices and contexts."""

from __future__ import annotations

import ctypes
import os

from cuda.bindings.driver import CUdevice_attribute, CUresult

from fuser import sim
from tools.libcuda.entry import ENTRIES, Int, Needs, entry, put, put_int, require
from tools.libcuda.state import Context, StandIn

UNSUPPORTED = "cuUnsupported"  # exported, but without a handler
# The names whose signature depends on the version asked for, newest first.
_VERSIONS = {
    "cuCtxCreate": ((12050, "_v4"), (11040, "_v3")),
    "cuCtxGetDevice": ((13000, "_v2"),),
    "cuCtxSynchronize": ((13000, "_v2"),),
}
_NAMES = {status.value: status.name.encode() for status in CUresult}


def _number(version: tuple[int, int]) -> int:
    return 1000 * version[0] + 10 * version[1]


@entry("cuGetProcAddress_v2", needs=Needs.NOTHING)
def get_proc(cuda: StandIn, text: int, out: int, version: Int, flags: int, status: int) -> None:
    name = ctypes.string_at(text).decode()
    later = [name + suffix for since, suffix in _VERSIONS.get(name, ()) if version >= since]
    served = [each for each in later[:1] or (name, f"{name}_v2") if each in ENTRIES]
    unserved = name if not later and hasattr(cuda.library, name) else UNSUPPORTED
    function = getattr(cuda.library, served[0] if served else unserved)
    too_new = version > _number(cuda.machine.driver_version)
    put(out, 0 if too_new else ctypes.cast(function, ctypes.c_void_p).value)
    if status:
        put_int(status, 2 if too_new else 0)


@entry("cuGetErrorName", "cuGetErrorString", needs=Needs.NOTHING)
def error_name(cuda: StandIn, status: Int, out: int) -> None:
    put(out, _NAMES.get(status), ctypes.c_char_p)
    require(status in _NAMES, "INVALID_VALUE", f"there is no status {status}")


@entry("cuDriverGetVersion", needs=Needs.NOTHING)
def driver_version(cuda: StandIn, out: int) -> None:
    put_int(out, _number(cuda.machine.driver_version))


@entry("cuInit", needs=Needs.NOTHING)
def init(cuda: StandIn, flags: Int) -> None:
    require(flags == 0, "INVALID_VALUE", "the flags must be 0")
    require(cuda.machine.gpus, "NO_DEVICE", "the machine has no GPU")
    require(cuda.process in (None, os.getpid()), "NOT_INITIALIZED", "the parent called cuInit")
    cuda.process = os.getpid()


def _device(cuda: StandIn, ordinal: int) -> int:
    require(ordinal < cuda.machine.gpus, "INVALID_DEVICE", f"there is no GPU {ordinal}")
    return ordinal


@entry("cuDeviceGetCount", needs=Needs.INIT)
def device_count(cuda: StandIn, out: int) -> None:
    put_int(out, cuda.machine.gpus)


@entry("cuDeviceGet", needs=Needs.INIT)
def device_get(cuda: StandIn, out: int, ordinal: Int) -> None:
    put_int(out, _device(cuda, ordinal))


@entry("cuDeviceGetName", needs=Needs.INIT)
def device_name(cuda: StandIn, out: int, room: Int, device: Int) -> None:
    require(room, "INVALID_VALUE", "there is no room for a name")
    name = f"Stand-in GPU {_device(cuda, device)}".encode()[: room - 1]
    ctypes.memmove(out, name + b"\0", len(name) + 1)


@entry("cuDeviceGetAttribute", needs=Needs.INIT)
def device_attribute(cuda: StandIn, out: int, which: Int, device: Int) -> None:
    _device(cuda, device)
    values = {
        getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}").value: value
        for name, value in cuda.machine.attributes().items()
    }
    put_int(out, values.get(which, 0))


@entry("cuDeviceComputeCapability", needs=Needs.INIT)
def capability(cuda: StandIn, major: int, minor: int, device: Int) -> None:
    _device(cuda, device)
    put_int(major, cuda.machine.capability[0])
    put_int(minor, cuda.machine.capability[1])


@entry("cuDeviceTotalMem_v2", needs=Needs.INIT)
def total_memory(cuda: StandIn, out: int, device: Int) -> None:
    _device(cuda, device)
    put(out, cuda.machine.memory_bytes)


def _create(cuda: StandIn, device: int) -> Context:
    context = Context(_device(cuda, device), sim.Gpu(cuda.machine.seed, cuda.machine.memory_bytes))
    cuda.contexts[context.handle] = context
    return context


def _find(cuda: StandIn, handle: int) -> Context:
    require(handle in cuda.contexts, "INVALID_CONTEXT", f"{handle:#x} is no live context")
    return cuda.contexts[handle]


def _release(cuda: StandIn, context: Context) -> None:
    context.users -= 1
    if not context.users:
        del cuda.contexts[context.handle]


@entry("cuDevicePrimaryCtxRetain", needs=Needs.INIT)
def retain_primary(cuda: StandIn, out: int, device: Int) -> None:
    if (context := cuda.primaries.get(device)) and context.users:
        context.users += 1
    else:
        context = cuda.primaries[device] = _create(cuda, device)
    put(out, context.handle)


@entry("cuDevicePrimaryCtxRelease_v2", needs=Needs.INIT)
def release_primary(cuda: StandIn, device: Int) -> None:
    context = cuda.primaries.get(device)
    require(context and context.users, "INVALID_CONTEXT", "the primary context is not retained")
    _release(cuda, cuda.primaries[device])


@entry("cuCtxCreate_v2", needs=Needs.INIT)
def create_context(cuda: StandIn, out: int, flags: Int, device: Int) -> None:
    cuda.thread.contexts.append(context := _create(cuda, device))
    put(out, context.handle)


@entry("cuCtxCreate_v4", needs=Needs.INIT)
def create_context_v4(cuda: StandIn, out: int, parameters: int, flags: Int, device: Int) -> None:
    create_context(cuda, out, flags, device)


@entry("cuCtxAttach")
def attach(cuda: StandIn, out: int, flags: Int) -> None:
    cuda.context.users += 1
    put(out, cuda.context.handle)


@entry("cuCtxDestroy_v2", "cuCtxDetach", needs=Needs.INIT)
def destroy_context(cuda: StandIn, handle: int) -> None:
    _release(cuda, context := _find(cuda, handle))
    if not context.users and cuda.thread.contexts[-1:] == [context]:
        cuda.thread.contexts.pop()


@entry("cuCtxPushCurrent_v2", needs=Needs.INIT)
def push(cuda: StandIn, handle: int) -> None:
    cuda.thread.contexts.append(_find(cuda, handle))


@entry("cuCtxPopCurrent_v2", needs=Needs.INIT)
def pop(cuda: StandIn, out: int) -> None:
    require(cuda.thread.contexts, "INVALID_CONTEXT", "no context is current on this thread")
    context = cuda.thread.contexts.pop()
    if out:
        put(out, context.handle)


@entry("cuCtxSetCurrent", needs=Needs.INIT)
def set_current(cuda: StandIn, handle: int) -> None:
    cuda.thread.contexts[-1:] = [_find(cuda, handle)] if handle else []


@entry("cuCtxGetCurrent", needs=Needs.INIT)
def get_current(cuda: StandIn, out: int) -> None:
    put(out, cuda.thread.contexts[-1].handle if cuda.thread.contexts else 0)


@entry("cuCtxGetDevice", needs=Needs.INIT)
def context_device(cuda: StandIn, out: int) -> None:
    put_int(out, cuda.context.ordinal)


@entry("cuCtxSynchronize")
def synchronize_context(cuda: StandIn) -> None:
    cuda.context.wait(cuda.gpu.synchronize_all)
