"""What ptxas may spend a thread's registers on.

Left to itself it keeps them few, so that more blocks fit, and sinks each load to its use. Told that
one block for each multiprocessor will do, it issues a thread's loads together.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fuser.ir import Sizes
from fuser.lower.kernel import Kernel
from fuser.target import Target


def spend_registers(kernel: Kernel, sizes: Sizes, target: Target) -> Kernel:
    """Where all blocks could be resident at once, no later ones hide the wait for a load."""
    threads = math.prod(map(sizes.typical, kernel.grid)) * math.prod(kernel.block)
    return replace(kernel, has_few_blocks=threads <= target.processors * target.resident_threads)
