"""Operations that add, drop, stretch or reorder whole axes, and tensors of one value.

Each is a `Copy`. Whether its result can share an input's memory is for `strides.py` to say.
An empty result is always a `full` of its shape, so no empty tensor is ever read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuser.errors import DefinitionError
from fuser.ir import Copy, Fusion, IterDomain, TensorView, Value, clone_tensor, define
from fuser.ops.extents import (
    Size,
    as_index,
    axis_numbers,
    common_extent,
    equal,
    new_axis,
    one_per_axis,
    settle,
    stretches,
    tensor_operand,
)
from fuser.ops.pointwise.promotion import Operand, as_scalar, as_value, cast_scalar, element_type
from fuser.symbolic import ONE, ZERO, DataType, Node, const

INFERRED = const(-1)  # the entry of a shape that the operation works out


@dataclass(eq=False, repr=False)
class Arrange(Copy):
    """A copy that, as an output, has its axes in memory in `order`, outermost first."""

    order: tuple[int, ...] = ()


def full(fusion: Fusion, shape: Sequence[Size], fill_value: Operand, dtype: DataType) -> TensorView:
    extents = [settle(fusion, "full", as_index(fusion, x)) for x in shape]
    value = cast_scalar(as_scalar("full", fill_value), element_type(dtype))
    return filled(fusion, "full", extents, value)


def filled(fusion: Fusion, name: str, shape: Sequence[Node], value: Node) -> TensorView:
    return define(Copy(name, fusion.tensor(value.dtype, [new_axis(x) for x in shape]), (value,)))


def empty(fusion: Fusion, shape: Sequence[Node], dtype: DataType) -> TensorView:
    return filled(fusion, "full", shape, const(0, dtype))


def copy(
    fusion: Fusion,
    name: str,
    arg: TensorView,
    root: Sequence[IterDomain] | None = None,
    logical: Sequence[IterDomain] | None = None,
    *,
    removed: Sequence[int] = (),
    added: Sequence[int] = (),
) -> TensorView:
    """`arg`'s values under new IDs, by default clones of its own."""
    output = fusion.tensor(arg.dtype, clones(arg) if root is None else root, logical)
    if ZERO in output.shape:
        return empty(fusion, output.shape, arg.dtype)
    return define(Copy(name, output, (arg,), tuple(removed), tuple(added)))


def redefine(fusion: Fusion, tv: TensorView, result: TensorView) -> None:
    """Give `tv` the values of `result`, for all its consumers, which have counted on its axes."""
    is_repeated = any(x.is_broadcast and not y.is_broadcast for x, y in zip(result.axes, tv.axes))
    if is_repeated or not result.definition:
        result = copy(fusion, "clone", result, clones(tv))
    twin = clone_tensor(result, tv.name)
    assert twin.definition
    tv.root, tv.logical, tv.loop = twin.root, twin.logical, twin.loop
    define(twin.definition.making(tv))


def clones(arg: TensorView) -> list[IterDomain]:
    return [axis.clone() for axis in arg.axes]


def set(fusion: Fusion, arg: Operand) -> Value:
    value = as_value(arg)
    return value if isinstance(value, Node) else copy(fusion, "set", value)


def segment_set(fusion: Fusion, arg: TensorView) -> TensorView:
    """The identity, at which one kernel must end and another begin."""
    return copy(fusion, "segment_set", tensor_operand("segment_set", arg))


def stride_order(fusion: Fusion, arg: TensorView, stride_order: Sequence[int]) -> TensorView:
    """The identity, with axis i ranked `stride_order[i]` in memory, where 0 is innermost."""
    rank = tensor_operand("stride_order", arg).ndim
    return arranged(fusion, arg, memory_order(stride_order, rank))


def arranged(fusion: Fusion, arg: TensorView, order: Sequence[int]) -> TensorView:
    """The identity, with its axes in memory in `order`, outermost first."""
    if ZERO in arg.shape:
        return empty(fusion, arg.shape, arg.dtype)
    output = fusion.tensor(arg.dtype, clones(arg))
    return define(Arrange("stride_order", output, (arg,), order=tuple(order)))


def memory_order(stride_order: Sequence[int], rank: int) -> tuple[int, ...]:
    """The axes from outermost to innermost. No stride order means row-major."""
    if len(stride_order) == 0:
        return tuple(range(rank))
    one_per_axis("stride_order", "the order", stride_order, rank)
    ranks = axis_numbers("stride_order", stride_order, rank)
    return tuple(sorted(range(rank), key=lambda axis: -ranks[axis]))


def permute(fusion: Fusion, arg: TensorView, dims: Sequence[int]) -> TensorView:
    one_per_axis("permute", "dims", dims, tensor_operand("permute", arg).ndim)
    root = clones(arg)
    logical = [root[axis] for axis in axis_numbers("permute", dims, arg.ndim)]
    return copy(fusion, "permute", arg, root, logical)


def squeeze(
    fusion: Fusion, arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False
) -> TensorView:
    removed = sorted(axis_numbers("squeeze", dims, tensor_operand("squeeze", arg).ndim))
    for position in removed:
        axis = arg.axes[position]
        droppable = squeeze_expanded and axis.is_broadcast and axis.size is not ZERO
        if not droppable and equal(fusion, axis.size, ONE) is False:
            raise DefinitionError(
                f"squeeze: axis {position} of {arg.name} has size {axis.size}, not 1; slice it, "
                "or if it is expanded pass squeeze_expanded=True"
            )
    root = [axis.clone() for position, axis in enumerate(arg.axes) if position not in removed]
    return copy(fusion, "squeeze", arg, root, removed=removed)


def broadcast(fusion: Fusion, arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
    """Insert an axis of size 1 at each True flag."""
    added = [position for position, flag in enumerate(is_broadcast_dim) if flag]
    if len(is_broadcast_dim) - len(added) != tensor_operand("broadcast", arg).ndim:
        raise DefinitionError(
            f"broadcast: {list(is_broadcast_dim)} must have one False for each of the "
            f"{arg.ndim} axes of {arg.name}"
        )
    kept = iter(clones(arg))
    root = [IterDomain.broadcast() if flag else next(kept) for flag in is_broadcast_dim]
    return copy(fusion, "broadcast", arg, root, added=added)


def unexpanded(fusion: Fusion, arg: TensorView) -> TensorView:
    """`arg` with size 1 along each axis that only repeats it."""
    repeats = [axis.is_broadcast and axis.size is not ONE for axis in arg.axes]
    if not any(repeats):
        return arg
    dims = [at for at, flag in enumerate(repeats) if flag]
    return broadcast(fusion, squeeze(fusion, arg, dims, squeeze_expanded=True), repeats)


def with_rank(fusion: Fusion, arg: TensorView, rank: int) -> TensorView:
    """`arg` with broadcast axes in front."""
    if arg.ndim == rank:
        return arg
    return broadcast(fusion, arg, [position < rank - arg.ndim for position in range(rank)])


def expand(fusion: Fusion, arg: TensorView, shape: Sequence[Size]) -> TensorView:
    """Stretch broadcast axes to `shape`, in which -1 keeps a size and extra axes go in front."""
    if len(shape) < tensor_operand("expand", arg).ndim:
        raise DefinitionError(
            f"expand: {list(shape)} has fewer axes than {arg.name}, which has {arg.ndim}; "
            "squeeze it first"
        )
    arg = with_rank(fusion, arg, len(shape))
    root = []
    for position, (axis, entry) in enumerate(zip(arg.axes, shape)):
        wanted = as_index(fusion, entry)
        wanted = axis.size if wanted is INFERRED else settle(fusion, "expand", wanted)
        extent = wanted if stretches(axis) else common_extent(fusion, axis.size, wanted)
        if extent is None:
            raise DefinitionError(
                f"expand: axis {position} of {arg.name} has size {axis.size} and cannot become "
                f"{wanted}: only a broadcast axis of size 1 stretches"
            )
        if extent is axis.size:
            root.append(axis.clone())
        else:
            root.append(IterDomain.broadcast(extent) if axis.is_broadcast else IterDomain(extent))
    if all(new.size is old.size for new, old in zip(root, arg.axes)):
        return arg
    return copy(fusion, "expand", arg, root)


def broadcast_in_dim(
    fusion: Fusion, arg: TensorView, shape: Sequence[Size], broadcast_dims: Sequence[int]
) -> TensorView:
    """Put `arg`'s axes at the positions `broadcast_dims` of `shape`, and stretch the others."""
    name = "broadcast_in_dim"
    one_per_axis(name, "broadcast_dims", broadcast_dims, tensor_operand(name, arg).ndim)
    kept = axis_numbers(name, broadcast_dims, len(shape))
    if list(kept) != sorted(kept):
        raise DefinitionError(
            f"{name}: broadcast_dims {list(kept)} must increase; to reorder axes, permute first"
        )
    if len(shape) > arg.ndim:
        arg = broadcast(fusion, arg, [position not in kept for position in range(len(shape))])
    return expand(fusion, arg, shape)
