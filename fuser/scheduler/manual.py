"""What a manual schedule needs beyond the primitives: following a reference, and last checks.

The meanings are those of nvFuser's TransformPropagator, parallelizeAllLike and inlineAllAt, so a
tensor's loops are numbered as a script written for nvFuser expects.

A script is written for axes of any size, but operations drop or copy an axis that binding finds to
be 1. The first two functions restore the graph that the script counts on.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import dropwhile

from fuser.errors import ScheduleError
from fuser.idmodel import IdModel, ValGraph
from fuser.ir import (
    BLOCK,
    GRID,
    Copy,
    Fusion,
    IterDomain,
    IterType,
    ParallelType,
    Reduce,
    TensorView,
    ancestors,
    define,
    lineage,
    replace_operand,
)
from fuser.scheduler.caches import cache_fork
from fuser.scheduler.checks import check_tile
from fuser.scheduler.domains import pair_equal_ids
from fuser.scheduler.inline import MaxPosCalculator, inline_at, inline_most
from fuser.scheduler.loop_domain import LoopDomainScheduler
from fuser.scheduler.propagate import propagate_to_inputs
from fuser.symbolic import ONE, Op


def absorb_unit_expansions(fusion: Fusion) -> None:
    """Undo the copy that follows a reduction where a kept axis turned out to be 1.

    A schedule for any size has counted on the operation's result being the reduction itself.
    """
    for expr in fusion.exprs:
        tv, total = expr.output, expr.producers[0] if expr.name == "expand" else None
        if total and isinstance(total.definition, Reduce) and tv.shape == total.shape:
            own = dict(zip(total.axes, tv.axes))
            tv.root = tv.logical = tv.loop = tuple(own.get(x, x) for x in total.root)
            define(replace(total.definition, output=tv))


def keep_unit_reductions(result: TensorView, operand: TensorView, op: Op) -> None:
    """Give back to the reduction of `operand` the loops over axes that turned out to be 1.

    The operation squeezes such axes away, but a schedule for any size has counted on their loops.
    """
    made = [tv for tv in ancestors([result], [operand]) if tv is not operand]
    for tv, reader in zip(made, [*made[1:], result]):
        expr = tv.definition
        if not (isinstance(expr, Copy) and expr.removed and tv.dtype.bits >= 32):
            continue
        (source,) = expr.producers
        if any(source.axes[at].expanded is ONE for at in expr.removed):
            total = reader if isinstance(reader.definition, Reduce) else tv
            root = list(total.root)
            for at in expr.removed:
                root.insert(at, IterDomain(ONE, IterType.reduction))
            total.root = total.logical = total.loop = tuple(root)
            define(Reduce(op.name.lower(), total, (source,), op))


def transform_like(fusion: Fusion, reference: TensorView, tvs: Collection[TensorView]) -> None:
    """Split, merge and order the loops of `tvs` as those of `reference`, as far as they map.

    Parallel types stay as they were. A tensor gets a placeholder for a loop that it lacks only
    where that lines its later loops up with a consumer's.
    """
    scheduler = LoopDomainScheduler(reference, _graph(fusion))
    depths = {reference: set(range(len(reference.loop)))}  # which of its loops each tensor has
    for tv, consumers in reversed(fusion.consumers().items()):
        if tv is reference or tv not in tvs or tv.shares_loops:
            continue
        types = {x: x.parallel for x in tv.ids}
        units = [x for x in tv.loop if x.is_broadcast and not _is_placeholder(x)]
        if not _follow(scheduler, tv):
            continue
        wanted = {depth for x in consumers for depth in depths.get(x, ())}
        kept: dict[int, IterDomain] = {}
        for depth, x in reversed(list(enumerate(tv.loop))):
            x.parallel = types.get(x, ParallelType.serial)
            if not _is_placeholder(x) or (kept and depth in wanted):
                kept[depth] = x
        loop = [*kept.values()][::-1]
        # The tensor's own broadcasts stay, like its other axes that the reference lacks.
        used = set(lineage(loop))
        if any(not used.isdisjoint(lineage([x])) for x in units if x not in used):
            units = [x for x in tv.logical if x.is_broadcast]
        rest = [x for x in units if x not in used]
        tv.loop, depths[tv] = loop + rest, set(kept)


def _follow(scheduler: LoopDomainScheduler, tv: TensorView) -> bool:
    """Extend the loops of `tv`, or failing that start them afresh. False if neither works."""
    before = tv.loop
    for start, partly in ((before, False), (tv.logical, False), (tv.logical, True)):
        tv.loop = start
        try:
            scheduler.update(tv, partly=partly)
        except ScheduleError:
            continue
        # Reduction loops that went another way than the reference's are left over, unmatched.
        if start is not before or before == tv.logical or len(tv.loop) <= len(scheduler.groups):
            return True
    tv.loop = before
    return False


def _is_placeholder(x: IterDomain) -> bool:
    return x.is_broadcast and all(y.stands_for or y.definition for y in lineage([x]))


def parallelize_like(
    fusion: Fusion,
    reference: TensorView,
    position: int,
    tvs: Collection[TensorView],
    types: Collection[ParallelType],
) -> None:
    """Pass on those of `types` that the first `position` loops of `reference` have."""
    graph = _graph(fusion)
    outer = _outer_loops(reference, position)
    models = {graph.group(x): x.parallel for x in outer if x.parallel in types}
    known = set(map(graph.group, reference.loop))
    for tv in tvs:
        if tv is not reference and tv.definition:
            for x in tv.loop:
                x.parallel = models.get(graph.group(x), x.parallel)
            if not known.issuperset(map(graph.group, _inside_vector(tv))):
                _move_vector_inward(tv)


def propagate(fusion: Fusion) -> None:
    """`propagate_to_inputs`, after which a tensor that is read in one way is still itself."""
    if any(x.definition is None and x not in tv.root for tv in fusion.tvs for x in tv.logical):
        return  # only the sizes tell how `tv` moves elements, and the call is made again with those
    made = propagate_to_inputs(fusion)
    consumers = fusion.consumers()
    for tv, copies in made.items():  # consumers first
        for copy in copies:
            copy.memory, copy.allocation_domain = tv.memory, tv.allocation_domain
        if len(copies) == 1 and tv not in fusion.outputs:
            vars(tv).update(vars(copies[0]), name=tv.name)
            assert tv.definition
            tv.definition.output = tv
            for reader in consumers[copies[0]]:  # an adopted one shares its definition
                replace_operand(reader, copies[0], tv)
    for tv in fusion.tvs:  # a summed axis comes last, which may be inside the output's vector
        if tv not in fusion.outputs and any(
            x.parallel not in GRID + BLOCK for x in _inside_vector(tv)
        ):
            _move_vector_inward(tv)


def _inside_vector(tv: TensorView) -> list[IterDomain]:
    """The loops that follow a vectorised one, if that can still move."""
    loops = [x for x in tv.loop[max(tv.position, tv.max_producer_pos) :] if x.extent is not ONE]
    return [*dropwhile(lambda x: x.parallel is not ParallelType.vectorize, loops)][1:]


def _move_vector_inward(tv: TensorView) -> None:
    fixed = max(tv.position, tv.max_producer_pos)
    free = sorted(tv.loop[fixed:], key=lambda x: x.parallel is ParallelType.vectorize)
    tv.loop = [*tv.loop[:fixed], *free]


def calculator(fusion: Fusion) -> MaxPosCalculator:
    """One that knows all the loops that are equal, by whatever calls they were made."""
    pair_equal_ids(fusion)
    return MaxPosCalculator(fusion)


def inline_like(
    fusion: Fusion,
    reference: TensorView,
    position: int,
    tvs: Sequence[TensorView],
    best_effort: bool,
) -> None:
    """Inline each of `tvs` in those of the first `position` loops of `reference` that it has."""
    calc = calculator(fusion)
    graph = _graph(fusion)
    outer = {graph.group(x) for x in _outer_loops(reference, position)}
    for tv in reversed(calc.consumers):
        depth = 0
        for at, x in enumerate(tv.loop if tv in tvs else ()):
            if x.is_reduction or not (x.is_broadcast or graph.group(x) in outer):
                break
            depth = depth if x.is_broadcast else at + 1
        inline_at(calc, [tv], depth, best_effort)


def _graph(fusion: Fusion) -> ValGraph:
    return IdModel(fusion, allow_self_mapping=True).broadcast


def _outer_loops(tv: TensorView, position: int) -> Sequence[IterDomain]:
    count = len(tv.loop)
    if not -count - 1 <= position <= count:
        raise ScheduleError(
            f"{tv} has no position {position}: use one from 0 to {count}, or -1 for all its loops"
        )
    return tv.loop[: position % (count + 1)]


def finish(fusion: Fusion) -> None:
    """Check a manual schedule's tiles, and add what it leaves unsaid."""
    for tv in fusion.tvs:
        if tv.definition:
            # Blocks and threads run in no order, so their loops may stand anywhere.
            if {x.parallel in GRID + BLOCK for x in _inside_vector(tv)} == {True}:
                _move_vector_inward(tv)
            check_tile(tv)
    for x in (x for tv in fusion.outputs for x in tv.axes if x.expanded is ONE):
        x.expanded = None  # it only kept an axis of any size from stretching
    reductions = [tv for tv in fusion.outputs if isinstance(tv.definition, Reduce)]
    for tv in reductions:
        cache_fork(fusion, tv)
    calc = calculator(fusion)
    # Blocks share nothing, so this changes no GPU kernel. A CPU runs some as serial loops.
    for tv, consumers in reversed(calc.consumers.items()):
        depth = 0
        for loops in zip(tv.loop, *(x.loop for x in consumers)):
            if loops[0].parallel not in GRID or len({x.parallel for x in loops}) > 1:
                break
            depth += 1
        inline_at(calc, [tv], depth, best_effort=True)
    inline_most(calc, [tv for tv in reductions if len(calc.consumers[tv]) == 1])
