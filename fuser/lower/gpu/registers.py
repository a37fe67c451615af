"""What ptxas may spend a thread's registers on.

Left to itself it keeps them few, so that more blocks fit, and sinks each load to its use. Told
how many blocks must fit, it issues a thread's loads together.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fuser.integers import ceil_div
from fuser.ir import BLOCK, Sizes
from fuser.lower.kernel import Kernel, loops_in, roots
from fuser.symbolic import Op, walk
from fuser.target import Target


def spend_registers(kernel: Kernel, sizes: Sizes, target: Target) -> Kernel:
    """Where all blocks could be resident at once, no later ones hide the wait for a load."""
    threads = math.prod(kernel.block)
    blocks = ceil_div(math.prod(map(sizes.typical, kernel.grid)), target.processors)
    if kernel.params and kernel.params.registers > 0:
        fitting = (
            min(target.registers // kernel.params.registers, target.resident_threads) // threads
        )
        return replace(kernel, resident=max(1, min(fitting, blocks, target.resident_blocks)))
    # Blocks that go round a loop run long, so a few that must wait for a place double the time.
    are_long = any(loops_in(kernel.body)) or any(
        x.op is Op.REDUCE for x in walk(roots(kernel.body))
    )
    if blocks * threads > target.resident_threads:
        # A block of the largest size goes through a long row, and the L2 holds one row for each.
        return replace(kernel, resident=int(are_long and threads == target.max_threads))
    # Each thread must be left as many registers as in one block of the largest size.
    fitting = min(target.max_threads // threads, target.resident_blocks)
    if any(x in BLOCK for x in kernel.folded.values()):  # one loads while another waits for its sum
        return replace(kernel, resident=max(1, min(blocks, fitting)))
    return replace(kernel, resident=max(blocks, 1) if are_long and blocks <= fitting else 1)
