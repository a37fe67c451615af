"""Write the Python function that checks a Program's inputs, allocates and launches.

Interpreting a plan would take several times as long as a small kernel, so each combination of
argument types gets a function with no loops. Abridged, for a NumPy array of shape (n, 128):

    def call(in0):
        in0_shape, in0_strides, in0_at = in0.shape, in0.strides, numpy_address(in0)
        if in0.dtype != float32: return Misfit("dtype", 0)
        if len(in0_shape) != 2: return Misfit("rank", 0, (2,))
        n = in0_shape[0]
        if in0_shape != (n, 128): return Misfit("symbolic shape", 0, ((n, 128),))
        if n and (n != 1 and in0_strides[0] != 512 or ...): return Misfit("strides", 0, ...)
        out0, out0_at = allocate((n, 128), (128, 1))
        if n: launch((n, 1, 1), (in0, out0), (in0_at, out0_at), (n,), n * 1024)
        return [out0]

Every check of the arguments comes before the first allocation or launch. Indices in tensors
alone are checked later, by the kernels that read them.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fuser.errors import DeviceError, InputError
from fuser.lower.kernel import BAD_INDEX
from fuser.ops.random import fresh_seed
from fuser.ops.routines import ROUTINES
from fuser.runtime.arrays import Library, describe, numpy_address, torch_dtype
from fuser.runtime.device import Device
from fuser.runtime.memory import Allocator, host_allocator
from fuser.runtime.misfits import Misfit
from fuser.runtime.plan import CompiledKernel, Plan, TensorSpec, ViewSpec, accesses
from fuser.runtime.script import Script, tuple_of
from fuser.runtime.sharing import VIEWERS, find_clashes, numpy_window, separate
from fuser.scheduler.delegation import LibraryCall, Window
from fuser.symbolic import ONE, ZERO, DataType, Node, Op, apply, const, simplify

Caller = Callable[..., list[Any] | Misfit]


def write_caller(plan: Plan, device: Device, examples: Sequence[object]) -> Caller:
    """The function for arguments of the same types as `examples`, which passed `check_kinds`."""
    script = Script(
        Misfit=Misfit,
        numpy_address=numpy_address,
        const=const,
        refuse=_refuse,
        read_only=_read_only,
    )
    libraries = {i: array.library for i, x in enumerate(examples) if (array := describe(x))}
    tensors = {i: x for i, x in enumerate(plan.inputs) if isinstance(x, TensorSpec)}

    # All symbols get their values first, since any input's layout may depend on any of them.
    for position, scalar in enumerate(plan.inputs):
        if isinstance(scalar, Node):
            _read_scalar(script, position, scalar)
    for position, spec in tensors.items():
        _read_tensor(script, position, spec, libraries[position])
    for position, spec in tensors.items():
        _check_shape(script, position, spec)
        _check_strides(script, position, spec, libraries[position])
        if libraries[position] == "torch":
            _check_storage(script, position, spec)
        if device.target.simt:
            _check_alignment(script, position, spec)
    for guard in plan.guards:
        _check_guard(script, guard)

    written = sorted(plan.overwritten.values())
    for position in written:
        if libraries[position] == "numpy":
            script.line(f"if not in{position}.flags.writeable: raise read_only({position})")
    if written and len(tensors) > 1:
        _separate(script, tensors, written)

    names = {spec.name: f"in{position}" for position, spec in tensors.items()}
    names |= {name: f"in{position}" for name, position in plan.overwritten.items()}
    library: Library = "torch" if "torch" in libraries.values() else "numpy"
    # NumPy can look at any host memory, so it also serves a mixture of libraries.
    delegate: Library = "torch" if {*libraries.values()} == {"torch"} else "numpy"
    for position, result in enumerate(plan.results):
        if isinstance(result, TensorSpec):
            names[result.name] = f"out{position}"
            _allocate(script, f"out{position}", result, _allocator(plan, device, result, library))
        else:
            _view(script, f"out{position}", result, libraries[result.position])
    for seed in plan.seeds:
        script.variables[seed] = seed.arg[0]
        script.line(f"{seed.arg[0]} = {script.refer(fresh_seed, 'fresh_seed')}()")
    _run_steps(script, plan, device, names, delegate)
    _tell_autograd(script, [position for position in written if libraries[position] == "torch"])
    script.line(f"return [{', '.join(f'out{at}' for at in range(len(plan.results)))}]")
    return script.compile("call", [f"in{position}" for position in range(len(plan.inputs))])


def _misfit(rule: str, position: int | None, *details: object) -> str:
    return f"return Misfit({rule!r}, {position}, {tuple_of(map(str, details))})"


def _read_scalar(script: Script, position: int, scalar: Node) -> None:
    name, dtype = f"in{position}", scalar.dtype
    if dtype.is_float:
        script.line(
            f"try: {name} = float({name})",
            f"except OverflowError: {_misfit('overflow', position)}",
        )
        if dtype is not DataType.Double:
            # Rounded here, so that guards and every device see the same value.
            script.line(f"{name} = const({name}, {script.refer(dtype, 'dtype')}).arg")
    else:
        script.line(f"{name} = {'int' if dtype.is_integer else 'bool'}({name})")
    _bind(script, position, scalar, name)


def _bind(script: Script, position: int, symbol: Node, name: str) -> None:
    """Let the variable `name` be `symbol`, if it keeps the bounds that the compiler assumed."""
    script.variables[symbol] = name
    label, low, high = symbol.arg
    if symbol.dtype.is_integer:
        limits = np.iinfo(symbol.dtype.numpy)
        low = limits.min if low is None else max(low, limits.min)
        high = limits.max if high is None else min(high, limits.max)
        misfit = _misfit("bounds", position, repr(label), name, low, high)
        script.line(f"if not {low} <= {name} <= {high}: {misfit}")


def _read_tensor(script: Script, position: int, spec: TensorSpec, library: Library) -> None:
    x = f"in{position}"
    fields = f"{x}_shape, {x}_strides, {x}_at"
    if library == "numpy":
        dtype = script.refer(spec.dtype.numpy, "dtype")
        script.line(f"{fields} = {x}.shape, {x}.strides, numpy_address({x})")
    else:
        dtype = script.refer(torch_dtype(spec.dtype), "dtype")
        script.line(
            f"try: {fields} = {x}.shape, {x}.stride(), {x}.data_ptr()",
            f"except RuntimeError: {_misfit('memory', position)}",  # sparse or nested
            f"if not {x}.is_cpu or {x}.is_neg(): {_misfit('memory', position)}",
        )
    rank = len(spec.shape)
    script.line(
        f"if {x}.dtype != {dtype}: {_misfit('dtype', position)}",
        f"if len({x}_shape) != {rank}: {_misfit('rank', position, rank)}",
    )
    for axis, size in enumerate(spec.shape):
        if size.op is Op.VAR and size not in script.variables:
            script.line(f"{x}_size{axis} = {x}_shape[{axis}]")
            _bind(script, position, size, f"{x}_size{axis}")


def _check_shape(script: Script, position: int, spec: TensorSpec) -> None:
    shape = script.values(spec.shape)
    rule = "shape" if all(size.is_const for size in spec.shape) else "symbolic shape"
    script.line(f"if in{position}_shape != {shape}: {_misfit(rule, position, shape)}")


def _check_strides(script: Script, position: int, spec: TensorSpec, library: Library) -> None:
    unit = spec.dtype.itemsize if library == "numpy" else 1
    differences = []
    for axis, (size, stride) in enumerate(zip(spec.shape, spec.strides)):
        differs = f"in{position}_strides[{axis}] != {script.value(stride)} * {unit}"
        if size is not ONE:  # no step is ever taken along an axis of size 1
            differences.append(
                differs if size.is_const else f"{differs} and {script.value(size)} != 1"
            )
    if differences:
        misfit = _misfit("strides", position, script.values(spec.strides))
        script.line(f"if ({' or '.join(differences)}) and {_filled(script, spec.shape)}: {misfit}")


def _check_storage(script: Script, position: int, spec: TensorSpec) -> None:
    is_null = f"in{position}_at <= in{position}.storage_offset() * {spec.dtype.itemsize}"
    script.line(f"if {is_null} and {_filled(script, spec.shape)}: {_misfit('memory', position)}")


def _check_alignment(script: Script, position: int, spec: TensorSpec) -> None:
    alignment = max(spec.alignment, spec.dtype.itemsize)
    misfit = _misfit("alignment", position, alignment)
    script.line(f"if in{position}_at % {alignment} and {_filled(script, spec.shape)}: {misfit}")


def _filled(script: Script, extents: Sequence[Node]) -> str:
    """The condition that no extent is 0."""
    doubtful = [script.value(x) for x in extents if not x.is_const or x.arg == 0]
    return " and ".join(doubtful) or "True"


def _check_guard(script: Script, guard: Node) -> None:
    holds = script.value(guard)
    symbols = sorted(guard.free, key=lambda symbol: symbol.arg[0])
    values = ", ".join(f"{x.arg[0]!r}: {script.value(x)}" for x in symbols)
    misfit = _misfit("guard", None, script.refer(guard, "guard"), f"{{{values}}}")
    script.line(f"if not {holds}: {misfit}")


def _read_only(position: int) -> InputError:
    return InputError(
        f"argument {position} is read-only, but the program overwrites it: pass a writable copy"
    )


def _separate(script: Script, tensors: dict[int, TensorSpec], written: Sequence[int]) -> None:
    """Replace the arguments that overlap a written one. Comparing spans mostly rules that out."""
    spans = []
    for position, spec in tensors.items():
        itemsize = spec.dtype.itemsize
        reaches = [(size - 1) * stride * itemsize for size, stride in zip(spec.shape, spec.strides)]
        low = sum((apply(Op.MIN, x, ZERO) for x in reaches), ZERO)
        high = sum((apply(Op.MAX, x, ZERO) for x in reaches), const(itemsize))
        ends = (f"in{position}_at + {script.value(simplify(x))}" for x in (low, high))
        spans.append(tuple_of([*ends, str(position)]))
    targets = script.refer(frozenset(written), "written")
    pairs = {position: f"(in{position}, in{position}_at)" for position in tensors}
    arguments = ", ".join(f"{position}: {pair}" for position, pair in pairs.items())
    script.line(
        f"clashes = {script.refer(find_clashes, 'find_clashes')}([{', '.join(spans)}], {targets})",
        f"if clashes: {tuple_of(pairs.values())} = "
        f"{script.refer(separate, 'separate')}({{{arguments}}}, clashes, {targets})",
    )


def _tell_autograd(script: Script, written: Sequence[int]) -> None:
    """A backward pass that saved the old values must fail, and not use the new ones."""
    if written:
        increment = script.refer(sys.modules["torch"].autograd.graph.increment_version, "increment")
        script.line(*(f"{increment}(in{position})" for position in written))


def _view(script: Script, name: str, spec: ViewSpec, library: Library) -> None:
    view = script.refer(VIEWERS[library], "view")
    layout = script.values(spec.shape), script.values(spec.strides), script.value(spec.offset)
    script.line(f"{name} = {view}(in{spec.position}, {', '.join(layout)})")


def _allocator(plan: Plan, device: Device, spec: TensorSpec, library: Library) -> Allocator:
    """Memory comes from whoever fills it: the simulator tracks only what its kernels write."""
    if any(isinstance(x, LibraryCall) and x.result.name == spec.name for x in plan.steps):
        return host_allocator(library, spec.dtype, spec.alignment)
    return device.allocator(library, spec.dtype, spec.alignment)


def _allocate(script: Script, name: str, spec: TensorSpec, allocator: Allocator) -> None:
    allocate = script.refer(allocator, "allocate")
    shape, strides = script.values(spec.shape), script.values(spec.strides)
    script.line(
        f"try: {name}, {name}_at = {allocate}({shape}, {strides})",
        f"except Exception as error: refuse({script.refer(spec, 'spec')}, {shape}, error)",
    )


def _refuse(spec: TensorSpec, shape: tuple[int, ...], cause: Exception) -> None:
    nbytes = math.prod(shape) * spec.dtype.itemsize
    raise DeviceError(
        f"cannot allocate {nbytes:,} bytes for {spec.name}, a {spec.dtype.name} tensor of shape "
        f"{shape}: work on smaller pieces"
    ) from cause


def _run_steps(
    script: Script, plan: Plan, device: Device, names: dict[str, str], delegate: Library
) -> None:
    """A temporary lives from the first step that uses it to the last.

    But none is allocated once an input has been overwritten, since that might fail.
    """
    temporaries = {spec.name: spec for spec in plan.temporaries}
    last_use = {name: step for step in plan.steps for name in accesses(step)}
    shown = {name for x in plan.steps if isinstance(x, LibraryCall) for name in accesses(x)}
    if any(kernel.checks_indices for kernel in plan.kernels):
        names[BAD_INDEX.arg] = "flag"
        script.line(f"flag, flag_at = {script.refer(_new_flag, 'new_flag')}()")
    for step in plan.steps:
        used = [name for name in accesses(step) if name in temporaries]
        overwrites = any(accesses(step).get(name) for name in plan.overwritten)
        for name in temporaries if overwrites else used:
            if name not in names:
                names[name], spec = f"temporary{len(names)}", temporaries[name]
                library = delegate if name in shown else "numpy"
                _allocate(script, names[name], spec, _allocator(plan, device, spec, library))
        if isinstance(step, LibraryCall):
            _call_library(script, step, names, delegate)
        else:
            _launch(script, step, names)
        script.line(*(f"del {names[name]}" for name in used if last_use[name] is step))


def _call_library(
    script: Script, call: LibraryCall, names: dict[str, str], library: Library
) -> None:
    def array(window: Window) -> str:
        name, offset = names[window.name], script.value(window.offset)
        layout = f"{script.values(window.shape)}, {script.values(window.strides)}"
        if library == "torch":
            return f"{script.refer(VIEWERS[library], 'view')}({name}, {layout}, {offset})"
        address = f"{name}_at + {offset} * {window.dtype.itemsize}"
        dtype = script.refer(window.dtype, "dtype")
        return f"{script.refer(numpy_window, 'window')}({address}, {dtype}, {layout})"

    routine = ROUTINES[call.routine]
    # Kernels overflow and make NaNs in silence, and NumPy should too.
    function = routine.torch if library == "torch" else np.errstate(all="ignore")(routine.numpy)
    arrays = ", ".join(map(array, (call.result, *call.operands)))
    script.line(f"{script.refer(partial(function, **call.options), call.routine)}({arrays})")


def _new_flag() -> tuple[Any, int]:
    """Each call has its own, so that one thread's bad index is no concern of another's."""
    flag = np.zeros(1, BAD_INDEX.dtype.numpy)
    return flag, numpy_address(flag)


def _bad_index() -> InputError:
    return InputError(
        "a gather index is out of range, or a scatter index: each must be at least 0 and less than "
        "the size of the axis that it indexes, so clamp or mask the indices first"
    )


def _launch(script: Script, kernel: CompiledKernel, names: dict[str, str]) -> None:
    ir = kernel.ir
    arrays = [names[x.node.arg] for x in ir.buffers]
    sizes = (f"{script.value(x.size)} * {x.node.dtype.itemsize}" for x in ir.buffers)
    arguments = (
        script.values(ir.grid),
        tuple_of(arrays),
        tuple_of(f"{array}_at" for array in arrays),
        script.values(ir.scalars),
        " + ".join(sizes) or "0",
    )
    launch = script.refer(kernel.executable.launch, "launch")
    script.line(f"if {_filled(script, ir.grid)}: {launch}({', '.join(arguments)})")
    if kernel.checks_indices:
        script.line(f"if flag[0]: raise {script.refer(_bad_index, 'bad_index')}()")
