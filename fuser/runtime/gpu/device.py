"""The "cuda" device: one GPU behind one driver, and the kernels loaded on it."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fuser.lower.kernel import Kernel
from fuser.runtime.gpu.drivers.protocol import Dim3, Driver, Function, Properties
from fuser.runtime.gpu.faults import Faults
from fuser.runtime.gpu.mapped import Word, Words
from fuser.runtime.gpu.nvrtc import CudaBinary, compile_cuda, nvrtc_identity
from fuser.runtime.gpu.seeds import SeedSequences
from fuser.runtime.libraries.arrays import Array
from fuser.symbolic import DataType, Number, const
from fuser.target import H100, Target

MAX_STREAM_SETS = 16  # that one host thread keeps

Loader = Callable[[CudaBinary, str, str, Dim3], Function]  # as `Driver.load`

_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}
_OTHER_CODES = {DataType.Bool: "?", DataType.Float: "f", DataType.Double: "d"}


def gpu_target(properties: Properties) -> Target:
    major, minor = properties.capability
    return replace(
        H100,
        name=f"sm_{major}{minor}",
        processors=properties.processors,
        max_threads=properties.threads_per_block,
        resident_threads=properties.threads_per_processor,
        resident_blocks=properties.blocks_per_processor,
        registers=properties.registers_per_processor,
        shared_bytes=properties.shared_bytes_per_block,
        resident_shared_bytes=properties.shared_bytes_per_processor,
        l2_bytes=properties.l2_bytes,
    )


class GpuExecutable:
    """`binary` is what NVRTC made, and `function` what the driver made of that."""

    def __init__(self, kernel: Kernel, binary: CudaBinary, load: Loader) -> None:
        self.binary = binary
        types = [scalar.dtype for scalar in kernel.scalars]
        # `struct` knows no narrow floats, so those travel as their bits.
        self._as_bits = {at: x for at, x in enumerate(types) if x.is_float and x.itemsize < 4}
        signature = "Q" * len(kernel.buffers) + "".join(map(_struct_code, types))
        self.function = load(self.binary, kernel.name, signature, kernel.block)

    @property
    def counts(self) -> Any:
        """What the last launch did, if the driver is the simulator."""
        return getattr(self.function, "counts", None)

    def launch(
        self,
        grid: Dim3,
        arrays: Sequence[Any],
        addresses: Sequence[int],
        scalars: Sequence[Number],
        nbytes: int,
        stream: int = 0,
    ) -> None:
        """Queue the kernel, with the context current. `arrays` are Regions, or there are none."""
        if self._as_bits:
            scalars = list(scalars)
            for at, dtype in self._as_bits.items():
                value = dtype.numpy.type(const(scalars[at], dtype).arg)
                scalars[at] = int.from_bytes(value.tobytes(), "little")
        self.function.launch(grid, stream, (*addresses, *scalars), arrays)


def _struct_code(dtype: DataType) -> str:
    code = _INTEGER_CODES[dtype.itemsize]
    return _OTHER_CODES.get(dtype, code if dtype.is_integer and dtype.is_signed else code.upper())


class StreamSet:
    """The side streams and events of one host thread's calls on one stream.

    A side stream that has joined a capture stays in it until the capture ends, so it may not
    serve a call on any other stream meanwhile.
    """

    def __init__(self, driver: Driver, words: Words) -> None:
        self._driver, self._words = driver, words
        self.streams: list[int] = []
        self.events: list[int] = []

    def reserve(self, streams: int, events: int) -> None:
        while len(self.streams) < streams:
            self.streams.append(self._driver.create_stream())
        while len(self.events) < events:
            self.events.append(self._driver.create_event())

    @functools.cached_property
    def flag(self) -> Word:
        """For calls that wait for their kernels, so that a fault fails the right one."""
        return self._words.new()


class _Leases(OrderedDict[int | None, StreamSet]):
    """One thread's sets, by the caller's stream. They are spare again once the thread ends."""

    def __init__(self, spare: list[StreamSet]) -> None:
        super().__init__()
        self.spare = spare

    def __del__(self) -> None:
        self.spare += self.values()


class Resources:
    """What calls need of a driver. It is reused and never destroyed, as captured graphs hold it."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.faults = driver, Faults(driver)
        self.captured: list[object] = []  # memory that a caller's graph uses, and cannot own
        self._words = Words(driver)
        self._spare: list[StreamSet] = []
        self._thread = threading.local()

    @functools.cached_property
    def seed_sequences(self) -> SeedSequences:
        return SeedSequences(self.driver, self._words)

    def stream_set(self, stream: int | None) -> StreamSet:
        """This thread's, for calls on `stream`. None stands for calls that bring no stream."""
        try:
            leases: _Leases = self._thread.leases
        except AttributeError:
            leases = self._thread.leases = _Leases(self._spare)
        if stream not in leases:
            if len(leases) >= MAX_STREAM_SETS:
                self._spare.append(leases.popitem(last=False)[1])
            try:
                leases[stream] = self._spare.pop()
            except IndexError:
                leases[stream] = StreamSet(self.driver, self._words)
        leases.move_to_end(stream)
        return leases[stream]


class GpuDevice:
    """Devices are equal if they have the same driver object and target."""

    def __init__(
        self, driver: Driver, target: Target | None = None, resources: Resources | None = None
    ) -> None:
        self.driver = driver
        self.name = f"cuda:{driver.ordinal}"
        self.target = target or gpu_target(driver.properties)
        self.resources = resources or Resources(driver)

    def compiler(self) -> object:
        return nvrtc_identity()

    def load(self, kernel: Kernel, source: str, binary: CudaBinary | None = None) -> GpuExecutable:
        with self.driver.current():
            binary = binary or compile_cuda(source, self.target.name)
            return GpuExecutable(kernel, binary, self.driver.load)

    @property
    def shares_pytorchs_context(self) -> bool:
        return self.driver.name == "cuda-bindings"

    def takes(self, array: Array) -> bool:
        """Whether `array` is on this GPU, or on the host, from where it can be copied."""
        if array.device != "cuda":
            return array.device in ("cpu", self.name)
        if 0 in array.shape:
            return True
        with self.driver.current():
            return self.driver.ordinal_of(array.address) == self.driver.ordinal

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GpuDevice) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[object, ...]:
        return self.name, id(self.driver), self.target

    def __repr__(self) -> str:
        return f"<{self.name}: {self.driver.properties.name}, through {self.driver.name}>"
