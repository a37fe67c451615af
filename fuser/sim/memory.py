"""What a launch is given and what it returns: ranges of memory, and counts of their traffic."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fuser.sim.faults import SimulatorError
from fuser.sim.syntax import ALIGNMENT, Variable
from fuser.sim.types import Value

# Where the generic addresses of these spaces begin. No host address reaches so high.
WINDOWS = {"local": 1 << 62, "shared": 1 << 63}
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


class Range(NamedTuple):
    name: str
    start: int
    end: int
    writable: bool
    counted: bool = False
    written: Value | None = None  # a flag for each byte, unless all are written

    @staticmethod
    def of(variable: Variable, base: int) -> Range:
        start = base + variable.offset
        writable = variable.space in ("global", "local", "shared")
        return Range(variable.name, start, start + variable.size, writable)


class Memory:
    """The host memory that kernels may touch. The caller keeps it alive."""

    def __init__(self) -> None:
        self.ranges: list[Range] = []

    def map(
        self, address: int, nbytes: int, name: str, writable: bool, written: Value | None = None
    ) -> None:
        """Allow access to `nbytes` at `address`. Ranges may overlap, repeat or be empty.

        `written` is for memory that may not hold values yet: a Bool for each byte, which stores
        set and loads require. Pass the same array to later launches to carry that on.
        """
        if nbytes < 0 or not 0 <= address <= WINDOWS["local"] - nbytes or (nbytes and not address):
            raise SimulatorError(
                f"cannot map {name!r}, {nbytes} bytes at {address:#x}: give the lowest address "
                "and the size of memory that the host owns"
            )
        if written is not None and (written.dtype != bool or written.shape != (nbytes,)):
            raise SimulatorError(
                f"cannot map {name!r}: `written` must be an array of {nbytes} Bools"
            )
        self.ranges.append(Range(name, address, address + nbytes, writable, True, written))


def allocate(size: int) -> Value:
    """Zeroed host bytes, aligned for any variable."""
    padded = np.zeros(size + ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % ALIGNMENT :]
