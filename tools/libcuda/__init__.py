"""A stand-in for NVIDIA's libcuda.so.1, which runs kernels on fuser's simulator.

    python -m tools.libcuda [--gpus 1 --capability 8.0 ...] (script.py | -m module) [arguments]

The real cuda-bindings and PyCUDA load it as they would the driver, and it refuses what the driver
would. It is stricter in three ways: every call on a stream, event or address needs its own context
to be current, a stale handle is an error and no crash, and whatever the simulator reports, such as
a race or a read of unwritten memory, is a sticky fault. Its times say nothing of a GPU's.

`library` is the C, `state` the checks before every call, and `devices`, `memory`, `streams` and
`kernels` the entry points. Any other entry point returns CUDA_ERROR_NOT_SUPPORTED.
"""

from __future__ import annotations

import atexit
import ctypes
import os
from typing import Any

from tools.libcuda import devices, images, kernels, library, memory, streams  # noqa: F401
from tools.libcuda.entry import ENTRIES
from tools.libcuda.machine import Machine
from tools.libcuda.state import StandIn

SYMBOLS = (*ENTRIES, devices.UNSUPPORTED)
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
_installed: list[tuple[StandIn, object]] = []  # with its callback, which C cannot keep alive


def installed() -> StandIn | None:
    return _installed[0][0] if _installed else None


def install(**options: Any) -> StandIn:
    """Be this process's driver from now on. `options` are the fields of `Machine`."""
    machine = Machine(**options)
    try:
        ctypes.CDLL(library.SONAME, os.RTLD_NOLOAD)
    except OSError:
        loaded = ctypes.CDLL(str(library.build(SYMBOLS)))  # its soname now wins every search
    else:
        raise RuntimeError("a libcuda is loaded already: install the stand-in first, and once")
    cuda = StandIn(machine, loaded)
    callback, slot = _CALLBACK(cuda.serve), ctypes.c_void_p.in_dll(loaded, "stand_in_callback")
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    _installed.append((cuda, callback))
    images.watch_nvrtc()
    images.watch_disk_cache()

    @atexit.register
    def detach() -> None:
        """Destructors still call the driver while Python shuts down. Let them succeed."""
        ctypes.c_int.in_dll(loaded, "stand_in_idle_status").value = 0
        slot.value = None

    return cuda
