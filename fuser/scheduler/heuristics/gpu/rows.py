"""A GPU's loops for reductions along memory: threads x share a row.

    [blocks, rows as threads z and y, runs along the row, threads x, unrolled, lanes]

A row that its threads can hold is all unrolled, and so is read once and kept in registers. A
longer one is read again.
"""

from __future__ import annotations

from fuser.scheduler.heuristics.analysis import NestFacts, Reduction
from fuser.scheduler.heuristics.axes import (
    Axis,
    merge_axes,
    volume,
)
from fuser.scheduler.heuristics.gpu.blocks import (
    LOADS_IN_FLIGHT,
    vector_width,
)
from fuser.scheduler.heuristics.gpu.launch import Launch, X, Y, Z, spread, take_lanes
from fuser.scheduler.heuristics.tiling import (
    RUN,
    Tiler,
    short_runs,
)
from fuser.target import DOT_TERMS, Target

BLOCKS_PER_PROCESSOR = 4  # of a divided row, so that some load while others wait at a barrier
# While other processors are idle, this many rows take about as long as another launch.
MAX_IN_TURN = 8


def place_rows(launch: Launch, tiler: Tiler, nest: NestFacts) -> list[Axis]:
    rows, between = tiler.take_rows(nest.row_level)
    rows = tiler.unroll_batch(rows, nest)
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
    take_lanes(launch, tiler, vector_width(nest, launch.target, reduction), allows_tail=False)
    trips, threads = merge_axes(tiler.outer).split(launch.block.x)
    tiler.outer = [trips]
    tiler.max_unroll = min(tiler.max_unroll, launch.target.row_registers // volume(tiler.lanes))
    # Rows that are not aligned have no lanes, and a dot product still wants whole words.
    terms = LOADS_IN_FLIGHT * DOT_TERMS if reduction and reduction.is_dot else 1
    tiler.unroll_last(max(LOADS_IN_FLIGHT, terms // volume(tiler.lanes)))
    # An outer loop costs a GPU nothing if it leaves no tail, and halves a sum's error.
    longest = 2 * RUN if volume(tiler.outer) % RUN else RUN
    return [*short_runs(tiler.outer, longest), threads.on(X)]


def are_too_few(nest: NestFacts, target: Target) -> bool:
    """Whether keeping each row in one block leaves processors idle, so that a cut pays."""
    in_turn = volume(axis for axis in nest.row if axis.level < nest.row_level)
    is_long = volume(nest.row) * nest.work > longest_row(target)
    return volume(nest.independent) < target.processors and (is_long or in_turn > MAX_IN_TURN)


def parts_for(reduction: Reduction, target: Target) -> int:
    results, length = volume(reduction.kept), volume(reduction.reduced)
    if results >= target.processors or length <= longest_row(target):
        return 1
    shortest_part = longest_row(target) // BLOCKS_PER_PROCESSOR
    return min(BLOCKS_PER_PROCESSOR * target.processors // results, length // shortest_part)


def longest_row(target: Target) -> int:
    """As many elements as one block can keep in registers."""
    return target.max_threads * target.row_registers
