"""Scheduling: loop domains, inline positions, and the cuts between kernels.

`segmenter` cuts a fusion into parts. For each, `heuristics` analyzes it and chooses `params`, which
`automatic` applies. `nests` has the loops of products, cascades and scans, and `checks` finds what
only the loops can show to be wrong.

    primitives   loop_domain, replay, propagate, reshapes, caches, inline
    by hand      manual, domains, global_memory, kinds

Manual and automatic schedules use the same primitives. The heuristics only choose their arguments.
"""

from fuser.scheduler.automatic import ScheduledKernel, apply
from fuser.scheduler.caches import materialize_outputs
from fuser.scheduler.heuristics.analysis import Cut, analyze
from fuser.scheduler.heuristics.choice import choose
from fuser.scheduler.inline import MaxPosCalculator, inline_at, inline_most, update_max_producer_pos
from fuser.scheduler.loop_domain import LoopDomainScheduler
from fuser.scheduler.params import Params
from fuser.scheduler.propagate import propagate_to_inputs
from fuser.scheduler.replay import schedule_by, schedule_like
from fuser.scheduler.reshapes import cancel_reshapes
from fuser.scheduler.segmenter.segment import Segments, explain, partition, schedule
from fuser.transforms.rfactor import rfactor

__all__ = [
    "Cut",
    "LoopDomainScheduler",
    "MaxPosCalculator",
    "Params",
    "ScheduledKernel",
    "Segments",
    "analyze",
    "apply",
    "cancel_reshapes",
    "choose",
    "explain",
    "inline_at",
    "inline_most",
    "materialize_outputs",
    "partition",
    "propagate_to_inputs",
    "rfactor",
    "schedule",
    "schedule_by",
    "schedule_like",
    "update_max_producer_pos",
]
