"""Reductions in the kernel IR: folds over unrolled copies, lanes and threads.

A REDUCE node binds one loop variable, and `Kernel.folded` says what kind of loop that is. Only
serial ones reach the linearizer. The others become fixed trees, so the same call always gives
the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from fuser.lower.kernel import Block, map_nodes
from fuser.symbolic import (
    DataType,
    Node,
    Op,
    Pattern,
    Rewriter,
    RuleSet,
    apply,
    const,
    lane,
    node,
    rule,
    shuffle,
    simplify,
    substitute,
)
from fuser.target import WARP


def identity(op: Op, dtype: DataType) -> Node:
    if op in (Op.ADD, Op.MUL):
        return const(1 if op is Op.MUL else -0.0, dtype)  # 0.0 would change a -0.0
    if dtype.is_float:
        return const(math.inf if op is Op.MIN else -math.inf, dtype)
    low = -(1 << dtype.bits - 1) if dtype.is_signed else 0
    return const(low - 1 if op is Op.MIN else low, dtype)  # one less wraps to the highest


def combine(op: Op, initial: Node, value: Node) -> Node:
    return value if initial is identity(op, value.dtype) else apply(op, initial, value)


def rewrite_reductions(body: Block, function: Callable[[Node], Node | None]) -> Block:
    """Replace each REDUCE for which `function` returns a node, inner ones first."""

    @rule(Pattern(Op.REDUCE, name="root"))
    def replace_reduction(root: Node) -> Node | None:
        return function(root)

    rewriter = Rewriter(RuleSet([replace_reduction]))
    return map_nodes(body, lambda root: simplify(rewriter(root)))


def fold_copies(root: Node) -> Node:
    """A reduction over an unrolled loop."""
    initial, term, index = root.operands
    values = [substitute(term, {index: const(trip)}) for trip in range(index.operands[0].arg)]
    while len(values) > 1:
        pairs = [apply(root.arg, *pair) for pair in zip(values[0::2], values[1::2])]
        values = pairs + values[2 * len(pairs) :]
    return combine(root.arg, initial, values[0])


def fold_lanes(op: Op, initial: Node, vector: Node) -> Node:
    """A reduction over the lanes of `vector`, by halves."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        if vector.lanes % 2:
            initial = combine(op, initial, lane(vector, vector.lanes - 1))
        parts = (range(half), range(half, 2 * half))
        low, high = (shuffle([vector], x) if half > 1 else lane(vector, x[0]) for x in parts)
        vector = apply(op, low, high)
    return combine(op, initial, vector)


def fold_threads(root: Node, thread: Node, apart: int) -> Node:
    """A reduction over a power of two of threads, so far `apart`, all of which get the result."""
    initial, term, index = root.operands
    value, threads = substitute(term, {index: thread}), index.operands[0].arg

    def butterfly(value: Node, count: int) -> Node:
        for step in reversed(range(count.bit_length() - 1)):
            value = apply(root.arg, value, node(Op.BUTTERFLY, value.dtype, (value,), apart << step))
        return value

    value = butterfly(value, min(threads, WARP))
    if (warps := threads // WARP) > 1:
        value = butterfly(node(Op.EXCHANGE, value.dtype, (value,), warps), warps)
    return combine(root.arg, initial, value)
