"""Steps that reduce, and that normalise by broadcasting a reduction back.

A float sum is exact in any order if its terms are whole and their magnitudes sum to less than
2**24, so most operands are brought to that. Otherwise the terms have one sign, and the error is
bounded relative to the result.
"""

import math

import numpy as np

from tests.fuzz.numerics import (
    BOOL,
    DOUBLE,
    E8M0,
    FLOAT,
    FLOATS,
    INT,
    UINT64,
    convert,
    epsilon,
    widened,
)
from tests.fuzz.steps import (
    arithmetic,
    cast_to,
    clamped,
    inserted,
    is_float,
    pointwise,
    require,
    sliced,
    step,
    stretched,
    unsigned_zeros,
)

FOLDS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
NAMES = ["sum", "sum", "sum", "sum", "max", "max", "min", "prod"]


def random_axes(g, x):
    require(x.ndim)
    longest = max(range(x.ndim), key=lambda axis: x.dims[axis])
    some = g.rng.sample(range(x.ndim), g.rng.randint(1, x.ndim))
    return tuple(g.rng.choice([[x.ndim - 1], [0], [longest], [longest], some, some]))


def term_count(x, axes):
    return math.prod(max(x.dims[axis]) for axis in axes)


def summing_error(x, axes):
    """Relative to the sum of magnitudes: the worst case of a serial sum.

    A long sum of Floats must do better than that. NumPy's own sums of Doubles need not.
    """
    count = term_count(x, axes)
    return (2 + (count if x.dtype == DOUBLE else min(count, 1024) / 2)) * epsilon(x.dtype)


def doubles(x):
    return [array.astype(DOUBLE) for array in x.arrays]


def finite(g, x):
    def build(t):
        return g.ops.where(g.ops.isfinite(t), t, 1.0)

    return g.add(build, lambda a: np.where(np.isfinite(a), a, a.dtype.type(1)), x)


def whole(g, x, axes, bound):
    """`x` as integers of magnitude at most `bound`, with few rows that NaN or infinity spoils."""
    require(not x.tolerance and x.dtype != E8M0)
    spoilt = (~np.isfinite(a).all(axes) for a in doubles(x))
    if any(rows.sum() > 0.3 * rows.size for rows in spoilt):
        x = finite(g, x)
    if any(np.any(abs(a[np.isfinite(a)]) > bound) for a in doubles(x)):
        x = clamped(g, x, bound)
    if any(np.any(a[np.isfinite(a)] % 1) for a in doubles(x)):
        x = pointwise(g, "round", np.rint, [x], widened(x.dtype), x.dtype)
    return x


def summable(g, x, axes):
    return whole(g, x, axes, min(2**24 // max(term_count(x, axes), 1), 256))


def multipliable(g, x, axes):
    """Factors whose product is exact, and even in a long row is not just zero."""
    if term_count(x, axes) <= 12 or x.dtype == BOOL:
        return whole(g, x, axes, 3) if is_float(x) else x
    if not is_float(x):
        return g.add(lambda t: t | 1, lambda a: a | 1, x)
    require(not x.tolerance)
    return g.add(
        lambda t: g.ops.cast(g.ops.where(t < 0, -1.0, 1.0), g.data_type(x.dtype)),
        lambda a: convert(np.where(a.astype(DOUBLE) < 0, -1, 1), a.dtype),
        x,
    )


def identity(name, dtype):
    if name in ("sum", "prod"):
        return int(name == "prod")
    if dtype == BOOL:
        return name == "min"
    low, high = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if name == "min" else low


def folded(g, name, x, axes, keepdim, tolerance=None):
    widens = name in ("sum", "prod") and not is_float(x) and x.dtype != UINT64
    dtype = INT if widens else x.dtype
    require(x.dtype != E8M0 or x.arrays[0].size)  # it has no identities
    working = DOUBLE if is_float(x) else dtype
    dims = [axis - x.ndim * g.rng.randint(0, 1) for axis in axes]
    if len(axes) == x.ndim and g.rng.random() < 0.5:
        dims = None

    def compute(array):
        start = identity(name, dtype)
        total = FOLDS[name].reduce(array.astype(working), axes, keepdims=keepdim, initial=start)
        return convert(np.asarray(total).astype(widened(dtype)), dtype)

    build = getattr(g.ops, name)
    return g.add(lambda t: build(t, dims, keepdim), compute, x, tolerance=tolerance)


def reduced(g, name, x, axes, keepdim):
    """A reduction of `x`, or of something near it, that is as exact as `x` is."""
    if name == "prod":
        return folded(g, name, multipliable(g, x, axes), axes, keepdim)
    if name == "sum" and is_float(x):
        x = summable(g, x, axes)
    result = folded(g, name, x, axes, keepdim)
    # The sign of a zero may depend on the order of the terms, and on the accumulator's start.
    sign_decides = np.all if name == "sum" else np.any
    if any(sign_decides((a == 0) & np.signbit(a), axes).any() for a in doubles(x)):
        return unsigned_zeros(g, result)
    return result


@step(14)
def reduction(g):
    x, choice = g.pick(), g.rng.random()
    axes = random_axes(g, x)
    if choice < 0.12:
        x, axes = stretched(g, x, axes[0], g.rng.choice([2, 3, 16, 50])), axes[:2]
    elif choice < 0.16:
        x = sliced(g, x, {g.rng.randrange(x.ndim): slice(0, 0, 1)})
    reduced(g, g.rng.choice(NAMES), x, axes, keepdim=g.rng.random() < 0.3)


def broadcast_back(g, name, x, axes):
    """A reduction of `x` in its rank, by either of the two ways to write that."""
    if g.rng.random() < 0.6:
        return reduced(g, name, x, axes, keepdim=True)
    shape = [x.size(axis) for axis in range(x.ndim)]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    return g.add(
        lambda t, _: g.ops.broadcast_in_dim(t, shape, kept),
        lambda a, like: np.broadcast_to(np.expand_dims(a, axes), like.shape),
        reduced(g, name, x, axes, keepdim=False),
        x,
    )


def normalised(g, x, axes):
    statistic = broadcast_back(g, g.rng.choice(NAMES[:-1]), x, axes)
    return arithmetic(g, g.rng.choice(["sub", "sub", "add", "mul", "div"]), x, statistic)


@step(9)
def normalise(g):
    """Once or in a chain, mostly along the same axes."""
    x = g.pick(exact=True)
    axes = random_axes(g, x)
    for _ in range(g.rng.choice([1, 1, 2, 3])):
        x = normalised(g, x, axes if g.rng.random() < 0.75 else random_axes(g, x))


@step(4)
def rows_and_columns(g):
    """The shape of a layer norm's gradient."""
    x = g.pick(lambda x: x.ndim > 1, exact=True)
    cut = g.rng.randrange(1, x.ndim)
    outer, inner = tuple(range(cut)), tuple(range(cut, x.ndim))
    if g.rng.random() < 0.7:
        normalised(g, x, inner)
    else:
        reduced(g, g.rng.choice(NAMES), x, inner, keepdim=False)
    for _ in range(g.rng.randint(1, 2)):
        reduced(g, g.rng.choice(NAMES), x, outer, keepdim=False)


def real(g, x):
    return cast_to(g, x, DOUBLE if x.dtype == DOUBLE else FLOAT)


@step(3)
def softmax(g):
    x = real(g, g.pick(exact=True))
    axes, error = random_axes(g, x), 8 * epsilon(x.dtype)
    if not all(np.all(abs(a) <= 10) for a in x.arrays):
        x = clamped(g, finite(g, x), 10)
    shifted = arithmetic(g, "sub", x, broadcast_back(g, "max", x, axes))
    weights = pointwise(g, "exp", np.exp, [shifted], DOUBLE, x.dtype, tolerance=error)
    total = folded(g, "sum", weights, axes, True, error + summing_error(x, axes))
    arithmetic(g, "div", weights, total, total.tolerance + 2 * error)


@step(3)
def moments(g):
    x = real(g, g.pick(exact=True))
    axes = random_axes(g, x)
    x = summable(g, x, axes)
    if any(np.signbit(a[a == 0]).any() for a in x.arrays):  # a mean might be a zero of any sign
        x = arithmetic(g, "add", x, g.constant(0.0))
    correction, keepdim = g.rng.choice([0, 1, 3]), g.rng.random() < 0.6

    def count(array):
        return math.prod(array.shape[axis] for axis in axes)

    def mean(array):
        total = array.sum(axes, DOUBLE, keepdims=keepdim)
        return convert(total, array.dtype) / array.dtype.type(count(array))

    def variance(array):
        deviations = array - array.sum(axes, DOUBLE, keepdims=True) / count(array)
        squares = np.square(deviations).sum(axes, keepdims=keepdim)
        return convert(squares / np.float64(max(count(array) - correction, 0)), array.dtype)

    handles = g.ops.var_mean(x.handle, list(axes), correction, keepdim)
    g.add(lambda _: handles[0], variance, x, tolerance=2 * summing_error(x, axes))
    centre = g.add(lambda _: handles[1], mean, x)
    if keepdim:
        arithmetic(g, "sub", x, centre)


@step(3)
def places(g):
    """Where the extreme first or last occurs, with or without the NaNs."""
    x = g.pick(lambda x: x.ndim and x.dtype not in (E8M0, UINT64), exact=True)
    axis, (name, choice) = g.rng.choice(random_axes(g, x)), g.rng.choices(["min", "max"], k=2)
    with_nans, fill = is_float(x) and g.rng.random() < 0.6, -1 if choice == "max" else 2**40
    positions = g.add(
        lambda _: g.ops.iota(x.size(axis), 0, 1, g.data_type(INT)),
        lambda a: np.arange(a.shape[axis], dtype=INT),
        x,
        tolerance=0.0,
    )
    for _ in range(axis + 1, x.ndim):
        positions = inserted(g, positions, 1)

    def build(t, peak, at):
        hit = g.ops.eq(t, peak)
        return g.ops.where(hit | g.ops.isnan(t) if with_nans else hit, at, fill)

    def compute(a, peak, at):
        return np.where((a == peak) | (with_nans & (a != a)), at, fill)

    chosen = g.add(build, compute, x, broadcast_back(g, name, x, (axis,)), positions)
    folded(g, choice, chosen, (axis,), keepdim=g.rng.random() < 0.3)
