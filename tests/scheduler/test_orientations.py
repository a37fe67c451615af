"""One axis that becomes both the rows and the columns must not hide which is which."""

import pytest
import torch

import fuser
from tools.sweep import judge


def causal(scores, marks):
    at = torch.arange(scores.shape[-1], device=scores.device)
    return scores.masked_fill(at[:, None] < at[None, :], -torch.inf).softmax(-1)


def same_segment(scores, marks):
    kept = marks > 0
    return scores.masked_fill(kept[:, None] != kept[None, :], -1e9).softmax(-1)


def symmetric(scores, marks):
    return scores + scores.mT


def with_its_own_output(scores, marks):
    doubled = marks * 2
    return doubled, (scores + doubled[:, None] - doubled[None, :]).softmax(-1)


def by_degrees(scores, marks):
    degrees = scores.abs().sum(-1).rsqrt()
    return (scores * degrees[:, :, None] * degrees[:, None, :]).softmax(-1)


@pytest.mark.parametrize("size", [12, 70])
@pytest.mark.parametrize(
    "function", [causal, same_segment, symmetric, with_its_own_output, by_degrees]
)
def test_values(function, size, device):
    inputs = torch.randn(2, size, size), torch.randn(size)

    torch.testing.assert_close(fuser.jit(function, device=device)(*inputs), function(*inputs))


def test_a_square_that_adds_its_transpose_in_place_reads_the_old_values(device):
    x = torch.randn(70, 70)
    expected = x + x.T
    fuser.jit(lambda x: x.copy_(x + x.T), device=device)(x)

    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize("function", [causal, same_segment, symmetric])
def test_it_is_one_kernel_at_the_speed_of_a_copy(function):
    result = judge(function, [torch.empty(2, 2048, 2048), torch.empty(2048)])

    assert len(result.program.kernels) == 1
    assert result.ratio < 1.3


def test_each_way_round_has_a_shared_tile_of_its_own(cuda_device):
    def function(x):
        return (x + x.transpose(0, 1)).permute(2, 0, 1).contiguous()

    x = torch.randn(40, 40, 48)
    program = fuser.jit(function).compile(x, device=cuda_device)

    assert len({array.node for array in program.kernels[0].ir.arrays}) == 2
    torch.testing.assert_close(program(x)[0], function(x))
