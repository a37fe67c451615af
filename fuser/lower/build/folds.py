"""The folds of a reduction's loops, as REDUCE nodes that bind their variables.

A reduction of states goes in up to three steps, of which only the second needs a new kind of node:

    a tile          what one lane or thread can visit twice for free is merged by plain folds
    serial loops    a running state is combined with each tile's
    the rest        lanes and threads are merged by plain folds again
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuser.ir import TILE, ParallelType
from fuser.lower.build.loops import Loop
from fuser.lower.kernel import reads_memory
from fuser.symbolic import TRUE, DataType, Node, Op, node, where
from fuser.symbolic.combiners import Combiner, joined, members, nothing_like
from fuser.target import Target

PlainFold = Callable[[Op, Node, Node, Sequence[Loop]], Node]  # of an op, a term, its guard, loops


def _guarded(op: Op | Combiner, guard: Node, term: Node) -> Node:
    """`term` where `guard` holds, and elsewhere what adds nothing."""
    pairs = zip(members(term), members(nothing_like(op, term)))
    return joined([where(guard, *pair) for pair in pairs])


def fold_states(
    combiner: Combiner,
    term: Node,
    guard: Node,
    reduced: Sequence[Loop],
    target: Target,
    fold: PlainFold,
) -> Node:
    def merged(state: Node, guard: Node, loops: Sequence[Loop]) -> Node:
        if not loops:
            return _guarded(combiner, guard, state)
        return joined(combiner.merge(lambda op, of: fold(op, of(members(state)), guard, loops)))

    serial = [x for x in reduced if x.parallel is ParallelType.serial]
    if target.simt:
        tile = [x for x in reduced if x.parallel in TILE]
    else:  # a lane keeps its own state to the end, and a short run is read again from L1
        tile = [x for x in reduced if x.parallel is ParallelType.unroll or x in serial[-1:]]
        serial = serial[:-1]
    if not serial:
        return merged(term, guard, reduced)
    state = merged(term, guard, tile)
    for loop in reversed(serial):
        operands = (nothing_like(combiner, state), state, loop.index)
        first, *others = members(node(Op.REDUCE, DataType.Null, operands, combiner))
        # A count is the same for neighbouring columns, which a plain fold of it shows.
        if not reads_memory(own := members(state)[0]):
            first = fold(combiner.ops[0], own, TRUE, [loop])
        state = joined([first, *others])
    return merged(state, TRUE, [x for x in reduced if x not in tile + serial])
