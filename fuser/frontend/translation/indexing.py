"""PyTorch's gathers, and the tensors that it makes from numbers alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.translation.arithmetic import pointwise, to, where
from fuser.frontend.translation.movement import flatten, integer, listed, reshape
from fuser.frontend.translation.typed import Typed, as_dtype, example, result_type
from fuser.ir import Fusion
from fuser.ops.extents import Size, as_index, axis_number, less
from fuser.ops.promotion import Operand, as_scalar, cast_scalar
from fuser.symbolic import ZERO, DataType, Node


def gather(fusion: Fusion, input: Typed, dim: Size, index: Typed) -> Typed:
    # A zero-dim tensor counts as one of a single element.
    source, places = (x if x.tv.ndim else flatten(fusion, x) for x in (input, index))
    result = input.moved(ops.gather(fusion, source.tv, places.tv, integer(fusion, dim)))
    return result if index.tv.ndim else reshape(fusion, result, [])


def take_along_dim(fusion: Fusion, input: Typed, indices: Typed, dim: Size | None = None) -> Typed:
    """Along an axis, a negative index counts from its end."""
    if dim is None:
        return gather(fusion, flatten(fusion, input), 0, flatten(fusion, indices))
    axis = axis_number("take_along_dim", integer(fusion, dim), input.tv.ndim)
    wrapped = pointwise("add", fusion, indices, input.tv.shape[axis])
    indices = where(fusion, pointwise("lt", fusion, indices, 0), wrapped, indices)
    return input.moved(ops.take_along_axis(fusion, input.tv, indices.tv, axis))


def index_select(fusion: Fusion, input: Typed, dim: Size, index: Typed) -> Typed:
    if not input.tv.ndim:
        return gather(fusion, input, dim, reshape(fusion, index, []))
    return input.moved(ops.index_select(fusion, input.tv, index.tv, integer(fusion, dim)))


def full(fusion: Fusion, size: Sequence[Size], fill_value: Operand, dtype: Any = None) -> Typed:
    value = as_scalar("full", fill_value)
    wanted = result_type([value]) if dtype is None else as_dtype(dtype)
    return Typed(ops.full(fusion, size, value, wanted), wanted)


def _constant(value: float, fusion: Fusion, *size: Any, dtype: Any = None) -> Typed:
    return full(fusion, listed(size), value, dtype)


def arange(
    fusion: Fusion,
    start: Operand = 0,
    end: Operand | None = None,
    step: Operand = 1,
    dtype: Any = None,
) -> Typed:
    """Counted in Int, or in Double if a bound is a float, and then cast."""
    given = (0, start, step) if end is None else (start, end, step)
    bounds = [as_scalar("arange", x) for x in given]
    shown = result_type(bounds)
    working = DataType.Double if shown.is_float else DataType.Int
    length = (_real_steps if shown.is_float else _whole_steps)(fusion, *bounds)
    if length is None:
        raise DefinitionError(
            f"arange: steps of {bounds[2]} never lead from {bounds[0]} to {bounds[1]}; give a "
            "step that points towards the end"
        )
    first, _, distance = (cast_scalar(x, working) for x in bounds)
    counted = Typed(ops.iota(fusion, length, first, distance, working), working)
    return to(fusion, counted, shown if dtype is None else dtype)


def _whole_steps(fusion: Fusion, start: Node, end: Node, step: Node) -> Size | None:
    distance, span = integer(fusion, step), as_index(fusion, end) - as_index(fusion, start)
    if distance < 0:
        distance, span = -distance, -span
    if distance == 0 or less(fusion, span, ZERO):
        return None
    return (span + (distance - 1)) // distance


def _real_steps(fusion: Fusion, *bounds: Node) -> Size | None:
    start, end, step = (example(fusion, x) for x in bounds)
    steps = (end - start) / step if step else math.nan
    return math.ceil(steps) if 0 <= steps < math.inf else None


_FUNCTIONS: tuple[Callable[..., Any], ...] = (arange, full, gather, index_select, take_along_dim)

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _FUNCTIONS},
    "ones": partial(_constant, 1.0),
    "zeros": partial(_constant, 0.0),
}
