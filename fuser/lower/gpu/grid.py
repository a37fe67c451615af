"""Fold a grid that is too long for CUDA's x axis into several rows of blocks."""

from __future__ import annotations

from dataclasses import replace

from fuser.ir import ParallelType, Sizes
from fuser.lower.kernel import If, Kernel, map_nodes
from fuser.symbolic import ONE, DataType, Node, Op, Substitution, const, node, simplify

MAX_BLOCKS = 2**31 - 1  # along x, on every GPU


def fold_grid(kernel: Kernel, sizes: Sizes) -> Kernel:
    """A manual schedule that uses the y axis itself is left as it is."""
    blocks, rows, layers = kernel.grid
    if rows is not ONE or sizes.decide(blocks <= MAX_BLOCKS) is not False:
        return kernel
    width = const((MAX_BLOCKS + 1) // 2)
    rows = simplify((blocks + width - 1) // width)
    number = _index(ParallelType.grid_y, rows) * width + _index(ParallelType.grid_x, width)
    within = node(Op.WITHIN, DataType.Index, (blocks, number))
    body = map_nodes(kernel.body, Substitution({_index(ParallelType.grid_x, blocks): within}))
    return replace(kernel, body=(If(simplify(number < blocks), body),), grid=(width, rows, layers))


def _index(axis: ParallelType, extent: Node) -> Node:
    return node(Op.HARDWARE, DataType.Index, (extent,), axis.value)
