"""The programs that serve a Region's calls.

Equal regions share them, across layers and across models. A call tries each in turn, and compiles
another if no program's guards hold. A failure that is not the caller's becomes a RegionError, with
a repro script.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser import ops, pipeline
from fuser.cache import MAX_DEFINITIONS, MAX_PROGRAMS, prefer_few_programs
from fuser.errors import FuserError, InputError, InternalError
from fuser.frontend.translation import as_dtype
from fuser.ir import Fusion
from fuser.locks import Lock
from fuser.pytorch.binding import bind
from fuser.pytorch.region import Region
from fuser.runtime import Program, resolve_device
from fuser.runtime.call.direct import write_direct_caller
from fuser.runtime.call.script import Script
from fuser.symbolic import DataType, Node

Call = Callable[..., Sequence[Any] | None]  # None for arguments that its program does not serve


class RegionError(FuserError):
    """Fuser failed on a region. `repro` is a script that compiles and runs that region alone."""

    def __init__(self, cause: str, repro: str) -> None:
        super().__init__(cause, repro)
        self.repro = repro

    def __str__(self) -> str:
        return f"{self.args[0]}\n\nThis script runs the failing region alone:\n\n{self.repro}"


class _Refused(Exception):
    """Carries the error that eager PyTorch raises for a region."""


_OF_THE_CALLER = (InputError, MemoryError, torch.OutOfMemoryError)
OPTIONS = ("algebra", "device")  # of `torch.compile`


@dataclass(frozen=True)
class Settings:
    """All that shapes a region's programs besides the region: `OPTIONS`, and PyTorch's state."""

    algebra: bool = True
    device: Any = None  # None follows the tensors
    default_dtype: Any = torch.float32
    skip_roundings: bool = True


class _Programs:
    """Those of one region, latest first. The tuple is replaced whole, so calls need no lock."""

    def __init__(self) -> None:
        self.entries: tuple[tuple[Call, Program], ...] = ()
        self.compiling = Lock()


@functools.lru_cache(MAX_DEFINITIONS)
def _programs_for(key: Hashable, settings: Settings) -> _Programs:
    return _Programs()


class Runner:
    """Runs a region, and compiles it whenever no program of an equal region serves the call."""

    def __init__(self, region: Region, settings: Settings) -> None:
        self.region, self._settings = region, settings
        self._shared = _programs_for(region.key, settings)

    @property
    def programs(self) -> list[Program]:
        return [program for _, program in self._shared.entries]

    def run(self, *arguments: Any) -> Sequence[Any]:
        try:
            for call, _ in self._shared.entries:
                if (results := call(*arguments)) is not None:
                    return results
            return self._compile_and_run(arguments)
        except _OF_THE_CALLER:
            raise
        except _Refused as refused:
            raise refused.args[0] from None
        except Exception as error:
            given = {x: getattr(self._settings, x) for x in OPTIONS}
            options = {k: v for k, v in given.items() if v != getattr(Settings, k)}
            repro = self.region.repro_script(arguments, options, self._settings.default_dtype)
            raise RegionError(f"{type(error).__name__}: {error}", repro) from error

    def _compile_and_run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        shared, region, settings = self._shared, self.region, self._settings
        with shared.compiling:
            for call, _ in shared.entries:  # another thread may have compiled meanwhile
                if (results := call(*arguments)) is not None:
                    return results
            follows = settings.device is None or region.device.type != "cpu"
            device = resolve_device(region.device if follows else settings.device)
            fusion = self._bind(arguments)
            anchor = torch.empty(0, dtype=torch.float32, device=region.device)
            if device.target.simt:  # an input for the anchor
                ops.input(fusion, [0], DataType.Float)
            options = pipeline.Options(settings.algebra, skip_roundings=settings.skip_roundings)
            prefer_few_programs(fusion, sum(x.wider is not None for _, x in shared.entries))
            program = pipeline.compile_fusion(fusion, device, options)
            if device.target.simt:
                call = _checked_caller(program, anchor)
            else:
                call = write_direct_caller(program.plan)
            shared.entries = ((call, program), *shared.entries[: MAX_PROGRAMS - 1])
        if (results := call(*arguments)) is None:
            raise InternalError("a program refused the arguments that it was compiled for")
        return results

    def _bind(self, arguments: Sequence[Any]) -> Fusion:
        """Where the translation refuses what eager refuses too, the error is eager's own."""
        try:
            return bind(self.region, arguments, as_dtype(self._settings.default_dtype))
        except Exception:
            try:
                self.region.run_eagerly(arguments)
            except Exception as error:
                raise _Refused(error) from None
            raise


def _checked_caller(program: Program, anchor: Any) -> Call:
    """For a GPU: view each tensor with the layout that was traced, and make an ordinary call.

    `anchor` is an empty tensor, passed last, so that the results are always PyTorch's.
    """
    script, inputs = Script(try_call=program.try_call, anchor=anchor), program.plan.inputs[:-1]
    names = [f"in{at}" for at in range(len(inputs))]
    script.variables.update((x, name) for x, name in zip(inputs, names) if isinstance(x, Node))
    for guard in program.plan.guards:  # a size may be a constant only while they hold
        script.line(f"if not {script.value(guard)}: return None")
    for x, name in zip(inputs, names):
        if not isinstance(x, Node):
            layout = f"{script.values(x.shape)}, {script.values(x.strides)}"
            script.line(f"{name} = {name}.detach().as_strided({layout})")
    script.line(f"return try_call([{', '.join([*names, 'anchor'])}])")
    return script.compile("call", names)
