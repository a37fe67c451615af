import math

import numpy as np
import pytest
import torch

import fuser
from fuser.lower.legalize.math import math_rules
from fuser.scheduler.segmenter import segment
from fuser.symbolic import DataType, Op, evaluate, node, rewrite, var
from fuser.target import Target
from fuser.transforms.exponentials import UNSEEN, narrow_exponentials
from tests.codegen.machines import assert_same
from tools.ulps import every_float, ulps

NOT_POSITIVE, NOT_SMALL = (-math.inf, 0), (UNSEEN, math.inf)

CASES = {
    "softmax": (lambda x: x.softmax(-1), NOT_POSITIVE),
    "down columns": (lambda x: (x - x.amax(0)).exp(), NOT_POSITIVE),
    "the maximum of all": (lambda x: (x - x.amax()).exp(), NOT_POSITIVE),
    "the maximum of another row": (lambda x: (x - x.amax(1)).exp(), None),
    "of the row above": (lambda x: (x - x.amax(1, keepdim=True).roll(1, 0)).exp(), None),
    "of the first row": (lambda x: (x - x.amax(1, keepdim=True)[:1]).exp(), None),
    "of part of the row": (lambda x: (x - x[:, :3].amax(1, keepdim=True)).exp(), None),
    "of another tensor": (lambda x: (2 * x - x.amax(1, keepdim=True)).exp(), None),
    "the minimum": (lambda x: (x - x.amin(1, keepdim=True)).exp(), None),
    "the other way round": (lambda x: (x.amax(1, keepdim=True) - x).exp(), None),
    "sigmoid": (lambda x: x.sigmoid(), NOT_SMALL),
    "minus one": (lambda x: x.exp() + -1, NOT_SMALL),
    "plus little": (lambda x: x.exp() + 1e-20, None),
    "also returned": (lambda x: ((y := x.exp()) + 1, y), None),
    "also divided": (lambda x: (y := x.exp()) / (y + 1), None),
}


@pytest.mark.parametrize("name", CASES)
def test_a_range_is_narrowed_only_where_that_changes_nothing(name, monkeypatch):
    function, expected = CASES[name]
    ranges = set()

    def spy(fusion):
        narrow_exponentials(fusion)
        ranges.update(x.arg for x in fusion.exprs if getattr(x, "op", None) is Op.EXP)

    monkeypatch.setattr(segment, "narrow_exponentials", spy)
    x = 30 * torch.from_numpy(np.random.default_rng(0).standard_normal((32, 32), np.float32))

    torch.testing.assert_close(
        fuser.jit(function)(x), function(x), rtol=1e-6, atol=1e-37, equal_nan=True
    )

    assert ranges == {expected}


@pytest.mark.parametrize("has_fma", [True, False])
@pytest.mark.parametrize("scale_lanes", [0, 1])
def test_each_recipe_has_the_bits_of_the_whole(has_fma, scale_lanes):
    def exp(values, span, scale_lanes=scale_lanes):
        x = var("x", DataType.Float)
        rules = math_rules(Target("cpu", 16, has_fma=has_fma, scale_lanes=scale_lanes))
        return evaluate(rewrite(node(Op.EXP, x.dtype, (x,), span), rules), {x: values})

    edges = np.array([np.inf, -np.inf, np.nan, 0, -0.0, 88.72283, 88.72284], "f")
    x = np.concatenate([edges, every_float(100_003), np.linspace(-200, 90, 50_000, dtype="f")])
    with np.errstate(all="ignore"):
        whole, below = exp(x, None, scale_lanes=0), ~(x > 0)
        assert_same(exp(x[below], NOT_POSITIVE), whole[below])
        for one in np.float32([1, -1]):
            assert_same(exp(x, NOT_SMALL) + one, whole + one)


def hard_arguments():
    """Every exponent, the whole of the finite range, and each Float near its two ends."""
    edges = np.array([np.inf, -np.inf, np.nan, 0, -0.0, 3.4e38, -3.4e38], "f")
    ends = np.array([88.72284, -87.33654, -103.97208], "f").view(np.int32)
    near = (ends[:, None] + np.arange(-300, 300, dtype=np.int32)).view("f").ravel()
    return np.concatenate(
        [edges, near, every_float(100_003), np.linspace(-110, 90, 50_000, dtype="f")]
    )


def allowed_ulps(device):
    """Two roundings, of which one may be in the next binade. A real ex2 errs by 2 ulps more."""
    return 1.5 if device == "sim" else 3.5


def test_a_gpus_softmax_exponential_is_accurate_down_to_zero(cuda_device):
    x = -np.abs(hard_arguments())
    function = fuser.jit(lambda x: (x - x.amax(1, keepdim=True)).exp(), device=cuda_device)
    rows = np.stack([x, np.zeros_like(x)], 1)

    actual = function(rows)

    assert "exp_not_positive" in function.compile(rows).kernels[0].source
    with np.errstate(all="ignore"):
        assert ulps(actual[:, 0], np.exp(x.astype("d"))).max() <= allowed_ulps(cuda_device)
    assert (actual[~np.isnan(x), 1] == 1).all()


def test_a_gpus_sigmoid_exponential_is_accurate_up_to_infinity(cuda_device):
    x = hard_arguments()
    function = fuser.jit(lambda x: x.exp() + 1, device=cuda_device)

    actual = function(x)

    assert "exp_not_small" in function.compile(x).kernels[0].source
    with np.errstate(all="ignore"):
        assert ulps(actual, np.exp(x.astype("d")) + 1).max() <= allowed_ulps(cuda_device) + 0.5


def test_the_copies_of_an_exponential_in_several_kernels_share_a_recipe():
    function = fuser.jit(lambda x: x.softmax(-1), device="sim", algebra=False)
    sources = [kernel.source for kernel in function.compile(np.zeros(1 << 22, "f")).kernels]
    assert len(sources) > 2
    assert any("exp_not_positive" in source for source in sources)
    assert not any("expf" in source for source in sources)


@pytest.mark.parametrize(("axes", "is_shared"), [((1,), True), ((0, 1), False)])
def test_a_gpus_softmax_shares_a_reciprocal_and_keeps_its_quotients(axes, is_shared, cuda_device):
    """Less the maximum of all, a row's sum may be too small to have a reciprocal."""

    def steps(x):
        weights = (x - x.amax(axes, keepdim=True)).exp()
        total = weights.sum(1, keepdim=True)
        return weights, total, weights / total

    x = np.random.default_rng(0).uniform(-1, 0, (512, 64)).astype("f")
    x[::2] *= np.linspace(1, 110, 256, dtype="f")[:, None]
    x[1, ::2], x[3] = -np.inf, x[3] - 95
    function = fuser.jit(steps, device=cuda_device)

    weights, total, actual = function(x)

    assert any("1.0f / " in each.source for each in function.compile(x).kernels) == is_shared
    expected, is_tiny = weights / total, weights < 2.0**-100
    np.testing.assert_array_equal(actual[~is_tiny], expected[~is_tiny])
    np.testing.assert_array_max_ulp(actual, expected, int(is_shared))


@pytest.mark.parametrize(
    ("function", "flushes"),
    [
        (lambda x: x.logsumexp(1), True),
        (lambda x: x.log_softmax(1), True),
        (lambda x: x.softmax(1), False),
        (lambda x: (x - x.amax()).exp().sum(1), False),  # most rows have no term that is 1
    ],
)
@pytest.mark.parametrize("length", [8, 40_000])
def test_a_gpu_drops_subnormals_only_beside_a_one(function, flushes, length):
    x = torch.full((2, length), -95.0)
    x[0, 3] = 0
    program = fuser.jit(function).compile(x, device="sim")
    torch.testing.assert_close(
        program(x)[0], function(x.double()).float(), rtol=1e-3, atol=1e-37 * flushes
    )
    assert any("exp_not_positive" in x.source for x in program.kernels) != flushes


@pytest.mark.parametrize("length", [5, 40_000])
def test_logsumexp_of_infinities(length, device):
    x = torch.zeros(6, length)
    x[0], x[1, 2], x[2, 1:], x[3, 0], x[4, 1] = -math.inf, math.inf, -math.inf, math.nan, 200
    x[5, :2] = torch.tensor([math.inf, math.nan])
    program = fuser.jit(lambda x: x.logsumexp(1)).compile(x, device=device)
    torch.testing.assert_close(program(x)[0], x.logsumexp(1), equal_nan=True)
