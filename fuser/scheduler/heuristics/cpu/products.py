"""A CPU's kernels that hold products: which results a block takes, and the epilogue's loops.

    [blocks over the batch, m and n, then the epilogue's own loops]

Inside a block, the product is done first, as `register_tiles` says. The epilogue then finds its
results in an array, and is scheduled like any nest that reads a tensor.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from fuser.idmodel.build import Pair, build_graph, is_exact
from fuser.integers import ceil_div
from fuser.ir import (
    GRID,
    Fusion,
    ParallelType,
    Reduce,
    Sizes,
    TensorView,
    ancestors,
    producers,
    typical_count,
)
from fuser.scheduler.heuristics.analysis import MANY_ROWS, Cut, Facts, NestFacts
from fuser.scheduler.heuristics.axes import (
    MAX_UNROLL,
    SHORT_AXIS,
    Axis,
    as_blocks,
    even_share,
    volume,
)
from fuser.scheduler.heuristics.cpu.loops import MIN_COLUMNS, Cores
from fuser.scheduler.heuristics.cpu.operands import K, M, N, narrow_factors, source_of
from fuser.scheduler.heuristics.cpu.register_tiles import CHAIN, Planner, Shape
from fuser.scheduler.heuristics.nests import Leader, adopt_followers
from fuser.scheduler.heuristics.reductions import Tilers, place_reductions, reduction_plan
from fuser.scheduler.heuristics.tiling import Tiler
from fuser.scheduler.params import NestParams, Params
from fuser.symbolic import DataType
from fuser.target import SHUFFLE_BYTES, STACK_BYTES, WORD_BYTES, Target
from fuser.transforms.contractions import Contraction, Role, end_of_epilogue, find_contractions

_REPEATED = "each block of a product would compute it again"
_SMALL_MATRIX = 32  # results, under which a tile of a few terms is mostly its setting up
_STORING = 4  # elements are packed in the time that a result takes to go beyond L2 and back


def tiled_products(fusion: Fusion, target: Target) -> set[TensorView]:
    """The contractions that gain from register tiles.

    A short one is better unrolled. With one row there is little to reuse, so that must be all that
    reads its weights, and have columns for every core. Dot products of bytes have their own loops.
    """
    sizes = fusion.sizes

    def is_short(x: Contraction) -> bool:
        """Unrolled, BFloat16s along k are parted and widened, where a tile takes them in pairs."""
        has_pairs = x.total.dtype.is_float and narrow_factors(x, target)
        gains = has_pairs and all(_lie_end_to_end(x, y, sizes) for y in (x.rows, x.weights))
        return x.size(K, sizes) <= (2 if gains else SHORT_AXIS)

    found = [x for x in find_contractions(fusion) if x.total.dtype.bits >= 32 and not is_short(x)]
    totals = {x.total for x in found}
    elsewhere = set(ancestors([x for x in fusion.outputs if totals and x not in totals], totals))

    def gains(x: Contraction) -> bool:
        rows, columns = x.size(M, sizes), x.size(N, sizes) * x.size(Role.batch, sizes)
        is_small = rows == 1 or rows * x.size(N, sizes) < _SMALL_MATRIX
        if (is_small or _maps_short_rows(x, sizes)) and x.size(K, sizes) <= MAX_UNROLL:
            return False
        inner = _reductions_before(x, x.rows)
        if any(tv.dtype is DataType.Int32 or rows <= SHORT_AXIS for tv in inner):
            return False
        if rows > (MAX_UNROLL if x.total.dtype is DataType.Int32 else 1):
            return True
        is_light = columns * x.size(K, sizes) < target.parallel_work
        is_wide = x.size(N, sizes) > MAX_UNROLL
        is_wide &= is_light or columns >= MIN_COLUMNS * target.processors
        return is_wide and x.total.dtype.is_float and source_of(x.weights, sizes) not in elsewhere

    # A sum of a product's results is its epilogue, though a bias makes it look like another.
    tiled = {x.total for x in found if gains(x)}
    return {tv for tv in tiled if tiled.isdisjoint(ancestors(producers(tv)))}


def _lie_end_to_end(product: Contraction, operands: Sequence[TensorView], sizes: Sizes) -> bool:
    """Whether the rows of k do, in an input behind `operands`."""
    inputs = [tv.layout for tv in ancestors(operands) if tv.layout and not tv.definition]
    return any(product.size(K, sizes) in map(sizes.typical, x.strides) for x in inputs)


def _maps_short_rows(product: Contraction, sizes: Sizes) -> bool:
    """Whether many short rows lie end to end, with a few results each. A lane then takes a row."""
    are_dense = _lie_end_to_end(product, product.weights, sizes)
    return (
        are_dense and product.size(M, sizes) <= MAX_UNROLL and product.size(N, sizes) >= MANY_ROWS
    )


def choose_for_products(facts: Facts, products: set[TensorView], target: Target) -> Params | Cut:
    """For a kernel in which `products` are to have register tiles."""
    held = replace(facts, nests=[facts.after(x, products) for x in facts.nests], ready=products)
    nests = adopt_followers(held, _InBlock(target), column_sums=False)
    if plain := [x for x in nests if products.isdisjoint(x.facts.tvs)]:
        outputs = (
            tv for x in plain for at in (x.number, *x.followers) for tv in held.nests[at].outputs
        )
        return Cut(dict.fromkeys(outputs, "the others need blocks that suit a product"), apart=True)
    for tv in products:
        used = sum(volume(x.facts.axes) * x.facts.work for x in nests if tv in x.facts.tvs)
        is_whole = used <= typical_count(tv, facts.fusion.sizes)
        if sum(tv in x.facts.tvs for x in nests) > 1 and not is_whole:
            return _stored(tv, facts, "several nests would compute its product")
    chosen = []
    for nest in nests:
        if isinstance(params := _choose_nest(nest, facts, products, target), Cut):
            return params
        chosen.append(params)
    return Params((1, 1, 1), tuple(chosen))


def _choose_nest(
    leader: Leader, facts: Facts, products: set[TensorView], target: Target
) -> NestParams | Cut:
    nest, graph = leader.facts, facts.graph
    own = [facts.contractions[tv] for tv in nest.tvs if tv in products]
    first = own[0].total
    if early := [tv for tv in nest.reductions if products.isdisjoint(ancestors([tv]))]:
        return Cut(dict.fromkeys(early, _REPEATED))
    if (roles := _roles(own[0], nest)) is None:
        return _stored(first, facts, "its readers mix the rows of a product with its columns")
    # Across seams, results would be turned one by one, which only a long sum makes up for.
    is_short = own[0].size(K, facts.fusion.sizes) < CHAIN
    may_turn = not (nest.reductions or (is_short and any(x.seam for x in nest.axes)))
    wanted = (
        _inner_side(own[0]) if nest.reductions else roles.get(nest.axes[-1]) if nest.axes else N
    )
    planners = [Planner(x, facts, target, M if wanted is M else N, may_turn) for x in own]
    for each in planners[1:]:
        if each.form != planners[0].form or _roles(each.product, nest) != roles:
            return Cut({each.product.total: f"it needs other blocks than {first.name}"})
    # A few rows are cheap to normalise again in each block. In `x @ w`, only one is.
    form = planners[0].form
    is_cheap = form.lanes is K or not (form.packs or planners[0].sides[M].size > 1)
    if early := [tv for x in own for tv in _reductions_before(x, x.rows if is_cheap else ())]:
        return Cut(dict.fromkeys(early, _REPEATED))
    prologue = list(dict.fromkeys(tv for x in own for tv in _reductions_before(x)))

    room = STACK_BYTES * 15 // 16 // len(own)
    outer, inner, block = _in_blocks(nest, roles, planners[0], room)
    plans = [each.plan(block, room) for each in planners]
    work = math.prod(own[0].size(x, facts.fusion.sizes) for x in Role)
    is_idle = volume(outer) < target.processors and work >= target.parallel_work
    if None in plans or (is_idle and nest.reductions):
        return _stored(first, facts, "its readers need more of a product than one block can make")
    if nest.reductions and _repacked(planners[0], block, room) > _STORING:
        return _stored(first, facts, "blocks of whole rows would pack an operand too often")

    machine = _InBlock(target, planners[0].unit(planners[0].form.lanes))
    tiler = machine.place(replace(nest, axes=_reading(inner, roles, planners[0])), None)
    serial = [x.on(ParallelType.serial) if x.parallel in GRID else x for x in tiler.outer]
    tiler.outer = [as_blocks(outer), *serial] if outer else serial
    tilers: Tilers = {}
    place_reductions(nest, tiler, tilers, graph, machine)
    reductions = [reduction_plan(tv, nest, tilers, facts, machine) for tv in nest.reductions]
    if prologue:
        before = facts.before(own)
        place_reductions(before, Tiler([]), tilers, graph, machine)
        reductions += (reduction_plan(tv, before, tilers, facts, machine) for tv in prologue)
    return NestParams(
        leader.number,
        tiler.tiling([x for x in nest.outputs[0].loop if not x.is_broadcast]),
        tuple(reductions),
        leader.followers,
        products=tuple(filter(None, plans)),
    )


def _stored(product: TensorView, facts: Facts, reason: str) -> Cut:
    end = end_of_epilogue(product, facts.fusion)
    return Cut({end if end in facts.cuttable else product: reason})


def _repacked(planner: Planner, block: Shape, room: int) -> float:
    """How many more elements are packed for each result than in blocks of the product's choice."""
    if not planner.form.packs:
        return 0
    other = M if planner.form.lanes is N else N
    wanted = min(planner.share(room)[other], planner.sides[other].size)
    return planner.depth / block[other] - planner.depth / wanted


def _reductions_before(product: Contraction, but: Collection[TensorView] = ()) -> list[TensorView]:
    """Those that its terms need, other than through the operands `but`."""
    behind = ancestors(producers(product.total), but)
    return [tv for tv in behind if isinstance(tv.definition, Reduce) and tv not in but]


def _roles(product: Contraction, nest: NestFacts) -> dict[Axis, Role] | None:
    """The role of each axis of the nest along which the product varies; None if one has two.

    The graph is that of the epilogue alone. The kernel's would map m to n in `x @ x.T`.
    """
    after, pairs = {product.total: None}, list[Pair]()
    for tv in nest.tvs:
        for source in filter(after.__contains__, producers(tv)):
            assert tv.definition
            after[tv] = None
            pairs += filter(is_exact, tv.definition.pairs(source))
    found = nest.roles([product], build_graph([*after, nest.outputs[0]], pairs))
    is_mixed = any(len(x) > 1 for x in found.values())
    return None if is_mixed else {axis: role for axis, (role,) in found.items()}


def _inner_side(product: Contraction) -> Role:
    return [x for x in product.roles if x in (M, N)][-1]


def _in_blocks(
    nest: NestFacts, roles: dict[Axis, Role], planner: Planner, room: int
) -> tuple[list[Axis], list[Axis], Shape]:
    """The axes that blocks divide, those inside a block, and the product's share of m and n.

    An axis stays whole if the epilogue needs it so: it has a seam, or is reduced or repeated.
    """
    sizes, wanted = planner.facts.fusion.sizes, planner.share(room)
    whole = [x for x in nest.axes if x.seam or x.level or x not in roles]
    block: Shape = {}
    for side in (M, N):
        seen = volume(x for x in roles if roles[x] is side)
        reduced = ceil_div(planner.product.size(side, sizes), seen) if nest.reductions else 1
        block[side] = reduced * volume(x for x in whole if roles.get(x) is side)
    for side, other in ((M, N), (N, M)):
        if block[side] > wanted[side]:
            wanted[other] = wanted[other] * wanted[side] // block[side] // 2
    outer, inner = list[Axis](), list[Axis]()
    for axis in reversed(nest.axes):
        if axis in whole:
            inner.insert(0, axis)
        elif (side := roles[axis]) is Role.batch or (most := wanted[side] // block[side]) <= 1:
            outer.insert(0, axis)
        else:
            unit = planner.group(side) if block[side] == 1 else 1
            if axis is nest.axes[-1] and most >= 2 * math.lcm(unit, planner.register):
                unit = math.lcm(unit, planner.register)
            share = even_share(axis.size, most, unit)
            parts = axis.split(min(share, axis.size) if axis.is_constant else share)
            roles.update(dict.fromkeys(parts, side))
            outer.insert(0, parts[0])
            inner.insert(0, parts[1])
            block[side] *= parts[1].size
    # Blocks that read the same part of the side that is not packed run in turn, while it is cached.
    outer.sort(key=lambda x: (roles[x] is not Role.batch, roles[x] is planner.form.lanes))
    return outer, inner, block


def _reading(axes: list[Axis], roles: dict[Axis, Role], planner: Planner) -> list[Axis]:
    """`axes` with the strides of one more input, which is the array of the product's results."""
    dense = N if planner.form.lanes is K else planner.form.lanes
    steps = {dense: 1, M if dense is N else N: -MIN_COLUMNS}
    marked = []
    for axis in reversed(axes):
        step = steps.get(roles[axis], 0) if axis in roles else 0
        marked.append(replace(axis, input_strides=(*axis.input_strides, step)))
        if step:
            steps[roles[axis]] *= axis.size
    return marked[::-1]


class _InBlock(Cores):
    """Places an epilogue, all of whose loops run inside one block."""

    def __init__(self, target: Target, run: int = 1) -> None:
        """The product's results lie side by side in runs of `run`."""
        super().__init__(target)
        self.block_work, self.run = 1 << 30, run

    def leaves_processors_idle(self, nest: NestFacts) -> bool:
        return False

    def _staged(self, nest: NestFacts) -> list[TensorView]:
        return []

    def _take_lanes(self, tiler: Tiler, nest: NestFacts, registers: int) -> int:
        whole = math.gcd(registers, max(1, self.run // self._width(nest)))
        return super()._take_lanes(tiler, nest, whole)

    def _place_transposed(self, tiler: Tiler, across: Axis, nest: NestFacts) -> list[Axis]:
        """The array is in cache, so the smallest tile will do, and makes the shortest code."""
        self._take_lanes(tiler, nest, 1)
        at = tiler.outer.index(across)
        tiler.outer[at], rows = across.split(SHUFFLE_BYTES // WORD_BYTES)
        tiler.unrolled.append(rows)
        return tiler.outer
