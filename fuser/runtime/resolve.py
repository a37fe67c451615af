"""From the ways in which a caller may name a device to the Device itself.

There is one Device for each GPU and driver, made on first use. No driver is loaded before that.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Hashable, Sequence

from fuser.errors import DeviceError, InputError
from fuser.locks import Lock
from fuser.runtime.cpu.device import CpuDevice
from fuser.runtime.device import Device
from fuser.runtime.gpu.device import GpuDevice
from fuser.runtime.gpu.drivers import bindings
from fuser.runtime.gpu.drivers.protocol import Driver
from fuser.runtime.gpu.simulator import SimDevice
from fuser.runtime.libraries.arrays import DESCRIBERS, library_of

DRIVERS = ("cuda-bindings", "pycuda")

_CPU = CpuDevice()
_DEVICES: dict[str, Device] = {"cpu": _CPU, "cpu:0": _CPU, "sim": SimDevice()}
_CUDA = re.compile(r"cuda(?::(\d+))?")

_gpus: dict[Hashable, GpuDevice] = {}
_lock = Lock()


def cuda_device(ordinal: int | None = None, driver: str = "cuda-bindings") -> GpuDevice:
    """A GPU, to pass as `device`. None is the current one: with "pycuda", its current context."""
    if driver not in DRIVERS:
        raise DeviceError(f"there is no driver {driver!r}: use {' or '.join(map(repr, DRIVERS))}")
    if ordinal is not None and type(ordinal) is not int:
        raise TypeError(f"a GPU's ordinal must be an int or None, not {ordinal!r}")
    if driver == "pycuda":
        from fuser.runtime.gpu.pycuda import PyCudaDriver

        context = _pycuda_context() if ordinal is None else None
        if context is None:
            return _once((driver, ordinal or 0), lambda: PyCudaDriver(ordinal or 0))
        return _once((driver, "context", context), lambda: PyCudaDriver(None))
    number = _current_ordinal() if ordinal is None else ordinal
    return _once(number, lambda: bindings.BindingsDriver(number))


def resolve_device(device: object, inputs: Sequence[object] = ()) -> Device:
    """`device` is a name, a torch.device, a GPU's number, a Device, or None to follow `inputs`."""
    if device is None:
        return _gpu_of(inputs) or _CPU
    if not isinstance(device, str):
        torch = sys.modules.get("torch")
        if type(device) is int:
            device = f"cuda:{device}"
        elif torch is not None and isinstance(device, torch.device):
            device = str(device)
        elif isinstance(device, GpuDevice | Device):
            return device
        else:
            raise TypeError(f"device must be a name, a torch.device or a Device, not {device!r}")
    if device in _DEVICES:
        return _DEVICES[device]
    if not (named := _CUDA.fullmatch(device)):
        raise DeviceError(f'there is no device {device!r}: use "cpu", "cuda", "cuda:1" or "sim"')
    found = _gpu_of(inputs)
    if named[1] is None:
        return found or cuda_device()
    return found if found and found.driver.ordinal == int(named[1]) else cuda_device(int(named[1]))


def gpus_in_use() -> list[GpuDevice]:
    return [gpu for gpu in list(_gpus.values()) if gpu.driver.is_alive()]


def _once(key: Hashable, make: Callable[[], Driver]) -> GpuDevice:
    if key not in _gpus:
        with _lock:
            if key not in _gpus:
                _gpus[key] = GpuDevice(make())
    return _gpus[key]


def _current_ordinal() -> int:
    """PyTorch may have chosen a GPU without making its context current yet."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return bindings.current_ordinal() or 0


def _pycuda_context() -> int | None:
    driver = sys.modules.get("pycuda.driver")
    context = driver and driver.Context.get_current()
    return int(context.handle) if context else None


def _gpu_of(inputs: Sequence[object]) -> GpuDevice | None:
    """The GPU that holds the arrays among `inputs` that are not on the host."""
    ordinals: dict[int, int] = {}  # each with the position of an array that is there
    from_pycuda = unplaced = False
    for position, value in enumerate(inputs):
        library = library_of(value)
        if library == "torch":  # the short way, as a cache asks at every call
            if value.is_cuda:  # type: ignore[attr-defined]
                ordinals[value.get_device()] = position  # type: ignore[attr-defined]
        elif library == "pycuda":
            from_pycuda = True
        elif library not in (None, "numpy"):
            array = DESCRIBERS[library](value)
            if array.device == "cuda" and 0 in array.shape:
                unplaced = True
            elif array.device == "cuda":
                ordinals[_ordinal_at(array.address, position)] = position
            elif array.device != "cpu":
                ordinals[int(array.device.removeprefix("cuda:"))] = position
    if len(ordinals) > 1:
        places = (f"argument {position} is on cuda:{n}" for n, position in ordinals.items())
        raise InputError(f"{' and '.join(places)}, but a program runs on one GPU: move them to one")
    if from_pycuda:
        return cuda_device(None, "pycuda")
    if ordinals:
        (ordinal,) = ordinals
        return _gpus.get(ordinal) or cuda_device(ordinal)
    return cuda_device() if unplaced else None


def _ordinal_at(address: int, position: int) -> int:
    driver = cuda_device().driver  # any GPU's context knows every address
    with driver.current():
        ordinal = driver.ordinal_of(address)
    if ordinal is None:
        raise InputError(
            f"argument {position} says that it is on a GPU, but none has memory at {address:#x}: "
            "keep the array's owner alive"
        )
    return ordinal
