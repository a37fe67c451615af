"""A gather whose lanes lie near each other becomes a dense load, from which they are picked.

A core gathers one lane at a time, and permutes a whole register at once. The rule applies to
indices of 32 bits that are computed and not loaded, as a resampling's are. If they are constants,
so is the permutation. Otherwise each trip tests its own, and gathers where they lie too far apart.
Where they run on, as inside a padding, the load needs no permutation.

A gather's index is clamped, unless ranges prove that it needs no clamp. So wherever one lane may
be read, all indices within the limits may be.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from fuser.ir import Sizes
from fuser.lower.kernel import (
    Block,
    For,
    If,
    Kernel,
    Stmt,
    loops_in,
    map_bodies,
    map_nodes,
    roots,
)
from fuser.lower.opt.accesses import Offsets, Site, cover_loads
from fuser.lower.opt.unswitch import descend
from fuser.symbolic import (
    TRUE,
    ZERO,
    DataType,
    Node,
    Op,
    Substitution,
    apply,
    bounds,
    cast,
    conjunction,
    const,
    evaluate,
    lane,
    load,
    loop,
    node,
    pack,
    shuffle,
    simplify,
    splat,
    walk,
    where,
)
from fuser.symbolic.ranges import LIMITS, capped_bounds, transfer
from fuser.symbolic.table import APPROXIMATE, BOUNDED, POINTWISE
from fuser.target import WORD_BYTES, Target

MAX_REGISTERS = 4  # of a window; each takes a load, a permutation and a choice
_TRIPS = 16  # that are tried, to see how wide a window should be
_MOST_TRIPS = 1 << 12  # of a loop whose indices are all worked out
_PEELED = 2  # trips at either end of it that each get a body, whose indices are then constants
_LONGEST = 1 << 24  # of a symbolic axis whose indices are proved not to wrap
_CREEPING = frozenset({Op.ABS, Op.ADD, Op.CAST, Op.MAX, Op.MIN, Op.NEG, Op.SUB})
_EXACT = (POINTWISE - APPROXIMATE) | BOUNDED | {Op.CONST, Op.VAR, Op.SPLAT}


@dataclass(frozen=True)
class _Gather:
    """A load from `base + step * index`, where only `index` varies by lane, and is not negative."""

    load: Node
    base: Node
    step: int
    index: Node

    @property
    def gate(self) -> Node:
        """Whether any lane is read. The others may then hold anything."""
        gate = self.load.operands[2]
        if gate.lanes == 1:
            return gate
        return const(any(_sample(gate, Sizes())), gate.dtype) if not gate.free else ~_all(~gate)

    @property
    def limits(self) -> tuple[Node, Node] | None:
        """The least and the greatest index. A symbolic size shows only in the clamp itself."""
        index = self.index
        low, high = map(const, bounds(index), [index.dtype] * 2)
        if not any(x.op is Op.VAR for x in index.free):
            return low, high
        if index.op is Op.MAX and index.operands[1].uniform_value is not None:
            index = index.operands[0]
        ends = [x.operands[0] for x in index.operands if x.op is Op.SPLAT]
        return (low, apply(Op.MIN, ends[0], high)) if index.op is Op.MIN and ends else None


def _all(mask: Node) -> Node:
    return node(Op.ALL, DataType.Bool, (mask,))


def pick_near_lanes(kernel: Kernel, sizes: Sizes, target: Target) -> Kernel:
    if all(x.index.op is Op.SPLAT for x in _gathers_in(kernel.body)):
        return kernel
    inputs = {x.node: x for x in kernel.buffers if not x.written}
    body = map_nodes(kernel.body, simplify)
    if not (kernel.arrays or any(x.op is Op.REDUCE for x in walk(roots(body)))):
        body = _with_runs(_with_steady_loops(body, sizes), None)
    values: dict[Node, Node] = {}
    fixed: dict[Site, dict[Node, Offsets]] = defaultdict(dict)
    for x in _gathers_in(body):
        memory = x.load.operands[0]
        if memory not in inputs:
            continue
        if not x.index.free:
            site = Site(memory, x.base, simplify(x.gate), inputs[memory])
            places = np.broadcast_to(_sample(x.index, sizes), x.index.lanes)
            fixed[site][x.load] = tuple(int(at) * x.step for at in places)
        elif (picked := _picked(x, sizes, target)) is not None:
            values[x.load] = picked
    for site, accesses in fixed.items():
        covered = cover_loads(site, list(accesses.values()), target)
        values.update((x, value) for x, value in zip(accesses, covered) if value is not None)
    for old in walk(roots(body)):
        if old not in values:
            values[old] = old.with_operands(values[x] for x in old.operands)
    return replace(kernel, body=map_nodes(body, lambda x: values.get(x, x)))


def _with_steady_loops(body: Block, sizes: Sizes) -> Block:
    def visit(stmt: Stmt) -> Block:
        is_innermost = isinstance(stmt, For) and not any(loops_in(stmt.body))
        if isinstance(stmt, For) and is_innermost and stmt.stop is None:
            return _split_off_ends(stmt, sizes) or (stmt,)
        return (map_bodies(stmt, lambda inner: _with_steady_loops(inner, sizes)),)

    return tuple(new for stmt in body for new in visit(stmt))


def _with_runs(body: Block, enclosing: Node | None) -> Block:
    """Give dense loads to the vectors whose indices run on, as inside a symbolic padding.

    An index that moves by one at most from lane to lane does so, if its ends are far enough apart.
    """
    if not all(isinstance(x, Node) for x in body):
        return descend(body, enclosing, _with_runs)
    tests, dense = list[Node](), {}
    for x in _gathers_in(body):
        memory, _, gate, fallback = x.load.operands
        symbols = (y for y in walk([x.index]) if y.op is Op.VAR and y.dtype is DataType.Index)
        caps, lanes = dict.fromkeys(symbols, _LONGEST), x.index.lanes
        if not (caps and x.step == gate.lanes == 1 and _creeps(x.index, caps)):
            continue
        first, last = (simplify(_scalar(x.index, at)) for at in (0, lanes - 1))
        start = simplify(x.base + cast(first, DataType.Index))
        if enclosing in start.free:  # so the load stays under its test
            tests += [*(y <= _LONGEST for y in caps), (last - first).eq(lanes - 1)]
            dense[x.load] = x.load.with_operands((memory, start, gate, fallback))
    if not tests or any(x.op in APPROXIMATE for x in walk(roots(body))):
        return body
    runs = map_nodes(body, Substitution(dense))
    return (If(conjunction(dict.fromkeys(tests)), runs, body, enclosing),)


def _creeps(index: Node, caps: Mapping[Node, int]) -> bool:
    """Whether neighbouring lanes differ by one at most. Within `caps`, nothing may wrap."""
    while index.op is not Op.PACK:
        varying = [x for x in index.operands if x.op is not Op.SPLAT]
        if index.op not in _CREEPING or len(varying) != 1 or not index.dtype.is_integer:
            return False
        ranges = ([*capped_bounds(walk([x]), caps)][-1] for x in index.operands)
        (low, high), (least, greatest) = transfer(index, *ranges), LIMITS[index.dtype]
        if low < least or high > greatest:
            return False
        (index,) = varying
    return all(abs(a.arg - b.arg) <= 1 for a, b in pairwise(index.operands))


def _scalar(vector: Node, at: int) -> Node:
    """One lane of a vector of indices, computed by itself."""
    if vector.op in (Op.PACK, Op.SPLAT):
        return vector.operands[at if vector.op is Op.PACK else 0]
    return node(vector.op, vector.dtype, tuple(_scalar(x, at) for x in vector.operands), vector.arg)


def _split_off_ends(stmt: For, sizes: Sizes) -> Block:
    """Give a loop of their own to the trips whose indices only move on by a constant, if most do.

    Those are all but the first and the last few, in a padding or at a whole scale.
    """
    index, trips = stmt.index, stmt.extent.uniform_value or 0
    gathers = [x for x in _gathers_in(stmt.body) if x.index.free == {index}]
    if not (gathers and 2 < trips <= _MOST_TRIPS):
        return ()
    middle, is_steady, steady = trips // 2, np.ones(trips, bool), {}
    for x in gathers:
        rows = _sample(x.index, sizes, trips).astype(np.int64)
        stride, least = int(rows[middle, 0] - rows[middle - 1, 0]), int(rows[middle].min())
        is_steady &= (rows == rows[middle] + stride * (np.arange(trips)[:, None] - middle)).all(1)
        start = splat(x.base + ((index - middle) * stride + least) * x.step, x.index.lanes)
        own = pack(*(const(at - least, DataType.Int32) for at in rows[middle]))
        steady[x.load.operands[1]] = start + cast(own, DataType.Index) * x.step
    others = [-1, *np.flatnonzero(~is_steady).tolist(), trips]
    first, end = max(x for x in others if x < middle) + 1, min(x for x in others if x > middle)
    if end - first < middle:
        return ()

    def part(body: Block, trips: range) -> Block:
        if len(trips) <= _PEELED:
            body = _protecting(body, None)
            copies = (map_nodes(body, Substitution({index: const(at)})) for at in trips)
            return tuple(chain(*copies))
        shorter = loop(index.arg, len(trips))
        body = _protecting(map_nodes(body, Substitution({index: shorter + trips.start})), shorter)
        return (replace(stmt, index=shorter, body=body),)

    interior = part(map_nodes(stmt.body, Substitution(steady)), range(first, end))
    return (*part(stmt.body, range(first)), *interior, *part(stmt.body, range(end, trips)))


def _protecting(body: Block, index: Node | None) -> Block:
    """`body`, with its branches made ready to lie in the loop over `index`."""

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, If) and stmt.protects is not None:
            stmt = replace(stmt, protects=index)
        return map_bodies(stmt, lambda inner: _protecting(inner, index))

    return tuple(map(visit, body))


def _gathers_in(body: Block) -> list[_Gather]:
    found = filter(None, (_as_gather(x) for x in walk(roots(body)) if x.op is Op.LOAD))
    return [x for x in found if all(map(_is_exact, walk(x.load.operands[1:3])))]


def _is_exact(x: Node) -> bool:
    """Whether NumPy computes the same bits as the kernel."""
    return x.op in _EXACT or (x.op is Op.PACK and all(y.is_const for y in x.operands))


def _as_gather(access: Node) -> _Gather | None:
    index, base, step = access.operands[1], ZERO, 1
    if index.op is Op.SPLAT:  # as past the end of a replicated row
        return _Gather(
            access, index.operands[0], step, splat(const(0, DataType.Int32), index.lanes)
        )
    while index.lanes > 1 and index.op in (Op.ADD, Op.MUL, Op.CAST):
        varying, *others = sorted(index.operands, key=lambda x: x.op is Op.SPLAT)
        if not varying.dtype.is_integer or any(x.op is not Op.SPLAT for x in others):
            break
        if index.dtype is DataType.Int32 and (index.op is not Op.ADD or bounds(varying)[0] < 0):
            break  # with a term that is not negative, a sum that wrapped would be no index
        if index.op is Op.ADD:
            base += cast(others[0].operands[0], DataType.Index) * step
        elif index.op is Op.MUL:
            if (others[0].uniform_value or 0) <= 0:
                break
            step *= others[0].uniform_value
        index = varying
    is_plain = index.lanes > 1 and index.dtype is DataType.Int32 and bounds(index)[0] >= 0
    return _Gather(access, simplify(base), step, index) if is_plain else None


def _sample(vector: Node, sizes: Sizes, trips: int = _TRIPS) -> Any:
    """Its lanes, at this compile's sizes. If it varies, a row of them for each of a few trips."""
    scalars: dict[Node, Node] = {}
    given: dict[Node, Any] = {}
    for x in walk([vector]):
        if x.op in BOUNDED:
            scalars[x] = x
            given[x] = np.arange(trips)[:, None] % max(sizes.estimate(x.operands[0]), 1)
        elif x.op is Op.VAR:
            scalars[x] = sizes.examples.get(x, x.like(1))
        elif x.op is Op.PACK:
            scalars[x], given[x] = x, [y.arg for y in x.operands]
        elif x.op is Op.SPLAT:
            scalars[x] = scalars[x.operands[0]]
        else:
            scalars[x] = node(x.op, x.dtype, tuple(scalars[y] for y in x.operands), x.arg)
    return evaluate(scalars[vector], given)


def _picked(gather: _Gather, sizes: Sizes, target: Target) -> Node | None:
    """The value of `gather`, a register at a time, unless its lanes mostly lie far apart."""
    total, dtype, step = gather.load.lanes, gather.load.dtype, gather.step
    lanes = min(total, target.vector_bytes // max(dtype.itemsize, WORD_BYTES))
    if not (target.masked_bytes and total.bit_count() == 1 and (limits := gather.limits)):
        return None  # a machine without masks has no such permutation either
    runs = _sample(gather.index, sizes).reshape(-1, lanes).astype(np.int64)
    # Trips at the ends of an axis, or past them, turn back or stand still.
    spans = np.ptp(runs[(runs.min(1) == runs[:, 0]) & (runs[:, -1] > runs[:, 0])], axis=1)
    registers = int(spans.max(initial=0)) * step // lanes + 1
    if not spans.size or registers > MAX_REGISTERS or dtype is DataType.Bool:
        return None
    starts_backwards = runs[0].min() < runs[0, 0]  # as a reflection does
    width, (low, high) = registers * lanes, limits
    # A masked load is slower, so the window is cut only to fit an axis that is short now.
    reach, fits = low.like((width - 1) // step), TRUE
    if _sample(high - low, sizes) < reach.arg:
        reach = simplify(apply(Op.MIN, high - low, reach))
    else:
        fits = reach <= high - low
    is_masked = not reach.is_const or reach.arg * step < width - 1
    if is_masked and dtype.itemsize < target.masked_bytes:
        return None
    (memory, _, mask, _), gate, pieces = gather.load.operands, gather.gate, []
    for part in (range(first, first + lanes) for first in range(0, total, lanes)):
        index, offset = (shuffle([x], part) for x in (gather.index, gather.load.operands[1]))
        first = apply(Op.MIN, lane(index, 0), high - reach)
        if starts_backwards:
            first = where(lane(index, lanes - 1) <= low + reach, low, first)
        start = gather.base + cast(first, DataType.Index) * step
        places = index - splat(first, lanes)
        inside = (places >= 0) & (places <= splat(reach, lanes))
        is_near = fits & _all(inside | ~shuffle([mask], part) if mask.lanes > 1 else inside)
        value = _pick(memory, start, width, reach * step, places * step, gate & fits)
        pieces.append(node(Op.LOAD, dtype, (memory, offset, gate & ~is_near, value), None, lanes))
    return simplify(shuffle(pieces, range(total)))


def _pick(memory: Node, start: Node, width: int, last: Node, places: Node, gate: Node) -> Node:
    """The elements at `places` in a window from `start`, which is read only as far as `last`."""
    lanes, value = places.lanes, places
    for skipped in range(0, width, lanes):
        mask = pack(*(simplify(last >= skipped + k) for k in range(lanes)))
        if last.free:
            mask = pack(*(last.like(skipped + k) for k in range(lanes))) <= splat(last, lanes)
        window = load(memory, start + skipped, mask & splat(gate, lanes), lanes)
        picked = node(Op.PICK, window.dtype, (window, places), None, lanes)
        value = where(places < skipped, value, picked) if skipped else picked
    return value
