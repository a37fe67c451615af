"""What NumPy's rules take and give, and NumPy's casts.

A Python number is *weak* (NEP 50), and is a number or a bare Node. A NumPy scalar keeps its type:
it is an `np.generic`, a `Scalar` if it is known when the call starts, or else an `Array`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.translation.moving import movement
from fuser.frontend.translation.pointwise import casts, creation, float8
from fuser.frontend.translation.typed import (
    Typed,
    as_dtype,
    as_operand,
    example,
    holds,
    rounded,
    stored,
)
from fuser.ir import Fusion, Layout, TensorView, Value
from fuser.ops.pointwise.promotion import as_scalar
from fuser.symbolic import DataType, Node


class Untraced(DefinitionError):
    """An array of NumPy's own met a traced one, in a way that only a traced one could."""


@dataclass(frozen=True)
class Step:
    """How a view follows from the array that it was taken of."""

    read: Callable[[Typed], Typed]
    write: Callable[[Typed, Typed], Typed]  # that array's new value, from its old one and ours
    spelling: tuple[Any, ...]  # a function or the name of ndarray's method, and its arguments
    is_strided: bool = True  # whether the compiler returns it as a view of an input


@dataclass(frozen=True, kw_only=True)
class Array(Typed):
    strides: tuple[Node, ...]  # those that NumPy's would have, in elements
    steps: tuple[Step, ...] = ()  # from the array that owns the memory
    is_scalar: bool = False

    @staticmethod
    def dense(value: Typed, order: Sequence[int] | None = None) -> Array:
        """A new array, whose axes lie in `order`, outermost first."""
        layout = Layout.dense(value.tv.shape, range(value.tv.ndim) if order is None else order)
        return Array(value.tv, value.dtype, strides=layout.strides)


@dataclass(frozen=True)
class Scalar:
    node: Node  # of any type that holds the value
    dtype: np.dtype[Any]
    fusion: Fusion = field(repr=False)

    def known(self) -> Any:
        """The NumPy scalar of this call, which the program will then insist on."""
        return self.dtype.type(example(self.fusion, self.node))

    def __index__(self) -> int:
        return operator.index(self.known())


def plain(operand: Any) -> Any:
    """`operand` as PyTorch's rules take it, to which NumPy's scalars are just numbers."""
    if isinstance(operand, list | tuple):
        return [plain(x) for x in operand]
    if isinstance(operand, np.generic | np.ndarray):
        return operand.tolist()
    return operand.node if isinstance(operand, Scalar) else operand


def fixed(fusion: Fusion, number: Any) -> Any:
    """The Python number of this call, which the program will then insist on."""
    if isinstance(number, Typed):
        raise DefinitionError(
            f"{number.tv.name} has no value while the function is traced, and here the result's "
            "shape or type depends on it: pass a number"
        )
    number = plain(number)
    return example(fusion, number) if isinstance(number, Node) else number


def constant(fusion: Fusion, numbers: Any) -> Any:
    """`fixed`, for lists of any depth too."""
    if isinstance(numbers, Sequence):
        return [constant(fusion, x) for x in numbers]
    return fixed(fusion, numbers)


def cast(fusion: Fusion, value: Value, dtype: DataType) -> Any:
    """As `astype`: to an integer as in C, and to a narrow float in one rounding."""
    if dtype.is_integer:
        return casts.cast(fusion, value, dtype)
    if dtype in (DataType.Float8_e4m3fn, DataType.Float8_e8m0fnu) and value.dtype is not dtype:
        # ml_dtypes gives NaN for what these cannot hold, where a kernel's cast would saturate.
        if value.dtype is not DataType.Double:
            value = ops.cast(fusion, value, DataType.Float)
        if dtype is DataType.Float8_e4m3fn:
            is_lost = ops.gt(fusion, ops.abs(fusion, value), float8.LAST_IN_RANGE)
        else:
            is_lost = ops.le(fusion, value, 0.0)
        value = ops.where(fusion, is_lost, math.nan, value)
    return ops.cast(fusion, value, dtype)


def finished(fusion: Fusion, result: Value, dtype: DataType) -> Any:
    """An operation's result, which may have been computed in a wider type than `dtype`."""
    if not isinstance(result, TensorView):
        return cast(fusion, result, dtype)
    if dtype.is_half and result.dtype is DataType.Float:
        return rounded(fusion, Typed(result, dtype))
    return Typed(cast(fusion, result, dtype), dtype)


def fits(fusion: Fusion, number: Node | int | float, dtype: DataType) -> bool:
    """Whether the whole part of `number` is within the range of the integer type `dtype`."""
    low, high = int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)
    if not isinstance(number, Node):
        return low - 1 < number < high + 1
    if number.dtype.is_float:
        wide = ops.cast(fusion, number, DataType.Double)
        tests = [ops.gt(fusion, wide, float(low - 1)), ops.lt(fusion, wide, float(high + 1))]
    elif number.dtype is DataType.UInt64:
        tests = [ops.le(fusion, number, high)]
    else:
        wide = number if number.dtype is DataType.Index else ops.cast(fusion, number, DataType.Int)
        tests = [ops.ge(fusion, wide, low)] if low > -(2**63) else []
        tests += [ops.le(fusion, wide, high)] if dtype.bits < 64 else []
    return all(holds(fusion, test) for test in tests)


def converted(fusion: Fusion, operand: Any, dtype: DataType) -> Any:
    """The IR's value for anything like an array, in `dtype`."""
    if isinstance(operand, list | tuple | range):
        return _listed(fusion, operand, dtype).tv
    if isinstance(operand, np.ndarray):
        return cast(fusion, _embedded(fusion, operand), dtype)
    if isinstance(operand, Typed):
        return cast(fusion, stored(fusion, operand), dtype)
    number = plain(operand)
    if isinstance(number, Node) and dtype.is_integer and not fits(fusion, number, dtype):
        number = fixed(fusion, number)  # NumPy accepted this value, but might refuse the next
    if type(number) is int and not dtype.is_integer and not -(2**63) <= number < 2**63:
        number = float(number)
    value: Value = as_scalar("an operation", as_operand(number))
    if dtype.is_reduced and dtype is not DataType.Half:  # ml_dtypes rounds a number twice
        value = ops.cast(fusion, value, DataType.Float)
    return cast(fusion, value, dtype)


def tensor(fusion: Fusion, operand: Any, dtype: DataType) -> Typed:
    return as_tensor(fusion, converted(fusion, operand, dtype))


def as_tensor(fusion: Fusion, value: Value) -> Typed:
    tv = value if isinstance(value, TensorView) else ops.full(fusion, [], value, value.dtype)
    return Typed(tv, tv.dtype)


def _embedded(fusion: Fusion, array: np.ndarray[Any, Any]) -> TensorView:
    """An array that is no argument. Its elements become constants in the kernel."""
    dtype = as_dtype(array.dtype)
    if array.size <= 1:
        value = converted(fusion, array.flat[0] if array.size else 0, dtype)
        return ops.full(fusion, array.shape, value, dtype)
    if array.size > creation.MAX_LITERALS:
        raise Untraced(
            f"an array of shape {array.shape} is no argument of the function, and fuser.jit takes "
            f"constants of up to {creation.MAX_LITERALS} elements: pass it in"
        )
    return ops.reshape(fusion, _listed(fusion, list(array.flat), dtype).tv, array.shape)


def _listed(fusion: Fusion, entries: Sequence[Any], dtype: DataType) -> Typed:
    """Each entry becomes a constant in the kernel."""
    if len(entries) > creation.MAX_LITERALS:
        raise DefinitionError(
            f"a list of {len(entries)} values cannot become an array under fuser.jit, which takes "
            f"up to {creation.MAX_LITERALS}: make the array outside the function, and pass it in"
        )
    if not entries:
        return Typed(ops.full(fusion, [0], 0, dtype), dtype)
    return movement.stack(fusion, [tensor(fusion, x, dtype) for x in entries])
