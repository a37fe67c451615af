"""Thread and block loops."""

import numpy as np
import pytest

import fuser
from fuser import ops
from fuser.errors import ScheduleError
from fuser.ir import BLOCK, GRID, ParallelType
from fuser.lower.kernel import If, loops_in
from fuser.scheduler import MaxPosCalculator, inline_at, schedule_like
from fuser.symbolic import var
from tests.scheduler.manual import array_sizes, check, inputs, stages, writes

BOTH = ("cpu", "sim")
BLOCKS, THREADS = ParallelType.grid_x, ParallelType.block_x


def spread(tv, *types):
    for axis, parallel in enumerate(types):
        tv.parallelize(axis, parallel)
    return tv


def launch(f, device):
    kernel = stages(f, device)["assign hardware"]
    return tuple(x.arg for x in kernel.grid), kernel.block, len(list(loops_in(kernel.body)))


def test_each_type_gets_its_dimension_and_a_cpu_keeps_only_blocks():
    f, x = inputs([2, 3, 4, 5, 3, 2])
    spread(ops.output(f, ops.neg(f, x)), *GRID, *BLOCK)

    assert launch(f, "sim") == ((2, 3, 4), (5, 3, 2), 0)
    assert launch(f, "cpu") == ((2, 1, 1), (1, 1, 1), 5)
    check(f, np.negative, BOTH)


def test_independent_nests_own_ranges_of_blocks():
    f, x, z, k = inputs([13], [7], [2])
    spread(ops.output(f, ops.neg(f, x)).split(0, 4), BLOCKS, THREADS)
    spread(ops.output(f, ops.neg(f, z)).split(0, 3), BLOCKS, THREADS)
    ops.output(f, ops.neg(f, k))

    assert launch(f, "sim")[:2] == ((4 + 3 + 1, 1, 1), (4, 1, 1))
    assert writes(f, "sim") == [[1] * 13, [1] * 7, [1] * 2]
    check(f, lambda *arrays: tuple(-x for x in arrays), BOTH)


def test_an_array_is_filled_only_by_the_blocks_that_read_it():
    f, x, z = inputs([13], [7])
    spread(ops.output(f, ops.neg(f, x)), BLOCKS)
    kept = ops.neg(f, z)
    ops.output(f, ops.abs(f, kept))

    assert array_sizes(f, "cpu") == [7]
    assert launch(f, "cpu")[0] == launch(f, "sim")[0] == (13 + 1, 1, 1)
    check(f, lambda x, z: (-x, abs(z)), BOTH)


def test_a_block_loop_inside_a_serial_one_shares_the_grid():
    f, x, z = inputs([3, 5], [2])
    ops.output(f, ops.neg(f, x)).parallelize(1, BLOCKS)
    spread(ops.output(f, ops.neg(f, z)), BLOCKS)

    assert launch(f, "sim")[0] == (5, 1, 1)
    assert writes(f, "sim") == [[1] * 15, [1] * 2]
    check(f, lambda x, z: (-x, -z), BOTH)


@pytest.mark.parametrize("position", [0, 1, 2])
def test_an_array_has_no_dimension_for_threads(position):
    f, x = inputs([2, 5, 3])
    schedule_like(f, spread(ops.output(f, ops.neg(f, ops.neg(f, x))), BLOCKS, THREADS))
    inline_at(MaxPosCalculator(f), f.tvs, position)

    assert array_sizes(f, "sim") == [3]
    check(f, lambda x: x, BOTH)


def test_a_thread_cannot_read_the_array_of_another():
    f, x = inputs([4, 4])
    s = spread(ops.neg(f, x), THREADS)
    spread(ops.output(f, ops.permute(f, s, [1, 0])), THREADS)
    with pytest.raises(ScheduleError, match="another thread"):
        stages(f, "sim")
    check(f, lambda x: -x.T)


def test_nor_by_way_of_a_tensor_in_registers():
    f, x = inputs([4, 4])
    s = spread(ops.neg(f, x), THREADS)
    between = spread(ops.neg(f, s), THREADS, ParallelType.unroll)
    spread(ops.output(f, ops.permute(f, between, [1, 0])), THREADS)
    with pytest.raises(ScheduleError, match="another thread"):
        stages(f, "sim")


def test_a_value_in_the_registers_of_another_thread_is_computed_again():
    f, x = inputs([4, 4])
    s = spread(ops.neg(f, x), THREADS, ParallelType.unroll)
    spread(ops.output(f, ops.permute(f, s, [1, 0])), THREADS)
    check(f, lambda x: -x.T, ["sim"])


@pytest.mark.parametrize("extent", [1025, var("n", low=2)])
def test_a_block_is_small_and_of_constant_size(extent):
    f, x = inputs([extent])
    spread(ops.output(f, ops.neg(f, x)), THREADS)
    with pytest.raises(ScheduleError, match="cannot be launched"):
        stages(f, "sim")


@pytest.mark.parametrize("parallel", GRID[1:])
def test_the_minor_axes_of_a_grid_are_short(parallel):
    f, x = inputs([65536])
    spread(ops.output(f, ops.neg(f, x)), parallel)
    with pytest.raises(ScheduleError, match="cannot be launched"):
        stages(f, "sim")


def test_nested_loops_have_different_types():
    f, x = inputs([2, 3])
    spread(ops.output(f, ops.neg(f, x)), THREADS, THREADS)
    with pytest.raises(ScheduleError, match="both block_x"):
        stages(f, "sim")


@pytest.mark.parametrize("widths", [(1024, 1024, 100), (1000, 7, 333), (3, 512, 999, 64, 1)])
def test_a_cpus_nests_that_read_one_input_take_turns(widths):
    def function(x):
        return [x[at:, :width] * 3 for at, width in enumerate(widths)]

    x = np.random.default_rng(0).standard_normal((515, 1024), np.float32)
    program = fuser.jit(function).compile(x)
    (kernel,) = program.kernels
    turns = [stmt for stmt in kernel.ir.body if isinstance(stmt, If)]
    assert len(turns) == len(widths) and not any(stmt.otherwise for stmt in turns)
    for ours, theirs in zip(program(x), function(x), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    products = sum(y.size for y in function(x))
    assert products <= kernel.flops < 1.5 * products
