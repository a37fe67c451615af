"""Loop nests for a GPU: neighbouring threads take neighbouring vectors.

`blocks.py` chooses how many threads there are, and each kind of nest has a file of its own.
"""

from __future__ import annotations

from fuser.ir import TILE, ParallelType
from fuser.scheduler.heuristics.analysis import Facts, NestFacts, Reduction
from fuser.scheduler.heuristics.axes import MAX_UNROLL, volume
from fuser.scheduler.heuristics.gpu import columns, pointwise, rows
from fuser.scheduler.heuristics.gpu.blocks import (
    THREADS,
    choose_block_shape,
    threads_for_a_row,
)
from fuser.scheduler.heuristics.gpu.launch import Launch, X, spread
from fuser.scheduler.heuristics.machine import Machine
from fuser.scheduler.heuristics.tiling import (
    ACCUMULATORS,
    MIN_CHUNK,
    Tiler,
    in_chunks,
)
from fuser.target import ACCESS_BYTES, Target

LONGEST_COLUMN = 512  # terms that one thread adds


class Threads(Machine):
    longest_dot = ACCUMULATORS * ACCESS_BYTES

    def __init__(self, target: Target, facts: Facts) -> None:
        self.target, self.nests = target, facts.nests
        shared = columns.choose_block_shape(facts.nests, target)
        self.block = shared or choose_block_shape(facts.nests, target)
        self.launch = Launch(target, facts.fusion.sizes, facts.graph, self.block)

    def place(self, nest: NestFacts, chunk: int | None) -> Tiler:
        launch = self.launch
        if self.block.owns_rows:
            *outer, row = nest.axes
            return Tiler(spread(outer, {X: self.block.x}), unrolled=[row])
        tiler = Tiler.of([pointwise.with_fewer_seams(launch, axis, nest) for axis in nest.axes])
        if chunk:
            outer, between = tiler.take_rows(nest.row_level)
            inner = between + rows.tile_row(launch, tiler, nest)
            return tiler.inside(in_chunks(outer, chunk) + inner)
        if nest.has_rows:
            return tiler.inside(rows.place_rows(launch, tiler, nest))
        if self.block.column_lanes and nest.reductions:
            return tiler.inside(columns.place_columns(launch, tiler, nest))
        tiler.take_repeats()
        if not tiler.outer:
            return tiler
        # A tile has a block shape of its own, which no other nest or reduction could share.
        is_alone = len(self.nests) == 1 and not nest.reductions
        if is_alone and (across := tiler.transposed_axis()):
            return pointwise.place_transposed(launch, tiler, across, nest)
        return tiler.inside(pointwise.place_pointwise(launch, tiler, nest))

    def place_reduction(self, tiler: Tiler, nest: NestFacts, reduction: Reduction) -> Tiler:
        if self.shares_columns(reduction):
            return tiler.inside(columns.tile_column(self.launch, tiler, nest))
        return tiler.inside(rows.tile_row(self.launch, tiler, nest, reduction))

    def added_first(self, reduction: Reduction) -> tuple[ParallelType, ...]:
        """Each unrolled term would otherwise have a vector of accumulators."""
        return TILE if reduction.is_dot or reduction.is_inner else (ParallelType.unroll,)

    def shares_columns(self, reduction: Reduction) -> bool:
        is_long = volume(reduction.reduced) > MAX_UNROLL
        return bool(self.block.column_lanes) and is_long and not reduction.is_dot

    def leaves_processors_idle(self, nest: NestFacts) -> bool:
        if nest.has_rows:
            return rows.are_too_few(nest, self.target)
        if self.block.column_lanes:
            return columns.are_too_few(self.block, nest, self.target)
        count, length = volume(nest.independent), volume(nest.row)
        is_much = count * length * nest.work >= self.target.parallel_work
        is_long = length > (MIN_CHUNK if is_much else LONGEST_COLUMN)
        return count < THREADS * self.target.processors and is_long

    def wastes_threads(self, nest: NestFacts) -> bool:
        """Idle threads matter only if they are most of a block, and the machine is full."""
        wanted = threads_for_a_row(nest, self.nests, self.target)
        launched = volume(nest.independent) * self.block.x
        return 0 < wanted < self.block.x // 4 and launched > self.target.busy_threads

    def can_sum_columns(self, nest: NestFacts) -> bool:
        """Each column's sum must stay with one thread, in a register."""
        fits = volume(nest.row) <= self.block.x * self.target.row_registers
        return self.block.y == 1 and fits and all(axis.is_constant for axis in nest.row)


def parts_for(reduction: Reduction, target: Target) -> int:
    """Into how many partial results to divide a reduction; 1 leaves it whole."""
    return (rows if reduction.is_inner else columns).parts_for(reduction, target)
