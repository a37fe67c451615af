"""Loop nests for a CPU: a block is a run of serial loops that one core claims.

    rows        [blocks, rows, runs along the row, unrolled, lanes]
    pointwise   [blocks, serial loops, repeats, unrolled, lanes]
    columns     the same, with a long reduction inside that each lane does for itself
    groups      [blocks, vectors across the groups, rows, unrolled rows, lanes]
    permuted    [blocks, runs in the output's order, runs in the input's, a run, unrolled, lanes]
    transposed  [blocks, tiles across, tiles along, unrolled across, lanes along]

A vector may be several registers wide. LLVM then issues each operation for all of them in turn,
which overlaps their latencies, and lowering has one node where unrolling would make several.

A row that is read twice comes from cache the second time, or from registers if it is all unrolled.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

from fuser.integers import ceil_div, next_power_of_two, power_of_two_within
from fuser.ir import (
    Gather,
    ParallelType,
    Pointwise,
    Reduce,
    TensorView,
    ancestors,
    descendants,
    producers,
)
from fuser.ops.moving.resampling import Resample
from fuser.scheduler.heuristics.analysis import CHEAP, NestFacts, Reduction
from fuser.scheduler.heuristics.axes import (
    MAX_UNROLL,
    SHORT_AXIS,
    Axis,
    as_blocks,
    input_volumes,
    merge_axes,
    volume,
)
from fuser.scheduler.heuristics.cpu.blocks import (
    in_blocks,
    permuted_blocks,
    pieces_first,
    split_evenly,
)
from fuser.scheduler.heuristics.cpu.scans import interleaved_columns, place_strips
from fuser.scheduler.heuristics.machine import Machine
from fuser.scheduler.heuristics.tiling import (
    ACCUMULATORS,
    MIN_CHUNK,
    Chunks,
    Division,
    Tiler,
    in_chunks,
    in_parts,
    short_runs,
)
from fuser.symbolic import APPROXIMATE, Node, Op, const_factor
from fuser.target import CACHE_LINE, DOT_TERMS, PAGE, STACK_BYTES, WORD_BYTES, Target

BLOCKS_PER_CORE = 16  # at least, so that cores finish at about the same time
DOT_SPEEDUP = 2 * DOT_TERMS  # terms that take as long as an element: bytes, and none is stored
MAX_VECTORS = 16  # of one tensor in a body: more spill even from AVX-512's 32 registers
LONG_BODY = 128  # operations; past this, wider vectors cost much compile time and gain little
MAX_FUNCTIONS = 6  # the same for polynomials such as exp, which are many operations each
MAX_SEAMED_LANES = 32  # of the vectors of a row that is unrolled for its seams
MAX_CHUNK = 128  # rows that are added in turn into an array; more would add to the error
MIN_COLUMNS = ACCUMULATORS * CACHE_LINE // WORD_BYTES  # of a block: a line for each accumulator
GROUPED_ROWS = 64  # that share the gathers of one vector of channels
MIN_ALONG = PAGE // 4 // WORD_BYTES  # of a transposed block; a core cannot follow shorter runs


_COSTLY = APPROXIMATE - {Op.RSQRT}
_LEAN = frozenset({Op.EXP, Op.TANH, Op.ERF})  # whose recipes leave registers for more chains


class Cores(Machine):
    longest_dot = ACCUMULATORS * CACHE_LINE

    def __init__(self, target: Target) -> None:
        self.target = target
        self.block_work = target.parallel_work // BLOCKS_PER_CORE  # elements
        # Partial results may take half of L1, rounded down to a power of two.
        self.array_words = (1 << target.l1_bytes.bit_length() - 2) // WORD_BYTES

    def place(self, nest: NestFacts, chunk: Chunks | None) -> Tiler:
        if columns := interleaved_columns(nest):
            tiler = Tiler.of(nest.axes[: -len(columns)], unrolled=columns)
            return tiler.inside(self._place_rows(tiler, nest, None))
        tiler = Tiler.of(self._with_useful_seams(nest))
        tiler.staged, tiler.short_axis = self._staged(nest), nest.short_axis
        if nest.has_rows:
            return tiler.inside(self._place_rows(tiler, nest, chunk))
        if nest.scans_columns and not nest.axes[-1].level and tiler.outer[0].level == 0:
            down = [axis for axis in tiler.outer if axis.level]
            del tiler.outer[-len(down) :]
            self._take_lanes(tiler, nest, self._registers(tiler, nest))
            return tiler.inside(place_strips(tiler, down, self.block_work, self.target))
        has_columns = any(volume(each.reduced) > MAX_UNROLL for each in nest.reductions.values())
        if self._joins_groups(tiler, nest, has_columns):
            tiler.outer[-2:] = [merge_axes(tiler.outer[-2:])]
            return tiler.inside(self._place_groups(tiler, nest, has_columns))
        tiler.take_repeats()
        if not tiler.outer:
            return tiler
        if has_columns:
            return tiler.inside(self._place_columns(tiler, nest))
        if not nest.reductions and (across := tiler.transposed_axis()):
            return tiler.inside(self._place_transposed(tiler, across, nest))
        return tiler.inside(self._place_pointwise(tiler, nest))

    def place_reduction(self, tiler: Tiler, nest: NestFacts, reduction: Reduction) -> Tiler:
        if not (tiler.outer and (reduction.is_dot or reduction.block)):
            return tiler.inside(self._tile_row(tiler, nest))
        # Each lane takes one word of bytes, or the whole dot product of one block.
        if reduction.is_dot:
            tiler.take_dot(2 * DOT_TERMS if reduction.is_packed else DOT_TERMS)
        if tiler.outer:
            last, words = tiler.outer[-1], self.target.vector_bytes // WORD_BYTES
            filled = power_of_two_within(last.size)
            tiler.take_lanes(min(words, filled) if last.is_constant else words)
            # A vector of blocks is many loads already. More would be issued out of order, which
            # halves the speed of memory.
            if reduction.is_dot:
                tiler.unroll_last(ACCUMULATORS)
        return tiler.inside(short_runs(tiler.outer))

    def added_first(self, reduction: Reduction) -> tuple[ParallelType, ...]:
        return (ParallelType.unroll,) if reduction.is_dot else ()

    def accumulates_across(self, column: Node, tile: int, terms: int) -> bool:
        fits = column.is_const and column.arg * tile <= self.array_words
        return fits and terms <= MAX_CHUNK

    def leaves_processors_idle(self, nest: NestFacts) -> bool:
        blocks = volume(nest.independent) // (1 if nest.has_rows else MIN_COLUMNS)
        work = volume(nest.axes) * nest.work
        return blocks < self.target.processors and work >= self.target.parallel_work

    def strides_for_little(self, nest: NestFacts) -> bool:
        levels = [axis.level > 0 for axis in nest.axes]
        most = max(volume(each.reduced) for each in nest.normalizers.values())
        is_large = _is_worth_more(nest.axes, self.target)
        return is_large and levels != sorted(levels) and most * CHEAP < volume(nest.row)

    def can_sum_columns(self, nest: NestFacts) -> bool:
        """The sums may outgrow L1, since the alternative is a second pass over all the rows."""
        row = nest.row
        return all(axis.is_constant for axis in row) and volume(row) <= 4 * self.array_words

    def _staged(self, nest: NestFacts) -> list[TensorView]:
        """Costly functions and scattered loads are done once a row, not in each pass over it."""
        one_row = all(axis.level == len(nest.reductions) for axis in nest.row)
        if not (nest.row and one_row and nest.only_inner_reductions):
            return []
        functions = costly(nest.tvs) + _scattered(nest, self._width(nest))
        size = max((tv.dtype.itemsize for tv in functions), default=1) * nest.row_limit
        return functions[: int(min(self.target.cached_row_bytes, STACK_BYTES // 2) // size)]

    # Each kind of nest fills in the tile, and returns the loops around it.

    def _place_rows(self, tiler: Tiler, nest: NestFacts, chunk: Chunks | None) -> list[Axis]:
        rows, between = tiler.take_rows(nest.row_level)
        row_work = nest.work * volume(between + tiler.outer + tiler.unrolled)
        if nest.has_dots and not chunk:
            rows, row_work = tiler.unroll_batch(rows, nest), max(1, row_work // DOT_SPEEDUP)
        elif not (chunk or nest.row):
            for axis in list(rows):  # one dense load serves all the trips of an interleaved axis
                is_inside = any(_lies_inside_terms(axis, x) for x in nest.inner_reductions)
                if is_inside and tiler.can_unroll(axis, axis.size):
                    rows.remove(axis)
                    tiler.unrolled.append(axis)
                    row_work *= axis.size
        inner = between + self._tile_row(tiler, nest)
        if chunk:
            return in_chunks(rows, chunk) + inner
        if rows and not inner and (count := self._rows_in_flight(tiler, nest, rows[-1])) > 1:
            rows[-1], together = rows[-1].split(count)
            tiler.unrolled.insert(0, together)
            row_work *= count
        return in_blocks(rows, self.block_work // row_work) + inner

    def _rows_in_flight(self, tiler: Tiler, nest: NestFacts, rows: Axis) -> int:
        """A short row that is reduced twice is one long chain, so several take turns."""
        is_small = not _is_worth_more(nest.axes, self.target)
        if is_small or len(nest.normalizers) < 2 or nest.scans or len(nest.bulk) > LONG_BODY // 2:
            return 1
        registers = volume(tiler.unrolled) * ceil_div(volume(tiler.lanes), self._width(nest))
        most = self.target.vector_registers // 2 // registers
        return power_of_two_within(min(most, MAX_UNROLL, rows.size // MAX_UNROLL))

    def _place_columns(self, tiler: Tiler, nest: NestFacts) -> list[Axis]:
        self._take_lanes(tiler, nest, registers=1)
        tiler.unroll_last(ACCUMULATORS)
        trips = self._trips(tiler, nest)
        if tiler.outer and any(map(_goes_down_columns, nest.reductions.values())):
            tile = volume(tiler.unrolled + tiler.lanes)
            steps = [abs(x) for x in nest.large_strides(tiler.outer[-1]) if x]
            if min(steps, default=0) > MAX_UNROLL * tile and _is_dense(nest):
                # The tile spans its rows, so it streams as it is. An array would stride.
                return in_blocks(tiler.outer, 1)
            # Wide enough that a block streams through rows, and does not stride down a column.
            widest = self.array_words // tile
            trips = max(trips, min(widest, tiler.outer[-1].size))
        return in_blocks(tiler.outer, trips)

    def _joins_groups(self, tiler: Tiler, nest: NestFacts, has_columns: bool) -> bool:
        """Whether only small inputs keep a short run from going on into the next group's.

        Lanes can then span the groups, and gather those inputs once for many rows.
        """
        if tiler.unrolled or nest.row or len(tiler.outer) < (2 if has_columns else 3):
            return False
        *rest, groups, run = tiler.outer
        width = self._width(nest)
        is_short = run.is_constant and run.size < 2 * width and run.size % width
        steps = zip(*([x.stride, *nest.large_strides(x)] for x in (groups, run)))
        if not is_short or groups.seam or run.seam or set(steps) != {(run.size, 1)}:
            return False
        if has_columns:
            return groups.size * run.size >= width
        small = (x for tv, x in zip(nest.inputs, rest[-1].input_strides) if tv not in nest.large)
        is_long = groups.size * run.size >= width and rest[-1].size >= GROUPED_ROWS // 2
        return is_long and not nest.reductions and all(x == 0 for x in small)

    def _place_groups(self, tiler: Tiler, nest: NestFacts, has_columns: bool) -> list[Axis]:
        tiler.take_lanes(self._width(nest))
        if has_columns:
            return [as_blocks(tiler.outer)]
        *outer, rows, vectors = tiler.outer
        blocks, rows = rows.split(GROUPED_ROWS)
        rows, together = rows.split(ACCUMULATORS)
        tiler.unrolled.append(together)
        return [as_blocks([*outer, blocks]), vectors, rows]

    def _place_pointwise(self, tiler: Tiler, nest: NestFacts) -> list[Axis]:
        """Any reduction is short here. It will be unrolled, and so needs the unroll budget."""
        if nest.reductions:
            rows = _rows_sharing_terms(tiler.outer, nest, self.target)
            self._take_lanes(tiler, nest, self._registers(tiler, nest))
        else:
            tiler.unroll_interleaved(nest)
            rows = _rows_sharing_places(tiler.outer[-1], nest, self.target)
            if not self._take_lanes_over_seams(tiler, nest):
                self._take_lanes(tiler, nest, self._registers(tiler, nest))
            tiler.unroll_last()
        if rows > 1 and not tiler.unrolled and volume(tiler.outer[-2:-1]) >= MAX_UNROLL:
            tiler.outer[-2], together = tiler.outer[-2].split(rows)
            tiler.unrolled.append(together)
        trips = self._trips(tiler, nest)
        # A broadcast input that outgrows L1 does not stay there from one use to the next.
        reread = (x * WORD_BYTES for x in input_volumes(nest.axes) if x < volume(nest.axes))
        for_reuse = bool(nest.reductions) or max(reread, default=0) > self.target.l1_bytes
        outer = tiler.outer
        if len(nest.inputs) > MAX_UNROLL and not nest.reductions:
            outer = pieces_first(outer)
        return permuted_blocks(tiler.outer, trips) or in_blocks(outer, trips, for_reuse)

    def _place_transposed(self, tiler: Tiler, across: Axis, nest: NestFacts) -> list[Axis]:
        last, width = tiler.outer[-1], self._width(nest)
        tiler.take_lanes(min(width, last.size) if last.is_constant else width)
        along, longest = tiler.outer.pop(), self._cached_rows([across, last], nest)
        tiler.outer.remove(across)
        lanes = tiler.lanes[0].size
        most = self.target.vector_registers // 2 if across.size >= MIN_COLUMNS else MAX_UNROLL
        across, rows = across.split(min(most, lanes))
        tiler.unrolled.append(rows)
        blocks_along, along = split_evenly(along, min(max(MIN_ALONG, longest) // lanes, along.size))
        count = self.block_work // volume([along, rows, *tiler.lanes])
        blocks_across, across = split_evenly(across, min(max(1, count), across.size))
        return [as_blocks([*tiler.outer, blocks_along, blocks_across]), across, along]

    def _cached_rows(self, sides: list[Axis], nest: NestFacts) -> int:
        """The rows of which L2 keeps a few lines, for the next tiles across to use the rest.

        Rows that lie a multiple of a page apart compete for the same sets.
        """
        itemsize = statistics.median_high(tv.dtype.itemsize for tv in nest.large or nest.bulk)
        steps = (math.gcd(x * itemsize, PAGE) for side in sides for x in side.strides if x)
        return self.target.l2_bytes // max(4 * CACHE_LINE, *steps)

    def _trips(self, tiler: Tiler, nest: NestFacts) -> int:
        """Those of a block's serial loops."""
        return self.block_work // (nest.work * volume(tiler.repeats + tiler.unrolled + tiler.lanes))

    # Vectors.

    def _tile_row(self, tiler: Tiler, nest: NestFacts) -> list[Axis]:
        """Tile a row, for its reduction and its normalisation alike. Returns the serial loops."""
        tiler.unroll_short_axes()
        if not tiler.outer:
            return []
        # The accumulators that a wide vector does not give come from unrolling: the innermost
        # axis, and the next if that was too short.
        vectors = max(1, ACCUMULATORS // self._take_lanes(tiler, nest, self._chains(nest)))
        if nest.scans and not (nest.reductions or tiler.outer[-1].is_constant):
            return tiler.outer  # a short row would scan all the copies that overhang it
        tiler.unroll_last(vectors // volume(tiler.unrolled))
        if tiler.outer and volume(tiler.unrolled) < vectors:
            tiler.unroll_last(vectors // volume(tiler.unrolled))
        return short_runs(tiler.outer) if nest.reductions else tiler.outer

    def _chains(self, nest: NestFacts) -> int:
        """The registers of a row's vector. A function and then a running sum make a long chain.

        Each register of Floats becomes two of Doubles there, and a shuffle needs as many again.
        """
        are_sums = nest.scans and all(x.op is Op.ADD for x in nest.scans)
        if are_sums and len(costly(nest.bulk)) == 1:
            return max(ACCUMULATORS, self.target.vector_registers // 4)
        return ACCUMULATORS

    def _width(self, nest: NestFacts) -> int:
        """The lanes of one register. Types narrower than 32 bits mostly compute in 32."""
        usual = statistics.median_high(tv.dtype.itemsize for tv in nest.bulk)
        return self.target.vector_bytes // max(WORD_BYTES, usual)

    def _registers(self, tiler: Tiler, nest: NestFacts) -> int:
        """The registers of a pointwise vector: enough to overlap long chains, or to fill lines."""
        copies = volume(tiler.unrolled)
        if len(nest.bulk) * copies > LONG_BODY:
            return 1
        if functions := costly(nest.bulk):
            if len(functions) * copies == 1 and costly(functions, _LEAN):
                return max(ACCUMULATORS, self.target.vector_registers // 4)
            return ACCUMULATORS if len(functions) * copies <= MAX_FUNCTIONS else 1
        reduces = any(isinstance(tv.definition, Reduce) for tv in nest.tvs)
        only_stores = not reduces and all(tv.definition for tv in nest.large)
        if only_stores and _is_worth_more(nest.axes, self.target):
            return ACCUMULATORS  # a trip is so quick that the loop's own instructions would show
        stored_bytes = self._width(nest) * nest.tvs[-1].dtype.itemsize
        # The next trip can finish a line, unless a repeat comes between.
        return max(1, min(CACHE_LINE // stored_bytes, 4 if tiler.repeats else 2))

    def _take_lanes(self, tiler: Tiler, nest: NestFacts, registers: int) -> int:
        """Take a vector of up to so many registers, if its tail costs little. Returns how many."""
        last, width = tiler.outer[-1], self._width(nest)
        may_mask = self.target.masked_bytes == 1 and not (nest.reductions or nest.scans)

        def suits(lanes: int) -> bool:
            is_long = may_mask and last.size >= MAX_UNROLL * lanes
            return is_long or const_factor(last.extent) % lanes == 0

        while registers > 1 and not (
            suits(registers * width)
            and registers * volume(tiler.unrolled) <= MAX_UNROLL
            and _is_dense(nest)
        ):
            registers //= 2
        tiler.max_unroll = min(tiler.max_unroll, MAX_VECTORS // registers)
        lanes = registers * width
        # A fold takes odd lanes one by one, which shows where a row has several.
        is_masked = self.target.masked_bytes == 1 and len(nest.normalizers) > 1
        filled = next_power_of_two(last.size) if is_masked else last.size
        tiler.take_lanes(min(lanes, filled) if last.is_constant else lanes)
        return registers

    def _with_useful_seams(self, nest: NestFacts) -> list[Axis]:
        """The axes, without the split of a short row at seams that fall inside vectors.

        Such pieces would each end in part of a vector. `_take_lanes_over_seams` does better.
        """
        if nest.reductions or not nest.axes or not _is_dense(nest):
            return nest.axes
        *outer, last = nest.axes
        is_short = last.is_constant and MAX_UNROLL < last.size <= MAX_UNROLL * MAX_SEAMED_LANES
        if last.seam and is_short and last.piece % self._width(nest):
            last = replace(last, seam=1)  # too many pieces to unroll
        return [*outer, last]

    def _take_lanes_over_seams(self, tiler: Tiler, nest: NestFacts) -> bool:
        """Cover a row that still has seams with few enough vectors to unroll, if that can be.

        Each vector's mask is then a constant.
        """
        last, width = tiler.outer[-1], self._width(nest)
        fewest = ceil_div(last.size, MAX_SEAMED_LANES)
        if not (last.seam and _is_dense(nest) and tiler.can_unroll(last, fewest)):
            return False
        while last.size > width * tiler.unroll_budget:
            width *= 2
        tiler.take_lanes(min(width, last.size))
        return True


def divide(reduction: Reduction, target: Target) -> Division:
    """Short runs that take turns with those of other results are first reduced as columns.

    Those are the groups of channels in a pixel. Lanes then go along all the channels.
    """
    *rows, run = reduction.reduced
    groups = [x for x in reduction.kept if x.stride == run.size]
    takes_turns = rows and groups and rows[-1].stride == run.size * groups[0].size
    is_short = run.stride == 1 and run.size < MIN_COLUMNS
    is_large = _is_worth_more(reduction.kept + reduction.reduced, target)
    if reduction.is_inner and takes_turns and is_short and is_large and volume(rows) >= MAX_CHUNK:
        chunks, rows = in_parts(rows, ceil_div(volume(rows), 4 * MAX_CHUNK))
        return [*chunks, run], rows
    return in_parts(reduction.reduced, parts_for(reduction, target))


def parts_for(reduction: Reduction, target: Target) -> int:
    """Into how many partial results to divide a reduction; 1 leaves it whole."""
    results, length = volume(reduction.kept), volume(reduction.reduced)
    if results * length < target.parallel_work:
        return 1
    if reduction.is_inner:
        results //= volume(x for x in reduction.kept if _lies_inside_terms(x, reduction))
        if results >= 2 * target.processors:
            return 1
        parts = min(target.processors / results, length / target.parallel_work)
        return int(BLOCKS_PER_CORE * parts)
    # Down a column with such long steps, a few of them reach a new page.
    is_strided = abs(reduction.reduced[-1].stride or 0) * WORD_BYTES > PAGE // 4
    few_columns = results < 4 * MIN_COLUMNS * target.processors
    if not (is_strided or few_columns):
        return 1
    return max(ceil_div(length, MAX_CHUNK), min(target.processors, length // MIN_CHUNK))


def _is_worth_more(axes: list[Axis], target: Target) -> bool:
    """Whether so much work pays for a longer compile, or for another launch."""
    return volume(axes) >= target.parallel_work // 4


def costly(tvs: Iterable[TensorView], among: frozenset[Op] = _COSTLY) -> list[TensorView]:
    return [x for x in tvs if isinstance(x.definition, Pointwise) and x.definition.op in among]


def _scattered(nest: NestFacts, width: int) -> list[TensorView]:
    """What later passes take over from the first, if that loads its lanes one by one."""

    def has_short_runs(tv: TensorView) -> bool:
        if not isinstance(tv.definition, Gather):
            return False
        pairs = reversed(list(zip(tv.axes, tv.definition.producers[-1].axes)))
        run = [x.extent for x, _ in takewhile(lambda pair: pair[1].is_broadcast, pairs)]
        return all(x.is_const for x in run) and math.prod(x.arg for x in run) < width

    later = set(descendants(nest.reductions, nest.tvs))
    again = {x for tv in later if tv not in nest.reductions for x in producers(tv)} - later
    again.intersection_update(ancestors(nest.reductions))
    found = [tv for tv in nest.bulk if tv in again]
    if not _is_dense(nest):
        return found
    return [tv for tv in found if any(map(has_short_runs, ancestors([tv])))]


def _rows_sharing_places(last: Axis, nest: NestFacts, target: Target) -> int:
    """How many rows to unroll, since the masks or indices along `last` are the same for all."""
    is_long = len(nest.bulk) > LONG_BODY or costly(nest.bulk)
    if not last.seam or is_long or not _is_worth_more(nest.axes, target):
        return 1
    gathers = [x for tv in nest.tvs if isinstance(x := tv.definition, Resample)]
    indices = [x.producers[-1] for x in gathers]
    is_scaled = any(step for x in gathers for step in x.steps)
    is_computed = is_scaled or any(tv.dtype.is_float for tv in ancestors(indices))
    if last.is_constant and not is_computed:
        return 1  # those of a padding or a cat become constants
    if not indices and nest.sizes.estimate(last.extent) > MAX_UNROLL * MAX_SEAMED_LANES:
        return 1  # few of its vectors have a mask, and each row is one more stream
    return ACCUMULATORS if 0 < len(indices) <= ACCUMULATORS else 2


def _rows_sharing_terms(axes: list[Axis], nest: NestFacts, target: Target) -> int:
    """The same where all rows read one operand, as they do the weights of a short product."""
    is_long = len(nest.bulk) > LONG_BODY // ACCUMULATORS or costly(nest.bulk)
    if len(axes) < 2 or nest.row or is_long or not _is_worth_more(nest.axes, target):
        return 1
    steps = zip(*(x.input_strides for x in axes[-2:]))
    varies = {(down != 0, along != 0) for down, along in steps}
    return ACCUMULATORS if {(False, True), (True, False)} <= varies else 1


def _goes_down_columns(reduction: Reduction) -> bool:
    """Whether an input varies along both many terms and the results. Not so over all pairs."""
    sides = input_volumes(reduction.reduced), input_volumes(reduction.kept)
    return any(terms > MAX_UNROLL and results > 1 for terms, results in zip(*sides))


def _lies_inside_terms(axis: Axis, reduction: Reduction) -> bool:
    """Whether a kept axis fills the gaps between the terms, as channels do between pixels."""
    steps = zip(axis.input_strides, reduction.reduced[-1].input_strides)
    return axis.is_constant and 1 < axis.size <= SHORT_AXIS and (1, axis.size) in steps


def _is_dense(nest: NestFacts) -> bool:
    """Whether neighbouring lanes read neighbouring elements, or the same one."""
    with_lanes = [each.reduced[-1] for each in nest.inner_reductions]
    with_lanes += [x for x in nest.axes[-1:] if x.level or not nest.has_rows]
    return all(stride in (0, 1) for axis in with_lanes for stride in axis.strides)
