"""A GPU's loops for reductions across memory: threads y and z share a column.

    [blocks, columns as threads x, threads z, threads y, runs down the column, unrolled, lanes]

A block takes a *strip* of neighbouring columns. The threads y are the rest of a warp, and combine
by shuffles. The threads z are whole warps, and combine through shared memory. If there are columns
enough for all threads, each has its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from fuser.integers import ceil_div, next_power_of_two, power_of_two_within
from fuser.scheduler.heuristics.analysis import NestFacts, Reduction, result_bytes
from fuser.scheduler.heuristics.axes import MAX_UNROLL, Axis, as_blocks, merge_axes, volume
from fuser.scheduler.heuristics.gpu.blocks import THREADS, BlockShape, vector_width
from fuser.scheduler.heuristics.gpu.launch import (
    Launch,
    X,
    Y,
    Z,
    aligned_width,
    spread,
    take_lanes,
    take_threads,
)
from fuser.scheduler.heuristics.tiling import (
    ACCUMULATORS,
    RUN,
    Division,
    Tiler,
    in_parts,
    short_runs,
)
from fuser.symbolic import const_factor
from fuser.target import ACCESS_BYTES, LINE_BYTES, SECTOR_BYTES, WARP, Target

BYTES_IN_FLIGHT = ACCUMULATORS * ACCESS_BYTES  # of one thread
STATE_LANES = 2  # with more, a thread has fewer rows to merge for each costly update of a state
MAX_WARPS = 8  # that each read the results of all the others


def choose_block_shape(nests: Sequence[NestFacts], target: Target) -> BlockShape | None:
    """A block whose threads share columns, if the kernel has too few for one thread each."""
    reducing = [nest for nest in nests if nest.reductions]
    if not reducing or any(nest.has_rows or nest.has_dots for nest in nests):
        return None
    nest = max(reducing, key=lambda nest: volume(nest.axes) * nest.work)
    reduction = max(nest.reductions.values(), key=lambda each: volume(each.reduced))
    length = max(volume(reduction.reduced), volume(nest.row))
    results = sum(volume(each.independent) for each in reducing)
    run = Tiler.of(nest.independent).outer[-1:]
    if length <= MAX_UNROLL or not run:
        return None

    members = max(len(tv.definition.operands) for tv in nest.reductions if tv.definition)
    widest = vector_width(nest, target)
    lanes = math.gcd(const_factor(run[0].extent), widest, STATE_LANES if members > 1 else widest)
    lanes = max(aligned_width(lanes, run[0], nest), min(lanes, 2))  # a pair is still one request
    vectors = next_power_of_two(run[0].size // lanes)
    # A strip is a line wide. One of a single sector is a fifth slower.
    x = min(WARP, vectors, max(1, LINE_BYTES // (lanes * reduction.itemsize)))
    # Narrower strips spread a small tensor over more multiprocessors. Under a sector, each asks
    # the L2 for the same ones again, which pays only while very few have work.
    is_small = results * length * reduction.itemsize < target.processors * block_bytes(target) // 2
    wanted = target.processors // 2 if is_small else _enough(reduction, target)
    while x * lanes > 1 and not (lanes == 1 and length <= WARP):
        splits_sectors = x * lanes * reduction.itemsize <= SECTOR_BYTES
        if results // (x * lanes) >= (target.processors // 5 if splits_sectors else wanted):
            break
        lanes, x = (lanes // 2, x) if lanes > 1 else (lanes, x // 2)

    room = _threads(reduction, target) * lanes // results
    useful = next_power_of_two(ceil_div(length, min(MAX_UNROLL, _loads(lanes, nest))))
    # Alone, a thread would take a whole vector of columns, which may leave too few threads.
    are_few = volume(nest.independent) < widest * target.busy_threads
    if are_few and (nest.row or not reduction.is_light):
        room = max(room, ACCUMULATORS)
    is_thin = run[0].size * reduction.itemsize < SECTOR_BYTES
    if is_thin and reduction.reduced[-1].stride == run[0].size:
        room = max(room, WARP // x)  # the next run lies far off, but this one's next row follows on
    down = min(power_of_two_within(room), useful, power_of_two_within(target.max_threads // x))
    if down == 1:
        return None
    spare = power_of_two_within(results // lanes // target.processors)
    x = max(x, WARP // down, min(THREADS // down, spare))
    y = max(1, min(down, WARP // x))
    # Each warp's results wait in shared memory, for each reduction. Unless they are only stored,
    # every warp then reads them all, which only a long column makes up for.
    stored = sum(result_bytes(tv) for each in reducing for tv in each.reductions) * x * lanes
    z = min(down // y, power_of_two_within(target.shared_bytes // 2 // stored))
    if (nest.row or members > 1) and length <= RUN * RUN * y:
        z = min(z, MAX_WARPS * (1 if members * lanes > 2 else 2))
    return BlockShape(x, y, z, column_lanes=lanes)


def place_columns(launch: Launch, tiler: Tiler, nest: NestFacts) -> list[Axis]:
    row = [axis for axis in tiler.outer if axis.level]
    tiler.outer = [axis for axis in tiler.outer if not axis.level]
    if tiler.outer:
        lanes = min(launch.block.column_lanes, vector_width(nest, launch.target))
        take_lanes(launch, tiler, lanes, allows_tail=False)
    if tiler.outer and launch.block.x // 2 < tiler.outer[-1].most < launch.block.x:
        # A strip that ran on into the next run would share its sectors with another block.
        tiler.outer[-1], threads = tiler.outer[-1].split(launch.block.x)
        strips = [as_blocks(tiler.outer), threads.on(X)]
    else:
        strips = spread(tiler.outer, {X: launch.block.x})
    tiler.outer = row
    return strips + (tile_column(launch, tiler, nest) if row else [])


def tile_column(launch: Launch, tiler: Tiler, nest: NestFacts) -> list[Axis]:
    """Tile a column, for its reduction and its normalisation alike. Returns its outer loops."""
    if not tiler.outer:
        return []
    trips, threads = take_threads(merge_axes(tiler.outer), {Y: launch.block.y, Z: launch.block.z})
    loads = _loads(launch.block.column_lanes, nest)
    tiler.outer, tiler.max_unroll = [trips], loads * max(1, volume(tiler.unrolled) // 2)
    tiler.unroll_last(loads)
    return threads + short_runs(tiler.outer)


def are_held(reduction: Reduction, target: Target) -> bool:
    """Whether a tensor is so small that the threads of one wave can keep all of it in registers."""
    length = volume(reduction.reduced)
    fits = length <= RUN * THREADS
    return fits and length * volume(reduction.kept) <= RUN * target.busy_threads


def need_no_lanes(tiler: Tiler, target: Target) -> bool:
    """Threads with columns of their own have loads enough, so more threads beat wider accesses."""
    return volume(tiler.outer) < target.busy_threads


def are_too_few(block: BlockShape, nest: NestFacts, target: Target) -> bool:
    """Whether a block for each strip leaves so many multiprocessors idle that a cut pays."""
    strips = ceil_div(volume(nest.independent), block.x * block.column_lanes)
    nbytes = volume(nest.axes) * sum(tv.dtype.itemsize for tv in nest.large)
    enough = min(_enough(x, target) for x in nest.reductions.values())
    return strips < enough and nbytes > strips * block_bytes(target)


def divide(reduction: Reduction, target: Target) -> Division:
    """Into as many chunks of rows as make one wave of blocks, if there are too few strips."""
    results, length = volume(reduction.kept), volume(reduction.reduced)
    row_bytes = results * reduction.itemsize
    strips = ceil_div(row_bytes, LINE_BYTES)
    # In a small tensor each strip is one sector or less, and computed terms take longer.
    sectors = min(ceil_div(row_bytes, SECTOR_BYTES), ceil_div(target.processors, 2))
    cost = 1 if reduction.is_light else 2 if reduction.is_state else 3  # often of several inputs
    each = max(row_bytes / sectors, ACCESS_BYTES) * length * cost
    # Another launch costs a long kernel nothing, and lets it use every multiprocessor.
    is_long = length * LINE_BYTES > MAX_UNROLL * block_bytes(target)
    enough = _enough(replace(reduction, is_light=False) if is_long else reduction, target)
    if each <= block_bytes(target) or strips >= enough:
        return [], reduction.reduced
    blocks = _threads(reduction, target) // (2 * THREADS)
    parts = min(blocks // strips, length // (ACCUMULATORS * WARP))
    return in_parts(reduction.reduced, parts, steps=MAX_UNROLL)


def _threads(reduction: Reduction, target: Target) -> int:
    """As many as can be resident, with 64 registers each if they only add, and otherwise 85.

    The states of four lanes would spill from those, and get 128.
    """
    has_lanes = any(const_factor(x.extent) % 4 == 0 for x in reduction.kept[-1:])
    quarters = 4 if reduction.is_light else 2 if reduction.is_state and has_lanes else 3
    return target.processors * target.max_threads * quarters // 4


def _enough(reduction: Reduction, target: Target) -> int:
    """Blocks. A third of the multiprocessors can use all the bandwidth, if they only add."""
    return target.processors // 3 if reduction.is_light else target.processors * 7 // 8


def block_bytes(target: Target) -> int:
    """What one multiprocessor loads while another kernel would be launched."""
    return 2 * target.parallel_work


def _loads(lanes: int, nest: NestFacts) -> int:
    """How many rows a thread loads at once."""
    read = [tv for tv in nest.large if tv.definition is None] or nest.large
    row_bytes = lanes * sum(tv.dtype.itemsize for tv in read)
    return min(RUN, power_of_two_within(max(2, BYTES_IN_FLIGHT // row_bytes)))
