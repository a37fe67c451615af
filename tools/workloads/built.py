"""Workloads that are written twice: through the builder, and in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch.nn import functional

from fuser import DataType
from tools.workloads.base import BF16, F32, Workload, integers, noise, uniform, workload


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


def row_mean(ops, x):
    return ops.sum(x, [-1], keepdim=True) / x.size(-1)


def rms_norm(ops, x, weight):
    return x * ops.rsqrt(row_mean(ops, x * x) + 1e-6) * weight


def torch_rms_norm(x, weight):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight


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
def rope_llama3_backward(rows: int = 4096) -> Workload:
    """The gradient of `rope_llama3`, as autograd leaves it: repeats are summed, and pads added."""

    def reference(dq, dk, cos, sin):
        def turn_back(grad):
            crossed = grad * sin
            low = functional.pad(crossed[..., 64:], (0, 64))
            high = functional.pad(-crossed[..., :64], (64, 0))
            return (grad * cos + low + high).to(BF16).transpose(1, 2).reshape(1, rows, -1)

        return turn_back(dq.float()), turn_back(dk.float().view(1, 8, 4, rows, 128).sum(2))

    def build(ops, dq, dk, cos, sin):
        tokens = dq.size(2)

        def turn_back(grad, heads):
            crossed = grad * sin
            low = ops.pad(columns(ops, crossed, 64, 128), [0, 64])
            high = ops.pad(-columns(ops, crossed, 0, 64), [64, 0])
            total = ops.cast(grad * cos + low + high, DataType.BFloat16)
            return ops.reshape(ops.permute(total, [0, 2, 1, 3]), [1, tokens, heads * 128])

        dq, dk = (ops.cast(grad, DataType.Float) for grad in (dq, dk))
        summed = ops.sum(ops.reshape(dk, [1, 8, 4, tokens, 128]), [2])
        return turn_back(dq, 32), turn_back(summed, 8)

    inputs = [noise(1, 32, rows, 128), noise(1, 32, rows, 128), noise(rows, 128), noise(rows, 128)]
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
def qk_norm_rope(rows: int = 4096) -> Workload:
    """Qwen3: an RMS norm over each head, and then the rotation."""

    def reference(q, weight, cos, sin):
        return (torch_rope(torch_rms_norm(torch_by_head(q, 128).float(), weight), cos, sin),)

    def build(ops, q, weight, cos, sin):
        heads = ops.cast(by_head(ops, q, 32, 128), DataType.Float)
        return (rope(ops, rms_norm(ops, heads, weight), cos, sin, 128),)

    inputs = [noise(1, rows, 4096), noise(128), noise(rows, 128), noise(rows, 128)]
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

    return Workload([noise(rows, 3072, dtype=F32), noise(3072, dtype=F32)], reference, build)


@workload
def add_rms_norm(rows: int = 4096) -> Workload:
    """A residual connection, returned both as it is and normalised."""

    def reference(x, residual, weight):
        stream = x.float() + residual
        return torch_rms_norm(stream, weight).to(BF16), stream.to(BF16)

    def build(ops, x, residual, weight):
        stream = x + residual
        return tuple(
            ops.cast(y, DataType.BFloat16) for y in (rms_norm(ops, stream, weight), stream)
        )

    return Workload([noise(rows, 4096), noise(rows, 4096), noise(4096)], reference, build)


@workload
def layer_norm(rows: int = 8192) -> Workload:
    def reference(x, weight, bias):
        return (functional.layer_norm(x, (1600,), weight, bias),)

    def build(ops, x, weight, bias):
        variance, mean = ops.var_mean(x, [-1], correction=0, keepdim=True)
        return ((x - mean) * ops.rsqrt(variance + 1e-5) * weight + bias,)

    inputs = [noise(rows, 1600, dtype=F32), noise(1600, dtype=F32), noise(1600, dtype=F32)]
    return Workload(inputs, reference, build)


@workload
def layer_norm_backward(rows: int = 8192) -> Workload:
    """Sums along rows for the input's gradient, and along columns for the weight's and bias's."""

    def reference(grad, x, mean, rstd, weight):
        grad, normed = grad.float(), (x.float() - mean) * rstd
        weighted = grad * weight
        along = (weighted * normed).mean(-1, keepdim=True)
        dx = rstd * (weighted - (weighted.mean(-1, keepdim=True) + normed * along))
        return dx.to(BF16), (grad * normed).sum(0), grad.sum(0)

    def build(ops, grad, x, mean, rstd, weight):
        grad, normed = ops.cast(grad, DataType.Float), (x - mean) * rstd
        weighted = grad * weight
        along = row_mean(ops, weighted * normed)
        dx = rstd * (weighted - (row_mean(ops, weighted) + normed * along))
        return ops.cast(dx, DataType.BFloat16), ops.sum(grad * normed, [0]), ops.sum(grad, [0])

    mean, rstd = noise(rows, 1, dtype=F32) * 0.1, uniform(rows, 1) + 0.5
    inputs = [noise(rows, 2048), noise(rows, 2048), mean, rstd, noise(2048)]
    return Workload(inputs, reference, build, magnitude=math.sqrt(rows))


@workload
def masked_softmax(rows: int = 1024) -> Workload:
    """Causal attention weights for 12 heads."""

    def reference(scores, visible):
        return (torch.softmax(torch.where(visible, scores * 0.125, -math.inf), -1),)

    def build(ops, scores, visible):
        masked = ops.where(visible, scores * 0.125, -math.inf)
        weights = ops.exp(masked - ops.max(masked, [-1], keepdim=True))
        return (weights / ops.sum(weights, [-1], keepdim=True),)

    inputs = [noise(12, rows, 1024, dtype=F32), torch.ones(rows, 1024, dtype=torch.bool).tril()]
    return Workload(inputs, reference, build, magnitude=1 / 1024)


@workload
def cross_entropy(rows: int = 256) -> Workload:
    """Each token's loss over Llama 3's vocabulary, whose rows no register file holds."""

    def reference(logits, labels):
        return (-torch.log_softmax(logits.float(), -1).gather(-1, labels),)

    def build(ops, logits, labels):
        logits = ops.cast(logits, DataType.Float)
        shifted = logits - ops.max(logits, [-1], keepdim=True)
        log_probabilities = shifted - ops.log(ops.sum(ops.exp(shifted), [-1], keepdim=True))
        return (-ops.gather(log_probabilities, labels, -1),)

    labels = integers(0, 128256, rows, 1)
    return Workload([noise(rows, 128256), labels], reference, build)


@workload
def bias_gradient(rows: int = 8192) -> Workload:
    """Back through a ReLU, and summed along columns."""

    def reference(grad, x):
        return (torch.where(x > 0, grad, 0).float().sum(0),)

    def build(ops, grad, x):
        return (ops.sum(ops.cast(ops.where(x > 0, grad, 0), DataType.Float), [0]),)

    inputs = [noise(rows, 3072), noise(rows, 3072)]
    return Workload(inputs, reference, build, magnitude=math.sqrt(rows / 2))


@workload
def transpose_add(rows: int = 3000) -> Workload:
    def reference(a, b):
        return (torch.relu(a + b.t()).contiguous(),)

    def build(ops, a, b):
        return (ops.stride_order(ops.relu(a + ops.permute(b, [1, 0])), [1, 0]),)

    inputs = [noise(rows, 3000, dtype=F32), noise(3000, rows, dtype=F32)]
    return Workload(inputs, reference, build)


@workload
def int8_matvec(rows: int = 14336) -> Workload:
    """A matrix times a vector, both in blocks of 32 bytes with a scale, dequantised first."""

    def reference(matrix, matrix_scales, vector, vector_scales):
        return (((matrix.float() * matrix_scales) * (vector.float() * vector_scales)).sum((1, 2)),)

    def build(ops, matrix, matrix_scales, vector, vector_scales):
        matrix, vector = (ops.cast(x, DataType.Float) for x in (matrix, vector))
        return (ops.sum((matrix * matrix_scales) * (vector * vector_scales), [1, 2]),)

    def quantised(*blocks):
        values = integers(-127, 128, *blocks, 32, dtype=torch.int8)
        return [values, uniform(*blocks, 1) / 127]

    # Each of the 4096 terms is a product of four uniform factors, of mean square 1/3.
    inputs = [*quantised(rows, 128), *quantised(128)]
    return Workload(inputs, reference, build, magnitude=math.sqrt(4096 / 3**4))


@workload
def int8_matvec_in_cache(rows: int = 1024) -> Workload:
    """Few enough rows for arithmetic to set the pace, and not memory."""
    return int8_matvec(rows)


@workload
def decode_rope(rows: int = 1) -> Workload:
    """One token, so that only the cost of a call counts."""
    return rope_llama3(rows)


@workload
def decode_add_rms_norm(rows: int = 1) -> Workload:
    return add_rms_norm(rows)
