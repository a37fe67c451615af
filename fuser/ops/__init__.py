"""The tensor operations, as plain functions that take a Fusion first and add IR to it.

Shape and type rules are nvFuser's. Each row of `formulas.ROWS` and of `reductions.FOLDS` is a
function here too: `ops.add(fusion, a, b)`, `ops.sum(fusion, x, [0])` and so on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from fuser.ops.boundary import input, output, scalar_input
from fuser.ops.elementwise import cast, clamp, pointwise, threshold, where
from fuser.ops.extents import shape, size
from fuser.ops.formulas import ROWS
from fuser.ops.gathers import gather, index_select, iota, take_along_axis
from fuser.ops.reductions import FOLDS, reduction, var, var_mean, welford
from fuser.ops.reference import evaluate
from fuser.ops.reshapes import reshape
from fuser.ops.resizes import cat, pad, slice
from fuser.ops.views import (
    broadcast,
    broadcast_in_dim,
    expand,
    full,
    permute,
    segment_set,
    set,
    squeeze,
    stride_order,
)

__all__ = [
    "OPERATIONS", "broadcast", "broadcast_in_dim", "cast", "cat", "clamp", "evaluate", "expand",
    "full", "gather", "index_select", "input", "iota", "output", "pad", "permute", "reshape",
    "scalar_input", "segment_set", "set", "shape", "size", "slice", "squeeze", "stride_order",
    "take_along_axis", "threshold", "var", "var_mean", "welford", "where",
]  # fmt: skip

_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    broadcast, broadcast_in_dim, cast, cat, clamp, expand, full, gather, index_select, iota, pad,
    permute, reshape, segment_set, set, size, slice, squeeze, stride_order, take_along_axis,
    threshold, var, var_mean, welford, where,
)  # fmt: skip

# By name, everything that makes tensors or scalars from others.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, name) for name in ROWS},
    **{name: partial(reduction, name) for name in FOLDS},
    **{function.__name__: function for function in _FUNCTIONS},
}


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in OPERATIONS:
        raise AttributeError(f"fuser has no operation named {name!r}")
    return OPERATIONS[name]
