"""Tails of reductions: the guard of an overhanging tile is taken out of the loop.

A guarded term is `where(i < n, value, identity)`. The loop is cut into the trips where the guard
always holds, which lose it, and the few where it may fail, which keep it. Terms are combined in
the same order as before, so no result changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from fuser.ir import BLOCK, GRID, TILE, ParallelType
from fuser.lower.kernel import For, If, Kernel, Stmt, gate_of, loops_in, map_nodes, replacing, roots
from fuser.lower.opt.unswitch import for_all
from fuser.symbolic import (
    FALSE,
    TRUE,
    DataType,
    Node,
    Op,
    apply,
    bounds,
    conjunction,
    conjuncts,
    const,
    loop,
    simplify,
    split_step,
    substitute,
    walk,
)
from fuser.symbolic.combiners import Combiner, combine, nothing_like
from fuser.target import Target

MAX_SEAMS = 2  # in a reduction's loop, each of which copies its term


def peel_tails(kernel: Kernel, target: Target) -> Kernel:
    """Keep the guard of an overhanging tile out of the loops of reductions.

    Where every row has the same tail, the last trip is taken apart. Where only some blocks have
    one, a block tests once which it is.
    """
    if not kernel.folded:
        return kernel
    serial = {x for x, parallel in kernel.folded.items() if parallel is ParallelType.serial}
    # A reduction that is taken on the way through a loop of stores must stay in that loop.
    names = {x.arg for x in serial - {x.index for x in loops_in(kernel.body)}}
    tile = kernel.folded.keys() - serial
    tile |= {x.index for x in loops_in(kernel.body) if x.parallel in TILE + BLOCK}

    # A CPU's product takes k in chunks, of which the last may be short.
    loops = loops_in(kernel.body) if kernel.has_tiles and not target.simt else ()
    chunks = {x.index for x in loops if x.parallel is ParallelType.serial}
    tails: set[str] = set()

    def peel(root: Node) -> Node | None:
        if root.operands[2].arg not in names:
            return None
        peeled = _peel(root)
        if peeled is None and not target.simt:
            peeled = _split_at_seams(root)
        if peeled is not None:
            return peeled
        peeled = _peel_at_run_time(root, tile, target.simt or bool(chunks), chunks)
        if peeled is not None and (rest := peeled.operands[2]).op is Op.LOOP:
            tails.add(rest.arg)
        return peeled

    body = map_nodes(kernel.body, replacing(Op.REDUCE, peel))
    body = body if chunks else tuple(map(_specialize_whole_blocks, body))
    return replace(kernel, body=body, tails=frozenset(tails))


def _peel(root: Node) -> Node | None:
    """A loop of the trips in which a guard holds, and then the one trip that it cuts through.

    None, unless the guard rises by a constant step, and any later trips add nothing.
    """
    initial, term, index = root.operands
    if not index.operands[0].is_const:
        return None
    extent = index.operands[0].arg
    for guard in _guards([term]):
        rest, step = split_step(guard.operands[0], index)
        if not (step > 0 and math.isfinite(highest := bounds(rest)[1])):
            continue
        whole = (guard.operands[1].arg - 1 - int(highest)) // step + 1
        if not 0 <= whole < extent:
            continue
        if whole + 1 < extent:
            beyond = substitute(term, {index: loop(index.arg, extent - whole - 1) + whole + 1})
            if not _is_identity(beyond, root):
                continue
        if whole:
            shorter = loop(index.arg, whole)
            initial = root.with_operands((initial, substitute(term, {index: shorter}), shorter))
        return combine(root.arg, initial, substitute(term, {index: const(whole)}))
    return None


def _split_at_seams(root: Node) -> Node | None:
    """A loop for each piece of a cat that is reduced, since each gated load would be a branch."""
    total, term, index = root.operands
    seams = {x.operands[1].arg for x in _guards([term]) if x.operands[0] is index}
    if not (
        index.operands[0].is_const and isinstance(root.arg, Op) and 0 < len(seams) <= MAX_SEAMS
    ):
        return None
    for start, end in pairwise([0, *sorted(seams), index.operands[0].arg]):
        piece = simplify(loop(f"{index.arg}_from{start}", end - start))
        total = root.with_operands((total, substitute(term, {index: piece + start}), piece))
    return total


def _peel_at_run_time(
    root: Node, tile: set[Node], folds_tiles: bool, chunks: set[Node]
) -> Node | None:
    """The same where symbols or `chunks` decide: a loop of whole tiles, and one of the rest.

    With `folds_tiles`, a term may be a fold over its tile, with the guards inside.
    """
    initial, term, index = root.operands
    whole = partial = index.operands[0]
    facts: set[Node] = set()
    visible = term.free | tile if folds_tiles else term.free
    for guard in _guards([term]):
        is_symbolic = any(x.op is Op.VAR or x in chunks for x in guard.free)
        rest, step = split_step(guard.operands[0], index)
        if not (is_symbolic and guard.free <= visible and step > 0):
            continue
        outer = substitute(rest, dict.fromkeys(tile, const(0)))
        inside = simplify(rest - outer)
        adds_nothing = inside.free <= tile and _is_identity(assuming([guard], FALSE)(term), root)
        # A state of no terms need not simplify to the identity, so all of its trips stay.
        if adds_nothing or (inside.free <= tile and isinstance(root.arg, Combiner)):
            lowest, highest = (guard.operands[1] - 1 - outer - x for x in bounds(inside))
            whole = apply(Op.MIN, whole, highest // step + 1)
            if adds_nothing:
                partial = apply(Op.MIN, partial, lowest // step + 1)
            facts.add(guard)
    if not facts:
        return None
    whole = apply(Op.MAX, whole, const(0))
    first = simplify(loop(f"{index.arg}_whole", whole))
    second = simplify(loop(f"{index.arg}_rest", apply(Op.MAX, partial - whole, const(0))))
    unguarded = substitute(assuming(facts, TRUE)(term), {index: first})
    initial = root.with_operands((initial, unguarded, first))
    return root.with_operands((initial, substitute(term, {index: whole + second}), second))


def _is_identity(value: Node, reduction: Node) -> bool:
    """Whether `value`, as a term, would leave the result of `reduction` as it is."""
    return value is nothing_like(reduction.arg, value)


def _specialize_whole_blocks(stmt: Stmt) -> Stmt:
    """Give the blocks in which no term is out of range a body without those guards."""
    if not (isinstance(stmt, For) and stmt.parallel in GRID):
        return stmt
    terms = [x.operands[1] for x in walk(roots(stmt.body)) if x.op is Op.REDUCE]
    stored = {
        guard for x in roots(stmt.body) if x.op is Op.STORE for guard in conjuncts(gate_of(x))
    }
    guards = [x for x in _guards(terms) if stmt.index in x.free and x not in stored]
    inner = {x for guard in guards for x in guard.free if x.op is Op.LOOP} - {stmt.index}
    whole = {guard: for_all(guard, inner) for guard in guards}
    facts = {guard for guard, condition in whole.items() if condition is not FALSE}
    if not facts:
        return stmt
    unguarded = map_nodes(stmt.body, assuming(facts, TRUE))
    return replace(stmt, body=(If(conjunction(whole[x] for x in facts), unguarded, stmt.body),))


def assuming(guards: Collection[Node], value: Node) -> Callable[[Node], Node]:
    """Unlike a Substitution, a rule reaches into reductions: `value` holds at all their trips."""
    return replacing(Op.LT, lambda guard: value if guard in guards else None)


def _guards(terms: Sequence[Node]) -> Iterator[Node]:
    """The bounds on indices that select between values under `terms`."""
    tests = dict.fromkeys(x.operands[0] for x in walk(terms) if x.op is Op.WHERE)
    for guard in dict.fromkeys(guard for test in tests for guard in conjuncts(test)):
        bound = guard.op is Op.LT and guard.operands[1].is_const
        if bound and all(x.dtype is DataType.Index for x in walk(guard.operands)):
            yield guard
