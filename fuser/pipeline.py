"""Every stage in order.

bind -> rewrite -> segment -> analyze -> choose -> apply -> lower -> codegen -> load -> Program

Each stage reports its result to `fuser.stages`, from which the log and the explorer learn of it.
A program that is in the `disk` cache skips all between bind and load.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

from fuser import disk
from fuser.codegen import emit_cuda, emit_llvm
from fuser.errors import ScheduleError
from fuser.idmodel import IdModel
from fuser.ir import Fusion, Sizes, TensorView
from fuser.locks import delays_forks
from fuser.lower.kernel import Kernel
from fuser.lower.passes import lower
from fuser.lower.program import Overwrites
from fuser.ops.moving.strides import explain_views, find_views
from fuser.ops.witnesses import find_witnesses
from fuser.runtime import CompiledKernel, Device, Program
from fuser.runtime.collector import collector_paused
from fuser.runtime.loading import describe_launch, load_kernel
from fuser.scheduler import Params, ScheduledKernel, Segments, explain, partition, schedule
from fuser.scheduler.global_memory import split_into_kernels
from fuser.scheduler.params import check_types
from fuser.scheduler.segmenter.delegation import (
    CHOICES,
    LibraryCall,
    Policy,
    is_deterministic,
    refuse_delegated,
    take_products,
)
from fuser.scheduler.segmenter.limits import LIMITS, Limits
from fuser.scheduler.segmenter.segment import schedule_from
from fuser.stages import is_watched, report, reporting_failure
from fuser.symbolic import keeping_nodes
from fuser.target import Target
from fuser.transforms.complexes import as_reals, has_complex
from fuser.transforms.roundings import skip_roundings
from fuser.transforms.scatters import Ways, take_scatters


@dataclass(frozen=True)
class Options:
    """What a caller can choose about a compile. Programs are shared only under equal options."""

    algebra: bool = True  # hoist float factors out of integer sums, and join passes over a row
    skip_roundings: bool = True  # not where another fusion must compute the very same bits
    params: tuple[Params | None, ...] = ()  # for each kernel in turn, in place of the heuristics'
    limits: Limits = LIMITS  # of one kernel
    products: str = "auto"  # who computes matrix products: the faster, "fuser" or the "library"
    tune: bool = False  # for `fuser.tuning`, which has a call's inputs to time

    def __post_init__(self) -> None:
        for name in ("algebra", "tune"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {flag!r}")
        if self.tune and any(self.params):
            raise ScheduleError("tune=True chooses the parameters: leave out it or params")
        if self.products not in CHOICES:
            raise ValueError(f"products must be one of {CHOICES}, not {self.products!r}")
        for each in filter(lambda x: x is not None, self.params):
            check_types(each)

    @staticmethod
    def of(
        algebra: bool = True, params: Any = None, products: str = "auto", tune: bool = False
    ) -> Options:
        """As users give them: `params` are one kernel's, or a list with an entry for each."""
        listed = params if isinstance(params, list | tuple) else [] if params is None else [params]
        return Options(algebra, params=tuple(listed), products=products, tune=tune)


DEFAULTS = Options()
Vary = Callable[[int, Params], CompiledKernel]  # a program's nth kernel, under other parameters
_P = ParamSpec("_P")
_T = TypeVar("_T")


def _entry_point(function: Callable[_P, _T]) -> Callable[_P, _T]:
    return delays_forks(collector_paused(keeping_nodes(reporting_failure()(function))))


def _kept_on_disk(compile: Callable[..., Program]) -> Callable[..., Program]:
    """The key is all the arguments, so nothing else but the code may shape what `compile` makes."""

    @functools.wraps(compile)
    def load_or_compile(fusion: Fusion, device: Device, *rest: object) -> Program:
        # Whoever watches the stages is to see them all.
        key = None if is_watched() else disk.key_of(device, compile.__name__, fusion, rest)
        program = disk.fetch_program(key, fusion.sizes, device)
        if program is None:
            program = compile(fusion, device, *rest)
            disk.keep_program(key, fusion.sizes, program)
        return program

    return load_or_compile


@_entry_point
def compile_fusion(
    fusion: Fusion,
    device: Device,
    options: Options = DEFAULTS,
    tuned: tuple[Params | None, ...] = (),
) -> Program:
    """Compile a fusion whose inputs are bound. `tuned` parameters are not for a wider program."""
    wide = fusion.with_sizes(replace(fusion.sizes.copy(), wide_below=math.inf))
    policy = Policy.now(options.products)
    try:
        chosen = replace(options, params=tuned or options.params)
        program = _compile_program(fusion, device, chosen, policy)
    except ScheduleError:
        if not (fusion.sizes.is_narrow and options.params):
            raise
        # The parameters may be for its kernels.
        return _compile_program(wide, device, options, policy)
    if fusion.sizes.is_narrow and fusion.sizes.guards != wide.sizes.guards:
        program.wider = functools.cache(functools.partial(compile_fusion, wide, device, options))
    return program


@_kept_on_disk
def _compile_program(fusion: Fusion, device: Device, options: Options, policy: Policy) -> Program:
    return _build(fusion, device, options, policy)[0]


@_entry_point
def compile_to_vary(fusion: Fusion, device: Device, options: Options) -> tuple[Program, Vary]:
    """A variant is only to be timed, since nothing checks that it can overwrite an input."""
    program, segments = _build(fusion, device, options, Policy.now(options.products))

    @_entry_point
    def vary(at: int, params: Params) -> CompiledKernel:
        scheduled = schedule_from(params, segments.parts[at], device.target)
        kernel = lower(scheduled, device.target, program.kernels[at].ir.name)
        return _compile(kernel, fusion.sizes, device)

    return program, vary


def _build(
    fusion: Fusion, device: Device, options: Options, policy: Policy
) -> tuple[Program, Segments]:
    report("bind", fusion, context=(device, options))
    views, target = find_views(fusion), device.target
    shown, fusion = fusion, as_reals(fusion)
    stored = _stored(fusion, views)
    overwrites = Overwrites(fusion, Ways(target, policy.is_deterministic))
    # Only lowering tells which in-place outputs need a temporary, whose layout may be another.
    # Their schedules depend on that, so the work is redone: at most once for each.
    while True:
        segments = _segment(overwrites.computing(stored), target, options, policy, fusion.aliases)
        lowered = overwrites.lower(segments, target)
        if not overwrites.compact():
            break
    schedules = explain(segments) if stored else "no kernels"
    notes = [schedules, *overwrites.explain(), *explain_views(views)]
    steps = _load(lowered, overwrites.copies(), device)
    witnesses = stored[len(fusion.outputs) - len(views) :]
    temporaries = [*segments.temporaries, *overwrites.staged, *overwrites.snapshots, *witnesses]
    program = Program(
        overwrites.with_versions(), steps, temporaries, device, "\n".join(notes), views, shown
    )
    return report("plan", program, Program.explain, segments), segments


@_entry_point
@_kept_on_disk
def compile_scheduled(fusion: Fusion, device: Device) -> Program:
    """Compile a bound fusion that the caller has scheduled and inlined."""
    report("bind", fusion, context=(device, None))
    refuse_delegated(fusion)
    if has_complex(fusion):
        raise ScheduleError(
            "a manual schedule takes no complex tensors: keep their parts as real tensors, or "
            "leave this fusion to the automatic scheduler"
        )
    overwrites = Overwrites(fusion)
    while True:
        segments = split_into_kernels(fusion)
        lowered = overwrites.lower(segments, device.target)
        if not overwrites.compact():
            break
    notes = [*(repr(x.model.fusion) for x in segments.kernels), *overwrites.explain()]
    steps = _load(lowered, overwrites.copies(), device)
    temporaries = [*segments.temporaries, *overwrites.staged]
    program = Program(fusion, steps, temporaries, device, "\n".join(notes))
    return report("plan", program, Program.explain, segments)


def _stored(fusion: Fusion, views: Iterable[TensorView]) -> list[TensorView]:
    """The outputs that need a kernel, and then the witnesses of checks that those would skip."""
    viewed = {tv.name for tv in views}
    outputs = [tv for tv in fusion.outputs if tv.name not in viewed]
    return outputs + find_witnesses(fusion, outputs)


def _segment(
    fusion: Fusion,
    target: Target,
    options: Options,
    policy: Policy | None = None,
    aliases: Iterable[TensorView] = (),
) -> Segments:
    if options.skip_roundings:
        skip_roundings(fusion, options.algebra)
    policy = policy or Policy.now(options.products)
    ways = Ways(target, policy.is_deterministic)
    notes, homes = take_scatters(fusion, ways, {tv.name for tv in aliases})
    notes += take_products(fusion, target, policy)
    segments = partition(fusion, target, options.algebra, options.params, options.limits)
    segments.rewrites[:0] = notes
    segments.temporaries += homes
    return segments


def _load(
    lowered: list[Kernel | LibraryCall], copies: Fusion, device: Device
) -> list[CompiledKernel | LibraryCall]:
    """Print and load each kernel, and last the one that `copies` temporaries to inputs."""
    if copies.outputs:
        scheduled = schedule(copies, device.target)
        assert isinstance(scheduled, ScheduledKernel)
        # It is none of the segments, so it takes no parameters back.
        lowered = [*lowered, replace(lower(scheduled, device.target, "copy_back"), params=None)]
    return [_compile(x, copies.sizes, device) if isinstance(x, Kernel) else x for x in lowered]


def _compile(kernel: Kernel, sizes: Sizes, device: Device) -> CompiledKernel:
    emit = emit_cuda if device.target.simt else emit_llvm
    source = report("codegen", emit(kernel, device.target), str, kernel)
    return report("load", load_kernel(kernel, source, sizes, device), describe_launch, kernel)


@delays_forks
def scheduled_kernels(
    fusion: Fusion, device: Device, options: Options = DEFAULTS
) -> list[ScheduledKernel]:
    """The kernels of a bound fusion, as far as they are before lowering."""
    views, fusion = find_views(fusion), as_reals(fusion)
    stored = _stored(fusion, views)
    computed = Overwrites(fusion, Ways(device.target, is_deterministic())).computing(stored)
    return _segment(computed, device.target, options, aliases=fusion.aliases).kernels


@delays_forks
def id_model(
    fusion: Fusion, device: Device, scheduled: bool, options: Options = DEFAULTS
) -> IdModel | list[IdModel]:
    """The ID graphs of `fusion` as it was defined, or as each of its kernels is scheduled."""
    if not scheduled:
        return IdModel(fusion, allow_self_mapping=True)
    models = [x.model for x in _segment(as_reals(fusion), device.target, options).kernels]
    return models[0] if len(models) == 1 else models
