"""Random C expressions, so that NVRTC rather than a person chooses the instructions."""

import random

import numpy as np
import pytest

from tests.sim.harness import KERNEL, aligned, assert_same, build, integers, run

C_TYPES = {
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
}
# T is the type and U an unsigned one, in which C's arithmetic wraps. The constant `k` is
# positive and less than the width, and `m` any positive value.
FORMS = [
    ("(U)a + (U)b", lambda a, b, k, m: a + b),
    ("(U)a * m - (U)b", lambda a, b, k, m: a * m - b),
    ("(U)a * (U)b", lambda a, b, k, m: a * b),
    ("a / m", lambda a, b, k, m: (a - np.fmod(a, m)) // m),
    ("a % m", lambda a, b, k, m: np.fmod(a, m)),
    ("b > 0 ? a % b : a", lambda a, b, k, m: np.where(b > 0, np.fmod(a, np.maximum(b, 1)), a)),
    ("(a >> k) & 7", lambda a, b, k, m: a >> k & 7),
    ("(U)a << k | b & m", lambda a, b, k, m: a << k | b & m),
    ("(U)a << (b & 7) ^ a >> (b & 7)", lambda a, b, k, m: a << (b & 7) ^ a >> (b & 7)),
    ("a & m | b & ~m", lambda a, b, k, m: a & m | b & ~m),
    ("a < b ? a : b", lambda a, b, k, m: np.minimum(a, b)),
    ("-(a < m != b > k)", lambda a, b, k, m: -((a < m) != (b > k)).astype(a.dtype)),
    ("(signed char)(a >> k)", lambda a, b, k, m: (a >> k).astype(np.int8).astype(a.dtype)),
]


@pytest.mark.parametrize("name", C_TYPES)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_integer_expressions_match_numpy(name, arch):
    rng, info, count = random.Random(name + arch), np.iinfo(name), 2 * len(FORMS)
    values = [integers(rng, name, 53), integers(rng, name, 53)[::-1]]
    lines = []
    for text, reference in rng.sample(FORMS * 2, count):
        i, j = rng.randrange(2), rng.randrange(len(values))
        i, j = rng.sample([i, j], 2)
        k, m = rng.randrange(1, info.bits), rng.randint(1, info.max >> rng.randrange(info.bits - 1))
        lines.append(
            f"{{ const T a = v[{i}], b = v[{j}], k = {k}, m = {m}ull; v[{len(values)}] = {text}; }}"
        )
        values.append(reference(values[i], values[j], k, info.dtype.type(m)))
    source = f"""
    using T = {C_TYPES[name]};
    using U = {"unsigned long long" if info.bits == 64 else "unsigned"};
    struct __align__(2 * sizeof(T)) Row {{ T v[{len(values)}]; }};
    {KERNEL} k(Row* rows) {{
      Row row = rows[threadIdx.x];
      T* v = row.v;
      {" ".join(lines)}
      rows[threadIdx.x] = row;
    }}"""
    expected = np.stack(values, axis=1)
    rows = aligned(expected)
    rows[:, 2:] = 0

    run(build(source, arch), 1, len(rows), rows=rows)

    assert_same(rows, expected)
