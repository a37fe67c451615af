"""Every use of another library's private names, each with a fallback that needs none.

A function here looks for its shortcut once and returns something to call, so a release that
drops a name makes fuser slower, and never wrong.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

_DATA_OFFSET = object.__basicsize__  # an ndarray's first field is its data pointer


def _find(owner: Any, path: str) -> Any:
    """The attribute at a dotted path, or None."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def llvm_lock(binding: Any) -> AbstractContextManager[Any]:
    """The lock around every llvmlite call, or one that covers fuser's own compiles."""
    lock: AbstractContextManager[Any] | None = _find(binding, "ffi.lib._lock")
    return lock or threading.RLock()


def numpy_address_reader(offset: int = _DATA_OFFSET) -> Callable[[Any], int]:
    """A function from an ndarray to the address of its first element."""
    word_at = ctypes.c_size_t.from_address

    def read_field(array: Any) -> int:
        return word_at(id(array) + offset).value

    def ask_numpy(array: Any) -> int:
        return int(array.ctypes.data)

    probe = np.empty(2)[1:]
    return read_field if read_field(probe) == ask_numpy(probe) else ask_numpy


def torch_empty(torch: Any) -> Callable[[tuple[int, ...], tuple[int, ...], Any], Any]:
    """A function from shape, strides and dtype to a fresh CPU tensor."""

    def through_dispatcher(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    return _find(torch, "_C._dynamo.guards._empty_strided_cpu") or through_dispatcher


def torch_current_stream(torch: Any) -> Callable[[int], int]:
    """A function from a GPU's ordinal to the handle of PyTorch's current stream there."""

    def through_stream_object(ordinal: int) -> int:
        return int(torch.cuda.current_stream(ordinal).cuda_stream)

    return _find(torch, "_C._cuda_getCurrentRawStream") or through_stream_object


def torch_storage_users(torch: Any) -> Callable[[Any], int] | None:
    """A function that counts the C++ references to a storage. Without one, none is reused."""
    count = _find(torch, "_C._storage_Use_Count")
    if count is None or not hasattr(torch.UntypedStorage, "_cdata"):
        return None
    return lambda storage: count(storage._cdata)


def torch_openmp(torch: Any) -> Callable[[int, Any, int, int], None] | None:
    """`GOMP_parallel` of the runtime that PyTorch uses. Without it, fuser starts threads."""
    path = _find(torch, "_C.__file__")
    if path is None:
        return None
    try:
        parallel = ctypes.CDLL(path).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel
