"""PyTorch's pointwise operations: its promotion, true division and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.translation.typed import (
    Operand,
    Typed,
    alike,
    as_dtype,
    as_operand,
    converted,
    result_type,
    stored,
)
from fuser.ir import Fusion, TensorView, Value
from fuser.ops.formulas import ROWS, TypeRule
from fuser.symbolic import DataType, Node


def pointwise(name: str, fusion: Fusion, *arguments: Operand) -> Typed:
    """The operation of `fuser.ops` called `name`, under PyTorch's promotion."""
    operands = [as_operand(x) for x in arguments]
    rule, dtype = ROWS[name].rule, result_type(operands)
    if dtype is DataType.Bool and name in ("neg", "sub"):
        raise DefinitionError(f"{name} does not take Bool tensors: use ~ or ^")
    if rule in (TypeRule.REAL, TypeRule.KEEP_REAL) and not dtype.is_float:
        dtype = DataType.Float
    working = DataType.Float if dtype.is_half else dtype

    def prepared(operand: Typed | Node) -> Value:
        # A scalar meets a half tensor at full precision, unless the two are compared.
        if isinstance(operand, Node) and rule is not TypeRule.PREDICATE:
            return ops.cast(fusion, operand, working)
        return ops.cast(fusion, converted(fusion, operand, dtype), working)

    values = {x: prepared(x) for x in dict.fromkeys(operands)}
    result = ops.OPERATIONS[name](fusion, *(values[x] for x in operands))
    return _typed(fusion, result, DataType.Bool if result.dtype is DataType.Bool else dtype)


def _typed(fusion: Fusion, value: Value, dtype: DataType) -> Typed:
    tv = value if isinstance(value, TensorView) else ops.full(fusion, [], value, value.dtype)
    return Typed(tv, dtype)


def to(fusion: Fusion, input: Typed, dtype: Any) -> Typed:
    """An explicit cast, to a type or to that of another tensor. It really rounds."""
    wanted = dtype.dtype if isinstance(dtype, Typed) else as_dtype(dtype)
    return Typed(stored(fusion, input, wanted), wanted)


def div(fusion: Fusion, input: Operand, other: Operand, rounding_mode: str | None = None) -> Typed:
    match rounding_mode:
        case None:
            return pointwise("truediv", fusion, input, other)
        case "floor":
            return pointwise("floor_divide", fusion, input, other)
        case "trunc":
            return pointwise("trunc", fusion, pointwise("div", fusion, input, other))
    raise DefinitionError(f'div: rounding_mode is {rounding_mode!r}; use None, "floor" or "trunc"')


def where(fusion: Fusion, condition: Operand, input: Operand, other: Operand) -> Typed:
    test, *branches = (as_operand(x) for x in (condition, input, other))
    dtype = result_type(branches)
    mask = test.tv if isinstance(test, Typed) else test
    return _typed(fusion, ops.where(fusion, mask, *alike(fusion, branches, dtype)), dtype)


def masked_fill(fusion: Fusion, input: Typed, mask: Typed, value: Operand) -> Typed:
    fill = converted(fusion, as_operand(value), input.dtype)
    return _typed(fusion, ops.where(fusion, mask.tv, fill, input.tv), input.dtype)


def clamp(
    fusion: Fusion, input: Typed, min: Operand | None = None, max: Operand | None = None
) -> Typed:
    for name, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            input = pointwise(name, fusion, input, bound)
    return input


def square(fusion: Fusion, input: Typed) -> Typed:
    return pointwise("pow", fusion, input, 2)


def gelu(fusion: Fusion, input: Typed, approximate: str = "none") -> Typed:
    def op(name: str, *operands: Operand) -> Typed:
        return pointwise(name, fusion, *operands)

    if approximate == "none":
        step = op("erf", op("mul", input, math.sqrt(0.5)))
    elif approximate == "tanh":
        cubic = op("add", input, op("mul", op("pow", input, 3), 0.044715))
        step = op("tanh", op("mul", cubic, math.sqrt(2 / math.pi)))
    else:
        raise DefinitionError(f'gelu: approximate is {approximate!r}; use "none" or "tanh"')
    return op("mul", op("mul", input, 0.5), op("add", step, 1))


def _activation(name: str, fusion: Fusion, input: Typed, inplace: bool = False) -> Typed:
    if inplace:
        raise DefinitionError(f"{name}: nothing can be changed in place; use the result")
    return pointwise(name, fusion, input)


def full_like(fusion: Fusion, input: Typed, fill_value: Any, dtype: Any = None) -> Typed:
    wanted = input.dtype if dtype is None else as_dtype(dtype)
    return Typed(ops.full(fusion, input.tv.shape, fill_value, wanted), wanted)


_NOT_IN_PYTORCH = {"addcmul", "add_alpha", "sub_alpha", "logical_right_shift", "mod", "truediv"}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, name) for name in ROWS if name not in _NOT_IN_PYTORCH},
    "clamp": clamp,
    "div": div,
    "full_like": full_like,
    "gelu": gelu,
    "masked_fill": masked_fill,
    "ones_like": partial(full_like, fill_value=1),
    "relu": partial(_activation, "relu"),
    "silu": partial(_activation, "silu"),
    "square": square,
    "to": to,
    "where": where,
    "zeros_like": partial(full_like, fill_value=0),
}
