"""Steps with the shapes for which the compiler has ways of their own: seams, stencils and bytes."""

import numpy as np

from tests.fuzz import reductions
from tests.fuzz.numerics import BOOL, DOUBLE, FLOAT, INT, INT8, INT32, UINT8, require, widened
from tests.fuzz.steps import (
    arithmetic,
    cast_to,
    further_step,
    inserted,
    is_fixed,
    joined,
    padded,
    partner,
    regrouped,
    resizable_axis,
    sliced,
    stretched,
    unsigned_zeros,
)


@further_step(5)
def roll(g):
    x = g.pick()
    axis = resizable_axis(g, x)
    size = min(x.dims[axis])
    seam = g.rng.choice([1, 3, 16, size // 2, size - 1, g.rng.randint(0, size)])
    require(0 < seam < size)
    halves = [sliced(g, x, {axis: span}) for span in (slice(seam, None, 1), slice(0, seam, 1))]
    joined(g, halves, axis)


@further_step(3)
def flip(g):
    x = g.pick(lambda x: x.ndim and x.arrays[0].size)
    axis = g.rng.choice([x.ndim - 1, g.rng.randrange(x.ndim)])
    g.add(
        lambda t: g.ops.index_select(t, g.ops.iota(x.size(axis), x.size(axis) - 1, -1), axis),
        lambda a: np.flip(a, axis),
        x,
    )


@further_step(4)
def stencil(g):
    """Several windows of one padded tensor."""
    x = g.pick(lambda x: x.ndim and x.dtype != BOOL, exact=True)
    axes, reach = {resizable_axis(g, x) for _ in range(3)}, g.rng.choice([1, 1, 2, 5])
    wide = padded(
        g, x, dict.fromkeys(axes, (reach, reach)), g.rng.choice([None, g.scalar(x.dtype)])
    )
    total = x
    for _ in range(g.rng.choice([2, 4, 8])):
        starts = {axis: g.rng.randint(0, 2 * reach) for axis in sorted(axes)}
        spans = {axis: slice(at, at - 2 * reach or None, 1) for axis, at in starts.items()}
        total = arithmetic(g, "add", total, sliced(g, wide, spans))


@further_step(4)
def pieces_of_a_row(g):
    """As in a rotation of part of a head: each piece is changed in its own way, or exchanged."""
    x = g.pick(lambda x: x.ndim and is_fixed(x.dims[-1]) and x.dims[-1][0] > 3, exact=True)
    x, size = cast_to(g, x, widened(x.dtype)), x.dims[-1][0]
    grain = g.rng.choice([n for n in (1, 2, 4, 5, 8, 10, 16, 32) if 3 * n < size])
    seams = sorted(g.rng.sample(range(grain, size, grain), g.rng.randint(1, 3)))
    pieces = []
    for start, stop in zip([0, *seams], [*seams, size]):
        piece = sliced(g, x, {x.ndim - 1: slice(start, stop, 1)})
        if g.rng.random() < 0.5:
            changed = arithmetic(g, "mul", piece, partner(g, piece, x.dtype))
            piece = (
                changed if changed.ranked == piece.ranked and changed.dims == piece.dims else piece
            )
        pieces.append(piece)
    joined(g, g.rng.sample(pieces, len(pieces)), x.ndim - 1)


@further_step(2)
def stack(g):
    x = g.pick(lambda x: x.ndim < 4)
    alike = [y for y in g.values if y.dims == x.dims and y.dtype == x.dtype]
    axis = g.rng.choice([x.ndim, g.rng.randint(0, x.ndim)])
    joined(g, [inserted(g, y, axis) for y in g.rng.choices(alike, k=g.rng.randint(2, 4))], axis)


@further_step(5)
def narrow_again(g):
    cast_to(g, g.values[-1], g.values[0].dtype)


def _bytes(g, dims):
    """Any bytes, or only the extremes, which saturate an instruction that is too narrow."""
    dtype, is_extreme = g.rng.choice([INT8, UINT8]), g.rng.random() < 0.2
    choices = [0, 127, 128, 255] if is_extreme else range(256)
    return g.tensor(dims, dtype, lambda count, _: g.noise.choice(choices, count).astype(dtype))


def _nibbles(g, dims, real):
    packed = cast_to(g, _bytes(g, [*dims[:-1], g.fixed(dims[-1][0] // 2)]), UINT8)
    pair = [g.add(part, part, packed) for part in (lambda x: x & 15, lambda x: x >> 4)]
    if g.rng.random() < 0.5:
        pair = [arithmetic(g, "sub", cast_to(g, x, real), g.constant(8)) for x in pair]
    last = len(dims) - 1
    if g.rng.random() < 0.5:
        return joined(g, pair, last)
    stacked = joined(g, [inserted(g, y, last + 1) for y in pair], last + 1)
    return regrouped(g, stacked, last, last + 2, [-1])


@further_step(5)
def quantised_sum(g):
    """Scales are powers of two, so the sum is exact both as written and after the algebra."""
    block = g.rng.choice([4, 6, 16, 32, 32, 64])
    blocks, is_flat = g.rng.choice([1, 2, 5, 8, 19, 32]), g.rng.random() < 0.5
    length = block * blocks - is_flat * g.rng.choice([0, 0, 1, 2])
    rows = g.rng.choice([g.outer or g.fixed(17), g.fixed(1), g.fixed(3), g.fixed(32)])
    inner = [g.fixed(length)] if is_flat else [g.fixed(blocks), g.fixed(block)]
    real = g.rng.choice([FLOAT, FLOAT, FLOAT, DOUBLE, INT32, INT])

    def factor(outer, choices):
        """One value for each row, or for each block."""
        count = g.rng.choice([1, blocks])
        x = g.tensor([*outer, g.fixed(count)], real, lambda n, _: g.noise.choice(choices, n))
        if not is_flat:
            return inserted(g, x, x.ndim)
        if count == 1:
            return x
        repeated = regrouped(g, stretched(g, x, x.ndim, block), x.ndim - 1, x.ndim + 1, [-1])
        return sliced(g, repeated, {x.ndim - 1: slice(0, length, 1)})

    def operand(outer):
        is_packed = inner[-1][0] % 2 == 0 and g.rng.random() < 0.3
        dims = [*outer, *inner]
        x = cast_to(g, _nibbles(g, dims, real) if is_packed else _bytes(g, dims), real)
        if g.rng.random() < 0.3:
            zero = g.rng.choice([g.constant(8), None]) or factor(outer, [0, 3, 8, 128])
            x = arithmetic(g, "sub", x, zero)
        return arithmetic(g, "mul", x, factor(outer, [-1, 1, 2])) if g.rng.random() < 0.7 else x

    batch = g.rng.choice([[], [], [g.fixed(2), g.fixed(1)]])
    terms = arithmetic(g, "mul", operand([rows]), operand(batch))
    axes = tuple(range(terms.ndim - g.rng.randint(1, len(inner)), terms.ndim))
    # Any partial sum, also of the terms of an expanded product, must be whole in a Float.
    if real == FLOAT:
        require(all(abs(a).sum(axes).max() < 2**23 for a in reductions.doubles(terms)))
    unsigned_zeros(g, reductions.folded(g, "sum", terms, axes, g.rng.random() < 0.3))
