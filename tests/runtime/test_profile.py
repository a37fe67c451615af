import numpy as np
import pytest
import torch

import fuser
from fuser.errors import InputError
from fuser.runtime import resolve_device
from fuser.runtime.gpu.occupancy import occupancy
from fuser.runtime.libraries import GpuArray
from fuser.target import H100, T4
from tests.sim.harness import aligned
from tests.standin import under_stand_in


def add_in_place(x, y):
    return x.add_(y)


def sectors(counted):
    return counted.requested, counted.distinct, counted.least


# The numbers of blocks are those of NVIDIA's cuda_occupancy.h.
@pytest.mark.parametrize(
    ("gpu", "threads", "registers", "shared", "blocks", "limit"),
    [
        (H100, 256, 32, 0, 8, "warps"),
        (H100, 32, 8, 0, 32, "blocks"),
        (H100, 160, 41, 0, 8, "registers"),
        (H100, 33, 100, 16384, 8, "registers"),
        (H100, 1024, 72, 0, 0, "registers"),
        (H100, 128, 32, 45700, 4, "shared memory"),
        (T4, 96, 8, 7000, 9, "shared memory"),
        (T4, 160, 41, 0, 6, "warps"),
    ],
)
def test_occupancy(gpu, threads, registers, shared, blocks, limit):
    fit = occupancy(gpu, threads, registers, shared)

    assert (fit.blocks, fit.limit) == (blocks, limit)
    assert fit.fraction == blocks * -(-threads // 32) * 32 / gpu.resident_threads


def test_a_dense_kernel_moves_the_least_possible_wherever_numpy_put_its_input():
    program = fuser.jit(lambda x: x + 1).compile(np.ones(4096, np.float32), device="sim")
    memory = bytearray(4 * 4096 + 64)
    start = (16 - np.frombuffer(memory, np.uint8).ctypes.data) % 32

    profile = program.profile([np.frombuffer(memory, np.float32, 4096, start)])

    (kernel,) = profile.kernels
    assert sectors(kernel.sectors_read) == sectors(kernel.sectors_written) == (512, 512, 512)
    assert [(x.loads, x.stores) for x in kernel.tensors.values()] == [
        ({16: 1024}, {}),
        ({}, {16: 1024}),
    ]
    assert kernel.thread_instructions == 32 * kernel.warp_instructions > 0
    assert kernel.registers > 0 and (kernel.spill_bytes, kernel.bank_conflicts) == (0, 0)
    assert "not times" in str(profile) and "GB/s" not in str(profile)
    assert program.kernels[0].executable.counts is None  # the program's own kernel did not run


@pytest.mark.parametrize(
    ("part", "distinct", "least"), [(slice(0, 1024, 4), 128, 32), (slice(1, 1025), 129, 128)]
)
def test_a_view_reads_more_sectors_than_its_bytes_need(part, distinct, least):
    x = torch.ones(2048)[part]

    (kernel,) = fuser.jit(lambda x: -x).compile(x, device="sim").profile(x).kernels

    assert (kernel.sectors_read.distinct, kernel.sectors_read.least) == (distinct, least)


def test_bytes_are_those_of_the_profiled_sizes():
    x = np.ones((8, 64), np.float32)
    program = fuser.jit(lambda x: x * 2).compile(x, symbolic_axes=[(0, 0)])

    profile = program.profile(np.ones((24, 64), np.float32))

    (kernel,) = profile.kernels
    assert kernel.bytes_moved == 2 * 24 * 64 * 4
    assert kernel.seconds > 0 and kernel.bandwidth == kernel.bytes_moved / kernel.seconds
    assert "GB/s" in str(profile)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_inputs_that_a_call_overwrites_keep_their_values(device, wrap):
    x, y = aligned(np.arange(200, dtype=np.float32))[1::2], np.ones(100, np.float32)
    program = fuser.jit(add_in_place).compile(wrap(x), wrap(y), device=device)

    assert len(program.profile(wrap(x), wrap(y)).kernels) == 1

    np.testing.assert_array_equal(x, np.arange(1, 200, 2))
    program(wrap(x), wrap(y))
    np.testing.assert_array_equal(x, np.arange(2, 201, 2))


def test_delegated_routines_are_named_and_empty_kernels_count_nothing(device):
    x, empty = np.ones((4, 4), np.float32), np.ones((0, 4), np.float32)
    product = fuser.jit(lambda x: x @ x + 1, products="library").compile(x, device=device)
    assert "not measured: matmul" in str(product.profile(x))

    profile = fuser.jit(lambda x: -x).compile(empty, device=device).profile(empty)
    assert str(profile) and profile.delegated == ()


def test_inputs_that_do_not_fit_are_refused(device):
    program = fuser.jit(lambda x: -x).compile(np.ones(8, np.float32), device=device)

    with pytest.raises(InputError, match="argument 0"):
        program.profile(np.ones(8, np.float64))
    with pytest.raises(InputError, match="was given 0"):
        program.profile([])


@under_stand_in
def test_a_gpu_is_timed_by_events_on_copies_of_what_it_overwrites(cuda):
    values = np.arange(64, dtype=np.float32)
    x, y = (GpuArray.from_numpy(values, resolve_device("cuda").driver) for _ in range(2))
    program = fuser.jit(add_in_place).compile(x, y)
    cuda.clear()

    (kernel,) = program.profile(x, y).kernels

    assert kernel.seconds > 0 and kernel.bytes_moved == 3 * 256
    timings = sum(n for name, n in cuda.calls.items() if name.startswith("cuEventElapsedTime"))
    assert timings == len(cuda.launches) > 1
    np.testing.assert_array_equal(x.numpy(), values)
