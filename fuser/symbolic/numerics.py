"""Conversions and multiply-adds that round exactly once, which NumPy does not offer.

Rounding twice to nearest can land on the wrong side of a tie. Rounding first *to odd*, in a
format at least two bits wider, cannot (Boldo and Melquiond, "Emulation of FMA and correctly
rounded sums: proved algorithms using rounding to odd").
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from fuser.symbolic.dtype import DataType

Array = np.ndarray[Any, Any]

_REDUCED = frozenset(dtype.numpy for dtype in DataType if dtype.is_reduced)


def convert(values: Array, dtype: DataType) -> Array:
    """What CAST does. The caller silences NumPy's warnings.

    Float8 types follow PyTorch. e4m3fn has no infinity, and saturates. e8m0fnu drops the sign,
    rounds ties up, and gives its least value for zero and NaN for what is too large.
    """
    if values.dtype == dtype.numpy:
        return values
    if values.dtype in _REDUCED:
        values = values.astype(np.float32)
    if dtype.is_integer and values.dtype.kind == "f":
        return _saturate(values.astype(np.float64), dtype)
    if dtype.is_reduced and values.dtype != np.float32:
        is_long = values.dtype in (np.int64, np.uint64)
        wide = _integer_to_odd(values) if is_long else values.astype(np.float64)
        narrow = wide.astype(np.float32)
        values = _to_odd(narrow, wide - narrow)
    if dtype is DataType.Float8_e4m3fn:
        values = np.clip(values, -448, 448)
    elif dtype is DataType.Float8_e8m0fnu:
        values = np.maximum(np.abs(values), np.float32(2.0**-127))
    return np.asarray(values).astype(dtype.numpy)


def round_number(value: float, dtype: DataType) -> float:
    """The value of float type `dtype` nearest to a Python number."""
    # Small whole numbers, the commonest constants, are exact in 16 bits or more.
    is_small = abs(value) <= 256 and value == int(value)
    if dtype is DataType.Double or (is_small and not dtype.is_float8):
        return float(value)
    is_integer = isinstance(value, int) and -(1 << 63) <= value < 1 << 64
    with np.errstate(all="ignore"):
        return float(convert(np.array(value, None if is_integer else np.float64), dtype))


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` rounded once, in float32 or float64."""
    a, b, c = np.broadcast_arrays(a, b, c)
    if a.dtype == np.float32:
        exact_product = a.astype(np.float64) * b
        return _to_odd(*_two_sum(exact_product, c.astype(np.float64))).astype(np.float32)

    product, product_error = _two_product(a, b)
    total, total_error = _two_sum(c, product)
    result = np.array(total + _to_odd(*_two_sum(total_error, product_error)))
    # The error terms are exact only far from overflow and underflow.
    ordinary = _is_moderate(a) & _is_moderate(b) & (_is_moderate(c) | (c == 0))
    trivial = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
    np.copyto(result, product + c, where=trivial)
    extreme = ~(ordinary | trivial)
    result[extreme] = [_rational_fma(*x) for x in zip(a[extreme], b[extreme], c[extreme])]
    return result


def _saturate(values: Array, dtype: DataType) -> Array:
    limits = np.iinfo(dtype.numpy)
    too_high = values >= float(limits.max)
    in_range = np.where(too_high | np.isnan(values), 0, np.maximum(values, float(limits.min)))
    return np.where(too_high, dtype.numpy.type(limits.max), in_range.astype(dtype.numpy))


def _to_odd(rounded: Array, error: Array) -> Array:
    """Turn a sum rounded to nearest into the same sum rounded to odd."""
    is_even = rounded.view(f"i{rounded.itemsize}") & 1 == 0
    moves = is_even & np.isfinite(error) & (error != 0)
    toward = np.copysign(np.inf, error).astype(rounded.dtype)
    return np.where(moves, np.nextafter(rounded, toward), rounded)


def _integer_to_odd(values: Array) -> Array:
    low = values & 0xFFFFFFFF
    return _to_odd(*_two_sum((values - low).astype(np.float64), low.astype(np.float64)))


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's rounded sum and its exact error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Dekker's rounded product and its exact error."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _is_moderate(x: Array) -> Array:
    return np.asarray((np.abs(x) > 2.0**-400) & (np.abs(x) < 2.0**400))


def _rational_fma(a: float, b: float, c: float) -> float:
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
