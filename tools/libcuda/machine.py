"""The machine that the stand-in pretends to be. Limits are from the CUDA programming guide."""

from __future__ import annotations

from dataclasses import dataclass

MAX_GRID = (2**31 - 1, 65_535, 65_535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
REGISTERS = 65_536
STATIC_SHARED_BYTES = 48 << 10
# By capability: each processor's threads, blocks and KiB of shared memory. Others are as (9, 0).
_PROCESSORS = {
    (7, 5): (1024, 16, 64),
    (8, 0): (2048, 32, 164),
    (8, 6): (1536, 16, 100),
    (8, 9): (1536, 24, 100),
    (9, 0): (2048, 32, 228),
}


@dataclass(frozen=True)
class Machine:
    gpus: int = 2
    capability: tuple[int, int] = (9, 0)
    driver_version: tuple[int, int] = (13, 0)  # the newest CUDA that it supports
    memory_bytes: int = 4 << 30  # of each GPU
    processors: int = 132
    l2_bytes: int = 50 << 20
    pools: bool = True  # whether it has stream-ordered allocation
    seed: int = 0  # of the order in which independent work runs

    def attributes(self) -> dict[str, int]:
        """By their names in cuda.h. Any other is 0."""
        threads, blocks, shared = _PROCESSORS.get(self.capability, _PROCESSORS[9, 0])
        reserved = 1 if self.capability >= (8, 0) else 0
        return {
            **{f"MAX_GRID_DIM_{axis}": most for axis, most in zip("XYZ", MAX_GRID)},
            **{f"MAX_BLOCK_DIM_{axis}": most for axis, most in zip("XYZ", MAX_BLOCK)},
            "MAX_THREADS_PER_BLOCK": MAX_THREADS,
            "MAX_THREADS_PER_MULTIPROCESSOR": threads,
            "MAX_BLOCKS_PER_MULTIPROCESSOR": blocks,
            "MAX_REGISTERS_PER_BLOCK": REGISTERS,
            "MAX_REGISTERS_PER_MULTIPROCESSOR": REGISTERS,
            "MAX_SHARED_MEMORY_PER_BLOCK": STATIC_SHARED_BYTES,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": (shared - reserved) << 10,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": shared << 10,
            "MULTIPROCESSOR_COUNT": self.processors,
            "L2_CACHE_SIZE": self.l2_bytes,
            "COMPUTE_CAPABILITY_MAJOR": self.capability[0],
            "COMPUTE_CAPABILITY_MINOR": self.capability[1],
            "MEMORY_POOLS_SUPPORTED": int(self.pools),
            "WARP_SIZE": 32,
            "CAN_MAP_HOST_MEMORY": 1,
            "UNIFIED_ADDRESSING": 1,
            "CONCURRENT_KERNELS": 1,
        }
