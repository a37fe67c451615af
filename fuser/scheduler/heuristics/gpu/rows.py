"""A GPU's loops for reductions along memory: threads x share a row.

    [blocks, rows as threads z and y, runs along the row, threads x, unrolled, lanes]

A row that its threads can hold is all unrolled, and so is read once and kept in registers. A
longer one is read again. A few long rows leave partial results, and blocks then take pieces.
"""

from __future__ import annotations

from fuser.integers import next_power_of_two
from fuser.scheduler.heuristics.analysis import NestFacts, Reduction
from fuser.scheduler.heuristics.axes import Axis, merge_axes, volume
from fuser.scheduler.heuristics.gpu.blocks import (
    LOADS_IN_FLIGHT,
    finishes_in_each_block,
    held_elements,
    vector_width,
)
from fuser.scheduler.heuristics.gpu.columns import block_bytes
from fuser.scheduler.heuristics.gpu.launch import Launch, X, Y, Z, aligned_width, spread, take_lanes
from fuser.scheduler.heuristics.tiling import (
    RUN,
    Tiler,
    short_runs,
)
from fuser.symbolic import bounds
from fuser.target import DOT_TERMS, Target

LOADS_IN_A_TRIP = 4  # of whole vectors, along a row that is too long to hold
BUSY = 0.75  # the share of a block's threads that must have work
BLOCKS_PER_PROCESSOR = 4  # of a divided row, so that some load while others wait at a barrier
# While other processors are idle, this many rows take about as long as another launch.
MAX_IN_TURN = 8
LONGEST_IN_ONE_BLOCK = 16384  # and so does a row of this many elements
SHORTEST_PART = 2048  # a vector of halves for each of 256 threads


def place_rows(launch: Launch, tiler: Tiler, nest: NestFacts) -> list[Axis]:
    rows, between = tiler.take_rows(nest.row_level)
    rows = tiler.unroll_batch(rows, nest)
    if finishes_in_each_block(nest, launch.target):
        spare = volume(nest.axes) // (
            launch.target.busy_threads * vector_width(nest, launch.target)
        )
        tiler.max_unroll = min(tiler.max_unroll, next_power_of_two(spare))
        *pieces, threads = tile_row(launch, tiler, nest)
        return [*spread(rows + pieces, {Z: launch.block.z, Y: launch.block.y}), threads]
    inner = between + tile_row(launch, tiler, nest)
    return spread(rows, {Z: launch.block.z, Y: launch.block.y}) + inner


def tile_row(
    launch: Launch, tiler: Tiler, nest: NestFacts, reduction: Reduction | None = None
) -> list[Axis]:
    """Tile a row, for its reduction and its normalisation alike. Returns its outer loops."""
    # A block of a dot product that fills an access leaves its neighbour to the next thread.
    if not (reduction and reduction.block == launch.target.vector_bytes):
        tiler.unroll_short_axes()
    if not tiler.outer:
        return []
    width = vector_width(nest, launch.target, reduction)
    take_lanes(launch, tiler, aligned_width(width, tiler.outer[-1], nest), allows_tail=False)
    lanes = volume(tiler.lanes)
    # Narrow vectors get as many more copies, or too few bytes would be in flight.
    copies = tiler.max_unroll * width // lanes
    if runs := _runs_in_a_trip(tiler.outer, launch.block.x):
        *outer, run = tiler.outer
        trips, taken = merge_axes(outer).split(runs)
        one, threads = merge_axes([taken, run]).split(launch.block.x)
        trips = merge_axes([trips, one])
    else:
        trips, threads = merge_axes(tiler.outer).split(launch.block.x)
    if nest.scans or (len(tiler.outer) > 1 and not (runs and tiler.outer[-1].is_constant)):
        copies = tiler.max_unroll  # each needs registers for a total or an address of its own
    tiler.outer = [trips]
    tiler.max_unroll = min(
        copies, held_elements(width, nest, launch.block.x, launch.target) // lanes
    )
    if trips.most == bounds(trips.extent)[1] <= tiler.unroll_budget:
        tiler.unroll_last(trips.most)
    elif reduction and reduction.is_dot:
        tiler.unroll_last(max(LOADS_IN_FLIGHT, LOADS_IN_FLIGHT * DOT_TERMS // lanes))
    else:
        # In a loop of several trips warps drift apart, and some load while others compute.
        loads = min(LOADS_IN_A_TRIP, max(LOADS_IN_FLIGHT, trips.size // LOADS_IN_A_TRIP))
        tiler.unroll_last(min(loads * width // lanes, RUN, trips.most))
    # An outer loop costs a GPU nothing if it leaves no tail, and halves a sum's error.
    longest = 2 * RUN if volume(tiler.outer) % RUN else RUN
    return [*(short_runs(tiler.outer, longest) if nest.reductions else tiler.outer), threads.on(X)]


def _runs_in_a_trip(row: list[Axis], threads: int) -> int:
    """Of a row that lies in several runs, as many whole ones as keep most `threads` busy, or 0.

    Each thread then keeps its place in a run, and divides once to find it, not at every load.
    """
    *outer, run = row
    runs = threads // run.most
    if not (outer and runs and bounds(run.extent)[1] == run.most):
        return 0
    is_full = runs * run.most >= BUSY * threads and threads % run.size != 0
    return runs if is_full or not run.is_constant else 0


def are_too_few(nest: NestFacts, target: Target) -> bool:
    """Whether keeping each row in one block leaves processors idle, so that a cut pays."""
    in_turn = volume(axis for axis in nest.row if axis.level < nest.row_level)
    rows = volume(nest.independent)
    if rows < target.processors and in_turn > MAX_IN_TURN:
        return True
    return are_few_and_long(rows, volume(nest.row) * nest.work, target)


def are_few_and_long(rows: int, length: int, target: Target) -> bool:
    """Dividing a row costs a launch, and a second read if one block could have held it."""
    enough = target.processors * (3 / 8 if length <= longest_row(target) else 3 / 4)
    return length > LONGEST_IN_ONE_BLOCK and rows < enough


def parts_for(reduction: Reduction, target: Target) -> int:
    results, length = volume(reduction.kept), volume(reduction.reduced)
    # A plain sum waits only for memory, which half of the multiprocessors can keep busy.
    is_short = length * reduction.itemsize <= block_bytes(target)
    is_quick = reduction.is_light and (is_short or 2 * results >= target.processors)
    if is_quick or not are_few_and_long(results, length, target):
        return 1
    least = min(target.processors // results, length // SHORTEST_PART)
    most = BLOCKS_PER_PROCESSOR * target.processors // results
    return max(least, min(most, length // (BLOCKS_PER_PROCESSOR * SHORTEST_PART)))


def longest_row(target: Target, is_stored: bool = True) -> int:
    """As many elements as one block keeps in registers.

    For its statistics alone, a row is not worth a block so large that no other can overlap it.
    """
    return target.max_threads * target.row_registers // (1 if is_stored else 2)
