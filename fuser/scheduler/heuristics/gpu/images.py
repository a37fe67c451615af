"""Small images on a GPU: a block takes several whole ones, and each of its threads a row.

    [blocks, images and rows as threads, the row unrolled]

A row then has constant masks, and its windows share their loads. Taken from global memory, each of
those would touch many lines, but the images lie end to end, so `lower.gpu.coalesce` copies them
through shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from fuser.integers import power_of_two_within, rounded_up
from fuser.ir import Layout, ParallelType, TensorView
from fuser.scheduler.heuristics.analysis import NestFacts, Reduction
from fuser.scheduler.heuristics.axes import (
    MAX_UNROLL,
    SHORT_AXIS,
    Axis,
    as_blocks,
    merge_axes,
    volume,
)
from fuser.scheduler.heuristics.gpu.blocks import THREADS, BlockShape
from fuser.scheduler.heuristics.gpu.launch import Launch, X, Y
from fuser.scheduler.heuristics.gpu.windows import FEW_TAPS
from fuser.scheduler.heuristics.tiling import Tiler
from fuser.scheduler.heuristics.windows import Windows
from fuser.target import ACCESS_BYTES, WARP, Target

MAX_RESULTS = 32  # of a thread
MAX_TERMS = 880  # that it adds up for those
MAX_AREA, MAX_PRODUCTS = 100, 1600  # of an image that one thread of a correlation takes


def place_images(
    launch: Launch, tiler: Tiler, nest: NestFacts, is_place: Callable[[Axis], object], taps: int
) -> list[Axis] | None:
    """The blocks and threads, once the rows are unrolled. None leaves `tiler` as it was."""
    places = [at for at, x in enumerate(tiler.outer) if is_place(x)]
    if not (places and places[0] and all(map(_is_dense, {*nest.large, *nest.outputs}))):
        return None
    first, last = places[0], places[-1]
    images, rows, row = tiler.outer[:first], tiler.outer[first:last], tiler.outer[last:]
    is_known = all(x.is_constant for x in tiler.outer[1:])
    is_short = volume(row + tiler.unrolled) <= min(MAX_RESULTS, MAX_TERMS // taps)
    are_many = volume(images + rows) >= THREADS * launch.target.processors
    if not (is_known and is_short and are_many and (count := _count(launch, images, rows, nest))):
        return None
    blocks, own = merge_axes(images).split(count)
    tiler.unrolled += row
    return [blocks.on(ParallelType.grid_x), merge_axes([own, *rows]).on(X)]


def _is_dense(tv: TensorView) -> bool:
    assert tv.layout
    strides = zip(tv.axes, tv.layout.strides, Layout.dense(tv.shape, tv.layout.order).strides)
    is_aligned = tv.layout.alignment % ACCESS_BYTES == 0
    return is_aligned and all(x.is_broadcast or a is b for x, a, b in strides)


def _count(launch: Launch, images: list[Axis], rows: list[Axis], nest: NestFacts) -> int:
    """The images of a block: whole vectors of each tensor, for threads that fill their warps."""
    target, total, height = launch.target, volume(images), volume(rows)
    tiled = {x.name: x for x in nest.large + nest.outputs}.values()  # views of one count once
    sizes = (math.prod(map(launch.sizes.typical, x.shape)) * x.dtype.itemsize for x in tiled)
    each = [x // total for x in sizes if x % total == 0]
    unit = ACCESS_BYTES // math.gcd(ACCESS_BYTES, *each)
    most = min(2 * THREADS // height, target.shared_bytes * 3 // 4 // max(1, sum(each)))
    if unit > most and nest.work > FEW_TAPS:
        unit = 1  # so many loads are worth a copy by elements
    most = min(most, max(unit, total // (2 * target.processors)))
    channels = images[-1].size if len(images) > 1 else 1

    def merit(count: int) -> float:
        """A block's weights are a tile too, if its channels never wrap around."""
        threads = count * height
        filled = threads / rounded_up(threads, WARP) - abs(math.log2(threads / THREADS)) / 16
        return filled + (math.gcd(count, channels) in (count, channels)) / 10

    return max((n for n in range(unit, most + 1, unit) if n * height >= WARP), key=merit, default=0)


def block_of_images(windows: Windows, sums: Reduction, target: Target) -> BlockShape | None:
    """For a correlation whose threads can each take an image: x for the batch, y for channels.

    It has no serial loop, so that its loads can go through shared memory too.
    """
    batch, *places = sums.reduced
    kept = [x for x in sums.kept if not windows.is_tap(x)]
    if not (kept and places and all(map(windows.slide, places))) or windows.slide(batch):
        return None
    channels, area, taps = kept[-1], volume(places), volume(sums.kept) // volume(kept)
    steps = [(a or 0, b) for a, b in zip(channels.input_strides, batch.input_strides) if a != 0]
    if not steps or any(a < area or b != a * channels.size for a, b in steps):
        return None
    sizes = [a * sums.itemsize for a, _ in steps]
    y = math.gcd(channels.size, MAX_UNROLL)
    if y < max(SHORT_AXIS, ACCESS_BYTES // math.gcd(ACCESS_BYTES, *sizes)):
        # A few make one run. Of many, the runs are not aligned, and are copied by elements.
        y = MAX_UNROLL if channels.size > SHORT_AXIS * MAX_UNROLL else channels.size
    threads = min(THREADS, power_of_two_within(target.shared_bytes * 5 // 6 // sum(sizes)))
    x = min(WARP, power_of_two_within(threads // y))
    is_known = all(axis.is_constant for axis in [channels, *places])
    is_short = area <= min(MAX_AREA, MAX_PRODUCTS // taps)
    are_many = volume([batch, *kept]) >= THREADS * target.processors
    fills_warps = x >= MAX_UNROLL and x * y % WARP == 0 and threads > WARP
    return BlockShape(x, y) if is_known and is_short and are_many and fills_warps else None


def correlate_images(tiler: Tiler, terms: Tiler, block: BlockShape, nest: NestFacts) -> bool:
    """Place the loops for `block_of_images`, if the batch was divided for it."""
    (batch, *places), (channels, *parts) = terms.outer, tiler.outer
    if not (batch.is_constant and batch.size <= block.x and all(map(_is_dense, nest.large))):
        return False
    (once, images), (groups, few) = batch.split(block.x), channels.split(block.y)
    terms.outer, terms.unrolled = [images.on(X)], [once, *places]
    tiler.outer = [as_blocks([*parts, groups]), few.on(Y)]
    return True
