"""Unswitching and unrolling: the two passes that trade code size for guards.

Indexing guards every access. Unrolling turns the guards of a seam into constants, and
unswitching tests the guards of an overhanging tile once, outside the loops that they protect.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain

from fuser.errors import ScheduleError
from fuser.ir import ParallelType
from fuser.lower.kernel import Block, For, If, Stmt, loops_in, map_bodies, map_nodes, roots
from fuser.symbolic import (
    FALSE,
    TRUE,
    Node,
    Op,
    Substitution,
    bounds,
    conjunction,
    conjuncts,
    const,
    simplify,
    split_terms,
)

_EXPANDED = (ParallelType.unroll, ParallelType.vectorize)


def unswitch(body: Block) -> Block:
    """Test the guards of stores as early as their variables allow.

    A guard of every store encloses the body. A guard that fails only in some lanes or unrolled
    copies selects between a body without it, for whole tiles, and the guarded one, for the tail.
    """
    loops = list(loops_in(body))
    serial = {x.index for x in loops if x.parallel not in _EXPANDED}
    tile = {x.index for x in loops} - serial
    stores = [stmt for stmt in roots(body) if stmt.op is Op.STORE]
    if stores and not any(isinstance(stmt, If) for stmt in body):
        gates = [conjuncts(stmt.operands[3]) for stmt in stores]
        ready = [x for x in dict.fromkeys(chain(*gates)) if x.free and x.free.isdisjoint(serial)]
        if shared := [x for x in ready if x.free.isdisjoint(tile) and all(x in g for g in gates)]:
            return (If(conjunction(shared), unswitch(_assume(body, shared))),)
        whole = {x: _for_whole_tile(x, tile) for x in ready if not x.free.isdisjoint(tile)}
        if tails := [x for x in whole if whole[x] is not FALSE]:
            condition = conjunction(whole[x] for x in tails)
            return (If(condition, unswitch(_assume(body, tails)), body),)
    return tuple(
        stmt if isinstance(stmt, For) and stmt.parallel in _EXPANDED else map_bodies(stmt, unswitch)
        for stmt in body
    )


def unroll(body: Block, types: Collection[ParallelType]) -> Block:
    """Replace each loop of one of `types` by a copy of its body for every trip."""

    def visit(stmt: Stmt) -> Block:
        if not (isinstance(stmt, For) and stmt.parallel in types):
            return (map_bodies(stmt, lambda inner: unroll(inner, types)),)
        trips = (Substitution({stmt.index: const(trip)}) for trip in range(constant_extent(stmt)))
        return unroll(sum((map_nodes(stmt.body, trip) for trip in trips), ()), types)

    return tuple(new for stmt in body for new in visit(stmt))


def constant_extent(loop: For) -> int:
    if not loop.extent.is_const:
        raise ScheduleError(
            f"a loop of extent {loop.extent} cannot be marked {loop.parallel.name}: split off a "
            "constant part and mark that"
        )
    return int(loop.extent.arg)


def _assume(body: Block, facts: list[Node]) -> Block:
    return map_nodes(body, Substitution(dict.fromkeys(facts, TRUE)))


def _for_whole_tile(guard: Node, tile: set[Node]) -> Node:
    """A condition, free of `tile`, under which `guard` holds all over it, or else FALSE."""
    if guard.op is not Op.LT:
        return FALSE
    rest, limit = guard.operands
    for index in sorted(guard.free & tile, key=lambda x: x.order):
        rest, part = split_terms(rest, index)
        if not part.free <= tile:
            return FALSE
        limit = limit - bounds(part)[1]
    return simplify(rest < limit)
