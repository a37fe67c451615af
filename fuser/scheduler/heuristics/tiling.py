"""The steps from a tensor's axes to its loops that all machines share.

A padded axis is split at its seams and the outer part is unrolled, so that ranges decide every
`d < 64` at compile time and equal loads merge. The axis that is then innermost in memory gets
the vector lanes. Loops always end the same way, and the last two kinds are the *tile*:

    [the machine's own loops, repeats, unrolled, lanes]

A *static repeat* is a short axis that all inputs are broadcast along. It goes inside the loops
that compute, so producers run once for all its stores. So does, at any length, an axis that a
reduction's result is broadcast along.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from fuser.integers import ceil_div, next_power_of_two, rounded_up
from fuser.ir import BLOCK, IterDomain, ParallelType, Split, TensorView, history
from fuser.scheduler import params
from fuser.scheduler.heuristics.analysis import NestFacts
from fuser.scheduler.heuristics.axes import (
    MAX_UNROLL,
    SHORT_AXIS,
    Axis,
    even_share,
    largest_input,
    merge_axes,
    volume,
)
from fuser.symbolic import const_factor
from fuser.target import CACHE_LINE, WORD_BYTES

ACCUMULATORS = 4  # independent chains of operations, as many as an add takes cycles
MAX_REPEAT = 8  # a longer repeat is worth spreading over the machine
RUN = 16  # terms that a long sum adds one after another. Runs nest, which keeps the error small
MIN_CHUNK = 32  # rows for each partial result; with fewer, those would be much of the traffic
PAYS_FOR_GUARD = 64  # elements, beside which one test of a guard costs little
MIN_TRANSPOSED = CACHE_LINE // WORD_BYTES  # a shorter side or stride wastes no line, tiled or not

Chunks = tuple[int, bool]  # a split's factor, and whether that is a chunk's length or their number
Division = tuple[list[Axis], list[Axis]]  # the axes of partial results, and those that each reduces


@dataclass
class Tiler:
    """The axes that are left to place, outermost first, and those that already have a place.

    Each method moves axes, or parts of them, from `outer` to one of the other lists. The
    machine makes its own loops of the rest, and ends with `inside`.
    """

    outer: list[Axis]
    repeats: list[Axis] = field(default_factory=list)
    unrolled: list[Axis] = field(default_factory=list)
    dot: list[Axis] = field(default_factory=list)  # unrolled too, but at little cost in code
    lanes: list[Axis] = field(default_factory=list)
    max_unroll: int = MAX_UNROLL
    short_axis: int = SHORT_AXIS
    staged: Sequence[TensorView] = ()  # the tensors that are to be computed or loaded only once
    turned: params.Tiling | None = None  # the loops that put staged tensors into a shared tile
    into_array: bool = False  # whether a reduction encloses its reader's last serial loop

    @staticmethod
    def of(axes: list[Axis], max_unroll: int = MAX_UNROLL, unrolled: Sequence[Axis] = ()) -> Tiler:
        """Order `axes` by level, unroll their seams, and merge those that run on densely."""
        tiler = Tiler(sorted(axes, key=lambda axis: axis.level), max_unroll=max_unroll)
        tiler.unrolled += unrolled
        tiler._unroll_seams()
        outer = tiler.outer
        for at in reversed(range(1, len(outer))):
            if outer[at - 1].continues(outer[at]):
                outer[at - 1 : at + 1] = [merge_axes(outer[at - 1 : at + 1])]
        return tiler

    def _unroll_seams(self) -> None:
        outer = self.outer
        candidates = list(enumerate(outer))
        pieces = math.prod(axis.size // axis.piece for axis in outer if axis.size)
        if outer and outer[-1].size >= PAYS_FOR_GUARD and pieces > self.max_unroll:
            # Some guards must stay, and those of outer axes are tested only once a row.
            candidates = candidates[-1:]
        for at, axis in reversed(candidates):
            if axis.piece < axis.size and self.can_unroll(axis, axis.size // axis.piece):
                unrolled, *inside = axis.split(axis.piece) if axis.piece > 1 else (axis,)
                self.unrolled.insert(0, unrolled)
                outer[at : at + 1] = inside

    @property
    def unroll_budget(self) -> int:
        """How many more times the body may be copied."""
        return self.max_unroll // volume(self.unrolled)

    def can_unroll(self, axis: Axis, times: int) -> bool:
        return axis.is_constant and times <= self.unroll_budget

    def unroll(self, axis: Axis) -> None:
        self.outer.remove(axis)
        self.unrolled.append(axis)

    def unroll_last(self, factor: int = 1) -> None:
        """Unroll all of the innermost axis if it fits the budget, or else `factor` trips of it."""
        last = self.outer[-1]
        if self.can_unroll(last, last.size):
            self.unroll(last)
        elif (factor := min(factor, self.unroll_budget)) > 1:
            self.outer[-1], inner = last.split(factor)
            self.unrolled.append(inner)

    def unroll_share(self, axis: Axis, most: int) -> None:
        """Unroll up to `most` trips of `axis`. A tail is left only where that gains much."""
        whole = next((n for n in range(most, 0, -1) if const_factor(axis.extent) % n == 0), 1)
        has_tail = 2 * whole <= most and not (whole > 1 and axis.size < ACCUMULATORS * most)
        self.unroll_part(axis, even_share(axis.size, most) if has_tail else whole)

    def unroll_part(self, axis: Axis, factor: int) -> None:
        if factor > 1:
            self.outer[self.outer.index(axis)], inner = axis.split(factor)
            self.unrolled.insert(0, inner)

    def unroll_short_axes(self) -> None:
        """Unroll innermost axes that are too short for lanes, as long as another is left."""
        while len(self.outer) > 1:
            last = self.outer[-1]
            if last.size > self.short_axis or not self.can_unroll(last, last.size):
                break
            self.unroll(last)

    def unroll_interleaved(self, nest: NestFacts) -> None:
        """Unroll a short axis that a large input interleaves with the innermost, as channels are.

        One dense load then serves all its trips.
        """
        last = nest.large_strides(self.outer[-1])
        for axis in reversed(self.outer[:-1]):
            is_interleaved = (1, axis.size) in zip(nest.large_strides(axis), last)
            if is_interleaved and self.can_unroll(axis, axis.size):
                self.unroll(axis)

    def unroll_batch(self, rows: list[Axis], nest: NestFacts) -> list[Axis]:
        """Unroll the rows that share a dot product's weights, to load those once.

        Returns the other rows.
        """
        if not nest.has_dots or nest.normalizers or (weights := largest_input(rows)) is None:
            return rows
        rest = [axis for axis in rows if axis.input_strides[weights] != 0]
        for axis in (axis for axis in rows if axis.input_strides[weights] == 0):
            (self.unrolled if self.can_unroll(axis, axis.size) else rest).append(axis)
        return rest

    def take_rows(self, row_level: int) -> tuple[list[Axis], list[Axis]]:
        """Leave only the axes of `row_level`. Returns the independent ones, and those between."""
        rows = [axis for axis in self.outer if axis.level == 0]
        between = [axis for axis in self.outer if 0 < axis.level < row_level]
        self.outer = [axis for axis in self.outer if axis.level == row_level]
        return rows, between

    def take_repeats(self) -> None:
        """Move the axes that reductions are broadcast along, and static repeats, inside."""
        row = [axis for axis in self.outer if axis.level]
        self.outer = [axis for axis in self.outer if not axis.level]
        if volume(row) <= self.short_axis and all(self.can_unroll(x, volume(row)) for x in row):
            self.unrolled, row = self.unrolled + row, []
        self.unroll_short_axes()
        for axis in reversed(self.outer[:-1]):
            is_repeat = axis.is_constant and set(axis.input_strides) <= {0} and not axis.seam
            if is_repeat and volume([axis, *self.repeats]) <= MAX_REPEAT:
                self.outer.remove(axis)
                self.repeats.insert(0, axis)
        self.repeats += row

    def take_dot(self, length: int) -> None:
        """Set aside `length` neighbouring terms, for dot-product instructions to add."""
        last = self.outer.pop()
        if not (last.is_constant and last.size == length):
            outer, last = last.split(length)
            self.outer.append(outer)
        self.dot = [last]

    def take_lanes(self, width: int) -> None:
        if width > 1:
            self.outer[-1], lanes = self.outer[-1].split(width)
            self.lanes = [lanes]

    def transposed_axis(self) -> Axis | None:
        """An axis along which some input is dense, while the innermost one strides across it."""
        last = self.outer[-1]
        if self.unrolled or self.repeats or last.size < MIN_TRANSPOSED:
            return None
        candidates = (x for x in reversed(self.outer[:-1]) if x.size >= MIN_TRANSPOSED)
        return next((x for x in candidates if transposed_inputs(x, last)), None)

    def inside(self, outer: list[Axis]) -> Tiler:
        """Finish, with the machine's own loops around the tile."""
        self.outer = outer
        return self

    @property
    def loops(self) -> list[Axis]:
        tile = [axis.on(ParallelType.unroll) for axis in self.unrolled + self.dot]
        tile += (axis.on(ParallelType.vectorize) for axis in self.lanes)
        return [*self.outer, *self.repeats, *tile]

    def tiling(self, axes: Sequence[IterDomain]) -> params.Tiling:
        """The finished loops as a value, given the `axes` that they were made of."""
        loops, numbers = self.loops, {x: number for number, x in enumerate(axes)}
        threads = {x.id: x.parallel for x in loops if x.parallel in BLOCK}
        steps: list[params.Split | params.Merge] = []
        for step in history([axis.id for axis in loops], axes):
            inputs = [numbers[x] for x in step.inputs]
            if isinstance(step, Split):
                factor = threads.get(step.outputs[step.inner_split], step.factor.arg)
                steps.append(params.Split(inputs[0], factor, not step.inner_split))
            else:
                steps.append(params.Merge(*inputs))
            numbers.update({x: number for number, x in enumerate(step.outputs, len(numbers))})
        return params.Tiling(
            tuple(steps),
            tuple(params.Loop(numbers[x.id], x.parallel) for x in loops),
        )


def transposed_inputs(across: Axis, last: Axis) -> list[int]:
    """The positions of the inputs that are dense along `across` and not along `last`."""
    steps = enumerate(zip(across.input_strides, last.input_strides))
    return [at for at, (near, far) in steps if near == 1 and far and abs(far) >= MIN_TRANSPOSED]


def in_chunks(rows: list[Axis], chunks: Chunks) -> list[Axis]:
    """`rows` as blocks that each take a chunk of them in turn."""
    blocks, serial = merge_axes(rows).split(*chunks)
    return [blocks.on(ParallelType.grid_x), serial]


def short_runs(axes: list[Axis], longest: int = 2 * RUN) -> list[Axis]:
    """The same serial loops, split so that none has more than `longest` trips."""
    runs: list[Axis] = []
    for axis in reversed(axes):
        while axis.size > longest:
            leaving_no_tail = (n for n in range(RUN, RUN // 2 - 1, -1) if axis.size % n == 0)
            axis, run = axis.split(next(leaving_no_tail, RUN))
            runs.append(run)
        runs.append(axis)
    return runs[::-1]


def in_parts(
    reduced: list[Axis], parts: int, steps: int = 1, rows: Container[Axis] = (), fewest: int = 1
) -> Division:
    """Keep the outermost of the `reduced` axes apart, until there are at most `parts`.

    A chunk's length is one of so many `steps` up to a power of two. A chunk of `rows` has whole
    groups of those that are unrolled together, which may shrink to `fewest`.
    """
    if parts <= 1:
        return [], reduced
    axes, apart = Tiler.of(reduced, max_unroll=1).outer, list[Axis]()
    while len(axes) > 1 and axes[0].size <= parts:
        apart.append(axes.pop(0))
        parts //= apart[-1].size
    # A round length keeps every chunk aligned, and all but the last free of tails.
    least = ceil_div(axes[0].size, parts)
    grain = ceil_div(next_power_of_two(least), steps)
    together = min(ACCUMULATORS, max(fewest, least))
    chunk = rounded_up(least, math.lcm(grain, together if axes[0] in rows else 1))
    if chunk < axes[0].size:
        chunks, axes[0] = axes[0].split(chunk)
        apart.append(chunks)
    return apart, axes
