"""How large one kernel may be. The first four limits keep a compile near linear in the graph."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    transforms: int = 48  # on a route to an output: each tensor along it repeats all that follow
    depth: int = 1000  # ops in a row: NVRTC's time grows faster than a kernel's length
    ops: int = 4096  # in all
    stored: int = 64  # tensors, each of which may have a loop nest of its own
    two_passes: int = 1 << 62  # terms: with more, a reduction is online whatever the machine
    loaded: int = 400  # with those, their addresses fit the 4 KiB of arguments that every GPU takes


LIMITS = Limits()
