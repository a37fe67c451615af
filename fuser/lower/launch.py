"""The launch: parallel loops become hardware indices.

Loop nests that exchange nothing each own a range of blocks, which is how outputs of different
shapes share a kernel. On a CPU, those that read one input take turns instead, so that each finds
in the cache what the other has just read. A hardware index that a store has no loop for is held to
zero.

Where threads wait for each other, none may skip a loop that is shorter than the block. The spare
threads repeat its last trip, and store nothing.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby

from fuser.ir import BLOCK, GRID, ParallelType
from fuser.lower.kernel import (
    Block,
    For,
    If,
    Kernel,
    Stmt,
    buffer_of,
    loops_in,
    map_bodies,
    map_nodes,
    replacing,
    roots,
)
from fuser.lower.opt.reductions import fold_threads
from fuser.symbolic import (
    ONE,
    TRUE,
    ZERO,
    DataType,
    Node,
    Op,
    Substitution,
    apply,
    node,
    simplify,
    walk,
)

_X, _Z = ParallelType.grid_x, ParallelType.block_z


def assign_hardware(kernel: Kernel, simt: bool) -> Kernel:
    """Give `kernel` its grid and block, and leave no parallel loop in it."""
    extents = dict.fromkeys(GRID + BLOCK, ONE)
    for loop in _parallel_loops(kernel.body):
        extents[loop.parallel] = simplify(apply(Op.MAX, extents[loop.parallel], loop.extent))
    across = {x: parallel for x, parallel in kernel.folded.items() if parallel in GRID + BLOCK}
    for index, parallel in across.items():
        extents[parallel] = simplify(apply(Op.MAX, extents[parallel], index.operands[0]))
    nests = _independent_nests(kernel)
    if nests:
        extents[_X] = simplify(sum((count for count, _ in nests), ZERO))

    indices = {
        parallel: simplify(node(Op.HARDWARE, DataType.Index, (extent,), parallel.value))
        for parallel, extent in extents.items()
    }
    shared = {x.node for x in kernel.arrays if x.shared}
    local = {x.node for x in kernel.arrays} - shared
    binder = _Binder(local, shared, across, kernel.is_cooperative)
    body: Block = ()
    if not simt and _gain_by_turns(nests):
        start = ZERO
        for count, nest in nests:
            # Its blocks lie evenly among all, and `start` keeps those of small nests apart.
            place = (indices[_X] + 1) * count - 1 - start
            own = indices | {_X: _within(place // extents[_X], count, indices[_X])}
            body += (If(place % extents[_X] < count, binder.bind(nest, own)),)
            start += count
    elif nests:
        end = extents[_X]
        for count, nest in reversed(nests):
            start = simplify(end - count)
            own = indices | {_X: _within(indices[_X] - start, count, indices[_X])}
            inner = binder.bind(nest, own)
            body = (If(indices[_X] < end, inner, body),) if body else inner
            end = start
    else:
        body = binder.bind(kernel.body, indices)
    x, y, z = (extents[parallel] for parallel in GRID)
    width, height, depth = (extents[parallel].arg for parallel in BLOCK)

    def fold(root: Node) -> Node | None:
        if parallel := across.get(root.operands[2]):
            apart = 1 if parallel is ParallelType.block_x else width
            return fold_threads(root, indices[parallel], apart)
        return None

    if across:
        body = map_nodes(body, replacing(Op.REDUCE, fold))
    body = map_nodes(body, simplify)
    return replace(kernel, body=body, grid=(x, y, z), block=(width, height, depth))


def _independent_nests(kernel: Kernel) -> list[tuple[Node, Block]]:
    """The outermost statements, grouped by the arrays that they share, with each group's blocks.

    Empty if a loop over blocks lies inside another loop: then all must share the blocks.
    """
    inner = (x for stmt in kernel.body if isinstance(stmt, For) for x in loops_in(stmt.body))
    if any(loop.parallel is _X for loop in inner):
        return []
    arrays = {x.node for x in kernel.arrays}
    groups: list[tuple[set[Node], list[int]]] = []  # arrays, and the places of their users
    for at, stmt in enumerate(kernel.body):
        used, places = arrays.intersection(walk(roots((stmt,))) if arrays else ()), [at]
        for group in [x for x in groups if not used.isdisjoint(x[0])] if used else ():
            groups.remove(group)
            used, places = used | group[0], group[1] + places
        groups.append((used, places))
    nests = (tuple(kernel.body[at] for at in sorted(places)) for _, places in groups)
    return [(_count_blocks(nest), nest) for nest in nests]


def _gain_by_turns(nests: list[tuple[Node, Block]]) -> bool:
    """Whether nests of several blocks each read one buffer."""
    if len(nests) < 2 or not all(count.is_const and count.arg for count, _ in nests):
        return False
    reads = [
        {x.operands[0] for x in walk(roots(nest)) if x.op is Op.LOAD}
        for count, nest in nests
        if count.arg > 1
    ]
    return len(set().union(*reads)) < sum(map(len, reads))


def _count_blocks(nest: Block) -> Node:
    """A statement outside the loops over blocks needs one block, even if those loops are empty."""
    counts = (x.extent if isinstance(x, For) and x.parallel is _X else ONE for x in nest)
    return simplify(reduce(partial(apply, Op.MAX), counts))


@dataclass(frozen=True)
class _Binder:
    local: set[Node]  # the arrays of one thread
    shared: set[Node]  # and those of one block
    across: Container[Node]  # the variables of reductions that threads do by shuffles
    is_cooperative: bool

    def bind(self, body: Block, unused: dict[ParallelType, Node], live: Node = TRUE) -> Block:
        """Replace the parallel loops by the hardware indices that no enclosing loop has taken.

        `live` is false for the spare threads.
        """
        first, bound = unused.get(_Z, ZERO), list[Stmt]()
        others = {parallel: x for parallel, x in unused.items() if parallel is not _Z}
        # Neighbours share one branch, and so what they fold.
        for by_one, run in groupby(
            body, lambda x: first is not ZERO and self._only_stores_folds(x)
        ):
            inner = [new for x in run for new in self._visit(x, others if by_one else unused, live)]
            bound += [If(first < 1, tuple(inner))] if by_one else inner
        return tuple(bound)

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
            case Node(op=Op.STORE, operands=(memory, *rest, gate)) if memory not in self.local:
                # Threads that have no loop would all store the same, so only the first does. So
                # too for blocks, unless each has an array of its own.
                for parallel, index in unused.items():
                    if parallel in BLOCK or memory not in self.shared:
                        gate = gate & (index < 1)
                return (stmt.with_operands((memory, *rest, gate & live)),)
        return (stmt,)

    def _only_stores_folds(self, stmt: Stmt) -> bool:
        """Whether `stmt` stores what it folds from shared memory, which one warp can do for all."""
        if any(loop.parallel in (*GRID, _Z) for loop in loops_in((stmt,))):
            return False
        stores = [x for x in roots((stmt,)) if x.op in (Op.STORE, Op.VERSION)]
        arrays = self.local | self.shared
        if any(buffer_of(x.operands[0]) in arrays for x in stores):
            return False
        folds = [x for x in walk(stores) if x.op is Op.REDUCE]
        read = {buffer_of(x.operands[0]) for x in walk(folds) if x.op is Op.LOAD}
        is_own = not any(x.operands[2] in self.across for x in folds)
        return is_own and bool(read) and read <= self.shared


def _within(value: Node, extent: Node, hardware: Node) -> Node:
    """`value`, known to lie in [0, extent)."""
    if simplify(value) is hardware and hardware.operands[:1] == (extent,):
        return hardware
    return simplify(node(Op.WITHIN, DataType.Index, (extent, value)))


def _parallel_loops(body: Block) -> Iterator[For]:
    return (loop for loop in loops_in(body) if loop.parallel in GRID + BLOCK)
