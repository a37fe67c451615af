"""Values from local memory that nothing wrote, which are a fault only once they are used.

A load from a thread's own frame cannot trap, so NVRTC may lift it out of the branch that guards
it, with arithmetic that follows. Threads that would have skipped it then hold a value that they
ignore. So such a value is followed through the registers, until it reaches memory, an address, a
guard or another thread.
"""

from __future__ import annotations

import re

import numpy as np

from fuser.sim.faults import Fault
from fuser.sim.memory.access import NEVER_WRITTEN, Access
from fuser.sim.ptx.operands import elements
from fuser.sim.ptx.state import Frame
from fuser.sim.ptx.syntax import Instruction, Register
from fuser.sim.ptx.types import Value

_WITHOUT_RESULT = ("st", "red", "bar", "barrier", "bra", "call")
_USING = (*_WITHOUT_RESULT, "ld", "ldu", "atom", "shfl", "vote", "mma")


class UndefinedUse(Fault):
    """It is blamed on the `load` that the value came from."""

    def __init__(self, lane: int, load: Instruction, access: Access) -> None:
        culprit = int(np.searchsorted(access.lanes.indices, lane))
        super().__init__(*access.blame(culprit, NEVER_WRITTEN))
        self.load = load


def note_load(frame: Frame, load: Instruction) -> None:
    """After a step, mark the results that it took from unwritten bytes of the stack."""
    stack, parts = frame.batch.stack, elements(load.operands[0])
    assert stack.unwritten
    (access, is_unwritten), stack.unwritten = stack.unwritten, None
    frame.stray_loads.append((load, access))
    for part, flags in zip(parts, np.hsplit(is_unwritten, len(parts))):
        origins = np.zeros(len(frame.lanes.mask), np.int32)
        origins[access.lanes.indices[flags.any(axis=1)]] = len(frame.stray_loads)
        for number in _registers(load, part):
            _mark(frame, number, access.lanes.mask, origins)


def follow(frame: Frame, instruction: Instruction) -> None:
    """Before an instruction, refuse it if it uses such a value, or else pass the marks on."""
    lanes, name, texts = frame.lanes.mask, instruction.opcode.split(".")[0], instruction.operands

    def origins(*operands: str) -> Value:
        """For each lane, the number of a stray load behind these, or 0."""
        numbers = (x for text in operands for x in _registers(instruction, text))
        marks = [frame.undefined[x] for x in numbers if x in frame.undefined]
        found: Value = np.max([np.zeros(len(lanes), np.int32), *marks], axis=0)
        return found

    def holds(predicate: str) -> Value:
        (number,) = _registers(instruction, predicate)
        truth: Value = frame.registers[number].view(bool) ^ predicate.startswith("!")
        return truth

    if guard := instruction.guard:
        _refuse(frame, origins(guard) * lanes)
        lanes = lanes & holds(guard)
    results, sources = ([], texts) if name in _WITHOUT_RESULT else (texts[:1], texts[1:])
    passed = origins(*sources)
    if name in _USING:
        _refuse(frame, passed * lanes)
    elif name == "selp" and _registers(instruction, sources[2]):
        chosen = np.where(holds(sources[2]), origins(sources[0]), origins(sources[1]))
        passed = np.maximum(chosen, origins(sources[2]))
    for number in (x for text in results for x in _registers(instruction, text)):
        _mark(frame, number, lanes, passed)


def _registers(instruction: Instruction, operand: str) -> list[int]:
    symbols = map(instruction.scope.get, re.findall(r"[%\w$]+", operand))
    return [x.number for x in symbols if isinstance(x, Register)]


def _mark(frame: Frame, number: int, lanes: Value, origins: Value) -> None:
    if (marks := np.where(lanes, origins, frame.undefined.pop(number, 0))).any():
        frame.undefined[number] = marks


def _refuse(frame: Frame, origins: Value) -> None:
    if origins.any():
        lane = int(np.flatnonzero(origins)[0])
        raise UndefinedUse(lane, *frame.stray_loads[origins[lane] - 1])
