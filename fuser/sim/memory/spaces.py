"""Address spaces. No byte is touched until the access of every active lane has been checked.

Global, constant and kernel parameter addresses are the host's own, so kernels work on arrays in
place. A local or shared address is an offset into the row of a thread or a block, and its generic
form lies in a window that no host address reaches.

Spaces move opaque items of the access's width: one for each lane, or a single one for all.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from fuser.sim.counts import Counts, Traffic
from fuser.sim.lanes import Lanes
from fuser.sim.memory.access import Access, Footprint
from fuser.sim.memory.dependence import Dependence
from fuser.sim.memory.races import Clock, Shadow
from fuser.sim.memory.regions import WINDOWS, Range
from fuser.sim.profiler import Profiler
from fuser.sim.ptx.syntax import ALIGNMENT, Layout, round_up
from fuser.sim.ptx.types import POISON, Value

_WINDOW_BYTES = 1 << 32


class Space(Protocol):
    def load(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> Value: ...

    def store(self, addresses: Value, lanes: Lanes, footprint: Footprint, items: Value) -> None: ...


class HostSpace:
    """Ranges of host memory, which all threads share."""

    def __init__(
        self,
        name: str,
        ranges: Sequence[Range],
        shadows: Sequence[Shadow],
        counts: Counts,
        profiler: Profiler | None,
        dependence: Dependence | None = None,
    ) -> None:
        self.name = name
        self.ranges = ranges
        self.shadows = shadows
        self.counts = counts
        self.profiler = profiler
        self.dependence = dependence

    def load(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> Value:
        access = Access(self.name, self.ranges, addresses, lanes, footprint)
        hits = access.check()
        for shadow, part in self._shadowed(access):
            shadow.load(part, part.offsets(shadow.start))
        self._record(access, hits)
        return lanes.spread(access.fetch())

    def store(self, addresses: Value, lanes: Lanes, footprint: Footprint, items: Value) -> None:
        access = Access(self.name, self.ranges, addresses, lanes, footprint)
        hits = access.check()
        for shadow, part in self._shadowed(access):
            shadow.store(part, part.offsets(shadow.start), part.lanes.pick(items), part.fetch)
        self._record(access, hits)
        positions = access.positions(access.offsets(access.low))
        access.host_items()[positions] = lanes.pick(items)[: len(positions)]  # duplicates agree

    def _shadowed(self, access: Access) -> Iterator[tuple[Shadow, Access]]:
        for shadow in self.shadows:
            edges = shadow.start, shadow.end
            if access.overlaps(*edges) and (part := access.part(access.inside(*edges))):
                yield shadow, part

    def _record(self, access: Access, hits: list[tuple[Range, Value]]) -> None:
        def add(traffic: Traffic, masks: list[Value]) -> None:
            if count := access.lanes_among(masks):
                by_width = traffic.stores if access.footprint.is_store else traffic.loads
                by_width[access.width] += count
            if self.profiler and (part := access.among(masks)):
                self.profiler.global_access(traffic, part)

        by_name: dict[str, list[Value]] = {}
        for each, inside in hits:
            if each.written is not None and (part := access.part(inside)):
                part.track(each.written, part.offsets(each.start))
            if each.counted:
                by_name.setdefault(each.name, []).append(inside)
        for name, masks in by_name.items():
            add(self.counts.ranges[name], masks)
        if given := [mask for masks in by_name.values() for mask in masks]:
            add(self.counts.total, given)
            if self.dependence and (part := access.among(given)):
                self.dependence.check(part)


class Rows:
    """A space of which each group of `sharers` consecutive lanes has its own copy."""

    def __init__(self, name: str, count: int, sharers: int) -> None:
        self.name = name
        self.sharers = sharers
        self.rows = np.empty((count, 0), np.uint8)
        self.written = np.empty((count, 0), bool)
        self.ranges: list[Range] = []
        self.shadow: Shadow | None = None

    def load(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> Value:
        access, offsets = self._locate(addresses, lanes, footprint)
        if self.shadow:
            self.shadow.load(access, offsets)
        access.track(self.written, offsets)
        return lanes.spread(self._items(access).take(access.positions(offsets)))

    def store(self, addresses: Value, lanes: Lanes, footprint: Footprint, items: Value) -> None:
        access, offsets = self._locate(addresses, lanes, footprint)
        slots, positions, items = self._items(access), access.positions(offsets), lanes.pick(items)
        if self.shadow:
            self.shadow.store(access, offsets, items, lambda: slots.take(positions))
        access.track(self.written, offsets)
        slots[positions] = items

    def _add(self, layout: Layout, base: int) -> int:
        """Place variables at `base` in every row, and return where they end."""
        end = base + round_up(layout.size, ALIGNMENT)
        if end > self.rows.shape[1]:
            extra = (len(self.rows), end - self.rows.shape[1])
            self.rows = np.hstack([self.rows, np.full(extra, POISON, np.uint8)])
            self.written = np.hstack([self.written, np.zeros(extra, bool)])
        self.ranges += [Range.of(variable, base) for variable in layout.variables]
        return end

    def _locate(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> tuple[Access, Value]:
        """A checked access, and each lane's offset from the start of the first row."""
        access = Access(self.name, self.ranges, addresses, lanes, footprint)
        access.check()
        return access, lanes.indices // self.sharers * self.rows.shape[1] + access.offsets(0)

    def _items(self, access: Access) -> Value:
        return self.rows.ravel().view(f"V{access.width}")


class SharedSpace(Rows):
    """Shared memory: a row for each block."""

    def __init__(
        self, layout: Layout, blocks: int, threads: int, clock: Clock, profiler: Profiler | None
    ) -> None:
        super().__init__("shared", blocks, sharers=threads)
        self.shadow = Shadow(0, blocks * self._add(layout, 0), clock)
        self.profiler = profiler

    def _locate(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> tuple[Access, Value]:
        access, offsets = super()._locate(addresses, lanes, footprint)
        if self.profiler:
            self.profiler.shared_access(access)
        return access, offsets


class Stack(Rows):
    """Local memory: a row for each lane, holding the frames of the calls in progress."""

    def __init__(self, lanes: int) -> None:
        super().__init__("local", lanes, sharers=1)
        self.top = 0
        # The last load with bytes that nothing wrote, and which those were in each of its lanes.
        self.unwritten: tuple[Access, Value] | None = None

    def load(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> Value:
        """Such a load is no fault yet: see `sim.undefined`."""
        access, offsets = self._locate(addresses, lanes, footprint)
        positions = access.positions(offsets)
        flags = self.written.ravel().view(f"V{access.width}").take(positions).view(bool)
        if not flags.all():
            self.unwritten = access, ~flags.reshape(-1, access.width)
        return lanes.spread(self._items(access).take(positions))

    def push(self, frame: Layout) -> int:
        """Make room for a frame, and return its address."""
        base, self.top = self.top, self._add(frame, self.top)
        return base

    def pop(self, base: int) -> None:
        self.written[:, base : self.top] = False
        self.top = base
        self.ranges = [each for each in self.ranges if each.start < base]

    def copy(self, source: int, destination: int, size: int, lanes: Lanes) -> None:
        """Pass a parameter. All of it counts as written, since a structure may have padding."""
        place = lanes.indices, slice(destination, destination + size)
        self.rows[place] = self.rows[lanes.indices, source : source + size]
        self.written[place] = True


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

    def store(self, addresses: Value, lanes: Lanes, footprint: Footprint, items: Value) -> None:
        for space, offsets, chosen in self._route(addresses, lanes):
            space.store(offsets, chosen, footprint, items)

    def _route(self, addresses: Value, lanes: Lanes) -> Iterable[tuple[Space, Value, Lanes]]:
        for space in self.windowed:
            offsets = addresses - WINDOWS[space.name]
            inside = offsets < _WINDOW_BYTES
            if chosen := lanes.where(inside):
                yield space, offsets, chosen
                lanes = lanes.where(~inside)
        if lanes:
            yield self.host, addresses, lanes
