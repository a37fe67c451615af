"""CUDA's math library, which leans on exact fma, directed rounding, tables, calls and carries."""

import math
import random

import numpy as np
import pytest

from tests.sim.harness import KERNEL, build, combinations, random_bits, run, special_floats


def by_element(function):
    return np.vectorize(function, otypes=[np.float64])


# The reference, and the error in ulps that covers both CUDA's bound and the reference's own.
UNARY = {
    "exp": (np.exp, 2),
    "exp2": (np.exp2, 2),
    "expm1": (np.expm1, 2),
    "log": (np.log, 2),
    "log2": (np.log2, 2),
    "log10": (np.log10, 2),
    "log1p": (np.log1p, 2),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "tan": (np.tan, 4),
    "asin": (np.arcsin, 2),
    "acos": (np.arccos, 2),
    "atan": (np.arctan, 2),
    "sinh": (np.sinh, 3),
    "cosh": (np.cosh, 2),
    "tanh": (np.tanh, 2),
    "erf": (by_element(math.erf), 2),
    "cbrt": (np.cbrt, 2),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    "sqrt": (np.sqrt, 0),
    "rint": (np.rint, 0),
    "floor": (np.floor, 0),
    "ceil": (np.ceil, 0),
    "trunc": (np.trunc, 0),
}
BINARY = {
    "pow": (np.power, 4),
    "atan2": (np.arctan2, 3),
    "hypot": (np.hypot, 3),
    "fmod": (np.fmod, 0),
    "copysign": (np.copysign, 0),
}


def library(dtype, arch):
    ctype, suffix = ("float", "f") if dtype == np.float32 else ("double", "")
    kernels = [
        f"""{KERNEL} k_{name}({ctype}* out, const {ctype}* x, const {ctype}* y) {{
          int i = blockIdx.x;
          out[i] = {name}{suffix}({"x[i]" if name in UNARY else "x[i], y[i]"});
        }}"""
        for name in UNARY | BINARY
    ]
    return build("\n".join(kernels), arch)


def samples(seed, dtype, count):
    """Moderate values, and random bits: huge and tiny ones, which take the slow paths."""
    rng = random.Random(seed)
    moderate = [rng.uniform(-1, 1) * rng.choice((1, 4, 100, 1e6)) for _ in range(count)]
    wild = random_bits(rng, dtype, count)
    return np.concatenate([np.array(moderate, dtype), wild[~np.isnan(wild)]])[: 2 * count - 9]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", UNARY | BINARY)
def test_a_library_function_is_within_its_error_bound(name, dtype, arch):
    reference, ulps = (UNARY | BINARY)[name]
    specials = combinations(special_floats(dtype), special_floats(dtype))
    x, y = (np.concatenate([specials[i], samples(i, dtype, 200)]) for i in range(2))
    out = np.zeros_like(x)

    run(library(dtype, arch), len(x), 1, f"k_{name}", out=out, x=x, y=y)

    with np.errstate(all="ignore"):
        operands = (x,) if name in UNARY else (x, y)
        expected = reference(*(each.astype(np.float64) for each in operands)).astype(dtype)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(out), ~numbers)
    np.testing.assert_array_equal(np.signbit(out[numbers]), np.signbit(expected[numbers]))
    # Infinity is one ulp past the largest float, and CUDA's hypot does round that one up.
    clear = np.abs(expected) != np.finfo(dtype).max
    np.testing.assert_array_equal(np.isinf(out[clear]), np.isinf(expected[clear]))
    signed = f"i{out.itemsize}"
    assert np.abs(out[numbers].view(signed) - expected[numbers].view(signed)).max() <= ulps
