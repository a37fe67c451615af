"""Build, then bind: a log of builder calls, and the handles that users hold to their results.

Each call is made at once, on a Fusion whose sizes are symbols, so that most mistakes are raised
where they are written. Binding makes the same calls again on a Fusion whose sizes are known.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from fuser import ops
from fuser.errors import DefinitionError, InputError
from fuser.frontend.binding import Binder, SymbolicAxes
from fuser.frontend.declarations import ANY_SIZE, Declaration
from fuser.frontend.operators import Operators
from fuser.ir import Fusion, TensorView, Value
from fuser.symbolic import DataType, Node, var

V = TypeVar("V", TensorView, Node)
Results = Value | tuple[Value, ...]


class Handle(Operators, Generic[V]):
    """The result of one logged call: `value` before binding, and its twin in each replay."""

    def __init__(self, log: Log, value: V) -> None:
        self.log = log
        self.value: V = value

    def dtype(self) -> DataType:
        return self.value.dtype

    def is_tensor(self) -> bool:
        return isinstance(self.value, TensorView)

    def _operate(self, name: str, *operands: Any) -> Any:
        return self.log.call(ops.OPERATIONS[name], *operands)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no value until the fusion runs: select with fd.ops.where")

    def __repr__(self) -> str:
        return repr(self.value)


class Scalar(Handle[Node]):
    """A constant, a scalar input, a size, or arithmetic on those."""


class Vector(list[Scalar]):
    """A shape, or other integer Scalars."""

    @property
    def size(self) -> int:
        return len(self)


class Tensor(Handle[TensorView]):
    @property
    def ndim(self) -> int:
        return self.value.ndim

    def size(self, dim: int) -> Scalar:
        size: Scalar = self.log.call(ops.size, self, dim)
        return size

    def shape(self) -> Vector:
        return Vector(map(self.size, range(self.ndim)))


@dataclass(frozen=True)
class Call:
    function: Callable[..., Results]  # takes the Fusion first
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def make(self, fusion: Fusion, value_of: Callable[[Handle[Any]], Value]) -> Results:
        keywords = {name: _mapped(x, value_of) for name, x in self.keywords.items()}
        return self.function(fusion, *_mapped(self.arguments, value_of), **keywords)


def _each(results: Results) -> tuple[Value, ...]:
    return results if isinstance(results, tuple) else (results,)


def _mapped(argument: Any, function: Callable[[Handle[Any]], Any]) -> Any:
    """A copy of `argument` with `function` applied to its handles."""
    if isinstance(argument, list | tuple):
        return tuple(_mapped(item, function) for item in argument)
    return function(argument) if isinstance(argument, Handle) else argument


class Log:
    def __init__(self) -> None:
        self.fusion = Fusion()
        self.is_open = False
        self._inputs: dict[Handle[Any], Declaration | DataType] = {}
        self._calls: list[tuple[Call, tuple[Handle[Any], ...]]] = []

    def scalar_input(self, dtype: DataType) -> Scalar:
        self._check_open()
        handle = Scalar(self, ops.scalar_input(self.fusion, dtype))
        self._inputs[handle] = handle.dtype()
        return handle

    def tensor_input(self, declared: Declaration) -> Tensor:
        self._check_open()
        shape = [
            var(f"in{len(self._inputs)}_size{axis}", low=0) if size == ANY_SIZE else size
            for axis, size in enumerate(declared.shape)
        ]
        flags = enumerate(declared.contiguity)
        expanded = [axis for axis, flag in flags if flag is None and declared.shape[axis] != 1]
        handle = Tensor(self, ops.input(self.fusion, shape, declared.dtype, expanded=expanded))
        self._inputs[handle] = declared
        return handle

    def call(self, function: Callable[..., Results], /, *arguments: Any, **keywords: Any) -> Any:
        """Apply an operation to handles. Lists are copied, as the caller may go on to edit them."""
        self._check_open()
        own = partial(_mapped, function=self._own)
        call = Call(function, own(arguments), {name: own(x) for name, x in keywords.items()})
        results = call.make(self.fusion, lambda handle: handle.value)
        handles = tuple(
            Tensor(self, x) if isinstance(x, TensorView) else Scalar(self, x)
            for x in _each(results)
        )
        self._calls.append((call, handles))
        return handles if isinstance(results, tuple) else handles[0]

    def replay(self, arguments: Sequence[Any], symbolic_axes: SymbolicAxes = ()) -> Fusion:
        """A new Fusion, for the sizes and strides of `arguments`."""
        if len(arguments) != len(self._inputs):
            raise InputError(
                f"the fusion takes {len(self._inputs)} inputs, but was given {len(arguments)}: "
                "pass them all, used or not, in order of definition"
            )
        binder = Binder(arguments, symbolic_axes)
        values = {handle: binder.declared(declared) for handle, declared in self._inputs.items()}
        try:
            for call, handles in self._calls:
                values.update(zip(handles, _each(call.make(binder.fusion, values.__getitem__))))
        except DefinitionError as error:
            raise InputError(f"the inputs do not fit the fusion: {error}") from error
        return binder.fusion

    def _own(self, handle: Handle[Any]) -> Handle[Any]:
        if handle.log is not self:
            raise DefinitionError(
                f"{handle} belongs to another FusionDefinition: make it an output there and an "
                "input here"
            )
        return handle

    def _check_open(self) -> None:
        if not self.is_open:
            raise DefinitionError(
                "this FusionDefinition is not being defined: add to it inside its `with` block "
                "or its `definition` method"
            )
