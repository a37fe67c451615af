"""What a fusion means: an interpreter of the unscheduled IR in NumPy.

It knows the four kinds of expression and no named operation. Elements move as the transforms
from root to logical say, so this checks the IR that the operations built.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.errors import InputError
from fuser.ir import Cat, Fusion, IterDomain, Pad, Pointwise, TensorExpr, TensorView, Value
from fuser.symbolic import DataType, Node, Op, var, walk

Array = NDArray[Any]
Values = dict[Value, Array]


def evaluate(fusion: Fusion, inputs: Sequence[Any]) -> list[Array]:
    """The outputs for NumPy arrays and numbers, one for each of `fusion.inputs`."""
    if len(inputs) != len(fusion.inputs):
        raise InputError(f"the fusion takes {len(fusion.inputs)} inputs, but got {len(inputs)}")
    values: Values = {}
    with np.errstate(all="ignore"):
        for declared, given in zip(fusion.inputs, inputs):
            values[declared] = np.asarray(given).astype(declared.dtype.numpy)
            if isinstance(declared, TensorView):
                sizes = zip(declared.shape, np.shape(given))
                values.update((size, np.array(actual)) for size, actual in sizes if size.free)
        for expr in fusion.exprs:
            shape = [int(_value(size, values)) for size in expr.output.shape]
            values[expr.output] = np.broadcast_to(_compute(expr, shape, values), shape)
    return [np.array(values[tv]) for tv in fusion.outputs]


def _compute(expr: TensorExpr, shape: list[int], values: Values) -> Array:
    operands = [_value(x, values) for x in expr.operands]
    if isinstance(expr, Pointwise):
        return _apply(expr.op, expr.output.dtype, operands)
    if not expr.producers:
        return operands[0]
    coordinates = np.indices(shape, sparse=True)
    if isinstance(expr, Cat):
        result = operands[-1]
        for piece, end in reversed(list(zip(operands, expr.ends))):
            result = np.where(coordinates[expr.axis] < _value(end, values), piece, result)
        return result

    index = _root_indices(expr.output, coordinates, values)
    producer = expr.producers[0]
    paired = dict(expr.pairs(producer))
    subscripts: list[Any] = [index[paired[x]] if x in paired else 0 for x in producer.axes]
    if not isinstance(expr, Pad):
        return np.asarray(operands[0][tuple(subscripts)])
    clipped = [np.clip(at, 0, size - 1) for at, size in zip(subscripts, operands[0].shape)]
    inside = np.all(np.broadcast_arrays(*map(np.equal, subscripts, clipped)), axis=0)
    fill = operands[1] if len(operands) > 1 else np.zeros((), operands[0].dtype)
    return np.where(inside, operands[0][tuple(clipped)], fill)


def _root_indices(
    tv: TensorView, coordinates: Sequence[Array], values: Values
) -> dict[IterDomain, Array]:
    index = dict(zip(tv.axes, coordinates))
    for transform in reversed(tv.root_to_logical):
        known = {var(str(at)): index[axis] for at, axis in enumerate(transform.outputs)}
        for axis, formula in zip(transform.inputs, transform.backward(list(known))):
            index[axis] = _value(formula, {**values, **known})  # type: ignore[dict-item]
    return index


def _value(value: Value, values: Values) -> Array:
    if isinstance(value, TensorView):
        return values[value]
    done: dict[Node, Array] = {}
    for node in walk([value]):
        if node.is_const:
            done[node] = np.array(node.arg, node.dtype.numpy)
        elif node.op is Op.VAR:
            done[node] = values[node]
        else:
            done[node] = _apply(node.op, node.dtype, [done[x] for x in node.operands])
    return done[value]


def _apply(op: Op, dtype: DataType, operands: Sequence[Array]) -> Array:
    if op is Op.BITCAST:
        return np.array(operands[0]).view(dtype.numpy)
    if op is Op.CAST:
        return _convert(operands[0], dtype)
    assert op.reference
    return np.asarray(op.reference(*operands)).astype(dtype.numpy)


def _convert(array: Array, dtype: DataType) -> Array:
    if array.dtype.kind in "biu" or not dtype.is_integer:
        return array.astype(dtype.numpy)
    wide, limits = np.nan_to_num(array.astype(np.float64)), np.iinfo(dtype.numpy)
    inside = np.maximum(wide, limits.min).astype(dtype.numpy)
    return np.where(wide >= limits.max, limits.max, inside).astype(dtype.numpy)
