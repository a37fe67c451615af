"""eager_inline: give one consumer its own copies of some producers."""

from __future__ import annotations

from collections.abc import Sequence

from fuser import ir
from fuser.errors import ScheduleError
from fuser.ir import (
    Delegated,
    Reduce,
    TensorView,
    ancestors,
    check_not_inlined,
    clone_tensor,
    replace_operand,
)


def eager_inline(consumer: TensorView, producers: Sequence[TensorView]) -> None:
    """Let `consumer` compute `producers` for itself, in whatever order they are given.

    The tensors on the way from those to `consumer` are copied too, so that no other consumer sees
    a change. A producer that `consumer` reaches only through a reduction, or not at all, is unused.
    """
    for tv in (consumer, *producers):
        if tv.definition is None:
            raise ScheduleError(f"eager_inline: {tv} is an input, and has no definition")
    for tv in producers:
        if isinstance(tv.definition, Reduce | Delegated):
            kind = "a reduction" if isinstance(tv.definition, Reduce) else "a library call"
            raise ScheduleError(f"eager_inline: {tv} is {kind}: name only pointwise producers")
    opaque = {x for x in ancestors([consumer]) if isinstance(x.definition, Reduce | Delegated)}
    copied: dict[TensorView, None] = {}
    for tv in ancestors([consumer], opaque)[:-1]:
        if tv not in opaque and (tv in producers or any(x in copied for x in ir.producers(tv))):
            copied[tv] = None
    users = [*copied, consumer]
    check_not_inlined("eager_inline", *users, *(x for tv in users for x in ir.producers(tv)))
    twins: dict[TensorView, TensorView] = {}
    for tv in copied:
        twins[tv] = clone_tensor(tv, f"{tv.name}_{consumer.name}", twins)
    for producer in ir.producers(consumer):
        replace_operand(consumer, producer, twins.get(producer, producer))
