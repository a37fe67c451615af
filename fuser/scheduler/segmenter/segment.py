"""The segmenter: which tensors go through memory, and which share a kernel.

A tensor that is *cut* is stored by one kernel, and read by later ones as an input. `cuts.py` makes
the cuts that are plain from the graph's shape, which bounds the depth of the parts between them,
and `large_parts.py` bounds their breadth. Each part is then scheduled, or else cut again for the
reason that turns up. So every valid fusion runs, and the time taken is near linear in the graph. A
delegated operation is cut off on both sides, and becomes a library call between the kernels.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fuser.errors import InternalError, ScheduleError
from fuser.ir import (
    Delegated,
    Fusion,
    Layout,
    TensorView,
    is_state,
    producers,
)
from fuser.scheduler.automatic import ScheduledKernel, apply
from fuser.scheduler.heuristics.analysis import Cut, analyze
from fuser.scheduler.heuristics.choice import choose
from fuser.scheduler.heuristics.size_classes import choose_size_classes
from fuser.scheduler.params import Params
from fuser.scheduler.segmenter.cascades import (
    cascade_params,
    divide_cascade,
    fuse_cascades,
    isolate_cascade,
    schedule_cascade,
)
from fuser.scheduler.segmenter.cuts import choose_cuts
from fuser.scheduler.segmenter.delegation import LibraryCall, plan_calls
from fuser.scheduler.segmenter.large_parts import divide_large_part
from fuser.scheduler.segmenter.limits import LIMITS, Limits
from fuser.scheduler.segmenter.orientations import separate_orientations
from fuser.scheduler.segmenter.partials import divide_long_reductions, narrow_accumulators
from fuser.scheduler.segmenter.parts import (
    Part,
    boundaries,
    extract,
    find_tables,
    shared_sums,
    split_at,
)
from fuser.scheduler.segmenter.scans import divide_scans, isolate_scans
from fuser.scheduler.segmenter.states import save_passes, without_states
from fuser.stages import report
from fuser.target import Target
from fuser.transforms.algebra.automatic import use_integer_sums
from fuser.transforms.contractions import find_contraction, mark_products, share_operands
from fuser.transforms.exponentials import narrow_exponentials, narrow_softmaxes
from fuser.transforms.online.cascades import find_cascades

Step = ScheduledKernel | LibraryCall

_SHARED = "several kernels need it, and might add it up in different orders"


@dataclass
class Segments:
    steps: list[Step] = field(default_factory=list)  # in launch order
    parts: list[Fusion] = field(default_factory=list)  # of each kernel, unscheduled
    cuts: dict[str, str] = field(default_factory=dict)  # the reason for each, by name
    temporaries: list[TensorView] = field(default_factory=list)  # the cuts that are not outputs
    rewrites: list[str] = field(default_factory=list)  # what the algebra did, and what is online

    @property
    def kernels(self) -> list[ScheduledKernel]:
        return [step for step in self.steps if isinstance(step, ScheduledKernel)]


def partition(
    fusion: Fusion,
    target: Target,
    algebra: bool = True,
    params: Sequence[Params | None] = (),
    limits: Limits = LIMITS,
) -> Segments:
    """Cut `fusion` into kernels and schedule them. Tensors in memory are known by their names.

    `params` replace those that are chosen for each kernel in turn. The cuts stay as they are.
    """
    segments = Segments()
    choose_size_classes(fusion, target)
    if algebra:
        segments.rewrites = use_integer_sums(fusion, target.vector_bytes if target.simt else None)
    narrow_exponentials(fusion)
    mark_products(fusion)
    share_operands(fusion)
    if algebra:
        segments.rewrites += fuse_cascades(fusion, target)
    if target.simt:
        narrow_softmaxes(fusion)
    report("algebra", fusion)
    calls = plan_calls(fusion)
    segmenter = _Segmenter(fusion, target, segments, params, limits, algebra)
    gathered = {view.source for view in segmenter.tables.values()}
    pending = segmenter.cut(fusion, choose_cuts(fusion, gathered, target, limits))[::-1]
    while pending:
        part = pending.pop()
        if isinstance(part, TensorView):
            segments.steps.append(calls[part])
        else:
            pending += reversed(segmenter.schedule_or_divide(part))
    if (count := len(segments.kernels)) < len(params) and any(params[count:]):
        raise ScheduleError(
            f"there are parameters for {len(params)} kernels, but this fusion takes {count}: give "
            "one set or None for each"
        )
    return segments


class _Segmenter:
    """Fills in `segments`. Its methods return the parts that are left to do, in launch order."""

    def __init__(
        self,
        fusion: Fusion,
        target: Target,
        segments: Segments,
        params: Sequence[Params | None],
        limits: Limits,
        algebra: bool,
    ) -> None:
        self._given, self.limits, self.algebra = iter(params), limits, algebra
        self.target, self.segments, self.tables = target, segments, find_tables(fusion)
        self._in_memory = {tv.name for tv in fusion.outputs}
        self._writers: dict[str, ScheduledKernel] = {}

    def schedule_or_divide(self, part: Fusion) -> list[Part]:
        if len(pieces := divide_large_part(part, self.limits)) > 1:
            return self._in_pieces(part, pieces)
        if declined := isolate_cascade(part) or isolate_scans(part, self.target):
            return self._as_declined(part, declined)
        if not find_cascades(part.outputs):  # whose normal form has told its axes apart
            part = separate_orientations(part)
        if cuts := self._rewrite_reductions(part):
            return self.cut(part, cuts)
        kernel = schedule(report("part", part), self.target)
        if isinstance(kernel, Cut):
            report("decline", _by_name(kernel.reasons), _explain_cuts)
            return self._as_declined(part, kernel)
        if (given := next(self._given, None)) and given != kernel.params:
            kernel = schedule_from(given, part, self.target)
        self.segments.steps.append(kernel)
        self.segments.parts.append(part)
        self._writers |= {tv.name: kernel for tv in part.outputs}
        report("schedule", kernel.model.fusion, context=kernel)
        return []

    def _rewrite_reductions(self, part: Fusion) -> dict[TensorView, str]:
        """Returns the partial results of those that are divided among blocks."""
        if find_cascades(part.outputs):
            return divide_cascade(part, self.target)
        if self.algebra:
            self.segments.rewrites += save_passes(part, self.target, self.limits)
        if self.target.simt:
            narrow_accumulators(part)
        return divide_long_reductions(part, self.target) or divide_scans(part, self.target)

    def cut(self, whole: Fusion, cuts: dict[TensorView, str]) -> list[Part]:
        cuts = without_states(whole, cuts)
        parts = split_at(whole, cuts, self._writers)
        stored = {tv for outputs in parts for tv in outputs}
        for tv, at in reversed(shared_sums(parts, cuts).items()):
            if tv in parts[at] or tv not in stored:
                parts[at] = list(dict.fromkeys([tv, *parts[at]]))  # ahead of its readers there
                cuts = cuts | {tv: _SHARED}
        self._store(whole, cuts)
        return [
            x[0] if isinstance(x[0].definition, Delegated) else extract(whole, x, y, self.tables)
            for x, y in zip(parts, boundaries(whole, parts, cuts))
        ]

    def _in_pieces(self, part: Fusion, pieces: list[list[TensorView]]) -> list[Part]:
        ends = itertools.chain(*pieces[:-1])
        self._store(part, dict.fromkeys(ends, "its part is too large for a kernel"))
        parts: list[Part] = []
        stored: set[TensorView] = set()
        for outputs in pieces:
            parts.append(extract(part, outputs, stored))
            stored.update(outputs)
        return parts

    def _as_declined(self, part: Fusion, declined: Cut) -> list[Part]:
        """Cut where the scheduler says. If that divides nothing, give those outputs a kernel."""
        named = without_states(part, declined.reasons)
        if not declined.apart and (cuts := _cuts_that_divide(part, named)):
            if len(parts := self.cut(part, cuts)) == 1:  # which would be declined for ever
                raise InternalError(f"a cut divides nothing: {_by_name(cuts)}\n{part}")
            return parts
        self.segments.cuts.update(_by_name(named))
        if not (rest := [tv for tv in part.outputs if tv not in named]):
            raise InternalError(f"one op alone is declined: {_by_name(named)}\n{part}")
        if shared := shared_sums([rest, list(named)], ()):
            return self.cut(part, dict.fromkeys(shared, _SHARED))
        return [extract(part, rest), extract(part, list(named))]

    def _store(self, whole: Fusion, cuts: dict[TensorView, str]) -> None:
        """Record the reasons, and give each new temporary a layout and a name of its own."""
        outputs = set(whole.outputs)
        for tv, reason in cuts.items():
            if tv not in outputs:
                while tv.name in self._in_memory:  # another part has its own copy
                    tv.name += "_again"
                self._in_memory.add(tv.name)
                tv.layout = tv.layout or Layout.dense(tv.shape, range(tv.ndim))
                self.segments.temporaries.append(tv)
            self.segments.cuts[tv.name] = reason
        report("segment", _by_name(cuts), _explain_cuts)


def _cuts_that_divide(part: Fusion, named: dict[TensorView, str]) -> dict[TensorView, str]:
    """A cut at an output that nothing reads changes nothing, so its operands take its place.

    But a contraction's operand is its terms, which are far too many to store, and a member's is a
    state, of which only the members can be stored.
    """
    consumers = part.consumers()
    if any(consumers[tv] for tv in named):
        return named
    return {
        x: f"{tv.name} reads it, and {reason}"
        for tv, reason in named.items()
        for x in producers(tv)
        if x.definition and not is_state(x) and not find_contraction(tv, part.sizes)
    }


def schedule(part: Fusion, target: Target, share_work: bool = True) -> ScheduledKernel | Cut:
    """Analyze, choose and apply. That takes a copy, so that `part` is still there to cut."""
    copy, own = extract(part, part.outputs), {tv.name: tv for tv in part.tvs}
    originals = {tv: own[tv.name] for tv in copy.tvs}
    if chosen := cascade_params(copy, target):
        first = originals[find_cascades(copy.outputs)[0].scores[0]]
        made = schedule_cascade(copy, chosen, target)
        if isinstance(made, ScheduledKernel):
            return made
        return Cut({originals.get(tv, first): reason for tv, reason in made.reasons.items()})
    facts = analyze(copy, target.simt)
    originals.update(zip(copy.outputs, part.outputs))
    params = choose(facts, target, share_work)
    outcome = params if isinstance(params, Cut) else apply(facts, params, target)
    if isinstance(outcome, ScheduledKernel):
        return outcome
    if (
        isinstance(params, Params)
        and share_work
        and any(x.staged or x.followers for x in params.nests)
    ):
        return schedule(part, target, share_work=False)
    return Cut({originals[tv]: reason for tv, reason in outcome.reasons.items()}, outcome.apart)


def schedule_from(params: Params, part: Fusion, target: Target) -> ScheduledKernel:
    copy = extract(part, part.outputs)
    if params.cascade or find_cascades(copy.outputs):
        outcome = schedule_cascade(copy, params, target)
    else:
        outcome = apply(analyze(copy, target.simt), params, target)
    if isinstance(outcome, Cut):
        ((tv, reason),) = outcome.reasons.items()
        raise ScheduleError(
            f"under these parameters {tv.name} would have to be stored, because {reason}: keep "
            f"the axes that it is broadcast or scanned along innermost\n{params}"
        )
    return outcome


def _by_name(reasons: Mapping[TensorView, str]) -> dict[str, str]:
    return {tv.name: reason for tv, reason in reasons.items()}


def explain(segments: Segments) -> str:
    """The kernels with their schedules, the library calls, the rewrites, and why each cut is."""
    lines, numbers = [], itertools.count()
    for step in segments.steps:
        if isinstance(step, LibraryCall):
            lines.append(str(step))
            continue
        number, part = next(numbers), step.model.fusion
        reads = (
            ", ".join({x.name: x for x in part.inputs if isinstance(x, TensorView)}) or "nothing"
        )
        lines.append(f"kernel {number} reads {reads} and writes, by these loops:")
        for tv in part.outputs:
            loops = (f"{x.extent} {x.parallel.name}" for x in tv.loop if not x.is_broadcast)
            lines.append(
                f"  {tv.name} {tv.dtype.name}{list(tv.shape)}: {' x '.join(loops) or 'none'}"
            )
        for tv in part.tvs:
            if reduced := [f"{x.extent} {x.parallel.name}" for x in tv.loop if x.is_reduction]:
                lines.append(f"  {tv.name} reduces {' x '.join(reduced)}")
        lines += (f"  {x}" for x in ["from these parameters:", *f"{step.params}".split("\n")])
    lines += segments.rewrites
    lines += [_explain_cuts(segments.cuts)] if segments.cuts else []
    return "\n".join(lines) or "no kernels: every output is empty"


def _explain_cuts(cuts: Mapping[str, str]) -> str:
    return "\n".join(f"cut at {name}, because {why}" for name, why in cuts.items()) or "no cuts"
