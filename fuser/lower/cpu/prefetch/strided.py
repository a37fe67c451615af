"""Software prefetch for strided streams: the rows of a tile, or of a permuted tensor.

Such a stream covers a short run of memory and then jumps, so the bytes just past the run are of no
use. What it needs next is the same place at a later trip of an enclosing loop, or in the next
block. This pass follows `prefetch`, and replaces its hints for those streams, in nests that make
one pass over their data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fuser.integers import ceil_div
from fuser.lower.cpu.streams import (
    AHEAD,
    Stream,
    hints_for,
    reach,
    streams_in,
    with_hints,
    worth_prefetching,
)
from fuser.lower.kernel import (
    Block,
    For,
    Hint,
    If,
    Kernel,
    Stmt,
    loops_in,
    map_bodies,
    roots,
)
from fuser.symbolic import DIVISIONS, DataType, Node, Op, simplify, substitute, walk
from fuser.target import Target

# A run or a loop is long if it spans so many prefetch distances: most of its hints fall inside it.
LONG = 4
MOSTLY = 7 / 8  # of a row that runs on into the next; its ends may lie outside the loop


def prefetch_strided(kernel: Kernel, target: Target, legalize: Callable[[Node], Node]) -> Kernel:
    large = worth_prefetching(kernel, target)

    def visit(body: Block, indices: tuple[Node, ...], known: set[Node]) -> Block:
        """`indices` are as for `_look_ahead`, and enclosing scopes have computed `known`."""
        loops = [x for x in body if isinstance(x, For) and not _only_clears(x, kernel)]
        if len(loops) > 1 or any(x.reductions for x in loops):
            return body
        if len(indices) > 1 and not any(loops_in(body)):
            hints: dict[Node, tuple[Node, ...]] = {}
            streams = streams_in(body, large)
            long_run = LONG * reach(streams, target)
            for stream in streams:
                if (distance := _look_ahead(stream, indices, long_run)) is not None:
                    hints.update(hints_for(stream, legalize(distance), Hint.read_later))
            body = with_hints(body, hints, known)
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


def _only_clears(loop: For, kernel: Kernel) -> bool:
    """Whether it touches no tensor, as the loop that sets a scan's carries does not."""
    tensors = {x.node for x in kernel.buffers}
    return kernel.has_scans and not loop.reductions and tensors.isdisjoint(walk(roots(loop.body)))


def _look_ahead(stream: Stream, indices: Sequence[Node], long_run: int) -> Node | None:
    """How far on the stream will be in a while, or None if it runs on or cannot be followed.

    `indices` are those of the enclosing loops, innermost first, and then the block's. Going
    outwards, the loops first extend one dense run. From the one that breaks it, the first that is
    long enough to look ahead in gives the distance, and the block always is.
    """
    base = stream.base
    if any(x.op in (Op.LOAD, Op.REDUCE) for x in walk([base])):
        return None

    def distance(index: Node, trips: int) -> Node:
        return simplify(substitute(base, {index: index + trips}) - base)

    ahead = AHEAD // stream.itemsize
    taken = stream.elements  # in one trip of the loop at hand
    run = min(x.lanes for x in stream.accesses)  # of those, how many are known to be neighbours
    is_dense = True
    for index in (x for x in indices if x in base.free):
        if is_dense and run * stream.itemsize >= long_run:
            return None
        step, extent = distance(index, 1), index.operands[0]
        is_dense = is_dense and step.is_const and abs(step.arg) * MOSTLY <= taken
        trips = ceil_div(ahead, taken)
        is_long = index is indices[-1] or not extent.is_const or extent.arg >= LONG * trips
        if is_long and not is_dense:
            later = distance(index, trips)
            return None if any(map(_is_slow, walk([later]))) else later
        if not extent.is_const:
            return None
        taken *= extent.arg
        run = abs(step.arg) * extent.arg if is_dense else 0
    return None


def _is_slow(x: Node) -> bool:
    """Hints are worked out in the innermost loop, where a real division would show.

    So would a resampling's index of 32 bits, whose rows mostly run on from each other anyway.
    """
    return x.dtype is DataType.Int32 or (x.op in DIVISIONS and not x.operands[1].is_const)
