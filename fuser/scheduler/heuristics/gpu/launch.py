"""What every kind of nest on a GPU needs: the kernel's block, aligned lanes, and a grid."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fuser.idmodel import ValGraph
from fuser.ir import BLOCK, ParallelType, Sizes
from fuser.scheduler.heuristics.analysis import NestFacts
from fuser.scheduler.heuristics.axes import (
    Axis,
    merge_axes,
    volume,
)
from fuser.scheduler.heuristics.gpu.blocks import (
    BlockShape,
)
from fuser.scheduler.heuristics.tiling import (
    Tiler,
)
from fuser.symbolic import ONE, const_factor
from fuser.target import Target

X, Y, Z = BLOCK
SMALL_CLASS = 4  # of symbolic sizes: so many times the work for which another kernel pays


@dataclass(frozen=True)
class Launch:
    """What all nests of a kernel share."""

    target: Target
    sizes: Sizes
    graph: ValGraph  # EXACT
    block: BlockShape


def elements_each(launch: Launch, nest: NestFacts) -> int:
    """A multiprocessor's share of a nest. Symbolic sizes are large, unless guarded to be small."""
    target, sizes = launch.target, launch.sizes
    if all(axis.is_constant for axis in nest.axes):
        return volume(nest.axes) // target.processors
    count = math.prod((axis.extent for axis in nest.axes), start=ONE)
    is_small = sizes.is_narrow and sizes.decide(count < SMALL_CLASS * target.parallel_work)
    return target.parallel_work // target.processors if is_small else target.parallel_work


def affordable(axes: list[Axis], threads: int) -> int:
    """How many of the elements of `axes` each can take, if there are to be so many `threads`."""
    return max(1, volume(axes) // threads)


def to_spare(launch: Launch, nest: NestFacts, axes: list[Axis]) -> int:
    """How many of the elements of `axes` a thread can take, and leave enough threads."""
    threads, each = launch.target.busy_threads // 2, elements_each(launch, nest) + 1
    return min(affordable(axes, threads), max(1, each * launch.target.processors // threads))


def take_lanes(launch: Launch, tiler: Tiler, width: int, allows_tail: bool) -> None:
    """Take up to `width` lanes. After a row with a tail, the next would not be aligned."""
    last = tiler.outer[-1]
    while width > last.size or not (allows_tail or const_factor(last.extent) % width == 0):
        width //= 2
    tiler.take_lanes(width)


def aligned_width(width: int, run: Axis, nest: NestFacts) -> int:
    """The most lanes that start aligned in each row of the large inputs, of which `run` is part.

    Unaligned lanes would be loaded one by one, with each warp's request spread over many lines.
    """
    if nest.has_dots or run.stride != 1:
        return width
    for tv in nest.large:
        if tv.layout and tv.definition is None:
            steps = (x for x in tv.layout.strides if abs(nest.sizes.estimate(x)) >= run.size)
            width = math.gcd(
                width, tv.layout.alignment // tv.dtype.itemsize, *map(const_factor, steps)
            )
    return width


def spread(axes: list[Axis], counts: dict[ParallelType, int]) -> list[Axis]:
    """`axes` as blocks of so many threads of each type."""
    if not axes:
        return []
    blocks, threads = take_threads(merge_axes(axes), counts)
    return [blocks.on(ParallelType.grid_x), *threads]


def take_threads(rest: Axis, counts: dict[ParallelType, int]) -> tuple[Axis, list[Axis]]:
    """What is left of an axis, and the threads that are split off it. The first varies fastest."""
    threads: list[Axis] = []
    for parallel, count in counts.items():
        if count > 1:
            rest, inner = rest.split(count)
            threads.insert(0, inner.on(parallel))
    return rest, threads
