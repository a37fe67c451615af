"""Vectorisation: a loop over lanes becomes vector nodes, and accesses become dense.

Until here a lane is just a loop variable, so the simplifier has already moved it out of every
guard that all lanes agree on. Each access is judged by itself; one that is not dense costs a
shuffle or a gather, and never the vectors of the others. On SIMT targets the lane loops have
been unrolled, and only the accesses are widened.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fuser.errors import ScheduleError
from fuser.integers import next_power_of_two
from fuser.ir import TILE, ParallelType
from fuser.lower.cpu.dots import DotPlan, is_dot
from fuser.lower.cpu.sums import sum_together
from fuser.lower.kernel import Block, For, Kernel, Stmt, buffer_of, gate_of, map_bodies, postorder
from fuser.lower.opt.accesses import (
    MAX_SPARSITY,
    Offsets,
    Site,
    cover_columns,
    cover_loads,
    cover_stores,
)
from fuser.lower.opt.reductions import fold_lanes
from fuser.lower.opt.unroll import constant_extent
from fuser.symbolic import (
    DataType,
    Node,
    Op,
    apply,
    bounds,
    conjunction,
    conjuncts,
    const,
    evaluate,
    load,
    loop,
    node,
    pack,
    shuffle,
    simplify,
    splat,
    split_constant,
    split_step,
    split_terms,
    store,
    substitute,
    walk,
)
from fuser.target import Target


def vectorize(kernel: Kernel, target: Target) -> Kernel:
    def visit(body: Block) -> Block:
        new: list[Stmt] = []
        for straight, run in itertools.groupby(body, _is_straight):
            if straight:
                new += _Widener(list(run), kernel, target).statements()
            else:
                new += (map_bodies(stmt, visit) for stmt in run)
        return tuple(new)

    return replace(kernel, body=visit(kernel.body))


def _is_straight(stmt: Stmt) -> bool:
    if isinstance(stmt, For):
        return stmt.parallel is ParallelType.vectorize
    return isinstance(stmt, Node) and stmt.op is Op.STORE


class _Widener:
    """Widens a run of stores, between which no memory that they read can change."""

    def __init__(self, run: list[Stmt], kernel: Kernel, target: Target) -> None:
        self.target, self.has_tiles = target, kernel.has_tiles
        self.buffers = {x.node: x for x in kernel.buffers + kernel.arrays}
        self.lanes = {  # the lane variables
            index: constant_extent(index, parallel)
            for index, parallel in kernel.folded.items()
            if parallel is ParallelType.vectorize
        }
        self.stores: list[Node] = []
        for stmt in run:
            if isinstance(stmt, For):
                self.lanes[stmt.index] = constant_extent(stmt.index, stmt.parallel)
            for inner in stmt.body if isinstance(stmt, For) else (stmt,):
                if not isinstance(inner, Node) or inner.op is not Op.STORE:
                    raise ScheduleError(
                        "a vectorised loop holds another loop that is not unrolled: make the "
                        "vectorised axis innermost"
                    )
                self.stores.append(inner)
        self.wide: dict[Node, Node] = {}  # what each node has become
        self._by_lane: dict[Node, list[int]] = {}
        self.short_loops = {x for x, parallel in kernel.folded.items() if parallel in TILE}
        self.dots: dict[Node, DotPlan] = {}

    def _inputs(self, x: Node) -> Sequence[Node]:
        """What `x` is widened from: its operands, unless it becomes dot products."""
        if x.op is not Op.REDUCE or x.operands[2] not in self.short_loops:
            return x.operands
        if x not in self.dots:
            if not is_dot(x):
                return x.operands
            self.dots[x] = plan = DotPlan(x, self._lane(x), self.target)
            self.lanes |= {index: index.operands[0].arg for index in plan.variables}
        return self.dots[x].operands

    def statements(self) -> list[Node]:
        every_load = [x for x in postorder(self.stores, self._inputs) if x.op is Op.LOAD]
        self._cover_tiles(every_load)
        loads: dict[Site, dict[Node, Offsets]] = defaultdict(dict)
        for x in every_load:
            if x not in self.wide and (access := self._access(x)):
                loads[access[0]][x] = access[1]
        for site, accesses in loads.items():
            values = cover_loads(self._widen_site(site), list(accesses.values()), self.target)
            self.wide.update((x, value) for x, value in zip(accesses, values) if value is not None)

        irregular: list[Node] = []
        regular: dict[Site, list[tuple[Offsets, Node]]] = defaultdict(list)
        together: set[Node] = set()
        tiled = [x for x in self.stores if self.buffers[buffer_of(x.operands[0])].is_tiled]
        for run, whole in sum_together(tiled, self.lanes, self._as_vector):
            irregular.append(whole)
            together.update(run)
        for stmt in (x for x in self.stores if x not in together):
            if access := self._access(stmt):
                site, offsets = access
                regular[site].append((offsets, self._as_vector(stmt.operands[2], len(offsets))))
            else:
                irregular.append(self._widen(stmt))
        covered = (cover_stores(self._widen_site(x), regular[x], self.target) for x in regular)
        return [*itertools.chain(*covered), *irregular]

    def _cover_tiles(self, loads: list[Node]) -> None:
        """Give values to the loads that are neighbouring columns of a transposed tile."""
        tiles: dict[tuple[Site, Node, Node], dict[int, Node]] = defaultdict(dict)
        for x in loads:
            memory, offset, gate, _ = x.operands
            lane = self._lane(offset)
            if (
                lane is not None
                and lane not in gate.free
                and all(map(_is_index_arithmetic, (offset, gate)))
            ):
                rest, steps = split_terms(offset, lane)
                is_clamped = self.has_tiles and steps.free != {lane}  # so no window covers it
                if is_clamped or max(map(abs, bounds(steps))) > MAX_SPARSITY * self.lanes[lane]:
                    base, start = split_constant(rest)
                    site = Site(memory, base, gate, self.buffers[buffer_of(memory)])
                    tiles[site, steps, lane][start] = x
        for (site, steps, lane), columns in tiles.items():
            values = cover_columns(site, steps, lane, columns)
            self.wide.update((columns[start], value) for start, value in values.items())

    def _widen_site(self, site: Site) -> Site:
        """A base or a gate may itself be loaded or reduced, as a gather's is."""
        return replace(site, base=self._widen(site.base), gate=self._widen(site.gate))

    def _access(self, access: Node) -> tuple[Site, Offsets] | None:
        """A load or store as constant offsets from a base, if its lanes differ by no more."""
        memory, offset, gate = *access.operands[:2], gate_of(access)
        lane = self._lane(offset, gate)
        buffer = self.buffers[buffer_of(memory)]
        if lane is None:
            base, start = split_constant(offset)
            scalar = self.target.simt and self._lane(access) is None
            return (Site(memory, base, gate, buffer), (start,)) if scalar else None
        base, varying = split_terms(offset, lane)
        mask = conjunction(x for x in conjuncts(gate) if lane in x.free)
        if not all(x.free <= {lane} and _is_index_arithmetic(x) for x in (varying, mask)):
            return None
        base, start = split_constant(base)
        uniform = conjunction(x for x in conjuncts(gate) if lane not in x.free)
        by_lane = zip(self._values(varying, lane), self._values(mask, lane))
        offsets = tuple(start + step if live else None for step, live in by_lane)
        if all(x is None for x in offsets):
            return None
        return Site(memory, base, uniform, buffer), offsets

    def _widen(self, root: Node) -> Node:
        """`root` as a vector if it varies by lane, and else as a scalar over widened operands."""
        stack = [root]
        while stack:
            x = stack[-1]
            lane = self._lane(x)
            if x in self.wide:
                stack.pop()
            elif lane is not None and x.free == {lane} and _is_index_arithmetic(x):
                self.wide[x] = pack(*(const(value, x.dtype) for value in self._values(x, lane)))
            elif lane is not None and (spread := self._as_masked(x, lane)) is not None:
                self.wide[x] = spread
            elif lane is not None and self._is_filled_by_loading(x, lane):
                self.wide[x] = self._widen(x.operands[1])
            elif waiting := [y for y in self._inputs(x) if y not in self.wide]:
                stack += waiting
            elif lane is not None and x.op is Op.STORE and self._lane(*x.operands[:3]) is None:
                memory, offset, value, gate = (self.wide[y] for y in x.operands)  # a check's flag
                self.wide[x] = store(memory, offset, value, ~node(Op.ALL, gate.dtype, (~gate,)))
            elif x in self.dots:
                self.wide[x] = self.dots[x].build(self._as_vector)
            elif x.op is Op.REDUCE and x.operands[2] in self.lanes:
                if lane is not None:
                    raise ScheduleError(
                        "a reduction over lanes cannot itself be vectorised: vectorise either its "
                        "reduction axis or an iteration axis"
                    )
                terms = self._as_vector(x.operands[1], self.lanes[x.operands[2]])
                self.wide[x] = fold_lanes(x.arg, self.wide[x.operands[0]], terms)
            elif lane is None:
                self.wide[x] = x.with_operands(self.wide[y] for y in x.operands)
            else:
                operands = tuple(self._operands(x, lane))
                self.wide[x] = node(x.op, x.dtype, operands, x.arg, self.lanes[lane])
        return self.wide[root]

    def _is_filled_by_loading(self, x: Node, lane: Node) -> bool:
        """Whether `x` chooses a load that keeps its mask, and so gives the other lanes their value.

        One that is covered by others does not, and nor may a gather.
        """
        if x.op is not Op.WHERE or x.operands[1].op is not Op.LOAD:
            return False
        test, loaded, fill = x.operands
        _, offset, gate, fallback = loaded.operands
        base, step = split_step(offset, lane)
        is_masked = lane in test.free and {*conjuncts(test)} <= {*conjuncts(gate)}
        is_even = step > 0 and lane not in base.free and _is_index_arithmetic(offset)
        return fallback is fill and is_masked and is_even and self._access(loaded) is None

    def _as_masked(self, x: Node, lane: Node) -> Node | None:
        """A masked access whose lanes are a few elements apart, as a dense one with more masked."""
        if x.op not in (Op.LOAD, Op.STORE) or lane not in (gate := gate_of(x)).free:
            return None
        memory, offset = x.operands[:2]
        (base, step), lanes = split_step(offset, lane), self.lanes[lane]
        has_masks = memory.dtype.itemsize >= (self.target.masked_bytes or math.inf)
        if not (has_masks and 1 < step <= MAX_SPARSITY // 2 and _is_index_arithmetic(gate)):
            return None
        if lane in base.free or (x.op is Op.LOAD and x.operands[3].uniform_value != 0):
            return None
        count = next_power_of_two(lanes * step)
        place = loop(f"{lane.arg}_spread", count)
        self.lanes[place] = count
        is_own = (place % step).eq(0) & (place < lanes * step)
        gate = substitute(gate, {lane: apply(Op.MIN, place // step, const(lanes - 1))})
        mask, start = self._as_vector(simplify(gate & is_own), count), self._widen(base)
        if x.op is Op.LOAD:
            return shuffle([load(memory, start, mask, count)], range(0, lanes * step, step))
        picks = (k // step % lanes for k in range(count))
        return store(memory, start, shuffle([self._as_vector(x.operands[2], lanes)], picks), mask)

    def _operands(self, x: Node, lane: Node) -> list[Node]:
        """The operands of a node that varies by lane. Memory and conditions may stay scalar."""
        lanes = self.lanes[lane]
        scalar = {Op.LOAD: (0, 2), Op.STORE: (0, 3), Op.WHERE: (0,), Op.REDUCE: (2,)}.get(x.op, ())
        operands = [
            self.wide[y] if at in scalar else self._as_vector(y, lanes)
            for at, y in enumerate(x.operands)
        ]
        if x.op in (Op.LOAD, Op.STORE):
            base, varying = split_terms(x.operands[1], lane)
            if varying is lane:
                operands[1] = self._widen(base)
        return operands

    def _as_vector(self, x: Node, lanes: int) -> Node:
        wide = self._widen(x)
        return wide if wide.lanes > 1 else splat(wide, lanes)

    def _lane(self, *nodes: Node) -> Node | None:
        """The lane variable that these depend on, if any."""
        return next((x for x in self.lanes if any(x in y.free for y in nodes)), None)

    def _values(self, x: Node, lane: Node) -> list[int]:
        """In each lane, the value of a node that depends on nothing else."""
        lanes = self.lanes[lane]
        if x.is_const:
            return [x.arg] * lanes
        if x not in self._by_lane:
            self._by_lane[x] = evaluate(x, {lane: np.arange(lanes)}).tolist()
        return self._by_lane[x]


def _is_index_arithmetic(x: Node) -> bool:
    kinds = (DataType.Index, DataType.Bool)
    return x.dtype in kinds and all(y.dtype in kinds and y.op is not Op.BUFFER for y in walk([x]))
