"""Writes to a part of an input store that part alone, and every read sees the right version."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.errors import BadIndexError
from tests.fuzz import stores


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, so that results are exact in any order of evaluation."""
    return torch.randint(-9, 10, shape).to(dtype)


def check(function, inputs, device, wrap=lambda x: x):
    """Compare with the plain function, and return the program."""
    ours, theirs = ([wrap(x.clone()) for x in inputs] for _ in range(2))
    jitted = fuser.jit(function, device=device)
    assert_close(jitted(*ours), function(*theirs), rtol=0, atol=0)
    assert_close(ours, theirs, rtol=0, atol=0)
    return jitted.compile(*ours)


def bytes_moved(program):
    return sum(kernel.bytes_accessed for kernel in program.kernels)


def write(cache, new):
    cache[:, 36:39] = new * 2


def read_afterwards(cache, new):
    cache[:, 36:39] = new * 2
    return cache[:, 32:40].sum(1)


def read_back(cache, new):
    cache[:, 36:39] = new * 2
    return cache[:, 35:40].sum(1), cache[1:, 37:39, 3:] + 1


def accumulate(cache, new):
    cache[:, 36:39] += new


def shift(cache, new):
    cache[:, 36:39] = new + cache[:, 35:38]


def read_on_both_sides(cache, new):
    before = cache[:, 35:39] * 1
    cache[:, 36:39] = new
    return before, cache[:, 36:40] - before


def write_through_a_view(cache, new):
    cache[1][5:11:2] = new[0]


def write_twice(cache, new):
    cache[:, 3:6] = new
    cache[:, 5:8] = cache[:, 2:5] * 2
    return cache[:, :9] + 1


def fill(cache, new):
    cache[1, -1, 3:] = 7


@pytest.mark.parametrize("wrap", [torch.as_tensor, np.asarray], ids=["torch", "numpy"])
@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (write, 1),
        (read_afterwards, 2),
        (read_back, 1),
        (accumulate, 1),
        (shift, 2),
        (read_on_both_sides, 3),
        (write_through_a_view, 1),
        (write_twice, 4),
        (fill, 1),
    ],
)
def test_a_slice_costs_what_it_holds(function, kernels, wrap, device):
    cache, new = whole(2, 700, 24), whole(2, 3, 24)
    program = check(function, [cache, new], device, wrap)
    assert len(program.kernels) <= kernels, program.explain()
    assert bytes_moved(program) < cache.nbytes / 4


def test_two_inputs_swap_slices(device):
    def swap(x, y):
        old = x[2:4].clone()
        x[2:4] = y[3:5]
        y[3:5] = old
        return x[:5] + y[:5]

    check(swap, [whole(40, 5), whole(40, 5)], device)


def test_the_old_values_may_be_a_piece_of_a_cat(device):
    def join(x, y):
        old = x[:4] * 2
        x[2:4] = y
        return torch.cat([old, x[:4]])

    check(join, [whole(40, 5, dtype=torch.bfloat16), whole(2, 5, dtype=torch.bfloat16)], device)


def test_one_program_writes_at_any_position(device):
    def step(cache, new, at):
        cache[:, at : at + 1] = new + 1
        return cache.sum(1)

    jitted, ours, theirs = fuser.jit(step, device=device), whole(2, 30, 6), torch.empty(2, 30, 6)
    theirs.copy_(ours)
    for at in (3, 4, 29, 0):
        new = whole(2, 1, 6)
        assert_close(jitted(ours, new, at), step(theirs, new, at))
        assert_close(ours, theirs)


def test_the_builder_writes_a_slice(device):
    with fuser.FusionDefinition() as fd:
        cache, new = fd.define_tensor([-1, 8]), fd.define_tensor([2, 8])
        written = fd.ops.slice_scatter(cache, fd.ops.neg(new), [5, 0], [9, 8], [2, 1])
        fd.add_output(written, alias_input=cache)
        fd.add_output(fd.ops.sum(written, [1]))
    x, y = whole(300, 8), whole(2, 8)
    expected = x.slice_scatter(-y, 0, 5, 9, 2)
    assert_close(fd.execute([x, y], device=device), [expected.sum(1)])
    assert_close(x, expected)


def scatter_rows(cache, index, new):
    cache.scatter_(1, index[None, :, None].expand(new.shape), new * 2)
    return cache[:, :9].sum(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("index", [[5], [7, 2, 699], [3, 8, 3, 3, 1]])
def test_rows_are_stored_through_an_index(index, dtype, device):
    cache, new = whole(2, 700, 24, dtype=dtype), whole(2, len(index), 24, dtype=dtype)
    program = check(scatter_rows, [cache, torch.tensor(index), new], device)
    assert "delegated" not in program.explain()
    assert bytes_moved(program) < cache.nbytes / 2


@pytest.mark.parametrize("axis", [0, 1])
def test_each_element_may_have_its_own_index(axis, device):
    def scatter(x, index, values):
        x.scatter_(axis, index, values + x[:5, :11])

    program = check(scatter, [whole(19, 21), torch.randint(19, (5, 11)), whole(5, 11)], device)
    assert "delegated" not in program.explain()


@pytest.mark.parametrize(("count", "kernels"), [(43, 2), (1500, 4)])
def test_a_gpu_compares_all_pairs_of_indices_only_if_they_are_few(count, kernels):
    def write_rows(cache, index, new):
        cache.index_copy_(0, index, new)

    index, new = torch.randint(30, (count,)), whole(count, 1).expand(count, 768)
    cache = whole(40, 768)
    expected, jitted = cache.clone(), fuser.jit(write_rows, device="sim")
    assert len(jitted.compile(cache, index, new).kernels) == kernels
    for at, row in zip(index, new):
        expected[at] = row
    jitted(cache, index, new)
    assert_close(cache, expected)


@pytest.mark.parametrize("bad", [700, -1, 2**32 + 1])
def test_a_bad_index_changes_nothing(bad, device):
    def gather_and_write(cache, index, new):
        cache[:, :3] = new
        return cache.index_select(1, index)

    cache, new = whole(2, 700, 24), whole(2, 3, 24)
    old = cache.clone()
    for function in (scatter_rows, gather_and_write):
        with pytest.raises(BadIndexError):
            fuser.jit(function, device=device)(cache, torch.tensor([1, bad, 2]), new)
        assert_close(cache, old)


@pytest.mark.parametrize("seed", range(9))
def test_random_reads_and_writes(seed):
    stores.check(seed, stores.FRONTENDS[seed % 3], "cpu" if seed % 2 else "sim")
