"""Software prefetch for the loops of a CPU kernel that stream through large buffers.

A core's own prefetchers stop at each page, lose count of many streams, and idle while a row that
is already in cache is worked on. So an innermost loop asks for what it will need some trips on,
and a second pass over a row asks for the next row. It runs on linearized kernels, where the
loops of reductions are statements too.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from fuser.lower.kernel import Block, For, If, Kernel, Stmt, loops_in, roots
from fuser.symbolic import ONE, DataType, Node, Op, node, split_constant, split_terms, substitute

LINE = 64  # bytes
AHEAD = 2048  # bytes of one stream: about what memory delivers in the time that it takes to answer
LARGE = 1 << 20  # bytes; a smaller buffer is probably in cache
LONGEST_ROW = 1 << 16  # bytes; a longer one would push out the row that is in use
# Dot products for each byte of a dense stream. A loop with no more keeps memory busy with its own
# loads, and hints only get in their way.
LIGHT_DOTS = 2


def prefetch(kernel: Kernel) -> Kernel:
    large = {
        x.node
        for x in kernel.buffers
        if not x.size.is_const or x.size.arg * x.node.dtype.itemsize >= LARGE
    }

    def visit(body: Block, seen: set[Node]) -> Block:
        """`seen` holds the buffers that earlier loops of the same row have gone through."""
        new: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, If):
                stmt = If(
                    stmt.condition, visit(stmt.body, set(seen)), visit(stmt.otherwise, set(seen))
                )
            elif isinstance(stmt, For):
                if any(loops_in(stmt.body)):
                    inner = visit(stmt.body, set(seen))
                else:
                    inner = _with_prefetches(stmt.body, stmt, large, seen)
                seen |= {x.operands[0] for x in roots(inner) if x.op is Op.LOAD}
                stmt = replace(stmt, body=inner)
            new.append(stmt)
        return tuple(new)

    return replace(kernel, body=visit(kernel.body, set())) if large else kernel


def _with_prefetches(body: Block, loop: For, large: set[Node], seen: set[Node]) -> Block:
    streams: dict[tuple[Node, Node], list[Node]] = defaultdict(list)  # by buffer and base
    for x in body:
        match x:
            case Node(op=Op.LOAD | Op.STORE, operands=(memory, offset, *_)) if (
                memory in large and offset.lanes == 1
            ):
                streams[memory, split_constant(offset)[0]].append(x)

    steps = {x: substitute(split_terms(x[1], loop.index)[1], {loop.index: ONE}) for x in streams}
    dotted = sum(4 * x.lanes for x in body if isinstance(x, Node) and x.op is Op.DOT)
    for stream, accesses in streams.items():
        lanes = sum(x.lanes for x in accesses)
        if 0 < dotted <= LIGHT_DOTS * lanes and steps[stream].uniform_value == lanes:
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
        lines: set[int] = set()
        for access in accesses:
            offset = access.operands[1]
            line = split_constant(offset)[1] * itemsize // LINE
            if line not in lines:
                lines.add(line)
                ahead = offset + trips * step.arg
                hint = node(Op.PREFETCH, DataType.Null, (memory, ahead), access.op is Op.STORE)
                before[access] = (ahead, hint)

    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, If):
            return (replace(stmt, body=_with_prefetches(stmt.body, loop, large, seen)),)
        return (*before.get(stmt, ()), stmt)

    return tuple(new for stmt in body for new in visit(stmt))
