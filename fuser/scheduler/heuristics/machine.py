"""The questions that `choose` puts to a machine. `cpu.loops` and `gpu.loops` answer them."""

from __future__ import annotations

from typing import Protocol

from fuser.ir import ParallelType, TensorView
from fuser.scheduler.heuristics.analysis import NestFacts, Reduction
from fuser.scheduler.heuristics.tiling import ACCUMULATORS, Chunks, Tiler
from fuser.symbolic import Node


class Machine(Protocol):
    longest_dot: int  # the most terms of a dot product that one lane or thread unrolls
    unrolled_parts: int = 0  # the most partial results that one thread loads all at once

    def place(self, nest: NestFacts, chunk: Chunks | None) -> Tiler:
        """The loops of an output. With `chunk`, the blocks divide the rows just so."""

    def place_reduction(self, tiler: Tiler, nest: NestFacts, reduction: Reduction) -> Tiler:
        """The loops of a reduction whose lanes or threads work together."""

    def added_first(self, reduction: Reduction) -> tuple[ParallelType, ...]:
        """The loops whose terms are added before those of the serial ones, as a dot product's."""

    def shares_columns(self, reduction: Reduction) -> bool:
        """Whether threads y and z go along a reduction across memory, if its reader has none."""
        return False

    def terms_at_once(self, reduction: Reduction, lanes: int) -> int:
        """How many terms of a long reduction to unroll, where each lane or thread has its own."""
        return ACCUMULATORS

    def accumulates_across(self, column: Node, tile: int, terms: int) -> bool:
        """Whether a reduction should enclose a loop of `column` trips, adding into an array."""
        return False

    def leaves_processors_idle(self, nest: NestFacts) -> bool:
        """Whether keeping each row in one block leaves processors idle, so that a cut pays."""

    def strides_for_little(self, nest: NestFacts) -> bool:
        """Whether rows lie among each other, and are kept whole only for some short reductions."""
        return False

    def finishes_in_each_block(self, nest: NestFacts) -> bool:
        """Whether blocks take pieces of a row, and each adds up its partial results again."""
        return False

    def wastes_threads(self, nest: NestFacts) -> bool:
        """Whether the block that the other nests need is so unsuited that this one should leave."""
        return False

    def stored_across(self, nest: NestFacts) -> list[TensorView]:
        """The outputs that need a transposed tile, which only a kernel of their own can have."""
        return []

    def can_sum_columns(self, nest: NestFacts) -> bool:
        """Whether a block has room for a sum of each column, while it goes through its rows."""
