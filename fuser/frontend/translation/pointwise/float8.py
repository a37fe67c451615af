"""What overflows Float8_e4m3fn, which has no infinity: some releases of PyTorch give NaN.

Others saturate, as fuser's own cast does. The installed one is asked which it is.
"""

from __future__ import annotations

import functools
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fuser import ops
from fuser.ir import Fusion, Value
from fuser.symbolic import DataType

LAST_IN_RANGE = 464.0  # halfway from the largest value to the next, a tie that rounds down


def with_overflow(fusion: Fusion, value: Value, dtype: DataType) -> Value:
    """`value`, which is about to be cast to `dtype`, with NaN wherever PyTorch's cast gives it."""
    if dtype is not DataType.Float8_e4m3fn or value.dtype is dtype:
        return value
    if "torch" not in sys.modules or _saturates(sys.modules["torch"]):
        return value
    wide = ops.cast(fusion, value, DataType.Float)
    is_past = ops.gt(fusion, ops.abs(fusion, wide), LAST_IN_RANGE)
    return ops.where(fusion, is_past, ops.cast(fusion, math.nan, DataType.Float), wide)


@functools.cache
def _saturates(torch: Any) -> bool:
    def ask() -> bool:
        return math.isfinite(torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).item())

    with ThreadPoolExecutor(1) as elsewhere:  # a new thread is under none of PyTorch's modes
        return elsewhere.submit(ask).result()
