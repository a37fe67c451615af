"""Arguments that share memory with one that the program overwrites.

Kernels are compiled as if nothing else reached the memory of an input that they overwrite. An
argument that does reach it is replaced, for that call, by a snapshot of its old values. `jit`
refuses it instead, since its function would have seen the new ones.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from fuser.errors import InputError
from fuser.runtime.cpu.memory import Allocation, host_allocator
from fuser.runtime.libraries.arrays import (
    Array,
    Ints,
    describe,
)
from fuser.runtime.libraries.host import VIEWERS

_ALIGNMENT = 64  # bytes; no layout asks more of an input
_MAX_WORK = 1 << 16  # whether strided arrays share an element is NP-complete in general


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
    snapshot: Callable[[Any, Array], Allocation] | None,
) -> list[Allocation]:
    """`arguments`, with a snapshot for each that shares an element with a written one."""
    snapshots: dict[int, Allocation] = {}
    for target, other in clashes:
        a, b = (describe(arguments[position][0]) for position in (target, other))
        assert a and b
        if other in snapshots or not share_memory(a, b):
            continue
        if snapshot is None:
            raise overlap_error(target, other)
        if other in written:
            raise InputError(
                f"arguments {min(target, other)} and {max(target, other)} share memory, and the "
                "program overwrites both: pass a copy of one"
            )
        snapshots[other] = snapshot(arguments[other][0], b)
    return list((arguments | snapshots).values())


def overlap_error(target: int, other: int) -> InputError:
    return InputError(
        f"argument {target} is changed in place, and shares memory with argument {other}: pass a "
        "clone of one of them"
    )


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
