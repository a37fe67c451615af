"""Counts against sums done by hand, and against what the simulator saw move."""

import numpy as np
import pytest

from fuser.lower.count import count
from fuser.lower.kernel import For, If
from fuser.symbolic import (
    TRUE,
    ZERO,
    DataType,
    Op,
    apply,
    buffer,
    cast,
    const,
    evaluate,
    load,
    loop,
    node,
    simplify,
    store,
    var,
)
from tests.codegen.machines import (
    Launch,
    finish,
    hardware,
    local_array,
    make_kernel,
    reduction,
    run_cuda,
    version,
)

Float = DataType.Float
X, OUT = buffer("x", DataType.Half), buffer("out", Float)
N = var("n", low=1, high=10**6)
BLOCK, THREAD = hardware("blockIdx.x", 10), hardware("threadIdx.x", 4)
ONE_STORE = (store(OUT, ZERO, const(1, Float), TRUE),)


def counts_of(body, with_addressing=True, **fields):
    return count(finish(make_kernel(body, {X: N, OUT: 3}, [N], **fields)), with_addressing)


def test_a_statement_weighs_its_trips_and_the_launch():
    k = loop("k", N)
    x = cast(load(X, k * 8, TRUE, 8), Float)
    summed = reduction(Op.ADD, 0, apply(Op.FMA, x, x, x), k)
    body = [store(OUT, ZERO, -summed, TRUE)]  # it names no thread, yet every thread runs it
    counts = counts_of(body, blocks=5, block=(4, 3, 1))
    assert counts.flops is simplify(60 * (N * (1 + 2 * 8 + 8) + 8))
    assert counts.bytes_accessed is simplify(60 * (N * 16 + 32))
    assert counts.distinct_bytes is simplify(N * 2 + 12)


def test_without_addressing_gates_are_free_but_fallbacks_are_not():
    i = loop("i", 6)
    fallback = cast(cast(i + 1, Float) * 2, DataType.Half)  # i + 1 is an offset too
    value = node(Op.LOAD, DataType.Half, (X, i + 1, (i * 3 < N) & (i < 5), fallback))
    body = [For(i, (If(i.ne(2), (store(OUT, i - 1, cast(value, Float), TRUE),)),))]
    assert counts_of(body, with_addressing=False).flops is const(6 * 2)
    assert counts_of(body).flops is const(6 * (2 + 4 + 1 + 1))


def test_local_arrays_are_not_traffic():
    scratch = buffer("scratch", Float)
    body = [
        store(scratch, ZERO, const(1, Float), TRUE),
        version(scratch, 0),
        store(OUT, ZERO, load(version(scratch, 0), ZERO, TRUE), TRUE),
    ]
    assert counts_of(body, arrays=(local_array(scratch, 1),)).bytes_accessed is const(4)


def test_a_branch_on_data_costs_its_costlier_arm():
    test = cast(load(X, ZERO, TRUE), DataType.Bool)
    counts = counts_of([If(test, ONE_STORE, (For(loop("i", 3), ONE_STORE),))])
    assert counts.bytes_accessed is const(2 + 3 * 4)


def test_a_loop_with_a_short_last_tile_is_bounded_by_the_full_one():
    tile = loop("i", apply(Op.MIN, N - BLOCK * 16, const(16)))
    counts = counts_of([For(tile, ONE_STORE)], blocks=10)
    assert evaluate(counts.bytes_accessed, {N: 150}) == 10 * 16 * 4


@pytest.mark.parametrize("prepare", [simplify, lambda x: x], ids=["simplified", "as written"])
@pytest.mark.parametrize(
    "condition",
    [
        BLOCK < 3,
        BLOCK >= 7,
        BLOCK - 2 <= N,
        BLOCK < N + 40,
        ~(BLOCK < N),
        THREAD.eq(0),
        (BLOCK > 1) & (BLOCK < 6) & (THREAD < 3),
    ],
    ids=repr,
)
def test_branches_on_hardware_ranges_count_what_really_moves(condition, prepare):
    launch = Launch(run_cuda)
    x, out = launch.input(np.arange(40), Float), launch.output(120, Float)
    at, i = BLOCK * 4 + THREAD, loop("i", 3)
    copy = store(out, at, load(x, at, TRUE), TRUE)
    fill = For(i, (store(out, i * 40 + at, const(1, Float), TRUE),))
    body = [If(prepare(condition), (copy,), (If(BLOCK < 8, (fill,)),))]
    shape = {"blocks": 10, "block": (4, 1, 1)}
    _, moved = launch.run(body, {N: 4}, **shape)
    counted = count(launch.kernel(body, [N], **shape)).bytes_accessed
    assert evaluate(counted, {N: 4}) == moved.total.bytes_loaded + moved.total.bytes_stored
