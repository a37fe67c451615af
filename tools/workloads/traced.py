"""Workloads that are one PyTorch function: the reference, and under `fuser.jit` ours too."""

from __future__ import annotations

import torch
from torch.nn import functional

from tools.workloads.base import BF16, F16, F32, Workload, noise, uniform, workload


def rotate(x, cos, sin):
    x = x.float()
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def rms(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


@workload
def rope_head80_partial(rows: int = 4096) -> Workload:
    """Pythia 2.8B, in float16: q, k and v alternate by head, and 20 of a head's 80 values turn."""

    def reference(qkv, cos, sin):
        heads = qkv.view(1, -1, 32, 240).transpose(1, 2)
        parts = heads[..., :80], heads[..., 80:160]
        return tuple(
            torch.cat((rotate(x[..., :20], cos, sin).to(F16), x[..., 20:]), -1) for x in parts
        )

    tables = [noise(rows, 20, dtype=F16) for _ in range(2)]
    return Workload([noise(1, rows, 7680, dtype=F16), *tables], reference)


@workload
def rope_head256(rows: int = 4096) -> Workload:
    """Gemma 2: wide heads, float32 tables of half their width, and head-major results."""

    def reference(q, k, cos, sin):
        cos, sin = torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
        heads = (x.unflatten(-1, (-1, 256)).transpose(1, 2) for x in (q, k))
        return tuple(rotate(x, cos, sin).to(BF16).contiguous() for x in heads)

    tables = [noise(rows, 128, dtype=F32) for _ in range(2)]
    return Workload([noise(1, rows, 2048), noise(1, rows, 1024), *tables], reference)


@workload
def rope_multi_section(rows: int = 4096) -> Workload:
    """Qwen2-VL: sections of a head turn by time, by height and by width."""

    def reference(q, cos, sin):
        def by_section(table):
            sections = table.split([16, 24, 24] * 2, -1)
            return torch.cat([x[at % 3] for at, x in enumerate(sections)], -1)

        heads = q.view(1, -1, 28, 128).transpose(1, 2)
        return (rotate(heads, by_section(cos), by_section(sin)).to(BF16),)

    return Workload([noise(1, rows, 3584), noise(3, rows, 128), noise(3, rows, 128)], reference)


@workload
def geglu_erf(rows: int = 2048) -> Workload:
    """Stable Diffusion's gate, in float16, with the exact GELU."""

    def reference(x, bias):
        value, gate = (x.float() + bias).chunk(2, -1)
        return ((value * functional.gelu(gate)).to(F16),)

    return Workload([noise(rows, 10240, dtype=F16), noise(10240, dtype=F16)], reference)


@workload
def sandwich_norms(rows: int = 4096) -> Workload:
    """Gemma 2: a norm after one block, the residual connection, and a norm before the next."""

    def reference(x, residual, after, before):
        stream = residual + rms(x.float()) * (1 + after.float())
        return (rms(stream) * (1 + before.float())).to(BF16), stream.to(BF16)

    return Workload([noise(rows, 2304), noise(rows, 2304), noise(2304), noise(2304)], reference)


@workload
def adamw_step(rows: int = 2048) -> Workload:
    """Float32 weights and moments, from a bfloat16 gradient."""

    def reference(weight, grad, mean, square):
        grad = grad.float()
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad * grad
        step = (mean / 0.65) / ((square / 0.01).sqrt() + 1e-8)
        return weight * (1 - 1e-5) - 1e-3 * step, mean, square

    weight, mean = (noise(rows, 1536, dtype=F32) for _ in range(2))
    return Workload([weight, noise(rows, 1536), mean, uniform(rows, 1536)], reference)


@workload
def shifted_windows(rows: int = 32) -> Workload:
    """Swin: images are rolled by three pixels each way, and cut into windows of seven."""

    def reference(x):
        windows = torch.roll(x, (-3, -3), (1, 2)).view(-1, 8, 7, 8, 7, 96)
        return (windows.permute(0, 1, 3, 2, 4, 5).reshape(-1, 49, 96),)

    return Workload([noise(rows, 56, 56, 96, dtype=F32)], reference)


@workload
def window_softmax(rows: int = 1024) -> Workload:
    """Swin's attention weights: rows of 49, with a bias for each of three heads."""

    def reference(scores, bias):
        return (torch.softmax(scores * 32**-0.5 + bias, -1),)

    inputs = [noise(rows, 3, 49, 49, dtype=F32), noise(3, 49, 49, dtype=F32)]
    return Workload(inputs, reference, magnitude=1 / 49)


@workload
def batch_norm_7x7(rows: int = 64) -> Workload:
    """The end of ResNet-50, in inference: each channel's scale serves a row of only 49."""

    def reference(x, residual, scale, shift):
        return (torch.relu(x * scale[:, None, None] + shift[:, None, None] + residual),)

    images = [noise(rows, 2048, 7, 7, dtype=F32) for _ in range(2)]
    return Workload([*images, noise(2048, dtype=F32), noise(2048, dtype=F32)], reference)


@workload
def image_to_planes(rows: int = 64) -> Workload:
    """Pixels of three channels are normalised, and stored as three planes of float16."""

    def reference(pixels, mean, deviation):
        return (((pixels - mean) / deviation).to(F16).permute(0, 3, 1, 2).contiguous(),)

    return Workload([uniform(rows, 224, 224, 3), uniform(3), uniform(3) + 0.5], reference)
