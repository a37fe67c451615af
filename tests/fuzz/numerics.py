"""The builder's type rules and arithmetic, restated in plain NumPy with nothing from fuser."""

import functools
import math

import ml_dtypes
import numpy as np

BOOL, INT8, INT32, INT = map(np.dtype, (bool, np.int8, np.int32, np.int64))
HALF, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOAT, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
UINT8, INT16, UINT64 = map(np.dtype, (np.uint8, np.int16, np.uint64))
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)

COMMON = {
    BOOL: "Bool",
    INT8: "Int8",
    INT32: "Int32",
    INT: "Int",
    HALF: "Half",
    BFLOAT16: "BFloat16",
    FLOAT: "Float",
    DOUBLE: "Double",
}
NAMES = COMMON | {
    UINT8: "UInt8",
    INT16: "Int16",
    UINT64: "UInt64",
    E4M3: "Float8_e4m3fn",
    E5M2: "Float8_e5m2",
    E8M0: "Float8_e8m0fnu",
}
FLOAT8S, HALVES = (E4M3, E5M2, E8M0), (HALF, BFLOAT16)
REDUCED = (*FLOAT8S, *HALVES)
FLOATS = (*REDUCED, FLOAT, DOUBLE)


class Unsuitable(Exception):
    """The graph has no operands for this step."""


def require(condition):
    if not condition:
        raise Unsuitable


def category(dtype):
    return 2 if dtype in FLOATS else int(dtype != BOOL)


def promote(*ranked):
    """The common type of (type, rank) pairs; scalars rank 0, zero-dim tensors 1 and others 2."""
    top = max((category(dtype), rank) for dtype, rank in ranked)
    finalists = [dtype for dtype, rank in ranked if (category(dtype), rank) == top]
    return functools.reduce(_wider, finalists)


def _wider(a, b):
    if a not in FLOATS:
        require(np.promote_types(a, b) != DOUBLE)  # no integer holds both UInt64 and -1
        return np.promote_types(a, b)
    formats = [ml_dtypes.finfo(x) for x in (a, b)]
    for dtype, own in zip((a, b), formats):
        if all(own.nmant >= x.nmant and own.nexp >= x.nexp for x in formats):
            return dtype
    return FLOAT


def widened(dtype):
    return FLOAT if dtype in REDUCED else dtype


def convert(array, dtype):
    """A cast, which from a float to an integer saturates and takes NaN to 0."""
    array = np.asarray(array)
    if array.dtype != dtype and (array.dtype in FLOAT8S or dtype in FLOAT8S):
        array = array.astype(FLOAT)
        if dtype == E4M3:  # which has no infinity
            array = np.clip(array, -448, 448)
        elif dtype == E8M0:  # which has no sign and no zero
            array = np.maximum(abs(array), FLOAT.type(2.0**-127))
        array = np.asarray(array)
    if array.dtype in FLOATS and category(dtype) == 1:
        limits, floats = np.iinfo(dtype), np.nan_to_num(array.astype(DOUBLE))
        too_high = floats >= float(limits.max + 1)  # the highest Int itself is no Double
        within = np.where(too_high, 0, np.maximum(floats, limits.min)).astype(dtype)
        return np.where(too_high, dtype.type(limits.max), within)
    return array.astype(dtype)


def _truncated_quotient(a, b):
    if a.dtype in FLOATS:
        return a / b
    floor = a // b
    return floor + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


def _remainder(a, b):
    """NumPy's, except that a zero keeps the dividend's sign, as in PyTorch."""
    rest = np.remainder(a, b)
    return np.where(rest == 0, np.fmod(a, b), rest)


def _sign(x):
    return np.where(x != x, np.zeros_like(x), np.sign(x))


ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _truncated_quotient,
    "fmod": np.fmod,
    "remainder": _remainder,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
BITWISE = {
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_left_shift": np.left_shift,
    "bitwise_right_shift": np.right_shift,
}
LOGICAL = {"logical_and": np.logical_and, "logical_or": np.logical_or}
SAME_TYPE = {
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "trunc": np.trunc,
    "frac": lambda x: x - np.trunc(x),
    "sign": _sign,
    "relu": lambda x: np.where(x <= 0, np.zeros_like(x), x),
}
TESTS = {
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
    "logical_not": np.logical_not,
}
ROUNDED_ONCE = {"sqrt": np.sqrt, "reciprocal": lambda x: 1 / x}
# Each is well conditioned, or exactly rounded by NumPy, for exact arguments up to 20 in size.
APPROXIMATE = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[DOUBLE]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def assert_matches(actual, expected, tolerance=0.0):
    """With no tolerance, every bit must agree except those of NaNs."""
    assert actual.dtype == expected.dtype, f"dtype {actual.dtype}, expected {expected.dtype}"
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    with np.errstate(invalid="ignore"):
        got, wanted = actual.astype(float), expected.astype(float)
    if tolerance:
        # Below this, the type itself or a Float on the way to it has lost precision.
        floor = max(float(ml_dtypes.finfo(expected.dtype).smallest_subnormal), 1e-30)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=floor)
    else:
        np.testing.assert_array_equal(got, wanted)
        zeros = wanted == 0
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(wanted[zeros]), "-0.0")
