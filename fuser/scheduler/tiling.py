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
from dataclasses import dataclass, field, replace

from fuser.ir import IterDomain, ParallelType, merge, split
from fuser.scheduler.axes import SHORT_AXIS, Axis, Survey, volume

MAX_UNROLL = 8  # copies of the loop body; compile time and register use grow with it
MAX_REPEAT = 8  # a longer repeat is worth spreading over the machine
MAX_RUN = 32  # terms added one after another; longer sums nest, which keeps their error small
RUN = 16  # the length that they are cut into
MIN_RUN = 64  # elements; enough to pay for testing a guard
MIN_TRANSPOSED = 16  # shorter axes fill no tile


@dataclass
class Tiling:
    """The axes that are left to place, outermost first, and those that already have a place."""

    outer: list[Axis]
    repeats: list[Axis] = field(default_factory=list)
    unrolled: list[Axis] = field(default_factory=list)
    lanes: list[Axis] = field(default_factory=list)
    max_unroll: int = MAX_UNROLL
    dot: list[Axis] = field(default_factory=list)  # unrolled too, but at little cost in code

    @staticmethod
    def of(axes: list[Axis], max_unroll: int = MAX_UNROLL) -> Tiling:
        """Order `axes` by level, unroll their seams, and merge those that run on densely."""
        tiling = Tiling(sorted(axes, key=lambda axis: axis.level), max_unroll=max_unroll)
        outer = tiling.outer
        seamed = list(enumerate(outer))
        if outer and outer[-1].size >= MIN_RUN and math.prod(map(_pieces, outer)) > max_unroll:
            seamed = seamed[-1:]  # some guards would stay anyway, and each holds for a whole run
        for at, axis in reversed(seamed):
            piece = math.gcd(axis.seam, axis.size)
            if axis.seam and piece < axis.size and tiling.can_unroll(axis, axis.size // piece):
                pieces, *inside = split_axis(axis, piece) if piece > 1 else (axis,)
                tiling.unrolled.insert(0, pieces)
                outer[at : at + 1] = inside
        for at in reversed(range(1, len(outer))):
            if outer[at - 1].continues(outer[at]):
                outer[at - 1 : at + 1] = [merge_axes(outer[at - 1 : at + 1])]
        return tiling

    @property
    def unroll_budget(self) -> int:
        return self.max_unroll // volume(self.unrolled)

    def can_unroll(self, axis: Axis, times: int) -> bool:
        return axis.is_constant and times <= self.unroll_budget

    def take_rows(self, top: int) -> tuple[list[Axis], list[Axis]]:
        """Leave only the axes of level `top`. Returns those of level 0, and those between."""
        rows = [axis for axis in self.outer if axis.level == 0]
        between = [axis for axis in self.outer if 0 < axis.level < top]
        self.outer = [axis for axis in self.outer if axis.level == top]
        return rows, between

    def unroll_batch(self, rows: list[Axis], survey: Survey) -> list[Axis]:
        """Let the rows that share a dot product's weights share their loads. Returns the rest."""
        if not (survey.has_dots and survey.inputs) or survey.normalizers:
            return rows
        at = max(
            range(len(survey.inputs)),
            key=lambda at: volume(x for x in rows if x.strides[at + 1] != 0),
        )
        rest = [axis for axis in rows if axis.strides[at + 1] != 0]
        for axis in (axis for axis in rows if axis.strides[at + 1] == 0):
            (self.unrolled if self.can_unroll(axis, axis.size) else rest).append(axis)
        return rest

    def take_dot(self, length: int) -> None:
        """Set aside `length` neighbouring terms, for dot-product instructions to add."""
        last = self.outer.pop()
        if not (last.is_constant and last.size == length):
            outer, last = split_axis(last, length)
            self.outer.append(outer)
        self.dot = [last]

    def unroll_short_axes(self) -> None:
        while len(self.outer) > 1:
            last = self.outer[-1]
            if last.size > SHORT_AXIS or not self.can_unroll(last, last.size):
                break
            self.unrolled.append(self.outer.pop())

    def unroll_interleaved(self) -> None:
        """Unroll a short axis that an input interleaves with the innermost, to share its loads."""
        for axis in self.outer[-2::-1]:
            steps = zip(axis.strides[1:], self.outer[-1].strides[1:])
            if (1, axis.size) in steps and self.can_unroll(axis, axis.size):
                self.outer.remove(axis)
                self.unrolled.append(axis)

    def take_repeats(self) -> None:
        """Move the axes that reductions are broadcast along, and static repeats, inside."""
        normalized = [axis for axis in self.outer if axis.level]
        self.outer = [axis for axis in self.outer if not axis.level]
        if volume(normalized) <= SHORT_AXIS and all(
            self.can_unroll(x, volume(normalized)) for x in normalized
        ):
            self.unrolled, normalized = self.unrolled + normalized, []
        self.unroll_short_axes()
        for axis in self.outer[-2::-1]:
            if axis.is_repeat and axis.is_constant and volume([axis, *self.repeats]) <= MAX_REPEAT:
                self.outer.remove(axis)
                self.repeats.insert(0, axis)
        self.repeats += normalized

    def take_lanes(self, width: int) -> None:
        if width > 1:
            self.outer[-1], lanes = split_axis(self.outer[-1], width)
            self.lanes = [lanes]

    def unroll_last(self, factor: int) -> None:
        """Unroll all of the innermost axis if it fits the budget, or else `factor` trips of it."""
        last = self.outer[-1]
        if self.can_unroll(last, last.size):
            self.unrolled.append(self.outer.pop())
        elif (factor := min(factor, self.unroll_budget)) > 1:
            self.outer[-1], inner = split_axis(last, factor)
            self.unrolled.append(inner)

    def transposed_axis(self) -> Axis | None:
        """An axis along which some input is dense, while the innermost one strides across it."""
        last = self.outer[-1]
        if self.unrolled or self.repeats or last.size < MIN_TRANSPOSED:
            return None
        candidates = (x for x in reversed(self.outer[:-1]) if x.size >= MIN_TRANSPOSED)
        return next((x for x in candidates if transposed_inputs(x, last)), None)

    def loops(self, outer: list[Axis]) -> list[IterDomain]:
        for axis in self.unrolled + self.dot:
            axis.id.parallel = ParallelType.unroll
        for axis in self.lanes:
            axis.id.parallel = ParallelType.vectorize
        return [axis.id for axis in outer + self.repeats + self.unrolled + self.dot + self.lanes]


def _pieces(axis: Axis) -> int:
    return axis.size // math.gcd(axis.seam, axis.size) if axis.size else 1


def transposed_inputs(across: Axis, last: Axis) -> list[int]:
    """The positions of the inputs that are dense along `across` and not along `last`."""
    steps = enumerate(zip(across.strides[1:], last.strides[1:]))
    return [at for at, (near, far) in steps if near == 1 and far and abs(far) >= MIN_TRANSPOSED]


def short_runs(axes: list[Axis]) -> list[Axis]:
    """The same serial loops, split so that none has more than MAX_RUN trips."""
    runs: list[Axis] = []
    for axis in reversed(axes):
        while axis.size > MAX_RUN:
            factors = range(RUN, RUN // 2 - 1, -1)
            axis, run = split_axis(axis, next((n for n in factors if axis.size % n == 0), RUN))
            runs.append(run)
        runs.append(axis)
    return runs[::-1]


def split_axis(axis: Axis, factor: int) -> tuple[Axis, Axis]:
    outer, inner = split(axis.id, factor).outputs
    strides = tuple(stride and stride * factor for stride in axis.strides)
    return (
        Axis(outer, -(-axis.size // factor), strides, level=axis.level),
        Axis(inner, factor, axis.strides, level=axis.level),
    )


def merge_axes(axes: list[Axis]) -> Axis:
    merged = axes[0]
    for inner in axes[1:]:
        x = merge(merged.id, inner.id).outputs[0]
        merged = replace(inner, id=x, size=merged.size * inner.size)
    return merged


def parallelize(axis: Axis, parallel: ParallelType) -> Axis:
    axis.id.parallel = parallel
    return axis
