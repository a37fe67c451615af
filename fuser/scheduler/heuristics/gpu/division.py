"""Which reductions a GPU does in two kernels, and what the first leaves for the second."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from fuser.idmodel import ValGraph, ValGroup
from fuser.ir import TensorView
from fuser.scheduler.heuristics.analysis import Reduction
from fuser.scheduler.heuristics.axes import MAX_UNROLL, SHORT_AXIS, Axis, merge_axes, volume
from fuser.scheduler.heuristics.gpu import chunks, columns, rows
from fuser.scheduler.heuristics.tiling import MIN_CHUNK, Division, Tiler, in_parts
from fuser.target import ACCESS_BYTES, LINE_BYTES, WARP, WORD_BYTES, Target


def divide(
    reduction: Reduction,
    part: Collection[Reduction],
    graph: ValGraph,
    target: Target,
    stored: Collection[TensorView] = (),
) -> Division:
    """`part` has the reductions that would share a kernel, and `stored` the pointwise outputs."""

    def groups(axes: list[Axis]) -> set[ValGroup]:
        return {graph.group(axis.id) for axis in axes}

    along, across = groups(reduction.reduced), groups(reduction.kept)
    # Siblings are divided alike, or they would not share their loads.
    if any(not x.is_light and groups(x.reduced) == along for x in part):
        reduction = replace(reduction, is_light=False)
    if reduction.is_inner:
        return _across_runs(reduction, target) or in_parts(
            reduction.reduced, rows.parts_for(reduction, target)
        )
    rows_too = any(
        x.is_inner and (groups(x.kept), groups(x.reduced)) == (along, across) for x in part
    )
    if rows_too or any(_is_stored_on_the_way(tv, reduction, graph, target) for tv in stored):
        sums = sum(groups(x.reduced) == along for x in part)
        if parts := chunks.parts_for(reduction, sums, target):
            blocks, chunk = merge_axes(reduction.reduced).split(parts, inner_split=False)
            return [blocks], [chunk]
    return columns.divide(reduction, target)


def _is_stored_on_the_way(tv: TensorView, sums: Reduction, graph: ValGraph, target: Target) -> bool:
    """Whether `tv` has the rows and columns of `sums`, and a second pass would cost more than
    each block's partial sums do.
    """
    assert tv.layout
    axes = [graph.group(x) for at in tv.layout.order if not (x := tv.axes[at]).is_broadcast]
    if sums.is_state or axes != [graph.group(x.id) for x in sums.reduced + sums.kept]:
        return False
    rows, length = volume(sums.reduced) // target.processors, volume(sums.kept)
    is_large = rows * length * sums.itemsize > columns.block_bytes(target) // MAX_UNROLL
    return is_large and rows > 2 and length > SHORT_AXIS


def _across_runs(reduction: Reduction, target: Target) -> Division | None:
    """Short runs are added last: a batch norm's in 7 x 7 images, or a group norm's channels.

    With the kept axis around them they make long rows, and the first stage is a column sum.
    """
    *outer, run = Tiler.of(reduction.reduced, max_unroll=1).outer
    if not (outer and reduction.kept and run.is_constant):
        return None
    if volume(outer) < MIN_CHUNK or reduction.kept[-1].stride != run.size:
        return None
    run_bytes, runs = run.size * reduction.itemsize, volume(outer + reduction.kept)
    # Each run is a request to the L2, and so many take longer than two more launches.
    are_many = run_bytes < LINE_BYTES // 2 and runs >= 4 * target.parallel_work
    is_awkward = math.gcd(run_bytes, ACCESS_BYTES) <= WORD_BYTES and run_bytes < WARP * ACCESS_BYTES
    is_large = run_bytes * runs // target.processors > columns.block_bytes(target) // 2
    # One kernel that holds its rows normalises them too, and reads its input once.
    is_held = volume(reduction.reduced) <= rows.longest_row(target) and not reduction.is_light
    is_held &= volume(reduction.kept) >= target.processors
    if not (are_many or (is_awkward and is_large and not is_held)):
        return None
    first = replace(reduction, reduced=outer, kept=[*reduction.kept, run], is_inner=False)
    apart, together = columns.divide(first, target)
    return [*apart, run], together
