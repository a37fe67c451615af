"""Scans within a tile: over unrolled copies, lanes and threads.

A SCAN node does not bind its loop's variable, so the guards of its terms are unswitched like any
others. Until it is expanded here, that variable may therefore only be renamed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from fuser.errors import InternalError
from fuser.ir import BLOCK, ParallelType
from fuser.lower.kernel import Kernel, map_nodes, replacing
from fuser.lower.opt.unroll import constant_extent
from fuser.symbolic import (
    Node,
    Op,
    const,
    node,
    shuffle,
    substitute,
    where,
)
from fuser.symbolic.combiners import Combiner, combine, nothing_like
from fuser.target import WARP, Target


class Reach(IntEnum):
    """Which trips of the loop are folded."""

    before = 0  # this one
    through = 1
    all = 2


class Running(NamedTuple):
    """The argument of a SCAN."""

    op: Op | Combiner
    parallel: ParallelType
    is_reversed: bool
    reach: Reach


Results = tuple[Node, Node, Node]  # by Reach


def expand_scans(kernel: Kernel, target: Target) -> Kernel:
    """Before unrolling: all but those over a CPU's lanes."""

    def expand(value: Node, index: Node, how: Running) -> Results | None:
        if how.parallel in BLOCK:
            is_x = how.parallel is ParallelType.block_x
            if not is_x and kernel.block[0] == WARP:
                own = node(Op.HARDWARE, index.dtype, (const(WARP),), ParallelType.block_x.value)
                return _over_warps(value, index, own, index.operands[0].arg, how)
            return _over_threads(value, index, how, apart=1 if is_x else kernel.block[0])
        if how.parallel is ParallelType.vectorize and not target.simt:
            return None
        return _over_copies(value, index, how)

    return _expanded(kernel, expand)


def expand_lane_scans(kernel: Kernel) -> Kernel:
    """After vectorising."""
    return _expanded(kernel, _over_lanes)


def _expanded(kernel: Kernel, expand: Callable[[Node, Node, Running], Results | None]) -> Kernel:
    if not kernel.has_scans:
        return kernel
    shared = functools.cache(expand)

    def expand_scan(root: Node) -> Node | None:
        value, index = root.operands
        if index.op not in (Op.LOOP, Op.HARDWARE, Op.PACK):
            raise InternalError(f"the loop of {root} was replaced before the scan was expanded")
        results = shared(value, index, root.arg._replace(reach=Reach.all))
        return results[root.arg.reach] if results else None

    return replace(kernel, body=map_nodes(kernel.body, replacing(Op.SCAN, expand_scan)))


def _over_copies(value: Node, index: Node, how: Running) -> Results:
    """A chain, from which each copy picks its link once the loop is unrolled."""
    trips = range(constant_extent(index, how.parallel))[:: -1 if how.is_reversed else 1]
    terms = (substitute(value, {index: const(at)}) for at in trips)
    chain = [nothing_like(how.op, value), *accumulate(terms, functools.partial(combine, how.op))]

    def picked(links: list[Node]) -> Node:
        result = links[0]
        for at, link in zip(trips[1:], links[1:]):
            result = where(index.eq(at), link, result)
        return result

    return picked(chain), picked(chain[1:]), chain[-1]


def _over_lanes(vector: Node, _: Node, how: Running) -> Results:
    """Sklansky's network: the second half of each group of lanes takes in the first half's total.

    A step that spans registers only broadcasts a lane, and leaves half of them alone.
    """
    lanes = vector.lanes
    order = range(lanes)[:: -1 if how.is_reversed else 1]  # it is its own inverse
    nothing = vector.like(nothing_like(how.op, vector).arg)

    def taken(source: Callable[[int], int | None]) -> Node:
        picks = ((at, source(order[at])) for at in range(lanes))
        return shuffle(
            [vector, nothing], (lanes + at if x is None else order[x] for at, x in picks)
        )

    for half in (1 << step for step in range((lanes - 1).bit_length())):
        first_halves = taken(lambda at, half=half: at - at % half - 1 if at & half else None)  # type: ignore[misc]
        vector = combine(how.op, first_halves, vector)
    return taken(lambda at: at - 1 if at else None), vector, shuffle([vector], [order[-1]] * lanes)


def _over_threads(value: Node, thread: Node, how: Running, apart: int) -> Results:
    """A butterfly, in which each thread also folds the totals of the groups before its own."""
    threads, before, total = thread.operands[0].arg, nothing_like(how.op, value), value
    for distance in _distances(min(threads, WARP)):
        other, side = _partner(total, apart * distance), thread // distance % 2
        before = where(_precedes(1 - side, side, how), combine(how.op, before, other), before)
        total = combine(how.op, total, other)
    if (warps := threads // WARP) > 1:
        earlier, _, total = _over_warps(total, thread // WARP, thread, warps, how)
        before = combine(how.op, earlier, before)
    return before, combine(how.op, before, value), total


def _over_warps(value: Node, warp: Node, thread: Node, warps: int, how: Running) -> Results:
    """All threads of a warp have one `value`. Each reads another warp's, and they fold those."""
    total = node(Op.EXCHANGE, value.dtype, (value,), (warps, None))
    before = where(_precedes(thread % warps, warp, how), total, nothing_like(how.op, value))
    for distance in _distances(warps):
        before, total = (combine(how.op, x, _partner(x, distance)) for x in (before, total))
    return before, combine(how.op, before, value), total


def _precedes(a: Node, b: Node, how: Running) -> Node:
    return b < a if how.is_reversed else a < b


def _partner(x: Node, distance: int) -> Node:
    return node(Op.BUTTERFLY, x.dtype, (x,), distance)


def _distances(count: int) -> list[int]:
    return [1 << step for step in range(count.bit_length() - 1)]
