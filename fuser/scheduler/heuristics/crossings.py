"""Reductions whose tensors run across each other in memory.

Only a pointwise nest can go by a transpose's square tiles. In any other, each lane or thread would
take a line of its own, which costs far more than a further pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.ir import (
    Pointwise,
    TensorView,
    ancestors,
    descendants,
    is_cast,
    producers,
    typical_count,
)
from fuser.scheduler.heuristics.analysis import LARGE, Cut, Facts, NestFacts, Reduction
from fuser.scheduler.heuristics.axes import MAX_UNROLL, Axis, input_volumes, volume
from fuser.scheduler.heuristics.tiling import MIN_CHUNK, MIN_TRANSPOSED, transposed_inputs
from fuser.target import Target


def part_from_transposes(nest: NestFacts, facts: Facts, target: Target) -> Cut | None:
    """The two ways may be those of two inputs, of two reductions, or of an input and an output."""
    for tv, reduction in nest.reductions.items():
        axes = sorted(reduction.kept + reduction.reduced, key=lambda x: x.stride == 1)
        is_crossed = axes[-1].stride == 1 and _has_transposed_input(axes, target)
        if is_crossed and (joined := _where_inputs_meet(tv, facts)) and joined in facts.cuttable:
            return Cut({joined: "it is reduced, and its inputs run across each other"})
    rows = [tv for tv, x in nest.reductions.items() if x.is_inner]
    if rows and not (nest.row or nest.has_dots):
        # The lanes or threads go along those, and would each add up the same column.
        beside = facts.cuttable.difference(descendants(rows, nest.tvs))
        long = (tv for tv, x in nest.reductions.items() if _is_long_column(x, nest, target))
        if columns := [tv for tv in long if tv in beside]:
            return Cut(dict.fromkeys(columns, "it goes down columns, beside reductions of rows"))
    if target.simt and not nest.has_dots and (found := _behind_columns(rows, nest, target)):
        return Cut(dict.fromkeys(found, "it takes the threads that a long column needs"))
    normalizers = [tv for tv in nest.normalizers if tv in facts.cuttable]
    if normalizers and not nest.scans and _has_transposed_input(nest.axes, target):
        return Cut(dict.fromkeys(normalizers, "its readers transpose what it reduces"))
    return None


def _behind_columns(rows: list[TensorView], nest: NestFacts, target: Target) -> list[TensorView]:
    """Those of `rows` whose results each serve a whole column, or more, of a large reduction."""
    found: list[TensorView] = []
    for tv, column in nest.reductions.items() if rows else ():
        if _is_long_column(column, nest, target) and volume(column.reduced) > MIN_CHUNK:
            few = (x for x in rows if volume(nest.reductions[x].kept) <= volume(column.kept))
            found += filter(set(ancestors([tv])).__contains__, few)
    return found


def _is_long_column(reduction: Reduction, nest: NestFacts, target: Target) -> bool:
    is_large = volume(reduction.kept + reduction.reduced) >= target.parallel_work
    is_long = not reduction.is_inner and volume(reduction.reduced) > MAX_UNROLL
    return is_large and is_long and volume(reduction.kept) <= volume(nest.axes)


def _has_transposed_input(axes: Sequence[Axis], target: Target) -> bool:
    """Whether one that is read about once is dense along another of `axes` than the last."""
    runs: list[Axis] = []
    for axis in axes:
        is_joined = runs and runs[-1].continues(axis)
        runs.append(replace(axis, size=runs.pop().size * axis.size) if is_joined else axis)
    *outer, last = runs
    if volume(axes) < target.parallel_work or last.size < MIN_TRANSPOSED:
        return False
    sides = (x for x in outer if x.size >= MIN_TRANSPOSED)
    found = (at for side in sides for at in transposed_inputs(side, last))
    return any(input_volumes(axes)[at] * LARGE > volume(axes) for at in found)


def _where_inputs_meet(total: TensorView, facts: Facts) -> TensorView | None:
    """The first tensor to depend on all the large inputs of `total`, or a narrower cast of that.

    Other reductions, such as a variance after a mean, can then read it too.
    """
    sizes, behind = facts.fusion.sizes, ancestors(producers(total))
    terms = typical_count(behind[-1], sizes)
    large = [tv for tv in behind if typical_count(tv, sizes) * LARGE > terms]
    reads = {tv: {tv} for tv in large if not tv.definition}
    for tv in behind:
        reads.setdefault(tv, set().union(*(reads[x] for x in producers(tv))))
    every = reads[behind[-1]]
    met = [tv for tv in large if isinstance(tv.definition, Pointwise) and reads[tv] == every]
    if len(every) < 2 or not met:
        return None
    casts = (tv for tv in met if is_cast(tv) and met[0] in producers(tv))
    return min([met[0], *casts], key=lambda tv: tv.dtype.itemsize)
