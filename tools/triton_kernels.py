"""Liger Kernel's Triton kernels as peers for `tools.bench_cuda --triton`. Needs the bench extra.

Each is compiled ahead of time for sm_90, with the block size and warps that Liger would launch,
and with the hints that Triton's JIT would derive from the arguments.

Triton's `exp` and `/` are approximations. Two kernels here are Liger's problems with CUDA's own
`expf` and IEEE division, which are about as accurate as fuser's, to show what that costs.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from liger_kernel.ops import rms_norm, rope, softmax, swiglu
from liger_kernel.ops.utils import calculate_settings
from torch.nn import functional
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from fuser import DataType, sim
from tools.workloads.base import BF16, F32, Workload, noise
from tools.workloads.built import columns, row_mean

_POINTERS = {BF16: "*bf16", F32: "*fp32"}


@dataclass(frozen=True)
class Launch:
    """A Triton kernel with one program for each row, and the tensors that it leaves results in."""

    kernel: Any
    arguments: list[Any]
    warps: int
    results: list[torch.Tensor]


def rope_problem(rows: int) -> tuple[Workload, Launch]:
    """Llama 3's heads. Tables of float32 make Liger compute in that type, as fuser does."""

    def reference(q, k, cos, sin):
        halves = (x.float().chunk(2, -1) for x in (q, k))
        return tuple(
            torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(BF16) for a, b in halves
        )

    def build(ops, q, k, cos, sin):
        def turn(x):
            a, b = columns(ops, x, 0, 64), columns(ops, x, 64, 128)
            return ops.cast(ops.cat([a * cos - b * sin, b * cos + a * sin], -1), DataType.BFloat16)

        return turn(q), turn(k)

    cos, sin = (noise(rows, 1, 64, dtype=F32) for _ in range(2))
    inputs = [noise(rows, 32, 128), noise(rows, 8, 128), cos, sin]
    q, k = (x.clone() for x in inputs[:2])  # Liger works in place
    constants = [1, 1, 32, 8, 128, 32, 8, 128, 128, 128, 32, False]
    arguments = [q, 4096, k, 1024, cos, 64, sin, 64, rows, *constants]
    return Workload(inputs, reference, build), Launch(rope._triton_rope, arguments, 4, [q, k])


def rms_norm_problem(rows: int) -> tuple[Workload, Launch]:
    """All in float32 until the store, and with the reciprocal root kept for the backward pass."""

    def reference(x, weight):
        rstd = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
        return (x * rstd * (1 + weight.float())).to(BF16), rstd

    def build(ops, x, weight):
        rstd = ops.rsqrt(row_mean(ops, x * x) + 1e-6)
        return ops.cast(x * rstd * (1.0 + weight), DataType.BFloat16), rstd

    x, weight = noise(rows, 4096), noise(4096)
    y, rstd = torch.empty_like(x), torch.empty(rows, 1)
    block, warps = calculate_settings(4096)
    gemma = rms_norm._CASTING_MODE_GEMMA.value
    arguments = [y, 4096, x, 4096, weight, 1, rstd, 1, 4096, 1e-6, 1.0, gemma, True, block]
    launch = Launch(rms_norm._rms_norm_forward_kernel, arguments, warps, [y, rstd])
    return Workload([x, weight], reference, build), launch


def swiglu_problem(rows: int) -> tuple[Workload, Launch]:
    def reference(gate, up):
        return ((functional.silu(gate.float()) * up).to(BF16),)

    def build(ops, gate, up):
        return (ops.cast(ops.silu(gate) * up, DataType.BFloat16),)

    gate, up = noise(rows, 8192), noise(rows, 8192)
    y = torch.empty_like(up)
    block, warps = calculate_settings(8192)
    launch = Launch(
        swiglu._swiglu_forward_kernel, [gate, up, y, 8192, 1.0, 8192, block], warps, [y]
    )
    return Workload([gate, up], reference, build), launch


def softmax_problem(rows: int) -> tuple[Workload, Launch]:
    def build(ops, x):
        weights = ops.exp(x - ops.max(x, [-1], keepdim=True))
        return (weights / ops.sum(weights, [-1], keepdim=True),)

    x = noise(rows, 4096, dtype=F32)
    y = torch.empty_like(x)
    block, warps = calculate_settings(4096)
    kernel = softmax._softmax_single_block_forward_kernel
    workload = Workload([x], lambda x: (torch.softmax(x, -1),), build, magnitude=1 / 4096)
    return workload, Launch(kernel, [y, 4096, x, 4096, 4096, block], warps, [y])


@triton.jit
def precise_swiglu(gate, up, y, length: tl.constexpr):
    at = tl.program_id(0) * length + tl.arange(0, length)
    x = tl.load(gate + at).to(tl.float32)
    silu = tl.div_rn(x, 1 + libdevice.exp(-x)).to(tl.bfloat16)
    tl.store(y + at, silu * tl.load(up + at))


@triton.jit
def precise_softmax(y, x, length: tl.constexpr):
    at = tl.program_id(0) * length + tl.arange(0, length)
    row = tl.load(x + at)
    weights = libdevice.exp(row - tl.max(row, 0))
    tl.store(y + at, tl.div_rn(weights, tl.sum(weights, 0)))


def precise(problem: Callable[[int], tuple[Workload, Launch]], kernel: Any):
    """`problem` for a kernel that takes the same tensors and the length of a row."""

    def make(rows: int) -> tuple[Workload, Launch]:
        workload, launch = problem(rows)
        tensors = [x for x in launch.arguments if isinstance(x, torch.Tensor)]
        return workload, replace(launch, kernel=kernel, arguments=[*tensors, tensors[0].shape[1]])

    return make


PROBLEMS: dict[str, Callable[[int], tuple[Workload, Launch]]] = {
    "RoPE": rope_problem,
    "RMSNorm": rms_norm_problem,
    "SwiGLU": swiglu_problem,
    "softmax": softmax_problem,
    "SwiGLU, precise": precise(swiglu_problem, precise_swiglu),
    "softmax, precise": precise(softmax_problem, precise_softmax),
}


def simulate(launch: Launch, rows: int) -> sim.Counts:
    signature, constants, hints = {}, {}, {}
    memory, packed = sim.Memory(), []
    for at, (parameter, x) in enumerate(zip(launch.kernel.params, launch.arguments, strict=True)):
        name = parameter.name
        if parameter.is_constexpr or (isinstance(x, int) and x == 1):
            signature[name], constants[name] = "constexpr", x
        elif isinstance(x, float):
            signature[name] = "fp32"
            packed.append(struct.pack("f", x))
        else:
            if isinstance(x, int):
                signature[name], number, form = "i32", x, "i"
            else:
                signature[name], number, form = _POINTERS[x.dtype], x.data_ptr(), "Q"
                memory.map(number, x.nbytes, name, writable=True)
            packed.append(struct.pack(form, number))
            if number % 16 == 0:
                hints[at,] = [["tt.divisibility", 16]]
    compiled = triton.compile(
        ASTSource(launch.kernel, signature, constants, hints),
        target=GPUTarget("cuda", 90, 32),
        options={"num_warps": launch.warps},
    )
    return sim.launch(
        sim.parse(compiled.asm["ptx"]),
        compiled.metadata.name,
        (rows, 1, 1),
        (32 * launch.warps, 1, 1),
        [*packed, bytes(8), bytes(8)],  # Triton's two scratch pointers, unused here
        memory,
        shared_bytes=compiled.metadata.shared,
        profile=True,
    )
