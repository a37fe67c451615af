"""A program's estimate beside its limit: its launches, plus the bytes that must move."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch

import fuser
from fuser.frontend.jit import traces
from fuser.frontend.translation.pointwise.casts import ON_GPU
from fuser.runtime.plan import TensorSpec
from fuser.runtime.program import Program
from fuser.sim.timing import H100, Estimate


@dataclass(frozen=True)
class Result:
    program: Program
    estimate: Estimate
    nbytes: int  # each input read once, and each result written once

    @property
    def limit(self) -> float:
        launches = len(self.estimate.kernels) * (H100.launch + H100.gap)
        return launches + self.nbytes / H100.memory_rate

    @property
    def ratio(self) -> float:
        return self.estimate.seconds / self.limit

    def kernel_lines(self, with_source: bool = False) -> Iterator[str]:
        for kernel, time in zip(self.program.kernels, self.estimate.kernels):
            binary, grid = kernel.executable.binary, map(kernel.sizes.estimate, kernel.ir.grid)
            spills = f", {binary.spill_bytes} bytes spilled" if binary.spill_bytes else ""
            parts = (f"{x} {y * 1e6:.1f}" for x, y in time.parts.items() if y > 0.2 * time.seconds)
            yield (
                f"{time.seconds * 1e6:13.1f}  {time.limit}: grid {_shape(grid)}, block "
                f"{_shape(kernel.ir.block)}, {binary.registers} registers{spills} "
                f"({', '.join(parts)})"
            )
            if with_source:
                yield from (str(kernel.params), kernel.source)


def compile_for_sim(
    function: Callable[..., object], inputs: Sequence[torch.Tensor], symbolic: bool = False
) -> Program:
    """With `symbolic`, every size but 1 is a symbol.

    The inputs are the host's, but their ops are translated as those of CUDA tensors would be.
    """
    axes = [(at, axis) for at, x in enumerate(inputs) for axis, n in enumerate(x.shape) if n > 1]
    compile = partial(fuser.jit(function).compile, device="sim", symbolic_axes=axes * symbolic)
    context = copy_context()
    context.run(ON_GPU.set, True)
    with patch.object(traces, "ON_GPU", ContextVar("which the trace sets instead")):
        return context.run(compile, *inputs)


def judge(
    function: Callable[..., object], inputs: Sequence[torch.Tensor], symbolic: bool = False
) -> Result:
    program = compile_for_sim(function, inputs, symbolic)
    nbytes = sum(x.nbytes for x in inputs)
    for spec in program.plan.results:
        if isinstance(spec, TensorSpec) and program.kernels:
            shape = torch.Size(map(program.kernels[0].sizes.estimate, spec.shape))
            nbytes += shape.numel() * spec.dtype.itemsize
    return Result(program, program.estimate(), nbytes)


def _shape(extents) -> str:
    return "x".join(map(str, extents)).removesuffix("x1").removesuffix("x1")
