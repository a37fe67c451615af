"""What an estimate is given."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from fuser.sim.lanes import WARP_SIZE
from fuser.sim.ptx.state import Dim3

BUFFER_BITS = 44  # buffers are given addresses that lie this many bits apart


class Buffer(NamedTuple):
    key: Hashable  # equal in all launches that are given this memory
    nbytes: int  # from its lowest element to its highest
    written: bool


@dataclass(frozen=True)
class Launch:
    """The kernel's parameters are the addresses of `buffers`, and then `scalars`."""

    ptx: str = field(repr=False)
    name: str
    grid: Dim3
    block: Dim3
    buffers: tuple[Buffer, ...]
    scalars: tuple[bytes, ...]
    registers: int  # of a thread, as ptxas allotted them
    spill_bytes: int
    shared_bytes: int
    resident: int  # how many of its blocks fit on a multiprocessor
    stream: int = 0

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def warps(self) -> int:
        return -(-self.threads // WARP_SIZE)

    @property
    def arguments(self) -> list[bytes]:
        addresses = ((at + 1) << BUFFER_BITS for at in range(len(self.buffers)))
        return [*(address.to_bytes(8, "little") for address in addresses), *self.scalars]
