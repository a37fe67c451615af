"""GPU kernels that only move data: right at awkward sizes, and near a copy's time by estimate."""

from dataclasses import replace

import pytest
import torch

import fuser
from fuser.runtime.gpu.simulator import SimDevice
from fuser.target import A100, H100, RTX_4090, T4

BF16, F32, F64, I8 = torch.bfloat16, torch.float32, torch.float64, torch.int8
# With one multiprocessor, small tensors get the schedules that an H100 gives to large ones.
SMALL = SimDevice(replace(H100, processors=1))


def noise(*shape, dtype=F32):
    return (torch.randn(shape) * 20).to(dtype)


def every_axis(inputs):
    return [(at, axis) for at, x in enumerate(inputs) for axis, n in enumerate(x.shape) if n > 1]


def checked(function, *inputs, symbolic=False, device=SMALL):
    axes = every_axis(inputs) if symbolic else ()
    program = fuser.jit(function).compile(*inputs, device=device, symbolic_axes=axes)
    expected = function(*inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    torch.testing.assert_close(tuple(program(*inputs)), expected)
    return program


def transpose(x):
    return (x.transpose(-1, -2) + 1).contiguous()


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((131, 301), BF16),
        ((302, 136), BF16),
        ((701, 72), BF16),
        ((3, 2900), BF16),
        ((2901, 3), F32),
        ((34, 333), F32),
        ((5, 96, 49), BF16),
        ((67, 3, 49), F32),
        ((67, 49, 24), BF16),
        ((130, 77), I8),
        ((37, 50), F64),
    ],
)
def test_a_transpose_is_turned_in_shared_memory_at_any_size(shape, dtype, symbolic):
    (kernel,) = checked(transpose, noise(*shape, dtype=dtype), symbolic=symbolic).kernels
    assert any(x.shared for x in kernel.ir.arrays)


@pytest.mark.parametrize("dtype", [F32, BF16, F64])
def test_a_large_tile_is_a_line_by_a_line_and_a_bank_more(dtype):
    (tile,) = checked(transpose, noise(128, 192, dtype=dtype)).kernels[0].ir.arrays
    side = 128 // dtype.itemsize
    assert tile.size.arg == side * (side + max(1, 4 // dtype.itemsize))


@pytest.mark.parametrize("card", [A100, RTX_4090, T4], ids=lambda x: x.name)
def test_transposed_inputs_fit_the_shared_memory_of_any_card(card):
    def total(*xs):
        return sum(x[1:, 3:].t() for x in xs).contiguous()

    inputs = [noise(96, 98, dtype=BF16).round() % 8 for _ in range(5)]
    (kernel,) = checked(total, *inputs, device=SimDevice(replace(card, processors=1))).kernels
    assert 0 < kernel.executable.binary.shared_bytes <= card.shared_bytes
