"""Reductions, and the variance that is built from them.

Every `Reduce` made here folds axes that are neither empty nor of size 1, an expanded one at the
size that the user sees. It accumulates in at least 32 bits.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import partial

import numpy as np

from fuser.errors import DefinitionError
from fuser.ir import Fusion, IterDomain, IterType, Reduce, TensorView, define, producers
from fuser.ops.extents import axis_numbers, product, tensor_operand
from fuser.ops.moving import views
from fuser.ops.pointwise import elementwise
from fuser.ops.pointwise.complexes import refuse_complex
from fuser.ops.pointwise.elementwise import tensor_cast, tensor_op
from fuser.symbolic import ONE, ZERO, DataType, Node, Op, const
from fuser.symbolic.combiners import safe_scale

Dims = int | Sequence[int] | None  # None means every axis
Axes = tuple[int, ...]

FOLDS = {"sum": Op.ADD, "prod": Op.MUL, "min": Op.MIN, "max": Op.MAX}


def reduction(
    name: str,
    fusion: Fusion,
    arg: TensorView,
    dims: Dims | DataType = None,
    keepdim: bool = False,
    dtype: DataType = DataType.Null,
    *,
    dim: int | None = None,
) -> TensorView:
    """The reduction `name` of `FOLDS`. Sums and products of integers are Int by default."""
    if isinstance(dims, DataType):  # nvFuser's form for all axes
        return reduction(name, fusion, arg, None, keepdim, dims, dim=dim)
    if dims is not None and dim is not None:
        raise TypeError(f"{name} takes dims or dim, but was given both")
    axes = _axes(name, arg, dim if dims is None else dims)
    if name in ("min", "max"):
        if dtype is not DataType.Null:
            raise DefinitionError(f"{name} takes no dtype: cast {arg.name} first")
    elif dtype is not DataType.Null:
        arg = tensor_cast(fusion, arg, dtype)
    elif not arg.dtype.part.is_float and arg.dtype is not DataType.UInt64:
        arg = tensor_cast(fusion, arg, DataType.Int)
    return _kept(fusion, fold(fusion, name, arg, axes), axes if keepdim else ())


def var(
    fusion: Fusion, arg: TensorView, dims: Dims = None, correction: float = 1, keepdim: bool = False
) -> TensorView:
    return variance_and_mean(fusion, "var", arg, dims, correction, keepdim)[0]


def var_mean(
    fusion: Fusion, arg: TensorView, dims: Dims = None, correction: float = 1, keepdim: bool = False
) -> tuple[TensorView, TensorView]:
    if tensor_operand("var_mean", arg).dtype.is_reduced:
        raise DefinitionError(
            f"var_mean: {arg.name} is {arg.dtype.name}, which is too narrow; cast it to Float"
        )
    return variance_and_mean(fusion, "var_mean", arg, dims, correction, keepdim)


def welford(
    fusion: Fusion, arg: TensorView, dims: Dims = None
) -> tuple[TensorView, TensorView, TensorView]:
    """The mean, the sum of squared deviations from it, and the count."""
    axes = _axes("welford", arg, dims)
    mean, squares = _moments(fusion, arg, axes)
    squares = tensor_cast(fusion, squares, mean.dtype)
    return mean, squares, views.full(fusion, mean.shape, _count(arg, axes), DataType.Int)


def _axes(name: str, arg: TensorView, dims: Dims) -> Axes:
    rank = tensor_operand(name, arg).ndim
    if dims is None:
        return tuple(range(rank))
    listed = dims if isinstance(dims, Sequence) else [dims]
    if not listed:
        raise DefinitionError(f"{name}: dims is empty; name an axis, or omit dims to reduce all")
    # A zero-dim tensor answers to axis 0, and has nothing to fold.
    numbers = axis_numbers(name, listed, max(rank, 1))
    return tuple(sorted(numbers)) if rank else ()


def _count(arg: TensorView, axes: Axes) -> Node:
    return product(arg.shape[axis] for axis in axes)


def _kept(fusion: Fusion, folded: TensorView, axes: Axes) -> TensorView:
    """`folded`, with a broadcast in place of each of `axes`."""
    if not axes:
        return folded
    return views.broadcast(fusion, folded, [at in axes for at in range(folded.ndim + len(axes))])


def identity(op: Op, dtype: DataType) -> Node:
    if op in (Op.ADD, Op.MUL):
        return const(op is Op.MUL, dtype)
    if dtype is DataType.Float8_e8m0fnu:  # an infinity would become NaN
        return const(2.0**127 if op is Op.MIN else 2.0**-127, dtype)
    if dtype.is_float:
        return const(math.inf if op is Op.MIN else -math.inf, dtype)
    if dtype is DataType.Bool:
        return const(op is Op.MIN, dtype)
    limits = np.iinfo(dtype.numpy)
    return const(limits.max if op is Op.MIN else limits.min, dtype)


def fold(
    fusion: Fusion, name: str, arg: TensorView, axes: Axes, is_product: bool = False
) -> TensorView:
    """`arg` without `axes`, in its own type."""
    op, dtype, shape = FOLDS[name], arg.dtype, arg.shape
    if op is not Op.ADD:
        refuse_complex(name, [arg])
    if ZERO in shape:
        rest = [size for at, size in enumerate(shape) if at not in axes]
        return views.filled(fusion, "full", rest, identity(op, dtype))
    units = [at for at in axes if shape[at] is ONE]
    if len(units) == len(axes):
        if op is Op.ADD and dtype.part.is_float:  # a sum starts from 0.0, and so is never -0.0
            arg = tensor_cast(fusion, tensor_op("add", fusion, arg, 0), dtype)
        return views.squeeze(fusion, arg, units)
    folds = [at in axes for at in range(arg.ndim) if at not in units]
    if units:
        arg = views.squeeze(fusion, arg, units)
    arg = elementwise.widened(fusion, arg)
    root = [
        IterDomain(axis.size, IterType.reduction) if folded else axis.clone()
        for axis, folded in zip(arg.axes, folds)
    ]
    # Expanding comes afterwards, so that a result which goes through memory is stored once.
    kept = [axis.clone() for axis in root if not axis.is_reduction]
    root = [IterDomain.broadcast() if axis.is_broadcast else axis for axis in root]
    total = define(Reduce(name, fusion.tensor(arg.dtype, root), (arg,), op, is_product=is_product))
    if any(axis.expanded is not None for axis in kept):
        total = views.copy(fusion, "expand", total, kept)
    return tensor_cast(fusion, total, dtype)


def variance_and_mean(
    fusion: Fusion,
    name: str,
    arg: TensorView,
    dims: Dims,
    correction: float,
    keepdim: bool,
    take_root: bool = False,
) -> tuple[TensorView, TensorView]:
    """The root is taken in Double, as a variance may overflow where the deviation does not."""
    axes = _axes(name, arg, dims)
    if correction < 0:
        raise DefinitionError(f"{name}: the correction is {correction}, but must be at least 0")
    mean, squares = _moments(fusion, arg, axes)
    excess = elementwise.pointwise("sub", fusion, _count(arg, axes), correction)
    freedom = elementwise.pointwise("maximum", fusion, excess, 0)
    if mean.dtype is DataType.Double:
        variance = tensor_op("truediv", fusion, squares, freedom)
    else:  # the reciprocal's rounding is far below a Float's, and a Double is slow to divide
        variance = tensor_op(
            "mul", fusion, squares, elementwise.pointwise("truediv", fusion, 1.0, freedom)
        )
    if take_root:
        variance = tensor_op("sqrt", fusion, variance)
    variance = tensor_cast(fusion, variance, mean.dtype)
    kept = axes if keepdim else ()
    return _kept(fusion, variance, kept), _kept(fusion, mean, kept)


def _moments(fusion: Fusion, arg: TensorView, axes: Axes) -> tuple[TensorView, TensorView]:
    """The mean, in Float or Double, and the sum of squared deviations, in Double.

    This is the corrected two-pass algorithm (Chan, Golub and LeVeque, 1983): the deviations
    would sum to zero but for the mean's rounding error, so their sum corrects both results.
    """
    add, sub, mul, divide = (
        partial(tensor_op, x, fusion) for x in ("add", "sub", "mul", "truediv")
    )
    total = partial(fold, fusion, "sum", axes=axes)
    if arg.dtype is not DataType.Double:
        arg = tensor_cast(fusion, arg, DataType.Float)
    count = _count(arg, axes)
    scale = safe_scale(count)
    rough = divide(total(mul(arg, scale)), elementwise.pointwise("mul", fusion, count, scale))
    deviation = sub(arg, _kept(fusion, rough, axes))
    # A Float's square may overflow. And those of nearby Floats end in few patterns of bits, so
    # adding them rounds one way.
    wide = tensor_cast(fusion, deviation, DataType.Double)
    squares = total(square := mul(wide, wide))
    if isinstance(squares.definition, Reduce) and wide is not deviation:
        squares.definition.is_widened = producers(squares) == [square]
    if count is ZERO:
        return rough, squares
    drift = _finite(fusion, total(deviation))  # so that an overflow gives infinity, and not NaN
    error = divide(drift, count)
    surplus = mul(tensor_cast(fusion, error, DataType.Double), drift)
    surplus = tensor_op("minimum", fusion, surplus, sys.float_info.max)
    # The deviations were rounded too, so an error within a few of their ulps says nothing.
    noise = mul(squares, (16 * float(arg.dtype.finfo.eps)) ** 2)
    is_off = tensor_op("ge", fusion, surplus, _finite(fusion, noise))
    mean = tensor_operand("var", elementwise.where(fusion, is_off, add(rough, error), rough))
    return mean, tensor_op("maximum", fusion, sub(squares, surplus), 0)


def _finite(fusion: Fusion, x: TensorView) -> TensorView:
    """`x`, or 0 where it is not finite."""
    return tensor_operand("var", elementwise.where(fusion, tensor_op("isfinite", fusion, x), x, 0))
