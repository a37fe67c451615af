"""Runs a grid: batch after batch of whole blocks, with one lane for each thread.

Within a call, `waiting` maps a program counter to the lanes that stand there. The lowest counter
runs first, for one basic block, and lanes that arrive at the same counter merge. So lanes that
took different sides of a branch rejoin after it, and those that leave a loop early wait for the
rest. A block never spans two batches, so all the threads that could cooperate are in one map.

Lanes that reach a barrier or a shuffle before their partners are `parked` there, and the last to
arrive takes them along. If only parked lanes are left, their partners will never come.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fuser.sim import undefined
from fuser.sim.barriers import Collective
from fuser.sim.counts import Counts, Traffic
from fuser.sim.faults import Fault, SimulatorError
from fuser.sim.lanes import Lanes
from fuser.sim.memory.dependence import Dependence
from fuser.sim.memory.races import Clock, shadows_of
from fuser.sim.memory.regions import Memory, Range, allocate
from fuser.sim.memory.spaces import GenericSpace, HostSpace, SharedSpace, Space, Stack
from fuser.sim.profiler import Profiler
from fuser.sim.ptx.decode import BasicBlock, Call, Jump, Module, Routine
from fuser.sim.ptx.state import Batch, Dim3, Frame
from fuser.sim.ptx.syntax import Function, Instruction, Layout
from fuser.sim.ptx.types import Value
from fuser.sim.reports import report, report_deadlock

_MAX_GRID = (2**31 - 1, 65_535, 65_535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 227 << 10  # of a block that opts in, on the GPUs that have the most
_MAX_CALL_DEPTH = 128
_BATCH_LANES = 32_768  # enough to hide the cost of a call to NumPy, yet near the cache
_BATCH_STACK_BYTES = 1 << 27
_BATCH_SHARED_BYTES = 1 << 22


def launch(
    module: Module,
    kernel_name: str,
    grid: Dim3,
    block: Dim3,
    arguments: Sequence[bytes],
    memory: Memory,
    *,
    shared_bytes: int = 0,
    is_dependent: bool = False,
    profile: bool = False,
) -> Counts:
    """Run a kernel to its end, in place on `memory`, given the bytes of each parameter.

    Each block gets `shared_bytes` of dynamic shared memory. `profile` asks for the counts of
    `profiler` too, which slow the launch. One that `is_dependent` has the rules of `dependence`.
    """
    routine = _find_kernel(module, kernel_name)
    _check_shape(routine.function, grid, block)
    layout = _lay_out_shared(module, kernel_name, shared_bytes)
    parameters = _pack_arguments(routine.function, arguments)
    address = parameters.ctypes.data
    counts = Counts(ranges={each.name: Traffic() for each in memory.ranges})
    ranges = {
        "global": memory.ranges + module.ranges["global"],
        "const": module.ranges["const"],
        "param": [Range.of(variable, address) for variable in routine.function.parameters],
    }
    threads, total = math.prod(block), math.prod(grid)
    profiler = Profiler(counts, threads) if profile else None
    clock = Clock(total, threads, sites=len(module.listing.instructions))
    shadows = shadows_of(ranges["global"], clock)
    ranges["generic"] = [each for group in ranges.values() for each in group]
    dependence = Dependence() if is_dependent else None
    hosted = {
        name: HostSpace(name, group, shadows, counts, profiler, dependence)
        if name in ("global", "generic")
        else HostSpace(name, group, (), counts, profiler)
        for name, group in ranges.items()
    }
    with np.errstate(all="ignore"):
        for blocks in _batches(module, layout, total, threads):
            clock.start(blocks)
            stack = Stack(len(blocks) * threads)
            shared = SharedSpace(layout, len(blocks), threads, clock, profiler)
            spaces: dict[str, Space] = {**hosted, "local": stack, "shared": shared}
            spaces["generic"] = GenericSpace(hosted["generic"], (stack, shared))
            batch = Batch(
                grid, block, blocks, stack, spaces, address, counts, clock, profiler, dependence
            )
            _run_batch(module, routine, batch)
    if profiler:
        profiler.finish()
    return counts


def _lay_out_shared(module: Module, kernel_name: str, dynamic_bytes: int) -> Layout:
    room = _MAX_SHARED_BYTES - sum(each.size for each in module.listing.shared.variables)
    if not 0 <= dynamic_bytes <= max(room, 0):
        raise SimulatorError(
            f"cannot launch {kernel_name} with {dynamic_bytes} bytes of dynamic shared memory: "
            f"ask for 0 to {room}"
        )
    return module.listing.shared_with(dynamic_bytes)


def _batches(module: Module, shared: Layout, total: int, threads: int) -> Iterator[range]:
    frame_bytes = max(each.function.frame.size for each in module.routines.values())
    most_lanes = min(_BATCH_LANES, _BATCH_STACK_BYTES // (frame_bytes + 1))
    most_blocks = _BATCH_SHARED_BYTES // (shared.size + 1)
    step = max(1, min(most_lanes // threads, most_blocks))
    return (range(first, min(first + step, total)) for first in range(0, total, step))


def _run_batch(module: Module, routine: Routine, batch: Batch) -> None:
    lanes = Lanes(np.ones(len(batch.blocks) * batch.threads, bool))
    if batch.dependence:
        batch.dependence.start(lanes.count)
    _run(module, routine, _enter(routine, batch, lanes), depth=0)
    try:
        if batch.dependence:
            batch.dependence.finish()
    except Fault as fault:
        raise report(fault, routine.function.instructions[-1], module, batch) from None


def _enter(routine: Routine, batch: Batch, lanes: Lanes) -> Frame:
    base = batch.stack.push(routine.function.frame)
    return Frame(batch, base, list(routine.unset_registers), lanes)


def _run(module: Module, routine: Routine, frame: Frame, depth: int) -> None:
    """Advance the frame's lanes until all have returned."""
    waiting = {0: frame.lanes} if routine.blocks else {}
    parked: dict[int, Lanes] = {}  # by the end of the basic block whose collective they wait at
    while waiting:
        counter = min(waiting)
        block, frame.lanes = routine.blocks[counter], waiting.pop(counter)
        frame.divergent = bool(waiting or parked)
        frame.batch.counts.instructions += (block.end - counter) * frame.lanes.count
        if frame.batch.profiler:
            frame.batch.profiler.execute(block.end - counter, frame.lanes)
        _run_steps(module, routine, block, frame, may_free=not parked)
        for target, lanes in _leave(module, block, frame, parked, depth):
            if lanes and target in routine.blocks:
                waiting[target] = waiting[target] | lanes if target in waiting else lanes
    if parked:
        raise report_deadlock(module, routine, frame, parked)


def _run_steps(
    module: Module, routine: Routine, block: BasicBlock, frame: Frame, may_free: bool
) -> None:
    stack = frame.batch.stack
    for instruction, step, dead in block.steps:
        if frame.undefined:
            _follow(module, frame, instruction)
        try:
            step(frame)
        except Fault as fault:
            raise report(fault, instruction, module, frame.batch) from None
        if stack.unwritten:
            undefined.note_load(frame, instruction)
        # Only a parked lane can stand at a lower counter. With none, what is dead is dead for all.
        for number in dead if may_free else ():
            frame.registers[number] = routine.unset_registers[number]
            frame.undefined.pop(number, None)


def _follow(module: Module, frame: Frame, instruction: Instruction) -> None:
    try:
        undefined.follow(frame, instruction)
    except undefined.UndefinedUse as fault:
        raise report(fault, fault.load, module, frame.batch) from None


def _leave(
    module: Module,
    block: BasicBlock,
    frame: Frame,
    parked: dict[int, Lanes],
    depth: int,
) -> list[tuple[int, Lanes]]:
    """Carry out a block's ending, and say where each of its lanes goes next."""
    lanes = taken = frame.lanes
    if block.ending is None:
        return [(block.end, lanes)]
    instruction, guard, action = block.ending
    if frame.undefined:
        _follow(module, frame, instruction)
    if guard is not None:
        taken = lanes.where(guard(frame))
    if not taken:
        return [(block.end, lanes)]
    others = [(block.end, lanes.where(~taken.mask))] if taken.count < lanes.count else []
    if isinstance(action, Jump):
        return [(action.target, taken), *others]
    if isinstance(action, Collective):
        try:
            return [(block.end, _arrive(action, frame, taken, parked, block.end)), *others]
        except Fault as fault:
            raise report(fault, instruction, module, frame.batch) from None
    if isinstance(action, Call) and depth < _MAX_CALL_DEPTH:
        _call(module, action, frame, taken, depth + 1)
        return [(block.end, lanes)]
    reason = f"calls nest over {depth} deep" if isinstance(action, Call) else "the kernel trapped"
    raise report(Fault(int(taken.indices[0]), reason), instruction, module, frame.batch)


def _arrive(
    collective: Collective, frame: Frame, arrivals: Lanes, parked: dict[int, Lanes], place: int
) -> Lanes:
    """Park the lanes whose partners are not all here. Return the rest, past the collective."""
    frame.lanes = present = arrivals | parked.pop(place) if place in parked else arrivals
    if not present.is_full:
        is_early = collective.awaited(frame) >= 0
        if early := present.where(is_early):
            parked[place], frame.lanes = early, present.where(~is_early)
    frame.divergent = not frame.lanes.is_full
    if frame.lanes:
        collective.step(frame)
    return frame.lanes


def _call(module: Module, call: Call, caller: Frame, lanes: Lanes, depth: int) -> None:
    routine, stack = module.routines[call.callee], caller.batch.stack
    callee = _enter(routine, caller.batch, lanes)
    for outer, inner in zip(call.arguments, routine.function.parameters):
        stack.copy(caller.base + outer.offset, callee.base + inner.offset, inner.size, lanes)
    _run(module, routine, callee, depth)
    for outer, inner in zip(call.results, routine.function.results):
        stack.copy(callee.base + inner.offset, caller.base + outer.offset, inner.size, lanes)
    stack.pop(callee.base)


def _find_kernel(module: Module, name: str) -> Routine:
    kernels = [name for name, each in module.routines.items() if each.function.is_kernel]
    if name not in kernels:
        raise SimulatorError(f"the module has no kernel named {name!r}: choose from {kernels}")
    return module.routines[name]


def _check_shape(kernel: Function, grid: Dim3, block: Dim3) -> None:
    def refuse(reason: str) -> SimulatorError:
        return SimulatorError(
            f"cannot launch {kernel.name} with grid {grid} and block {block}: {reason}"
        )

    for name, extents, limits in (("grid", grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
        if len(extents) != 3 or not all(1 <= n <= most for n, most in zip(extents, limits)):
            raise refuse(f"a {name} has three extents, from (1, 1, 1) to {limits}")
    most = min(_MAX_THREADS, math.prod(kernel.bounds.get("maxntid", (_MAX_THREADS,))))
    if math.prod(block) > most:
        raise refuse(f"its blocks have at most {most} threads")
    if (required := kernel.bounds.get("reqntid")) and (*required, 1, 1)[:3] != tuple(block):
        raise refuse(f"it requires blocks of {required}")


def _pack_arguments(kernel: Function, arguments: Sequence[bytes]) -> Value:
    expected, given = [each.size for each in kernel.parameters], [len(each) for each in arguments]
    if expected != given:
        raise SimulatorError(
            f"the parameters of {kernel.name} have {expected} bytes, but the arguments have {given}"
        )
    packed = allocate(max((each.offset + each.size for each in kernel.parameters), default=0))
    for variable, argument in zip(kernel.parameters, arguments):
        packed[variable.offset :][: variable.size] = np.frombuffer(argument, np.uint8)
    return packed
