"""Gated loads and stores, and reductions over loops.

A store and a load that name one VERSION have no write between them. A bare BUFFER makes no such
promise, so a store to one is never compared with a load.
"""

from __future__ import annotations

from fuser.symbolic.combiners import Combiner, combine, members, nothing_like
from fuser.symbolic.node import (
    FALSE,
    NOTHING,
    TRUE,
    ZERO,
    Node,
    apply,
    cast,
    splat,
    store,
    walk,
)
from fuser.symbolic.pattern import Pattern
from fuser.symbolic.ranges import bounds
from fuser.symbolic.rewrite import RuleSet, rule
from fuser.symbolic.rules.arithmetic import INTEGERS
from fuser.symbolic.table import Op

GATE = {Op.LOAD: 2, Op.STORE: 3}  # its position among the operands

memory, offset = Pattern(Op.VERSION, name="memory"), Pattern(name="offset", lanes=1)
gate, test, new = Pattern(name="gate"), Pattern(name="test"), Pattern(name="new")
old = Pattern(Op.LOAD, operands=(memory, offset, Pattern(name="loaded"), Pattern()))


def closed_access(root: Node) -> Node:
    """What a load or store is when its gate is false."""
    return root.operands[3] if root.op is Op.LOAD else NOTHING


@rule(Pattern(GATE, name="root"))
def resolve_gate(root: Node) -> Node | None:
    operands = list(root.operands)
    gate = operands[GATE[root.op]]
    if gate is FALSE:
        return closed_access(root)
    if gate.op is Op.SPLAT:
        operands[GATE[root.op]] = gate.operands[0]
    elif gate is TRUE and root.op is Op.LOAD:
        operands[3] = root.like(0)  # loads that differ only in an unused fallback merge
    else:
        return None
    return root.with_operands(operands)


@rule(Pattern(Op.STORE, operands=(memory, offset, old, gate)))
def store_what_is_there(memory: Node, offset: Node, loaded: Node, gate: Node) -> Node | None:
    return NOTHING if loaded in (TRUE, gate) else None


@rule(
    Pattern(Op.STORE, operands=(memory, offset, test.where(new, old).named("value"), gate)),
    Pattern(Op.STORE, operands=(memory, offset, test.where(old, new).named("value"), gate)),
)
def store_only_what_changes(
    memory: Node, offset: Node, value: Node, test: Node, new: Node, loaded: Node, gate: Node
) -> Node | None:
    if loaded not in (TRUE, gate):
        return None
    changes = test if value.operands[1] is new else ~test
    if changes.lanes != gate.lanes:
        changes, gate = (x if x.lanes > 1 else splat(x, new.lanes) for x in (changes, gate))
    return store(memory, offset, new, gate & changes)


@rule(Pattern(Op.REDUCE, name="root"))
def reduce_without_loop(root: Node) -> Node | None:
    initial, term, loop = root.operands
    if loop.is_const:
        return combine(root.arg, initial, term)
    return initial if bounds(loop.operands[0])[1] <= 0 else None


@rule(Pattern(Op.REDUCE, name="root", test=lambda x: isinstance(x.arg, Op | Combiner)))
def reduce_nothing(root: Node) -> Node | None:
    initial, term, _ = root.operands
    return initial if not term.free and term is nothing_like(root.arg, term) else None


@rule(Pattern(Op.MEMBER, name="root"))
def read_member(root: Node) -> Node:
    return members(root.operands[0])[int(root.arg)]


@rule(Pattern(Op.REDUCE, INTEGERS, arg=Op.ADD, name="root"))
def sum_invariant_addend(root: Node) -> Node | None:
    """Not for floats, where adding `n` times and multiplying by `n` round differently."""
    initial, term, loop = root.operands
    extent = loop.operands[0]
    if loop not in term.free:
        invariant, rest = term, initial
    elif term.op in (Op.ADD, Op.SUB) and not all(loop in x.free for x in term.operands):
        a, b = term.operands
        b = b if term.op is Op.ADD else -b
        invariant, varying = (b, a) if loop in a.free else (a, b)
        rest = root.with_operands((initial, varying, loop))
    else:
        return None
    ops = {x.op for x in walk([invariant])}
    # A load may be safe only because the loop runs. And if the loop is over threads, each has
    # its own version of a local array, though no subscript says so.
    if (Op.LOAD in ops and bounds(extent)[0] < 1) or Op.VERSION in ops:
        return None
    trips = cast(apply(Op.MAX, extent, ZERO), root.dtype)
    return rest + invariant * splat(trips, root.lanes)


RULES = RuleSet(
    [
        resolve_gate,
        store_what_is_there,
        store_only_what_changes,
        reduce_without_loop,
        reduce_nothing,
        read_member,
        sum_invariant_addend,
    ]
)
