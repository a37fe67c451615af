"""A GPU's loops where no thread works with another: each takes a vector of the output.

pointwise   [blocks, threads, repeats, unrolled, lanes]
transposed  [tiles as blocks, threads y across, threads x along, unrolled across, lanes along]
"""

from __future__ import annotations

import math
from dataclasses import replace

from fuser.scheduler.heuristics.analysis import LARGE, NestFacts
from fuser.scheduler.heuristics.axes import (
    MAX_UNROLL,
    Axis,
    as_blocks,
    find_seams,
    merge_axes,
    volume,
)
from fuser.scheduler.heuristics.gpu.blocks import (
    THREADS,
    vector_width,
)
from fuser.scheduler.heuristics.gpu.launch import Launch, X, Y, Z, spread, take_lanes
from fuser.scheduler.heuristics.tiling import (
    ACCUMULATORS,
    Tiler,
    transposed_inputs,
)
from fuser.target import ACCESS_BYTES, BANK_BYTES, BANKS

TILE_THREADS = BANKS * BANK_BYTES // ACCESS_BYTES  # along a transposed tile: they span the banks


def place_pointwise(launch: Launch, tiler: Tiler, nest: NestFacts) -> list[Axis]:
    tiler.unroll_interleaved(nest)
    width = max(1, vector_width(nest, launch.target) // _lane_step(tiler, nest))
    _flatten_odd_rows(tiler, nest, width)
    take_lanes(launch, tiler, width, allows_tail=len(tiler.outer) == 1)
    if not nest.reductions:
        _share_broadcasts(launch, tiler)
    return spread(tiler.outer, {X: launch.block.x, Y: launch.block.y, Z: launch.block.z})


def place_transposed(launch: Launch, tiler: Tiler, across: Axis, nest: NestFacts) -> Tiler:
    """Transposed inputs are read through shared memory."""
    along = tiler.outer.pop()
    tiler.outer.remove(across)
    staged = dict.fromkeys(nest.inputs[at] for at in transposed_inputs(across, along))
    side = TILE_THREADS * vector_width(nest, launch.target)
    tiles_across, across = across.split(side)
    tiles_along, along = along.split(side)
    blocks = as_blocks([*tiler.outer, tiles_across, tiles_along])
    unrolled, y = across.split(THREADS // TILE_THREADS)
    x, lanes = along.split(TILE_THREADS, inner_split=False)
    loops = [blocks, y.on(Y), x.on(X)]
    return Tiler(loops, unrolled=[unrolled], lanes=[lanes], staged=list(staged))


def with_fewer_seams(launch: Launch, axis: Axis, nest: NestFacts) -> Axis:
    """Of seams too many to unroll, keep the largest tensors': those spare the most loads."""
    if nest.reductions or axis.size <= axis.piece * MAX_UNROLL:
        return axis
    least = volume(nest.axes) / LARGE
    largest = [tv for tv in nest.tvs if math.prod(map(launch.sizes.typical, tv.shape)) > least]
    seam = find_seams(largest, launch.graph).get(launch.graph.group(axis.id))
    return replace(axis, seam=seam or axis.seam)


def _share_broadcasts(launch: Launch, tiler: Tiler) -> None:
    """Unroll an axis that a vector input is broadcast along, as a table is along heads."""
    last = tiler.outer[-1]
    registers = launch.target.row_registers // volume(tiler.unrolled + tiler.lanes)
    blocks_to_spare = volume(tiler.outer) // (THREADS * launch.target.processors)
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


def _lane_step(tiler: Tiler, nest: NestFacts) -> int:
    """How far apart the lanes lie in a large tensor, if few enough for one access to cover them."""
    last = tiler.outer[-1]
    strides = (last.stride, *nest.large_strides(last))
    return next((step for step in (4, 2) if step in strides), 1)


def _flatten_odd_rows(tiler: Tiler, nest: NestFacts, width: int) -> None:
    """Let vectors straddle rows that the large tensors hold end to end."""
    outer = tiler.outer
    while len(outer) > 1 and outer[-1].is_constant and outer[-1].size % width:
        rows, row = outer[-2:]
        strides = zip(*([x.stride, *nest.large_strides(x)] for x in (rows, row)))
        if rows.seam or row.seam or any(pair != (row.size, 1) for pair in strides):
            return
        outer[-2:] = [merge_axes([rows, row])]
