"""A call of a Program recorded as a CUDA graph, which one launch replays.

All memory is allocated before the capture begins, and lives as long as the graph. So the capture
holds only kernels, copies and the order among them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuser.errors import DeviceError
from fuser.runtime.call.caller import write_caller
from fuser.runtime.call.mismatches import Mismatch, check_kinds, flagged
from fuser.runtime.device import Device
from fuser.runtime.gpu.calls import SEED_BYTES, Call, ResidentCall, uncapturable
from fuser.runtime.gpu.device import GpuDevice, StreamSet
from fuser.runtime.gpu.drivers.protocol import Graph
from fuser.runtime.gpu.mapped import Word
from fuser.runtime.gpu.simulator import SimCall, SimDevice
from fuser.runtime.gpu.steps import classify
from fuser.runtime.interrupts import uninterrupted
from fuser.runtime.libraries import gpu_library
from fuser.runtime.libraries.host import host_libraries
from fuser.runtime.plan import Plan
from fuser.scheduler.segmenter.delegation import LibraryCall


class _Recording(Call):
    """A call whose steps go to a graph, on a stream of fuser's own."""

    graph: Graph | None = None
    seeds: tuple[int, int] | None = None  # their address and count, for each replay to fill
    own_flag: Word | None = None
    _capturing = False

    @property
    def flag(self) -> Word:
        self.own_flag = self.own_flag or self.device.resources.faults.new_flag()
        return self.own_flag

    def draw_seeds(self, count: int) -> int:
        self.seeds = self._reserve_for("random seeds", count * SEED_BYTES), count
        return self.seeds[0]

    @property
    def stream_set(self) -> StreamSet:
        return self.device.resources.stream_set(None)

    def open(self) -> None:
        super().open()
        self.waits = False

    def start(self) -> None:
        self.stream_set.reserve(1, 0)
        self.stream = self.stream_set.streams[0]
        self.driver.synchronize(self.stream)
        self.driver.begin_capture(self.stream)
        self._capturing = True
        super().start()

    def finish(self) -> None:
        super().finish()
        self._capturing = False
        self.graph = self.driver.end_capture(self.stream)

    def abandon(self) -> None:
        try:
            super().abandon()
        finally:
            if self._capturing:
                self.driver.end_capture(self.stream)
            self.driver.synchronize(self.stream)


class _ResidentRecording(_Recording, ResidentCall):
    def close(self) -> None:
        """The graph still needs the memory."""


class _SimRecording(_Recording, SimCall):
    def draw_seeds(self, count: int) -> int:
        """The simulator would not see the replays' stores, as it forgets this call's memory."""
        address = super().draw_seeds(count)
        self.driver.store(address, bytes(count * SEED_BYTES), self.stream)
        return address

    def snapshot(self, *_: Any) -> Any:
        raise DeviceError(
            "the simulator cannot capture a call whose arguments overlap one that it overwrites: "
            "pass a copy"
        )


class CapturedCall:
    """`outputs` hold nothing until the first replay, and each replay overwrites them.

    To give it new values, write them into the arrays in `inputs`. Numbers are frozen.
    """

    @uninterrupted
    def __init__(self, plan: Plan, device: Device, inputs: Sequence[Any]) -> None:
        if not isinstance(device, GpuDevice):
            raise DeviceError(f'{device.name} has no graphs: compile for "cuda" or "sim"')
        if mismatch := check_kinds(plan, inputs, device):
            raise mismatch.error(plan, inputs)
        self.inputs, self._plan, self._device = tuple(inputs), plan, device
        self._open, record = self._openers()
        self._recording = record()
        outputs = write_caller(plan, device, inputs, lambda _: self._recording)(inputs)
        if isinstance(outputs, Mismatch):
            raise outputs.error(plan, inputs)
        self._kept = tuple(outputs)
        self.outputs: list[Any] = outputs

    def _openers(self) -> tuple[Callable[[], Call], Callable[[], _Recording]]:
        plan, device, inputs = self._plan, self._device, self.inputs
        arrays = plan.arrays_in(inputs)
        library = gpu_library(inputs)
        known = classify(plan, library, arrays) if library else None
        for step in plan.steps:
            if isinstance(step, LibraryCall):
                raise DeviceError(
                    f"this program delegates {step.routine} to a library, which allocates in its "
                    "own way: call it inside that library's capture, such as torch.cuda.graph"
                )
        if isinstance(device, SimDevice):
            on_host = device, *host_libraries(arrays.values())
            return partial(SimCall, *on_host), partial(_SimRecording, *on_host)
        if known is None or known.any_on_host:
            raise uncapturable()
        on_gpu = device, known, inputs
        return partial(ResidentCall, *on_gpu), partial(_ResidentRecording, *on_gpu)

    def replay(self) -> list[Any]:
        """Run on the caller's current stream, without waiting, and return `outputs`."""
        graph, seeds, flag = self._recording.graph, self._recording.seeds, self._recording.own_flag
        assert graph
        with self._open() as call:
            if flag:
                self._device.resources.faults.watch(flag)
            if seeds:
                address, count = seeds
                call.driver.copy(address, call.draw_seeds(count), count * SEED_BYTES, call.stream)
            graph.launch(call.stream)
            call.finish()
            if call.waits and flag and (faults := flag.take()):
                raise flagged(faults)
        return self.outputs

    __call__ = replay
