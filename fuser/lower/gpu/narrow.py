"""32-bit indices, where every one provably fits: a GPU has no 64-bit adder.

With symbolic sizes the proof needs a guard, which sends a larger call to another compile.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from fuser.ir import Sizes
from fuser.lower.kernel import Kernel, roots
from fuser.symbolic import DataType, bounds, const, greatest_magnitude, substitute, walk

LIMIT = 2**31
# A small call is quicker to check if each symbol has its own bound, so many times its example.
GROWTHS = (1 << 20, 4096, 256, 32)


def narrow_indices(kernel: Kernel, sizes: Sizes) -> Kernel:
    nodes = list(walk(roots(kernel.body)))
    indices = (x for x in nodes if x.dtype is DataType.Index)
    most = greatest_magnitude(nodes, indices, cache(sizes.estimate))
    symbols = sorted(most.free, key=repr)
    for growth in GROWTHS:
        limits = {x: const(int(min(sizes.estimate(x) * growth, bounds(x)[1]))) for x in symbols}
        if substitute(most, limits).arg < LIMIT:
            for x, limit in limits.items():
                sizes.decide(x <= limit)
            return replace(kernel, index_bits=32)
    return replace(kernel, index_bits=32) if sizes.decide(most < LIMIT) else kernel
