"""Which results may share memory with an operand: those that do in PyTorch, and no others.

Many operations do nothing for some operands, such as a sum over one element or the floor of an
integer. The IR then holds only views, and would hand the caller's own memory back to be changed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fuser.frontend.translation.typed import Typed
from fuser.ir import Copy, Fusion, TensorView
from fuser.ops.strides import VIEWING
from fuser.ops.views import copy

# In PyTorch these return their first operand, or views of it, at least for some operands.
VIEWS = frozenset({
    "broadcast_to", "chunk", "contiguous", "cpu", "detach", "dropout", "expand", "expand_as",
    "flatten", "getitem", "movedim", "narrow", "permute", "reshape", "reshape_as", "select",
    "split", "squeeze", "swapaxes", "t", "to", "transpose", "unbind", "unflatten", "unsqueeze",
    "view", "view_as",
})  # fmt: skip


def shares_storage(
    name: str, operand: Typed, result: Any, args: Sequence[Any], keywords: Mapping[str, Any]
) -> bool:
    """Whether PyTorch may share the memory of `operand`, given the function's other arguments."""
    if name == "to":
        return bool(result.dtype is operand.dtype and not keywords.get("copy"))
    if name == "dropout":
        return result is operand
    if name == "getitem":  # a zero-dim index counts as an integer
        entries = args[0] if isinstance(args[0], tuple) else args[:1]
        return is_basic(tuple(x for x in entries if not isinstance(x, Typed) or x.tv.ndim))
    return name in VIEWS


def is_basic(key: Any) -> bool:
    """Whether a subscript holds only integers, slices, None and Ellipsis."""
    entries = key if isinstance(key, tuple) else (key,)
    return not any(isinstance(entry, Typed | Sequence | bool) for entry in entries)


def fresh(function: Callable[..., Any], fusion: Fusion, /, *args: Any, **keywords: Any) -> Any:
    """Call `function`, and copy any result that could be a view of an input."""
    result = function(fusion, *args, **keywords)
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(unshared(fusion, x) for x in result)
    return unshared(fusion, result)


def unshared(fusion: Fusion, tensor: Typed) -> Typed:
    return tensor.moved(copy(fusion, "clone", tensor.tv)) if _views_input(tensor.tv) else tensor


def _views_input(tv: TensorView) -> bool:
    while isinstance(expr := tv.definition, Copy) and expr.name in VIEWING and expr.producers:
        (tv,) = expr.producers
    return expr is None
