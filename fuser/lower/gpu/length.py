"""A bound on a kernel's length: loops that would unroll into too much code stay loops.

A schedule unrolls by the size of a tile, and cannot know how long one element's code will be.
Rotations multiply the places that it reads, and seams that stay leave a choice at each, of which
NVRTC first makes a branch.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.ir import ParallelType
from fuser.lower.kernel import Block, For, If, Kernel, Stmt, gate_of, map_bodies
from fuser.lower.opt.unroll import unroll
from fuser.symbolic import TRUE, Node, Op, split_constant, walk
from fuser.target import Target

CHOICE = 12  # a selection or a gated load takes as long to compile as so many other nodes
LONGEST = 6000  # nodes on one path through a kernel, which NVRTC compiles in a second or so

_UNROLL, _SERIAL = ParallelType.unroll, ParallelType.serial


def unroll_within_bounds(kernel: Kernel, target: Target) -> Kernel:
    """The loops around stores give way first, and then those of reductions.

    Those all go together, so that copies of a sum still add in one order.
    """
    whole = unroll(kernel, target)
    # Only unrolling keeps a thread's own array in registers.
    if (full := _length(whole.body)) <= LONGEST or any(not x.shared for x in kernel.arrays):
        return whole
    kernel = replace(kernel, body=_rolled(kernel.body))
    shorter = unroll(kernel, target)
    if _length(shorter.body) > min(LONGEST, full // 2):
        folded = {x: _SERIAL if kind is _UNROLL else kind for x, kind in kernel.folded.items()}
        shorter = unroll(replace(kernel, folded=folded), target)
    # Where unrolling decides a cat's choices, the loop is hardly shorter.
    return shorter if _length(shorter.body) <= full // 2 else whole


def _rolled(body: Block) -> Block:
    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.parallel is _UNROLL:
            stmt = replace(stmt, parallel=_SERIAL)
        return map_bodies(stmt, _rolled)

    return tuple(map(visit, body))


def _length(body: Block) -> int:
    """Of the longest path. Neighbouring loads under one gate count once, as their vector will."""
    nodes = list(walk(x for x in body if isinstance(x, Node)))
    gated = (x for x in nodes if x.op is Op.LOAD and gate_of(x) is not TRUE)
    sites = {(x.operands[0], split_constant(x.operands[1])[0], gate_of(x)) for x in gated}
    loops = sum(_length(x.body) for x in body if isinstance(x, For))
    arms = sum(max(_length(x.body), _length(x.otherwise)) for x in body if isinstance(x, If))
    choices = len(sites) + sum(x.op is Op.WHERE for x in nodes)
    return len(nodes) + CHOICE * choices + loops + arms
