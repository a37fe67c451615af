"""Ten small fusions worked out by hand, from loop domains to offsets, and then run.

In the comments, `a` and `v` are the outer and inner loop variables.
"""

import numpy as np
import pytest

from fuser import ops
from fuser.errors import ScheduleError
from fuser.idmodel import Direction, IdModel, ValGraphStmtSort, is_cyclic
from fuser.ir import ParallelType, history, producers
from fuser.scheduler import (
    MaxPosCalculator,
    inline_at,
    inline_most,
    propagate_to_inputs,
    schedule_by,
    schedule_like,
)
from tests.scheduler.manual import (
    accesses,
    array_sizes,
    check,
    cut,
    extents,
    inputs,
    promoted,
    reads,
    rotate,
    rotated,
    row_sum,
    stages,
)

BOTH = ("cpu", "sim")


def update_and_inline(f, reference, position):
    schedule_like(f, reference, update_loop_domain_only=True)
    inline_at(MaxPosCalculator(f), f.tvs, position)


def row_bias():
    f, x, w = inputs([3, 6], [6])
    s = ops.set(f, w)
    t = ops.broadcast(f, s, [True, False])
    return f, x, w, s, t, ops.output(f, ops.add(f, x, t))


def named(f, name):
    return [tv for tv in f.tvs if tv.definition and tv.definition.name == name]


def test_modes():
    f, _, w = inputs([3, 6], [6])
    t = ops.broadcast(f, w, [True, False])
    y = ops.output(f, ops.add(f, f.inputs[0], t))
    for tv in (t, y):
        tv.merge(0).split(0, 4)

    model = IdModel(f)
    assert (extents(t.loop), extents(y.loop)) == ([2, 4], [5, 4])
    assert not any(map(model.exact.mapped, t.loop, y.loop))
    assert all(map(model.broadcast.mapped, t.loop, y.loop))
    assert array_sizes(f) == [8]
    check(f, np.add)


def test_through_a_broadcast():
    f, x, w, s, t, y = row_bias()
    y.merge(0).split(0, 4)
    update_and_inline(f, y, 1)

    assert extents(y.loop) == [5, 4]
    assert extents(s.loop) == extents(t.loop) == [2, 4]
    assert [bool(x.stands_for) for x in s.ids if x.is_broadcast] == [True]
    assert not IdModel(f).is_uniform
    assert promoted(f, s) == promoted(f, t) == [5, 4]
    assert reads(f, x) == [[*range(18), None, None]]  # 4a + v, guarded by 4a + v < 18
    assert reads(f, w) == [[*(at % 6 for at in range(18)), None, None]]
    check(f, np.add, BOTH)


def test_partial_inlining():
    f, _, _, s, t, y = row_bias()
    y.merge(0).split(0, 2, inner_split=False)
    update_and_inline(f, y, 1)

    assert extents(y.loop) == [2, 9]
    assert extents(s.loop) == extents(t.loop) == [2, 3]
    assert promoted(f, s) == promoted(f, t) == [2, 9]
    assert array_sizes(f) == [9, 9]
    check(f, np.add, BOTH)


def test_partial_inlining_leaves_a_pure_broadcast_alone():
    f, x, w = inputs([4, 8], [4])
    t = ops.broadcast(f, w, [False, True])
    y = ops.output(f, ops.add(f, x, t)).split(1, 4)
    update_and_inline(f, y, 2)

    assert extents(y.loop) == [4, 2, 4]
    assert promoted(f, t) == [4, 2, "b"]
    assert array_sizes(f) == []
    check(f, lambda x, w: x + w[:, None])


def test_visitor():
    """Resizes make the edges 0>1, 1>2, 2>3, 2>4 and 4>1 between groups."""
    f, x = inputs([9])
    one = cut(f, x, 1, 9)
    two = cut(f, one, 2, 8)
    three = ops.output(f, cut(f, two, 3, 6))
    four = cut(f, two, 0, 4)
    ops.output(f, ops.add(f, one, ops.pad(f, four, [0, 4])))

    graph = IdModel(f).exact
    groups = [graph.group(tv.logical[0]) for tv in (x, one, two, three, four)]
    order = ValGraphStmtSort(graph).expr_groups
    edges = [[groups.index(*side(e)) for side in (graph.inputs, graph.outputs)] for e in order]
    assert edges == [[0, 1], [1, 2], [2, 3], [2, 4], [4, 1]]
    with pytest.raises(ScheduleError):
        ValGraphStmtSort(graph, allow_cycle=False)
    check(f, lambda x: (x[6:], x[1:] + np.pad(x[3:7], (0, 4))))


def test_rope_cycle():
    f, x = inputs([32])
    s = ops.set(f, x)
    y = ops.output(f, ops.add(f, s, ops.pad(f, cut(f, s, 16, 32), [0, 16])))
    graph = IdModel(f).exact
    assert is_cyclic(graph)
    assert extents(group.members[0] for group in graph.groups) == [32, 16]

    propagate_to_inputs(f)
    inline_most(MaxPosCalculator(f))

    chains = sorted([t.label for t in tv.transforms] for tv in named(f, "set"))
    assert chains == [[], ["resize(-16, 0)", "resize(0, 16)"]]
    assert all(tv.position == 1 for tv in f.tvs if tv not in (x, y))
    assert all(promoted(f, tv) == [32] for tv in f.tvs[1:])
    assert reads(f, x) == [[*range(32)], [*range(16, 32), *[None] * 16]]
    check(f, lambda x: x + np.pad(x[16:], (0, 16)), BOTH)


def rotate_half(row):
    f, x = inputs([2, row])
    s = ops.sin(f, x)
    return f, x, s, ops.output(f, ops.add(f, s, rotate(f, s)))


def test_rotate_half():
    f, x, _, _ = rotate_half(8)
    propagate_to_inputs(f)
    inline_most(MaxPosCalculator(f))

    assert len(named(f, "sin")) == 3
    trips = [(r, d) for r in range(2) for d in range(8)]
    assert set(map(tuple, reads(f, x))) == {
        tuple(8 * r + d for r, d in trips),
        tuple(8 * r + d + 4 if d < 4 else None for r, d in trips),
        tuple(8 * r + d - 4 if d >= 4 else None for r, d in trips),
    }
    check(f, lambda x: np.sin(x) + rotated(np.sin(x)), tolerance=1e-6)


@pytest.mark.parametrize(("row", "aligned"), [(8, True), (12, False)])
def test_rotate_half_in_vectors_of_four(row, aligned):
    f, x, _, y = rotate_half(row)
    y.split(1, 4).parallelize(2, ParallelType.vectorize)
    propagate_to_inputs(f)
    inline_most(MaxPosCalculator(f))

    widths = {load.lanes for load in accesses(stages(f, "sim")["vectorize"], x.name)}
    assert widths == ({4} if aligned else {4, 2})
    check(f, lambda x: np.sin(x) + rotated(np.sin(x)), BOTH, tolerance=1e-6)


def test_rotate_half_without_copies():
    f, _, s, y = rotate_half(8)
    for pad in named(f, "pad"):
        schedule_by(f, producers(pad), [(t, Direction.forward) for t in pad.root_to_logical])

    calc = MaxPosCalculator(f)
    for consumer in [*named(f, "slice"), y]:
        assert all(map(calc.model.broadcast.mapped, s.loop, consumer.loop))
    inline_most(calc, [tv for tv in f.tvs if tv is not s])
    assert calc.max_position(s) == 1
    inline_at(calc, [s], 1)
    assert array_sizes(f) == [8]
    check(f, lambda x: np.sin(x) + rotated(np.sin(x)), tolerance=1e-6)


def test_reshape_cycle_needs_full_promotion():
    f, x, w = inputs([2, 10], [2])
    s = ops.set(f, w)
    t = ops.broadcast(f, s, [False, True])
    flat = ops.reshape(f, ops.add(f, x, t), [20])
    y = ops.output(f, ops.add(f, x, ops.reshape(f, flat, [2, 10])))
    y.merge(0).split(0, 3)
    update_and_inline(f, y, 1)

    for model in (IdModel(f), MaxPosCalculator(f).model):
        assert is_cyclic(model.exact)
        assert not model.is_uniform
    assert extents(s.loop) == extents(t.loop) == [1, 3]
    assert all(promoted(f, tv) == [7, 3] for tv in f.tvs if tv.definition)
    (offsets,) = reads(f, w)
    assert offsets == [*(at // 10 for at in range(20)), None]  # (3a + v) / 10
    check(f, lambda x, w: 2 * x + w[:, None], BOTH)


def test_resize_over_a_whole_broadcast():
    f, x, k = inputs([32], [1])
    y = ops.output(f, cut(f, ops.mul(f, x, ops.cos(f, k)), 16, 32)).split(0, 4)
    propagate_to_inputs(f)
    inline_most(MaxPosCalculator(f))

    (cos,) = named(f, "cos")
    assert (extents(y.loop), extents(cos.loop), cos.position) == ([4, 4], ["b", "b"], 0)
    check(f, lambda x, k: (x * np.cos(k))[16:], tolerance=1e-3)


def test_resize_over_a_merged_broadcast():
    f, x, w = inputs([4, 8], [8])
    product = ops.mul(f, x, ops.broadcast(f, ops.set(f, w), [True, False]))
    ops.output(f, cut(f, ops.reshape(f, product, [32]), 20, 32)).split(0, 4)
    propagate_to_inputs(f)
    inline_at(MaxPosCalculator(f), f.tvs, 2)

    for tv in named(f, "set") + named(f, "broadcast"):
        assert extents(tv.loop) == [3, 4]
        assert extents(x for x in tv.ids if x.stands_for) == [4]
    assert reads(f, w) == [[at % 8 for at in range(20, 32)]]
    check(f, lambda x, w: (x * w).ravel()[20:], BOTH)


def test_stride():
    f, x = inputs([9])
    y = ops.output(f, cut(f, x, 3, 9, 2))

    labels = [t.label for t in history(y.logical)]
    assert labels == ["resize(-2, -1)", "split(2)", "resize(-1, 0)", "merge"]
    assert reads(f, x) == [[3, 5, 7]]
    check(f, lambda x: x[3:9:2])


def test_transpose():
    f, x = inputs([4, 4])
    s = ops.set(f, x)
    ops.output(f, ops.add(f, s, ops.permute(f, s, [1, 0]))).merge(0).split(0, 3)
    with pytest.raises(ScheduleError, match="map to each other"):
        IdModel(f, pair_inputs=False).graph("exact")

    propagate_to_inputs(f)
    inline_most(MaxPosCalculator(f))

    assert [tv.position for tv in named(f, "set")] == [2, 2]
    assert IdModel(f, allow_self_mapping=True).has_self_mapping(x)
    assert not any(map(IdModel(f, pair_inputs=False).has_self_mapping, f.tvs))
    check(f, lambda x: x + x.T)


def test_norm_then_rope():
    f, x = inputs([2, 8])
    total = ops.broadcast(f, row_sum(f, ops.mul(f, x, x)), [False, True])
    n = ops.div(f, x, ops.sqrt(f, total))
    ops.output(f, ops.add(f, n, rotate(f, n)))
    propagate_to_inputs(f)
    inline_most(MaxPosCalculator(f))

    assert [tv.position for tv in named(f, "div")] == [2, 2, 2]
    (shared,) = named(f, "sum")
    assert (extents(shared.loop), shared.position) == ([2, "r8"], 1)
