"""The loops of a scan, and its results within a tile; see `scheduler.nests.scans`.

A tile is scanned from its least significant loop outwards. Each further loop scans the totals of
those inside it, which gives their results an offset.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fuser.errors import ScheduleError
from fuser.ir import BLOCK, ParallelType, Scan, TensorView
from fuser.lower.build.loops import Loop, can_shuffle
from fuser.lower.opt.scans import Reach, Running
from fuser.scheduler.nests.scans import in_turn, ordered_depths, tile_depth, why_unordered
from fuser.symbolic import DataType, Node, Op, cast, node, simplify, walk
from fuser.symbolic.combiners import combine, nothing_like
from fuser.target import WARP


@dataclass(frozen=True)
class ScanLoops:
    in_turn: list[Loop]  # outermost first
    tile: list[Loop]  # most significant first
    depth: int  # how many of the tensor's loops enclose the tile


def scan_loops(expr: Scan, loops: dict[TensorView, list[Loop]], lifetime: int) -> ScanLoops:
    """The terms exist only inside the first `lifetime` loops."""
    tv, own = expr.output, loops[expr.output]
    types = [x.parallel for x in own]
    depth = max(lifetime, tile_depth([x.promotion for x in own], types))
    reason = why_unordered(expr, types, depth)
    ordered = ordered_depths(expr) or []
    if any(own[at].promotion.extent is not tv.loop[at].extent for at in ordered):
        reason = "a loop along its axis would also go along another tensor's"
    if reason:
        raise ScheduleError(
            f"{tv} cannot scan, because {reason}: only split that axis, and nest its serial parts "
            "in order, around those that are unrolled, lanes or threads"
        )
    threads = [own[at] for at in ordered if own[at].parallel in BLOCK]
    for x in threads[_starts_with_warps(threads, loops) :]:
        if not can_shuffle(x, loops):
            raise ScheduleError(
                f"{tv} cannot scan {x.promotion} by shuffles: use a power of two of threads that "
                "fills the block's x axis, or its y axis within a warp or around whole warps x"
            )
    outer = in_turn(ordered, types, depth)
    return ScanLoops([own[at] for at in outer], [own[at] for at in ordered[len(outer) :]], depth)


def _starts_with_warps(threads: list[Loop], loops: dict[TensorView, list[Loop]]) -> bool:
    """Whether a scan's threads y fill their axis, and each is a warp of its threads x."""
    if [x.parallel for x in threads] != [ParallelType.block_y, ParallelType.block_x]:
        return False
    warps, width = (x.promotion.extent.arg for x in threads)
    heights = (x for own in loops.values() for x in own if x.parallel is ParallelType.block_y)
    is_full = warps == max(x.promotion.extent.arg for x in heights)
    return bool(width == WARP and warps.bit_count() == 1 and is_full)


def over_tile(expr: Scan, term: Node, tile: Sequence[Loop], carry: Node) -> tuple[Node, Node]:
    """The result where `term` is, and the carry that follows the tile."""

    def running(value: Node, loop: Loop, reach: Reach) -> Node:
        arg = Running(expr.op, loop.parallel, expr.is_reversed, reach)
        return node(Op.SCAN, value.dtype, (value, loop.index), arg)

    result, offset, total = term, converted(carry, term.dtype), term
    for loop in tile[-1:]:
        result, total = running(term, loop, Reach.through), running(term, loop, Reach.all)
    earlier = nothing_like(expr.op, term)
    for loop in reversed(tile[:-1]):
        if loop.parallel is ParallelType.block_y and not earlier.is_const:
            # Each result then holds only one register while it waits for the other warps.
            result, earlier = combine(expr.op, earlier, result), nothing_like(expr.op, term)
        before, total = running(total, loop, Reach.before), running(total, loop, Reach.all)
        earlier = before if earlier.is_const else combine(expr.op, before, earlier)
    if not earlier.is_const:
        offset = combine(expr.op, offset, earlier)
    return combine(expr.op, offset, result), combine(expr.op, carry, converted(total, carry.dtype))


def converted(value: Node, dtype: DataType) -> Node:
    """A narrow float is made from a Float, as in PyTorch."""
    if value.dtype is not dtype and (value.dtype.is_reduced or dtype.is_reduced):
        value = cast(value, DataType.Float)
    return simplify(cast(value, dtype))


def check_tiles(
    tv: TensorView,
    reader: TensorView,
    loops: Sequence[Loop],
    value: Node,
    moved: Mapping[Node, Node],
) -> None:
    """A reader with the `loops` may only rename the variables of the tiles behind `value`."""
    types = {x.index: x.parallel for x in loops}
    for x in walk([value]):
        if x.op is not Op.SCAN or (old := x.operands[1]) not in value.free:
            continue
        new = simplify(moved.get(old, old))
        is_alike = types.get(new) is x.arg.parallel and new.operands == old.operands
        if not is_alike or any(new in moved[y].free for y in x.free & moved.keys() - {old}):
            raise ScheduleError(
                f"{reader} reads {tv}, which is scanned along its {x.arg.parallel.name} loop, at "
                f"{new}: schedule the two alike"
            )
