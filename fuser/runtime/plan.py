"""What a Program takes, allocates and launches, as plain data that keeps no Fusion alive."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fuser.errors import InternalError
from fuser.ir import Fusion, Sizes, TensorView
from fuser.lower.count import Counts, count
from fuser.lower.gpu.seeds import SEEDS
from fuser.lower.kernel import FLAG, Kernel
from fuser.ops.moving.strides import View
from fuser.runtime.device import Executable
from fuser.runtime.libraries.arrays import Array, describe
from fuser.scheduler.params import Params
from fuser.scheduler.segmenter.delegation import LibraryCall
from fuser.symbolic import DataType, Node


@dataclass(frozen=True)
class CompiledKernel:
    """One launch of a Program. The counts are those at the sizes that it was compiled for."""

    ir: Kernel = field(repr=False)
    source: str = field(repr=False)  # CUDA C++ or LLVM IR
    executable: Executable = field(repr=False)
    sizes: Sizes = field(default_factory=Sizes, repr=False, compare=False)
    stream: int = 0

    @property
    def params(self) -> Params | None:
        """What its automatic schedule was made from. Pass them back, changed, as `params`."""
        return self.ir.params

    @property
    def flops(self) -> int:
        return self.sizes.estimate(self._counts.flops)

    @property
    def bytes_moved(self) -> int:
        """The least that memory must move: each buffer once each way."""
        return self.sizes.estimate(self._counts.distinct_bytes)

    @property
    def bytes_accessed(self) -> int:
        """By all loads and stores, repeats included."""
        return self.sizes.estimate(self._counts.bytes_accessed)

    @cached_property
    def _counts(self) -> Counts:
        return count(self.ir, with_addressing=False)

    @property
    def checks_values(self) -> bool:
        return any(x.node is FLAG for x in self.ir.buffers)


Step = CompiledKernel | LibraryCall


def accesses(step: Step) -> dict[str, bool]:
    """The names of the tensors that `step` uses, each with whether it writes them."""
    if isinstance(step, LibraryCall):
        return {x.name: x is step.result for x in (*step.operands, step.result)}
    return {x.node.arg: x.written for x in step.ir.buffers}


@dataclass(frozen=True)
class TensorSpec:
    """A tensor in global memory. Sizes and strides are expressions of the plan's symbols."""

    name: str
    dtype: DataType
    shape: tuple[Node, ...]
    strides: tuple[Node, ...]  # in elements
    alignment: int
    is_conj: bool = False

    @staticmethod
    def of(tv: TensorView) -> TensorSpec:
        if tv.layout is None:
            raise InternalError(f"{tv} is in global memory, but has no layout")
        layout = tv.layout
        return TensorSpec(
            tv.name, tv.dtype, tv.shape, layout.strides, layout.alignment, layout.is_conj
        )


@dataclass(frozen=True)
class ViewSpec:
    """A result that lies in the memory of an argument. Strides and the offset count elements."""

    position: int
    shape: tuple[Node, ...]
    strides: tuple[Node, ...]
    offset: Node
    dtype: DataType  # the argument's, unless one of the two is complex


@dataclass(frozen=True)
class Plan:
    """Everything here is an expression of the plan's *symbols*, which each call gives values.

    They are the scalar inputs, the random seeds, and the VARs that are sizes of inputs, and those
    that are `derived` from them.
    """

    inputs: tuple[TensorSpec | Node, ...]
    seeds: tuple[Node, ...]
    guards: tuple[Node, ...]
    results: tuple[TensorSpec | ViewSpec, ...]  # a TensorSpec is allocated
    temporaries: tuple[TensorSpec, ...]
    overwritten: dict[str, int]  # the names under which kernels store to inputs, with positions
    steps: tuple[Step, ...]
    checks: tuple[tuple[Node, tuple[str, str]], ...] = ()  # as in `Sizes.checks`
    derived: tuple[tuple[Node, Node], ...] = ()  # as in `Sizes.derived`
    draws: bool = True  # a plan that is only timed takes seeds of 0, and leaves generators alone
    takes_snapshots: bool = True  # of arguments that overlap an overwritten one, or refuses those

    @property
    def kernels(self) -> list[CompiledKernel]:
        return [step for step in self.steps if isinstance(step, CompiledKernel)]

    @property
    def tensors(self) -> dict[int, TensorSpec]:
        """The inputs that are tensors, by position."""
        return {at: x for at, x in enumerate(self.inputs) if isinstance(x, TensorSpec)}

    @property
    def checks_values(self) -> bool:
        return any(kernel.checks_values for kernel in self.kernels)

    @property
    def adds_in_any_order(self) -> bool:
        """Whether floats go through atomics, so that two calls may differ in their bits."""
        return any(x.atomic and x.node.dtype.is_float for y in self.kernels for x in y.ir.buffers)

    def overwrites(self, step: Step) -> bool:
        """Whether `step` stores to an input."""
        return any(accesses(step).get(name) for name in self.overwritten)

    def arrays_in(self, inputs: Sequence[object]) -> dict[int, Array]:
        """The descriptions of the tensors among a call's arguments, by position."""
        return {at: array for at in self.tensors if (array := describe(inputs[at]))}

    def argument_names(self) -> dict[str, str]:
        """For each name under which steps reach an input, the caller's variable for it."""
        positions = {spec.name: at for at, spec in self.tensors.items()} | self.overwritten
        return {name: f"in{at}" for name, at in positions.items()}

    def spec(self, name: str) -> TensorSpec:
        """The tensor whose memory steps reach under `name`."""
        if name in self.overwritten:
            return self.tensors[self.overwritten[name]]
        known = (*self.inputs, *self.results, *self.temporaries)
        return next(x for x in known if isinstance(x, TensorSpec) and x.name == name)

    @staticmethod
    def of(
        fusion: Fusion,
        steps: Sequence[Step],
        temporaries: Sequence[TensorView],
        views: Mapping[TensorView, View],
        shown: Fusion | None = None,
    ) -> Plan:
        """An aliased output lies in its input's memory, unless it is one of `temporaries`.

        A caller sees the inputs and results of `shown`, which may be complex where the steps have
        pairs of floats under the same names.
        """
        seen = shown or fusion
        positions = {x.name: at for at, x in enumerate(seen.inputs) if isinstance(x, TensorView)}
        overwritten = {
            (old if tv in temporaries else tv).name: positions[old.name]
            for tv, old in fusion.aliases.items()
        }

        def result(tv: TensorView) -> TensorSpec | ViewSpec:
            view = View.whole(seen.aliases[tv]) if tv in seen.aliases else views.get(tv)
            if view is None:
                return TensorSpec.of(tv)
            return ViewSpec(
                positions[view.source.name], tv.shape, view.strides, view.offset, tv.dtype
            )

        return Plan(
            tuple(x if isinstance(x, Node) else TensorSpec.of(x) for x in seen.inputs),
            tuple(fusion.seeds),
            tuple(fusion.sizes.guards),
            tuple(map(result, seen.results)),
            tuple(map(TensorSpec.of, temporaries)),
            overwritten,
            tuple(steps),
            tuple(fusion.sizes.checks.items()),
            tuple(fusion.sizes.derived.items()),
        )

    def __post_init__(self) -> None:
        """Steps find their buffers by name, and write only fresh or overwritten ones."""
        given = [x.name for x in self.inputs if isinstance(x, TensorSpec)]
        fresh = [x.name for x in (*self.results, *self.temporaries) if isinstance(x, TensorSpec)]
        if len({*given, *fresh}) != len(given) + len(fresh):
            raise InternalError(f"tensors share a name: {given + fresh}")
        writable = {*fresh, *self.overwritten, FLAG.arg}
        readable = {*writable, *given, SEEDS.arg}
        for step in self.steps:
            label = step.routine if isinstance(step, LibraryCall) else step.ir.name
            for name, written in accesses(step).items():
                if name not in (writable if written else readable):
                    raise InternalError(
                        f"{label} {'writes' if written else 'reads'} {name}, which the program "
                        "does not allocate"
                    )
