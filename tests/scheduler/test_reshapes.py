"""Cancelling reshapes."""

import numpy as np

from fuser import ops
from fuser.ir import ParallelType, Split
from fuser.scheduler import MaxPosCalculator, cancel_reshapes, inline_most, propagate_to_inputs
from tests.scheduler.manual import check, cut, extents, inputs, reads, row_sum, writes


def two_reshapes():
    f, x = inputs([2, 3, 5])
    first = ops.reshape(f, ops.neg(f, x), [6, 5])
    between = ops.neg(f, first)
    return f, first, between, ops.output(f, ops.neg(f, ops.reshape(f, between, [30])))


def test_every_tensor_loops_over_the_axes_before_all_reshapes():
    f, _, _, y = two_reshapes()
    cancel_reshapes(f)
    inline_most(MaxPosCalculator(f))

    assert all(extents(tv.loop) == [2, 3, 5] for tv in f.tvs)
    assert all(tv.position == 3 for tv in f.tvs[1:-1])
    assert extents(y.logical) == [30]
    check(f, lambda x: -x.ravel())


def test_reshapes_upstream_of_the_start_stay():
    f, first, between, y = two_reshapes()
    cancel_reshapes(f, between)

    assert extents(first.loop) == extents(y.loop) == [6, 5]
    check(f, lambda x: -x.ravel())


def test_the_innermost_axis_may_be_kept():
    f, x = inputs([2, 3, 5, 7])
    y = ops.output(f, ops.neg(f, ops.reshape(f, x, [6, 35])))
    cancel_reshapes(f, keep_innermost=True)

    assert extents(y.loop) == [2, 3, 35]
    check(f, lambda x: -x.reshape(6, 35))


def test_a_split_is_cancelled_unless_it_is_kept():
    for keep, loop in ((lambda _: False, [12]), (lambda t: isinstance(t, Split), [3, 4])):
        f, x = inputs([12])
        y = ops.output(f, ops.neg(f, ops.reshape(f, x, [3, 4])))
        cancel_reshapes(f, keep=keep)

        assert extents(y.loop) == loop
        check(f, lambda x: -x.reshape(3, 4))


def test_a_transform_that_leads_to_a_resize_stays():
    f, x = inputs([2, 3, 5, 7])
    reshape = ops.reshape(f, x, [6, 35])
    y = ops.output(f, cut(f, reshape, 4, 15))
    cancel_reshapes(f)

    assert (extents(reshape.loop), extents(y.loop)) == ([2, 3, 35], [2, 3, 11])
    check(f, lambda x: x.reshape(6, 35)[:, 4:15])


def test_a_transform_that_leads_to_a_reduction_stays():
    f, x = inputs([2, 3, 5, 7])
    total = row_sum(f, ops.reshape(f, x, [6, 35]))
    ops.output(f, ops.neg(f, total))
    cancel_reshapes(f)

    assert extents(total.loop) == [2, 3, "r35"]


def test_of_two_reshapes_to_one_axis_each_keeps_its_own_parts():
    f, x, w = inputs([2, 6], [3, 4])
    a, b = ops.reshape(f, x, [12]), ops.reshape(f, w, [12])
    ops.output(f, ops.add(f, a, b))
    cancel_reshapes(f)
    assert (extents(a.loop), extents(b.loop)) == ([2, 6], [3, 4])

    propagate_to_inputs(f)
    inline_most(MaxPosCalculator(f))
    check(f, lambda x, w: x.ravel() + w.ravel())


def test_a_static_repeat_reads_once_for_all_its_stores():
    f, x = inputs([8])
    repeated = ops.broadcast_in_dim(f, ops.neg(f, x), [3, 8], [1])
    y = ops.output(f, ops.reshape(f, repeated, [24]))
    cancel_reshapes(f)
    y.split(1, 4).reorder({0: 1}).parallelize(2, ParallelType.vectorize)
    propagate_to_inputs(f)
    inline_most(MaxPosCalculator(f))

    assert extents(y.loop) == [2, 3, 4]
    assert (extents(f.tvs[1].loop), f.tvs[1].position) == ([2, "b", 4], 1)
    assert reads(f, x) == [[*range(4)] * 3 + [*range(4, 8)] * 3]
    assert writes(f) == [[1] * 24]
    check(f, lambda x: np.tile(-x, 3), ("cpu", "sim"))
