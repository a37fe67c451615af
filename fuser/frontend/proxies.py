"""What a traced function is given in place of its arguments.

A proxy's operators and methods are the functions of `translation`. Where Python needs the actual
value of a number, as `if` and `range` do, it gets the example's and the program gets a guard.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any, NoReturn

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.binding import number_type
from fuser.frontend.operators import Operators
from fuser.frontend.translation import FUNCTIONS, Typed, example
from fuser.ir import Fusion
from fuser.ops.extents import axis_number, product
from fuser.ops.promotion import as_scalar, cast_scalar
from fuser.runtime.arrays import Library, torch_dtype
from fuser.symbolic import DataType, Node, Number

_PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "pow": operator.pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
}


@dataclass(frozen=True)
class Trace:
    """One run of a function on proxies."""

    fusion: Fusion
    library: Library  # whose dtypes the proxies show

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        token = _running.set(self)
        try:
            return function(*self.wrap(arguments))
        finally:
            _running.reset(token)

    def wrap(self, value: Any) -> Any:
        """`value` as the traced function sees it: a constant is an ordinary number."""
        if isinstance(value, tuple):
            return tuple(map(self.wrap, value))
        if isinstance(value, Typed):
            return TensorProxy(self, value)
        return value.arg if value.is_const else NumberProxy(self, value)

    def unwrap(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            items = map(self.unwrap, value)
            return list(items) if isinstance(value, list) else tuple(items)
        if isinstance(value, slice):
            return slice(*self.unwrap((value.start, value.stop, value.step)))
        if not isinstance(value, Proxy):
            return value
        if value.trace is not self:
            raise DefinitionError(
                f"{value} was kept from another call of a jit function: pass it as an argument"
            )
        return value.value


# A function such as `fuser.arange` has no proxy among its arguments to say where it belongs.
_running: ContextVar[Trace | None] = ContextVar("trace", default=None)


def call(name: str, /, *args: Any, **keywords: Any) -> Any:
    """Apply the translation of PyTorch's function `name` to proxies."""
    proxy = first_proxy((*args, *keywords.values()))
    trace = _running.get() if proxy is None else proxy.trace
    if trace is None:
        raise TypeError(f"fuser.{name} works on the tensors inside a function under fuser.jit")
    keywords = {keyword: trace.unwrap(value) for keyword, value in keywords.items()}
    return trace.wrap(FUNCTIONS[name](trace.fusion, *trace.unwrap(args), **keywords))


def first_proxy(arguments: tuple[Any, ...]) -> Proxy | None:
    for argument in arguments:
        for item in argument if isinstance(argument, list | tuple) else (argument,):
            if isinstance(item, Proxy):
                return item
    return None


class Proxy(Operators):
    def __init__(self, trace: Trace, value: Any) -> None:
        self.trace, self.value = trace, value


class NumberProxy(Proxy):
    """A scalar argument or a symbolic size, with Python's arithmetic in 64 bits."""

    value: Node

    def _operate(self, name: str, *operands: Any) -> Any:
        if not all(isinstance(x, NumberProxy) or number_type(x) for x in operands):
            return NotImplemented
        if name in _PYTHON_OPERATORS:  # Python's meaning depends on the values
            numbers = (x.item() if isinstance(x, NumberProxy) else x for x in operands)
            return _PYTHON_OPERATORS[name](*numbers)
        nodes = [as_scalar(name, x) for x in self.trace.unwrap(operands)]
        if name == "div":
            nodes = [cast_scalar(x, DataType.Double) for x in nodes]
        nodes = [cast_scalar(x, DataType.Int) if x.dtype is DataType.Bool else x for x in nodes]
        operation = ops.OPERATIONS["remainder" if name == "mod" else name]
        return self.trace.wrap(operation(self.trace.fusion, *nodes))

    def item(self) -> Number:
        return example(self.trace.fusion, self.value)

    def __bool__(self) -> bool:
        return bool(self.trace.fusion.sizes.decide(cast_scalar(self.value, DataType.Bool)))

    def __index__(self) -> int:
        return operator.index(self.item())  # type: ignore[arg-type]

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __hash__(self) -> int:
        return hash(self.item())

    def __repr__(self) -> str:
        return repr(self.value)


class TensorProxy(Proxy):
    value: Typed

    def _operate(self, name: str, *operands: Any) -> Any:
        return call("remainder" if name == "mod" else name, *operands)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in FUNCTIONS:
            raise AttributeError(f"tensors under fuser.jit have no attribute {name!r}")
        return partial(call, name, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """PyTorch hands over its own functions, such as `torch.cat`, when given a proxy."""
        if function.__name__ not in FUNCTIONS:
            raise DefinitionError(
                f"fuser.jit cannot trace PyTorch's {function.__name__}: call it outside the "
                "function, and pass the result in"
            )
        return call(function.__name__, *args, **(kwargs or {}))

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(self.trace.wrap, self.value.tv.shape))

    @property
    def ndim(self) -> builtins.int:
        return self.value.tv.ndim

    @property
    def dtype(self) -> Any:
        """PyTorch's dtype if the function was given any of its tensors, and otherwise NumPy's."""
        dtype = self.value.dtype
        return torch_dtype(dtype) if self.trace.library == "torch" else dtype.numpy

    @property
    def T(self) -> Any:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Any:
        return self.transpose(-2, -1)

    def dim(self) -> builtins.int:
        return self.ndim

    def size(self, dim: builtins.int | None = None) -> Any:
        return self.shape if dim is None else self.shape[axis_number("size", dim, self.ndim)]

    def numel(self) -> Any:
        return self.trace.wrap(product(self.value.tv.shape))

    def where(self, condition: Any, other: Any) -> Any:
        return call("where", condition, self, other)

    def to(self, dtype: Any) -> Any:
        return call("to", self, dtype)

    astype = type_as = to
    double = partialmethod(to, DataType.Double)
    float = partialmethod(to, DataType.Float)
    half = partialmethod(to, DataType.Half)
    bfloat16 = partialmethod(to, DataType.BFloat16)
    long = partialmethod(to, DataType.Int)
    int = partialmethod(to, DataType.Int32)
    bool = partialmethod(to, DataType.Bool)

    def __getitem__(self, key: Any) -> Any:
        return call("getitem", self, key)

    def _refuse_in_place(self, *operands: Any) -> NoReturn:
        # Left to Python, `x += y` would rebind x, where PyTorch also changes every view of it.
        raise DefinitionError(
            f"{self} cannot be changed in place under fuser.jit: write x = x + y, or build the "
            "result with fuser.where or fuser.cat"
        )

    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = _refuse_in_place
    __imod__ = __ipow__ = __iand__ = __ior__ = __ixor__ = _refuse_in_place
    __ilshift__ = __irshift__ = _refuse_in_place

    def __iter__(self) -> Iterator[Any]:
        yield from self.unbind()

    def __len__(self) -> builtins.int:
        return operator.index(self.size(0))

    def __bool__(self) -> builtins.bool:
        raise DefinitionError(
            f"{self} has no value while the function is traced: select with fuser.where"
        )

    def __repr__(self) -> str:
        return f"{self.value.tv.name}<{self.value.dtype.name}>{list(self.value.tv.shape)}"
