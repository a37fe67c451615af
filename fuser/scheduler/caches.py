"""Caches: copies that let a tensor be loaded, computed and stored by different loops.

A copy costs nothing once it is inlined. `cache_after`, `cache_before` and `cache_fork` are
nvFuser's primitives, and the last two functions are the automatic scheduler's.
"""

from __future__ import annotations

from collections.abc import Collection

from fuser.errors import ScheduleError
from fuser.ir import (
    Copy,
    Fusion,
    Gather,
    IterDomain,
    Scan,
    TensorView,
    check_not_inlined,
    copy_of,
    define,
    history,
    replace_operand,
)
from fuser.scheduler.inline import MaxPosCalculator


def cache_after(fusion: Fusion, tv: TensorView) -> TensorView:
    """A new, unscheduled copy of `tv`, which its consumers read in its place."""
    consumers = fusion.consumers().get(tv, [])
    # A gather picks its source's elements by value, so it goes on reading memory.
    readers = [
        x
        for x in consumers
        if not (isinstance(x.definition, Gather) and x.definition.operands[0] is tv)
    ]
    if not readers:
        raise ScheduleError(
            f"cache_after: no output is computed from a copy of {tv}: add the outputs first, and "
            "cache an output with cache_before"
        )
    check_not_inlined("cache_after", tv)
    cache = define(Copy("set", fusion.tensor(tv.dtype, [x.clone() for x in tv.axes]), (tv,)))
    for reader in readers:
        replace_operand(reader, tv, cache)
    return cache


def cache_before(fusion: Fusion, tv: TensorView) -> TensorView:
    """A new tensor with the definition and loops of `tv`, which becomes a copy of it."""
    if tv.definition is None:
        raise ScheduleError(f"cache_before: {tv} is an input, and is not computed: use cache_after")
    check_not_inlined("cache_before", tv)
    axes, loop = _twin_domains(tv)
    cache = fusion.tensor(tv.dtype, tv.root, tv.logical)
    cache.loop, cache.definition = tv.loop, tv.definition
    cache.definition.output = cache
    tv.root = tv.logical = tuple(axes)
    tv.loop = loop
    define(Copy("set", tv, (cache,)))
    return cache


def cache_fork(fusion: Fusion, tv: TensorView) -> TensorView:
    """A copy of the output `tv`, with the same loops, that is stored in its place."""
    if tv not in fusion.outputs:
        raise ScheduleError(f"cache_fork: {tv} is not an output: use cache_after")
    axes, loop = _twin_domains(tv)
    fork = define(Copy("set", fusion.tensor(tv.dtype, axes), (tv,)))
    fork.loop, fork.layout, tv.layout = loop, tv.layout, None
    fork.allocation_domain, tv.allocation_domain = tv.allocation_domain, None
    for listed in (fusion.outputs, fusion.results):
        listed[:] = [fork if x is tv else x for x in listed]
    fusion.aliases = {fork if x is tv else x: old for x, old in fusion.aliases.items()}
    if tv.position:
        edge = MaxPosCalculator(fusion).edge(tv, fork)
        for own, theirs in zip(tv.loop[: tv.position], fork.loop):
            tv.loop_pairs += edge.match(own, theirs) or [(own, theirs)]
        fork.max_producer_pos = tv.position
    return fork


def _twin_domains(tv: TensorView) -> tuple[list[IterDomain], list[IterDomain]]:
    """New axes like those of `tv`, and its loops over them, if those derive from its axes."""
    twins = {x: x.clone() for x in tv.axes}
    steps = history(tv.loop, tv.logical)
    for x in (*(x for step in steps for x in step.inputs), *tv.loop):
        if x.stands_for and x.definition is None:
            twins[x] = x.stands_for.stand_in(concrete=not x.is_broadcast)
    for step in steps:
        if all(x in twins for x in step.inputs):
            twins.update(zip(step.outputs, step.replay([twins[x] for x in step.inputs]).outputs))
    axes, kept = [twins[x] for x in tv.axes], [x for x in tv.loop if not x.is_reduction]
    if not all(x in twins for x in kept):
        return axes, axes
    for x in kept:
        twins[x].parallel = x.parallel
    return axes, [twins[x] for x in kept]


def materialize_outputs(fusion: Fusion) -> None:
    """Store through a copy each output that reduces, or whose expanded axes need real loops."""
    for at, tv in enumerate(fusion.outputs):
        if any(x.expanded is not None or x.is_reduction for x in tv.logical):
            axes = [x.clone() if x.expanded is None else IterDomain(x.size) for x in tv.axes]
            stored = TensorView(tv.name, tv.dtype, axes)
            stored.layout, tv.layout, tv.name = tv.layout, None, f"{tv.name}_value"
            fusion.outputs[at] = define(Copy("set", stored, (tv,)))


def _starts(tv: TensorView, reader: TensorView) -> bool:
    """Whether a divided scan starts its chunks from `tv`, which it can read only in memory."""
    return isinstance(reader.definition, Scan) and tv in reader.definition.operands[2:]


def cache_inputs(fusion: Fusion, tvs: Collection[TensorView]) -> dict[TensorView, TensorView]:
    """Read each input among `tvs` through one copy, whose inlining joins its readers' loops."""
    caches: dict[TensorView, TensorView] = {}
    for tv, readers in fusion.consumers().items():
        if tv.definition is None and tv in tvs:
            # Inputs in one memory share a name, but each cache's names an array of its own.
            earlier = sum(x.name == tv.name for x in caches)
            caches[tv] = cache = copy_of(tv, f"{tv.name}_cache{earlier or ''}")
            for reader in readers:
                if not (isinstance(reader.definition, Gather) or _starts(tv, reader)):
                    replace_operand(reader, tv, cache)
    return caches
