"""apply: from parameters to a scheduled kernel, by the same primitives as a manual schedule.

In each nest the first output is tiled, and the others follow it. One sweep then carries the loops
back to the inputs, and gives each reduction its own on the way. Nothing is chosen here. What only
the scheduled kernel can show, such as a result that is computed too often, makes a `Cut`.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from fuser.errors import ScheduleError
from fuser.idmodel import IdModel, ValGraph, build_graph
from fuser.idmodel.promotion import promote_along_edge
from fuser.ir import (
    BLOCK,
    GRID,
    TILE,
    Fusion,
    IterDomain,
    ParallelType,
    Reduce,
    Resize,
    TensorView,
    ancestors,
    history,
    is_state,
    lineage,
    producers,
)
from fuser.scheduler.caches import cache_inputs
from fuser.scheduler.checks import check_arrays, check_copies, check_scans, check_tile, check_warps
from fuser.scheduler.heuristics.analysis import CHEAP, Cut, Facts, NestFacts
from fuser.scheduler.heuristics.axes import volume
from fuser.scheduler.heuristics.nests import holds_row_results, rows_in_a_chunk
from fuser.scheduler.heuristics.reductions import ACROSS, leaves_free
from fuser.scheduler.inline import MaxPosCalculator, inline_most
from fuser.scheduler.loop_domain import LoopDomainScheduler
from fuser.scheduler.nests.products import stages_of, tile_operand, tile_product
from fuser.scheduler.nests.tiles import turn_tile
from fuser.scheduler.params import NestParams, Params, ProductPlan, ReductionPlan, Tiling
from fuser.scheduler.propagate import MAX_COPIES, outer_and_tile, propagate_to_inputs
from fuser.symbolic import ONE
from fuser.target import Target
from fuser.transforms.algebra.automatic import BYTES
from fuser.transforms.contractions import Role
from fuser.transforms.rfactor import in_stages

MAX_RECOMPUTED = 16  # terms of a reduction for each use of its result, if it is not shared


@dataclass(frozen=True, eq=False)
class ScheduledKernel:
    """A fusion whose tensors have their loops and are inlined, with its ID graphs."""

    model: IdModel
    params: Params | None = None  # None under a manual schedule


@dataclass(frozen=True)
class _Nest:
    """`NestParams`, with tensors in place of numbers."""

    facts: NestFacts
    followers: list[TensorView]
    column_sums: list[TensorView]
    staged: list[TensorView]
    plans: dict[TensorView, ReductionPlan]
    turned: Tiling | None
    products: dict[TensorView, ProductPlan]


def apply(facts: Facts, params: Params, target: Target) -> ScheduledKernel | Cut:
    """Schedule and inline the fusion of `facts` in place, as one kernel."""
    fusion = facts.fusion
    numbers = [x for nest in params.nests for x in (nest.nest, *nest.followers)]
    if sorted(numbers) != list(range(len(facts.nests))):
        raise ScheduleError(
            f"the parameters name the nests {numbers}, but this kernel has {len(facts.nests)}: "
            "name each once, by itself or as a follower"
        )
    nests = [_resolved(nest, facts) for nest in params.nests]
    for nest, own in zip(nests, params.nests):
        reference = nest.facts.outputs[0]
        axes = [x for x in reference.loop if not x.is_broadcast]
        reference.loop = own.tiling.applied(axes, params.block)
        check_tile(reference, target)
        _follow(fusion, nest, axes, facts.graph)

    staged = {tv for nest in nests for tv in nest.staged}
    column_sums = {tv for nest in nests for tv in nest.column_sums}
    # Column sums meet the rows' own passes only where both read one cache of an input.
    products = {tv: plan for nest in nests for tv, plan in nest.products.items()}
    operands = {facts.tvs[x.tensor]: x for plan in products.values() for x in plan.caches}
    caches = cache_inputs(fusion, fusion.tvs if column_sums else staged.union(operands))
    sweep = _Sweep(facts, nests, params, target, caches)
    groups = [nest.facts.outputs + nest.followers for nest in nests]
    ahead = {caches.get(tv, tv) for tv, x in operands.items() if not x.position}  # of all products
    shared = staged | column_sums | ahead
    propagate_to_inputs(fusion, groups, refine=sweep.refine, shared=shared, products=products)
    if sweep.cut:
        return sweep.cut
    calc = MaxPosCalculator(fusion)
    for reference, *others in groups:
        for tv in others:
            calc.share_outer_loops(tv, reference)
    inline_most(calc)
    checks = check_scans, partial(check_arrays, planned=sweep.planned), check_warps
    cuts = (check(calc.model, sweep.originals, target) for check in checks)
    return next(filter(None, cuts), ScheduledKernel(calc.model, params))


def _resolved(params: NestParams, facts: Facts) -> _Nest:
    leader, others = facts.nests[params.nest], [facts.nests[x] for x in params.followers]
    rows = [x for x in others if holds_row_results(x, leader, facts.graph)]
    columns = [x for x in others if not any(x is y for y in rows)]
    joint = facts.joined(leader, *rows)
    if not all(rows_in_a_chunk(x, joint, facts.graph) for x in columns):
        raise ScheduleError(
            f"the nests {params.followers} cannot all follow nest {params.nest}: a follower holds "
            "results for its rows, or partial sums of its columns"
        )
    tvs, reductions = dict(enumerate(facts.tvs)), dict(enumerate(facts.reductions))
    plans = {reductions.get(x.reduction): x for x in params.reductions}
    staged = [tvs.get(x) for x in params.staged]
    products = {reductions.get(x.reduction): x for x in params.products}
    cached = [tvs.get(x.tensor) for plan in params.products for x in plan.caches]
    is_planned = Counter([*plans, *products]) == Counter(list(joint.reductions))
    if not (is_planned and {*staged, *cached} <= set(joint.tvs)):
        own = [at for at, x in reductions.items() if x in joint.reductions]
        raise ScheduleError(
            f"nest {params.nest} needs a plan for each of the reductions {own}, and can stage only "
            "its own tensors: start from the parameters of this very kernel"
        )
    if refused := [x for tv, x in products.items() if tv not in facts.contractions]:
        raise ScheduleError(
            f"reduction {refused[0].reduction} is no contraction, so it cannot follow a "
            "ProductPlan: give it a ReductionPlan"
        )
    return _Nest(
        joint,
        [tv for x in others for tv in x.outputs],
        [tv for x in columns for tv in x.reductions],
        [tv for tv in staged if tv],
        {tv: plans[tv] for tv in joint.reductions if tv in plans},
        params.turned,
        {tv: products[tv] for tv in joint.reductions if tv in products},
    )


def _follow(fusion: Fusion, nest: _Nest, axes: list[IterDomain], graph: ValGraph) -> None:
    """Give a nest's other outputs the loops that its first has made of `axes`."""
    reference, *others = nest.facts.outputs
    by_group = {graph.group(x): x for x in axes}
    for tv in others:
        # In the whole fusion's graph, a part of one axis may be mapped to another axis.
        pairs = [(by_group[graph.group(x)], x) for x in tv.loop if not x.is_broadcast]
        # A replay drops an axis that was sliced to one element, and the sweep needs its slice.
        units = [x for x in tv.loop if x.extent is ONE and isinstance(x.definition, Resize)]
        own = build_graph((reference, tv), pairs)
        LoopDomainScheduler(reference, own, equal_extents=True).replay(tv)
        tv.loop = [*tv.loop, *units]
    if nest.followers:
        exact = IdModel(fusion, allow_self_mapping=True).exact
        scheduler = LoopDomainScheduler(reference, exact, equal_extents=True)
        for tv in nest.followers:
            scheduler.update(tv)
    # These loops may be mapped only through a producer, of which the sweep will make two copies.
    for tv in others + nest.followers:
        for x, model in zip(tv.loop, reference.loop):
            if not any(y.is_broadcast for y in lineage([x], tv.logical)):  # or else it is narrower
                tv.equal_pairs.append((x, model))


class _Sweep:
    """What happens to each copy that the sweep makes, before it goes on to the producers."""

    def __init__(
        self,
        facts: Facts,
        nests: list[_Nest],
        params: Params,
        target: Target,
        caches: Mapping[TensorView, TensorView],
    ) -> None:
        self.facts, self.sizes, self.nests = facts, facts.fusion.sizes, nests
        self.block, self.target, self.room = params.block, target, target.shared_bytes
        self.inputs = {cache: tv for tv, cache in caches.items()}
        self.planned: dict[TensorView, int] = {}  # the arrays of ProductPlans, and their nests
        # For each copy in a product's own loops, that one's plan and the roles of those loops.
        self.inside: dict[TensorView, tuple[ProductPlan, list[Role | None]]] = {}
        self.originals: dict[TensorView, TensorView] = {}
        self.copies: Counter[TensorView] = Counter()
        self.orders: dict[TensorView, Hashable] = {}  # in which each reduction takes its terms
        self.promoted: dict[IterDomain, IterDomain] = {}
        for follower in (tv for nest in nests for tv in nest.followers):
            promote_along_edge(follower, None, self.promoted)
        self.cut: Cut | None = None

    def refine(
        self, original: TensorView, copy: TensorView, reader: TensorView, number: int
    ) -> TensorView | None:
        """None ends the sweep, whose copies might otherwise grow exponentially."""
        nest, stages = self.nests[number], list[TensorView]()
        self.originals[copy] = original
        if reader in self.inside:
            self._under_product(original, copy, reader, number)
        promote_along_edge(copy, reader, self.promoted)
        if self.inputs.get(original, original) in nest.staged and nest.turned:
            self.room -= turn_tile(copy, nest.turned, self.block, self.room)
        if original in nest.column_sums:
            _reduce_in_loop(copy, nest.facts.outputs[0], self.promoted)
            stages = in_stages(copy, _by_kind(copy, [[ParallelType.serial], ACROSS[:1]]))
        elif reason := self._too_often(original, copy, nest.facts):
            self.cut = Cut({original: reason})
            return None
        elif plan := nest.plans.get(original) or nest.products.get(original):
            if isinstance(plan, ProductPlan):
                stages, order = self._place_product(original, copy, plan)
                self.planned |= dict.fromkeys([copy, *stages], number)
            else:
                stages, order = self._place_reduction(copy, plan)
            assert isinstance(original.definition, Reduce)
            is_same = self.orders.setdefault(original, order) == order
            if original.definition.depends_on_order and not is_same:
                self.cut = Cut({original: "its readers would add it up in different orders"})
                return None
        self.originals.update(dict.fromkeys(stages, original))
        for stage, later in reversed(list(itertools.pairwise([*stages, copy]))):
            promote_along_edge(stage, later, self.promoted)
        return stages[0] if stages else copy

    def _under_product(
        self, original: TensorView, copy: TensorView, reader: TensorView, number: int
    ) -> None:
        plan, loops = self.inside[reader]
        wanted = self.inputs.get(original, original)
        cache = next((x for x in plan.caches if self.facts.tvs[x.tensor] is wanted), None)
        if isinstance(copy.definition, Reduce):
            return
        if cache:
            tile_operand(copy, loops, cache, self.block)
            check_copies(copy, self.target)
            self.planned[copy], copy.is_array = number, not self.target.simt
        else:
            self.inside[copy] = plan, loops

    def _place_product(
        self, original: TensorView, tv: TensorView, plan: ProductPlan
    ) -> tuple[list[TensorView], Hashable]:
        """As `_place_reduction`, but all the loops within a block are new."""
        loops = tile_product(tv, self.facts.contractions[original].roles, plan, self.block)
        check_tile(tv, self.target)
        stages = in_stages(tv, stages_of(tv, plan.first))
        tv.is_array = not self.target.simt  # its readers' lanes may go across its own
        self.inside[stages[0] if stages else tv] = plan, loops
        return stages, (plan.tiling, plan.first)

    def _too_often(self, original: TensorView, copy: TensorView, nest: NestFacts) -> str | None:
        if reduction := nest.reductions.get(original):
            times = self._recomputations(copy)
            terms = times * volume(reduction.reduced)  # that are added for each result
            affordable = max(self.target.negligible_work, nest.work * volume(nest.axes) // CHEAP)
            if times > 1 and terms > MAX_RECOMPUTED and terms * volume(reduction.kept) > affordable:
                return f"its readers would compute it {times} times"
            self.copies[original] += 1
            if self.copies[original] > MAX_COPIES:
                return f"it is read in over {MAX_COPIES} ways"
        elif nest.has_dots and _quantizes(original):
            # A dot product's term is so cheap that making its bytes again would be all the work.
            times = self._recomputations(copy)
            size = math.prod(map(self.sizes.typical, original.shape))
            if times > MAX_RECOMPUTED and times * size > self.target.negligible_work * CHEAP:
                return f"its readers would compute it {times} times"
        return None

    def _recomputations(self, tv: TensorView) -> int:
        """How many times its consumer's loops, once promoted, would compute each element."""
        kept = [x for x in tv.loop if not x.is_reduction]
        outer, _ = outer_and_tile(kept, self.promoted)
        around = (x for x in kept if x in outer or x.parallel in GRID)
        merged = (x for t in history(kept) if not t.outputs[0].is_broadcast for x in t.inputs)
        lacked = {x for x in (*around, *merged) if x.is_broadcast}
        lacked.update(x for x in tv.ids if x.stands_for and not x.is_broadcast)
        return math.prod(self.sizes.typical(self.promoted.get(x, x).extent) for x in lacked)

    def _place_reduction(
        self, tv: TensorView, plan: ReductionPlan
    ) -> tuple[list[TensorView], Hashable]:
        """Add the reduction's own loops. Returns the stages that rfactor makes, and its order.

        Each kind of loop gets a stage, so that a stage only ever adds in one way:

            [i, r serial, r threads, r lanes]   each lane sums over the serial loop,
            [i, r threads, r lanes]             then each thread over its lanes,
            [i, r threads]                      then the block over its threads
        """
        outer, tile = outer_and_tile([x for x in tv.loop if not x.is_reduction], self.promoted)
        placed, column = [x for x in tv.logical if x.is_reduction], list[IterDomain]()
        tiling = plan.together
        own = {x.parallel for x in tiling.loops} if tiling else set()
        is_across = not own.isdisjoint(ACROSS)
        # A product may have its columns on threads y, between the threads x and z that add.
        is_between = own.intersection(BLOCK) == {ParallelType.block_x, ParallelType.block_z}
        is_between &= all(x.parallel is not ParallelType.block_z for x in outer + tile)
        is_free = leaves_free(outer + tile, is_across)
        tiling = tiling if is_free or (is_between and leaves_free(outer + tile, False)) else None
        if not tiling and plan.into_array and outer and outer[-1].parallel is ParallelType.serial:
            column.append(outer.pop())
        if tiling := tiling or plan.alone:
            placed = tiling.applied(placed, self.block)
        tile = [x for x in placed if x.parallel in TILE] + tile
        tile.sort(key=lambda x: x.parallel is ParallelType.vectorize)
        tv.loop = [*outer, *(x for x in placed if x.parallel not in TILE), *column, *tile]
        check_tile(tv, self.target)
        kinds: list[Collection[ParallelType]] = [
            plan.first,
            [ParallelType.serial],
            TILE,
            ACROSS[:1],
        ]
        kinds = [] if column or is_state(tv) else kinds  # lowering makes a state's stages
        stages = in_stages(tv, _by_kind(tv, kinds))
        return stages, (tiling, len(stages), plan.first)


def _by_kind(tv: TensorView, kinds: Iterable[Collection[ParallelType]]) -> list[list[IterDomain]]:
    return [[x for x in tv.loop if x.parallel in kind] for kind in kinds]


def _reduce_in_loop(
    tv: TensorView, reference: TensorView, promoted: dict[IterDomain, IterDomain]
) -> None:
    """Put the loops of a column sum where it has placeholders for those over a block's rows."""
    (reduced,), kept = ([x for x in tv.loop if x.is_reduction is which] for which in (True, False))
    chunk = division.outputs[-1] if (division := reference.loop[0].definition) else None
    own = {chunk: reduced} if chunk and chunk.extent is reduced.extent else {}
    for step in history(reference.loop):
        if all(x in own for x in step.inputs):
            own.update(zip(step.outputs, step.replay([own.pop(x) for x in step.inputs]).outputs))
    places = {x: promoted[x] for x in kept if x.is_broadcast and promoted.get(x) in own}
    if not own or len(places) < len(own):
        raise ScheduleError(
            f"{tv.name} adds chunks of {reduced.extent} rows, so the first loop of {reference} "
            "must go over those: keep that split, or give the column sums a nest of their own"
        )
    for x in places.values():
        own[x].parallel = x.parallel
    tv.loop = [own[places[x]] if x in places else x for x in kept]


def _quantizes(tv: TensorView) -> bool:
    is_narrowed = tv.dtype in BYTES and any(x.dtype.bits > 8 for x in producers(tv))
    return is_narrowed and any(x.dtype.is_float for x in ancestors([tv]))
