"""Loop nests for a GPU: neighbouring threads take neighbouring vectors.

    pointwise   [blocks, threads, repeats, unrolled, lanes]
    rows        [blocks, rows as threads y, runs along the row, threads x, unrolled, lanes]
    transposed  [tiles as blocks, threads y across, threads x along, unrolled across, lanes along]

Lanes fill one access of the widest of the large tensors: were they more, each access would use
only part of its sectors. A row that its threads can hold is all unrolled, and so is read once and
kept in registers. A longer one is read again. All nests of a kernel get the same block shape,
since a barrier needs every thread.

Short rows that no vector suits are laid out for `lower.gpu.coalesce`, which moves a block's rows
through shared memory: blocks are whole, and their threads meet different banks.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from fuser.ir import BLOCK, IterDomain, MemoryType, ParallelType, Sizes, TensorView, split
from fuser.scheduler.axes import SHORT_AXIS, Axis, Reduction, Survey, volume
from fuser.scheduler.tiling import (
    MAX_UNROLL,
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
WARP = 32
LARGE = 4  # a tensor is large if the largest has less than this many times its bytes
OWN_ROW_BYTES = 256  # the longest row that one thread may take whole
SHARERS = 4  # results that one thread computes from one load of a broadcast input

_X, _Y, _Z = BLOCK


class Threads:
    longest_dot = 64  # terms of one thread that are unrolled

    def __init__(self, target: Target, sizes: Sizes, surveys: Sequence[Survey]) -> None:
        self.target, self.sizes = target, sizes
        # Sums down columns need registers of their own.
        self.fills_registers = all(x.is_inner for y in surveys for x in y.reductions.values())
        wanted = [x for survey in surveys if (x := self._threads_for_a_row(survey))]
        self.is_fixed = bool(wanted) or len(surveys) > 1
        self.may_transpose = len(surveys) == 1 and not surveys[0].reductions
        self.x = max(wanted, default=THREADS)
        self.y = max(1, THREADS // self.x)
        self.z = 1
        self.owns_rows = all(map(self._seams_split_vectors, surveys))
        if self.owns_rows:
            self.x, self.y = WARP, 1
        elif len(surveys) == 1 and 1 < self.x < WARP and self._has_odd_rows(surveys[0]):
            # A warp's rows are x apart, so each starts at another multiple of x banks.
            self.y, self.z = WARP // self.x, self.x
        self._transposed: list[TensorView] = []
        self._shared_bytes = 0

    def place(self, survey: Survey, chunk: int | None) -> list[IterDomain]:
        """The loops of an output. With `chunk`, a block has exactly that many rows."""
        axes = survey.axes
        if self.owns_rows:
            return Tiling([], unrolled=axes[-1:]).loops(self._spread(axes[:-1], {_X: self.x}))
        tiling = Tiling.of(axes if survey.reductions else [self._halved(x, survey) for x in axes])
        if survey.has_rows:
            rows, between = tiling.take_rows(survey.row_level)
            rows = rows if chunk else tiling.unroll_batch(rows, survey)
            inner = between + self.place_row(tiling, survey)
            if chunk:
                blocks, serial = split_axis(merge_axes(rows), chunk)
                return tiling.loops([parallelize(blocks, ParallelType.grid_x), serial, *inner])
            return tiling.loops(self._spread(rows, {_Z: self.z, _Y: self.y}) + inner)

        tiling.take_repeats()
        if not tiling.outer:
            return tiling.loops([])
        across = tiling.transposed_axis() if self.may_transpose else None
        if across:
            return self._place_transposed(tiling, across, survey)
        # A reduction's threads have many elements each, so more threads beat wider accesses.
        few = survey.reductions and volume(tiling.outer) < RESIDENT_THREADS * self.target.processors
        self._unroll_interleaved(tiling, survey)
        width = max(1, self._width(survey) // self._interleaving(tiling, survey))
        if not few:
            self._flatten_odd_rows(tiling, survey, width)
        self._take_lanes(tiling, 1 if few else width)
        if not survey.reductions:
            self._share_broadcasts(tiling)
        whole = not self.is_fixed and all(axis.is_constant for axis in tiling.outer)
        x = min(self.x, volume(tiling.outer)) if whole else self.x
        return tiling.loops(self._spread(tiling.outer, {_X: x, _Y: self.y}))

    def place_reduction(self, tiling: Tiling, survey: Survey, reduction: Reduction) -> list[Axis]:
        return self.place_row(tiling, survey, reduction)

    def place_row(
        self, tiling: Tiling, survey: Survey, reduction: Reduction | None = None
    ) -> list[Axis]:
        """Tile a row, for its reduction and its normalisation alike. Returns its outer loops."""
        # A block that fills an access leaves its neighbour to the next thread.
        if not (reduction and reduction.block == self.target.vector_bytes):
            tiling.unroll_short_axes()
        if not tiling.outer:
            return []
        self._take_lanes(tiling, self._width(survey, reduction), is_whole=False)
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
        wanted = self._threads_for_a_row(survey)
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

    def _threads_for_a_row(self, survey: Survey) -> int:
        """A power of two, or 0 if any block shape will do."""
        if not survey.has_rows:
            return 0
        row = [axis for axis in survey.axes if axis.level == survey.row_level]
        inner = [each for each in survey.reductions.values() if each.is_inner]
        spans = [(row, self._width(survey)), *((x.reduced, self._width(survey, x)) for x in inner)]
        vectors = max(volume(axes) // width for axes, width in spans)
        threads = _power_of_two(vectors // LOADS_IN_FLIGHT)
        # With rows to spare, fewer threads for each spend less on shuffles and barriers.
        many = volume(axis for axis in survey.axes if not axis.level) >= self.target.processors
        regular = all(x.is_constant and not x.seam for axes, _ in spans for x in axes) and all(
            axes[-1].size % width == 0 for axes, width in spans if axes
        )
        if many and regular and self.fills_registers and not survey.has_dots:
            loads = min(MAX_UNROLL, ROW_REGISTERS // self._width(survey))
            threads = min(threads, max(WARP, _power_of_two(-(-vectors // loads))))
        # Odd rows get narrower vectors, and so need more threads to hold them.
        for axes, width in spans:
            if axes and all(x.is_constant for x in axes) and not survey.has_dots:
                loads = volume(axes) // math.gcd(axes[-1].size, width)
                if axes[-1].size > SHORT_AXIS and loads <= MAX_UNROLL * self.target.max_threads:
                    threads = max(threads, _power_of_two(-(-loads // MAX_UNROLL)))
        return min(threads, self.target.max_threads)

    def _large(self, survey: Survey) -> list[TensorView]:
        """The tensors in memory that most of the traffic is for."""
        nbytes = {
            tv: tv.dtype.itemsize * math.prod(self.sizes.typical(x.extent) for x in tv.axes)
            for tv in [tv for tv in survey.bulk if tv.layout] or survey.bulk
        }
        return [tv for tv in nbytes if nbytes[tv] * LARGE > max(nbytes.values())]

    def _width(self, survey: Survey, reduction: Reduction | None = None) -> int:
        vector_bytes = self.target.vector_bytes
        if reduction and reduction.is_dot:
            return vector_bytes * (2 if reduction.reduced[-1].seam == 1 else 1)  # nibbles
        if reduction and reduction.block:
            return max(1, vector_bytes // reduction.block)
        return vector_bytes // max([2, *(tv.dtype.itemsize for tv in self._large(survey))])

    def _seams_split_vectors(self, survey: Survey) -> bool:
        """Whether a short row is made of whole vectors, but its few pieces are not."""
        if survey.reductions or len(survey.axes) < 2:
            return False
        *rows, row = survey.axes
        width, piece = self._width(survey), math.gcd(row.seam, row.size)
        is_short = 0 < row.size * self.target.vector_bytes <= OWN_ROW_BYTES * width
        if not (row.is_constant and is_short and row.size % width == 0 < piece % width):
            return False
        steps = self._steps(rows[-1], survey)
        return (
            row.size <= piece * MAX_UNROLL
            and not any(axis.seam for axis in rows)
            and set(self._steps(row, survey)) == {1}
            and all(x and (x % width == 0 or 0 < x <= row.size) for x in steps)
            and self._fills_blocks(rows, survey)
        )

    def _has_odd_rows(self, survey: Survey) -> bool:
        """Whether what is reduced is an odd number of words, in rows that fill their blocks."""
        reduced = [axis for each in survey.reductions.values() for axis in each.reduced]
        return (
            bool(reduced)
            and all(axis.is_constant and axis.size % 2 for axis in reduced)
            and all(tv.dtype.itemsize == 4 for tv in self._large(survey))
            and self._fills_blocks([axis for axis in survey.axes if not axis.level], survey)
        )

    def _fills_blocks(self, rows: list[Axis], survey: Survey) -> bool:
        """Whether each WARP of `rows` lie evenly spaced in all the large, aligned tensors."""
        layouts = [tv.layout for tv in self._large(survey) if tv.layout]
        if any(x.alignment % self.target.vector_bytes for x in layouts):
            return False
        count, expected = 1, None
        for axis in reversed(rows):
            steps = [axis.strides[0], *self._steps(axis, survey)]
            if not axis.is_constant or None in steps or expected not in (None, steps):
                break
            count, expected = count * axis.size, [x and x * axis.size for x in steps]
        return count % WARP == 0

    def _halved(self, axis: Axis, survey: Survey) -> Axis:
        """Of seams too many to unroll, keep the middle one: it spares the most tests and loads."""
        piece = math.gcd(axis.seam, axis.size)
        sector = 2 * self._width(survey)
        if axis.size > piece * MAX_UNROLL and axis.size % (2 * math.lcm(piece, sector)) == 0:
            return replace(axis, seam=axis.size // 2)
        return axis

    def _steps(self, axis: Axis, survey: Survey) -> list[int | None]:
        """The strides of the large inputs."""
        large = self._large(survey)
        return [step for tv, step in zip(survey.inputs, axis.strides[1:]) if tv in large]

    def _unroll_interleaved(self, tiling: Tiling, survey: Survey) -> None:
        """Give one thread all of a short axis that is innermost in an input, as channels may be."""
        for axis in tiling.outer[:-1]:
            steps = zip(self._steps(axis, survey), self._steps(tiling.outer[-1], survey))
            is_short = axis.size <= SHORT_AXIS and tiling.can_unroll(axis, axis.size)
            if is_short and (1, axis.size) in steps:
                tiling.outer.remove(axis)
                tiling.unrolled.append(axis)

    def _interleaving(self, tiling: Tiling, survey: Survey) -> int:
        """How many elements of memory each lane covers, if that is a small power of two."""
        last = tiling.outer[-1]
        steps = (last.strides[0], *self._steps(last, survey))
        return next((step for step in (4, 2) if step in steps), 1)

    def _flatten_odd_rows(self, tiling: Tiling, survey: Survey, width: int) -> None:
        """Let vectors straddle rows that the large tensors hold end to end."""
        outer = tiling.outer
        while len(outer) > 1 and outer[-1].is_constant and outer[-1].size % width:
            rows, row = ((x.strides[0], *self._steps(x, survey)) for x in outer[-2:])
            if any(x.seam for x in outer[-2:]) or set(zip(rows, row)) != {(outer[-1].size, 1)}:
                return
            outer[-2:] = [merge_axes(outer[-2:])]

    def _share_broadcasts(self, tiling: Tiling) -> None:
        """Unroll an axis that a vector input is broadcast along, as a table is along heads."""
        last = tiling.outer[-1]
        room = ROW_REGISTERS // volume(tiling.unrolled + tiling.lanes)
        most = min(SHARERS, room, tiling.unroll_budget)
        most = min(most, volume(tiling.outer) // (THREADS * self.target.processors))
        for at, axis in reversed(list(enumerate(tiling.outer[:-1]))):
            shared = any(a == 0 != b for a, b in zip(axis.strides[1:], last.strides[1:]))
            factor = next((n for n in range(most, 1, -1) if axis.size % n == 0), None)
            # Two threads' vectors make a sector, so an odd number inside would split one.
            if shared and factor and axis.is_constant and volume(tiling.outer[at + 1 :]) % 2 == 0:
                tiling.outer[at], inner = split_axis(axis, factor)
                tiling.unrolled.insert(0, inner)
                return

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
        side = TILE_THREADS * self._width(survey)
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


def _power_of_two(at_least: int) -> int:
    return 1 << (max(1, at_least) - 1).bit_length()


def _tile(across: IterDomain, along: IterDomain) -> list[IterDomain]:
    unrolled, y = split(across, THREADS // TILE_THREADS).outputs
    x, lanes = split(along, TILE_THREADS, inner_split=False).outputs
    y.parallel, x.parallel = _Y, _X
    unrolled.parallel, lanes.parallel = ParallelType.unroll, ParallelType.vectorize
    return [y, x, unrolled, lanes]
