"""A GPU's threads for windows, resamplings and shifted slices."""

from contextvars import ContextVar
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.frontend.translation.moving import interpolation
from fuser.pytorch.aten import resampling
from fuser.runtime.gpu.simulator import SimDevice
from fuser.target import H100
from tools.sweep import judge

SMALL = SimDevice(replace(H100, processors=1))  # on which small tensors count as large


def filter_gradient(x):
    taps = F.pad(x, [1] * 4).unfold(2, 3, 1).unfold(3, 3, 1)
    return (taps * x[..., None, None]).sum((0, 2, 3))


def blur(x):
    return F.avg_pool2d(x, 3, 1, 1)


def flat_blur(x):
    return blur(x).flatten(1)


def doubled(x):
    return F.interpolate(x, None, 2, "bilinear")


def wrapped(x):
    return F.pad(x, (3, 2, 1, 3), "circular")


def heat(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def last(x):
    return x.permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("function", "layout", "small", "large"),
    [
        (filter_gradient, last, (3, 13, 11, 6), (20, 64, 64, 6)),
        (blur, last, (2, 13, 11, 5), (64, 144, 144, 5)),
        (blur, torch.clone, (7, 5, 9, 7), (1024, 64, 9, 7)),
        (doubled, torch.clone, (7, 3, 9, 6), (512, 128, 16, 16)),
        (wrapped, last, (3, 9, 7, 21), (59, 133, 133, 41)),
        (flat_blur, last, (3, 5, 7, 37), (64, 56, 56, 96)),
        (heat, torch.clone, (23, 301), (105, 73088)),
    ],
)
def test_a_thread_shares_its_work_at_sizes_that_nothing_divides(function, layout, small, large):
    x = layout(torch.randn(small, generator=torch.Generator().manual_seed(0)))
    result = fuser.jit(function, device=SMALL)(x)
    torch.testing.assert_close(result, function(x.double()).float(), rtol=1e-5, atol=1e-4)

    x = torch.empty(large)
    assert judge(function, [last(x) if layout is last else x]).ratio < 1.6


def depthwise(x, w, stride):
    return F.conv2d(x, w, None, stride, 2, 1, len(w))


def wide_gradient(x, w, stride):
    taps = F.pad(x, [2] * 4).unfold(2, 5, stride).unfold(3, 5, stride)
    return (taps * x[..., ::stride, ::stride, None, None]).sum((0, 2, 3))


@pytest.mark.parametrize(
    ("function", "layout", "shape", "stride"),
    [
        (depthwise, last, (2, 11, 10, 19), 1),  # a square of windows for each thread
        (depthwise, last, (1, 9, 7, 134), 2),  # strips of channels
        (depthwise, last, (30, 7, 7, 3), 1),
        (wide_gradient, torch.clone, (3, 2, 29, 27), 2),
    ],
)
def test_wide_windows_that_a_thread_or_a_block_shares(function, layout, shape, stride):
    generator = torch.Generator().manual_seed(0)
    x = layout(torch.randn(shape, generator=generator))
    w = torch.randn(x.shape[1], 1, 5, 5, generator=generator)
    device = SimDevice(replace(SMALL.target, resident_threads=1024))

    result = fuser.jit(lambda x, w: function(x, w, stride), device=device)(x, w)
    expected = function(x.double(), w.double(), stride).float()
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("layout", [last, torch.clone])
def test_the_tails_of_a_patch_multiply_nothing(layout):
    """An infinity in the last pixel would make a NaN of a zero that stood for the next place."""

    def function(x, grad):
        taps = F.pad(x.float(), [2] * 4).unfold(2, 5, 1).unfold(3, 5, 1)
        return (taps * grad[..., None, None]).sum((0, 2, 3))

    shape = (9, 23, 23, 3) if layout is last else (9, 2, 23, 23)
    x, grad = (layout(torch.randint(1, 9, shape).bfloat16()) for _ in range(2))
    x[-1, 0, -1, -1] = torch.inf

    assert torch.equal(fuser.jit(function, device=SMALL)(x, grad), function(x, grad))


def test_a_weights_gradient_with_tails_stays_unrolled():
    x = last(torch.empty(19, 41, 41, 43, dtype=torch.bfloat16))

    assert judge(lambda x: wide_gradient(x.float(), None, 1), [x]).ratio < 3


def test_unrolled_rows_share_the_loads_of_a_convolution_of_few_channels():
    def function(x, w):
        return F.conv2d(x, w, padding=1)

    x, w = last(torch.randn(9, 23, 23, 3)), torch.randn(2, 3, 3, 3)
    result = fuser.jit(function, device=SMALL)(x, w)

    torch.testing.assert_close(result, function(x, w), rtol=1e-5, atol=1e-4)
    assert (
        judge(function, [last(torch.empty(4309, 23, 23, 3).bfloat16()), w.bfloat16()]).ratio < 2.5
    )


@pytest.mark.parametrize(("height", "branches"), [(29, False), (509, True)])
def test_the_tails_of_small_images_do_not_part_their_warps(height, branches):
    x = torch.empty(100_000 // height, 16, height, 30)

    assert ("else" in fuser.jit(blur).compile(x, device="sim").kernels[0].source) == branches


def test_wide_windows_that_leave_channels_last_read_a_transposed_copy():
    def function(x):
        return F.avg_pool2d(x, 5, 1, 2).flatten(1)

    x, eager = last(torch.randn(2, 9, 8, 11)), SimDevice(replace(SMALL.target, parallel_work=256))
    program = fuser.jit(function).compile(x, device=eager)

    torch.testing.assert_close(program(x)[0], function(x))
    assert "read across memory" in str(program.explain())
    assert judge(function, [last(torch.empty(64, 56, 56, 96))]).ratio < 2.5


@pytest.mark.parametrize("symbolic_axes", [[], [(0, 0), (0, 2), (0, 3)]])
def test_unfold_turns_its_channels_in_shared_memory(symbolic_axes):
    def function(x):
        return F.unfold(x, 3, 1, 1, 2)

    x = last(torch.randn(2, 9, 8, 11))
    program = fuser.jit(function).compile(x, device="sim", symbolic_axes=symbolic_axes)

    assert torch.equal(program(x)[0], function(x))
    assert ["__shared__" in kernel.source for kernel in program.kernels] == [True]


def filtered(x):
    return depthwise(x, x[0, :, None, :5, :5], 2)


@pytest.mark.parametrize(
    ("function", "layout", "shape", "dtype"),
    [
        (lambda x: F.max_pool2d(x, 3, 1, 1), torch.clone, (9, 5, 13, 13), torch.bfloat16),
        (lambda x: F.avg_pool2d(x, 3, 2), torch.clone, (9, 7, 10, 22), torch.float32),
        (filtered, torch.clone, (7, 8, 13, 7), torch.float32),
        (blur, last, (51, 9, 7, 3), torch.float32),
        (filter_gradient, torch.clone, (21, 8, 7, 5), torch.float32),
        (filter_gradient, torch.clone, (70, 3, 5, 5), torch.float32),
        (filter_gradient, torch.clone, (17, 37, 5, 5), torch.float32),
        (doubled, torch.clone, (7, 5, 9, 13), torch.float32),
        (wrapped, torch.clone, (7, 5, 9, 9), torch.float16),
        (lambda x: F.pad(x, [3] * 4), torch.clone, (7, 5, 15, 15), torch.float32),
    ],
)
def test_small_images_go_whole_through_shared_memory(function, layout, shape, dtype):
    """The last block is partial."""
    x = layout(torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype))
    program = fuser.jit(function).compile(x, device=SMALL)

    torch.testing.assert_close(program(x)[0], function(x), rtol=1e-5, atol=1e-4)
    assert "_tile" in program.kernels[0].source


def test_a_strips_weights_are_copied_before_its_threads_branch():
    """The last rows of each image are a tail, which some threads of a block take."""
    x, w = last(torch.randn(2, 19, 13, 32)), torch.randn(32, 1, 5, 5)
    program = fuser.jit(lambda x, w: depthwise(x, w, 1)).compile(x, w, device=SMALL)

    torch.testing.assert_close(program(x, w)[0], depthwise(x, w, 1), rtol=1e-5, atol=1e-4)
    assert ["T1_tile" in kernel.source for kernel in program.kernels] == [True]


@pytest.mark.parametrize(
    ("mode", "scale", "layout", "shape"),
    [
        ("bicubic", 2, torch.clone, (2, 3, 22, 40)),
        ("bilinear", 4, last, (1, 12, 20, 5)),
        ("bilinear", 3, torch.clone, (1, 2, 3, 15)),
    ],
)
def test_a_gradient_at_a_whole_scale_needs_no_clamps(mode, scale, layout, shape, monkeypatch):
    def function(grad):
        size = [n // scale for n in grad.shape[2:]]
        return resampling._BACKWARD(grad, size, None, mode, False)

    monkeypatch.setattr(interpolation, "ON_GPU", ContextVar("on a GPU", default=True))
    grad = layout(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    grad[0, 0, -1, -1] = torch.nan
    program = fuser.jit(function).compile(grad, device=SMALL)

    torch.testing.assert_close(program(grad)[0], function(grad), equal_nan=True)
    assert ["min(" in kernel.source for kernel in program.kernels] == [False]
