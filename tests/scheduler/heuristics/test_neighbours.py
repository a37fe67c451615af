"""Each rule for an awkward layout holds for the shapes and types around it, and no further."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fuser
from fuser.target import H100, WARP
from tests.scheduler.heuristics.choosing import AVX2, AVX512, Choice

F16, F32, F64 = np.float16, np.float32, np.float64
ODD_ROWS = [(F32, 25), (F32, 49), (F32, 50), (F32, 90), (F16, 98), (F16, 100), (F64, 27)]


def centred(x):
    return x - x.max(-1, keepdims=True)


def turned(at):
    return lambda x: fuser.cat([-x[:, at : 2 * at], x[:, :at], x[:, 2 * at :]], -1)


def planes(x):
    return (x * 2).T.copy()


@pytest.mark.parametrize(("dtype", "length"), ODD_ROWS)
def test_rows_that_split_vectors_are_read_once_in_128_bits(dtype, length):
    x, y, z = Choice(centred, H100, (256, length), dtype=dtype).params.block
    assert (x * y, z) == (WARP, x)

    values = torch.from_numpy(np.random.default_rng(0).random((64, length)).astype(dtype)).clone()
    program = fuser.jit(lambda x: x - x.amax(-1, keepdim=True)).compile(values, device="sim")
    assert torch.equal(program(values)[0], values - values.amax(-1, keepdim=True))
    (kernel,) = program.profile([values]).kernels
    traffic = kernel.tensors["T0"]
    assert ({*traffic.loads}, traffic.sectors_read.requested) == ({16}, traffic.sectors_read.least)
    assert kernel.bank_conflicts <= 64 // y  # one for each warp


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(F32, (256, 48)), (F16, (256, 49)), (F32, (250, 49))],
    ids=["whole vectors", "half a bank", "a partial block"],
)
def test_other_short_rows_get_the_usual_block(dtype, shape):
    x, y, z = Choice(centred, H100, shape, dtype=dtype).params.block
    assert (x * y, z) == (128, 1)


@pytest.mark.parametrize(
    ("dtype", "shape", "seam", "is_whole"),
    [
        (F16, (256, 80), 10, True),
        (F16, (256, 96), 12, True),
        (F32, (256, 24), 3, True),
        (F64, (256, 12), 3, True),
        (np.int8, (256, 96), 12, True),
        (F16, (256, 80), 16, False),  # its pieces are whole vectors
        (F32, (256, 80), 10, False),  # it outgrows the registers
        (F16, (250, 80), 10, False),  # the last block would be partial
    ],
)
def test_a_thread_takes_a_row_whose_seams_split_vectors(dtype, shape, seam, is_whole):
    choice = Choice(turned(seam), H100, shape, dtype=dtype)
    assert (choice.extents("unroll") == [shape[1]]) == is_whole


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])
@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("length", "seam"), [(80, 10), (96, 12), (72, 9), (200, 25)])
def test_a_core_unrolls_such_a_row_by_whole_registers(length, seam, dtype, target):
    choice = Choice(turned(seam), target, (256, length), dtype=dtype)
    assert choice.lanes % (target.vector_bytes // 4) == 0
    assert 0 <= choice.unrolled * choice.lanes - length < choice.lanes


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(("length", "pieces"), [(128, 2), (192, 3), (256, 4)])
def test_of_too_many_seams_the_largest_tensors_are_unrolled(length, pieces, dtype):
    def function(x, table):
        at = length // pieces
        mixed = fuser.cat([table[:, :8] * 2, table[:, 8:]], -1)
        return fuser.cat([x[..., at:], x[..., :at]], -1) * mixed

    choice = Choice(function, H100, (28, 16, length), (16, length), dtype=dtype)
    assert choice.extents("unroll") == [pieces]
    assert choice.lanes * np.dtype(dtype).itemsize == 16


@pytest.mark.parametrize("target", [AVX2, H100], ids=["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [np.uint8, F16, F32])
@pytest.mark.parametrize("channels", [2, 3, 4, 6, 8])
def test_interleaved_channels_are_unrolled_around_the_lanes(channels, dtype, target):
    choice = Choice(planes, target, (4096, channels), dtype=dtype)
    assert choice.extents("unroll")[0] == channels
    assert channels * choice.lanes * max(2, np.dtype(dtype).itemsize) >= 16  # bytes go as halves


@pytest.mark.parametrize("channels", [5, 6, 8])
def test_many_channels_are_requested_once(channels):
    x = torch.arange(2048.0 * channels).view(-1, channels)
    program = fuser.jit(lambda x: (x * 2).t().contiguous()).compile(x, device="sim")

    assert torch.equal(program(x)[0], x.t() * 2)
    read = program.profile([x]).kernels[0].tensors["T0"].sectors_read
    assert read.requested == read.least


@pytest.mark.parametrize("dtype", [F16, F32, F64])
@pytest.mark.parametrize("length", [9, 49, 197, 1001])
def test_vectors_straddle_odd_rows_that_lie_end_to_end(length, dtype):
    choice = Choice(lambda x, y: x * y, H100, (64, length), (64, 1), dtype=dtype)
    assert choice.lanes * np.dtype(dtype).itemsize == 16


@pytest.mark.parametrize(("l2_bytes", "staged"), [(64 << 10, 1), (32 << 10, 0)])
def test_exponentials_are_kept_while_their_row_stays_in_cache(l2_bytes, staged):
    choice = Choice(lambda x: x.softmax(-1), replace(AVX512, l2_bytes=l2_bytes), (64, 4096))
    assert len(choice.nest.staged) == staged


def test_a_block_of_column_sums_is_as_wide_as_the_first_cache_allows():
    def blocks(l1_bytes):
        target = replace(AVX512, l1_bytes=l1_bytes)
        return Choice(lambda x: x.sum(0), target, (64, 1 << 16)).extents("grid_x")[0]

    assert blocks(32 << 10) == blocks(48 << 10) == 2 * blocks(64 << 10)


@pytest.mark.parametrize(("registers", "threads"), [(1 << 16, 128), (1 << 15, 256)])
def test_a_row_takes_as_many_threads_as_hold_it_in_registers(registers, threads):
    choice = Choice(centred, replace(H100, registers=registers), (1024, 4096))
    assert choice.params.block[0] == threads
    assert threads * choice.unrolled * choice.lanes == 4096


@pytest.mark.parametrize("target", [AVX2, AVX512])
@pytest.mark.parametrize(
    ("shape", "along"),
    [((2800, 1100), 2800), ((6432, 1100), 3216), ((2048, 1100), 256), ((3072, 1024), 256)],
)
def test_a_transposed_block_is_short_only_where_rows_compete_for_sets(target, shape, along):
    choice = Choice(planes, target, shape)
    assert choice.extents("serial")[-1] * choice.lanes == along


@pytest.mark.parametrize(("shape", "registers"), [((1024, 1), 4), ((1024, 512), 1), ((8, 1), 1)])
def test_a_large_nest_that_only_stores_takes_wider_vectors(shape, registers):
    assert Choice(lambda x, y: x + y, AVX512, shape, (512,)).lanes == 16 * registers
