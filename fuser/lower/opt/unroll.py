"""Unrolling: a short loop becomes a copy of its body for each trip.

Guards and choices that depend on the trip then become constants, which is how a seam disappears.
Nodes are interned, so the copies share whatever they have in common.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

from fuser.errors import ScheduleError
from fuser.ir import TILE, ParallelType
from fuser.lower.cpu.dots import is_dot, paired_loops
from fuser.lower.kernel import Block, For, Kernel, Stmt, map_bodies, map_nodes, replacing
from fuser.lower.opt.reductions import fold_copies
from fuser.symbolic import (
    DataType,
    Node,
    Op,
    Substitution,
    const,
    walk,
)
from fuser.target import Target

LONGEST_PLAIN_SUM = 32  # terms; see `_is_long`


def unroll(kernel: Kernel, target: Target) -> Kernel:
    """A GPU thread's arithmetic is scalar, so there the loops over lanes are unrolled too.

    On a CPU, dot products stay whole, for the vectoriser.
    """
    types = TILE if target.simt else (ParallelType.unroll,)

    def expand(body: Block) -> Block:
        return tuple(new for stmt in body for new in visit(stmt))

    def visit(stmt: Stmt) -> Block:
        if not (isinstance(stmt, For) and stmt.parallel in types):
            return (map_bodies(stmt, expand),)
        trips = range(constant_extent(stmt.index, stmt.parallel))
        copies = (map_nodes(stmt.body, Substitution({stmt.index: const(at)})) for at in trips)
        return expand(tuple(chain(*copies)))

    folded = {x for x, kind in kernel.folded.items() if kind in types and constant_extent(x, kind)}

    pairs = paired_loops(kernel.body, target) if kernel.has_products else set()

    def fold(x: Node) -> Node | None:
        may_be_dot = not target.simt and (x.dtype is DataType.Int32 or x.operands[2] in pairs)
        if x.operands[2] not in folded or (may_be_dot and (is_dot(x) or _is_long(x))):
            return None
        return fold_copies(x, target.simt)

    body = map_nodes(kernel.body, replacing(Op.REDUCE, fold)) if folded else kernel.body
    return replace(kernel, body=expand(body))


def _is_long(x: Node) -> bool:
    """Whether `x` is a long sum of bytes that was marked for dot products, but cannot use them.

    It is better left a loop than copied so many times.
    """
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
