"""A GPU's threads for windows. `stencils.py` has the steps that a CPU shares.

    a stencil       [blocks, threads, images, rows, phases, lanes]
    a correlation   [blocks, channels as threads x, places as threads z and y, rows, taps, lanes]

Neighbouring threads stay on neighbouring elements, so what one thread repeats lies further out. Its
rows share their loads, and its images share their masks and weights.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from fuser.integers import ceil_div, next_power_of_two, power_of_two_within
from fuser.ir import Slide
from fuser.scheduler.heuristics.analysis import NestFacts, Reduction
from fuser.scheduler.heuristics.axes import (
    MAX_UNROLL,
    Axis,
    Stride,
    as_blocks,
    even_share,
    merge_axes,
    volume,
)
from fuser.scheduler.heuristics.gpu.blocks import THREADS, BlockShape
from fuser.scheduler.heuristics.gpu.launch import (
    Launch,
    X,
    Y,
    Z,
    affordable,
    take_threads,
    to_spare,
)
from fuser.scheduler.heuristics.tiling import ACCUMULATORS, RUN, Tiler, short_runs
from fuser.scheduler.heuristics.windows import Windows
from fuser.symbolic import const_factor
from fuser.target import ACCESS_BYTES, LINE_BYTES, SECTOR_BYTES, WARP, WORD_BYTES, Target

MAX_SUMS = 36  # in a thread of a correlation, unless a word has more: four lanes of 3 x 3 taps
MAX_PRODUCTS = 400  # in one of its trips
LOAD = 6  # instructions, with its address, its gate and its conversion
FEW_TAPS = 9  # with more, the loads take longer than the bytes do
LONGEST_RUN = 256  # of a thread's trips: runs that nest would each need registers for all its sums
MAX_WEIGHTS = 72  # in a thread of a stencil: eight channels of 3 x 3 taps
FEW_SUMS = 16  # with more, a thread needs over twice its share of the largest block's registers


def fills_sectors(run: int, width: int) -> bool:
    """Whether a warp may skip on after each `run` of elements, of which `width` make a vector."""
    sector = SECTOR_BYTES // ACCESS_BYTES * width
    return run % sector == 0 or run >= 2 * sector


def fill_threads(
    tiler: Tiler, windows: Windows, nest: NestFacts, width: int, phases: int, launch: Launch
) -> None:
    """A thread takes more of a stencil while threads are plenty, and its results fit registers."""
    if not tiler.outer:
        return
    lanes, target = width // phases, launch.target
    if all(x.is_constant for x in tiler.outer):
        lanes = min(lanes, affordable(tiler.outer, target.processors * THREADS // 2))
    taps = [x for each in nest.reductions.values() for x in each.reduced if windows.is_tap(x)]
    held = min(nest.work, volume(taps))  # weights; those of other input channels take their turns
    results = target.row_registers // (2 if 2 * held > target.row_registers else 1)
    if not windows.slide(tiler.outer[-1]):
        lanes = min(lanes, MAX_WEIGHTS // nest.work)
    elif lanes % tiler.outer[-1].size:  # or else a thread has a whole row, and constant masks
        lanes = min(lanes, max(_aligned(width, [x.stride for x in taps]), in_a_word(width)))
    _take_lanes(tiler, lanes)
    is_known = all(x.is_constant for x in tiler.outer)  # or else each copy has guards of its own
    copies = MAX_UNROLL * (2 if nest.work > FEW_TAPS and is_known else 1)
    copies = min(copies, results // volume(tiler.lanes))
    copies = min(copies, volume(tiler.unrolled) * to_spare(launch, nest, tiler.outer))
    places = _overlapping(tiler, windows)[-2:]
    runs = {x: volume(tiler.outer[tiler.outer.index(x) + 1 :] + tiler.lanes) for x in places}
    shared = [x for x in places if fills_sectors(runs[x], width)]
    if len(shared) == 2 and copies // volume(tiler.unrolled) >= ACCUMULATORS**2:
        tiler.unroll_share(shared[1], ACCUMULATORS)  # a square has the fewest loads
    # Sparing many taps is worth some partial sectors, if each run has a whole one too.
    dear = [x for x in places if nest.work > FEW_TAPS and runs[x] >= 2 * width]
    for rows in (shared or dear)[:1]:
        tiler.unroll_share(rows, min(MAX_UNROLL, copies // volume(tiler.unrolled)))
    # As in pointwise work, a thread with narrow accesses must have as many bytes in flight.
    most = copies if nest.work > FEW_TAPS else min(copies, width // volume(tiler.lanes))
    most = min(MAX_UNROLL, most // volume(tiler.unrolled))
    if images := next((x for x in tiler.outer[:-1] if x.size >= most), None):
        tiler.unroll_share(images, most)
    if _has_scattered_weights(tiler, windows, taps):
        _share_weights(tiler)
    elif len(shared) == 2 and copies > 1:
        take_strip(tiler, width)


def _has_scattered_weights(tiler: Tiler, windows: Windows, taps: list[Axis]) -> bool:
    """Whether threads go along many channels, of which each has its weights together."""
    *pixels, last = tiler.outer
    if not (pixels and taps and last.is_constant) or windows.slide(last) or last.size < MAX_UNROLL:
        return False
    steps = zip(last.input_strides, taps[-1].input_strides)
    return any(near == 1 and abs(far or 0) > volume(tiler.lanes) for far, near in steps)


def _share_weights(tiler: Tiler) -> None:
    """A block has one strip of channels, whose weights `lower.gpu.coalesce` can then copy."""
    *pixels, channels = tiler.outer
    is_ragged = -channels.size % (WARP // 2) * MAX_UNROLL > channels.size
    strips, inner = channels.split(WARP // (4 if is_ragged else 2))
    groups, few = merge_axes(pixels).split(THREADS // inner.size)
    tiler.outer = [groups, strips, few, inner]


def take_strip(tiler: Tiler, width: int) -> None:
    """Of many channels, a block takes a strip in several pixels, whose loads its L1 then shares."""
    (*outer, pixels, channels), each = tiler.outer, width // volume(tiler.lanes)
    least, unit = WARP * in_a_word(each), SECTOR_BYTES // ACCESS_BYTES * each
    strip = even_share(channels.size, least, unit)
    wider = range(strip, least * 3 // 2 + 1, unit)  # where the last strip would be much emptier
    strip = min(wider, key=lambda n: -channels.size % n * RUN // channels.size)
    if channels.is_constant and channels.size >= max(THREADS // 2, 2 * strip):
        strips, inner = channels.split(strip)
        tiler.outer = [*outer, strips, pixels, inner]


def correlate(
    tiler: Tiler, terms: Tiler, windows: Windows, has_channels: bool, width: int, target: Target
) -> BlockShape:
    """Threads share the places. Channels that are innermost take the threads x, as columns do."""
    block, counts = BlockShape(THREADS), {X: THREADS}
    if has_channels:
        places = volume(terms.outer + tiler.outer[:-1])
        block = _strip(tiler.outer[-1], places, volume(tiler.unrolled), width, target)
        counts = {Y: block.y, Z: block.z}
        tiler.take_lanes(block.column_lanes)
        tiler.outer[-1], threads = tiler.outer[-1].split(block.x)
        tiler.inside([as_blocks(tiler.outer), threads.on(X)])
    else:
        lanes = _aligned(width, [y for x in tiler.unrolled for y in x.input_strides])
        _take_lanes(terms, min(lanes, affordable(terms.outer, THREADS)))
        tiler.inside([as_blocks(tiler.outer)] if tiler.outer else [])
    _take_patch(tiler, terms, windows, width, affordable(terms.outer, math.prod(counts.values())))
    trips, taken = take_threads(merge_axes(terms.outer), counts)
    terms.inside([*taken, *short_runs([trips], LONGEST_RUN)])
    return block


def _take_patch(tiler: Tiler, terms: Tiler, windows: Windows, width: int, spare: int) -> None:
    """Unroll the rows and columns of places that take the fewest instructions, tails and all."""
    sums, lanes = volume(tiler.unrolled), volume(terms.lanes + tiler.lanes)
    most = min(spare, max(2, MAX_PRODUCTS // (sums * lanes)))
    limits = dict.fromkeys(_overlapping(terms, windows)[-1:], MAX_UNROLL)
    if sums > FEW_TAPS and windows.slide(last := terms.outer[-1]):
        # More than a word would spread each of a warp's loads over more lines.
        limits[last] = ceil_div(in_a_word(width), lanes)

    def cost(sides: Sequence[int]) -> float:
        patch = dict(zip(limits, sides))
        loads = sums * math.prod(_reach(windows, *x) for x in patch.items()) + math.prod(sides)
        # A tail selects each sum once, in each copy along the axes that are unrolled later.
        ragged = (at for at, x in enumerate(patch) if const_factor(x.extent) % patch[x])
        tails = sum(math.prod(sides[at + 1 :]) for at in ragged)
        each = LOAD * loads + sums * lanes * (math.prod(sides) + 1 + 2 * tails)
        return each * math.prod(ceil_div(x.size, n) for x, n in patch.items())

    patches = itertools.product(*(range(1, n + 1) for n in limits.values()))
    for axis, side in zip(limits, min((x for x in patches if math.prod(x) <= most), key=cost)):
        terms.unroll_part(axis, side)


def _reach(windows: Windows, axis: Axis, count: int) -> float:
    """The loads of `count` neighbouring windows, over those of one."""
    stride = (windows.slide(axis) or Slide()).stride
    return min(count, 1 + (count - 1) * stride / windows.taps_along(axis))


def divide(windows: Windows, sums: Reduction, target: Target) -> tuple[Reduction, int, int]:
    """A correlation, its parts for one wave of blocks, and the fewest rows that one may have."""
    results, length = volume(x for x in sums.kept if not windows.is_tap(x)), volume(sums.reduced)
    blocks, trips, taps = results, length // THREADS, volume(sums.kept) // results
    lanes = 1
    if (channels := windows.run_of(sums)) and channels in sums.kept:
        places = results * length // channels.size
        block = _strip(channels, places, taps, ACCESS_BYTES // sums.itemsize, target)
        blocks = ceil_div(results, block.x * block.column_lanes)
        trips, lanes = length // (block.y * block.z), block.column_lanes
    parts = min(_resident(taps * lanes, target) * target.processors // blocks, trips // 2)
    # A block that shares a multiprocessor must have enough terms to pay for combining its sums.
    parts = min(parts, max(target.processors // blocks, trips // min(taps, RUN)))
    if is_long := trips > max(parts, 1) * LONGEST_RUN // 2:
        # A few more blocks would all be made resident, with too few registers for each.
        several_waves = ceil_div(2 * target.processors * target.max_threads, blocks * THREADS)
        parts = max(several_waves, ceil_div(2 * trips, LONGEST_RUN))
    # The second kernel's threads go along the result, which has its taps innermost.
    in_order = replace(sums, kept=sorted(sums.kept, key=windows.is_tap))
    # Each trip waits for memory, and a few take no longer than another launch.
    return in_order, parts if trips > MAX_UNROLL else 1, ACCUMULATORS if is_long else 2


def registers_for(sums: int, target: Target) -> int:
    """What a correlation's thread must be left, so that it spills nothing. 0 if any will do."""
    return target.registers // (THREADS * _resident(sums, target)) if sums > FEW_SUMS else 0


def _resident(sums: int, target: Target) -> int:
    """How many blocks of a correlation a multiprocessor has the registers for."""
    return (
        target.max_threads
        // THREADS
        * (8 if sums <= FEW_SUMS else 6 if sums <= 2 * FEW_TAPS else 3)
        // 8
    )


def _strip(channels: Axis, places: int, taps: int, width: int, target: Target) -> BlockShape:
    """A line of channels, or less where that spreads a small tensor over more multiprocessors."""
    most = max(in_a_word(width), power_of_two_within(MAX_SUMS // taps))
    lanes = math.gcd(const_factor(channels.extent), width, most)
    line = LINE_BYTES // ACCESS_BYTES * width
    x = min(next_power_of_two(ceil_div(channels.size, lanes)), line // lanes, WARP)
    # Half a warp's strips make more blocks with fewer partial sums, but should have two sectors.
    if lanes >= in_a_word(width) or -channels.size % WARP >= WARP // 2:
        x = min(x, WARP // 2)
    spare = channels.size * places // (target.processors * THREADS * ACCUMULATORS)
    lanes, x = min(lanes, power_of_two_within(spare)), x if spare else min(x, ACCUMULATORS)
    return BlockShape(x, WARP // x, THREADS // WARP, column_lanes=lanes)


def _overlapping(tiler: Tiler, windows: Windows) -> list[Axis]:
    """The places, but for the innermost axis, along which windows share their elements."""
    slides = {x: slide for x in tiler.outer[:-1] if (slide := windows.slide(x))}
    dense = {x: slide.stride for x, slide in slides.items() if slide.spacing == 1}
    return [x for x, stride in dense.items() if stride == 1 or windows.taps_along(x) > stride == 2]


def _aligned(width: int, steps: list[Stride]) -> int:
    """The lanes that are aligned at each tap. Others are loaded singly, each from many lines."""
    _, *pitches = sorted(abs(x) for x in steps if x) or [1]  # the shortest goes along the row
    return math.gcd(width, *pitches)


def in_a_word(width: int) -> int:
    """How many of a vector's `width` lanes make a word."""
    return max(1, width * WORD_BYTES // ACCESS_BYTES)


def _take_lanes(tiler: Tiler, most: int) -> None:
    tiler.take_lanes(math.gcd(power_of_two_within(most), const_factor(tiler.outer[-1].extent)))
