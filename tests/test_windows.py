"""Pools, convolutions and unfolds, from each front end."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from fuser import FusionDefinition
from fuser.errors import DefinitionError
from fuser.lower.kernel import For
from fuser.symbolic import Node, Op
from tests.fuzz import window_layers
from tests.pytorch.comparing import Compiled, check_training


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def trained(function, device, *arguments):
    """The ops that are left to PyTorch, once results and gradients have been found to be its."""
    compiled = Compiled(function, options={"device": device})
    check_training(compiled, *(x.requires_grad_() for x in arguments))
    return {name: why for x in compiled.report.graphs for name, why in x.reasons.items()}


def test_a_last_window_may_overhang_but_not_start_in_the_padding(device):
    def function(x):
        return (
            F.max_pool2d(x, 2, (2, 3), (1, 1), ceil_mode=True),
            F.avg_pool2d(x, (3, 4), 3, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        )

    assert not trained(function, device, torch.randn(1, 2, 5, 21) - 4)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_max_pool_picks_the_first_of_a_tie_and_the_last_nan(layout, device):
    x = torch.randint(2, (1, 5, 6, 19)).float()
    x[torch.rand(x.shape) < 0.1], x[..., :3, :4] = nan, -inf
    assert not trained(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), device, layout(x))


def test_padding_comes_after_the_prologue_at_any_stride_and_dilation(device):
    def function(x, w, bias):
        return F.conv2d(x.sigmoid(), w, bias, (2, 3), (3, 1), (2, 3), groups=3).tanh()

    shapes = (2, 3, 5, 19), (6, 1, 3, 2), (6,)
    assert not trained(function, device, *map(torch.randn, shapes))


@pytest.mark.parametrize("stride", [1, 2])
def test_many_taps_never_see_past_a_symbolic_border(stride):
    def function(x, w):
        return F.conv2d(x, w, None, stride, 2, groups=2)

    w = torch.randint(-9, 9, (2, 1, 5, 5)).float()
    program = fuser.jit(function).compile(
        torch.ones(1, 2, 21, 75), w, symbolic_axes=[(0, 2), (0, 3)]
    )
    for shape in (21, 75), (18, 67), (7, 96):
        x = torch.randint(1, 99, (1, 2, *shape)).float()
        assert torch.equal(program(x, w)[0], function(x, w))


@pytest.mark.parametrize("shape", [(1, 3, 14, 28), (1, 3, 17, 11), (1, 3, 19, 45)])
def test_many_taps_take_turns_by_columns(shape):
    def function(x, w):
        return F.conv2d(x, w, padding=(3, 2), groups=3)

    x, w = torch.randn(shape), torch.randn(3, 1, 7, 5)
    assert_close(fuser.jit(function)(x, w), function(x, w))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_wide_max_pool_passes_on_the_bits_of_its_gradient(dtype):
    backward = torch.ops.aten.adaptive_max_pool2d_backward
    x = torch.randn(1, 1, 64, 64).to(dtype)
    _, indices = F.adaptive_max_pool2d(x, (2, 4), return_indices=True)
    tiny = torch.finfo(dtype).tiny / 2
    grad = torch.tensor([-0.0, tiny, -tiny, inf, -inf, 0.1, -3, 0], dtype=dtype).view(1, 1, 2, 4)
    results = fuser.jit(lambda *xs: backward(*xs))(grad, x, indices), backward(grad, x, indices)
    assert torch.equal(*(each.view(torch.int16) for each in results))


def test_the_report_says_why_a_convolution_stays_with_the_library():
    def function(x, w):
        return F.conv1d(x, w).relu()

    reasons = trained(function, "cpu", torch.randn(1, 4, 9), torch.randn(5, 4, 3))
    assert (
        "dense" in reasons["aten.convolution"] and "dense" in reasons["aten.convolution_backward"]
    )


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_the_builder_delegates_a_dense_convolution(convert):
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([-1] * 4), fd.define_tensor([-1] * 4)
        fd.add_output(fd.ops.relu(fd.ops.convolution(x, w, None, [2, 1], 1, [1, 2], 2)))
    given = torch.randn(2, 8, 5, 6), torch.randn(10, 4, 3, 2)
    program = fd.compile([*map(convert, given)])
    (result,) = program(*map(convert, given))
    assert_close(torch.as_tensor(result), F.conv2d(*given, None, (2, 1), 1, (1, 2), 2).relu())
    assert "convolution is delegated" in program.explain()


def test_a_bias_is_loaded_after_the_sum_over_the_taps(device):
    x, w, bias = torch.randn(1, 3, 48), torch.randn(3, 1, 41), torch.randn(3)

    def function(x, w, bias):
        return F.conv1d(x, w, bias, groups=3)

    jitted = fuser.jit(function, device=device)
    assert_close(jitted(x, w, bias), function(x, w, bias))
    (kernel,) = jitted.compile(x, w, bias).kernels

    def in_order(body):
        for stmt in body:
            if not isinstance(stmt, Node):
                yield from in_order(stmt.body)
            yield stmt

    steps = list(in_order(kernel.ir.body))
    sums = [at for at, x in enumerate(steps) if isinstance(x, For) and x.reductions]
    loads = [(at, x) for at, x in enumerate(steps) if isinstance(x, Node) and x.op is Op.LOAD]
    (first,) = (at for at, x in loads if x.operands[0].arg == "T2")
    assert max(sums) < first


def test_one_kernel_serves_other_images(device):
    def function(x, scale, w):
        pooled = F.max_pool2d((x * scale).relu(), 3, 2, 1)
        return pooled, F.silu(F.conv2d(x, w, stride=2, padding=1, groups=2))

    scale, w = torch.randn(2, 1, 1), torch.randn(2, 1, 3, 3)
    program = fuser.jit(function, device=device).compile(
        torch.randn(2, 2, 7, 37), scale, w, symbolic_axes=[(0, 0), (0, 2), (0, 3)]
    )
    assert len(program.kernels) == 1
    for shape in (2, 2, 7, 37), (3, 2, 6, 53):
        x = torch.randn(shape)
        assert_close(tuple(program(x, scale, w)), function(x, scale, w))


def test_what_is_dear_or_reduced_goes_through_memory():
    def function(x):
        return F.avg_pool2d(x.exp(), 3, 1, 1).softmax(1)

    x, jitted = channels_last(torch.randn(1, 8, 30, 30)), fuser.jit(function)
    assert_close(jitted(x), function(x))
    said = jitted.compile(x).explain()
    assert "would compute each element 9 times" in said and "is reduced again" in said


def test_jit_has_pytorchs_forms_and_strides():
    def function(x, w):
        return (
            F.conv2d(x, w, padding="same", groups=4),
            F.conv2d(x[0], w, padding="valid", dilation=2, groups=4),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.avg_pool1d(x[0], 3, 2),
            F.adaptive_max_pool2d(x, (3, None), return_indices=True),
            F.adaptive_max_pool2d(x, 1, return_indices=True)[1].flatten(1),
            F.adaptive_avg_pool2d(x, 1).flatten(1),
            F.max_pool2d(x.int(), 2),
            F.unfold(x, (2, 3), padding=1),
            x.unfold(3, 3, 2),
        )

    x, w = channels_last(4 * torch.randn(2, 4, 6, 7)), torch.randn(4, 1, 3, 3)
    results = fuser.jit(function)(x, w)
    assert_close(results, function(x, w), check_stride=True)
    assert results[-1].data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.max_pool2d(x, 7), "does not fit"),
        (lambda x: F.max_pool2d(x, 3, padding=2), "at most half"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=0), "divisor_override"),
        (lambda x: F.conv2d(x, x[:, :2]), "do not suit"),
        (lambda x: F.conv2d(x, x.double()), "one float type"),
        (lambda x: x.unfold(1, 2, 0), "at least 1"),
    ],
)
def test_jit_refuses_what_pytorch_does(function, message):
    x = torch.randn(1, 3, 6, 6)
    with pytest.raises(RuntimeError):
        function(x)
    with pytest.raises(DefinitionError, match=message):
        fuser.jit(function)(x)


def test_a_pool_in_place_overwrites_no_element_that_another_reads(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.avg_pool(x, [3], 1, 1), alias_input=x)
    given = torch.randn(3, 40)
    expected = F.avg_pool1d(given, 3, 1, 1)
    fd.execute([given], device=device)
    assert_close(given, expected)


@pytest.mark.parametrize("seed", [0, 1, 2, 75])
def test_random_layers_have_eagers_gradients(seed):
    window_layers.check(seed, "sim" if seed == 75 else "cpu")
