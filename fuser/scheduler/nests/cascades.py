"""A cascade's loops, in which each chunk of keys goes through all the steps before the next.

    blocks of rows                      pack the rows' operands
      chunks of keys                    stage the streamed operands, unless they are plain
        tiles of rows, if not masked    products -> scores -> peak -> weights -> sums
      the results

Each step ends in an array, which is an anchor of `anchors.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuser.errors import ScheduleError
from fuser.integers import next_power_of_two, rounded_up
from fuser.ir import (
    Copy,
    Fusion,
    IterDomain,
    ParallelType,
    Pointwise,
    TensorView,
    ancestors,
    merged,
    operands_of,
    producers,
)
from fuser.scheduler.automatic import ScheduledKernel
from fuser.scheduler.heuristics.analysis import Cut
from fuser.scheduler.heuristics.axes import even_share
from fuser.scheduler.nests.anchors import (
    IN_CHUNK,
    IN_TILE,
    LANES,
    UNROLL,
    Anchors,
    axes_of_result,
    cached,
    on,
    parts,
)
from fuser.scheduler.nests.products import stages_of
from fuser.scheduler.params import CascadePlan, Params
from fuser.symbolic import ONE, DataType, Op
from fuser.target import CACHE_LINE, SHUFFLE_BYTES, WORD_BYTES, Target
from fuser.transforms.online.cascades import (
    Cascade,
    X,
    before_widening,
    factor_of,
    find_cascades,
    has_keys,
)

TURNED = SHUFFLE_BYTES // WORD_BYTES  # neighbours that are loaded together, to turn a tile


def apply_cascade(fusion: Fusion, params: Params, target: Target) -> ScheduledKernel | Cut:
    """Schedule and inline in place a fusion whose outputs are the results of one cascade."""
    cascades, plan = find_cascades(fusion.outputs), params.cascade
    if not (isinstance(plan, CascadePlan) and cascades) or params.nests:
        raise ScheduleError(
            "a cascade takes a CascadePlan and no nests, and other kernels take no CascadePlan: "
            "start from the parameters of this very kernel"
        )
    counts = [x for x in vars(plan).values() if not isinstance(x, bool)]
    if plan.merged > (most := mergeable(cascades[0])) or min(counts) < 1:
        raise ScheduleError(f"{plan} needs positive numbers, and can merge at most {most} axes")
    return _Anchors(cascades[0], plan, target).sweep(fusion, params)


def mergeable(cascade: Cascade) -> int:
    """How many of the last row axes may share lanes: each operand has all of those, or none."""
    operands = [x.axes[:X] for own in cascade.operands.values() for x in own]
    alike = (
        all(x[-count].is_broadcast == x[-1].is_broadcast for x in operands)
        for count in range(1, cascade.sharing + 1)
    )
    return [*alike, False].index(False)


def stack_bytes(cascade: Cascade, plan: CascadePlan, target: Target) -> int:
    """An upper bound on the size of a block's arrays."""
    rows = plan.vectors * plan.lanes
    chunk = rounded_up(rounded_up(plan.chunk, plan.keys), 2 * plan.turned)
    sizes = [chunk * rows * tv.dtype.itemsize for tv in of_a_chunk(cascade, target)]
    sizes += (plan.tiles * rows * 8 for _ in range(len(of_a_row(cascade)) + 2))
    for tv in cascade.folds:
        width = rounded_up(tv.root[X].extent.arg, plan.columns if tv in cascade.operands else 1)
        sizes.append(plan.tiles * rows * width * tv.dtype.itemsize)
    for total, operands in cascade.operands.items():
        pair, length = _pair(cascade, total, target), total.root[X].extent.arg
        slab = _slab(length, plan, pair) if total in cascade.scores else length
        for tv in operands:
            if not has_keys(tv):
                count = rows * (slab if plan.repacks else plan.tiles * rounded_up(length, slab))
            elif _is_staged(tv, plan, pair):
                count = (plan.keys if slab < length else chunk) * rounded_up(slab, 2 * plan.lanes)
            else:
                continue
            sizes.append(count * tv.dtype.itemsize // pair)
    return sum(sizes) + CACHE_LINE * len(sizes)


def _pair(cascade: Cascade, total: TensorView, target: Target) -> int:
    """The terms of a product that one instruction adds into a lane."""
    (term,) = producers(total)
    factors = [before_widening(x).dtype for x in producers(term)]
    is_product = operands_of(term, Op.MUL)
    is_narrow = factors == [DataType.BFloat16] * 2 and total.dtype is DataType.Float
    return 2 if target.bfloat16_lanes and is_product and is_narrow else 1


def _slab(depth: int, plan: CascadePlan, pair: int) -> int:
    return even_share(depth, plan.slab * pair, TURNED * pair if depth > TURNED else pair)


def _is_staged(operand: TensorView, plan: CascadePlan, pair: int) -> bool:
    is_plain = all(isinstance(x.definition, Copy | None) for x in ancestors([operand]))
    return plan.stages or pair > 1 or not is_plain


def of_a_chunk(cascade: Cascade, target: Target) -> list[TensorView]:
    """The anchors that hold a value for each row of a tile and each key of a chunk."""
    found = list(cascade.scores)
    if cascade.leader and not _is_scaling(scores := factor_of(cascade.leader), cascade):
        found.append(scores)
    terms = [factor_of(tv) for tv in cascade.folds]
    for tv in cascade.folds:
        if tv in cascade.operands:
            weights = factor_of(tv)
            if _pair(cascade, tv, target) > 1:
                weights = before_widening(weights)
            behind = (x for x in ancestors([weights], cascade.scores) if x in terms)
            found += (x for x in (*behind, weights) if isinstance(x.definition, Pointwise))
    return list(dict.fromkeys(found))


def _is_scaling(tv: TensorView, cascade: Cascade) -> bool:
    """Whether `tv` is at most a multiple of a product, and so cheaper to compute than to keep."""
    behind = [x.definition for x in ancestors([tv], cascade.scores) if x not in cascade.scores]
    steps = [x for x in behind if type(x) is not Copy]
    return len(steps) <= 1 and all(isinstance(x, Pointwise) and x.op is Op.MUL for x in steps)


def of_a_row(cascade: Cascade) -> list[TensorView]:
    """Those with a value for each row that a whole width reads, such as a softmax's total."""
    wide = (x for x in cascade.tvs if x.ndim > 1 and isinstance(x.definition, Pointwise))
    read = (y for x in wide if not (x.axes[X].is_broadcast or has_keys(x)) for y in producers(x))
    narrow = (x for x in read if x.axes[X].is_broadcast and isinstance(x.definition, Pointwise))
    return list(dict.fromkeys(narrow))


class _Loops:
    """The splits that all anchors have, of the axes [rows..., x, keys] of one."""

    def __init__(self, axes: Sequence[IterDomain], plan: CascadePlan) -> None:
        *rows, self.x, keys = axes
        tile = plan.vectors * plan.lanes
        outer, own = parts(merged(rows[-plan.merged :]), plan.tiles * tile)
        self.blocks = on(ParallelType.grid_x, merged([*rows[: -plan.merged], outer]))
        self.tiles, own = parts(own, tile)
        self.vectors, self.lanes = parts(own, plan.lanes)
        self.chunks, self.keys = parts(keys, plan.chunk)

    @property
    def outer(self) -> list[IterDomain]:
        return [self.blocks, self.chunks, self.tiles]

    def tile(self, *pairs: IterDomain) -> list[IterDomain]:
        return [*(on(UNROLL, x) for x in (self.vectors, *pairs)), on(LANES, self.lanes)]


class _Anchors(Anchors):
    """Lanes go along the rows."""

    def __init__(self, cascade: Cascade, plan: CascadePlan, target: Target) -> None:
        super().__init__(cascade, plan.chunk, target)
        self.plan = plan
        self.pairs = {tv: _pair(cascade, tv, target) for tv in cascade.operands}
        arrays, for_rows = of_a_chunk(cascade, target), of_a_row(cascade)
        paired = {before_widening(factor_of(x)) for x in cascade.folds if self.pairs.get(x, 1) > 1}
        terms = self._bare_terms()
        for total, operands in cascade.operands.items():
            for tv in operands:
                self._cache(tv, total)
        for tv in arrays:
            if tv in cascade.scores:
                self._scores(tv)
            else:
                self._pointwise(tv, 2 if tv in paired else 1)
        for tv in cascade.folds:
            self._fold(tv)
        if factor := self._go_online(cascade.followers):
            loops = _Loops(factor.axes, plan)
            self._anchor(factor, loops.outer, loops.tile())
        is_staging = plan.tiles > 1 and IN_CHUNK in self.positions.values()
        for position in [IN_CHUNK] * is_staging + [IN_TILE] if terms else ():
            self._gate(self._live(terms, position), position)
        for tv in for_rows:
            loops = _Loops(tv.axes, plan)
            self._anchor(tv, [loops.blocks], [loops.tiles, loops.vectors, on(LANES, loops.lanes)])
        for tv in cascade.results:
            self._result(tv)

    def _cache(self, leaf: TensorView, total: TensorView) -> None:
        plan, pair, is_first = self.plan, self.pairs[total], total in self.cascade.scores
        if has_keys(leaf) and not _is_staged(leaf, plan, pair):
            return
        source = before_widening(leaf) if pair > 1 else leaf
        tv = cached(source, total)
        loops, length = _Loops(tv.axes, plan), total.root[X].extent.arg
        slab = _slab(length, plan, pair) if is_first else length
        slabs, x = parts(loops.x, slab)
        if not has_keys(leaf):
            x, pairs = parts(x, pair)
            x, columns = parts(x, min(TURNED, slab // pair))
            own = [loops.vectors, x, on(UNROLL, columns), on(LANES, loops.lanes)]
            own.append(on(UNROLL, pairs))
            if plan.repacks:
                self._anchor(tv, [*loops.outer, slabs], own)
            else:
                self._anchor(tv, [loops.blocks], [loops.tiles, slabs, *own])
            return
        x, lanes = parts(x, min(plan.lanes * (pair if is_first else 1), next_power_of_two(slab)))
        if not is_first:
            keys, pairs = parts(loops.keys, pair)
            own = [keys, slabs, x, on(LANES, lanes), on(UNROLL, pairs)]
            self._anchor(tv, loops.outer[:IN_CHUNK], own)
            return
        groups, keys = parts(loops.keys, plan.keys)
        if slab < length:
            self._anchor(tv, [*loops.outer, slabs, groups], [keys, x, on(LANES, lanes)])
        else:
            self._anchor(tv, loops.outer[:IN_CHUNK], [slabs, groups, keys, x, on(LANES, lanes)])

    def _scores(self, tv: TensorView) -> None:
        loops, pair = _Loops(tv.root, self.plan), self.pairs[tv]
        slabs, x = parts(loops.x, _slab(loops.x.extent.arg, self.plan, pair))
        groups, keys = parts(loops.keys, self.plan.keys)
        x, *pairs = parts(x, pair) if pair > 1 else [x]
        self._anchor(tv, loops.outer, [slabs, groups, x, on(UNROLL, keys), *loops.tile(*pairs)])
        self._in_stages(tv, *stages_of(tv, [UNROLL]))

    def _pointwise(self, tv: TensorView, pair: int) -> None:
        loops = _Loops(tv.axes, self.plan)
        if pair > 1:
            keys, pairs = parts(loops.keys, pair)
            self._anchor(tv, loops.outer, [keys, *loops.tile(), on(UNROLL, pairs)])
        else:
            is_scores = not self.cascade.leader or tv is factor_of(self.cascade.leader)
            keys, turned = parts(loops.keys, self.plan.turned if is_scores else 1)
            self._anchor(tv, loops.outer, [keys, on(UNROLL, turned), *loops.tile()])

    def _fold(self, tv: TensorView) -> None:
        loops, pair = _Loops(tv.root, self.plan), self.pairs.get(tv, 1)
        groups, columns = parts(loops.x, self.plan.columns)
        keys, *pairs = parts(loops.keys, pair) if pair > 1 else [loops.keys]
        own = [groups, keys, on(UNROLL, columns), *loops.tile(*pairs)]
        self._anchor(tv, [loops.blocks], [loops.chunks, loops.tiles, *own])
        self._in_stages(tv, *stages_of(tv, [UNROLL]))

    def _gate(self, live: TensorView, position: int) -> None:
        loops = _Loops(live.axes, self.plan)
        keys, lanes = parts(loops.keys, math.gcd(self.plan.chunk, self.plan.lanes))
        own = [*loops.outer, loops.vectors, loops.lanes, keys, on(LANES, lanes)]
        self._anchor(live, own[:position], own[position:], is_array=False)

    def _result(self, tv: TensorView) -> None:
        assert tv.definition and tv.layout
        loops = _Loops(axes_of_result(tv), self.plan)
        own = [loops.x, loops.vectors, on(LANES, loops.lanes)]
        last = next((x for x in reversed(tv.allocation) if x.extent is not ONE), None)
        if last and loops.x in (last, *(last.definition.inputs[1:] if last.definition else ())):
            width = next_power_of_two(loops.x.extent.arg)
            x, lanes = parts(loops.x, min(self.plan.lanes, width))
            rows, turned = parts(loops.lanes, math.gcd(TURNED, self.plan.lanes))
            own = [loops.vectors, rows, x, on(UNROLL, turned), on(LANES, lanes)]
        self._anchor(tv, [], [loops.blocks, loops.tiles, *own], is_array=False)
