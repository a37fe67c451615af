"""A GPU's loops for products of few rows. Each weight is loaded once, and meets every row.

    x @ w.T         [blocks, n as threads y, runs along k, k as threads z and x, unrolled k, n, m]
    x @ w           [blocks, n as threads x, runs along k, k as threads z and y, unrolled k, m, n]
    tensor cores    [blocks, m as threads x, n as threads y, runs along k, k as warps z, mma, ...]

An *epilogue* has the loops of the results. A *prologue* makes the rows, and each block computes it
again, with any statistic such as a norm's. What goes beyond those, such as a further reduction of
the results, is cut off. More rows take further passes over the weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fuser.integers import next_power_of_two
from fuser.ir import BLOCK, TILE, ParallelType, TensorView
from fuser.scheduler.heuristics.analysis import Cut, Facts, NestFacts, Reduction
from fuser.scheduler.heuristics.axes import Axis, as_blocks, merge_axes, volume
from fuser.scheduler.heuristics.gpu.launch import X, Y, Z, spread, take_threads
from fuser.scheduler.heuristics.gpu.products.cuts import reason_to_cut, unsuited
from fuser.scheduler.heuristics.gpu.products.tiles import (
    LONGEST_LOOP,
    MAX_ROWS,
    Form,
    Shape,
    Tile,
    choose_tile,
    fetches_ahead,
)
from fuser.scheduler.heuristics.gpu.products.weights import Product, find_products
from fuser.scheduler.heuristics.tiling import ACCUMULATORS, Tiler, short_runs
from fuser.scheduler.params import NestParams, Params, ReductionPlan, Tiling
from fuser.symbolic import ONE, const_factor, simplify
from fuser.target import ACCESS_BYTES, Target
from fuser.transforms.contractions import Role

_UNROLL = ParallelType.unroll


@dataclass(frozen=True)
class _Results:
    """The axes of a nest's outputs, by what they are to its products."""

    batch: list[Axis]
    m: list[Axis]
    n: list[Axis]
    pieces: list[Axis]  # between the seams of n, as RoPE has them


def stream_products(facts: Facts, target: Target) -> Params | Cut | None:
    """None leaves the kernel to the other heuristics."""
    products = find_products(facts.fusion, target)
    if not products:
        return None
    if cut := reason_to_cut(products, facts, target):
        return cut
    owned = [[products[tv] for tv in nest.reductions if tv in products] for nest in facts.nests]
    results = [_results(nest, own, facts) for nest, own in zip(facts.nests, owned)]
    shape = _shape(owned, results, facts)
    tile = choose_tile(shape, target)
    if cut := unsuited(products, shape, tile, facts, target):
        return cut
    nests = []
    for number, (nest, own, axes) in enumerate(zip(facts.nests, owned, results)):
        threads = dict(zip(BLOCK, tile.block))
        loops = _tile_results(axes, tile) if own else spread(nest.axes, threads)
        plans = (
            _plan_product(products[tv], tile, facts)
            if tv in products
            else _plan_statistic(tv, reduction, tile, bool(axes.m), facts)
            for tv, reduction in nest.reductions.items()
        )
        tiling = Tiler(loops).tiling([x for x in nest.outputs[0].loop if not x.is_broadcast])
        nests.append(NestParams(number, tiling, tuple(plans)))
    return Params(tile.block, tuple(nests), tile.registers, fetches_ahead(shape, tile, target))


# Sizes


def _results(nest: NestFacts, own: list[Product], facts: Facts) -> _Results:
    roles = nest.roles([x.contraction for x in own], facts.graph)
    axes = [replace(axis, level=0) for axis in nest.axes]
    m, n = (
        [new for old, new in zip(nest.axes, axes) if roles.get(old) == {role}]
        for role in (Role.m, Role.n)
    )
    tiler = Tiler.of(n, max_unroll=ACCUMULATORS)
    return _Results([x for x in axes if x not in m + n], m, tiler.outer, tiler.unrolled)


def _shape(owned: list[list[Product]], results: list[_Results], facts: Facts) -> Shape:
    nests = [(own, axes) for own, axes in zip(owned, results) if own]

    def columns(axes: _Results) -> int:
        return volume(axes.n + axes.pieces)

    own, axes = max(nests, key=lambda x: columns(x[1]) * volume(x[1].batch))
    weights = max((x.weights for x in own), key=lambda x: volume(x.reduced))
    m, sizes = simplify(math.prod((x.extent for x in axes.m), start=ONE)), facts.fusion.sizes
    rows = sizes.estimate(m)
    if not m.is_const:  # fewer rows would run, but more would take further passes
        fewest = MAX_ROWS // 2 if weights.has_halves else 2  # a tensor core takes as long for fewer
        rows = min(next_power_of_two(max(fewest, rows)), 4 * MAX_ROWS)
        rows = rows if rows > MAX_ROWS or sizes.classify(m <= rows) else MAX_ROWS
    return Shape(
        weights,
        rows,
        columns(axes),
        volume(weights.reduced),
        sum(columns(x) * volume(x.batch) for _, x in nests),
        max(len(x) for x, _ in nests),
        sum(len(x) * (2 * volume(each.pieces) - 1) for x, each in nests),
        max(x.contraction.total.dtype.itemsize for each, _ in nests for x in each),
    )


# Loops


def _tile_results(results: _Results, tile: Tile) -> list[Axis]:
    x, y, z = tile.block
    m, n = ([merge_axes(axes)] if axes else [] for axes in (results.m, results.n))
    batch, columns = results.batch, max(1, tile.columns // volume(results.pieces))
    pieces = [axis.on(_UNROLL) for axis in results.pieces]
    if tile.form is Form.mma:
        # A tensor core takes the innermost two of a thread's rows, and of its columns.
        rows = _take(m, (min(2, tile.rows), _UNROLL), (x, X), (tile.rows // 2, _UNROLL))
        pairs = (min(2, columns), _UNROLL), (columns // 2, _UNROLL)
        loops = rows + pieces + _take(n, *pairs, (y, Y), (z if tile.is_short else 1, Z))
    elif tile.form is Form.rows:
        loops = pieces + _take(n, (columns, _UNROLL)) + _take(m, (tile.rows, _UNROLL))
        if n and n[0].size < y:  # a block takes several small matrices
            batch, n = [], [merge_axes(batch + n)]
        loops += _take(n, (y, Y))
    else:
        loops = _take(m, (tile.rows, _UNROLL)) + pieces + _take(n, (tile.columns, _UNROLL), (x, X))
    blocks = batch + n + m
    loops.sort(key=lambda axis: axis.parallel is _UNROLL)
    return [as_blocks(blocks), *loops] if blocks else loops


def _take(rest: list[Axis], *parts: tuple[int, ParallelType]) -> list[Axis]:
    """Split `parts` off the last of `rest`, the first innermost. Returns them, outermost first."""
    taken: list[Axis] = []
    for count, parallel in parts if rest else ():
        if count > 1:
            rest[-1], part = rest[-1].split(count)
            taken.insert(0, part.on(parallel))
    return taken


def _plan_product(product: Product, tile: Tile, facts: Facts) -> ReductionPlan:
    weights, total, (x, y, z) = product.weights, product.contraction.total, tile.block
    rest = list(weights.reduced)
    lanes = _take(rest, (tile.lanes, _UNROLL))
    rest, runs = [merge_axes(rest)], (tile.runs, _UNROLL)
    if tile.form is Form.mma:
        taken = _take(rest, (x, ParallelType.mma), runs, (1 if tile.is_short else z, Z))
    elif tile.form is Form.rows:
        taken = _take(rest, (x, X), (z, Z), runs)
    else:
        taken = _take(rest, (y, Y), (z, Z), runs)
    pieces = [axis.on(_UNROLL) for axis in weights.pieces]
    if tile.form is Form.rows and pieces:  # one chain of multiply-adds, and so fewer plain adds
        pieces, lanes = [], [merge_axes(pieces + lanes).on(_UNROLL)]
    tiling = _tiling(total, [*short_runs(rest, LONGEST_LOOP), *taken, *pieces, *lanes])
    # A tensor core's threads each have results of their own, and so leave none free.
    together, alone = (None, tiling) if tile.form is Form.mma else (tiling, None)
    return ReductionPlan(facts.reductions.index(total), together, alone, first=TILE)


def _plan_statistic(
    tv: TensorView, reduction: Reduction, tile: Tile, has_rows: bool, facts: Facts
) -> ReductionPlan:
    """All the threads that have no rows of their own work together."""
    threads = dict(zip(BLOCK, tile.block))
    if tile.is_short:
        threads.clear()
    elif tile.form is Form.rows:
        del threads[Y]  # which would take another barrier
    elif tile.form is Form.mma and has_rows:
        del threads[X]
        if threads[Z] == 1:  # other threads read the result, which shuffles would not allow
            threads.clear()
    rest = Tiler.of(reduction.reduced, max_unroll=1).outer
    width = math.gcd(const_factor(rest[-1].extent), ACCESS_BYTES // reduction.itemsize)
    lanes = _take(rest, (width, _UNROLL))
    trips, taken = take_threads(merge_axes(rest), threads)
    rest = [trips]
    runs = _take(rest, (min(trips.most, max(1, 2 * ACCUMULATORS // tile.rows)), _UNROLL))
    tiling = _tiling(tv, [*short_runs(rest), *taken, *runs, *lanes])
    return ReductionPlan(facts.reductions.index(tv), tiling, first=TILE)


def _tiling(tv: TensorView, loops: Sequence[Axis]) -> Tiling:
    return Tiler(list(loops)).tiling([x for x in tv.logical if x.is_reduction])
