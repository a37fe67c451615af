"""One block's accesses to global memory: what each asks for, and how long ago it was last used.

The trips that a trace leapt over are filled in, with addresses that go on by equal steps. The *age*
of a sector is how many bytes of other sectors the block has reached since it last reached that one.
Whether a cache still holds it then depends on the card, and on how many blocks share the cache.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fuser.sim.counts import SECTOR_BYTES
from fuser.sim.lanes import WARP_SIZE
from fuser.sim.ptx.types import Value
from fuser.sim.timing.flow import Flow
from fuser.sim.timing.launches import BUFFER_BITS, Launch
from fuser.sim.timing.trace import Event, Leap, Touch, Visit

LINE_BYTES = 128
AGES = np.append(2 ** np.arange(10, 31, 0.5), np.inf)  # in bytes; the last is for a first use
_MOST_SECTORS = 1 << 16  # that one leap fills in; past that, each stands for several
_RECENT = 1 << 10  # sectors, within which a repeat does not make the others older


@dataclass(frozen=True)
class Traffic:
    """Each array has a row for each load or store instruction that the block runs."""

    sites: Value  # their positions
    buffers: Value
    is_store: Value
    is_gather: Value  # whether data decides its address
    requests: Value  # by warps
    lines: Value  # summed over the requests
    used_bytes: Value
    sectors: Value  # summed over the requests, with a column for each of `AGES`
    first_uses: Value  # the share of its runs that reach a sector for the first time


def traffic_of(
    flow: Flow, launch: Launch, trace: list[Event], counts: Value, block: int
) -> Traffic:
    """`counts` has the repeats of each event by this block."""
    found = [
        (index, touch)
        for index, event in enumerate(trace)
        if isinstance(event, Visit)
        for touch in event.touches
        if flow.ops[touch.at].space == "global" and touch.mask[block].any()
    ]
    events, touches = np.array([x for x, _ in found], int), [x for _, x in found]
    sites, site_of = np.unique(np.array([x.at for x in touches], int), return_inverse=True)
    shape = len(touches), launch.warps, WARP_SIZE
    masks = np.array([x.mask[block] for x in touches], bool).reshape(shape)
    addresses = np.array([x.addresses[block] for x in touches], np.int64).reshape(shape)
    addresses = np.sort(np.where(masks, addresses, -1), axis=2)
    highest = addresses.max(axis=(1, 2), initial=0)
    buffers = np.zeros(len(sites), int)
    buffers[site_of] = np.clip(
        ((highest + (1 << BUFFER_BITS - 1)) >> BUFFER_BITS) - 1, 0, len(launch.buffers) - 1
    )
    ops = [flow.ops[at] for at in sites]
    is_store = np.array([op.name == "st" for op in ops], bool)
    is_gather = np.array([is_gathered(flow, at) for at in sites], bool)

    def total(each: Value) -> Value:
        return np.bincount(site_of, each * counts[events], len(sites))

    def starts(unit: int) -> Value:
        starting: Value = np.diff(addresses // unit, axis=2, prepend=-1) != 0
        return starting

    fresh = starts(SECTOR_BYTES)
    owners, reached = np.nonzero(fresh)[0], addresses[fresh]
    stream = _fill_in(trace, block, events, touches, highest, owners, reached)
    reached, owners, runs, weights = stream
    # No two runs of a gather are taken to meet.
    reached = reached + is_gather[site_of[owners]] * (runs % 4093 << 30)
    ages = _ages(reached // SECTOR_BYTES, weights)
    cells = site_of[owners] * len(AGES) + ages
    sectors = np.bincount(cells, weights, len(sites) * len(AGES)).reshape(-1, len(AGES))
    heads = np.flatnonzero(np.diff(runs, prepend=-1))
    is_first = np.maximum.reduceat(ages, heads) == len(AGES) - 1 if len(heads) else heads
    by_site = site_of[owners[heads]]
    firsts = np.bincount(by_site, weights[heads] * is_first, len(sites))
    return Traffic(
        sites,
        buffers,
        is_store,
        is_gather,
        requests=total(masks.any(axis=2).sum(axis=1)),
        lines=total(starts(LINE_BYTES).sum(axis=(1, 2))),
        used_bytes=total(starts(1).sum(axis=(1, 2))) * [op.width for op in ops],
        sectors=sectors,
        first_uses=firsts / np.bincount(by_site, weights[heads], len(sites)),
    )


def is_gathered(flow: Flow, at: int) -> bool:
    return any(x in flow.from_data for each in flow.places(at) for x in flow.definitions[each])


def _fill_in(
    trace: list[Event],
    block: int,
    events: Value,
    touches: list[Touch],
    highest: Value,
    owners: Value,
    reached: Value,
) -> tuple[Value, Value, Value, Value]:
    """Each sector in order: an address in it, its touch, its run of that touch, and its weight."""
    runs, weights, times = owners.copy(), np.ones(len(owners)), events[owners]
    for at, leap in enumerate(trace):
        if not isinstance(leap, Leap) or not (trips := int(leap.trips[block])):
            continue
        low, high = np.searchsorted(times, [leap.last, at])
        if low == high:
            continue
        before, last, end = np.searchsorted(events, [leap.before, leap.last, at])
        earlier = {touches[x].at: highest[x] for x in range(before, last)}
        later = {touches[x].at: highest[x] for x in range(last, end)}
        steps = np.zeros(len(touches), np.int64)
        for x in range(last, end):
            steps[x] = later[touches[x].at] - earlier.get(touches[x].at, later[touches[x].at])
        kept = min(trips, max(1, _MOST_SECTORS // (high - low)))
        part, ahead = slice(low, high), np.arange(1, kept + 1)[:, None]
        added = (
            reached[part] + ahead * steps[owners[part]],
            np.tile(owners[part], kept),
            runs[part] + ahead * (runs.max() + 1) % (1 << 40),
            np.tile(weights[part] * trips / kept, kept),
            np.full(kept * (high - low), at),
        )
        reached, owners, runs, weights, times = (
            np.concatenate([old[:high], new.ravel(), old[high:]])
            for old, new in zip((reached, owners, runs, weights, times), added)
        )
    return reached, owners, runs, weights


def _ages(sectors: Value, weights: Value) -> Value:
    """For each, its place in `AGES`."""
    order = np.argsort(sectors, kind="stable")
    again = np.flatnonzero(np.diff(sectors[order]) == 0)
    later, earlier = order[again + 1], order[again]
    is_new = np.ones(len(sectors), bool)
    is_new[later] = later - earlier > _RECENT
    clock = np.cumsum(weights * is_new) * SECTOR_BYTES
    places = np.full(len(sectors), len(AGES) - 1)
    places[later] = np.searchsorted(AGES[:-2], clock[later] - clock[earlier])
    return places
