"""Profile a Program: call a copy of its plan, in which a probe stands before each kernel.

The Program itself is not touched, so other threads may go on calling it. An input that it
overwrites is copied before each run, so the caller's keeps its values.
"""

from __future__ import annotations

import copy
import ctypes
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fuser.ir import Sizes
from fuser.lower.count import count
from fuser.runtime.call.arguments import check_arguments
from fuser.runtime.call.caller import write_caller
from fuser.runtime.call.mismatches import Mismatch, check_kinds
from fuser.runtime.cpu.memory import NumpyBlock
from fuser.runtime.device import Device
from fuser.runtime.gpu.device import GpuDevice
from fuser.runtime.gpu.drivers.protocol import ALIGNMENT, Driver
from fuser.runtime.gpu.estimates import estimate_plan
from fuser.runtime.gpu.occupancy import occupancy
from fuser.runtime.gpu.simulator import SimDevice
from fuser.runtime.libraries import gpu_library, host_view
from fuser.runtime.libraries.arrays import Array, library_of, numpy_address
from fuser.runtime.libraries.host import host_window
from fuser.runtime.measures import KernelCounts, KernelTime, Profile
from fuser.runtime.plan import CompiledKernel, Plan
from fuser.symbolic import Node, const

_RUNS = 9  # after one that warms up
_VECTOR_BYTES = 16  # a program may count on its arguments' alignment up to this


def profile(plan: Plan, device: Device, inputs: Sequence[Any]) -> Profile:
    if mismatch := check_kinds(plan, inputs, device):
        raise mismatch.error(plan, inputs)
    inputs = [x.detach() if library_of(x) == "torch" else host_view(x) for x in inputs]
    delegated = tuple(x.routine for x in plan.steps if not isinstance(x, CompiledKernel))
    if isinstance(device, SimDevice):
        estimate = estimate_plan(_at_sizes(plan, device, inputs), device)
        return Profile(device.name, _count(plan, device, inputs), delegated, estimate)
    moved = _values(plan, device, inputs, [count(x.ir).distinct_bytes for x in plan.kernels])
    with ExitStack() as stack:
        timers: list[_Timer | _EventTimer]
        if isinstance(device, GpuDevice):
            events = stack.enter_context(_timed_events(device.driver))
            timers = [_EventTimer(x.executable, device.driver, *events) for x in plan.kernels]
        else:
            timers = [_Timer(x.executable) for x in plan.kernels]
        _run(plan, device, inputs, timers, 1 + _RUNS)
    times = (
        KernelTime(kernel.ir.name, statistics.median(timer.seconds[1:] or [0.0]), nbytes)
        for kernel, timer, nbytes in zip(plan.kernels, timers, moved)
    )
    return Profile(device.name, tuple(times), delegated)


def _count(plan: Plan, device: SimDevice, inputs: Sequence[Any]) -> tuple[KernelCounts, ...]:
    probes: list[Any] = [copy.copy(kernel.executable) for kernel in plan.kernels]
    for probe in probes:
        probe.function = copy.copy(probe.function)
        probe.function.profile, probe.function.counts = True, None
    _run(plan, device, inputs, probes, runs=1)

    def counted(kernel: CompiledKernel, probe: Any) -> KernelCounts:
        binary, (x, y, z) = probe.binary, kernel.ir.block
        fit = occupancy(device.target, x * y * z, binary.registers, binary.shared_bytes)
        return KernelCounts.of(kernel.ir.name, probe.counts, binary, fit)

    return tuple(map(counted, plan.kernels, probes))


class _Timer:
    def __init__(self, executable: Any) -> None:
        self._launch = executable.launch
        self.seconds: list[float] = []

    def launch(self, *arguments: Any) -> None:
        start = time.perf_counter()
        self._launch(*arguments)
        self.seconds.append(time.perf_counter() - start)


class _EventTimer:
    """It waits for its kernel, so that those on other streams are timed apart from it."""

    def __init__(self, executable: Any, driver: Driver, start: int, end: int) -> None:
        self._launch, self._driver, self._start, self._end = executable.launch, driver, start, end
        self.seconds: list[float] = []

    def launch(self, *arguments: Any) -> None:
        stream = arguments[-1]
        self._driver.record(self._start, stream)
        self._launch(*arguments)
        self._driver.record(self._end, stream)
        self.seconds.append(self._driver.seconds_between(self._start, self._end))


@contextmanager
def _timed_events(driver: Driver) -> Iterator[tuple[int, int]]:
    with driver.current():
        start, end = driver.create_event(timed=True), driver.create_event(timed=True)
    try:
        yield start, end
    finally:
        with driver.current():
            driver.destroy_event(start)
            driver.destroy_event(end)


def _run(
    plan: Plan, device: Device, inputs: Sequence[Any], probes: Sequence[Any], runs: int
) -> None:
    probed = (replace(kernel, executable=probe) for kernel, probe in zip(plan.kernels, probes))
    steps = tuple(next(probed) if isinstance(x, CompiledKernel) else x for x in plan.steps)
    call = None
    for _ in range(runs):
        arguments, blocks = list(inputs), []
        for at, array in plan.arrays_in(inputs).items():
            # Sectors are counted as they would lie in a GPU's allocation.
            shift = _owner_shift(inputs[at]) if isinstance(device, SimDevice) else 0
            if array.span[1] and (shift or at in plan.overwritten.values()):
                arguments[at], block = _copy(inputs[at], array, shift, device)
                blocks.append(block)
        call = call or write_caller(replace(plan, steps=steps), device, arguments)
        if isinstance(result := call(arguments), Mismatch):
            raise result.error(plan, arguments)


def _owner_shift(value: Any) -> int:
    """How far the NumPy array that owns this memory is from a GPU allocation's alignment."""
    while isinstance(getattr(value, "base", None), np.ndarray):
        value = value.base
    address = numpy_address(value) if isinstance(value, np.ndarray) else 0
    return 0 if address % _VECTOR_BYTES else address % ALIGNMENT


def _copy(value: Any, array: Array, shift: int, device: Device) -> tuple[Any, object]:
    """A copy with the same strides and, less `shift`, alignment; and what holds its memory."""
    (start, nbytes), dtype = array.span, array.dtype
    padding = (start - shift) % ALIGNMENT
    offset = padding + array.address - start
    library = gpu_library([value])
    if library is None or not isinstance(device, GpuDevice):
        host = NumpyBlock(padding + nbytes, ALIGNMENT)
        ctypes.memmove(host.address + padding, start, nbytes)
        return host_window(array.library, array, host.address + offset), host
    driver, shape = device.driver, ((padding + nbytes) // dtype.itemsize,)
    with driver.current():
        stream = library.current_stream([value], driver)
        block, address = library.allocate(shape, (1,), dtype, driver, stream)
        with library.borrow(value, driver, stream):
            driver.copy(address + padding, start, nbytes, stream)
        driver.synchronize(stream)  # the call may take its stream from another argument
    return library.view(block, array.shape, array.strides, offset // dtype.itemsize, dtype), block


def _at_sizes(plan: Plan, device: Device, inputs: Sequence[Any]) -> Plan:
    """With these inputs as its examples, in place of those that it was compiled for."""
    symbols = list({x: None for kernel in plan.kernels for x in kernel.sizes.examples})
    values = _values(plan, device, inputs, symbols)
    sizes = Sizes({symbol: const(x, symbol.dtype) for symbol, x in zip(symbols, values)})
    return replace(plan, steps=tuple(replace(kernel, sizes=sizes) for kernel in plan.kernels))


def _values(plan: Plan, device: Device, inputs: Sequence[Any], nodes: Sequence[Node]) -> list[int]:
    """At the sizes of these inputs. Inputs that do not fit are refused."""
    script = check_arguments(plan, device, [*map(type, inputs)], plan.arrays_in(inputs))
    script.line(f"return {script.values(nodes)}")
    result = script.compile("values", ["arguments"])(inputs)
    if isinstance(result, Mismatch):
        raise result.error(plan, inputs)
    return list(result)
