"""What a workload is, and the registry of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fuser import FusionDefinition, jit

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
_random = torch.Generator().manual_seed(0)


class Traced:
    """A PyTorch function under `fuser.jit`, to be used as a `FusionDefinition` is."""

    def __init__(self, function: Callable[..., tuple]) -> None:
        self._jitted = functools.cache(lambda **options: jit(function, **options))
        self.bind = self._jitted().bind

    def execute(self, inputs, **options):
        return self._jitted(**options)(*inputs)

    def compile(self, inputs, device=None, symbolic_axes=(), **options):
        return self._jitted(**options).compile(*inputs, device=device, symbolic_axes=symbolic_axes)


@dataclass(frozen=True)
class Workload:
    inputs: list[torch.Tensor]
    reference: Callable[..., tuple[torch.Tensor, ...]]  # also what the PyTorch peers run
    # The same, from `fd.ops` and the declared inputs. Without it, the reference is traced.
    build: Callable[..., tuple] | None = None
    # The size of the terms behind a float32 result: for a sum, the root of their sum of squares.
    # Rounding errors follow that, however small the result itself happens to be.
    magnitude: float = 1.0

    def define(self, inputs: list[torch.Tensor] | None = None) -> FusionDefinition | Traced:
        """The fusion, declared with the strides of `inputs`."""
        if self.build is None:
            return Traced(self.reference)
        with FusionDefinition() as fd:
            declared = [fd.from_pytorch(tensor) for tensor in inputs or self.inputs]
            for output in self.build(fd.ops, *declared):
                fd.add_output(output)
        return fd

    def check(self, results, inputs: list[torch.Tensor] | None = None) -> None:
        """Compare values, shapes and types with eager PyTorch's."""
        expected = self.reference(*(inputs or self.inputs))
        for result, wanted in zip(results, expected, strict=True):
            # PyTorch's default tolerances, which are meant for terms of magnitude 1.
            scaled = {"rtol": 1.3e-6, "atol": 1e-5 * self.magnitude} if wanted.dtype is F32 else {}
            torch.testing.assert_close(result, wanted, **scaled)


WORKLOADS: dict[str, Callable[..., Workload]] = {}


def workload(make: Callable[..., Workload]) -> Callable[..., Workload]:
    WORKLOADS[make.__name__] = make
    return make


def noise(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape, generator=_random).to(dtype)


def uniform(*shape: int) -> torch.Tensor:
    return torch.rand(shape, generator=_random)


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=dtype, generator=_random)
