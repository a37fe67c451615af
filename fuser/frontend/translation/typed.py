"""Tensors as PyTorch types them.

Within one of PyTorch's functions, a half-typed value is held in Float, and only the result is
rounded. A tensor therefore has two types: the one it shows, and its IR's.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fuser import ops
from fuser.errors import DefinitionError, InputError
from fuser.frontend.translation.pointwise import casts
from fuser.ir import Fusion, TensorView, Value
from fuser.ops.moving.strides import View
from fuser.ops.pointwise.elementwise import ROUNDING, emit
from fuser.ops.pointwise.promotion import as_scalar, priority, promote
from fuser.symbolic import (
    ONE,
    TENSOR_TYPES,
    DataType,
    Node,
    Number,
    Op,
    bitcast,
    const,
    simplify,
    substitute,
    walk,
)

_BY_NAME = {x.numpy.name: x for x in TENSOR_TYPES}

# PyTorch's default dtype: what integers and Python floats become where no tensor gives a width.
DEFAULT_FLOAT = ContextVar("default float", default=DataType.Float)


@dataclass(frozen=True)
class Typed:
    tv: TensorView
    dtype: DataType  # `tv.dtype`, or a narrower float where that is Float
    layout: View | None = field(default=None, compare=False, kw_only=True)  # see `layouts`

    def moved(self, tv: TensorView) -> Typed:
        """`tv`, showing the same type as this tensor."""
        return Typed(tv, self.dtype)

    def __index__(self) -> NoReturn:
        raise DefinitionError(
            f"{self.tv.name} has no value while the function is traced, so it cannot be a size, an "
            "axis or a slice's bound: pass a number, or index by a tensor, as in x[i + arange(n)]"
        )


class Selected(NamedTuple):
    values: Typed
    indices: Typed


class UntranslatedError(DefinitionError):
    """An option that a function here lacks. PyTorch's own function may still break down."""


Scalar = Node | Number
Operand = Typed | Scalar


def as_dtype(dtype: Any) -> DataType:
    """The DataType for one of fuser's, PyTorch's or NumPy's."""
    if isinstance(dtype, DataType):
        return dtype
    is_torch = type(dtype).__module__ == "torch"
    name = str(dtype).removeprefix("torch.") if is_torch else np.dtype(dtype).name
    if name not in _BY_NAME:
        raise DefinitionError(f"{name} is not a supported type: use one of {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def as_operand(operand: object) -> Typed | Node:
    if isinstance(operand, Typed):
        return operand
    if hasattr(operand, "shape") and not isinstance(operand, np.generic):
        raise TypeError(
            "an array was used that is not an argument of the function: pass it in, or make it "
            "inside with arange, full or their like"
        )
    return as_scalar("an operation", operand)


def tensor(operand: object) -> Typed:
    found = as_operand(operand)
    if not isinstance(found, Typed):
        raise TypeError(f"expected a tensor, not the number {found}")
    return found


def result_type(operands: Iterable[Typed | Node]) -> DataType:
    """As nvFuser promotes, except that a Python float has the default type.

    A complex type has the width that its parts would be promoted to.
    """
    given = list(operands)
    part = promote(
        (x.dtype.part, priority(x.tv))
        if isinstance(x, Typed)
        else (DEFAULT_FLOAT.get() if x.dtype.part.is_float else x.dtype, priority(x))
        for x in given
    )
    if not any(x.dtype.is_complex for x in given):
        return part
    if part is DataType.Half:
        raise DefinitionError("the result would be complex32, which fuser lacks: call .float()")
    return part.as_complex


def converted(fusion: Fusion, operand: Typed | Node, dtype: DataType) -> Value:
    """`operand` in `dtype`, except that a half-typed intermediate is not rounded yet."""
    if isinstance(operand, Node):
        return casts.cast(fusion, operand, dtype)
    return operand.tv if operand.dtype is dtype else casts.cast(fusion, operand.tv, dtype)


def fitting(fusion: Fusion, name: str, value: Any, dtype: DataType) -> Any:
    """`value`, unless it is a number that `dtype` cannot hold."""
    if value is None or isinstance(value, Typed):
        return value
    scalar = as_scalar(name, value)
    if not holds(fusion, casts.is_in_range(scalar, dtype)):
        raise InputError(
            f"{name}: {example(fusion, scalar)} cannot be converted to {dtype.name} without "
            "overflow; give a value within its range, or cast the tensor to a wider type"
        )
    return value


def filled_with(fusion: Fusion, name: str, value: Any, result: Typed) -> Typed:
    """`result`, which PyTorch makes by filling it with `value`, unless that does not fit."""
    # A CPU has a shortcut for one element, which lets a narrow float overflow.
    if casts.ON_GPU.get() or not (
        result.dtype.is_reduced and all(x is ONE for x in result.tv.shape)
    ):
        fitting(fusion, name, value, result.dtype)
    return result


def rounded(fusion: Fusion, operand: Typed) -> Typed:
    """`operand` with the values of the type that it shows, unless the compiler may skip that."""
    if operand.tv.dtype is operand.dtype:
        return operand
    return operand.moved(emit(fusion, ROUNDING, Op.CAST, operand.dtype, [operand.tv]))


def held(fusion: Fusion, operand: Typed) -> TensorView:
    """`operand` in the type that its arithmetic is done in."""
    return stored(fusion, operand, DataType.Float) if operand.dtype.is_reduced else operand.tv


def alike(fusion: Fusion, operands: Iterable[Typed | Node], dtype: DataType) -> list[Any]:
    """`operands` as values of `dtype`, all held in one type."""
    values = [converted(fusion, x, dtype) for x in operands]
    common = dtype if all(x.dtype is dtype for x in values) else DataType.Float
    return [ops.cast(fusion, x, common) for x in values]


def example(fusion: Fusion, scalar: Node) -> Number:
    """The value of `scalar` in this call, which the program will then insist on."""
    known = substitute(scalar, fusion.sizes.examples)
    # The simplifier leaves powers alone, so a guard cannot compute one: it fixes their inputs.
    for part in [scalar] if known.is_const else sorted(scalar.free, key=repr):
        # Floats are guarded by their bits, since nan != nan and 0.0 == -0.0.
        fusion.sizes.specialize(bitcast(part, DataType.Int) if part.dtype.is_float else part)
    folded: dict[Node, Node] = {}
    for node in walk([known]):
        operands = [folded[x] for x in node.operands]
        if node.op is Op.POW:
            folded[node] = const(math.pow(*(x.arg for x in operands)), node.dtype)
        else:
            folded[node] = simplify(node.with_operands(operands)) if operands else node
    value: Number = folded[known].arg
    return value


def holds(fusion: Fusion, condition: Node) -> bool:
    """Whether `condition` is true in this call, and so in all that the program will serve."""
    answer = fusion.sizes.decide(condition)
    return bool(example(fusion, condition) if answer is None else answer)


def stored(fusion: Fusion, tensor: Typed, dtype: DataType | None = None) -> TensorView:
    """`tensor` really rounded to `dtype`, by default the type that it shows."""
    tv = ops.cast(fusion, tensor.tv, dtype or tensor.dtype)
    assert isinstance(tv, TensorView)
    return tv
