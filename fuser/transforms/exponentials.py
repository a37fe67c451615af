"""Exponentials that need only part of their range, which lets them have a shorter recipe.

A softmax never takes one of a positive number, and a sigmoid adds 1 to its own, which hides the
small results. Only the graph shows this, so it is noted there for lowering. On a CPU no result
changes. A GPU's recipes differ in the last place, so this comes before any cut or copy.
"""

from __future__ import annotations

import math

from fuser.ir import Fusion, Pointwise, TensorView, Value
from fuser.symbolic import DataType, Node, Op
from fuser.transforms.online.laws import operands_of, reduction_behind

UNSEEN = -20.0  # adding the exponential of less to 1 or -1 changes nothing, in Float


def narrow_exponentials(fusion: Fusion) -> None:
    consumers = fusion.consumers()
    for tv in fusion.tvs:
        expr = tv.definition
        if isinstance(expr, Pointwise) and expr.op is Op.EXP and tv.dtype is DataType.Float:
            if _is_less_its_maximum(expr.operands[0]):
                expr.arg = (-math.inf, 0.0)
            elif tv not in fusion.outputs and all(map(_adds_one_or_more, consumers[tv])):
                expr.arg = (UNSEEN, math.inf)


def _adds_one_or_more(tv: TensorView) -> bool:
    constants = (x for x in operands_of(tv, Op.ADD) if isinstance(x, Node) and x.is_const)
    return any(abs(x.arg) >= 1 for x in constants)


def _is_less_its_maximum(value: Value) -> bool:
    """Whether each element is one of some tensor, less a maximum that it had a part in."""
    match operands_of(value, Op.SUB):
        case (source, peak) if expr := reduction_behind(peak, may_pass=lambda _: False):
            return expr.op is Op.MAX and expr.operands[0] is source
    return False
