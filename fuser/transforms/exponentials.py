"""Exponentials that need only part of their range, which lets them have a shorter recipe.

A softmax never takes one of a positive number, and a sigmoid adds 1 to its own, which hides the
small results. Only the graph shows this, so it is noted there for lowering. On a CPU no result
changes. A GPU's recipes differ in the last place, so this comes before any cut or copy.

A softmax's sum is at least 1 and its terms at most 1, so a GPU can divide them without a branch.
"""

from __future__ import annotations

import math

from fuser.ir import Fusion, Pointwise, Reduce, TensorView, Value, operands_of
from fuser.symbolic import DataType, Node, Op
from fuser.transforms.online.laws import reduction_behind

UNSEEN = -20.0  # adding the exponential of less to 1 or -1 changes nothing, in Float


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


def narrow_divisions(fusion: Fusion) -> None:
    """Note the range of each softmax's divisor. No later rewrite may change what is divided."""
    for expr in fusion.exprs:
        if (
            isinstance(expr, Pointwise)
            and expr.op is Op.DIV
            and expr.output.dtype is DataType.Float
        ):
            weights, total = expr.operands
            peak = next(map(_maximum_taken_off, operands_of(weights, Op.EXP)), None)
            summed = reduction_behind(total, may_pass=lambda _: False)
            if peak and summed and summed.op is Op.ADD and summed.operands[0] is weights:
                axes = zip(peak.output.root, summed.output.root)
                if all(y.is_reduction for x, y in axes if x.is_reduction):  # so one term is 1
                    expr.arg = (1.0, math.inf)


def _adds_one_or_more(tv: TensorView) -> bool:
    constants = (x for x in operands_of(tv, Op.ADD) if isinstance(x, Node) and x.is_const)
    return any(abs(x.arg) >= 1 for x in constants)


def _maximum_taken_off(value: Value) -> Reduce | None:
    """If each element is one of some tensor, less a maximum that it had a part in, that maximum."""
    match operands_of(value, Op.SUB):
        case (source, peak) if expr := reduction_behind(peak, may_pass=lambda _: False):
            return expr if expr.op is Op.MAX and expr.operands[0] is source else None
    return None
