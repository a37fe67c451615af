"""A fusion's inputs and outputs, and their layouts in memory.

Unless it is pinned, an output's axes lie in about the order that PyTorch would give them: that
of the inputs, carried through the graph. A kernel then reads and writes in one direction.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fuser.ir import (
    Fusion,
    IterDomain,
    Layout,
    Merge,
    TensorExpr,
    TensorView,
    ancestors,
)
from fuser.ops import views
from fuser.ops.extents import Size, as_index, new_axis, settle, tensor_operand
from fuser.ops.promotion import element_type
from fuser.symbolic import ONE, ZERO, DataType, Node, var


def input(
    fusion: Fusion,
    shape: Sequence[Size],
    dtype: DataType,
    layout: Layout | None = None,
    *,
    expanded: Collection[int] = (),
) -> TensorView:
    """A new input tensor, by default dense and row-major.

    An axis of size 1 is a broadcast, and stretches. The `expanded` axes are broadcasts with
    stride 0 that have been stretched already, if only to size 1.
    """
    axes = []
    for position, entry in enumerate(shape):
        extent = settle(fusion, "an input", as_index(fusion, entry))
        axes.append(IterDomain.broadcast(extent) if position in expanded else new_axis(extent))
    tv = fusion.tensor(element_type(dtype), axes)
    if layout is None:
        dense = Layout.dense([axis.extent for axis in axes], range(len(axes)))
        strides = (ZERO if at in expanded else stride for at, stride in enumerate(dense.strides))
        layout = Layout(dense.order, tuple(strides), dense.alignment)
    tv.layout = layout
    fusion.inputs.append(tv)
    return tv


def scalar_input(fusion: Fusion, dtype: DataType = DataType.Double) -> Node:
    scalar = var(f"s{len(fusion.inputs)}", element_type(dtype))
    fusion.inputs.append(scalar)
    return scalar


def output(fusion: Fusion, tv: TensorView) -> TensorView:
    """Add `tv` to the results, and return the tensor that is stored.

    That is a copy if `tv` is already an input or an output, or has expanded axes to fill in.
    """
    order = _memory_order(tensor_operand("an output", tv))
    if tv.layout or any(axis.size is not axis.extent for axis in tv.axes):
        tv = views.copy(fusion, "set", tv, [new_axis(size) for size in tv.shape])
    tv.layout = Layout.dense(tv.shape, order)
    fusion.outputs.append(tv)
    return tv


def _memory_order(tv: TensorView) -> list[int]:
    """The positions of `tv`'s axes, outermost first."""
    orders: dict[TensorView, list[IterDomain]] = {}
    for current in ancestors([tv]):
        expr = current.definition
        if expr is None:
            orders[current] = list(current.allocation)
        elif isinstance(expr, views.Arrange):
            orders[current] = [current.axes[axis] for axis in expr.order]
        else:
            orders[current] = _inherited_order(expr, orders) or list(current.axes)
    return [tv.axes.index(axis) for axis in orders[tv]]


def _inherited_order(
    expr: TensorExpr, orders: dict[TensorView, list[IterDomain]]
) -> list[IterDomain] | None:
    """The order of the operand with the most concrete axes, if the output can be a view of it."""
    if not expr.producers:
        return None
    leader = max(expr.producers, key=lambda tv: sum(not x.is_broadcast for x in tv.axes))
    paired = dict(expr.pairs(leader))
    order = [paired[axis] for axis in orders[leader] if axis in paired]
    root = expr.output.root
    for position in reversed(range(len(root))):
        if root[position] not in order:  # a new axis goes just outside the one that follows it
            follower = order.index(root[position + 1]) if position + 1 < len(root) else len(order)
            order.insert(follower, root[position])

    repeated = {new for old, new in paired.items() if old.is_broadcast}
    for transform in expr.output.root_to_logical:
        first = order.index(transform.inputs[0])
        if isinstance(transform, Merge):
            last = order.index(transform.inputs[1])
            between = order[first + 1 : last]
            apart = last < first or any(axis.size is not ONE for axis in between)
            if apart or not repeated.isdisjoint(transform.inputs):
                return None
            del order[last]
        order[first : first + 1] = transform.outputs
    # Before binding, a reshape may have logical IDs that nothing links to its root.
    return order if set(order) == set(expr.output.axes) else None
