"""Divisions by a symbol, which take a GPU some twenty instructions each.

A thread's lanes and trips divide values that lie a constant apart. So only the first is divided,
and each of the others follows from the one before it by an addition and a carry.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace

from fuser.lower.kernel import Block, Kernel, map_bodies, roots
from fuser.symbolic import (
    DataType,
    Node,
    Op,
    bounds,
    const,
    node,
    simplify,
    split_constant,
    walk,
    where,
)

_DIVISIONS = (Op.FLOORDIV, Op.FLOORMOD)


def carry_divisions(kernel: Kernel) -> Kernel:
    def visit(body: Block) -> Block:
        if not all(isinstance(x, Node) for x in body):
            return tuple(map_bodies(x, visit) for x in body)
        return _carried(list(roots(body)))

    return replace(kernel, body=visit(kernel.body)) if kernel.scalars else kernel


def _carried(statements: list[Node]) -> Block:
    nodes = list(walk(statements))
    offsets: dict[tuple[Node, Node], set[int]] = defaultdict(set)
    for x in filter(_is_dear, nodes):
        base, offset = split_constant(x.operands[0])
        offsets[base, x.operands[1]].add(offset)
    if all(len(each) == 1 for each in offsets.values()):
        return tuple(statements)
    # The simplifier is kept away, since it could not tell equal digits apart any more.
    new: dict[Node, Node] = {}
    chains: dict[tuple[Node, Node], dict[int, tuple[Node, Node]]] = {}
    for x in nodes:
        new[x] = x.with_operands(new[y] for y in x.operands)
        if _is_dear(x):
            (base, offset), divisor = split_constant(x.operands[0]), x.operands[1]
            if len(each := offsets[base, divisor]) > 1:
                if (base, divisor) not in chains:
                    chains[base, divisor] = _chain(new.get(base, base), divisor, sorted(each))
                new[x] = chains[base, divisor][offset][_DIVISIONS.index(x.op)]
    return tuple(new[x] for x in statements)


def _is_dear(x: Node) -> bool:
    if x.op not in _DIVISIONS or x.dtype is not DataType.Index or x.operands[1].is_const:
        return False
    return bounds(x.operands[1])[0] > 0 and all(y.op is Op.VAR for y in x.operands[1].free)


def _chain(base: Node, divisor: Node, offsets: list[int]) -> dict[int, tuple[Node, Node]]:
    """The quotient and the remainder of `base` plus each offset."""
    first = base + offsets[0] if offsets[0] else base
    quotient, remainder = first // divisor, first % divisor
    digits = {offsets[0]: (quotient, remainder)}
    for before, offset in itertools.pairwise(offsets):
        step = const(offset - before)
        total, whole = remainder + simplify(step % divisor), simplify(step // divisor)
        carries = divisor <= total
        quotient = where(carries, quotient + 1, quotient) + whole
        remainder = node(Op.WITHIN, base.dtype, (divisor, where(carries, total - divisor, total)))
        digits[offset] = quotient, remainder
    return digits
