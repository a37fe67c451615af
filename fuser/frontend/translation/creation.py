"""The tensors that PyTorch makes from numbers alone. An `empty` one holds zeros."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.translation.arithmetic import pointwise, to
from fuser.frontend.translation.movement import integer, listed, stack, unsqueeze
from fuser.frontend.translation.typed import Typed, as_dtype, example, result_type
from fuser.ir import Fusion
from fuser.ops.extents import Size, as_index, less
from fuser.ops.promotion import Operand, as_scalar, cast_scalar
from fuser.symbolic import ONE, ZERO, DataType, Node

MAX_LITERALS = 64


def full(fusion: Fusion, size: Sequence[Size], fill_value: Operand, dtype: Any = None) -> Typed:
    value = as_scalar("full", fill_value)
    wanted = result_type([value]) if dtype is None else as_dtype(dtype)
    return Typed(ops.full(fusion, size, value, wanted), wanted)


def _constant(
    value: float, fusion: Fusion, *sizes: Any, size: Any = (), dtype: Any = None
) -> Typed:
    return full(fusion, listed(sizes) or size, value, dtype)


def full_like(fusion: Fusion, input: Typed, fill_value: Operand, dtype: Any = None) -> Typed:
    return new_full(fusion, input, input.tv.shape, fill_value, dtype)


def new_full(
    fusion: Fusion, input: Typed, size: Sequence[Size], fill_value: Operand, dtype: Any = None
) -> Typed:
    return full(fusion, size, fill_value, input.dtype if dtype is None else dtype)


def _new_constant(value: int, fusion: Fusion, input: Typed, *size: Any, dtype: Any = None) -> Typed:
    return new_full(fusion, input, listed(size), value, dtype)


def tensor(fusion: Fusion, data: Any, dtype: Any = None) -> Typed:
    """A number, or a short list of them: each becomes a constant in the kernel."""
    if isinstance(data, Typed):
        return to(fusion, data, dtype=dtype)
    if not isinstance(data, list | tuple | range):
        return full(fusion, [], data, dtype)
    if not 0 < len(data) <= MAX_LITERALS:
        raise DefinitionError(
            f"a list of {len(data)} values cannot become a tensor under fuser.jit, which takes 1 "
            f"to {MAX_LITERALS}: make the tensor outside the function, and pass it in"
        )
    return stack(fusion, [tensor(fusion, entry, dtype) for entry in data])


def new_tensor(fusion: Fusion, input: Typed, data: Any, dtype: Any = None) -> Typed:
    return tensor(fusion, data, input.dtype if dtype is None else dtype)


def linspace(fusion: Fusion, start: Any, end: Any, steps: Size, dtype: Any = None) -> Typed:
    counted = arange(fusion, steps, dtype=DataType.Double)
    gaps = ONE if counted.tv.shape[0] is ONE else counted.tv.shape[0] - 1
    points = pointwise("lerp", fusion, start, end, pointwise("truediv", fusion, counted, gaps))
    return to(fusion, points, DataType.Float if dtype is None else dtype)


def positions(fusion: Fusion, shape: Sequence[Node], axis: int) -> Typed:
    """Each element's index along `axis`, as a tensor that broadcasts against `shape`."""
    counted = ops.iota(fusion, shape[axis])
    added = [at != axis % len(shape) for at in range(len(shape))]
    return Typed(ops.broadcast(fusion, counted, added), DataType.Int)


def eye(fusion: Fusion, n: Size, m: Size | None = None, dtype: Any = None) -> Typed:
    rows, columns = unsqueeze(fusion, arange(fusion, n), 1), arange(fusion, n if m is None else m)
    return to(fusion, pointwise("eq", fusion, rows, columns), dtype or DataType.Float)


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


_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    arange, eye, full, full_like, linspace, new_full, new_tensor, tensor,
)  # fmt: skip
_CONSTANTS = {"empty": 0, "ones": 1, "zeros": 0}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _FUNCTIONS},
    **{name: partial(_constant, float(x)) for name, x in _CONSTANTS.items()},
    **{f"new_{name}": partial(_new_constant, x) for name, x in _CONSTANTS.items()},
    **{f"{name}_like": partial(full_like, fill_value=x) for name, x in _CONSTANTS.items()},
    "as_tensor": tensor,
}
