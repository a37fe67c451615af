"""What a launch returns: counts of its instructions and of its traffic."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

SECTOR_BYTES = 32


@dataclass
class Sectors:
    """The 32-byte sectors of global memory that loads, or stores, reached."""

    requested: int = 0  # each warp's load or store counts all that it reaches
    distinct: int = 0
    distinct_bytes: int = 0

    @property
    def least(self) -> int:
        """How few could hold the bytes that were used."""
        return -(-self.distinct_bytes // SECTOR_BYTES)


@dataclass
class Warps:
    """What a launch did, summed over its warps."""

    instructions: int = 0
    shared_wavefronts: int = 0  # passes through the banks of shared memory
    bank_conflicts: int = 0  # those of them that distinct banks would have saved


@dataclass
class Traffic:
    """How many loads and stores the threads made, by width in bytes.

    Only a profiled launch counts sectors.
    """

    loads: Counter[int] = field(default_factory=Counter)
    stores: Counter[int] = field(default_factory=Counter)
    sectors_read: Sectors = field(default_factory=Sectors)
    sectors_written: Sectors = field(default_factory=Sectors)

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
    warps: Warps | None = None  # of a profiled launch
