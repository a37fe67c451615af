"""Statements: where each of the `values` is kept, and the loops around them.

An intermediate tensor exists only for the loops right of its inline position. If none of those
is serial it lives in registers: its value is a node over their variables. A reduction is such a
node too, which binds the variables of its reduction loops. Any other intermediate is an array, and
a reduction then adds into it. A scan is a node over its tile, and keeps its carries in an array,
which is brought up to date at the end of each trip.

Threads reduce by shuffles where they are a power of two and fill the block's x axis, or its y axis
within a warp. Otherwise each leaves its part in shared memory, and after a barrier folds them all.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from fuser.errors import ScheduleError
from fuser.idmodel import IdModel
from fuser.ir import (
    BLOCK,
    FLAG_BYTES,
    GRID,
    IN_TURN,
    TILE,
    Check,
    Following,
    IterDomain,
    Leading,
    Live,
    MemoryType,
    ParallelType,
    Reduce,
    Scan,
    TensorView,
    is_state,
    producers,
)
from fuser.lower.build.arrays import Array, Version, allocate, check_sizes, overlay
from fuser.lower.build.folds import fold_states
from fuser.lower.build.index import Point
from fuser.lower.build.legality import (
    check_coverage,
    check_launch,
    check_reduction,
)
from fuser.lower.build.loops import Loop, Nest, build_nests, can_shuffle, find_loops
from fuser.lower.build.masks import is_live
from fuser.lower.build.scans import converted, over_tile, scan_loops
from fuser.lower.build.values import Values
from fuser.lower.cpu.dots import dots_first
from fuser.lower.gpu.products import mma
from fuser.lower.kernel import FLAG, Block, Buffer, For, If, Kernel, Stmt, map_nodes, roots
from fuser.symbolic import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    DataType,
    Node,
    Op,
    Substitution,
    conjunction,
    conjuncts,
    const,
    node,
    simplify,
    substitute,
    walk,
    where,
)
from fuser.symbolic import loop as loop_variable
from fuser.symbolic.combiners import (
    Combiner,
    combine,
    identity,
    members,
    nothing_like,
)
from fuser.target import MAX_CELLS, Target

# Within one tensor, the cheapest kind of reduction loop is folded first.
_FOLDING = (*IN_TURN, ParallelType.vectorize, *BLOCK)
# A thread's lanes are only more copies, and those of one vector share their guards.
_FOLDING_ON_THREADS = (ParallelType.serial, ParallelType.vectorize, ParallelType.unroll, *BLOCK)


def build_statements(model: IdModel, target: Target, name: str) -> Kernel:
    """A kernel with the schedule's own loops. Only the flag of faults is a buffer yet."""
    builder = _Builder(model, target)
    for tv in builder.loops:
        builder.compute(tv)
    body = builder.block(build_nests(list(builder.loops), builder.loops), depth=0)
    check_sizes(arrays := overlay(builder.buffers, builder.nests))
    checks = any(isinstance(expr, Check) for expr in model.tv_exprs)
    flag = (Buffer(FLAG, const(FLAG_BYTES), FLAG_BYTES, written=True),) if checks else ()
    folded = builder.folded | _renamed_loops(body, builder.folded)
    kernel = Kernel(name, flag, (), body, tuple(arrays), folded=folded)
    has_states, has_scans = any(map(is_state, builder.loops)), builder.values.has_scans
    first = (tv for tv in builder.values.terms if not isinstance(tv.definition, Reduce))
    terms = sum((math.prod((x.extent for x in tv.axes), start=ONE) for tv in first), ZERO)
    return replace(kernel, has_states=has_states, has_scans=has_scans, terms=simplify(terms))


def _renamed_loops(body: Block, folded: dict[Node, ParallelType]) -> dict[Node, ParallelType]:
    """Substitution renames a reduction's loop that would capture a variable. It stays unrolled."""
    unrolled = {x.arg for x, parallel in folded.items() if parallel is ParallelType.unroll}
    loops = (x.operands[2] for x in walk(roots(body)) if x.op is Op.REDUCE) if unrolled else ()
    return {
        x: ParallelType.unroll for x in loops if x.op is Op.LOOP and x.arg.rstrip("_") in unrolled
    }


class _Builder:
    def __init__(self, model: IdModel, target: Target) -> None:
        self.model, self.target = model, target
        self.loops = find_loops(model, target)
        check_launch(self.loops, target)
        self.values = Values(model, self.loops, target)
        self.folded, self.bound_to = self.values.folded, self.values.bound_to
        self.buffers: list[Buffer] = []  # of all arrays
        self.nests: dict[Node, Loop] = {}  # on a CPU, the outermost loop that each lives within
        self.versions = itertools.count()
        self.stores: dict[TensorView, list[Node]] = defaultdict(list)
        # Statements on either side of the loop at some depth that encloses a tensor.
        self.before: dict[tuple[TensorView, int], list[Stmt]] = defaultdict(list)
        self.after: dict[tuple[TensorView, int], list[Stmt]] = defaultdict(list)
        self.last: dict[tuple[TensorView, int], Block] = {}  # and at the end of all its siblings
        self.is_reversed: dict[Loop, bool] = {}  # the loops that scans take in turn
        self.gates: dict[Loop, tuple[Block, Node]] = {}  # what a trip does first, and then tests
        # The depth of the deepest loop that overwrites an array which a tensor's node reads.
        self.lifetime: dict[TensorView, int] = {}

    def compute(self, tv: TensorView) -> None:
        """Store `tv` if it is an output, and keep it in registers or an array if it is read."""
        check_reduction(tv, self.model)
        expr, point = tv.definition, self.values.indexer.point(tv)
        check_coverage(tv, point, self.model)
        if isinstance(expr, Live):
            return self._gate(expr, point)
        value = self._scan(expr, point) if isinstance(expr, Scan) else self.values.of(tv, point)
        if by_mma := mma.uses_mma(tv):
            value, point = self._on_tensor_cores(tv, value, point)
        self.stores[tv] += self.values.stores(tv, value, point)
        if not self.model.consumers[tv]:
            return
        right = list(zip(tv.loop, self.loops[tv]))[tv.position :]
        own = self._own_loops(tv, tv.position)
        reduced = [loop for x, loop in right if loop.index is not ZERO and x.is_reduction]
        reduced = [x for x in reduced if not (by_mma and x.parallel in TILE)]
        lifetime = max(self.lifetime.get(x, 0) for x in (tv, *producers(tv)))
        is_expanded = all(loop.parallel is not ParallelType.serial for loop in own)
        # A node is evaluated where it is read, so the arrays behind it must last until then.
        if is_expanded and lifetime <= tv.position and not (self._is_shared(tv) or tv.is_array):
            self.bound_to[tv].update(*(self.bound_to[x] for x in producers(tv)))
            self.lifetime[tv] = lifetime
            self.values.registers[tv] = self._fold(tv, value, point.guard, reduced, tv.position)
        else:
            self._keep_in_array(tv, value, point, own, reduced, lifetime)

    def _gate(self, expr: Live, point: Point) -> None:
        tv = expr.output
        terms = [self.values.read(x, tv, point, point.guard) for x in expr.operands]
        own = self._own_loops(tv, tv.position)
        test, folded = is_live(terms, expr.identities, point.guard, own)
        first: Block = ()
        if folded:  # only what is stored gets lanes
            self.folded |= folded
            flag = self._allocate(tv, test, tv.position, [], shared=False, role="flag")
            stated = self._version(flag, tv, tv.position)
            first, test = (*flag.write(test), *stated), flag.read(stated, {})
        if test is not TRUE:
            self.gates[self.loops[tv][tv.position - 1]] = first, test
            # Under a causal mask the last blocks are the longest, and so should start first.
            blocks, chunks, *_ = self.loops[tv]
            corner = dict.fromkeys((x.index for x in self.loops[tv]), ZERO)
            corner[chunks.index] = chunks.promotion.extent - 1
            at_corner = substitute(substitute(test, corner), self.model.fusion.sizes.examples)
            self.is_reversed[blocks] = at_corner is FALSE and blocks.index is not ZERO
        self.values.registers[tv] = TRUE

    def _on_tensor_cores(self, tv: TensorView, term: Node, point: Point) -> tuple[Node, Point]:
        """The sum over the tile's own loops, which is the term of any others."""
        private = set().union(*(self.bound_to[x] for x in producers(tv)))
        term = mma.separated(term, self.loops[tv], self.values.indexer.overhangs)
        term, guard = mma.fold(tv, term, point.guard, self.loops, self.folded, private, self.target)
        self.folded |= {index: parallel for parallel, index in mma.THREADS.items()}
        return term, replace(point, guard=guard)

    def _is_shared(self, tv: TensorView) -> bool:
        return self.target.simt and tv.memory is MemoryType.shared

    def block(self, items: list[Nest | TensorView], depth: int) -> Block:
        """The statements that `compute` made, inside the loops of their nests."""
        body: list[Stmt] = []
        last: list[Stmt] = []
        for item in items:
            inside = item.tvs if isinstance(item, Nest) else [item]
            body += (stmt for tv in inside for stmt in self.before.get((tv, depth), ()))
            if isinstance(item, TensorView):
                body += self.stores[item]
            elif inner := self.block(item.body, depth + 1):
                if gate := self.gates.get(item.loop):
                    inner = (*gate[0], If(gate[1], inner))
                if self.is_reversed.get(item.loop):
                    index, extent = item.loop.index, item.loop.promotion.extent
                    turned = extent - 1 - index
                    if item.loop.parallel in GRID:  # as one term, it keeps its divisions simple
                        turned = node(Op.WITHIN, index.dtype, (extent, turned))
                    inner = map_nodes(inner, Substitution({index: turned}))
                body += _in_loops([item.loop], inner)
            body += (stmt for tv in inside for stmt in self.after.get((tv, depth), ()))
            # One scan's new carry may be made from the old one of a scan before it.
            last[:0] = (x for tv in reversed(inside) for x in self.last.get((tv, depth), ()))
        return (*body, *last)

    def _scan(self, expr: Scan, point: Point) -> Node:
        tv, loops = expr.output, self.loops[expr.output]
        own = scan_loops(expr, self.loops, self.lifetime.get(expr.producers[0], 0))
        ordered = own.in_turn + own.tile
        guards = conjuncts(point.guard)
        along = [x for x in guards if any(loop.index in x.free for loop in ordered)]
        term = self.values.read(expr.operands[0], tv, point, point.guard)
        term = converted(term, expr.tile_type(self.target.simt))
        term = where(conjunction(along), term, nothing_like(expr.op, term))
        start = self.values.start_of(expr, point)
        self.folded |= {x.index: x.parallel for x in own.tile if x.parallel in BLOCK}
        if not own.in_turn:
            return converted(over_tile(expr, term, own.tile, start)[0], tv.dtype)

        for loop in own.in_turn:
            if self.is_reversed.setdefault(loop, expr.is_reversed) != expr.is_reversed:
                raise ScheduleError(
                    f"{tv} shares {loop.promotion} with a scan that goes the other way: inline it "
                    "less deeply"
                )
        first, exists = (
            loops.index(own.in_turn[0]),
            conjunction(x for x in guards if x not in along),
        )
        rows = [x for x in loops[first:] if x.index is not ZERO and x not in ordered]
        carry = self._allocate(tv, start, first, rows, shared=False, role="carry")
        self.before[tv, first] += _in_loops(rows, carry.write(start, exists))
        self.before[tv, own.depth] += (so_far := self._version(carry, tv, own.depth))
        result, following = over_tile(expr, term, own.tile, carry.read(so_far, {}, exists))
        once = conjunction([exists, *(x.index < 1 for x in own.tile if x.parallel in TILE)])
        self.last[tv, own.depth] = _in_loops(loops[own.depth :], carry.write(following, once))
        self.lifetime[tv], self.bound_to[tv] = own.depth, set(GRID + BLOCK)
        return converted(result, tv.dtype)

    def _fold(
        self, tv: TensorView, value: Node, guard: Node, reduced: list[Loop], depth: int
    ) -> Node:
        """The reduction of the terms `value`, for use inside the first `depth` loops of `tv`."""
        if not isinstance(tv.definition, Reduce):
            return value
        op, fold = tv.definition.op, partial(self._fold_by, tv, depth)
        if isinstance(op, Combiner):
            self.folded |= {x.index: x.parallel for x in reduced if x.parallel in IN_TURN}
            return fold_states(op, value, guard, reduced, self.target, fold)
        value = fold(op, value, guard, reduced)
        # A sum starts from 0.0, and so is never -0.0. Only its last stage need say so.
        readers = (x.definition for x in self.model.consumers[tv])
        is_last = not all(isinstance(x, Reduce) and x.op is op for x in readers)
        return value + 0 if op is Op.ADD and is_last else value

    def _fold_by(
        self, tv: TensorView, depth: int, op: Op, value: Node, guard: Node, reduced: Sequence[Loop]
    ) -> Node:
        # Where both are emulated, a minimum is twice as fast, and max(x) is exactly -min(-x).
        is_emulated = not (self.target.has_extremes or self.target.scale_lanes)
        if negated := op is Op.MAX and value.dtype.is_float and is_emulated:
            op, value = Op.MIN, -value
        nothing = identity(op, value.dtype)
        staged = [x for x in reduced if x.parallel in BLOCK and not can_shuffle(x, self.loops)]
        inner_first = [x for x in reversed(reduced) if x not in staged]
        folding = _FOLDING_ON_THREADS if self.target.simt else _FOLDING
        ordered = sorted(inner_first, key=lambda x: folding.index(x.parallel))
        folds = [(x.index, x.parallel) for x in ordered]
        # A thread's arithmetic is scalar, so there a guard that many terms share selects their sum.
        may_be_dot = op is Op.ADD and value.dtype is DataType.Int32
        late = conjuncts(guard) if self.target.simt and not may_be_dot else []
        if not late:
            value = where(guard, value, nothing)
        if op is Op.ADD:
            value, folds = dots_first(value, folds)
        for index, parallel in folds:
            if own := [x for x in late if index in x.free]:
                value, late = (
                    where(conjunction(own), value, nothing),
                    [x for x in late if x not in own],
                )
            self.folded[index] = parallel
            value = node(Op.REDUCE, value.dtype, (nothing, value, index), op)
        if late:
            value = where(conjunction(late), value, nothing)
        if staged:
            value = self._fold_in_shared_memory(tv, op, value, staged, depth)
        return -value if negated else value

    def _fold_in_shared_memory(
        self, tv: TensorView, op: Op, part: Node, threads: list[Loop], depth: int
    ) -> Node:
        """Each thread stores its `part`, and after a barrier each folds them all."""
        own = [*self._own_loops(tv, depth), *threads]
        role = f"parts{len(self.buffers)}" if is_state(tv) else "parts"  # a state has several folds
        parts = self._allocate(tv, part, depth, own, shared=True, role=role)
        complete = self._version(parts, tv, depth)
        self.after[tv, depth] += (*_in_loops(own, parts.write(part)), *complete)
        self.lifetime[tv] = depth
        self.bound_to[tv] = set(GRID)
        trips = {x: loop_variable(f"part_{x.parallel.name}", x.promotion.extent) for x in threads}
        total = parts.read(complete, trips)
        cells = math.prod(x.promotion.extent.arg for x in own if x in threads or x.parallel in TILE)
        for index in trips.values():
            self.folded[index] = ParallelType.unroll if cells <= MAX_CELLS else ParallelType.serial
            total = node(Op.REDUCE, part.dtype, (identity(op, part.dtype), total, index), op)
        return total

    def _keep_in_array(
        self,
        tv: TensorView,
        value: Node,
        point: Point,
        own: list[Loop],
        reduced: list[Loop],
        lifetime: int,
    ) -> None:
        """Store `value` in a new array, or for a reduction fold it over `reduced` into one."""
        shared, loops, factor = self._is_shared(tv), self.loops[tv], None
        if isinstance(tv.definition, Following):
            value, factor = members(value)
        allocation = tv.allocation_domain
        if allocation and isinstance(tv.definition, Reduce):
            raise ScheduleError(
                f"{tv} adds into an array, which follows its loops and no allocation domain: "
                "give that to a copy, from cache_after"
            )
        cell = allocation.cell([point.indices[x] for x in tv.axes]) if allocation else ()
        cell = cell or [(IterDomain(const(n)), point.indices[x]) for x, n in tv.tile.items()]
        array = self._allocate(tv, value, tv.position, own, shared, cell=cell)
        if not isinstance(tv.definition, Reduce):
            # NVRTC may load a trip's cell before it tests the reader's guard.
            gate = TRUE if self.target.simt and array.buffers[0].has_cell_per_trip else point.guard
            self.stores[tv] += array.write(value, gate)
            if tv.is_array and gate is not TRUE:  # whole tiles read it, and subnormals are slow
                clear = _in_loops(own, array.write(value.like(0)))
                self.before[tv, min(1, tv.position)] += clear
        elif not reduced:  # a partial result may have no terms, and is read all the same
            total = self._fold(tv, value, point.guard, reduced, tv.position)
            self.stores[tv] += array.write(total, point.guard if tv.is_array or tv.tile else TRUE)
            if isinstance(tv.definition, Leading):
                self._publish(tv, array)
        elif not shared and all(x.parallel in IN_TURN for x in reduced):
            self._accumulate(tv, array, own, tv.position, value, point.guard, reduced, factor)
        else:
            # What lanes or threads have a share in is folded in registers, and stored once.
            depth, guard = loops.index(reduced[0]), point.guard
            # A turned tile has no cells for the threads that overhang it.
            terms = {x.index for x in reduced}
            exists = conjunction(
                x for x in conjuncts(guard) if tv.tile and terms.isdisjoint(x.free)
            )
            if lifetime > depth:  # the terms exist only inside the loops, so each adds up its own
                spread = [x for x in reduced if x.parallel not in IN_TURN]
                kept = self._own_loops(tv, depth) + spread
                shares = self._allocate(tv, value, depth, kept, shared=False, role="shares")
                self._accumulate(tv, shares, kept, depth, value, guard, reduced)
                self.after[tv, depth] += (complete := self._version(shares, tv, depth))
                value, guard, reduced = shares.read(complete, {}), TRUE, spread
            write = array.write(self._fold(tv, value, guard, reduced, depth), exists)
            self.after[tv, depth] += _in_loops(self._own_loops(tv, depth), write)
        self.after[tv, tv.position] += (complete := self._version(array, tv, tv.position))
        self.values.arrays[tv], self.lifetime[tv] = (array, complete), tv.position
        self.bound_to[tv] = set(GRID if shared else GRID + BLOCK)

    def _accumulate(
        self,
        tv: TensorView,
        array: Array,
        kept: list[Loop],
        depth: int,
        term: Node,
        guard: Node,
        reduced: list[Loop],
        factor: Node | None = None,
    ) -> None:
        """Clear `array` along the loops `kept` at `depth`, and fold each term into it."""
        assert isinstance(tv.definition, Reduce)
        op = tv.definition.op
        nothing = term.like(0) if op is Op.ADD else nothing_like(op, term)
        self.before[tv, depth] += _in_loops(kept, array.write(nothing))
        # The version changes at every trip, but for those of a tile, which have cells of their own.
        moving = [x for x in reduced + kept if not (x in kept and x.parallel in TILE)]
        inside = max((self.loops[tv].index(x) + 1 for x in moving), default=depth)
        self.before[tv, inside] += (so_far := self._version(array, tv, inside))
        old = array.read(so_far, {}, guard)
        new = combine(op, old if factor is None else old * factor, term)
        self.stores[tv] += array.write(new, guard)
        if isinstance(tv.definition, Leading):
            inner = self._own_loops(tv, tv.max_producer_pos)
            earlier = self._allocate(tv, term, tv.max_producer_pos, inner, False, "earlier")
            self.stores[tv] += earlier.write(array.read(so_far, {}))
            self._publish(tv, array, earlier)

    def _publish(self, tv: TensorView, *arrays: Array) -> None:
        """Let the rest of a trip read what a Leading fold has just made."""
        versions = [self._version(x, tv, tv.max_producer_pos) for x in arrays]
        self.values.running[tv] = list(zip(arrays, versions))
        self.after[tv, tv.max_producer_pos] += itertools.chain(*versions)

    def _own_loops(self, tv: TensorView, depth: int) -> list[Loop]:
        """The loops from `depth` inwards along which `tv` has different values."""
        right = list(zip(tv.loop, self.loops[tv]))[depth:]
        return [loop for x, loop in right if loop.index is not ZERO and not x.is_reduction]

    def _allocate(
        self,
        tv: TensorView,
        value: Node,
        depth: int,
        own: list[Loop],
        shared: bool,
        role: str = "",
        cell: Sequence[tuple[IterDomain, Node]] = (),
    ) -> Array:
        enclosing = [x for x in self.loops[tv][:depth] if x.index is not ZERO]
        array = allocate(tv, value, enclosing, own, self.model.fusion.sizes, shared, role, cell)
        self.buffers += array.buffers
        if depth and not self.target.simt:
            self.nests |= {x.node: self.loops[tv][0] for x in array.buffers}
        # Stating a version of shared memory is a barrier: the last trip's readers must be done.
        if shared and any(x.parallel not in GRID + BLOCK for x in enclosing):
            self.before[tv, depth] += self._version(array, tv, depth)
        return array

    def _version(self, array: Array, tv: TensorView, depth: int) -> Version:
        return array.version(self.loops[tv][:depth], next(self.versions))


def _in_loops(loops: list[Loop], body: Block) -> Block:
    for loop in reversed(loops):
        if loop.index is not ZERO:
            body = (For(loop.index, body, loop.parallel),)
    return body
