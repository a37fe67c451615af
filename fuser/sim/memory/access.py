"""One load or store by many lanes, and the rules that hold in every space.

An access is legal if it is aligned to its own width and the bytes that it uses lie within one
range. A store's range must be writable, and a load's bytes must have been written, unless
they are local and their value is ignored.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import NamedTuple, NoReturn

import numpy as np

from fuser.sim.faults import Fault
from fuser.sim.lanes import Lanes
from fuser.sim.memory.regions import Range
from fuser.sim.ptx.types import Value

WIDEST = 64  # bytes in one access: eight elements of eight
NEVER_WRITTEN = "is of memory that was never written"
_EVERY_LANE = np.ones(1, bool)


class Footprint(NamedTuple):
    """What the text of a load or store tells.

    NVRTC widens loads into aligned vectors whose spare elements nothing reads. Those may lie
    outside the array: they share a page with the rest, so they cannot fault.
    """

    is_store: bool
    width: int
    used: tuple[int, ...]  # the offsets of the bytes that matter
    grain: int  # `used` consists of aligned runs of this length
    site: int  # the instruction's number
    is_atomic: bool = False  # it is a load and then a store, with nothing between them
    is_coherent: bool = True  # or else `.nc`, which takes the memory for constant


class Access:
    """The access of `lanes` to a space that has these `ranges`."""

    def __init__(
        self,
        space: str,
        ranges: Sequence[Range],
        addresses: Value,
        lanes: Lanes,
        footprint: Footprint,
    ) -> None:
        self.space = space
        self.ranges = ranges
        self.addresses = lanes.pick(addresses)
        self.lanes = lanes
        self.footprint = footprint
        self.width = footprint.width
        self.low = int(self.addresses.min())
        self.high = int(self.addresses.max()) + self.width

    def check(self) -> list[tuple[Range, Value]]:
        """Raise a Fault, or return the ranges reached, each with a mask of the addresses in it."""
        if int(np.bitwise_or.reduce(self.addresses)) % self.width:
            self._fault(self.addresses % self.width != 0, "is misaligned")
        hits = [
            (each, self.inside(each.start, each.end))
            for each in self.ranges
            if self.overlaps(each.start, each.end)
        ]
        if not (mapped := _union(inside for _, inside in hits)).all():
            self._fault(~mapped, "is out of bounds")
        if self.footprint.is_store:
            writable = _union(inside for each, inside in hits if each.writable)
            if not writable.all():
                self._fault(~writable, "is to read-only memory")
        return hits

    def track(self, written: Value, offsets: Value) -> None:
        """Given a flag for each byte, set those of a store, or check those of a load."""
        first, last = self.footprint.used[0], self.footprint.used[-1]
        span = last + 1 - first
        windows: Value = np.ndarray((written.size + 1 - span,), f"V{span}", written, strides=(1,))
        starts = offsets + first if first else offsets
        if self.footprint.is_store:
            windows[starts] = np.void(b"\1" * span)
        elif not (flags := windows[starts].view(bool)).all():
            used = flags.reshape(-1, span)[:, np.array(self.footprint.used) - first]
            if not used.all():
                self._fault(~used.all(axis=1), NEVER_WRITTEN)

    def overlaps(self, start: int, end: int) -> bool:
        return start < self.high and self.low < end

    def inside(self, start: int, end: int) -> Value:
        if start <= self.low and self.high <= end:
            return _EVERY_LANE
        lowest, highest = start - self.footprint.used[0], end - 1 - self.footprint.used[-1]
        return (self.addresses >= lowest) & (self.addresses <= highest)

    def part(self, inside: Value) -> Access | None:
        """The access of those lanes whose addresses are marked, if there are any."""
        if inside is _EVERY_LANE:
            return self
        if not (lanes := self.lanes.where(self.lanes.spread(inside))):
            return None
        addresses = self.lanes.spread(self.addresses)
        return Access(self.space, self.ranges, addresses, lanes, self.footprint)

    def among(self, masks: list[Value]) -> Access | None:
        return self.part(_union(masks))

    def lanes_among(self, masks: list[Value]) -> int:
        union = _union(masks)
        return int(np.count_nonzero(union)) * (self.lanes.count if len(union) == 1 else 1)

    def offsets(self, origin: int) -> Value:
        return self.addresses.view(np.int64) - origin

    def positions(self, offsets: Value) -> Value:
        """Offsets in bytes as indices into an array of items."""
        return offsets >> self.width.bit_length() - 1

    def host_items(self) -> Value:
        """The host's memory from the lowest item to the highest. It may span unmapped gaps."""
        interface = {
            "version": 3,
            "data": (self.low, False),
            "shape": ((self.high - self.low) // self.width,),
            "typestr": f"|V{self.width}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def fetch(self) -> Value:
        """The items at these addresses of the host."""
        return self.host_items().take(self.positions(self.offsets(self.low)))

    def blame(self, culprit: int, reason: str) -> tuple[int, str]:
        """The lane that is `culprit` in order among these, and an account of what it did."""
        address = int(self.addresses[culprit % len(self.addresses)])
        kind = "store" if self.footprint.is_store else "load"
        kind = "atomic" if self.footprint.is_atomic else kind
        text = f"a {self.space} {kind} of {self.width} bytes at {address:#x} {reason}"
        if self.ranges:
            near = min(self.ranges, key=lambda x: max(x.start - address, address + 1 - x.end))
            text += (
                f": the nearest range is {near.name!r}, of {near.end - near.start} bytes at "
                f"{near.start:#x}, and this is offset {address - near.start}"
            )
        return int(self.lanes.indices[culprit]), text

    def _fault(self, guilty: Value, reason: str) -> NoReturn:
        raise Fault(*self.blame(int(guilty.argmax()), reason))


def _union(masks: Iterable[Value]) -> Value:
    union = ~_EVERY_LANE
    for mask in masks:
        if mask is _EVERY_LANE:
            return mask
        union = union | mask
    return union
