"""Operations that are spelled with others, and so fuse like them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from fuser.errors import DefinitionError
from fuser.ir import Fusion, TensorView, is_cast, producers
from fuser.ops import boundary
from fuser.ops.extents import Size, as_index, axis_number, equal, less, product, tensor_operand
from fuser.ops.moving import gathers, resizes, views
from fuser.ops.moving.reshapes import reshape
from fuser.ops.pointwise.elementwise import cast, pointwise, tensor_cast, tensor_op, where
from fuser.ops.pointwise.promotion import Operand, as_scalar
from fuser.ops.reducing.reductions import reduction, var_mean
from fuser.symbolic import ZERO, DataType, Node, const


def tensor_sizes(fusion: Fusion, arg: TensorView) -> tuple[Node, ...]:
    return tensor_operand("tensor_sizes", arg).shape


def at(fusion: Fusion, arg: Sequence[Size], index: int) -> Node:
    """One entry of a shape."""
    if not isinstance(arg, Sequence):
        raise TypeError(f"at takes a shape or a vector, not {type(arg).__name__}")
    return as_scalar("at", arg[axis_number("at", index, len(arg))])


def triu(fusion: Fusion, arg: TensorView, diagonal: Size = 0) -> TensorView:
    """Each matrix of `arg`, with zeros below the diagonal that starts in column `diagonal`."""
    if tensor_operand("triu", arg).ndim < 2:
        raise DefinitionError(f"triu: {arg.name} has {arg.ndim} axes, but a matrix needs two")
    rows = views.broadcast(fusion, gathers.iota(fusion, arg.shape[-2]), [False, True])
    distance = tensor_op("sub", fusion, gathers.iota(fusion, arg.shape[-1]), rows)
    kept = tensor_op("ge", fusion, distance, _integer("triu", "the diagonal", diagonal))
    return tensor_operand("triu", where(fusion, kept, arg, const(0, arg.dtype)))


def select(fusion: Fusion, arg: TensorView, index: Size, dim: int) -> TensorView:
    """The slice of `arg` at `index` along `dim`, without that axis."""
    axis = axis_number("select", dim, tensor_operand("select", arg).ndim)
    place = _integer("select", "the index", index)
    if not (place.is_const or place.dtype is DataType.Index):
        # A slice would be compiled anew for each value of the input.
        taken = gathers.index_select(fusion, arg, views.full(fusion, [], place, place.dtype), axis)
        return views.squeeze(fusion, taken, [axis])
    place = as_index(fusion, place)
    if less(fusion, place, ZERO) or less(fusion, place, arg.shape[axis]) is False:
        raise DefinitionError(
            f"select: the index {place} is out of range for axis {axis} of {arg.name}, which has "
            f"size {arg.shape[axis]}: indices start at 0 and do not wrap"
        )
    starts, ends = [ZERO] * arg.ndim, list(arg.shape)
    starts[axis], ends[axis] = place, place + 1
    return views.squeeze(fusion, resizes.slice(fusion, arg, starts, ends), [axis])


def embedding_fwd(
    fusion: Fusion,
    input: TensorView,
    weight: TensorView,
    padding_idx: Operand | None = None,
    max_norm: Operand | None = None,
    norm_type: Operand | None = None,
    scale_grad_by_freq: Operand | None = None,
    sparse: Operand | None = None,
) -> TensorView:
    """The rows of `weight` that `input` lists. The other options concern only gradients.

    A row whose norm is over `max_norm` is scaled down in the result, and `weight` is unchanged.
    """
    name = "embedding_fwd"
    if tensor_operand(name, weight).ndim != 2:
        raise DefinitionError(f"{name}: the weights {weight.name} must have two axes")
    listed = reshape(fusion, input, [product(tensor_operand(name, input).shape)])
    rows = gathers.index_select(fusion, weight, listed, 0)
    if max_norm is not None:
        order = as_scalar(name, 2.0 if norm_type is None else norm_type)
        rows = _limit_norms(fusion, rows, as_scalar(name, max_norm), order)
    return reshape(fusion, rows, [*input.shape, weight.shape[1]])


def _limit_norms(fusion: Fusion, rows: TensorView, limit: Node, order: Node) -> TensorView:
    if not rows.dtype.is_float:
        raise DefinitionError(f"embedding_fwd: max_norm needs float weights, not {rows.dtype.name}")
    wide = _widened(fusion, rows)
    sizes = tensor_op("abs", fusion, wide)
    total = reduction("sum", fusion, tensor_op("pow", fusion, sizes, order), 1, keepdim=True)
    norms = where(
        fusion,
        pointwise("eq", fusion, order, math.inf),
        reduction("max", fusion, sizes, 1, keepdim=True),
        tensor_op("pow", fusion, total, pointwise("reciprocal", fusion, order)),
    )
    shrink = tensor_op("truediv", fusion, limit, tensor_op("add", fusion, norms, 1e-7))
    scale = where(fusion, tensor_op("gt", fusion, norms, limit), shrink, 1.0)
    return tensor_cast(fusion, tensor_op("mul", fusion, wide, scale), rows.dtype)


def batch_norm(
    fusion: Fusion,
    arg: TensorView,
    weight: TensorView | None,
    bias: TensorView | None,
    running_mean: TensorView | None,
    running_var: TensorView | None,
    momentum: Operand,
    eps: Operand,
    training: bool,
    channels_last: bool = False,
) -> tuple[TensorView, TensorView, TensorView]:
    """`arg` normalised by channel, with the mean and the inverse deviation that were used.

    Training uses the batch's statistics, and updates the running ones in place.
    """
    name = "batch_norm"
    channel = axis_number(name, -1 if channels_last else 1, tensor_operand(name, arg).ndim)
    if (running_mean is None) != (running_var is None):
        raise DefinitionError(f"{name}: give both running_mean and running_var, or neither")
    for tv in filter(None, (weight, bias, running_mean, running_var)):
        if tensor_operand(name, tv).ndim != 1 or (
            equal(fusion, tv.shape[0], arg.shape[channel]) is False
        ):
            raise DefinitionError(
                f"{name}: {tv.name} has shape {list(tv.shape)}, but needs one entry for each of "
                f"the {arg.shape[channel]} channels of {arg.name}"
            )
    add, sub, mul = (partial(tensor_op, op, fusion) for op in ("add", "sub", "mul"))
    is_pooled = [axis != channel for axis in range(arg.ndim)]
    spread = partial(views.broadcast, fusion, is_broadcast_dim=is_pooled)

    arg = _widened(fusion, arg)
    if running_mean and running_var and not training:
        variance, mean = _widened(fusion, running_var), _widened(fusion, running_mean)
    else:
        pooled = [axis for axis, flag in enumerate(is_pooled) if flag]
        variance, mean = var_mean(fusion, arg, pooled, correction=0)
        if running_mean and running_var:
            count = product(arg.shape[axis] for axis in pooled)
            ratio = pointwise("truediv", fusion, *(_real(fusion, x) for x in (count, count - 1)))
            _update(fusion, running_mean, mean, momentum)
            _update(fusion, running_var, mul(variance, ratio), momentum)
    inverse = tensor_op("rsqrt", fusion, add(variance, as_scalar(name, eps)))
    result = mul(sub(arg, spread(mean)), spread(inverse))
    if weight:
        result = mul(result, spread(weight))
    return add(result, spread(bias)) if bias else result, mean, inverse


def _update(fusion: Fusion, running: TensorView, batch: TensorView, momentum: Operand) -> None:
    """Move `running`, which is an input or a cast of one, towards `batch`."""
    moved = tensor_op("lerp", fusion, running, batch, as_scalar("batch_norm", momentum))
    if is_cast(running):
        (running,) = producers(running)
    boundary.output(fusion, tensor_cast(fusion, moved, running.dtype), alias_input=running)


def _real(fusion: Fusion, count: Node) -> Operand:
    return cast(fusion, count, DataType.Double)


def _widened(fusion: Fusion, arg: TensorView) -> TensorView:
    return arg if arg.dtype is DataType.Double else tensor_cast(fusion, arg, DataType.Float)


def _integer(name: str, what: str, value: Size) -> Node:
    scalar = as_scalar(name, value)
    if not scalar.dtype.is_integer:
        raise DefinitionError(f"{name}: {what} is {scalar.dtype.name}, but must be an integer")
    return scalar
