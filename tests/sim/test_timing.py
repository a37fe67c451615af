"""The estimate of time, on hand-written kernels.

Traces are held to the counts of a whole simulation. Times are held to what an H100 took for the
same forms, which were not among the kernels that its constants were fitted to.
"""

import functools
import struct
from dataclasses import replace

import numpy as np
import pytest

from fuser.runtime.gpu.estimates import launch_of
from fuser.runtime.gpu.nvrtc import compile_cuda
from fuser.sim import SimulatorError
from fuser.sim.timing import H100, Buffer, estimate
from fuser.sim.timing.sampling import sample
from tests.sim.harness import aligned, build, run

MB = 1 << 20
COLD = 1000  # sets of inputs, so that none is in the L2


def source_of(body, bounds="1024"):
    return f"""extern "C" __global__ void __launch_bounds__({bounds})
    k(const float* __restrict__ x, float* __restrict__ y, int n) {{
      int t = threadIdx.x, T = blockDim.x, b = blockIdx.x, B = gridDim.x; float s = 0;
      const float4* x4 = (const float4*)x; float4* y4 = (float4*)y;
      {body.replace("LOOP", '_Pragma("unroll 1") for').replace("EACH", '_Pragma("unroll") for')}
    }}"""


@functools.cache
def compiled(body, bounds):
    return compile_cuda(source_of(body, bounds), "sm_90")


def kernel(body, grid, block, read, written, n=0, keys="xy", stream=0, bounds="1024"):
    buffers = Buffer(keys[0], read, False), Buffer(keys[1], written, True)
    shape = (grid, 1, 1), (block, 1, 1)
    return launch_of(compiled(body, bounds), "k", shape, buffers, [struct.pack("i", n)], stream)


def timed(*arguments, **options):
    return estimate([kernel(*arguments, **options)], input_sets=COLD).kernels[0]


def microseconds(*arguments, **options):
    return timed(*arguments, **options).seconds * 1e6


STORE = " y[b * T + t] = s;"
TRACED = {
    "no loop": "s = x[b * T + t];",
    "up": "LOOP (int i = t; i < n; i += T) s += x[i];",
    "down": "LOOP (int i = n - 1 - t; i >= 0; i -= T) s += x[i];",
    "until equal": "LOOP (int i = 0; i != n / T; ++i) s += x[i * T + t];",
    "unrolled by NVRTC": "for (int i = t; i < n; i += T) s += x[i];",
    "in 64 bits": "LOOP (long long i = t; i < n; i += T) s += x[i];",
    "nested": "LOOP (int j = 0; j < 9; ++j) LOOP (int i = 0; i < 23; ++i) s += x[i * T + t] * j;",
    "a guard that turns": "LOOP (int i = 0; i < 200; ++i) if (i < 70) s += x[i * T + t];",
    "a guard that turns early": "LOOP (int i = 0; i < 200; ++i) if (i <= 2) s += x[i * T + t];",
    "a partial block": "if (t < (b == 3 ? 20 : T)) { EACH (int i = 0; i < 8; ++i) s += x[i * t]; }",
    "a break": "LOOP (int i = 0; i < 200; ++i) { if (i * T > n / 3) break; s += x[i * T + t]; }",
    "by doubling": "LOOP (int i = 1; i < n / 2; i *= 2) s += x[i + t];",
    "one warp goes on": "LOOP (int i = 0; i < (t < 32 ? 150 : 40); ++i) s += x[i * T + t];",
    "two nests": "if (b == 3) { LOOP (int i = t; i < n; i += T) s += x[i]; } else s = x[t];",
    "strided": "LOOP (int i = 0; i < 16; ++i) s += x[t * 160 + i * 8];",
}


@pytest.mark.parametrize("name", TRACED)
@pytest.mark.parametrize(("block", "n"), [(64, 16384), (80, 17011)])
def test_a_sample_counts_what_a_whole_simulation_does(name, block, n):
    body, grid = TRACED[name] + STORE, 5
    x, y = aligned(np.ones(20_000, np.float32)), aligned(np.zeros(grid * block, np.float32))
    module = build(source_of(body))
    counts = run(module, grid, block, options={"profile": True}, x=x, y=y, n=np.int32(n))

    found = sample(kernel(body, grid, block, x.nbytes, y.nbytes, n))

    instructions = sum(x.blocks * x.instructions for x in found.kinds)
    sectors = sum(x.blocks * x.traffic.sectors[~x.traffic.is_store].sum() for x in found.kinds)
    assert instructions == counts.warps.instructions
    assert sectors == pytest.approx(counts.total.sectors_read.requested)


def test_a_long_loop_is_leapt_over():
    short, long = (kernel(TRACED["up"] + STORE, 1, 32, 4 * n, 128, n) for n in (1 << 18, 1 << 30))

    assert len(sample(long).kinds[0].path) == len(sample(short).kinds[0].path) < 20
    short, long = (estimate([x], input_sets=COLD).kernels[0].seconds for x in (short, long))
    assert long / short == pytest.approx(1 << 12, rel=0.02)


def test_a_loop_that_waits_for_data_ends():
    assert microseconds("LOOP (int i = 0; x[i] > 0; ++i) s += 1;" + STORE, 1, 32, MB, 128) < 100


def test_one_slow_block_among_thousands_is_found():
    alone = microseconds(TRACED["two nests"] + STORE, 5, 64, 4 * MB, MB, MB)

    assert (
        microseconds(TRACED["two nests"] + STORE, 50_000, 64, 4 * MB, 16 * MB, MB) >= alone > 1000
    )


COPY = "y4[b * T + t] = x4[b * T + t];"
ADD = "s += v.x + v.y + v.z + v.w;"


def copy(nbytes, **options):
    return kernel(COPY, nbytes // 4096, 256, nbytes, nbytes, **options)


@pytest.mark.parametrize(("moved", "measured"), [(4 * MB, 2.75), (32 * MB, 12.6), (512 * MB, 177)])
def test_a_copy_takes_what_it_took_on_the_card(moved, measured):
    (found,) = estimate([copy(moved // 2)], input_sets=COLD).kernels

    assert found.seconds * 1e6 == pytest.approx(measured, rel=0.08)
    assert found.limit == "bandwidth"


def test_rereading_a_long_row_backwards_finds_its_end_in_the_l2():
    """A softmax of this form took 99 µs backwards with hints, 127 forwards, 177 in 3 passes."""
    read = """LOOP (int i = t; i < n; i += 4 * T) EACH (int u = 0; u < 4; ++u) {
        float4 v = x4[b * n + i + u * T];"""
    read += ADD + "} __syncthreads();"
    write = """LOOP (int j = 0; j < n; j += 4 * T) EACH (int u = 0; u < 4; ++u) {
        int i = b * n + %s + u * T + t; float4 v = x4[i]; v.x *= s; %s; }"""
    back, forth = write % ("n - 4 * T - j", "__stcs(y4 + i, v)"), write % ("j", "y4[i] = v")
    launch = {"bounds": "1024, 1", "read": 128 * MB, "written": 128 * MB, "n": 16384}
    forms = read + back, read + forth, 2 * read + forth
    one_each = [kernel(body, 512, 1024, **launch) for body in forms]
    residents = 1, 1, 2  # as the registers of the measured kernels allowed

    found = [estimate([replace(x, resident=n)]).kernels[0] for x, n in zip(one_each, residents)]

    assert [x.seconds * 1e6 for x in found] == pytest.approx([99, 127, 177], rel=0.1)


def test_a_later_kernel_finds_only_small_results_in_the_l2():
    def second_over_first(nbytes):
        pair = copy(nbytes), copy(nbytes, keys="yz")
        first, second = estimate(pair, input_sets=COLD).kernels
        return second.parts["memory"] / first.parts["memory"]

    assert second_over_first(4 * MB) < 0.6
    assert second_over_first(256 * MB) == pytest.approx(1)


def test_blocks_share_a_large_buffer_only_if_they_are_near_in_the_grid():
    body = "float4 v = x4[(%s) * T + t];" + ADD + "if (s < 0) y[0] = s;"
    near, far = (timed(body % x, 1 << 17, 256, 128 * MB, 4) for x in ("b / 4", "b % (B / 4)"))

    assert near.parts["memory"] == pytest.approx(128 * MB / H100.memory_rate, rel=0.01)
    assert far.parts["memory"] == pytest.approx(4 * near.parts["memory"], rel=0.01)


def test_the_overlapping_windows_of_neighbouring_blocks_come_from_memory_once():
    body = "EACH (int i = 0; i < 4; ++i) { float4 v = x4[(b + i) * T + t];" + ADD + "}"
    found = timed(body + "if (s < 0) y[0] = s;", (1 << 15) - 3, 256, 128 * MB, 4)

    assert found.parts["memory"] == pytest.approx(128 * MB / H100.memory_rate, rel=0.01)


def test_blocks_with_unequal_shares_read_a_buffer_once():
    body = """int length = n >> 3 * (b & 1), start = b / 2 * (n + n / 8) + (b & 1) * n;
        LOOP (int i = t; i < length; i += T) s += x[start + i];"""
    nbytes = 4 * 500 * (65536 + 8192)
    found = timed(body + STORE, 1000, 256, nbytes, MB, 65536)

    assert found.parts["memory"] == pytest.approx(nbytes / H100.memory_rate, rel=0.02)


def test_loads_in_flight_matter_only_where_blocks_are_few():
    body = """LOOP (int i = b * T + t; i < n; i += B * T * %d) EACH (int u = 0; u < %d; ++u) {
        float4 v = x4[i + u * B * T];"""

    def gain(blocks):
        one, eight = (
            microseconds(
                body % (u, u) + ADD + "}" + STORE,
                blocks,
                256,
                256 * MB,
                MB,
                16 * MB,
                bounds="256, 1",
            )
            for u in (1, 8)
        )
        return one / eight

    assert gain(32) > 3
    assert gain(4096) < 1.1


def test_a_last_wave_that_is_almost_empty_costs_a_whole_one():
    body = "s = x[t]; LOOP (int i = 0; i < n; ++i) s = s * s + 1;" + STORE
    one, more, two = (microseconds(body, x, 1024, 4096, 2 * MB, 20_000) for x in (132, 133, 264))

    assert more == pytest.approx(two, rel=0.02)
    assert more > 1.6 * one


MATH = """%s a = x[t];
    LOOP (int i = 0; i < n; ++i) EACH (int u = 0; u < 32; ++u) a = fma(a, a, a); s = a;"""
SHARED = """__shared__ float cells[8192]; cells[t] = x[t]; __syncthreads();
    LOOP (int i = 0; i < n; ++i) EACH (int u = 0; u < 8; ++u) s += cells[t * %d + u + i %% 8];"""


@pytest.mark.parametrize(
    ("plain", "dear", "part", "factor"),
    [
        (MATH % "float", MATH % "double", "issue", 2),
        (SHARED % 1, SHARED % 32, "L1", 32),
        ("s = x[b * T + t];", "s = x[(b * T + t) * 8];", "L2", 4),
    ],
    ids=["Double", "bank conflicts", "one word of each sector"],
)
def test_the_machines_ratios(plain, dear, part, factor):
    ending = "if (s < 0) y[0] = s;"
    plain, dear = (timed(x + ending, 1 << 15, 256, 256 * MB, 4, 100) for x in (plain, dear))

    assert factor * 0.85 < dear.parts[part] / plain.parts[part] < factor * 2.05
    assert dear.seconds > 1.5 * plain.seconds


def test_spills_cost_time():
    launch = copy(64 * MB)
    assert estimate([replace(launch, spill_bytes=200)]).seconds > 1.5 * estimate([launch]).seconds


CHASE = "LOOP (int i = b * T + t; i < n; i += B * T) s += x[i];" + STORE
ROOMY = "__shared__ float cells[12000]; cells[t] = x[t]; __syncthreads(); s = cells[T - t];"


@pytest.mark.parametrize(
    ("limit", "body", "grid", "block"),
    [
        ("latency", COPY, 1, 32),
        ("latency", CHASE, 132, 64),
        ("too few blocks", CHASE, 4, 256),
        ("occupancy", ROOMY + CHASE, 4096, 32),
        ("instructions", "n = 500;" + MATH % "float" + STORE, 4096, 256),
        ("bandwidth", COPY, 1 << 14, 256),
    ],
)
def test_the_limit_that_binds_is_named(limit, body, grid, block):
    found = timed(body, grid, block, 64 * MB, 64 * MB, 16 * MB)

    assert found.limit == limit
    assert "estimated" in str(found) and limit in str(found)


def test_streams_overlap_unless_they_share_a_buffer_or_fill_the_memory():
    def pair(keys, stream, grid=4):
        launch = functools.partial(kernel, CHASE, grid, 256, 64 * MB, MB, 16 * MB)
        return estimate([launch(), launch(keys=keys, stream=stream)]).seconds

    in_turn = pair("zw", 0)
    assert pair("zw", 1) == pytest.approx(in_turn / 2)
    assert pair("zy", 1) == pytest.approx(in_turn)
    assert pair("zw", 1, grid=4096) > 128 * MB / H100.memory_rate


def test_an_empty_grid_takes_no_time():
    found = estimate([kernel(COPY, 0, 32, 0, 0)])
    assert (found.seconds, found.kernels[0].seconds) == (0, 0)


def test_a_kernel_that_does_nothing_takes_a_launch():
    assert 0.8 < microseconds("", 1, 32, 0, 0) < 1.2


@pytest.mark.parametrize(
    ("change", "words"), [({"scalars": ()}, "parameters of k"), ({"name": "j"}, "no kernel named")]
)
def test_a_launch_that_does_not_fit_its_kernel_is_refused(change, words):
    with pytest.raises(SimulatorError, match=words):
        estimate([replace(copy(MB), **change)])
