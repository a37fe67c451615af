"""Arrays that share memory: the views that a call returns, and arguments that overlap.

Kernels are compiled as if nothing else reached the memory of an input that they overwrite. An
argument that does reach it is replaced, for that call, by a snapshot of its old values.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from fuser.errors import InputError
from fuser.ops.routines import ROUTINES
from fuser.runtime.arrays import (
    Array,
    Ints,
    Library,
    describe,
    numpy_address,
    numpy_window,
    torch_dtype,
)
from fuser.runtime.memory import Allocation, host_allocator
from fuser.symbolic import DataType

_ALIGNMENT = 64  # bytes; no layout asks more of an input
_MAX_WORK = 1 << 16  # whether strided arrays share an element is NP-complete in general


def numpy_view(array: Any, shape: Ints, strides: Ints, offset: int) -> Any:
    """Other elements of `array`'s memory, counted from its first. Repeated ones are read-only."""
    repeats = any(size > 1 and not stride for size, stride in zip(shape, strides))
    address = numpy_address(array) + offset * array.itemsize
    read_only = repeats or not array.flags.writeable
    return numpy_window(address, array.dtype, shape, strides, read_only, array)


def torch_view(tensor: Any, shape: Ints, strides: Ints, offset: int) -> Any:
    """As `numpy_view`. Like every other result, it is no part of an autograd graph."""
    return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)


VIEWERS = {"numpy": numpy_view, "torch": torch_view}


def is_foreign_on_host(array: Array) -> bool:
    """Such an array goes in as a NumPy view of it."""
    return array.device == "cpu" and array.library not in VIEWERS


def host_window(library: Library, array: Array, address: int) -> Any:
    """Host memory at `address`, laid out like `array`, as an array of `library`."""
    if library != "torch":
        return numpy_window(address, array.dtype.numpy, array.shape, array.strides)
    torch, dtype = sys.modules["torch"], torch_dtype(array.dtype)
    if 0 in array.shape:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    memory = torch.from_numpy(numpy_window(address, DataType.UInt8.numpy, (array.span[1],), (1,)))
    return memory.view(dtype).as_strided(array.shape, array.strides)


def host_libraries(arrays: Iterable[Array]) -> tuple[Library, Library]:
    """For these arguments, whose arrays the results are, and who does the library calls."""
    libraries = {array.library for array in arrays}
    # NumPy can look at any host memory, so it also serves a mixture of libraries.
    delegate: Library = "torch" if libraries == {"torch"} else "numpy"
    return "torch" if "torch" in libraries else "numpy", delegate


def host_routine(name: str, library: Library) -> Callable[..., object]:
    routine = ROUTINES[name]
    # Kernels overflow and make NaNs in silence, and NumPy should too.
    return routine.torch if library == "torch" else np.errstate(all="ignore")(routine.numpy)


def find_clashes(spans: list[tuple[int, int, int]], written: Container[int]) -> list[Ints]:
    """The pairs of arguments whose bytes interleave, where the first of a pair is written.

    A span is an argument's lowest address, the end of its highest element, and its position.
    """
    spans.sort()
    clashes: list[Ints] = []
    for at in range(len(spans) - 1):
        _, end, first = spans[at]
        if spans[at + 1][0] < end:
            for second in (x for start, _, x in spans[at + 1 :] if start < end):
                if first in written or second in written:
                    clashes.append((first, second) if first in written else (second, first))
    return clashes


def separate(
    arguments: dict[int, Allocation],
    clashes: Sequence[Ints],
    written: Container[int],
    snapshot: Callable[[Any, Array], Allocation],
) -> list[Allocation]:
    """`arguments`, with a snapshot for each that shares an element with a written one."""
    snapshots: dict[int, Allocation] = {}
    for target, other in clashes:
        a, b = (describe(arguments[position][0]) for position in (target, other))
        assert a and b
        if other in snapshots or not share_memory(a, b):
            continue
        if other in written:
            raise InputError(
                f"arguments {min(target, other)} and {max(target, other)} share memory, and the "
                "program overwrites both: pass a copy of one"
            )
        snapshots[other] = snapshot(arguments[other][0], b)
    return list((arguments | snapshots).values())


def share_memory(*arrays: Array) -> bool:
    """Exactly, so that slices which only interleave, as q and k of one projection do, are apart."""
    if any(0 in x.shape for x in arrays):
        return False
    a, b = (x.as_numpy(owner=None) for x in arrays)
    try:
        return np.shares_memory(a, b, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def host_snapshot(_: object, array: Array) -> Allocation:
    """A copy with the same strides, and at least the same alignment."""
    itemsize = array.dtype.itemsize
    start, nbytes = array.span
    before = array.address - start
    padding = -before % _ALIGNMENT
    allocate = host_allocator(array.library, array.dtype, _ALIGNMENT)
    block, address = allocate(((padding + nbytes) // itemsize,), (1,))
    ctypes.memmove(address + padding, start, nbytes)
    offset = padding + before
    copy = VIEWERS[array.library](block, array.shape, array.strides, offset // itemsize)
    return copy, address + offset
