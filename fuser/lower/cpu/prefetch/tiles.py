"""Software prefetch for a product's loop over k: it asks for the rows of the next tile.

Those all start anew, so a core's own prefetchers would meet each of them late. Hints compete with
the tile's loads, so they are few and evenly spread: where a trip takes only part of a line from
each row, it asks for one row, and the rows take turns. With lanes along k a tile is soon over, so
the hints go as many tiles ahead as fill a quarter of L1. Where tiles lie end to end, they are asked
for in the order of their memory.

This pass follows `prefetch`, and replaces its hints in those loops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fuser.integers import next_power_of_two
from fuser.lower.cpu.streams import (
    Stream,
    hints_for,
    start_of,
    streams_in,
    with_hints,
    worth_prefetching,
)
from fuser.lower.kernel import Block, For, Hint, If, Kernel, Stmt, loops_in, map_bodies
from fuser.symbolic import DataType, Node, Op, node, simplify, substitute
from fuser.target import WORD_BYTES, Target

_Hints = dict[Node, tuple[Node, ...]]  # by the access that they go before


def prefetch_tiles(kernel: Kernel, target: Target, legalize: Callable[[Node], Node]) -> Kernel:
    large = worth_prefetching(kernel, target)

    def visit(body: Block, around: tuple[Node, ...], known: set[Node]) -> Block:
        """`around` are the enclosing loops, innermost first, which have computed `known`."""
        new, known = list[Stmt](), set(known)
        for stmt in body:
            if isinstance(stmt, If):
                stmt = map_bodies(stmt, lambda arm: visit(arm, around, known))
            elif not isinstance(stmt, For):
                known.add(stmt)
            elif any(loops_in(stmt.body)):
                stmt = replace(stmt, body=visit(stmt.body, (stmt.index, *around), known))
            elif len(stmt.reductions) > 1:
                streams, hints = streams_in(stmt.body, large), _Hints()
                for memory in dict.fromkeys(x.memory for x in streams):
                    rows = [x for x in streams if x.memory is memory]
                    hints |= _hints(rows, stmt.index, around, target, legalize)
                stmt = replace(stmt, body=with_hints(stmt.body, hints, known))
            new.append(stmt)
        return tuple(new)

    if not (large and kernel.has_tiles):
        return kernel
    return replace(kernel, body=visit(kernel.body, (), set()))


def _hints(
    streams: Sequence[Stream],
    k: Node,
    around: Sequence[Node],
    target: Target,
    legalize: Callable[[Node], Node],
) -> _Hints:
    """For the accesses to one buffer."""
    # Rows that may overhang are no plain function of the loops, but the first row is.
    first = min(streams, key=lambda x: x.base.order)
    tiles = next((x for x in around if x in first.base.free), None)
    if tiles is None:
        return {}
    distance = simplify(substitute(first.base, {tiles: tiles + 1}) - first.base)
    if any(x.op is not Op.VAR for x in distance.free):
        return {}
    accesses = [x for each in streams for x in each.accesses]
    rows, taken = len(accesses), first.step(k).uniform_value or 0
    each_trip = sum(x.lanes for x in accesses)
    size = each_trip * (k.operands[0].uniform_value or 0)  # of a tile, if that is known
    fitting = target.l1_bytes // 4 // (size * first.itemsize) if size else 0
    ahead, kind = (distance * fitting, Hint.read) if fitting else (distance, Hint.read_later)
    start = min(first.accesses, key=start_of).operands[1]

    def hint(offset: Node, kind: Hint) -> Node:
        at = start + legalize(simplify(offset))
        return node(Op.PREFETCH, DataType.Null, (first.memory, at), kind)

    if distance.uniform_value == size and taken > 0:
        lines = range(0, each_trip, first.line)
        hints = [hint(ahead + k * (each_trip - taken) + at, kind) for at in lines]
        return {x: tuple(hints[at::rows]) for at, x in enumerate(accesses)}
    is_broadcast = taken == 1 or taken * first.itemsize <= WORD_BYTES
    if is_broadcast or any(x.lanes != taken for x in first.accesses):  # lanes do not go along k
        ahead, kind = distance, Hint.read_later
    turns = next_power_of_two(rows)
    if 0 < turns * taken <= first.line:
        return {accesses[0]: (hint(ahead + k % turns * (distance // rows), kind),)}
    return dict(x for each in streams for x in hints_for(each, legalize(ahead), kind))
