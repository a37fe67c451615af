"""Reductions along memory on a GPU: their values, their accesses and their estimated times."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.errors import InputError
from fuser.runtime.gpu.simulator import SimDevice
from fuser.target import H100

SMALL = SimDevice(replace(H100, processors=1))  # a few rows get the schedule of thousands


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def softmax(x):
    return x.float().softmax(-1).to(x.dtype)


def batch_norm(x):
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-5)


def all_axes(*inputs):
    return [(at, axis) for at, x in enumerate(inputs) for axis, n in enumerate(x.shape) if n > 1]


@pytest.mark.parametrize(("first", "others"), [(48, (40, 64)), (2880, (2056, 4096))])
def test_a_symbolic_row_is_read_once_by_whole_vectors(first, others):
    x = randn(3, first, dtype=torch.bfloat16)
    program = fuser.jit(softmax).compile(x, device=SMALL, symbolic_axes=all_axes(x))

    for length in (first, *others):
        x = randn(5, length, dtype=torch.bfloat16)
        torch.testing.assert_close(program(x)[0], softmax(x))
        traffic = program.profile([x]).kernels[0].tensors["T0"]
        assert (traffic.bytes_loaded, {*traffic.loads}) == (x.nbytes, {16})


def test_short_symbolic_rows_share_a_warp():
    x = randn(70, 12)
    program = fuser.jit(softmax).compile(x, device=SMALL, symbolic_axes=all_axes(x))

    torch.testing.assert_close(program(x)[0], softmax(x))
    assert program.kernels[0].ir.block[0] <= 4


def test_small_rows_of_many_lengths_share_a_program_that_large_ones_do_not_get():
    function = fuser.jit(lambda x: x.sum(-1), device=SMALL)
    before = fuser.cache_info().compiles
    for x in (randn(2, length) for length in range(20, 1000, 29)):
        torch.testing.assert_close(function(x), x.sum(-1))
    assert fuser.cache_info().compiles - before == 4  # static, narrow twice, and wide

    for x in randn(300, 1000), randn(290, 1024):
        torch.testing.assert_close(function(x), x.sum(-1))
    assert fuser.cache_info().compiles - before == 5


def test_a_program_takes_sizes_outside_its_narrow_classes_by_one_more_compile():
    x = randn(3, 64)
    program = fuser.jit(softmax).compile(x, device=SMALL, symbolic_axes=all_axes(x))
    before = fuser.cache_info().compiles

    for x in randn(2, 7), randn(9, 1000), randn(3, 63):
        torch.testing.assert_close(program(x)[0], softmax(x))
        assert program.profile([x]).kernels[0].tensors["T0"].bytes_loaded >= x.nbytes
    assert fuser.cache_info().compiles - before == 1
    with pytest.raises(InputError, match="holds only while"):
        program(randn(2, 1025))


def test_a_row_of_symbolic_length_is_overwritten_in_place():
    def scale(x, weight):
        x *= weight

    x, weight = randn(3, 64), randn(64)
    program = fuser.jit(scale).compile(x, weight, device=SMALL, symbolic_axes=all_axes(x, weight))
    x, weight = randn(6, 200), randn(200)
    expected = x * weight
    program(x, weight)

    torch.testing.assert_close(x, expected)
    assert len(program.kernels) == 1 and "float4" in program.kernels[0].source


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(45, 3, 7, 7), (5, 2, 13, 13), (3, 2, 28, 28), (700, 2, 7, 7)])
def test_a_row_in_several_runs(shape, symbolic):
    x = randn(*shape)
    program = fuser.jit(batch_norm).compile(x, device=SMALL, symbolic_axes=all_axes(x) * symbolic)
    torch.testing.assert_close(program(x)[0], batch_norm(x))


@pytest.mark.parametrize("length", [5, 197, 2857, 16385, 50257])
def test_odd_rows(length):
    x, weight = randn(2, length, dtype=torch.bfloat16), randn(length, dtype=torch.bfloat16)
    for function in (lambda x, w: softmax(x) * w), (lambda x, w: F.layer_norm(x, [length], w)):
        result = fuser.jit(function, device=SMALL)(x, weight)
        torch.testing.assert_close(result, function(x, weight))
