"""The loops of a cascade whose rows are too few to fill a vector, as in decoding.

Lanes go along x instead, so the streamed operands are read as they lie, once for all of a block's
rows. Each score is then a sum across lanes.

    blocks of rows            widen the rows' operands
      chunks of keys          unless masked: products -> scores -> peak -> weights -> sums
      the results

A core keeps a chunk's scores in arrays, and takes their peak and weights with lanes along the keys.
On a GPU, threads x go along x and the others along the keys. The threads of a key all have its
scores, in registers. They share only the peak, until their sums are added up after the last chunk.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from fuser.errors import ScheduleError
from fuser.integers import next_power_of_two
from fuser.ir import BLOCK, Fusion, IterDomain, ParallelType, TensorView, merged
from fuser.scheduler.automatic import ScheduledKernel
from fuser.scheduler.heuristics.analysis import Cut
from fuser.scheduler.nests.anchors import (
    IN_BLOCK,
    IN_CHUNK,
    LANES,
    UNROLL,
    Anchors,
    axes_of_result,
    cached,
    on,
    parts,
)
from fuser.scheduler.nests.cascades import of_a_chunk, of_a_row
from fuser.scheduler.params import Block, FewRowsPlan, Params
from fuser.target import WARP, Target
from fuser.transforms.online.cascades import Cascade, find_cascades, has_keys

_X, _Y, _Z = BLOCK


def apply_few_rows(fusion: Fusion, params: Params, target: Target) -> ScheduledKernel | Cut:
    """Schedule and inline in place a fusion whose outputs are the results of one cascade."""
    cascades, plan, (x, y, z) = find_cascades(fusion.outputs), params.cascade, params.block
    assert isinstance(plan, FewRowsPlan)
    if not cascades or params.nests or min(*vars(plan).values(), x, y, z) < 1:
        raise ScheduleError(
            f"{plan} needs positive numbers, no nests, and a kernel that is a cascade: start from "
            "the parameters of this very kernel"
        )
    if target.simt and (x * y != WARP or z < 2 or plan.chunk != plan.keys * y * z):
        raise ScheduleError(
            f"{plan} does not suit a block of {x} x {y} x {z}: threads x and y must make a warp, "
            "of which there are several, and the keys of all threads y and z must make a chunk"
        )
    if not target.simt and (plan.rows % plan.tile or plan.chunk % plan.keys):
        raise ScheduleError(f"{plan} has tiles that overhang: let them divide its rows and chunk")
    kind = _OnThreads if target.simt else _OnCores
    return kind(cascades[0], plan, params.block, target).sweep(fusion, params)


class _FewRows(Anchors):
    """Subclasses say how a chunk is computed, and how a block goes over the rows and x."""

    def __init__(self, cascade: Cascade, plan: FewRowsPlan, block: Block, target: Target) -> None:
        super().__init__(cascade, plan.chunk, target)
        self.plan, self.block, self.sharing = plan, block, cascade.sharing
        terms = self._bare_terms()
        for total, operands in cascade.operands.items():
            for leaf in (x for x in operands if not has_keys(x)):
                self._of_a_block(cached(leaf, total))
        self._compute_scores()
        running = {tv: self._fold(tv) for tv in cascade.folds}
        if factor := self._go_online([running[tv] for tv in cascade.followers]):
            blocks, rows, _, chunks, _ = self._axes(factor.axes)
            self._anchor(factor, [blocks, chunks], [self._each(rows)])
        if terms:
            self._gate(self._live(terms, IN_CHUNK))
        for tv in cascade.results:
            blocks, rows, x, _, _ = self._axes(axes_of_result(tv))
            self._anchor(tv, [], [blocks, self._each(rows), *self._stored(x)], is_array=False)

    def _axes(self, axes: Sequence[IterDomain]) -> tuple[IterDomain, ...]:
        """The blocks, a block's rows, x, the chunks, and a chunk's keys."""
        *rows, x, keys = axes
        apart = len(rows) - self.sharing
        outer, own = parts(merged(rows[apart:] or [IterDomain.broadcast()]), self.plan.rows)
        blocks = on(ParallelType.grid_x, merged([*rows[:apart], outer]))
        return blocks, own, x, *parts(keys, self.plan.chunk)

    def _lanes(self, axis: IterDomain) -> tuple[IterDomain, IterDomain]:
        outer, lanes = parts(axis, min(self.plan.lanes, next_power_of_two(axis.extent.arg)))
        return outer, on(LANES, lanes)

    def _of_a_block(self, tv: TensorView) -> None:
        blocks, rows, x, _, _ = self._axes(tv.axes)
        self._anchor(tv, [blocks], [self._each(rows), *self._along(x)])

    def _gate(self, live: TensorView) -> None:
        blocks, rows, _, chunks, keys = self._axes(live.axes)
        self._anchor(live, [blocks, chunks], [rows, *self._along(keys)], is_array=False)

    def _each(self, rows: IterDomain) -> IterDomain:
        raise NotImplementedError

    def _along(self, x: IterDomain) -> list[IterDomain]:
        raise NotImplementedError

    def _stored(self, x: IterDomain) -> list[IterDomain]:
        return self._along(x)

    def _compute_scores(self) -> None:
        raise NotImplementedError

    def _fold(self, tv: TensorView) -> TensorView:
        """Returns the stage that goes over the chunks."""
        raise NotImplementedError


class _OnCores(_FewRows):
    def _each(self, rows: IterDomain) -> IterDomain:
        return rows

    def _along(self, x: IterDomain) -> list[IterDomain]:
        return list(self._lanes(x))

    def _compute_scores(self) -> None:
        cascade, plan = self.cascade, self.plan
        for tv in of_a_row(cascade):
            self._of_a_block(tv)
        for tv in of_a_chunk(cascade, replace(self.target, bfloat16_lanes=0)):
            blocks, rows, x, chunks, keys = self._axes(tv.root)
            if tv not in cascade.scores:
                self._anchor(tv, [blocks, chunks], [rows, *self._lanes(keys)])
                continue
            (tiles, own), (groups, run) = parts(rows, plan.tile), parts(keys, plan.keys)
            steps, lanes = self._lanes(x)
            tile = [on(UNROLL, run), on(UNROLL, own), lanes]
            self._anchor(tv, [blocks, chunks], [groups, tiles, steps, *tile])
            self._in_stages(tv, [steps])
            tv.tile = {rows: plan.rows, keys: plan.chunk}

    def _fold(self, tv: TensorView) -> TensorView:
        blocks, rows, x, chunks, keys = self._axes(tv.root)
        if x.is_broadcast:
            steps, lanes = self._lanes(keys)
            self._anchor(tv, [blocks], [chunks, rows, steps, lanes])
            chunk = self._in_stages(tv, [steps], [lanes])[-2]
            chunk.is_array, self.positions[chunk] = True, IN_CHUNK
            return tv
        (tiles, own), (vectors, lanes) = parts(rows, self.plan.tile), self._lanes(x)
        groups, run = parts(vectors, min(self.plan.vectors, vectors.extent.arg))
        tile = [on(UNROLL, own), on(UNROLL, run), lanes]
        self._anchor(tv, [blocks], [chunks, groups, tiles, keys, *tile])
        self._in_stages(tv, [keys])
        return tv


class _OnThreads(_FewRows):
    def _each(self, rows: IterDomain) -> IterDomain:
        return on(UNROLL, rows)

    def _along(self, x: IterDomain) -> list[IterDomain]:
        vectors, lanes = self._lanes(x)
        steps, threads = parts(vectors, self.block[0])
        return [on(_X, threads), on(UNROLL, steps), lanes]

    def _stored(self, x: IterDomain) -> list[IterDomain]:
        steps, threads = parts(x, math.prod(self.block))
        return [on(UNROLL, steps), *self._across(threads, BLOCK)]

    def _across(self, axis: IterDomain, kinds: Sequence[ParallelType]) -> list[IterDomain]:
        """Threads of those kinds, of which the first is the innermost."""
        inner = []
        for kind in kinds[:-1]:
            axis, threads = parts(axis, self.block[BLOCK.index(kind)])
            inner.append(on(kind, threads))
        return [on(kinds[-1], axis), *reversed(inner)]

    def _keys(self, keys: IterDomain) -> tuple[IterDomain, ...]:
        """Warps, their threads, and each one's own. A warp's loads take neighbouring keys."""
        own, threads = parts(keys, self.block[1] * self.block[2])
        return *self._across(threads, [_Y, _Z]), on(UNROLL, own)

    def _compute_scores(self) -> None:
        for tv in self.cascade.scores:
            blocks, rows, x, chunks, keys = self._axes(tv.root)
            (z, y, own), (threads, steps, lanes) = self._keys(keys), self._along(x)
            loops = [z, y, threads, own, self._each(rows), steps, lanes]
            self._anchor(tv, [blocks, chunks], loops, is_array=False)
            self._in_stages(tv, [steps, lanes])

    def _fold(self, tv: TensorView) -> TensorView:
        blocks, rows, x, chunks, keys = self._axes(tv.root)
        (z, y, own), (threads, steps, lanes) = self._keys(keys), self._along(x)
        loops = [chunks, z, y, threads, own, self._each(rows), steps, lanes]
        self._anchor(tv, [blocks], loops, is_array=False)
        if tv is self.cascade.leader:
            _, chunk, running = self._in_stages(tv, [own], [z, y])
            self.positions[chunk] = IN_CHUNK
        else:
            _, running, _ = self._in_stages(tv, [own], [chunks])
        running.is_array, self.positions[running] = True, IN_BLOCK
        return running
