"""A row that is read again is read backwards, since its end is what the L2 still holds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fuser.ir import ParallelType
from fuser.lower.kernel import Block, For, Kernel, Stmt, map_bodies, map_nodes, postorder, roots
from fuser.symbolic import Node, Op, Substitution, walk


def reread_backwards(kernel: Kernel) -> Kernel:
    """Reverse each serial loop that loads what a reduction's loop has just gone through.

    Its trips may run in any order, since they only store outputs, which nothing reads yet.
    """
    serial = {x for x, parallel in kernel.folded.items() if parallel is ParallelType.serial}
    outputs = {x.node for x in kernel.buffers if x.written}

    def reads_again(loop: For) -> bool:
        stores = [x for x in roots(loop.body) if x.op is not Op.LOOP]
        if not all(x.op is Op.STORE and x.operands[0] in outputs for x in stores):
            return False
        own = postorder(stores, lambda x: () if x.op is Op.REDUCE else x.operands)
        before = [x for x in own if x.op is Op.REDUCE]
        if any(loop.index in x.free for x in before):
            return False
        terms = [
            x.operands[1] for x in walk(before) if x.op is Op.REDUCE and x.operands[2] in serial
        ]
        return not _loaded(own).isdisjoint(_loaded(walk(terms)))

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.parallel is ParallelType.serial and reads_again(stmt):
            backwards = Substitution({stmt.index: stmt.extent - 1 - stmt.index})
            stmt = replace(stmt, body=map_nodes(stmt.body, backwards))
        return map_bodies(stmt, enter)

    def enter(body: Block) -> Block:
        return tuple(map(visit, body))

    return replace(kernel, body=enter(kernel.body)) if serial else kernel


def _loaded(nodes: Iterable[Node]) -> set[Node]:
    return {x.operands[0] for x in nodes if x.op is Op.LOAD}
