"""The start of a Program's function: the checks of its arguments, the same on every device.

Afterwards every symbol has a value, and the tensor `in0` has its address in `in0_at`. An argument
that does not fit makes the function return a Mismatch, before anything is allocated or launched.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from fuser.errors import InputError
from fuser.ops.pointwise.random import fresh_seed
from fuser.runtime import private
from fuser.runtime.call.mismatches import Mismatch
from fuser.runtime.call.script import Script, tuple_of
from fuser.runtime.call.sharing import find_clashes, separate
from fuser.runtime.device import Device
from fuser.runtime.libraries.arrays import Array, Library, describe, numpy_address, torch_dtype
from fuser.runtime.libraries.own import GpuArray
from fuser.runtime.plan import Plan, TensorSpec
from fuser.scheduler.segmenter.delegation import is_deterministic
from fuser.symbolic import ONE, ZERO, DataType, Node, Op, apply, const, parts_of, simplify

_LARGEST_STORAGE = 1 << 44  # bytes


def check_arguments(
    plan: Plan, device: Device, types: Sequence[type], examples: Mapping[int, Array]
) -> Script:
    """A script for `arguments` of these types, whose arrays are in the places of `examples`."""
    script = Script(
        Mismatch=Mismatch, numpy_address=numpy_address, const=const, read_only=_read_only
    )
    names, other = [f"in{at}" for at in range(len(types))], _mismatch("memory", None)
    script.line(f"try: {tuple_of(names)} = arguments", f"except ValueError: {other}")
    for name, kind in zip(names, types):
        script.line(f"if type({name}) is not {script.refer(kind, 'kind')}: {other}")
    # All symbols get their values first, since any input's layout may depend on any of them.
    for position, scalar in enumerate(plan.inputs):
        if isinstance(scalar, Node):
            _read_scalar(script, position, scalar)
    with _unless_like_earlier(script, plan, types):
        for position, spec in plan.tensors.items():
            _read_tensor(script, position, spec, examples[position], device)
        for position, spec in plan.tensors.items():
            _check_shape(script, position, spec)
            _check_strides(script, position, spec, examples[position].library)
    for position, spec in plan.tensors.items():
        if examples[position].library == "torch":
            _check_storage(script, position, spec)
        if device.target.simt:
            _check_alignment(script, position, spec)
    for guard in plan.guards:
        _check_condition(script, "guard", guard, guard)
    script.variables.update([(symbol, script.value(x)) for symbol, x in plan.derived])
    for condition, words in plan.checks:
        _check_condition(script, "check", condition, words)
    check_order(script, plan, _mismatch("order", None))
    for position in sorted(plan.overwritten.values()):
        if examples[position].library == "numpy":
            script.line(f"if not in{position}.flags.writeable: raise read_only({position})")
        elif examples[position].library != "torch":
            script.line(f"if in{position}_array.read_only: raise read_only({position})")
    return script


@contextmanager
def _unless_like_earlier(script: Script, plan: Plan, types: Sequence[type]) -> Iterator[None]:
    """Skip the checks inside for PyTorch tensors just like the first that passed them.

    One call into PyTorch tells that, in a fifth of the time. A symbol would need those lines for
    its value, and a subclass may answer differently.
    """
    torch = sys.modules.get("torch")
    plain = (torch.Tensor, torch.nn.Parameter) if torch else ()
    if not plan.tensors or not all(
        types[at] in plain and all(x.is_const for x in (*spec.shape, *spec.strides))
        for at, spec in plan.tensors.items()
    ):
        yield
        return
    names = [f"in{at}" for at in plan.tensors]
    tensors, earlier = tuple_of(names), script.refer([], "earlier")
    addresses = "; ".join(f"{x}_at = {x}.data_ptr()" for x in names)
    # PyTorch's test aborts the process on a tensor that has no strides, so those never reach it.
    nested = " or ".join(f"{x}.is_nested" for x in names)
    script.line(
        f"try: {addresses}; alike = {earlier} and not ({nested}) and {earlier}[0]{tensors}",
        "except RuntimeError: alike = False",
    )
    with script.block("if not alike:"):
        yield
        likeness = script.refer(private.torch_likeness(torch), "likeness")
        script.line(f"if not {earlier}: {earlier}.append({likeness}{tensors})")


def check_order(script: Script, plan: Plan, refusal: str) -> None:
    if plan.adds_in_any_order:
        script.line(f"if {script.refer(is_deterministic, 'is_deterministic')}(): {refusal}")


def draw_seeds(script: Script, plan: Plan) -> None:
    """On the CPU, once the arguments are known to fit, so that a mismatch uses up no seed."""
    for seed in plan.seeds:
        script.variables[seed] = seed.arg[0]
        drawn = f"{script.refer(fresh_seed, 'fresh_seed')}()" if plan.draws else 0
        script.line(f"{seed.arg[0]} = {drawn}")


def fresh_results(plan: Plan) -> list[tuple[str, TensorSpec]]:
    """The results that are no views, each with its variable."""
    return [(f"out{at}", x) for at, x in enumerate(plan.results) if isinstance(x, TensorSpec)]


def _mismatch(rule: str, position: int | None, *details: object) -> str:
    return f"return Mismatch({rule!r}, {position}, {tuple_of(map(str, details))})"


def _read_scalar(script: Script, position: int, scalar: Node) -> None:
    name = f"in{position}"
    if not scalar.dtype.is_complex:
        _read_number(script, position, scalar, name)
        return
    script.line(
        f"try: {name} = complex({name})",
        f"except OverflowError: {_mismatch('overflow', position)}",
    )
    for part, attribute in zip(parts_of(scalar), ("real", "imag")):
        script.line(f"{name}_{attribute} = {name}.{attribute}")
        _read_number(script, position, part, f"{name}_{attribute}")


def _read_number(script: Script, position: int, scalar: Node, name: str) -> None:
    dtype = scalar.dtype
    if dtype.is_float:
        script.line(
            f"try: {name} = float({name})",
            f"except OverflowError: {_mismatch('overflow', position)}",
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
        mismatch = _mismatch("bounds", position, repr(label), name, low, high)
        script.line(f"if not {low} <= {name} <= {high}: {mismatch}")


def _read_tensor(
    script: Script, position: int, spec: TensorSpec, example: Array, device: Device
) -> None:
    """An array that cannot be read, or is not where `example` was, breaks the rule "memory"."""
    x, unreadable = f"in{position}", _mismatch("memory", position)
    fields, typed = f"{x}_shape, {x}_strides, {x}_at", x
    if example.library == "numpy":
        dtype = script.refer(spec.dtype.numpy, "dtype")
        script.line(f"{fields} = {x}.shape, {x}.strides, numpy_address({x})")
    elif example.library == "torch":
        dtype = script.refer(torch_dtype(spec.dtype), "dtype")
        elsewhere = f"not {x}.is_cpu"
        if example.device != "cpu":
            elsewhere = f"not {x}.is_cuda or {x}.get_device() != {example.device.partition(':')[2]}"
        script.line(
            f"try: {fields} = {x}.shape, {x}.stride(), {x}.data_ptr()",
            f"except RuntimeError: {unreadable}",  # sparse or nested
            f"if {elsewhere} or {x}.is_neg(): {unreadable}",
        )
    else:
        dtype, typed = script.refer(spec.dtype, "dtype"), f"{x}_array"
        described = f"{script.refer(partial(_on_gpu, device), 'on_gpu')}({x})"
        is_own = f"type({x}) is {script.refer(GpuArray, 'GpuArray')}"
        is_here = f"{is_own} and {x}.layout.device == {device.name!r}"
        script.line(
            f"{typed} = {x}.layout if {is_here} else {described}",
            f"if {typed} is None: {unreadable}",
            f"{fields} = {typed}.shape, {typed}.strides, {typed}.address",
        )
    rank = len(spec.shape)
    script.line(
        f"if {typed}.dtype != {dtype}: {_mismatch('dtype', position)}",
        f"if len({x}_shape) != {rank}: {_mismatch('rank', position, rank)}",
    )
    if spec.dtype.is_complex:
        is_conj = f"{x}.is_conj()" if example.library == "torch" else False
        script.line(f"if {is_conj} != {spec.is_conj}: {_mismatch('conjugate', position)}")
    for axis, size in enumerate(spec.shape):
        if size.op is Op.VAR and size not in script.variables:
            script.line(f"{x}_size{axis} = {x}_shape[{axis}]")
            _bind(script, position, size, f"{x}_size{axis}")


def _on_gpu(device: Device, value: object) -> Array | None:
    try:
        array = describe(value)
    except InputError:
        return None
    return array if array and array.device != "cpu" and device.takes(array) else None


def _check_shape(script: Script, position: int, spec: TensorSpec) -> None:
    shape = script.values(spec.shape)
    rule = "shape" if all(size.is_const for size in spec.shape) else "symbolic shape"
    script.line(f"if in{position}_shape != {shape}: {_mismatch(rule, position, shape)}")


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
        mismatch = _mismatch("strides", position, script.values(spec.strides))
        script.line(f"if ({' or '.join(differences)}) and {filled(script, spec.shape)}: {mismatch}")


def _check_storage(script: Script, position: int, spec: TensorSpec) -> None:
    """A PyTorch tensor whose storage was freed reports its offset from address 0."""
    x = f"in{position}"
    is_null = (
        f"{x}_at < {_LARGEST_STORAGE} and {x}_at <= {x}.storage_offset() * {spec.dtype.itemsize}"
    )
    script.line(f"if {is_null} and {filled(script, spec.shape)}: {_mismatch('memory', position)}")


def _check_alignment(script: Script, position: int, spec: TensorSpec) -> None:
    alignment = max(spec.alignment, spec.dtype.itemsize)
    mismatch = _mismatch("alignment", position, alignment)
    script.line(
        f"if in{position}_at & {alignment - 1} and {filled(script, spec.shape)}: {mismatch}"
    )


def filled(script: Script, extents: Sequence[Node]) -> str:
    """The condition that no extent is 0."""
    doubtful = [script.value(x) for x in extents if not x.is_const or x.arg == 0]
    return " and ".join(doubtful) or "True"


def _check_condition(script: Script, rule: str, condition: Node, shown: object) -> None:
    holds = script.value(condition)
    symbols = sorted(condition.free, key=lambda symbol: symbol.arg[0])
    values = ", ".join(f"{x.arg[0]!r}: {script.value(x)}" for x in symbols)
    mismatch = _mismatch(rule, None, script.refer(shown, rule), f"{{{values}}}")
    script.line(f"if not {holds}: {mismatch}")


def _read_only(position: int) -> InputError:
    return InputError(
        f"argument {position} is read-only, but the program overwrites it: pass a writable copy, "
        "or return the new values. A JAX array counts as read-only, as does any whose DLPack is "
        "older than 1.0"
    )


def span(script: Script, spec: TensorSpec) -> tuple[str, str]:
    """The bytes from a tensor's first element to its lowest, and to the end of its highest."""
    itemsize = spec.dtype.itemsize
    reaches = [(size - 1) * stride * itemsize for size, stride in zip(spec.shape, spec.strides)]
    low = sum((apply(Op.MIN, x, ZERO) for x in reaches), ZERO)
    high = sum((apply(Op.MAX, x, ZERO) for x in reaches), const(itemsize))
    return script.value(simplify(low)), script.value(simplify(high))


def clashes_among(script: Script, plan: Plan) -> str | None:
    """The pairs of arguments whose spans meet, one being written. None if there cannot be any."""
    tensors, written = plan.tensors, plan.overwritten.values()
    if not written or len(tensors) < 2:
        return None
    spans = [
        tuple_of([*(f"in{position}_at + {end}" for end in span(script, spec)), str(position)])
        for position, spec in tensors.items()
    ]
    targets = script.refer(frozenset(written), "written")
    return f"{script.refer(find_clashes, 'find_clashes')}([{', '.join(spans)}], {targets})"


def separate_arguments(script: Script, plan: Plan, snapshot: str) -> None:
    """Replace the arguments that overlap a written one. Comparing spans mostly rules that out."""
    if (clashes := clashes_among(script, plan)) is None:
        return
    snapshot = snapshot if plan.takes_snapshots else "None"
    targets = script.refer(frozenset(plan.overwritten.values()), "written")
    pairs = {position: f"(in{position}, in{position}_at)" for position in plan.tensors}
    arguments = ", ".join(f"{position}: {pair}" for position, pair in pairs.items())
    script.line(
        f"if clashes := {clashes}: {tuple_of(pairs.values())} = "
        f"{script.refer(separate, 'separate')}({{{arguments}}}, clashes, {targets}, {snapshot})",
    )
