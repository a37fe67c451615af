"""Whose meaning a traced function gets: that of the library of its arguments.

NumPy's and CuPy's arrays get NumPy's. So do those of other libraries that have NumPy's methods,
such as JAX, but only where no promotion is involved, since each has its own. An array that has no
methods, but only a way to share its memory, goes with the others in its call, or else with PyTorch.

A call may mix tensors and arrays. Each keeps its own methods, and an operation on both is
PyTorch's, unless NumPy would give another type.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.jit.arrays import (
    OPERATORS,
    ArrayContext,
    ArrayProxy,
    Kind,
    ScalarProxy,
    check_plain,
)
from fuser.frontend.jit.numpy import application, dispatch, factories
from fuser.frontend.jit.proxies import Storage, TensorProxy
from fuser.frontend.jit.state import unwatched
from fuser.frontend.jit.traces import Finisher, Trace
from fuser.frontend.translation import Typed
from fuser.frontend.translation.numpy import METHODS, Array, Rule, rehearse, views
from fuser.frontend.translation.numpy.operands import Untraced, plain
from fuser.frontend.translation.numpy.rehearsal import memory_order, stand_in
from fuser.ir import TensorView, Value
from fuser.ops.pointwise.promotion import as_scalar
from fuser.runtime.libraries.arrays import describe, library_of
from fuser.symbolic import Node


def trace_type(leaves: Sequence[Any]) -> Callable[..., Trace]:
    """The kind of trace for these arguments. It depends only on their types."""
    kinds = [kind for kind in map(_kind, leaves) if kind]
    if kinds:  # the results are of the most foreign
        return partial(NumpyTrace, kind=max(kinds, key=lambda x: (x.is_foreign, not x.has_scalars)))
    if any(isinstance(x, np.generic) for x in leaves) and not any(map(library_of, leaves)):
        return partial(NumpyTrace, kind=Kind(np.ndarray))
    return Trace


def _kind(leaf: Any) -> Kind | None:
    """None unless `leaf` is an array with NumPy's methods."""
    library, kind = library_of(leaf), type(leaf)
    if library == "numpy":
        check_plain(leaf)
        return Kind(np.ndarray)
    if library == "cupy":
        return Kind(kind, has_scalars=False)
    if library in (None, "torch") or not any(hasattr(kind, x) for x in _SIGNS_OF_METHODS):
        return None
    is_jax = kind.__module__.partition(".")[0] in ("jax", "jaxlib")
    return Kind(kind, has_scalars=False, is_foreign=True, is_immutable=is_jax)


_SIGNS_OF_METHODS = "astype", "__add__"


def _is_untraced(error: BaseException | None) -> bool:
    """NumPy may have raised an error of its own in place of ours."""
    return error is not None and (isinstance(error, Untraced) or _is_untraced(error.__cause__))


@dataclass(frozen=True, kw_only=True)
class NumpyTrace(Trace, ArrayContext):
    """A run in which some arguments are arrays. PyTorch's own spellings keep their meaning."""

    def run(self, function: Callable[..., Any], args: Any, keywords: Any) -> Any:
        if self.call.reads.fills_new_array:
            with factories.traced():
                return super().run(function, args, keywords)
        try:
            return super().run(function, args, keywords)
        except Exception as error:
            self.call.reads.fills_new_array = self.kind.type is np.ndarray and _is_untraced(error)
            raise

    def argument(self, leaf: Any, input: Value) -> Any:
        if isinstance(input, Node):
            return ScalarProxy(self, input, leaf.dtype if isinstance(leaf, np.generic) else None)
        if self.library == "torch" and not _kind(leaf):
            return super().argument(leaf, input)
        assert input.layout
        return ArrayProxy(self, Array(input, input.dtype, strides=input.layout.strides), Storage())

    def apply_rule(self, name: str, rule: Rule, /, *given: Any, **options: Any) -> Any:
        return unwatched(application.apply_rule, self, name, rule, given, options)

    def call_ufunc(self, ufunc: np.ufunc, method: str, operands: Any, keywords: Any) -> Any:
        return unwatched(dispatch.call_ufunc, self, ufunc, method, operands, keywords)

    def call_function(self, function: Any, args: Any, keywords: Any) -> Any:
        return unwatched(dispatch.call_function, self, function, args, keywords)

    def wrap(self, value: Any, storage: Storage | None = None) -> Any:
        if isinstance(value, Node) and not value.is_const:
            return ScalarProxy(self, value)
        if isinstance(value, Typed) and self.library != "torch":
            return ArrayProxy(self, Array.dense(value), storage or Storage())
        return super().wrap(value, storage)

    def apply(self, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        result = super().apply(name, args, keywords)
        if self.library != "torch":
            return result
        are_arrays = {isinstance(x, ArrayProxy) for x in _tensors([*args, *keywords.values()])}
        if len(are_arrays) == 2 and name in OPERATORS and len(args) == 2 and not keywords:
            self._check_mixed(OPERATORS[name], args, result)
        return self._as_arrays(result) if are_arrays == {True} else result

    def _as_arrays(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return getattr(result, "_make", tuple)(map(self._as_arrays, result))
        if isinstance(result, ArrayProxy) or not isinstance(result, TensorProxy):
            return result
        return ArrayProxy(self, Array.dense(result.value), result.memory)

    def _check_mixed(self, method: str, args: Sequence[Any], result: TensorProxy) -> None:
        arrays = [Array.dense(x.value) for x in args]
        theirs = rehearse(self.fusion, METHODS[method].numpy, arrays, {}).dtype
        tensor, array = args[::-1] if isinstance(args[0], ArrayProxy) else args
        if array.array.is_scalar and theirs.kind != "b":  # a mere number to PyTorch
            theirs = tensor.value.dtype.numpy
        if theirs != result.value.dtype.numpy:
            raise DefinitionError(
                f"PyTorch and NumPy give different types for {args[0]!r} with {args[1]!r}, of "
                "which one is a tensor and one an array: cast them to one float type first"
            )

    def result(self, leaf: Any) -> tuple[TensorView, Finisher | None]:
        if isinstance(leaf, ArrayProxy):
            return self._array_result(leaf)
        if isinstance(leaf, TensorProxy) or not hasattr(leaf, "dtype"):
            return super().result(leaf)
        if not isinstance(leaf, ScalarProxy | np.generic):
            return super().result(leaf)
        number = as_scalar("a result", plain(application.operand(self, leaf)))
        finisher = _Chain((_ITEM, leaf.dtype.type))
        return ops.full(self.fusion, [], number, number.dtype), finisher

    def _array_result(self, leaf: ArrayProxy) -> tuple[TensorView, Finisher | None]:
        array = leaf.array
        calls: list[Finisher] = []
        if self.library == "torch":  # and so the program gives tensors
            if self.kind.type is not np.ndarray:
                raise DefinitionError(
                    f"{leaf!r} is a {self.kind.type.__name__}, but a call with PyTorch tensors "
                    "returns only tensors: compute it in a function of its own"
                )
            calls.append(_as_numpy)
        if array.is_scalar and self.kind.has_scalars:
            calls.append(_ELEMENT)
        output, _ = super().result(leaf)
        if leaf.is_reshaped and leaf.base_proxy.position is None:
            order = memory_order(stand_in(self.fusion, array))
            output = views.laid_out(self.fusion, Typed(output, array.dtype), order).tv
        return output, _Chain(tuple(calls)) if calls[1:] else next(iter(calls), None)


def _tensors(arguments: Sequence[Any]) -> list[TensorProxy]:
    nested = (_tensors(x) if isinstance(x, list | tuple) else [x] for x in arguments)
    return [x for items in nested for x in items if isinstance(x, TensorProxy)]


_ITEM, _ELEMENT = operator.methodcaller("item"), operator.itemgetter(())


def _as_numpy(result: Any) -> Any:
    array = describe(result)
    assert array
    return array.as_numpy(result) if array.device == "cpu" else _as_numpy(result.cpu())


@dataclass(frozen=True)
class _Chain:
    calls: tuple[Finisher, ...]

    def __call__(self, result: Any) -> Any:
        for call in self.calls:
            result = call(result)
        return result
