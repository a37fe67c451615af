"""A few blocks that stand for a whole grid, and the work that each does.

A few threads of each of many blocks go first, as scouts. Blocks are of one kind if their scouts
reach the same loads and stores about as often, in about as many instructions.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fuser.sim.lanes import WARP_SIZE
from fuser.sim.profiler import wavefronts
from fuser.sim.ptx.types import Value
from fuser.sim.timing.costs import Cost, cost_of
from fuser.sim.timing.flow import Flow, ops_of
from fuser.sim.timing.launches import Launch
from fuser.sim.timing.trace import Event, Leap, Tracer, Visit, repeats
from fuser.sim.timing.traffic import LINE_BYTES, Traffic, traffic_of

_SCOUTS = 256  # blocks at each end of the grid, and twice as many between
_SCOUT_THREADS = np.array([0, 0.09, 0.23, 0.38, 0.62, 0.85, 1])  # as shares of a block
_MOST_KINDS = 6


@dataclass(frozen=True)
class Pass:
    """A block's run of a basic block, by some of its warps."""

    start: int
    warps: int
    repeats: float


@dataclass(frozen=True)
class Kind:
    blocks: float  # how many of the grid it stands for
    path: list[Pass | Leap | None]  # for each event of the trace
    instructions: float  # of the PTX, summed over its warps
    slots: Cost
    wavefronts: float  # through shared memory, shuffles and local memory
    traffic: Traffic


class Course(NamedTuple):
    """How the grid goes through a buffer, by where each block's first access lies."""

    novelty: float = 0  # the share of the first blocks that start at a line where no other does
    way_back: float = 0  # the most bytes by which a block starts before an earlier one


@dataclass(frozen=True)
class Sample:
    launch: Launch
    flow: Flow
    costs: list[Cost]  # of each instruction
    kinds: list[Kind]
    courses: dict[int, Course]  # for each buffer


def sample(launch: Launch) -> Sample:
    flow = Flow(launch.ptx, launch.name)
    tracer, costs = Tracer(flow, launch), _costs(flow)
    scouts, shares = _scouts(launch.blocks)
    scouted = tracer.run(scouts, np.unique((_SCOUT_THREADS * (launch.threads - 1)).astype(int)))
    groups = _group(flow, scouted, shares)
    # An odd block is less likely than others to be aligned by luck, and the last may be cut.
    chosen = [x[min(len(x) // 2 | 1, max(0, len(x) - 2))] for x, _ in groups]
    trace = tracer.run(scouts[chosen], np.arange(launch.warps * WARP_SIZE))
    counts = repeats(trace, len(chosen))
    kinds = []
    for block, (_, share) in enumerate(groups):
        path = _path(trace, counts[:, block], block)
        runs = np.zeros(flow.end)
        for each in path:
            if isinstance(each, Pass):
                runs[each.start : flow.blocks[each.start].stop] += each.warps * each.repeats
        kind = Kind(
            share,
            path,
            float(runs.sum()),
            _total(runs @ np.array(costs)),
            float(runs @ _wavefronts(flow, trace, block)),
            traffic_of(flow, launch, trace, counts[:, block], block),
        )
        kinds.append(kind)
    return Sample(launch, flow, costs, kinds, _courses(flow, launch, scouted))


def _costs(flow: Flow) -> list[Cost]:
    """A call costs what all of its function's instructions do."""
    costs = list(map(cost_of, flow.ops))
    for at, op in enumerate(flow.ops):
        if op.name == "call":
            for callee in flow.listing.functions.keys() & op.instruction.operands:
                inner = map(cost_of, ops_of(flow.listing.functions[callee]))
                costs[at] = _total(np.array([*inner]).sum(axis=0))
    return costs


def _total(sums: Value) -> Cost:
    return Cost(*sums.tolist())._replace(branches=True)


def _scouts(blocks: int) -> tuple[Value, Value]:
    """Their numbers, and how many blocks each stands for."""
    if blocks <= 4 * _SCOUTS:
        return np.arange(blocks), np.ones(blocks)
    edges = np.linspace(_SCOUTS, blocks - _SCOUTS, 2 * _SCOUTS + 1).astype(int)
    edges = np.concatenate([np.arange(_SCOUTS), edges, np.arange(blocks - _SCOUTS, blocks) + 1])
    shares = np.diff(edges)
    return edges[:-1] + np.random.default_rng(0).integers(shares), shares.astype(float)


def _group(flow: Flow, trace: list[Event], shares: Value) -> list[tuple[list[int], float]]:
    """The scouts of each kind, and the blocks that it stands for."""
    work, accesses = np.zeros(len(shares)), np.ones(len(shares))
    reached: dict[int, Value] = defaultdict(lambda: np.zeros(len(shares), int))
    for event, count in zip(trace, repeats(trace, len(shares))):
        if isinstance(event, Visit):
            work += np.count_nonzero(event.mask, axis=1) * count * len(flow.blocks[event.start])
            for touch in event.touches:
                threads = np.count_nonzero(touch.mask, axis=1)
                accesses += threads * count
                reached[touch.at] |= threads > 0
    marks = sum(((hash((at, 1)) >> 24) * mask for at, mask in reached.items()), 0 * work)
    amounts = np.round(3 * np.log2([work, accesses]))
    keys = np.unique([marks, *amounts], axis=1, return_inverse=True)[1].ravel()
    groups = [np.flatnonzero(keys == key) for key in np.unique(keys)]
    groups.sort(key=lambda x: -shares[x] @ work[x])
    groups.insert(1, groups.pop(int(np.argmax([work[x].max() for x in groups]))))
    kept, blocks = groups[:_MOST_KINDS], [shares[x].sum() for x in groups[:_MOST_KINDS]]
    for rest in groups[_MOST_KINDS:]:
        nearest = np.argmin([abs(np.log(work[x[0]] / work[rest[0]])) for x in kept])
        blocks[nearest] += shares[rest].sum()
    return [(x.tolist(), float(count)) for x, count in zip(kept, blocks)]


def _path(trace: list[Event], counts: Value, block: int) -> list[Pass | Leap | None]:
    def own(event: Event, count: float) -> Pass | Leap | None:
        if isinstance(event, Leap):
            return event._replace(trips=event.trips[block])
        warps = np.count_nonzero(event.mask[block].reshape(-1, WARP_SIZE).any(axis=1))
        return Pass(event.start, int(warps), count) if warps else None

    return list(map(own, trace, counts.tolist()))


def _wavefronts(flow: Flow, trace: list[Event], block: int) -> Value:
    """For each instruction, those of one warp. A shared access is judged by its first run."""
    each = np.array(
        [(op.name == "shfl") + (op.space == "local") * -(-op.width // 4) for op in flow.ops], float
    )
    for touch in (x for event in trace if isinstance(event, Visit) for x in event.touches):
        op = flow.ops[touch.at]
        if op.space == "shared" and not each[touch.at] and touch.mask[block].any():
            slots = np.flatnonzero(touch.mask[block])
            slots = slots[slots < slots[0] // WARP_SIZE * WARP_SIZE + 2 * WARP_SIZE]
            passes, _ = wavefronts(slots, touch.addresses[block][slots], op.width, op.name == "st")
            each[touch.at] = passes / len(np.unique(slots // WARP_SIZE))
    return each


def _courses(flow: Flow, launch: Launch, scouted: list[Event]) -> dict[int, Course]:
    found: dict[int, Course] = {}
    for touch in (x for event in scouted if isinstance(event, Visit) for x in event.touches):
        lines = touch.addresses[:_SCOUTS, 0][touch.mask[:_SCOUTS, 0]] // LINE_BYTES
        if flow.ops[touch.at].space == "global" and len(lines):
            buffer = int(launch.buffer_at(lines.max() * LINE_BYTES))
            if buffer not in found:
                starts = touch.addresses[:, 0][touch.mask[:, 0]]
                way_back = (np.maximum.accumulate(starts) - starts).max()
                found[buffer] = Course(len(np.unique(lines)) / len(lines), float(way_back))
    return found
