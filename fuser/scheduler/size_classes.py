"""Which sizes one schedule is meant for, when some are symbols.

The size that happened to come first says little about the next. A loop nest that suits many rows
suits few as well, so a symbol is taken to be fairly large. How a reduction is best done does
depend on its length, so that is guarded to stay within a class, and the classes are wide.
"""

from __future__ import annotations

import math

from fuser.ir import Fusion, Reduce
from fuser.symbolic import ONE, Op, const
from fuser.target import Target

TYPICAL = 192
SHORTEST_CLASS = 1024  # the longest reduction in the first class
CLASS_RATIO = 32


def choose_size_classes(fusion: Fusion, target: Target) -> None:
    sizes = fusion.sizes
    symbols = {x for tv in fusion.tvs for size in tv.shape for x in size.free if x.op is Op.VAR}
    if not symbols:
        return
    sizes.typicals = {x: const(max(TYPICAL, sizes.estimate(x))) for x in symbols}
    for tv in fusion.tvs:
        if isinstance(tv.definition, Reduce):
            length = math.prod((x.extent for x in tv.logical if x.is_reduction), start=ONE)
            limit = SHORTEST_CLASS
            while not sizes.decide(length <= limit):
                limit *= CLASS_RATIO
            # Long rows are divided between blocks only if there are few of them.
            rows = math.prod(tv.shape, start=ONE)
            if limit > SHORTEST_CLASS * CLASS_RATIO and sizes.decide(rows < target.processors):
                sizes.typicals.update((x, sizes.examples[x]) for x in rows.free)
