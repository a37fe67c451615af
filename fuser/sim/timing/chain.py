"""How long one warp takes over a block's path if it has a multiprocessor to itself.

Within a stretch of code, ptxas is taken to start each instruction once its operands are ready. It
starts loads early only as far as the registers that it allotted can hold them, and never moves a
load that could see a store ahead of that store. A stretch ends at a barrier, at each trip of a
loop, and at any branch that is too long to become a predicate.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from fuser.sim.timing.sampling import Kind, Pass, Sample
from fuser.sim.timing.trace import Leap

_PREDICATED = 12  # the most instructions that a branch may skip, and still become a predicate
_BUSY_REGISTERS = 12  # that hold addresses, counters and the values being worked on
_BRANCH_CYCLES = 12


class Chain(NamedTuple):
    cycles: float
    rounds: float  # how many loads it waits for, one after another


def chain_of(sample: Sample, kind: Kind, delays: dict[int, float]) -> Chain:
    """`delays` has the cycles that each global load takes, beyond those of a hit in the L1."""
    flow, costs = sample.flow, sample.costs
    ready = [0.0] * len(flow.function.registers)
    room = sample.launch.registers - _BUSY_REGISTERS
    flying: deque[tuple[float, int]] = deque()  # when each load lands, and its words
    floor = issued = stored = waited = leapt = rounds = 0.0
    words, marks = 0, []
    for step in kind.path:
        marks.append((issued + leapt, rounds))
        if isinstance(step, Leap):
            leapt += step.trips * (issued + leapt - marks[step.last][0])
            rounds += step.trips * (rounds - marks[step.last][1])
        if not isinstance(step, Pass):
            continue
        for at in flow.blocks[step.start]:
            op, cost = flow.ops[at], costs[at]
            start = max([floor, *map(ready.__getitem__, op.reads)])
            done = start + cost.latency
            if at in delays:
                words += (size := -(-op.width // 4))
                while flying and words > room:
                    landed, freed = flying.popleft()
                    start, words = max(start, landed), words - freed
                if ".nc" not in op.instruction.opcode:
                    start = max(start, stored)
                done = start + cost.latency + delays[at]
                flying.append((done, size))
                if start >= waited and delays[at]:
                    rounds, waited = rounds + 1, done
            elif op.name == "st" and op.space == "global":
                stored = max(stored, start)
            for register in op.writes:
                ready[register] = done
            if cost.issue:
                issued = max(issued + max(cost.issue, cost.logic, cost.special), start)
            if op.name in ("bar", "barrier"):
                floor = issued = issued + cost.latency
            elif op.name == "bra" and not 0 < flow.targets[at] - at <= _PREDICATED:
                floor = issued = issued + _BRANCH_CYCLES
    return Chain(float(issued + leapt), float(rounds))
