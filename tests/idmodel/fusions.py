"""Fusions, fixed and random, for the tests of ID graphs."""

import math

from fuser import ops
from fuser.ir import Fusion, IterDomain, TensorView
from fuser.scheduler import MaxPosCalculator, inline_at, schedule_like
from fuser.symbolic import DataType, const


def axis(extent):
    return IterDomain(const(extent))


def extents(ids):
    return ["b" if x.is_broadcast else x.extent.arg for x in ids]


def promoted(model, tv, force_full=False):
    promotions = model.promotions(force_full)
    return extents(promotions[model.loop.group(x)] for x in tv.loop)


def inputs(*shapes, dtype=DataType.Float):
    fusion = Fusion()
    return fusion, *(ops.input(fusion, shape, dtype) for shape in shapes)


def shape_of(tv: TensorView):
    return [size.arg for size in tv.shape]


def cut(f, tv, start, end, step=1):
    """`tv[..., start:end:step]`."""
    *outer, _ = shape_of(tv)
    return ops.slice(f, tv, [0] * len(outer) + [start], [*outer, end], [1] * len(outer) + [step])


def update_and_inline(f, reference, position):
    schedule_like(f, reference, update_loop_domain_only=True)
    inline_at(MaxPosCalculator(f), f.tvs, position)


def row_bias():
    """x[3, 6] + broadcast(set(w[6]))."""
    f, x, w = inputs([3, 6], [6])
    s = ops.set(f, w)
    t = ops.broadcast(f, s, [True, False])
    return f, x, s, t, ops.output(f, ops.add(f, x, t))


def shifted_sum(f, x):
    """s + pad(s[16:32], 0, 16), where s copies x[32]: the least fusion with RoPE's cycle."""
    s = ops.set(f, x)
    half = cut(f, s, 16, 32)
    padded = ops.pad(f, half, [0, 16])
    return s, half, padded, ops.output(f, ops.add(f, s, padded))


def llama3_rope(tokens=4096):
    f, q, k = inputs([1, tokens, 4096], [1, tokens, 1024], dtype=DataType.BFloat16)
    cos, sin = (ops.input(f, [tokens, 128], DataType.BFloat16) for _ in range(2))

    def rotate(x, heads):
        x = ops.permute(f, ops.reshape(f, x, [1, tokens, heads, 128]), [0, 2, 1, 3])
        x = ops.cast(f, x, DataType.Float)
        turned = ops.cat(f, [ops.neg(f, cut(f, x, 64, 128)), cut(f, x, 0, 64)], -1)
        y = ops.add(f, ops.mul(f, x, cos), ops.mul(f, turned, sin))
        return ops.cast(f, y, DataType.BFloat16)

    ops.output(f, rotate(q, 32))
    k = ops.broadcast_in_dim(f, rotate(k, 8), [1, 8, 4, tokens, 128], [0, 1, 3, 4])
    ops.output(f, ops.reshape(f, k, [1, 32, tokens, 128]))
    return f


def random_fusion(rng, moves=True):
    """Sums of broadcast operands with shared producers, and if `moves`, reshapes and resizes.

    Every step keeps the shape, so any two values can be added. That is what closes cycles.
    """
    shape = [rng.choice([2, 3, 4, 4, 5, 6]) for _ in range(rng.randint(2, 3))]
    f, x = inputs(shape)

    def operand():
        lacks = [rng.random() < 0.5 for _ in shape]
        w = ops.input(f, [n for n, lacking in zip(shape, lacks) if not lacking], DataType.Float)
        return ops.broadcast(f, ops.set(f, w), lacks)

    def biased(tv):
        bias = operand() if rng.random() < 0.6 else ops.add(f, operand(), operand())
        return ops.add(f, tv, bias)

    def reshaped(tv):
        flat = rng.choice([[math.prod(shape)], shape[::-1], [shape[0] * shape[1], *shape[2:]]])
        return ops.reshape(f, ops.neg(f, ops.reshape(f, tv, flat)), shape)

    def rotated(tv):
        at = rng.randrange(1, shape[-1])
        return ops.cat(f, [cut(f, tv, at, shape[-1]), cut(f, tv, 0, at)], -1)

    def joined(tv):
        return ops.add(f, tv, rng.choice(values))

    values = [ops.set(f, x)]
    steps = [biased, biased, joined, *([reshaped, rotated, joined] if moves else [])]
    for _ in range(rng.randint(2, 6)):
        values.append(rng.choice(steps)(values[-1]))
    return f, ops.output(f, values[-1])


def transform_randomly(rng, tv):
    for _ in range(rng.randint(1, 4)):
        count = len(tv.loop)
        action = rng.random()
        if action < 0.45 and count > 1:
            tv.merge(*rng.sample(range(count), 2))
        elif action < 0.85:
            tv.split(rng.randrange(count), rng.randint(1, 4), inner_split=rng.random() < 0.7)
        else:
            tv.reorder({rng.randrange(count): 0})
