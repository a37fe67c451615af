"""The closure rules, one by one and against a naive closure."""

import itertools
import random

import pytest

from fuser.errors import ScheduleError
from fuser.idmodel import ValGraph
from fuser.ir import IterDomain, Merge, Split, history, merge, resize, split
from fuser.symbolic import const, var
from tests.idmodel.fusions import axis


def graph_of(*transforms, closure=True):
    graph = ValGraph(closure)
    for transform in transforms:
        graph.add_transform(transform)
    return graph


def resized(x, left, right):
    return resize(x, left, right).definition


def map_all(graph, ours, theirs):
    for a, b in zip(ours, theirs):
        graph.map(a, b)


def mapped(graph, ours, theirs):
    return [graph.mapped(a, b) for a, b in zip(ours, theirs)]


MAKERS = {
    "split": lambda: split(axis(7), 4),
    "outer split": lambda: split(axis(7), 4, inner_split=False),
    "merge": lambda: merge(axis(2), axis(6)),
    "resize": lambda: resized(axis(8), -2, 1),
}


@pytest.mark.parametrize("side", ["inputs", "outputs"])
@pytest.mark.parametrize("kind", MAKERS)
def test_mapping_one_side_of_alike_transforms_maps_the_other(kind, side):
    a, b = MAKERS[kind](), MAKERS[kind]()
    graph = graph_of(a, b)
    *some, last = zip(getattr(a, side), getattr(b, side))
    for pair in some:
        graph.map(*pair)
    assert graph.expr_group(a) is not graph.expr_group(b)

    graph.map(*last)

    assert all(mapped(graph, a.inputs + a.outputs, b.inputs + b.outputs))
    (expr,) = graph.expr_groups
    assert expr.members == [a, b]
    assert graph.inputs(expr) == tuple(map(graph.group, b.inputs))
    assert graph.outputs(expr) == tuple(map(graph.group, b.outputs))
    assert graph.uses(graph.group(a.inputs[0])) == [expr]
    assert graph.definitions(graph.group(a.outputs[0])) == [expr]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: (split(x, 4), split(x, 3)),
        lambda x: (split(x, 4), split(x, 4, inner_split=False)),
        lambda x: (resized(x, -4, 0), resized(x, 0, -4)),
        lambda x: (merge(x, other := axis(14)), merge(other, x)),
    ],
    ids=["factor", "side", "offsets", "order"],
)
def test_transforms_that_differ_map_nothing(make):
    a, b = make(axis(14))
    graph = graph_of(a, b)
    assert len(graph.expr_groups) == 2
    assert not any(mapped(graph, a.outputs, b.outputs))


@pytest.mark.parametrize(("ours", "theirs"), [((2, 6), (3, 4)), ((0, 3), (0, 5))])
def test_merges_of_different_shapes_do_not_map_backward(ours, theirs):
    a, b = merge(*map(axis, ours)), merge(*map(axis, theirs))
    graph = graph_of(a, b)
    map_all(graph, a.outputs, b.outputs)
    assert not any(mapped(graph, a.inputs, b.inputs))


@pytest.mark.parametrize("side", [0, 1])
def test_merges_of_unknown_extents_map_backward_once_one_side_is_mapped(side):
    a, b = (merge(*(IterDomain(var(name, low=1)) for name in names)) for names in ("mn", "pq"))
    graph = graph_of(a, b)
    map_all(graph, a.outputs, b.outputs)
    assert not any(mapped(graph, a.inputs, b.inputs))
    graph.map(a.inputs[side], b.inputs[side])
    assert all(mapped(graph, a.inputs, b.inputs))


def test_two_broadcasts_are_no_evidence_that_merges_agree():
    """On BROADCAST, b*6 and b*9 may both stand for 18."""
    a, b = (merge(IterDomain.broadcast(), axis(n)) for n in (6, 9))
    graph = graph_of(a, b)
    map_all(graph, a.outputs, b.outputs)
    assert not any(mapped(graph, a.inputs, b.inputs))


def test_splits_of_different_extents_do_not_map_backward():
    a, b = split(axis(7), 4), split(axis(8), 4)
    graph = graph_of(a, b)
    map_all(graph, a.outputs, b.outputs)
    assert not graph.mapped(a.inputs[0], b.inputs[0])


@pytest.mark.parametrize(
    ("extent", "order", "returns"), [(8, 1, True), (7, 1, False), (8, -1, False)]
)
def test_merging_a_divisible_split_in_order_gives_its_input(extent, order, returns):
    there = split(axis(extent), 4)
    back = merge(*there.outputs[::order])
    graph = graph_of(there, back)
    assert graph.mapped(there.inputs[0], back.outputs[0]) == returns
    assert len(graph.expr_groups) == 2


@pytest.mark.parametrize(
    ("factor", "inner", "returns"), [(6, True, True), (2, False, True), (2, True, False)]
)
def test_splitting_a_merge_into_the_same_extents_gives_its_inputs(factor, inner, returns):
    there = merge(axis(2), axis(6))
    back = split(there.outputs[0], factor, inner)
    assert mapped(graph_of(there, back), there.inputs, back.outputs) == [returns] * 2


def test_no_round_trip_is_made_downstream_of_a_broadcast():
    """b*6 may be promoted to 18, and then its pieces are no longer 2 and 3."""
    widenable = merge(IterDomain.broadcast(), axis(6))
    there = split(widenable.outputs[0], 3)
    back = merge(*there.outputs)
    again = split(back.outputs[0], 3)
    assert len(graph_of(widenable, there, back, again).groups) == 8


def test_without_closure_transforms_map_only_after_all_their_ids():
    a, b = split(axis(8), 4), split(axis(8), 4)
    graph = graph_of(a, b, closure=False)
    graph.map(a.inputs[0], b.inputs[0])
    graph.map(a.outputs[0], b.outputs[0])
    assert mapped(graph, a.outputs, b.outputs) == [True, False]
    assert len(graph.expr_groups) == 2
    graph.map(a.outputs[1], b.outputs[1])
    assert len(graph.expr_groups) == 1


def test_a_union_within_one_domain_is_refused_even_when_a_rule_asks_for_it():
    a, b = split(axis(8), 4), split(axis(8), 4)
    graph = graph_of(a, b)
    graph.keep_apart([(a.outputs[1], b.outputs[1])])
    graph.map(a.inputs[0], b.inputs[0])
    assert mapped(graph, a.outputs, b.outputs) == [True, False]
    assert len(graph.expr_groups) == 2


def test_an_absent_id_is_mapped_to_nothing_and_has_no_group():
    graph, stranger = graph_of(split(axis(8), 4)), axis(8)
    assert stranger not in graph
    assert not graph.mapped(stranger, stranger)
    with pytest.raises(ScheduleError, match="not in this ID graph"):
        graph.group(stranger)


def test_closure_runs_down_chains_of_any_length():
    starts = [axis(1), axis(1)]
    ends = list(starts)
    for _ in range(3000):
        ends = [resize(x, 1, 0) for x in ends]
    graph = graph_of(*history(ends))
    graph.map(*starts)
    assert graph.mapped(*ends)


def random_problem(rng):
    """Few extents and factors, so that the rules often fire."""
    ids = [axis(rng.choice([2, 4, 8])) for _ in range(5)] + [IterDomain.broadcast()]
    transforms = []
    for _ in range(14):
        x, y = rng.sample(ids, 2)
        action = rng.randrange(4)
        if action == 0:
            transform = merge(x, y)
        elif action == 1:
            transform = split(x, rng.choice([2, 3, 4]), rng.random() < 0.8)
        elif action == 2 or not transforms:
            transform = resized(x, rng.choice([1, 2]), 0)
        else:
            model = rng.choice(transforms)
            transform = model.replay([x.clone() for x in model.inputs])
        transforms.append(transform)
        ids += [x for x in transform.inputs + transform.outputs if x not in ids]
    equal = [(a, b) for a, b in itertools.combinations(ids, 2) if a.extent is b.extent]
    return ids, transforms, rng.sample(equal, min(8, len(equal)))


def naive_closure(ids, transforms, pairs):
    """The rules as they are stated, tried on every two transforms until nothing changes."""
    group = {x: frozenset([x]) for x in ids}

    def unite(ours, theirs):
        for a, b in zip(ours, theirs):
            group.update(dict.fromkeys(union := group[a] | group[b], union))

    def same(ours, theirs):
        return all(b in group[a] for a, b in zip(ours, theirs))

    def plain(x):
        return not x.is_broadcast and (not x.definition or all(map(plain, x.definition.inputs)))

    def tiling(t):
        if isinstance(t, Merge) and plain(t.outputs[0]):
            return t.outputs, t.inputs
        if isinstance(t, Split) and plain(t.inputs[0]) and t.divisible:
            return t.inputs, t.outputs
        return None

    def goes_backward(s, t):
        sides = list(zip(s.inputs, t.inputs))
        if isinstance(s, Merge):
            agree = (b in group[a] or (a.extent is b.extent and plain(a) and plain(b))
                     for a, b in sides)  # fmt: skip
            return any(agree)
        return not isinstance(s, Split) or s.inputs[0].extent is t.inputs[0].extent

    unite(*zip(*pairs))
    before = None
    while before != group:
        before = dict(group)
        for s, t in itertools.combinations(transforms, 2):
            if s.key == t.key and same(s.inputs, t.inputs):
                unite(s.outputs, t.outputs)
            if s.key == t.key and same(s.outputs, t.outputs) and goes_backward(s, t):
                unite(s.inputs, t.inputs)
            if tiling(s) and tiling(t):
                (whole, parts), (other_whole, other_parts) = tiling(s), tiling(t)
                if same(parts, other_parts):
                    unite(whole, other_whole)
                equal = all(a.extent is b.extent for a, b in zip(parts, other_parts))
                if equal and same(whole, other_whole):
                    unite(parts, other_parts)
    return set(group.values())


@pytest.mark.parametrize("seed", range(150))
def test_closure_equals_the_naive_one_in_any_order_and_is_idempotent(seed):
    rng = random.Random(seed)
    ids, transforms, pairs = random_problem(rng)
    expected = naive_closure(ids, transforms, pairs)

    for early in (0, len(pairs) // 2, len(pairs)):
        rng.shuffle(pairs)
        graph = ValGraph()
        for x in rng.sample(ids, rng.choice([0, len(ids)])):
            graph.add_id(x)
        for pair in pairs[:early]:
            graph.map(*pair)
        for transform in transforms:
            graph.add_transform(transform)
        for a, b in pairs[early:] + pairs:
            graph.map(b, a)

        assert {frozenset(graph.add_id(x).members) for x in ids} == expected
        for s, t in itertools.combinations(transforms, 2):
            same = s.key == t.key and all(mapped(graph, s.inputs + s.outputs, t.inputs + t.outputs))
            assert (graph.expr_group(s) is graph.expr_group(t)) == same
        for t in transforms:
            assert all(graph.expr_group(t) in graph.uses(graph.group(x)) for x in t.inputs)
            assert all(graph.expr_group(t) in graph.definitions(graph.group(x)) for x in t.outputs)


def test_a_split_that_is_promised_to_divide_still_makes_a_round_trip_beside_a_plain_twin():
    x = IterDomain(var("n", low=0))
    plain, promised = split(x, 4), split(x, const(4), rest=var("m", low=0))
    back = merge(*promised.outputs)
    assert graph_of(plain, promised, back).mapped(x, back.outputs[0])
