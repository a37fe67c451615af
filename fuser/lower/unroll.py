"""Unswitching and unrolling: the passes that trade code size for guards.

Indexing guards every access. Unrolling turns the guards of a seam into constants, and
unswitching tests the guards of an overhanging tile once, outside the loops that they protect.
"""

from __future__ import annotations

from collections import Counter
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
MANY_GATES = 8  # in one body; fewer branches are not worth a second copy of it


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


def unswitch_loads(kernel: Kernel, target: Target) -> Kernel:
    """Give a CPU's vectors that lie clear of all seams a body of their own, with simpler gates.

    A gate is a branch. Unless the machine has registers for masks, a mask costs several
    instructions, or even a branch for each lane.
    """

    def visit(body: Block, enclosing: Node | None) -> Block:
        loops = [x for x in body if isinstance(x, For) and x.parallel is ParallelType.vectorize]
        if len(loops) < len(body):
            return tuple(descend(stmt, enclosing) for stmt in body)
        lanes, stores = {x.index for x in loops}, [x for x in roots(body) if x.op is Op.STORE]
        if any(lanes & x.operands[3].free for x in stores):
            return body  # a tail
        in_scope = lanes.union(*(x.free for x in stores))
        uses = Counter(x for y in walk(stores) if y.op is Op.LOAD for x in conjuncts(y.operands[2]))
        guards = [x for x in uses if x.free - lanes and x.free <= in_scope and _is_index(x)]
        # Those of a pad mostly hold. Those of a cat come with their opposites.
        pads = [x for x in guards if not lanes & x.free and simplify(~x) not in uses]
        tests = pads if sum(uses[x] for x in pads) >= MANY_GATES else []
        simpler = dict.fromkeys(tests, TRUE)
        protects = enclosing if all(enclosing in x.free for x in tests) else None
        for x in (x for x in guards if lanes & x.free and target.masked_bytes != 1):
            always, never = for_all(x, lanes), for_all(simplify(~x), lanes)
            if always is not FALSE or never is not FALSE:
                simpler[x] = always  # which is stronger, and so needs no protection
                tests.append(always | never)
        if not tests:
            return body
        return (If(conjunction(tests), map_nodes(body, Substitution(simpler)), body, protects),)

    def descend(stmt: Stmt, enclosing: Node | None) -> Stmt:
        if not isinstance(stmt, For):
            return map_bodies(stmt, lambda inner: visit(inner, enclosing))
        return stmt if stmt.parallel in TILE else replace(stmt, body=visit(stmt.body, stmt.index))

    return kernel if target.simt else replace(kernel, body=visit(kernel.body, None))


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
