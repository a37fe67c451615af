"""The operations that are spelled with others, against PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F

from fuser import DataType
from fuser.errors import DefinitionError, InputError
from tests.ops.running import check, define, indices, noise


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 4, 6), torch.bfloat16), ((5, 1), torch.bool), ((0, 3), torch.int32)]
)
def test_triu_selects_and_does_not_multiply(shape, dtype, device):
    x = torch.full(shape, math.inf).to(dtype)

    def build(ops, x):
        return ops.triu(x), ops.triu(x, -2), ops.triu(x, diagonal=3), ops.triu(x, 99)

    check(build, [x], tuple(x.triu(diagonal) for diagonal in (0, -2, 3, 99)), device)


def test_select_at_a_constant_or_a_size_is_a_view():
    def build(ops, x):
        return ops.select(x, 2, 0), ops.select(x, ops.sub(x.size(1), 1), dim=-2)

    x = noise(3, 4, 5)
    assert check(build, [x], (x[2], x[:, -1]), "cpu").kernels == []


def test_select_at_an_input_compiles_once_and_checks(device):
    x = noise(3, 4, 5)
    program = check(lambda ops, x, at: ops.select(ops.neg(x), at, 1), [x, 1], -x[:, 1], device)
    assert torch.equal(program(x, 3)[0], -x[:, 3])
    for bad in (-1, 4):
        with pytest.raises(InputError, match="out of range"):
            program(x, bad)


@pytest.mark.parametrize("shape", [(), (2, 3), (1, 5), (2, 0)])
def test_embedding_fuses_with_its_reader(shape, device):
    def build(ops, ids, weight):
        return ops.abs(ops.embedding_fwd(ids, weight, 0, None, 2.0, False, False))

    ids, weight = indices(*shape, below=7), noise(7, 8, dtype=torch.bfloat16)
    assert len(check(build, [ids, weight], F.embedding(ids, weight).abs(), device).kernels) <= 1


@pytest.mark.parametrize("order", [None, 1.0, math.inf])
def test_embedding_limits_norms(order):
    def build(ops, ids, weight, limit):
        return ops.embedding_fwd(ids, weight, max_norm=limit, norm_type=order)

    ids, weight = indices(2, 6, below=7), noise(7, 3)
    expected = F.embedding(ids, weight.clone(), max_norm=1.25, norm_type=order or 2)
    check(build, [ids, weight, 1.25], expected, "cpu")


def test_sizes_as_scalars():
    def build(ops, x):
        rows, columns = ops.tensor_sizes(x)
        return ops.full([ops.at(ops.shape(x), index=-1), rows], columns, DataType.Int)

    check(build, [noise(2, 3)], torch.full((3, 2), 3), "cpu")


@pytest.mark.parametrize(
    ("training", "channels_last"), [(True, False), (True, True), (False, False)]
)
def test_batch_norm(training, channels_last, device):
    def build(ops, *operands):
        return ops.batch_norm(*operands, training, channels_last)

    x, weight, bias, mean = (noise(*s, seed=at) for at, s in enumerate([(4, 3, 5), [3], [3], [3]]))
    variance = weight.abs() + 1
    running = [mean.clone(), variance.clone()]
    result, *saved = torch.native_batch_norm(x, weight, bias, *running, training, 0.25, 0.01)
    if not training:
        saved = [mean, (variance + 0.01).rsqrt()]
    if channels_last:
        x, result = x.transpose(1, 2), result.transpose(1, 2)
    inputs = [x, weight, bias, mean, variance, 0.25, 0.01]
    torch.testing.assert_close(
        define(build, *inputs).execute(inputs, device=device), [result, *saved]
    )
    torch.testing.assert_close([mean, variance], running)


def test_batch_norm_updates_narrow_statistics_through_their_casts():
    def build(ops, x, *running):
        wide = [ops.cast(tensor, DataType.Float) for tensor in running]
        return ops.batch_norm(x, None, None, *wide, 0.5, 1e-5, True)[0]

    inputs = [noise(6, 3).half(), torch.zeros(3).half(), torch.ones(3).half()]
    x, mean, variance = (tensor.float() for tensor in inputs)
    expected = F.batch_norm(x, mean, variance, training=True, momentum=0.5)
    torch.testing.assert_close(define(build, *inputs).execute(inputs), [expected])
    torch.testing.assert_close(inputs[1:], [mean.half(), variance.half()])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ops, x, v: ops.triu(v), "needs two"),
        (lambda ops, x, v: ops.triu(x, 0.5), "integer"),
        (lambda ops, x, v: ops.select(x, 2, 0), "out of range"),
        (lambda ops, x, v: ops.select(x, -1, 0), "do not wrap"),
        (lambda ops, x, v: ops.at(x.shape(), 2), "out of range"),
        (lambda ops, x, v: ops.embedding_fwd(v, x), "integer"),
        (lambda ops, x, v: ops.embedding_fwd(x, v), "two axes"),
        (lambda ops, x, v: ops.batch_norm(x, v, None, None, None, 0.1, 0.1, True), "channels"),
        (lambda ops, x, v: ops.batch_norm(x, None, None, v, None, 0.1, 0.1, True), "both"),
    ],
)
def test_refusals(build, message):
    inputs = [noise(2, 3), noise(4)]
    with pytest.raises((DefinitionError, InputError), match=message):
        define(build, *inputs).bind(inputs)
