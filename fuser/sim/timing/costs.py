"""What PTX instructions become on a multiprocessor, as a table of rules.

The figures follow the throughputs and the expansions of NVIDIA's recent GPUs, and are not fitted.
A *slot* is one cycle of one of a multiprocessor's schedulers.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from fuser.sim.timing.flow import Op


class Cost(NamedTuple):
    """The slots for which an instruction of one warp holds each unit."""

    issue: float
    latency: float  # in cycles, until its result can be used
    logic: float = 0  # comparisons, selections and bit operations have half the lanes
    special: float = 0  # functions and most conversions have an eighth
    double: float = 0


# The first rule that matches the whole opcode counts. A division by a constant ends in "#".
_RULES = (
    (
        r"(mov|cvta|ld\.param|st\.param|ret)\b.*|cvt\.[su]\d+\.[su](32|64)|(neg|abs)\.f\d+",
        Cost(0, 0),
    ),
    (r"(div|rem)\.[su]64#", Cost(12, 40, logic=8)),
    (r"(div|rem)\.[su]\d+#", Cost(4, 16, logic=4)),
    (r"(div|rem)\.[su]64", Cost(70, 300, logic=50, special=24)),
    (r"(div|rem)\.[su]\d+", Cost(20, 110, logic=18, special=24)),
    (r"(div|sqrt|rcp)\.r.*f64#?", Cost(16, 130, special=8, double=18)),
    (r"(div|sqrt|rcp)\.r.*", Cost(10, 60, logic=2, special=8)),
    (r"(ex2|lg2|rcp|rsqrt|sqrt|sin|cos|tanh|div)\..*", Cost(1, 20, special=8)),
    (r"cvt\.rn\.(b?f16|e\dm\d).*\.f32|cvt\.f32\.b?f16|cvt\.rn\.f32\.[su]32", Cost(1, 6, logic=2)),
    (r"cvt\.sat\.f32\.f32", Cost(1, 4)),
    (r"cvt\..*f.*|(popc|clz|brev|bfind)\..*", Cost(1, 16, special=8)),
    (r"(add|sub|mul|fma|min|max|setp)\..*f64", Cost(1, 8, double=2)),
    (r"mul\.lo\.[su]64|mad\.lo\.[su]64|mul\.hi\.[su]64", Cost(4, 12)),
    (r"(setp|selp|min|max|shr|and|or|xor)\..*64", Cost(2, 8, logic=4)),
    (r"(setp|selp|min|max|shr|shf|and|or|xor|not|lop3|prmt|bfe|bfi)\..*", Cost(1, 5, logic=2)),
    (r"shfl\..*", Cost(1, 24)),
    (r"(bar|barrier)\..*", Cost(1, 30)),
    (r"ld\.(shared|const).*", Cost(1, 28)),
    (r"ld.*", Cost(1, 36)),  # from the L1 cache
    (r".*", Cost(1, 4)),
)


def cost_of(op: Op) -> Cost:
    by_constant = op.name in ("div", "rem") and op.instruction.operands[-1].lstrip("-").isdigit()
    return _look_up(op.instruction.opcode + "#" * by_constant)


@functools.cache
def _look_up(opcode: str) -> Cost:
    return next(cost for pattern, cost in _RULES if re.fullmatch(pattern, opcode))
