"""Software prefetch for the loops of a CPU kernel that stream through large buffers.

A core's own prefetchers stop at each page, lose count of many streams, and idle while a row that
is already in cache is worked on. So an innermost loop asks for what it will need some trips on,
and a second pass over a row asks for the next row. The pass with the most arithmetic also asks
for the row that is about to be written. This runs on linearized kernels, where the
loops of reductions are statements too.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from fuser.lower.kernel import Block, For, If, Kernel, Stmt, loops_in, map_bodies, roots
from fuser.lower.linearize import inputs_of, is_leaf, postorder
from fuser.symbolic import (
    ONE,
    DataType,
    Node,
    Op,
    node,
    simplify,
    split_constant,
    split_terms,
    substitute,
)

LINE = 64  # bytes
AHEAD = 2048  # bytes of one stream: about what memory delivers in the time that it takes to answer
LARGE = 1 << 20  # bytes; a smaller buffer is probably in cache
LONGEST_ROW = 1 << 18  # bytes; a longer one would push out the row that is in use
# Dot products for each byte of a dense stream. A loop with no more keeps memory busy with its own
# loads, and hints only get in their way.
LIGHT_DOTS = 2
LIGHT_OPS = 0.5  # likewise, the operations for each byte of a single pass
FEW_STREAMS = 4  # that a core follows by itself

# The buffers that earlier passes have read, each with the loop over its rows; None for blocks.
Seen = dict[Node, Node | None]


def prefetch(kernel: Kernel) -> Kernel:
    large = {
        x.node
        for x in kernel.buffers
        if not x.size.is_const or x.size.arg * x.node.dtype.itemsize >= LARGE
    }

    def visit(body: Block, row: Node | None, seen: Seen) -> Block:
        new: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, If):
                stmt = map_bodies(stmt, lambda arm: visit(arm, row, dict(seen)))
            elif isinstance(stmt, For):
                if any(loops_in(stmt.body)):
                    inner = visit(stmt.body, stmt.index, dict(seen))
                else:
                    inner = _with_prefetches(stmt.body, stmt, large, seen)
                for x in roots(inner):
                    if x.op is Op.LOAD:
                        seen.setdefault(x.operands[0], row)
                stmt = replace(stmt, body=inner)
            new.append(stmt)
        return _ask_in_longest_pass(tuple(new))

    return replace(kernel, body=visit(kernel.body, None, {})) if large else kernel


def _ask_in_longest_pass(body: Block) -> Block:
    """Let the pass with the most arithmetic fetch the row that a later, shorter pass will write."""
    nests = {at: nest for at, x in enumerate(body) if isinstance(x, For) and (nest := _nest(x))}
    if len(nests) < 2:
        return body
    place = max(nests, key=lambda at: len(nests[at][-1].body))
    longest, hints = nests[place], list[Node]()
    for at, nest in nests.items():
        if at > place and [x.extent for x in nest] == [x.extent for x in longest]:
            indices = {x.index: y.index for x, y in zip(nest, longest)}
            for hint in nest[-1].body:
                if isinstance(hint, Node) and hint.op is Op.PREFETCH and hint.arg:
                    memory, ahead = hint.operands
                    if (moved := _renamed(ahead.operands[0], indices)) is not None:
                        hints.append(hint.with_operands((memory, moved)))
    if not hints:
        return body
    needed = [x for x in postorder(hints, inputs_of) if not is_leaf(x)]
    inner = {x.index for x in longest}
    stmt = replace(longest[-1], body=(*(x for x in needed if x.free & inner), *longest[-1].body))
    for outer in reversed(longest[:-1]):
        stmt = replace(outer, body=tuple(stmt if isinstance(x, For) else x for x in outer.body))
    return (*body[:place], *(x for x in needed if not x.free & inner), stmt, *body[place + 1 :])


def _renamed(offset: Node, indices: dict[Node, Node]) -> Node | None:
    """`offset` in other loops, if it is only arithmetic. Simplifying would undo its legalizing."""
    new = dict(indices)
    for x in postorder([offset], inputs_of):
        if x.op in (Op.LOAD, Op.REDUCE, Op.WITHIN):
            return None
        if not is_leaf(x):
            new[x] = x.with_operands(new.get(y, y) for y in x.operands)
    return new.get(offset, offset)


def _nest(loop: For) -> list[For]:
    """The loops of a pass, outermost first; if each is all that branches in the last.

    A loop that may be empty is no pass: a division in its offsets might not be safe outside it.
    """
    if not loop.extent.is_const:
        return []
    match [x for x in loop.body if not isinstance(x, Node)]:
        case []:
            return [loop]
        case [For() as inner] if nest := _nest(inner):
            return [loop, *nest]
    return []


def _step(offset: Node, index: Node) -> Node:
    return substitute(split_terms(offset, index)[1], {index: ONE})


def _next_row(base: Node, row: Node | None) -> int:
    """How many elements on the next row lies, or 0 if that is not one known distance."""
    if row is None:
        row = next((x for x in base.free if x.op is Op.HARDWARE), None)
    if row is None or not (step := _step(base, row)).is_const:
        return 0
    return step.arg if split_terms(base, row)[1] is simplify(row * step) else 0


def _with_prefetches(body: Block, loop: For, large: set[Node], seen: Seen) -> Block:
    streams: dict[tuple[Node, Node], list[Node]] = defaultdict(list)  # by buffer and base
    for x in body:
        match x:
            case Node(op=Op.LOAD | Op.STORE, operands=(memory, offset, *_)) if (
                memory in large and offset.lanes == 1
            ):
                streams[memory, split_constant(offset)[0]].append(x)

    steps = {x: _step(x[1], loop.index) for x in streams}
    dotted = sum(4 * x.lanes for x in body if isinstance(x, Node) and x.op is Op.DOT)
    for stream, accesses in streams.items():
        lanes = sum(x.lanes for x in accesses)
        if 0 < dotted <= LIGHT_DOTS * lanes and steps[stream].uniform_value == lanes:
            return body

    is_dense = all(steps[x].uniform_value == sum(y.lanes for y in streams[x]) for x in streams)
    if 0 < len(streams) <= FEW_STREAMS and is_dense and not (seen or loop.reductions):
        vectors = [x for x in body if isinstance(x, Node) and x.lanes > 1]
        operations = sum(x.lanes for x in vectors if x.op not in (Op.LOAD, Op.STORE, Op.SPLAT))
        moved = sum(steps[x].arg * x[0].dtype.itemsize for x in streams)
        if operations <= LIGHT_OPS * moved:
            return body

    before: dict[Stmt, Block] = {}
    for (memory, base), accesses in streams.items():
        step = steps[memory, base]
        if not step.is_const or step.arg == 0:
            continue
        itemsize = memory.dtype.itemsize
        each_trip = min(abs(step.arg), sum(x.lanes for x in accesses)) * itemsize
        trips = -(-AHEAD // each_trip)
        if memory in seen and loop.extent.is_const and loop.extent.arg * each_trip <= LONGEST_ROW:
            trips = max(trips, loop.extent.arg)
        distance = trips * step.arg
        next_row = _next_row(base, seen[memory]) if memory in seen else 0
        if abs(distance) < abs(next_row) <= LONGEST_ROW // itemsize:
            distance = next_row
        lines: set[int] = set()
        for access in accesses:
            offset = access.operands[1]
            start = split_constant(offset)[1]
            for first in range(0, access.lanes, LINE // itemsize):
                if (line := (start + first) * itemsize // LINE) not in lines:
                    lines.add(line)
                    place = (offset + first,) if first else ()
                    ahead = (place[0] if place else offset) + distance
                    hint = node(Op.PREFETCH, DataType.Null, (memory, ahead), access.op is Op.STORE)
                    before[access] = (*before.get(access, ()), *place, ahead, hint)

    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, If):
            return (replace(stmt, body=_with_prefetches(stmt.body, loop, large, seen)),)
        return (*before.get(stmt, ()), stmt)

    return tuple(new for stmt in body for new in visit(stmt))
