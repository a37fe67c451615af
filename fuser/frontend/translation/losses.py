"""The losses of `torch.nn.functional`: a value for each element, and then a reduction."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from fuser import ops
from fuser.errors import DefinitionError
from fuser.frontend.translation import reductions
from fuser.frontend.translation.activations import log_sigmoid
from fuser.frontend.translation.arithmetic import masked_fill, pointwise, square
from fuser.frontend.translation.indexing import gather
from fuser.frontend.translation.movement import squeeze, unsqueeze
from fuser.frontend.translation.typed import Operand, Typed, held, holds, stored
from fuser.ir import Fusion
from fuser.ops.extents import equal, product
from fuser.ops.promotion import as_scalar

_sum = reductions.FUNCTIONS["sum"]


def _refuse(name: str, options: dict[str, Any]) -> None:
    """PyTorch passes on every option, as None if the caller left it out."""
    for option, value in options.items():
        if value is not None:
            raise DefinitionError(
                f'{name}: {option} is not supported; use reduction="none" and apply it yourself'
            )


def _reduced(fusion: Fusion, losses: Typed, reduction: str, count: Operand | None = None) -> Typed:
    match reduction:
        case "none":
            return losses
        case "sum" | "mean":
            total: Typed = _sum(fusion, losses)
            if reduction == "sum":
                return total
            count = product(losses.tv.shape) if count is None else count
            return pointwise("truediv", fusion, total, count)
    raise DefinitionError(f'reduction is {reduction!r}; use "none", "sum" or "mean"')


def _class_axis(input: Typed) -> int:
    return int(input.tv.ndim > 1)


def _picked(
    fusion: Fusion, logs: Typed, target: Typed, ignore_index: Any, reduction: str, smoothing: Any
) -> Typed:
    axis = _class_axis(logs)
    expected = [size for at, size in enumerate(logs.tv.shape) if at != axis]
    if target.tv.ndim != len(expected) or not all(
        map(partial(equal, fusion), target.tv.shape, expected)
    ):
        raise DefinitionError(f"the target has shape {list(target.tv.shape)}, but needs {expected}")
    ignored = pointwise("eq", fusion, target, ignore_index)
    index = unsqueeze(fusion, masked_fill(fusion, target, ignored, 0), axis)
    picked = squeeze(fusion, gather(fusion, logs, axis, index), axis)
    if smoothing is not None:
        picked = pointwise("lerp", fusion, picked, reductions.mean(fusion, logs, axis), smoothing)
    losses = masked_fill(fusion, pointwise("neg", fusion, picked), ignored, 0)
    working = held(fusion, logs).dtype  # a half type could not hold the count
    count = _sum(fusion, pointwise("logical_not", fusion, ignored))
    return _reduced(fusion, losses, reduction, logs.moved(stored(fusion, count, working)))


def nll_loss(
    fusion: Fusion,
    input: Typed,
    target: Typed,
    *,
    ignore_index: Any = -100,
    reduction: str = "mean",
    **options: Any,
) -> Typed:
    _refuse("nll_loss", options)
    return _picked(fusion, input, target, ignore_index, reduction, None)


def cross_entropy(
    fusion: Fusion,
    input: Typed,
    target: Typed,
    *,
    ignore_index: Any = -100,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
    **options: Any,
) -> Typed:
    _refuse("cross_entropy", options)
    axis = _class_axis(input)
    logs = reductions.log_softmax(fusion, input, axis)
    is_smooth = holds(fusion, as_scalar("label_smoothing", label_smoothing).ne(0))
    if not target.dtype.is_float:
        smoothing = label_smoothing if is_smooth else None
        return _picked(fusion, logs, target, ignore_index, reduction, smoothing)
    if is_smooth:
        uniform = ops.truediv(fusion, 1.0, logs.tv.shape[axis])
        target = pointwise("lerp", fusion, target, uniform, label_smoothing)
    expected = _sum(fusion, pointwise("mul", fusion, logs, target), axis)
    return _reduced(fusion, pointwise("neg", fusion, expected), reduction)


def _distance(
    name: str,
    fusion: Fusion,
    input: Typed,
    target: Typed,
    *,
    reduction: str = "mean",
    **options: Any,
) -> Typed:
    _refuse(name, options)
    error = pointwise("sub", fusion, input, target)
    losses = pointwise("abs", fusion, error) if name == "l1_loss" else square(fusion, error)
    return _reduced(fusion, losses, reduction)


def kl_div(
    fusion: Fusion,
    input: Typed,
    target: Typed,
    *,
    reduction: str = "mean",
    log_target: bool = False,
    **options: Any,
) -> Typed:
    _refuse("kl_div", options)
    if log_target:
        logs, weights = target, pointwise("exp", fusion, target)
    else:  # 0 log 0 is 0
        logs, weights = pointwise("log", fusion, target), target
        logs = masked_fill(fusion, logs, pointwise("eq", fusion, target, 0), 0)
    losses = pointwise("mul", fusion, weights, pointwise("sub", fusion, logs, input))
    if reduction == "batchmean":
        return _reduced(fusion, losses, "mean", product(input.tv.shape[:1]))
    return _reduced(fusion, losses, reduction)


def binary_cross_entropy_with_logits(
    fusion: Fusion, input: Typed, target: Typed, *, reduction: str = "mean", **options: Any
) -> Typed:
    _refuse("binary_cross_entropy_with_logits", options)
    missed = pointwise("mul", fusion, pointwise("sub", fusion, 1, target), input)
    return _reduced(fusion, pointwise("sub", fusion, missed, log_sigmoid(fusion, input)), reduction)


_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    binary_cross_entropy_with_logits, cross_entropy, kl_div, nll_loss,
)  # fmt: skip

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _FUNCTIONS},
    **{name: partial(_distance, name) for name in ("l1_loss", "mse_loss")},
}
