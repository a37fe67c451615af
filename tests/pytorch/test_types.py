"""Half types, float8 and the default dtype, against the installed PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from fuser.frontend.translation.pointwise import float8
from tests.pytorch.comparing import Compiled, check, check_training

E4M3 = torch.float8_e4m3fn
EDGES = torch.tensor([0, 1e-3, 3.3, 448, 464, 464.1, 480, 61439, 61440, 1e9, math.inf, math.nan])


def assert_equal(found, expected):
    assert [x.dtype for x in found] == [x.dtype for x in expected]
    as_floats = ([x.float() for x in side] for side in (found, expected))
    assert_close(*as_floats, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2, torch.float8_e8m0fnu], ids=str)
def test_float8_is_cast_and_moved_in_kernels(dtype, device):
    def f(x, stored):
        moved = torch.cat([stored.roll(1), x.to(dtype)]).view(2, -1).t().contiguous()
        return x.half().to(dtype), x.double().to(dtype), moved, stored.bfloat16() * 2

    x = torch.cat([EDGES, -EDGES])
    compiled = Compiled(f, options={"device": device})
    assert_equal(compiled(x, x.to(dtype)), f(x, x.to(dtype)))
    assert not compiled.report.left
    assert_equal([fuser.jit(lambda x: x.to(dtype), device=device)(x)], [x.to(dtype)])


def test_a_pytorch_that_does_not_saturate_is_followed(monkeypatch):
    monkeypatch.setattr(float8, "_saturates", lambda torch: False)
    x = torch.cat([EDGES, -EDGES])
    expected = torch.where(x.abs() > 464, math.nan, x).to(E4M3)
    assert_equal([fuser.jit(lambda x: x.to(E4M3))(x)], [expected])


def test_block_scaling_to_float8_is_one_kernel():
    def f(x):
        blocks = x.float().unflatten(1, (-1, 128))
        scale = blocks.abs().amax(-1, keepdim=True) * (1 / 256)
        return (blocks / scale).to(E4M3).flatten(1), scale

    compiled, x = Compiled(f), torch.randn(6, 256).bfloat16()
    assert_equal(compiled(x), f(x))
    assert (compiled.report.launches, compiled.report.left) == (1, {})


def test_float8_arithmetic_is_pytorchs():
    x = torch.randn(8).to(E4M3)
    assert_equal([Compiled(lambda x: x * x)(x)], [x * x])
    with pytest.raises(RuntimeError, match="not implemented"):
        Compiled(lambda x: x + x)(x)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_default_dtype_is_followed_in_kernels(dtype):
    compiled = Compiled(lambda n: (n / 3, n.sqrt(), n > 2**24 + 0.5, torch.where(n > 5, 0.1, 2)))
    n = torch.tensor([1, 7, 2**24 + 1])
    check(compiled, n)
    torch.set_default_dtype(dtype)
    try:
        check(compiled, n)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not compiled.report.left


EXTREMES = {
    "amax": lambda x: F.silu(x * 1.1).amax(-1),
    "min": lambda x: (x.exp() + x).min(),
    "norm": lambda x: F.gelu(x + 0.1).norm(math.inf, -1),
    "clamp": lambda x: (x * 0.3 + 0.2).clamp(max=0.875),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_backward_compares_the_half_values_that_forward_had(name):
    x = torch.linspace(0.3, 4, 64).view(4, 16).bfloat16().requires_grad_()
    results = (f(x).sum() for f in (Compiled(EXTREMES[name]), EXTREMES[name]))
    assert_close(*(torch.autograd.grad(y, x) for y in results))


def test_decompositions_keep_what_a_half_kernel_keeps():
    def f(total, x, length):
        total.addcmul_(x, x, value=0.001)
        return torch._weight_norm(x * 100, length), F.softshrink(x / 300, 0.3)

    x = torch.rand(8, 16).half() * 300 + 300
    check(Compiled(f), torch.zeros_like(x), x, torch.rand(8, 1).half())


def test_dropout_scales_a_half_gradient_as_it_did_the_value():
    x = torch.ones(256, dtype=torch.bfloat16, requires_grad=True)
    seed = torch.randn_like(x)
    y = Compiled(lambda x: F.dropout(x, 0.3))(x)
    assert torch.autograd.grad(y, x, seed)[0].equal(seed * (y != 0) * (1 / 0.7))


NORMS = {
    "layer": lambda x, w: F.layer_norm(x, [16], w, w),
    "group": lambda x, w: F.group_norm(x, 2, w, w),
    "batch": lambda x, w: F.batch_norm(x, torch.zeros(16), torch.ones(16), w, w, training=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_with_float_weights_keeps_its_statistics_in_float(name):
    x, weight = (torch.randn(16, 16) + 100).bfloat16(), torch.randn(16, requires_grad=True)
    seed = torch.randn_like(x)
    found = torch.autograd.grad(Compiled(NORMS[name])(x, weight), weight, seed)
    expected = torch.autograd.grad(NORMS[name](x.float(), weight), weight, seed.float())
    assert_close(found, expected, rtol=0.01, atol=0.01)


def test_a_loss_keeps_its_inputs_type_beside_a_wider_target_or_weight():
    def losses(x, wide):
        return (
            F.huber_loss(x.detach(), wide),
            F.huber_loss(x.detach().half(), x.detach().flip(0), reduction="none"),
            F.huber_loss(x.detach()[:0], wide[:0], reduction="none"),
            F.soft_margin_loss(x, wide.sign()),
            F.binary_cross_entropy(x.sigmoid(), wide.sigmoid().float(), wide.abs()),
        )

    x, wide = torch.randn(5, 7), torch.randn(5, 7, dtype=torch.float64)
    assert_close(fuser.jit(losses)(x, wide), losses(x, wide))
    check_training(Compiled(losses), x.requires_grad_(), wide)
