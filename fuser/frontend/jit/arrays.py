"""The proxies of NumPy's arrays and scalars, whose methods are the rules of `translation.numpy`.

What only PyTorch can spell keeps PyTorch's meaning: a name that ndarray lacks, a keyword such as
`dim`, or positional arguments of types that NumPy's method does not take, as in `x.view(2, 3)`.

A view holds the steps from its base. It writes through them, and reads through them again after
any other write, so NumPy's views never go stale.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from fuser.errors import DefinitionError, InputError
from fuser.frontend.binding import number_type
from fuser.frontend.jit.context import TraceContext
from fuser.frontend.jit.proxies import (
    NumberProxy,
    Proxy,
    Storage,
    TensorProxy,
    Unsupported,
    call,
    tensors_in,
)
from fuser.frontend.translation import FUNCTIONS, Typed
from fuser.frontend.translation.aliasing import unshared
from fuser.frontend.translation.numpy import (
    ATTRIBUTES,
    METHODS,
    Array,
    Rule,
    ufuncs,
    views,
)
from fuser.frontend.translation.numpy.operands import Untraced
from fuser.frontend.translation.numpy.rehearsal import NumpyValueError
from fuser.ops.extents import product
from fuser.symbolic import Node

# Python's special method for each name that `Operators` or PyTorch gives an operator.
OPERATORS = {
    **{x: f"__{x}__" for x in ("abs", "add", "mod", "mul", "neg", "pow", "sub", "matmul")},
    **{x: f"__{x}__" for x in ("eq", "ge", "gt", "le", "lt", "ne")},
    **{f"bitwise_{x}": f"__{x}__" for x in ("and", "or", "xor")},
    "bitwise_left_shift": "__lshift__",
    "bitwise_not": "__invert__",
    "bitwise_right_shift": "__rshift__",
    "div": "__truediv__",
    "floor_divide": "__floordiv__",
    "remainder": "__mod__",
}
_PYTORCH_KEYWORDS = {
    "correction", "descending", "dim", "dim0", "dim1", "dims", "end_dim", "keepdim", "other",
    "start_dim", "unbiased",
}  # fmt: skip
# PyTorch's name for each method that both have.
SHARED = {x: x for x in METHODS.keys() & FUNCTIONS.keys() - {"copy", "fill"}} | {"astype": "to"}
_PYTORCH_WAYS = {"repeat": "tile", "squeeze": "squeeze(dim=...)", "transpose": "swapaxes"}


@dataclass(frozen=True)
class Kind:
    """How a library's arrays differ from NumPy's."""

    type: type
    has_scalars: bool = True  # or else a sum gives a zero-dim array, and `x[0]` a view
    is_foreign: bool = False  # with promotion rules of its own
    is_immutable: bool = False


@dataclass(frozen=True, kw_only=True)
class ArrayContext(TraceContext):
    """A trace in which some arguments are arrays."""

    kind: Kind

    @abstractmethod
    def apply_rule(self, name: str, rule: Rule, /, *given: Any, **options: Any) -> Any:
        """Apply `rule`, which is for `name`, to proxies."""

    @abstractmethod
    def call_ufunc(self, ufunc: np.ufunc, method: str, operands: Any, keywords: Any) -> Any:
        """Take a call that NumPy hands over by `__array_ufunc__`."""

    @abstractmethod
    def call_function(self, function: Any, args: Any, keywords: Any) -> Any:
        """Take a call that NumPy hands over by `__array_function__`."""


def check_plain(array: np.ndarray[Any, Any]) -> None:
    kind = type(array)
    is_special = isinstance(array, np.matrix) or kind.__module__.startswith("numpy.ma")
    if is_special or kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
        raise InputError(
            f"a {kind.__name__} has its own arithmetic, which fuser.jit would ignore: pass "
            "np.asarray(array)"
        )


def _is_operand(value: Any) -> bool:
    """Not a PyTorch tensor, which takes the operation over."""
    if isinstance(value, Proxy):
        return isinstance(value, ArrayProxy | NumberProxy)
    return isinstance(value, int | float | complex | np.generic | np.ndarray | list | tuple | range)


def _known(value: Any) -> Any:
    """The number of this call in place of its proxy, which the program will then insist on."""
    if not isinstance(value, ScalarProxy):
        return value
    return value.item() if value.strong is None else value.strong.type(value.item())


class ScalarProxy(NumberProxy):
    """A number that is known when a call starts: Python's, or NumPy's of the type `strong`."""

    owner: ArrayContext

    def __init__(
        self, trace: ArrayContext, value: Node, strong: np.dtype[Any] | None = None
    ) -> None:
        super().__init__(trace, value)
        self.strong = strong

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self.strong is None:
            kind: type = vars(NumberProxy)["__class__"].fget(self)  # `super()` has its own
            return kind
        return self.strong.type

    def _operate(self, name: str, *operands: Any) -> Any:
        if any(isinstance(x, TensorProxy | np.ndarray) for x in operands):
            return NotImplemented
        if not any(isinstance(x, np.generic) for x in operands):
            return super()._operate(name, *operands)
        rule = METHODS[OPERATORS[name]]
        if all(map(number_type if name == "mul" else _is_operand, operands)):  # not `[1] * n`
            return self.owner.apply_rule(OPERATORS[name], rule, *operands)
        return rule.numpy(*map(_known, operands))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(_known(self), dtype)

    def __array_ufunc__(  # type: ignore[override]
        self, function: Any, method: str, *operands: Any, **keywords: Any
    ) -> Any:
        if tensors_in((*operands, *keywords.values())):
            return self.owner.call_ufunc(function, method, operands, keywords)
        are_numbers = all(map(number_type, operands))
        if function in ufuncs.FUNCTIONS and method == "__call__" and are_numbers and not keywords:
            return self.owner.apply_rule(function.__name__, ufuncs.FUNCTIONS[function], *operands)
        return getattr(function, method)(*map(_known, operands), **keywords)

    def __getattr__(self, name: str) -> Any:
        if self.strong is None:
            return super().__getattr__(name)
        if name.startswith("_") or not hasattr(self.strong.type, name):
            raise AttributeError(f"a NumPy scalar has no attribute {name!r}")
        is_static = name in ("dtype", "itemsize", "nbytes", "ndim", "shape", "size")
        return getattr(self.strong.type(0) if is_static else _known(self), name)

    def __getitem__(self, key: Any) -> Any:
        return self.owner.apply_rule("__getitem__", METHODS["__getitem__"], self, key)

    def __round__(self, digits: int | None = None) -> Any:
        return round(_known(self), digits)

    def __str__(self) -> str:
        return str(_known(self))


class _Size(ScalarProxy):
    """NumPy's `x.size`, which can also be called as PyTorch's."""

    array: ArrayProxy

    def __call__(self, dim: int | None = None) -> Any:
        return TensorProxy.size(self.array, dim)


class ArrayProxy(TensorProxy):
    owner: ArrayContext
    is_reshaped = False  # whether a view of it relies on its layout

    def __init__(
        self, trace: ArrayContext, array: Array, storage: Storage, base: ArrayProxy | None = None
    ) -> None:
        super().__init__(trace, Typed(array.tv, array.dtype), storage)
        self._first, self._base = array, base  # the value that it began with
        self._subscript: tuple[ArrayProxy, Any] | None = None  # the array and key that gave it

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x, np.ndarray)` takes the path that it would for the array."""
        kind: type = self.dtype.type if self._first.is_scalar else self.owner.kind.type
        return kind

    @property
    def base_proxy(self) -> ArrayProxy:
        return self if self._base is None else self._base

    @property
    def value(self) -> Typed:
        if self._base is not None and self._writes != self.memory.writes:
            self._value = views.read(self._first.steps, self._base.value)
            self._writes = self.memory.writes
        return super().value

    @property
    def array(self) -> Array:
        return replace(self._first, tv=self.value.tv)

    def assign(self, value: Typed) -> None:
        if self.owner.kind.is_immutable:
            raise DefinitionError(
                f"a {self.owner.kind.type.__name__} cannot be changed in place: return a new one"
            )
        if self._base is None:
            # An argument is copied when it is written back.
            super().assign(unshared(self.owner.fusion, value) if self.position is None else value)
        else:
            self._base.assign(views.written(self._first.steps, self._base.value, value))
            self._value, self._writes = value, self.memory.writes

    def __array_ufunc__(  # type: ignore[override]
        self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any
    ) -> Any:
        return self.owner.call_ufunc(ufunc, method, operands, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self.owner.call_function(function, args, keywords)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise Untraced(
            f"NumPy asked for the values of {self!r}, which has none while it is traced: an array "
            "that it indexes or is stored in must be an argument, or be made in the function by "
            "np.zeros or the like"
        )

    def __float__(self) -> NoReturn:
        """NumPy asks for a number too, as at `fresh[0] = x.sum()`."""
        try:
            self._refuse_value()
        except DefinitionError as error:
            raise Untraced(str(error)) from None

    __bool__ = __int__ = __float__

    def _method(self, name: str, /, *args: Any, **keywords: Any) -> Any:
        if (out := keywords.pop("out", None)) is not None:
            return stored_in(out, name, self._method(name, *args, **keywords))
        if name in SHARED and not _PYTORCH_KEYWORDS.isdisjoint(keywords):
            return call(SHARED[name], self, *args, **keywords)
        try:
            return self.owner.apply_rule(name, METHODS[name], self, *args, **keywords)
        except ValueError as error:
            if name in _PYTORCH_WAYS:
                error.add_note(f"An array has NumPy's {name}. PyTorch's is {_PYTORCH_WAYS[name]}.")
            raise

    def _operate(self, name: str, *operands: Any) -> Any:
        is_nothing = name in ("eq", "ne") and isinstance(operands[1], str | None)
        if not (is_nothing or all(map(_is_operand, operands))):
            return NotImplemented
        return self.owner.apply_rule(OPERATORS[name], METHODS[OPERATORS[name]], *operands)

    def _augmented(self, name: str, other: Any) -> Any:
        if self._first.is_scalar or self.owner.kind.is_immutable or not _is_operand(other):
            return NotImplemented  # so Python binds the name to the plain operator's result
        return self._method(name, other)

    def __getattr__(self, name: str) -> Any:
        if name in ATTRIBUTES:
            return self.owner.apply_rule(name, ATTRIBUTES[name], self)
        if hasattr(np.ndarray, name):
            self._refuse(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(np.ndarray, name):
            raise DefinitionError(f"an array's {name} cannot be set under fuser.jit: take a view")
        super().__setattr__(name, value)

    def _refuse(self, name: str) -> NoReturn:
        raise Unsupported(
            f"fuser.jit cannot trace an array's {name}: use it outside the function, and pass the "
            "result in"
        )

    @property
    def dtype(self) -> Any:
        return self._value.dtype.numpy

    @property
    def device(self) -> Any:
        return self.owner.device

    @property
    def size(self) -> Any:
        size = _Size(self.owner, product(self._value.tv.shape))
        size.array = self
        return size

    @property
    def itemsize(self) -> int:
        return self._value.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    def __getitem__(self, key: Any) -> Any:
        part = self._method("__getitem__", key)
        if part.memory is self.memory:
            part._subscript = self, key
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        origin = value._subscript if isinstance(value, ArrayProxy) else None
        if not (origin and origin[0] is self and origin[1] is key):  # as it is after `x[i] += y`
            self._method("__setitem__", key, value)

    def __matmul__(self, other: Any) -> Any:
        return self._operate("matmul", self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return self._operate("matmul", other, self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pos__(self) -> Any:
        return self._method("__pos__")

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None or not self._first.is_scalar:
            self._refuse_value()
        return self.round(digits)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy("K")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))


def writable(out: Any) -> ArrayProxy:
    if not isinstance(out, ArrayProxy):
        raise Untraced(
            "an array that is written must be an argument, or be made in the function by np.zeros "
            f"or the like, but this {type(out).__name__} is neither: pass it in"
        )
    return out


def stored_in(out: Any, name: str, result: ArrayProxy) -> ArrayProxy:
    """`out`, holding `result`. NumPy has no one rule for an `out` of another type."""
    out = writable(out)
    if out.array.is_scalar:
        raise TypeError(f"{name}: out must be an array")
    if out.shape != result.shape:
        raise NumpyValueError(f"{name}: out has the shape {out.shape}, and not {result.shape}")
    if out.dtype != result.dtype:
        raise DefinitionError(
            f"{name}: out is {out.dtype}, but under fuser.jit it must have the result's type, "
            f"{result.dtype}: write out[...] = result"
        )
    out[...] = result
    return out  # type: ignore[no-any-return]


def _bound(name: str) -> Callable[..., Any]:
    if name.startswith("__i"):
        return lambda self, other: self._augmented(name, other)
    return lambda self, /, *args, **keywords: self._method(name, *args, **keywords)


def _absent(name: str) -> property:
    """Hides what a tensor has under this name, so that `__getattr__` is asked."""
    return property(lambda self: self.__getattr__(name))


for _name in METHODS.keys() - {"__invert__"}:
    if _name.startswith("__i") or not _name.startswith("_"):
        setattr(ArrayProxy, _name, _bound(_name))
for _name in ("T", "mT", "data"):
    setattr(ArrayProxy, _name, _absent(_name))
