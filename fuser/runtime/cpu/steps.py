"""The part of a Program's function that follows the checks, on the CPU: one step at a time."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from fuser.ir import FLAG_BYTES
from fuser.lower.kernel import FLAG
from fuser.runtime import private
from fuser.runtime.call.arguments import filled, separate_arguments
from fuser.runtime.call.mismatches import cannot_allocate, flagged
from fuser.runtime.call.script import Script, tuple_of
from fuser.runtime.call.sharing import host_snapshot
from fuser.runtime.cpu.builtin import Kind, builtin_launch
from fuser.runtime.cpu.device import CpuExecutable, work_in_bytes
from fuser.runtime.cpu.memory import (
    POOLED_BYTES,
    host_allocator,
    large_tensor_maker,
    small_tensor_maker,
)
from fuser.runtime.libraries.arrays import Array, Library, numpy_window
from fuser.runtime.libraries.host import host_libraries, host_routine
from fuser.runtime.plan import CompiledKernel, Plan, TensorSpec, accesses
from fuser.scheduler.segmenter.delegation import LibraryCall, Window

_Flag = ctypes.c_uint64 * (FLAG_BYTES // 8)


def write_cpu_steps(script: Script, plan: Plan, arrays: Mapping[int, Array]) -> None:
    separate_arguments(script, plan, script.refer(host_snapshot, "snapshot"))
    write_launches(script, plan, *host_libraries(arrays.values()))


def write_launches(
    script: Script,
    plan: Plan,
    library: Library,
    delegate: Library,
    pooled_bytes: int = POOLED_BYTES,
) -> None:
    """Results are arrays of `library`, and library calls go to `delegate`."""
    names = plan.argument_names()
    for position, result in enumerate(plan.results):
        if isinstance(result, TensorSpec):
            names[result.name] = f"out{position}"
            _allocate(script, f"out{position}", result, library, pooled_bytes)
    run_steps(script, plan, names, library, delegate)


def _allocate(
    script: Script, name: str, spec: TensorSpec, library: Library, pooled_bytes: int = POOLED_BYTES
) -> None:
    shape, strides = script.values(spec.shape), script.values(spec.strides)
    maker, allocator = None, host_allocator(library, spec.dtype, spec.alignment, pooled_bytes)
    if library == "torch" and all(size.is_const for size in spec.shape):  # each Python call counts
        elements = math.prod(size.arg for size in spec.shape)
        maker = small_tensor_maker(spec.dtype, spec.alignment, elements, pooled_bytes)
        allocator = large_tensor_maker(spec.dtype, spec.alignment, elements)
    if maker:
        empty, dtype = script.refer(maker[0], "empty"), script.refer(maker[1], "dtype")
        allocation = f"{name} = {empty}({shape}, {strides}, {dtype}); {name}_at = {name}.data_ptr()"
    else:
        allocation = (
            f"{name}, {name}_at = {script.refer(allocator, 'allocate')}({shape}, {strides})"
        )
    refusal = script.refer(partial(cannot_allocate, spec), "cannot_allocate")
    script.line(
        f"try: {allocation}",
        f"except Exception as error: raise {refusal}({shape}) from error",
    )


def run_steps(
    script: Script, plan: Plan, names: dict[str, str], library: Library, delegate: Library
) -> None:
    """A temporary lives from the first step that uses it to the last.

    But none is allocated once an input has been overwritten, since that might fail.
    """
    temporaries = {spec.name: spec for spec in plan.temporaries}
    last_use = {name: step for step in plan.steps for name in accesses(step)}
    delegated = {name for x in plan.steps if isinstance(x, LibraryCall) for name in accesses(x)}
    if plan.checks_values:
        names[FLAG.arg] = "flag"
        script.line(f"flag, flag_at = {script.refer(_new_flag, 'new_flag')}()")
    for step in plan.steps:
        used = [name for name in accesses(step) if name in temporaries]
        for name in temporaries if plan.overwrites(step) else used:
            if name not in names:
                names[name], spec = f"temporary{len(names)}", temporaries[name]
                _allocate(script, names[name], spec, delegate if name in delegated else library)
        if isinstance(step, LibraryCall):
            _call_library(script, step, names, delegate)
        else:
            _launch(script, step, names, is_builtin=library == "torch")
        script.line(*(f"del {names[name]}" for name in used if last_use[name] is step))


def _call_library(
    script: Script, call: LibraryCall, names: dict[str, str], library: Library
) -> None:
    def array(window: Window) -> str:
        name, offset = names[window.name], script.value(window.offset)
        layout = f"{script.values(window.shape)}, {script.values(window.strides)}"
        if library == "torch":
            view = private.torch_reinterpret(sys.modules["torch"])  # it needs no dispatcher
            return f"{script.refer(view, 'view')}({name}, {layout}, {offset})"
        address = f"{name}_at + {offset} * {window.dtype.itemsize}"
        dtype = script.refer(window.dtype.numpy, "dtype")
        return f"{script.refer(numpy_window, 'window')}({address}, {dtype}, {layout})"

    function = host_routine(call.routine, library)
    arrays = ", ".join(map(array, (call.result, *call.operands)))
    script.line(f"{script.refer(partial(function, **call.options), call.routine)}({arrays})")


def _new_flag() -> tuple[Any, int]:
    """Each call has its own, so that one thread's bad index is no concern of another's."""
    flag = _Flag()
    return flag, ctypes.addressof(flag)


def _launch(
    script: Script, kernel: CompiledKernel, names: dict[str, str], is_builtin: bool
) -> None:
    ir, executable = kernel.ir, kernel.executable
    addresses = [f"{names[x.node.arg]}_at" for x in ir.buffers]
    scalars, work = [*map(script.value, ir.scalars)], script.value(work_in_bytes(ir))
    if is_builtin and isinstance(executable, CpuExecutable):
        arguments = [script.value(ir.grid[0]), work, *addresses, *scalars]
        kinds = [Kind.integer] * (2 + len(addresses))
        kinds += (Kind.float if x.dtype.is_float else Kind.integer for x in ir.scalars)
        function = builtin_launch(executable, [(x, at) for at, x in enumerate(kinds)])
    else:
        arguments = [script.values(ir.grid), "()", tuple_of(addresses), tuple_of(scalars), work]
        function = executable.launch  # type: ignore[assignment]
    launch = script.refer(function, "launch")
    script.line(f"if {filled(script, ir.grid)}: {launch}({', '.join(arguments)})")
    if kernel.checks_values:
        script.line(f"if flag[0]: raise {script.refer(flagged, 'flagged')}(flag[0])")
