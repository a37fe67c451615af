"""Results under jit share memory where PyTorch's do, and changes in place mean the same."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import fuser
from fuser.errors import DefinitionError, InputError
from tests.frontend.interpreting import assert_close, check, noise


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


def assigned(key, value):
    def function(x):
        y = x * 2
        y[key] = value(y[key]) if callable(value) else value
        return y

    return function


@pytest.mark.parametrize(
    "key",
    [1, (-1, 2), np.s_[:, 1::2], np.s_[::2, ..., -5:-1:3], np.s_[None, :, -99:2], np.s_[2:1], ...],
)
def test_assignment(key):
    for value in (7, lambda old: (old + 1).flip(-1).long(), lambda old: -old[..., :1]):
        check(assigned(key, value), noise(3, 4, 6))


def test_a_change_is_seen_under_every_name_and_by_the_whole():
    def function(x):
        y = x.double()
        same, before = y.to(torch.float64), y.clone()
        y += 1
        y[0][1:] *= 3
        functional.relu(y, inplace=True)
        return same, before, y[1]

    check(function, noise(3, 4))


def test_arguments_change_in_place(device):
    def function(x, y):
        old, new = x.clone(), x + y
        x.copy_(new)
        y[1:] -= 1
        return old, new, x

    ours, theirs = ([noise(5), noise(5, seed=1)] for _ in range(2))
    results = fuser.jit(function, device=device)(*ours)
    assert_close([*results, *ours], [*function(*theirs), *theirs])
    assert [shares(x, ours[0]) for x in results] == [False, False, True]


def twice(x):
    y = x * 2
    return y, y, y[1], y.T[1:].unsqueeze(0), y.view_as(x[None]), x


def overlapping(x):
    y = (x + 1).flatten()
    return y[1:], y[:-1], y.chunk(2)[1]


def written(x):
    x[0] += 1
    return x[0], x.T[: x.size(0)], x.detach(), *x.unbind()


@pytest.mark.parametrize("function", [twice, overlapping, written, lambda x: x])
def test_results_share_memory_as_pytorch_s_do(function, device):
    jitted = fuser.jit(function, device=device)
    for columns in (4, 5, 6):
        ours, theirs = noise(3, columns), noise(3, columns)
        results, expected = [*jitted(ours)], [*function(theirs)]
        for at in range(len(results)):
            results[at].add_(1)
            expected[at].add_(1)
            assert_close([ours, *results], [theirs, *expected])
        for (a, b), (c, d) in zip(*(itertools.combinations(x, 2) for x in (results, expected))):
            assert (a is b) == (c is d)


def test_a_returned_argument_is_itself_unless_it_was_detached():
    parameter = torch.nn.Parameter(noise(3))
    with torch.no_grad():
        assert fuser.jit(lambda x: x.mul_(2))(parameter) is parameter
        assert not fuser.jit(lambda x: x.mul_(2).detach())(parameter).requires_grad


def test_the_rows_of_a_cache_so_far_are_a_view_with_no_compile_for_each():
    def append(cache, row, n):
        cache[n] = row
        return cache[: n + 1]

    jitted, ours, theirs = fuser.jit(append), torch.zeros(9, 4), torch.zeros(9, 4)
    for n, row in enumerate(noise(8, 4)):
        before = fuser.cache_info().compiles
        assert_close([jitted(ours, row, n).mul_(2), ours], [append(theirs, row, n).mul_(2), theirs])
        assert n < 4 or fuser.cache_info().compiles == before


def test_the_parts_of_one_split_need_no_common_base():
    jitted = fuser.jit(lambda x: (x + 1).chunk(4)[::3])
    assert [x.untyped_storage().nbytes() for x in jitted(noise(8))] == [8, 8]


def test_a_written_argument_may_not_overlap_another():
    jitted, x = fuser.jit(lambda a, b: a.add_(1) + b), torch.zeros(8)
    for _ in range(2):  # before there is a program, and after
        with pytest.raises(InputError, match="shares memory"):
            jitted(x[::2], x[::2])
        jitted(x[::2], x[1::2])
    assert x.tolist() == [2, 0] * 4


def stale(x):
    y = x + 1
    flat = y.view(-1)
    y *= 2
    return flat


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (stale, "since changed in place"),
        (lambda x: x.view(-1).add_(1), "since changed in place"),
        (lambda x: x.long().div_(2), "cannot be stored in place"),
        (lambda x: x[0].add_(x), "cannot be stored in place"),
        (lambda x: x.t_(), "t_ is not supported"),
        (assigned(([0], True), 1), "assignment takes"),
    ],
)
def test_changes_that_are_refused(function, message):
    with pytest.raises(DefinitionError, match=message):
        fuser.jit(function)(noise(2, 2))


@pytest.mark.parametrize(
    ("memory_format", "shape"),
    [
        (torch.contiguous_format, (2, 3, 4, 5)),
        (torch.channels_last, (2, 3, 4, 5)),
        (torch.channels_last_3d, (2, 3, 4, 5, 2)),
    ],
)
def test_a_memory_format_gives_pytorch_s_strides(memory_format, shape):
    def function(x):
        chosen, mixed = {"memory_format": memory_format}, x.transpose(1, 3)
        return (
            *(y.clone(**chosen) for y in (x, mixed, mixed + 1)),
            *(y.contiguous(**chosen) for y in (x, mixed)),
            torch.clone(mixed, memory_format=torch.preserve_format),
            mixed.to(torch.float64, **chosen),
            x.to(**chosen),
            x.half(**chosen),
            torch.zeros_like(mixed, **chosen),
        )

    for x in (noise(*shape), noise(*shape).contiguous(memory_format=memory_format)):
        results, expected = fuser.jit(function)(x), function(x)
        assert_close(results, expected)
        for ours, theirs in zip(results, expected):
            assert (ours.stride(), shares(ours, x)) == (theirs.stride(), shares(theirs, x))


def test_a_memory_format_must_suit_the_rank():
    with pytest.raises(DefinitionError, match="channels_last needs 4 axes"):
        fuser.jit(lambda x: x.clone(memory_format=torch.channels_last))(noise(3, 4))
    with pytest.raises(TypeError, match="memory_format must be one of"):
        fuser.jit(lambda x: x.clone(memory_format="F"))(noise(3, 4))


def test_a_reshape_of_symbolic_sizes_is_a_view_wherever_pytorchs_is():
    def function(x):
        return x.t().reshape(2, -1)

    jitted = fuser.jit(function)
    for shape in [(2, 1), (3, 2), (4, 2), (2, 4), (5, 2)]:
        x = torch.arange(float(shape[0] * shape[1])).view(shape)
        got, wanted = jitted(x), function(x)
        assert torch.equal(got, wanted)
        assert (got.data_ptr() == x.data_ptr()) == (wanted.data_ptr() == x.data_ptr())


@pytest.mark.parametrize("as_array", [torch.as_tensor, np.asarray])
@pytest.mark.parametrize("symbolic", [False, True])
def test_a_warm_call_refuses_an_overlap_and_changes_nothing(as_array, symbolic, device):
    def update(x, y):
        x += 1
        return y * 2

    function, memory = fuser.jit(update, device=device), as_array(np.zeros(64, np.float32))
    for length in (6, 7, 8) if symbolic else (8, 8):
        function(memory[:length], memory[32 : 32 + length])
    before = memory.tolist()
    with pytest.raises(InputError, match="argument 0 is changed in place"):
        function(memory[:8], memory[4:12])
    assert memory.tolist() == before
