"""Reductions with several accumulators: where they pay, and what is stored in place of a state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from fuser.idmodel import IdModel, ValGraph, ValGroup
from fuser.ir import (
    Copy,
    Fusion,
    Pointwise,
    TensorView,
    copy_of,
    is_state,
    producers,
    replace_operand,
)
from fuser.scheduler.heuristics.analysis import Reduction, describe_reduction
from fuser.scheduler.heuristics.axes import volume
from fuser.scheduler.heuristics.gpu.columns import are_held
from fuser.scheduler.heuristics.gpu.rows import longest_row
from fuser.scheduler.heuristics.tiling import MIN_CHUNK
from fuser.scheduler.segmenter.limits import Limits
from fuser.scheduler.segmenter.partials import division
from fuser.target import Target
from fuser.transforms.online.laws import find_chains
from fuser.transforms.online.rewrite import reduce_online


def save_passes(fusion: Fusion, target: Target, limits: Limits) -> list[str]:
    """Make online the reductions whose terms would come from memory twice. Returns a note each."""
    chains = find_chains(fusion)
    lengths = [_length(fusion, chain.leader) for chain in chains]
    if max(lengths, default=0) <= min(MIN_CHUNK, limits.two_passes):
        return []
    graph = IdModel(fusion, allow_self_mapping=True).exact
    described = [
        describe_reduction(chain.leader, graph, fusion.sizes, target.simt) for chain in chains
    ]
    notes, stored = [], {graph.group(x) for tv in fusion.outputs for x in tv.axes}
    for chain, length, reduction in zip(chains, lengths, described):
        pays = length > MIN_CHUNK and _is_read_again(reduction, stored, graph, target)
        if pays or length > limits.two_passes:
            names = ", ".join(x.name for x in (chain.leader, *(x.tv for x in chain.followers)))
            state = reduce_online(chain, for_gpu=target.simt)
            notes.append(f"{state.name} finds {names} in one pass")
    return notes


def _length(fusion: Fusion, tv: TensorView) -> int:
    return math.prod(fusion.sizes.typical(x.extent) for x in tv.root if x.is_reduction)


def _is_read_again(
    reduction: Reduction, stored: set[ValGroup], graph: ValGraph, target: Target
) -> bool:
    """Whether a second pass would find the terms neither in registers nor in a CPU's cache.

    `stored` has the axes of the outputs.
    """
    apart, _ = division(replace(reduction, is_light=False), (), graph, target)  # as a state
    if apart:
        return True
    length = volume(reduction.reduced)
    if target.simt:
        is_stored = any(graph.group(x.id) in stored for x in reduction.reduced)
        if not reduction.is_inner:
            return not are_held(reduction, target)
        return length > longest_row(target, is_stored)
    step = 1 if reduction.is_inner else abs(reduction.reduced[-1].stride or 1)
    return length * step * reduction.itemsize > target.l2_bytes


def without_states(fusion: Fusion, cuts: Mapping[TensorView, str]) -> dict[TensorView, str]:
    """`cuts`, with what is made of each state's members in its place."""
    return {
        x: reason
        for tv, reason in cuts.items()
        for x in (_results(tv, fusion.consumers()) if is_state(tv) else [tv])
    }


def _results(
    state: TensorView, consumers: Mapping[TensorView, list[TensorView]]
) -> list[TensorView]:
    """The last tensors that are as small as `state` and need nothing else, or else its members.

    Storing those spares each reader the corrections. They are copies, since a cut that is computed
    from another would take a later kernel.
    """
    made = dict.fromkeys(consumers[state])
    for tv in consumers:
        is_small = tv.root == tv.logical and all(x.expanded is None for x in tv.root)
        sources = producers(tv) if isinstance(tv.definition, Pointwise | Copy) else ()
        if is_small and sources and all(x in made for x in sources):
            made[tv] = None
    copies = []
    for tv in made:
        if readers := [x for x in consumers[tv] if x not in made]:
            copies.append(copy_of(tv, f"{tv.name}_kept"))
            for reader in readers:
                replace_operand(reader, tv, copies[-1])
    return copies or consumers[state]
