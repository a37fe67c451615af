"""A bound on a kernel's length: loops that would unroll into too much code stay loops.

A schedule unrolls by the size of a tile, and cannot know how long one element's code will be.
Rotations multiply the places that it reads, and seams that stay leave a choice at each, of which
NVRTC first makes a branch.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from fuser.ir import TILE, ParallelType
from fuser.lower.kernel import Block, For, If, Kernel, Stmt, gate_of, loops_in, map_bodies, roots
from fuser.lower.opt.reductions import spell_out_combines
from fuser.lower.opt.unroll import unroll
from fuser.symbolic import TRUE, Node, Op, split_constant, walk
from fuser.target import Target

CHOICE = 12  # a selection or a gated load takes as long to compile as so many other nodes
LONGEST = 6000  # nodes on one path through a kernel, which NVRTC compiles in a second or so

_UNROLL, _SERIAL = ParallelType.unroll, ParallelType.serial


def unroll_within_bounds(kernel: Kernel, target: Target) -> Kernel:
    whole = unroll(kernel, target)
    # Only unrolling keeps a thread's own array in registers.
    if (full := _spelled_length(whole)) <= LONGEST or any(not x.shared for x in kernel.arrays):
        return whole
    kept = _loops_of_one_pass(kernel)
    # In loops, such sums would take several times as long, as a weight's gradient does.
    if full <= 2 * LONGEST and any(
        x.index in kept for x in loops_in(kernel.body) if x.parallel is _UNROLL
    ):
        return whole
    for rolled in _with_more_loops(kernel, kept):
        if (length := _spelled_length(shorter := unroll(rolled, target))) <= min(
            LONGEST, full // 2
        ):
            break
    if full <= 2 * LONGEST and _loads(shorter.body) > 3 * _loads(whole.body) // 2:
        return whole  # its copies share their loads, as the rows of a resampling do
    # Where unrolling decides a cat's choices, the loop is hardly shorter.
    return shorter if length <= full // 2 else whole


def _loops_of_one_pass(kernel: Kernel) -> set[Node]:
    """Those over sums that share their loads, and would otherwise each make a pass."""
    passes = (x for x in walk(roots(kernel.body)) if x.op is Op.REDUCE)
    long = [x for x in passes if kernel.folded.get(x.operands[2], _SERIAL) is _SERIAL]
    loads = [x for x in walk(long) if x.op is Op.LOAD]
    return {y for x in long for y in x.free if not all(y in z.free for z in loads)}


def _with_more_loops(kernel: Kernel, kept: Collection[Node]) -> Iterator[Kernel]:
    """The loops around stores give way first, then those of reductions, and last the lanes.

    Those of reductions all go together, so that copies of a sum still add in one order.
    """
    yield replace(kernel, body=_rolled(kernel.body, [_UNROLL], kept))
    for kinds in ([_UNROLL], TILE) if kernel.folded else ():
        folded = {x: _SERIAL if kind in kinds else kind for x, kind in kernel.folded.items()}
        yield replace(kernel, body=_rolled(kernel.body, kinds, kept), folded=folded)


def _rolled(body: Block, kinds: Collection[ParallelType], kept: Collection[Node]) -> Block:
    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.parallel in kinds and stmt.index not in kept:
            stmt = replace(stmt, parallel=_SERIAL)
        return map_bodies(stmt, partial(_rolled, kinds=kinds, kept=kept))

    return tuple(map(visit, body))


def _spelled_length(kernel: Kernel) -> int:
    """With the work of combining states, which a later pass adds."""
    return _length(spell_out_combines(kernel).body)


def _length(body: Block) -> int:
    """Of the longest path. Neighbouring loads under one gate count once, as their vector will."""
    nodes = list(walk(x for x in body if isinstance(x, Node)))
    gated = (x for x in nodes if x.op is Op.LOAD and gate_of(x) is not TRUE)
    sites = {(x.operands[0], split_constant(x.operands[1])[0], gate_of(x)) for x in gated}
    loops = sum(_length(x.body) for x in body if isinstance(x, For))
    arms = sum(max(_length(x.body), _length(x.otherwise)) for x in body if isinstance(x, If))
    choices = len(sites) + sum(x.op is Op.WHERE for x in nodes)
    return len(nodes) + CHOICE * choices + loops + arms


def _loads(body: Block) -> int:
    """The most that a thread makes, where loops have constant lengths."""
    own = sum(x.op is Op.LOAD for x in walk(x for x in body if isinstance(x, Node)))
    loops = (x for x in body if isinstance(x, For))
    trips = sum(_loads(x.body) * (int(x.extent.arg) if x.extent.is_const else 1) for x in loops)
    arms = sum(max(_loads(x.body), _loads(x.otherwise)) for x in body if isinstance(x, If))
    return own + trips + arms
