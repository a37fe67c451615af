"""Which results may share memory with an operand: those that do in PyTorch, and no others.

Many operations do nothing for some operands, such as a sum over one element or the floor of an
integer. The IR then holds only views, and would hand the caller's own memory back to be changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuser.frontend.translation.typed import Typed
from fuser.ir import Copy, Fusion, TensorView
from fuser.ops.strides import VIEWING
from fuser.ops.views import copy

# In PyTorch these return their first operand, or views of it, at least for some operands.
VIEWS = frozenset({
    "chunk", "contiguous", "expand", "expand_as", "flatten", "getitem", "permute", "reshape",
    "split", "squeeze", "t", "to", "transpose", "unbind", "unflatten", "unsqueeze", "view",
})  # fmt: skip


def fresh(function: Callable[..., Any], fusion: Fusion, /, *args: Any, **keywords: Any) -> Any:
    """Call `function`, and copy any result that could be a view of an input."""
    result = function(fusion, *args, **keywords)
    if isinstance(result, tuple):
        return tuple(_unshared(fusion, x) for x in result)
    return _unshared(fusion, result)


def _unshared(fusion: Fusion, tensor: Typed) -> Typed:
    return tensor.moved(copy(fusion, "clone", tensor.tv)) if _views_input(tensor.tv) else tensor


def _views_input(tv: TensorView) -> bool:
    while isinstance(expr := tv.definition, Copy) and expr.name in VIEWING and expr.producers:
        (tv,) = expr.producers
    return expr is None
