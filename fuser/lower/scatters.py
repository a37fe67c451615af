"""Stores whose indices may repeat: each becomes an atomic, or a load, an operation and a store.

The load reads a VERSION that each trip states anew, so it can leave no loop, and it follows the
stores of the trip before. That is right only if one thread makes the trips along the indexed axis,
one at a time.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from fuser.errors import ScheduleError
from fuser.idmodel import IdModel
from fuser.ir import TILE, ParallelType, Repeats, Scatter, lineage
from fuser.lower.build.loops import find_loops
from fuser.lower.cpu.checks import branch_on_check
from fuser.lower.cpu.prefetch.rows import row_hints
from fuser.lower.cpu.streams import worth_prefetching
from fuser.lower.kernel import (
    Block,
    For,
    If,
    Kernel,
    Stmt,
    gate_of,
    loops_in,
    map_nodes,
    roots,
)
from fuser.symbolic import (
    TRUE,
    ZERO,
    DataType,
    Node,
    Op,
    Substitution,
    apply,
    buffer,
    cast,
    conjunction,
    conjuncts,
    load,
    node,
    simplify,
    store,
    substitute,
    walk,
)
from fuser.target import Target


def combine_stores(kernel: Kernel, model: IdModel, target: Target) -> Kernel:
    for expr in model.tv_exprs:
        if not isinstance(expr, Scatter) or expr.repeats is Repeats.absent:
            continue
        memory, along = buffer(expr.output.name, expr.output.dtype), _along(expr, model, target)
        body, atomic = kernel.body, expr.op if expr.repeats is Repeats.atomic else None
        if expr.repeats is Repeats.ordered:
            body = _in_turn(body, memory, expr.op, ())
        if along and expr.repeats is Repeats.ordered:
            large = () if target.simt else worth_prefetching(kernel, target)
            body = _by_trips(map_nodes(body, simplify), memory, along[-1], expr.has_owners, large)
            body = body if target.simt else branch_on_check(body, along[-1])
        size = expr.output.shape[0] if expr.has_owners else 1
        buffers = tuple(
            replace(x, atomic=atomic, size=simplify(x.size // size)) if x.node is memory else x
            for x in kernel.buffers
        )
        kernel = replace(kernel, body=body, buffers=buffers)
    return kernel


def _along(expr: Scatter, model: IdModel, target: Target) -> list[Node]:
    """The variables of the loops along the indexed axis, once those are seen to be legal."""
    tv = expr.output
    assert expr.axis is not None
    axis = tv.axes[expr.axis]
    linked = set(lineage([axis]))
    loops = {
        x: loop
        for x, loop in zip(tv.loop, find_loops(model, target)[tv])
        if not x.is_broadcast and not linked.isdisjoint(lineage([x]))
    }
    kinds = {x.parallel for x in loops.values() if x.index is not ZERO}
    if expr.repeats is Repeats.atomic:
        is_legal, wanted = kinds.isdisjoint(TILE), "neither unrolled nor vectorised"
    else:
        is_whole = not kinds or list(loops) == tv.loops_over(axis)
        is_legal, wanted = is_whole and kinds <= {ParallelType.serial}, "whole, and serial"
    if not is_legal:
        raise ScheduleError(
            f"the indices of the store into {tv.name} may repeat, and would meet in the loops "
            f"{list(loops)}: keep the indexed axis {wanted}"
        )
    return [x.index for x in loops.values() if x.index is not ZERO]


def _stores_to(memory: Node, body: Block) -> list[Node]:
    return [x for x in roots(body) if x.op is Op.STORE and x.operands[0] is memory]


def _in_turn(body: Block, memory: Node, op: Op | None, loops: tuple[Node, ...]) -> Block:
    """Combine each value with what is there. The stores of one tile have places of their own."""

    def visit(stmt: Stmt) -> Block:
        if not (op and _stores_to(memory, (stmt,))):
            return (stmt,)
        if isinstance(stmt, For) and any(x.parallel not in TILE for x in loops_in((stmt,))):
            return (replace(stmt, body=_in_turn(stmt.body, memory, op, (*loops, stmt.index))),)
        version = node(Op.VERSION, memory.dtype, (memory, *loops), 0) if loops else memory

        def combined(x: Node) -> Node:
            if x.op is not Op.STORE or x.operands[0] is not memory:
                return x
            _, offset, value, gate = x.operands
            working = DataType.Float if value.dtype.is_reduced else value.dtype
            old = cast(load(version, offset, gate), working)
            return store(
                memory, offset, cast(apply(op, old, cast(value, working)), value.dtype), gate
            )

        return (version,) * bool(loops) + map_nodes((stmt,), combined)

    return tuple(new for stmt in body for new in visit(stmt))


def _by_trips(
    body: Block, memory: Node, index: Node, has_owners: bool, large: Container[Node]
) -> Block:
    """Let each trip of `index` ask for later rows, and an owner skip one whose place is another's.

    That other then makes the trip's checks.
    """

    def visit(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For) or not (stores := _stores_to(memory, stmt.body)):
            return stmt
        if stmt.index is not index:
            return replace(stmt, body=_by_trips(stmt.body, memory, index, has_owners, large))
        inner, (hints, later) = {x.index for x in loops_in(stmt.body)}, row_hints(stmt, large)
        guards = [
            x
            for x in conjuncts(gate_of(stores[0]))
            if x.free.isdisjoint(inner) and all(y.op is not Op.VERSION for y in walk([x]))
        ]
        if not (has_owners and guards):
            return replace(stmt, body=(*hints, *stmt.body))
        is_own = conjunction(guards)
        asking = (If(substitute(is_own, later), hints),) if hints else ()
        assumed = map_nodes(stmt.body, Substitution(dict.fromkeys(guards, TRUE)))
        return replace(stmt, body=(*asking, If(is_own, assumed)))

    return tuple(map(visit, body))
