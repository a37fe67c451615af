"""32-bit indices, where ranges prove that every one fits: a GPU has no 64-bit adder.

A symbolic size has no useful bound of its own. So each is taken to grow by at most some factor
over its example, and a guard sends a larger call to another compile.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fuser.ir import Sizes
from fuser.lower.kernel import Kernel, roots
from fuser.symbolic import DataType, Node, capped_bounds, walk

GROWTHS = (1 << 20, 4096, 256, 32)  # tried in turn; less room would mean many recompiles
NARROW_GROWTHS = (8, 4, 2)  # which large tensors are worth, where classes are narrow anyway


def narrow_indices(kernel: Kernel, sizes: Sizes) -> Kernel:
    indices = [x for x in walk(roots(kernel.body)) if x.dtype is DataType.Index]
    symbols = [x for x in kernel.scalars if x.dtype is DataType.Index]
    for growth in GROWTHS + NARROW_GROWTHS * sizes.is_narrow if symbols else (1,):
        limits = {x: sizes.estimate(x) * growth for x in symbols}
        if _all_fit(indices, limits):
            for x, limit in limits.items():
                sizes.decide(x <= limit)
            return replace(kernel, index_bits=32)
    return kernel


def _all_fit(indices: Sequence[Node], limits: Mapping[Node, int]) -> bool:
    """Whether `indices`, listed operands first, need 32 bits at most within these limits."""
    ranges = capped_bounds(indices, limits)
    return all(low >= -(2**31) and high < 2**31 for low, high in ranges)
