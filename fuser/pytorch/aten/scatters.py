"""ATen's stores through an index: their rows, and which of them PyTorch's kernels do better."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fuser.frontend.translation import FUNCTIONS, as_dtype
from fuser.frontend.translation.moving import scatters
from fuser.ops.moving.scatters import REDUCTIONS
from fuser.pytorch import nodes
from fuser.pytorch.nodes import argument, estimates, value
from fuser.symbolic import DataType, Op
from fuser.target import SECTOR_BYTES
from fuser.transforms.scatters import (
    IN_TURN,
    Ways,
    is_cheap_to_resolve,
    is_worth_widening,
    needs_a_sort,
)

ROWS: dict[str, Callable[..., Any]] = {
    **{
        f"aten.{name}.{overload}": FUNCTIONS[name]
        for name, overloads in {
            "index_add": "default",
            "index_copy": "default",
            "index_fill": "int_Scalar int_Tensor",
            "index_put": "default",
            "index_reduce": "default",
            "scatter": "src value",
            "scatter_add": "default",
            "scatter_reduce": "two",
        }.items()
        for overload in overloads.split()
    },
    "aten._unsafe_index_put.default": FUNCTIONS["index_put"],
    "aten.embedding_dense_backward.default": scatters.embedding_gradient,
}


def is_scatter(node: fx.Node) -> bool:
    return str(node.target) in ROWS


def why_left(node: fx.Node, ways: Ways) -> str | None:
    name = nodes.name_of(node).removeprefix("aten.").removeprefix("_unsafe_")
    result, (count, row) = value(node), _count_and_row(node)
    dtype, reduce = as_dtype(result.dtype), argument(node, "reduce")
    is_sum = name.endswith(("add", "backward")) or argument(node, "accumulate") or reduce == "mean"
    op = Op.ADD if is_sum else REDUCTIONS.get(f"a{reduce}", REDUCTIONS.get(reduce))
    if op is None:
        is_constant = name == "index_fill" or argument(node, "value") is not None
        is_easy = is_constant or is_cheap_to_resolve(count, row)
        if ways.target.simt and not is_easy and row * dtype.itemsize < SECTOR_BYTES:
            return "finding which of its indices repeat would take longer than the store"
        return None
    axis = (argument(node, "dim") or 0) % result.ndim
    if (
        dtype.is_half
        and count > 1
        and needs_a_sort(dtype, op)
        and scatters.widens(name, result.is_cuda, axis, result.ndim)
    ):
        if nodes.is_store(node) or not is_worth_widening(
            estimates(result.shape), axis, row, count * row, ways.target
        ):
            return "PyTorch adds this half type in float32, perhaps with no copy of the whole"
        dtype = DataType.Float
    any_order = name not in scatters.IN_ORDER
    if ways.to_combine(dtype, op, any_order, lambda: count <= IN_TURN):
        return (
            "a mean changes all of the tensor"
            if reduce == "mean" and nodes.is_store(node)
            else None
        )
    if needs_a_sort(dtype, op) or nodes.is_store(node):
        return f"it has over {IN_TURN} indices, and no atomic may combine its values"
    return None


def _count_and_row(node: fx.Node) -> tuple[int, int]:
    """How many indices may meet in one place, and how many elements each of them places."""
    shape, indices = estimates(value(node).shape), argument(node, "indices")
    if isinstance(indices, fx.Node):  # an embedding's
        return nodes.elements(indices), shape[1]
    if indices is not None:
        given = {at: estimates(value(x).shape) for at, x in enumerate(indices) if x is not None}
        others = (size for at, size in enumerate(shape) if at not in given)
        return math.prod(torch.broadcast_shapes(*given.values())), math.prod(others)
    index, dim = value(argument(node, "index")), argument(node, "dim") % len(shape)
    sizes = estimates(index.shape)
    if nodes.name_of(node).startswith("aten.index"):
        return math.prod(sizes), math.prod(shape) // shape[dim]
    steps = enumerate(estimates(index.stride()))
    return sizes[dim], math.prod(sizes[at] for at, step in steps if at != dim and not step)
