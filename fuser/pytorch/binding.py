"""From a Region to a Fusion, given the arguments of one call.

Inputs take their layouts from tracing, and only their alignment from the call. Each output gets
memory of its own with the strides that PyTorch traced, since later nodes count on those.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fuser import ops
from fuser.errors import InternalError
from fuser.frontend.binding import LARGEST_SIZE, WIDEST_ACCESS, number_type
from fuser.frontend.builder.declarations import order_by_stride
from fuser.frontend.translation import Typed, as_dtype, stored
from fuser.frontend.translation.pointwise.casts import ON_GPU
from fuser.frontend.translation.typed import DEFAULT_FLOAT
from fuser.ir import Copy, Fusion, Layout, TensorView
from fuser.ops.extents import equal, settle
from fuser.ops.moving.views import copy
from fuser.pytorch import aten, nodes, sizes
from fuser.pytorch.nodes import value
from fuser.pytorch.region import Region
from fuser.symbolic import ONE, ZERO, DataType, Node, const, var


def bind(region: Region, arguments: Sequence[Any], default_float: DataType) -> Fusion:
    """The fusion of a region, whose symbols have these arguments as their examples."""
    context = contextvars.copy_context()
    context.run(DEFAULT_FLOAT.set, default_float)
    context.run(ON_GPU.set, region.device.type == "cuda")
    return context.run(_bind, region, arguments)


def _bind(region: Region, arguments: Sequence[Any]) -> Fusion:
    fusion, count = Fusion(), len(region.inputs)
    scalars, atoms = [], {}
    for (expr, name), number in zip(region.atoms.items(), arguments[count:]):
        scalar = _scalar(name, number)
        fusion.sizes.examples[scalar] = const(number, scalar.dtype)
        is_small = expr in region.extents and number in (0, 1)
        atoms[expr] = fusion.sizes.specialize(scalar) if is_small else scalar
        scalars.append(scalar)

    def number_of(x: Any) -> Any:
        return sizes.as_node(sizes.expression(x), atoms, fusion.sizes)

    values: dict[fx.Node, Any] = {
        node: _input(fusion, value(node), number_of, tensor.data_ptr())
        for node, tensor in zip(region.inputs, arguments)
    }
    fusion.inputs += scalars

    def operand(node: fx.Node) -> Any:
        if node in values:
            return values[node]
        if not isinstance(value(node), nodes.SYMBOLIC):
            return value(node)
        number = number_of(value(node))
        return number.arg if number.is_const else number

    for node in region.body:
        args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
        if nodes.is_item(node):
            values[node] = args[0][args[1]]
        elif node in region.updates:
            new = aten.translate(fusion, node, args, kwargs) if nodes.is_store(node) else args[1]
            values[node] = new
            ops.output(fusion, copy(fusion, "clone", stored(fusion, new)), alias_input=args[0].tv)
        else:
            values[node] = aten.translate(fusion, node, args, kwargs)
    for node in region.outputs:
        _output(fusion, node, values[node], number_of)
    return fusion


def _scalar(name: str, number: Any) -> Node:
    dtype = number_type(number)
    assert dtype
    if dtype is not DataType.Int:
        return var(name, dtype)
    return var(name, low=2, high=LARGEST_SIZE) if 2 <= number <= LARGEST_SIZE else var(name)


def _input(fusion: Fusion, fake: Any, number_of: Callable[[Any], Node], address: int) -> Typed:
    shape = [settle(fusion, "an input", number_of(size)) for size in fake.shape]
    strides = [ZERO if size is ONE else number_of(x) for size, x in zip(shape, fake.stride())]
    order = order_by_stride([*map(fusion.sizes.estimate, strides)])
    expanded = [at for at, x in enumerate(strides) if x is ZERO and shape[at] not in (ZERO, ONE)]
    layout = Layout(tuple(order), tuple(strides), math.gcd(address, WIDEST_ACCESS))
    dtype = as_dtype(fake.dtype)
    return Typed(ops.input(fusion, shape, dtype, layout, expanded=expanded), dtype)


def _output(fusion: Fusion, node: fx.Node, result: Typed, number_of: Callable[[Any], Node]) -> None:
    """Store `result` in memory of its own, laid out as PyTorch would have it."""
    fake = value(node)
    shape = [*map(number_of, fake.shape)]
    agree = len(shape) == result.tv.ndim and all(
        equal(fusion, *pair) for pair in zip(shape, result.tv.shape)
    )
    if not agree or result.dtype is not as_dtype(fake.dtype):
        raise InternalError(
            f"{node.target} was translated to {result.dtype.name}{list(result.tv.shape)}, where "
            f"PyTorch has {fake.dtype}{list(fake.shape)}"
        )
    tv: TensorView = stored(fusion, result)
    if tv.layout or isinstance(tv.definition, Copy):  # or else it might be returned as a view
        tv = copy(fusion, "clone", tv)
    tv = ops.output(fusion, tv)
    strides = [*map(number_of, fake.stride())]
    steps = [0 if size is ONE else fusion.sizes.estimate(x) for size, x in zip(tv.shape, strides)]
    dense = Layout.dense(tv.shape, order_by_stride(steps))
    exact = (
        given if size is ONE or ZERO in tv.shape else step
        for size, given, step in zip(tv.shape, strides, dense.strides)
    )
    assert tv.layout
    tv.layout = Layout(dense.order, tuple(exact), tv.layout.alignment)
