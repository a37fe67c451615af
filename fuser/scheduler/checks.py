"""What only the loops can show to be wrong with a schedule.

A tile that no back end can make is an error. The other checks are of a whole kernel once it is
inlined, and give a `Cut`: `originals` has, for each copy in it, the tensor that would be stored.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping

from fuser.errors import ScheduleError
from fuser.idmodel import IdModel
from fuser.ir import (
    BLOCK,
    GRID,
    IN_TURN,
    TILE,
    ParallelType,
    Reduce,
    Scan,
    TensorView,
)
from fuser.scheduler.heuristics.analysis import Cut, result_bytes
from fuser.scheduler.nests.scans import in_turn, ordered_depths, tile_depth, why_unordered
from fuser.symbolic import ONE
from fuser.target import CACHE_LINE, STACK_BYTES, Target

MAX_LANES = 64  # the bytes of the widest vector on any machine
MAX_TILE = 1024  # copies of a statement; more would take minutes to compile
MAX_ARRAY = STACK_BYTES // 8  # elements of the widest type


def check_tile(tv: TensorView, target: Target | None = None) -> None:
    """A schedule that is for one CPU `target` may have any number of lanes."""
    loops = [x for x in tv.loop if not x.is_broadcast and x.extent is not ONE]
    for x in loops:
        if x.parallel is ParallelType.vectorize:
            if x is not loops[-1]:
                raise ScheduleError(
                    f"{tv} cannot vectorize {x}, since a vector is the innermost loop: reorder it"
                )
            is_power_of_two = x.extent.is_const and x.extent.arg.bit_count() == 1
            is_any = target and not target.simt and x.extent.is_const
            if not (is_any or (is_power_of_two and x.extent.arg <= MAX_LANES)):
                raise ScheduleError(
                    f"{tv} cannot vectorize {x}, since a vector has a power of two of lanes, up "
                    f"to {MAX_LANES}: split off such a loop and vectorize that"
                )
    check_copies(tv, target)


def check_copies(tv: TensorView, target: Target | None) -> None:
    copies = 1
    for x in tv.loop:
        if x.parallel in TILE and x.extent.is_const:
            copies *= x.extent.arg
        if copies > MAX_TILE * (16 if target else 1):
            raise ScheduleError(
                f"{tv} cannot unroll {x}, which makes {copies} copies of its statement: split it "
                f"so that there are at most {MAX_TILE}"
            )


def check_scans(
    model: IdModel, originals: dict[TensorView, TensorView], target: Target
) -> Cut | None:
    """Each copy of a scan must take its terms in order, and all must add them up alike."""
    scans = [x for x in model.tv_exprs if isinstance(x, Scan)]
    tiles: dict[TensorView, Hashable] = {}
    for expr in scans:
        tv, original = expr.output, originals.get(expr.output, expr.output)
        loop, types = list(map(model.promotion, tv.loop)), [x.parallel for x in tv.loop]
        if reason := why_unordered(expr, types, depth := tile_depth(loop, types)):
            return Cut({original: reason})
        ordered = ordered_depths(expr) or []
        outer = in_turn(ordered, types, depth)
        inside = (at for at in range(min(outer, default=len(loop)), len(loop)) if at not in ordered)
        carries = (loop[at].extent for at in inside if types[at] not in GRID + BLOCK)
        if math.prod(map(model.fusion.sizes.upper_bound, carries)) > MAX_ARRAY // 2:
            return Cut({original: "its readers would go through too many rows at once"})
        tile = tuple((loop[at].extent, types[at]) for at in ordered[len(outer) :])
        is_same = tiles.setdefault(original, tile) == tile or not expr.depends_on_order
        if not is_same or expr.is_reversed != scans[0].is_reversed:
            return Cut({original: "its readers would scan it in different orders"})
    return None


def check_arrays(
    model: IdModel,
    originals: dict[TensorView, TensorView],
    target: Target,
    planned: Mapping[TensorView, int],
) -> Cut | None:
    """A tensor that several loops share may have been inlined so little that it is an array.

    Those that are `planned` to be one must only fit the stack, with the others of their nest.
    """
    taken, products = Counter[int | None](), dict[int, TensorView]()
    for tv, original in originals.items():
        own = [x for x in tv.loop[tv.position :] if not x.is_reduction]
        kept = [x for x in own if model.promotion(x).extent is not ONE]
        if all(x.parallel is not ParallelType.serial for x in kept):
            continue
        size = math.prod(model.fusion.sizes.upper_bound(model.promotion(x).extent) for x in kept)
        adds_in_parallel = any(x.is_reduction and x.parallel not in IN_TURN for x in tv.loop)
        if tv not in planned and (adds_in_parallel or size > MAX_ARRAY or target.simt):
            return Cut({original: "its readers loop over it in different orders"})
        taken[planned.get(tv)] += int(min(size, STACK_BYTES)) * tv.dtype.itemsize + CACHE_LINE
        if tv in planned and isinstance(original.definition, Reduce):
            products[planned[tv]] = original
    for nest, product in products.items():
        if taken[nest] + taken[None] > STACK_BYTES:
            return Cut({product: "a block's results and operands would outgrow the stack"})
    return None


def check_warps(
    model: IdModel, originals: dict[TensorView, TensorView], target: Target
) -> Cut | None:
    """Warps that reduce together each leave their results in shared memory."""
    total = 0
    for tv, original in originals.items():
        if any(x.is_reduction and x.parallel is ParallelType.block_z for x in tv.loop):
            own = (x for x in tv.loop if x.parallel in BLOCK + TILE)
            cells = (x for x in own if not x.is_reduction or x.parallel is ParallelType.block_z)
            count = math.prod(model.fusion.sizes.typical(model.promotion(x).extent) for x in cells)
            if (total := total + count * result_bytes(tv)) > target.shared_bytes:
                return Cut({original: "the warps' partial results would outgrow shared memory"})
    return None
