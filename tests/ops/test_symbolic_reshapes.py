"""A symbolic axis that is cut into parts stays apart from the axes outside it."""

import re

import pytest
import torch
import torch.nn.functional as F

import fuser


def in_blocks(x, w):
    blocks = (x * w).view(*x.shape[:-1], -1, 8)
    return (blocks / blocks.abs().amax(-1, keepdim=True)).view(x.shape) + w


def in_heads(x, w):
    return (x + w).view(*x.shape[:-1], 4, -1).transpose(1, 2).contiguous()


def in_three_sets_of_heads(x, w):
    return (x + w).view(*x.shape[:-1], 3, 2, -1).permute(2, 0, 3, 1, 4).contiguous()


def compiled(function, device):
    axes = [(0, 0), (0, 1), (0, 2), (1, 0)]
    inputs = torch.randn(2, 5, 48), torch.randn(48)
    return fuser.jit(function).compile(*inputs, device=device, symbolic_axes=axes)


@pytest.mark.parametrize("function", [in_blocks, in_heads, in_three_sets_of_heads])
def test_one_program_serves_other_sizes(function, device):
    program = compiled(function, device)

    for shape in (2, 5, 48), (3, 7, 48), (4, 2, 96):
        inputs = torch.randn(shape), torch.randn(shape[-1])
        torch.testing.assert_close(program(*inputs)[0], function(*inputs))


@pytest.mark.parametrize("function", [in_blocks, in_heads, in_three_sets_of_heads])
def test_no_lane_divides_to_find_its_weight(function):
    for kernel in compiled(function, "cpu").kernels:
        assert not re.search(r"\b[su](div|rem) (exact )?<", kernel.source)


def test_a_size_that_pytorch_spells_as_a_ratio_is_right_at_other_sizes():
    def function(x):
        return F.pixel_shuffle(x, 2) + 1

    fused = torch.compile(function, backend="fuser", dynamic=True)
    for shape in (2, 12, 5, 7), (3, 20, 6, 9):
        x = torch.randn(shape)
        torch.testing.assert_close(fused(x), function(x))
