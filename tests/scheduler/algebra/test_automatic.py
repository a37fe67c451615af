"""Naive quantised code, written in many ways, adds integers and stays as accurate as floats."""

import re

import pytest
import torch

import fuser
from fuser import DataType
from fuser.ir import Reduce
from fuser.scheduler.algebra.automatic import use_integer_sums

N, B, K = 5, 6, 192
EPS = 2.0**-23
_random = torch.Generator().manual_seed(0)


def ints(*shape, low=-128, high=127, dtype=torch.int8):
    return torch.randint(low, high + 1, shape, generator=_random).to(dtype)


def unsigned(*shape, low=0, high=255):
    return ints(*shape, low=low, high=high, dtype=torch.uint8)


def scales(*shape, dtype=torch.float32):
    signs = 2 * torch.randint(0, 2, shape, generator=_random) - 1
    return (signs * (torch.rand(shape, generator=_random) + 0.01)).to(dtype)


def real(x):
    """Float when traced, and float64 for the reference."""
    return x.double() if type(x) is torch.Tensor else x.float()


def widened(args):
    return [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]


def spread(s, size=32):
    return s.repeat_interleave(size, -1)


def stacked(p):
    return torch.stack([p & 15, p >> 4], -1).flatten(-2)


def joined(p):
    return torch.cat([p & 15, p >> 4], -1)


def flat(k=K):
    return [ints(N, k), ints(k)]


def blocks(size=32):
    return [ints(N, B, size), ints(B, size), scales(N, B, 1), scales(B, 1)]


def flat_blocks(k=K):
    return [*flat(k), scales(N, -(-k // 32)), scales(-(-k // 32))]


def packed():
    return [unsigned(N, B, 16), *blocks()[1:]]


# Each is a term and its arguments. All axes but the first (of a batch, two) are summed.
DOTS = {
    "no scale": (lambda w, x: real(w) * real(x), flat()),
    "0-d scale": (lambda w, x, s: real(w) * s * real(x), [*flat(), scales()]),
    "number scales": (lambda w, x, s: (real(w) * s) * (0.37 * real(x)), [*flat(), 0.021]),
    "row scale": (
        lambda w, x, s, t: (s[:, None] * real(w)) * (real(x) * t),
        [*flat(), scales(N), scales()],
    ),
    "promoted by the scale": (lambda w, x, s, t: (w * s) * (x * t), blocks()),
    "unsigned weights": (
        lambda w, x, s: real(w) * s * real(x),
        [unsigned(N, K), ints(K), scales(N, 1)],
    ),
    "blocks": (lambda w, x, s, t: (real(w) * s) * (real(x) * t), blocks()),
    "blocks, another order": (lambda w, x, s, t: t * (real(x) * (s * -real(w))), blocks()),
    "blocks of 64": (lambda w, x, s, t: (real(w) * s) * (real(x) * t), blocks(64)),
    "integer product": (lambda w, x, s, t: real(w.int() * x.int()) * s * t, blocks()),
    "divided": (lambda w, x, s, t: (real(w) / s) * (real(x) / t), blocks()),
    "row and block": (
        lambda w, x, s, t: (real(w) * s[:, :1]) * (real(x) * t),
        blocks(),
    ),
    "half scales": (
        lambda w, x, s, t: (real(w) * s) * (real(x) * real(t)),
        [*blocks()[:2], scales(N, B, 1, dtype=torch.half), scales(B, 1, dtype=torch.bfloat16)],
    ),
    "viewed as blocks": (
        lambda w, x, s, t: (
            (real(w).view(N, B, 32) * s[..., None]) * (real(x).view(B, 32) * t[:, None])
        ),
        flat_blocks(),
    ),
    "repeated": (lambda w, x, s, t: (real(w) * spread(s)) * (real(x) * spread(t)), flat_blocks()),
    "expanded": (
        lambda w, x, s, t: real(w) * s[..., None].expand(N, B, 32).reshape(N, K) * real(x),
        flat_blocks(),
    ),
    "blocks of two sizes": (
        lambda w, x, s, t: (real(w) * spread(s, 64)) * (real(x) * spread(t)),
        [*flat(), scales(N, 3), scales(B)],
    ),
    "reshaped after": (
        lambda w, x, s, t: (real(w) * s).reshape(N, K) * (real(x) * t).reshape(K),
        blocks(),
    ),
    "reshaped on one side": (
        lambda w, x, s, t: (real(w) * s).flatten(1) * (real(x) * t),
        [ints(N, B, 32), ints(K), scales(N, B, 1), scales()],
    ),
    "transposed after": (
        lambda w, x, s: (real(w) * s).t() * real(x),
        [ints(N, K).t(), ints(K), scales(N)],
    ),
    "integer zero point": (
        lambda w, x, s, t, z: (real(w) - real(z)) * s * (real(x) * t),
        [unsigned(N, B, 32), *blocks()[1:], unsigned(N, B, 1)],
    ),
    "zero point taken in integers": (
        lambda w, x, s, z: real(w.int() - z.int()) * s * real(x),
        [unsigned(N, K), ints(K), scales(N, 1), unsigned(N, 1)],
    ),
    "constant zero point": (
        lambda w, x, s: (real(w) - 128) * s * real(x),
        [unsigned(N, K), ints(K), scales(N, 1)],
    ),
    "two zero points": (
        lambda w, x, s, t, z, y: ((real(w) - z) * s) * ((real(x) - y) * t),
        [unsigned(N, B, 32), *blocks()[1:], unsigned(N, B, 1), ints(B, 1)],
    ),
    "Int32 zero point": (
        lambda w, x, s, z: (real(w) - z) * s * real(x),
        [unsigned(N, K), ints(K), scales(N, 1), unsigned(N, 1).int()],
    ),
    "float zero point": (
        lambda w, x, s, t, z: (real(w) - z) * s * (real(x) * t),
        [*blocks(), 50 * scales(N, B, 1)],
    ),
    "float zero point that cancels": (
        lambda w, x, s, z: (real(w) - z) * s * real(x),
        [unsigned(N, K, low=200, high=200), ints(K, low=1), scales(N, 1), 200 + scales(N, 1) / 64],
    ),
    "minimum": (
        lambda w, x, s, t, m: (s * real(w) + m) * (real(x) * t),
        [*blocks(), scales(N, B, 1)],
    ),
    "two minima": (
        lambda w, x, s, t, m, n: (s * real(w) + m) * (t * real(x) + n),
        [*blocks(), scales(N, B, 1), scales(B, 1)],
    ),
    "repeated zero point": (
        lambda w, x, s, t, z: (real(w) - spread(z)) * spread(s) * real(x) * spread(t),
        [*flat_blocks(), ints(N, B)],
    ),
    "4 bits, stacked": (lambda p, x, s, t: (real(stacked(p)) - 8) * s * (real(x) * t), packed()),
    "4 bits, joined": (lambda p, x, s, t: (real(joined(p)) - 8) * s * (real(x) * t), packed()),
    "4 bits, joined as floats": (
        lambda p, x, s, t: torch.cat([real(p & 15) - 8, real(p >> 4) - 8], -1) * s * real(x) * t,
        packed(),
    ),
    "4 bits, flat, with a minimum": (
        lambda p, x, s, m: (real(stacked(p)) * spread(s) + spread(m)) * real(x),
        [unsigned(N, K // 2), ints(K), scales(N, B), scales(N, B)],
    ),
    "batch": (
        lambda w, x, s, t: (real(w) * s) * (real(x) * t),
        [ints(N, K), ints(3, 1, K), scales(N, 1), scales(3, 1, 1)],
    ),
    "batch of blocks": (
        lambda w, x, s, t: (real(w) * spread(s)) * (real(x) * spread(t)),
        [ints(N, K), ints(3, 1, K), scales(N, B), scales(3, 1, B)],
    ),
    "tail of 3": (lambda w, x, s: real(w) * s * real(x), [*flat(131), scales(N, 1)]),
    "partial block": (
        lambda w, x, s, t: (real(w) * spread(s)[:, :171]) * (real(x) * spread(t)[:171]),
        flat_blocks(171),
    ),
    "partial block with zero points": (
        lambda w, x, s, t, z: (real(w) - spread(z)[:, :171]) * spread(s)[:, :171] * (real(x) - 0.5),
        [*flat_blocks(171), ints(N, B)],
    ),
}


def summed(term, name=""):
    def function(*args):
        terms = term(*args)
        return terms.sum(tuple(range(2 if "batch" in name else 1, terms.ndim)))

    return function


def accumulators(function, args, symbolic_axes=()):
    """The types of the sums that read no other sum, once the algebra is applied."""
    fusion = fuser.jit(function).bind(args, symbolic_axes)
    fusion = fusion.computing(fusion.outputs)
    use_integer_sums(fusion)
    sums = [tv for tv in fusion.tvs if isinstance(tv.definition, Reduce)]
    return [tv.dtype for tv in sums if not set(fuser.ir.ancestors([tv])[:-1]) & set(sums)]


def assert_accurate(result, term, args, name="", ulps=8):
    args = widened(args)
    expected = summed(term, name)(*args)
    bound = ulps * EPS * summed(lambda *x: term(*x).abs(), name)(*args)
    assert result.shape == expected.shape
    assert ((result.double() - expected).abs() <= bound).all(), (result, expected)


def has_dot(program):
    """Whether a kernel uses the device's dot product of bytes. True where there is none."""
    target = program.device.target
    if not target.simt and not re.search(r"\+avx(512)?vnni\b", target.features):
        return True
    return any(re.search("dp4a|vpdpbusd", kernel.source) for kernel in program.kernels)


@pytest.mark.parametrize("name", DOTS)
def test_a_dequantised_product_is_an_integer_dot_product(name, device):
    term, args = DOTS[name]
    function = summed(term, name)
    assert set(accumulators(function, args)) == {DataType.Int32}
    program = fuser.jit(function).compile(*args, device=device)
    assert_accurate(program(*args)[0], term, args, name)
    assert len(program.kernels) == 1
    assert "in Int32" in program.explain()
    assert has_dot(program)
