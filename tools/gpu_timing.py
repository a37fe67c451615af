"""Time the GPU alone, on inputs that are not in its L2.

A measurement takes a list of calls, each on its own copy of the inputs, and goes round them. They
queue behind a kernel that only waits, so the GPU runs them back to back however slow the host is.
Each call's results live until its next turn, so that those rotate too.

Without a PyTorch that has CUDA, the copies are GpuArrays and nothing holds the queue, so a short
kernel's time is the host's.
"""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch.profiler import ProfilerActivity, profile

import fuser
from fuser.runtime.libraries import GpuArray
from fuser.runtime.libraries.arrays import describe

CACHES = 5  # the copies of the inputs fill the L2 so many times
FEWEST_SETS, MOST_SETS = 2, 8  # small inputs stay in the L2, as they would in a model
CALLS = 16  # at least, in a measurement: few enough that eager's kernels fit in the driver's queue
FASTEST_CLOCK = 3e9  # of any GPU, in cycles a second

Call = Callable[[], object]


def copied_to(device: str, x: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset, which `x.to` does not keep for a slice or an expansion."""
    return _storage(x).to(device, copy=True).as_strided(x.shape, x.stride(), x.storage_offset())


def _storage(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(0).set_(x.untyped_storage())


def _on_gpu(x: torch.Tensor) -> torch.Tensor | GpuArray:
    if torch.cuda.is_available():
        return copied_to("cuda", x)
    block = GpuArray.from_numpy(_storage(x).view(torch.uint8).numpy(), fuser.cuda_device().driver)
    address, ours = block.layout.address + x.storage_offset() * x.itemsize, describe(x)
    layout = replace(ours, address=address, library="foreign", device=block.layout.device)
    return replace(block, layout=layout, base=block)


def input_sets(inputs: Sequence[torch.Tensor]) -> list[list]:
    """Copies on the GPU."""
    nbytes = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in inputs)
    wanted = math.ceil(CACHES * fuser.cuda_device().target.l2_bytes / max(1, nbytes))
    return [list(map(_on_gpu, inputs)) for _ in range(min(MOST_SETS, max(FEWEST_SETS, wanted)))]


class Rotation:
    """Calls that work on the legacy stream, which is PyTorch's default."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._driver, self._calls = fuser.cuda_device().driver, calls
        self._results: list[object] = [None] * len(calls)
        self._turns = math.ceil(CALLS / len(calls)) * len(calls)
        for _ in range(2):  # the first time, allocators still ask the driver for memory
            start = time.perf_counter()
            self._queue()
            self._host_seconds = time.perf_counter() - start
            with self._driver.current():
                self._driver.synchronize_all()

    def _queue(self) -> None:
        for turn in range(self._turns):
            at = turn % len(self._calls)
            self._results[at] = self._calls[at]()

    def seconds(self) -> float:
        """For one call, with the gaps between its kernels and the one before the next call."""
        driver = self._driver
        with driver.current():
            events = start, end = driver.create_event(timed=True), driver.create_event(timed=True)
            if torch.cuda.is_available():
                torch.cuda._sleep(int((2 * self._host_seconds + 1e-3) * FASTEST_CLOCK))
            driver.record(start, 0)
            self._queue()
            driver.record(end, 0)
            seconds = driver.seconds_between(start, end)
            for event in events:
                driver.destroy_event(event)
        return seconds / self._turns

    def kernel_seconds(self) -> dict[str, float]:
        """Each kernel's own median, by its name. It needs a PyTorch with CUDA, for CUPTI."""
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(2):  # kernels near either end of a trace may be dropped
                self.seconds()
        times = defaultdict(list)
        for event in profiler.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                times[event.name].append(event.time_range.elapsed_us() / 1e6)
        return {name: statistics.median(each) for name, each in times.items()}


def take_turns(contestants: dict[str, Sequence[Call]], rounds: int) -> dict[str, float]:
    """The median time of each."""
    rotations = {name: Rotation(calls) for name, calls in contestants.items()}
    taken = [[each.seconds() for each in rotations.values()] for _ in range(rounds)]
    return dict(zip(rotations, map(statistics.median, zip(*taken))))
