"""A GPU's loops where no thread works with another: each takes a vector of the output.

[blocks, threads, repeats, unrolled, lanes]
"""

from __future__ import annotations

import math

from fuser.integers import ceil_div, power_of_two_within
from fuser.ir import Pointwise, Resize, TensorView
from fuser.scheduler.heuristics.analysis import NestFacts
from fuser.scheduler.heuristics.axes import MAX_UNROLL, SHORT_AXIS, Axis, Stride, merge_axes, volume
from fuser.scheduler.heuristics.gpu.blocks import (
    THREADS,
    vector_width,
)
from fuser.scheduler.heuristics.gpu.columns import need_no_lanes
from fuser.scheduler.heuristics.gpu.images import place_images
from fuser.scheduler.heuristics.gpu.launch import (
    Launch,
    X,
    Y,
    Z,
    affordable,
    aligned_width,
    elements_each,
    spread,
    take_lanes,
)
from fuser.scheduler.heuristics.gpu.resamplings import FEW_TAPS, share_pixels, share_taps, taps_of
from fuser.scheduler.heuristics.gpu.seams import share_choices
from fuser.scheduler.heuristics.tiling import (
    ACCUMULATORS,
    Tiler,
)
from fuser.symbolic import APPROXIMATE, Op, const_factor
from fuser.target import ACCESS_BYTES, WARP

BLOCKS_EACH = 4  # for each multiprocessor, before a thread is given more work


def place_pointwise(launch: Launch, tiler: Tiler, nest: NestFacts, is_alone: bool) -> list[Axis]:
    width = vector_width(nest, launch.target)
    counts = {X: launch.block.x, Y: launch.block.y, Z: launch.block.z}
    if is_alone and sum(bool(x.seam) for x in tiler.outer) > 1:  # a padding or a resampling
        taps = max(1, 2 * len(taps_of(nest)))  # they count twice, since rows could share them
        if loops := place_images(launch, tiler, nest, lambda x: x.seam, taps):
            return loops
    most = width if nest.reductions else _flatten_odd_rows(tiler, nest, width)
    if len(taps_of(nest)) > 1:  # a warp's threads go on through a pixel's few channels
        tiler.short_axis = 1
    tiler.take_repeats()
    if not tiler.outer or (nest.reductions and need_no_lanes(tiler, launch.target)):
        return spread(tiler.outer, counts)
    tiler.unroll_interleaved(nest)
    width = max(1, width // _lane_step(tiler, nest))
    _flatten_odd_rows(tiler, nest, width)
    if nest.reductions:
        width = aligned_width(width, tiler.outer[-1], nest)
    shared = share_taps(launch, tiler, width, nest)
    lanes = shared or min(most, share_choices(launch, tiler, width, nest))
    _take_aligned_lanes(launch, tiler, shared or _lanes_worth_taking(launch, tiler, lanes, nest))
    share_pixels(tiler, width, nest)
    if not (nest.reductions or shared):
        _share_rows(launch, tiler, nest)
        _share_broadcasts(launch, tiler)
        _share_masks(launch, tiler, width)
    if is_alone and _interleaves(tiler, width):
        counts = {X: _threads_for_whole_rows(launch, tiler, nest)}
    elif is_alone and not nest.reductions and _has_whole_rows(tiler):
        each = volume(tiler.unrolled + tiler.lanes) * sum(tv.dtype.itemsize for tv in nest.outputs)
        # Its pieces come in through shared memory too.
        fitting = power_of_two_within(launch.target.shared_bytes * 2 // 5 // each)
        counts = {X: min(THREADS, max(WARP, fitting))}
    blocks, *threads = spread(tiler.outer, counts)
    # Narrow accesses serve as well as wide ones, if as many bytes are in flight.
    trips = ceil_div(width, volume(tiler.unrolled + tiler.lanes))
    trips = 1 if nest.reductions else min(trips, tiler.unroll_budget)
    if trips > 1 and (trips := min(trips, _blocks_each(launch, tiler, nest) // BLOCKS_EACH)) > 1:
        blocks, inner = blocks.split(trips)
        tiler.unrolled.insert(0, inner)
    return [blocks, *threads]


def _blocks_each(launch: Launch, tiler: Tiler, nest: NestFacts) -> int:
    """For each multiprocessor, with the work that a thread has so far."""
    taken = volume(tiler.repeats + tiler.unrolled + tiler.lanes)
    return elements_each(launch, nest) // (THREADS * taken)


def _lanes_worth_taking(launch: Launch, tiler: Tiler, width: int, nest: NestFacts) -> int:
    """Lanes give way to more threads where those are few, and each has much to do.

    Its math functions come one after another, as do the many pieces that it may take.
    """
    copies, last = volume(tiler.unrolled), tiler.outer[-1]
    if copies <= MAX_UNROLL:
        ops = {x.op for tv in nest.bulk if isinstance(x := tv.definition, Pointwise)}
        is_slow = not nest.reductions and not ops.isdisjoint(APPROXIMATE | {Op.DIV})
        is_known = all(axis.is_constant for axis in nest.axes)  # a guard would cost a compile
        # Two halves are converted by one instruction, so a pair costs little more than one.
        most = max(2, _blocks_each(launch, tiler, nest)) if is_slow and is_known else width
    else:
        most = _blocks_each(launch, tiler, nest) // BLOCKS_EACH
        if all(abs(x.stride or 0) < abs(last.stride or 0) for x in tiler.unrolled):
            most = min(most, MAX_UNROLL * width // copies)  # each lane has a whole row of them
    return min(width, power_of_two_within(most))


def _interleaves(tiler: Tiler, width: int) -> bool:
    """Whether unrolled pieces take turns in the output's rows, and share sectors there."""
    *rows, last = tiler.outer
    run = last.size * volume(tiler.lanes)
    has_neighbour = any(x.stride == run for x in tiler.unrolled)
    return bool(rows) and last.is_constant and has_neighbour and run % (2 * width) != 0


def _has_whole_rows(tiler: Tiler) -> bool:
    """Whether each thread takes all the pieces of a row, which lies end to end with the next."""
    copies = volume(tiler.unrolled)
    return copies > MAX_UNROLL and tiler.outer[-1].stride == copies * volume(tiler.lanes)


def _threads_for_whole_rows(launch: Launch, tiler: Tiler, nest: NestFacts) -> int:
    """Whole warps that take whole rows, which `lower.gpu.coalesce` can then store in order."""
    threads = math.lcm(tiler.outer[-1].size, WARP)
    # Another block must be resident, to load while this one waits at its barrier.
    fits = threads <= min(launch.target.max_threads, launch.target.resident_threads // 2)
    fits &= threads <= 2 * THREADS or len(taps_of(nest)) <= FEW_TAPS  # those need many registers
    each = volume(tiler.unrolled + tiler.lanes) * sum(tv.dtype.itemsize for tv in nest.outputs)
    most = min(THREADS, launch.target.shared_bytes // 2 // each)
    if threads > THREADS and volume(tiler.outer) // threads < launch.target.processors // 4:
        return THREADS  # so few blocks would leave most multiprocessors idle
    return threads * max(1, most // threads) if fits else THREADS


def _take_aligned_lanes(launch: Launch, tiler: Tiler, width: int) -> None:
    """A vector that had to be stored in parts would leave each sector partly written."""
    others = [*tiler.outer[:-1], *tiler.repeats, *tiler.unrolled]
    steps = [x.stride or 0 for x in others if abs(x.stride or 0) > abs(tiler.outer[-1].stride or 0)]
    is_one_run = not steps and len(tiler.outer) == 1
    take_lanes(launch, tiler, math.gcd(width, *steps), allows_tail=is_one_run)


def _share_broadcasts(launch: Launch, tiler: Tiler) -> None:
    """Unroll an axis that a vector input is broadcast along, as a table is along heads."""
    last = tiler.outer[-1]
    registers = launch.target.row_registers // volume(tiler.unrolled + tiler.lanes)
    blocks_to_spare = volume(tiler.outer) // launch.target.busy_threads // 2
    most = min(ACCUMULATORS, registers, tiler.unroll_budget, blocks_to_spare)
    for at, axis in reversed(list(enumerate(tiler.outer[:-1]))):
        is_shared = any(a == 0 and b != 0 for a, b in zip(axis.input_strides, last.input_strides))
        factor = next((n for n in range(most, 1, -1) if axis.size % n == 0), None)
        # Two threads' vectors make a sector, so an odd number inside would split one.
        keeps_sectors = volume(tiler.outer[at + 1 :]) % 2 == 0
        if is_shared and factor and axis.is_constant and keeps_sectors:
            tiler.outer[at], inner = axis.split(factor)
            tiler.unrolled.insert(0, inner)
            return


def _share_masks(launch: Launch, tiler: Tiler, width: int) -> None:
    """A thread with narrow accesses takes several padded images, and finds its place only once."""
    images, *image = tiler.outer
    if not images.seam and len(image) > 1 and any(x.seam for x in image):
        spare = affordable(tiler.outer, launch.target.busy_threads)
        trips = min(width // volume(tiler.unrolled + tiler.lanes), tiler.unroll_budget, spare)
        tiler.unroll_share(images, trips)


def _share_rows(launch: Launch, tiler: Tiler, nest: NestFacts) -> None:
    """Unroll rows of which each is read for its neighbours too, as in `u[2:] - u[:-2]`."""
    if len(tiler.outer) < 2 or 2 * tiler.outer[-1].size < THREADS:
        return  # a block has several rows, and the L1 shares them
    rows, inputs = tiler.outer[-2], (tv for tv in nest.large if tv.definition is None)
    if any(_is_shifted(launch, *x, nest) for x in zip(inputs, nest.large_strides(rows))):
        spare = affordable(tiler.outer, launch.target.busy_threads)
        tiler.unroll_share(rows, min(ACCUMULATORS, tiler.unroll_budget, spare))


def _is_shifted(launch: Launch, tv: TensorView, stride: Stride, nest: NestFacts) -> bool:
    """Whether several slices each take nearly all of the input's axis that has this `stride`."""
    group, typical = launch.graph.group, launch.sizes.typical
    strides = map(typical, tv.layout.strides if tv.layout else ())
    axes = {group(x) for x, own in zip(tv.axes, strides) if own == stride}
    resizes = (x for each in nest.tvs for x in each.root_to_logical if isinstance(x, Resize))
    slices = {(x.left, x.right) for x in resizes if group(x.inputs[0]) in axes}
    return sum(-SHORT_AXIS <= typical(a) + typical(b) < 0 for a, b in slices) > 1


def _lane_step(tiler: Tiler, nest: NestFacts) -> int:
    """How far apart the lanes lie in a large tensor, if few enough for one access to cover them."""
    last = tiler.outer[-1]
    strides = (last.stride, *nest.large_strides(last))
    return next((step for step in (4, 2) if step in strides), 1)


def _flatten_odd_rows(tiler: Tiler, nest: NestFacts, width: int) -> int:
    """Let vectors straddle rows that the large tensors hold end to end. Returns their most lanes.

    A bias is then loaded lane by lane, and each load goes through all the lines that a warp spans.
    """
    outer, most = tiler.outer, width
    while len(outer) > 1 and const_factor(outer[-1].extent) % width:
        rows, row = outer[-2:]
        strides = zip(*([x.stride, *nest.large_strides(x)] for x in (rows, row)))
        is_plain = not any(x.seam or x.level for x in (rows, row))
        if not is_plain or any(pair != (row.size, 1) for pair in strides):
            break
        outer[-2:] = [merge_axes([rows, row])]
        along = (tv for tv, step in zip(nest.inputs, row.input_strides) if step)
        biases = sum(tv.dtype.itemsize for tv in along if tv not in nest.large)
        if row.size * biases >= 2 * WARP * ACCESS_BYTES:
            most = min(most, max(2, power_of_two_within(ACCESS_BYTES // biases)))
    return most
