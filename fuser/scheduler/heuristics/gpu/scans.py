"""A GPU's loops for scans. One that shares its kernel with reductions has those of any other row.

    columns         [blocks, columns as threads, down the column, unrolled down the column, lanes]
    narrow ones     [blocks, down the column as threads x, unrolled down the column, all columns]
    rows            [blocks, rows as threads z, along the row, warps y, threads x, unrolled, lanes]

A thread with columns of its own keeps their carries in registers. Narrow ones would use only part
of each line so. There a block takes a run of whole rows, which `lower.gpu.coalesce` moves.
"""

from __future__ import annotations

from fuser.integers import ceil_div, next_power_of_two, power_of_two_within
from fuser.scheduler.heuristics.analysis import NestFacts
from fuser.scheduler.heuristics.axes import MAX_UNROLL, Axis, volume
from fuser.scheduler.heuristics.gpu.blocks import ROW_THREADS, THREADS, held_elements, vector_width
from fuser.scheduler.heuristics.gpu.launch import Launch, X, Y, Z, aligned_width, spread, take_lanes
from fuser.scheduler.heuristics.gpu.rows import LOADS_IN_A_TRIP, are_few_and_long
from fuser.scheduler.heuristics.tiling import MIN_CHUNK, RUN, Tiler
from fuser.symbolic import bounds
from fuser.target import LINE_BYTES, WARP, Target

LONGEST_COLUMN = 8 * RUN  # each run waits for memory, and more take as long as two launches
ROWS_TO_SPARE = (
    3  # for each multiprocessor; with fewer, the busiest one's instructions are the limit
)


def place_alone(launch: Launch, nest: NestFacts) -> Tiler | None:
    """The loops of a kernel's only nest, if a block of its own shape suits that better."""
    if nest.reductions or len(nest.row) != 1:
        return None
    (row,), tiler = nest.row, Tiler.of(nest.axes, max_unroll=1)
    at = nest.axes.index(row)
    if nest.has_rows:
        return _place_rows(launch, tiler, nest) if launch.block.x > WARP else None
    each = _rows_each(nest, launch.target)
    if not (each and WARP <= row.most == bounds(row.extent)[1] <= THREADS * each):
        return None
    rest, own = row.split(next_power_of_two(ceil_div(row.most, THREADS)))
    one, threads = rest.split(next_power_of_two(rest.most))
    return Tiler([*spread(nest.axes[:at], {}), one, threads.on(X)], [], [own, *nest.axes[at + 1 :]])


def _place_rows(launch: Launch, tiler: Tiler, nest: NestFacts) -> Tiler:
    """Each warp takes a stretch of the row, so that all its copies need only one exchange."""
    rows, _ = tiler.take_rows(nest.row_level)
    width, warps = vector_width(nest, launch.target), launch.block.x // WARP
    take_lanes(launch, tiler, aligned_width(width, tiler.outer[0], nest), allows_tail=False)
    if not tiler.lanes and volume(rows) < ROWS_TO_SPARE * launch.target.processors:
        tiler.take_lanes(
            2
        )  # half the shuffles, at the price of stores that half fill their sectors
    trips, threads = tiler.outer[0].split(WARP)
    copies, lanes = ceil_div(trips.most, warps), volume(tiler.lanes)
    most = RUN if launch.block.x <= ROW_THREADS else MAX_UNROLL  # each has a total of its own
    most = min(most, held_elements(width, nest, launch.block.x, launch.target) // lanes)
    if copies > most or trips.most != bounds(trips.extent)[1]:
        in_a_trip = min(most, LOADS_IN_A_TRIP * width // lanes)
        copies = ceil_div(copies, ceil_div(copies, in_a_trip))
    trips, own = trips.split(copies)
    trips, stretches = trips.split(warps)
    tiler.unrolled = [own]
    blocks = spread(rows, {Z: launch.block.y})
    return tiler.inside([*blocks, trips, stretches.on(Y), threads.on(X)])


def _rows_each(nest: NestFacts, target: Target) -> int:
    """As many whole rows as a thread holds, if they are narrow and lie end to end. Otherwise 0."""
    axes, width = nest.axes, vector_width(nest, target)
    at, held = axes.index(nest.row[0]), LINE_BYTES // target.vector_bytes * width
    columns = volume(axes[at + 1 :])
    if not 2 < 2 * columns < held or any(x.seam for x in axes):
        return 0
    steps = [{x.stride, *nest.large_strides(x)} for x in axes]
    is_dense = all(steps[n] == {volume(axes[n + 1 :])} for n in range(at, len(axes)))
    is_dense &= all(x.is_constant for x in axes[at + 1 :])
    is_aligned = all(x is not None and x % width == 0 for each in steps[:at] for x in each)
    is_aligned &= all(x.layout.alignment % target.vector_bytes == 0 for x in nest.large if x.layout)
    return power_of_two_within(held // columns) if is_dense and is_aligned else 0


def place_columns(launch: Launch, tiler: Tiler, nest: NestFacts) -> list[Axis]:
    down = [axis for axis in tiler.outer if axis.level]
    tiler.outer = [axis for axis in tiler.outer if not axis.level]
    if tiler.outer:
        spare = power_of_two_within(volume(tiler.outer) // launch.target.busy_threads)
        width = min(vector_width(nest, launch.target), spare)
        width = aligned_width(width, tiler.outer[-1], nest)
        take_lanes(launch, tiler, width, allows_tail=False)
    if down:
        loads = max(2, RUN // volume(tiler.unrolled + tiler.lanes))
        down[-1], rows = down[-1].split(min(loads, down[-1].size))
        tiler.unrolled.append(rows)
    return [*spread(tiler.outer, {X: launch.block.x, Y: launch.block.y, Z: launch.block.z}), *down]


def chunk_for(nest: NestFacts, target: Target) -> int:
    """The length of the chunks into which a nest's scans are divided; 0 leaves them whole."""
    length, results = volume(nest.row), volume(nest.independent)
    if nest.has_rows:
        # As much as a small block holds in registers.
        return THREADS * RUN if are_few_and_long(results, length, target) else 0
    if length <= LONGEST_COLUMN or 2 * results >= target.busy_threads:
        return 0
    if chunk := THREADS * _rows_each(nest, target):
        return 0 if length <= chunk else chunk
    each = power_of_two_within(length * results // (4 * target.busy_threads))
    return min(max(each, MIN_CHUNK), LONGEST_COLUMN)
