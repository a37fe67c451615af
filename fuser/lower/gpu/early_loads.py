"""In a small kernel, loads start before the barriers and stores that they need not wait for.

ptxas leaves a load behind a barrier, and in a dependent launch behind a store. A product's weights
would then wait for the norm of its rows, and a bias for the sum of the warps. Each such wait is a
tenth of the time.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import TypeGuard

from fuser.ir import ParallelType
from fuser.lower.kernel import (
    Block,
    For,
    If,
    Kernel,
    Stmt,
    inputs_of,
    is_leaf,
    map_bodies,
    postorder,
)
from fuser.symbolic import DataType, Node, Op, walk
from fuser.target import WORD_BYTES, Target

WORDS_THROUGH_A_LOOP = 4  # that a product's thread can keep for later without spilling

_WAITS = (Op.VERSION, Op.EXCHANGE, Op.STORE)


def load_early(kernel: Kernel, target: Target) -> Kernel:
    """For a linearized kernel whose blocks are so few that it has registers for its loads."""
    if kernel.has_products:
        room, carried = (
            kernel.params.registers * 2 // 3 if kernel.params else 0,
            WORDS_THROUGH_A_LOOP,
        )
    else:  # no registers are set aside, so a loop may need them all
        threads, carried = kernel.resident * math.prod(kernel.block), 0
        room = min(target.registers // threads // 3, target.row_registers) if threads else 0
    if not (room and kernel.params):
        return kernel
    inputs = {x.node for x in kernel.buffers if not x.written}
    is_cascade = bool(kernel.params.cascade)

    def visit(body: Block) -> Block:
        wait = next((at for at, x in enumerate(body) if _waits(x)), None)
        if wait is None:
            return tuple(map_bodies(x, visit) for x in body)
        loads = (at + 1 for at, x in enumerate(body[:wait]) if _loads(x, inputs))
        start = max(loads, default=wait)
        early = _early(body[start:], inputs, room, carried)
        body = (*body[:start], *early, *_without(body[start:], early))
        # A cascade's values would wait for each chunk's peak.
        return tuple(map_bodies(x, visit) for x in body) if is_cascade else body

    return replace(kernel, body=visit(kernel.body))


def _early(body: Block, inputs: Collection[Node], room: int, carried: int) -> dict[Node, None]:
    """The first loads that fill `room` words, each after the indices that it needs.

    Only `carried` of those words may come from behind a loop or a branch.
    """
    stmts = [y for x in body for y in (x.body if _picks_a_warp(x) else (x,))]
    later = {x for x in stmts if isinstance(x, Node)}
    early: dict[Node, None] = {}
    for stmt in stmts:
        if isinstance(stmt, For | If):
            room = min(room, carried)
        elif room > 0 and _loads(stmt, inputs) and _needs_only_indices(stmt):
            # Other warps may load what one of them would, unless that depends on the warp.
            is_safe = stmt in body or not any(map(_is_warp, stmt.free))
            room -= max(1, stmt.lanes * stmt.dtype.itemsize // WORD_BYTES)
            if is_safe and room >= 0:
                needed = postorder([stmt], lambda x: (y for y in inputs_of(x) if y in later))
                early |= dict.fromkeys(needed)
    return early


def _without(body: Block, moved: Collection[Node]) -> Block:
    kept = (x for x in body if not (isinstance(x, Node) and x in moved))
    return tuple(replace(x, body=_without(x.body, moved)) if _picks_a_warp(x) else x for x in kept)


def _waits(stmt: Stmt) -> bool:
    return isinstance(stmt, For) or (isinstance(stmt, Node) and stmt.op in _WAITS)


def _loads(stmt: Stmt, inputs: Collection[Node]) -> TypeGuard[Node]:
    return isinstance(stmt, Node) and stmt.op is Op.LOAD and stmt.operands[0] in inputs


def _needs_only_indices(load: Node) -> bool:
    _, offset, gate, fallback = load.operands
    kinds, data = (DataType.Index, DataType.Bool), (Op.LOAD, Op.REDUCE)
    is_plain = all(x.dtype in kinds and x.op not in data for x in walk([offset, gate]))
    return is_plain and is_leaf(fallback)


def _is_warp(x: Node) -> bool:
    return x.op is Op.HARDWARE and x.arg == ParallelType.block_z.value


def _picks_a_warp(stmt: Stmt) -> TypeGuard[If]:
    """Whether it is the branch by which the first warp stores the results of all."""
    if not isinstance(stmt, If) or stmt.otherwise or stmt.condition.op is not Op.LT:
        return False
    warp, end = stmt.condition.operands
    return _is_warp(warp) and end.uniform_value == 1
