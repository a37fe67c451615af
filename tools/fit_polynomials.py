"""Print the fitted constants of math.py and erfinv.py in fuser/lower/legalize.

Each polynomial minimises the worst relative error of the function that it serves, found by
Lawson's iteration: least squares, with the weight of each point multiplied by its error after
every round. Coefficients are rounded one at a time, lowest first, and the rest are fitted again
to make up for it. The inverse error function needs all of a Double's digits, so it is interpolated
at Chebyshev points by mpmath.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import mpmath
import numpy as np

POINTS = 2000
ROUNDS = 300
ERFINV_EDGES, ERFINV_TERMS = (1.0, 2.25, 3.5, 5.5, 11.0, 27.5), 23


@dataclass(frozen=True)
class Problem:
    """Approximate `target` on [low, high]; `weight` turns its error into the function's."""

    target: Callable[[np.ndarray], np.ndarray]
    weight: Callable[[np.ndarray], np.ndarray]
    low: float
    high: float
    terms: int
    dtype: type = np.float32


erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)

PROBLEMS = {
    "EXPM1_TAIL": Problem(
        target=lambda r: (np.expm1(r) - r) / r**2,
        weight=lambda r: r**2 / np.expm1(r),
        low=-0.3467,
        high=0.3467,
        terms=5,
    ),
    "LOG1P_TAIL": Problem(
        target=lambda f: (np.log1p(f) - f) / f**2,
        weight=lambda f: f**2 / np.log1p(f),
        low=math.sqrt(0.5) - 1,
        high=math.sqrt(2) - 1,
        terms=8,
    ),
    "LOG_ERFC_TAIL": Problem(
        target=lambda a: np.log(erfc(a)) / a + 1,
        weight=lambda a: a * erfc(a) / erf(a),
        low=0,
        high=4,
        terms=9,
    ),
    "SIN_PI": Problem(
        target=lambda square: np.sin(np.pi * np.sqrt(square)) / np.sqrt(square),
        weight=lambda square: np.sqrt(square) / np.sin(np.pi * np.sqrt(square)),
        low=0,
        high=0.7**2,
        terms=6,
        dtype=np.float64,
    ),
}


def minimax(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The `c` that minimises the largest entry of |basis @ c - values|."""
    emphasis = np.ones_like(values)
    for _ in range(ROUNDS):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], values * root)[0]
        emphasis *= np.abs(basis @ solution - values)
        emphasis /= emphasis.max()
    return solution


def fit(problem: Problem) -> tuple[list[np.floating], float]:
    """The coefficients, lowest first, and the worst weighted error that they leave."""
    chebyshev = (1 - np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)) / 2
    points = problem.low + (problem.high - problem.low) * chebyshev
    weights = problem.weight(points)
    basis = np.vander(points, problem.terms, increasing=True) * weights[:, None]
    residual = problem.target(points) * weights
    coefficients = []
    for degree in range(problem.terms):
        coefficients.append(problem.dtype(minimax(basis[:, degree:], residual)[0]))
        residual -= basis[:, degree] * coefficients[-1]
    return coefficients, np.abs(residual).max()


def inverse_pi(bits: int) -> int:
    """floor(2**bits / pi), by Machin's formula in fixed point."""
    one = 1 << 2 * bits

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(bits))

    return (one << bits) // (16 * arccot(5) - 4 * arccot(239))


def exact_erfcinv(y: mpmath.mpf) -> mpmath.mpf:
    """For 0 < y < 1, at the working precision."""
    guess = mpmath.sqrt(-mpmath.log(y))
    return mpmath.findroot(lambda root: mpmath.log(mpmath.erfc(root) / y), guess)


@mpmath.workdps(40)
def erfinv_piece(low: float, high: float) -> tuple[float, ...]:
    """erfinv(x) / x in powers of s - (low + high) / 2, where s**2 = 1 - log(1 - x**2)."""
    middle = (low + high) / 2

    def ratio(offset: mpmath.mpf) -> mpmath.mpf:
        gap = mpmath.exp(1 - (middle + offset) ** 2)
        x = mpmath.sqrt(1 - gap)
        return exact_erfcinv(gap / (1 + x)) / x

    coefficients = mpmath.chebyfit(ratio, [low - middle, high - middle], ERFINV_TERMS)
    return tuple(map(float, reversed(coefficients)))


def main() -> None:
    for name, problem in PROBLEMS.items():
        coefficients, error = fit(problem)
        print(f"{name} = (  # relative error {error:.1e}")
        print(*(f"    {coefficient!s}," for coefficient in coefficients), ")", sep="\n")
    print(f"INVERSE_PI = 0x{inverse_pi(256):X}")
    print("PIECES = {")
    for ends in itertools.pairwise(ERFINV_EDGES):
        numbers = [f"{coefficient!r}," for coefficient in erfinv_piece(*ends)]
        lines = (" ".join(numbers[start : start + 3]) for start in range(0, len(numbers), 3))
        print(f"    {ends}: (", *(f"        {line}" for line in lines), "    ),", sep="\n")
    print("}  # fmt: skip")


if __name__ == "__main__":
    main()
