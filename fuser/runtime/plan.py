"""What a Program takes, allocates and launches, as plain data that keeps no Fusion alive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fuser.errors import InternalError
from fuser.ir import Fusion, TensorView
from fuser.lower.kernel import BAD_INDEX, Kernel
from fuser.runtime.device import Executable
from fuser.symbolic import DataType, Node


@dataclass(frozen=True)
class CompiledKernel:
    """One launch of a Program. The counts are those at the sizes that it was compiled for."""

    ir: Kernel = field(repr=False)
    source: str = field(repr=False)  # CUDA C++ or LLVM IR
    executable: Executable = field(repr=False)
    flops: int
    bytes_moved: int  # distinct bytes
    bytes_accessed: int
    stream: int = 0

    @property
    def checks_indices(self) -> bool:
        return any(x.node is BAD_INDEX for x in self.ir.buffers)


@dataclass(frozen=True)
class TensorSpec:
    """A tensor in global memory. Sizes and strides are expressions of the plan's symbols."""

    name: str
    dtype: DataType
    shape: tuple[Node, ...]
    strides: tuple[Node, ...]  # in elements
    alignment: int

    @staticmethod
    def of(tv: TensorView) -> TensorSpec:
        if tv.layout is None:
            raise InternalError(f"{tv} is in global memory, but has no layout")
        return TensorSpec(tv.name, tv.dtype, tv.shape, tv.layout.strides, tv.layout.alignment)


@dataclass(frozen=True)
class Plan:
    """Its symbols are the scalar inputs, and the VARs that appear bare in the inputs' shapes."""

    inputs: tuple[TensorSpec | Node, ...]
    guards: tuple[Node, ...]
    outputs: tuple[TensorSpec, ...]
    temporaries: tuple[TensorSpec, ...]
    kernels: tuple[CompiledKernel, ...]

    @staticmethod
    def of(
        fusion: Fusion, kernels: Sequence[CompiledKernel], temporaries: Sequence[TensorView]
    ) -> Plan:
        return Plan(
            tuple(x if isinstance(x, Node) else TensorSpec.of(x) for x in fusion.inputs),
            tuple(fusion.sizes.guards),
            tuple(map(TensorSpec.of, fusion.outputs)),
            tuple(map(TensorSpec.of, temporaries)),
            tuple(kernels),
        )

    def __post_init__(self) -> None:
        """Kernels find their buffers by name, and may write only what a call allocates."""
        given = [x for x in self.inputs if isinstance(x, TensorSpec)]
        fresh = [*self.outputs, *self.temporaries]
        tensors = {x.name: x for x in given + fresh}
        if len(tensors) != len(given) + len(fresh):
            raise InternalError(f"tensors share a name: {[x.name for x in given + fresh]}")
        for kernel in self.kernels:
            for buffer in (x for x in kernel.ir.buffers if x.node is not BAD_INDEX):
                tensor = tensors.get(buffer.node.arg)
                if tensor is None or (buffer.written and tensor not in fresh):
                    raise InternalError(
                        f"{kernel.ir.name} {'writes' if buffer.written else 'reads'} "
                        f"{buffer.node}, which the program does not allocate"
                    )
