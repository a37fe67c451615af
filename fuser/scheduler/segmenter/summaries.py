"""Results of reductions that are reduced again, as losses are to a mean.

In one kernel, the first reduction would have to fit into the loops of the second. Its results are
few beside its terms, so they cost little to store.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from fuser.ir import Fusion, Reduce, TensorView, descendants, producers
from fuser.scheduler.heuristics.axes import SHORT_AXIS
from fuser.symbolic import DataType
from fuser.target import WARP, Target
from fuser.transforms.contractions import Contraction

LONG_ROW = 64  # values for each result, beside which storing the results costs nothing
FEW_TERMS = 1024  # that one block gets through in the time of a launch, however it reads them


def summaries(
    fusion: Fusion,
    contractions: Collection[Contraction],
    stored: Collection[TensorView],
    target: Target,
) -> dict[TensorView, str]:
    """The tensors to store, besides those that are `stored` already, with the reasons."""

    def count(tv: TensorView) -> int:
        return math.prod(map(fusion.sizes.typical, tv.shape))

    def reason_to_cut(rows: TensorView, total: TensorView) -> str | None:
        length = work[rows] // max(count(rows), 1)
        is_long = length >= LONG_ROW and work[rows] >= target.parallel_work
        if count(rows) <= 1:
            return None
        if is_long and count(total) == 1:
            return "it sums up long rows, which the one block that reduces it would do alone"
        if rows in integer_sums:  # which have schedules for this
            return None
        is_many = length > SHORT_AXIS and work[rows] > FEW_TERMS and count(total) == 1
        if target.simt and (is_long or is_many):
            return "it sums up rows, of which each thread would read its own, far from the others'"
        shortest = SHORT_AXIS + 1 if count(total) < target.processors * WARP else LONG_ROW // 4
        least = max(shortest * count(rows), SHORT_AXIS * target.parallel_work)
        if min(work[rows], loaded[rows]) >= least and rows not in products:
            return "it sums up rows, whose loops would have to fit into those of its own reduction"
        return None

    def shared_source(rows: TensorView) -> TensorView:
        """The earliest tensor that brings all the work and has other readers, or else `rows`."""
        found = tv = rows
        while not (found in cuts or isinstance(tv.definition, Reduce)):
            sources = {x for x in producers(tv) if work[x] > count(x)}
            if len(sources) != 1 or count(tv := sources.pop()) != count(rows):
                break
            found = tv if tv in cuts or len(consumers[tv]) > 1 else found
        return found

    tvs, consumers = fusion.tvs, fusion.consumers()
    sums = (x for x in tvs if isinstance(x.definition, Reduce) and x.dtype is DataType.Int32)
    # Each with what is made from them.
    integer_sums = set(descendants(sums, tvs))
    products = set(descendants((x.total for x in contractions), tvs))
    work: dict[TensorView, int] = {}  # the most values that any reduction behind a tensor reads
    loaded: dict[TensorView, int] = {}  # and the most that any input there has
    cuts: dict[TensorView, str] = {}
    for tv in tvs:
        work[tv] = max((work[x] for x in producers(tv)), default=0)
        loaded[tv] = max((loaded[x] for x in producers(tv)), default=0)
        if isinstance(tv.definition, Reduce):
            for operand in producers(tv):
                if reason := reason_to_cut(operand, tv):
                    cuts[shared_source(operand)], work[tv] = reason, 0
                work[tv] = max(work[tv], count(operand))
        if tv in stored or not tv.definition:
            work[tv], loaded[tv] = 0, count(tv)
    return cuts
