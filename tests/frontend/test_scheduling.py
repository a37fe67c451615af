"""Manual schedules, written as in nvFuser's two dialects."""

import numpy as np
import pytest

import fuser
from fuser import (
    DataType,
    Direction,
    FusionDefinition,
    IdMappingMode,
    MemoryType,
    Merge,
    ParallelType,
    ReshapeOp,
    SchedulerType,
    Split,
    idm,
)
from fuser.errors import DefinitionError, ScheduleError
from fuser.lower.verify import verify

BX, BY = ParallelType.grid_x, ParallelType.grid_y
TX, TY = ParallelType.block_x, ParallelType.block_y
LANES, UNROLL = ParallelType.vectorize, ParallelType.unroll


def data(*shape, seed=0):
    """Whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(seed).integers(-50, 50, shape).astype(np.float32)


def spread(tv, *types):
    for axis, parallel in enumerate(types):
        if parallel:
            tv.axis(axis).parallelize(parallel)


def extents(tv):
    return ["b" if x.is_broadcast() else x.extent() for x in tv.get_loop_domain()]


def check(fd, inputs, expected, device):
    results = fd.manual_execute(inputs, device=device)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def row_sum(shape=(-1, -1), dims=(1,)):
    with FusionDefinition() as fd:
        total = fd.ops.sum(fd.define_tensor(shape), dims)
        fd.add_output(total)
    return fd, total


def biased():
    with FusionDefinition() as fd:
        x, bias = fd.define_tensor([-1, -1], True), fd.define_tensor([-1], True)
        y = fd.ops.add(x, fd.ops.neg(bias))
        fd.add_output(y)
    return fd, x, bias, y


def test_with_no_schedule_one_thread_runs_serial_loops(device):
    fd, *_ = biased()
    x, bias = data(3, 5), data(5)
    check(fd, [x, bias], [x - bias], device)
    assert fd.compile([x, bias], "sim").kernels[0].ir.block != (1, 1, 1)
    assert "threadIdx" not in fd.last_cuda_code()


@pytest.mark.parametrize("shape", [(8, 256), (5, 131), (1, 7)])
def test_pointwise_with_blocks_threads_and_vectors(device, shape):
    fd, x, bias, y = biased()
    caches = [x.cache_after(), bias.cache_after()]
    y.cache_before()
    y.merge(0, 1).split(0, 4).split(0, 64)
    fd.sched.transform_like(y)
    spread(y, BX, TX)
    fd.sched.parallelize_like(y)
    for tv in (caches[0], y):
        tv.axis(-1).parallelize(LANES)
    fd.sched.inline_most()

    a, b = data(*shape), data(shape[1], seed=1)
    check(fd, [a, b], [a - b], device)
    if device != "cpu":
        (kernel,) = fd.compile([a, b], device).kernels
        assert (kernel.ir.grid[0].arg, kernel.ir.block) == (-(-a.size // 256), (64, 1, 1))


@pytest.mark.parametrize("length", [2, 32, 100, 256])
@pytest.mark.parametrize("rows", [None, BX])
def test_a_reduction_straight_across_threads(device, rows, length):
    fd, total = row_sum()
    spread(total, rows, TX)
    x = data(3, length)
    check(fd, [x], [x.sum(1)], device)


@pytest.mark.parametrize(
    ("shape", "dims", "types"),
    [
        ((10, 32), (1,), (TY, TX)),
        ((3, 16), (1,), (TY, TX)),
        ((9, 20), (0,), (TY, TX)),
        ((6, 8), (0, 1), (TY, TX)),
        ((6, 5, 8), (0, 2), (None, BX, LANES)),
    ],
)
def test_reductions_across_any_threads(device, shape, dims, types):
    fd, total = row_sum([-1] * len(shape), dims)
    spread(total, *types)
    x = data(*shape)
    check(fd, [x], [x.sum(dims)], device)


@pytest.mark.parametrize("inlined", [False, True])
@pytest.mark.parametrize("length", [5, 128, 1000])
def test_a_reduction_with_rfactor(device, length, inlined):
    fd, total = row_sum()
    partial = total.split(1, 128).rfactor([1])
    spread(partial, BX, None, TX)
    fd.sched.parallelize_like(partial)
    if inlined:
        fd.sched.inline_most()
    assert [x.is_reduction() for x in partial.get_loop_domain()] == [False, True, False]
    assert total.axis(1).get_parallel_type() is TX

    x = data(4, length)
    check(fd, [x], [x.sum(1)], device)
    assert ("shuffle_xor" in fd.last_cuda_code()) == (device != "cpu")


@pytest.mark.parametrize("inlined", [False, True])
def test_a_transpose_through_shared_memory(device, inlined):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], True)
        y = fd.ops.stride_order(fd.ops.permute(x, [1, 0]), [1, 0])
        fd.add_output(y)
        tile = x.cache_after()
        tile.set_memory_type(MemoryType.shared)
        y.split(1, 16).split(0, 16).reorder({1: 2})
        fd.sched.transform_like(y)
        spread(y, BY, BX, TY, TX)
        fd.sched.parallelize_like(y)
        spread(tile, BY, BX, TX, TY)
        if inlined:
            fd.sched.inline_at(y, 2)
    a = data(40, 50)
    check(fd, [a], [a.T], device)
    assert ("__syncthreads" in fd.last_cuda_code()) == (device != "cpu")


class Centred(FusionDefinition):
    """x - max(x), and the maximum too."""

    def definition(self):
        self.x = self.define_tensor([-1, -1], True)
        self.top = self.ops.max(self.x, [1], keepdim=True)
        self.y = self.x - self.top
        self.add_output(self.top)
        self.add_output(self.y)


@pytest.mark.parametrize("memory", [MemoryType.local, MemoryType.shared])
@pytest.mark.parametrize("reference", ["y", "top"])
def test_a_normalisation_in_a_subclass(device, reference, memory):
    class Scheduled(Centred):
        def schedule(self):
            sched, tv = self.sched, getattr(self, reference)
            cache = sched.cache_after(self.x)
            sched.set_memory_type(cache, memory)
            sched.cache_before(self.y)
            sched.cache_fork(self.top)
            sched.split(tv, dim=-1, factor=32 * 4)
            sched.split(tv, dim=-1, factor=4)
            sched.transform_like(tv)
            (reduction,) = filter(sched.is_reduction, sched.tensors())
            assert self.x in sched.tensors() and reduction != self.top
            sched.rfactor(reduction, dims=[1, -1])
            sched.parallelize(tv, 0, BX)
            sched.parallelize(tv, -2, TX)
            sched.parallelize_like(tv)
            sched.parallelize(cache, -1, LANES)
            sched.parallelize(self.y, -1, LANES)
            sched.inline_most()

    fd = Scheduled()
    for x in (data(3, 300), data(2, 1), data(4, 4)):
        top, y = fd.execute([x], device=device)
        np.testing.assert_array_equal(top, x.max(1, keepdims=True))
        np.testing.assert_array_equal(y, x - top)
    assert fd.compile([x], "sim").kernels[0].ir.block == (32, 1, 1)


def test_thread_loops_of_different_lengths_meet_at_a_barrier(device):
    class Scheduled(Centred):
        def schedule(self):
            cache = self.sched.cache_after(self.x)
            self.sched.set_memory_type(cache, MemoryType.shared)
            self.sched.split(self.y, 1, 64)
            self.sched.transform_like(self.y)
            spread(self.y, BX, None, TX)
            self.sched.parallelize_like(self.y)
            cache.merge(1).split(1, 4)
            spread(cache, BX, TX, LANES)

    x = data(3, 70)
    top = x.max(1, keepdims=True)
    check(Scheduled(), [x], [top, x - top], device)


def test_a_shared_tensor_inside_thread_loops_has_a_cell_for_each_thread(device):
    fd, x, _, y = biased()
    x.cache_after().set_memory_type(MemoryType.shared)
    spread(y, BX, TX)
    fd.sched.parallelize_like(y)
    fd.sched.inline_most()
    a, b = data(3, 40), data(40)
    check(fd, [a, b], [a - b], device)


@pytest.mark.parametrize("threads", [8, 5])
def test_threads_reduce_what_an_inlined_producer_keeps_in_shared_memory(device, threads):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(total := fd.ops.sum(x, [1]))
        x.cache_after().set_memory_type(MemoryType.shared)
        fd.sched.transform_like(total.split(1, threads))
        spread(total, BX, None, TX)
        fd.sched.parallelize_like(total)
        fd.sched.inline_most()
    a = data(3, 21)
    check(fd, [a], [a.sum(1)], device)


def test_an_accumulator_under_an_unrolled_loop_is_read_at_its_current_version():
    fd, total = row_sum([-1] * 3, [0])
    spread(total, None, UNROLL)
    x = data(5, 2, 3)
    verify(fd.compile([x]).kernels[0].ir)
    check(fd, [x], [x.sum(0)], "cpu")


def test_a_reduction_that_is_an_output_read_and_written_in_place(device):
    with FusionDefinition() as fd:
        x, old = fd.define_tensor([4, 8]), fd.define_tensor([4])
        total = fd.ops.sum(x, [1])
        fd.add_output(total, alias_input=old)
        fd.add_output(total + old)
        spread(total, BX, TX)
        fd.sched.parallelize_like(total)
        fd.sched.inline_most()
    a, b = data(4, 8), data(4)
    check(fd, [a, b], [a.sum(1) + b], device)
    np.testing.assert_array_equal(b, a.sum(1))


@pytest.mark.parametrize(
    ("shape", "types", "rule"),
    [
        ((10, 1024), (TY, TX), r"r\d+\{1024\}@block_x of T1.* 10 x 1024 threads"),
        ((4, 8), (TX, TX), r"outer loop of T1.* both block_x"),
        ((4, 8), (LANES, None), r"T1.* cannot vectorize i\d+\{4\}.* innermost"),
        ((4, 6), (None, LANES), r"T1.* cannot vectorize r\d+\{6\}.* power of two"),
        ((64, 64), (UNROLL, UNROLL), r"T1.* cannot unroll r\d+\{64\}.* 4096 copies"),
    ],
)
def test_illegal_schedules_are_refused_by_tensor_axis_and_rule(shape, types, rule):
    fd, total = row_sum()
    spread(total, *types)
    with pytest.raises(ScheduleError, match=rule):
        fd.manual_execute([data(*shape)], device="sim")


@pytest.mark.parametrize("shape", [(3, 1, 1), (1, 1, 40), (1, 5, 9)])
def test_a_reduction_keeps_its_loops_where_an_axis_turns_out_to_be_one(device, shape):
    fd, total = row_sum([-1] * 3, (1, 2))
    spread(total.merge(1).split(1, 32).rfactor([1]), BX, None, TX)
    spread(total, BX, TX)
    x = data(*shape)
    check(fd, [x], [x.sum((1, 2))], device)


@pytest.mark.parametrize("rows", [1, 3])
def test_the_reductions_inside_an_operation_are_found_again_at_any_size(device, rows):
    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.var(fd.define_tensor([-1, -1]), [1]))
        reductions = list(filter(fd.sched.is_reduction, fd.sched.tensors()))
        fd.sched.transform_like(reductions[0].split(1, 32))
        for tv in reductions:
            spread(tv.rfactor([1]), BX, None, TX)
            spread(tv, BX, TX)
        spread(y, BX)
        fd.sched.parallelize_like(y)
        fd.sched.inline_most()
    x = data(rows, 70)
    np.testing.assert_allclose(fd.manual_execute([x], device=device), [x.var(1, ddof=1)], 1e-5)


def test_a_reduction_of_nothing_has_no_loop_to_schedule():
    fd, total = row_sum()
    spread(total, BX, TX)
    x = data(3, 0)
    with pytest.raises(ScheduleError, match="at these sizes"):
        fd.execute([x])
    np.testing.assert_array_equal(fd.execute([x], override_user_schedule=True), [np.zeros(3)])


def test_a_reduction_cannot_take_the_loops_of_a_slice():
    with FusionDefinition() as fd:
        x = fd.define_tensor([7, 3])
        total = fd.ops.sum(x)
        fd.add_output(y := fd.ops.slice(x, [0, 0], [7, 2]) + total)
        fd.sched.transform_like(y)
        total.rfactor([0])
    with pytest.raises(ScheduleError, match="a part of an axis that it reduces"):
        fd.manual_execute([data(7, 3)])


def test_loops_at_other_depths_agree_on_the_trip_along_an_axis_that_a_tensor_lacks(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([4, 8])
        row = -fd.define_tensor([4])
        fd.add_output(y := x + fd.ops.broadcast(row, [False, True]))
        fd.sched.schedule_like(y.merge(0).split(0, 5))
        row.split(0, 4)
    a, b = data(4, 8), data(4, seed=1)
    check(fd, [a, b], [a - b[:, None]], device)


def test_a_block_cannot_read_the_shared_memory_of_another_by_way_of_registers():
    with FusionDefinition() as fd:
        tile = -fd.define_tensor([4, 4])
        between = -tile
        fd.add_output(y := fd.ops.permute(between, [1, 0]))
        tile.set_memory_type(MemoryType.shared)
        for tv in (tile, between, y):
            spread(tv, BX, TX)
    with pytest.raises(ScheduleError, match="another block"):
        fd.manual_execute([data(4, 4)], device="sim")


def test_threads_that_reduce_together_cannot_each_take_another_result():
    with FusionDefinition() as fd:
        total = fd.ops.sum(fd.define_tensor([8, 8]), [1])
        fd.add_output(y := -total)
        spread(total, TY, TX)
        spread(y, TX)
    x = data(8, 8)
    with pytest.raises(ScheduleError, match="reduce together"):
        fd.manual_execute([x], device="sim")
    total.set_memory_type(MemoryType.shared)
    check(fd, [x], [-x.sum(1)], "sim")


def test_mistakes_are_raised_where_they_are_written():
    fd, x, _, y = biased()
    stale = y.axis(0)
    y.split(0, 2)
    for mistake, error, message in [
        (lambda: y.split(5, 2), ScheduleError, "no loop 5"),
        (lambda: y.split(0, 0), ScheduleError, "positive factor"),
        (lambda: y.split(0.0, 2), TypeError, "integer"),
        (lambda: y.rfactor([0]), ScheduleError, "reduction loops"),
        (lambda: stale.parallelize(TX), ScheduleError, "no longer a loop"),
        (lambda: y.axis(0).parallelize("block_x"), TypeError, "ParallelType"),
        (x.cache_before, ScheduleError, "is an input"),
        (y.cache_after, ScheduleError, "cache_before"),
        (x.cache_fork, ScheduleError, "not an output"),
        (lambda: y.set_memory_type(MemoryType.shared), ScheduleError, "are global"),
        (lambda: fd.sched.inline_at(y, 9), ScheduleError, "no position 9"),
        (lambda: fd.sched.transform_like(biased()[1]), DefinitionError, "another Fusion"),
    ]:
        with pytest.raises(error, match=message):
            mistake()


def test_transform_like_numbers_loops_as_nvfuser_does():
    with FusionDefinition() as fd:
        x = -fd.define_tensor([6, 64])
        total = fd.ops.sum(x, [1])
        fd.add_output(y := -total)
    partial = total.split(1, 16).split(0, 2).rfactor([2])
    partial.axis(0).parallelize(BX)
    fd.sched.transform_like(partial)
    assert [extents(tv) for tv in (x, total, y)] == [[3, 2, 4, 16], [3, 2, 16], [3, 2]]
    assert y.axis(0).get_parallel_type() is ParallelType.serial

    fd.sched.transform_like(y.merge(0), [x])
    assert extents(x)[0] == 6


def test_domains_and_definitions_can_be_inspected():
    with FusionDefinition() as fd:
        x = fd.define_tensor([4, 8])
        fd.add_output(y := fd.ops.reshape(x, [32, 1]))
    flat = y.definition().input(0)
    merge = flat.get_logical_domain()[0].definition()
    assert type(flat.definition()) is ReshapeOp and type(merge) is Merge
    assert flat.has_root() and not y.has_root() and x.definition() is None
    assert [merge.outer(), merge.inner()] == flat.get_root_domain()

    split = flat.outer_split(0, 2).axis(0).definition()
    assert type(split) is Split and (split.outer().extent(), split.inner().extent()) == (2, 16)
    fd.sched.transform_like(flat)
    assert extents(y)[:2] == [2, 16]
    check(fd, [a := data(4, 8)], [a.reshape(32, 1)], "cpu")


@pytest.mark.parametrize("mode", ["replay", "update", "path"])
def test_the_three_modes_of_the_loop_domain_scheduler(device, mode):
    with FusionDefinition() as fd:
        x, row = -fd.define_tensor([3, 8]), -fd.define_tensor([8])
        fd.add_output(y := x + row)
    y.split(1, 4)
    if mode == "path":
        fd.sched.schedule_by([(y.axis(1).definition(), Direction.forward)], [x, row])
    else:
        fd.sched.schedule_like(y, update_loop_domain_only=mode == "update")
    first = {"replay": [3], "update": ["b"], "path": []}[mode]
    assert (extents(x), extents(row)) == ([3, 2, 4], [*first, 2, 4])
    fd.sched.inline_most()
    a, b = data(3, 8), data(8)
    check(fd, [a, b], [-a - b], device)


def test_a_schedule_propagates_through_a_rotation(device):
    with FusionDefinition() as fd:
        x = -fd.define_tensor([3, 8])
        halves = [fd.ops.slice(x, [0, 4], [3, 8]), fd.ops.slice(x, [0, 0], [3, 4])]
        fd.add_output(y := x + fd.ops.cat(halves, 1))
        spread(y, BX, TX)
        fd.sched.propagate_to_inputs()
        fd.sched.inline_most()
    a = data(3, 8)
    check(fd, [a], [-a - np.roll(a, 4, 1)], device)


def test_a_scheduled_definition_prints_its_schedule_and_compiles_once_for_a_size():
    fd, total = row_sum()
    spread(total.split(1, 8).rfactor([1]), BX, None, TX)
    fd.sched.parallelize_like(fd.sched.tensors()[1], selected_parallel_types={BX, TX})
    scope = {}
    exec(fd.repro_script_for(), scope)
    x = data(3, 20)
    assert repr(scope["fd"]) == repr(fd)
    check(scope["fd"], [x], [x.sum(1)], "sim")
    compiles = fuser.cache_info().compiles
    scope["fd"].execute([x], device="sim")
    assert fuser.cache_info().compiles == compiles
    assert scope["fd"].compile([x], "sim").kernels[0].ir.block == (8, 1, 1)


def test_the_automatic_scheduler_can_be_asked_for_by_name():
    class Asking(Centred):
        def schedule(self):
            assert self.sched.find_compatible_schedulers() == [SchedulerType.inner_persistent]
            fits, reason = self.sched.can_schedule(SchedulerType.pointwise)
            assert not fits and "normalises" in reason
            with pytest.raises(ScheduleError, match="normalises"):
                self.sched.schedule(SchedulerType.reduction)
            self.sched.schedule(SchedulerType.inner_persistent)

    x = data(4, 64)
    assert Asking().cuda_code_for([x]) == Centred().cuda_code_for([x])


@pytest.mark.parametrize(
    ("build", "first"),
    [
        (lambda ops, x: ops.neg(x), SchedulerType.pointwise),
        (lambda ops, x: ops.sum(x, [0]), SchedulerType.reduction),
        (lambda ops, x: x - ops.sum(x, [0]), SchedulerType.outer_persistent),
        (lambda ops, x: ops.pad(x, [1, 1]), SchedulerType.resize),
        (lambda ops, x: ops.stride_order(x, [0, 1]), SchedulerType.transpose),
        (lambda ops, x: ops.matmul(x, x), SchedulerType.expr_eval),
        (lambda ops, x: ops.relu(ops.matmul(x, x)), SchedulerType.matmul),
    ],
)
def test_schedulers_are_found_with_the_inputs_given(build, first):
    x = data(4, 4)
    with FusionDefinition() as fd:
        fd.add_output(build(fd.ops, fd.define_tensor([-1, -1], dtype=DataType.Float)))
        assert fd.sched.find_compatible_schedulers(fd.fusion, [x])[0] is first
        assert fd.sched.can_schedule(fd.fusion, first, [x]) == (True, "")
        parameters = fd.sched.schedule(fd.fusion, first, [x])
    np.testing.assert_array_equal(fd.manual_execute([x], parameters), fd.validate([x]))


def test_equal_sizes_map_nothing_until_a_join_which_carries_through_reshapes():
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([6, 10]), fd.define_tensor([6, 10])
        fd.add_output(c := fd.ops.reshape(a, [10, 6]))
        fd.add_output(d := fd.ops.reshape(b, [10, 6]))
    graph = idm.IdModel(fd.fusion).maybe_build_graph(IdMappingMode.exact)

    def mapped(x, y):
        sets = graph.disjoint_val_sets()
        return [*map(sets.strict_are_mapped, x.get_loop_domain(), y.get_loop_domain())]

    assert mapped(a, b) == mapped(c, d) == [False, False]
    for pair in zip(a.get_logical_domain(), b.get_logical_domain()):
        graph.map_vals(*pair)
    assert mapped(c, d) == [True, True]
    merged = [tv.get_root_domain()[0].uses()[0].output(0) for tv in (c, d)]
    assert graph.disjoint_val_sets().strict_are_mapped(*merged)


def test_only_the_looser_graphs_map_a_broadcast():
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([1]), fd.define_tensor([5])
        fd.add_output(a + b)
    model = idm.IdModel(fd.fusion, build_graphs=True)
    modes = (IdMappingMode.exact, IdMappingMode.broadcast, IdMappingMode.permissive)
    graphs = (model.maybe_build_graph(mode).disjoint_val_sets() for mode in modes)
    assert [x.strict_are_mapped(a.axis(0), b.axis(0)) for x in graphs] == [False, True, True]


def test_a_schedule_can_be_validated_and_printed():
    fd, _, _, y = biased()
    y.split(1, 4)
    inputs = [data(3, 9), data(9)]

    fd.manual_validate(inputs)
    with pytest.raises(fuser.FuserError):
        fd.manual_validate(inputs, [inputs[0] + inputs[1]])
    assert "split(4)" in fd.fusion.print_transforms()
    assert "{4}" in fd.sched.user_schedule_ir()


def test_a_reduction_may_not_share_its_loop_with_a_broadcast_that_is_widened():
    with FusionDefinition() as fd:
        rows, weights = (fd.define_tensor(x, dtype=DataType.Float) for x in ([3, 4], [3]))
        column = fd.ops.broadcast_in_dim(weights, shape=[3, 1], broadcast_dims=[0])
        fd.add_output(fd.ops.mul(rows, column))
        fd.add_output(total := fd.ops.sum(column, dims=[0]))
    fd.sched.split(total, 0, 3)
    fd.sched.reorder(total, {1: 2})
    fd.sched.merge(total, 0)
    fd.sched.transform_like(total)
    fd.sched.inline_most()

    with pytest.raises(ScheduleError, match="added several times"):
        fd.manual_execute([data(3, 4), data(3)])
