"""Address spaces. No byte is touched until the access of every active lane has been checked.

Global, constant and kernel parameter addresses are the host's own, so kernels work on arrays in
place. A local or shared address is an offset into the row of a thread or a block, and its generic
form lies in a window that no host address reaches.

Spaces move opaque items of the access's width: one for each lane, or a single one for all.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from fuser.sim.access import Access, Footprint
from fuser.sim.lanes import Lanes
from fuser.sim.memory import WINDOWS, Counts, Range, Traffic
from fuser.sim.syntax import ALIGNMENT, Layout, round_up
from fuser.sim.types import POISON, Value

_WINDOW_BYTES = 1 << 32


class Space(Protocol):
    def load(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> Value: ...

    def store(self, addresses: Value, lanes: Lanes, items: Value) -> None: ...


class HostSpace:
    """Ranges of host memory, which all threads share."""

    def __init__(self, name: str, ranges: Sequence[Range], counts: Counts) -> None:
        self.name = name
        self.ranges = ranges
        self.counts = counts

    def load(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> Value:
        access = Access(self.name, lanes.pick(addresses), lanes, footprint, is_store=False)
        self._record(access, access.check(self.ranges))
        return lanes.spread(access.host_items().take(access.positions(access.low)))

    def store(self, addresses: Value, lanes: Lanes, items: Value) -> None:
        access = Access(self.name, lanes.pick(addresses), lanes, Footprint.of(items), is_store=True)
        self._record(access, access.check(self.ranges))
        positions, items = access.positions(access.low), lanes.pick(items)
        access.host_items()[positions] = items[-len(positions) :]  # at one address, the last wins

    def _record(self, access: Access, hits: list[tuple[Range, Value]]) -> None:
        def add(traffic: Traffic, masks: list[Value]) -> None:
            if count := access.lanes_among(masks):
                (traffic.stores if access.is_store else traffic.loads)[access.width] += count

        by_name: dict[str, list[Value]] = {}
        for each, inside in hits:
            if each.counted:
                by_name.setdefault(each.name, []).append(inside)
        for name, masks in by_name.items():
            add(self.counts.ranges[name], masks)
        if by_name:
            add(self.counts.total, [mask for masks in by_name.values() for mask in masks])


class Rows:
    """A space of which each group of `sharers` consecutive lanes has its own copy."""

    def __init__(self, name: str, count: int, sharers: int) -> None:
        self.name = name
        self.sharers = sharers
        self.rows = np.empty((count, 0), np.uint8)
        self.ranges: list[Range] = []
        self.top = 0

    def push(self, frame: Layout) -> int:
        """Make room for a frame, and return its address."""
        base, self.top = self.top, self.top + round_up(frame.size, ALIGNMENT)
        if (missing := self.top - self.rows.shape[1]) > 0:
            self.rows = np.hstack([self.rows, np.full((len(self.rows), missing), POISON, np.uint8)])
        self.ranges += [Range.of(variable, base) for variable in frame.variables]
        return base

    def pop(self, base: int) -> None:
        self.top = base
        self.ranges = [each for each in self.ranges if each.start < base]

    def copy(self, source: int, destination: int, size: int, lanes: Lanes) -> None:
        chosen = lanes.indices
        self.rows[chosen, destination : destination + size] = self.rows[
            chosen, source : source + size
        ]

    def load(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> Value:
        access = Access(self.name, lanes.pick(addresses), lanes, footprint, is_store=False)
        access.check(self.ranges)
        items = self.rows.view(f"V{access.width}")
        return lanes.spread(items[lanes.indices // self.sharers, access.positions(0)])

    def store(self, addresses: Value, lanes: Lanes, items: Value) -> None:
        access = Access(self.name, lanes.pick(addresses), lanes, Footprint.of(items), is_store=True)
        access.check(self.ranges)
        owners = lanes.indices // self.sharers
        self.rows.view(items.dtype)[owners, access.positions(0)] = lanes.pick(items)


class GenericSpace:
    """Sends each lane to the space that its address lies in."""

    def __init__(self, host: HostSpace, windowed: Sequence[Rows]) -> None:
        self.host = host
        self.windowed = windowed

    def load(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> Value:
        items = np.zeros(len(lanes.mask), f"V{footprint.width}")
        for space, offsets, chosen in self._route(addresses, lanes):
            items[chosen.indices] = chosen.pick(space.load(offsets, chosen, footprint))
        return items

    def store(self, addresses: Value, lanes: Lanes, items: Value) -> None:
        for space, offsets, chosen in self._route(addresses, lanes):
            space.store(offsets, chosen, items)

    def _route(self, addresses: Value, lanes: Lanes) -> Iterable[tuple[Space, Value, Lanes]]:
        for space in self.windowed:
            offsets = addresses - WINDOWS[space.name]
            inside = offsets < _WINDOW_BYTES
            if chosen := lanes.where(inside):
                yield space, offsets, chosen
                lanes = lanes.where(~inside)
        if lanes:
            yield self.host, addresses, lanes
