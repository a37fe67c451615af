"""Steps that reach memory in unusual ways: gathers, views as results, and writes into inputs."""

import numpy as np

from tests.fuzz import reductions
from tests.fuzz.numerics import DOUBLE, FLOAT, INT, INT8, INT32
from tests.fuzz.steps import (
    arithmetic,
    cast_to,
    inserted,
    is_fixed,
    padded,
    partner,
    permuted,
    random_span,
    regrouped,
    require,
    resizable_axis,
    sliced,
    step,
    swapped_twins,
)


def counted(g, x, axis, start, stride, dtype):
    """An iota as long as an axis of `x`."""
    if dtype in (FLOAT, DOUBLE):
        start, stride = start + 0.5, stride / 4
    return g.add(
        lambda _: g.ops.iota(x.size(axis), start, stride, g.data_type(dtype)),
        lambda a: (start + stride * np.arange(a.shape[axis])).astype(dtype),
        x,
        tolerance=0.0,
    )


@step(3)
def iota(g):
    x = g.pick(lambda x: x.ndim, exact=True)
    axis, dtype = g.rng.randrange(x.ndim), g.rng.choice([INT, INT, INT32, INT8, FLOAT, DOUBLE])
    positions = counted(g, x, axis, g.rng.randint(-2, 2), g.rng.choice([1, 1, -1, 3]), dtype)
    for _ in range(axis + 1, x.ndim):
        positions = inserted(g, positions, 1)
    arithmetic(g, g.rng.choice(["add", "mul"]), x, positions)


def indices(g, dims, below):
    """Indices in range: an input, or the remainders of one."""
    dtype = g.rng.choice([INT, INT, INT32] + [INT8] * (below < 128))
    if g.rng.random() < 0.3:
        anything = g.tensor(dims, dtype)
        return g.add(lambda t: g.ops.remainder(t, below), lambda a: a % below, anything)
    return g.tensor(dims, dtype, lambda count, _: g.noise.integers(0, below, count))


@step(8)
def gather(g):
    x = g.pick(lambda x: x.ndim)
    axis = g.rng.choice([x.ndim - 1, g.rng.randrange(x.ndim)])
    below, length = min(x.dims[axis]), g.fixed(g.rng.choice([1, 1, 2, 5, 8, 16, 33]))
    require(below)
    name = g.rng.choice(["gather", "take_along_axis", "index_select"])
    if name == "index_select":
        index = indices(g, g.rng.choice([[length], [length], [g.outer or length], []]), below)
        g.add(
            lambda t, i: g.ops.index_select(t, i, axis),
            lambda a, i: a.take(i.reshape(-1), axis),
            x,
            index,
        )
        return

    def other_axis(dim):
        if g.rng.random() < 0.75:
            return dim
        if name == "gather":
            return g.fixed(g.rng.randint(min(*dim, 1), min(dim)))
        return g.fixed(3 if dim == g.fixed(1) else 1)

    def compute(array, index):
        if name == "gather":
            array = array[
                tuple(slice(None if at == axis else n) for at, n in enumerate(index.shape))
            ]
        return np.take_along_axis(array, index.astype(INT), axis)

    dims = [other_axis(dim) for dim in x.dims]
    dims[axis] = g.rng.choice([length, length, x.dims[axis]])
    g.add(lambda t, i: getattr(g.ops, name)(t, i, axis), compute, x, indices(g, dims, below))


@step(3)
def view_of_an_input(g):
    x = g.rng.choice(list(g.positions))
    require(x.ndim)
    for _ in range(g.rng.randint(1, 3)):
        match g.rng.randrange(4):
            case 0:
                x = permuted(g, x, g.rng.sample(range(x.ndim), x.ndim))
            case 1:
                axis = resizable_axis(g, x)
                x = sliced(g, x, {axis: random_span(g, x.dims[axis])})
            case 2:
                x = regrouped(g, x, g.rng.randrange(x.ndim), x.ndim, [-1])
            case 3:
                x = inserted(g, x, g.rng.randint(0, x.ndim))
    g.outputs.append(x)


def elsewhere(g, x):
    """Something that broadcasts with `x`, and mostly reads it at other places."""
    match g.rng.randrange(6) if x.ndim else None:
        case 0 | 1:
            axis, shift = resizable_axis(g, x), g.rng.choice([-8, -1, 1, 2, 16])
            require(min(x.dims[axis]) > abs(shift))
            return padded(g, x, {axis: (shift, -shift)})
        case 2:
            return swapped_twins(g, x)
        case 3:
            axis = g.rng.randrange(x.ndim)
            require(is_fixed(x.dims[axis]) and x.dims[axis][0])
            start = g.rng.randrange(x.dims[axis][0])
            return sliced(g, x, {axis: slice(start, start + 1, 1)})
        case 4:
            return reductions.broadcast_back(g, "max", x, reductions.random_axes(g, x))
    return partner(g, x)


@step(6)
def overwrite(g):
    """Other steps go on reading the input, and must see its old value."""
    free = [x for x, at in g.positions.items() if g.inputs[0][at].flags.writeable]
    free = [x for x in free if x not in g.aliases]
    require(free)
    x = g.rng.choice(free)
    if g.rng.random() < 0.3:
        new = g.pick(lambda y: y.dims == x.dims)
    else:
        new = elsewhere(g, x)
        if new.is_scalar or new.dims != x.dims or g.rng.random() < 0.7:
            new = arithmetic(g, "add", x, new)
    require(new.dims == x.dims)
    g.aliases[x] = new = cast_to(g, new, x.dtype)
    g.used.add(new)
    if g.rng.random() < 0.4:
        g.outputs.append(new)
