"""The loop nest: one loop for each LOOP group, ranging over the group's promotion."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from fuser.errors import ScheduleError
from fuser.idmodel import IdModel, ValGroup
from fuser.ir import BLOCK, GRID, IterDomain, ParallelType, TensorView, producers
from fuser.symbolic import ONE, ZERO, Node, loop
from fuser.target import WARP, Target


@dataclass(frozen=True, eq=False)
class Loop:
    promotion: IterDomain
    index: Node  # a LOOP node, or zero where there is one trip and so no loop
    parallel: ParallelType


@dataclass(frozen=True)
class Nest:
    """A loop and what runs in it, in dependency order; `tvs` lists all of that, at any depth."""

    loop: Loop
    body: list[Nest | TensorView]
    tvs: list[TensorView]


def find_loops(model: IdModel, target: Target) -> dict[TensorView, list[Loop]]:
    """The loops around each computed tensor, outermost first. Inlined tensors share theirs."""
    made: dict[ValGroup, Loop] = {}
    storing = {model.loop.group(x) for tv in model.fusion.outputs for x in tv.loop}

    def loop_of(x: IterDomain, depth: int) -> Loop:
        group = model.loop.group(x)
        if group not in made:
            promotion = model.promotion(x)
            # Naming by depth makes a producer's unrolled indices the very nodes of its reader's.
            parallel = _parallel_type(group, target)
            kind = "i" if parallel is ParallelType.serial else parallel.name
            # A reduction's loop may run inside another at its depth, and under that one's branches.
            if kind == "i" and group not in storing and any(y.is_reduction for y in group.members):
                kind = "r"
            name = f"{kind}{depth}"
            index = ZERO if promotion.extent is ONE else loop(name, promotion.extent)
            made[group] = Loop(promotion, index, parallel)
        return made[group]

    computed = (tv for tv in model.tvs if tv.definition)
    return {tv: [loop_of(x, depth) for depth, x in enumerate(tv.loop)] for tv in computed}


def build_nests(
    tvs: list[TensorView], loops: dict[TensorView, list[Loop]], depth: int = 0
) -> list[Nest | TensorView]:
    """Group tensors that share their first `depth` loops by the next one."""
    item = {tv: loops[tv][depth] if depth < len(loops[tv]) else tv for tv in tvs}
    if len(distinct := set(item.values())) == 1 and isinstance(only := distinct.pop(), Loop):
        return [Nest(only, build_nests(tvs, loops, depth + 1), tvs)]
    members: dict[Loop | TensorView, list[TensorView]] = {}
    order: TopologicalSorter[Loop | TensorView] = TopologicalSorter()
    for tv, own in item.items():
        members.setdefault(own, []).append(tv)
        order.add(own, *(item[x] for x in producers(tv) if item.get(x, own) is not own))
    try:
        items = list(order.static_order())
    except CycleError:
        raise ScheduleError(
            f"the loops at depth {depth} of {[tv.name for tv in tvs]} depend on each other, so "
            "none can come first: inline less deeply"
        ) from None
    return [
        Nest(x, build_nests(members[x], loops, depth + 1), members[x]) if isinstance(x, Loop) else x
        for x in items
    ]


def can_shuffle(reduced: Loop, loops: dict[TensorView, list[Loop]]) -> bool:
    """Whether `reduced` is a power of two that fills the x axis, or the y axis within a warp.

    The block must be whole warps.
    """
    extents = {parallel: {1} for parallel in BLOCK}
    for x in itertools.chain(*loops.values()):
        if x.parallel in BLOCK:
            extents[x.parallel].add(x.promotion.extent.arg)
    widths, heights, depths = extents.values()
    threads = reduced.promotion.extent.arg
    if reduced.parallel is ParallelType.block_x:
        blocks = itertools.product([threads], heights, depths)
    elif reduced.parallel is ParallelType.block_y and WARP % (max(widths) * threads) == 0:
        blocks = itertools.product([max(widths)], [threads], depths)
    else:
        return False
    return (
        threads == max(extents[reduced.parallel])
        and threads.bit_count() == 1
        and all(count < WARP or count % WARP == 0 for count in map(math.prod, blocks))
    )


def _parallel_type(group: ValGroup, target: Target) -> ParallelType:
    types = list(dict.fromkeys(x.parallel for x in group.members))
    asked = [parallel for parallel in types if parallel is not ParallelType.serial]
    if len(asked) > 1:
        raise ScheduleError(
            f"{group} share one loop, which cannot be both {asked[0].name} and {asked[1].name}: "
            "parallelize them alike, or inline less deeply"
        )
    # A CPU runs a block on one core, as serial loops.
    if not asked or (not target.simt and asked[0] in BLOCK + GRID[1:]):
        return ParallelType.serial
    return asked[0]
