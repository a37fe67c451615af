"""Faults that the fuzzers found, each as small as it would shrink."""

from dataclasses import replace

import numpy as np
import pytest

from fuser import FusionDefinition, ParallelType, jit
from fuser.lower.kernel import For
from fuser.lower.linearize import linearize
from fuser.pipeline import Options, compile_fusion
from fuser.runtime import CpuDevice, cpu_target, host_target, resolve_device
from fuser.scheduler.params import Loop, Merge, NestParams, Params, Split, Tiling
from fuser.scheduler.segmenter import segment
from fuser.scheduler.segmenter.limits import Limits
from fuser.symbolic import TRUE, DataType, Op, buffer, const, load, loop, node, store, var
from tests.fuzz.guards import Guards
from tools.compile_growth import calls


def counting(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape)) % 251).astype(dtype).reshape(shape)


@pytest.mark.parametrize("parts", [[2, 30], [4, -1], [2, 2, -1]])
def test_a_product_of_symbols_is_split_and_merged_again(parts, device):
    x = counting(6, 10, 8)
    with FusionDefinition() as fd:
        turned = fd.ops.permute(-fd.define_tensor([-1] * 3), [1, 0, 2])
        fd.add_output(fd.ops.reshape(turned, [*parts, turned.size(2)]))

    program = fd.compile([x], device, symbolic_axes=[(0, 0), (0, 1), (0, 2)])

    assert len(program.kernels) == 1
    for y in (x, counting(15, 4, 20)):
        expected = (-y).transpose(1, 0, 2).reshape(*parts, y.shape[2])
        np.testing.assert_array_equal(program(y)[0], expected)


@pytest.mark.parametrize("at", [0, -1])
def test_a_part_is_cut_down_to_single_ops_whichever_output_is_declined(at, monkeypatch):
    def reluctant(part, *arguments, schedule=segment.schedule, **keywords):
        if len(part.exprs) > 1:
            return segment.Cut({part.outputs[at]: "of this test"})
        return schedule(part, *arguments, **keywords)

    monkeypatch.setattr(segment, "schedule", reluctant)
    x = counting(5, 7)
    with FusionDefinition() as fd:
        t = fd.from_pytorch(x)
        fd.add_output(fd.ops.sum(-t * 2.0, [1]))
        fd.add_output(t + 1.0)

    program = fd.compile([x], "cpu")

    assert len(program.kernels) == 4
    for result, expected in zip(program(x), [(-x * 2).sum(1), x + 1], strict=True):
        np.testing.assert_array_equal(result, expected)


def test_a_schedule_propagates_through_a_reshape_of_unknown_sizes():
    with FusionDefinition() as fd:
        fd.add_output(-fd.ops.reshape(fd.define_tensor([-1, -1]), [-1]))

    fd.sched.propagate_to_inputs()

    x = counting(3, 5)
    np.testing.assert_array_equal(fd.execute([x]), [-x.ravel()])


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("length", [3, 32])
def test_threads_add_the_integers_in_their_own_arrays(length, position, device):
    x = counting(length, dtype=np.int64)
    with FusionDefinition() as fd:
        terms = -fd.from_pytorch(x, static_sizes=True)
        fd.add_output(total := fd.ops.sum(terms))
    for tensor in (terms, total):
        fd.sched.parallelize(tensor.outer_split(0, 16), 0, ParallelType.block_x)
    fd.sched.inline_at(terms, position, selected_tensors=[terms])

    assert fd.execute([x], device=device)[0] == -x.sum()


@pytest.mark.parametrize("whole", [False, True])
def test_a_symbol_keeps_its_size_when_it_follows_a_constant_through_a_broadcast(whole, device):
    inputs = one, x, y = counting(1) + 3, counting(7), counting(5)
    with FusionDefinition() as fd:
        shared, long, short = (fd.define_tensor([size]) for size in (1, -1, 5))
        fd.add_output(follower := shared + long)
        fd.add_output(reference := shared + short)
    if whole:
        fd.sched.transform_like(reference)
    else:
        fd.sched.schedule_like(reference, [follower], update_loop_domain_only=True)

    results = fd.compile(inputs, device, symbolic_axes=[(1, 0)])(*inputs)

    for result, expected in zip(results, [one + x, one + y], strict=True):
        np.testing.assert_array_equal(result, expected)


def test_a_loop_over_a_symbol_follows_one_that_merges_a_broadcast(device):
    with FusionDefinition() as fd:
        rows, column = fd.define_tensor([2, -1]), fd.define_tensor([2, 1])
        fd.add_output(rows - column)
    fd.sched.transform_like(column.split(1, 3).merge(0).split(0, 4))

    program = fd.compile([counting(2, 6), counting(2, 1)], device, symbolic_axes=[(0, 1)])

    for x in (counting(2, 6), counting(2, 7)):
        np.testing.assert_array_equal(program(x, counting(2, 1))[0], x - counting(2, 1))


def test_chained_reductions_over_a_symbol_compile_in_less_than_exponential_time():
    def run(count):
        x = expected = counting(131) % 3
        with FusionDefinition() as fd:
            t = fd.define_tensor([-1])
            for name in ["max", "min", "sum", "max", "min", "max"][:count]:
                t = t - getattr(fd.ops, name)(t, keepdim=True)
                expected = expected - getattr(expected, name)()
            fd.add_output(t)
        program = fd.compile([x], "cpu", symbolic_axes=[(0, 0)])
        np.testing.assert_array_equal(program(x)[0], expected)

    run(1)
    assert calls(run, 6) < 4 * calls(run, 3)


def test_a_reduction_that_may_be_empty_waits_for_the_array_that_it_reads():
    """The version names its block by a division, which by itself may not leave such a loop."""
    block, trip = var("block", low=0), loop("r", var("trips", low=0))
    array, out = buffer("array", DataType.Int), buffer("out", DataType.Int)
    version = node(Op.VERSION, DataType.Int, (array, block // var("blocks", low=1)), 1)
    zero = const(0, DataType.Int)
    total = node(Op.REDUCE, DataType.Int, (zero, load(version, trip, TRUE), trip), Op.ADD)
    at = loop("i", const(8))
    fill = For(at, (store(array, at, zero, TRUE),))
    # A later loop needs the total, which is a reason to compute that early.
    again = loop("s", var("trips", low=0))
    result = node(Op.REDUCE, DataType.Int, (total, load(out, again, TRUE), again), Op.ADD)

    body = linearize((fill, version, store(out, const(0), result, TRUE)))

    (reader,) = (x for x in body if isinstance(x, For) and x.index is trip)
    assert body.index(version) < body.index(reader)


def test_a_state_beside_a_product_is_not_cut_for_ever():
    """Its one member is an output, and so a cut there divides nothing."""
    x, w = counting(1600, 33) % 17, counting(24, 33) % 5
    with FusionDefinition() as fd:
        a, b = fd.define_tensor(x.shape), fd.define_tensor(w.shape)
        is_least = fd.ops.eq(a, fd.ops.min(a, [1], keepdim=True))
        is_least = fd.ops.bitwise_or(is_least, fd.ops.isnan(a))
        fd.add_output(fd.ops.min(fd.ops.where(is_least, fd.ops.iota(33), 1 << 40), [1]))
        fd.add_output(fd.ops.linear(a, b))
    small_cache = CpuDevice(replace(cpu_target("x86-64"), l1_bytes=1024, l2_bytes=0))
    places, product = fd.compile([x, w], small_cache)(x, w)
    np.testing.assert_array_equal(places, x.argmin(1))
    np.testing.assert_array_equal(product, x @ w.T)


@pytest.mark.parametrize("length", [7, 9])
def test_a_pool_whose_only_axis_is_unrolled_at_a_seam(length, device):
    x, last = counting(length), np.array([9])
    with FusionDefinition() as fd:
        _, places = fd.ops.max_pool_with_indices(fd.define_tensor([length]), [2], [2], [1])
        first = fd.ops.slice(places, [0], [3])
        fd.add_output(fd.ops.cat([first, fd.define_tensor([1], dtype=DataType.Int)]))
    np.testing.assert_array_equal(fd.compile([x, last], device)(x, last)[0], [0, 2, 4, 9])


def test_a_dot_product_of_bytes_inside_another_is_not_unrolled_whole(device):
    x, w, v = (
        counting(*shape).astype(np.uint8).view(np.int8) for shape in [(2, 256), (67, 256), (67,)]
    )
    with FusionDefinition() as fd:
        a, b, c = (fd.define_tensor(t.shape, dtype=DataType.Int8) for t in (x, w, v))
        fd.add_output(fd.ops.matmul(fd.ops.linear(a, b, bias=c), c))
    np.testing.assert_array_equal(fd.compile([x, w, v], device)(x, w, v)[0], (x @ w.T + v) @ v)


@pytest.mark.parametrize(("fold", "fill"), [("min", 1 << 40), ("max", -(1 << 40)), ("min", 5000)])
def test_a_row_in_which_nothing_equals_the_peak_gives_the_fill(fold, fill, device):
    x = counting(3, 3000)
    x[1, 7] = np.nan
    with FusionDefinition() as fd:
        t = fd.define_tensor(x.shape)
        places = fd.ops.where(fd.ops.eq(t, fd.ops.max(t, [1], True)), fd.ops.iota(3000), fill)
        fd.add_output(getattr(fd.ops, fold)(places, [1]))
    options = Options(limits=Limits(two_passes=0))
    program = compile_fusion(fd.bind([x]), resolve_device(device), options)
    assert any(kernel.ir.has_states for kernel in program.kernels)
    expected = np.where(x == x.max(1, keepdims=True), np.arange(3000), fill)
    np.testing.assert_array_equal(program(x)[0], getattr(expected, fold)(1))


@pytest.mark.parametrize("terms", [3, 5, 7])
def test_lanes_over_blocks_of_an_odd_number_of_bytes(terms, device):
    x = counting(5, 2 * terms, dtype=np.int8)[:, ::2]
    with FusionDefinition() as fd:
        t = fd.define_tensor(x.shape, contiguity=[False, False], dtype=DataType.Int8)
        fd.add_output(fd.ops.min(fd.ops.sum(t, [1], True), [0]))
    np.testing.assert_array_equal(fd.compile([x], device)(x)[0], [x.sum(1).min()])


def test_a_scale_is_hoisted_from_operands_whose_sizes_only_a_guard_makes_equal():
    x, w, scale = counting(1, 32) % 5, counting(8, 32, dtype=np.int8), np.float32([[0.5]])
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([1, -1]), fd.define_tensor([-1, -1], dtype=DataType.Int8)
        halves = (fd.ops.slice(a, [0, at], [1, 32], [1, 2]) for at in (0, 1))
        pairs = fd.ops.cat([fd.ops.broadcast(t, [False, False, True]) for t in halves], 2)
        weights = fd.ops.mul(fd.ops.cast(b, DataType.Float), fd.define_tensor([1, 1]))
        fd.add_output(fd.ops.linear(fd.ops.reshape(pairs, [1, -1]), weights))
    program = fd.compile([x, w, scale], "cpu", symbolic_axes=[(0, 1), (1, 0), (1, 1)])
    np.testing.assert_array_equal(program(x, w, scale)[0], x @ (w * scale).T)


@pytest.mark.parametrize("level", [None, "x86-64-v3"])
def test_a_masked_load_stays_inside_its_array(level):
    """A stray read of a guard page would end the process."""
    if level and not (host_target().triple.startswith("x86") and host_target().masked_bytes):
        pytest.skip("this machine has no AVX2")
    device = CpuDevice(cpu_target(level)) if level else "cpu"
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([8], dtype=DataType.Double) for _ in range(2))
        fd.add_output(fd.ops.where(fd.ops.lt(a, np.inf), b, 0.0))
    x = counting(8, dtype=np.float64)
    (kernel,) = fd.compile([x, x + 1], device).kernels
    loops = (
        Loop(1, ParallelType.serial),
        Loop(3, ParallelType.serial),
        Loop(4, ParallelType.vectorize),
    )
    three_of_eight = Tiling((Split(0, 3), Split(2, 8)), loops)
    params = replace(kernel.params, nests=(NestParams(0, three_of_eight),))
    results, _ = Guards().call(fd.compile([x, x + 1], device, params=[params]), [x, x + 1])
    np.testing.assert_array_equal(results[0], x + 1)

    with FusionDefinition() as fd:
        a = fd.define_tensor([2, -1], dtype=DataType.Double)
        b = fd.define_tensor([2, -1], dtype=DataType.Double, stride_order=[0, 1])
        fd.add_output(fd.ops.cat([a, b], 1))
    loops = Loop(0, ParallelType.serial), Loop(4, ParallelType.serial)
    loops += Loop(5, ParallelType.unroll), Loop(3, ParallelType.vectorize)
    params = replace(params, nests=(NestParams(0, Tiling((Split(1, 4), Split(2, 3)), loops)),))
    for length in (24, 29):
        inputs = [counting(2, length, dtype=np.float64), counting(length, 2, dtype=np.float64).T]
        program = fd.compile(inputs, device, symbolic_axes=[(0, 1), (1, 1)], params=[params])
        results, _ = Guards().call(program, inputs)
        np.testing.assert_array_equal(results[0], np.concatenate(inputs, 1))


def test_a_row_is_not_loaded_ahead_of_the_guard_of_its_merged_loop():
    x, w = counting(13), counting(13, 64)
    with FusionDefinition() as fd:
        rows = fd.ops.broadcast(fd.define_tensor([-1]), [False, True])
        fd.add_output(fd.ops.add(rows, fd.define_tensor([-1, 64])))
    steps = Merge(0, 1), Split(2, 4), Split(3, 5), Split(5, 2), Split(4, 3)
    kinds = "grid_x", "serial", "serial", "unroll", "vectorize"
    loops = tuple(Loop(at, getattr(ParallelType, x)) for at, x in zip((7, 6, 9, 10, 8), kinds))
    params = Params((1, 1, 1), (NestParams(0, Tiling(steps, loops)),))
    program = fd.compile([x, w], "cpu", symbolic_axes=[(0, 0), (1, 0)], params=[params])
    for count in (12, 16):
        x, w = counting(count), counting(count, 64)
        results, _ = Guards().call(program, [x, w])
        np.testing.assert_array_equal(results[0], x[:, None] + w)


def test_a_shared_sum_is_stored_after_the_shared_peak_that_it_needs():
    def function(x):
        shifted = x - x.max(1, keepdims=True)
        moved = shifted + np.round(shifted).sum((0, 2), keepdims=True)
        return moved - np.round(moved).sum(1, keepdims=True), np.exp(shifted).sum(1, keepdims=True)

    tiny = {"l2_bytes": 4096, "l1_bytes": 1024, "parallel_work": 4, "negligible_work": 64}
    device, x = CpuDevice(replace(host_target(), processors=4, **tiny)), counting(1, 48, 3) % 7
    for result, expected in zip(jit(function, device=device)(x), function(x), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_a_local_load_may_be_lifted_out_of_its_guard():
    """NVRTC does so here, for the threads y that only the cat needs."""
    x, pieces = counting(5, 3, 3), [counting(3, 3, n, dtype=np.float64) for n in (1, 2, 2)]
    with FusionDefinition() as fd:
        rows = fd.ops.reshape(fd.define_tensor([5, 3, 3]), new_shape=[5, -1, 9, 1])
        tvs = [fd.define_tensor(list(each.shape), dtype=DataType.Double) for each in pieces]
        fd.add_output(moved := fd.ops.stride_order(rows, stride_order=[2, 0, 1, 3]))
        fd.add_output(joined := fd.ops.cat(tvs, dim=2))
    fd.sched.merge(joined, 0)
    fd.sched.parallelize(joined, 1, ParallelType.block_y)
    for factor in (3, 2):
        fd.sched.split(moved, 2, factor)
    for axis, parallel in {0: "block_x", 2: "unroll", 4: "block_y"}.items():
        fd.sched.parallelize(moved, axis, getattr(ParallelType, parallel))
    fd.sched.propagate_to_inputs()

    results = fd.compile([x, *pieces], "sim", symbolic_axes=[])(x, *pieces)

    np.testing.assert_array_equal(results[0], x.reshape(5, 1, 9, 1))
    np.testing.assert_array_equal(results[1], np.concatenate(pieces, 2))
