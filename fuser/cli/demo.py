"""Llama 3's rotary position embedding, compiled and checked against NumPy."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from ml_dtypes import bfloat16

from fuser.errors import InternalError
from fuser.frontend import FusionDefinition
from fuser.runtime.loading import cache_info
from fuser.symbolic import DataType

T = TypeVar("T")
QUERY_HEADS, KEY_HEADS, HEAD = 32, 8, 128
REPEATS = QUERY_HEADS // KEY_HEADS


def demo(tokens: int, device: str) -> None:
    inputs = _inputs(tokens)
    before = cache_info().compiles
    program, compiling = _timed(lambda: _define(inputs).compile(inputs, device), runs=1)
    made = "compiled" if cache_info().compiles > before else "loaded from disk"
    print(f"Llama 3 RoPE on {tokens} tokens of bfloat16, {made} in {compiling:.0f} ms")
    print(program.explain())

    simt = program.device.target.simt
    results, ours = _timed(lambda: program(*inputs), runs=1 if simt else 10)
    expected, theirs = _timed(lambda: _with_numpy(*inputs), runs=3)
    if not all(map(np.array_equal, results, expected)):
        raise InternalError("the kernel's results differ from NumPy's: please report this")
    print("The results equal NumPy's.")
    if device == "sim":
        print("The simulator checks a CUDA kernel, but says nothing of its speed.")
    elif simt:  # a call's own time would be mostly that of the copies
        print(program.profile(inputs))
    else:
        moved = sum(kernel.bytes_moved for kernel in program.kernels)
        print(f"fuser {ours:9.2f} ms   {moved / ours / 1e6:.1f} GB/s")
        print(f"NumPy {theirs:9.2f} ms   {theirs / ours:.1f} times as long")


def _inputs(tokens: int) -> list[Any]:
    random = np.random.default_rng(0)
    q, k = (random.standard_normal((tokens, n, HEAD), np.float32) for n in (QUERY_HEADS, KEY_HEADS))
    angles = np.outer(np.arange(tokens), np.tile(500_000 ** -(np.arange(0, HEAD, 2) / HEAD), 2))
    return [x.astype(bfloat16) for x in (q, k, np.cos(angles), np.sin(angles))]


def _define(inputs: list[Any]) -> FusionDefinition:
    with FusionDefinition() as fd:
        q, k, cos, sin = map(fd.from_pytorch, inputs)
        tokens = q.size(0)

        def rope(x: Any, heads: int) -> Any:
            x = fd.ops.cast(fd.ops.permute(x, [1, 0, 2]), DataType.Float)
            low = fd.ops.slice(x, [0, 0, 0], [heads, tokens, HEAD // 2])
            high = fd.ops.slice(x, [0, 0, HEAD // 2], [heads, tokens, HEAD])
            return fd.ops.cast(x * cos + fd.ops.cat([-high, low], -1) * sin, DataType.BFloat16)

        fd.add_output(rope(q, QUERY_HEADS))
        shape = [KEY_HEADS, REPEATS, tokens, HEAD]
        repeated = fd.ops.broadcast_in_dim(rope(k, KEY_HEADS), shape, [0, 2, 3])
        fd.add_output(fd.ops.reshape(repeated, [QUERY_HEADS, tokens, HEAD]))
    return fd


def _with_numpy(q: Any, k: Any, cos: Any, sin: Any) -> list[Any]:
    def rope(x: Any) -> Any:
        x = x.transpose(1, 0, 2).astype(np.float32)
        turned = np.concatenate([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)
        return (x * cos.astype(np.float32) + turned * sin.astype(np.float32)).astype(bfloat16)

    return [rope(q), np.repeat(rope(k), REPEATS, axis=0)]


def _timed(call: Callable[[], T], runs: int) -> tuple[T, float]:
    """The result, and the best time in milliseconds."""
    best = float("inf")
    for _ in range(runs):
        start = time.perf_counter()
        result = call()
        best = min(best, time.perf_counter() - start)
    return result, 1e3 * best
