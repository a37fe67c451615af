"""Results under jit share an argument's memory where PyTorch's do, and nowhere else."""

import itertools

import pytest
import torch
from torch.nn import functional

import fuser
from tests.frontend.interpreting import assert_close, noise


def shares(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.clone(), x.clone()[1:], x[1:].clone().mT, x.clone().view(-1)),
        lambda x: (x.repeat(1, 1, 1), x.repeat(1, 2, 1)[:, :1], x.repeat(1, 1, 1, 1)),
        lambda x: (x.repeat_interleave(1, 0), x.repeat_interleave(3, 1)[:, 1]),
        lambda x: (torch.cat([x]), torch.stack([x]), torch.cat([x, x[:0]])),
        lambda x: (x.sum(1), x.amax(1, True), x.prod(1), x.amin(1), x[0, 0, 0].sum()),
        lambda x: (x.round(), x.floor(), x.ceil(), x.trunc(), x**1),
        lambda x: (x + 0, x * 1, x // 1, x & x, functional.pad(x, (0, 0))),
        lambda x: (functional.pad(x, (-1, 0)), torch.where(x == x, x, x), x[0, 0, 0].max()),
        lambda x: (x, x[1], x.mT, x.view(-1), x.contiguous(), x.to(x.dtype), x.long()),
        lambda x: (*x.chunk(2, -1), *x.unbind(1), x.squeeze(), x[None], x.flatten(1)),
        lambda x: (x.mT.contiguous(), x.transpose(0, 2).reshape(-1), x.int(), x.int()[0]),
    ],
)
def test_only_views_alias(function):
    x = noise(3, 1, 4, dtype=torch.int64)
    results, expected = fuser.jit(function)(x), function(x)
    assert_close(results, expected)
    for ours, theirs in zip(*(itertools.combinations([x, *y], 2) for y in (results, expected))):
        assert shares(*ours) == shares(*theirs)


def test_reductions_of_one_bool_or_float_are_copies():
    def function(flags, x):
        return flags.any(1), flags.all(1), x.mean(1), torch.var_mean(x, 1, correction=0)[1]

    inputs = noise(3, 1) > 0, noise(3, 1)
    results = fuser.jit(function)(*inputs)
    assert_close(results, function(*inputs))
    assert not any(shares(*pair) for pair in itertools.combinations([*inputs, *results], 2))


def test_a_clone_of_a_result_has_its_own_memory():
    def function(x):
        y = x + 1
        return y, y.clone(), y.clone()[0]

    results = fuser.jit(function)(noise(3, 4))
    assert not any(shares(*pair) for pair in itertools.combinations(results, 2))
