"""Domains that a script puts together from a tensor's own IDs, and what such IDs have in common."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from fuser.errors import ScheduleError
from fuser.idmodel import Direction, Edge, bfs, build_graph
from fuser.ir import (
    Fusion,
    IterDomain,
    Layout,
    Reduce,
    Resize,
    TensorView,
    Transform,
    Window,
    lineage,
    producers,
)
from fuser.ir.allocation import Allocation, Step, carry, sides
from fuser.symbolic import ONE, ZERO, loop


def set_loop_domain(tv: TensorView, ids: Sequence[IterDomain]) -> None:
    _steps_to(tv, ids, tv.logical, "loop")
    tv.loop = ids


def set_allocation_domain(fusion: Fusion, tv: TensorView, ids: Sequence[IterDomain]) -> None:
    """Lay `tv` out by `ids`, outermost first. Reduction IDs take no room, and may be left out."""
    if tv.definition is None or tv in fusion.aliases:
        raise ScheduleError(
            f"{tv} lies in an argument's memory, which the caller has laid out: declare its "
            "stride_order in define_tensor, or lay out a cache of it"
        )
    kept = tuple(x for x in ids if not x.is_reduction)
    steps = [(x, not forward) for x, forward in _steps_to(tv, kept, tv.axes, "allocation")]
    if resized := [x for x, _ in steps if isinstance(x, Resize)]:
        raise ScheduleError(
            f"the allocation domain of {tv} passes through {resized[0]}, but it must hold just "
            "the tensor's elements: make it by splits and merges"
        )
    allocation = Allocation(tv.axes, tuple(steps[::-1]), kept)
    if tv.layout is None:
        tv.allocation_domain = allocation
    elif (order := allocation.order) is not None:
        tv.layout = Layout.dense(tv.shape, order, tv.layout.alignment)
    else:
        raise ScheduleError(
            f"the output {tv} has one stride for each axis, so it cannot be laid out as "
            f"{list(kept)}: keep the parts of a split together and let it divide, or reshape it"
        )


def _steps_to(
    tv: TensorView, ids: Sequence[IterDomain], axes: Sequence[IterDomain], name: str
) -> list[Step]:
    """The steps from `ids` to `axes`, of which they must visit each element once."""
    # What rfactor has put before the logical domain is not to be undone.
    fixed = tv.root_to_logical if isinstance(tv.definition, Reduce) else ()
    units = [x for x in tv.ids if x.extent is ONE]
    needed = [x for x in axes if x.extent is not ONE]
    steps = _search(tv, [*ids, *units], needed, fixed)
    frontier, missing = list(ids), list[IterDomain]()
    for near, far in map(sides, steps):
        missing += (x for x in near if x not in frontier and x not in units)
        frontier = [*(x for x in frontier if x not in near), *far]
    missing += (x for x in needed if x not in frontier)
    spare = [x for x in frontier if frontier.count(x) > 1 or not (x in axes or _is_extra(x))]
    if missing or spare:
        fault = f"does not determine {missing[0]}" if missing else f"covers {spare[0]} twice"
        raise ScheduleError(
            f"{list(ids)} cannot be the {name} domain of {tv}, since it {fault}: for each axis, "
            "give either the axis or all that it was transformed into"
        )
    return steps


def _is_extra(x: IterDomain) -> bool:
    """Whether the tensor has one value along `x`."""
    origins = (y for y in lineage([x]) if y.definition is None)
    return x.extent is ONE or all(y.stands_for or y.is_broadcast for y in origins)


def _search(
    tv: TensorView,
    sources: Iterable[IterDomain],
    targets: Iterable[IterDomain],
    fixed: Collection[Transform] = (),
) -> list[Step]:
    """Steps along the tensor's own bijections, to those of `targets` that `sources` determine."""
    graph = build_graph([tv], (), closure=False)
    path = bfs(
        graph,
        map(graph.group, sources),
        map(graph.group, targets),
        exclude=lambda expr: expr.members[0] in fixed or isinstance(expr.members[0], Window),
        require_all=False,
    )
    return [(expr.members[0], way is Direction.forward) for expr, way in path.steps]


def pair_equal_ids(fusion: Fusion) -> None:
    """Where loops on an edge do not match, record the IDs whose indices are equal all the same.

    Going round a cycle of resizes or reshapes, two tensors come to one loop by different
    transforms. The ID graphs compare transforms; this compares the indices that they compute.
    """
    for consumer in fusion.tvs:
        for producer in (x for x in producers(consumer) if x.definition):
            edge = Edge(producer, consumer)
            if all(map(edge.match, producer.loop, consumer.loop)):
                continue
            pairs = [(p, c) for p, c in edge.pairs if not (p.is_broadcast or p.extent is ZERO)]
            element = [loop(f"axis{at}", p.extent) for at, (p, _) in enumerate(pairs)]
            ours, theirs = (
                carry(_search(tv, ends, tv.ids), dict(zip(ends, element)))
                for tv, ends in (
                    (producer, [p for p, _ in pairs]),
                    (consumer, [c for _, c in pairs]),
                )
            )
            by_index = {(index, x.extent): x for x, index in theirs.items() if not index.is_const}
            for x, index in ours.items():
                twin = by_index.get((index, x.extent))
                if twin and not (x.is_broadcast or twin.is_broadcast or edge.match(x, twin)):
                    producer.equal_pairs.append((x, twin))
