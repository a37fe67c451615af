"""Choices between loads, by a test that all lanes share. Each gated load costs a CPU a branch.

Two loads of one buffer, as a roll makes, become one load of a chosen place. The distance must be
the same for a whole tile too, so that the merged load is as dense as the two were:

    where(test, x[a], x[b])  ->  x[b + where(test, a - b, 0)]

Other choices at a symbolic seam, as a cat makes, become one branch around as many loops as it can
enclose. Each arm then finds the addresses of its own piece alone. `pieces.py` has constant seams.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.ir import TILE
from fuser.lower.kernel import (
    Block,
    If,
    Kernel,
    gate_of,
    is_leaf,
    loops_in,
    map_nodes,
    reads_memory,
    roots,
)
from fuser.lower.opt.unswitch import descend, protected
from fuser.symbolic import (
    APPROXIMATE,
    FALSE,
    TRUE,
    ZERO,
    DataType,
    Node,
    Op,
    Pattern,
    Rewriter,
    RuleSet,
    Substitution,
    conjunction,
    conjuncts,
    rule,
    simplify,
    walk,
    where,
)

MAX_SEAMS = 3  # in one body, each of which may double it
MAX_WORK = 64  # accesses and operations on values, in a body that is copied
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


def branch_on_choices(kernel: Kernel) -> Kernel:
    """Only a short body is copied: the rest of a long one would hide its choices."""
    nodes = list(walk(roots(kernel.body)))
    if kernel.arrays or any(x.op is Op.REDUCE or x.op in APPROXIMATE for x in nodes):
        return kernel

    def visit(body: Block, enclosing: Node | None) -> Block:
        inner, used = {x.index for x in loops_in(body)}, list(walk(roots(body)))
        gates = {y for x in used if x.op is Op.LOAD for y in conjuncts(gate_of(x))}
        tests = dict.fromkeys(x.operands[0] for x in used if x.op is Op.WHERE)
        seams = [x for x in tests if x in gates and _is_symbolic(x) and inner.isdisjoint(x.free)]
        if not 0 < len(seams) <= MAX_SEAMS or sum(map(_is_work, used)) > MAX_WORK:
            return descend(body, enclosing, visit)
        test = seams[-1]  # the outermost choice, since operands come first
        facts = [test, simplify(~test)]
        then, otherwise = (
            visit(map_nodes(body, Substitution(dict(zip(facts, values)))), enclosing)
            for values in ((TRUE, FALSE), (FALSE, TRUE))
        )
        return (If(test, then, otherwise, protected(enclosing, facts, body)),)

    return replace(kernel, body=visit(kernel.body, None))


def _is_symbolic(test: Node) -> bool:
    return any(x.op is Op.VAR for x in test.free) and not reads_memory(test)


def _is_work(x: Node) -> bool:
    return x.dtype not in (DataType.Index, DataType.Bool) and not is_leaf(x)


def _given(load: Node, fact: Node) -> list[Node]:
    """The conditions of `load` that are left where `fact` holds."""
    return [x for x in conjuncts(gate_of(load)) if x is not fact]
