"""Divide a part that is too large for one kernel into pieces: runs of its tensors, in order.

A piece stores whatever a later one reads, so nothing is computed twice, however the graph is woven.
Views are the exception: each piece that reads one repeats it.
"""

from __future__ import annotations

from collections import Counter

from fuser.ir import Copy, Fusion, Pad, TensorView, is_state, producers
from fuser.scheduler.segmenter.limits import Limits


def divide_large_part(part: Fusion, limits: Limits) -> list[list[TensorView]]:
    """What each piece stores. A part of ordinary size is one piece."""
    tvs, outputs = part.tvs, set(part.outputs)
    if (
        len(tvs) <= limits.ops
        and len(outputs) <= limits.stored
        and len(part.inputs) <= limits.loaded
    ):
        return [part.outputs]

    reads = _reads_past_views(tvs, outputs)
    readers_left = Counter(x for sources in reads.values() for x in sources)

    pieces: list[list[TensorView]] = []
    stored: dict[TensorView, None] = {}  # what the open piece must store, were it to end here
    loaded: set[TensorView] = set()
    size = 0
    for tv in tvs:
        size += tv.definition is not None
        if tv not in reads:
            continue
        outside = {x for x in reads[tv] if x not in stored}
        is_full = size > limits.ops or len(stored) >= limits.stored
        may_end = stored and not any(map(is_state, stored))
        if may_end and (is_full or len(loaded | outside) > limits.loaded):
            pieces.append(list(stored))
            stored, loaded, outside, size = {}, set(), reads[tv], 0
        loaded |= outside
        stored[tv] = None
        readers_left.subtract(reads[tv])
        for x in reads[tv]:
            if not readers_left[x] and x not in outputs:
                stored.pop(x, None)
    return [*pieces, list(stored)]


def _reads_past_views(
    tvs: list[TensorView], outputs: set[TensorView]
) -> dict[TensorView, set[TensorView]]:
    """For each tensor that a piece could store, those of its kind and the inputs that it reads."""
    reads: dict[TensorView, set[TensorView]] = {}
    behind: dict[TensorView, set[TensorView]] = {}
    for tv in tvs:
        sources = {x for operand in producers(tv) for x in behind[operand]}
        is_view = isinstance(tv.definition, Copy | Pad) and tv not in outputs
        behind[tv] = sources if is_view else {tv}
        if tv.definition and not is_view:
            reads[tv] = sources
    return reads
