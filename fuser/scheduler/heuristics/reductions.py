"""The loops of each reduction, which depend on those that it gets from its reader.

Where those leave the lanes and threads x free, a reduction along memory takes them, and one across
memory may so take the threads y and z. Otherwise each lane or thread reduces by itself. A reader
is an output or another reduction, so the walk goes from the outputs back, and carries the reader's
loops as the sweep later will.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from fuser.idmodel import ValGraph
from fuser.integers import next_power_of_two, power_of_two_within
from fuser.ir import ParallelType, Reduce, TensorView, producers
from fuser.scheduler.heuristics.analysis import Facts, NestFacts, Reduction, kept_groups
from fuser.scheduler.heuristics.axes import MAX_UNROLL, Axis, dependents, volume
from fuser.scheduler.heuristics.machine import Machine
from fuser.scheduler.heuristics.tiling import ACCUMULATORS, Tiler, short_runs
from fuser.scheduler.params import ReductionPlan
from fuser.scheduler.propagate import LoopLike, outer_and_tile
from fuser.symbolic import ONE
from fuser.target import DOT_TERMS

RAGGED_DOT = 64  # the most terms unrolled where a tail is left, since its code is much longer
MAX_DOT_COPIES = 8192  # of a dot product's term, over all of its reader's tile
MAX_READERS = 4  # whose loops are followed through one tensor; it keeps the walk linear

ACROSS = (ParallelType.block_y, ParallelType.block_z)

Tilers = dict[tuple[TensorView, bool], Tiler]  # by reduction, and whether its lanes work together


def leaves_free(loops: Iterable[LoopLike], is_across: bool) -> bool:
    """Whether a reader's `loops` leave what a reduction along or across memory works with."""
    needed = ACROSS if is_across else (ParallelType.vectorize, ParallelType.block_x)
    return all(x.parallel not in needed for x in loops)


def place_reductions(
    nest: NestFacts, own: Tiler, tilers: Tilers, graph: ValGraph, machine: Machine
) -> None:
    """Add to `tilers` those that a nest with the loops of `own` needs.

    A kernel's nests share them, and so add the terms of a sum in the same order.
    """

    def place(tv: TensorView, loops: tuple[Axis, ...]) -> tuple[Axis, ...]:
        """Make the tiler that serves a reader's `loops`. Returns those of the operand."""
        reduction, (outer, tile) = nest.reductions[tv], outer_and_tile(_inherited(tv, loops, graph))
        is_across = machine.shares_columns(reduction)
        together = (reduction.is_inner or is_across) and leaves_free(outer + tile, is_across)
        if (tv, together) not in tilers:
            budget = MAX_UNROLL // volume(x for x in tile if x.parallel is ParallelType.unroll)
            if not together and isinstance(tv.definition, Reduce) and tv.definition.is_divided:
                terms = volume(reduction.reduced)
                budget = max(budget, terms if terms <= machine.unrolled_parts else 0)
            # Both halves of a block of nibbles are unrolled even in a large tile.
            new = Tiler.of(reduction.reduced, max(2 if reduction.is_dot else 1, budget))
            if together:
                tilers[tv, True] = machine.place_reduction(new, nest, reduction)
            else:
                tilers[tv, False] = _place_alone(new, reduction, outer, tile, machine)
        column = [outer.pop()] if tilers[tv, together].into_array and outer else []
        return (*outer, *tilers[tv, together].loops, *column, *tile)

    readers: dict[TensorView, dict[tuple[Axis, ...], None]] = defaultdict(dict)
    for tv in reversed(nest.tvs if nest.reductions else ()):
        is_end = tv.layout or not readers[tv]
        nests = ([tuple(own.loops)] if is_end else []) + list(readers[tv])[:MAX_READERS]
        if tv in nest.reductions:
            nests = [place(tv, loops) for loops in nests]
        for producer in producers(tv):
            readers[producer].update(dict.fromkeys(nests))


def reduction_plan(
    tv: TensorView, nest: NestFacts, tilers: Tilers, facts: Facts, machine: Machine
) -> ReductionPlan:
    axes = [x for x in tv.logical if x.is_reduction]
    together, alone = tilers.get((tv, True)), tilers.get((tv, False))
    return ReductionPlan(
        facts.reductions.index(tv),
        together.tiling(axes) if together else None,
        alone.tiling(axes) if alone else None,
        into_array=bool(alone and alone.into_array),
        first=machine.added_first(nest.reductions[tv]),
    )


def _inherited(tv: TensorView, loops: tuple[Axis, ...], graph: ValGraph) -> list[Axis]:
    """A reader's `loops`, with a broadcast for each along which the result of `tv` is the same."""
    sources = sorted({x for loop in loops for x in loop.sources}, key=lambda x: x.serial)
    reached = dependents(graph, kept_groups(tv, graph), list(map(graph.group, sources))).reached
    varied = {x for x in sources if graph.group(x) in reached}
    return [replace(loop, sources=loop.sources & varied) for loop in loops]


def _place_alone(
    tiler: Tiler, reduction: Reduction, outer: list[Axis], tile: list[Axis], machine: Machine
) -> Tiler:
    """The loops of one lane or thread."""
    if reduction.is_dot and tiler.outer and tiler.outer[-1].size >= DOT_TERMS:
        size = tiler.outer[-1].size
        longest = machine.longest_dot if reduction.is_inner else DOT_TERMS
        room = power_of_two_within(max(DOT_TERMS, MAX_DOT_COPIES // volume(tile)))
        longest = min(longest, room)
        is_whole = size % DOT_TERMS == 0 and size <= longest
        tiler.take_dot(size if is_whole else min(next_power_of_two(size), longest, RAGGED_DOT))
        return tiler
    if any(x.parallel is ParallelType.vectorize for x in outer + tile):
        tiler.max_unroll *= 2  # a short sum is worth a larger body
    terms = volume(tiler.outer)
    if all(tiler.can_unroll(axis, terms) for axis in tiler.outer):
        tiler.unrolled += tiler.outer
        return tiler.inside([])
    is_serial = bool(outer) and outer[-1].parallel is ParallelType.serial
    is_cheap = is_serial and not reduction.is_state and not outer[-1].encloses(tiler.outer[0])
    if is_cheap and machine.accumulates_across(outer[-1].extent, volume(tile), terms):
        return replace(tiler, into_array=True)
    if all(x.extent is ONE for x in tile if x.parallel is ParallelType.unroll):
        at_once = machine.terms_at_once(reduction, volume(tile))  # it has only one result
        tiler.max_unroll *= at_once // ACCUMULATORS
        tiler.unroll_last(at_once)
    return tiler.inside(short_runs(tiler.outer))
