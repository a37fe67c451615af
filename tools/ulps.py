"""Print the worst error of each vector function, in units in the last place of a Float.

The sample steps evenly through the bit patterns, so it covers every exponent and both signs.
The reference is the op table's, in double precision.
"""

import argparse

import numpy as np

from fuser.lower.math import FUNCTIONS, math_rules
from fuser.symbolic import DataType, Op, apply, evaluate, rewrite, var
from fuser.target import Target

CHUNK = 1 << 14


def approximate(op: Op, inputs: np.ndarray, has_fma: bool) -> np.ndarray:
    """What a CPU kernel computes for `op`."""
    x = var("x", DataType.Float)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=1009, help="try one Float in this many")
    inputs = every_float(parser.parse_args().step)
    chunks = np.split(inputs, range(CHUNK, len(inputs), CHUNK))
    print(f"{len(inputs):,} inputs\n{'':6}{'with FMA':>10}{'':20}{'without':>10}")
    for op in FUNCTIONS:
        line = f"{op.spelling:6}"
        for has_fma in (True, False):
            error, place = max(worst_error(op, chunk, has_fma) for chunk in chunks)
            line += f"{error:10.2f} at {place!s:16}"
        print(line.rstrip())


if __name__ == "__main__":
    main()
