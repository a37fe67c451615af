"""Loop nests for a CPU: a block is a run of serial loops that one core claims.

    pointwise   [blocks, serial loops, repeats, unrolled, lanes]
    rows        [blocks, rows, runs along the row, unrolled, lanes]
    permuted    [blocks, runs in the output's order, runs in the input's, a run, unrolled, lanes]
    transposed  [blocks, tiles across, tiles along, unrolled across, lanes along]

A row that is read twice comes from cache the second time, or from registers if it is all unrolled.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection

from fuser.ir import IterDomain, ParallelType, TensorView
from fuser.scheduler.axes import Axis, Reduction, Survey, volume
from fuser.scheduler.tiling import (
    MAX_UNROLL,
    Tiling,
    merge_axes,
    parallelize,
    short_runs,
    split_axis,
)
from fuser.symbolic import APPROXIMATE, Op
from fuser.target import Target

BLOCK = 16384  # elements: far more work than claiming it takes
PARALLEL_WORK = 1 << 18  # elements; less is not worth another kernel
ACCUMULATORS = 4  # vectors, to hide the latency of an addition
MAX_CHUNK = 128  # rows that are added into one array of partial results
ARRAY = 4096  # elements of such an array: it must stay in L1
STAGED_BYTES = 1 << 17  # of costly values that are kept for a second pass over a row
TRANSPOSED_TILE = (8, 16, 8)  # unrolled across; then a block's tiles, across and along
PERMUTED_RUNS = 8  # that a block reads one after another, if it cannot write them so
DOT_SPEEDUP = 8  # terms of a dot product that take as long as one other element

_COSTLY = APPROXIMATE - {Op.RSQRT}


class Cores:
    longest_dot = 256  # terms of one lane that are unrolled

    def __init__(self, target: Target) -> None:
        self.target = target

    def place(self, survey: Survey, chunk: int | None) -> list[IterDomain]:
        """The loops of an output. With `chunk`, a block has exactly that many rows."""
        tiling, work = Tiling.of(survey.axes), survey.work
        if survey.has_rows:
            rows, between = tiling.take_rows(survey.row_level)
            work *= volume(between + tiling.outer + tiling.unrolled)
            if survey.has_dots and not chunk:
                rows, work = tiling.unroll_batch(rows, survey), max(1, work // DOT_SPEEDUP)
            inner = between + self.place_row(tiling, survey)
            if chunk:
                blocks, serial = split_axis(merge_axes(rows), chunk)
                return tiling.loops([parallelize(blocks, ParallelType.grid_x), serial, *inner])
            return tiling.loops(_blocks(rows, BLOCK // work) + inner)

        tiling.take_repeats()
        if not tiling.outer:
            return tiling.loops([])
        if not survey.reductions and (across := tiling.transposed_axis()):
            return self._place_transposed(tiling, across, survey)
        # A short sum is unrolled, and is then pointwise work like any other.
        has_loops = any(volume(x.reduced) > MAX_UNROLL for x in survey.reductions.values())
        if not survey.reductions:
            tiling.unroll_interleaved()
        self._take_lanes(tiling, survey)
        if has_loops or not survey.reductions:
            tiling.unroll_last(ACCUMULATORS if has_loops else 1)
        tile = volume(tiling.unrolled + tiling.lanes)
        room = BLOCK // (work * tile * volume(tiling.repeats))
        if has_loops and tiling.outer:
            # Wide enough that a block streams through rows, and does not hop down a column.
            room = max(room, min(ARRAY // tile, tiling.outer[-1].size))
        elif not has_loops and (tiles := _permuted_blocks(tiling.outer, room)):
            return tiling.loops(tiles)
        return tiling.loops(_blocks(tiling.outer, room))

    def place_row(self, tiling: Tiling, survey: Survey) -> list[Axis]:
        """Tile a row, for its reduction and its normalisation alike. Returns the serial loops."""
        tiling.unroll_short_axes()
        if tiling.outer:
            self._take_lanes(tiling, survey)
            tiling.unroll_last(ACCUMULATORS // volume(tiling.unrolled))
        if tiling.outer and volume(tiling.unrolled) < ACCUMULATORS:
            tiling.unroll_last(ACCUMULATORS // volume(tiling.unrolled))
        return short_runs(tiling.outer)

    def place_reduction(self, tiling: Tiling, survey: Survey, reduction: Reduction) -> list[Axis]:
        """As `place_row`. Each lane takes a word of bytes, or a whole block of them."""
        if not (tiling.outer and (reduction.is_dot or reduction.block)):
            return self.place_row(tiling, survey)
        if reduction.is_dot:
            tiling.take_dot(8 if tiling.outer[-1].seam else 4)  # nibbles take turns
        if tiling.outer:
            last, width = tiling.outer[-1], self.target.vector_bytes // 4
            tiling.take_lanes(
                min(width, 1 << last.size.bit_length() - 1) if last.is_constant else width
            )
            # A vector of blocks is many loads already. More would be issued out of order, which
            # halves the speed of memory.
            if reduction.is_dot:
                tiling.unroll_last(ACCUMULATORS)
        return short_runs(tiling.outer)

    def starves(self, survey: Survey) -> bool:
        """Whether keeping whole normalisations in one block leaves cores idle."""
        independent = volume(axis for axis in survey.axes if not axis.level)
        blocks = independent if survey.has_rows else independent // 64
        return (
            blocks < self.target.processors and volume(survey.axes) * survey.work >= PARALLEL_WORK
        )

    def wastes_threads(self, survey: Survey) -> bool:
        return False

    def can_share_chunks(self, survey: Survey) -> bool:
        row = [axis for axis in survey.axes if axis.level]
        return all(axis.is_constant for axis in row) and volume(row) <= 4 * ARRAY

    def accumulates_across(self, column: IterDomain, tile: int, reduced: int) -> bool:
        """Whether a reduction should enclose the serial loop `column`, adding into an array."""
        return column.extent.is_const and column.extent.arg * tile <= ARRAY and reduced <= MAX_CHUNK

    def staged(self, survey: Survey) -> Collection[TensorView]:
        """The tensors to compute once a row, in a local array, and not in each pass over it."""
        row = [axis for axis in survey.axes if axis.level]
        alike = all(axis.level == len(survey.reductions) for axis in row)
        if not (row and alike and all(each.is_inner for each in survey.reductions.values())):
            return []
        costly = [tv for tv in survey.tvs if getattr(tv.definition, "op", None) in _COSTLY]
        size = max((tv.dtype.itemsize for tv in costly), default=1) * survey.row_limit
        return costly[: int(STAGED_BYTES // size)]

    def stage_input(self, cache: TensorView) -> None:
        """Nothing to do: a tile is transposed in registers, when its accesses are covered."""

    def _take_lanes(self, tiling: Tiling, survey: Survey) -> None:
        usual = statistics.median_high(tv.dtype.itemsize for tv in survey.bulk)
        width = self.target.vector_bytes // max(4, usual)
        last = tiling.outer[-1]
        tiling.take_lanes(min(width, last.size) if last.is_constant else width)

    def _place_transposed(self, tiling: Tiling, across: Axis, survey: Survey) -> list[IterDomain]:
        unrolled, tiles_across, tiles_along = TRANSPOSED_TILE
        self._take_lanes(tiling, survey)
        along = tiling.outer.pop()
        tiling.outer.remove(across)
        across, inner = split_axis(across, min(unrolled, tiling.lanes[0].size))
        tiling.unrolled.append(inner)
        pairs = (
            split_axis(x, min(n, x.size)) for x, n in ((across, tiles_across), (along, tiles_along))
        )
        outer, serial = zip(*pairs)
        blocks = parallelize(merge_axes([*tiling.outer, *outer]), ParallelType.grid_x)
        return tiling.loops([blocks, *serial])


def parts_for(reduction: Reduction, target: Target) -> int:
    """Into how many partial results to divide a reduction; 1 leaves it whole."""
    results, length = volume(reduction.kept), volume(reduction.reduced)
    if results * length < PARALLEL_WORK:
        return 1
    if reduction.is_inner:
        wanted = 16 * target.processors // results if results < 2 * target.processors else 1
        return min(wanted, length // BLOCK)
    # Down a long column, each step would touch a new page.
    hops = abs(reduction.reduced[-1].strides[0] or 0) > 256
    return math.ceil(length / MAX_CHUNK) if hops or results < 256 * target.processors else 1


def _permuted_blocks(axes: list[Axis], room: int) -> list[Axis] | None:
    """Tiles of short runs, if the largest input has those runs in another order than the output."""
    inputs = range(1, len(axes[0].strides)) if axes else ()
    at = max(inputs, key=lambda at: volume(x for x in axes if x.strides[at] != 0), default=0)
    if not all(x.strides[at] for x in axes):
        return None
    outer, run = list(axes), list[Axis]()
    order = sorted(axes, key=lambda x: -abs(x.strides[at] or 0))
    while order and outer[-1] is order[-1]:
        run.insert(0, outer.pop())
        order.pop()
    room //= volume(run)
    if not order or room < 4 or not all(x.is_constant for x in run):
        return None
    read, written = order[-1], outer.pop()
    outer.remove(read)
    writes = min(written.size, room // min(read.size, PERMUTED_RUNS, room // 2))
    reads = min(read.size, room // writes)
    tiles, serial = zip(_split_evenly(written, writes), _split_evenly(read, reads))
    blocks = merge_axes(sorted([*outer, *tiles[::-1]], key=lambda axis: axis.strides.count(0)))
    return [parallelize(blocks, ParallelType.grid_x), *serial, *run]


def _split_evenly(axis: Axis, most: int) -> tuple[Axis, Axis]:
    tiles = -(-axis.size // most)
    return split_axis(axis, -(-axis.size // tiles) if axis.is_constant else most)


def _blocks(axes: list[Axis], room: int) -> list[Axis]:
    """Up to `room` trips of the innermost axes as serial loops, and all the rest as blocks."""
    outer, serial = list(axes), list[Axis]()
    while outer and room > 1:
        axis = outer.pop()
        if axis.size > room or not axis.is_constant:
            rest, axis = _split_evenly(axis, room)
            outer.append(rest)
        serial.insert(0, axis)
        room //= axis.size
    if not outer:
        return serial
    # Blocks that read the same part of a broadcast input run in turn, while it is in cache.
    blocks = merge_axes(sorted(outer, key=lambda axis: axis.strides.count(0)))
    return [parallelize(blocks, ParallelType.grid_x), *serial]
