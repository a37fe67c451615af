"""Reductions across memory on a GPU: threads share columns, alone and beside the sums of rows."""

import math
from dataclasses import replace

import pytest
import torch

import fuser
from fuser.runtime import SimDevice
from fuser.target import H100
from tests.scheduler.heuristics.choosing import Choice
from tools.sweep import judge
from tools.sweep.kinds import norm_gradients

TWO_PROCESSORS = SimDevice(replace(H100, processors=2))  # on which small tensors count as large


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-4, 5, shape, generator=generator).to(dtype)


def compiled(function, inputs, device, symbolic=False):
    axes = [(at, axis) for at, x in enumerate(inputs) for axis, n in enumerate(x.shape) if n > 1]
    return fuser.jit(function).compile(*inputs, device=device, symbolic_axes=axes * symbolic)


def check(function, inputs, device, symbolic=False, tolerance=0.0):
    program = compiled(function, inputs, device, symbolic)
    for result, wanted in zip(program(*inputs), function(*inputs), strict=True):
        torch.testing.assert_close(result.cpu(), wanted, rtol=tolerance, atol=tolerance)
    return program


def column_sum(x):
    return (x.float().sum(0),)


def norm_backward(grad, x):
    grad, x = grad.float(), x.float()
    return grad - x * (grad * x).sum(-1, keepdim=True), (grad * x).sum(0), grad.sum(0)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(9, 5), (300, 7), (1001, 24), (77, 1001), (30011, 9), (33, 520)])
def test_column_sums_are_right_at_any_shape(shape, dtype, symbolic, cuda_device):
    check(column_sum, [whole(*shape, dtype=dtype)], cuda_device, symbolic)


@pytest.mark.parametrize("axes", [(0, 2), (0, 1), (1,), (0, 2, 3)])
def test_several_axes_are_reduced_together(axes, cuda_device):
    check(lambda x: (x.sum(axes), x.amax(axes)), [whole(37, 6, 5, 24)], cuda_device)


@pytest.mark.parametrize("shape", [(40, 24), (700, 65), (13, 300)])
def test_a_small_normalisation_down_columns_is_one_kernel(shape, cuda_device):
    program = check(lambda x: (x.softmax(0),), [whole(*shape)], cuda_device, tolerance=1e-5)
    assert len(program.kernels) == 1


@pytest.mark.parametrize("columns", [5, 7, 24, 64, 1000])
def test_few_columns_are_shared_by_many_threads(columns):
    x, y, z = Choice(column_sum, H100, (1000, columns)).params.block
    assert y * z >= 64 and x * y == 32


def test_many_columns_have_a_thread_each():
    (plan,) = Choice(column_sum, H100, (64, 1 << 20)).nest.reductions
    assert plan.alone and not plan.together


def test_many_sums_leave_room_in_shared_memory(cuda_device):
    check(lambda x: [(x + n).sum(0) for n in range(40)], [whole(600, 64)], cuda_device)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(17, 8), (1031, 10), (300, 128), (90, 565), (50, 768), (9, 40)])
def test_row_and_column_sums_are_right_at_any_shape(shape, symbolic, cuda_device):
    inputs = [whole(*shape, dtype=torch.bfloat16), whole(*shape, dtype=torch.bfloat16).flip(0)]
    check(norm_backward, inputs, cuda_device, symbolic)


@pytest.mark.parametrize("shape", [(400003, 8), (9001, 130), (5000, 768), (999, 4104), (301, 8200)])
def test_row_and_column_sums_take_one_pass_in_one_wave(shape):
    inputs = [torch.empty(shape, dtype=torch.bfloat16) for _ in range(2)]
    first, _ = compiled(norm_backward, inputs, "sim").kernels
    assert first.params.nests[0].followers
    assert first.source.count("for (int i") == 1  # the loop over rows
    threads = first.ir.grid[0].arg * math.prod(first.ir.block)
    assert threads <= H100.processors * H100.resident_threads // 2


def test_a_weighted_row_sum_leaves_the_blocks_in_one_wave():
    x = torch.empty(8192, 2048, dtype=torch.bfloat16)
    inputs = [x, x.clone(), torch.empty(8192, 1), torch.empty(2048, dtype=torch.bfloat16)]
    first, _ = compiled(norm_gradients(has_bias=True), inputs, "sim").kernels
    threads = math.ceil(first.ir.grid[0].arg / H100.processors) * math.prod(first.ir.block)
    assert threads * first.executable.binary.registers <= H100.registers


def test_the_rows_of_a_norm_may_have_three_axes(cuda_device):
    def function(grad, x):
        return grad - x * (grad * x).sum(-1, keepdim=True), (grad * x).sum((0, 1, 2))

    x = whole(3, 5, 7, 24)
    first, _ = check(function, [x, x.flip(0)], cuda_device).kernels
    assert first.params.nests[0].followers


def masked_and_summed(grad, x):
    masked = torch.where(x > 0, grad, 0)
    rows = tuple(range(x.ndim - 1))
    return masked, masked.float().sum(rows), (masked.float() * x).amax(rows)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(301, 128), (90, 565), (4001, 10), (5, 7, 9, 72), (19, 4100)])
def test_a_pointwise_output_is_stored_while_its_columns_are_summed(shape, symbolic):
    inputs = [whole(*shape, dtype=torch.bfloat16), whole(*shape, dtype=torch.bfloat16).flip(0)]
    first = check(masked_and_summed, inputs, TWO_PROCESSORS, symbolic).kernels[0]
    assert first.params.nests[0].followers or (symbolic and shape[-1] > 500)


def test_a_later_kernel_reads_an_output_in_place_of_its_larger_sources(device):
    def function(a, b, c):
        total = a + b + c
        return total, total - total.sum(0)

    inputs = [whole(8192 + n, 64)[:8192] for n in range(3)]
    first, *_, last = check(function, inputs, device).kernels
    assert last.bytes_moved < 2.1 * inputs[0].nbytes < first.bytes_moved


def test_short_odd_runs_are_added_last(cuda_device):
    x = whole(1000, 100, 7, 7, dtype=torch.bfloat16)
    first, _ = check(lambda x: (x.float().sum((0, 2, 3)),), [x], cuda_device).kernels
    assert "uint4" in first.source or "uint2" in first.source


def test_the_variances_of_four_columns_stay_in_registers():
    x = torch.empty(1 << 17, 40, dtype=torch.bfloat16)
    first, _ = compiled(lambda x: (x.float().var(0),), [x], "sim").kernels
    assert first.executable.binary.spill_bytes == 0


def test_one_warp_folds_the_sums_that_are_only_stored():
    first, _ = compiled(column_sum, [torch.empty(1 << 19, 64)], "sim").kernels
    before, _, after = first.source.rpartition("__syncthreads();")
    assert "threadIdx.z < 1" not in before and after.index("if (") < after.index("_parts")


def quantised_columns(x):
    scale = x.float().abs().amax(-2, keepdim=True) / 4
    return (x / scale).round().to(torch.int8), scale


def standardised_columns(x):
    variance, mean = torch.var_mean(x.float(), -2, correction=0, keepdim=True)
    return (x - mean) * (variance + 1).rsqrt(), mean, variance


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(5, 300), (70, 129), (3, 600, 40), (2, 33, 7)])
@pytest.mark.parametrize("function", [quantised_columns, standardised_columns])
def test_the_statistics_of_columns_are_stored_on_the_way(function, shape, symbolic, device):
    first = check(function, [whole(*shape)], device, symbolic, tolerance=1e-5).kernels[0]
    assert symbolic or len(first.params.nests) == 1


def column_softmax(x):
    return x.float().softmax(-2).to(x.dtype)


@pytest.mark.parametrize(
    ("function", "shape", "most"),
    [
        (lambda x: x.argmax(0), (1000, 70_000), 1.3),  # too few for a vector each
        (lambda x: x.max(1), (13, 51_520, 32), 1.5),  # its two reductions are divided alike
        (lambda x: x.float().sum((0, 2)), (78, 16, 4723, 3), 1.3),  # its strips start unaligned
        # These read their input twice, which alone takes 1.5 or 1.7 times the limit.
        (column_softmax, (1000, 70_000), 1.7),
        (quantised_columns, (1019, 131_072), 1.9),
        (lambda x: (x / x.float().norm(dim=0)).to(x.dtype), (4648, 19_169), 1.9),
    ],
)
def test_columns_of_awkward_counts_keep_memory_busy(function, shape, most):
    assert judge(function, [torch.empty(shape, dtype=torch.bfloat16)]).ratio < most
