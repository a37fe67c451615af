"""Transposes on a GPU: a block takes a tile, which it turns in shared memory.

    [tiles as blocks, threads, trips, lanes]

The tile's sides lie *along* the output's memory, *across* it where an input's runs, and if those
are both short, over a batch. Its elements may be short *runs*, such as the channels of a pixel.
Neighbouring threads go through each memory in its own order, with the lanes that its own alignment
allows. So an odd size costs instructions, but few sectors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.integers import ceil_div, next_power_of_two, power_of_two_within
from fuser.ir import TensorView, producers
from fuser.ops.moving.resampling import Resample
from fuser.scheduler.heuristics.analysis import NestFacts
from fuser.scheduler.heuristics.axes import (
    MAX_UNROLL,
    SHORT_AXIS,
    Axis,
    Stride,
    as_blocks,
    merge_axes,
    output_strides,
    volume,
)
from fuser.scheduler.heuristics.gpu.blocks import THREADS, vector_width
from fuser.scheduler.heuristics.gpu.launch import Launch, X, elements_each
from fuser.scheduler.heuristics.tiling import Tiler
from fuser.symbolic import const_factor
from fuser.target import ACCESS_BYTES, LINE_BYTES, SECTOR_BYTES, WARP

MAX_TRIPS = 16  # of a thread, each with accesses of its own
THINNEST_CLASS = 4  # of symbolic sides


class Transpose(NamedTuple):
    batch: list[Axis]
    across: Axis
    along: Axis
    run: list[Axis]  # none, or a short axis that is innermost in both memories
    inputs: list[int]  # the positions of those that run across
    made: Sequence[TensorView] = ()  # what to turn in their place


def find_transpose(launch: Launch, tiler: Tiler, nest: NestFacts) -> Transpose | None:
    """The axes of a tile, if one pays."""
    if tiler.unrolled or not tiler.outer:
        return None
    last, width = tiler.outer[-1], vector_width(nest, launch.target)
    sector = SECTOR_BYTES // ACCESS_BYTES * width
    found = _transpose(tiler.outer, [], nest) or _of_one_tap(tiler.outer, nest)
    if not found and last.is_constant and last.size < 2 * sector and last.size != sector:
        return _transpose(tiler.outer[:-1], [last], nest)
    if found and (across := found.across).is_constant and across.size <= MAX_UNROLL:
        # A thread can take all of a few interleaved channels, and store whole vectors of each.
        is_dense = (1, across.size) in zip(nest.large_strides(across), nest.large_strides(last))
        if is_dense and const_factor(last.extent) % width == 0:
            return None
    return found


def _transpose(axes: list[Axis], run: list[Axis], nest: NestFacts) -> Transpose | None:
    """Along the last of `axes`, and across one in which some input goes on from `run`."""
    bulk = [at for at, tv in enumerate(nest.inputs) if tv in nest.bulk]
    bulk = [at for at in bulk if all(x.input_strides[at] == 1 for x in run)]
    for across in reversed(axes[:-1]):
        steps = {at: (across.input_strides[at], axes[-1].input_strides[at]) for at in bulk}
        if inputs := [
            at for at, (near, far) in steps.items() if abs(far or 0) > volume(run) == near
        ]:
            batch = [x for x in axes[:-1] if x is not across]
            return Transpose(batch, across, axes[-1], run, inputs)
    return None


def _of_one_tap(axes: list[Axis], nest: NestFacts) -> Transpose | None:
    taps = [tv for tv in nest.bulk if isinstance(tv.definition, Resample)]
    is_single = 0 < len(taps) == len({producers(tv)[0] for tv in taps})
    return of_images(axes, lambda x: x.seam == 1, taps, nest) if is_single else None


def of_images(
    axes: list[Axis], is_place: Callable[[Axis], object], made: list[TensorView], nest: NestFacts
) -> Transpose | None:
    """Where places are innermost, but channels were: the tensors `made` from those are turned."""
    count = sum(1 for _ in itertools.takewhile(is_place, reversed(axes)))
    if not 0 < count < len(axes):
        return None
    outer, places = axes[:-count], merge_axes(axes[-count:])
    # A gather's places have no strides, but mostly follow each other as the pixels do.
    channels = next((x for x in outer if 1 in nest.large_strides(x)), outer[-1])
    steps = zip(places.input_strides, channels.input_strides)
    pixels = tuple(far or channels.size * (near == 1) for far, near in steps)
    found = _transpose([*outer, replace(places, input_strides=pixels)], [], nest)
    return found and found._replace(made=made)


def stored_across(launch: Launch, nest: NestFacts) -> list[TensorView]:
    """The large outputs whose memory runs across the first's, so that no store could be dense."""
    if nest.work > 1 or volume(nest.axes) < launch.target.parallel_work:
        return []
    along = launch.graph.group(nest.axes[-1].id)

    def step(tv: TensorView) -> int:
        strides = output_strides(tv, launch.sizes)
        return min(abs(strides[x]) for x in tv.loop if launch.graph.group(x) is along)

    return [tv for tv in nest.outputs[1:] if step(tv) > SHORT_AXIS * step(nest.outputs[0])]


def place_transposed(launch: Launch, found: Transpose, nest: NestFacts) -> Tiler:
    batch, across, along, run, turned, made = found
    width, every = vector_width(nest, launch.target), [*batch, across, along, *run]
    # An input that is the same all along the batch has no tile there.
    stacked = [x for x in batch[-1:] if all(x.input_strides[at] != 0 for at in turned)]
    lengths = _side_lengths(found, stacked, width, elements_each(launch, nest), launch)
    lengths |= {x: x.size for x in run}
    parts = {axis: axis.split(length) for axis, length in lengths.items()}
    blocks = as_blocks([parts[x][0] if x in parts else x for x in every])
    sides = {x: parts[x][1] for x in every if x in parts}

    def lanes(order: list[Axis], place: int) -> int:
        strides = {x: x.strides[place] for x in every}
        return _lanes([(x, lengths[x]) for x in order], strides, width)

    rows, row = [*(x for x in stacked if x in sides), along], [across, *run]
    written, read = lanes(list(sides), 0), min(lanes(rows + row, 1 + at) for at in turned)
    if nest.reductions:  # lanes that went on into the next pixel would each find their own weights
        read = math.gcd(read, const_factor(across.extent))
    trips = math.prod(lengths.values()) // min(read, written)
    threads = 2 * THREADS if trips > MAX_TRIPS * THREADS else THREADS
    threads = min(threads, WARP * ceil_div(trips, WARP))
    if nest.reductions and (each := lengths[across] // read) <= threads:
        threads -= threads % each  # a thread then keeps its channels, and their weights
    placed = _in_order(list(sides.values()), threads, written)
    placed.outer.insert(0, blocks)
    placed.staged = made or list(dict.fromkeys(nest.inputs[at] for at in turned))
    loading = _in_order(
        [merge_axes([sides[x] for x in each]) for each in (rows, row)], threads, read
    )
    placed.turned = loading.tiling([x.id for x in sides.values()])
    return placed


def _side_lengths(
    found: Transpose, stacked: list[Axis], width: int, share: int, launch: Launch
) -> dict[Axis, int]:
    """A line by a line, unless a side is shorter: the others then make up for it."""
    _, across, along, run, *_ = found
    line = LINE_BYTES // ACCESS_BYTES * width
    area = max(2 * THREADS, min(line * line, power_of_two_within(share))) // volume(run)
    side = next_power_of_two(math.isqrt(area * 2 // 3))
    grain = SECTOR_BYTES // ACCESS_BYTES * width
    limits = {x: _limit(x, line // 2, launch) for x in (along, across)}
    short, long = sorted(limits, key=limits.__getitem__)
    lengths = {short: _cut(short, limits[short], side, grain)}
    rest = next_power_of_two(area * 2 // 3 // lengths[short])
    if stacked and rest > line and limits[long] == math.inf:
        limits[long] = _limit(long, rest // 2, launch)  # a small image would fill little of that
    lengths[long] = _cut(long, limits[long], rest, grain)
    count = area // math.prod(lengths.values())
    return lengths | {x: min(count, x.size) for x in stacked if count > 1}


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
