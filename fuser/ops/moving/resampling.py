"""Resampling: each element blends a few of a tensor's, whose places follow from its own.

A `Line` says which, for one axis, by formulas of `PLACE`. Every combination of the lines' taps is
one gather, from the tensor with those axes flattened. Indices are clamped, so none is checked.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from fuser.ir import Delegated, Fusion, Gather, Pointwise, TensorView, Value, define
from fuser.ops.boundary import output_order
from fuser.ops.extents import common_root, less, product, tensor_operand
from fuser.ops.moving import views
from fuser.ops.moving.gathers import Frame, Sites, iota, moved, rearranged, sites_above
from fuser.ops.moving.reshapes import reshape
from fuser.ops.moving.strides import view_behind
from fuser.ops.pointwise.elementwise import build, emit, tensor_op, where
from fuser.ops.reducing.reductions import reduction
from fuser.symbolic import (
    APPROXIMATE,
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
    var,
)

# An element's index along its line. No C identifier starts with a digit, so no input has this name.
PLACE = var("0", DataType.Int, low=0)

# In simple operations, what it costs for one element
_STORING = 32  # to be stored and loaded again,
_GATHERING = 8  # to be gathered from one more tensor,
_FUNCTION = 16  # and to go through a function such as exp

# With more taps in all, or more that are tested everywhere, it pays to store each line's result.
_MOST_TAPS, _MOST_TESTED = 36, 9
_MOST_PADDED = 64  # their loads are vectors

_NAME = "resample"
BLEND = "blend"  # a multiply-add that may round its product, where the machine cannot fuse them


@dataclass(eq=False, repr=False)
class Resample(Gather):
    """A gather whose index adds up one formula of the position along each of its axes."""

    steps: tuple[Fraction | None, ...] = ()  # for each axis, that of its `Line`
    is_padded: bool = False  # as all those are


class Tap(NamedTuple):
    at: Node  # an index, which if it lies outside the axis reads its nearest end
    weight: Node | None = None
    when: Node | None = None  # elsewhere the tap adds nothing, not even a NaN


class Line(NamedTuple):
    size: Node
    taps: Sequence[Tap]
    # From one element's taps to the next's, if lowering can tell which of them are the same.
    step: Fraction | None = None
    # Whether `when` says just that a tap lies inside. Its index then needs no clamp.
    is_padded: bool = False


def index_type(fusion: Fusion, *sizes: Node) -> DataType:
    """For the indices of axes of these sizes. Twice as many of 32 bits fit a vector."""
    fits = all(less(fusion, size, const(1 << 30)) for size in sizes)
    return DataType.Int32 if fits else DataType.Int


def resample(fusion: Fusion, arg: TensorView, lines: Mapping[int, Line]) -> TensorView:
    """`arg`, with each axis of `lines` in turn, from the last, as the sum of its taps."""
    shape = [lines[at].size if at in lines else size for at, size in enumerate(arg.shape)]
    if ZERO in shape:
        return views.empty(fusion, shape, arg.dtype)

    def blend(tv: TensorView, order: list[int]) -> TensorView:
        are_tested = any(x.taps[0].when is not None and not x.step for x in lines.values())
        count = math.prod(len(x.taps) for x in lines.values())
        most = _MOST_PADDED if all(x.is_padded for x in lines.values()) else _MOST_TAPS
        is_few = count <= (_MOST_TESTED if are_tested else most)
        for axes in [sorted(lines)] if is_few else zip(_in_turn(fusion, arg, shape, lines)):
            tv = _Resampler(fusion, tv, {order.index(at): lines[at] for at in axes}).result()
        return tv

    return in_memory_order(fusion, arg, blend) if lines else arg


def sum_runs(fusion: Fusion, arg: TensorView, runs: Mapping[int, tuple[Line, Node]]) -> TensorView:
    """Resample one axis after another, and add up each run of so many of a line's elements.

    That gathers what a gradient would scatter.
    """
    shape = [runs[at][0].size // runs[at][1] if at in runs else x for at, x in enumerate(arg.shape)]
    shape = list(map(simplify, shape))
    if ZERO in shape:
        return views.empty(fusion, shape, arg.dtype)

    def fold(tv: TensorView, order: list[int]) -> TensorView:
        for at in _in_turn(fusion, arg, shape, runs):
            axis, (line, length) = order.index(at), runs[at]
            tv = _Resampler(fusion, tv, {axis: line}).result()
            apart = [*tv.shape[:axis], shape[at], length, *tv.shape[axis + 1 :]]
            tv = reduction("sum", fusion, reshape(fusion, tv, apart), [axis + 1])
        return tv

    return in_memory_order(fusion, arg, fold)


def _in_turn(
    fusion: Fusion, arg: TensorView, shape: Sequence[Node], axes: Iterable[int]
) -> list[int]:
    """The axes that shrink go first, to leave less to do."""

    def turn(at: int) -> tuple[bool, int]:
        grows = fusion.sizes.estimate(shape[at]) > fusion.sizes.estimate(arg.shape[at])
        return grows, -at if grows else at  # the innermost axis costs most for each element

    return sorted(axes, key=turn)


def in_memory_order(
    fusion: Fusion, arg: TensorView, function: Callable[[TensorView, list[int]], TensorView]
) -> TensorView:
    """Apply `function` to the axes as they lie, since what is stored on the way is row-major."""
    order = output_order(fusion, arg)
    return _permuted(fusion, function(_permuted(fusion, arg, order), order), _inverse(order))


def _permuted(fusion: Fusion, tv: TensorView, order: Sequence[int]) -> TensorView:
    return rearranged(fusion, tv, (), (), order)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class _Resampler:
    def __init__(self, fusion: Fusion, arg: TensorView, lines: Mapping[int, Line]) -> None:
        self.fusion, self.lines = fusion, lines
        self.shape = [lines[at].size if at in lines else x for at, x in enumerate(arg.shape)]
        self.places = {at: var(f"{at}:", DataType.Int, low=0) for at in lines}
        self.steps: dict[int | None, Fraction | None] = {at: x.step for at, x in lines.items()}
        self.is_padded = all(x.is_padded for x in lines.values())
        self.frame: Frame = tuple(range(arg.ndim))
        self.sites = sites_above(arg, lines, lines)
        counts = (len({tap.at for tap in line.taps}) for line in lines.values())
        if not _is_cheap(fusion, self.sites, arg, math.prod(counts) * self._count(self.shape)):
            self.sites = {(views.copy(fusion, "clone", arg), self.frame): []}
        self._built: dict[Frame, dict[Node, TensorView]] = {}
        self._tables: dict[tuple[TensorView, Frame], tuple[TensorView, list[int]]] = {}
        self._gathered: dict[tuple[Node, ...], TensorView] = {}

    def _count(self, shape: Sequence[Node]) -> int:
        return self.fusion.sizes.estimate(product(shape))

    def result(self) -> TensorView:
        return views.expand(self.fusion, self._blended(()), self.shape)

    def _blended(self, indices: tuple[Node, ...], inside: Node | None = None) -> TensorView:
        """The sum over the taps of the lines that have no index yet."""
        fusion = self.fusion
        if len(indices) == len(self.lines):
            if indices not in self._gathered:
                read = functools.partial(self._read, dict(zip(self.lines, indices)), inside)
                self._gathered[indices] = self._only(inside, moved(fusion, self.sites, read))
            return self._gathered[indices]
        axis, total = list(self.lines)[len(indices)], None
        for tap in self.lines[axis].taps:
            index, weight, when = (
                None if x is None else substitute(x, {PLACE: self.places[axis]}) for x in tap
            )
            assert index is not None
            if self.is_padded and when is not None:
                term = self._blended((*indices, index), when if inside is None else inside & when)
                when = None
            else:
                term = self._blended((*indices, index))
            if weight is not None and total is not None:
                operands = self._only(when, term), self._value(weight, self.frame), total
                total = emit(fusion, BLEND, Op.FMA, total.dtype, operands)
                continue
            if weight is not None:
                term = tensor_op("mul", fusion, term, self._value(weight, self.frame))
            term = self._only(when, term)
            total = term if total is None else tensor_op("add", fusion, total, term)
        assert total is not None
        return total

    def _only(self, when: Node | None, term: TensorView) -> TensorView:
        if when is None:
            return term
        return tensor_operand(_NAME, where(self.fusion, self._value(when, self.frame), term, 0))

    def _value(self, formula: Node, frame: Frame) -> Value:
        if frame not in self._built:
            self._built[frame] = {
                place: views.broadcast(
                    self.fusion, iota(self.fusion, self.lines[at].size), [x != at for x in frame]
                )
                for at, place in self.places.items()
            }
        return build(self.fusion, _NAME, formula, self._built[frame])

    def _read(
        self, indices: Mapping[int | None, Node], inside: Node | None, tv: TensorView, frame: Frame
    ) -> TensorView:
        fusion = self.fusion
        if (tv, frame) not in self._tables:
            self._tables[tv, frame] = _flattened(fusion, tv, [*map(frame.index, self.lines)])
        table, axes = self._tables[tv, frame]
        if not axes:
            return table
        dtype = index_type(fusion, table.shape[axes[-1]]) if inside is None else DataType.Int
        joint = const(0, dtype)
        for at in axes:
            own = indices[frame[at]]
            own = clamped(own, tv.shape[at]) if inside is None else own
            joint = joint * cast(tv.shape[at], dtype) + cast(own, dtype)
        joint = joint if inside is None else apply(Op.WHERE, inside, joint, joint.like(0))
        index = self._value(simplify(cast(joint, DataType.Int)), frame)
        if isinstance(index, Node):
            index = views.filled(fusion, "full", [ONE] * tv.ndim, index)
        root = common_root(fusion, _NAME, [table, index], indexed=axes[-1])
        steps = tuple(self.steps.get(at) for at in frame)
        result = fusion.tensor(tv.dtype, root)
        return define(Resample(_NAME, result, (table, index), axes[-1], steps, self.is_padded))


def clamped(index: Node, size: Node) -> Node:
    """The nearest index of an axis of `size` elements."""
    return apply(Op.MAX, apply(Op.MIN, index, cast(size - 1, index.dtype)), index.like(0))


def _flattened(fusion: Fusion, tv: TensorView, axes: list[int]) -> tuple[TensorView, list[int]]:
    """`tv` with one element along each of `axes`, except that the innermost has them all.

    Also those of `axes` along which its values differ, outermost first.
    """
    repeats = [at for at in axes if tv.axes[at].expanded is not None]
    axes = [at for at in output_order(fusion, tv) if at in axes and not tv.axes[at].is_broadcast]
    tv = rearranged(fusion, tv, repeats, repeats, range(tv.ndim))
    if len(axes) < 2:
        return tv, axes
    others = [at for at in range(tv.ndim) if at not in axes]
    shape = [*(tv.shape[at] for at in others), *[ONE] * (len(axes) - 1)]
    shape.append(product(tv.shape[at] for at in axes))
    flat = reshape(fusion, _permuted(fusion, tv, others + axes), shape)
    return _permuted(fusion, flat, _inverse(others + axes)), axes


def _is_cheap(fusion: Fusion, sites: Sites, arg: TensorView, reads: int) -> bool:
    """Whether to compute `arg` again for each of its `reads`, rather than store it."""

    def count(tv: TensorView) -> int:
        return fusion.sizes.estimate(product(x.extent for x in tv.axes))

    work = -_GATHERING
    for (tv, _), above in sites.items():
        expr = tv.definition
        if count(tv) < count(arg):
            continue
        if not above:
            source = view_behind(fusion, tv).source.definition
            if source and not isinstance(source, Delegated):  # which must be stored in any case
                return False
            work += _GATHERING
        elif isinstance(expr, Pointwise) and expr.op is not Op.CAST:
            work += _FUNCTION if expr.op in APPROXIMATE else 1
    return work * (reads - count(arg)) <= _STORING * count(arg)
