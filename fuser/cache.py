"""The programs compiled so far, and when a size becomes a symbol.

The first call of a definition specialises on every size. An axis that is later seen at a second
size stays a symbol, and such a program serves every call for which its guards hold. Equal
definitions share their programs. Everything is bounded, and the least recently used goes first.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from fuser.ir import Fusion
from fuser.pipeline import compile_fusion
from fuser.runtime import Program, describe, resolve_device

MAX_PROGRAMS = 64  # for one definition
MAX_DEFINITIONS = 512

Axes = Collection[tuple[int, int]]  # (position among the inputs, axis)
Bind = Callable[[Axes], Fusion]


class ProgramCache:
    """The programs of one definition, most recently used first."""

    def __init__(self) -> None:
        # Replaced and never edited, so that calls need no lock.
        self._entries: tuple[tuple[Any, Program], ...] = ()
        self._first_sizes: dict[tuple[int, int, int], int] = {}  # by position, rank and axis
        self._varying: set[tuple[int, int, int]] = set()
        self._compiling = threading.RLock()

    def run(self, inputs: Sequence[Any], device: Any, bind: Bind) -> list[Any]:
        """Call a program that accepts `inputs`, compiling one if there is none.

        `bind` makes the fusion for these inputs, with symbols for the axes that it is given.
        """
        outputs = self._try(inputs, device)
        if outputs is not None:
            return outputs
        with self._compiling:
            # Another thread may have compiled what is needed while this one waited.
            outputs = self._try(inputs, device)
            if outputs is not None:
                return outputs
            program = compile_fusion(
                bind(self._symbolic_axes(inputs)), resolve_device(device, inputs)
            )
            self._entries = ((device, program), *self._entries[: MAX_PROGRAMS - 1])
        return program(*inputs)

    @property
    def latest(self) -> Program | None:
        """The program that the last call ran."""
        return self._entries[0][1] if self._entries else None

    def _try(self, inputs: Sequence[Any], device: Any) -> list[Any] | None:
        entries = self._entries
        for entry in entries:
            if entry[0] == device and (outputs := entry[1].try_call(inputs)) is not None:
                if entry is not entries[0] and self._compiling.acquire(blocking=False):
                    self._entries = (entry, *(x for x in self._entries if x is not entry))
                    self._compiling.release()
                return outputs
        return None

    def _symbolic_axes(self, inputs: Sequence[Any]) -> Axes:
        axes = []
        for position, array in enumerate(map(describe, inputs)):
            for axis, size in enumerate(array.shape if array else ()):
                key = (position, len(array.shape) if array else 0, axis)
                if self._first_sizes.setdefault(key, size) != size:
                    self._varying.add(key)
                if key in self._varying:
                    axes.append((position, axis))
        return axes


_definitions: OrderedDict[Hashable, ProgramCache] = OrderedDict()
_lock = threading.Lock()


def cache_for(definition: Hashable) -> ProgramCache:
    """The cache that all definitions equal to this one share."""
    with _lock:
        cache = _definitions.setdefault(definition, ProgramCache())
        _definitions.move_to_end(definition)
        if len(_definitions) > MAX_DEFINITIONS:
            _definitions.popitem(last=False)
    return cache
