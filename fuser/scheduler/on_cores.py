"""Loop nests for a CPU: a block is a run of serial loops that one core claims.

    pointwise   [blocks, serial loops, repeats, unrolled, lanes]
    rows        [blocks, rows, runs along the row, unrolled, lanes]
    permuted    [blocks, runs in the output's order, runs in the input's, a run, unrolled, lanes]
    transposed  [blocks, tiles across, tiles along, unrolled across, lanes along]

A vector may be several registers wide. LLVM then issues each operation for all of them in turn,
which overlaps their latencies, and lowering has one node where unrolling would make several.

A row that is read twice comes from cache the second time, or from registers if it is all unrolled.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection
from dataclasses import replace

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
from fuser.symbolic import APPROXIMATE, Op, const_factor
from fuser.target import Target

LINE = 64  # bytes
BLOCK = 16384  # elements: far more work than claiming it takes
PARALLEL_WORK = 1 << 18  # elements; less is not worth another kernel
ACCUMULATORS = 4  # vectors, to hide the latency of an addition
MAX_REGISTERS = 16  # of one tensor in a loop's body
LONG_BODY = 128  # operations; wider vectors would cost much compile time, and gain little
MAX_FUNCTIONS = 6  # the same for polynomials, which are many operations each
MAX_CHUNK = 128  # rows that are added into one array of partial results
MIN_CHUNK = 32  # with fewer, the partial results would be much of the traffic
ARRAY = 4096  # elements of such an array: it must stay in L1
STAGED_BYTES = 1 << 17  # of costly values that are kept for a second pass over a row
TRANSPOSED_TILE = (8, 16, 8)  # unrolled across; then a block's tiles, across and along
PERMUTED_RUNS = 16  # that a block reads one after another, if it cannot write them so
MAX_LANES = 32  # of the vectors of a row that is unrolled for its seams
DOT_SPEEDUP = 8  # terms of a dot product that take as long as one other element

_COSTLY = APPROXIMATE - {Op.RSQRT}


class Cores:
    longest_dot = 256  # terms of one lane that are unrolled

    def __init__(self, target: Target) -> None:
        self.target = target

    def place(self, survey: Survey, chunk: int | None) -> list[IterDomain]:
        """The loops of an output. With `chunk`, a block has exactly that many rows."""
        tiling, work = Tiling.of(self._with_useful_seams(survey)), survey.work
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
        if survey.reductions or not self._take_lanes_over_seams(tiling, survey):
            self._take_lanes(tiling, survey, 1 if has_loops else self._registers(survey, tiling))
        if has_loops or not survey.reductions:
            tiling.unroll_last(ACCUMULATORS if has_loops else 1)
        tile = volume(tiling.unrolled + tiling.lanes)
        room = BLOCK // (work * tile * volume(tiling.repeats))
        if has_loops and tiling.outer:
            # Wide enough that a block streams through rows, and does not hop down a column.
            room = max(room, min(ARRAY // tile, tiling.outer[-1].size))
        elif not has_loops and (tiles := _permuted_blocks(tiling.outer, room)):
            return tiling.loops(tiles)
        return tiling.loops(_blocks(tiling.outer, room, in_order=not _rereads_much(survey)))

    def place_row(self, tiling: Tiling, survey: Survey) -> list[Axis]:
        """Tile a row, for its reduction and its normalisation alike. Returns the serial loops."""
        tiling.unroll_short_axes()
        vectors = ACCUMULATORS
        if tiling.outer:
            vectors //= self._take_lanes(tiling, survey, ACCUMULATORS)
            tiling.unroll_last(vectors // volume(tiling.unrolled))
        if tiling.outer and volume(tiling.unrolled) < vectors:
            tiling.unroll_last(vectors // volume(tiling.unrolled))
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

    def _width(self, survey: Survey) -> int:
        usual = statistics.median_high(tv.dtype.itemsize for tv in survey.bulk)
        return self.target.vector_bytes // max(4, usual)

    def _registers(self, survey: Survey, tiling: Tiling) -> int:
        """For a pointwise vector: enough to overlap long chains, or to store whole lines."""
        costly = [tv for tv in survey.bulk if getattr(tv.definition, "op", None) in _COSTLY]
        if len(survey.bulk) * volume(tiling.unrolled) > LONG_BODY:
            return 1
        if costly:
            return ACCUMULATORS if len(costly) * volume(tiling.unrolled) <= MAX_FUNCTIONS else 1
        stored = self._width(survey) * survey.tvs[-1].dtype.itemsize
        # The next trip can finish a line, unless a repeat comes between.
        return max(1, min(LINE // stored, 4 if tiling.repeats else 2))

    def _with_useful_seams(self, survey: Survey) -> list[Axis]:
        """A short row is not split at seams that would leave parts of vectors."""
        if survey.reductions or not survey.axes or not _is_dense(survey):
            return survey.axes
        *outer, last = survey.axes
        is_short = last.is_constant and MAX_UNROLL < last.size <= MAX_UNROLL * MAX_LANES
        if last.seam and is_short and math.gcd(last.seam, last.size) % self._width(survey):
            last = replace(last, seam=1)
        return [*outer, last]

    def _take_lanes_over_seams(self, tiling: Tiling, survey: Survey) -> bool:
        """If a row still has seams, try for vectors so wide that it unrolls, with fixed masks."""
        last, width = tiling.outer[-1], self._width(survey)
        if not (
            last.seam and _is_dense(survey) and tiling.can_unroll(last, -(-last.size // MAX_LANES))
        ):
            return False
        while last.size > width * tiling.unroll_budget:
            width *= 2
        tiling.take_lanes(min(width, last.size))
        return True

    def _take_lanes(self, tiling: Tiling, survey: Survey, registers: int = 1) -> int:
        """A vector of up to so many registers, if that leaves no tail. Returns how many."""
        last, width = tiling.outer[-1], self._width(survey)
        while registers > 1 and not (
            const_factor(last.id.extent) % (registers * width) == 0
            and registers * volume(tiling.unrolled) <= MAX_UNROLL
            and _is_dense(survey)
        ):
            registers //= 2
        tiling.max_unroll = min(tiling.max_unroll, MAX_REGISTERS // registers)
        tiling.take_lanes(
            min(registers * width, last.size) if last.is_constant else registers * width
        )
        return registers

    def _place_transposed(self, tiling: Tiling, across: Axis, survey: Survey) -> list[IterDomain]:
        unrolled, tiles_across, tiles_along = TRANSPOSED_TILE
        last, width = tiling.outer[-1], self._width(survey)
        is_narrow = survey.tvs[-1].dtype.itemsize < 4 and len(survey.bulk) * unrolled <= LONG_BODY
        if is_narrow and const_factor(last.id.extent) % (2 * width) == 0:
            width, tiles_along = 2 * width, tiles_along // 2
        tiling.take_lanes(min(width, last.size) if last.is_constant else width)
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
    if not hops and results >= 256 * target.processors:
        return 1
    return max(math.ceil(length / MAX_CHUNK), min(target.processors, length // MIN_CHUNK))


def _is_dense(survey: Survey) -> bool:
    """Whether neighbouring lanes read neighbouring elements, or the same one."""
    axes = [each.reduced[-1] for each in survey.reductions.values() if each.is_inner]
    axes += [x for x in survey.axes[-1:] if x.level or not survey.has_rows]
    return all(stride in (0, 1) for axis in axes for stride in axis.strides)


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


def _rereads_much(survey: Survey) -> bool:
    """Whether some broadcast input may be too large to stay in cache from one use to the next."""
    spans = (
        volume(x for x in survey.axes if x.strides[at + 1] != 0) for at in range(len(survey.inputs))
    )
    return bool(survey.reductions) or any(BLOCK < x < volume(survey.axes) for x in spans)


def _blocks(axes: list[Axis], room: int, in_order: bool = False) -> list[Axis]:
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
    blocks = merge_axes(outer if in_order else sorted(outer, key=lambda x: x.strides.count(0)))
    return [parallelize(blocks, ParallelType.grid_x), *serial]
