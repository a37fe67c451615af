"""The loop nests that the heuristics choose, and what the kernels then do."""

import numpy as np
import pytest

import fuser
from fuser.scheduler import partition
from fuser.target import H100, Target

AVX512 = Target("x86-64-v4", vector_bytes=64, processors=2, masked_bytes=1)


def loops(function, target, *shapes, dtype=np.float32):
    (part,) = partition(
        fuser.jit(function).bind([np.zeros(s, dtype) for s in shapes]), target
    ).kernels
    return [(x.extent.arg, x.parallel.name) for x in part.model.fusion.outputs[0].loop]


def rope(x, cos):
    return x * cos + fuser.cat([-x[..., 64:], x[..., :64]], -1)


def test_a_head_splits_at_its_seam_on_cuda():
    found = loops(rope, H100, (64, 32, 128), (64, 1, 128), dtype=np.float16)
    assert found == [(128, "grid_x"), (128, "block_x"), (2, "unroll"), (8, "vectorize")]


def test_a_head_is_unrolled_inside_the_loop_that_cos_is_broadcast_along():
    found = loops(rope, AVX512, (64, 32, 128), (64, 1, 128))
    assert found[-4:] == [(32, "serial"), (2, "unroll"), (4, "unroll"), (16, "vectorize")]


def test_dense_axes_are_flattened_so_that_odd_rows_cost_one_tail():
    found = loops(lambda x, y: x + y, H100, (100, 7, 3), (100, 7, 3))
    assert found == [(5, "grid_x"), (128, "block_x"), (4, "vectorize")]


@pytest.mark.parametrize("target", [AVX512, H100], ids=["cpu", "cuda"])
@pytest.mark.parametrize("part", [np.s_[0], np.s_[:, :1]], ids=["row", "column"])
def test_a_broadcast_part_of_an_input_is_scheduled_as_another_input_would_be(part, target):
    shape = (2048, 1001)
    other = np.empty(shape)[part].shape
    expected = loops(lambda x, y: x + y, target, shape, other)
    assert loops(lambda x: x + x[part], target, shape) == expected


def test_a_short_axis_leaves_the_lanes_to_the_next():
    found = loops(lambda x, bias: x + bias, AVX512, (4096, 3), (3,))
    assert found[-2:] == [(3, "unroll"), (16, "vectorize")]


def test_a_static_repeat_computes_once_for_all_its_stores():
    x = np.random.default_rng(0).standard_normal((8, 5, 256), np.float32)
    function = fuser.jit(lambda x: (x * x)[:, None].expand(8, 4, 5, 256).reshape(32, 5, 256))

    program = function.compile(x, device="sim")

    np.testing.assert_array_equal(program(x)[0], np.repeat(x * x, 4, axis=0))
    assert program.kernels[0].executable.counts.total.bytes_loaded == x.nbytes
    assert program.kernels[0].flops == x.size


def test_outputs_of_one_shape_share_their_loads():
    x = np.arange(512, dtype=np.float32).reshape(4, 128)
    program = fuser.jit(lambda x: (x + 1, x * 2)).compile(x, device="sim")

    np.testing.assert_array_equal(program(x), [x + 1, x * 2])
    assert program.kernels[0].executable.counts.total.bytes_loaded == x.nbytes


@pytest.mark.parametrize("part", [np.s_[0, 0], np.s_[:, 0], np.s_[0, :, None]], ids=str)
def test_a_transposed_input_may_also_be_read_in_part(part, device):
    x = np.arange(1, 37 * 49 + 1, dtype=np.float32).reshape(37, 49)
    function = fuser.jit(lambda x: (x.T * x[part]).contiguous(), device=device)
    np.testing.assert_array_equal(function(x), x.T * x[part])


@pytest.mark.parametrize("size", [4, 33])
def test_a_tensor_plus_its_own_transpose(size, device):
    x = np.arange(size * size, dtype=np.float32).reshape(size, size)
    function = fuser.jit(lambda x: ((s := x * 2) + s.T, s), device=device)
    np.testing.assert_array_equal(function(x), [2 * x + 2 * x.T, 2 * x])
