"""FusionDefinition: nvFuser's builder, in both its dialects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

from fuser import ops, pipeline
from fuser.cache import ProgramCache
from fuser.errors import DefinitionError
from fuser.frontend.binding import SymbolicAxes
from fuser.frontend.declarations import declare, declare_like
from fuser.frontend.recording import Log, Scalar, Tensor, Vector
from fuser.idmodel import IdModel
from fuser.ir import Fusion
from fuser.ops.promotion import as_scalar, cast_scalar, element_type
from fuser.runtime import Program, describe, resolve_device
from fuser.symbolic import DataType, Node, Number

# Keywords as older scripts spell them.
_RENAMED = {"symbolic_sizes": "shape", "output_shape": "shape", "axes": "dims", "arg1": "arg"}


def _renamed(keywords: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(name, name): value for name, value in keywords.items()}


class Operations:
    """`fd.ops`: the functions of `fuser.ops`, on handles and with no Fusion argument."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def shape(self, arg: Tensor) -> Vector:
        if not isinstance(arg, Tensor):
            raise TypeError(f"shape takes a tensor, not {type(arg).__name__}")
        return arg.shape()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in ops.OPERATIONS:
            raise AttributeError(f"fuser has no operation {name!r}: dir(fd.ops) lists them all")
        function = ops.OPERATIONS[name]
        return lambda *args, **keywords: self._log.call(function, *args, **_renamed(keywords))

    def __dir__(self) -> list[str]:
        return ["shape", *ops.OPERATIONS]


class FusionDefinition:
    """A graph of tensor operations, recorded once and run at any sizes that it allows.

    Record it in a `with` block, or in the `definition` method of a subclass.
    """

    def __init__(self) -> None:
        self._log = Log()
        self._programs = ProgramCache()
        self._is_defined = False
        self._is_broken = False
        self._takes_vectors = False
        self.ops = Operations(self._log)

    def __enter__(self) -> Self:
        if self._is_defined or self._log.is_open:
            raise DefinitionError("a FusionDefinition is defined only once: make a new one")
        self._log.is_open = True
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self._log.is_open, self._is_defined = False, True
        self._is_broken = error_type is not None

    def definition(self) -> None:
        """A subclass records its graph here, and the first use calls it."""

    @property
    def fusion(self) -> Fusion:
        """The IR as recorded, with a symbol for each size that only the inputs can tell."""
        return self._log.fusion

    def define_tensor(self, *args: Any, **keywords: Any) -> Tensor:
        """An input tensor, in either of two forms.

        define_tensor(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])
        define_tensor(sizes, strides, dtype=Float, static_sizes=False, is_cpu=False)
        """
        second = args[1] if len(args) > 1 and isinstance(args[1], Sequence) else ()
        has_strides = any(type(x) is int for x in second) and -1 not in args[0]
        if has_strides or keywords.keys() & {"sizes", "strides", "static_sizes"}:
            return self._log.tensor_input(declare_like(*args, **keywords))
        return self._log.tensor_input(declare(*args, **_renamed(keywords)))

    def from_pytorch(self, tensor: object, static_sizes: bool = False) -> Tensor:
        """An input like `tensor`, which may also be a NumPy array."""
        array = describe(tensor)
        if array is None:
            raise TypeError(f"from_pytorch takes a tensor, not {type(tensor).__name__}")
        declared = declare_like(array.shape, array.strides, array.dtype, static_sizes)
        return self._log.tensor_input(declared)

    def define_scalar(
        self, value: Number | DataType | None = None, dtype: DataType | None = None
    ) -> Scalar:
        """A constant, or with no value an input, which is Double by default."""
        if isinstance(value, DataType):
            value, dtype = None, value
        if dtype is DataType.Null:
            dtype = None
        if value is None:
            return self._log.scalar_input(dtype or DataType.Double)
        constant: Scalar = self._log.call(_constant, value, dtype)
        return constant

    define_constant = define_scalar

    def define_vector(
        self,
        values: int | Sequence[int | Scalar] = (),
        dtype: DataType = DataType.Int,
        *,
        size: int | None = None,
    ) -> Vector:
        """Some integers and Scalars as one Vector, or given a size, that many Int inputs."""
        entries = values if size is None else size
        if isinstance(entries, int):
            self._takes_vectors = True
            return Vector(self._log.scalar_input(dtype) for _ in range(entries))
        return Vector(x if isinstance(x, Scalar) else self.define_scalar(x, dtype) for x in entries)

    def add_output(
        self,
        output: Tensor,
        alias_input: Tensor | Sequence[int] | None = None,
        *,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Add a result, or write `output` into the input `alias_input` and return nothing for it.

        The second argument may also be the result's stride order.
        """
        if isinstance(alias_input, Sequence):
            alias_input, stride_order = None, alias_input
        if stride_order is not None:
            if alias_input is not None:
                raise DefinitionError(
                    "add_output: an output that is written into an input has that input's "
                    "strides; leave out stride_order"
                )
            output = self.ops.stride_order(output, stride_order)
        self._log.call(ops.output, output, alias_input)

    def execute(self, inputs: Sequence[Any], *, device: object = None) -> list[Any]:
        """The outputs, as arrays of the inputs' own kind. Compiles unless a program fits."""
        flat = self._flattened(inputs)
        return self._programs.run(flat, device, lambda axes: self.bind(flat, axes))

    def compile(
        self, inputs: Sequence[Any], device: object = None, *, symbolic_axes: SymbolicAxes = ()
    ) -> Program:
        """A program for inputs like these, and of other sizes along `symbolic_axes`.

        Those are pairs of an input's position and an axis. The program takes each entry of a
        Vector as an argument of its own.
        """
        fusion = self.bind(inputs, symbolic_axes)
        return pipeline.compile_fusion(fusion, resolve_device(device, inputs))

    def id_model(
        self, inputs: Sequence[Any], scheduled: bool = False, *, device: object = None
    ) -> IdModel:
        """The ID graphs for these inputs, before or after scheduling."""
        return pipeline.id_model(self.bind(inputs), resolve_device(device, inputs), scheduled)

    def bind(self, inputs: Sequence[Any], symbolic_axes: SymbolicAxes = ()) -> Fusion:
        """New, unscheduled IR for these inputs, which are checked against their declarations."""
        flat = self._flattened(inputs)
        if self._is_broken:
            raise DefinitionError("an error cut this FusionDefinition short: make a new one")
        if not self.fusion.outputs:
            raise DefinitionError("this FusionDefinition has no outputs: call add_output")
        return self._log.replay(flat, symbolic_axes)

    def _flattened(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if not self._is_defined:
            self._define()
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"inputs must be a list or a tuple, not {type(inputs).__name__}")
        if not self._takes_vectors:
            return inputs
        groups = (entry if isinstance(entry, list | tuple) else [entry] for entry in inputs)
        return [value for group in groups for value in group]

    def _define(self) -> None:
        if self._log.is_open:
            raise DefinitionError("this FusionDefinition is still open: leave its `with` block")
        if hasattr(self, "schedule"):
            raise DefinitionError("manual schedules are not supported yet: remove `schedule`")
        with self:
            self.definition()


def _constant(fusion: Fusion, value: Number, dtype: DataType | None) -> Node:
    scalar = as_scalar("define_scalar", value)
    return scalar if dtype is None else cast_scalar(scalar, element_type(dtype))
