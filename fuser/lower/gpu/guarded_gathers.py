"""A gather that is chosen only where its index is in range becomes a gated load.

    where(inside, x[where(inside, i, 0)], 0)  ->  x[i] if inside

Its offset is then as plain as a padding's, so that neighbours join into vectors.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.lower.kernel import Kernel, map_nodes, reads_memory, replacing
from fuser.symbolic import Node, Op, simplify, substitute, walk


def gate_gathers(kernel: Kernel) -> Kernel:
    return replace(kernel, body=map_nodes(kernel.body, replacing(Op.WHERE, _gated)))


def _gated(root: Node) -> Node | None:
    test, value, fill = root.operands
    source = value
    while source.op is Op.CAST:
        (source,) = source.operands
    if source.op is not Op.LOAD or reads_memory(test):
        return None
    memory, offset, gate, fallback = source.operands
    choices = (x for x in walk([offset]) if x.op is Op.WHERE and x.operands[0] is test)
    chosen = {x: x.operands[1] for x in choices}
    if not chosen or substitute(value, {source: fallback}) is not fill:
        return None
    gated = source.with_operands((memory, substitute(offset, chosen), gate & test, fallback))
    return simplify(substitute(value, {source: gated}))
