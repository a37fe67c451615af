"""Loop nests for a GPU: neighbouring threads take neighbouring vectors.

`blocks.py` chooses how many threads there are, and each kind of nest has a file of its own.
"""

from __future__ import annotations

from fuser.integers import power_of_two_within
from fuser.ir import TILE, ParallelType, TensorView
from fuser.scheduler.heuristics.analysis import Facts, NestFacts, Reduction
from fuser.scheduler.heuristics.axes import MAX_UNROLL, volume
from fuser.scheduler.heuristics.gpu import (
    chunks,
    columns,
    pointwise,
    rows,
    scans,
    seams,
    transposes,
)
from fuser.scheduler.heuristics.gpu.blocks import (
    THREADS,
    BlockShape,
    choose_block_shape,
    finishes_in_each_block,
    threads_for_a_row,
)
from fuser.scheduler.heuristics.gpu.launch import Launch, X, spread
from fuser.scheduler.heuristics.machine import Machine
from fuser.scheduler.heuristics.nests import rows_in_a_chunk, with_rows_of
from fuser.scheduler.heuristics.tiling import (
    ACCUMULATORS,
    MIN_CHUNK,
    RUN,
    Chunks,
    Tiler,
)
from fuser.target import ACCESS_BYTES, Target

LONGEST_COLUMN = 512  # terms that one thread adds


class Threads(Machine):
    longest_dot = ACCUMULATORS * ACCESS_BYTES
    unrolled_parts = 16

    def __init__(self, target: Target, facts: Facts) -> None:
        self.target, self.nests = target, facts.nests
        shared = _for_chunks(facts, target) or columns.choose_block_shape(facts.nests, target)
        self.block = shared or choose_block_shape(facts.nests, target)
        self.launch = Launch(target, facts.fusion.sizes, facts.graph, self.block)

    def place(self, nest: NestFacts, chunk: Chunks | None) -> Tiler:
        launch = self.launch
        if nest.scans and len(self.nests) == 1 and (alone := scans.place_alone(launch, nest)):
            return alone
        if nest.scans_columns and not nest.axes[-1].level:
            tiler = Tiler.of(nest.axes)
            return tiler.inside(scans.place_columns(launch, tiler, nest))
        if self.block.owns_rows:
            *outer, row = nest.axes
            return Tiler(spread(outer, {X: self.block.x}), unrolled=[row])
        tiler = seams.unroll_seams(launch, nest)
        if chunk:
            return tiler.inside(chunks.place_chunks(launch, tiler, nest, chunk))
        if nest.has_rows:
            return tiler.inside(rows.place_rows(launch, tiler, nest))
        if self.block.column_lanes and nest.reductions:
            return tiler.inside(columns.place_columns(launch, tiler, nest))
        # Such a nest may have a block shape of its own, which no other could share.
        is_alone = len(self.nests) == 1 and not nest.reductions
        if (
            is_alone
            and not nest.scans
            and (found := transposes.find_transpose(launch, tiler, nest))
        ):
            return transposes.place_transposed(launch, found, nest)
        return tiler.inside(pointwise.place_pointwise(launch, tiler, nest, is_alone))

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

    def terms_at_once(self, reduction: Reduction, lanes: int) -> int:
        """Narrow loads must be more, for as many bytes to be in flight."""
        loads = columns.BYTES_IN_FLIGHT // 2 // (lanes * reduction.itemsize)
        most = min(RUN if reduction.is_light else MAX_UNROLL, volume(reduction.reduced) // 2)
        return max(ACCUMULATORS, power_of_two_within(min(loads, most)))

    def leaves_processors_idle(self, nest: NestFacts) -> bool:
        if nest.has_rows:
            return rows.are_too_few(nest, self.target)
        if self.block.column_lanes:
            return columns.are_too_few(self.block, nest, self.target)
        count, length = volume(nest.independent), volume(nest.row)
        is_much = count * length * nest.work >= self.target.parallel_work
        is_long = length > (MIN_CHUNK if is_much else LONGEST_COLUMN)
        return count < THREADS * self.target.processors and is_long

    def finishes_in_each_block(self, nest: NestFacts) -> bool:
        return finishes_in_each_block(nest, self.target)

    def wastes_threads(self, nest: NestFacts) -> bool:
        """Idle threads matter only if they are most of a block, and the machine is full."""
        if not (nest.has_rows or self.block.column_lanes):
            is_long = any(volume(x.reduced) >= chunks.MIN_ROWS for x in nest.reductions.values())
            return is_long and columns.choose_block_shape([nest], self.target) is not None
        wanted = threads_for_a_row(nest, self.nests, self.target)
        launched = volume(nest.independent) * self.block.x
        return 0 < wanted < self.block.x // 4 and launched > self.target.busy_threads

    def stored_across(self, nest: NestFacts) -> list[TensorView]:
        if nest.scans:
            return []
        if len(self.nests) > 1 and volume(nest.axes) >= self.target.parallel_work:
            tiler = Tiler.of(nest.axes)
            if not nest.reductions and transposes.find_transpose(self.launch, tiler, nest):
                return nest.outputs
        return transposes.stored_across(self.launch, nest)

    def can_sum_columns(self, nest: NestFacts) -> bool:
        return bool(nest.row) and chunks.fits(nest.row, self.target)


def _for_chunks(facts: Facts, target: Target) -> BlockShape | None:
    """The block of a nest on whose way other nests add down its columns."""
    for each in facts.nests:
        followers = [x for x in facts.nests if rows_in_a_chunk(x, each, facts.graph)]
        leader = with_rows_of(followers[0], each, facts.graph) if followers else each
        if followers and leader.row and chunks.fits(leader.row, target):
            sums = sum(len(x.outputs) for x in followers)
            return chunks.block_shape(leader.independent, leader.row, sums, target)
    return None
