"""Unswitching and unrolling: the passes that trade code size for guards.

Indexing guards every access. Unrolling turns the guards of a seam into constants, and
unswitching tests the guards of an overhanging tile once, outside the loops that they protect.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from itertools import chain

from fuser.errors import ScheduleError
from fuser.ir import TILE, ParallelType
from fuser.lower.dots import is_dot
from fuser.lower.kernel import Block, For, If, Kernel, Stmt, loops_in, map_bodies, map_nodes, roots
from fuser.lower.reductions import fold_copies, for_all, rewrite_reductions
from fuser.symbolic import (
    FALSE,
    TRUE,
    DataType,
    Node,
    Op,
    Substitution,
    conjunction,
    conjuncts,
    const,
    simplify,
    walk,
)
from fuser.target import Target

LONGEST_PLAIN_SUM = 32  # terms


def unswitch(kernel: Kernel) -> Kernel:
    """Test the guards of stores as early as their variables allow.

    A guard of every store encloses the body. A guard that fails only in some lanes or unrolled
    copies selects between a body without it, for whole tiles, and the guarded one, for the tail.
    Where threads cooperate, all those of a block must take the same branch.
    """

    def can_branch_on(guard: Node) -> bool:
        by_thread = any(x.op is Op.HARDWARE and x.arg.startswith("thread") for x in guard.free)
        return bool(guard.free) and not (by_thread and kernel.is_cooperative) and _is_index(guard)

    def visit(body: Block, enclosing: Node | None) -> Block:
        loops = list(loops_in(body))
        serial = {x.index for x in loops if x.parallel not in TILE}
        tile = {x.index for x in loops} - serial
        gates = [conjuncts(stmt.operands[3]) for stmt in roots(body) if stmt.op is Op.STORE]
        if not any(isinstance(stmt, If) for stmt in body):
            guards = dict.fromkeys(chain(*gates))
            ready = [x for x in guards if x.free.isdisjoint(serial) and can_branch_on(x)]
            if shared := [
                x for x in ready if x.free.isdisjoint(tile) and all(x in g for g in gates)
            ]:
                return branch(shared, conjunction(shared), body, (), enclosing)
            whole = {x: for_all(x, tile) for x in ready if not x.free.isdisjoint(tile)}
            if tails := [x for x in whole if whole[x] is not FALSE]:
                return branch(tails, conjunction(whole[x] for x in tails), body, body, enclosing)
        return tuple(descend(stmt, enclosing) for stmt in body)

    def branch(
        facts: list[Node], test: Node, body: Block, rest: Block, index: Node | None
    ) -> Block:
        assumed = visit(map_nodes(body, Substitution(dict.fromkeys(facts, TRUE))), index)
        protects = index if all(index in fact.free for fact in facts) else None
        return (If(test, assumed, rest, protects),)

    def descend(stmt: Stmt, enclosing: Node | None) -> Stmt:
        if isinstance(stmt, For):
            return (
                stmt if stmt.parallel in TILE else replace(stmt, body=visit(stmt.body, stmt.index))
            )
        return map_bodies(stmt, lambda inner: visit(inner, enclosing))

    return replace(kernel, body=visit(kernel.body, None))


def unswitch_masks(kernel: Kernel, target: Target) -> Kernel:
    """Give the vectors that no seam runs through a body of their own, whose loads need no mask.

    This is for machines on which a masked load is a branch for each lane.
    """

    def is_slow(x: Node) -> bool:
        return x.op is Op.LOAD and x.dtype.itemsize < (target.masked_bytes or math.inf)

    def visit(body: Block, enclosing: Node | None) -> Block:
        loops = [x for x in body if isinstance(x, For) and x.parallel is ParallelType.vectorize]
        if len(loops) < len(body):
            return tuple(descend(stmt, enclosing) for stmt in body)
        lanes, stores = {x.index for x in loops}, [x for x in roots(body) if x.op is Op.STORE]
        if any(lanes & x.operands[3].free for x in stores):
            return body  # a tail
        guards = (x for load in filter(is_slow, walk(stores)) for x in conjuncts(load.operands[2]))
        in_scope = lanes.union(*(x.free for x in stores))
        whole: dict[Node, Node] = {}
        agreements = []
        for x in dict.fromkeys(guards):
            if lanes & x.free and lanes < lanes | x.free <= in_scope and _is_index(x):
                always, never = for_all(x, lanes), for_all(simplify(~x), lanes)
                if always is not FALSE or never is not FALSE:
                    whole[x] = always
                    agreements.append(always | never)
        if not whole:
            return body
        # Its gates are stronger than before, so the branch protects no load.
        plain = map_nodes(body, Substitution(whole))
        return (If(conjunction(agreements), plain, body, enclosing),)

    def descend(stmt: Stmt, enclosing: Node | None) -> Stmt:
        if not isinstance(stmt, For):
            return map_bodies(stmt, lambda inner: visit(inner, enclosing))
        return stmt if stmt.parallel in TILE else replace(stmt, body=visit(stmt.body, stmt.index))

    if target.simt or target.masked_bytes == 1:
        return kernel
    return replace(kernel, body=visit(kernel.body, None))


def unroll(kernel: Kernel, types: Collection[ParallelType], keep_dots: bool = False) -> Kernel:
    """Replace each loop of one of `types` by a copy of its body for every trip.

    With `keep_dots`, sums of products of bytes stay whole, for the vectoriser.
    """

    def expand(body: Block) -> Block:
        return tuple(new for stmt in body for new in visit(stmt))

    def visit(stmt: Stmt) -> Block:
        if not (isinstance(stmt, For) and stmt.parallel in types):
            return (map_bodies(stmt, expand),)
        trips = range(constant_extent(stmt.index, stmt.parallel))
        copies = (map_nodes(stmt.body, Substitution({stmt.index: const(at)})) for at in trips)
        return expand(tuple(chain(*copies)))

    body = kernel.body
    if folded := {
        x for x, kind in kernel.folded.items() if kind in types and constant_extent(x, kind)
    }:

        def fold(x: Node) -> Node | None:
            stays = x.operands[2] not in folded or (keep_dots and (is_dot(x) or _is_long(x)))
            return None if stays else fold_copies(x)

        body = rewrite_reductions(body, fold)
    return replace(kernel, body=expand(body))


def _is_long(x: Node) -> bool:
    """A sum of bytes that was unrolled for dot products, and is not one, is best left a loop."""
    if x.dtype is not DataType.Int32 or x.operands[2].operands[0].arg <= LONGEST_PLAIN_SUM:
        return False
    return any(y.op is Op.LOAD and y.dtype.bits == 8 for y in walk([x.operands[1]]))


def constant_extent(index: Node, parallel: ParallelType) -> int:
    extent = index.operands[0]
    if not extent.is_const:
        raise ScheduleError(
            f"a loop of extent {extent} cannot be marked {parallel.name}: split off a constant "
            "part and mark that"
        )
    return int(extent.arg)


def _is_index(guard: Node) -> bool:
    """Whether `guard` can be tested before any memory is read."""
    return all(x.op is not Op.LOAD for x in walk([guard]))
