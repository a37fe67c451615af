"""The automatic scheduler: the same primitives as a manual schedule, in a fixed order."""

from __future__ import annotations

from collections.abc import Hashable

from fuser.idmodel import IdModel, ValGraph
from fuser.ir import Copy, Fusion, IterDomain, Merge, TensorView, define, replace_operand
from fuser.scheduler.axes import describe_axes
from fuser.scheduler.inline import MaxPosCalculator, inline_most
from fuser.scheduler.pointwise import schedule_pointwise
from fuser.scheduler.propagate import propagate_to_inputs
from fuser.scheduler.replay import schedule_like
from fuser.scheduler.reshapes import cancel_reshapes
from fuser.target import Target


def schedule(fusion: Fusion, target: Target) -> MaxPosCalculator:
    """Schedule and inline `fusion` in place, as one kernel. Returns the graphs, for lowering."""
    materialize_outputs(fusion)
    graph = IdModel(fusion, allow_self_mapping=True).exact
    # A reshape's split only tells the axes apart better, so it stays.
    cancel_reshapes(fusion, keep=lambda transform: not isinstance(transform, Merge), graph=graph)
    nests = _group_outputs(fusion, graph)
    described = [describe_axes(fusion, graph, nest[0]) for nest in nests]
    for (reference, *others), axes in zip(nests, described):
        schedule_pointwise(reference, axes, target, fusion.sizes)
        if others:
            schedule_like(fusion, reference, others)
        # What maps these loops now may be two uses of one tensor, which the sweep will part.
        for other in others:
            for x, model in zip(other.loop, reference.loop):
                x.stands_for = (model,)
    if len(nests) < len(fusion.outputs):
        cache_inputs(fusion)
    propagate_to_inputs(fusion, nests, concrete=True)
    calc = MaxPosCalculator(fusion, IdModel(fusion, allow_self_mapping=True, pair_inputs=False))
    inline_most(calc)
    return calc


def materialize_outputs(fusion: Fusion) -> None:
    """Give a real loop to each expanded axis of an output, since all its repeats are stored."""
    for at, tv in enumerate(fusion.outputs):
        if any(x.expanded is not None for x in tv.axes):
            axes = [x.clone() if x.expanded is None else IterDomain(x.size) for x in tv.axes]
            stored = TensorView(tv.name, tv.dtype, axes, axes)
            stored.layout, tv.layout, tv.name = tv.layout, None, f"{tv.name}_value"
            fusion.outputs[at] = define(Copy("set", stored, (tv,)))


def cache_inputs(fusion: Fusion) -> None:
    """Read each shared input through one copy, so that inlining it joins its readers' loops."""
    for tv, readers in fusion.consumers().items():
        if tv.definition is None and len(readers) > 1:
            axes = [x.clone() for x in tv.axes]
            cache = define(Copy("set", TensorView(f"{tv.name}_cache", tv.dtype, axes, axes), (tv,)))
            for reader in readers:
                replace_operand(reader, tv, cache)


def _group_outputs(fusion: Fusion, graph: ValGraph) -> list[list[TensorView]]:
    """Outputs that can share a loop nest: those whose loops map one to one."""
    nests: dict[Hashable, list[TensorView]] = {}
    for tv in fusion.outputs:
        groups = [graph.group(x) for x in tv.loop if not x.is_broadcast]
        distinct = frozenset(groups)
        nests.setdefault(distinct if len(distinct) == len(groups) else tv, []).append(tv)
    return list(nests.values())
