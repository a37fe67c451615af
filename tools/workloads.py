"""The workloads by which speed is judged: each through the builder, and in plain PyTorch.

`WORKLOADS[name](rows)` scales only the outer extent; without `rows` it has its benchmark size.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from fuser import DataType, FusionDefinition

BF16 = torch.bfloat16
_random = torch.Generator().manual_seed(0)


@dataclass(frozen=True)
class Workload:
    inputs: list[torch.Tensor]
    reference: Callable[..., tuple[torch.Tensor, ...]]  # also what the PyTorch peers run
    build: Callable[..., tuple]  # the same, from `fd.ops` and the declared inputs

    def define(self, inputs: list[torch.Tensor] | None = None) -> FusionDefinition:
        """The fusion, declared with the strides of `inputs`."""
        with FusionDefinition() as fd:
            declared = [fd.from_pytorch(tensor) for tensor in inputs or self.inputs]
            for output in self.build(fd.ops, *declared):
                fd.add_output(output)
        return fd

    def check(self, results, inputs: list[torch.Tensor] | None = None) -> None:
        """Compare values, shapes and types with eager PyTorch's."""
        torch.testing.assert_close(tuple(results), self.reference(*(inputs or self.inputs)))


WORKLOADS: dict[str, Callable[..., Workload]] = {}


def workload(make: Callable[..., Workload]) -> Callable[..., Workload]:
    WORKLOADS[make.__name__] = make
    return make


def noise(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape, generator=_random).to(dtype)


def columns(ops, x, start, end, step=1):
    """`x[..., start:end:step]`"""
    leading = x.ndim - 1
    ends = [x.size(axis) for axis in range(leading)]
    return ops.slice(x, [*[0] * leading, start], [*ends, end], [*[1] * leading, step])


def by_head(ops, x, heads, size):
    return ops.permute(ops.reshape(x, [x.size(0), x.size(1), heads, size]), [0, 2, 1, 3])


def rope(ops, x, cos, sin, size):
    x = ops.cast(x, DataType.Float)
    low, high = columns(ops, x, 0, size // 2), columns(ops, x, size // 2, size)
    return ops.cast(x * cos + ops.cat([-high, low], -1) * sin, DataType.BFloat16)


def torch_by_head(x, size):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def torch_rope(x, cos, sin):
    x = x.float()
    half = x.shape[-1] // 2
    return (x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin).to(BF16)


@workload
def rope_llama3(rows: int = 4096) -> Workload:
    """Llama 3: 32 query heads, and 8 key heads that are each repeated four times."""

    def reference(q, k, cos, sin):
        q, k = (torch_rope(torch_by_head(x, 128), cos, sin) for x in (q, k))
        return q, k[:, :, None].expand(1, 8, 4, rows, 128).reshape(1, 32, rows, 128)

    def build(ops, q, k, cos, sin):
        tokens = q.size(1)
        q = rope(ops, by_head(ops, q, 32, 128), cos, sin, 128)
        k = rope(ops, by_head(ops, k, 8, 128), cos, sin, 128)
        repeated = ops.broadcast_in_dim(k, [1, 8, 4, tokens, 128], [0, 1, 3, 4])
        return q, ops.reshape(repeated, [1, 32, tokens, 128])

    inputs = [noise(1, rows, 4096), noise(1, rows, 1024), noise(rows, 128), noise(rows, 128)]
    return Workload(inputs, reference, build)


@workload
def rope_packed_partial(rows: int = 4096) -> Workload:
    """q and k are thirds of one projection, and 64 of each head's 96 values turn."""

    def reference(qkv, cos, sin):
        parts = (torch_by_head(qkv[..., start : start + 3072], 96) for start in (0, 3072))
        return tuple(torch.cat((torch_rope(x[..., :64], cos, sin), x[..., 64:]), -1) for x in parts)

    def build(ops, qkv, cos, sin):
        def turn(x):
            turned = rope(ops, columns(ops, x, 0, 64), cos, sin, 64)
            return ops.cat([turned, columns(ops, x, 64, 96)], -1)

        parts = (columns(ops, qkv, start, start + 3072) for start in (0, 3072))
        return tuple(turn(by_head(ops, x, 32, 96)) for x in parts)

    return Workload([noise(1, rows, 9216), noise(rows, 64), noise(rows, 64)], reference, build)


@workload
def rope_interleaved(rows: int = 4096) -> Workload:
    """GPT-J: each pair of neighbours turns."""

    def reference(x, cos, sin):
        a, b = x[..., 0::2].float(), x[..., 1::2].float()
        return (torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2).to(BF16),)

    def build(ops, x, cos, sin):
        a, b = (columns(ops, x, start, 128, step=2) for start in (0, 1))
        turned = (a * cos - b * sin, b * cos + a * sin)
        pairs = ops.cat([ops.broadcast(part, [False] * 4 + [True]) for part in turned], -1)
        return (ops.cast(ops.reshape(pairs, x.shape()), DataType.BFloat16),)

    inputs = [noise(1, rows, 32, 128), noise(rows, 1, 64), noise(rows, 1, 64)]
    return Workload(inputs, reference, build)


@workload
def swiglu(rows: int = 2048) -> Workload:
    def reference(x):
        return ((functional.silu(x[:, :8192].float()) * x[:, 8192:].float()).to(BF16),)

    def build(ops, x):
        gate = ops.cast(columns(ops, x, 0, 8192), DataType.Float)
        return (ops.cast(ops.silu(gate) * columns(ops, x, 8192, 16384), DataType.BFloat16),)

    return Workload([noise(rows, 16384)], reference, build)


@workload
def bias_gelu(rows: int = 4096) -> Workload:
    def reference(x, bias):
        return (functional.gelu(x + bias, approximate="tanh"),)

    def build(ops, x, bias):
        y = x + bias
        return (0.5 * y * (1.0 + ops.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y))),)

    inputs = [noise(rows, 3072, dtype=torch.float32), noise(3072, dtype=torch.float32)]
    return Workload(inputs, reference, build)


@workload
def decode_rope(rows: int = 1) -> Workload:
    """One token, so that only the cost of a call counts."""
    return rope_llama3(rows)
