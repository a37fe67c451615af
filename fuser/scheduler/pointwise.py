"""The loop nest of an output that needs no reduction: pointwise ops, reshapes and resizes.

Both kinds of machine start alike. A padded axis is split at its seams and the outer part is
unrolled, so that ranges decide every `d < 64` at compile time and equal loads merge. The axis
that is then innermost in memory gets the vector lanes:

    CUDA   [blocks, threads,       repeats, unrolled, lanes]
    CPU    [blocks, serial loops,  repeats, unrolled, lanes]

A *static repeat* is a short axis that all inputs are broadcast along. It goes inside the loops
that compute, so producers run once for all its stores.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from fuser.ir import IterDomain, ParallelType, Sizes, TensorView, ancestors, merge, split
from fuser.scheduler.axes import Axis
from fuser.target import Target

MAX_UNROLL = 8  # copies of the loop body; compile time and register use grow with it
MAX_REPEAT = 8  # a longer repeat is worth spreading over the machine
SHORT_AXIS = 4  # too short to fill lanes, so it is unrolled and the next axis gets them
THREADS = 128
CPU_BLOCK = 16384  # elements: far more work than claiming it takes, and small enough for L1


@dataclass
class _Nest:
    """The loops that are left to place, outermost first, and those that already have a place."""

    outer: list[Axis]
    repeats: list[Axis] = field(default_factory=list)
    unrolled: list[Axis] = field(default_factory=list)

    @property
    def unroll_budget(self) -> int:
        return MAX_UNROLL // math.prod(axis.size for axis in self.unrolled)

    def can_unroll(self, axis: Axis, times: int) -> bool:
        return axis.is_constant and times <= self.unroll_budget


def schedule_pointwise(output: TensorView, axes: list[Axis], target: Target, sizes: Sizes) -> None:
    """Set the loop domain of `output`, whose current loops `axes` describes."""
    nest = _Nest([axis for axis in axes if axis.size > 1])
    _unroll_seams(nest)
    _flatten(nest)
    _unroll_short_axes(nest)
    _pull_in_repeats(nest)
    place = _place_on_threads if target.simt else _place_on_cores
    outer, lanes = place(nest, output, target, sizes) if nest.outer else ([], [])
    unit = [axis.id for axis in axes if axis.size == 1]
    for axis in nest.unrolled:
        axis.id.parallel = ParallelType.unroll
    for x in lanes:
        x.parallel = ParallelType.vectorize
    output.loop = [*outer, *(axis.id for axis in nest.repeats + nest.unrolled), *lanes, *unit]


def _unroll_seams(nest: _Nest) -> None:
    for at, axis in reversed(list(enumerate(nest.outer))):
        piece = math.gcd(axis.seam, axis.size)
        if axis.seam and nest.can_unroll(axis, axis.size // piece):
            pieces, *inside = _split(axis, piece) if piece > 1 else (axis,)
            nest.unrolled.insert(0, pieces)
            nest.outer[at : at + 1] = inside


def _flatten(nest: _Nest) -> None:
    """Merge neighbours that every tensor runs through densely."""
    for at in reversed(range(1, len(nest.outer))):
        if nest.outer[at - 1].continues(nest.outer[at]):
            nest.outer[at - 1 : at + 1] = [_merge(nest.outer[at - 1 : at + 1])]


def _unroll_short_axes(nest: _Nest) -> None:
    while len(nest.outer) > 1:
        last = nest.outer[-1]
        if last.size > SHORT_AXIS or not nest.can_unroll(last, last.size):
            break
        nest.unrolled.append(nest.outer.pop())


def _pull_in_repeats(nest: _Nest) -> None:
    for axis in nest.outer[-2::-1]:
        repeats = math.prod(other.size for other in nest.repeats) * axis.size
        if axis.is_repeat and axis.is_constant and repeats <= MAX_REPEAT:
            nest.outer.remove(axis)
            nest.repeats.insert(0, axis)


def _place_on_threads(
    nest: _Nest, output: TensorView, target: Target, sizes: Sizes
) -> tuple[list[IterDomain], list[IterDomain]]:
    """Lanes to fill one access of the narrowest tensor; all the rest is spread over threads."""
    stored = [tv for tv in ancestors([output]) if tv.layout]
    width = target.vector_bytes // max(2, min(tv.dtype.itemsize for tv in stored))
    row = nest.outer[-1]
    # Rows that the width does not divide would start at unaligned addresses.
    while width > row.size or (len(nest.outer) > 1 and not _divides(width, row, sizes)):
        width //= 2
    lanes = _take_lanes(nest, width)
    work = _merge(nest.outer)
    blocks, threads = _split(work, min(THREADS, work.size) if work.is_constant else THREADS)
    blocks.id.parallel, threads.id.parallel = ParallelType.grid_x, ParallelType.block_x
    return [blocks.id, threads.id], lanes


def _place_on_cores(
    nest: _Nest, output: TensorView, target: Target, sizes: Sizes
) -> tuple[list[IterDomain], list[IterDomain]]:
    """Lanes to fill a register, a short row unrolled, and serial loops up to a block's worth."""
    widest = max(4, *(tv.dtype.itemsize for tv in ancestors([output])))
    width, row = target.vector_bytes // widest, nest.outer[-1]
    lanes = _take_lanes(nest, min(width, row.size) if row.is_constant else width)
    if nest.can_unroll(nest.outer[-1], nest.outer[-1].size):
        nest.unrolled.append(nest.outer.pop())

    room = CPU_BLOCK // (width * math.prod(axis.size for axis in nest.repeats + nest.unrolled))
    serial: list[Axis] = []
    while nest.outer and room > 1:
        axis = nest.outer.pop()
        if axis.size > room or not axis.is_constant:
            tiles = -(-axis.size // room)
            rest, axis = _split(axis, -(-axis.size // tiles) if axis.is_constant else room)
            nest.outer.append(rest)
        serial.insert(0, axis)
        room //= axis.size
    if not nest.outer:
        return [axis.id for axis in serial], lanes

    # Blocks that read the same part of a broadcast input run in turn, while it is in cache.
    blocks = _merge(sorted(nest.outer, key=lambda axis: axis.strides.count(0)))
    blocks.id.parallel = ParallelType.grid_x
    return [blocks.id, *(axis.id for axis in serial)], lanes


def _take_lanes(nest: _Nest, width: int) -> list[IterDomain]:
    if width == 1:
        return []
    nest.outer[-1], lanes = _split(nest.outer[-1], width)
    return [lanes.id]


def _divides(factor: int, axis: Axis, sizes: Sizes) -> bool:
    return bool(sizes.decide((axis.id.extent % factor).eq(0)))


def _split(axis: Axis, factor: int) -> tuple[Axis, Axis]:
    outer, inner = split(axis.id, factor).outputs
    strides = tuple(stride and stride * factor for stride in axis.strides)
    return Axis(outer, -(-axis.size // factor), strides), Axis(inner, factor, axis.strides)


def _merge(axes: list[Axis]) -> Axis:
    merged = axes[0]
    for inner in axes[1:]:
        x = merge(merged.id, inner.id).outputs[0]
        merged = replace(inner, id=x, size=merged.size * inner.size)
    return merged
