"""PyTorch's reductions, and the normalisations that are made of them.

Where PyTorch differs from nvFuser: an empty list of axes means all of them, the extreme of no
values is an error, and a half-typed function computes in Float throughout.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.translation.moving.movement import expand_as, flatten, integer, listed, reshape
from fuser.frontend.translation.pointwise import arithmetic
from fuser.frontend.translation.pointwise.arithmetic import pointwise, to
from fuser.frontend.translation.pointwise.casts import ON_GPU
from fuser.frontend.translation.pointwise.creation import full_like, positions
from fuser.frontend.translation.rules import check_one_type
from fuser.frontend.translation.typed import (
    DEFAULT_FLOAT,
    Scalar,
    Selected,
    Typed,
    as_dtype,
    example,
    held,
    rounded,
)
from fuser.ir import Fusion
from fuser.ops.extents import Size, as_index, axis_numbers, product, same_shape
from fuser.ops.pointwise.elementwise import tensor_cast
from fuser.ops.pointwise.promotion import wider
from fuser.ops.reducing.reductions import variance_and_mean
from fuser.symbolic import ZERO, DataType, Node

Dims = Size | Sequence[Size] | None


def _axes(fusion: Fusion, name: str, input: Typed, dim: Dims) -> tuple[int, ...]:
    rank = max(input.tv.ndim, 1)  # a zero-dim tensor answers to axis 0
    given = () if dim is None else listed((dim,))
    return axis_numbers(name, [integer(fusion, x) for x in given] or range(rank), rank)


def _count(fusion: Fusion, name: str, input: Typed, dim: Dims) -> Node:
    axes = _axes(fusion, name, input, dim)
    return product(size for axis, size in enumerate(input.tv.shape) if axis in axes)


def _real(fusion: Fusion, name: str, input: Typed, dtype: Any = None) -> Typed:
    """`input` cast to `dtype` if that is given, checked to be a float, and ready to compute."""
    if dtype is not None:
        input = to(fusion, input, dtype)
    if not input.dtype.part.is_float:
        raise DefinitionError(f"{name} takes floats, not {input.dtype.name}: cast the tensor first")
    return input.moved(held(fusion, input))


def _accumulate(
    name: str,
    fusion: Fusion,
    input: Typed,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Typed:
    if dtype is not None or not input.dtype.part.is_float:
        input = to(fusion, input, DataType.Int if dtype is None else dtype)
    wide, axes = held(fusion, input), _axes(fusion, name, input, dim)
    return input.moved(ops.OPERATIONS[name](fusion, wide, axes, keepdim, wide.dtype))


def prod(
    fusion: Fusion, input: Typed, dim: Size | None = None, keepdim: bool = False, dtype: Any = None
) -> Typed:
    return _accumulate("prod", fusion, input, dim, keepdim, dtype)


def _extreme(
    name: str, fusion: Fusion, input: Typed, dim: Dims = None, keepdim: bool = False
) -> Typed:
    if _count(fusion, name, input, dim) is ZERO:
        raise DefinitionError(
            f"{name}: a reduced axis of shape {list(input.tv.shape)} is empty, so there is no "
            "value to choose; test the size first"
        )
    return _fold(name, fusion, input, dim, keepdim)


def _fold(name: str, fusion: Fusion, input: Typed, dim: Dims, keepdim: bool) -> Typed:
    axes = _axes(fusion, name, input, dim)
    return input.moved(ops.OPERATIONS[name](fusion, input.tv, axes, keepdim))


def _min_or_max(
    name: str,
    fusion: Fusion,
    input: Typed,
    dim: Size | Typed | None = None,
    keepdim: bool = False,
    other: Typed | None = None,
) -> Typed | Selected:
    if isinstance(dim, Typed):
        other, dim = dim, None
    if other is not None:
        return pointwise(f"{name}imum", fusion, input, other)
    values = _extreme(name, fusion, input, dim, keepdim)
    return values if dim is None else Selected(values, _place(name, fusion, input, dim, keepdim))


def _place(
    name: str, fusion: Fusion, input: Typed, dim: Size | None = None, keepdim: bool = False
) -> Typed:
    """Where the extreme first occurs. A NaN is more extreme than any number."""
    if dim is None or not input.tv.ndim:
        place = _place(name, fusion, flatten(fusion, input), 0 if dim is None else dim)
        return reshape(fusion, place, [1] * input.tv.ndim if keepdim else [])
    (axis,) = _axes(fusion, name, input, dim)
    hit = pointwise("eq", fusion, input, _extreme(name, fusion, input, axis, keepdim=True))
    hit = pointwise("bitwise_or", fusion, hit, pointwise("isnan", fusion, input))
    places, size = positions(fusion, input.tv.shape, axis), input.tv.shape[axis]
    if fusion.sizes.decide(size < 2**31):  # as many lanes as a Float has, and one GPU register
        places = to(fusion, places, DataType.Int32)
    first = _fold("min", fusion, arithmetic.where(fusion, hit, places, size - 1), axis, keepdim)
    return to(fusion, first, DataType.Int)


def vector_norm(
    fusion: Fusion,
    x: Typed,
    ord: Any = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Typed:
    order = example(fusion, ord) if isinstance(ord, Node) else ord
    if isinstance(order, str):
        raise DefinitionError(f"norm: the order {order!r} is not supported; give a number")
    if dtype is not None and wider(as_dtype(dtype), x.dtype) is not as_dtype(dtype):
        raise DefinitionError(
            f"norm: dtype cannot hold every {x.dtype.name}; cast the tensor first"
        )
    if order < 0 and _count(fusion, "norm", x, dim) is ZERO:
        raise DefinitionError(
            f"norm: an empty axis has no norm of order {order}; test the size first"
        )
    x = _real(fusion, "norm", x, dtype)
    sizes = x if order == 2 else pointwise("abs", fusion, x)
    if math.isinf(order):
        return _extreme("max" if order > 0 else "min", fusion, sizes, dim, keepdim)
    if order == 0:
        return to(fusion, count_nonzero(fusion, sizes, dim, keepdim=keepdim), x.dtype)
    if order == 1:
        return _fold("sum", fusion, sizes, dim, keepdim)
    total = _fold("sum", fusion, arithmetic.power(fusion, sizes, order), dim, keepdim)
    return arithmetic.power(fusion, total, 1 / order)


def norm(
    fusion: Fusion,
    input: Typed,
    p: Any = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Typed:
    if _is_frobenius(p) and isinstance(dim, Sequence) and len(dim) > 2:
        raise DefinitionError('norm: "fro" is for at most two axes; give p=2')
    return vector_norm(
        fusion, input, 2 if p is None or _is_frobenius(p) else p, dim, keepdim, dtype
    )


def _is_frobenius(order: Any) -> bool:
    return isinstance(order, str) and order == "fro"


def linalg_norm(
    fusion: Fusion,
    input: Typed,
    ord: Any = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Typed:
    """The order says how many axes it is for: a number one, and "fro" two."""
    count = input.tv.ndim if dim is None else len(listed((dim,)))
    allowed = (1, 2) if ord is None else (2,) if _is_frobenius(ord) else (1,)
    if count not in allowed and not (ord is None and dim is None):
        raise DefinitionError(
            f"linalg.norm: order {ord!r} over {count} axes is not supported, and of the matrix "
            'norms only "fro" is; use vector_norm'
        )
    return norm(fusion, input, ord, dim, keepdim, dtype=dtype)


def normalize(fusion: Fusion, input: Typed, p: Any = 2, dim: Dims = 1, eps: Any = 1e-12) -> Typed:
    length = rounded(fusion, vector_norm(fusion, input, p, dim, keepdim=True))
    return pointwise(
        "truediv", fusion, input, rounded(fusion, arithmetic.clamp(fusion, length, eps))
    )


def cosine_similarity(
    fusion: Fusion, x1: Typed, x2: Typed, dim: Size = 1, eps: Any = 1e-8
) -> Typed:
    both = pointwise("add", fusion, x1, x2)
    reals = (x if x.dtype.is_float else to(fusion, x, both.dtype) for x in (x1, x2))
    operands = (expand_as(fusion, x, both) for x in reals)
    units = (rounded(fusion, normalize(fusion, x, 2, dim, eps)) for x in operands)
    products = rounded(fusion, pointwise("mul", fusion, *units))
    return _accumulate("sum", fusion, products, dim)


def count_nonzero(
    fusion: Fusion, input: Typed, dim: Dims = None, *, keepdim: bool = False
) -> Typed:
    return _accumulate("sum", fusion, to(fusion, input, DataType.Bool), dim, keepdim)


def _quantifier(
    name: str, fusion: Fusion, input: Typed, dim: Dims = None, keepdim: bool = False
) -> Typed:
    truth = to(fusion, input, DataType.Bool)
    if not isinstance(dim, Sequence) or dim:  # here alone, an empty list means no axis
        truth = _fold(name, fusion, truth, dim, keepdim)
    return to(fusion, truth, input.dtype) if input.dtype is DataType.UInt8 else truth


def mean(
    fusion: Fusion, input: Typed, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Typed:
    total = _accumulate("sum", fusion, _real(fusion, "mean", input, dtype), dim, keepdim)
    return pointwise("truediv", fusion, total, _count(fusion, "mean", input, dim))


def _spread(
    name: str,
    fusion: Fusion,
    input: Typed,
    dim: Dims | bool = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: Scalar | None = None,
) -> Any:
    """`var` or `std`, or with a name that ends in "_mean" a pair of that and the mean."""
    if isinstance(dim, bool):  # the overload that takes only `unbiased`
        return _spread(name, fusion, input, None, dim)
    wide, axes = _real(fusion, "var", input).tv, _axes(fusion, "var", input, dim)
    if unbiased is not None and correction is not None:
        raise TypeError("give unbiased or correction, not both")
    lost = int(unbiased is None or unbiased) if correction is None else correction
    if isinstance(lost, Node):
        lost = example(fusion, lost)
    found = variance_and_mean(fusion, name, wide, axes, lost, keepdim, name.startswith("std"))
    return tuple(map(input.moved, found)) if name.endswith("_mean") else input.moved(found[0])


def _shifted(fusion: Fusion, name: str, input: Typed, dim: Size, dtype: Any) -> Typed:
    """`input` less its maximum along `dim`, so that no exponential overflows."""
    input = _real(fusion, name, input, dtype)
    return pointwise("sub", fusion, input, _fold("max", fusion, input, dim, keepdim=True))


def softmax(
    fusion: Fusion, input: Typed, dim: Size | None, dtype: Any = None, *, _stacklevel: int = 0
) -> Typed:
    weights = pointwise("exp", fusion, _shifted(fusion, "softmax", input, _one(dim), dtype))
    return pointwise("truediv", fusion, weights, _fold("sum", fusion, weights, dim, keepdim=True))


def log_softmax(
    fusion: Fusion, input: Typed, dim: Size | None, dtype: Any = None, *, _stacklevel: int = 0
) -> Typed:
    shifted = _shifted(fusion, "log_softmax", input, _one(dim), dtype)
    return pointwise("sub", fusion, shifted, _log_total(fusion, shifted, dim, keepdim=True))


def _one(dim: Size | None) -> Size:
    if dim is None:
        raise DefinitionError(f"a softmax runs along one axis, but dim is {dim}: name the axis")
    return dim


def _log_total(fusion: Fusion, input: Typed, dim: Dims, keepdim: bool) -> Typed:
    total = _fold("sum", fusion, pointwise("exp", fusion, input), dim, keepdim)
    return pointwise("log", fusion, total)


def logsumexp(
    fusion: Fusion, input: Typed, dim: Size | Sequence[Size], keepdim: bool = False
) -> Typed:
    input = _real(fusion, "logsumexp", input, None if input.dtype.is_float else DEFAULT_FLOAT.get())
    peak = _fold("max", fusion, input, dim, keepdim=True)
    rest = _log_total(fusion, pointwise("sub", fusion, input, peak), dim, keepdim=True)
    # Taking off an infinite maximum has given NaN, where the answer is that infinity.
    is_infinite = pointwise("isinf", fusion, peak)
    result = arithmetic.where(fusion, is_infinite, peak, pointwise("add", fusion, rest, peak))
    if keepdim or not input.tv.ndim:
        return result
    return result.moved(ops.squeeze(fusion, result.tv, _axes(fusion, "logsumexp", input, dim)))


def _normalised_axes(
    fusion: Fusion, name: str, input: Typed, shape: Sequence[Size], *parameters: Typed | None
) -> range:
    """The last axes of `input`, which like each parameter must have `shape`."""
    wanted = [as_index(fusion, size) for size in shape]
    found = [input.tv.shape[-len(wanted) :], *(x.tv.shape for x in parameters if x)]
    for sizes in found:
        if not (wanted and same_shape(fusion, sizes, wanted)):
            raise DefinitionError(
                f"{name}: normalized_shape is {wanted}, but must equal the input's last sizes and "
                f"each parameter's shape, and one of those is {list(sizes)}"
            )
    return range(-len(wanted), 0)


def _scaled(
    fusion: Fusion, input: Typed, scale: Typed, weight: Typed | None, bias: Typed | None
) -> Typed:
    """input * scale * weight + bias, shown in the type of `input`."""
    result = pointwise("mul", fusion, input, scale)
    for name, parameter in (("mul", weight), ("add", bias)):
        if parameter:
            # In the type that the values are held in, so that neither is rounded to the other.
            result = result.moved(ops.OPERATIONS[name](fusion, result.tv, parameter.tv))
    return result.moved(tensor_cast(fusion, result.tv, scale.tv.dtype))


def layer_norm(
    fusion: Fusion,
    input: Typed,
    normalized_shape: Sequence[Size],
    weight: Typed | None = None,
    bias: Typed | None = None,
    eps: Any = 1e-5,
) -> Typed:
    return native_layer_norm(fusion, input, normalized_shape, weight, bias, eps)[0]


def native_layer_norm(
    fusion: Fusion,
    input: Typed,
    normalized_shape: Sequence[Size],
    weight: Typed | None,
    bias: Typed | None,
    eps: Any,
) -> tuple[Typed, Typed, Typed]:
    """The result, the mean and the inverse deviation."""
    axes = _normalised_axes(fusion, "layer_norm", input, normalized_shape, weight, bias)
    parameters = {"weight": weight, "bias": bias}
    is_mixed = input.dtype.is_reduced and (weight or bias or input).dtype is DataType.Float
    check_one_type("layer_norm", parameters if is_mixed else {"input": input, **parameters})
    input = _real(fusion, "layer_norm", input)
    variance, average = _spread("var_mean", fusion, input, axes, keepdim=True, correction=0)
    if ZERO in input.tv.shape:  # here alone, the mean of nothing is 0
        average = full_like(fusion, average, 0)
    scale = pointwise("rsqrt", fusion, pointwise("add", fusion, variance, eps))
    centred = pointwise("sub", fusion, input, average)
    statistics = average.tv.dtype if is_mixed or ON_GPU.get() else input.dtype
    result = _scaled(fusion, centred, scale, weight, bias)
    return result, Typed(average.tv, statistics), Typed(scale.tv, statistics)


def rms_norm(
    fusion: Fusion,
    input: Typed,
    normalized_shape: Sequence[Size],
    weight: Typed | None = None,
    eps: Any = None,
) -> Typed:
    axes = _normalised_axes(fusion, "rms_norm", input, normalized_shape, weight)
    input = _real(fusion, "rms_norm", input)
    if eps is None:
        eps = float(np.finfo(input.tv.dtype.numpy).eps)
    power = mean(fusion, arithmetic.square(fusion, input), axes, keepdim=True)
    scale = pointwise("rsqrt", fusion, pointwise("add", fusion, power, eps))
    return _scaled(fusion, input, scale, weight, None)


_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    cosine_similarity, count_nonzero, layer_norm, linalg_norm, log_softmax, logsumexp, mean,
    native_layer_norm, norm, normalize, prod, rms_norm, softmax,
)  # fmt: skip

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _FUNCTIONS},
    **{name: partial(_spread, name) for name in ("std", "std_mean", "var", "var_mean")},
    "all": partial(_quantifier, "min"),
    "amax": partial(_extreme, "max"),
    "amin": partial(_extreme, "min"),
    "any": partial(_quantifier, "max"),
    "argmax": partial(_place, "max"),
    "argmin": partial(_place, "min"),
    "linalg_vector_norm": vector_norm,
    "max": partial(_min_or_max, "max"),
    "min": partial(_min_or_max, "min"),
    "sum": partial(_accumulate, "sum"),
}
