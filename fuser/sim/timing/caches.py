"""Which of a block's sectors come from beyond the L1, and which from beyond the L2.

A cache is taken to hold a sector until about its own size in other sectors has passed through. A
block may find one there because it used it itself, because another block of the launch did, or
because an earlier launch did.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fuser.sim.counts import SECTOR_BYTES
from fuser.sim.ptx.types import Value
from fuser.sim.timing.card import Card
from fuser.sim.timing.launches import Launch
from fuser.sim.timing.sampling import Course, Kind, Sample
from fuser.sim.timing.traffic import AGES, Traffic

_STEEPNESS = 10  # of the fall from hits to misses: replacement is not quite by age
_REREAD = 0.55  # a buffer of which blocks have less to themselves is read twice or more


class Misses(NamedTuple):
    """For each access of a kind's traffic. Stores always pass the L1."""

    past_l1: Value  # in bytes
    past_l2: Value
    waits_for_l2: Value  # the share of its runs that wait for the L2 or longer
    waits_for_memory: Value


def held_in_l2(launches: Sequence[Launch], card: Card, input_sets: int) -> list[Value]:
    """For each buffer of each launch, the share that the L2 holds from its last use."""
    sizes = {x.key: x.nbytes for launch in launches for x in launch.buffers}
    written = {x.key for launch in launches for x in launch.buffers if x.written}
    rotation = sum(size * (1 if key in written else input_sets) for key, size in sizes.items())
    last: dict[Hashable, int] = {}

    def age(key: Hashable, now: int) -> int:
        if key not in last:
            return rotation
        # What a kernel writes outlasts what it reads: it is mostly written later.
        since = launches[last[key] + (key in written) : now]
        return sum(sizes[x] for x in {key, *(y.key for each in since for y in each.buffers)})

    held = []
    for at, launch in enumerate(launches):
        held.append(_held(np.array([age(x.key, at) for x in launch.buffers]), card.l2_bytes))
        last |= {x.key: at for x in launch.buffers}
    return held


def misses_of(sample: Sample, kind: Kind, held: Value, card: Card) -> Misses:
    """`held` is what `held_in_l2` gave for this launch."""
    launch, traffic = sample.launch, kind.traffic
    together, running = card.together(launch), min(launch.blocks, card.places(launch))
    l1_bytes = card.l1_bytes - together * launch.shared_bytes
    asked = traffic.sectors * SECTOR_BYTES
    first, again, ages = asked[:, -1], asked[:, :-1], AGES[:-1]
    sizes = np.array([x.nbytes for x in launch.buffers], float)[traffic.buffers]
    cold = 1 - held[traffic.buffers]

    # If all blocks together reach more than a buffer has, they share its sectors.
    own = _reach(traffic, traffic) + 1
    everyone = sum(x.blocks * _reach(traffic, x.traffic) for x in sample.kinds) + 1
    unshared = np.minimum(1, sizes / everyone)
    # That spares no memory where the grid comes back to a sector after more than the L2 holds.
    courses = [sample.courses.get(x, Course()) for x in traffic.buffers.tolist()]
    novel, way_back = np.reshape(courses, (-1, len(Course._fields))).T
    apart = np.where(unshared < _REREAD, novel * (1 - _held(way_back, card.l2_bytes)), 0)
    unshared = np.maximum(unshared, apart)
    neighbours = -(-kind.blocks // card.processors)
    in_l1 = _held(sizes, l1_bytes) * np.maximum(0, 1 - sizes / (own * neighbours))

    first_l1, first_l2 = np.where(traffic.is_store, 1, 1 - in_l1), unshared * cold
    again_l1 = again @ (1 - _held(ages * together, l1_bytes))
    again_l1 = np.where(traffic.is_store, again.sum(axis=1), again_l1)
    again_l2 = again @ (1 - _held(ages * running, card.own_l2_bytes)) * unshared
    per_byte = (1 - traffic.first_uses) / np.maximum(again.sum(axis=1), 1)
    return Misses(
        first * first_l1 + again_l1,
        first * first_l2 + again_l2,
        traffic.first_uses * first_l1 + per_byte * again_l1,
        # Blocks that run at once all wait for a sector that one of them fetches.
        traffic.first_uses * (cold if kind.blocks <= running else first_l2) + per_byte * again_l2,
    )


def _reach(traffic: Traffic, other: Traffic) -> Value:
    """For each access, the distinct bytes of its buffer that a block of the `other` kind moves the
    same way. Blocks that do not run that access are in another nest, and count for none.
    """
    ways, others = (2 * x.buffers + x.is_store for x in (traffic, other))
    sectors = np.bincount(others, other.sectors[:, -1], ways.max(initial=0) + 1)[ways]
    reach: Value = sectors * SECTOR_BYTES * np.isin(traffic.sites, other.sites)
    return reach


def _held(ages: Value, capacity: float) -> Value:
    share: Value = 1 / (1 + (ages / capacity) ** _STEEPNESS)
    return share
