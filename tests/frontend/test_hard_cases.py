"""Small fusions of kinds that have broken other compilers, each against PyTorch."""

import pytest
import torch
from torch.nn.functional import pad

from fuser import DataType, FusionDefinition
from tests.frontend.interpreting import assert_close, interpret, noise

BF16 = torch.bfloat16


def columns(fd, t, start, end):
    return fd.ops.slice(t, [0] * (t.ndim - 1) + [start], [*t.shape()[:-1], end])


def cat_of_unit_and_expanded_pieces(fd):
    a, b = noise(7), noise(7, 3, seed=1)
    ta, tb = map(fd.from_pytorch, (a, b))
    pieces = [fd.ops.broadcast(ta, [False, True]), tb, fd.ops.broadcast_in_dim(ta, [7, 2], [0])]
    return [a, b], [(fd.ops.cat(pieces, 1), torch.column_stack([a, b, a, a]))]


def pad_of_an_empty_expanded_input(fd):
    t = fd.define_tensor([-1, -1], [True, None])
    padded = fd.ops.pad(t, [2, 0, 1, 1], fd.define_scalar(-1.5))
    return [torch.empty(0, 1).expand(0, 3)], [(padded, torch.full((2, 5), -1.5))]


def crop_to_one_column_that_stretches(fd):
    a, b = noise(5, 4), noise(5, 9, seed=1)
    ta, tb = (fd.from_pytorch(x, static_sizes=True) for x in (a, b))
    return [a, b], [(fd.ops.pad(ta, [-1, -2]) * tb, a[:, 1:2] * b)]


def crop_to_nothing_beside_a_shift(fd):
    a = noise(4, 5, dtype=BF16)
    t = fd.from_pytorch(a)
    nothing = fd.ops.stride_order(fd.ops.pad(t, [-1, -4]), [1, 0])
    return [a], [(nothing, a[:, :0]), (fd.ops.pad(t, [-3, 3, 2, -3]), pad(a, (-3, 3, 2, -3)))]


def uneven_slices_of_an_unaligned_input(fd):
    a = noise(1 + 5 * 21)[1:].view(5, 21)
    t = fd.from_pytorch(a, static_sizes=True)
    spans = [(0, 16), (16, 16), (5, 21), (9, 13)]
    return [a], [(-columns(fd, t, start, end), -a[:, start:end]) for start, end in spans]


def rope_that_passes_nothing_through(fd):
    x, cos, sin = noise(2, 7, 10, dtype=BF16), noise(7, 10, seed=1), noise(7, 10, seed=2)
    t, tcos, tsin = map(fd.from_pytorch, (x, cos, sin))
    negated = fd.ops.cast(-columns(fd, t, 5, 10), DataType.BFloat16)
    turned = t * tcos + fd.ops.cat([negated, columns(fd, t, 0, 5)], 2) * tsin
    result = fd.ops.cat([fd.ops.cast(turned, DataType.BFloat16), columns(fd, t, 10, 10)], 2)
    expected = x * cos + torch.cat([-x[..., 5:], x[..., :5]], 2) * sin
    return [x, cos, sin], [(result, expected.to(BF16))]


def reshape_that_mixes_expanded_and_real_axes(fd):
    a = noise(3, 4)
    wide = fd.ops.broadcast_in_dim(fd.from_pytorch(a, static_sizes=True), [3, 7, 4], [0, 2])
    result = fd.ops.reshape(fd.ops.permute(fd.ops.reshape(wide, [3, 2, 14]), [1, 0, 2]), [6, 14])
    return [a], [(result, a.repeat(1, 7).view(3, 2, 14).transpose(0, 1).reshape(6, 14))]


def expand_of_an_axis_that_is_one_only_at_run_time(fd):
    a = noise(2, 7)
    t, (rows, unit, copies) = fd.from_pytorch(a), fd.define_vector(3)
    result = fd.ops.expand(fd.ops.reshape(t, [rows, unit]), [rows, copies])
    return [a, 14, 1, 5], [(result, a.view(14, 1).expand(14, 5))]


def expand_to_zero(fd):
    a, b = noise(5, 1), torch.empty(1, 0)
    ta, tb = map(fd.from_pytorch, (a, b))
    return [a, b], [
        (fd.ops.broadcast_in_dim(ta, [5, 0], [0, 1]), torch.empty(5, 0)),
        (fd.ops.broadcast_in_dim(tb, [0, 3, 0], [0, 2]), torch.empty(0, 3, 0)),
    ]


def float_intermediate_at_a_kernel_boundary(fd):
    a = noise(3, 11, dtype=BF16)
    raised = fd.ops.segment_set(fd.from_pytorch(a) + 512.0)
    return [a], [(fd.ops.cast(raised - 512.0, DataType.BFloat16), (a.float() + 512 - 512).to(BF16))]


def signs_in_integer_division(fd):
    a, b = torch.tensor([9, -9, 9, -9, 0, -8, 2**60 + 1]), torch.tensor([4, 4, -4, -4, 3, 2, 1])
    ta, tb = map(fd.from_pytorch, (a, b))
    return [a, b], [
        (fd.ops.div(ta, tb), a.div(b, rounding_mode="trunc")),
        (fd.ops.fmod(ta, tb), a.fmod(b)),
        (fd.ops.remainder(ta, tb), a % b),
        ((ta - fd.ops.remainder(ta, tb)) / tb, a // b),
    ]


def where_of_two_scalars_spreads_their_type(fd):
    a = noise(5, 3)
    t = fd.from_pytorch(a)
    narrow = [fd.define_scalar(value, DataType.Float) for value in (0.25, -3.0)]
    factor = torch.where(a < 0, 0.25, -3.0)
    return [a], [
        (t * fd.ops.where(t < 0, 0.25, -3.0), a * factor.double()),
        (t * fd.ops.where(t < 0, *narrow), a * factor),
    ]


def pads_before_and_after_a_sum(fd):
    a = noise(5, 71, dtype=torch.int32)
    raised, sums = fd.from_pytorch(a) + 7, (a + 7).sum(1)
    return [a], [
        (fd.ops.sum(fd.ops.pad(raised, [3, 0, 2, 0]), [1]), pad(sums, (2, 0))),
        (fd.ops.pad(fd.ops.sum(raised, [1]), [0, 3]), pad(sums, (0, 3))),
    ]


def sums_of_an_empty_tensor_both_ways(fd):
    a = torch.empty(4, 0, 3)
    powers = fd.ops.exp(fd.from_pytorch(a))
    return [a], [(fd.ops.sum(powers, [axis]), a.sum(axis)) for axis in (1, 2)]


def row_and_column_reductions_with_a_tail(fd):
    a = (noise(41, 11) * 4).round()
    positive, expected = abs(fd.from_pytorch(a)) + 1.0, abs(a) + 1  # a padded row would add 1
    return [a], [
        (fd.ops.min(positive, [1]), expected.amin(1)),
        (fd.ops.sum(positive, [0]), expected.sum(0)),
    ]


def extremes_that_an_idle_lane_would_spoil(fd):
    a = noise(5, 21, dtype=torch.int32).abs() + 3
    t = fd.from_pytorch(a)
    return [a], [(fd.ops.min(t, [1]), a.amin(1)), (fd.ops.max(-t, [1]), -a.amin(1))]


def softmax_of_a_huge_product(fd):
    """The weights are 0 and 1, provided that both uses of the product round alike."""
    a = noise(7, 13)
    scores = fd.from_pytorch(a) * fd.define_scalar(None, dtype=DataType.Double)
    weights = fd.ops.exp(scores - fd.ops.max(scores, [1], True))
    return [a, -7.1e13], [(weights / fd.ops.sum(weights, [1], True), (a * -7.1e13).softmax(1))]


def counter_that_is_overwritten_while_broadcast(fd):
    steps, a = torch.tensor(6.0), noise(300, 431)
    counter, t = map(fd.from_pytorch, (steps, a))
    following = counter + 1.0
    fd.add_output(following, alias_input=counter)
    return [steps, a], [(following, steps + 1), (t / following, a / (steps + 1))]


def transpose_in_place(fd):
    a = noise(2, 75, 75)
    t = fd.from_pytorch(a, static_sizes=True)
    skew = fd.ops.permute(t, [0, 2, 1]) - t
    fd.add_output(skew, t)
    return [a], [(skew, a.mT - a)]


each_case = pytest.mark.parametrize(
    "case",
    [
        cat_of_unit_and_expanded_pieces,
        pad_of_an_empty_expanded_input,
        crop_to_one_column_that_stretches,
        crop_to_nothing_beside_a_shift,
        uneven_slices_of_an_unaligned_input,
        rope_that_passes_nothing_through,
        reshape_that_mixes_expanded_and_real_axes,
        expand_of_an_axis_that_is_one_only_at_run_time,
        expand_to_zero,
        float_intermediate_at_a_kernel_boundary,
        signs_in_integer_division,
        where_of_two_scalars_spreads_their_type,
        pads_before_and_after_a_sum,
        sums_of_an_empty_tensor_both_ways,
        row_and_column_reductions_with_a_tail,
        extremes_that_an_idle_lane_would_spoil,
        softmax_of_a_huge_product,
        counter_that_is_overwritten_while_broadcast,
        transpose_in_place,
    ],
)


def check(case, run):
    with FusionDefinition() as fd:
        inputs, outputs = case(fd)
        for tensor, _ in outputs:
            fd.add_output(tensor)
    results = run(fd, inputs)
    assert_close(results, [expected for _, expected in outputs])
    if fd.fusion.aliases:
        assert_close(inputs[:1], [outputs[0][1]])


@each_case
def test_case_by_the_reference(case):
    check(case, lambda fd, inputs: interpret(fd, *inputs))


@each_case
def test_case(case, device):
    check(case, lambda fd, inputs: fd.execute(inputs, device=device))
