"""Matrix products in kernels, where other compilers have gone wrong. Nothing is delegated."""

import copy
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn
from torch.utils._pytree import tree_leaves

import fuser
from fuser.pytorch import report

TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 2e-4}


def compiled(function, device, **settings):
    options = {"device": device, "products": "fuser"}
    return torch.compile(function, backend="fuser", options=options, fullgraph=True, **settings)


def assert_same(found, expected):
    """A sum may cancel, so each error is measured against a typical element too."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        rtol = TOLERANCES.get(theirs.dtype, 0)
        sizes = theirs.detach().double().abs()
        typical = sizes[sizes > 0].median().nan_to_num().item()
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=rtol * typical, equal_nan=True)


def results_and_gradients(function, inputs):
    inputs = copy.deepcopy(inputs)
    results = tree_leaves(function(*inputs))
    if not (leaves := [x for x in inputs if x.requires_grad]):
        return results
    generator = torch.Generator().manual_seed(1)
    seeds = [randn(x.shape, generator=generator) for x in results]
    return results, torch.autograd.grad(results, leaves, seeds)


def check(function, device, *calls, **settings):
    fast = compiled(function, device, **settings)
    for inputs in calls:
        assert_same(*(results_and_gradients(x, inputs) for x in (fast, function)))
    assert not any(x.endswith(("mm", "mv", "dot")) for x in report(fast).left)
    assert all(len(x.kernels) == len(x.plan.steps) for x in report(fast).programs)
    return report(fast)


def learned(*shape):
    return randn(shape, requires_grad=True)


def fenced(x):
    """The same values as an unaligned view, with NaN on every side."""
    return F.pad(x, (3, 18, 1, 17), value=nan)[..., 1:-17, 3:-18]


def test_a_tail_is_not_summed_though_the_prologue_does_not_keep_zero(device):
    def function(x, w):
        return (x.cos() @ w.reciprocal()).tanh(), F.linear(x.sigmoid(), w.T.log())

    w = fenced(torch.rand(70, 45) + 2)
    check(function, device, [fenced(randn(37, 70)), w], [fenced(randn(1, 70)), w], dynamic=False)


def test_operands_are_views(device):
    def function(x, w, signal):
        return (
            x[:35].T @ w[1],
            x[5:, 1::2] @ w[2, :19],
            x[3, :35].expand(9, 35) @ w[1:],
            signal[1:].unfold(0, 35, 3) @ w[0],
            w[2] @ w[2].T,
        )

    check(function, device, [learned(37, 38), learned(3, 35, 21), learned(100)])


def test_a_product_has_several_users(device):
    def function(x, w, bias):
        y = F.linear(x, w, bias)
        z = y.relu()
        return y, z, (z @ w + x).square().mean(-1), y.sum(0)

    check(function, device, [learned(19, 35), learned(21, 35), learned(21)])


def test_an_addend_that_beta_switches_off_is_not_read(device, products):
    def function(c, a, b):
        return (
            torch.addmm(c, a[0], b[0], beta=0, alpha=0.5).relu(),
            torch.addmm(c[0], a[0, :1], b[1], beta=0),
            torch.addmv(c[:, 0], a[1], b[0, :, 0], beta=0),
            torch.baddbmm(c, a, b, beta=0.0),
            torch.addbmm(c, a, b, beta=0),
        )

    inputs = [torch.tensor([nan, inf, -inf]).repeat(19, 7), randn(2, 19, 35), randn(2, 35, 21)]
    if products == "fuser":
        check(function, device, inputs)
    assert_same(fuser.jit(function, device=device, products=products)(*inputs), function(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_factors_that_alpha_switches_off_are_read_only_in_half_types(dtype):
    def function(c, a, b):
        return (
            torch.addmm(c, a[0], b[0], alpha=0),
            torch.addmm(c[0], a[0], b[1], alpha=0.0, beta=-2),
            torch.addmm(c / 0, a[0], b[1], alpha=0, beta=0),
            torch.addmv(c[:, 0], a[1], b[0, :, 0], alpha=0),
            torch.baddbmm(c, a, b, alpha=0),
            torch.addbmm(c, a, b, alpha=0),
        )

    inputs = [x.to(dtype) for x in (randn(19, 21), randn(2, 19, 35), randn(2, 35, 21))]
    inputs[1][:, 3, 4], inputs[2][:, 5, 6] = nan, inf
    compiled = torch.compile(function, backend="fuser", options={"products": "fuser"})
    for ours in (compiled, fuser.jit(function), fuser.jit(function, products="library")):
        assert_same(ours(*inputs), function(*inputs))


def test_a_sum_of_no_terms_keeps_its_epilogue(device):
    def function(a, b, c):
        return (a @ b).cos(), torch.addmm(c, a[0], b, beta=-3), a @ b[:, 0], a[:, :0] @ b

    check(function, device, *([randn(2, 7, k), randn(k, 9), randn(9)] for k in (0, 5, 0)))


def test_extreme_bytes_neither_saturate_nor_overflow(device):
    def function(x, w, scale):
        unsigned = x.view(torch.uint8).int()
        scaled = F.linear(x.float(), w.float() * scale)
        whole = [torch._int_mm(rows, w.T) for rows in (x, x.view(torch.uint8))]
        return x.int() @ w.int().T, unsigned @ w.int().T, scaled, *whole

    extremes = torch.tensor([-128, -127, -1, 127], dtype=torch.int8)
    x, w = extremes[randint(4, (19, 300))], extremes[randint(4, (21, 300))]
    x[0], w[0], w[1] = -128, -128, 127
    scale = torch.rand(21, 1)
    check(function, device, [x, w, scale], [x[:1], w, scale], dynamic=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_add_in_float_and_take_alpha_there(dtype, device):
    def function(x, w, bias):
        return torch.addmm(bias, x, w.T, alpha=2**-6), F.linear(x[:1] / 64, w), w @ (x[0] / 64)

    inputs = [randint(4, 9, (7, 4100)), randint(4, 9, (19, 4100)), randn(19)]
    check(function, device, [x.to(dtype) for x in inputs])


def test_weights_may_change_between_calls(device):
    layer = torch.nn.Linear(70, 45).requires_grad_(False)
    fast, inputs = compiled(layer, device, dynamic=False), [randn(37, 70), randn(1, 70)]
    for change in (
        lambda: None,
        layer.weight.neg_,
        lambda: layer.weight.data[23, 41].add_(5),
        lambda: layer.weight.numpy()[7].fill(1),
        lambda: setattr(layer.weight, "data", randn(45, 70)),
        lambda: layer.load_state_dict(torch.nn.Linear(70, 45).state_dict(), assign=True),
    ):
        with torch.no_grad():
            change()
            assert_same([*map(fast, inputs)], [*map(layer, inputs)])


def test_sizes_are_symbolic_forward_and_backward(device):
    def function(x, w, keys):
        return F.linear(x, w).tanh() @ keys.mT

    calls = ([learned(b, t, 12), learned(n, 12), learned(b, 6, n)] for b, t, n in SIZES)
    assert len(check(function, device, *calls, dynamic=True).graphs) == 2


SIZES = [(2, 5, 9), (3, 21, 17)]


def test_autocast_rounds_the_operands(device):
    layer, x = torch.nn.Linear(40, 24).requires_grad_(False), randn(5, 40)
    with torch.autocast("cpu"):
        check(layer, device, [x])


def test_a_product_of_inner_size_one_is_a_multiply():
    def function(frequencies, positions):
        angles = (frequencies[None, :, None] @ positions[:, None].float()).mT
        return torch.cat([angles, angles], -1).cos()

    fast = torch.compile(function, backend="fuser", options={"products": "library"})
    inputs = torch.rand(8), torch.arange(10).view(2, 5)
    assert_same(fast(*inputs), function(*inputs))
    assert (report(fast).launches, report(fast).left) == (1, {})


def test_equal_layers_share_regions_from_the_norm_to_the_epilogue():
    def function(x, layers):
        for gate, up, down in layers:
            h = F.rms_norm(x, [16])
            x = x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)
        return x

    layers = [[randn(shape) / 4 for shape in [(24, 16), (24, 16), (16, 24)]] for _ in range(5)]
    fast, x = compiled(function, "cpu"), randn(2, 3, 16)
    assert_same(fast(x, layers), function(x, layers))
    names = "aten.rsqrt", "aten.mm", "aten.silu"
    found = [(x.calls, *(x.ops[name] for name in names)) for x in report(fast).regions]
    assert found == [(5, 1, 2, 1), (5, 0, 1, 0)]


def test_a_region_has_a_bounded_number_of_products():
    def function(x, experts):
        return [x.sin() @ w for w in experts]

    inputs = randn(3, 4), [randn(4, 4) for _ in range(24)]
    fast = compiled(function, "cpu")
    assert_same(fast(*inputs), function(*inputs))
    assert [(x.calls, x.ops["aten.mm"]) for x in report(fast).regions] == [(1, 8), (2, 8)]
