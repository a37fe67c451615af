"""A long run of one constant is stored by a single instruction, x86's `rep stos`.

Unlike a vector's store, that does not fetch a line which it overwrites whole. Unlike a streaming
store, it leaves the line in the cache. So it suits outputs that outgrow L2, and not L3.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from fuser.lower.cpu.streams import worth_prefetching
from fuser.lower.kernel import FILL, Block, For, Kernel, Stmt, is_leaf, map_bodies
from fuser.symbolic import ONE, TRUE, DataType, Node, Op, node, simplify, splat, split_terms
from fuser.target import PAGE, Target

ELEMENT_BYTES = 8  # that the instruction repeats


def fill_runs(kernel: Kernel, target: Target) -> Kernel:
    """For a linearized kernel."""
    large = worth_prefetching(kernel, target)

    def visit(body: Block) -> Block:
        return tuple(_as_fill(x, large) or map_bodies(x, visit) for x in body)

    if not (target.has_string_stores and large):
        return kernel
    return replace(kernel, body=visit(kernel.body))


def _as_fill(loop: Stmt, large: Container[Node]) -> For | None:
    """If its trips only store a constant, end to end, then a loop whose first trip does all."""
    if not (isinstance(loop, For) and loop.trips.is_const and not loop.reductions):
        return None
    body = [x for x in loop.body if not (isinstance(x, Node) and x.op is Op.PREFETCH)]
    match [x for x in body if not (isinstance(x, Node) and x.dtype is DataType.Index)]:
        case [Node(op=Op.STORE, arg=None, operands=(memory, offset, value, gate)) as store]:
            lanes = store.lanes * loop.trips.arg
        case _:
            return None
    is_constant = value.op is Op.SPLAT and is_leaf(value) and gate is TRUE
    nbytes = lanes * memory.dtype.itemsize
    if not (memory in large and is_constant and nbytes >= PAGE and nbytes % ELEMENT_BYTES == 0):
        return None
    if split_terms(offset, loop.index)[1] is not simplify(loop.index * store.lanes):
        return None
    operands = memory, offset, splat(value.operands[0], lanes), gate
    whole = node(Op.STORE, store.dtype, operands, FILL, lanes)
    return replace(loop, body=tuple(whole if x is store else x for x in body), stop=ONE)
