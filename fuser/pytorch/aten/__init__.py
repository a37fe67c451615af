"""ATen's ops in terms of the translation that `fuser.jit` uses.

`composites` breaks ops down before autograd's graph is cut, `unsupported` says which nodes stay
with PyTorch, and `table` has a row for each of the others. `signatures` reads a node's arguments,
and `products` a matrix product's sizes. `scores` and `statistics` keep attention's scores from
being saved. `resampling`, `scatters` and `windows` have the ops of those kinds.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fuser.errors import InternalError
from fuser.frontend.translation import Typed, as_dtype
from fuser.ir import Fusion
from fuser.pytorch.aten.attention import keep_attention, share_heads
from fuser.pytorch.aten.composites import decompositions, widen_products
from fuser.pytorch.aten.products import (
    is_attention,
    is_product,
    rows_of,
    takes_weights,
    why_library,
)
from fuser.pytorch.aten.resampling import keep_resamplings
from fuser.pytorch.aten.scatters import is_scatter, why_left
from fuser.pytorch.aten.scores import large_scores, masks_of
from fuser.pytorch.aten.signatures import laid_out, named, overload_name, row_of
from fuser.pytorch.aten.statistics import keep_statistics
from fuser.pytorch.aten.unsupported import why_unsupported

__all__ = [
    "decompositions",
    "is_attention",
    "is_product",
    "is_scatter",
    "keep_attention",
    "keep_resamplings",
    "keep_statistics",
    "large_scores",
    "masks_of",
    "rows_of",
    "share_heads",
    "takes_weights",
    "translate",
    "why_left",
    "why_library",
    "why_unsupported",
    "widen_products",
]


def translate(fusion: Fusion, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Add `node` to `fusion`. `args` and `kwargs` are its own, with values in place of nodes."""
    if node.target is operator.getitem:
        return args[0][args[1]]
    row = row_of(node)
    if row is None:
        raise InternalError(f"{node.target} has no translation, and should have stayed in PyTorch")
    if overload_name(node.target) is None:
        return row(fusion, *args)
    expected = node.meta["val"]
    arguments = named(node.target, args, kwargs)
    if "device" in arguments and "dtype" in arguments:  # whose default only PyTorch knows
        arguments["dtype"] = as_dtype(expected.dtype)
    is_one = type(arguments.get("alpha")) in (int, bool) and arguments["alpha"] == 1
    if is_one and "beta" not in arguments:
        arguments["alpha"] = None
    positional, keywords = laid_out(node.target, arguments)
    result = row(fusion, *positional, **keywords)
    _check(fusion, node, result, expected)
    return result


def _check(fusion: Fusion, node: fx.Node, result: Any, expected: Any) -> None:
    if isinstance(expected, list | tuple):
        if len(result) != len(expected):
            raise InternalError(
                f"{node.target} gave {len(result)} tensors, where PyTorch gives {len(expected)}"
            )
        for pair in zip(result, expected):
            _check(fusion, node, *pair)
    elif isinstance(expected, torch.Tensor):
        assert isinstance(result, Typed)
        shape = [fusion.sizes.estimate(x) for x in result.tv.shape]
        # A symbolic size may have another value in this call than in the one that was traced.
        differs = any(isinstance(y, int) and x != y for x, y in zip(shape, expected.shape))
        if differs or len(shape) != expected.ndim or result.dtype is not as_dtype(expected.dtype):
            raise InternalError(
                f"{node.target} gave {result.dtype.name} of shape {shape}, where PyTorch gives "
                f"{expected.dtype} of shape {list(expected.shape)}"
            )
