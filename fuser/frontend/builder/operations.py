"""`fd.ops`, and the keywords of nvFuser's older scripts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuser import ops
from fuser.frontend.builder import printing
from fuser.frontend.builder.handles import Tensor, Vector
from fuser.frontend.builder.recording import Log

# Keywords as nvFuser's older scripts spell them.
_RENAMED = {"symbolic_sizes": "shape", "output_shape": "shape", "axes": "dims", "arg1": "arg"}


def renamed(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    if keywords.keys().isdisjoint(_RENAMED):
        return keywords
    own = printing.signature(function).parameters
    return {name if name in own else _RENAMED.get(name, name): x for name, x in keywords.items()}


class Operations:
    """`fd.ops`: the functions of `fuser.ops`, on handles and with no Fusion argument."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def shape(self, arg: Tensor) -> Vector:
        if not isinstance(arg, Tensor):
            raise TypeError(f"shape takes a tensor, not {type(arg).__name__}")
        return arg.shape()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in ops.OPERATIONS:
            raise AttributeError(f"fuser has no operation {name!r}: dir(fd.ops) lists them all")
        function = ops.OPERATIONS[name]
        return lambda *args, **keywords: self._log.call(
            f"ops.{name}", function, *args, **renamed(function, keywords)
        )

    def __dir__(self) -> list[str]:
        return ["shape", *ops.OPERATIONS]
