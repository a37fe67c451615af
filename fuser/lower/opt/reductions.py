"""Reductions in the kernel IR: folds over unrolled copies, lanes and threads.

A REDUCE node binds one loop variable, and `Kernel.folded` says what kind of loop that is. Only
serial ones reach the linearizer. The others become fixed trees, so the same call always gives
the same bits. A REDUCE of states is always serial: see `build.folds`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby

from fuser.lower.kernel import Kernel, carried_in, map_nodes
from fuser.symbolic import (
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
    substitute,
    where,
)
from fuser.symbolic.combiners import Combiner, combine, joined, members, takes_total
from fuser.target import WARP

_add = partial(combine, Op.ADD)
FEW_WARPS = 8  # a thread loads all their results in the time of one shuffle


def fold_copies(root: Node, simt: bool) -> Node:
    """A reduction over an unrolled loop: a tree, or a chain of multiply-adds."""
    initial, term, index = root.operands
    values = [substitute(term, {index: const(trip)}) for trip in range(index.operands[0].arg)]
    if root.arg is Op.ADD and takes_total(term):
        return _chain(initial, values) if simt else reduce(_add, values, initial)
    return combine(root.arg, initial, _tree(root.arg, values))


def _tree(op: Op, values: list[Node]) -> Node:
    while len(values) > 1:
        pairs = [apply(op, *pair) for pair in zip(values[0::2], values[1::2])]
        values = pairs + values[2 * len(pairs) :]
    return values[0]


def _chain(total: Node, terms: Iterable[Node]) -> Node:
    """Neighbouring terms with one guard, as in a tile's tail, take one selection between them."""
    for guard, run in groupby(terms, lambda x: x.operands[0] if x.op is Op.WHERE else None):
        if guard is None:
            total = reduce(_add, run, total)
        else:
            total = where(guard, _chain(total, (x.operands[1] for x in run)), total)
    return total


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
        sources = range(warps) if warps <= FEW_WARPS else [None]
        cells = [node(Op.EXCHANGE, value.dtype, (value,), (warps, x)) for x in sources]
        value = butterfly(_tree(root.arg, cells), warps // len(cells))
    return combine(root.arg, initial, value)


def spell_out_combines(kernel: Kernel) -> Kernel:
    """Give each REDUCE of states or of multiply-adds its next value as a term, for later passes.

    Members that take the same steps in several reductions, as the counts of neighbouring columns
    do, become one accumulator.
    """
    numbers: dict[Hashable, int] = {}

    def needs_spelling(x: Node) -> bool:
        return isinstance(x.arg, Combiner) or (x.arg is Op.ADD and takes_total(x.operands[1]))

    @rule(Pattern(Op.REDUCE, name="root", test=needs_spelling))
    def spell_out(root: Node) -> Node:
        initial, term, index = (
            members(root.operands[0]),
            members(root.operands[1]),
            root.operands[2],
        )
        steps = ((root.arg, index, initial[:end], term[:end]) for end in range(1, len(term) + 1))
        arg = tuple(numbers.setdefault(x, len(numbers)) for x in steps)
        spelled = node(
            Op.REDUCE, root.dtype, (joined(initial), joined(term), index), arg, root.lanes
        )
        following = combine(root.arg, joined(carried_in(spelled)), joined(term))
        return spelled.with_operands((joined(initial), following, index))

    if not (kernel.has_states or kernel.has_products):
        return kernel
    rules = RuleSet([_sum_corrections_apart, spell_out])
    return replace(kernel, body=map_nodes(kernel.body, Rewriter(rules)))


@rule(Pattern(Op.REDUCE, arg=Op.ADD, name="root", test=lambda x: x.operands[1].op is Op.DOT))
def _sum_corrections_apart(root: Node) -> Node | None:
    """What a dot product subtracts for a sign or a zero point is the same for a row of a tile."""
    initial, term, index = root.operands
    start, *factors = term.operands
    if start.op is not Op.NEG or not takes_total(start.operands[0]):
        return None
    zero = start.like(0)
    products = root.with_operands((initial, term.with_operands((zero, *factors)), index))
    return products - root.with_operands((zero, start.operands[0], index))
