"""A product's own loops on a CPU. A *tile* of results stays in registers while k goes by.

    many rows            [chunks of k, tiles, k, rows, vectors, lanes along one side]
    few rows, x @ w.T    [chunks of k, tiles, k, columns, rows, lanes along k]
    few rows, x @ w      [chunks of k, tiles, k, rows, vectors, lanes along n]

With many rows, the multipliers are the limit. The side with the lanes is *packed*: a block copies a
chunk of it into the order in which tiles read it. The other side's elements are broadcast to the
lanes from where they lie. That is the scheme of Goto and van de Geijn, as BLIS has it.

With few rows, memory is the limit, and lanes go along the weights, which are read just once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from fuser.integers import ceil_div, power_of_two_within, rounded_up
from fuser.ir import (
    IterDomain,
    ParallelType,
)
from fuser.scheduler.heuristics.analysis import Facts
from fuser.scheduler.heuristics.axes import MAX_UNROLL, Axis, even_share
from fuser.scheduler.heuristics.cpu.operands import (
    K,
    M,
    N,
    Side,
    find_pieces,
    find_sides,
    narrow_factors,
)
from fuser.scheduler.heuristics.tiling import ACCUMULATORS, Tiler
from fuser.scheduler.params import Cache, ProductPlan, Tiling
from fuser.symbolic import const
from fuser.target import DOT_TERMS, Target
from fuser.transforms.contractions import Contraction, Role

FEW_ROWS = 16  # up to which memory is the limit, or near it, and rows would not fill two vectors
CHAIN = 256  # terms that are added in turn. Longer chains would lose more than PyTorch does
CHUNKS = 64  # that are added in turn. More go through a second array, for the same reason
MAX_ROWS = 8  # of a tile. Rows that lie a power of two apart share one set of L1, which has 8 ways
PACKED_ROWS = 64  # for which a block reads the other side once, at a rate that memory can keep up
SHORT_SUM = 32  # terms, up to which storing a result takes about as long as making it
RUN_BYTES = 2048  # of each row of weights, that a tile of a few rows reads at a time
STREAMS = 16  # rows of weights that a core reads side by side, if lanes go along them
BLOCKS_PER_CORE = 4  # at least, so that cores finish at about the same time

UNROLL, LANES = ParallelType.unroll, ParallelType.vectorize
Shape = dict[Role, int]


@dataclass(frozen=True)
class Form:
    """What does not depend on the size of a block."""

    lanes: Role
    width: int  # of a vector
    tile: tuple[int, int]  # results along m and along n
    packs: bool  # whether the side with the lanes is cached


class Planner:
    """Chooses for one product: first its `form`, and once the blocks are known, its `plan`."""

    def __init__(
        self, product: Contraction, facts: Facts, target: Target, wanted: Role, may_turn: bool
    ) -> None:
        """The epilogue has its lanes along the side `wanted`. If it `may_turn`, either will do."""
        self.product, self.facts, self.target = product, facts, target
        self.depth = product.size(K, facts.fusion.sizes)
        self.itemsize = product.total.dtype.itemsize
        self.register = max(1, target.vector_bytes // self.itemsize)  # its lanes
        narrow = narrow_factors(product, target) if product.axes(M) else []
        self.sides = find_sides(product, facts, narrow)
        # The neighbours along k that one instruction adds into a lane.
        self.dot = self.itemsize // narrow[0].dtype.itemsize if narrow else 1
        self.pieces = find_pieces(product, facts, MAX_UNROLL * self.register)
        self.is_short = may_turn and self.depth <= SHORT_SUM  # and its results are all stored
        self.form = self._form(wanted, may_turn)

    # The tile.

    def _form(self, wanted: Role, may_turn: bool) -> Form:
        rows, weights = self.sides[M], self.sides[N]
        # Weights that run along n are otherwise packed, which takes more rows to pay for.
        is_few = rows.size <= (FEW_ROWS if weights.runs_along_k else FEW_ROWS * 3 // 2)
        if weights.runs_along_k and weights.is_plain and may_turn:  # over half a vector will do
            is_few = rows.size <= max(ACCUMULATORS, self.register // 2)
        if is_few and weights.runs_along_k and self.depth >= self.register * self.dot:
            return self._along_k()
        if is_few:
            return self._along(N, packs=weights.runs_along_k)
        if self.depth <= max(SHORT_SUM, min(rows.size, CHAIN)):  # turning results would cost more
            return self._along(wanted, packs=True)
        if may_turn and weights.runs_along_k:  # the smaller side is then the cheaper to pack
            return self._along(M, packs=True)
        return self._along(N if may_turn and rows.runs_along_k else wanted, packs=True)

    def _along(self, lanes: Role, packs: bool) -> Form:
        """The tile that wastes the least on loads and on its overhang."""
        own, other = self.sides[lanes].size, self.sides[_other(lanes)].size

        def rows(vectors: int) -> int:
            most = min(MAX_ROWS, (self._free_registers() - vectors) // vectors)
            return most if other > 2 * FEW_ROWS else even_share(other, most)

        def cost(vectors: int) -> float:
            results = vectors * rows(vectors)
            loads = max(1, 2 * ACCUMULATORS / results, 1.25 * (vectors + rows(vectors)) / results)
            dividing = 0 if vectors.bit_count() == 1 else MAX_UNROLL / self.depth  # in the epilogue
            return rounded_up(own, vectors * self.register) * (loads + dividing)

        vectors = min(range(self.target.vector_registers // 8, 0, -1), key=cost)
        tile = {lanes: vectors * self.register, _other(lanes): rows(vectors)}
        return Form(lanes, self.register, (tile[M], tile[N]), packs)

    def _along_k(self) -> Form:
        """Each result has a vector of its own, and a vector of weights serves all the rows."""
        rows, free = self.sides[M].size, self._free_registers() - 1
        if rows == 1 and self._crowds_l1():  # several columns then share each load of the row
            vectors = 2 if self._unrolled(self.register) == 1 else 1
            return Form(K, vectors * self.register, (1, ACCUMULATORS), False)
        if rows == 1:  # the weights are one stream, and a wide vector has the accumulators
            width = min(ACCUMULATORS * self.register, power_of_two_within(self.depth))
            own = min(width, max(self.register, self.pieces.length))
            return Form(K, own, (1, width // own), False)  # short pieces leave them to more columns
        rows = even_share(rows, self.target.vector_registers // 4)
        columns = min(ACCUMULATORS, free // (rows + 1))
        if self._unrolled(self.register) > 1:  # a column's pieces are all unpacked at once
            columns = min(columns, self.target.vector_registers // 2 // rows)
        return Form(K, self.register, (rows, max(1, columns)), False)

    def _crowds_l1(self) -> bool:
        """Whether the weights that stream through L1 would push a whole row out of it."""
        return self.depth * self.itemsize > self.target.l1_bytes // 3

    def _unrolled(self, width: int) -> int:
        """The vectors along k in one trip of a tile, which takes whole periods of the seams."""
        return max(self.pieces.turns, self.pieces.period // width) if self.dot == 1 else 1

    def _free_registers(self) -> int:
        """All but one for a broadcast, and one for each step between the operands and the term."""
        steps = len(self.product.between)
        if self.dot == DOT_TERMS:  # a correction for signs, or the steps of an emulation
            steps += ACCUMULATORS
        return self.target.vector_registers - min(steps, ACCUMULATORS + 1)

    # The block.

    def share(self, room: int) -> Shape:
        """How much of m and n a block should take, if its arrays have so many bytes."""
        room -= room // 16  # for tiles that overhang
        form, blocks = self.form, BLOCKS_PER_CORE * self.target.processors
        if not form.packs:
            rows = self.sides[M].size
            most = min(room // 2, self.target.l1_bytes) // (rows * self.itemsize)
            least = ceil_div(self.target.negligible_work, self.depth)
            blocks *= 2 if form.lanes is K else 1
            return {M: rows, N: min(most, max(least, ceil_div(self.sides[N].size, blocks)))}
        own, other = self.sides[form.lanes], self.sides[_other(form.lanes)]
        is_gathered = not other.runs_along_k and self._staged_rows(other) > 0
        packed = min(own.size, PACKED_ROWS * (2 if is_gathered or self.is_short else 1))
        packed = rounded_up(packed, self.unit(form.lanes))
        most = (room - self._cached(packed) * self._longest_chunk(room, packed)) // packed
        if self.is_short:  # packing is cheap, so the results can stay in L1
            most = min(most, self.target.l1_bytes // 2 // packed)
        tiles = ceil_div(own.size, packed) * self.product.size(Role.batch, self.facts.fusion.sizes)
        enough = max(2 * PACKED_ROWS, ceil_div(other.size, ceil_div(blocks, tiles)))
        enough = rounded_up(enough, self.group(_other(form.lanes)))
        return {form.lanes: packed, _other(form.lanes): min(most // self.itemsize, enough)}

    def unit(self, side: Role) -> int:
        """The length of a tile along `side`."""
        return self.form.tile[side is N]

    def group(self, side: Role) -> int:
        """What a block's share of `side` is rounded up to: a tile, or those staged together."""
        is_broadcast = self.form.packs and side is not self.form.lanes
        return (self._staged_rows(self.sides[side]) if is_broadcast else 0) or self.unit(side)

    def _cached(self, packed: int) -> int:
        """The bytes that caches take for each k."""
        form, other = self.form, self.sides[_other(self.form.lanes)]
        size = self.itemsize // self.dot
        if not form.packs:
            return packed * size * len(self.sides[M].operands) * self._caches_rows()
        staged = self._staged_rows(other) * len(other.operands)
        return (packed * len(self.sides[form.lanes].operands) + staged) * size

    def _caches_rows(self) -> bool:
        rows = self.sides[M]
        is_dense = self.form.lanes is not K or (rows.runs_along_k and self.pieces.turns == 1)
        outgrows_l1 = self.form.lanes is K and rows.size > ACCUMULATORS
        return outgrows_l1 or self._takes_short_runs() or not (rows.is_plain and is_dense)

    def _takes_short_runs(self) -> bool:
        """Whether long rows must leave room in L1 for the weights that are on their way."""
        is_long = self.depth > 2 * self._run() if self.sides[M].size > 1 else self._crowds_l1()
        return self.form.lanes is K and is_long

    def _run(self) -> int:
        """The terms in such a run. Bytes are slow to unpack, and fewer are then on their way."""
        itemsize = self.sides[N].itemsize
        return RUN_BYTES // itemsize if itemsize > 1 else 2 * RUN_BYTES

    def _staged_rows(self, side: Side) -> int:
        """How much of the side that is broadcast is cached at a time: none, a tile, or lines."""
        rows = self.unit(_other(self.form.lanes))
        if side.runs_along_k or side.size <= rows:
            return 0 if side.is_plain else rows
        return 0 if side.is_plain and self.dot == 1 else math.lcm(rows, self.register)

    def _longest_chunk(self, room: int, packed: int) -> int:
        """Of k, if caches are to take a third of `room`."""
        form = self.form
        most = CHAIN * form.width if form.lanes is K else CHAIN if form.packs else STREAMS
        if form.packs and not self.sides[_other(form.lanes)].runs_along_k:
            most //= 2  # each k has a line of its own, and those may all fall into a few sets
        if self._takes_short_runs():
            most = min(most, self._run() // self.dot)
        room //= 3
        if form.lanes is K and packed > ACCUMULATORS:  # L2 could not feed so many rows
            held = self.target.l1_bytes * 2 // 3
            room = min(room, max(held, STREAMS * self._cached(packed)))
        return min(most * self.dot, power_of_two_within(room // max(1, self._cached(packed))))

    def plan(self, block: Shape, room: int) -> ProductPlan | None:
        """None if a block of that size would not fit in `room`."""
        form = self.form
        padded = {x: rounded_up(block[x], self.group(x)) for x in (M, N)}
        packed = padded[form.lanes if form.packs else M]
        results = padded[M] * padded[N] * self.itemsize
        longest = self._longest_chunk(min(room, 3 * max(0, room - results)), packed)
        chunk = even_share(self.depth, longest, self._grain())
        cached = chunk * self._cached(packed)
        if longest < min(self.depth, STREAMS) or results + cached > room:
            return None

        batch, m, n, k = sides = _axes(1, block[M], block[N], self.depth)
        chunks, k = k.split(chunk)
        outer = [chunks, batch]
        if chunks.size > CHUNKS and 2 * results + cached < room:
            outer[:1] = chunks.split(even_share(chunks.size, CHUNKS // 2))
        # A cache of all of k can serve several products.
        is_whole = chunk >= self.depth and all(x.extent.is_const for x in self.product.axes(K))
        position = 0 if is_whole else len(outer)
        if form.lanes is K:
            (m_tiles, m), (n_tiles, n) = m.split(form.tile[0]), n.split(form.tile[1])
            k, dot = k.split(self.dot)
            k, *unrolled, lanes = self._over_k(k, form.width, self.dot)
            loops = [n_tiles, m_tiles, k, *unrolled, *(x.on(UNROLL) for x in (n, m, dot)), lanes]
            caches = self._stage(M, position, block[M], chunk) if self._caches_rows() else []
        else:
            own, rows = (m, n) if form.lanes is M else (n, m)
            other = _other(form.lanes)
            staged = self._staged_rows(self.sides[other]) if form.packs else 0
            groups, rows = rows.split(self.group(other))
            row_tiles, rows = rows.split(self.unit(other))
            tiles, own = own.split(self.unit(form.lanes))
            vectors, lanes = own.split(form.width)
            around = [groups, row_tiles, tiles] if form.packs else [tiles, groups, row_tiles]
            k, dot = k.split(self.dot)
            loops = [*around, k, *(x.on(UNROLL) for x in (rows, vectors, dot)), lanes.on(LANES)]
            caches = self._pack(position, block[form.lanes], chunk) if form.packs else []
            if staged:
                caches += self._stage(other, len(outer) + 1, staged, chunk)
            elif not form.packs and self._caches_rows():
                caches += self._stage(M, position, block[M], chunk)
        number = self.facts.reductions.index(self.product.total)
        # Each unrolled vector along k has accumulators of its own, if there are registers for them.
        sums = math.prod(form.tile) * self._unrolled(form.width) if form.lanes is K else 0
        first = (UNROLL,) if self.dot > 1 or sums > self.target.vector_registers * 3 // 4 else ()
        return ProductPlan(number, _tiling(sides, outer + loops), tuple(caches), first)

    def _grain(self) -> int:
        """What a chunk of k should be a multiple of, for vectors along it."""
        _, turns, period = self.pieces
        step = turns * self.form.width * self.dot
        return math.lcm(period, step) if self.depth > STREAMS else self.dot

    def _over_k(self, k: Axis, width: int, unit: int = 1) -> list[Axis]:
        """A serial loop, those that are unrolled so that all seams are known, and the lanes.

        Each step of `k` stands for `unit` terms.
        """
        _, turns, period = self.pieces
        turns, period = turns if self.dot == 1 else 1, period // unit  # a word's terms lie together
        k, turn = k.split(turns)
        k, lanes = k.split(width)
        k, pieces = k.split(max(1, period // (turns * width)))
        return [k, pieces.on(UNROLL), turn.on(UNROLL), lanes.on(LANES)]

    # Caches.

    def _pack(self, position: int, size: int, chunk: int) -> list[Cache]:
        """For the side with the lanes: whole vectors, in the order in which they are loaded."""
        role = self.form.lanes
        side, sides = self.sides[role], _axes(1, size, size, chunk)
        batch, m, n, k = sides
        own, lacked = (m, n) if role is M else (n, m)
        once, k = k.split(chunk)  # so that there is a cell for every trip of the product
        tiles, own = own.split(self.unit(role))
        vectors, lanes = own.split(self.form.width)
        # Reading along k turns a tile, for which some neighbouring k must be in one body.
        turned = max(1, MAX_UNROLL // self.dot) if side.runs_along_k else 1
        k, dot = k.split(self.dot)
        k, columns = k.split(min(turned, power_of_two_within(k.size)))
        middle = [vectors, k, columns] if side.runs_along_k else [k, columns, vectors]
        loops = [tiles, *middle[:2], middle[2].on(UNROLL), lanes.on(LANES), dot.on(UNROLL)]
        return self._caches(side, position, _tiling(sides, [batch, lacked, once, *loops]))

    def _stage(self, role: Role, position: int, size: int, chunk: int) -> list[Cache]:
        """For a side that is read a row at a time: it is computed in the order of its memory."""
        side, sides = self.sides[role], _axes(1, size, size, chunk)
        batch, m, n, k = sides
        own, lacked = (m, n) if role is M else (n, m)
        once, k = k.split(chunk)  # so that there is a cell for every trip of the product
        if side.runs_along_k or self.form.lanes is K:
            width = self.form.width if self.form.lanes is K else self.register
            width = width if self.pieces.period > 1 else width * self.dot
            loops = [
                *own.split(self.unit(role)),
                *self._over_k(k, min(width, power_of_two_within(chunk))),
            ]
        else:
            vectors, lanes = own.split(min(size, self.register))
            k, dot = k.split(self.dot)
            loops = [k, vectors, lanes.on(LANES), dot.on(UNROLL)]
        return self._caches(side, position, _tiling(sides, [batch, lacked, once, *loops]))

    def _caches(self, side: Side, position: int, tiling: Tiling) -> list[Cache]:
        return [Cache(self.facts.tvs.index(x), position, tiling) for x in side.operands]


def _other(side: Role) -> Role:
    return N if side is M else M


def _axes(*sizes: int) -> list[Axis]:
    """Stand-ins for the four sides, on which to work out a tiling."""
    ids = [IterDomain(const(size)) for size in sizes]
    return [Axis(x, frozenset([x]), size, 0, ()) for x, size in zip(ids, sizes)]


def _tiling(sides: list[Axis], loops: list[Axis]) -> Tiling:
    return Tiler(loops).tiling([x.id for x in sides])
