"""`F.interpolate` and its gradient, with the very index arithmetic of PyTorch's kernels.

A position that is rounded another way may pick another pixel. The kernels differ in that among
themselves, so `_nearest_axes` and `_blending_axes` say which of them eager would run.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.translation.formats import in_format_of, is_channels_last
from fuser.frontend.translation.pointwise.casts import ON_GPU
from fuser.frontend.translation.typed import Typed, UntranslatedError, example, held, holds, rounded
from fuser.integers import ceil_div
from fuser.ir import Fusion, TensorView
from fuser.ops.extents import Size, as_index, equal, less, settle
from fuser.ops.moving.resampling import PLACE, Line, Tap, clamped, index_type, resample, sum_runs
from fuser.symbolic import (
    ONE,
    ZERO,
    DataType,
    Node,
    Op,
    apply,
    cast,
    const,
    simplify,
    substitute,
    where,
)

# The numbers of resized axes that each mode takes, and how far its taps lie from the position.
MODES: dict[str, tuple[tuple[int, ...], range]] = {
    "nearest": ((1, 2, 3), range(1)),
    "nearest-exact": ((1, 2, 3), range(1)),
    "linear": ((1,), range(2)),
    "bilinear": ((2,), range(2)),
    "trilinear": ((3,), range(2)),
    "bicubic": ((2,), range(-1, 3)),
}

_FLOAT, _DOUBLE = DataType.Float, DataType.Double
_SHARPNESS = -0.75  # the parameter of Keys's cubic, as PyTorch sets it
_DRIFT = 2.0**-20  # relative to its axis, more than a position's roundings add up to
_EXACT_PLACES = 1 << 22  # a Float holds this many, and the points halfway between them
# A CPU has a second kernel for the nearest pixel. It takes channels-last images of more than so
# many channels, and images whose new height and width add up to at most so much.
_FEW_CHANNELS, _SMALL_IMAGE = 3, 128
_LONGEST_PERIOD = 8  # of the new elements after which the weights repeat: a thread takes them all
_LONGEST_RUN = 16  # of a gradient's terms along one axis, if they are to be taps and not a loop


@dataclass(frozen=True)
class _Axis:
    """One axis, on its way from `old` elements to `new`."""

    mode: str
    old: Node
    new: Node
    step: Node  # in old elements, from one new one to the next; positions have its type
    is_aligned: bool = False
    is_still: bool = False  # each element has only itself as a neighbour
    ratio: Fraction | None = None  # the step, where integers pick the same elements; see `_ratio`

    @property
    def offsets(self) -> range:
        return MODES[self.mode][1]

    @property
    def shifts(self) -> tuple[float, float]:
        """Element o lies at `(o + shifts[0]) * step - shifts[1]`."""
        if self.is_aligned or self.mode == "nearest":
            return 0, 0
        return (0.5, 0) if self.mode == "nearest-exact" else (0.5, 0.5)

    def position(self, place: Node) -> Node:
        """Where among the old elements the new one at `place` lies."""
        (before, after), position = self.shifts, cast(place, self.step.dtype)
        position = position + before if before else position
        if after:  # as the kernels' compilers contract it
            position = apply(Op.FMA, position, self.step, position.like(-after))
        else:
            position = position * self.step
        if after and len(self.offsets) == 2:
            position = apply(Op.MAX, position, position.like(0))
        return position

    def taps(self, place: Node) -> list[Tap]:
        """What the new element at `place` is made of."""
        position = self.position(place)
        floor = apply(Op.FLOOR, position if ON_GPU.get() else cast(position, _FLOAT))
        part = position - cast(floor, position.dtype)
        if floor.dtype is not part.dtype:
            part = apply(Op.MAX, part, part.like(0))
        index = cast(floor, place.dtype)
        indices = [place if self.is_still else index + offset for offset in self.offsets]
        return list(map(Tap, indices, _weights(part, len(indices))))

    def line(self, whole: DataType) -> Line:
        """The taps of each new element, whose indices have the type `whole`."""
        if not self.ratio:
            return Line(self.new, self.taps(cast(PLACE, whole)))
        period = _Period(self, *self.ratio.as_integer_ratio(), whole)
        return Line(self.new, period.taps(*_digits(period.new, whole)), self.ratio)

    def is_exact(self, fusion: Fusion) -> bool:
        """Whether no position is rounded."""
        is_binary = self.step.is_const and math.frexp(self.step.arg)[0] == 0.5
        return is_binary and bool(less(fusion, self.new, const(_EXACT_PLACES)))

    def repeats(self, fusion: Fusion) -> int | None:
        """How many copies of each old element make the new axis, if that is all there is to do."""
        if len(self.offsets) > 1 or not self.is_exact(fusion) or self.step.arg > 1:
            return None
        times = round(1 / self.step.arg)
        return times if equal(fusion, simplify(self.old * times), self.new) else None


class _Period(NamedTuple):
    """So many `old` elements become so many `new` ones, after which the taps repeat.

    An element is named by the `number` of its period and its `phase` there. Its taps follow in
    integers, in which lowering can tell that unrolled neighbours share them.
    """

    axis: _Axis
    old: int
    new: int
    whole: DataType

    def position(self, phase: Node) -> tuple[Node, Node]:
        """From the start of the period: its floor, and the rest in units of `1 / (2 * new)`."""
        units = (phase * 2 + 1) * self.old - self.new
        return units // (2 * self.new), units % (2 * self.new)

    def taps(self, number: Node, phase: Node) -> list[Tap]:
        """What a new element is made of."""
        axis, real = self.axis, self.axis.step.dtype
        floor, rest = self.position(phase)
        indices = [_index(number, self.old, floor + offset) for offset in axis.offsets]
        part = cast(rest, real) * (0.5 / self.new)
        if len(indices) == 2:  # no position is negative
            part = where(indices[0] < 0, part.like(0), part)
            indices = [apply(Op.MAX, x, x.like(at)) for at, x in enumerate(indices)]
        if axis.step.arg != Fraction(self.old, self.new):  # eager's weights are rounded with it
            position = axis.position(_index(number, self.new, phase))
            part = position - cast(indices[axis.offsets.index(0)], real)
        return list(map(Tap, indices, _weights(part, len(indices))))

    def gradient(self) -> Line:
        """Each old element's readers. They overhang the axis, whose ends take the taps beyond."""
        axis, whole, (number, phase) = self.axis, self.whole, _digits(self.old, self.whole)
        own = _index(number, self.old, phase)
        is_first, is_last = own <= 0, own >= cast(axis.old - 1, whole)
        first = (((phase - axis.offsets[-1]) * 2 + 1) * self.new + self.old - 1) // (2 * self.old)
        readers = []
        for at in range(ceil_div(len(axis.offsets) * self.new, self.old)):
            reader, taps = _index(number, self.new, first + at), []
            is_inside = (reader >= 0) & (reader < cast(axis.new, whole))
            for offset, tap in zip(axis.offsets, self.taps(number, first + at)):
                beyond = self.position(first + at)[0] + offset - phase
                hits = ((beyond >= 0) | is_first) & ((beyond <= 0) | is_last)
                taps.append(Tap(reader, tap.weight, is_inside & hits))
            readers.append(_joined(taps))
        line = Line(axis.old, readers, Fraction(self.new, self.old))
        is_whole = self.old == 1 and axis.new is simplify(axis.old * self.new)
        return self._padded(line, int(simplify(first).arg)) if is_whole and ON_GPU.get() else line

    def _padded(self, line: Line, first: int) -> Line:
        """At a whole scale every reader has a tap here, and a period's lie inside together."""
        taps = []
        for at, tap in enumerate(line.taps, first):
            number = PLACE + at // self.new
            is_inside = (number >= 0) & (number < cast(line.size, PLACE.dtype))
            taps.append(Tap(PLACE * self.new + at, tap.weight, is_inside))
        return line._replace(taps=taps, is_padded=True)


def _digits(period: int, whole: DataType) -> tuple[Node, Node]:
    """An element's number and phase."""
    return PLACE // period, cast(PLACE % period, whole) if period > 1 else const(0, whole)


def _index(number: Node, period: int, phase: Node) -> Node:
    return cast(number * period + cast(phase, number.dtype), phase.dtype)


def _joined(taps: Sequence[Tap]) -> Tap:
    """One tap for several on the same element."""
    weights = [
        where(x.when, x.weight, 0) for x in taps if x.when is not None and x.weight is not None
    ]
    if len(weights) < 2:
        return taps[0]
    tests = (x.when for x in taps)
    return Tap(taps[0].at, *map(functools.reduce, (operator.add, operator.or_), (weights, tests)))


def _weights(part: Node, count: int) -> list[Node | None]:
    """Those of the taps around a position that lies `part` of the way from one to the next."""

    def near(x: Node) -> Node:
        return (x * (_SHARPNESS + 2) - (_SHARPNESS + 3)) * x * x + 1

    def far(x: Node) -> Node:
        return ((x * _SHARPNESS - 5 * _SHARPNESS) * x + 8 * _SHARPNESS) * x - 4 * _SHARPNESS

    rest = part.like(1) - part
    if count == 4:
        return [far(part + 1), near(part), near(rest), far(rest + 1)]
    return [rest, part] if count == 2 else [None]


def _step(old: Node, new: Node, scale: float | None, dtype: DataType) -> Node:
    if scale:
        return const(1 / scale, dtype)
    return simplify(cast(old, dtype) / cast(new, dtype))


Resize = tuple[Node, Node, float | None]  # an axis's old and new sizes, and the scale if given


def _nearest_axes(
    fusion: Fusion, mode: str, resizes: Sequence[Resize], dtype: DataType, is_direct: bool
) -> list[_Axis]:
    """A CPU's *direct* kernels compute in Float, and see only the sizes if those stay or double."""
    is_direct &= not ON_GPU.get()
    is_copy = ON_GPU.get() and len(resizes) == 2 and _keeps_sizes(fusion, resizes)
    real = _DOUBLE if dtype is _DOUBLE and not (is_direct or ON_GPU.get()) else _FLOAT
    axes = []
    for old, new, scale in resizes:
        for times in (1, 2) if is_copy or (is_direct and mode == "nearest") else ():
            scale = times if equal(fusion, simplify(old * times), new) else scale
        axes.append(_Axis(mode, old, new, _step(old, new, scale, real)))
    return axes


def _blending_axes(
    fusion: Fusion, mode: str, resizes: Sequence[Resize], dtype: DataType, is_aligned: bool
) -> list[_Axis]:
    real, axes = _DOUBLE if dtype is _DOUBLE else _FLOAT, []
    for old, new, scale in resizes:
        is_still = mode != "bicubic" and not ON_GPU.get() and bool(equal(fusion, old, new))
        if is_aligned and not is_still:
            step = const(0, real) if new is ONE else _step(old - 1, new - 1, None, real)
        else:
            step = _step(old, new, 1 if is_still else scale, real)
        ratio = None if is_aligned or is_still else _ratio(fusion, step, new)
        axes.append(_Axis(mode, old, new, step, is_aligned, is_still, ratio))
    return axes


def _ratio(fusion: Fusion, step: Node, size: Node) -> Fraction | None:
    """A simple fraction by which `size` positions have the same floors as by `step`."""
    if not step.is_const:
        return None
    ratio = Fraction(step.arg).limit_denominator(_LONGEST_PERIOD)
    old, new = ratio.as_integer_ratio()
    if not 0 < old <= _LONGEST_PERIOD or const(old / new, step.dtype) is not step:
        return None
    if not size.is_const and new & (new - 1):  # a CPU would divide each lane as it runs
        return None
    # A position lies a multiple of 1 / (2 * new) from an integer: an odd one, if old + new is odd.
    never_falls_short = step.arg >= ratio or (old + new) % 2
    is_short = less(fusion, size, const(int(0.5 / (old * _DRIFT))))
    return ratio if never_falls_short and is_short else None


def _keeps_sizes(fusion: Fusion, resizes: Sequence[Resize]) -> bool:
    return all(equal(fusion, old, new) for old, new, _ in resizes)


def _resizes(
    fusion: Fusion, old: Sequence[Size], new: Sequence[Size], scales: Sequence[float] | None
) -> list[Resize]:
    sizes = ([settle(fusion, "interpolate", as_index(fusion, x)) for x in y] for y in (old, new))
    return [(x, y, scales[at] if scales else None) for at, (x, y) in enumerate(zip(*sizes))]


def forward(
    fusion: Fusion,
    input: Typed,
    size: Sequence[Size],
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    channels_last: bool,
) -> Typed:
    """`channels_last` says that `input` is dense in that order."""
    tv, resizes = input.tv, _resizes(fusion, input.tv.shape[2:], size, scales)
    if mode.startswith("nearest"):
        is_direct = channels_last and less(fusion, const(_FEW_CHANNELS), tv.shape[1])
        axes = _nearest_axes(fusion, mode, resizes, input.dtype, bool(is_direct))
        direct = _nearest_axes(fusion, mode, resizes, input.dtype, is_direct=True)
        if len(axes) == 2 and axes != direct:  # or else the guard would serve nothing
            is_large = less(fusion, const(_SMALL_IMAGE), axes[0].new + axes[1].new)
            axes = axes if is_large else direct
    elif ON_GPU.get() and _keeps_sizes(fusion, resizes):
        axes = []
    else:
        tv = held(fusion, input)
        axes = _blending_axes(fusion, mode, resizes, input.dtype, align_corners)
    repeats = {at: n for at, axis in enumerate(axes, 2) if (n := axis.repeats(fusion))}
    lines = {
        at: axis.line(index_type(fusion, axis.old, axis.new))
        for at, axis in enumerate(axes, 2)
        if at not in repeats
    }
    return rounded(fusion, input.moved(_repeated(fusion, resample(fusion, tv, lines), repeats)))


def _repeated(fusion: Fusion, tv: TensorView, repeats: dict[int, int]) -> TensorView:
    for at, times in repeats.items():
        if times > 1:
            before, size, after = tv.shape[:at], tv.shape[at], tv.shape[at + 1 :]
            kept = [x for x in range(tv.ndim + 1) if x != at + 1]
            tv = ops.broadcast_in_dim(fusion, tv, [*before, size, times, *after], kept)
            tv = ops.reshape(fusion, tv, [*before, size * times, *after])
    return tv


def backward(
    fusion: Fusion,
    grad: Typed,
    size: Sequence[Size],
    scales: Sequence[float] | None,
    mode: str,
    align_corners: bool,
) -> Typed:
    """The gradient of an input whose resized axes had `size`."""
    tv, resizes = held(fusion, grad), _resizes(fusion, size, grad.tv.shape[2:], scales)
    if mode.startswith("nearest"):
        axes = _nearest_axes(fusion, mode, resizes, grad.dtype, is_direct=True)
    elif (ON_GPU.get() or mode == "bicubic") and _keeps_sizes(fusion, resizes):
        axes = []
    else:
        axes = _blending_axes(fusion, mode, resizes, grad.dtype, align_corners)
    shape, copies, runs = list(tv.shape[:2]), [], {}
    for at, (axis, (*_, scale)) in enumerate(zip(axes, resizes), 2):
        if times := axis.repeats(fusion):
            shape += axis.old, const(times)
            copies.append(len(shape) - 1)
        else:
            shape.append(axis.new)
            runs[at] = _Readers(fusion, axis, scale)
    if copies:
        tv = ops.sum(fusion, ops.reshape(fusion, tv, shape), copies)
    if all(x.length.is_const and x.length.arg <= _LONGEST_RUN for x in runs.values()):
        tv = resample(fusion, tv, {at: x.as_taps() for at, x in runs.items()})
    else:
        tv = sum_runs(fusion, tv, {at: (x.in_a_row(), x.length) for at, x in runs.items()})
    return rounded(fusion, grad.moved(tv))


class _Readers:
    """For each old element, a run of `length` new ones that has all those with a tap on it."""

    def __init__(self, fusion: Fusion, axis: _Axis, scale: float | None) -> None:
        self.axis, self.scale, self.whole = axis, scale, index_type(fusion, axis.old, axis.new)
        self.length, self.margin = axis.new, const(0, _DOUBLE)
        if not axis.is_exact(fusion):
            self.margin = cast(axis.new, _DOUBLE) * _DRIFT
        if holds(fusion, axis.step > 0):
            reach = self.margin.like(len(axis.offsets)) / cast(axis.step, _DOUBLE) + self.margin * 2
            count = math.ceil(substitute(reach, fusion.sizes.examples).arg)
            if less(fusion, const(count), axis.new) and holds(fusion, reach <= count):
                self.length = const(count)

    def in_a_row(self) -> Line:
        """All the runs, end to end."""
        divisor = cast(self.length, PLACE.dtype)
        taps = self._taps(PLACE // divisor, PLACE % divisor)
        return Line(simplify(self.axis.old * self.length), taps)

    def as_taps(self) -> Line:
        """The sum of each run."""
        axis = self.axis
        if axis.ratio:
            return _Period(axis, *axis.ratio.as_integer_ratio(), self.whole).gradient()
        each = (self._taps(PLACE, PLACE.like(at)) for at in range(int(self.length.arg)))
        return Line(axis.old, list(map(_joined, each)))

    def _taps(self, place: Node, at: Node) -> list[Tap]:
        """Those on the old element at `place`, of the new one that is number `at` of its run."""
        axis, whole, (before, after) = self.axis, self.whole, self.axis.shifts
        own, reader = cast(place, whole), cast(at, whole)
        if self.length is not axis.new:
            start = (cast(own, _FLOAT) + (after - axis.offsets[-1])) * cast(1 / axis.step, _FLOAT)
            start = apply(Op.CEIL, start - cast(self.margin + before, _FLOAT))
            reader = reader + clamped(cast(start, whole), axis.new - self.length + 1)
        if ON_GPU.get() and len(axis.offsets) == 1:  # its kernel has a formula for a run's ends
            scale = self.scale
            ratio = const(scale, _FLOAT) if scale else _step(axis.new, axis.old, None, _FLOAT)
            ends = (
                apply(Op.FMA, cast(x, _FLOAT), ratio, ratio.like(-before)) for x in (own, own + 1)
            )
            first, end = (cast(apply(Op.CEIL, x), whole) for x in ends)
            return [Tap(reader, None, (first <= reader) & (reader < end))]
        return [Tap(reader, x.weight, clamped(x.at, axis.old).eq(own)) for x in axis.taps(reader)]


def interpolate(
    fusion: Fusion,
    input: Typed,
    size: Size | Sequence[Size] | None = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Typed:
    rank, old = input.tv.ndim - 2, input.tv.shape[2:]
    if antialias or mode not in MODES:
        raise (UntranslatedError if mode == "area" else DefinitionError)(
            f"interpolate: fuser.jit has the modes {', '.join(MODES)}, without antialias. Under "
            "torch.compile, PyTorch runs the others"
        )
    is_nearest = mode.startswith("nearest")
    given = scale_factor if size is None else size
    entries = list(given) if isinstance(given, Sequence) else [given] * rank
    rules = {
        f"{mode} cannot resize {rank} axes; those after the first two count": rank
        in MODES[mode][0],
        "give either size or scale_factor": (size is None) != (scale_factor is None),
        f"give one size or scale, or one for each of {rank} axes": len(entries) == rank,
        "recompute_scale_factor needs scale_factor": size is None or not recompute_scale_factor,
        f"{mode} takes no align_corners": align_corners is None or not is_nearest,
        f"{mode} blends floats; cast the input": is_nearest or input.dtype.is_float,
        "only the batch may be empty": ZERO not in input.tv.shape[1:],
    }
    if broken := [rule for rule, is_kept in rules.items() if not is_kept]:
        raise DefinitionError(f"interpolate of {input.dtype.name}{[*input.tv.shape]}: {broken[0]}")
    scales = None
    if size is None:
        scales = [float(example(fusion, x) if isinstance(x, Node) else x) for x in entries]
        entries = [_scaled(fusion, *pair) for pair in zip(old, scales)]
    if any(less(fusion, as_index(fusion, x), ONE) for x in entries):
        raise DefinitionError(f"interpolate: the new sizes are {entries}, but must be at least 1")
    scales = None if recompute_scale_factor else scales
    is_last = is_channels_last(fusion, input)
    result = forward(fusion, input, entries, scales, mode, bool(align_corners), is_last)
    return in_format_of(fusion, input, result)


def _scaled(fusion: Fusion, size: Node, scale: float) -> Node:
    """`size * scale`, rounded down. A symbol stays one where that product is exact."""
    numerator, denominator = scale.as_integer_ratio()
    if max(numerator, denominator) < _EXACT_PLACES:
        return simplify(size * numerator // denominator)
    return const(math.floor(fusion.sizes.specialize(size).arg * scale))


FUNCTIONS: dict[str, Callable[..., Any]] = {"interpolate": interpolate}
