"""How a GPU's threads divide a product of few rows: the numbers, which `loops` then follows.

Such a product takes as long as reading its weights does, if enough loads are in flight, and if each
load of the rows serves enough weights. The L1 is the limit there: it serves one line in a cycle.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto

from fuser.integers import ceil_div, next_power_of_two, power_of_two_within
from fuser.ir import Sizes
from fuser.scheduler.heuristics.axes import volume
from fuser.scheduler.heuristics.gpu.blocks import BLOCK_BYTES, LINE_THREADS
from fuser.scheduler.heuristics.gpu.columns import block_bytes
from fuser.scheduler.heuristics.gpu.products.weights import SHORTEST, Product, Weights
from fuser.scheduler.heuristics.tiling import RUN
from fuser.target import (
    ACCESS_BYTES,
    LINE_BYTES,
    MAX_CELLS,
    MMA_THREADS,
    SECTOR_BYTES,
    WARP,
    WORD_BYTES,
    Target,
)
from fuser.transforms.contractions import Role

MAX_ROWS = 16  # that share one load of the weights
MAX_TOTALS = 32  # of a thread: a quarter of its registers, if sixteen warps are to be resident
MAX_WARPS = 16  # that divide k. One warp adds up their results
MAX_FACTORS = 128  # that a thread unpacks in one trip; the time of a compile grows with them
FEW_TOTALS = 8  # that leave most of a thread's usual registers to its loads
SCHEDULERS = 4  # of a multiprocessor; a block has a warp for each
LONG_RUNS = 8  # so many for each warp make its start and its end cheap, and waves of blocks even
LONGEST_LOOP = 4 * RUN  # in trips; a longer sum nests two, which keeps its error small
SHORT_BYTES = 256  # of a column; with fewer, warps that divided it would mostly add their results
TERMS_FOR_A_ROW = 16  # that a thread adds into each total, for every row, before it shuffles
SHARING_COLUMNS = 16  # of a block, for its loads of long rows to be few beside the weights
STATISTIC_COLUMNS = 8  # that a block must have, for a norm of its own to be cheap beside them


class Form(Enum):
    """What the threads x, y and z go along."""

    rows = auto()  # k, n, k: multiply-adds for `x @ w.T`
    columns = auto()  # n, k, k: multiply-adds for `x @ w`
    mma = auto()  # m, n, k


@dataclass(frozen=True)
class Shape:
    """A kernel's products, taken together."""

    weights: Weights  # of the largest
    m: int
    n: int  # of one batch of the largest
    k: int  # in stored elements
    columns: int  # of all batches and nests
    siblings: int  # the products that share a nest, such as gate and up
    sums: int  # all that the kernel computes, with a copy for each piece of a seam
    total_bytes: int
    has_long_rows: bool = False  # many, which outgrow the L1, so each block asks the L2 for them

    @property
    def pieces(self) -> int:
        return volume(self.weights.pieces)


@dataclass(frozen=True)
class _Run:
    """What a thread takes in one step along k, for each of the siblings."""

    shape: Shape
    totals: int
    columns: int
    rows: int  # that it loads
    lanes: int

    @property
    def factors(self) -> int:
        return self.columns * self.shape.siblings * self.lanes * self.shape.pieces

    @property
    def words(self) -> int:
        """The registers that its loads fill. A prologue is taken to load a vector of its own."""
        weights = self.shape.weights
        own = self.factors // self.shape.pieces * weights.itemsize
        rows = self.lanes * self.shape.pieces * weights.row_itemsize
        word = min(WORD_BYTES, weights.access)  # a narrow load takes a whole one
        each = self.rows + bool(weights.prologue)
        return ceil_div(own, word) + each * ceil_div(rows, WORD_BYTES)


@dataclass(frozen=True)
class Tile:
    form: Form
    block: tuple[int, int, int]
    rows: int  # of one thread's results
    columns: int
    lanes: int  # of the stored elements that a thread takes in a run along k
    runs: int  # in one trip
    registers: int
    is_short: bool = False  # k is, so that the warps z go along n

    @property
    def width(self) -> int:
        """The columns of a block."""
        x, y, z = self.block
        return self.columns * (x if self.form is Form.columns else y) * (z if self.is_short else 1)

    @property
    def height(self) -> int:
        """And the rows whose factors its threads compute."""
        return self.block[1] * max(1, self.rows // 2) if self.form is Form.mma else self.rows


def choose_tile(shape: Shape, target: Target) -> Tile:
    form = _form(shape.weights, shape.m, shape.columns, target)
    if form is Form.mma:
        return _for_mma(shape, target)
    return (_for_rows if form is Form.rows else _for_columns)(_one_pass(shape, target), target)


def _form(weights: Weights, m: int, columns: int, target: Target) -> Form:
    if not weights.is_along_k and columns <= 2:
        return Form.rows  # k is nearly dense too
    # With one row of plain weights, multiply-adds have time to spare, and read whole lines.
    needs_time = m > 1 + weights.is_narrow or not (weights.is_narrow or weights.is_plain)
    if weights.has_halves and needs_time and not _are_few_and_long(weights, m, columns, target):
        return Form.mma
    return Form.rows if weights.is_along_k else Form.columns


def _are_few_and_long(weights: Weights, m: int, columns: int, target: Target) -> bool:
    """Whether each sum should have a block, where a tensor core would leave them all to a few.

    Narrow loads slow a tensor core most. The longest sums are better divided between two kernels.
    """
    k, narrowness = volume(weights.reduced + weights.pieces), ACCESS_BYTES // weights.access
    dearness = volume(weights.pieces) + bool(weights.prologue)
    return (
        weights.is_along_k
        and m * columns <= 2 * target.processors * narrowness
        and (narrowness == 1 or m * columns * k <= target.processors * target.parallel_work // 3)
        and k * min(narrowness, 4) >= 2 * target.max_threads
        and k * dearness * min(m, 2) <= target.parallel_work * 3 // 4
    )


def _for_mma(shape: Shape, target: Target) -> Tile:
    weights, (x, y) = shape.weights, MMA_THREADS
    rows = 1 if shape.m == 1 else 2 if shape.m <= 2 * x else 4
    is_short = _is_short(shape, 8 * y * SCHEDULERS, target)
    if weights.is_along_k:
        # Packed weights take so few requests that those for the rows would be most of them. Where
        # a thread's pieces lie side by side in the rows, each of those is for twice the lines.
        are_close = any((piece.stride or 0) < x * weights.lanes for piece in weights.pieces)
        # Guards for a tail of k would make that many too long to unroll.
        packed = 8 if are_close and rows == 2 and shape.k % (x * weights.lanes) == 0 else 4
        columns = 8 if shape.m > MAX_ROWS else packed if shape.pieces > 1 and shape.m > x else 2
        # Each request is for eight lines, however few bytes it takes. But of eight neighbouring
        # columns of odd length each has a known alignment, so that most loads of a run join.
        # With a short k the stores are much of the work, and should be vectors too.
        if is_short or weights.is_narrow:
            columns = max(columns, 8 // shape.pieces)
        columns = _narrowed(max(2, columns // shape.siblings), 1, y, shape, target)
        lanes = min(max(weights.lanes, columns), next_power_of_two(ceil_div(shape.k, x)))
        lanes = max(lanes if weights.is_narrow else min(lanes, weights.lanes), 4 // shape.pieces)
    else:
        is_small = shape.columns * shape.k * weights.itemsize < SCHEDULERS * block_bytes(target)
        fewest = (
            1
            if is_small and not weights.prologue
            else max(2, SECTOR_BYTES // (y * weights.itemsize))
        )
        columns = _narrowed(8, fewest, y, shape, target)
        is_wide = (weights.lanes > 1 or columns == 8) and shape.k > 4 * x
        lanes = max(1, (8 if is_wide else 4) // shape.pieces)
    run = _Run(shape, rows * columns, columns, ceil_div(rows, 2), lanes)
    warps = _room(WARP * run.totals, shape, target)
    threads, steps = _blocks(shape, y * columns) * WARP, ceil_div(shape.k, x * lanes)
    if is_short:
        _, runs, registers = _divide(run, steps, threads, (1, 1), target)
        z = min(SCHEDULERS, power_of_two_within(shape.n // (y * columns)))
        return Tile(Form.mma, (x, y, z), rows, columns, lanes, runs, registers, is_short=True)
    # A loop that adds up the warps' results takes as long as several more runs for each would.
    if shape.pieces == 1 and steps <= (LONG_RUNS + 2) * (few := MAX_CELLS // run.totals):
        warps = min(warps, few)
    z, runs, registers = _divide(run, steps, threads, (SCHEDULERS, warps), target)
    return Tile(Form.mma, (x, y, z), rows, columns, lanes, runs, registers)


def _for_rows(shape: Shape, target: Target) -> Tile:
    weights, rows = shape.weights, shape.m
    if tile := _for_whole_columns(shape, target):
        return tile
    # Wider runs would spread each request for the rows over more lines.
    lanes = min(weights.lanes, max(ACCESS_BYTES // weights.row_itemsize, 4 // weights.itemsize))
    reuse = rows * shape.pieces * weights.row_itemsize // weights.itemsize
    is_light = weights.is_plain and rows <= (2 if weights.is_narrow else FEW_TOTALS)
    if rows > FEW_TOTALS and not weights.is_narrow:  # more totals leave room for few warps
        is_light |= (
            weights.has_statistics or _blocks(shape, SHARING_COLUMNS) < 2 * target.processors
        )
    columns = min(next_power_of_two(reuse), 2 if is_light else 4 if rows > 1 else 8)
    # With less to load, blocks would end faster than others start.
    columns = max(columns, min(4, BLOCK_BYTES // SCHEDULERS // (shape.k * weights.itemsize)) & ~1)
    columns = _narrowed(max(1, columns // shape.siblings), 1, 1, shape, target)
    columns = max(columns, 2 if weights.prologue and shape.n > target.processors else 1)
    run, steps = _Run(shape, rows * columns, columns, rows, lanes), ceil_div(shape.k, lanes)
    if run.totals > MAX_TOTALS:  # the rows' loads give way, as in `_for_columns`
        run = replace(run, rows=ceil_div(rows * lanes * weights.itemsize, ACCESS_BYTES))
    if tile := _for_bytes(run, target):
        return tile
    # Each result costs every thread a shuffle for each halving, so many of them want long runs.
    least = max(2, rows // 2)
    x = min(WARP, next_power_of_two(ceil_div(steps, least)))
    fewest, most, sharing = 1, min(MAX_WARPS // 2, steps // (x * least)), 1
    filling = ceil_div(target.processors * target.max_threads // 2, _blocks(shape, columns))
    if rows > 2:  # and longer still, if columns are so many that the machine stays full
        enough = shape.k * shape.pieces // (TERMS_FOR_A_ROW * rows)
        widest = next_power_of_two(max(filling, enough, SECTOR_BYTES // (lanes * weights.itemsize)))
        x, most = min(x, widest), min(most, widest // x)
    if shape.has_long_rows:  # which the warps y then share
        sharing = _narrowed(SHARING_COLUMNS // max(2, columns), 1, columns, shape, target)
        most = min(most, MAX_WARPS // sharing, ceil_div(filling, x))
    if weights.has_statistics:  # each y computes one
        sharing = _narrowed(max(1, STATISTIC_COLUMNS // columns), 1, columns, shape, target)
        fewest, most = 2, min(most, MAX_WARPS // sharing)
    threads = _blocks(shape, columns) * x
    warps, runs, registers = _divide(run, ceil_div(steps, x), threads, (fewest, most), target)
    y = max(sharing, SCHEDULERS * WARP // (x * warps))
    return Tile(Form.rows, (x * warps, y, 1), rows, columns, lanes, runs, registers)


def _for_bytes(run: _Run, target: Target) -> Tile | None:
    """Beside bytes the rows are most of the loads, so a warp's threads y share them.

    Its threads x take one sector of each column, and warps z divide k.
    """
    shape, weights = run.shape, run.shape.weights
    if shape.m == 1 or weights.itemsize > 1 or weights.has_statistics:
        return None
    x = min(
        max(LINE_THREADS, SECTOR_BYTES // run.lanes),
        next_power_of_two(ceil_div(shape.k, run.lanes)),
    )
    y, steps, threads = WARP // x, ceil_div(shape.k, x * run.lanes), _blocks(shape, run.columns) * x
    most = max(1, min(_room(y * run.totals, shape, target), steps // 4))
    enough = target.processors * target.max_threads // 2
    if 2 * threads * most < enough or _narrowed(y, 1, run.columns, shape, target) < y:
        return None
    # Past the longest loop, a second set of totals would spill.
    least = next_power_of_two(ceil_div(steps, LONGEST_LOOP))
    most = min(most, max(SCHEDULERS, least, enough // threads))
    run = replace(run, rows=ceil_div(run.rows, 2))  # whose loads hit the L1, and so give way
    z, runs, registers = _divide(run, steps, threads, (least, most), target)
    block = x, max(y, SCHEDULERS * y // z), z
    return Tile(Form.rows, block, shape.m, run.columns, run.lanes, runs, registers)


def _for_whole_columns(shape: Shape, target: Target) -> Tile | None:
    """Where instructions are the limit, a short k would spend many of them on shuffles.

    A thread with whole columns needs none, and a warp's load of the rows is then one request.
    """
    weights, rows, threads = shape.weights, shape.m, SCHEDULERS * WARP
    if weights.itemsize == 1 and FEW_TOTALS // 2 <= rows <= MAX_ROWS // shape.pieces:
        columns = max(1, MAX_TOTALS * 3 // 4 // (max(rows, FEW_TOTALS) * shape.siblings))
        lanes = weights.lanes
    elif weights.is_plain and weights.is_dense and weights.access < ACCESS_BYTES:
        if shape.k * weights.itemsize * shape.siblings > SHORT_BYTES:
            return None
        columns, lanes = 1, shape.k  # with no loop, `lower.gpu.coalesce` can move the weights
    else:
        return None
    registers = 3 * target.registers // target.max_threads
    tile = Tile(Form.rows, (1, threads, 1), rows, columns, lanes, 1, registers)
    return tile if _is_short(shape, 4 * threads * columns, target) else None


def _for_columns(shape: Shape, target: Target) -> Tile:
    weights, rows = shape.weights, shape.m
    columns = min(weights.lanes, power_of_two_within(MAX_TOTALS // (rows * shape.siblings)))
    access = columns * weights.itemsize
    x = min(WARP, LINE_BYTES // access, next_power_of_two(ceil_div(shape.n, columns)))
    x = _narrowed(x, max(1, SECTOR_BYTES // access), columns, shape, target)
    # With so few totals ptxas would issue a thread's loads one by one, so warps still divide k.
    has_few_totals = rows * columns**2 <= FEW_TOTALS // 2 and shape.k >= SHORTEST
    if _is_short(shape, columns * target.max_threads, target) and not has_few_totals:
        x = min(SCHEDULERS * WARP, next_power_of_two(ceil_div(shape.n, columns)))
    y = max(1, WARP // x)
    lanes = max(1, min(4, ACCESS_BYTES // weights.row_itemsize) // shape.pieces)
    # The rows' loads hit the L1. They give way where narrow loads of the weights need more runs.
    run = _Run(shape, rows * columns, columns, ceil_div(rows * access, ACCESS_BYTES), lanes)
    warps = _room(x * run.totals, shape, target) if x <= WARP else 1
    threads, steps = _blocks(shape, x * columns) * WARP, ceil_div(shape.k, y * lanes)
    z, runs, registers = _divide(run, steps, threads, (SCHEDULERS, warps), target)
    is_narrow = weights.access < ACCESS_BYTES
    if is_narrow and run.totals > 2 * FEW_TOTALS and z == MAX_WARPS and runs == 1:
        z, runs, registers = z // 2, 2, 2 * registers  # or the totals would spill
    return Tile(Form.columns, (x, y, z), rows, columns, lanes, runs, registers)


def _divide(
    run: _Run, steps: int, threads: int, limits: tuple[int, int], target: Target
) -> tuple[int, int, int]:
    """The warps that divide so many `steps` along k, the runs in a trip, and a thread's registers.

    With one warp there would be `threads` in all. Blocks that must wait for a place cost most where
    each is short, so all are resident at once if they can be: with half as many threads, if each
    needs over the usual registers.
    """
    totals, usual = run.totals * run.shape.siblings, target.registers // target.max_threads
    weights = run.shape.weights
    few = FEW_TOTALS // (2 if weights.has_statistics else 1)
    is_light = totals <= few and run.words <= usual // 2
    resident = target.processors * target.max_threads // (1 if is_light else 2)
    # Along n, each further warp leaves a whole strip of results to be added.
    even = steps // (LONG_RUNS * (1 if totals <= FEW_TOTALS // 2 else 2)) * weights.is_along_k
    fewest, most = limits
    wanted = max(fewest, power_of_two_within(max(resident // threads, even)))
    warps = min(wanted, power_of_two_within(most), next_power_of_two(steps))
    is_light &= 2 * warps * threads > resident
    words = usual // 2 if is_light else (usual * 3 // 2 if weights.is_along_k else usual) - totals
    runs = power_of_two_within(min(words // run.words, MAX_FACTORS // run.factors))
    if weights.itemsize == 1 and weights.is_along_k and not weights.has_halves and run.shape.m > 1:
        runs = min(runs, 2)  # unpacked weights wait in registers for each row, and more would spill
    each = ceil_div(steps, warps)
    registers = usual if is_light else 2 * usual if totals <= MAX_TOTALS else 3 * usual
    return warps, ceil_div(each, ceil_div(each, runs)), registers


def _room(totals: int, shape: Shape, target: Target) -> int:
    """The most warps that can each leave so many `totals` of each sum in shared memory."""
    return min(MAX_WARPS, target.shared_bytes * 3 // 4 // (shape.sums * totals * shape.total_bytes))


def fetches_ahead(shape: Shape, tile: Tile, target: Target) -> bool:
    """Whether many weights are requested in short pieces, which memory serves less well."""
    is_large = shape.columns * shape.k * shape.weights.itemsize > target.l2_bytes // 4
    return is_large and tile.form is Form.mma and shape.weights.is_along_k


def parts_for(product: Product, sizes: Sizes, target: Target) -> int:
    """How many blocks share k, where so few go along n that another launch pays."""
    weights = product.weights
    k, pieces = volume(weights.reduced), volume(weights.pieces)
    batch, m, n = (product.contraction.size(x, sizes) for x in (Role.batch, Role.m, Role.n))
    form, passes = _form(weights, m, batch * n, target), batch * ceil_div(m, MAX_ROWS)
    # A block's fewest columns, and those with which it wastes no request.
    width, full = SECTOR_BYTES // weights.itemsize, LINE_BYTES // weights.itemsize
    if weights.is_along_k:
        width, warp = (
            min(m, MMA_THREADS[1]),
            MMA_THREADS[1] * (8 if weights.is_narrow else 2 * pieces),
        )
        full = warp if form is Form.mma else SHARING_COLUMNS if m > FEW_TOTALS // 2 else 2
    blocks, wide = (passes * ceil_div(n, x) for x in (width, full))
    row_bytes = min(m, MAX_ROWS) * pieces * weights.row_itemsize  # which each block loads again
    loaded = batch * n * weights.itemsize * (1 + weights.is_narrow)
    loaded += min(blocks, target.processors) * row_bytes
    if k * loaded > target.l2_bytes // 3 and wide < target.processors * 2 // 3:
        return 4 * target.processors // wide

    # A block takes as long as so many bytes in wide loads would, for each step along k.
    each = max(weights.itemsize * ceil_div(ACCESS_BYTES // 2, weights.access), 2 * pieces)
    step, most = min(n, width) * each + row_bytes, 4 * target.processors
    if form is Form.rows and weights.has_halves:  # it has one column, and two rows at most
        blocks, step = batch * n * ceil_div(m, 2), 3 * each
    elif form is not Form.rows and not weights.is_along_k:  # each step is another line
        step = max(step, LINE_BYTES // 2 + row_bytes)
    elif form is Form.mma and weights.is_narrow:  # and so are its loads of the rows
        step = (MMA_THREADS[1] * weights.itemsize + row_bytes) * ACCESS_BYTES // weights.access
        if k * step > 3 * block_bytes(target):
            blocks, most = wide, target.processors
    elif form is Form.mma:  # which spends as many instructions on columns that do not exist
        step = MMA_THREADS[1] * each + row_bytes
    if 2 * blocks > target.processors or k * step <= 2 * block_bytes(target):
        return 1
    return min(most // blocks, 4 * k * step // block_bytes(target))


def _is_short(shape: Shape, width: int, target: Target) -> bool:
    """Whether k is, and each multiprocessor has this `width` of columns, so that none divide it."""
    is_short = shape.k * shape.weights.itemsize <= SHORT_BYTES and not shape.weights.has_statistics
    return is_short and _blocks(shape, width) >= target.processors


def _one_pass(shape: Shape, target: Target) -> Shape:
    """With the rows that one block takes, and the further passes over the weights as batches.

    Where columns are too few to give each multiprocessor a block, rows are shared out too.
    """
    nbytes = shape.m * shape.k * shape.pieces * shape.weights.row_itemsize
    are_long = shape.m > FEW_TOTALS // 2 and nbytes > block_bytes(target) * 3 // 2
    # Along k, four columns of eight rows leave registers for loads, and need the fewest of those.
    are_bytes = shape.weights.itemsize == 1 and (shape.k > SHORT_BYTES or shape.pieces > 1)
    is_halved = shape.weights.is_along_k and (are_bytes or are_long)
    passes = ceil_div(shape.m, MAX_ROWS // 2 if is_halved else MAX_ROWS)
    threads = shape.columns * min(WARP, ceil_div(shape.k, ACCESS_BYTES))
    while 2 * passes < shape.m and passes * threads < target.processors * target.max_threads // 2:
        passes *= 2
    rows = ceil_div(shape.m, passes)
    columns = shape.columns * ceil_div(shape.m, rows)
    return replace(shape, m=rows, columns=columns, has_long_rows=are_long)


def _blocks(shape: Shape, width: int) -> int:
    across = shape.columns * ceil_div(shape.n, width) // shape.n  # other nests may be narrower
    return across * ceil_div(shape.m, MAX_ROWS)


def _narrowed(count: int, fewest: int, each: int, shape: Shape, target: Target) -> int:
    """Halve a `count` of so many columns `each`, until most multiprocessors have a block."""
    while count > fewest and _blocks(shape, count * each) < target.processors * 2 // 3:
        count //= 2
    return count
