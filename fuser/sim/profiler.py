"""The counts that take whole warps to tell: sectors, bank conflicts and warp instructions.

A request is one load or store by the active lanes of one warp. Global memory serves it in
sectors of 32 bytes. Shared memory has 32 banks of 4-byte words, and serves it in wavefronts: each
takes one word from each bank, for any number of lanes. A wavefront carries 128 bytes of lanes'
data, so an 8-byte access goes by half warps and a 16-byte one by quarters, which do not conflict
with each other. A load whose lanes share addresses in pairs goes in groups of twice that size.

Caches are not modelled, and the instructions are those of the PTX, before ptxas has seen them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from fuser.sim.counts import SECTOR_BYTES, Counts, Sectors, Traffic, Warps
from fuser.sim.lanes import WARP_SIZE, Lanes
from fuser.sim.memory.access import Access
from fuser.sim.ptx.types import Value

_BANKS, _WORD_BYTES = 32, 4
_MOST_PENDING = 64  # accesses that are kept apart before their sectors are merged


@dataclass
class _Touched:
    """The sectors reached so far, each with a bit for every byte that was used."""

    result: Sectors
    sectors: list[Value] = field(default_factory=list)
    bits: list[Value] = field(default_factory=list)

    def add(self, sectors: Value, bits: Value) -> None:
        self.sectors.append(sectors)
        self.bits.append(bits)
        if len(self.sectors) > _MOST_PENDING:
            self.merge()

    def merge(self) -> None:
        sectors, bits = np.concatenate(self.sectors), np.concatenate(self.bits)
        order = np.argsort(sectors, kind="stable")
        distinct, starts = np.unique(sectors[order], return_index=True)
        bits = np.bitwise_or.reduceat(bits[order], starts)
        self.sectors, self.bits = [distinct], [bits]
        self.result.distinct = len(distinct)
        self.result.distinct_bytes = int(np.count_nonzero(np.unpackbits(bits.view(np.uint8))))


class Profiler:
    """Adds to the Counts of one launch, whose blocks have this many threads."""

    def __init__(self, counts: Counts, threads: int) -> None:
        self.warps = counts.warps = Warps()
        self._threads = threads
        self._touched: dict[int, _Touched] = {}  # by the id of its result

    def execute(self, instructions: int, lanes: Lanes) -> None:
        warps = self._slots(lanes) // WARP_SIZE
        self.warps.instructions += instructions * (1 + int(np.count_nonzero(np.diff(warps))))

    def global_access(self, traffic: Traffic, access: Access) -> None:
        result = traffic.sectors_written if access.footprint.is_store else traffic.sectors_read
        touched = self._touched.setdefault(id(result), _Touched(result))
        warps, addresses = self._slots(access.lanes) // WARP_SIZE, _addresses(access)
        for start in range(0, access.width, SECTOR_BYTES):
            used = [at - start for at in access.footprint.used if 0 <= at - start < SECTOR_BYTES]
            sectors, within = np.divmod(addresses + start, SECTOR_BYTES)
            result.requested += len(_distinct_pairs(warps, sectors)[0])
            touched.add(sectors, sum(1 << at for at in used) << within)

    def shared_access(self, access: Access) -> None:
        slots, is_store = self._slots(access.lanes), access.footprint.is_store
        passes, least = wavefronts(slots, _addresses(access), access.width, is_store)
        self.warps.shared_wavefronts += passes
        self.warps.bank_conflicts += passes - least

    def finish(self) -> None:
        for touched in self._touched.values():
            touched.merge()

    def _slots(self, lanes: Lanes) -> Value:
        """Lanes renumbered so that each block begins a warp."""
        slots: Value = lanes.indices + lanes.indices // self._threads * (-self._threads % WARP_SIZE)
        return slots


def wavefronts(slots: Value, addresses: Value, width: int, is_store: bool) -> tuple[int, int]:
    """Those of a shared access by the lanes `slots`, and how few distinct banks would take."""
    words, words_each = addresses // _WORD_BYTES, max(1, width // _WORD_BYTES)
    size: Value = np.array(WARP_SIZE // words_each)
    if words_each > 1 and not is_store:
        size = size << _shares_in_pairs(slots, words)[slots // WARP_SIZE]
    # Aligned accesses overlap in all their banks or in none, so first words tell it all.
    groups, words = _distinct_pairs(slots // size * size, words)
    cells, depths = np.unique(groups * _BANKS + words % _BANKS, return_counts=True)
    _, starts = np.unique(cells // _BANKS, return_index=True)
    return int(np.maximum.reduceat(depths, starts).sum()), len(starts)


def _addresses(access: Access) -> Value:
    return np.broadcast_to(access.offsets(0), access.lanes.count)


def _distinct_pairs(groups: Value, values: Value) -> tuple[Value, Value]:
    low = values.min()
    span = values.max() + 1 - low
    groups, values = np.divmod(np.unique(groups * span + (values - low)), span)
    return groups, values + low


def _shares_in_pairs(slots: Value, words: Value) -> Value:
    """For each warp, whether all active lanes i and i ^ 1 agree, or else all i and i ^ 2."""
    table = np.full((slots[-1] // WARP_SIZE + 1, WARP_SIZE), -1)
    table.flat[slots] = words
    partners = (table[:, np.arange(WARP_SIZE) ^ distance] for distance in (1, 2))
    agree = [((table == x) | (table < 0) | (x < 0)).all(axis=1) for x in partners]
    shares: Value = agree[0] | agree[1]
    return shares
