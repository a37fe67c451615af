"""The work in a linearized kernel, for roofline figures.

A statement weighs the trips of its loops times the threads that reach it. A branch on a range
of blocks or threads divides them between its arms, as does a nest's turn. Where only the run
decides, the count is an upper bound: gates are open, and any other branch costs what its costlier
arm does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fuser.integers import ceil_div
from fuser.lower.kernel import (
    Block,
    For,
    If,
    Kernel,
    buffer_of,
    buffers_behind,
    inputs_of,
    postorder,
    roots,
)
from fuser.symbolic import (
    ONE,
    ZERO,
    Kind,
    Node,
    Op,
    apply,
    bounds,
    const,
    evaluate,
    highest_over,
    simplify,
    walk,
)
from fuser.target import WORD_BYTES

_Box = dict[str, tuple[Node, Node]]  # a half-open range for each hardware index
_Region = list[_Box]  # disjoint boxes

_FLOPS = {Op.FMA: 2, Op.PAIRED_FMA: 4, Op.DOT: 8, Op.MMA: 32}  # for each lane of the result


@dataclass(frozen=True)
class Counts:
    """Totals for one launch, as Index expressions over the kernel's sizes."""

    flops: Node  # one for each lane of arithmetic, and two for a multiply-add
    bytes_accessed: Node  # by loads and stores, other than of local arrays
    distinct_bytes: Node  # the least that memory must move: each buffer once each way


def count(kernel: Kernel, with_addressing: bool = True) -> Counts:
    """Without addressing, arithmetic that only feeds offsets, gates and branches is free."""
    buffers = {buffer.node for buffer in kernel.buffers}
    stores = [node for node in roots(kernel.body) if node.op is Op.STORE]
    data = set() if with_addressing else set(postorder(stores, _data_operands))

    def flops(node: Node) -> int:
        op = node.arg if node.op is Op.REDUCE and isinstance(node.arg, Op) else node.op
        arithmetic = op.kind is not Kind.SPECIAL or op in (Op.WHERE, Op.SCALE, *_FLOPS)
        if not arithmetic or not (with_addressing or node in data):
            return 0
        return node.lanes * _FLOPS.get(op, 1)

    def accessed(node: Node) -> int:
        if node.op in (Op.LOAD, Op.STORE) and buffers_behind(node.operands[0])[0] in buffers:
            return node.lanes * node.operands[0].dtype.itemsize
        return 0

    launch = _launch(kernel)
    loaded = {buffer_of(x.operands[0]) for x in roots(kernel.body) if x.op is Op.LOAD}
    sizes = (
        x.size * x.node.dtype.itemsize * (2 if x.written and x.node in loaded else 1)
        for x in kernel.buffers
    )
    return Counts(
        flops=simplify(_total(kernel.body, [launch], flops)),
        bytes_accessed=simplify(_total(kernel.body, [launch], accessed)),
        distinct_bytes=simplify(sum(sizes, ZERO)),
    )


def count_instructions(kernel: Kernel, vector_bytes: int) -> Node:
    """Roughly, on a CPU: one for each register of a result, or each lane of a gather."""

    def cost(node: Node) -> int:
        if node.op in (Op.LOAD, Op.STORE) and node.operands[1].lanes > 1:
            return 2 * node.lanes
        return ceil_div(node.lanes * WORD_BYTES, vector_bytes)

    return simplify(_total(kernel.body, [_launch(kernel)], cost))


def _launch(kernel: Kernel) -> _Box:
    blocks = {f"blockIdx.{axis}": (ZERO, size) for axis, size in zip("xyz", kernel.grid)}
    return blocks | {f"threadIdx.{x}": (ZERO, const(size)) for x, size in zip("xyz", kernel.block)}


def _data_operands(node: Node) -> Sequence[Node]:
    if node.op is Op.LOAD:
        return node.operands[3:]
    return node.operands[2:3] if node.op is Op.STORE else inputs_of(node)


def _total(body: Block, region: _Region, cost: Callable[[Node], int]) -> Node:
    total = _threads(region) * sum(cost(stmt) for stmt in body if isinstance(stmt, Node))
    for stmt in body:
        match stmt:
            case For(_, inner, _, reductions):
                total += _most_trips(stmt.trips) * _total(inner + reductions, region, cost)
            case If(condition, inner, otherwise):
                if parts := _divide(condition, region):
                    total += _total(inner, parts[0], cost) + _total(otherwise, parts[1], cost)
                elif not otherwise and (turns := _turns(condition, region)):
                    total += _total(inner, region, cost) * turns[0] // turns[1]
                else:
                    total += _max(_total(inner, region, cost), _total(otherwise, region, cost))
    return total


def _turns(condition: Node, region: _Region) -> tuple[int, int] | None:
    """In how many of all blocks a test of their number holds, as that of a nest's turn does."""
    match list(condition.free):
        case [Node(op=Op.HARDWARE, operands=(blocks,)) as index] if blocks.is_const:
            is_plain = all(x.lanes == 1 and x.op is not Op.LOAD for x in walk([condition]))
            if is_plain and simplify(_threads(region)) is blocks:
                return int(evaluate(condition, {index: np.arange(blocks.arg)}).sum()), blocks.arg
    return None


def _threads(region: _Region) -> Node:
    sizes = ([_max(end - start, ZERO) for start, end in box.values()] for box in region)
    return sum((reduce(Node.__mul__, factors, ONE) for factors in sizes), ZERO)


def _most_trips(extent: Node) -> Node:
    if _is_uniform(extent):
        return _max(extent, ZERO)
    if extent.op is Op.MIN:
        return apply(Op.MIN, *map(_most_trips, extent.operands))
    if extent.op in (Op.FLOORDIV, Op.TRUNCDIV) and (least := bounds(extent.operands[1])[0]) > 0:
        return _most_trips(extent.operands[0]) // int(least)
    extent = simplify(extent)  # which may respell a block index's own extent, and so replace it
    most = highest_over(extent, (x for x in extent.free if x.op is not Op.VAR))
    if most is not None and _is_uniform(most):
        return _max(most, ZERO)
    return const(min(max(bounds(extent)[1], 0), 2**63))  # the bound may be infinite


def _is_uniform(value: Node) -> bool:
    """Whether `value` is known before the launch."""
    return not any(node.op in (Op.LOOP, Op.HARDWARE, Op.LOAD) for node in walk([value]))


def _divide(condition: Node, region: _Region) -> tuple[_Region, _Region] | None:
    """Where `condition` holds and where it does not, if it only tests hardware ranges."""
    match condition.op, condition.operands:
        case Op.CONST, _:
            return (region, []) if condition.arg else ([], region)
        case Op.NOT, (inner,):
            parts = _divide(inner, region)
            return parts and (parts[1], parts[0])
        case Op.AND, (a, b):
            first = _divide(a, region)
            second = first and _divide(b, first[0])
            return first and second and (second[0], first[1] + second[1])
        case Op.EQ, (a, b):
            return _divide((a <= b) & (b <= a), region)
        case Op.LT | Op.LE as op, (a, b) if a.dtype is ZERO.dtype:
            return _divide_at_zero(a - b if op is Op.LT else a - b - 1, region)
    return None


def _divide_at_zero(value: Node, region: _Region) -> tuple[_Region, _Region] | None:
    """As `_divide`, for `value < 0`."""
    indices = [node for node in value.free if node.op is Op.HARDWARE]
    if len(indices) != 1:
        return None
    (index,) = indices

    def cut(at: Node) -> tuple[_Region, _Region]:
        below, above = [], []
        for box in region:
            start, end = box[index.arg]
            below.append(box | {index.arg: (start, apply(Op.MIN, end, at))})
            above.append(box | {index.arg: (_max(start, at), end)})
        return below, above

    if _is_uniform(limit := simplify(index - value)):  # index < limit
        return cut(limit)
    if _is_uniform(limit := simplify(index + value)):  # limit < index
        return cut(limit + 1)[::-1]
    return None


def _max(a: Node, b: Node) -> Node:
    return apply(Op.MAX, a, b)
