"""The visitor and the breadth-first search."""

import random

import pytest

from fuser.errors import ScheduleError
from fuser.idmodel import (
    Dependence,
    Direction,
    IdModel,
    ValGraph,
    ValGraphStmtSort,
    ValGraphVisitor,
    bfs,
    is_cyclic,
)
from fuser.ir import Resize, merge, resize, split
from fuser.scheduler import propagate_to_inputs
from tests.idmodel.fusions import axis, inputs, random_fusion, shifted_sum, transform_randomly

FORWARD, BACKWARD = Direction.forward, Direction.backward


def drawn(edges):
    """A graph of numbered groups, with a different resize for each of `edges`."""
    graph = ValGraph()
    ids = [axis(8) for _ in range(1 + max(map(max, edges)))]
    exprs = {}
    for number, (source, target) in enumerate(edges, 1):
        output = resize(ids[source], number, -number)
        graph.add_transform(output.definition)
        graph.map(ids[target], output)
        exprs[graph.expr_group(output.definition)] = (source, target)
    return graph, [graph.group(x) for x in ids], exprs


def test_a_cycle_is_entered_without_waiting_for_its_back_edge():
    edges = [(0, 1), (1, 2), (2, 3), (2, 4), (4, 1)]
    graph, groups, exprs = drawn(edges)
    order = ValGraphStmtSort(graph)
    assert [exprs[expr] for expr in order.expr_groups] == edges
    assert order.groups == groups
    assert is_cyclic(graph)
    with pytest.raises(ScheduleError, match="allow cycles") as error:
        ValGraphStmtSort(graph, allow_cycle=False)
    assert str(groups[1:]) in str(error.value)


def test_a_group_on_a_cycle_waits_for_every_definition_from_outside_it():
    graph, groups, exprs = drawn([(0, 3), (0, 1), (1, 2), (2, 3), (3, 4), (4, 3)])
    stmts = ValGraphStmtSort(graph).stmts
    before = {exprs[stmt] for stmt in stmts[: stmts.index(groups[3])] if stmt in exprs}
    assert before == {(0, 3), (0, 1), (1, 2), (2, 3)}


def test_a_diamond_is_not_a_cycle_and_neither_is_an_input_defined_from_itself():
    graph, groups, _ = drawn([(0, 0), (0, 1), (0, 2), (1, 2)])
    assert not is_cyclic(graph)
    assert ValGraphStmtSort(graph, allow_cycle=False).groups == groups


def test_an_empty_graph_has_nothing_to_visit():
    assert ValGraphStmtSort(ValGraph()).stmts == []


def test_a_start_must_belong_to_the_graph():
    graph, _, _ = drawn([(0, 1)])
    with pytest.raises(ScheduleError, match="not a group of this graph"):
        ValGraphStmtSort(graph, [ValGraph().add_id(axis(2))])


def test_the_rope_cycle_needs_its_input_group_as_a_start():
    f, x = inputs([32])
    shifted_sum(f, x)
    model = IdModel(f)
    seen = []

    class Recorder(ValGraphVisitor):
        def handle_group(self, group):
            seen.append(group.members[0].extent.arg)

        def handle_expr(self, expr):
            seen.append(expr.members[0].label)

    with pytest.raises(ScheduleError, match="extra start"):
        Recorder(model.exact).traverse()
    assert model.input_groups == [model.exact.group(x.logical[0])]
    Recorder(model.exact, model.input_groups).traverse()
    assert seen == [32, "resize(-16, 0)", 16, "resize(0, 16)"]


def test_search_takes_the_shortest_route_and_only_the_steps_it_needs():
    graph, groups, exprs = drawn([(0, 1), (1, 2), (2, 3), (0, 4), (3, 4), (0, 5)])

    def route(**options):
        path = bfs(graph, [groups[0]], [groups[3]], **options)
        return [(exprs[expr], way) for expr, way in path.steps]

    the_long_way = [((0, 1), FORWARD), ((1, 2), FORWARD), ((2, 3), FORWARD)]
    assert route() == [((0, 4), FORWARD), ((3, 4), BACKWARD)]
    assert route(direction=FORWARD) == the_long_way
    assert route(exclude=lambda expr: exprs[expr] == (3, 4)) == the_long_way


def test_a_miss_is_an_error_or_leaves_the_steps_to_the_other_targets():
    graph, groups, exprs = drawn([(0, 1), (2, 3)])
    with pytest.raises(ScheduleError, match="no path leads"):
        bfs(graph, [groups[0]], groups)
    path = bfs(graph, [groups[0]], groups, require_all=False)
    assert (path.complete, path.reached) == (False, groups[:2])
    assert [exprs[expr] for expr, _ in path.steps] == [(0, 1)]


def test_permissive_search_crosses_on_one_id_but_does_not_turn_back():
    merged = merge(axis(2), axis(3))
    tiled = split(merged.outputs[0], 4)
    graph = ValGraph()
    graph.add_transform(merged)
    graph.add_transform(tiled)
    outer, inner, whole, tile, lane = map(graph.group, merged.inputs + tiled.inputs + tiled.outputs)

    def reach(source, dependence):
        return bfs(graph, [source], graph.groups, dependence=dependence, require_all=False).reached

    assert reach(outer, Dependence.default) == [outer]
    assert reach(outer, Dependence.permissive) == [outer, whole, tile, lane]
    assert reach(lane, Dependence.permissive) == [outer, inner, whole, lane]


def test_strict_search_collects_every_route_and_stalls_on_an_uncut_cycle():
    def strict(edges, source, target, **options):
        graph, groups, exprs = drawn(edges)
        options |= {"dependence": Dependence.strict, "require_all": False}
        if skipped := options.pop("skip", None):
            options["exclude"] = lambda expr: exprs[expr] == skipped
        path = bfs(graph, [groups[source]], [groups[target]], **options)
        return {exprs[expr] for expr, _ in path.steps} if path.complete else None

    diamond, cycle = [(0, 1), (1, 2), (0, 2)], [(0, 1), (1, 2), (2, 1)]
    assert strict(diamond, 0, 2, direction=FORWARD) == set(diamond)
    assert strict(diamond, 2, 0, direction=BACKWARD) == set(diamond)
    assert strict(cycle, 0, 2, direction=FORWARD) is None
    assert strict(cycle, 1, 2, direction=FORWARD) == {(1, 2)}
    assert strict(cycle, 0, 2, direction=FORWARD, skip=(2, 1)) == {(0, 1), (1, 2)}


def random_model(seed):
    rng = random.Random(seed)
    f, y = random_fusion(rng)
    transform_randomly(rng, y)
    if seed % 2:
        propagate_to_inputs(f)
    return rng, IdModel(f, allow_self_mapping=True)


@pytest.mark.parametrize("seed", range(60))
def test_from_the_input_groups_everything_is_visited_once_after_what_it_needs(seed):
    _, model = random_model(seed)
    graph, starts = model.exact, model.input_groups
    order = ValGraphStmtSort(graph, starts)
    place = {stmt: at for at, stmt in enumerate(order.stmts)}

    assert len(order.stmts) == len(place)
    assert place.keys() == {*graph.groups, *graph.expr_groups}
    for expr in graph.expr_groups:
        assert all(place[group] < place[expr] for group in graph.inputs(expr))
    for group in set(graph.groups) - set(starts):
        assert any(place[expr] < place[group] for expr in graph.definitions(group))
    for group in starts:
        rest = [other for other in starts if other is not group]
        assert not bfs(graph, rest, [group], direction=FORWARD, require_all=False).complete


@pytest.mark.parametrize("seed", range(60))
def test_steps_use_only_what_is_known_and_stricter_searches_reach_less(seed):
    rng, model = random_model(seed)
    graph = rng.choice([model.exact, model.almost_exact, model.broadcast])
    sources = rng.sample(graph.groups, max(1, len(graph.groups) // 3))
    exclude = rng.choice([None, lambda expr: isinstance(expr.members[0], Resize)])

    for direction in (FORWARD, BACKWARD, None):
        reached = {}
        for dependence in Dependence:
            options = {"direction": direction, "dependence": dependence, "exclude": exclude}
            path = bfs(graph, sources, graph.groups, require_all=False, **options)
            known, enough = set(sources), any if dependence is Dependence.permissive else all
            for expr, way in path.steps:
                near, far = (graph.inputs(expr), graph.outputs(expr))[
                    :: 1 if way is FORWARD else -1
                ]
                assert direction in (way, None) and not (exclude and exclude(expr))
                assert enough(group in known for group in near)
                known.update(far)
            assert len(dict(path.steps)) == len(path.steps)
            assert set(path.reached) <= known
            reached[dependence] = set(path.reached)
        if direction:
            assert reached[Dependence.strict] <= reached[Dependence.default]
            assert reached[Dependence.default] <= reached[Dependence.permissive]

        # The default search stops only when no transform can add a group.
        for expr in graph.expr_groups:
            sides = {FORWARD: set(graph.inputs(expr)), BACKWARD: set(graph.outputs(expr))}
            for way, near in sides.items():
                crossable = direction in (way, None) and not (exclude and exclude(expr))
                if crossable and near <= reached[Dependence.default]:
                    assert sides[FORWARD] | sides[BACKWARD] <= reached[Dependence.default]
