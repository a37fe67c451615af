"""Print the worst error of each vector function, in units in the last place of a Float.

Run it as `python -m tools.ulps`.

The sample steps evenly through the bit patterns, so it covers every exponent and both signs.
The reference is the op table's, in double precision. The inverse error functions are the only
ones that fuser also computes for Double; those are checked against mpmath.
"""

import argparse
import math

import mpmath
import numpy as np

from fuser.lower.legalize.math import FUNCTIONS, math_rules
from fuser.symbolic import DataType, Op, apply, evaluate, rewrite, var
from fuser.target import Target
from tools.fit_polynomials import exact_erfcinv

CHUNK = 1 << 14
INVERSES = (Op.ERFINV, Op.ERFCINV)
EXPANDED = (*FUNCTIONS, Op.RSQRT, *INVERSES)  # all that lowering computes without libm


def approximate(op: Op, inputs: np.ndarray, has_fma: bool) -> np.ndarray:
    """What a CPU kernel computes for `op`."""
    x = var("x", DataType.Double if inputs.dtype == np.float64 else DataType.Float)
    rules = math_rules(Target("cpu", vector_bytes=16, has_fma=has_fma))
    return evaluate(rewrite(apply(op, x), rules), {x: inputs})


def ulps(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Errors in Floats against Doubles. A wrong NaN, infinity or sign is infinitely far off."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        spacing = np.ldexp(1.0, np.frexp(np.maximum(np.abs(exact), 2.0**-126))[1] - 24)
        errors = np.where(np.isfinite(rounded), np.abs(actual - exact) / spacing, np.inf)
        errors[np.isinf(rounded) & (actual == rounded)] = 0
    errors[np.isnan(actual) | (np.signbit(actual) != np.signbit(exact))] = np.inf
    errors[np.isnan(actual) & np.isnan(exact)] = 0
    return errors


def worst_error(op: Op, inputs: np.ndarray, has_fma: bool) -> tuple[float, np.float32]:
    """The largest error over `inputs`, and where it is."""
    with np.errstate(all="ignore"):
        exact = op.reference(inputs.astype(np.float64))
    errors = ulps(approximate(op, inputs, has_fma), exact)
    return errors.max(), inputs[errors.argmax()]


def every_float(step: int) -> np.ndarray:
    return np.arange(0, 1 << 32, step).astype(np.uint32).view(np.float32)


def double_inputs(op: Op, count: int) -> np.ndarray:
    """Doubles spread over the domain of an inverse, and as many near 0 and near its upper end."""
    random = np.random.default_rng(0).uniform
    low, high = (-1, 1) if op is Op.ERFINV else (0, 2)
    tiny, small = 2 ** -(random(1, 1074**0.5, count) ** 2), 2 ** -random(1, 52, count)
    return np.concatenate([random(low, high, count), tiny, high - small])


@mpmath.workdps(30)
def worst_double_error(op: Op, inputs: np.ndarray) -> tuple[float, float]:
    """As `worst_error`, in units in the last place of a Double."""

    def error(x: float, actual: float) -> float:
        if op is Op.ERFINV:
            exact = mpmath.erfinv(x)
        else:
            exact = exact_erfcinv(x) if x < 0.5 else mpmath.erfinv(1 - x)
        return float(abs(actual - exact) / math.ulp(exact)) if math.isfinite(actual) else math.inf

    results = approximate(op, inputs, has_fma=False).tolist()
    return max((error(x, actual), x) for x, actual in zip(inputs.tolist(), results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=1009, help="try one Float in this many")
    parser.add_argument("--doubles", type=int, default=3000, help="try three times this many")
    options = parser.parse_args()
    inputs = every_float(options.step)
    chunks = np.split(inputs, range(CHUNK, len(inputs), CHUNK))
    print(f"{len(inputs):,} inputs\n{'':8}{'with FMA':>10}{'':20}{'without':>10}")
    for op in EXPANDED:
        line = f"{op.spelling:8}"
        for has_fma in (True, False):
            error, place = max(worst_error(op, chunk, has_fma) for chunk in chunks)
            line += f"{error:10.2f} at {place!s:16}"
        print(line.rstrip())
    print(f"{3 * options.doubles:,} Doubles")
    for op in INVERSES:
        error, place = worst_double_error(op, double_inputs(op, options.doubles))
        print(f"{op.spelling:8}{error:10.2f} at {place}")


if __name__ == "__main__":
    main()
