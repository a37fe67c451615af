"""The tensor operations, as plain functions that take a Fusion first and add IR to it.

Shape and type rules are nvFuser's. Each row of `formulas.ROWS`, `reductions.FOLDS` and
`scans.SCANS` is a function here too: `ops.add(fusion, a, b)` and so on.

    by kind   pointwise/, moving/, reducing/, windows/, library/, composites
    for all   boundary, extents, checks, witnesses, reference
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from fuser.ops.boundary import input, output, scalar_input
from fuser.ops.composites import at, batch_norm, embedding_fwd, select, tensor_sizes, triu
from fuser.ops.extents import size
from fuser.ops.library.delegated import (
    HARDWARE_SPECIFIC,
    argsort,
    refuse,
    topk,
)
from fuser.ops.moving.gathers import gather, index_select, iota, take_along_axis
from fuser.ops.moving.reshapes import reshape
from fuser.ops.moving.resizes import cat, pad, slice
from fuser.ops.moving.scatters import index_put_accumulate, scatter, scatter_reduce
from fuser.ops.moving.updates import slice_scatter
from fuser.ops.moving.views import (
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
from fuser.ops.pointwise.complexes import imag, real, view_as_complex, view_as_real
from fuser.ops.pointwise.elementwise import cast, clamp, complex, pointwise, threshold, where
from fuser.ops.pointwise.formulas import ROWS
from fuser.ops.pointwise.random import normal, rand_like, randn_like, uniform
from fuser.ops.reducing.products import linear, matmul
from fuser.ops.reducing.reductions import FOLDS, reduction, var, var_mean, welford
from fuser.ops.reducing.scans import SCANS, scan
from fuser.ops.reference import evaluate
from fuser.ops.windows.convolutions import convolution
from fuser.ops.windows.pools import avg_pool, max_pool, max_pool_with_indices
from fuser.ops.windows.sliding import unfold

__all__ = [
    "OPERATIONS",
    "argsort",
    "at",
    "avg_pool",
    "batch_norm",
    "broadcast",
    "broadcast_in_dim",
    "cast",
    "cat",
    "clamp",
    "complex",
    "convolution",
    "embedding_fwd",
    "evaluate",
    "expand",
    "full",
    "gather",
    "imag",
    "index_put_accumulate",
    "index_select",
    "input",
    "iota",
    "linear",
    "matmul",
    "max_pool",
    "max_pool_with_indices",
    "normal",
    "output",
    "pad",
    "permute",
    "rand_like",
    "randn_like",
    "real",
    "reshape",
    "scalar_input",
    "scatter",
    "scatter_reduce",
    "segment_set",
    "select",
    "set",
    "size",
    "slice",
    "slice_scatter",
    "squeeze",
    "stride_order",
    "take_along_axis",
    "tensor_sizes",
    "threshold",
    "topk",
    "triu",
    "unfold",
    "uniform",
    "var",
    "var_mean",
    "view_as_complex",
    "view_as_real",
    "welford",
    "where",
]  # fmt: skip

_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    broadcast, broadcast_in_dim, cast, cat, clamp, expand, full, gather, index_select, iota, pad,
    permute, reshape, segment_set, set, size, slice, squeeze, stride_order, take_along_axis,
    slice_scatter, threshold, var, var_mean, welford, where,
    complex, imag, real, view_as_complex, view_as_real,
    at, batch_norm, embedding_fwd, select, tensor_sizes, triu,
    avg_pool, convolution, max_pool, max_pool_with_indices, unfold,
    normal, rand_like, randn_like, uniform,
    argsort, index_put_accumulate, linear, matmul, scatter, scatter_reduce, topk,
)  # fmt: skip

# By name, everything that makes tensors or scalars from others.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, name) for name in ROWS},
    **{name: partial(reduction, name) for name in FOLDS},
    **{name: partial(scan, name) for name in SCANS},
    **{name: partial(refuse, name) for name in HARDWARE_SPECIFIC},
    **{function.__name__: function for function in _FUNCTIONS},
}


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in OPERATIONS:
        raise AttributeError(f"fuser has no operation named {name!r}")
    return OPERATIONS[name]
