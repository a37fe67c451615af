"""Reductions that meet other reductions, transposes and gathers: where they are cut, and why."""

import pytest
import torch
import torch.nn.functional as F

import fuser
from tools.sweep import judge


def turned(*shape):
    return torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))


def normalised(x):
    return F.layer_norm(x, x.shape[-1:])


# Each with its inputs for a scale, and the passes over its largest input that it should need.
CASES = {
    "few results of many short rows": (
        lambda x: F.silu(x.logsumexp(2)).amax(1),
        lambda n: [torch.randn(4, 1400 * n, 50)],
        1,
    ),
    "rows, then columns": (lambda x: x.amax(2).sum(0), lambda n: [torch.randn(100 * n, 77, 37)], 1),
    "a deviation of maxima": (
        lambda x: x.amax(0).std(0),
        lambda n: [torch.randn(128, 32, 70 * n)],
        1,
    ),
    "statistics that are gathered": (
        lambda x: x.logsumexp(2).flip(1),
        lambda n: [torch.randn(100 * n, 40, 64)],
        1,
    ),
    "thin columns": (lambda x: x.mean(1), lambda n: [torch.randn(4000 * n, 77, 3)], 1),
    "thin runs": (lambda x: x.amax((0, 2)), lambda n: [torch.randn(1000, 100 * n, 4)], 1),
    "a norm of a transpose": (
        lambda x: normalised(x).contiguous(),
        lambda n: [turned(300 * n, 1000)],
        3,
    ),
    "a norm of small patches' channels": (
        lambda x: normalised(x.flatten(2).mT).contiguous(),
        lambda n: [torch.randn(4 * n, 384, 14, 14)],
        3,
    ),
    "a square's row sums and column sums": (
        lambda x: x.sum(0) + x.sum(1),
        lambda n: [torch.randn(2 * [600 + 100 * n])],
        2,
    ),
    "a norm of inputs that run across each other": (
        lambda x, y: normalised(x + y),
        lambda n: [torch.randn(300 * n, 1000), turned(300 * n, 1000)],
        5,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values(name, device):
    function, make, _ = CASES[name]
    inputs = make(1)
    expected = function(*(x.double() for x in inputs)).float()

    result = fuser.jit(function, device=device)(*inputs)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_takes_little_longer_than_those_passes(name):
    function, make, passes = CASES[name]
    inputs = make(32)

    assert judge(function, inputs).estimate.seconds < 1.7 * (
        passes * inputs[0].nbytes / 3e12 + 4e-6
    )


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.flip(1).logsumexp(1), (300, 4096)),
        (lambda x: (-(x[:, None] - x[None, :]).square()).softmax(1), (2048,)),
    ],
)
def test_a_cpus_lanes_go_along_a_row_that_is_flipped_or_serves_every_row(function, shape):
    x = torch.randn(shape)
    program = fuser.jit(function).compile(x)

    (kernel,) = program.kernels
    assert all(x.together for x in kernel.params.nests[0].reductions)
    torch.testing.assert_close(program(x)[0], function(x))


def test_a_cpu_loads_a_scattered_row_once_for_all_its_passes():
    def shifted(x):
        return F.pad(x, (1, 0)).view(65, 64)[1:].softmax(-1)

    x = torch.randn(64, 64)
    program = fuser.jit(shifted).compile(x)

    assert len(program.kernels[0].params.nests[0].staged) == 2  # with the exponentials
    torch.testing.assert_close(program(x)[0], shifted(x))


def test_a_column_whose_terms_hold_row_sums_is_not_parted_from_them(device):
    def function(x):
        return (x + (x.sum(-1) + x.sum(-2))[..., None]).std(0)

    x = torch.randn(16080, 8, 8)
    torch.testing.assert_close(fuser.jit(function, device=device)(x), function(x))
