"""Resize propagation: one sweep from scheduled outputs back to the inputs.

IDs of one group span the same range, but need not hold the same index:

    y = s + cat(s[:, h:], s[:, :h])        reads s at d, at d + h and at d - h

So no single loop domain suits s. The sweep schedules each *use* of a tensor on the graph of that
one edge, with the consumer as reference, which hands the consumer's resizes on to the producer.
Uses that arrive at the same chain of transforms share a copy; the others get their own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from fuser.idmodel import IdMappingMode, edge_graph
from fuser.ir import (
    Fusion,
    IterDomain,
    TensorView,
    clone_tensor,
    history,
    producers,
    replace_operand,
)
from fuser.scheduler.loop_domain import LoopDomainScheduler


def propagate_to_inputs(
    fusion: Fusion, nests: Sequence[Sequence[TensorView]] | None = None, *, concrete: bool = False
) -> None:
    """Replace every intermediate tensor by copies that are scheduled like their consumers.

    `nests` groups the outputs that are scheduled alike and may share copies; by default each
    output stands alone. Inputs are read again, never copied. For `concrete`, see
    `LoopDomainScheduler.update`.
    """
    nests = nests or [[output] for output in fusion.outputs]
    nest_of = {output: number for number, nest in enumerate(nests) for output in nest}
    readers: dict[TensorView, list[TensorView]] = defaultdict(list)
    for tv in reversed(fusion.tvs):
        if tv.definition is None:
            continue
        copies: dict[Hashable, TensorView] = {}
        for reader in readers[tv]:
            copy = clone_tensor(tv, f"{tv.name}_{len(copies)}")
            replace_operand(reader, tv, copy)
            if copy.logical:
                graph = edge_graph(copy, reader, IdMappingMode.broadcast)
                LoopDomainScheduler(reader, graph).update(copy, concrete=concrete)
            shared = copies.setdefault((nest_of[reader], _chain(copy)), copy)
            replace_operand(reader, copy, shared)
            nest_of[shared] = nest_of[reader]
        for scheduled in [*copies.values(), *([tv] if tv in nest_of else [])]:
            for producer in producers(scheduled):
                readers[producer].append(scheduled)


def _chain(tv: TensorView) -> Hashable:
    """How the loop domain derives from the logical one. All broadcasts count as equal."""
    numbers = {x: number for number, x in enumerate(tv.logical)}

    def name(x: IterDomain) -> Hashable:
        return None if x.is_broadcast else numbers.get(x, x.extent)

    steps = []
    for transform in history(tv.loop, tv.logical):
        if not transform.outputs[0].is_broadcast:
            steps.append((transform.key, *map(name, transform.inputs)))
            for x in transform.outputs:
                numbers[x] = len(numbers)
    return tuple(steps), tuple(map(name, tv.loop))
