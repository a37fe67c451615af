"""Address spaces. No byte is touched until the access of every active lane has been checked.

An access is legal if it is aligned to its own width and lies wholly within one range, which for
a store must be writable. Global, constant and kernel parameter addresses are the host's own, so
kernels work on arrays in place. A local address is an offset into the thread's stack, and its
generic form lies in a window that no host address reaches.

Spaces move opaque items of `width` bytes: one for each lane, or a single one for all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple, NoReturn, Protocol

import numpy as np

from fuser.sim.faults import Fault, SimulatorError
from fuser.sim.lanes import Lanes
from fuser.sim.syntax import ALIGNMENT, Layout, Variable, round_up
from fuser.sim.types import POISON, Value

LOCAL_WINDOW = 1 << 62
_WINDOW_BYTES = 1 << 32


@dataclass
class Traffic:
    """How many loads and stores the threads made, by width in bytes."""

    loads: Counter[int] = field(default_factory=Counter)
    stores: Counter[int] = field(default_factory=Counter)

    @property
    def bytes_loaded(self) -> int:
        return sum(width * count for width, count in self.loads.items())

    @property
    def bytes_stored(self) -> int:
        return sum(width * count for width, count in self.stores.items())


@dataclass
class Counts:
    """What a launch did, summed over its threads. These are counts and never timings.

    `ranges` has an entry for each name in the Memory. Where ranges overlap, an access counts
    towards each name that covers it, but only once towards `total`.
    """

    instructions: int = 0
    ranges: dict[str, Traffic] = field(default_factory=dict)
    total: Traffic = field(default_factory=Traffic)


class Range(NamedTuple):
    name: str
    start: int
    end: int
    writable: bool
    counted: bool = False

    @staticmethod
    def of(variable: Variable, base: int) -> Range:
        start = base + variable.offset
        writable = variable.space in ("global", "local")
        return Range(variable.name, start, start + variable.size, writable)


class Memory:
    """The host memory that kernels may touch. The caller keeps it alive."""

    def __init__(self) -> None:
        self.ranges: list[Range] = []

    def map(self, address: int, nbytes: int, name: str, writable: bool) -> None:
        """Allow access to `nbytes` at `address`. Ranges may overlap, repeat or be empty."""
        if nbytes < 0 or not 0 <= address <= LOCAL_WINDOW - nbytes or (nbytes and not address):
            raise SimulatorError(
                f"cannot map {name!r}, {nbytes} bytes at {address:#x}: give the lowest address "
                "and the size of memory that the host owns"
            )
        self.ranges.append(Range(name, address, address + nbytes, writable, counted=True))


class Footprint(NamedTuple):
    """The width of an access, and the offsets of the bytes that matter.

    NVRTC widens loads into aligned vectors whose spare elements nothing reads. Those may lie
    outside the array: they share a page with the rest, so they cannot fault.
    """

    width: int
    used: tuple[int, ...]

    @staticmethod
    def of(items: Value) -> Footprint:
        return Footprint(items.itemsize, tuple(range(items.itemsize)))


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
        access = _Access(self.name, lanes.pick(addresses), lanes, footprint, is_store=False)
        self._record(access, access.check(self.ranges))
        return lanes.spread(access.host_items().take(access.positions(access.low)))

    def store(self, addresses: Value, lanes: Lanes, items: Value) -> None:
        access = _Access(
            self.name, lanes.pick(addresses), lanes, Footprint.of(items), is_store=True
        )
        self._record(access, access.check(self.ranges))
        positions, items = access.positions(access.low), lanes.pick(items)
        access.host_items()[positions] = items[-len(positions) :]  # at one address, the last wins

    def _record(self, access: _Access, hits: list[tuple[Range, Value]]) -> None:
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


class Stack:
    """Local memory: a row for each lane, holding the frames of the calls in progress."""

    def __init__(self, size: int) -> None:
        self.rows = np.empty((size, 0), np.uint8)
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
        access = _Access("local", lanes.pick(addresses), lanes, footprint, is_store=False)
        access.check(self.ranges)
        items = self.rows.view(f"V{access.width}")
        return lanes.spread(items[lanes.indices, access.positions(0)])

    def store(self, addresses: Value, lanes: Lanes, items: Value) -> None:
        access = _Access("local", lanes.pick(addresses), lanes, Footprint.of(items), is_store=True)
        access.check(self.ranges)
        self.rows.view(items.dtype)[lanes.indices, access.positions(0)] = lanes.pick(items)


class GenericSpace:
    """Sends each lane to the space that its address lies in."""

    def __init__(self, host: HostSpace, stack: Stack) -> None:
        self.host = host
        self.stack = stack

    def load(self, addresses: Value, lanes: Lanes, footprint: Footprint) -> Value:
        items = np.zeros(len(lanes.mask), f"V{footprint.width}")
        for space, offsets, chosen in self._route(addresses, lanes):
            items[chosen.indices] = chosen.pick(space.load(offsets, chosen, footprint))
        return items

    def store(self, addresses: Value, lanes: Lanes, items: Value) -> None:
        for space, offsets, chosen in self._route(addresses, lanes):
            space.store(offsets, chosen, items)

    def _route(self, addresses: Value, lanes: Lanes) -> Iterable[tuple[Space, Value, Lanes]]:
        offsets = addresses - LOCAL_WINDOW
        is_local = offsets < _WINDOW_BYTES
        if local := lanes.where(is_local):
            yield self.stack, offsets, local
        if others := lanes.where(~is_local):
            yield self.host, addresses, others


_EVERY_LANE = np.ones(1, bool)


class _Access:
    """One load or store by a set of lanes, whose addresses have been picked."""

    def __init__(
        self, space: str, addresses: Value, lanes: Lanes, footprint: Footprint, is_store: bool
    ) -> None:
        self.space = space
        self.addresses = addresses
        self.lanes = lanes
        self.width, self.used = footprint
        self.is_store = is_store
        self.low = int(addresses.min())
        self.high = int(addresses.max()) + self.width

    def check(self, ranges: Sequence[Range]) -> list[tuple[Range, Value]]:
        """Raise a Fault, or return the ranges reached, each with a mask of the addresses in it."""
        if int(np.bitwise_or.reduce(self.addresses)) % self.width:
            self._fault(self.addresses % self.width != 0, "is misaligned", ranges)
        hits = [
            (each, self._inside(each))
            for each in ranges
            if each.start < self.high and self.low < each.end
        ]
        if not (mapped := _union(inside for _, inside in hits)).all():
            self._fault(~mapped, "is out of bounds", ranges)
        if self.is_store:
            writable = _union(inside for each, inside in hits if each.writable)
            if not writable.all():
                self._fault(~writable, "is to read-only memory", ranges)
        return hits

    def lanes_among(self, masks: list[Value]) -> int:
        union = _union(masks)
        return int(np.count_nonzero(union)) * (self.lanes.count if len(union) == 1 else 1)

    def positions(self, origin: int) -> Value:
        """Each address as an index into an array of items that starts at `origin`."""
        offsets: Value = self.addresses - origin
        return (offsets >> self.width.bit_length() - 1).view(np.int64)

    def host_items(self) -> Value:
        """The host's memory from the lowest item to the highest. It may span unmapped gaps."""
        interface = {
            "version": 3,
            "data": (self.low, False),
            "shape": ((self.high - self.low) // self.width,),
            "typestr": f"|V{self.width}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def _inside(self, each: Range) -> Value:
        if each.start <= self.low and self.high <= each.end:
            return _EVERY_LANE
        lowest, highest = each.start - self.used[0], each.end - 1 - self.used[-1]
        return (self.addresses >= lowest) & (self.addresses <= highest)

    def _fault(self, guilty: Value, reason: str, ranges: Sequence[Range]) -> NoReturn:
        first = int(guilty.argmax())
        address = int(self.addresses[first])
        kind = "store" if self.is_store else "load"
        text = f"a {self.space} {kind} of {self.width} bytes at {address:#x} {reason}"
        if ranges:
            near = min(ranges, key=lambda each: max(each.start - address, address + 1 - each.end))
            text += (
                f": the nearest range is {near.name!r}, of {near.end - near.start} bytes at "
                f"{near.start:#x}, and this is offset {address - near.start}"
            )
        raise Fault(int(self.lanes.indices[first]), text)


def _union(masks: Iterable[Value]) -> Value:
    union = ~_EVERY_LANE
    for mask in masks:
        if mask is _EVERY_LANE:
            return mask
        union = union | mask
    return union


def allocate(size: int) -> Value:
    """Zeroed host bytes, aligned for any variable."""
    padded = np.zeros(size + ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % ALIGNMENT :]
