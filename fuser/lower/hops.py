"""Software prefetch for streams that hop: the rows of a tile, or of a permuted tensor.

What lies behind such a short run of memory is not what the kernel needs next. That is at the same
place in a later trip of an enclosing loop, or in the next block. This pass follows `prefetch`, and
replaces its hints for those streams, in nests that make one pass over their data.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from fuser.lower.kernel import Block, For, Hint, If, Kernel, Stmt, loops_in, map_bodies, roots
from fuser.lower.linearize import inputs_of, is_leaf, postorder
from fuser.lower.prefetch import AHEAD, LARGE, LINE
from fuser.symbolic import DataType, Node, Op, node, simplify, split_constant, substitute, walk

LONG_RUN = 4  # in distances ahead; so much of such a run is asked for in time that it will do

_DIVISIONS = (Op.TRUNCDIV, Op.TRUNCMOD, Op.FLOORDIV, Op.FLOORMOD)


def prefetch_hops(kernel: Kernel, legalize: Callable[[Node], Node]) -> Kernel:
    large = {
        x.node
        for x in kernel.buffers
        if not x.size.is_const or x.size.arg * x.node.dtype.itemsize >= LARGE
    }

    def visit(body: Block, indices: tuple[Node, ...], known: set[Node]) -> Block:
        """`known` holds what the enclosing scopes have computed."""
        loops = [x for x in body if isinstance(x, For)]
        if len(loops) > 1 or any(x.reductions for x in loops):
            return body
        if len(indices) > 1 and not any(loops_in(body)):
            body = _with_hints(body, indices, large, known, legalize)
        new: list[Stmt] = []
        known = set(known)
        for stmt in body:
            if isinstance(stmt, For):
                stmt = replace(stmt, body=visit(stmt.body, (stmt.index, *indices), known))
            elif isinstance(stmt, If):
                stmt = map_bodies(stmt, lambda arm: visit(arm, indices, known))
            else:
                known.add(stmt)
            new.append(stmt)
        return tuple(new)

    block = {x for root in roots(kernel.body) for x in root.free if x.op is Op.HARDWARE}
    if not large or len(block) != 1:
        return kernel
    return replace(kernel, body=visit(kernel.body, tuple(block), set()))


def _with_hints(
    body: Block,
    indices: Sequence[Node],
    large: set[Node],
    known: set[Node],
    legalize: Callable[[Node], Node],
) -> Block:
    streams: dict[tuple[Node, Node], list[Node]] = defaultdict(list)  # by buffer and base
    for x in body:
        match x:
            case Node(op=Op.LOAD | Op.STORE, operands=(memory, offset, *_)) if (
                memory in large and offset.lanes == 1
            ):
                streams[memory, split_constant(offset)[0]].append(x)

    hints: dict[Stmt, list[Node]] = {}
    for (memory, base), accesses in streams.items():
        if (distance := _hop(base, indices, accesses)) is None:
            continue
        lines = {
            split_constant(x.operands[1])[1] * memory.dtype.itemsize // LINE: x for x in accesses
        }
        for x in lines.values():
            ahead = x.operands[1] + legalize(distance)
            kind = Hint.write if x.op is Op.STORE else Hint.read_later
            hints[x] = [
                node(Op.PREFETCH, DataType.Null, (memory, ahead + first if first else ahead), kind)
                for first in range(0, x.lanes, LINE // memory.dtype.itemsize)
            ]

    hopping = {each[0].operands[0] for each in hints.values()}
    new: list[Stmt] = []
    known = set(known)
    for stmt in body:
        if isinstance(stmt, Node):
            if stmt in known or (stmt.op is Op.PREFETCH and stmt.operands[0] in hopping):
                continue
            if stmt in hints:
                needed = postorder(hints[stmt], lambda x: () if x in known else inputs_of(x))
                new += (x for x in needed if not is_leaf(x) and x not in known)
                known.update(needed)
            if stmt.dtype is DataType.Index:
                known.add(stmt)
        new.append(stmt)
    return tuple(new)


def _hop(base: Node, indices: Sequence[Node], accesses: Sequence[Node]) -> Node | None:
    """How far on the stream will be in a while, or None if it simply runs on.

    `indices` are those of the enclosing loops, innermost first, and then the block's.
    """
    if any(x.op in (Op.LOAD, Op.REDUCE) for x in walk([base])):
        return None

    def distance(index: Node, trips: int) -> Node:
        return simplify(substitute(base, {index: index + trips}) - base)

    ahead = AHEAD // accesses[0].operands[0].dtype.itemsize
    taken = sum(x.lanes for x in accesses)  # elements, in one trip of the loop at hand
    run = min(x.lanes for x in accesses)  # of those, how many are known to be neighbours
    is_dense = True
    for index in (x for x in indices if x in base.free):
        if is_dense and run >= LONG_RUN * ahead:
            return None
        step, extent = distance(index, 1), index.operands[0]
        is_dense = is_dense and step.is_const and abs(step.arg) <= taken
        trips = -(-ahead // taken)
        # In a short loop, too many of the hints would fall past its end.
        is_long = not extent.is_const or extent.arg >= LONG_RUN * trips
        if not is_dense and (index is indices[-1] or is_long):
            hop = distance(index, trips)
            return None if any(map(_is_slow, walk([hop]))) else hop
        if not extent.is_const:
            return None
        taken *= extent.arg
        run = abs(step.arg) * extent.arg if is_dense else 0
    return None


def _is_slow(x: Node) -> bool:
    """Hints are worked out in the innermost loop, where a real division would show."""
    return x.op in _DIVISIONS and not x.operands[1].is_const
