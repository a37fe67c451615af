"""Reductions along memory on a GPU: their values, their accesses and their estimated times."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.errors import InputError
from fuser.runtime.gpu.simulator import SimDevice
from fuser.target import H100
from tools.sweep import judge

SMALL = SimDevice(replace(H100, processors=1))  # a few rows get the schedule of thousands


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def softmax(x):
    return x.float().softmax(-1).to(x.dtype)


def batch_norm(x):
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-5)


def all_axes(*inputs):
    return [(at, axis) for at, x in enumerate(inputs) for axis, n in enumerate(x.shape) if n > 1]


@pytest.mark.parametrize(("first", "others"), [(48, (40, 64)), (2880, (2056, 4096))])
def test_a_symbolic_row_is_read_once_by_whole_vectors(first, others):
    x = randn(3, first, dtype=torch.bfloat16)
    program = fuser.jit(softmax).compile(x, device=SMALL, symbolic_axes=all_axes(x))

    for length in (first, *others):
        x = randn(5, length, dtype=torch.bfloat16)
        torch.testing.assert_close(program(x)[0], softmax(x))
        traffic = program.profile([x]).kernels[0].tensors["T0"]
        assert (traffic.bytes_loaded, {*traffic.loads}) == (x.nbytes, {16})


def test_short_symbolic_rows_share_a_warp():
    x = randn(70, 12)
    program = fuser.jit(softmax).compile(x, device=SMALL, symbolic_axes=all_axes(x))

    torch.testing.assert_close(program(x)[0], softmax(x))
    assert program.kernels[0].ir.block[0] <= 4


def test_small_rows_of_many_lengths_share_a_program_that_large_ones_do_not_get():
    function = fuser.jit(lambda x: x.amax(-1), device=SMALL)
    before = fuser.cache_info().compiles
    for x in (randn(2, length) for length in range(20, 1000, 29)):
        torch.testing.assert_close(function(x), x.amax(-1))
    assert fuser.cache_info().compiles - before == 4  # static, narrow twice, and wide

    for x in randn(300, 1000), randn(290, 1024):
        torch.testing.assert_close(function(x), x.amax(-1))
    assert fuser.cache_info().compiles - before == 5


def test_a_program_takes_sizes_outside_its_narrow_classes_by_one_more_compile():
    x = randn(3, 64)
    program = fuser.jit(softmax).compile(x, device=SMALL, symbolic_axes=all_axes(x))
    before = fuser.cache_info().compiles

    for x in randn(2, 7), randn(9, 1000), randn(3, 63):
        torch.testing.assert_close(program(x)[0], softmax(x))
        assert program.profile([x]).kernels[0].tensors["T0"].bytes_loaded >= x.nbytes
    assert fuser.cache_info().compiles - before == 1
    with pytest.raises(InputError, match="holds only while"):
        program(randn(2, 1025))


def test_a_row_of_symbolic_length_is_overwritten_in_place():
    def scale(x, weight):
        x *= weight

    x, weight = randn(3, 64), randn(64)
    program = fuser.jit(scale).compile(x, weight, device=SMALL, symbolic_axes=all_axes(x, weight))
    x, weight = randn(6, 200), randn(200)
    expected = x * weight
    program(x, weight)

    torch.testing.assert_close(x, expected)
    assert len(program.kernels) == 1 and "float4" in program.kernels[0].source


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(45, 3, 7, 7), (5, 2, 13, 13), (3, 2, 28, 28), (700, 2, 7, 7)])
def test_a_row_in_several_runs(shape, symbolic):
    x = randn(*shape)
    program = fuser.jit(batch_norm).compile(x, device=SMALL, symbolic_axes=all_axes(x) * symbolic)
    torch.testing.assert_close(program(x)[0], batch_norm(x))


@pytest.mark.parametrize("length", [5, 197, 2857, 16385, 50257])
def test_odd_rows(length):
    x, weight = randn(2, length, dtype=torch.bfloat16), randn(length, dtype=torch.bfloat16)
    for function in (lambda x, w: softmax(x) * w), (lambda x, w: F.layer_norm(x, [length], w)):
        result = fuser.jit(function, device=SMALL)(x, weight)
        torch.testing.assert_close(result, function(x, weight))


def rms_norm(x, weight):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(1, 20_000), (3, 50_257), (7, 17_000)])
def test_a_few_long_rows_take_two_kernels(shape, symbolic):
    x, weight = randn(*shape), randn(shape[1])
    for function in rms_norm, lambda x, w: (x * w).softmax(-1):
        axes = all_axes(x, weight) * symbolic
        program = fuser.jit(function).compile(x, weight, device="sim", symbolic_axes=axes)

        torch.testing.assert_close(
            program(x, weight)[0], function(x.double(), weight.double()).float(), atol=0, rtol=1e-5
        )
        assert len(program.kernels) == 2


def test_a_plain_sum_of_one_row_is_divided_later_than_a_norm():
    x = randn(1, 20_000)
    assert len(fuser.jit(lambda x: x.sum(-1)).compile(x, device="sim").kernels) == 1


@pytest.mark.parametrize("length", [40_000, 600_001])
def test_a_row_that_is_read_backwards_keeps_its_order(length):
    x = torch.arange(float(length)).expand(2, -1).contiguous()
    result = fuser.jit(lambda x: x - x.amax(-1, keepdim=True), device=SMALL)(x)
    assert torch.equal(result, x - (length - 1))


@pytest.mark.parametrize("length", [512, 4096])
def test_independent_sums_share_a_barrier(length):
    def function(x, y):
        return (x - x.amax(-1, keepdim=True)) * y.amin(-1, keepdim=True) + y.sum(-1, keepdim=True)

    x, y = randn(2, 3, length).mul(4).round()
    program = fuser.jit(function).compile(x, y, device="sim")

    assert torch.equal(program(x, y)[0], function(x, y))
    assert program.kernels[0].executable.binary.ptx.count("bar.sync") == 1


@pytest.mark.parametrize(
    ("shape", "threads"), [((301, 5), 2), ((333, 23), 2), ((290, 49), 2), ((101, 161), 16)]
)
def test_short_odd_rows_go_through_shared_memory(shape, threads):
    x = randn(*shape, dtype=torch.bfloat16).repeat(2, 1)
    program = fuser.jit(softmax).compile(x, device=SMALL)

    torch.testing.assert_close(program(x)[0], softmax(x))
    assert program.kernels[0].ir.block[0] <= threads
    assert 16 in program.profile([x]).kernels[0].tensors["T0"].loads


@pytest.mark.parametrize(("rows", "classes"), [(300, 5), (1001, 28), (70, 23)])
def test_a_total_over_short_rows(rows, classes):
    x, labels = randn(rows, classes), torch.arange(rows) % classes
    result = fuser.jit(F.cross_entropy, device="sim")(x, labels)
    torch.testing.assert_close(result, F.cross_entropy(x, labels))


def loss(x):
    return x.float().logsumexp(-1).mean()


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("function", "shape", "most"),
    [
        (loss, (1_000_000, 28), 1.8),
        (softmax, (512, 65_536), 1.45),
        (softmax, (2832, 2857), 1.6),
        (lambda x: x.float().sum(-1), (12, 3_000_001), 1.3),
        (lambda x: x.float().sum(-1), (4_000_000, 11), 1.5),
        (softmax, (4_000_000, 14), 2),
    ],
    ids=["total", "long", "odd", "few odd", "short", "short and stored"],
)
def test_rows_are_estimated_near_the_limit(function, shape, most, symbolic):
    assert judge(function, [torch.empty(shape, dtype=torch.bfloat16)], symbolic).ratio < most


def test_labels_do_not_count_as_rows():
    x, labels = randn(600, 13, dtype=torch.bfloat16), torch.arange(600) % 13

    def losses(x, labels):
        return F.cross_entropy(x.float(), labels, reduction="none")

    program = fuser.jit(losses).compile(x, labels, device=SMALL)
    torch.testing.assert_close(program(x, labels)[0], losses(x, labels))
    assert program.kernels[0].ir.block[0] <= 2


def test_a_long_row_is_held_only_if_it_is_stored():
    x = torch.empty(1024, 30_000, dtype=torch.bfloat16)
    assert "in one pass" not in judge(softmax, [x]).program.explain()
    assert judge(lambda x: x.float().logsumexp(-1), [x]).ratio < 1.2


def cross_entropy_backward(labels, log_probabilities):
    """As autograd has it. The terms of its sum are read from no row in memory."""
    hot = torch.where(torch.arange(log_probabilities.shape[1]) == labels, -0.25, 0.0)
    return hot - log_probabilities.exp() * hot.sum(1, keepdim=True)


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("classes", [20, 100, 5003])
def test_a_sum_of_one_hot_rows(classes, is_symbolic):
    inputs = torch.tensor([[3], [-100], [classes - 1]]), randn(3, classes)
    axes = all_axes(*inputs) if is_symbolic else []
    program = fuser.jit(cross_entropy_backward).compile(*inputs, device=SMALL, symbolic_axes=axes)
    torch.testing.assert_close(program(*inputs)[0], cross_entropy_backward(*inputs))


def test_threads_share_the_sum_of_a_one_hot_row():
    inputs = torch.zeros(1024, 1, dtype=torch.long), torch.empty(1024, 8191)
    program = fuser.jit(cross_entropy_backward).compile(*inputs, device="sim")
    copy = fuser.jit(torch.clone).compile(inputs[1], device="sim")
    assert program.estimate().seconds < 1.5 * copy.estimate().seconds


def group_norm(x):
    return F.silu(F.group_norm(x.permute(0, 3, 1, 2), 32))


@pytest.mark.parametrize("shape", [(64, 56, 56, 64), (2, 64, 64, 320), (1, 128, 128, 512)])
def test_a_group_norm_with_channels_last_goes_down_columns(shape):
    assert judge(group_norm, [torch.empty(shape, dtype=torch.bfloat16)]).ratio < 1.7


def test_groups_of_channels_are_added_after_their_columns():
    x, card = randn(2, 12, 12, 96) + 3, SimDevice(replace(H100, processors=4, parallel_work=1024))
    program = fuser.jit(group_norm).compile(x, device=card)
    assert len(program.kernels) > 1
    torch.testing.assert_close(program(x)[0], group_norm(x.double()).float())


def scaled_columns(s, v):
    return (v * s.square().mean(1).rsqrt()[:, None, None]).tanh().amax(1)


def rows_beside_columns(s, v):
    return s.sum(1), (v * s[..., None]).tanh().sum(1)


@pytest.mark.parametrize("function", [scaled_columns, rows_beside_columns])
@pytest.mark.parametrize(
    "shape", [(1200, 1200, 2), (300, 4096, 8), (32, 65536, 3), (256, 197, 384)]
)
def test_a_row_sum_leaves_a_long_column_its_threads(function, shape):
    assert judge(function, [torch.empty(shape[:2]), torch.empty(shape)]).ratio < 1.6


@pytest.mark.parametrize("function", [scaled_columns, rows_beside_columns])
def test_the_values_of_row_sums_and_long_columns(function):
    inputs = randn(40, 600), randn(40, 600, 3)
    ours = fuser.jit(function, device="sim")(*inputs)
    expected = function(*(x.double() for x in inputs))
    torch.testing.assert_close(ours, expected, check_dtype=False, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 66_001, 3), (2, 33_000, 5), (1, 4_099, 33), (3, 9_001, 7)])
@pytest.mark.parametrize(
    "function", [lambda x: x.sum(1), lambda x: x.var(1), lambda x: x.argmax(1)]
)
def test_thin_rows_are_added_abreast(function, shape):
    x, card = randn(*shape), SimDevice(replace(H100, processors=2))
    program = fuser.jit(function).compile(x, device=card)
    assert len(program.kernels) == 2
    expected = function(x.double())
    torch.testing.assert_close(program(x)[0], expected, check_dtype=False, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("shape", [(197, 72_660, 3), (1, 704_257, 55)])
def test_thin_rows_of_halves_keep_memory_busy(shape):
    assert judge(lambda x: x.sum(1), [torch.empty(shape, dtype=torch.bfloat16)]).ratio < 1.25
