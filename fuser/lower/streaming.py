"""Streaming stores, for a CPU kernel that moves more than its caches hold.

A plain store first reads its cache line from memory. A streaming store of the whole line does
not, and leaves the caches to the inputs. Part of a line would cost more than it saves, so only
stores that provably fill aligned lines stream.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from fuser.ir import Sizes
from fuser.lower.kernel import Block, For, Kernel, Stmt, map_bodies, roots
from fuser.lower.linearize import buffer_of
from fuser.lower.prefetch import LINE
from fuser.symbolic import TRUE, Node, Op, const_factor, node, simplify, split_constant, split_terms

CACHED = 32 << 20  # bytes; a kernel that moves fewer leaves its results in cache, for the next
LARGE = 4 << 20  # bytes; a smaller result takes little from the traffic


def stream_stores(kernel: Kernel, sizes: Sizes) -> Kernel:
    nbytes = {x.node: sizes.estimate(x.size) * x.node.dtype.itemsize for x in kernel.buffers}
    if sum(nbytes.values()) <= CACHED:
        return kernel
    read = {buffer_of(x.operands[0]) for x in roots(kernel.body) if x.op is Op.LOAD}
    aligned = {x.node for x in kernel.buffers if x.written and x.alignment % LINE == 0}
    outputs = {x for x in aligned - read if nbytes[x] >= LARGE}
    streamed: set[Node] = set()

    def mark(body: Block, loop: For | None) -> Block:
        whole = _whole_lines(body, loop, outputs)
        streamed.update(buffer_of(x.operands[0]) for x in whole)

        def visit(stmt: Stmt) -> Stmt:
            if isinstance(stmt, Node):
                is_whole = stmt in whole
                return (
                    node(stmt.op, stmt.dtype, stmt.operands, True, stmt.lanes) if is_whole else stmt
                )
            return map_bodies(stmt, lambda x: mark(x, stmt if isinstance(stmt, For) else loop))

        return tuple(map(visit, body))

    def without_hints(body: Block) -> Block:
        return tuple(
            map_bodies(x, without_hints)
            for x in body
            if not (isinstance(x, Node) and x.op is Op.PREFETCH and x.operands[0] in streamed)
        )

    return replace(kernel, body=without_hints(mark(kernel.body, None))) if outputs else kernel


def _whole_lines(body: Block, loop: For | None, outputs: set[Node]) -> set[Node]:
    """The stores of `body` that fill lines: alone, with a neighbour, or with the next trip."""
    streams: dict[tuple[Node, Node], dict[int, Node]] = defaultdict(dict)
    for x in body:
        if isinstance(x, Node) and x.op is Op.STORE and buffer_of(x.operands[0]) in outputs:
            memory, offset, _, gate = x.operands
            if gate is TRUE and offset.lanes == 1:
                base, start = split_constant(offset)
                streams[memory, base][start] = x

    whole: set[Node] = set()
    for (memory, base), stores in streams.items():
        line = LINE // memory.dtype.itemsize
        half = line // 2
        by_trips = False
        if loop and const_factor(base) % line:
            base, varying = split_terms(base, loop.index)
            if varying is not simplify(loop.index * half):
                continue
            by_trips = True
        if const_factor(base) % line:
            continue
        for start, x in stores.items():
            if by_trips:
                fills = x.lanes == half and start % line == 0
            elif x.lanes == half and start % half == 0:
                fills = (other := stores.get(start ^ half)) is not None and other.lanes == half
            else:
                fills = x.lanes == line and start % line == 0
            if fills:
                whole.add(x)
    return whole
