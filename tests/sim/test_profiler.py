"""Every expected count is worked out by hand from the kernel's addresses."""

import numpy as np
import pytest

from fuser.sim import SimulatorError, parse
from tests.sim.harness import KERNEL, aligned, build, run

PROFILE = {"profile": True}
GATHER = f"""
template <class T> __device__ void gather(T* out, const T* x, const int* at) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (at[i] >= 0) out[i] = x[at[i]];
}}
{KERNEL} by2(short* out, const short* x, const int* at) {{ gather(out, x, at); }}
{KERNEL} by4(int* out, const int* x, const int* at) {{ gather(out, x, at); }}
{KERNEL} by16(int4* out, const int4* x, const int* at) {{ gather(out, x, at); }}
{KERNEL} again(int* out, const volatile int* x) {{
    for (int i = 0; i < 100; i++) out[threadIdx.x] += x[i % 50 * 32 + threadIdx.x];
}}
{KERNEL} uniform(int* out, const int* x) {{ out[threadIdx.x] = x[3]; }}
"""
LANE = np.arange(32)


def zeros(nbytes):
    return aligned(np.zeros(nbytes, np.uint8))


def sectors(counted):
    return counted.requested, counted.distinct, counted.least


@pytest.mark.parametrize(
    ("width", "blocks", "at", "read", "written"),
    [
        (4, 1, LANE, (4, 4, 4), (4, 4, 4)),
        (4, 1, LANE[::-1], (4, 4, 4), (4, 4, 4)),
        (4, 1, np.arange(64) + 1, (10, 9, 8), (8, 8, 8)),  # two warps share a sector
        (4, 1, LANE * 2, (8, 8, 4), (4, 4, 4)),
        (4, 1, LANE * 8, (32, 32, 4), (4, 4, 4)),
        (4, 3, np.tile(LANE, 3), (12, 4, 4), (12, 12, 12)),
        (4, 1, LANE * 0, (1, 1, 1), (4, 4, 4)),
        (4, 1, np.where(LANE % 16, -1, LANE), (2, 2, 1), (2, 2, 1)),
        (4, 2, np.arange(8), (2, 1, 1), (2, 1, 1)),  # a warp does not span blocks
        (2, 1, LANE, (2, 2, 2), (2, 2, 2)),
        (16, 1, LANE * 2, (32, 32, 16), (16, 16, 16)),
        (4, 300, np.arange(38_400) % 128, (4800, 16, 16), (4800, 4800, 4800)),  # two batches
    ],
)
def test_sectors(width, blocks, at, read, written):
    arrays = {"out": zeros(len(at) * width), "x": zeros(1024), "at": aligned(at.astype(np.int32))}

    counts = run(build(GATHER), blocks, len(at) // blocks, f"by{width}", options=PROFILE, **arrays)

    out, x, indices = counts.ranges.values()
    assert (sectors(x.sectors_read), sectors(x.sectors_written)) == (read, (0, 0, 0))
    assert sectors(out.sectors_written) == sectors(counts.total.sectors_written) == written
    assert counts.total.sectors_read.requested == read[0] + indices.sectors_read.requested


def test_a_sector_that_a_loop_returns_to_is_distinct_once():
    counts = run(build(GATHER), 1, 32, "again", options=PROFILE, out=zeros(128), x=zeros(6400))

    assert sectors(counts.ranges["x"].sectors_read) == (400, 200, 200)


def test_each_warp_requests_an_address_that_all_share():
    counts = run(build(GATHER), 1, 70, "uniform", options=PROFILE, out=zeros(280), x=zeros(16))

    assert sectors(counts.ranges["x"].sectors_read) == (3, 1, 1)
    assert counts.ranges["x"].sectors_read.distinct_bytes == 4


def test_an_ordinary_launch_is_not_profiled():
    counts = run(build(GATHER), 1, 32, "uniform", out=zeros(128), x=zeros(16))

    assert counts.warps is None and counts.total.sectors_read.requested == 0


# 256 threads fill the tile in order, which takes a wavefront for each 128 bytes.
BANKS = f"""
template <class T> __device__ void read(T* out, const int* at, T zero) {{
    __shared__ T tile[1024];
    for (int i = 0; i < 4; i++) tile[i * 256 + threadIdx.x] = zero;
    __syncthreads();
    if (threadIdx.x < 32 && at[threadIdx.x] >= 0) out[threadIdx.x] = tile[at[threadIdx.x]];
}}
{KERNEL} by1(char* out, const int* at) {{ read(out, at, char()); }}
{KERNEL} by4(int* out, const int* at) {{ read(out, at, 0); }}
{KERNEL} by8(double* out, const int* at) {{ read(out, at, 0.0); }}
{KERNEL} by16(int4* out, const int* at) {{ read(out, at, int4()); }}
{KERNEL} column(int* out, int pitch) {{
    __shared__ int tile[32 * 33];
    tile[threadIdx.x * pitch + threadIdx.y] = 1;
    __syncthreads();
    out[threadIdx.y * 32 + threadIdx.x] = tile[threadIdx.y * pitch + threadIdx.x];
}}
"""


@pytest.mark.parametrize(
    ("width", "at", "wavefronts", "conflicts"),
    [
        (4, LANE, 1, 0),
        (4, LANE * 0, 1, 0),  # a broadcast
        (4, LANE * 3, 1, 0),
        (4, LANE * 2, 2, 1),
        (4, LANE * 32, 32, 31),
        (4, LANE % 3 * 32, 3, 2),  # three words of one bank, each for many lanes
        (4, np.where(LANE < 5, LANE * 32, -1), 5, 4),
        (1, LANE, 1, 0),  # four lanes to a word
        (1, LANE * 8, 2, 1),
        (8, LANE, 2, 0),
        (8, LANE * 2, 4, 2),
        (8, LANE % 16, 2, 0),
        (8, LANE // 2, 1, 0),  # neighbours share, so the halves go together
        (8, LANE // 4 * 2 + LANE % 2, 1, 0),
        (16, LANE, 4, 0),
        (16, LANE % 8 * 8 + LANE // 8, 32, 28),
        (16, LANE * 9, 4, 0),
        (16, LANE * 0, 2, 0),
    ],
)
def test_bank_conflicts(width, at, wavefronts, conflicts):
    arrays = {"out": zeros(32 * width), "at": at.astype(np.int32)}

    warps = run(build(BANKS), 2, 256, f"by{width}", options=PROFILE, **arrays).warps

    filling = 32 * max(1, width // 4)
    assert warps.shared_wavefronts == 2 * (filling + wavefronts)
    assert warps.bank_conflicts == 2 * conflicts


@pytest.mark.parametrize(("pitch", "conflicts"), [(32, 32 * 31), (33, 0)])
def test_padding_a_transposed_tile_removes_its_conflicts(pitch, conflicts):
    arguments = {"out": zeros(4096), "pitch": np.int32(pitch)}

    counts = run(build(BANKS), 1, (32, 32, 1), "column", options=PROFILE, **arguments)

    assert counts.warps.bank_conflicts == conflicts


def test_a_warp_executes_both_sides_of_a_branch_that_divides_it():
    ptx = """.visible .entry k() { .reg .b32 i; .reg .pred p;
        mov.u32 i, %tid.x; setp.lt.u32 p, i, 40; @p bra low;
        add.u32 i, i, 1; add.u32 i, i, 1; bra done;
        low: add.u32 i, i, 2;
        done: ret; }"""

    counts = run(parse(ptx), 2, 70, options=PROFILE)

    assert counts.instructions == 2 * (40 * 5 + 30 * 7)
    assert counts.warps.instructions == 2 * (5 + 8 + 7)


DYNAMIC = f"""
extern __shared__ int words[];
extern __shared__ unsigned same[];
{KERNEL} k(int* out) {{
    __shared__ int fixed[64];
    int i = threadIdx.x;
    words[i] = i + 100 * blockIdx.x;
    fixed[i] = 1000 * i;
    __syncthreads();
    out[blockIdx.x * 64 + i] = same[63 - i] + fixed[i ^ 1];
}}"""


def test_dynamic_shared_memory_lies_apart_from_static_and_under_all_its_names():
    out, i = np.zeros((2, 64), np.int32), np.arange(64)

    run(build(DYNAMIC), 2, 64, options={"shared_bytes": 256}, out=out)

    np.testing.assert_array_equal(out, 63 - i + 1000 * (i ^ 1) + [[0], [100]])


@pytest.mark.parametrize(
    ("nbytes", "complaint"),
    [(0, "out of bounds"), (252, "out of bounds"), (-1, "ask for 0 to"), (227 << 10, "ask for")],
)
def test_dynamic_shared_memory_has_the_size_that_the_launch_gives(nbytes, complaint):
    with pytest.raises(SimulatorError, match=complaint):
        run(build(DYNAMIC), 1, 64, options={"shared_bytes": nbytes}, out=np.zeros(64, np.int32))
