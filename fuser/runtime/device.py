"""What a Program needs of a device: to load kernels, to launch them and to allocate arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from fuser.lower.kernel import Kernel
from fuser.runtime.arrays import Library
from fuser.runtime.memory import Allocator
from fuser.symbolic import DataType, Number
from fuser.target import Target


class Executable(Protocol):
    """A loaded kernel. Several threads may launch it at once."""

    def launch(
        self,
        grid: tuple[int, int, int],
        arrays: Sequence[Any],
        addresses: Sequence[int],
        scalars: Sequence[Number],
        nbytes: int,
    ) -> None:
        """Run a grid that is not empty.

        `arrays` are the kernel's buffers, which lie at `addresses` and hold `nbytes` in all.
        """


@runtime_checkable
class Device(Protocol):
    """Equal devices run the same code, so a device can be part of a cache's key."""

    @property
    def name(self) -> str: ...

    @property
    def target(self) -> Target: ...

    def load(self, kernel: Kernel, source: str) -> Executable:
        """Compile `source`, which a back end printed from `kernel`."""

    def allocator(self, library: Library, dtype: DataType, alignment: int) -> Allocator:
        """A maker of fresh arrays that this device's kernels can write."""
