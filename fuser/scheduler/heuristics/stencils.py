"""The loops of nests that read through windows, on both machines.

A window has too few taps to fill lanes, so those go along its *places*, or along the channels if
they are innermost. The taps are unrolled, and then neighbours share their loads.

    a stencil reduces taps      [blocks, places, runs of taps, taps, phases, lanes]
    a correlation keeps them    [blocks, reduced places, taps, lanes]       a weight's gradient

A CPU's vector takes a short row whole, so that the masks of its padding are constants. Where a
gradient's windows slide over an axis that is spread out, each *phase* of its spacing is unrolled,
and keeps only the taps that land on an element. `gpu/windows.py` places a GPU's threads.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.integers import ceil_div, next_power_of_two
from fuser.ir import (
    BLOCK,
    ParallelType,
    Slide,
    TensorView,
)
from fuser.scheduler.heuristics.analysis import CHEAP, Cut, Facts, NestFacts, Reduction
from fuser.scheduler.heuristics.axes import (
    MAX_UNROLL,
    SHORT_AXIS,
    Axis,
    as_blocks,
    even_share,
    largest_input,
    volume,
)
from fuser.scheduler.heuristics.cpu.blocks import in_blocks
from fuser.scheduler.heuristics.cpu.loops import BLOCKS_PER_CORE, costly
from fuser.scheduler.heuristics.gpu import transposes
from fuser.scheduler.heuristics.gpu import windows as gpu
from fuser.scheduler.heuristics.gpu.blocks import THREADS, BlockShape, vector_width
from fuser.scheduler.heuristics.gpu.images import block_of_images, correlate_images, place_images
from fuser.scheduler.heuristics.gpu.launch import Launch, X, spread
from fuser.scheduler.heuristics.tiling import (
    ACCUMULATORS,
    MIN_CHUNK,
    Division,
    Tiler,
    in_parts,
    short_runs,
)
from fuser.scheduler.heuristics.windows import Form, Windows, form_of_nest
from fuser.scheduler.params import NestParams, Params, ReductionPlan
from fuser.symbolic import const_factor
from fuser.target import ACCESS_BYTES, WORD_BYTES, Target

MAX_TERMS = 4 * MAX_UNROLL  # in one body: 5 x 5 taps, or 3 x 3 x 3
MANY_TAPS = MAX_TERMS // 2  # more are worth a larger tile, and take turns within it
MAX_PHASES = 2 * MAX_UNROLL  # along all axes together; together they take each tap once


def divide_windows(
    windows: Windows, reduction: Reduction, form: Form, target: Target
) -> tuple[Reduction, Division]:
    """A correlation is divided until it fills the machine, and on a CPU until L2 holds a part."""
    is_inner = windows.run_of(reduction) in reduction.reduced
    results = volume(x for x in reduction.kept if not windows.is_tap(x))
    length, parts, fewest, block = volume(reduction.reduced), 1, 1, None
    if form is Form.correlation and target.simt:
        block = block_of_images(windows, reduction, target)
        reduction, parts, fewest = gpu.divide(windows, reduction, target)
    elif form is Form.correlation and results * length >= target.parallel_work:
        streams, each = (results, length) if is_inner else (1, results * length)
        cached = ceil_div(each * reduction.itemsize, max(1, target.cached_row_bytes))
        parts = min(max(cached, ceil_div(2 * target.processors, streams)), length // MIN_CHUNK)
    reduced = windows.unmerged(reduction.reduced)
    rows = [x for x in reduced[:-1] if target.simt and windows.slide(x)]
    division = in_parts(reduced, 1 if block else parts, MAX_UNROLL, rows, fewest)
    if block and not (reduced[0].is_constant and reduced[0].size <= block.x):
        chunks, own = reduced[0].split(block.x)
        division = [chunks], [own, *reduced[1:]]
    return replace(reduction, is_inner=is_inner), division


def choose_for_windows(facts: Facts, target: Target) -> Params | Cut | None:
    """None if the kernel has no nest that needs these loops."""
    if not any(x.has_window for x in facts.tvs):
        return None
    windows = [Windows.among(nest.tvs, facts.graph) for nest in facts.nests]
    forms = [form_of_nest(*pair, facts.fusion.sizes) for pair in zip(windows, facts.nests)]
    if not (form := next(filter(None, forms), None)):
        return None
    if len(set(forms)) > 1:
        outputs = (tv for x, own in zip(facts.nests, forms) if own is form for tv in x.outputs)
        return Cut(dict.fromkeys(outputs, form.value), apart=True)
    chosen, blocks, registers = [], [], 0
    for number, (nest, own) in enumerate(zip(facts.nests, windows)):
        placer = _Placer(own, nest, facts, target)
        can_turn = placer.has_own_block and form is Form.stencil
        place = placer.stencil if form is Form.stencil else placer.correlation
        tiler, inside = (can_turn and placer.turned()) or place()
        plans = []
        for tv, each in inside.items():
            tiling = each.tiling([x for x in tv.logical if x.is_reduction])
            is_shared = each.lanes or any(x.parallel in BLOCK for x in each.outer)
            first = (ParallelType.unroll, *[ParallelType.vectorize] * target.simt)
            together, alone = (tiling, None) if is_shared else (None, tiling)
            plans.append(ReductionPlan(facts.reductions.index(tv), together, alone, first=first))
        tiling = tiler.tiling([x for x in nest.outputs[0].loop if not x.is_broadcast])
        staged = tuple(map(facts.tvs.index, tiler.staged))
        chosen.append(NestParams(number, tiling, tuple(plans), (), staged, tiler.turned))
        if target.simt and form is Form.correlation:
            registers = max(
                registers, gpu.registers_for(volume(tiler.unrolled + tiler.lanes), target)
            )
        blocks.append((placer.block.x, placer.block.y, placer.block.z))
    if len(set(blocks)) > 1:
        outputs = (tv for x, y in zip(facts.nests, blocks) if y == blocks[0] for tv in x.outputs)
        return Cut(dict.fromkeys(outputs, "it needs a block of another shape"), apart=True)
    return Params(blocks[0], tuple(chosen), registers=registers)


class _Placer:
    """Its public methods return the loops of the nest's outputs, and those of its reductions."""

    def __init__(self, windows: Windows, nest: NestFacts, facts: Facts, target: Target) -> None:
        self.windows, self.nest, self.target = windows, nest, target
        self.tiler = Tiler.of(windows.unmerged(nest.axes))
        itemsize = max([WORD_BYTES, *(tv.dtype.itemsize for tv in nest.bulk if tv.dtype.is_float)])
        self.width = vector_width(nest, target) if target.simt else target.vector_bytes // itemsize
        self.block = BlockShape(THREADS if target.simt else 1)
        self.has_own_block = target.simt and len(facts.nests) == 1
        self.launch = Launch(target, facts.fusion.sizes, facts.graph, self.block)
        self.has_many_taps = any(map(self._has_many_weights, nest.reductions.values()))

    def stencil(self) -> tuple[Tiler, dict[TensorView, Tiler]]:
        tiler, target = self.tiler, self.target
        self._unroll_taps(MAX_TERMS, spared=1)  # for the lanes
        while len(tiler.outer) > 1 and not self.windows.slide(last := tiler.outer[-1]):
            if last.size > SHORT_AXIS or not tiler.can_unroll(last, last.size):
                break
            if target.simt and 1 in self.nest.large_strides(last) and not self.windows.has_phases:
                break  # a warp's threads go on through the channels of the next pixels
            tiler.unroll(last)
        self._share_loads()
        if self.has_own_block and (placed := self._whole_images()):
            return placed
        copies = volume(tiler.unrolled)
        has_rows = any(map(self.windows.slide, tiler.outer[-1:]))  # seams may have unrolled all
        phases = self._unroll_phases()
        if target.simt:
            gpu.fill_threads(tiler, self.windows, self.nest, self.width, phases, self.launch)
        else:
            copies *= self._take_lanes(tiler, self.width)
            if self._unroll_neighbours(tiler) and (not has_rows or self.has_many_taps):
                copies = MAX_TERMS  # the shared loads of more than a row of taps would spill
            elif not self.nest.reductions and len(tiler.outer) > 1:
                # The windows of a short row then load their values once for all their rows.
                last = tiler.outer[-1]
                if tiler.can_unroll(last, last.size):
                    tiler.unroll(last)
        inside = {
            tv: self._taps_in_turn(each, MAX_TERMS // copies)
            for tv, each in self.nest.reductions.items()
        }
        if target.simt:
            return tiler.inside(spread(tiler.outer, {X: THREADS})), inside
        each = volume(tiler.unrolled + tiler.lanes) * ceil_div(self.nest.work, MAX_UNROLL)
        trips = target.parallel_work // BLOCKS_PER_CORE // each
        # Finding a block's place divides by each symbol, so a block takes whole images if it can.
        outer, whole = list(tiler.outer), list[Axis]()
        while not all(x.is_constant for x in outer[1:]):
            if volume([outer[-1], *whole]) > trips * BLOCKS_PER_CORE:
                break
            whole.insert(0, outer.pop())
        blocks = in_blocks(outer, trips // volume(whole), for_reuse=False)
        return tiler.inside(blocks + whole), inside

    def turned(self) -> tuple[Tiler, dict[TensorView, Tiler]] | None:
        """Threads read along channels that are innermost, and store along the places."""
        nest, sums = self.nest, self.nest.reductions
        made = list(sums) or [tv for tv in nest.tvs if tv.has_window][-1:]
        found = transposes.of_images(self.tiler.outer, self.windows.slide, made, nest)
        fewest = CHEAP + 1 if sums else SHORT_AXIS
        if not found or found.across.size < fewest or self.tiler.unrolled:
            return None
        tiler = transposes.place_transposed(self.launch, found, nest)
        self.block = BlockShape(tiler.outer[-1].size)
        return tiler, {tv: self._taps_in_turn(each, MAX_TERMS) for tv, each in sums.items()}

    def _whole_images(self) -> tuple[Tiler, dict[TensorView, Tiler]] | None:
        nest, tiler = self.nest, self.tiler
        if not (loops := place_images(self.launch, tiler, nest, self.windows.slide, nest.work)):
            return None
        self.block, sums = BlockShape(loops[-1].size), nest.reductions
        return tiler.inside(loops), {tv: self._taps_in_turn(x, MAX_TERMS) for tv, x in sums.items()}

    def correlation(self) -> tuple[Tiler, dict[TensorView, Tiler]]:
        tiler, target, windows = self.tiler, self.target, self.windows
        ((tv, reduction),) = self.nest.reductions.items()
        run, terms = windows.run_of(reduction), Tiler.of(windows.unmerged(reduction.reduced), 1)
        along = [
            x
            for x in tiler.outer
            if run and any(windows.graph.mapped(run.id, y) for y in x.sources)
        ]
        if along:
            tiler.outer.sort(key=lambda x: x is along[0])
        if target.simt:
            self._unroll_taps(MAX_TERMS)
            block = block_of_images(windows, reduction, target) if self.has_own_block else None
            if block and correlate_images(tiler, terms, block, self.nest):
                self.block = block
                return tiler, {tv: terms}
            width = ACCESS_BYTES // reduction.itemsize if along else self.width
            self.block = gpu.correlate(tiler, terms, windows, bool(along), width, target)
            return tiler, {tv: terms}
        self._take_lanes(tiler if along else terms, self.width)
        registers = ceil_div(volume(tiler.lanes + terms.lanes), self.width)
        self._unroll_neighbours(terms, registers)
        self._unroll_taps(target.vector_registers * 7 // 8 // registers)
        outer = [as_blocks(tiler.outer)] if tiler.outer else []
        return tiler.inside(outer), {tv: terms.inside(short_runs(terms.outer, 8 * MIN_CHUNK))}

    def _has_many_weights(self, reduction: Reduction) -> bool:
        """A pool has none, and its neighbours share partial results if all taps are unrolled."""
        taps = filter(self.windows.is_tap, reduction.reduced)
        return volume(x for x in taps if sum(y != 0 for y in x.input_strides) > 1) > MANY_TAPS

    def _unroll_taps(self, most: int, spared: int = 0) -> None:
        """Those that the outputs keep, from the one that takes the shortest steps."""
        tiler = self.tiler
        taps = [x for x in tiler.outer if self.windows.is_tap(x) and x.is_constant]
        for axis in sorted(taps, key=lambda x: max([0, *(abs(y or 0) for y in x.input_strides)])):
            if volume([axis, *tiler.unrolled]) <= most and len(tiler.outer) > spared:
                tiler.outer.remove(axis)
                tiler.unrolled.insert(0, axis)

    def _share_loads(self) -> None:
        """Unroll results that read the same windows, as the channels of a convolution do."""
        tiler, source = self.tiler, largest_input(self.nest.axes)
        for at, axis in reversed(list(enumerate(tiler.outer[:-1]))):
            is_shared = source is not None and axis.input_strides[source] == 0
            room = min(ACCUMULATORS // volume(tiler.unrolled), const_factor(axis.extent))
            factor = next((n for n in range(room, 1, -1) if axis.size % n == 0), None)
            if is_shared and factor and self.nest.reductions and not self.windows.slide(axis):
                tiler.outer[at], inner = axis.split(factor)
                tiler.unrolled.insert(0, inner)

    def _neighbours(self, tiler: Tiler, row: Axis | None = None) -> Axis | None:
        """The innermost places, other than those of the lanes' `row`, unless there are phases."""
        places = [x for x in tiler.outer if self.windows.slide(x)]
        places = [x for x in places if row is None or x.sources != row.sources]
        return places[-1] if places and not self.windows.has_phases else None

    def _unroll_neighbours(self, tiler: Tiler, registers: int = 0) -> bool:
        """Overlapping windows then share their loads, and few of those have a guard."""
        slide = self.windows.slide
        if not (axis := self._neighbours(tiler, *tiler.lanes)):
            return False
        # Large windows that stride share few loads, but many weights.
        has_channels = not any(map(slide, tiler.lanes))
        shares_weights = self.has_many_taps or (has_channels and self.nest.work > MANY_TAPS)
        if (slide(axis) or Slide()).stride > 1 and not shares_weights:
            return False
        registers = registers or ceil_div(volume(tiler.lanes), self.width)
        room = max(MAX_UNROLL, self.target.vector_registers // 2 * self.has_many_taps)
        most = min(MAX_UNROLL, room // registers // volume(tiler.unrolled))
        factors = (n for n in range(most, 1, -1) if const_factor(axis.extent) % n == 0)
        # A tail takes a body of its own, which is worth that where the lanes share nothing.
        # A symbolic row's masks are worth sharing too.
        is_cheap = axis.is_constant and any(map(slide, tiler.lanes)) and not self.has_many_taps
        may_end_short = most >= ACCUMULATORS and not is_cheap
        factor = next(factors, ACCUMULATORS * may_end_short)
        if self.has_many_taps and may_end_short:
            factor = even_share(axis.size, most) if axis.is_constant else max(factor, ACCUMULATORS)
        if factor:
            tiler.outer[tiler.outer.index(axis)], inner = axis.split(factor)
            tiler.unrolled.insert(0, inner)
        return bool(factor)

    def _unroll_phases(self) -> int:
        """Returns how many take turns along the innermost axis."""
        tiler, interleaved, count = self.tiler, 1, 1
        for at, axis in reversed(list(enumerate(tiler.outer))):
            slide, is_last = self.windows.slide(axis) or Slide(), at == len(tiler.outer) - 1
            if not self.target.simt:
                is_wanted = is_last or slide.width < slide.spacing
            elif is_last:  # unaligned phases would be stored one by one, each to part of a sector
                is_wanted = const_factor(axis.extent) % slide.spacing == 0
            else:
                run = volume(tiler.outer[at + 1 :]) * interleaved
                is_wanted = gpu.fills_sectors(run, self.width)
            if slide.spacing == 1 or not is_wanted:
                continue
            parts = rest, phase = axis.split(slide.spacing)
            if slide.spacing <= MAX_UNROLL and (count := count * slide.spacing) <= MAX_PHASES:
                tiler.outer[at], interleaved = rest, slide.spacing if is_last else interleaved
                tiler.unrolled.insert(0, phase)
            else:
                tiler.outer[at : at + 1] = parts
        return interleaved

    def _take_lanes(self, tiler: Tiler, width: int) -> int:
        """Returns how many vectors of a row are unrolled."""
        if not tiler.outer:
            return 1
        last = tiler.outer[-1]
        widest = width * ACCUMULATORS
        is_row = self.windows.slide(last) or last.size < 2 * width
        if self.has_many_taps and last.size > 2 * width and self._neighbours(tiler, last):
            tiler.take_lanes(width)  # the registers go to neighbours, which share their loads
            return 1
        if not (is_row and last.is_constant and last.size <= 2 * widest):
            # After a few taps, a math function's chain needs more registers to overlap.
            is_chain = self.nest.work <= MAX_UNROLL and bool(costly(self.nest.bulk))
            registers = 2 if last.is_constant else 1
            registers = ACCUMULATORS if is_chain and last.size > 4 * widest else registers
            tiler.take_lanes(width * (registers if is_row else 1))
            return 1
        # LLVM takes a vector of three registers apart, where a loop carries it.
        is_three = ceil_div(last.size, width) == 3
        tiler.take_lanes(width if is_three else min(widest, next_power_of_two(last.size)))
        tiler.unroll(vectors := tiler.outer[-1])
        return vectors.size

    def _taps_in_turn(self, reduction: Reduction, most: int) -> Tiler:
        """A row of taps is unrolled even in a large body, since its masks need that.

        If a CPU cannot unroll all, it takes a column where unrolled rows then share its loads.
        """
        tiler = Tiler(sorted(reduction.reduced, key=self.windows.is_tap))
        if self.target.simt:  # unrolled rows, and a pixel's channels, then share their loads
            if not self.tiler.lanes:
                tiler.outer.sort(key=lambda x: self.windows.overlap_along(x, self.tiler.unrolled))
            tiler.outer.sort(key=lambda x: x.stride == 1 and not self.windows.is_tap(x))
        elif volume(tiler.outer) > most:
            row = [x.sources for x in self.tiler.lanes]
            neighbours = [x for x in self.tiler.unrolled if x.sources not in row]
            tiler.outer.sort(key=lambda x: self.windows.overlap_along(x, neighbours))
        while tiler.outer and (last := tiler.outer[-1]).is_constant:
            if volume([last, *tiler.unrolled]) > (most if tiler.unrolled else MAX_TERMS):
                break
            tiler.unrolled.insert(0, tiler.outer.pop())
        return tiler.inside(short_runs(tiler.outer))
