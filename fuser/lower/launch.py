"""The launch: parallel loops become hardware indices.

Loop nests that exchange nothing each own a range of blocks, which is how outputs of different
shapes share a kernel. A hardware index that a store has no loop for is held to zero.

Where threads wait for each other, none may skip a loop that is shorter than the block. The spare
threads repeat its last trip, and store nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fuser.ir import BLOCK, GRID, ParallelType
from fuser.lower.kernel import Block, For, If, Kernel, Stmt, loops_in, map_bodies, map_nodes
from fuser.lower.reductions import fold_threads, rewrite_reductions
from fuser.symbolic import ONE, TRUE, ZERO, DataType, Node, Op, Substitution, apply, node, simplify
from fuser.target import Target

_X = ParallelType.grid_x


def assign_hardware(kernel: Kernel, target: Target) -> Kernel:
    """Give `kernel` its grid and block, and leave no parallel loop in it."""
    extents = dict.fromkeys(GRID + BLOCK, ONE)
    for loop in _parallel_loops(kernel.body):
        extents[loop.parallel] = simplify(apply(Op.MAX, extents[loop.parallel], loop.extent))
    across = {x: parallel for x, parallel in kernel.folded.items() if parallel in GRID + BLOCK}
    for index, parallel in across.items():
        extents[parallel] = simplify(apply(Op.MAX, extents[parallel], index.operands[0]))
    nests = _independent_nests(kernel.body)
    if nests:
        extents[_X] = simplify(sum((count for count, _ in nests), ZERO))

    indices = {
        parallel: simplify(node(Op.HARDWARE, DataType.Index, (extent,), parallel.value))
        for parallel, extent in extents.items()
    }
    binder = _Binder({x.node: x.shared for x in kernel.arrays}, kernel.is_cooperative)
    if nests:
        body: Block = ()
        end = extents[_X]
        for count, nest in reversed(nests):
            start = simplify(end - count)
            own = indices | {_X: _within(indices[_X] - start, count, indices[_X])}
            inner = binder.bind((nest,), own)
            body = (If(indices[_X] < end, inner, body),) if body else inner
            end = start
    else:
        body = binder.bind(kernel.body, indices)
    x, y, z = (extents[parallel] for parallel in GRID)
    width, height, depth = (extents[parallel].arg for parallel in BLOCK)
    thread = indices[ParallelType.block_x]
    if across:
        body = rewrite_reductions(
            body, lambda x: fold_threads(x, thread) if x.operands[2] in across else None
        )
    body = map_nodes(body, simplify)
    return replace(kernel, body=body, grid=(x, y, z), block=(width, height, depth))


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


@dataclass(frozen=True)
class _Binder:
    is_shared: dict[Node, bool]  # by array
    is_cooperative: bool

    def bind(self, body: Block, unused: dict[ParallelType, Node], live: Node = TRUE) -> Block:
        """Replace the parallel loops by the hardware indices that no enclosing loop has taken.

        `live` is false for the spare threads.
        """
        return tuple(new for stmt in body for new in self._visit(stmt, unused, live))

    def _visit(self, stmt: Stmt, unused: dict[ParallelType, Node], live: Node) -> Block:
        match stmt:
            case For(index, inner, parallel) if parallel in GRID + BLOCK:
                others = {other: x for other, x in unused.items() if other is not parallel}
                hardware = unused[parallel]
                inside = simplify(hardware < stmt.extent)
                if self.is_cooperative and parallel in BLOCK and inside is not TRUE:
                    last = Substitution({index: apply(Op.MIN, hardware, stmt.extent - 1)})
                    return map_nodes(self.bind(inner, others, live & inside), last)
                own = Substitution({index: _within(hardware, stmt.extent, hardware)})
                return (If(inside, map_nodes(self.bind(inner, others, live), own)),)
            case For() | If():
                return (map_bodies(stmt, lambda inner: self.bind(inner, unused, live)),)
            case Node(op=Op.STORE, operands=(memory, *rest, gate)) if self.is_shared.get(
                memory, True
            ):
                for parallel, index in unused.items():
                    if parallel in BLOCK or memory not in self.is_shared:
                        gate = gate & (index < 1)
                return (stmt.with_operands((memory, *rest, gate & live)),)
        return (stmt,)


def _within(value: Node, extent: Node, hardware: Node) -> Node:
    """`value`, known to lie in [0, extent)."""
    if simplify(value) is hardware and hardware.operands[:1] == (extent,):
        return hardware
    return simplify(node(Op.WITHIN, DataType.Index, (extent, value)))


def _parallel_loops(body: Block) -> Iterator[For]:
    return (loop for loop in loops_in(body) if loop.parallel in GRID + BLOCK)
