"""What a Program needs of a device: to load kernels and to launch them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from fuser.lower.kernel import Kernel
from fuser.runtime.libraries.arrays import Array
from fuser.symbolic import Number
from fuser.target import Target


class Executable(Protocol):
    """A loaded kernel. Several threads may launch it at once."""

    @property
    def binary(self) -> Any:
        """What the compiler made, as plain data."""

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
        On a GPU a stream follows these, and the kernel is only queued: see `GpuExecutable`.
        """


@runtime_checkable
class Device(Protocol):
    """Equal devices run the same code, so a device can be part of a cache's key."""

    @property
    def name(self) -> str: ...

    @property
    def target(self) -> Target: ...

    def compiler(self) -> object:
        """Plain data that differs wherever the binaries for one source and target might."""

    def load(self, kernel: Kernel, source: str, binary: Any = None) -> Executable:
        """Compile the `source` that was printed from `kernel`, unless its `binary` is given."""

    def takes(self, array: Array) -> bool:
        """Whether a program on this device can be given `array`, where it lies."""
