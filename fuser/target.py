"""A machine as data. Schedules and lowering look at what it can do, never at what it is called.

What differs between machines is a field of `Target`. What they all have in common is a constant.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

WORD_BYTES = 4  # a Float or an Int32: narrower types mostly compute in one
DOT_TERMS = 4  # the products of bytes that one instruction adds into a word

# CPUs. Sizes are in bytes.
CACHE_LINE = 64
PAGE = 4096
SHUFFLE_BYTES = 16  # the part of a vector within which shuffles are cheap
STACK_BYTES = 256 << 10  # for a kernel's local arrays: half of a macOS thread's stack

# GPUs.
WARP = 32  # threads that run in step
MAX_CELLS = 64  # of shared memory that a thread folds with no loop; more would spill
MMA_THREADS = 4, 8  # of a warp, along the columns and the rows of a tensor core's results
ACCESS_BYTES = 16  # the widest load or store of one thread
SECTOR_BYTES = 32  # the unit in which global memory serves a warp
BANKS, BANK_BYTES = 32, 4  # of shared memory: each serves one word at a time
LINE_BYTES = BANKS * BANK_BYTES  # of the L1, which serves that much at once
SHARED_BYTES = 48 << 10  # of shared memory, which any GPU gives a block without being asked


@dataclass(frozen=True)
class Target:
    """What a compiler needs to know of a CPU or a GPU. The defaults are a server CPU's."""

    name: str  # the architecture, as LLVM or NVRTC spells it
    vector_bytes: int  # the widest dense access
    # SIMT machines run blocks of threads, whose arithmetic is scalar and whose dense accesses
    # must be aligned. The others run a block on one core, with vectors at any address.
    simt: bool = False
    processors: int = 1  # cores, or multiprocessors
    max_threads: int = 1  # in one block
    resident_threads: int = 1  # that a multiprocessor takes turns between
    resident_blocks: int = 1  # the most that those threads may belong to
    registers: int = 0  # of a multiprocessor, each of a word
    shared_bytes: int = SHARED_BYTES  # of one block
    resident_shared_bytes: int = SHARED_BYTES  # of all the blocks on a multiprocessor

    # A CPU's data caches, as far as one core can count on them. A GPU has one L2 for all.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 1 << 20
    l3_bytes: int = 32 << 20

    # What another kernel costs, in elements.
    parallel_work: int = 1 << 18  # that one processor gets through while the others are started
    negligible_work: int = 1 << 15  # that are quicker to compute again, if they are at hand

    vector_registers: int = 16
    register_bytes: int = 16  # what the CPU really has, whatever `vector_bytes` schedules for
    masked_bytes: int | None = None  # the narrowest element with masked loads and stores
    has_fma: bool = True  # and vector rounding, which came before it
    has_half_casts: bool = True  # between Half and Float
    has_extremes: bool = True  # a minimum and maximum that keep NaN, and order the zeros
    has_streaming_stores: bool = True  # that bypass the caches. Other cores do that unasked
    has_string_stores: bool = False  # that fill lines in the caches without reading them
    triple: str = ""
    features: str = ""
    dot: str = ""  # a CPU's best instruction for sums of products of bytes; "" if it has none
    has_amx: bool = False  # matrix units for half types, which only a library's products use
    dots_need_hints: bool = False  # a core's own prefetchers cannot feed even the lightest
    # The width of the vectors of Floats that have these instructions, or 0.
    scale_lanes: int = 0  # SCALE, PICK from a table, and extremes that order the zeros
    bfloat16_lanes: int = 0  # a cast to BFloat16
    shuffle_lanes: int = 0  # a cast from BFloat16, by shuffling bytes

    @property
    def cached_row_bytes(self) -> int:
        """The longest row that L2 holds beside the next row, its staged values and its result."""
        return self.l2_bytes // 4

    @property
    def busy_threads(self) -> int:
        """As many as use all of a GPU's bandwidth: a quarter of those that can be resident."""
        return self.processors * self.resident_threads // 4

    @property
    def row_registers(self) -> int:
        """The words of data that a thread of a GPU's largest block can keep: half its registers."""
        return self.registers // self.max_threads // 2

    @property
    def capability(self) -> int:
        """A GPU's compute capability, times ten. A CPU has 0."""
        return int("".join(filter(str.isdigit, self.name)) or 0) if self.simt else 0

    @property
    def has_float8_cast(self) -> bool:
        """From Float to Float8_e4m3fn, which saturates."""
        return self.capability >= 89

    @property
    def has_mma(self) -> bool:
        """Tensor cores that multiply 16 x 16 by 16 x 8 halves of either type."""
        return self.capability >= 80

    @property
    def has_dependent_launch(self) -> bool:
        """A kernel may start early, and itself wait for the one before it in its stream."""
        return self.capability >= 90

    @property
    def atomic_bytes(self) -> int:
        """The widest atomic sum of Floats or halves."""
        return ACCESS_BYTES if self.capability >= 90 else WORD_BYTES

    @property
    def dot_signs(self) -> tuple[tuple[bool, bool], ...]:
        """The signs that the two factors of a dot product may have; True is signed."""
        mixed, same = ((False, True),), ((False, False), (True, True))
        return {"vpdpbusd": mixed, "sdot": same}.get(self.dot, mixed + same)


def fills(lanes: int, register: int) -> bool:
    """Whether `lanes` make whole registers of `register` lanes, where 0 means there is none."""
    return register > 0 and lanes % register == 0


H100 = Target(
    "sm_90",
    vector_bytes=ACCESS_BYTES,
    simt=True,
    processors=132,
    max_threads=1024,
    resident_threads=2048,
    resident_blocks=32,
    registers=1 << 16,
    resident_shared_bytes=228 << 10,
    l2_bytes=50 << 20,
    parallel_work=1 << 16,
)
# A real card's limits come from its driver. These are for `SimDevice(card)`.
A100 = replace(
    H100, name="sm_80", processors=108, resident_shared_bytes=164 << 10, l2_bytes=40 << 20
)
RTX_4090 = replace(
    H100,
    name="sm_89",
    processors=128,
    resident_threads=1536,
    resident_blocks=24,
    resident_shared_bytes=100 << 10,
    l2_bytes=72 << 20,
)
T4 = replace(
    H100,
    name="sm_75",
    processors=40,
    resident_threads=1024,
    resident_blocks=16,
    resident_shared_bytes=64 << 10,
    l2_bytes=4 << 20,
)
