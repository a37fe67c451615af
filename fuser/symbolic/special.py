"""The special functions that NumPy lacks, an element at a time and in double precision.

They are references: slow, total, and sharing no algorithm with the kernels that they check.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np


def _by_element(function: Callable[[float], float]) -> Callable[[Any], Any]:
    vectorized = np.vectorize(function, otypes=[np.float64])
    return lambda x: vectorized(np.asarray(x, np.float64))


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # a pole, or too large
        return math.inf


def _erfcinv(y: float) -> float:
    if y in (0, 2):
        return math.copysign(math.inf, 1 - y)
    if not 0 < y < 2:
        return math.nan
    if y > 1e-300:
        return 0.0 - NormalDist().inv_cdf(y / 2) / math.sqrt(2)
    # Halving a subnormal would round it. Out here, erfc's asymptotic series is exact enough.
    root = 27.0
    for _ in range(6):
        t = 0.5 / (root * root)
        series = 1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t)))
        root = math.sqrt(math.log(series / (root * math.sqrt(math.pi))) - math.log(y))
    return root


def _erfinv(x: float) -> float:
    size = abs(x)
    root = _erfcinv(1 - size)
    if size < 0.5:  # 1 - size was rounded, and a step of Newton's makes up for it
        root -= (math.erf(root) - size) * math.exp(root * root) * (math.sqrt(math.pi) / 2)
    return math.copysign(root, x)


erf, erfc = _by_element(math.erf), _by_element(math.erfc)
erfinv, erfcinv = _by_element(_erfinv), _by_element(_erfcinv)
lgamma = _by_element(_lgamma)
