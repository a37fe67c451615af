"""The shape of a GPU kernel's blocks, and the width of its threads' vectors.

All loop nests of a kernel get one block shape, since a barrier needs every thread. Threads x run
along a row, and are as many as the longest row needs. Threads y and z take further rows.

Short rows that no vector suits are laid out for `lower.gpu.coalesce`, which moves a block's rows
through shared memory. It needs evenly spaced rows, and threads that meet different banks.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuser.integers import ceil_div, next_power_of_two, power_of_two_within
from fuser.ir import Reduce, TensorView, ancestors, producers
from fuser.scheduler.heuristics.analysis import NestFacts, Reduction
from fuser.scheduler.heuristics.axes import MAX_UNROLL, NEAR, SHORT_AXIS, Axis, volume
from fuser.scheduler.heuristics.tiling import Tiler
from fuser.symbolic import const_factor
from fuser.target import BANK_BYTES, WARP, WORD_BYTES, Target

THREADS = 4 * WARP  # in a block, unless one row needs more: a warp for each of four schedulers
ROW_THREADS = 2 * THREADS  # past this, a row's further threads cost more in shuffles than they save
BLOCK_BYTES = 4096  # twice what memory moves while a block starts
LINE_THREADS = 8  # whose vectors fill a line of the L1; on an H100, 4 are 3% slower and 2 are 20%
LOADS_IN_FLIGHT = 2  # vectors of a row that each thread has at least, to hide latency
NARROW_LOADS = 24  # of a thread: ptxas issues more than these a few at a time, to save registers


@dataclass(frozen=True)
class BlockShape:
    x: int
    y: int = 1
    z: int = 1
    owns_rows: bool = False  # whether each thread takes a whole row
    column_lanes: int = 0  # if threads y and z share columns, the lanes of each thread x


def choose_block_shape(nests: Sequence[NestFacts], target: Target) -> BlockShape:
    if all(_needs_whole_rows(nest, target) for nest in nests):
        return BlockShape(min(_threads_owning(nest, target) for nest in nests), owns_rows=True)
    widest = max(threads_for_a_row(nest, nests, target) for nest in nests)
    if len(nests) == 1 and 1 < widest < WARP and _rows_split_vectors(nests[0], target):
        # A warp's rows are then x apart. Each is an odd number of accesses, so they start at
        # different multiples of x banks.
        return BlockShape(widest, y=WARP // widest, z=widest)
    x = widest or THREADS
    threads = max(_threads_worth_starting(nest, x, target) for nest in nests) if widest else x
    return BlockShape(x, y=max(1, threads // x))


def _threads_owning(nest: NestFacts, target: Target) -> int:
    """One warp, unless its rows are so short that blocks would end faster than others start."""
    vectors = nest.axes[-1].size // vector_width(nest, target)
    has_room = len(Tiler.of(nest.axes[:-1]).outer) == 1 and volume(nest.axes) > target.parallel_work
    return max(WARP, THREADS // next_power_of_two(vectors)) if has_room else WARP


def _threads_worth_starting(nest: NestFacts, x: int, target: Target) -> int:
    """Blocks start one at a time, so each must have bytes enough to keep memory busy meanwhile."""
    rows = volume(nest.independent)
    itemsizes = sum(x.dtype.itemsize for x in _of_whole_rows(nest))
    row_bytes = volume(nest.axes) * nest.work // max(rows, 1) * itemsizes
    wanted = next_power_of_two(ceil_div(BLOCK_BYTES, max(row_bytes, 1))) * x
    return max(THREADS, min(wanted, 4 * THREADS)) if rows * x > 4 * target.busy_threads else THREADS


def _of_whole_rows(nest: NestFacts) -> list[TensorView]:
    """The large tensors, but for those with one value for each short row, such as its label."""
    ranks = {tv: sum(not x.is_broadcast for x in tv.axes) for tv in nest.large}
    return [tv for tv in nest.large if ranks[tv] > len(nest.independent)] or nest.large


def vector_width(nest: NestFacts, target: Target, reduction: Reduction | None = None) -> int:
    """The lanes that fill one access of the widest large tensor.

    With more, each access would use only part of the sectors that it requests.
    """
    if reduction and reduction.is_dot:
        return target.vector_bytes * (2 if reduction.is_packed else 1)
    if reduction and reduction.block:
        return power_of_two_within(target.vector_bytes // reduction.block)
    return target.vector_bytes // max([2, *(tv.dtype.itemsize for tv in nest.large)])


def threads_for_a_row(nest: NestFacts, kernel: Sequence[NestFacts], target: Target) -> int:
    """The threads x that one of a kernel's nests wants: a power of two, or 0 if any will do."""
    if not nest.has_rows:
        return 0
    if finishes_in_each_block(nest, target):
        return ROW_THREADS
    # The passes over a row, each with its axes and the width of its vectors.
    stored = [axis for axis in nest.axes if axis.level == nest.row_level]
    passes = [(stored, vector_width(nest, target))]
    passes += [(x.reduced, vector_width(nest, target, x)) for x in nest.inner_reductions]
    vectors = max(_most(axes) // width for axes, width in passes)
    threads = next_power_of_two(vectors // LOADS_IN_FLIGHT)
    if nest.has_dots:
        return min(threads, target.max_threads)

    holding = max(_threads_to_hold(*each, nest, target) for each in passes)
    filling = next_power_of_two(target.busy_threads // max(1, volume(nest.independent)))
    is_read_once = not stored and (holding > target.max_threads or not _has_chains(nest))
    is_read_once |= bool(nest.scans) and not nest.reductions
    if is_read_once and holding > ROW_THREADS:
        # Smaller blocks share the work out more evenly, and all get registers at once.
        return min(max(filling, ROW_THREADS), threads, target.max_threads)
    if filling <= holding <= 4 and len(kernel) == 1 and _are_staged_whole(nest, holding, target):
        return holding

    accesses = max(_accesses(*each) for each in passes)
    if all(each.only_inner_reductions for each in kernel) and not _has_seams(passes):
        # With rows to spare, fewer threads for each spend less on shuffles and barriers. They hold
        # more of the row instead, unless sums down the columns need those registers.
        threads = min(threads, max(LINE_THREADS, filling), ROW_THREADS)
        if accesses == vectors:  # in a small tensor, one thread's instructions decide the time
            threads = max(threads, min(next_power_of_two(vectors), filling // 4, THREADS))
    # A warp's narrow accesses use whole sectors only if it has few rows. In a row of several runs,
    # each may need an address of its own.
    is_one_run = all(_is_one_run(axes) for axes, _ in passes)
    # The stores of a symbolic row cannot go through shared memory, so they must lie closer still.
    is_direct = len(stored) == 1 and not stored[0].is_constant and accesses > vectors
    each = LOADS_IN_FLIGHT if is_direct else MAX_UNROLL
    if is_one_run:
        most = max(WARP, next_power_of_two(accesses // NARROW_LOADS))
    else:
        most = max(ROW_THREADS, min(filling, 2 * ROW_THREADS))
    narrow = min(next_power_of_two(ceil_div(accesses, each)), most)
    # Through shared memory no sector is wasted, and half a warp does fewer shuffles for each row.
    is_halved = narrow == WARP and accesses <= MAX_UNROLL * WARP and filling < WARP
    if is_halved and len(kernel) == 1 and _are_staged_whole(nest, WARP // 2, target):
        narrow //= 2
    return min(max(threads, holding, narrow), target.max_threads)


def finishes_in_each_block(nest: NestFacts, target: Target) -> bool:
    """Whether a launch costs more than each block's adding up its row's few partial results.

    It does for one wave of blocks. But a row of short or odd runs gets narrow accesses this way,
    where a pointwise kernel's vectors would straddle them.
    """
    exprs, runs = [tv.definition for tv in nest.reductions], Tiler.of(nest.row).outer
    is_narrow = len(runs) > 1 and (runs[-1].size < WARP or const_factor(runs[-1].extent) % 2)
    return (
        nest.has_rows
        and not nest.scans
        and {axis.level for axis in nest.row} == {nest.row_level}
        and volume(nest.axes) <= target.processors * target.registers // (8 if is_narrow else 1)
        and all(isinstance(x, Reduce) and x.is_divided for x in exprs)
        and all(volume(x.reduced) <= ROW_THREADS for x in nest.reductions.values())
        and all(x.is_inner or volume(x.reduced) <= SHORT_AXIS for x in nest.reductions.values())
    )


def held_elements(width: int, nest: NestFacts, threads: int, target: Target) -> int:
    """As much of a row as each of `threads` keeps in registers, if `width` fill an access.

    A small block that stores no row has registers to spare.
    """
    is_roomy = threads <= ROW_THREADS and not nest.row
    return min(MAX_UNROLL * width, target.row_registers * (3 if is_roomy else 2) // 2)


def _threads_to_hold(axes: list[Axis], width: int, nest: NestFacts, target: Target) -> int:
    threads = 1
    while threads * held_elements(width, nest, threads, target) < _most(axes):
        threads *= 2
    return threads


def _accesses(axes: list[Axis], width: int) -> int:
    """Odd rows get narrower vectors. Those of a short axis are unrolled, and so join."""
    if not axes or axes[-1].size <= SHORT_AXIS:
        return 1
    return _most(axes) // math.gcd(const_factor(axes[-1].extent), width)


def _most(axes: list[Axis]) -> int:
    """The longest that a row can be, unless most of the threads for that would be idle."""
    most = math.prod(axis.most for axis in axes)
    return most if most <= NEAR * volume(axes) else volume(axes)


def _is_one_run(axes: list[Axis]) -> bool:
    return len(Tiler.of(axes).outer) <= 1


def _has_chains(nest: NestFacts) -> bool:
    """Whether one of its reductions needs another's result, and so takes a further pass."""
    behind = ancestors(x for tv in nest.reductions for x in producers(tv))
    return not nest.reductions.keys().isdisjoint(behind)


def _has_seams(passes: list[tuple[list[Axis], int]]) -> bool:
    return any(axis.seam for axes, _ in passes for axis in axes)


def _needs_whole_rows(nest: NestFacts, target: Target) -> bool:
    """Whether a short row is made of whole vectors, but its few pieces are not.

    A thread that takes all of it can use whole vectors, and knows at compile time which piece each
    element is in. Its block is one warp, so it has twice the registers of one in a full block.
    """
    if nest.reductions or len(nest.axes) < 2:
        return False
    *rows, row = nest.axes
    width = vector_width(nest, target)
    fits = 0 < row.size * target.vector_bytes <= 2 * target.row_registers * WORD_BYTES * width
    if not (row.is_constant and fits and row.size % width == 0 and row.piece % width):
        return False
    has_few_seams = row.size <= row.piece * MAX_UNROLL and not any(axis.seam for axis in rows)
    steps = nest.large_strides(rows[-1])
    are_aligned_or_close = all(x and (x % width == 0 or 0 < x <= row.size) for x in steps)
    is_dense = set(nest.large_strides(row)) == {1} and are_aligned_or_close
    return has_few_seams and is_dense and _fills_warps(rows, nest, target)


def _rows_split_vectors(nest: NestFacts, target: Target) -> bool:
    """Whether reduced rows are no whole vectors, but are read by accesses that fill a bank."""
    rows = [each.reduced for each in nest.reductions.values()]
    lengths = (volume(row) * tv.dtype.itemsize for row in rows for tv in nest.large)
    return (
        all(axis.is_constant for row in rows for axis in row)
        and all(x % BANK_BYTES == 0 and x % target.vector_bytes for x in lengths)
        and bool(rows)
        and all(map(_is_one_run, rows))
        and _fills_warps(nest.independent, nest, target)
    )


def _are_staged_whole(nest: NestFacts, x: int, target: Target) -> bool:
    """Whether rows that are no whole vectors lie end to end, and a block's fit shared memory."""
    row = max((each.reduced for each in nest.inner_reductions), key=volume, default=[])
    if not (row and nest.independent and all(axis.is_constant for axis in row)):
        return False
    nest = replace(nest, large=_of_whole_rows(nest))
    lengths = [volume(row) * tv.dtype.itemsize for tv in nest.large]
    return (
        any(length % target.vector_bytes for length in lengths)
        and set(nest.large_strides(nest.independent[-1])) == {volume(row)}
        and sum(lengths) * THREADS // x <= target.shared_bytes * 2 // 3
        and _fills_warps(nest.independent, nest, target)
    )


def _fills_warps(rows: list[Axis], nest: NestFacts, target: Target) -> bool:
    """Whether `rows` come in groups of WARP that are evenly spaced in every large tensor."""
    if any(tv.layout and tv.layout.alignment % target.vector_bytes for tv in nest.large):
        return False
    evenly_spaced, continuing = 1, None  # the rows so far, and the strides that would go on
    for axis in reversed(rows):
        strides = [axis.stride, *nest.large_strides(axis)]
        if None in strides or continuing not in (None, strides):
            return evenly_spaced % WARP == 0
        evenly_spaced *= const_factor(axis.extent)
        continuing = [stride and stride * axis.size for stride in strides]
    # A partial block goes without the copy, which is no loss among many.
    return evenly_spaced % WARP == 0 or volume(rows) >= WARP * target.processors
