"""Interpolation, and the paddings that copy from within, from jit and the backend."""

import contextvars
import math
import warnings
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import fuser
from fuser.errors import DefinitionError
from fuser.frontend.translation.moving import interpolation
from fuser.pytorch.aten import resampling as aten_resampling
from fuser.runtime.gpu.simulator import SimDevice
from fuser.target import H100
from tests.fuzz import resampling
from tests.pytorch.comparing import Compiled, check, check_training


def randn(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), **options)


def wholly_fused(function, device, **settings):
    compiled = Compiled(function, options={"device": device}, **settings)
    return compiled, lambda: not any(graph.left for graph in compiled.report.graphs)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_resampling_agrees_with_eager(seed):
    resampling.check(seed, "cpu" if seed % 4 else "sim", "backend" if seed % 6 == 3 else "jit")


def test_corners_shrinking_and_axes_of_one_element(device):
    def function(x):
        return [
            F.interpolate(x, (1, 70), mode="bilinear"),
            F.interpolate(x, (16, 5), mode="bilinear", align_corners=True),
            F.interpolate(x[:, :, :1], (3, 5)),
        ]

    compiled, is_fused = wholly_fused(function, device)
    check_training(compiled, randn(1, 3, 7, 37, requires_grad=True))
    assert is_fused()


@pytest.mark.parametrize(
    ("mode", "size", "dtype"),
    [
        ("bilinear", (20, 18), torch.float32),
        ("bilinear", (5, 36), torch.float64),
        ("bicubic", (20, 24), torch.float32),
    ],
)
def test_taps_that_repeat_with_a_period_and_their_gradient(device, mode, size, dtype):
    """On a machine so small that each thread takes several rows."""

    def gradient(grad):
        return aten_resampling._BACKWARD(grad, (10, 12), None, mode, False)

    device = (
        SimDevice(replace(H100, processors=1, resident_threads=256)) if device == "sim" else device
    )
    x = randn(2, 10, 12, 8, dtype=dtype).permute(0, 3, 1, 2)
    for function, input in (
        (lambda x: F.interpolate(x, size, mode=mode), x if mode == "bicubic" else x.contiguous()),
        (gradient, F.interpolate(x.contiguous() if mode == "bicubic" else x, size)),
    ):
        assert_close(fuser.jit(function, device=device)(input), function(input))


def test_a_fractional_scale_that_keeps_or_doubles_a_size_picks_eagers_pixels(device):
    """A CPU's kernels disagree there, and the sizes and the layout decide which one runs."""

    def function(x, wide, last):
        small = [F.interpolate(x, scale_factor=s) for s in [(1.1, 1.5), (2.1, 2.0)]]
        return *small, *(F.interpolate(y, scale_factor=(1.1, 1.0)) for y in (wide, last))

    last = randn(1, 7, 130, 4).permute(0, 3, 1, 2)
    inputs = randn(1, 3, 7, 19), last.contiguous(), last
    compiled, is_fused = wholly_fused(function, device)
    check(compiled, *inputs)
    assert is_fused()
    assert_close(fuser.jit(function, device=device)(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_padding_and_its_gradient(mode):
    compiled, is_fused = wholly_fused(lambda x: F.pad(x.relu(), (3, 1, 2, 0), mode) * 2, "cpu")
    check_training(compiled, randn(2, 3, 5, 4).permute(0, 3, 1, 2).requires_grad_())
    assert is_fused()


def test_long_rows_and_infinities():
    """Each row has trips at its ends, steady ones between, and lanes that lie far apart."""

    def function(x):
        scaled = [F.interpolate(x, None, s, "linear") for s in (2, 1.3, 1.0, 0.1)]
        return *scaled, F.pad(x, (19, 2), "reflect"), F.pad(x, (2, 40), "circular")

    x = randn(1, 2, 300)
    x[0, 0, [0, 150, 299]] = torch.tensor([math.inf, math.nan, -math.inf])
    assert_close(fuser.jit(function)(x), function(x), equal_nan=True)


def test_symbolic_sizes_serve_rows_shorter_than_a_vector():
    def function(x):
        return F.interpolate(x, scale_factor=1.5, mode="linear"), F.pad(x, (2, 1), "reflect")

    compiled = Compiled(function, dynamic=True)
    for width in (70, 5, 131):
        check_training(compiled, randn(2, 3, width, requires_grad=True))
    assert len(compiled.report.graphs) == 2


def test_a_cheap_producer_is_repeated_and_a_dear_one_is_stored():
    def kernels(producer):
        function = fuser.jit(lambda x: F.interpolate(producer(x), None, 2, "bilinear") + 1)
        return len(function.compile(randn(1, 2, 4, 4)).kernels)

    assert (kernels(torch.relu), kernels(torch.erf)) == (1, 2)


def test_a_gpus_formulas_agree_where_no_position_is_doubtful(monkeypatch):
    monkeypatch.setattr(interpolation, "ON_GPU", contextvars.ContextVar("", default=True))
    modes = "nearest", "nearest-exact", "linear"
    compiled = Compiled(lambda x: [F.interpolate(x, 17, mode=mode) for mode in modes])
    check_training(compiled, randn(1, 2, 6, requires_grad=True))


def test_what_stays_with_pytorch_says_why():
    def function(x, image):
        smooth = F.interpolate(x, 3, mode="bilinear", antialias=True)
        return smooth + 1, F.interpolate(image, 9, mode="bicubic")

    compiled = Compiled(function)
    check(compiled, randn(1, 3, 5, 7), (randn(1, 3, 5, 7).abs() * 60).byte())
    assert "uneven length" in str(compiled.report) and "fixed point" in str(compiled.report)


def test_older_names_autocast_and_function_transforms():
    def function(x):
        with torch.autocast("cpu"):
            padded = F.pad(x.bfloat16(), (1, 1, 1, 1), "reflect")
        return padded, F.upsample_nearest(x, None, 1.1), F.upsample_bilinear(x, 4)

    def slopes(x):
        return torch.func.grad(lambda y: F.interpolate(y, 9, mode="bilinear").square().sum())(x)

    with warnings.catch_warnings(action="ignore"):
        for each in (function, slopes):
            check(Compiled(each), randn(1, 2, 7, 7))
        x = randn(1, 2, 7, 7)
        assert_close(fuser.jit(function)(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, 3, 2.0),
        lambda x: F.interpolate(x, (3, 3, 3)),
        lambda x: F.interpolate(x, 3, mode="linear"),
        lambda x: F.interpolate(x, 3, align_corners=False),
        lambda x: F.interpolate(x, scale_factor=0.1),
        lambda x: F.interpolate(x[:, :0], 3),
        lambda x: F.pad(x, (1, 1), "reflect"),
        lambda x: F.pad(x, (4, 0, 0, 0), "reflect"),
        lambda x: F.pad(x, (5, 0, 0, 0), "circular"),
        lambda x: F.pad(x, (-2, -2, -2, -2), "replicate"),
        lambda x: F.pad(x, (1, 1, 1, 1), "replicate", 1.0),
    ],
)
def test_jit_refuses_what_eager_does(function):
    x = randn(1, 2, 4, 4)
    with pytest.raises((RuntimeError, ValueError)):
        function(x)
    with pytest.raises(DefinitionError):
        fuser.jit(function)(x)


def test_the_gradient_of_a_long_run_of_nearest_pixels():
    """Its last vector is a shuffle of which four lanes are used, and LLVM once picked others."""
    compiled = Compiled(lambda x: F.interpolate(x, [7, 70], mode="nearest-exact"))
    check_training(compiled, randn(1, 3, 5, 2, requires_grad=True))
