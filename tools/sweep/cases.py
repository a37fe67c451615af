"""Random cases. A kind and a seed decide everything about one."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from tools.sweep.kinds import KINDS, Draw, Input

SMALLEST, LARGEST = 10e3, 1e9  # bytes that a case moves, roughly


@dataclass(frozen=True)
class Case:
    kind: str
    seed: int
    function: Callable[..., object]
    specs: Sequence[Input]

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.seed}"

    def inputs(self, device: str = "cpu", filled: bool = True) -> list[torch.Tensor]:
        """Unless they are `filled`, no page of them is touched."""
        return [spec.make(device, filled) for spec in self.specs]

    def __str__(self) -> str:
        more = f" and {len(self.specs) - 2} more" if len(self.specs) > 2 else ""
        return f"{self.name} {' '.join(map(str, self.specs[:2]))}{more}"


def draw(kind: str, seed: int, largest: float = LARGEST) -> Case:
    """`largest` scales the range of sizes, so it changes the case."""
    chance = random.Random(f"{kind}:{seed}")
    nbytes = SMALLEST * (largest / SMALLEST) ** chance.random()
    return Case(kind, seed, *KINDS[kind](Draw(chance, nbytes)))


def cases(seed: int, count: int, kinds: Sequence[str] = (), largest: float = LARGEST) -> list[Case]:
    """The kinds take turns."""
    kinds = list(kinds or KINDS)
    return [
        draw(kinds[at % len(kinds)], 1000 * seed + at // len(kinds), largest) for at in range(count)
    ]
