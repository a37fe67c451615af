"""What a traced function is given in place of its arguments.

A proxy's operators and methods are the functions of `translation`. Where Python needs the actual
value of a number, as `if` and `range` do, it gets the example's and the program gets a guard.

A change in place gives a proxy a new value, and passes up to the tensor that it was indexed
from. Any other view of the same storage is then stale, and using it is an error.
"""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any, NoReturn

import numpy as np

from fuser.errors import DefinitionError, NoArgumentError
from fuser.frontend.binding import number_type
from fuser.frontend.jit.context import TraceContext, running
from fuser.frontend.jit.pytorch.interception import Shape, symbolic_type
from fuser.frontend.operators import Operators
from fuser.frontend.translation import FUNCTIONS, Typed, example, holds, numbers, rules, updates
from fuser.ir import TensorView
from fuser.ops.extents import axis_number, product
from fuser.ops.pointwise.promotion import cast_scalar
from fuser.runtime.libraries.arrays import torch_dtype
from fuser.symbolic import DataType, Node, Number

_OF_LAYOUT = ("is_contiguous", "storage_offset", "stride")  # known only for an argument
# A program takes only plain strided tensors, and makes no others.
_OTHER_KINDS = (
    "is_meta", "is_mkldnn", "is_mps", "is_nested", "is_quantized", "is_sparse", "is_sparse_csr",
    "is_xla", "is_xpu",
)  # fmt: skip


def call(name: str, /, *args: Any, **keywords: Any) -> Any:
    """Apply the translation of PyTorch's function `name` to proxies."""
    if name.endswith("_") or keywords.pop("inplace", False):
        if not (args and isinstance(args[0], TensorProxy)):
            raise NoArgumentError(
                f"{name} would change what is no argument of the function: pass it in"
            )
        return args[0].update(name.removesuffix("_"), *args[1:], **keywords)
    proxy = first_proxy((*args, *keywords.values()))
    trace = running() if proxy is None else proxy.owner
    if trace is None:
        raise TypeError(f"fuser.{name} works on the tensors inside a function under fuser.jit")
    return trace.perform(name, args, keywords)


def _call_method(name: str, /, *args: Any, **keywords: Any) -> Any:
    rules.check_method(name, args[0].owner.unwrap((*args, *keywords.values())))
    return call(name, *args, **keywords)


def is_known(name: str) -> bool:
    return name.removesuffix("_") in FUNCTIONS


def _items(arguments: Sequence[Any]) -> Iterator[Any]:
    return (x for y in arguments for x in (y if isinstance(y, list | tuple) else (y,)))


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Some arguments, with `function` applied to each of their leaves."""
    if isinstance(value, slice):
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    if type(value) is dict:
        return {key: mapped(function, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, x) for x in value)
    return function(value)


def first_proxy(arguments: Sequence[Any]) -> Proxy | None:
    return next((x for x in _items(arguments) if isinstance(x, Proxy)), None)


def tensors_in(arguments: Sequence[Any]) -> list[TensorProxy]:
    return [x for x in _items(arguments) if isinstance(x, TensorProxy)]


class Proxy(Operators):
    owner: TraceContext
    value: Any

    def __pos__(self) -> Any:
        return self


class NumberProxy(Proxy):
    """A scalar argument or a symbolic size, with Python's arithmetic."""

    def __init__(self, trace: TraceContext, value: Node) -> None:
        self.owner, self.value = trace, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(n, int)` takes the path that it would for the number."""
        if self.value.dtype is DataType.Bool:
            return bool
        kind = float if self.value.dtype.is_float else int
        return symbolic_type(kind) if self.owner.library == "torch" else kind

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.item(), dtype)

    def __array_ufunc__(  # type: ignore[override]
        self, function: Any, method: str, *operands: Any, **keywords: Any
    ) -> Any:
        values = (x.item() if isinstance(x, NumberProxy) else x for x in operands)
        return getattr(function, method)(*values, **keywords)

    def _operate(self, name: str, *operands: Any) -> Any:
        if any(isinstance(x, complex) for x in operands):  # which is a constant of the program
            known = (x.item() if isinstance(x, NumberProxy) else x for x in operands)
            return getattr(operator, "truediv" if name == "div" else name)(*known)
        if not all(map(number_type, operands)):
            return NotImplemented
        result = numbers.operate(name, self.owner.fusion, *self.owner.unwrap(operands))
        return self.owner.wrap(result)

    def item(self) -> Number:
        return example(self.owner.fusion, self.value)

    def __bool__(self) -> bool:
        return holds(self.owner.fusion, cast_scalar(self.value, DataType.Bool))

    def __index__(self) -> int:
        return operator.index(self.item())  # type: ignore[arg-type]

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __getattr__(self, name: str) -> Any:
        if not hasattr(float if self.value.dtype.is_float else int, name):
            raise AttributeError(f"a number has no attribute {name!r}")
        return getattr(self.item(), name)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __hash__(self) -> int:
        return hash(self.item())

    def __format__(self, style: str) -> str:
        return format(self.item(), style)

    def __str__(self) -> str:
        return str(self.item())

    def __repr__(self) -> str:
        return repr(self.item() if running() is self.owner else self.value)


@dataclass(eq=False)
class Storage:
    """What a tensor shares with its views."""

    writes: int = 0
    device: str | None = None  # or else the trace's


@dataclass(frozen=True, eq=False)
class Derivation:
    """A view is `function(source, *args, **keywords)`, or that `part` of it."""

    source: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    part: int | None = None
    reads_tensor: bool = False  # whether the values of a tensor among `args` count
    is_eager: bool = False  # whether `function` also takes the caller's own arrays
    is_strided: bool = True  # whether a program can return such a view of an input


class Unsupported(DefinitionError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


def _answer(leaves: Sequence[Any], position: int, method: Callable[[Any], Any]) -> Any:
    return method(leaves[position])


def _requires_grad(leaves: Sequence[Any], position: int) -> bool:
    return getattr(leaves[position], "requires_grad", False)


def _own_attribute(leaves: Sequence[Any], position: int, name: str) -> tuple[Any, ...]:
    """One that the user has set on a tensor, or nothing."""
    own = getattr(leaves[position], "__dict__", {})
    return (own[name],) if name in own else ()


def _augmented(name: str) -> Callable[..., Any]:
    return lambda self, other: self.update(name, other)


class TensorProxy(Proxy):
    position: builtins.int | None = None  # among the leaves, if it is an argument
    parent: Derivation | None = None  # if it is a view
    _is_pytorchs = False  # or else it stands for an array
    is_detached = False  # whether it also stands for its own `detach()`

    def __init__(self, trace: TraceContext, value: Typed, storage: Storage) -> None:
        self.owner, self.memory = trace, storage
        self._value, self._writes = value, storage.writes
        self._origin: tuple[TensorProxy, Any] | None = None  # the tensor and key of a subscript

    @property
    def value(self) -> Typed:
        if self._writes != self.memory.writes:
            raise DefinitionError(
                f"{self} may share memory with a tensor that was since changed in place, which "
                "fuser.jit cannot follow: write y = y + z for y += z, or take the view afterwards"
            )
        return self._value

    def update(self, name: str, /, *args: Any, **keywords: Any) -> TensorProxy:
        """PyTorch's in-place form of the function `name`."""
        self.assign(self.owner.perform(f"{name}_", (self, *args), keywords).value)
        return self

    def assign(self, value: Typed) -> None:
        chain = [(self, value)]
        while origin := chain[-1][0]._origin:
            whole, key = origin
            chain.append(
                (whole, updates.setitem(self.owner.fusion, whole.value, key, chain[-1][1]))
            )
        self.memory.writes += 1
        for proxy, new in chain:
            proxy._value, proxy._writes = new, self.memory.writes

    def share(self, parent: Derivation) -> None:
        """Be the view that `parent` describes."""
        self.parent, self.memory = parent, parent.source.memory
        self._writes = self.memory.writes

    def restate(self, tv: TensorView) -> None:
        """Hold `tv`, which has the same values. This is no write, so views stay valid."""
        self._value = self.value.moved(tv)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """PyTorch hands over its own functions, such as `torch.cat`, when given a proxy."""
        proxy = first_proxy((*args, *(kwargs or {}).values()))
        return (
            proxy.owner.intercept(function, args, kwargs or {})
            if proxy is not None
            else NotImplemented
        )

    def _operate(self, name: str, *operands: Any) -> Any:
        if name in ("eq", "ne") and any(x is None or isinstance(x, str) for x in operands):
            return NotImplemented
        return call("remainder" if name == "mod" else name, *operands)

    def __rtruediv__(self, other: Any) -> Any:
        """PyTorch multiplies by the reciprocal, which has other bits than a quotient."""
        if self._is_pytorchs and number_type(other):
            return call("mul", call("reciprocal", self), other)
        return self._operate("div", other, self)

    def __getattr__(self, name: str) -> Any:
        if name == "owner":  # PyTorch asks for attributes before `__init__` has run
            raise AttributeError(name)
        if name in ("real", "imag"):
            return call(name, self)
        if is_known(name):
            return partial(_call_method, name, self)
        message = (
            f"fuser.jit cannot trace a tensor's {name}: use it outside the function, and pass the "
            "result in"
        )
        if self.owner.library != "torch" or name.startswith("__"):
            raise Unsupported(message)
        if name in _OTHER_KINDS:
            return False
        if name == "layout":
            return sys.modules["torch"].strided
        if name in ("H", "mH"):
            return (self.t() if name == "H" else self.mT).conj()
        # An AttributeError would make `hasattr` and `getattr` with a default answer wrongly.
        found = getattr(sys.modules["torch"].Tensor, name, None)
        if name in _OF_LAYOUT and self.position is not None:
            return partial(self._ask, name)
        if callable(found):
            return lambda *args, **keywords: self.owner.intercept(found, (self, *args), keywords)
        if found is None and self.position is not None:
            found = self.owner.call.ask(_own_attribute, self.position, name)
            if found and type(found[0]) in (bool, int, float, str, type(None)):
                return found[0]
        raise DefinitionError(message) if found else Unsupported(message)

    def _ask(self, name: str, /, *args: Any, **keywords: Any) -> Any:
        """Call a method of the argument itself, now and at each later call."""
        args = tuple(x.item() if isinstance(x, NumberProxy) else x for x in args)
        method = operator.methodcaller(name, *args, **keywords)
        return self.owner.call.ask(_answer, self.position, method)

    @property
    def place(self) -> str:
        return self.memory.device or self.owner.device

    @property
    def device(self) -> Any:
        self.owner.call.depend_on_places()
        return (
            sys.modules["torch"].device(self.place) if self.owner.library == "torch" else self.place
        )

    @property
    def is_cuda(self) -> builtins.bool:
        self.owner.call.depend_on_places()
        return self.place != "cpu"

    @property
    def is_cpu(self) -> builtins.bool:
        return not self.is_cuda

    @property
    def requires_grad(self) -> builtins.bool:
        """No operation records a gradient, so only an argument or its view can."""
        root = self
        while root.parent:
            root = root.parent.source
        if root.position is None or not self.owner.call.ask(_requires_grad, root.position):
            return False
        if root is not self or self.is_detached:
            raise DefinitionError(
                f"fuser.jit cannot tell whether {self!r} requires grad: ask the argument itself, "
                "before any detach()"
            )
        return True

    @property
    def data(self) -> TensorProxy:
        self.is_detached = True
        return self

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = tuple(map(self.owner.wrap, self._value.tv.shape))
        return Shape(sizes) if self._is_pytorchs else sizes

    @property
    def ndim(self) -> builtins.int:
        return self._value.tv.ndim

    @property
    def dtype(self) -> Any:
        """PyTorch's dtype if the function was given any of its tensors, and otherwise NumPy's."""
        dtype = self._value.dtype
        return torch_dtype(dtype) if self.owner.library == "torch" else dtype.numpy

    @property
    def T(self) -> Any:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Any:
        return self.transpose(-2, -1)

    # As properties, they cannot be assigned to in silence.
    real = property(lambda self: self.__getattr__("real"))
    imag = property(lambda self: self.__getattr__("imag"))

    def dim(self) -> builtins.int:
        return self.ndim

    def size(self, dim: builtins.int | None = None) -> Any:
        return self.shape if dim is None else self.shape[axis_number("size", dim, self.ndim)]

    def numel(self) -> Any:
        return self.owner.wrap(product(self._value.tv.shape))

    def is_floating_point(self) -> builtins.bool:
        return self._value.dtype.is_float

    def is_complex(self) -> builtins.bool:
        return self._value.dtype.is_complex

    def where(self, condition: Any, other: Any) -> Any:
        return call("where", condition, self, other)

    def to(self, *args: Any, **keywords: Any) -> Any:
        return call("to", self, *args, **keywords)

    astype = type = type_as = to
    cdouble = partialmethod(to, DataType.ComplexDouble)
    cfloat = partialmethod(to, DataType.ComplexFloat)
    double = partialmethod(to, DataType.Double)
    float = partialmethod(to, DataType.Float)
    half = partialmethod(to, DataType.Half)
    bfloat16 = partialmethod(to, DataType.BFloat16)
    long = partialmethod(to, DataType.Int)
    int = partialmethod(to, DataType.Int32)
    short = partialmethod(to, DataType.Int16)
    char = partialmethod(to, DataType.Int8)
    byte = partialmethod(to, DataType.UInt8)
    bool = partialmethod(to, DataType.Bool)

    def __getitem__(self, key: Any) -> Any:
        part = call("getitem", self, key)
        if part is not self and part.memory is self.memory:
            part._origin = self, self.owner.unwrap(key)
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        self.assign(call("setitem", self, key, value).value)

    def __matmul__(self, other: Any) -> Any:
        return call("matmul", self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return call("matmul", other, self)

    __iadd__, __isub__, __imul__ = map(_augmented, ("add", "sub", "mul"))
    __itruediv__, __ifloordiv__ = map(_augmented, ("div", "floor_divide"))
    __imod__, __ipow__ = map(_augmented, ("remainder", "pow"))
    __iand__, __ior__, __ixor__ = map(_augmented, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __ilshift__, __irshift__ = map(_augmented, ("bitwise_left_shift", "bitwise_right_shift"))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        """Without this, NumPy would take the tensor apart as a sequence, element by element."""
        raise DefinitionError(
            f"NumPy asked for the values of {self}, which has none while it is traced: use its "
            "methods, or a function of fuser's or PyTorch's, such as fuser.cat"
        )

    def __iter__(self) -> Iterator[Any]:
        yield from self.unbind()

    def __len__(self) -> builtins.int:
        return operator.index(self.size(0))

    def _refuse_value(self) -> NoReturn:
        raise DefinitionError(
            f"{self} has no value while the function is traced: keep it a tensor, and select "
            "with fuser.where"
        )

    __bool__ = __index__ = __int__ = __float__ = item = tolist = numpy = _refuse_value

    def __repr__(self) -> str:
        tv = self._value.tv
        return f"{tv.name}<{self._value.dtype.name}>{list(tv.shape)}"
