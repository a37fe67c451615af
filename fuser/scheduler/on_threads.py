"""Loop nests for a GPU: neighbouring threads take neighbouring vectors.

    pointwise   [blocks, threads, repeats, unrolled, lanes]
    rows        [blocks, rows as threads y, runs along the row, threads x, unrolled, lanes]
    transposed  [tiles as blocks, threads y across, threads x along, unrolled across, lanes along]

A row that its threads can hold is all unrolled, and so is read once and kept in registers. A
longer one is read again. All nests of a kernel get the same block shape, since a barrier needs
every thread.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fuser.ir import IterDomain, MemoryType, ParallelType, Sizes, TensorView, split
from fuser.scheduler.axes import Axis, Reduction, Survey, volume
from fuser.scheduler.tiling import (
    Tiling,
    merge_axes,
    parallelize,
    short_runs,
    split_axis,
    transposed_inputs,
)
from fuser.target import Target

THREADS = 128  # in a block, unless one row needs more
LOADS_IN_FLIGHT = 2  # vectors of a row that each thread has, to hide latency
ROW_REGISTERS = 32  # elements of a row that one thread can keep
RESIDENT_THREADS = 512  # that keep one multiprocessor's memory system busy
PARALLEL_WORK = 1 << 16  # elements; less is not worth another kernel
MAX_IN_TURN = 8  # rows that one block takes one after another while others could be busy
LONGEST_COLUMN = 512  # terms that one thread adds while others could be busy
MIN_CHUNK = 32  # rows; with fewer, the partial results cost too much traffic
TILE_THREADS = 8  # along a transposed tile: with padding, a warp then meets every bank once
SHARED_BYTES = 48 * 1024

_X, _Y = ParallelType.block_x, ParallelType.block_y


class Threads:
    longest_dot = 64  # terms of one thread that are unrolled

    def __init__(self, target: Target, sizes: Sizes, surveys: Sequence[Survey]) -> None:
        self.target, self.sizes = target, sizes
        wanted = [x for survey in surveys if (x := _threads_for_a_row(survey, target))]
        self.is_fixed = bool(wanted) or len(surveys) > 1
        self.may_transpose = len(surveys) == 1 and not surveys[0].reductions
        self.x = max(wanted, default=THREADS)
        self.y = max(1, THREADS // self.x)
        self._transposed: list[TensorView] = []
        self._shared_bytes = 0

    def place(self, survey: Survey, chunk: int | None) -> list[IterDomain]:
        """The loops of an output. With `chunk`, a block has exactly that many rows."""
        tiling = Tiling.of(survey.axes)
        if survey.has_rows:
            rows, between = tiling.take_rows(survey.row_level)
            rows = rows if chunk else tiling.unroll_batch(rows, survey)
            inner = between + self.place_row(tiling, survey)
            if chunk:
                blocks, serial = split_axis(merge_axes(rows), chunk)
                return tiling.loops([parallelize(blocks, ParallelType.grid_x), serial, *inner])
            return tiling.loops(self._spread(rows, {_Y: self.y}) + inner)

        tiling.take_repeats()
        if not tiling.outer:
            return tiling.loops([])
        across = tiling.transposed_axis() if self.may_transpose else None
        if across:
            return self._place_transposed(tiling, across, survey)
        # A reduction's threads have many elements each, so more threads beat wider accesses.
        few = survey.reductions and volume(tiling.outer) < RESIDENT_THREADS * self.target.processors
        self._take_lanes(tiling, 1 if few else _width(survey, self.target))
        whole = not self.is_fixed and all(axis.is_constant for axis in tiling.outer)
        x = min(self.x, volume(tiling.outer)) if whole else self.x
        return tiling.loops(self._spread(tiling.outer, {_X: x, _Y: self.y}))

    def place_reduction(self, tiling: Tiling, survey: Survey, reduction: Reduction) -> list[Axis]:
        return self.place_row(tiling, survey, reduction)

    def place_row(
        self, tiling: Tiling, survey: Survey, reduction: Reduction | None = None
    ) -> list[Axis]:
        """Tile a row, for its reduction and its normalisation alike. Returns its outer loops."""
        tiling.unroll_short_axes()
        if not tiling.outer:
            return []
        self._take_lanes(tiling, _width(survey, self.target, reduction), is_whole=False)
        trips, threads = split_axis(merge_axes(tiling.outer), self.x)
        tiling.outer = [trips]
        tiling.max_unroll = min(tiling.max_unroll, ROW_REGISTERS // volume(tiling.lanes))
        # Rows that are not aligned have no lanes, and a dot product still wants its four terms.
        terms = 8 if reduction and reduction.is_dot else 1
        tiling.unroll_last(max(LOADS_IN_FLIGHT, terms // volume(tiling.lanes)))
        return [*short_runs(tiling.outer), parallelize(threads, _X)]

    def starves(self, survey: Survey) -> bool:
        """Whether keeping whole normalisations in one block leaves multiprocessors idle."""
        independent = volume(axis for axis in survey.axes if not axis.level)
        length, target = volume(survey.axes) // independent, self.target
        if survey.has_rows:
            in_turn = volume(axis for axis in survey.axes if 0 < axis.level < survey.row_level)
            is_long = length * survey.work > target.max_threads * ROW_REGISTERS
            return independent < target.processors and (is_long or in_turn > MAX_IN_TURN)
        busy = independent >= THREADS * target.processors
        work = volume(survey.axes) * survey.work
        return not busy and length > (MIN_CHUNK if work >= PARALLEL_WORK else LONGEST_COLUMN)

    def wastes_threads(self, survey: Survey) -> bool:
        """Whether many short rows would each get the threads that another nest's long rows need."""
        wanted = _threads_for_a_row(survey, self.target)
        rows = volume(axis for axis in survey.axes if not axis.level)
        return (
            0 < wanted < self.x // 4 and rows * self.x > RESIDENT_THREADS * self.target.processors
        )

    def can_share_chunks(self, survey: Survey) -> bool:
        """Each column's sum must stay with one thread, in a register."""
        row = [axis for axis in survey.axes if axis.level]
        fits = all(axis.is_constant for axis in row) and volume(row) <= self.x * ROW_REGISTERS
        return self.y == 1 and fits

    def accumulates_across(self, column: IterDomain, tile: int, reduced: int) -> bool:
        return False

    def staged(self, survey: Survey) -> Collection[TensorView]:
        """The inputs to read through shared memory."""
        return self._transposed

    def stage_input(self, cache: TensorView) -> None:
        """Turn the tile of `cache` round, so that threads and lanes follow its own memory."""
        blocks, y, x, _, _, *units = cache.loop
        if y.is_broadcast or x.is_broadcast or not (y.definition and x.definition):
            return
        along, across = x.definition.inputs[0], y.definition.inputs[0]
        self._shared_bytes += (along.extent.arg + 4) * across.extent.arg * cache.dtype.itemsize
        if self._shared_bytes <= SHARED_BYTES:
            cache.loop = [blocks, *_tile(across=along, along=across), *units]
            cache.memory = MemoryType.shared

    def _take_lanes(self, tiling: Tiling, width: int, is_whole: bool = True) -> None:
        """Rows that the width does not divide would start at unaligned addresses."""
        last = tiling.outer[-1]
        has_one_row = is_whole and len(tiling.outer) == 1
        while width > last.size or not (
            has_one_row or self.sizes.decide((last.id.extent % width).eq(0))
        ):
            width = width // 2 if last.is_constant else 1  # each width would be another compile
        tiling.take_lanes(width)

    def _spread(self, axes: list[Axis], counts: dict[ParallelType, int]) -> list[Axis]:
        """`axes` as blocks of threads."""
        if not axes:
            return []
        rest, threads = merge_axes(axes), list[Axis]()
        for parallel, count in counts.items():
            if count > 1:
                rest, inner = split_axis(rest, count)
                threads.insert(0, parallelize(inner, parallel))
        return [parallelize(rest, ParallelType.grid_x), *threads]

    def _place_transposed(self, tiling: Tiling, across: Axis, survey: Survey) -> list[IterDomain]:
        along = tiling.outer.pop()
        tiling.outer.remove(across)
        self._transposed = [survey.inputs[at] for at in transposed_inputs(across, along)]
        side = TILE_THREADS * _width(survey, self.target)
        (outer_across, inner_across), (outer_along, inner_along) = (
            split_axis(axis, side) for axis in (across, along)
        )
        blocks = merge_axes([*tiling.outer, outer_across, outer_along])
        blocks.id.parallel = ParallelType.grid_x
        return [blocks.id, *_tile(inner_across.id, inner_along.id)]


def parts_for(reduction: Reduction, target: Target) -> int:
    """Into how many partial results to divide a reduction; 1 leaves it whole."""
    results, length = volume(reduction.kept), volume(reduction.reduced)
    if results * length < PARALLEL_WORK and length < LONGEST_COLUMN:
        return 1
    longest = target.max_threads * ROW_REGISTERS
    if reduction.is_inner:
        starved = results < target.processors and length > longest
        return min(4 * target.processors // results, 4 * length // longest) if starved else 1
    lanes = target.vector_bytes // 2
    return min(lanes * RESIDENT_THREADS * target.processors // results, length // MIN_CHUNK)


def _threads_for_a_row(survey: Survey, target: Target) -> int:
    """A power of two, or 0 if any block shape will do."""
    if not survey.has_rows:
        return 0
    inner = (each for each in survey.reductions.values() if each.is_inner)
    vectors = [volume(each.reduced) // _width(survey, target, each) for each in inner]
    row = volume(axis for axis in survey.axes if axis.level == survey.row_level)
    threads = max([row // _width(survey, target), *vectors]) // LOADS_IN_FLIGHT
    return min(1 << (max(1, threads) - 1).bit_length(), target.max_threads)


def _width(survey: Survey, target: Target, reduction: Reduction | None = None) -> int:
    """The lanes that fill one access of the narrowest tensor in memory."""
    if reduction and reduction.is_dot:
        return target.vector_bytes * (2 if reduction.reduced[-1].seam == 1 else 1)  # nibbles
    if reduction and reduction.block:
        return max(1, target.vector_bytes // reduction.block)
    stored = [tv for tv in survey.bulk if tv.layout] or survey.bulk
    return target.vector_bytes // max(2, min(tv.dtype.itemsize for tv in stored))


def _tile(across: IterDomain, along: IterDomain) -> list[IterDomain]:
    unrolled, y = split(across, THREADS // TILE_THREADS).outputs
    x, lanes = split(along, TILE_THREADS, inner_split=False).outputs
    y.parallel, x.parallel = _Y, _X
    unrolled.parallel, lanes.parallel = ParallelType.unroll, ParallelType.vectorize
    return [y, x, unrolled, lanes]
