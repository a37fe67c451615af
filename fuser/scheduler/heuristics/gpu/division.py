"""Which reductions a GPU does in two kernels, and what the first leaves for the second."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from fuser.idmodel import ValGraph, ValGroup
from fuser.integers import next_power_of_two, rounded_up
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
    siblings = [reduction, *(x for x in part if groups(x.reduced) == along)]
    is_light, is_state = all(x.is_light for x in siblings), any(x.is_state for x in siblings)
    reduction = replace(reduction, is_light=is_light, is_state=is_state)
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
    may_join = not rows_too and all(map(_lie_end_to_end, siblings))
    return (may_join and _abreast(reduction, target)) or columns.divide(reduction, target)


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


def _lie_end_to_end(reduction: Reduction) -> bool:
    """Whether in all inputs, each row that is added starts where the last one ends."""
    if not reduction.kept:
        return False
    down, row = (Tiler.of(x, max_unroll=1).outer[-1] for x in (reduction.reduced, reduction.kept))
    return row.stride == 1 and down.continues(row) and down.is_constant and row.is_constant


def _abreast(reduction: Reduction, target: Target) -> Division | None:
    """Such rows are taken several as one, if that fills vectors and strips."""
    *outer, down = Tiler.of(reduction.reduced, max_unroll=1).outer
    row = Tiler.of(reduction.kept, max_unroll=1).outer[-1]
    count, row_bytes = 1, row.size * reduction.itemsize
    while not _fills_strips(count * row_bytes):
        count *= 2
    nbytes = volume(reduction.reduced + reduction.kept) * reduction.itemsize
    is_large = nbytes >= target.processors * columns.block_bytes(target) // 2
    if count == 1 or not is_large or down.size < count * MIN_CHUNK * MAX_UNROLL:
        return None
    groups, abreast = down.split(count)
    first = replace(reduction, reduced=[*outer, groups], kept=[abreast, *reduction.kept])
    apart, together = columns.divide(first, target)
    return [*apart, abreast], together


def _fills_strips(row_bytes: int) -> bool:
    padded = min(rounded_up(row_bytes, LINE_BYTES), next_power_of_two(row_bytes))
    return row_bytes % ACCESS_BYTES == 0 and row_bytes >= rows.BUSY * padded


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
