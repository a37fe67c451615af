"""One load or store by many lanes, and the rules that hold in every space.

An access is legal if it is aligned to its own width and the bytes that it uses lie within one
range, which for a store must be writable.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import NamedTuple, NoReturn

import numpy as np

from fuser.sim.faults import Fault
from fuser.sim.lanes import Lanes
from fuser.sim.memory import Range
from fuser.sim.types import Value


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


_EVERY_LANE = np.ones(1, bool)


class Access:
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
