"""What every kind of nest on a GPU needs: the kernel's block, aligned lanes, and a grid."""

from __future__ import annotations

from dataclasses import dataclass

from fuser.idmodel import ValGraph
from fuser.ir import BLOCK, ParallelType, Sizes
from fuser.scheduler.heuristics.axes import (
    Axis,
    merge_axes,
)
from fuser.scheduler.heuristics.gpu.blocks import (
    BlockShape,
)
from fuser.scheduler.heuristics.tiling import (
    Tiler,
)
from fuser.symbolic import const_factor
from fuser.target import Target

X, Y, Z = BLOCK


@dataclass(frozen=True)
class Launch:
    """What all nests of a kernel share."""

    target: Target
    sizes: Sizes
    graph: ValGraph  # EXACT
    block: BlockShape


def take_lanes(launch: Launch, tiler: Tiler, width: int, allows_tail: bool) -> None:
    """Take up to `width` lanes. After a row with a tail, the next would not be aligned."""
    last = tiler.outer[-1]
    while width > last.size or not (allows_tail or const_factor(last.extent) % width == 0):
        width //= 2
    tiler.take_lanes(width)


def spread(axes: list[Axis], counts: dict[ParallelType, int]) -> list[Axis]:
    """`axes` as blocks of so many threads of each type. The first type varies fastest."""
    if not axes:
        return []
    rest, threads = merge_axes(axes), list[Axis]()
    for parallel, count in counts.items():
        if count > 1:
            rest, inner = rest.split(count)
            threads.insert(0, inner.on(parallel))
    return [rest.on(ParallelType.grid_x), *threads]
