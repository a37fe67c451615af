"""NumPy's views and copies.

A view is its base and a list of steps, each of which can be read again and written through.
Whether a reshape is a view depends on strides, so those that NumPy would have are followed too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.translation import updates
from fuser.frontend.translation.moving import indexing, movement
from fuser.frontend.translation.moving.movement import integer, listed
from fuser.frontend.translation.numpy.operands import Array, Step, tensor
from fuser.frontend.translation.numpy.rehearsal import NumpyValueError, memory_order, stand_in
from fuser.frontend.translation.numpy.rules import Copied, Rule, View, attribute, method
from fuser.frontend.translation.pointwise.creation import arange
from fuser.frontend.translation.typed import Typed, stored
from fuser.ir import Fusion, Layout
from fuser.ops.extents import as_index, equal, less, product
from fuser.ops.moving.strides import reshaped_strides
from fuser.ops.moving.views import arranged
from fuser.ops.pointwise.elementwise import emit
from fuser.symbolic import ONE, ZERO, DataType, Node, Op, simplify


def read(steps: Sequence[Step], base: Typed) -> Typed:
    for step in steps:
        base = step.read(base)
    return base


def written(steps: Sequence[Step], base: Typed, new: Typed) -> Typed:
    """`base`, once the view that `steps` lead to holds `new`."""
    olds = [*itertools.accumulate(steps[:-1], lambda old, step: step.read(old), initial=base)]
    for step, old in zip(reversed(steps), reversed(olds)):
        new = step.write(old, new)
    return new


def through(a: Array, step: Step, strides: Iterable[Node]) -> Array:
    value = step.read(a)
    return Array(value.tv, value.dtype, strides=tuple(strides), steps=(*a.steps, step))


def permuted(fusion: Fusion, a: Array, order: Sequence[int]) -> Array:
    if list(order) == sorted(order):
        return a
    undone = sorted(range(len(order)), key=order.__getitem__)
    step = Step(
        lambda x: movement.permute(fusion, x, order),
        lambda _, new: movement.permute(fusion, new, undone),
        ("transpose", tuple(order)),
    )
    return through(a, step, (a.strides[axis] for axis in order))


def flipped(fusion: Fusion, a: Array, axis: int) -> Array:
    def flip(x: Typed) -> Typed:
        return indexing.flip(fusion, x, axis)

    key = (*[slice(None)] * axis, slice(None, None, -1))
    step = Step(flip, lambda _, new: flip(new), ("__getitem__", key), is_strided=False)
    strides = (simplify(-x) if at == axis else x for at, x in enumerate(a.strides))
    return through(a, step, strides)


def sliced(fusion: Fusion, a: Array, entries: Sequence[Any]) -> Array:
    """By None, and an integer or a slice for each axis."""
    key: list[Any] = []
    strides, axes = [], iter(range(a.tv.ndim))
    for entry in entries:
        if entry is None:
            strides.append(ZERO)
        elif not isinstance(entry, slice):
            entry, _ = as_index(fusion, entry), next(axes)
        else:
            axis = next(axes)
            ends = [x if x is None else as_index(fusion, x) for x in (entry.start, entry.stop)]
            distance = 1 if entry.step is None else integer(fusion, entry.step)
            if distance < 0:  # element i of an axis is element -1 - i of its reverse
                ends, distance = [x if x is None else simplify(-1 - x) for x in ends], -distance
                a = flipped(fusion, a, axis) if less(fusion, ONE, a.tv.shape[axis]) else a
            entry = slice(ends[0], ends[1], distance)
            strides.append(simplify(a.strides[axis] * distance))
        key.append(entry)
    step = Step(
        lambda x: movement.subscript(fusion, x, tuple(key)),
        lambda old, new: updates.setitem(fusion, old, tuple(key), new),
        ("__getitem__", (*key, ...)),
    )
    return through(a, step, strides)


def _reshaped(fusion: Fusion, a: Array, sizes: Sequence[Any]) -> View | Typed:
    value = movement.reshape(fusion, a, sizes)
    shape = value.tv.shape
    strides = reshaped_strides(fusion, a.tv.shape, a.strides, shape)
    if strides is None:
        return value
    step = Step(
        lambda x: value if x is a else movement.reshape(fusion, x, shape),
        lambda old, new: movement.reshape(fusion, new, old.tv.shape),
        ("reshape", tuple(shape)),
    )
    return View(through(a, step, strides))


def _is_dense(fusion: Fusion, a: Array, order: Sequence[int]) -> bool:
    shape = a.tv.shape
    pairs = zip(shape, a.strides, Layout.dense(shape, order).strides)
    return ZERO in shape or all(size is ONE or equal(fusion, x, y) for size, x, y in pairs)


def _order(fusion: Fusion, a: Array, order: str | None) -> list[int]:
    """The axes, outermost first, in NumPy's order "C", "F", "A" or "K"."""
    axes, letter = list(range(a.tv.ndim)), (order or "C").upper()
    if letter == "C" or (letter in "AK" and _is_dense(fusion, a, axes)):
        return axes
    if letter == "F" or _is_dense(fusion, a, axes[::-1]):
        return axes[::-1]
    return memory_order(stand_in(fusion, a).copy("K")) if letter == "K" else axes


def laid_out(fusion: Fusion, value: Typed, order: Sequence[int]) -> Typed:
    return Copied(arranged(fusion, value.tv, order), value.dtype, order)


def reshape(
    fusion: Fusion, _: DataType, /, a: Array, *shape: Any, order: Any = "C", copy: Any = None
) -> View | Typed:
    given = [as_index(fusion, x) for x in listed(shape)]
    sizes = [-1 if less(fusion, x, ZERO) else x for x in given]
    letter = (order or "C").upper()
    is_reversed = letter == "F" or _order(fusion, a, letter) != list(range(a.tv.ndim))
    if is_reversed:
        a, sizes = permuted(fusion, a, range(a.tv.ndim)[::-1]), sizes[::-1]
    result = _reshaped(fusion, a, sizes)
    axes = range(len(sizes))[:: -1 if is_reversed else 1]
    if isinstance(result, View) and not copy:
        return View(permuted(fusion, result.array, axes))
    if copy is not None and not copy:
        raise NumpyValueError("Unable to avoid creating a copy while reshaping.")
    value = result.array if isinstance(result, View) else result
    return Copied(movement.permute(fusion, value, axes).tv, a.dtype, axes)


def _reshape_cheaply(a: Any, /, *shape: Any, **options: Any) -> Any:
    """With no strides, NumPy has nothing to copy."""
    is_scalar = isinstance(a, np.generic)
    a = a if is_scalar else np.broadcast_to(np.zeros((), a.dtype), a.shape)
    return a.reshape(*shape, **options)


def _in_order(fusion: Fusion, a: Array, order: Any) -> Array:
    axes = _order(fusion, a, order)
    if (order or "C").upper() == "K" and not _is_dense(fusion, a, axes):
        raise DefinitionError(
            'order "K" is supported under fuser.jit only for an array without gaps: use "C"'
        )
    return permuted(fusion, a, axes)


def ravel(fusion: Fusion, _: DataType, /, a: Array, order: Any = "C") -> View | Typed:
    a = _in_order(fusion, a, order)
    if _is_dense(fusion, a, range(a.tv.ndim)):
        return _reshaped(fusion, a, [product(a.tv.shape)])
    return movement.flatten(fusion, a)


def flatten(fusion: Fusion, _: DataType, /, a: Array, order: Any = "C") -> Typed:
    return movement.flatten(fusion, _in_order(fusion, a, order))


def transpose(fusion: Fusion, _: DataType, /, a: Array, *axes: Any) -> View:
    rank = a.tv.ndim
    given = range(rank)[::-1] if not axes or axes[0] is None else listed(axes)
    return View(permuted(fusion, a, [integer(fusion, x) % rank for x in given]))


def swapaxes(fusion: Fusion, _: DataType, /, a: Array, axis1: Any, axis2: Any) -> View:
    order = list(range(a.tv.ndim))
    first, second = integer(fusion, axis1), integer(fusion, axis2)
    order[first], order[second] = order[second], order[first]
    return View(permuted(fusion, a, order))


def axes_of(fusion: Fusion, a: Typed, axis: Any) -> list[int]:
    """NumPy has checked them, and may let a zero-dim array answer to axis 0."""
    rank = a.tv.ndim
    if axis is None or not rank:
        return list(range(rank))
    return [integer(fusion, x) % rank for x in listed((axis,))]


def squeeze(fusion: Fusion, _: DataType, /, a: Array, axis: Any = None) -> View:
    axes = axes_of(fusion, a, axis)
    key = [0 if at in axes and n is ONE else slice(None) for at, n in enumerate(a.tv.shape)]
    return View(sliced(fusion, a, key))


def read_only(old: Typed, new: Typed) -> NoReturn:
    raise NumpyValueError("assignment destination is read-only")


def diagonal(
    fusion: Fusion, _: DataType, /, a: Array, offset: Any = 0, axis1: Any = 0, axis2: Any = 1
) -> View:
    pair, shift = axes_of(fusion, a, (axis1, axis2)), integer(fusion, offset)
    a = permuted(fusion, a, [at for at in range(a.tv.ndim) if at not in pair] + pair)
    starts = slice(max(-shift, 0), None), slice(max(shift, 0), None)
    a = sliced(fusion, a, [*[slice(None)] * (a.tv.ndim - 2), *starts])
    *_rest, rows, columns = a.tv.shape
    along = arange(fusion, rows if less(fusion, rows, columns) else columns)
    step = Step(
        lambda x: indexing.getitem(fusion, x, (..., along, along)),
        read_only,
        ("diagonal", 0, -2, -1),
        is_strided=False,
    )
    return View(through(a, step, [*a.strides[:-2], simplify(a.strides[-2] + a.strides[-1])]))


def view(
    fusion: Fusion, result: DataType, /, a: Array, dtype: Any = None, type: Any = None
) -> View:
    is_plain = type is None and np.dtype(a.dtype.numpy if dtype is None else dtype) == result.numpy
    if not is_plain or result.bits != a.dtype.bits or (result is DataType.Bool is not a.dtype):
        raise DefinitionError(
            f"an array of {a.dtype.numpy} can be viewed under fuser.jit only as a plain array of "
            "numbers of the same size: take the view outside the function"
        )
    if result is a.dtype:
        return View(a)

    def bits(wanted: DataType, x: Typed) -> Typed:
        if wanted is DataType.Bool:  # a write, which might store neither 0 nor 1
            raise DefinitionError(
                "an array of bool can be viewed under fuser.jit as numbers only to read them: "
                "assign to the array itself, or to a copy made by astype"
            )
        tv = stored(fusion, x, DataType.UInt8 if x.dtype is DataType.Bool else None)
        return Typed(emit(fusion, "view", Op.BITCAST, wanted, [tv]), wanted)

    spelling = "view", result.numpy
    step = Step(partial(bits, result), lambda _, x: bits(a.dtype, x), spelling, is_strided=False)
    return View(through(a, step, a.strides))


def _view_as_type(a: Any, /, *args: Any, **keywords: Any) -> Any:
    """Sizes are PyTorch's spelling, which NumPy would refuse with a ValueError."""
    for entry in args[:1]:
        np.dtype(entry)
    return a.view(*args, **keywords)


def copy(fusion: Fusion, _: DataType, /, a: Array, order: Any = "C") -> Typed:
    return laid_out(fusion, a, _order(fusion, a, order))


def astype(
    fusion: Fusion,
    result: DataType,
    /,
    a: Array,
    dtype: Any,
    order: Any = "K",
    casting: Any = "unsafe",
    subok: Any = True,
    copy: Any = True,
) -> View | Typed:
    if casting == "same_value":
        raise DefinitionError('astype: casting="same_value" is not supported; use "unsafe"')
    axes = None if (order or "K").upper() == "K" else _order(fusion, a, order)
    if result is a.dtype and not copy and (axes is None or _is_dense(fusion, a, axes)):
        return View(a, is_same=True)
    value = tensor(fusion, a, result)
    return value if axes is None else laid_out(fusion, value, axes)


def real(fusion: Fusion, _: DataType, /, a: Array) -> View:
    return View(a, is_same=True)


def imag(fusion: Fusion, _: DataType, /, a: Array) -> View:
    """Of real numbers: zeros, which cannot be written."""
    zeros = Typed(ops.full(fusion, a.tv.shape, 0, a.dtype), a.dtype)
    step = Step(lambda _: zeros, read_only, ("__getattribute__", "imag"), is_strided=False)
    return View(through(a, step, a.strides))


def conjugate(fusion: Fusion, _: DataType, /, a: Array) -> View | Typed:
    if a.dtype.is_complex:
        return a.moved(ops.conj(fusion, a.tv))
    is_copied = a.dtype.is_reduced and a.dtype is not DataType.Half  # by ml_dtypes
    return a if is_copied else View(a, is_same=True)


_METHODS: tuple[Callable[..., Any], ...] = (
    astype, copy, diagonal, flatten, ravel, squeeze, swapaxes, transpose,
)  # fmt: skip

RULES = {
    **{x.__name__: method(x.__name__, x) for x in _METHODS},
    **{name: method(name, conjugate) for name in ("conj", "conjugate")},
    "reshape": Rule(_reshape_cheaply, reshape),
    "view": Rule(_view_as_type, view),
}
ATTRIBUTES = {
    "T": attribute("T", transpose),
    "imag": attribute("imag", imag),
    "mT": attribute("mT", partial(swapaxes, axis1=-2, axis2=-1)),
    "real": attribute("real", real),
}
