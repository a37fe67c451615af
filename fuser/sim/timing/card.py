"""A card as the estimate sees it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """Times are in seconds, and rates in bytes a second."""

    name: str
    processors: int
    schedulers: int  # of a multiprocessor: each issues one instruction of one warp in a cycle
    clock: float  # in hertz
    l1_bytes: int  # of a multiprocessor, which shared memory takes its part of

    # These are fitted to measured kernels.
    launch: float  # an empty kernel
    gap: float  # between two kernels of a stream
    block_start: float  # blocks start one at a time
    memory_rate: float
    l2_rate: float
    port_rate: float  # between one multiprocessor and the L2
    l2_bytes: float  # the age at which half of the sectors are gone from the L2
    l2_latency: float
    memory_latency: float
    issue_share: float  # of the slots, that schedulers fill when they are the limit
    overlap: (
        float  # limits add up as a norm of this order: 1 is their sum, and infinity the largest
    )


H100 = Card(
    "H100",
    processors=132,
    schedulers=4,
    clock=1.98e9,
    l1_bytes=256 << 10,
    launch=1.0e-6,
    gap=1.3e-6,
    block_start=0.6e-9,
    memory_rate=3.1e12,
    l2_rate=5.5e12,
    port_rate=64e9,
    l2_bytes=32e6,
    l2_latency=0.15e-6,
    memory_latency=0.4e-6,
    issue_share=0.85,
    overlap=3.0,
)
