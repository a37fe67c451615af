"""Times from samples: each resource takes a time by itself, and the longest ones decide."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fuser.sim.counts import SECTOR_BYTES
from fuser.sim.ptx.types import Value
from fuser.sim.timing.card import H100, Card
from fuser.sim.timing.chain import chain_of
from fuser.sim.timing.launches import Launch
from fuser.sim.timing.sampling import Kind, Sample, sample
from fuser.sim.timing.traffic import AGES, LINE_BYTES

INPUT_SETS = 8  # that calls take turns between, as in the benchmark: small ones stay in the L2


@dataclass(frozen=True)
class KernelEstimate:
    """`limit` is "bandwidth", "latency", "instructions", "occupancy" or "too few blocks"."""

    name: str
    seconds: float
    limit: str
    parts: Mapping[str, float]  # the seconds that each resource would take by itself
    memory_bytes: float  # that pass between the L2 and memory

    def __str__(self) -> str:
        return f"an estimated {self.seconds * 1e6:,.1f} µs, limited by {self.limit}"


@dataclass(frozen=True)
class Estimate:
    """`seconds` is for all the kernels, with the gaps between them. Streams may overlap."""

    card: str
    seconds: float
    kernels: tuple[KernelEstimate, ...]

    def __str__(self) -> str:
        lines = [f"An estimate for an {self.card}, not a measurement: {self.seconds * 1e6:,.1f} µs"]
        return "\n  ".join([*lines, *(f"{x.name}: {x}" for x in self.kernels)])


def estimate(launches: Sequence[Launch], card: Card = H100) -> Estimate:
    """The time of `launches`, in this order. One with an empty grid takes none."""
    return estimate_from([sample(x) if x.blocks else x for x in launches], card)


def estimate_from(samples: Sequence[Sample | Launch], card: Card) -> Estimate:
    launches = [x.launch if isinstance(x, Sample) else x for x in samples]
    kernels = tuple(
        _kernel(x, held, card)
        if isinstance(x, Sample)
        else KernelEstimate(x.name, 0.0, "latency", {}, 0)
        for x, held in zip(samples, _held_in_l2(launches, card))
    )
    ends: list[float] = []
    for launch, kernel in zip(launches, kernels):
        start = max((end for x, end in zip(launches, ends) if _follows(launch, x)), default=0.0)
        ends.append(start + kernel.seconds + card.gap * bool(launch.blocks))
    # Kernels that overlap still share the memory.
    moving = sum(x.memory_bytes for x in kernels) / card.memory_rate
    return Estimate(card.name, max([*ends, moving + (card.launch + card.gap) * any(ends)]), kernels)


def _follows(later: Launch, earlier: Launch) -> bool:
    written = {x.key: x.written for x in earlier.buffers}
    conflicts = (x.key in written and (x.written or written[x.key]) for x in later.buffers)
    return later.stream == earlier.stream or any(conflicts)


def _survival(age: Value | float, capacity: float) -> Value:
    """The share of sectors that a cache still holds after so many bytes of others."""
    return 1 / (1 + (np.asarray(age) / capacity) ** 4)


def _held_in_l2(launches: Sequence[Launch], card: Card) -> list[Value]:
    """For each buffer of each launch, the share that the L2 holds from its last use."""
    sizes = {x.key: x.nbytes for launch in launches for x in launch.buffers}
    written = {x.key for launch in launches for x in launch.buffers if x.written}
    whole = sum(sizes.values())
    rotation = sum(size * (1 if key in written else INPUT_SETS) for key, size in sizes.items())
    last: dict[Hashable, int] = {}
    held = []
    for at, launch in enumerate(launches):
        ages = []
        for buffer in launch.buffers:
            if buffer.key in last:
                between = [
                    {x.key for x in each.buffers} for each in launches[last[buffer.key] : at + 1]
                ]
                # On average, half of each of the two kernels lies between the two uses.
                ends = sum(sizes[x] for x in between[0] ^ between[-1]) / 2
                middle = set.union(between[0] & between[-1], *between[1:-1])
                ages.append(ends + sum(sizes[x] for x in middle))
            else:
                ages.append(whole if buffer.written else rotation)
        held.append(_survival(np.array(ages, float), card.l2_bytes))
        last |= {x.key: at for x in launch.buffers}
    return held


class _Block(NamedTuple):
    """What one block of a kind asks for."""

    memory_bytes: float
    port_bytes: float
    l1_cycles: float
    issue_cycles: float
    alone: float  # its seconds on an idle card


def _kernel(sample: Sample, held: Value, card: Card) -> KernelEstimate:
    launch, kinds = sample.launch, sample.kinds
    counts = np.array([kind.blocks for kind in kinds])
    blocks = _Block(*np.array([_block(sample, kind, held, card) for kind in kinds]).T)
    places = card.processors * launch.resident

    def busiest(each: Value, among: int) -> float:
        """The load of the busiest of several places, which take the heaviest blocks first."""
        order = np.argsort(-each)
        taken = np.ceil(np.cumsum(counts[order]) / among - 1e-9)
        dealt = np.diff(taken, prepend=0) @ each[order]
        return float(
            max(
                counts @ each / among,
                min(dealt, counts @ each / among + each.max())
                if np.ptp(each) < each.max() / 2
                else each.max(),
            )
        )

    memory_bytes = float(counts @ blocks.memory_bytes)
    parts = {
        "memory": memory_bytes / card.memory_rate,
        "L2": float(counts @ blocks.port_bytes) / card.l2_rate,
        "port": busiest(blocks.port_bytes, card.processors) / card.port_rate,
        "L1": busiest(blocks.l1_cycles, card.processors) / card.clock,
        "issue": busiest(blocks.issue_cycles, card.processors) / card.clock / card.issue_share,
        "waits": busiest(blocks.alone, places),
        "starts": launch.blocks * card.block_start,
    }
    moving = max(parts[x] for x in ("memory", "L2", "port"))
    together = [moving, *(parts[x] for x in ("L1", "issue", "waits", "starts"))]
    seconds = card.launch + float(np.linalg.norm(together, card.overlap))
    parts["launch"] = card.launch
    return KernelEstimate(launch.name, seconds, _limit(launch, parts, card), parts, memory_bytes)


def _limit(launch: Launch, parts: Mapping[str, float], card: Card) -> str:
    longest = max(parts, key=parts.__getitem__)
    if longest in ("memory", "L2"):
        return "bandwidth"
    if longest in ("launch", "starts"):
        return "latency"
    if launch.blocks < card.processors:
        return "too few blocks"
    if longest != "waits":
        return "instructions" if longest == "issue" else "bandwidth"
    is_full = launch.blocks > card.processors * launch.resident
    return "occupancy" if is_full and launch.resident * launch.warps <= 32 else "latency"


def _block(sample: Sample, kind: Kind, held: Value, card: Card) -> _Block:
    launch, traffic = sample.launch, kind.traffic
    on_each = min(launch.resident, math.ceil(launch.blocks / card.processors))
    running = min(launch.blocks, card.processors * launch.resident)
    l1_bytes = card.l1_bytes - on_each * launch.shared_bytes
    asked = traffic.sectors * SECTOR_BYTES
    first, again, is_load = asked[:, -1], asked[:, :-1], ~traffic.is_store

    # What this block is the first to reach, others may have brought in.
    sizes = np.array([x.nbytes for x in launch.buffers], float)[traffic.buffers]
    by_buffer = traffic.buffers * 2 + traffic.is_store
    own = np.bincount(by_buffer, first)[by_buffer] + 1e-9
    unshared = np.minimum(1, sizes / (own * _peers(sample, kind, by_buffer)))
    for site in np.flatnonzero(unshared < 0.55):
        novel, _ = sample.novelty.get(traffic.buffers[site], (0, 0))
        lost = 1 - _survival(sizes[site], card.l2_bytes)
        unshared[site] = max(unshared[site], novel * lost)
    neighbours = math.ceil(kind.blocks / card.processors)
    in_l1 = _survival(sizes, l1_bytes) * np.maximum(0, 1 - sizes / (own * neighbours))

    first_past_l1 = np.where(is_load, 1 - in_l1, 1)
    first_past_l2 = unshared * (1 - held[traffic.buffers])
    again_past_l1 = np.where(
        is_load, again @ (1 - _survival(AGES[:-1] * on_each, l1_bytes)), again.sum(axis=1)
    )
    again_past_l2 = again @ (1 - _survival(AGES[:-1] * running, card.l2_bytes))
    again_past_l2 = again_past_l2 * unshared
    repeated = again.sum(axis=1) + 1e-9

    def share(of_first: Value, of_again: Value) -> Value:
        mixed: Value = (
            traffic.first_uses * of_first + (1 - traffic.first_uses) * of_again / repeated
        )
        return mixed

    cold = np.where(kind.blocks <= running, 1 - held[traffic.buffers], first_past_l2)
    delays = card.clock * (
        card.l2_latency * share(first_past_l1, again_past_l1)
        + (card.memory_latency - card.l2_latency) * share(cold, again_past_l2)
    )
    chain = chain_of(
        sample, kind, dict(zip(traffic.sites[is_load].tolist(), delays[is_load].tolist()))
    )
    port = first * first_past_l1 + again_past_l1
    slots = kind.slots
    spills = slots.issue * launch.spill_bytes / 2 / sample.flow.end
    issue = max(slots.issue + spills, slots.logic, slots.special, slots.double) / card.schedulers
    l1_cycles = (
        kind.wavefronts + spills + np.maximum(traffic.lines, traffic.used_bytes / LINE_BYTES).sum()
    )
    # The last warp of a round waits for the others' loads.
    burst = (port[is_load].sum() / card.port_rate) / max(1, chain.rounds)
    return _Block(
        float((first * first_past_l2 + again_past_l2).sum()),
        float(port.sum()),
        float(l1_cycles),
        issue,
        chain.cycles / card.clock + burst,
    )


def _peers(sample: Sample, kind: Kind, by_buffer: Value) -> Value:
    """For each access, how many blocks run that instruction, and so share its buffer out."""
    return sum(x.blocks * np.isin(kind.traffic.sites, x.traffic.sites) for x in sample.kinds)
