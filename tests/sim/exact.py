"""IEEE rounding from its definition, in fractions: the reference for the simulator's floats."""

import math
from fractions import Fraction

import ml_dtypes

MODES = ["rn", "rz", "rm", "rp"]
TO_WHOLE = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def rounded(exact, dtype, mode):
    """A fraction, rounded to `dtype` and given as a Python float."""
    if exact == 0:
        return 0.0
    info, size, sign = ml_dtypes.finfo(dtype), abs(exact), 1 if exact > 0 else -1
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    ulp = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = abs(TO_WHOLE[mode](exact / ulp) * ulp)
    if result <= float(info.max):
        return sign * float(result)
    outward = mode in ("rn", "rp" if sign > 0 else "rm")
    return sign * (math.inf if outward else float(info.max))


def fma(a, b, c, dtype, mode):
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    if exact != 0:
        return rounded(exact, dtype, mode)
    if math.copysign(1, a) * math.copysign(1, b) == math.copysign(1, c):
        return c  # zeros of one sign
    return -0.0 if mode == "rm" else 0.0
