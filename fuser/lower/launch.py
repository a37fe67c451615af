"""The launch: parallel loops become hardware indices.

Loop nests that exchange nothing each own a range of blocks, which is how outputs of different
shapes share a kernel. A hardware index that a store has no loop for is held to zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fuser.errors import ScheduleError
from fuser.ir import BLOCK, GRID, ParallelType
from fuser.lower.kernel import Block, For, If, Kernel, Stmt, loops_in, map_bodies, map_nodes
from fuser.lower.reductions import fold_threads, rewrite_reductions
from fuser.symbolic import ONE, ZERO, DataType, Node, Op, Substitution, apply, node, simplify
from fuser.target import Target

_X = ParallelType.grid_x
# CUDA's limits on the minor axes, the same on every GPU.
_LIMITS = {ParallelType.grid_y: 65535, ParallelType.grid_z: 65535, ParallelType.block_z: 64}


def assign_hardware(kernel: Kernel, target: Target) -> Kernel:
    """Give `kernel` its grid and block, and leave no parallel loop in it."""
    extents = dict.fromkeys(GRID + BLOCK, ONE)
    for loop in _parallel_loops(kernel.body):
        extents[loop.parallel] = simplify(apply(Op.MAX, extents[loop.parallel], loop.extent))
    across = {x: parallel for x, parallel in kernel.folded.items() if parallel in GRID + BLOCK}
    for index, parallel in across.items():
        extents[parallel] = simplify(apply(Op.MAX, extents[parallel], index.operands[0]))
    _check_cooperation(kernel, across, extents)
    nests = _independent_nests(kernel.body)
    if nests:
        extents[_X] = simplify(sum((count for count, _ in nests), ZERO))
    _check_limits(extents, target)

    indices = {
        parallel: simplify(node(Op.HARDWARE, DataType.Index, (extent,), parallel.value))
        for parallel, extent in extents.items()
    }
    private = {array.node for array in kernel.arrays}
    if nests:
        body: Block = ()
        end = extents[_X]
        for count, nest in reversed(nests):
            start = simplify(end - count)
            own = indices | {_X: _within(indices[_X] - start, count, indices[_X])}
            inner = _bind((nest,), own, private)
            body = (If(indices[_X] < end, inner, body),) if body else inner
            end = start
    else:
        body = _bind(kernel.body, indices, private)
    x, y, z = (extents[parallel] for parallel in GRID)
    width, height, depth = (extents[parallel].arg for parallel in BLOCK)
    thread = indices[ParallelType.block_x]
    if across:
        body = rewrite_reductions(
            body, lambda x: fold_threads(x, thread) if x.operands[2] in across else None
        )
    body = map_nodes(body, simplify)
    return replace(kernel, body=body, grid=(x, y, z), block=(width, height, depth))


def _check_cooperation(
    kernel: Kernel, across: dict[Node, ParallelType], extents: dict[ParallelType, Node]
) -> None:
    for index, parallel in across.items():
        extent = index.operands[0]
        is_power = extent.is_const and extent.arg.bit_count() == 1
        if parallel is not ParallelType.block_x or not is_power or extent is not extents[parallel]:
            raise ScheduleError(
                f"a reduction cannot run across {extent} of {parallel.name}: only across all of "
                "block_x, by a power of two. Across blocks, rfactor it and cut the fusion"
            )
    for loop in _parallel_loops(kernel.body) if kernel.is_cooperative else ():
        if loop.parallel in BLOCK and loop.extent is not extents[loop.parallel]:
            raise ScheduleError(
                f"a {loop.parallel.name} loop of {loop.extent} trips would leave some of the "
                f"{extents[loop.parallel]} threads out of a barrier: split all such loops alike"
            )


def _check_limits(extents: dict[ParallelType, Node], target: Target) -> None:
    block = [extents[parallel] for parallel in BLOCK]
    if not all(x.is_const for x in block) or math.prod(x.arg for x in block) > target.max_threads:
        raise ScheduleError(
            f"a block of {block} threads cannot be launched: split the thread loops by constants "
            f"whose product is at most {target.max_threads}"
        )
    for parallel, limit in _LIMITS.items():
        if (extent := extents[parallel]).is_const and extent.arg > limit:
            raise ScheduleError(
                f"a {parallel.name} loop of {extent} trips cannot be launched: split it to at "
                f"most {limit}, or put it on the x axis"
            )


def _independent_nests(body: Block) -> list[tuple[Node, Stmt]]:
    """Each outermost statement with its number of blocks, unless they must share blocks."""
    nests: list[tuple[Node, Stmt]] = []
    for stmt in body:
        if isinstance(stmt, For):
            if any(loop.parallel is _X for loop in _parallel_loops(stmt.body)):
                return []
            nests.append((stmt.extent if stmt.parallel is _X else ONE, stmt))
        elif isinstance(stmt, Node) and stmt.op is Op.VERSION:
            return []
        else:
            nests.append((ONE, stmt))
    return nests


def _bind(body: Block, unused: dict[ParallelType, Node], private: set[Node]) -> Block:
    """Replace the parallel loops by the hardware indices that no enclosing loop has taken."""

    def visit(stmt: Stmt) -> Block:
        match stmt:
            case For(index, inner, parallel) if parallel in GRID + BLOCK:
                if parallel not in unused:
                    raise ScheduleError(
                        f"two nested loops are both {parallel.name}: merge them, or change one"
                    )
                others = {other: x for other, x in unused.items() if other is not parallel}
                own = _within(unused[parallel], stmt.extent, unused[parallel])
                inner = map_nodes(_bind(inner, others, private), Substitution({index: own}))
                return (If(unused[parallel] < stmt.extent, inner),)
            case For() | If():
                return (map_bodies(stmt, lambda inner: _bind(inner, unused, private)),)
            case Node(op=Op.STORE, operands=(memory, *rest, gate)) if memory not in private:
                for index in unused.values():
                    gate = gate & (index < 1)
                return (stmt.with_operands((memory, *rest, gate)),)
        return (stmt,)

    return tuple(new for stmt in body for new in visit(stmt))


def _within(value: Node, extent: Node, hardware: Node) -> Node:
    """`value`, known to lie in [0, extent)."""
    if simplify(value) is hardware and hardware.operands[:1] == (extent,):
        return hardware
    return simplify(node(Op.WITHIN, DataType.Index, (extent, value)))


def _parallel_loops(body: Block) -> Iterator[For]:
    return (loop for loop in loops_in(body) if loop.parallel in GRID + BLOCK)
