"""Transposes on a GPU: a block takes a tile, which it turns in shared memory.

    [tiles as blocks, threads, trips, lanes]

The tile's sides lie *along* the output's memory, *across* it where an input's runs, and if those
are both short, over a batch. Each memory is gone through in its own order by neighbouring threads,
with the lanes that its own alignment allows. So an odd size costs instructions, but no sectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuser.scheduler.heuristics.analysis import NestFacts
from fuser.scheduler.heuristics.axes import (
    MAX_UNROLL,
    Axis,
    Stride,
    as_blocks,
    ceil_div,
    merge_axes,
    next_power_of_two,
    volume,
)
from fuser.scheduler.heuristics.gpu.blocks import THREADS, vector_width
from fuser.scheduler.heuristics.gpu.launch import Launch, X
from fuser.scheduler.heuristics.tiling import Tiler
from fuser.symbolic import const_factor
from fuser.target import ACCESS_BYTES, BANK_BYTES, BANKS, SECTOR_BYTES, WARP

LINE_BYTES = BANKS * BANK_BYTES  # of a tile's side: what the L1 serves at once
MAX_TRIPS = 16  # of a thread, each with accesses of its own
THINNEST_CLASS = 4  # of symbolic sides


def find_across(launch: Launch, tiler: Tiler, nest: NestFacts) -> Axis | None:
    """The axis along which an input is dense, if a tile pays."""
    if tiler.unrolled or not tiler.outer:
        return None
    *outer, along = tiler.outer
    across = next((x for x in reversed(outer) if _turned_inputs(x, along)), None)
    if across and across.is_constant and across.size <= MAX_UNROLL:
        # A thread can take all of a few interleaved channels, and store whole vectors of each.
        is_dense = (1, across.size) in zip(nest.large_strides(across), nest.large_strides(along))
        if is_dense and const_factor(along.extent) % vector_width(nest, launch.target) == 0:
            return None
    return across


def place_transposed(launch: Launch, tiler: Tiler, across: Axis, nest: NestFacts) -> Tiler:
    *outer, along = tiler.outer
    turned = _turned_inputs(across, along)
    width = vector_width(nest, launch.target)
    batch = [x for x in outer if x is not across]
    axes = [*batch[-1:], across, along]
    lengths = _side_lengths(axes, width, volume(tiler.outer), launch)
    if batch and lengths[0] == 1:
        axes, lengths = axes[1:], lengths[1:]
    parts = {axis: axis.split(length) for axis, length in zip(axes, lengths)}
    blocks = as_blocks([parts[x][0] if x in parts else x for x in (*batch, across, along)])

    def lanes(order: list[Axis], place: int) -> int:
        strides = {x: x.strides[place] for x in tiler.outer}
        return _lanes([(x, parts[x][1].size) for x in order], strides, width)

    read_order = [*axes[:-2], along, across]
    written, read = lanes(axes, 0), min(lanes(read_order, 1 + at) for at in turned)
    area = math.prod(lengths)
    trips = area // min(read, written)
    threads = 2 * THREADS if trips > MAX_TRIPS * THREADS else THREADS
    threads = min(threads, WARP * ceil_div(trips, WARP))
    placed = _in_order([parts[x][1] for x in axes], threads, written)
    placed.outer.insert(0, blocks)
    placed.staged = list(dict.fromkeys(nest.inputs[at] for at in turned))
    loading = _in_order([parts[x][1] for x in read_order], threads, read)
    placed.turned = loading.tiling([parts[x][1].id for x in axes])
    return placed


def _turned_inputs(across: Axis, along: Axis) -> list[int]:
    """The positions of the inputs that are dense along `across`, and not along `along`."""
    steps = enumerate(zip(across.input_strides, along.input_strides))
    return [at for at, (near, far) in steps if near == 1 and far and abs(far) > 1]


def _side_lengths(axes: list[Axis], width: int, total: int, launch: Launch) -> list[int]:
    """A line by a line, unless a side is shorter: the others then make up for it."""
    *batch, across, along = axes
    line = LINE_BYTES // ACCESS_BYTES * width
    shared_out = next_power_of_two(total // launch.target.processors + 1) // 2
    area = max(2 * THREADS, min(line * line, shared_out))
    side = min(line, next_power_of_two(math.isqrt(area)))
    grain = SECTOR_BYTES // ACCESS_BYTES * width
    limits = {x: _limit(x, line // 2, launch) for x in (along, across)}
    short, long = sorted(limits, key=limits.__getitem__)
    lengths = {short: _cut(short, limits[short], side, grain)}
    rest = next_power_of_two(area * 2 // 3 // lengths[short])
    lengths[long] = _cut(long, limits[long], rest, grain)
    count = area // math.prod(lengths.values())
    return [*(max(1, min(count, x.size)) for x in batch), lengths[across], lengths[along]]


def _limit(axis: Axis, longest: int, launch: Launch) -> float:
    """The most that an axis can be. A thin symbolic one is guarded to stay below a power of two."""
    if axis.is_constant:
        return axis.size
    limit = max(THINNEST_CLASS, next_power_of_two(launch.sizes.estimate(axis.extent)))
    if not (launch.sizes.is_narrow and launch.sizes.decide(axis.extent <= longest)):
        return math.inf
    if limit > THINNEST_CLASS:
        launch.sizes.decide(axis.extent > limit // 2)
    launch.sizes.decide(axis.extent <= limit)
    return limit


def _cut(axis: Axis, limit: float, wanted: int, grain: int) -> int:
    """A side of about `wanted`. Where that gives few tiles, they are all equally full."""
    if not axis.is_constant:
        return int(min(limit, wanted))
    count = max(1, round(axis.size / wanted))
    if count == 1:
        return axis.size
    return wanted if count > 4 else min(axis.size, grain * ceil_div(axis.size, count * grain))


def _lanes(sides: Sequence[tuple[Axis, int]], strides: dict[Axis, Stride], width: int) -> int:
    """The widest aligned vectors. They straddle the rows of a side that is whole and dense."""
    others, run = dict(strides), 1
    for axis, length in reversed(sides):
        if others[axis] != run:
            break
        del others[axis]
        if not (axis.is_constant and length == axis.size):
            # The vectors of a partial tile need not be whole, if a branch sets that one apart.
            run *= length if run > 1 else math.gcd(length, const_factor(axis.extent))
            break
        run *= length
    return math.gcd(width, run, *(x or 0 for x in others.values()))


def _in_order(sides: list[Axis], threads: int, lanes: int) -> Tiler:
    tiler = Tiler([merge_axes(sides)])
    tiler.take_lanes(lanes)
    trips, x = tiler.outer[0].split(threads)
    tiler.unrolled = [trips]
    return tiler.inside([x.on(X)])
