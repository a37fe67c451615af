"""Changes in place, as functions from a tensor's old value to its new one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.translation import movement
from fuser.frontend.translation.aliasing import VIEWS, is_basic
from fuser.frontend.translation.arithmetic import masked_fill, pointwise, to
from fuser.frontend.translation.creation import full, positions
from fuser.frontend.translation.typed import Operand, Typed, as_operand
from fuser.ir import Fusion
from fuser.ops.extents import equal, if_less
from fuser.ops.promotion import category
from fuser.symbolic import ONE, ZERO, DataType, Node, simplify


def overwrite(fusion: Fusion, name: str, old: Typed, new: Typed) -> Typed:
    """`new`, the result of the function `name`, as PyTorch would store it over `old`."""
    if name in VIEWS and name not in ("detach", "dropout"):
        raise DefinitionError(f"{name}_ is not supported: write x = x.{name}(...)")
    sizes = zip(old.tv.shape, new.tv.shape)
    if old.tv.ndim != new.tv.ndim or not all(equal(fusion, *pair) for pair in sizes):
        raise DefinitionError(
            f"{name} gives shape {list(new.tv.shape)}, which cannot be stored in place in a "
            f"tensor of shape {list(old.tv.shape)}: write y = y + z for y += z"
        )
    if category(new.dtype) > category(old.dtype):
        raise DefinitionError(
            f"{name} gives {new.dtype.name}, which cannot be stored in place in a tensor of "
            f"{old.dtype.name}: write y = y + z for y += z"
        )
    return _shown_as(fusion, new, old.dtype)


def _shown_as(fusion: Fusion, value: Operand, dtype: DataType) -> Typed:
    source = as_operand(value)
    if isinstance(source, Node):
        return full(fusion, [], source, dtype)
    return source if source.dtype is dtype else to(fusion, source, dtype)


def copy(fusion: Fusion, input: Typed, value: Operand) -> Typed:
    """`value` in the type and shape of `input`."""
    source = _shown_as(fusion, value, input.dtype)
    if (extra := source.tv.ndim - input.tv.ndim) > 0:
        source = movement.squeeze(fusion, source, range(extra))
    return movement.expand_as(fusion, source, input)


def setitem(fusion: Fusion, input: Typed, key: Any, value: Operand) -> Typed:
    """`value` is spread out to the places that `key` selects, and a mask of them picks it."""
    fill = _shown_as(fusion, value, input.dtype)
    if isinstance(key, Typed) and key.dtype is DataType.Bool and not fill.tv.ndim:
        mask = movement.subscript(fusion, key, (..., *[None] * (input.tv.ndim - key.tv.ndim)))
        return overwrite(fusion, "a mask", input, masked_fill(fusion, input, mask, fill))
    if not is_basic(key):
        raise DefinitionError(
            "assignment takes integers and slices, or a mask and one value: use where or scatter"
        )
    region = movement.subscript(fusion, input, key)
    spread = copy(fusion, region, fill)
    if ZERO in region.tv.shape:
        return input
    entries = movement.spelled_out(key if isinstance(key, tuple) else (key,), input.tv.ndim)
    undone = (0 if x is None else slice(None) if isinstance(x, slice) else None for x in entries)
    spread = movement.subscript(fusion, spread, tuple(undone))
    selected = None
    for axis, entry in enumerate(x for x in entries if x is not None):
        size, count = input.tv.shape[axis], spread.tv.shape[axis]
        if count is size:
            continue
        start, _, step = movement.span(fusion, entry, size)
        start = if_less(fusion, start, ZERO, start + size, start)
        start = if_less(fusion, start, ZERO, ZERO, start)
        step = ONE if count is ONE else fusion.sizes.specialize(step)
        inside = _among(fusion, positions(fusion, input.tv.shape, axis), start, count, step)
        selected = pointwise("bitwise_and", fusion, selected, inside) if selected else inside
        if fill.tv.ndim and count is not ONE:
            spread = movement.repeat_interleave(fusion, spread, step, axis)
            widths = [0, 0] * (input.tv.ndim - 1 - axis) + [start, size - start - count * step]
            spread = spread.moved(ops.pad(fusion, spread.tv, widths))
    if selected is None:
        return spread
    return masked_fill(fusion, input, selected, spread if fill.tv.ndim else fill)


def _among(fusion: Fusion, position: Typed, start: Node, count: Node, step: Node) -> Typed:
    """Whether `position` is one of `count` places, `step` apart from `start`."""
    offset = pointwise("sub", fusion, position, start)
    ends = (
        pointwise("ge", fusion, offset, 0),
        pointwise("lt", fusion, offset, simplify(count * step)),
    )
    inside = pointwise("bitwise_and", fusion, *ends)
    if step is ONE:
        return inside
    on_step = pointwise("eq", fusion, pointwise("remainder", fusion, offset, step), 0)
    return pointwise("bitwise_and", fusion, inside, on_step)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "copy": copy,
    "fill": copy,
    "setitem": setitem,
    "zero": partial(copy, value=0),
}
