"""Reductions in the kernel IR: tails, and folds over unrolled copies, lanes and threads.

A REDUCE node binds one loop variable, and `Kernel.folded` says what kind of loop that is. Only
serial ones reach the linearizer. The others become fixed trees, so the same call always gives
the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fuser.ir import BLOCK, GRID, TILE, ParallelType
from fuser.lower.kernel import Block, For, If, Kernel, Stmt, loops_in, map_nodes, roots
from fuser.symbolic import (
    FALSE,
    TRUE,
    DataType,
    Node,
    Op,
    Pattern,
    Rewriter,
    RuleSet,
    apply,
    bounds,
    conjunction,
    conjuncts,
    const,
    lane,
    loop,
    node,
    rule,
    shuffle,
    simplify,
    split_terms,
    substitute,
    walk,
)

WARP = 32


def identity(op: Op, dtype: DataType) -> Node:
    if op in (Op.ADD, Op.MUL):
        return const(1 if op is Op.MUL else -0.0, dtype)  # 0.0 would change a -0.0
    if dtype.is_float:
        return const(math.inf if op is Op.MIN else -math.inf, dtype)
    low = -(1 << dtype.bits - 1) if dtype.is_signed else 0
    return const(low - 1 if op is Op.MIN else low, dtype)  # one less wraps to the highest


def _combine(op: Op, initial: Node, value: Node) -> Node:
    return value if initial is identity(op, value.dtype) else apply(op, initial, value)


def rewrite_reductions(body: Block, function: Callable[[Node], Node | None]) -> Block:
    """Replace each REDUCE for which `function` returns a node, inner ones first."""

    @rule(Pattern(Op.REDUCE, name="root"))
    def replace_reduction(root: Node) -> Node | None:
        return function(root)

    rewriter = Rewriter(RuleSet([replace_reduction]))
    return map_nodes(body, lambda root: simplify(rewriter(root)))


def peel_tails(kernel: Kernel) -> Kernel:
    """Keep the guard of an overhanging tile out of the loops of reductions.

    Where every row has the same tail, the last trip is taken apart. Where only some blocks have
    one, a block tests once which it is.
    """
    if not kernel.folded:
        return kernel
    serial = {x for x, parallel in kernel.folded.items() if parallel is ParallelType.serial}
    names = {x.arg for x in serial}
    tile = kernel.folded.keys() - serial
    tile |= {x.index for x in loops_in(kernel.body) if x.parallel in TILE + BLOCK}

    def peel(root: Node) -> Node | None:
        if root.operands[2].arg not in names:
            return None
        peeled = _peel(root)
        return _peel_at_run_time(root, tile) if peeled is None else peeled

    body = rewrite_reductions(kernel.body, peel)
    return replace(kernel, body=tuple(map(_specialize_whole_blocks, body)))


def _peel(root: Node) -> Node | None:
    """Trips for which a guard holds, one that it cuts through, and none of those that it fails."""
    initial, term, index = root.operands
    if not index.operands[0].is_const:
        return None
    extent = index.operands[0].arg
    for guard in _guards([term]):
        rest, part = split_terms(guard.operands[0], index)
        step, highest = substitute(part, {index: const(1)}), bounds(rest)[1]
        if not (step.is_const and step.arg > 0 and math.isfinite(highest)):
            continue
        whole = (guard.operands[1].arg - 1 - int(highest)) // step.arg + 1
        if part is not simplify(index * step) or not 0 <= whole < extent:
            continue
        if whole + 1 < extent:
            beyond = substitute(term, {index: loop(index.arg, extent - whole - 1) + whole + 1})
            if not _is_identity(beyond, root):
                continue
        if whole:
            shorter = loop(index.arg, whole)
            initial = root.with_operands((initial, substitute(term, {index: shorter}), shorter))
        return _combine(root.arg, initial, substitute(term, {index: const(whole)}))
    return None


def _peel_at_run_time(root: Node, tile: set[Node]) -> Node | None:
    """The same where sizes are symbols: a loop of whole tiles, and then one of the rest."""
    initial, term, index = root.operands
    whole = partial = index.operands[0]
    facts = []
    for guard in _guards([term]):
        is_symbolic = any(x.op is Op.VAR for x in guard.free)
        rest, part = split_terms(guard.operands[0], index)
        step = substitute(part, {index: const(1)})
        if not (is_symbolic and guard.free <= term.free and step.is_const and step.arg > 0):
            continue
        outer = substitute(rest, dict.fromkeys(tile, const(0)))
        inside = simplify(rest - outer)
        is_linear = part is simplify(index * step) and inside.free <= tile
        if is_linear and _is_identity(substitute(term, {guard: FALSE}), root):
            lowest, highest = (guard.operands[1] - 1 - outer - x for x in bounds(inside))
            whole = apply(Op.MIN, whole, highest // step + 1)
            partial = apply(Op.MIN, partial, lowest // step + 1)
            facts.append(guard)
    if not facts:
        return None
    whole = apply(Op.MAX, whole, const(0))
    first = simplify(loop(f"{index.arg}_whole", whole))
    second = simplify(loop(f"{index.arg}_rest", apply(Op.MAX, partial - whole, const(0))))
    unguarded = substitute(substitute(term, dict.fromkeys(facts, TRUE)), {index: first})
    initial = root.with_operands((initial, unguarded, first))
    return root.with_operands((initial, substitute(term, {index: whole + second}), second))


def _is_identity(value: Node, reduction: Node) -> bool:
    nothing = identity(reduction.arg, reduction.dtype)
    inner = (x for x in walk([value]) if x.dtype is reduction.dtype)
    return all(x is nothing or (x.op is Op.REDUCE and x.arg is reduction.arg) for x in inner)


def _specialize_whole_blocks(stmt: Stmt) -> Stmt:
    if not (isinstance(stmt, For) and stmt.parallel in GRID):
        return stmt
    terms = [x.operands[1] for x in walk(roots(stmt.body)) if x.op is Op.REDUCE]
    stored = {
        guard for x in roots(stmt.body) if x.op is Op.STORE for guard in conjuncts(x.operands[3])
    }
    guards = [x for x in _guards(terms) if stmt.index in x.free and x not in stored]
    inner = {x for guard in guards for x in guard.free if x.op is Op.LOOP} - {stmt.index}
    whole = {guard: for_all(guard, inner) for guard in guards}
    facts = {guard for guard, condition in whole.items() if condition is not FALSE}
    if not facts:
        return stmt

    # These hold for every value of the inner variables, so it is no matter what binds those.
    @rule(Pattern(Op.LT, name="guard"))
    def assume(guard: Node) -> Node | None:
        return TRUE if guard in facts else None

    rewriter = Rewriter(RuleSet([assume]))
    unguarded = map_nodes(stmt.body, lambda root: simplify(rewriter(root)))
    return replace(stmt, body=(If(conjunction(whole[x] for x in facts), unguarded, stmt.body),))


def for_all(guard: Node, variables: set[Node]) -> Node:
    """A condition without `variables` under which `guard` holds for all their values, or FALSE."""
    if guard.op is not Op.LT or guard.operands[0].dtype is not DataType.Index:
        return FALSE
    rest, limit = guard.operands
    for index in sorted(guard.free & variables, key=lambda x: x.order):
        rest, part = split_terms(rest, index)
        if not (part.free <= variables and math.isfinite(highest := bounds(part)[1])):
            return FALSE
        limit = limit - highest
    return simplify(rest < limit)


def _guards(terms: Sequence[Node]) -> Iterator[Node]:
    """The bounds on indices that select between values under `terms`."""
    tests = dict.fromkeys(x.operands[0] for x in walk(terms) if x.op is Op.WHERE)
    for guard in dict.fromkeys(guard for test in tests for guard in conjuncts(test)):
        bound = guard.op is Op.LT and guard.operands[1].is_const
        if bound and all(x.dtype is DataType.Index for x in walk(guard.operands)):
            yield guard


def fold_copies(root: Node) -> Node:
    """A reduction over an unrolled loop."""
    initial, term, index = root.operands
    values = [substitute(term, {index: const(trip)}) for trip in range(index.operands[0].arg)]
    while len(values) > 1:
        pairs = [apply(root.arg, *pair) for pair in zip(values[0::2], values[1::2])]
        values = pairs + values[2 * len(pairs) :]
    return _combine(root.arg, initial, values[0])


def fold_lanes(op: Op, initial: Node, vector: Node) -> Node:
    """A reduction over the lanes of `vector`, by halves."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        if vector.lanes % 2:
            initial = _combine(op, initial, lane(vector, vector.lanes - 1))
        parts = (range(half), range(half, 2 * half))
        low, high = (shuffle([vector], x) if half > 1 else lane(vector, x[0]) for x in parts)
        vector = apply(op, low, high)
    return _combine(op, initial, vector)


def fold_threads(root: Node, thread: Node) -> Node:
    """A reduction over a power of two of neighbouring threads, all of which get the result."""
    initial, term, index = root.operands
    value, threads = substitute(term, {index: thread}), index.operands[0].arg

    def butterfly(value: Node, count: int) -> Node:
        for step in reversed(range(count.bit_length() - 1)):
            value = apply(root.arg, value, node(Op.BUTTERFLY, value.dtype, (value,), 1 << step))
        return value

    value = butterfly(value, min(threads, WARP))
    if (warps := threads // WARP) > 1:
        value = butterfly(node(Op.EXCHANGE, value.dtype, (value,), warps), warps)
    return _combine(root.arg, initial, value)
