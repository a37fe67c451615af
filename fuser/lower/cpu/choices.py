"""A choice between two loads of one buffer, as a roll makes, becomes one load of a chosen place.

    where(test, x[a], x[b])  ->  x[b + where(test, a - b, 0)]

Each gated load would cost a CPU a branch. The rule applies only where the test and the distance
are the same for a whole tile, so that the merged load is as dense as the two were.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.ir import TILE
from fuser.lower.kernel import Kernel, gate_of, loops_in, map_nodes, reads_memory
from fuser.symbolic import (
    ZERO,
    Node,
    Op,
    Pattern,
    Rewriter,
    RuleSet,
    conjunction,
    conjuncts,
    rule,
    simplify,
    where,
)

_ARMS = (Pattern(Op.LOAD, name="a"), Pattern(Op.LOAD, name="b"))


def merge_chosen_loads(kernel: Kernel) -> Kernel:
    tile = {x.index for x in loops_in(kernel.body) if x.parallel in TILE}
    tile |= {index for index, parallel in kernel.folded.items() if parallel in TILE}
    inputs = {x.node for x in kernel.buffers if not x.written}

    @rule(Pattern(Op.WHERE, operands=(Pattern(name="test"), *_ARMS)))
    def merge(test: Node, a: Node, b: Node) -> Node | None:
        memory, offset, _, fallback = b.operands
        if memory not in inputs or a.operands[0] is not memory or a.operands[3] is not fallback:
            return None
        if tile & test.free or reads_memory(test):
            return None
        then, otherwise = _given(a, test), _given(b, simplify(~test))
        shared = [x for x in then if x in otherwise]
        own = (conjunction(x for x in arm if x not in shared) for arm in (then, otherwise))
        rest, distance = simplify(where(test, *own)), simplify(a.operands[1] - offset)
        if tile & (rest.free | distance.free):
            return None
        gate = conjunction([*shared, rest])
        chosen = simplify(offset + where(test, distance, ZERO))
        return b.with_operands((memory, chosen, gate, fallback))

    return replace(kernel, body=map_nodes(kernel.body, Rewriter(RuleSet([merge]))))


def _given(load: Node, fact: Node) -> list[Node]:
    """The conditions of `load` that are left where `fact` holds."""
    return [x for x in conjuncts(gate_of(load)) if x is not fact]
