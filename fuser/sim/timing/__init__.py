"""An estimate of time on a card, from PTX and launches alone. No tensor is read or allocated.

`flow` finds a kernel's loops, and the few instructions that steer it. `trace` runs only those, and
leaps over most trips of a loop. `sampling` does so for a few threads of many blocks, to tell their
kinds apart, and then for one whole block of each kind. From that block's trace come its `traffic`
and the longest `chain` of waits of one warp, with the `costs` of instructions. `caches` says how
far each access goes, `demands` what the block takes of each resource of a `card`, and `model` adds
those up.
"""

from fuser.sim.timing.card import H100, Card
from fuser.sim.timing.launches import Buffer, Launch
from fuser.sim.timing.model import Estimate, KernelEstimate, estimate

__all__ = ["H100", "Buffer", "Card", "Estimate", "KernelEstimate", "Launch", "estimate"]
