"""Exponentials that need only part of their range, which lets them have a shorter recipe.

A softmax never takes one of a positive number, and a sigmoid adds 1 to its own, which hides the
small results. Only the graph shows this, so it is noted there for lowering. On a CPU no result
changes. A GPU's recipes differ in the last place, so this comes before any cut or copy.

A softmax's sum is at least 1 and its terms at most 1. So a GPU can divide them without a branch,
and where they are only added up, need not make subnormals.
"""

from __future__ import annotations

import math

from fuser.ir import Fusion, Pointwise, Reduce, TensorExpr, TensorView, Value, operands_of
from fuser.symbolic import DataType, Node, Op
from fuser.transforms.online.laws import reduction_behind

UNSEEN = -20.0  # adding the exponential of less to 1 or -1 changes nothing, in Float
LOWEST_NORMAL = -87.0  # that of less is about subnormal: no sum that has a 1 can tell it from 0


def narrow_exponentials(fusion: Fusion) -> None:
    consumers = fusion.consumers()
    for tv in fusion.tvs:
        expr = tv.definition
        if isinstance(expr, Pointwise) and expr.op is Op.EXP and tv.dtype is DataType.Float:
            if _maximum_taken_off(expr.operands[0]):
                expr.arg = below_peak(tv.dtype)
            elif tv not in fusion.outputs and all(map(_adds_one_or_more, consumers[tv])):
                expr.arg = (UNSEEN, math.inf)


def below_peak(dtype: DataType) -> tuple[float, float] | None:
    """The note for an exponential whose operand has had its maximum taken off."""
    return (-math.inf, 0.0) if dtype is DataType.Float else None


def narrow_softmaxes(fusion: Fusion) -> None:
    """For a GPU. No later rewrite may change what is divided or added."""
    consumers, outputs = fusion.consumers(), set(fusion.outputs)
    for tv in fusion.tvs:
        expr = tv.definition
        if not (isinstance(expr, Pointwise) and tv.dtype is DataType.Float):
            continue
        if expr.op is Op.DIV:
            weights, total = expr.operands
            if _adds_all(reduction_behind(total, may_pass=lambda _: False), weights):
                expr.arg = (1.0, math.inf)
        elif tv not in outputs and all(_adds_all(x.definition, tv) for x in consumers[tv]):
            expr.arg = (LOWEST_NORMAL, 0.0)


def _adds_all(summed: TensorExpr | None, weights: Value) -> bool:
    """Whether `summed` adds a softmax's `weights` along all of their peak's axes, so one is 1."""
    peak = next(map(_maximum_taken_off, operands_of(weights, Op.EXP)), None)
    if not (peak and isinstance(summed, Reduce) and summed.op is Op.ADD):
        return False
    axes = zip(peak.output.root, summed.output.root)
    return summed.operands[0] is weights and all(y.is_reduction for x, y in axes if x.is_reduction)


def _adds_one_or_more(tv: TensorView) -> bool:
    constants = (x for x in operands_of(tv, Op.ADD) if isinstance(x, Node) and x.is_const)
    return any(abs(x.arg) >= 1 for x in constants)


def _maximum_taken_off(value: Value) -> Reduce | None:
    """If each element is one of some tensor, less a maximum that it had a part in, that maximum."""
    match operands_of(value, Op.SUB):
        case (source, peak) if expr := reduction_behind(peak, may_pass=lambda _: False):
            return expr if expr.op is Op.MAX and expr.operands[0] is source else None
    return None
