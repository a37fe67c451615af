"""PyTorch's random functions. They follow `torch.manual_seed`, but draw other values than it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.translation.arithmetic import pointwise, to
from fuser.frontend.translation.movement import listed, unsqueeze
from fuser.frontend.translation.reductions import FUNCTIONS as REDUCTIONS
from fuser.frontend.translation.typed import Operand, Typed, as_dtype, held, holds
from fuser.ir import Fusion
from fuser.ops.extents import Size, as_index
from fuser.ops.promotion import as_scalar, cast_scalar
from fuser.symbolic import ONE, DataType, where


def _standard(name: str, fusion: Fusion, *size: Any, dtype: Any = None) -> Typed:
    wanted = DataType.Float if dtype is None else as_dtype(dtype)
    return Typed(ops.OPERATIONS[name](fusion, 0.0, 1.0, listed(size), dtype=wanted), wanted)


def _like(name: str, fusion: Fusion, input: Typed, dtype: Any = None) -> Typed:
    return _standard(name, fusion, input.tv.shape, dtype=input.dtype if dtype is None else dtype)


def _fractions(fusion: Fusion, input: Typed) -> Typed:
    """Uniform values with at least Float's precision, so that a small probability counts."""
    return _like("uniform", fusion, input, held(fusion, input).dtype)


def dropout(fusion: Fusion, input: Typed, p: Operand = 0.5, training: bool = True) -> Typed:
    chance = cast_scalar(as_scalar("dropout", p), DataType.Double)
    if not holds(fusion, (chance >= 0) & (chance <= 1)):
        raise DefinitionError(f"dropout: p is {p}, but a probability is between 0 and 1")
    if not training or holds(fusion, chance.eq(0)):
        return input
    kept = to(fusion, pointwise("ge", fusion, _fractions(fusion, input), chance), input.dtype)
    scale = where(chance.eq(1), chance.like(0), 1 / (1 - chance))
    return pointwise("mul", fusion, input, pointwise("mul", fusion, kept, scale))


def bernoulli(fusion: Fusion, input: Typed, p: Operand | None = None) -> Typed:
    draws = _fractions(fusion, input if input.dtype.is_float else to(fusion, input, DataType.Float))
    return to(fusion, pointwise("lt", fusion, draws, input if p is None else p), input.dtype)


def exponential(fusion: Fusion, input: Typed, lambd: Operand = 1) -> Typed:
    """Never 0, since samplers divide by it."""
    draws = _fractions(fusion, input)
    least = 2.0 ** -(draws.dtype.fraction_bits + 2)
    logs = pointwise("log1p", fusion, pointwise("sub", fusion, -least, draws))
    logs = pointwise("maximum", fusion, logs, math.log(least))
    return input.moved(pointwise("truediv", fusion, pointwise("neg", fusion, logs), lambd).tv)


def multinomial(
    fusion: Fusion, input: Typed, num_samples: Size, replacement: bool = False
) -> Typed:
    """The classes whose weights, each divided by an exponential draw, are the largest.

    That is a race in which each arrives at the rate of its weight, and the first is a fair sample.
    """
    is_single = as_index(fusion, num_samples) is ONE
    if replacement and not is_single:
        raise DefinitionError("multinomial with replacement is not supported: draw one at a time")
    speeds = pointwise("truediv", fusion, input, exponential(fusion, input))
    if is_single:
        return unsqueeze(fusion, REDUCTIONS["argmax"](fusion, speeds, -1), -1)
    return Typed(ops.topk(fusion, speeds.tv, num_samples)[1], DataType.Int)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{x.__name__: x for x in (bernoulli, dropout, exponential, multinomial)},
    "rand": partial(_standard, "uniform"),
    "rand_like": partial(_like, "uniform"),
    "randn": partial(_standard, "normal"),
    "randn_like": partial(_like, "normal"),
}
