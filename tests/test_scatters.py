"""Stores through an index, whose repeats are combined in order, by atomics, or dropped."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from fuser.errors import BadIndexError, InputError, ScheduleError
from fuser.ir import ParallelType
from fuser.lower.dump import dump
from fuser.runtime import CpuDevice, assembly, host_target
from fuser.transforms.scatters import IN_TURN
from tests.pytorch.comparing import Compiled
from tests.test_stores import bytes_moved, check, whole

MANY = IN_TURN + 9
# It shares out the smallest of stores.
BUSY = CpuDevice(replace(host_target(), processors=3, parallel_work=64))


def is_ours(program):
    return "delegated" not in program.explain()


def has_atomics(program):
    return any("red.global" in kernel.source for kernel in program.kernels)


def sums(x, index, rows):
    return (
        x.index_add(0, index, rows * 2, alpha=-2).relu(),
        x.t().index_add(1, index, x[index].t()),
        x[:, 0].scatter_add(0, index, rows[:, 1]),
        x.scatter_add(0, (index[:, None] + rows.long()) % len(x), rows),
    )


def test_repeats_add_up(device):
    inputs = [whole(7, 24), torch.randint(7, (MANY,)), whole(MANY, 24)]
    program = check(sums, inputs, device)
    assert is_ours(program)
    assert has_atomics(program) == (device == "sim")


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.bool])
def test_other_types_add_up(dtype, device):
    x, rows = (whole(n, 16).sign().to(dtype) for n in (90, MANY))
    check(lambda x, i, y: x.index_add(0, i, y), [x, torch.randint(90, (MANY,)), rows], device)


@pytest.mark.parametrize("rows", [2, 3000])
def test_a_half_type_adds_in_float32_where_pytorchs_does(rows):
    x, ones = (torch.ones(n, 16, dtype=torch.bfloat16) for n in (rows, 600))
    program = check(lambda x, i, y: x.index_add(0, i, y), [x, torch.zeros(600).long(), ones], "cpu")
    assert is_ours(program) == (rows == 2)


@pytest.mark.parametrize(("shape", "axis"), [((16, 3000), 1), ((6000, 8), 0)])
def test_a_float32_copy_is_ours_where_pytorch_would_make_one_too(shape, axis):
    def function(x, index, ones):
        return x.index_add(axis, index, ones)

    x = torch.ones(shape, dtype=torch.bfloat16)
    inputs, compiled = [x, torch.zeros(600).long(), x.narrow(axis, 0, 600) * 1], Compiled(function)
    assert is_ours(check(function, inputs, "cpu"))
    assert torch.equal(compiled(*inputs), function(*inputs)) and not compiled.report.left


@pytest.mark.parametrize(
    ("shape", "axis"), [((3,), 0), ((40000,), 0), ((3, 1), 0), ((2, 3), 1), ((2, 3, 2), 1)]
)
def test_a_half_type_stalls_only_where_pytorchs_does(shape, axis):
    def function(x, index, places, ones):
        return (
            x.scatter_add(axis, places, ones),
            x.scatter_reduce(axis, places, ones, "mean"),
            x.scatter_reduce(axis, places, ones + 2**-7, "prod"),
            x.index_add(axis, index, ones),
        )

    x = torch.ones(shape, dtype=torch.bfloat16)
    ones = x.new_ones(*shape[:axis], 511, *shape[axis + 1 :])
    inputs = [x, torch.zeros(511).long(), torch.zeros_like(ones).long(), ones]
    check(function, inputs, "cpu")
    assert_close(Compiled(function)(*inputs), function(*inputs), rtol=0, atol=0)


def test_a_loop_over_single_elements_starts_on_a_cache_line():
    x, index = torch.randn(4, 100), torch.randint(100, (4, 100))
    program = check(lambda x, i, y: x.scatter(1, i, y), [x, index, x * 2], "cpu")
    assert ".p2align\t6\n" in assembly(program.kernels[-1].source, program.device.target)


def test_one_half_for_each_row_needs_no_float32_copy():
    def function(x, index, values):
        return x.scatter_add(1, index, values)

    x = torch.randn(4, 9000, dtype=torch.bfloat16)
    inputs, compiled = [x, torch.randint(9000, (4, 1)), x[:, :1] * 3], Compiled(function)
    assert is_ours(check(function, inputs, "cpu"))
    assert torch.equal(compiled(*inputs), function(*inputs)) and not compiled.report.left


def test_the_gradient_of_a_gather_of_halves_does_not_stall():
    x = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    Compiled(lambda x, index: x.gather(0, index) * 2)(x, torch.zeros(600).long()).sum().backward()
    assert x.grad.tolist() == [1200, 0, 0]


@pytest.mark.parametrize("shape", [(37, 45), (5, 37, 16), (37, 1100), (37,)])
def test_cores_keep_the_serial_order_and_every_check(shape):
    axis = shape.index(37)
    x, index = torch.randn(shape), torch.randint(37, (200,))
    rows = torch.randn(*shape[:axis], 200, *shape[axis + 1 :])

    def function(x, index, rows, order):
        return x.index_add(axis, index, rows.index_select(axis, order))

    expected, order = x.clone(), torch.randperm(200)
    for place, turn in zip(index, order):
        expected.select(axis, place).add_(rows.select(axis, turn))
    jitted = fuser.jit(function, device=BUSY)
    assert torch.equal(jitted(x, index, rows, order), expected)
    if len(shape) > 1:
        assert jitted.compile(x, index, rows, order).kernels[-1].ir.grid[0].arg > 1
    index[-1] = 36
    for bad in (index, order):
        good, bad[-1] = int(bad[-1]), 200
        with pytest.raises(BadIndexError):
            jitted(x, index, rows, order)
        bad[-1] = good


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(("place", "count"), [("cpu", 6), ("sim", MANY)])
def test_reductions(count, place):
    def function(x, index, values, spread):
        return [
            x.scatter_reduce(1, index, values, "amax"),
            x.scatter_reduce(1, index, values, "amin", include_self=False),
            x.scatter_reduce(1, index, spread, "mean", include_self=False),
            x.index_reduce(1, index[0], spread[:1].sign().expand(4, -1), "prod"),
        ]

    x, index, values = whole(4, 11), torch.randint(9, (3, count)), whole(3, count)
    values[0, 0], x[1, index[1, 0]] = torch.nan, -torch.nan
    inputs = x, index, values, whole(3, count) * 2 + 1
    jitted = fuser.jit(function, device=place)
    assert_close(jitted(*inputs), function(*inputs), equal_nan=True)
    assert is_ours(jitted.compile(*inputs))


@pytest.mark.parametrize(("place", "count"), [("cpu", 70), ("sim", 70)])
def test_the_last_value_for_a_place_stays(count, place):
    def function(x, index, rows):
        y = x.index_copy(0, index, rows)
        x[index - 9, 1] = rows[:, 0]
        rows[:2] = 0  # which must wait for every check
        return y, y[:, 0].scatter(0, index, rows[:, 2]), y.index_fill(1, index[:2] % 3, 7)

    assert is_ours(
        check(function, [whole(9, 3), torch.randint(9, (count,)), whole(count, 3)], place)
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("symbolic", [(), [(0, 1), (1, 1)]])
def test_single_elements_branch_on_their_check(symbolic, dtype):
    def function(x, index):
        return x.scatter_add(1, index, x)

    x, index = torch.rand(7, 50), torch.randint(50, (7, 50), dtype=dtype)
    index[0, :2] = torch.tensor([0, 49])
    program = fuser.jit(function).compile(x, index, symbolic_axes=symbolic)
    assert "UInt64" in dump(program.kernels[-1].ir)
    assert torch.equal(program(x, index)[0], function(x, index))
    for index[5, 7] in (-1, 50, torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        with pytest.raises(BadIndexError):
            program(x, index)


def test_several_indices():
    def function(x, i, j, values):
        apart = x * 1
        apart[i, :, j] = 5
        x.index_put_((i, j), values, accumulate=True)
        return apart

    i, j = torch.randint(-400, 400, (6, 1)) // 200, torch.randint(-3, 3, (4,))
    assert is_ours(check(function, [whole(400, 3, 5), i, j, whole(4, 5)], "cpu"))


def test_a_row_that_a_tensor_picks_is_changed_in_place():
    def function(x):
        x[x[0].argmax()].add_(1)
        x[[0, 2], 1:] = x[1, 1:] * 2
        return x[0].index_add(0, x[1].argmax()[None], x[2, :1])

    check(function, [whole(3, 3)], "cpu")


def test_a_sum_in_place_costs_what_it_adds(device):
    def function(x, index, rows):
        x.index_add_(0, index, rows * 2)
        x.index_put_((index,), x[index], accumulate=True)

    x, index, rows = whole(2000, 24), torch.tensor([3, 1999, 3, 3]), whole(4, 24)
    assert bytes_moved(check(function, [x, index, rows], device)) < x.nbytes / 4
    old = x.clone()
    with pytest.raises(BadIndexError):
        fuser.jit(function, device=device)(x, torch.tensor([3, 4, 5, 2000]), rows)
    assert_close(x, old)


def test_values_fuse_and_the_result_is_its_own_memory(device):
    def function(x, senders, receivers, weights):
        return torch.zeros_like(x).index_add(0, receivers, x[senders] * weights).view(3, -1)

    program = check(function, [whole(9, 8), *torch.randint(9, (2, 50)), whole(50, 1)], device)
    assert len(program.kernels) == 2
    assert not program.plan.temporaries


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("count", [20, MANY])
def test_floats_take_atomics_only_where_pytorchs_do(count, deterministic):
    inputs = whole(7, 4), torch.randint(7, (count,)), whole(count, 4)
    put = check(lambda x, i, y: x.index_put((i,), y, accumulate=True), inputs, "sim")
    assert not has_atomics(put)
    assert is_ours(put) == (count < MANY)

    def add(x, index, rows):
        return x.index_add(0, index, rows)

    jitted = fuser.jit(add, device="sim")
    jitted(*inputs)
    program, compiles = jitted.compile(*inputs), fuser.cache_info().compiles
    assert has_atomics(program)
    deterministic(True)
    with pytest.raises(InputError, match="deterministic"):
        program(*inputs)
    assert_close(jitted(*inputs), add(*inputs))
    assert fuser.cache_info().compiles > compiles
    assert not has_atomics(jitted.compile(*inputs))


def test_parameters_may_not_let_repeats_meet():
    def add(x, index, values):
        return x.index_add(0, index, values)

    inputs = whole(7), torch.randint(7, (8,)), whole(8)
    params = fuser.jit(add).compile(*inputs).kernels[1].params
    (nest,) = params.nests
    loops = tuple(replace(x, parallel=ParallelType.vectorize) for x in nest.tiling.loops)
    params = replace(params, nests=(replace(nest, tiling=replace(nest.tiling, loops=loops)),))
    with pytest.raises(ScheduleError, match="may repeat"):
        fuser.jit(add, params=[None, params])(*inputs)


def test_the_builder_reduces_in_place_at_any_size(device):
    with fuser.FusionDefinition() as fd:
        x, values = fd.define_tensor([-1, 4]), fd.define_tensor([-1, 4])
        index = fd.define_tensor([-1, 4], dtype=fuser.DataType.Int)
        fd.add_output(fd.ops.scatter_reduce(x, index, fd.ops.neg(values), 0, "sum"), alias_input=x)
    for rows, count in ((5, 9), (6, 30), (11, 3)):
        x, index, values = whole(rows, 4), torch.randint(rows, (count, 4)), whole(count, 4)
        expected = x.scatter_add(0, index, -values)
        fd.execute([x, values, index], device=device)
        assert_close(x, expected)


def test_gradients_of_lookups_are_our_stores(device):
    def function(table, tokens):
        picked = table.gather(0, tokens[:, :4]).sum() + table[tokens[0]].square().sum()
        return F.embedding(tokens, table, padding_idx=2).square().sum() + picked

    table, tokens = whole(6, 4).requires_grad_(), torch.randint(6, (3, 5))
    compiled = Compiled(function, options={"device": device})
    found, expected = (torch.autograd.grad(f(table, tokens), table) for f in (compiled, function))
    assert_close(found, expected)
    assert not compiled.report.left


def test_the_backend_adds_in_place(device):
    def function(x, index, rows):
        x.index_add_(0, index, rows.abs())
        x.scatter_reduce_(0, index[:, None].expand(-1, 4), rows, "amax", include_self=False)

    x, index, rows = whole(50, 4), torch.tensor([3, 49, 3]), whole(3, 4)
    compiled, expected = Compiled(function, options={"device": device}), x.clone()
    compiled(x, index, rows), function(expected, index, rows)
    assert not compiled.report.left
    with pytest.raises(IndexError):
        compiled(x, index + 1, rows)
    assert_close(x, expected)
