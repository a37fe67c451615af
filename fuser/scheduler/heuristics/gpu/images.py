"""Small images on a GPU: a block takes several whole ones, and each of its threads a row.

    [blocks, images and rows as threads, the row unrolled]

A row then has constant masks, and its windows share their loads. Taken from global memory, each of
those would touch many lines, but the images lie end to end, so `lower.gpu.coalesce` copies them
through shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from fuser.integers import rounded_up
from fuser.ir import Layout, ParallelType, TensorView
from fuser.scheduler.heuristics.analysis import NestFacts
from fuser.scheduler.heuristics.axes import Axis, merge_axes, volume
from fuser.scheduler.heuristics.gpu.blocks import THREADS
from fuser.scheduler.heuristics.gpu.launch import Launch, X
from fuser.scheduler.heuristics.tiling import Tiler
from fuser.target import ACCESS_BYTES, WARP

MAX_RESULTS = 32  # of a thread
MAX_TERMS = 400  # that it adds up for those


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
    most = min(most, max(unit, total // (2 * target.processors)))
    channels = images[-1].size if len(images) > 1 else 1

    def merit(count: int) -> tuple[bool, float]:
        """A block's weights are a tile too, if its channels never wrap around."""
        threads = count * height
        filled = threads / rounded_up(threads, WARP) - abs(math.log2(threads / THREADS)) / 16
        return math.gcd(count, channels) in (count, channels), filled

    return max((n for n in range(unit, most + 1, unit) if n * height >= WARP), key=merit, default=0)
