"""A cat of many unequal pieces: each range of blocks gets a body with only its own pieces.

Where a load's gate rises with the block's index, that gate can be open only up to some block. A
tree of branches finds the range in a few steps, and there the simplifier closes all other gates.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fuser.ir import ParallelType
from fuser.lower.kernel import Block, If, Kernel, gate_of, map_nodes, roots
from fuser.symbolic import (
    DataType,
    Node,
    Op,
    Substitution,
    bounds,
    conjuncts,
    const,
    node,
    simplify,
    split_step,
    walk,
)

MANY_ENDS = 8  # with fewer, the gates hide behind the memory's time
MAX_NODES = 20_000  # in all the bodies, each of which repeats what follows the cat


def branch_by_piece(kernel: Kernel) -> Kernel:
    blocks = kernel.grid[0]
    if kernel.folded or kernel.arrays or not blocks.is_const:
        return kernel
    block = node(Op.HARDWARE, DataType.Index, (blocks,), ParallelType.grid_x.value)
    loads = (x for x in walk(roots(kernel.body)) if x.op is Op.LOAD)
    guards = {guard for x in loads for guard in conjuncts(gate_of(x))}
    ends = sorted({at for x in guards if 0 < (at := _first_closed(x, block)) < blocks.arg})
    if len(ends) < MANY_ENDS:
        return kernel

    def narrowed(body: Block, index: Node, start: int, low: int, high: int) -> tuple[Block, Node]:
        """`body`, whose `index` counts blocks from `start`, for those from `low` to `high`."""
        within = simplify(node(Op.WITHIN, DataType.Index, (const(high - low), block - low)))
        value = within if high - low > 1 else const(0)
        return map_nodes(body, Substitution({index: value + (low - start)})), value

    def tree(body: Block, index: Node, limits: list[int]) -> Block:
        if len(limits) == 2:
            return body
        middle = len(limits) // 2
        halves = limits[: middle + 1], limits[middle:]
        first, second = (tree(*narrowed(body, index, limits[0], x[0], x[-1]), x) for x in halves)
        return (If(block < limits[middle], first, second),)

    sample, _ = narrowed(kernel.body, block, 0, ends[0], ends[1])
    if len(ends) * sum(1 for _ in walk(roots(sample))) > MAX_NODES:
        return kernel
    return replace(kernel, body=tree(kernel.body, block, [0, *ends, blocks.arg]))


def _first_closed(guard: Node, block: Node) -> int:
    """The block from which on `guard` fails for every thread, or 0 if none is known."""
    if guard.op is not Op.LT or guard.operands[0].dtype is not DataType.Index:
        return 0
    (rest, step), limit = split_step(guard.operands[0], block), guard.operands[1]
    if step <= 0 or not limit.is_const or not math.isfinite(least := bounds(rest)[0]):
        return 0
    return int(-((least - limit.arg) // step))
