"""Unswitching: guards are tested once, outside the loops that they protect.

Indexing guards every access, which keeps it simple. Most tiles lie wholly inside their tensors, so
a branch picks between a copy of the body in which the guards are taken to hold, and the original.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np

from fuser.ir import TILE, ParallelType, Sizes
from fuser.lower.kernel import (
    Block,
    For,
    If,
    Kernel,
    Stmt,
    gate_of,
    loops_in,
    map_bodies,
    map_nodes,
    reads_memory,
    roots,
)
from fuser.symbolic import (
    FALSE,
    TRUE,
    ZERO,
    DataType,
    Node,
    Op,
    Substitution,
    bounds,
    conjunction,
    conjuncts,
    evaluate,
    simplify,
    split_terms,
    substitute,
    walk,
)
from fuser.target import WARP, Target

MANY_GATES = 8  # in one body; fewer branches are not worth a second copy of it
DIVERGENT = 1 / 8  # of warps that run both bodies, which costs about as much as the guards do
FAR_SEAM = 128  # elements into a row, most of whose vectors then have no seam


def unswitch(kernel: Kernel) -> Kernel:
    """Test the guards of stores as early as their variables allow.

    A guard of every store encloses the body. A guard that fails only in some lanes or unrolled
    copies selects between a body without it, for whole tiles, and the guarded one, for the tail.
    Where threads cooperate, all those of a block must take the same branch.
    """

    def can_branch_on(guard: Node) -> bool:
        by_thread = any(x.op is Op.HARDWARE and x.arg.startswith("thread") for x in guard.free)
        diverges = by_thread and kernel.is_cooperative
        return bool(guard.free) and not diverges and not reads_memory(guard)

    def visit(body: Block, enclosing: Node | None) -> Block:
        if any(isinstance(stmt, If) for stmt in body):
            return descend(body, enclosing, visit)
        loops = list(loops_in(body))
        serial = {x.index for x in loops if x.parallel not in TILE}
        tile = {x.index for x in loops} - serial
        gates = [conjuncts(gate_of(x)) for x in roots(body) if x.op is Op.STORE]
        guards = dict.fromkeys(chain(*gates))
        ready = [x for x in guards if x.free.isdisjoint(serial) and can_branch_on(x)]
        if shared := [x for x in ready if x.free.isdisjoint(tile) and all(x in g for g in gates)]:
            return branch(shared, conjunction(shared), body, (), enclosing)
        whole = {x: for_all(x, tile) for x in ready if not x.free.isdisjoint(tile)}
        lanes = {x.index for x in loops if x.parallel is ParallelType.vectorize}
        tails = [x for x in whole if whole[x] is not FALSE]
        if tails := [x for x in tails if x.free & lanes or not _parts_warps(whole[x])]:
            return branch(tails, conjunction(whole[x] for x in tails), body, body, enclosing)
        return descend(body, enclosing, visit)

    def branch(
        facts: list[Node], test: Node, body: Block, rest: Block, index: Node | None
    ) -> Block:
        assumed = visit(map_nodes(body, Substitution(dict.fromkeys(facts, TRUE))), index)
        return (If(test, assumed, rest, protected(index, facts, body)),)

    return replace(kernel, body=visit(kernel.body, None))


def _parts_warps(test: Node) -> bool:
    """Whether many warps would run both branches, as where each small image has a tail."""
    is_periodic = any(x.op is Op.FLOORMOD for x in walk([test]))
    if not is_periodic or any(x.op is not Op.HARDWARE or x.arg[-1] != "x" for x in test.free):
        return False
    threads = next((x.operands[0].arg for x in test.free if x.arg.startswith("thread")), 1)
    block, thread = np.divmod(np.arange(WARP**3).reshape(-1, WARP), threads)
    held = evaluate(test, {x: thread if x.arg.startswith("thread") else block for x in test.free})
    return threads >= WARP and np.mean(held.any(axis=1) != held.all(axis=1)) > DIVERGENT


def unswitch_loads(kernel: Kernel, sizes: Sizes, target: Target) -> Kernel:
    """Give a CPU's vectors that lie clear of all seams a body of their own, with simpler gates.

    A gate is a branch. Unless the machine has registers for masks, a mask costs several
    instructions, or even a branch for each lane. If it has, only a long symbolic row gains.
    """

    def lies_far(guard: Node) -> bool:
        if guard.op is not Op.LT or guard.operands[0].dtype is not DataType.Index:
            return False
        starts = dict.fromkeys((x for x in guard.free if x.op is not Op.VAR), ZERO)
        seam = substitute(guard.operands[0] - guard.operands[1], starts)
        return bool(seam.free) and abs(sizes.estimate(seam)) >= FAR_SEAM

    def visit(body: Block, enclosing: Node | None) -> Block:
        loops = [x for x in body if isinstance(x, For) and x.parallel is ParallelType.vectorize]
        if len(loops) < len(body):
            return descend(body, enclosing, visit)
        lanes, stores = {x.index for x in loops}, [x for x in roots(body) if x.op is Op.STORE]
        if any(lanes & gate_of(x).free for x in stores):
            return body  # a tail
        in_scope = lanes.union(*(x.free for x in stores))
        uses = Counter(x for y in walk(stores) if y.op is Op.LOAD for x in conjuncts(gate_of(y)))
        guards = [x for x in uses if x.free - lanes and x.free <= in_scope and not reads_memory(x)]

        # Guards that all lanes share. A pad's mostly hold, but a cat's come with their opposites.
        pads = [x for x in guards if not lanes & x.free and simplify(~x) not in uses]
        facts = pads if sum(uses[x] for x in pads) >= MANY_GATES else []
        tests, simpler = list(facts), dict.fromkeys(facts, TRUE)
        # A mask becomes one gate where all lanes agree. Loads keep that gate, so they are safe
        # outside the branch too.
        masks = [x for x in guards if lanes & x.free]
        if target.masked_bytes == 1 and not any(map(lies_far, masks)):
            masks = []
        for mask in masks:
            always, never = for_all(mask, lanes), for_all(simplify(~mask), lanes)
            if always is not FALSE or never is not FALSE:
                simpler[mask] = always
                tests.append(always | never)
        if not tests:
            return body
        clear = map_nodes(body, Substitution(simpler))
        return (If(conjunction(tests), clear, body, protected(enclosing, facts, body)),)

    return replace(kernel, body=visit(kernel.body, None))


def descend(
    body: Block, enclosing: Node | None, visit: Callable[[Block, Node | None], Block]
) -> Block:
    """Visit the blocks inside `body`, each with the index of its loop. A tile stays whole."""

    def enter(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For):
            return map_bodies(stmt, lambda inner: visit(inner, enclosing))
        return stmt if stmt.parallel in TILE else replace(stmt, body=visit(stmt.body, stmt.index))

    return tuple(map(enter, body))


def protected(index: Node | None, facts: list[Node], body: Block) -> Node | None:
    """The `protects` of an If that lies in the loop over `index`, and assumes `facts` in `body`.

    A guard of a merged loop also bounds its row, whose address may not depend on `index`.
    """
    if index is None or not all(index in fact.free for fact in facts):
        return None
    for load in (x for x in walk(roots(body)) if x.op is Op.LOAD):
        loops = {x for x in load.operands[1].free if x.op is not Op.VAR}
        lost = (x for x in conjuncts(gate_of(load)) if x in facts)
        if any(loops & x.free for x in lost) and not _moves(load.operands[1], index):
            return None
    return index


def _moves(address: Node, index: Node) -> bool:
    """Whether `address` depends on `index`, and surely still will in each unrolled copy."""
    if index not in address.free:
        return False
    if address.op is Op.FLOORDIV and address.operands[1].is_const:
        low, high = bounds(split_terms(address.operands[0], index)[1])
        if high - low < address.operands[1].arg:
            return False
    return address is index or any(_moves(x, index) for x in address.operands)


def for_all(guard: Node, variables: set[Node]) -> Node:
    """A condition without `variables` under which `guard` holds for all their values, or FALSE."""
    if guard.op is not Op.LT or guard.operands[0].dtype is not DataType.Index:
        return FALSE
    rest, limit = guard.operands
    for index in sorted(guard.free & variables, key=lambda x: x.order):
        rest, part = split_terms(rest, index)
        if not (part.free <= variables and math.isfinite(highest := bounds(part)[1])):
            return FALSE
        limit = limit - highest
    return simplify(rest < limit)
