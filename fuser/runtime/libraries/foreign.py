"""GPU arrays that fuser knows only by DLPack or `__cuda_array_interface__`, and its own.

Results are GpuArrays. Work runs on the legacy stream, since a result may outlive the stream of
its inputs' producer, unless that stream is being captured. Around the work:

                 before                                   after
    DLPack       the producer makes our stream wait       the capsule is held until we are done
    interface    our stream waits for the one it names    that stream waits for ours
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from fuser.errors import DeviceError
from fuser.locks import Lock
from fuser.runtime import dlpack
from fuser.runtime.arrays import DESCRIBERS, Array, Ints, describe_capsule, library_of
from fuser.runtime.gpu.driver import Driver
from fuser.runtime.libraries.common import lend, no_routine
from fuser.runtime.libraries.own import GpuArray, from_exchange, to_exchange
from fuser.symbolic import DataType

MAX_HELD, MAX_HELD_BYTES = 64, 256 << 20  # of earlier inputs kept alive, before a call waits


class _Loan(NamedTuple):
    owner: object
    nbytes: int
    driver: Driver
    done: int  # an event


class ForeignLibrary:
    name = "foreign"

    def __init__(self) -> None:
        self._call = threading.local()  # `place`: the driver and stream of this thread's call
        self._held: deque[_Loan] = deque()
        self._lock = Lock()

    def current_stream(self, arrays: Sequence[Any], driver: Driver) -> int:
        stream = next((x.stream for x in arrays if isinstance(x, GpuArray)), 0)
        for named in filter(None, map(_named_stream, arrays)):
            with driver.current():
                if driver.is_capturing(named):
                    stream = named
        self.enter(driver, stream)
        return stream

    def enter(self, driver: Driver, stream: int) -> None:
        """Say where this thread's call runs. The views that it makes are ready there."""
        self._call.place = driver, stream

    def borrow(self, array: Any, driver: Driver, stream: int) -> AbstractContextManager[Array]:
        self.enter(driver, stream)
        if isinstance(array, GpuArray):
            return lend(array.layout, driver, array.stream, stream)
        if hasattr(array, "__dlpack__"):
            owner = dlpack.request(array, to_exchange(stream))
            layout = describe_capsule(owner)
        else:
            owner, layout = array, DESCRIBERS["foreign"](array)
        home = _named_stream(array)
        if home is None:
            return self._hold(layout, owner, driver, stream)
        return lend(layout, driver, home, stream)

    @contextmanager
    def _hold(self, layout: Array, owner: object, driver: Driver, stream: int) -> Iterator[Array]:
        """Nothing can make the producer wait for us, so it must not get the memory back early."""
        with driver.current():
            if driver.is_capturing(stream):  # whoever replays a graph keeps its arrays
                yield layout
                return
            self.release(MAX_HELD, MAX_HELD_BYTES)
            try:
                yield layout
            finally:
                done = driver.create_event(timed=True)
                driver.record(done, stream)
                with self._lock:
                    self._held.append(_Loan(owner, layout.span[1], driver, done))

    def release(self, count: int = 0, nbytes: int = 0) -> None:
        """Let go of earlier calls' inputs down to these limits, waiting if they are in use."""
        with self._lock:
            while len(self._held) > count or sum(x.nbytes for x in self._held) > nbytes:
                loan = self._held.popleft()
                with suppress(DeviceError), loan.driver.current():  # its context may be gone
                    loan.driver.seconds_between(loan.done, loan.done)
                    loan.driver.destroy_event(loan.done)

    def allocate(
        self, shape: Ints, strides: Ints, dtype: DataType, driver: Driver, stream: int
    ) -> tuple[Any, int]:
        array = GpuArray.empty(shape, strides, dtype, driver, stream)
        return array, array.layout.address

    def view(self, array: Any, shape: Ints, strides: Ints, offset: int, dtype: DataType) -> Any:
        """`array` may be any library's, once a call has begun on this thread."""
        if isinstance(array, GpuArray):
            whole, driver, stream = array.layout, array.driver, array.stream
        else:
            whole = DESCRIBERS[library_of(array) or "foreign"](array)
            driver, stream = self._call.place
        address = whole.address + offset * dtype.itemsize
        layout = Array(shape, strides, dtype, address, "foreign", f"cuda:{driver.ordinal}")
        return GpuArray(replace(layout, read_only=whole.read_only), driver, stream, array)

    def adopt(self, array: GpuArray) -> Any:
        return array

    def routine(self, name: str) -> Callable[..., None]:
        raise no_routine(name, "an array known only by DLPack or the CUDA array interface")


def _named_stream(array: Any) -> int | None:
    """The stream on which the producer works, if its interface names one."""
    try:
        stream = array.__cuda_array_interface__.get("stream")
    except (AttributeError, RuntimeError, TypeError):  # it has DLPack alone, at least for this type
        return None
    return None if stream is None else from_exchange(stream)


OWN = ForeignLibrary()
