"""From the reports of `fuser.stages` to a record of each compile."""

from __future__ import annotations

import copy
import linecache
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fuser import pipeline
from fuser.explorer.markup import clipped
from fuser.idmodel import IdModel, PromotionError
from fuser.ir import Fusion
from fuser.lower.kernel import Kernel
from fuser.runtime import Device, Program
from fuser.scheduler import ScheduledKernel
from fuser.stages import FAILED, FIRST, LAST, Stage

MAX_LINES = 400  # of one stage's IR

# The outermost of these modules on the stack tells how a fusion was made.
_FRONT_ENDS = {
    "fuser.frontend.builder.definition": "FusionDefinition",
    "fuser.frontend.jit.tracing": "jit",
    "fuser.pytorch.programs": "torch.compile",
}
_MACHINERY = ("fuser", "torch", "contextlib")


class Entry(NamedTuple):
    """A stage, as its IR read at the time."""

    name: str
    seconds: float | None
    text: str
    digest: int  # of the whole text, which may have been clipped


@dataclass(frozen=True)
class Origin:
    front_end: str
    function: str  # the name of the jit function, if it is one
    place: str  # a file's name and a line
    code: str


@dataclass
class KernelRecord:
    scheduled: ScheduledKernel
    computes: list[str]  # the tensors of its part, by their names before scheduling
    entries: list[Entry] = field(default_factory=list)


@dataclass
class Compile:
    fusion: Fusion
    device: Device
    is_manual: bool
    origin: Origin
    entries: list[Entry] = field(default_factory=list)  # those that belong to no one kernel
    kernels: dict[str, KernelRecord] = field(default_factory=dict)  # by name
    seconds: float = 0.0
    cuts: dict[str, str] = field(default_factory=dict)
    rewrites: list[str] = field(default_factory=list)  # a sentence on each
    program: Program | None = None  # None if the compile failed
    failure: str = ""
    unpromoted: IdModel | None = None  # of the kernel at which it failed, if a promotion did
    _schedules: dict[ScheduledKernel, KernelRecord] = field(default_factory=dict)
    _part: list[str] = field(default_factory=list)

    def add(self, stage: Stage) -> None:
        entries, context, text = self.entries, stage.context, stage.text
        if stage.name == "part":
            self._part = [expr.output.name for expr in stage.ir.exprs]
        elif stage.name == FAILED:
            self.failure = text
            self.unpromoted = stage.ir.model if isinstance(stage.ir, PromotionError) else None
        elif stage.name == LAST:
            self.program, self.cuts, self.rewrites = stage.ir, context.cuts, context.rewrites
        elif isinstance(context, ScheduledKernel):
            part = self._part if stage.name == "schedule" else []
            record = self._schedules.setdefault(context, KernelRecord(context, part))
            entries = record.entries
            if isinstance(stage.ir, Kernel):  # one that is lowered again replaces the first
                self.kernels[stage.ir.name] = record
        elif isinstance(context, Kernel):
            entries = self.kernels[context.name].entries
        entries.append(Entry(stage.name, stage.seconds, clipped(text, MAX_LINES), hash(text)))
        self.seconds += stage.seconds or 0.0


class Recorder:
    """An observer that hands each compile to `take` as soon as it ends, before its IR can change.

    Given a `gpu`, it compiles each CPU fusion for that too, and hands that over in its place.
    """

    def __init__(self, take: Callable[[Compile], None], gpu: Device | None = None) -> None:
        self._take, self._gpu = take, gpu
        self._open: dict[int, Compile] = {}  # by thread

    def __call__(self, stage: Stage) -> None:
        thread = threading.get_ident()
        if stage.name == FIRST:
            device, options = stage.context
            if self._gpu and not device.target.simt and _retarget(stage.ir, self._gpu, options):
                return
            self._open[thread] = Compile(stage.ir, device, options is None, _origin())
        if thread in self._open:
            self._open[thread].add(stage)
            if stage.name in (LAST, FAILED):
                self._take(self._open.pop(thread))


def _retarget(fusion: Fusion, gpu: Device, options: pipeline.Options | None) -> bool:
    """Compile `fusion` for `gpu` if that can be done, and leave it as it was."""
    twin, layouts = copy.copy(fusion), {tv: tv.layout for tv in fusion.outputs}
    twin.sizes = fusion.sizes.copy()
    try:
        if options is None:
            pipeline.compile_scheduled(twin, gpu)
        else:
            pipeline.compile_fusion(twin, gpu, options)
    except Exception:  # it has been reported; a manual schedule may suit only a CPU
        return False
    finally:
        for tv, layout in layouts.items():
            tv.layout = layout
    return True


def _origin() -> Origin:
    """The innermost line of the user's own that is running."""
    front_end, function = "IR", ""
    for frame, line in traceback.walk_stack(None):
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        front_end = _FRONT_ENDS.get(module, front_end)
        if _FRONT_ENDS.get(module) == "jit":
            function = str(getattr(frame.f_locals.get("self"), "__name__", function))
        # Generated functions have no line to show, or a file name in angle brackets.
        is_own = module.partition(".")[0] not in _MACHINERY and not file.startswith("<")
        if is_own and (code := linecache.getline(file, line).strip()):
            return Origin(front_end, function, f"{Path(file).name}:{line}", code)
    return Origin(front_end, function, "", "")
