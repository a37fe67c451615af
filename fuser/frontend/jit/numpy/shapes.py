"""The composites that make, join, split and rearrange arrays. Their signatures are NumPy's."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fuser.errors import DefinitionError
from fuser.frontend.jit.arrays import ArrayContext, ArrayProxy, writable
from fuser.frontend.jit.context import running
from fuser.frontend.translation.numpy import METHODS, functions
from fuser.frontend.translation.numpy.rehearsal import NumpyValueError

ALL = slice(None)


def primitive(function: Callable[..., Any] | str, /, *args: Any, **keywords: Any) -> Any:
    """Apply the rule of a function, or of a method's name."""
    trace = running()
    if not isinstance(trace, ArrayContext):
        raise DefinitionError("an array was kept from a call of a jit function that has ended")
    rule = METHODS[function] if isinstance(function, str) else functions.RULES[function]
    # Under a method's bare name, arguments that NumPy refuses would be offered to PyTorch.
    name = f"_{function}" if isinstance(function, str) else function.__name__
    return trace.apply_rule(name, rule, *args, **keywords)


def asarray(a: Any) -> Any:
    """`a` as a traced array, which is no scalar."""
    is_one = isinstance(a, ArrayProxy) and not a.array.is_scalar
    return a if is_one else primitive(np.array, a)


def numbered(axis: Any, rank: int) -> list[int]:
    """One axis or several, or all for None, counted from 0. NumPy has checked them."""
    axes = range(rank) if axis is None else axis if np.ndim(axis) else [axis]
    return [operator.index(x) % max(rank, 1) for x in axes]


def along(a: Any, axis: Any, entry: Any) -> Any:
    return a[(*[ALL] * numbered(axis, a.ndim)[0], entry)]


def _of_array(function: Callable[..., Any], first: str, /, *args: Any, **keywords: Any) -> Any:
    """Apply the rule of `function`, whose first parameter is an array called `first`."""
    a, *rest = args or [keywords.pop(first)]
    return primitive(function, asarray(a), *rest, **keywords)


def _like(value: int, a: Any, *args: Any, **keywords: Any) -> Any:
    return primitive(np.full_like, asarray(a), value, *args, **keywords)


def where(condition: Any, *branches: Any) -> Any:
    if not branches:
        raise DefinitionError(
            "the shape of numpy.where(mask) depends on values, which fuser.jit cannot know: give "
            "both branches"
        )
    return primitive(np.where, condition, *branches)


def concatenate(arrays: Any, /, *args: Any, **keywords: Any) -> Any:
    return primitive(np.concatenate, list(arrays), *args, **keywords)


def reshape(a: Any, shape: Any = None, order: Any = "C", **options: Any) -> Any:
    sizes = options.pop("newshape", shape)  # its name in NumPy 2.0
    return primitive("reshape", a, sizes, order=order, **options)


def transpose(a: Any, axes: Any = None) -> Any:
    return primitive("transpose", a, axes)


def size(a: Any, axis: Any = None) -> Any:
    return a.size if axis is None else a.shape[axis]


def copy(a: Any, order: Any = "K", subok: Any = False) -> Any:
    return asarray(a).copy(order)


def astype(x: Any, dtype: Any, /, *, copy: Any = True) -> Any:
    return x.astype(dtype, copy=copy)


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    writable(dst)[...] = src if where is True else np.where(where, np.full_like(dst, src), dst)


def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    result = a.flatten() if axis is None else a.copy("K")
    result.sort(-1 if axis is None else axis)
    return result


def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    a = asarray(arr).ravel() if axis is None else asarray(arr)
    key = [
        primitive(np.arange, n)[(ALL, *[None] * (a.ndim - 1 - at))] for at, n in enumerate(a.shape)
    ]
    key[0 if axis is None else axis] = indices
    return a[tuple(key)]


def expand_dims(a: Any, axis: Any) -> Any:
    a = asarray(a)
    rank = a.ndim + np.size(axis)
    added = numbered(axis, rank)
    return a[(*(None if at in added else ALL for at in range(rank)), ...)]


def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    moved = dict(zip(numbered(destination, a.ndim), numbered(source, a.ndim)))
    others = (at for at in range(a.ndim) if at not in moved.values())
    return a.transpose([moved[at] if at in moved else next(others) for at in range(a.ndim)])


def flip(m: Any, axis: Any = None) -> Any:
    axes = numbered(axis, m.ndim)
    return m[tuple(slice(None, None, -1) if at in axes else ALL for at in range(m.ndim))]


def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    for _ in range(k % 4):
        m = flip(m, axes[1]).swapaxes(*axes)
    return m[:]


def _with_rank(rank: int, a: Any) -> Any:
    a = asarray(a)
    if a.ndim >= rank:
        return a
    return _with_rank(2, a)[..., None] if rank == 3 else a[(None,) * (rank - a.ndim)]


def _at_least(rank: int, *arrays: Any) -> Any:
    results = tuple(_with_rank(rank, x) for x in arrays)
    return results if results[1:] else results[0]


def stack(arrays: Any, axis: Any = 0, **options: Any) -> Any:
    return concatenate([expand_dims(x, axis) for x in arrays], axis, **options)


def _stacked(rank: int, axis: int, tup: Any, **options: Any) -> Any:
    pieces = [_with_rank(rank, x) for x in tup]
    return concatenate(pieces, min(axis, pieces[0].ndim - 1), **options)


def column_stack(tup: Any) -> Any:
    pieces = [x if x.ndim > 1 else _with_rank(2, x).T for x in map(asarray, tup)]
    return concatenate(pieces, 1)


def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([asarray(arr), asarray(values)], axis)


def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    if isinstance(indices_or_sections, Sequence | np.ndarray):
        cuts = [0, *indices_or_sections, None]
    else:
        count = int(indices_or_sections)
        length, longer = ary.shape[axis] // count, int(ary.shape[axis] % count)
        cuts = [at * length + min(at, longer) for at in range(count + 1)]
    return [along(ary, axis, slice(*ends)) for ends in itertools.pairwise(cuts)]


def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    is_count = not isinstance(indices_or_sections, Sequence | np.ndarray)
    if is_count and ary.shape[axis] % indices_or_sections:
        raise NumpyValueError("array split does not result in an equal division")
    return array_split(ary, indices_or_sections, axis)


def broadcast_arrays(*args: Any) -> tuple[Any, ...]:
    arrays = [asarray(x) for x in args]
    shape = sum(np.zeros_like(x, bool) for x in arrays).shape  # type: ignore[union-attr]
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape) for x in arrays)


def meshgrid(*xi: Any, sparse: Any = False, indexing: Any = "xy") -> tuple[Any, ...]:
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shapes = ([-1 if at == axis else 1 for at in range(len(xi))] for axis in axes)
    lines = [asarray(x).reshape(shape) for x, shape in zip(xi, shapes)]
    return tuple(x.copy() for x in (lines if sparse else broadcast_arrays(*lines)))


def diag(v: Any, k: Any = 0) -> Any:
    if v.ndim == 2:
        return v.diagonal(k)
    k = int(k)
    line = np.pad(v, (max(k, 0), max(-k, 0)))
    places = primitive(np.arange, line.size)
    return np.where(places[:, None] + k == places, line, np.zeros((), v.dtype))


_NAMESAKES: tuple[Callable[..., Any], ...] = (
    append, array_split, astype, broadcast_arrays, column_stack, copy, copyto, diag, expand_dims,
    flip, meshgrid, moveaxis, rot90, sort, split, stack, take_along_axis,
)  # fmt: skip
COMPOSITES: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(np, x.__name__): x for x in _NAMESAKES},
    **{getattr(np, f"atleast_{rank}d"): partial(_at_least, rank) for rank in (1, 2, 3)},
    np.dstack: partial(_stacked, 3, 2),
    np.fliplr: lambda m: flip(m, 1),
    np.flipud: lambda m: flip(m, 0),
    np.hstack: partial(_stacked, 1, 1),
    np.matrix_transpose: lambda x: x.mT,
    np.vstack: partial(_stacked, 2, 0),
}

_FIRST_PARAMETERS: dict[Callable[..., Any], str] = {
    np.broadcast_to: "array", np.full_like: "a", np.lib.stride_tricks.sliding_window_view: "x",
    np.pad: "array", np.roll: "a", np.tile: "A", np.tril: "m", np.triu: "m",
}  # fmt: skip
UNREHEARSED: dict[Callable[..., Any], Callable[..., Any]] = {
    **{x: partial(_of_array, x, first) for x, first in _FIRST_PARAMETERS.items()},
    **{getattr(np, x.__name__): x for x in (concatenate, reshape, size, transpose, where)},
    np.empty_like: partial(_like, 0),
    np.imag: lambda val: val.imag,
    np.ones_like: partial(_like, 1),
    np.real: lambda val: val.real,
    np.shape: lambda a: a.shape,
    np.zeros_like: partial(_like, 0),
}
