"""A cat of many pieces: each gets a loop of its own, or else a leaf in a tree of branches.

Otherwise every vector would test the gates of all the pieces. Those gates compare one *place*, the
start of the tile, with constants. Between two of the constants, all but a few are decided.

A loop along a row is split at even one seam, or at its tail, which makes its masks constants.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace

from fuser.ir import TILE, ParallelType
from fuser.lower.kernel import (
    Block,
    For,
    If,
    Kernel,
    Stmt,
    loops_in,
    map_bodies,
    map_nodes,
    reads_memory,
    roots,
)
from fuser.lower.opt.unswitch import MANY_GATES
from fuser.symbolic import (
    APPROXIMATE,
    FALSE,
    TRUE,
    DataType,
    Node,
    Op,
    Substitution,
    bounds,
    const,
    const_factor,
    loop,
    simplify,
    split_terms,
    walk,
)

MAX_NODES = 8000  # in all the bodies, each of which repeats what follows the cat
FUNCTION_NODES = 30  # that a function such as exp is expanded into


@dataclass(frozen=True)
class _Seam:
    """`guard` is `before` in all lanes while the place is under `start`, and from `end` in none."""

    guard: Node
    before: bool
    start: int
    end: int


def branch_to_pieces(kernel: Kernel) -> Kernel:
    tile = {x.index for x in loops_in(kernel.body) if x.parallel in TILE}
    tile |= {index for index, parallel in kernel.folded.items() if parallel in TILE}
    places = _seams_by_place(kernel.body, tile)
    many = {x: seams for x, seams in places.items() if _are_many(seams)}
    is_straight = not kernel.arrays and {*kernel.folded.values()} <= {ParallelType.unroll}

    def visit(body: Block, enclosing: frozenset[Node]) -> Block:
        for place, seams in many.items():
            is_known = all(x in enclosing for x in place.free if x.op is Op.LOOP)
            if is_known and (branched := _branched(body, place, seams)):
                return branched
        return tuple(new for stmt in body for new in enter(stmt, enclosing))

    def enter(stmt: Stmt, enclosing: frozenset[Node]) -> Block:
        if isinstance(stmt, For):
            if stmt.parallel in TILE:
                return (stmt,)
            is_along_lanes = all(x.index in tile for x in loops_in(stmt.body))
            seams = (places if is_along_lanes else many).get(stmt.index, [])
            if is_straight and (loops := _split(stmt, seams)):
                return loops
            enclosing |= {stmt.index}
        return (map_bodies(stmt, lambda inner: visit(inner, enclosing)),)

    return replace(kernel, body=visit(kernel.body, frozenset())) if places else kernel


def _seams_by_place(body: Block, tile: set[Node]) -> dict[Node, list[_Seam]]:
    guards = [x for x in walk(roots(body)) if x.op is Op.LT and x.free]
    places = defaultdict(list)
    for guard in guards:
        place, bound = guard.operands
        if place.dtype is not DataType.Index or not bound.is_const:
            continue
        before, limit = bounds(place)[1] > 0, bound.arg
        if not before:  # where a piece starts is spelled -place < -start + 1
            place, limit = simplify(-place), 1 - limit
        low, high = 0.0, 0.0
        for index in sorted(place.free & tile, key=lambda x: x.order):
            place, part = split_terms(place, index)
            low, high = low + bounds(part)[0], high + bounds(part)[1]
        if place.free and math.isfinite(high - low) and not reads_memory(place):
            step = const_factor(place)  # count in whole tiles
            start, end = (-((int(reach) - limit) // step) for reach in (high, low))
            places[simplify(place // step)].append(_Seam(guard, before, start, end))
    return _joined(places)


def _joined(places: dict[Node, list[_Seam]]) -> dict[Node, list[_Seam]]:
    """`3 * block + i < 6` simplifies to `block < 2`. Give such seams back to the finer place."""
    counts = {x: bounds(x)[1] + 1 for x in places if 0 < bounds(x)[1] < math.inf}
    for coarse, fine in itertools.combinations(sorted(counts, key=counts.__getitem__), 2):
        step = math.ceil(counts[fine] / counts[coarse])
        if coarse in places and coarse.free <= fine.free and simplify(fine // step) is coarse:
            seams = places.pop(coarse)
            places[fine] += (replace(x, start=x.start * step, end=x.end * step) for x in seams)
    return places


def _are_many(seams: list[_Seam], least: int = MANY_GATES) -> bool:
    return len({seam.end for seam in seams}) >= least


def _cuts(body: Block, place: Node, seams: list[_Seam], least: int = MANY_GATES) -> list[int]:
    """Where pieces end, and where the tiles that straddle two begin: only those need masks.

    There are none if `body` has few of these seams, or if its copies would be too long.
    """
    present = set(walk(roots(body))) if seams else set()
    seams = [seam for seam in seams if seam.guard in present]
    low, high = bounds(place)
    cuts = sorted({at for seam in seams for at in (seam.start, seam.end) if low < at <= high})
    if not (cuts and _are_many(seams, least)):
        return []
    ends, middle = [low, *cuts], len(cuts) // 2
    sample = walk(roots(_between(body, seams, ends[middle], ends[middle + 1])))
    size = sum(FUNCTION_NODES if x.op in APPROXIMATE else 1 for x in sample)
    return cuts if len(cuts) * size <= MAX_NODES else []


def _between(body: Block, seams: list[_Seam], low: float, high: float) -> Block:
    """`body` for a place from `low` and under `high`."""
    decided = {
        seam.guard: TRUE if seam.before == (high <= seam.start) else FALSE
        for seam in seams
        if high <= seam.start or low >= seam.end
    }
    return map_nodes(body, Substitution(decided))


def _split(stmt: For, seams: list[_Seam]) -> Block:
    """A loop whose index is the place, as one loop for each piece. Empty if it stays whole."""
    index, extent = stmt.index, stmt.index.operands[0]
    is_whole = extent.is_const and stmt.stop is None and stmt.parallel is ParallelType.serial
    if not (is_whole and (cuts := _cuts(stmt.body, index, seams, least=1))):
        return ()
    loops: list[Stmt] = []
    for low, high in itertools.pairwise([0, *cuts, extent.arg]):
        if high - low == 1:
            loops += map_nodes(stmt.body, Substitution({index: const(low)}))
            continue
        shorter = loop(index.arg, high - low)
        body = map_nodes(stmt.body, Substitution({index: shorter + low}))
        loops.append(replace(stmt, index=shorter, body=body))
    return tuple(loops)


def _branched(body: Block, place: Node, seams: list[_Seam]) -> Block:
    """A tree of branches with `body` once for each piece. Empty if it stays whole."""

    def tree(body: Block, limits: list[float]) -> Block:
        if len(limits) == 2:
            return body
        middle = len(limits) // 2
        halves = limits[: middle + 1], limits[middle:]
        first, second = (tree(_between(body, seams, x[0], x[-1]), x) for x in halves)
        return (If(simplify(place < limits[middle]), first, second),)

    cuts = _cuts(body, place, seams)
    return tree(body, [-math.inf, *cuts, math.inf]) if cuts else ()
