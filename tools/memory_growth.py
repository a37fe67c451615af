"""Whether memory stays flat over many calls, and over many distinct fusions.

    python -m tools.memory_growth [--device sim] [--calls 100000] [--fusions 2000]

It prints the resident set at every fifth of each run. Fusions fill the cache first, which holds
512 definitions. Tests count objects instead, which the allocator's moods do not move.
"""

from __future__ import annotations

import argparse
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

import fuser
from fuser import FusionDefinition

SIZES = (8, 64, 1000, 1100)  # rows: results of the last two come from the pool

Step = Callable[[int], object]


def calling(device: str) -> Step:
    """Calls of one function, at changing sizes and with changing scalars."""
    function = fuser.jit(lambda x, k: (x * k, x.sum(1)), device=device)
    inputs = [np.ones((rows, 128), np.float32) for rows in SIZES]
    return lambda at: function(inputs[at % len(inputs)], at + 0.5)


def defining(device: str) -> Step:
    """Fusions that differ in their ops, constants and sizes, through both front ends."""

    def step(at: int) -> object:
        x = np.ones((2 + at % 61, 16 + at % 5), np.float32)
        if at % 4 == 3:
            return fuser.jit(lambda x: (x[:, 1:] + at).amax(1), device=device)(x)
        with FusionDefinition() as fd:
            y = fd.from_pytorch(x) * (at + 0.5)
            fd.add_output([fd.ops.exp(y), fd.ops.sum(y, [1]), fd.ops.cat([y, -y], 1)][at % 4])
        return fd.execute([x], device=device)

    return step


def resident_megabytes() -> float:
    """Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def report(what: str, step: Step, count: int) -> None:
    print(f"| {what} | resident, MB |\n|--:|--:|")
    for at in range(count):
        step(at)
        if (at + 1) % max(count // 5, 1) == 0:
            print(f"| {at + 1:,} | {resident_megabytes():.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--fusions", type=int, default=2000)
    arguments = parser.parse_args()
    report("calls", calling(arguments.device), arguments.calls)
    report("fusions", defining(arguments.device), arguments.fusions)


if __name__ == "__main__":
    os.environ["FUSER_CACHE_DIR"] = ""
    main()
