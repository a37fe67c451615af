"""Kernels that start while the one before them is still ending: programmatic dependent launch.

Decoding is a chain of kernels that take microseconds each, so the gaps between them count. What
came before in the stream may be anyone's, and may write any tensor. So each thread first of all
waits for it, and no load is of the read-only kind, which ptxas would move ahead of the wait.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from fuser.ir import Sizes
from fuser.lower.kernel import Block, For, If, Kernel, buffer_of
from fuser.symbolic import Op
from fuser.target import Target

# For each multiprocessor. Blocks may start at half the rate this way, which a product's long ones
# hide.
MOST_BLOCKS, MOST_OF_A_PRODUCT = 4, 8


def launch_dependently(kernel: Kernel, sizes: Sizes, target: Target) -> Kernel:
    """For a linearized kernel of few blocks, whose loads lose nothing by being taken to alias."""
    blocks = math.prod(map(sizes.typical, kernel.grid)) / target.processors
    if kernel.has_products:
        pays = blocks <= MOST_OF_A_PRODUCT
    else:
        pays = blocks <= MOST_BLOCKS and not _loads_after_a_store(kernel)
    return replace(kernel, is_dependent=target.has_dependent_launch and pays)


def _loads_after_a_store(kernel: Kernel) -> bool:
    """Such a load could no longer be moved up, and would be one more wait for memory.

    ptxas moves none into or out of a loop or a branch anyway.
    """
    arrays = {x.node for x in kernel.arrays}

    def stretches(body: Block) -> Iterator[list[Op]]:
        accesses: list[Op] = []
        for stmt in body:
            if isinstance(stmt, For | If):
                yield accesses
                yield from stretches(stmt.body)
                yield from stretches(stmt.otherwise if isinstance(stmt, If) else ())
                accesses = []
            elif stmt.op in (Op.LOAD, Op.STORE) and buffer_of(stmt.operands[0]) not in arrays:
                accesses.append(stmt.op)
        yield accesses

    return any((Op.STORE, Op.LOAD) in pairwise(x) for x in stretches(kernel.body))
