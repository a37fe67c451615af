"""What the libraries have in common: ordering two streams, and two refusals."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from fuser.errors import DeviceError
from fuser.runtime.arrays import Array, Ints
from fuser.runtime.gpu.driver import Driver, OutOfMemoryError
from fuser.symbolic import DataType


def follow(driver: Driver, stream: int, leader: int) -> None:
    """Hold later work on `stream` until the work now on `leader` is done."""
    if stream != leader:
        with driver.current():
            event = driver.create_event()
            try:
                driver.record(event, leader)
                driver.wait(stream, event)
            finally:
                driver.destroy_event(event)


def lend(array: Array, driver: Driver, home: int, stream: int) -> AbstractContextManager[Array]:
    """Let `stream` use an array whose owner works on `home`.

    Since `home` waits afterwards, the owner may at once overwrite the array or reuse its memory.
    """
    return nullcontext(array) if home == stream else _visit(array, driver, home, stream)


@contextmanager
def _visit(array: Array, driver: Driver, home: int, stream: int) -> Iterator[Array]:
    follow(driver, stream, home)
    try:
        yield array
    finally:
        follow(driver, home, stream)


def bytes_for(shape: Ints, strides: Ints, dtype: DataType) -> int:
    """The memory behind a fresh array, whose strides are not negative: one element at least."""
    return Array(shape, strides, dtype, 0, "foreign").span[1] or dtype.itemsize


def in_bytes(strides: Ints, dtype: DataType) -> Ints:
    return tuple(stride * dtype.itemsize for stride in strides)


def out_of_memory(library: str, shape: Ints, dtype: DataType, driver: Driver) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"cuda:{driver.ordinal} is out of memory: {library} could not allocate a {dtype.name} "
        f"array of shape {shape}. Free other arrays, or work on smaller pieces"
    )


def no_routine(name: str, owner: str) -> DeviceError:
    return DeviceError(
        f"{name} is delegated to the library that owns the arrays, and {owner} has no such routine "
        "on a GPU: pass PyTorch or CuPy arrays (their from_dlpack and asarray make no copy)"
    )
