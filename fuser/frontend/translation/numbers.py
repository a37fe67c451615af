"""Python's arithmetic on scalar arguments and symbolic sizes.

A result stays an expression wherever one means what Python does. Elsewhere Python computes it
from the examples, and the program is guarded on those. A comparison is always a plain Bool.
One departure: a power of floats that Python would make complex or refuse is NaN or infinite.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from fuser import ops
from fuser.frontend.translation.typed import example, holds
from fuser.ir import Fusion
from fuser.ops.promotion import as_scalar, cast_scalar
from fuser.symbolic import DataType, Node, Number, const

_BY_VALUE: dict[str, Callable[..., Any]] = {
    "pow": operator.pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
}
_ON_SIZES = {"add", "sub", "mul", "floor_divide", "mod"}


def operate(name: str, fusion: Fusion, *operands: Node | Number) -> Any:
    """The operator that `Operators` calls `name`."""
    nodes = [as_scalar(name, x) for x in operands]
    if name == "pow" and any(x.dtype.is_float for x in nodes):
        return ops.pow(fusion, *(cast_scalar(x, DataType.Double) for x in nodes))
    if name == "pow" and nodes[1] is const(2, DataType.Int):
        return operate("mul", fusion, nodes[0], nodes[0])
    if name in _BY_VALUE:
        return _BY_VALUE[name](*(example(fusion, x) for x in nodes))
    nodes = [cast_scalar(x, DataType.Int) if x.dtype is DataType.Bool else x for x in nodes]
    if name in ("div", "floor_divide", "mod") and fusion.sizes.decide(nodes[1].eq(0)):
        raise ZeroDivisionError("division by zero")
    if name == "div":
        nodes = [cast_scalar(x, DataType.Double) for x in nodes]
    elif name in _ON_SIZES and {x.dtype for x in nodes} == {DataType.Index, DataType.Int}:
        # As in `batch * heads`: only if the argument is fixed is the result still a size.
        nodes = [fusion.sizes.specialize(x) if x.dtype is DataType.Int else x for x in nodes]
    result = ops.OPERATIONS["remainder" if name == "mod" else name](fusion, *nodes)
    return holds(fusion, result) if result.dtype is DataType.Bool else result
