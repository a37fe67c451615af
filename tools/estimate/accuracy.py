"""Estimates against measured times, and the constants that bring them nearest.

Only programs on one stream count, since kernels that overlap slow each other. A third of the names
are held out of every fit. All schedules of one workload share a name, and so a side.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fuser.sim.timing import Card
from fuser.sim.timing.card import FITTED
from fuser.sim.timing.model import INPUT_SETS, estimate_from
from fuser.sim.timing.sampling import Sample, sample
from tools.estimate.records import launches

_STEP = 0.02  # of a constant's logarithm, for a derivative
_NOISE = 0.05  # errors past this count by their size, and not by its square
_INERTIA = 0.05  # keeps a constant where it is if no kernel depends on it


@dataclass(frozen=True)
class Measured:
    samples: list[Sample]
    input_sets: int
    microseconds: list[float]


def on_one_stream(program: dict) -> bool:
    return len({kernel.get("stream", 0) for kernel in program["kernels"]}) == 1


def is_held_out(program: dict) -> bool:
    return zlib.crc32(program["name"].encode()) % 3 == 0


def measured(programs: Iterable[dict]) -> list[Measured]:
    return [
        Measured(
            [sample(launch) for launch in launches(program)],
            program.get("input_sets", INPUT_SETS),
            [kernel["us"] for kernel in program["kernels"]],
        )
        for program in programs
    ]


def errors(programs: Sequence[Measured], card: Card) -> np.ndarray:
    """For each kernel, the logarithm of its estimate over its measured time."""
    ratios = [
        kernel.seconds * 1e6 / microseconds
        for x in programs
        for kernel, microseconds in zip(
            estimate_from(x.samples, card, x.input_sets).kernels, x.microseconds
        )
    ]
    return np.log(ratios)


def share_within(factor: float, found: np.ndarray) -> float:
    return float(np.mean(abs(found) <= np.log(factor)))


def fit(programs: Sequence[Measured], card: Card, rounds: int = 5) -> Card:
    """Gauss-Newton steps from `card`, with outliers weighed down."""

    def moved(steps: np.ndarray) -> Card:
        return replace(
            card, **{x: getattr(card, x) * float(np.exp(y)) for x, y in zip(FITTED, steps)}
        )

    unit = np.eye(len(FITTED))
    for _ in range(rounds):
        now = errors(programs, card)
        slopes = np.array([errors(programs, moved(_STEP * x)) - now for x in unit]) / _STEP
        weighed = slopes / np.hypot(1, now / _NOISE)
        card = moved(np.linalg.solve(weighed @ slopes.T + _INERTIA * unit, -weighed @ now))
    return card
