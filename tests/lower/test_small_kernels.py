"""What a GPU's small kernels wait for: barriers, loads, and the kernel before."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.runtime.gpu.simulator import SimDevice
from fuser.target import A100, H100


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def body_of(kernel):
    return kernel.source.partition("__global__")[2]


def checked(function, *inputs, device="sim"):
    program = fuser.jit(function).compile(*inputs, device=device)
    expected = function(*(x.double() for x in inputs))
    expected = expected if isinstance(expected, tuple) else (expected,)
    for ours, theirs in zip(program(*inputs), expected, strict=True):
        torch.testing.assert_close(ours, theirs.float(), rtol=1e-5, atol=1e-4)
    return program.kernels


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("function", "rounds"),
    [
        (lambda x, axis: x.sum(axis) + x.amax(axis) * x.amin(axis), 1),
        (lambda x, axis: x.var(axis), 2),
        (lambda x, axis: (x - x.amax(axis, keepdim=True)).mean(axis) + x.sum(axis), 2),
    ],
)
def test_there_is_a_barrier_for_each_reduction_that_needs_another(function, rounds, axis):
    x = randn(1000, 40) if axis == 0 else randn(6, 2048)
    (kernel,) = checked(lambda x: function(x, axis), x)
    assert body_of(kernel).count("__syncthreads") == rounds


@pytest.mark.parametrize("length", [512, 1024, 2048, 8192, 16384, 32768])
def test_any_number_of_warps_share_their_sums(length):
    checked(lambda x: x - x.mean(1, keepdim=True), randn(2, length))


def test_weights_are_loaded_before_the_first_barrier():
    x, weight = randn(2, 8192), randn(8192)
    (kernel,) = checked(lambda x, w, b: F.layer_norm(x, [8192], w, b), x, weight, -weight)
    body = body_of(kernel)
    assert body.index("&T2[") < body.index("__syncthreads")


@pytest.mark.parametrize(
    ("card", "rows", "is_dependent"), [(H100, 8, True), (H100, 4096, False), (A100, 8, False)]
)
def test_a_kernel_of_few_blocks_starts_early(card, rows, is_dependent):
    x = torch.empty(rows, 1024)
    (kernel,) = fuser.jit(lambda x: x.softmax(1)).compile(x, device=SimDevice(card)).kernels
    assert kernel.executable.binary.is_dependent == is_dependent


def test_a_few_long_rows_are_normalised_in_two_kernels():
    assert len(checked(lambda x: F.layer_norm(x, [20_000]), randn(2, 20_000) + 100)) == 2
