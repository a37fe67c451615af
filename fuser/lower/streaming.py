"""Streaming stores, for a CPU kernel that moves more than its caches hold.

A plain store first reads its cache line from memory. A streaming store of the whole line does
not, and leaves the caches to the inputs. Part of a line would cost more than it saves, so only
stores that provably fill lines stream.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import replace

from fuser.ir import Sizes
from fuser.lower.kernel import Block, For, Kernel, Stmt, map_bodies, roots
from fuser.lower.linearize import buffer_of
from fuser.lower.prefetch import LINE
from fuser.symbolic import (
    TRUE,
    Node,
    Op,
    bounds,
    const_factor,
    node,
    simplify,
    split_constant,
    split_terms,
)
from fuser.target import Target

CACHED = 32 << 20  # bytes; a kernel that moves fewer leaves its results in cache, for the next
LARGE = 4 << 20  # bytes; a smaller result takes little from the traffic
SIZES = (16, 32, 64, 128, 256, 512)  # bytes of a store that can stream
PAGE = 4096  # bytes
OPEN_LINES = 2  # at one place in their pages; with more, a Zen 3 sends them out half full
LONG_RUN = 16  # lines, beside which a part of one at each end costs little


def stream_stores(kernel: Kernel, sizes: Sizes, target: Target) -> Kernel:
    if target.simt or target.vector_bytes < LINE // 2:  # Arm's cores stream by themselves
        return kernel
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
    """The aligned stores of `body` that fill lines, with their neighbours or the next trips'."""
    streams: dict[tuple[Node, Node], dict[int, Node]] = defaultdict(dict)
    for x in body:
        if isinstance(x, Node) and x.op is Op.STORE and buffer_of(x.operands[0]) in outputs:
            memory, offset, _, gate = x.operands
            itemsize = memory.dtype.itemsize
            if gate is TRUE and offset.lanes == 1 and x.lanes * itemsize in SIZES:
                base, start = split_constant(offset)
                # The instruction faults at any other address.
                if math.gcd(const_factor(base), start) % min(x.lanes, LINE // itemsize) == 0:
                    streams[memory, base][start] = x

    whole: set[Node] = set()
    for (memory, base), stores in streams.items():
        line = LINE // memory.dtype.itemsize
        runs = _runs(stores)
        places = Counter(x.start * memory.dtype.itemsize % PAGE for x in runs if len(x) % line)
        can_wait = max(places.values(), default=0) <= OPEN_LINES
        for run in runs:
            if loop and can_wait and _runs_on(base, run, loop, line):
                filled = run
            elif const_factor(base) % line == 0:
                filled = range(run.start + -run.start % line, run.stop - run.stop % line)
            else:
                continue
            whole.update(x for start, x in stores.items() if start in filled)
    return whole


def _runs(stores: dict[int, Node]) -> list[range]:
    """The elements that `stores` cover, given where each starts."""
    runs: list[range] = []
    for start in sorted(stores):
        first = runs.pop().start if runs and runs[-1].stop == start else start
        runs.append(range(first, start + stores[start].lanes))
    return runs


def _runs_on(base: Node, run: range, loop: For, line: int) -> bool:
    """Whether each trip goes on where the last stopped, so that few lines or none are cut."""
    fixed, varying = split_terms(base, loop.index)
    if 2 * len(run) < line or varying is not simplify(loop.index * len(run)):
        return False
    length = loop.extent * len(run)
    ends = (const_factor(fixed), run.start, const_factor(length))
    return all(x % line == 0 for x in ends) or bounds(length)[0] >= LONG_RUN * line
