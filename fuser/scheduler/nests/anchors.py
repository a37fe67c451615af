"""What all schedules of a cascade share: the running peak, the skipped chunks, and the sweep.

An *anchor* is a tensor that is given loops of its own, of which the first two are the blocks and
the chunks of keys. The sweep then copies all that lies between two anchors into the loops of its
reader.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser import ir
from fuser.ir import (
    Copy,
    Earlier,
    Following,
    Fusion,
    IterDomain,
    Leading,
    Live,
    ParallelType,
    Pointwise,
    Reduce,
    TensorView,
    Value,
    ancestors,
    clone_tensor,
    copy_of,
    define,
    producers,
    replace_operand,
)
from fuser.scheduler.automatic import ScheduledKernel
from fuser.scheduler.checks import check_arrays, check_copies
from fuser.scheduler.heuristics.analysis import Cut
from fuser.scheduler.inline import MaxPosCalculator, inline_most, inline_regardless
from fuser.scheduler.params import Params
from fuser.scheduler.propagate import propagate_to_inputs
from fuser.symbolic import ONE, DataType, Op, const, var
from fuser.symbolic.combiners import identity
from fuser.target import Target
from fuser.transforms.exponentials import below_peak
from fuser.transforms.online.cascades import (
    Cascade,
    Leaf,
    factor_of,
)
from fuser.transforms.rfactor import in_stages

UNROLL, LANES = ParallelType.unroll, ParallelType.vectorize
IN_BLOCK, IN_CHUNK, IN_TILE = 1, 2, 3  # inline positions


class Anchors:
    """Schedules them, with those that only the loops call for."""

    def __init__(self, cascade: Cascade, chunk: int, target: Target) -> None:
        self.cascade, self.target = cascade, target
        self.positions: dict[TensorView, int | None] = {}  # None is as deep as can be
        self.has_chunks = parts(IterDomain(cascade.keys), chunk)[0].extent is not ONE
        self._raw = next(x for x in cascade.tvs if cascade.scores[0] in producers(x))

    def sweep(self, fusion: Fusion, params: Params) -> ScheduledKernel | Cut:
        fixed, originals = self.positions, dict[TensorView, TensorView]()

        def note(original: TensorView, copy: TensorView, *_: object) -> TensorView:
            originals[copy] = original
            return copy

        propagate_to_inputs(fusion, [[tv] for tv in fixed], refine=note, fixed=fixed)
        calc = MaxPosCalculator(fusion)
        inline_most(calc, [tv for tv in calc.consumers if fixed.get(tv) is None])
        inline_regardless(calc, {tv: at for tv, at in fixed.items() if at})
        inline_regardless(calc, dict.fromkeys(self._from_running_peak(calc), IN_CHUNK))
        cut = check_arrays(calc.model, originals, self.target, planned={})
        return cut or ScheduledKernel(calc.model, params)

    def _from_running_peak(self, calc: MaxPosCalculator) -> list[TensorView]:
        """The copies that must be inside the chunks, though with one row no axis says so."""
        late = {self.cascade.leader}
        for tv in calc.consumers:
            if tv not in self.positions and not late.isdisjoint(producers(tv)):
                late.add(tv)
        inside = {tv for tv, at in self.positions.items() if at is None or at >= IN_CHUNK}
        for tv in reversed(calc.consumers):
            if tv in late and tv not in self.positions and inside.issuperset(calc.consumers[tv]):
                inside.add(tv)
        return [tv for tv in inside if tv not in self.positions]

    def _anchor(
        self, tv: TensorView, shared: list[IterDomain], own: list[IterDomain], is_array: bool = True
    ) -> None:
        tv.loop = [*shared, *(x for x in own if not x.is_broadcast)]
        tv.is_array, self.positions[tv] = is_array, len(shared)
        check_copies(tv, self.target)

    def _in_stages(self, tv: TensorView, *groups: list[IterDomain]) -> list[TensorView]:
        """They end with `tv`, and the others are as deep as can be."""
        stages = in_stages(tv, groups)
        self.positions |= dict.fromkeys(stages)
        return [*stages, tv]

    def _go_online(self, followers: Sequence[TensorView]) -> TensorView | None:
        """Returns the factor by which each chunk corrects `followers`, unless none does."""
        if not (leader := self.cascade.leader):
            return None
        expr = leader.definition
        assert isinstance(expr, Reduce)
        define(Leading(expr.name, leader, expr.operands, expr.op))
        if not self.has_chunks:
            return None
        axes, added = [*leader.axes, IterDomain.broadcast()], (leader.ndim,)
        old, new = (_tensor(f"{leader.name}_{name}", leader, axes) for name in ("earlier", "now"))
        define(Earlier("peak", old, (leader,), added=added))
        define(Copy("peak", new, (leader,), added=added))
        lowest = const(-float(leader.dtype.finfo.max), leader.dtype)
        shift = _new(Pointwise, f"{leader.name}_shift", new, (new, lowest), Op.MAX)
        fall = _new(Pointwise, f"{leader.name}_fall", new, (old, shift), Op.SUB)
        below = below_peak(leader.dtype)
        factor = _new(Pointwise, f"{leader.name}_factor", new, (fall,), Op.EXP, below)
        for tv in followers:
            assert tv.definition
            define(Following(tv.definition.name, tv, (*tv.definition.operands, factor), Op.ADD))
        return factor

    def _bare_terms(self) -> list[tuple[Value, float]]:
        """Copies of the terms that do not read the products, each with its fold's identity.

        Where the leader's terms are -inf, its followers' are 0.
        """
        cascade, twins = self.cascade, dict[TensorView, Value]()
        folds = [tv for tv in cascade.folds if tv not in cascade.followers]
        if not (self.has_chunks and all(tv.dtype.is_float for tv in folds)):
            return []
        leaves = [tv for tv in cascade.tvs if isinstance(tv.definition, Leaf)]
        for tv in ancestors(map(factor_of, folds), {*leaves, *cascade.scores}):
            if tv in leaves or tv in cascade.scores:
                twins[tv] = tv if tv in leaves else var(Live.UNKNOWN, tv.dtype)
            else:
                twins[tv] = clone_tensor(tv, f"{tv.name}_bare", twins)
        ops = [x.op for tv in folds if isinstance(x := tv.definition, Reduce)]
        empty = [identity(x, tv.dtype).arg for x, tv in zip(ops, folds) if isinstance(x, Op)]
        return [] if Op.MUL in ops else [(twins[factor_of(x)], y) for x, y in zip(folds, empty)]

    def _live(self, terms: list[tuple[Value, float]], position: int) -> TensorView:
        """The anchor that skips the trips in which the terms add nothing."""
        raw, (operands, identities) = self._raw, zip(*terms)
        live = _new(Live, f"{raw.name}_live{position}", raw, operands, identities)
        live.dtype = DataType.Bool
        # What reads it gets no value from it, but keeps it in the graph.
        ungated = clone_tensor(raw, f"{raw.name}_ungated{position}")
        define(Pointwise("where", raw, (live, ungated, const(0, raw.dtype)), Op.WHERE))
        return live


def cached(source: TensorView, total: TensorView) -> TensorView:
    """A copy that the product `total` reads in place of `source`."""
    tv = copy_of(source, f"{source.name}_cache")
    for reader in ancestors(producers(total), [source]):
        if reader is not source and source in producers(reader):
            replace_operand(reader, source, tv)
    return tv


def axes_of_result(tv: TensorView) -> list[IterDomain]:
    """The IDs that are its rows, x and keys."""
    assert tv.definition
    (source,) = producers(tv)
    paired = dict(tv.definition.pairs(source))
    return [paired.get(x) or IterDomain.broadcast() for x in source.axes]


def parts(axis: IterDomain, factor: int) -> tuple[IterDomain, ...]:
    return ir.split(axis, factor).outputs


def on(parallel: ParallelType, axis: IterDomain) -> IterDomain:
    axis.parallel = parallel
    return axis


def _tensor(name: str, like: TensorView, axes: Sequence[IterDomain]) -> TensorView:
    return TensorView(name, like.dtype, [x.clone() for x in axes])


def _new(kind: type, name: str, like: TensorView, *fields: object) -> TensorView:
    """A tensor with the axes and the type of `like`, and a definition of that kind."""
    return define(kind(kind.__name__.lower(), _tensor(name, like, like.axes), *fields))
