"""Checks on a schedule that would otherwise lower to a wrong kernel."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence

from fuser.errors import ScheduleError
from fuser.idmodel import Direction, IdModel
from fuser.ir import BLOCK, GRID, ParallelType, Reduce, Resize, TensorView, Window, lineage
from fuser.lower.build.index import Point
from fuser.lower.build.loops import Loop
from fuser.symbolic import ZERO, Node, Op, proves, walk
from fuser.target import Target

# CUDA's limits on the minor axes, the same on every GPU.
_LIMITS = {ParallelType.grid_y: 65535, ParallelType.grid_z: 65535, ParallelType.block_z: 64}


def check_launch(loops: Mapping[TensorView, Sequence[Loop]], target: Target) -> None:
    """Each parallel loop must have a hardware index to itself, and fit it."""
    block: dict[ParallelType, int] = {}
    for tv, own in loops.items():
        taken = set()
        for x, loop in zip(tv.loop, own):
            parallel, extent = loop.parallel, loop.promotion.extent
            if parallel not in GRID + BLOCK or loop.index is ZERO:
                continue
            if parallel in taken:
                raise ScheduleError(
                    f"{x} and an outer loop of {tv} are both {parallel.name}: merge them, or "
                    "change one"
                )
            taken.add(parallel)
            if x.is_reduction and parallel in GRID:
                raise ScheduleError(
                    f"{tv} reduces {x} across blocks, which cannot wait for each other: reduce it "
                    "serially or across threads, or keep an rfactor of it in global memory"
                )
            if extent.is_const and extent.arg > _LIMITS.get(parallel, math.inf):
                raise ScheduleError(
                    f"{x} of {tv} cannot be launched, with {extent} trips of {parallel.name}: "
                    f"split it to at most {_LIMITS[parallel]}, or put it on the x axis"
                )
            if parallel in BLOCK:
                block[parallel] = max(block.get(parallel, 1), extent.arg if extent.is_const else 0)
                if not extent.is_const or math.prod(block.values()) > target.max_threads:
                    shape = " x ".join(map(str, block.values())) if extent.is_const else extent
                    raise ScheduleError(
                        f"{x} of {tv} makes a block of {shape} threads, which cannot be launched: "
                        "split the thread loops by constants whose product is at most "
                        f"{target.max_threads}"
                    )


def check_reduction(tv: TensorView, model: IdModel) -> None:
    """The reduction loops must run over the reduced axes, and over nothing else."""
    if not any(x.is_reduction for x in tv.logical + tv.loop):
        return
    fixed = tv.root_to_logical
    linked = [t.inputs + t.outputs for t in tv.transforms if t not in fixed]
    for ids in linked:
        if len({x.is_reduction for x in ids if not x.is_broadcast}) > 1:
            raise ScheduleError(
                f"{tv} links {list(ids)}, of which only some reduce: a loop either reduces or "
                "iterates, so schedule this tensor by itself"
            )
    for x in tv.ids:
        if x.is_reduction and x.stands_for:
            raise ScheduleError(f"{tv} would reduce {x}, an axis that it lacks: leave it out")
    for x in tv.loop:
        has_broadcast = x.is_reduction and any(y.is_broadcast for y in lineage([x], tv.logical))
        if has_broadcast and not model.exact.mapped(x, model.promotion(x)):
            raise ScheduleError(
                f"{tv} reduces {x}, which holds a broadcast that its loop widens to "
                f"{model.promotion(x)}, so terms would be added several times: keep the broadcast "
                "out of that loop, or inline less"
            )


def check_coverage(tv: TensorView, point: Point, model: IdModel) -> None:
    """Loops behind a resize or a window may skip only elements that nothing stores or reads."""
    for transform, direction in point.steps:
        backward = direction is Direction.backward
        if isinstance(transform, Resize):
            amounts = (transform.left, transform.right)
            if all(proves(x >= 0 if backward else x <= 0) for x in amounts):
                continue
        elif not isinstance(transform, Window):
            continue
        trimmed = transform.outputs[0] if backward else transform.inputs[0]
        # In a reduction, only an rfactor puts transforms between the root and logical domains.
        factored = isinstance(tv.definition, Reduce) and transform in tv.root_to_logical
        if trimmed.is_reduction or factored:
            raise ScheduleError(
                f"the loops of {tv} visit only {trimmed}, a part of an axis that it reduces: "
                "schedule it from a reference that is not sliced"
            )
        if tv in model.fusion.outputs:
            raise ScheduleError(
                f"the loops of output {tv} visit only {trimmed}, a part of it: schedule it from "
                "a reference that is at least as large"
            )
        for consumer in model.consumers[tv]:
            edge = model.edge(tv, consumer)
            # The consumer's counterpart is most likely behind the loop at the same depth.
            aligned = (
                pair for ends in zip(tv.loop, consumer.loop) for pair in edge.match(*ends) or ()
            )
            if all(x is not trimmed for x, _ in aligned) and not any(
                edge.match(trimmed, x) for x in consumer.ids
            ):
                raise ScheduleError(
                    f"the loops of {tv} visit only {trimmed}, but {consumer} reads other "
                    "elements: give that use its own copy, as propagate_to_inputs does"
                )


def check_owner(
    tv: TensorView,
    reader: TensorView,
    loops: Sequence[Loop],
    subscripts: Mapping[Loop, Node],
    private: Container[ParallelType],
) -> None:
    """Along its `private` loops, `tv` can be read only by its owner. `loops` are the reader's."""
    own = {x.parallel: x.index for x in loops if x.index is not ZERO}
    for loop, index in subscripts.items():
        if loop.parallel in private and own.get(loop.parallel) is not index:
            by_threads = loop.parallel in BLOCK
            raise ScheduleError(
                f"{reader} reads {tv} at {index} along its {loop.parallel.name} loop "
                f"{loop.promotion}, which another {'thread' if by_threads else 'block'} keeps "
                f"in its own memory: parallelize the two alike"
                f"{', or use shared memory' * by_threads}"
            )


def check_shuffles(
    tv: TensorView,
    reader: TensorView,
    loops: Sequence[Loop],
    value: Node,
    moved: Mapping[Node, Node],
    folded: Mapping[Node, ParallelType],
) -> None:
    """Threads that reduce `value` together must all put the same `moved` indices into it."""
    threads = {x.parallel: x.index for x in loops if x.parallel in BLOCK}
    for x in walk([value]) if threads and folded else ():
        if x.op is not Op.REDUCE or (parallel := folded.get(x.operands[2])) not in threads:
            continue
        if any(threads[parallel] in moved[old].free for old in x.free & moved.keys()):
            raise ScheduleError(
                f"each {parallel.name} thread of {reader} reads another element of {tv}, which "
                "all those threads reduce together: parallelize the two alike, or keep it in "
                "shared memory"
            )
