"""What the libraries are asked to do: each delegated operation, in NumPy and in PyTorch.

A routine takes its result, which is dense and row-major, then its operands and its options, and
fills in the result. No array is empty, operands may have any strides, and indices are in range.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Routine:
    numpy: Callable[..., object]
    torch: Callable[..., object]


def _torch() -> Any:
    """PyTorch is loaded already, since the caller passed its tensors."""
    return sys.modules["torch"]


def _widened(array: Any) -> Any:
    """NumPy computes in narrow floats slowly or not at all, and would round at every step."""
    is_narrow = array.dtype.kind not in "biu" and array.itemsize < 4
    return array.astype(np.float32) if is_narrow else array


def _numpy_matmul(out: Any, a: Any, b: Any, bias: Any = None) -> None:
    a, b = _widened(a), _widened(b)
    product = np.matmul(a, b, out=out if out.dtype == a.dtype else None)
    if bias is not None:
        product += _widened(bias)
    if product is not out:
        out[...] = product


def _numpy_linear(out: Any, x: Any, weight: Any, bias: Any = None) -> None:
    rows = x.reshape(-1, x.shape[-1])
    _numpy_matmul(out.reshape(len(rows), -1), rows, weight.T, bias)


def _torch_matmul(out: Any, a: Any, b: Any) -> None:
    if a.ndim == 1 and b.ndim > 1:  # PyTorch would resize `out` on the way, with a warning
        out, a = out.unsqueeze(-2), a.unsqueeze(0)
    _torch().matmul(a, b, out=out)


def _torch_linear(out: Any, x: Any, weight: Any, bias: Any = None) -> None:
    rows = x.reshape(-1, x.shape[-1])
    if bias is None:
        _torch().mm(rows, weight.T, out=out.view(len(rows), -1))
    else:
        _torch().addmm(bias, rows, weight.T, out=out.view(len(rows), -1))


def _numpy_order(out: Any, x: Any, *, axis: int, descending: bool) -> None:
    """The first indices of a stable sort, as many as `out` holds. NaN is the largest value."""
    x = _widened(x)
    if descending:
        backwards = np.argsort(np.flip(x, axis), axis, stable=True)
        order = x.shape[axis] - 1 - np.flip(backwards, axis)
    else:
        order = np.argsort(x, axis, stable=True)
    out[...] = order[tuple(map(slice, out.shape))]


def _torch_argsort(out: Any, x: Any, *, axis: int, descending: bool) -> None:
    out.copy_(x.argsort(dim=axis, descending=descending, stable=True))


def _torch_topk(out: Any, x: Any, *, axis: int, descending: bool) -> None:
    out.copy_(x.topk(out.shape[axis], axis, largest=descending).indices)


def _numpy_scan(fold: np.ufunc, out: Any, x: Any, *, axis: int) -> None:
    """Floats accumulate in double precision, since a running total cannot be a tree."""
    out[...] = fold.accumulate(x, axis, x.dtype if x.dtype.kind in "iu" else np.float64)


def _torch_running_total(name: str, out: Any, x: Any, *, axis: int) -> None:
    getattr(_torch(), name)(x, axis, dtype=out.dtype, out=out)


def _torch_running_extreme(name: str, out: Any, x: Any, *, axis: int) -> None:
    out.copy_(getattr(x, name)(axis).values)


def _numpy_scatter(out: Any, x: Any, index: Any, source: Any, *, axis: int) -> None:
    out[...] = x
    subscripts = list(np.indices(index.shape, sparse=True))
    subscripts[axis] = index
    out[tuple(subscripts)] = source


def _torch_scatter(out: Any, x: Any, index: Any, source: Any, *, axis: int) -> None:
    out.copy_(x).scatter_(axis, index, source)


def _numpy_accumulate(out: Any, x: Any, index: Any, values: Any) -> None:
    total = np.array(_widened(x))
    np.add.at(total, index, _widened(values))
    out[...] = total


def _torch_accumulate(out: Any, x: Any, index: Any, values: Any) -> None:
    out.copy_(x).index_add_(0, index, values)  # index_put_ would add in no fixed order


ROUTINES = {
    "matmul": Routine(_numpy_matmul, _torch_matmul),
    "linear": Routine(_numpy_linear, _torch_linear),
    "argsort": Routine(_numpy_order, _torch_argsort),
    "topk": Routine(_numpy_order, _torch_topk),
    "cumsum": Routine(partial(_numpy_scan, np.add), partial(_torch_running_total, "cumsum")),
    "cumprod": Routine(partial(_numpy_scan, np.multiply), partial(_torch_running_total, "cumprod")),
    "cummin": Routine(partial(_numpy_scan, np.minimum), partial(_torch_running_extreme, "cummin")),
    "cummax": Routine(partial(_numpy_scan, np.maximum), partial(_torch_running_extreme, "cummax")),
    "scatter": Routine(_numpy_scatter, _torch_scatter),
    "index_put_accumulate": Routine(_numpy_accumulate, _torch_accumulate),
}
