"""Scheduling a reduction, once the sweep has handed it its consumer's loops.

Its iteration loops are then fixed. If they leave the lanes and threads free, an inner reduction
takes those, by rfactor; otherwise each lane or thread reduces by itself. A reduction that is too
long for the blocks that it would get is first divided in two, with a cut between.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from fuser.idmodel import IdModel
from fuser.ir import (
    GRID,
    TILE,
    Fusion,
    IterDomain,
    Layout,
    ParallelType,
    Pointwise,
    Reduce,
    Sizes,
    TensorView,
    define,
    producers,
)
from fuser.scheduler import on_cores, on_threads
from fuser.scheduler.axes import Axis, Reduction, Survey, describe_reduction, volume
from fuser.scheduler.propagate import outer_and_tile
from fuser.scheduler.rfactor import rfactor
from fuser.scheduler.tiling import MAX_UNROLL, Tiling, short_runs, split_axis
from fuser.symbolic import DataType, Op
from fuser.target import Target

Machine = on_cores.Cores | on_threads.Threads

PARTIAL = "_partial"  # in the name of the first stage of a divided reduction
RAGGED_DOT = 64  # terms unrolled where a tail is left: its code is much longer


def narrow_accumulators(fusion: Fusion) -> None:
    """Add in Float what was widened to Double for accuracy: most GPUs are slow at Double."""
    for tv in fusion.tvs:
        if isinstance(expr := tv.definition, Reduce) and expr.is_widened:
            (source,) = producers(expr.producers[0])
            _reduce_and_cast(tv, source, f"{tv.name}_narrow")


def _widen_last_stage(tv: TensorView, partial: TensorView) -> None:
    """Partial sums are few and large, so adding them in Double is cheap and spares most error."""
    axes = [x.clone() for x in partial.axes]
    wide = TensorView(f"{partial.name}_wide", DataType.Double, axes, axes)
    define(Pointwise("cast", wide, (partial,), Op.CAST))
    _reduce_and_cast(tv, wide, f"{tv.name}_wide")


def _reduce_and_cast(tv: TensorView, source: TensorView, name: str) -> None:
    """Let `tv` be a cast of the same reduction of `source`, which has another type."""
    expr = tv.definition
    assert isinstance(expr, Reduce)
    axes = [x.clone() for x in tv.root]
    total = TensorView(name, source.dtype, axes, axes)
    define(Reduce(expr.name, total, (source,), expr.op))
    tv.root = tv.logical = tv.loop = tv.axes
    define(Pointwise("cast", tv, (total,), Op.CAST))


def divide_long_reductions(fusion: Fusion, target: Target) -> dict[TensorView, str]:
    """rfactor the reductions that need more blocks. Returns the partial results, to be cut."""
    whole = [
        tv
        for tv in fusion.tvs
        if isinstance(tv.definition, Reduce)
        and not any(PARTIAL in x.name for x in (tv, *tv.definition.producers))
    ]
    graph = IdModel(fusion, allow_self_mapping=True).exact if whole else None
    described = {tv: describe_reduction(tv, graph, fusion.sizes) for tv in whole if graph}
    cuts = {}
    for tv, reduction in described.items():
        parts = (on_threads if target.simt else on_cores).parts_for(reduction, target)
        if parts > 1 and (partial := _divide(tv, reduction, parts)):
            count = math.prod(map(fusion.sizes.typical, partial.shape)) // volume(reduction.kept)
            cuts[partial] = (
                f"{tv.name} reduces {volume(reduction.reduced)} values into each of only "
                f"{volume(reduction.kept)}, so each goes through {count} partial results"
            )
            assert isinstance(tv.definition, Reduce)
            if target.simt and tv.dtype is DataType.Float and tv.definition.op is Op.ADD:
                _widen_last_stage(tv, partial)
    return cuts


def _divide(tv: TensorView, reduction: Reduction, parts: int) -> TensorView | None:
    """Make partial results of the outermost reduced axes, until there are about `parts`."""
    axes = Tiling.of(reduction.reduced, max_unroll=1).outer
    outer: list[Axis] = []
    while len(axes) > 1 and axes[0].size <= parts:
        outer.append(axes.pop(0))
        parts //= outer[-1].size
    # A power of two keeps every chunk aligned, and all but the last free of tails.
    chunk = 1 << (-(-axes[0].size // parts) - 1).bit_length()
    if chunk < axes[0].size:
        chunks, axes[0] = split_axis(axes[0], chunk)
        outer.append(chunks)
    if not outer:
        return None
    tv.loop = [*tv.axes, *(axis.id for axis in outer + axes)]
    kept = [tv.axes.index(axis.id) for axis in reduction.kept]
    partial = rfactor(tv, range(len(tv.loop) - len(axes), len(tv.loop)), tv.name + PARTIAL)
    order = [at for at in range(partial.ndim) if at not in kept] + kept
    partial.layout = Layout.dense(partial.shape, order)
    return partial


def share_loop(tv: TensorView, rows: IterDomain) -> None:
    """Reduce in the place of the reference's loop `rows`, which runs over the same range."""
    (reduced,) = (x for x in tv.loop if x.is_reduction)
    kept = (x for x in tv.loop if x is not reduced)
    tv.loop = [reduced if x.is_broadcast and origin(x) is rows else x for x in kept]


def schedule_reduction(
    tv: TensorView, reduction: Reduction, survey: Survey, machine: Machine
) -> list[TensorView]:
    """Place the reduction loops of `tv`. Returns the stages that rfactor puts before it."""
    kept = [x for x in tv.loop if not x.is_reduction]
    outer, tile = outer_and_tile(kept)
    taken = {x.parallel for x in outer + tile}
    unrolled = math.prod(x.extent.arg for x in tile if x.parallel is ParallelType.unroll)
    # Both halves of a block of nibbles are unrolled even in a large tile.
    tiling = Tiling.of(reduction.reduced, max(2 if reduction.is_dot else 1, MAX_UNROLL // unrolled))
    column: list[IterDomain] = []
    if reduction.is_inner and taken.isdisjoint({ParallelType.vectorize, ParallelType.block_x}):
        loops = machine.place_reduction(tiling, survey, reduction)
    elif reduction.is_dot and tiling.outer and tiling.outer[-1].size >= 4:
        size, longest = tiling.outer[-1].size, machine.longest_dot if reduction.is_inner else 4
        fits = size % 4 == 0 and size <= longest
        tiling.take_dot(size if fits else min(1 << (size - 1).bit_length(), longest, RAGGED_DOT))
        loops = tiling.outer
    else:
        if ParallelType.vectorize in taken:
            tiling.max_unroll *= 2  # a short sum is worth a larger body
        width = math.prod(x.extent.arg for x in tile)
        last = outer[-1] if outer and outer[-1].parallel is ParallelType.serial else None
        if all(tiling.can_unroll(axis, volume(tiling.outer)) for axis in tiling.outer):
            tiling.unrolled += tiling.outer
            loops = []
        elif last and machine.accumulates_across(last, width, volume(tiling.outer)):
            loops, column = tiling.outer, [outer.pop()]
        else:
            if unrolled == 1:
                tiling.unroll_last(4)
            loops = short_runs(tiling.outer)
    placed = tiling.loops(loops)
    own_tile = [x for x in placed if x.parallel in TILE]
    lanes_last = sorted(own_tile + tile, key=lambda x: x.parallel is ParallelType.vectorize)
    tv.loop = [*outer, *(x for x in placed if x not in own_tile), *column, *lanes_last]

    stages: list[TensorView] = []
    order: list[Collection[ParallelType]] = [(ParallelType.serial,), TILE]
    if reduction.is_dot:  # neighbouring terms come first, since one instruction adds them
        order.insert(0, TILE if machine.target.simt else (ParallelType.unroll,))
    for types in order:
        reducing = [at for at, x in enumerate(tv.loop) if x.is_reduction]
        first = [at for at in reducing if tv.loop[at].parallel in types]
        if first and first != reducing and not column:
            stages.append(rfactor(tv, first, f"{tv.name}_rf{len(stages)}"))
    return stages


def of_copy(reduction: Reduction, original: TensorView, copy: TensorView) -> Reduction:
    twins = dict(zip(original.logical, copy.logical))
    return replace(reduction, reduced=[replace(x, id=twins[x.id]) for x in reduction.reduced])


def recomputations(tv: TensorView, sizes: Sizes) -> int:
    """How many times the loops that `tv` has from its consumer would compute each element."""
    kept = [x for x in tv.loop if not x.is_reduction]
    outer, _ = outer_and_tile(kept)
    around = (x for x in kept if x.is_broadcast and (x in outer or x.parallel in GRID))
    clones = (x for x in tv.ids if x.stands_for and not x.is_broadcast)
    return math.prod(sizes.typical(origin(x).extent) for x in (*around, *clones))


def origin(x: IterDomain) -> IterDomain:
    """The concrete ID that a placeholder stands for, or `x` itself."""
    while x.is_broadcast and x.stands_for:
        x = x.stands_for[0]
    return x
