"""Asking NumPy what a call gives, by making it on stand-ins for the operands.

The answer has the result's type and the order of its axes in memory, and tells a scalar from a
zero-dim array. If NumPy refuses the call, its error is ours.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

from fuser.errors import DefinitionError
from fuser.frontend.translation.numpy.operands import Array, Scalar
from fuser.frontend.translation.typed import example
from fuser.ir import Fusion
from fuser.symbolic import DataType, Node, substitute

_SMALL = 2  # the least size that is not special


class NumpyAxisError(AxisError, DefinitionError):
    """NumPy refuses an operation. This and those below are its errors, and FuserErrors too."""


class NumpyIndexError(IndexError, DefinitionError): ...


class NumpyOverflowError(OverflowError, DefinitionError): ...


class NumpyValueError(ValueError, DefinitionError): ...


_ERRORS: dict[type[Exception], type[Exception]] = {
    AxisError: NumpyAxisError,
    IndexError: NumpyIndexError,
    OverflowError: NumpyOverflowError,
    ValueError: NumpyValueError,
}


def rehearse(
    fusion: Fusion,
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    at_full_size: bool = False,
) -> Any:
    """`function` of stand-ins, which are small unless NumPy objects to that.

    So a call can pass that NumPy would refuse for its sizes, and a rule must check those.
    """
    limit = None if at_full_size else _SMALL
    operands = stand_in(fusion, args, limit)
    options = {name: stand_in(fusion, x, limit) for name, x in keywords.items()}
    try:
        with np.errstate(all="ignore"):
            return function(*operands, **options)
    except tuple(_ERRORS) as error:
        if at_full_size:
            kind = next(kind for kind in _ERRORS if isinstance(error, kind))
            raise _ERRORS[kind](f"{error}{_doubt([*args, *keywords.values()])}") from None
    return rehearse(fusion, function, args, keywords, at_full_size=True)


def _doubt(operands: Sequence[Any]) -> str:
    """NumPy may have objected only to the value of a stand-in that it took for an integer."""
    for x in operands:
        if isinstance(x, Array) and x.dtype.is_integer and not x.tv.ndim:
            return (
                f" ({x.tv.name} has no value while the function is traced, and counted as 0: if it "
                "is a size or an axis, pass a number)"
            )
        if isinstance(x, list | tuple) and (doubt := _doubt(x)):
            return doubt
    return ""


def stand_in(fusion: Fusion, operand: Any, limit: int | None = _SMALL) -> Any:
    """Numbers have this call's values, with no guard: a rule adds those that it needs."""
    match operand:
        case Array():
            return _array(fusion, operand, limit)
        case Scalar():
            return np.array(stand_in(fusion, operand.node)).astype(operand.dtype)[()]
        case Node():
            known = substitute(operand, fusion.sizes.examples)
            if known.is_const:
                return known.arg
            return 1.0 if operand.dtype.is_float else example(fusion, operand)
        case slice():
            bounds = operand.start, operand.stop, operand.step
            return slice(*(x if isinstance(x, Array) else stand_in(fusion, x) for x in bounds))
        case list() | tuple():
            items = [stand_in(fusion, x, limit) for x in operand]
            return items if isinstance(operand, list) else tuple(items)
    return operand


def _array(fusion: Fusion, array: Array, limit: int | None) -> Any:
    """Zeros, which are valid indices and take no memory until written. A small mask is true."""
    sizes = [fusion.sizes.estimate(x) for x in array.tv.shape]
    shape = [min(size, limit) for size in sizes] if limit else sizes
    steps = [abs(fusion.sizes.estimate(x)) for x in array.strides]
    order = sorted(range(len(shape)), key=lambda axis: -steps[axis])
    held = [shape[axis] if steps[axis] or 0 in shape else 1 for axis in order]
    make = np.ones if limit and array.dtype is DataType.Bool else np.zeros
    made = make(held, array.dtype.numpy).transpose([*map(order.index, range(len(order)))])
    if array.is_scalar:
        return made[()]
    return made if list(made.shape) == shape else np.broadcast_to(made, shape)


def memory_order(model: Any) -> list[int]:
    """The axes of NumPy's result, outermost first."""
    return sorted(range(model.ndim), key=lambda axis: -abs(model.strides[axis]))
