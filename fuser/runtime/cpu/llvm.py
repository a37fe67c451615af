"""From LLVM IR to machine code in this process, through llvmlite.

The IR arrives optimised, so only instruction selection and register allocation run. LLVM
answers many mistakes by ending the process; each is looked for here first and raised instead.
Ctrl-C waits, since inside llvmlite it could leave the lock held, or an object with two owners.

A module is compiled in a context of its own, which is closed at once, and the object file is
linked by an empty engine. A live kernel thus holds little but its code, and a dead one nothing.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from fuser.errors import DeviceError, InternalError
from fuser.locks import held_over_forks
from fuser.runtime import private
from fuser.runtime.cpu.objects import undefined_symbols
from fuser.runtime.interrupts import uninterrupted
from fuser.target import Target

# Level 0 compiles in two thirds of the time, and runs up to twice as long. 1 to 3 cost alike.
_CODEGEN_LEVEL = 2

_ARM = ("aarch64-", "arm64-")  # how its triples start

# The features of each x86-64 level that fuser or a check below asks about.
_V1 = frozenset({"sse", "sse2"})
_V2 = _V1 | {"sse3", "ssse3", "sse4.1", "sse4.2"}
_V3 = _V2 | {"avx", "avx2", "f16c", "fma"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_LEVELS = {"x86-64": _V1, "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}

# What a machine-specific intrinsic needs, by the first prefix that matches. Others are refused.
_INTRINSICS = {
    "aarch64.neon.sdot": frozenset({"dotprod"}),
    "aarch64.neon.udot": frozenset({"dotprod"}),
    "x86.avx512.vpdpbusd.128": _V3 | {"vnni"},
    "x86.avx512.vpdpbusd.256": _V3 | {"vnni"},
    "x86.avx512.vpdp": _V4 | {"avx512vnni"},
    "x86.avx512bf16.": _V4 | {"avx512bf16"},
    "x86.avx512.": _V4,
    "x86.avx2.": _V3,
    "x86.avx.": frozenset({"avx"}),
    "x86.sse2.": _V1,
    "x86.sse.": _V1,
}

# The instructions for sums of products of bytes, best first.
_DOTS = {"vpdpbusd": _V3 | {"vnni"}, "sdot": {"dotprod"}, "pmaddwd": _V1}

_PINNING = frozenset({"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"})
_SC_CACHE_SIZES = {1: 188, 2: 191, 3: 194}  # glibc's numbers, for which Python has no names

_lock = held_over_forks(private.llvm_lock(llvm))


@dataclass(frozen=True)
class MachineCode:
    """A compiled function, whose `address` is valid for as long as this object lives."""

    address: int
    engine: Any = field(repr=False)
    binary: bytes = field(repr=False)  # the object file

    def __post_init__(self) -> None:
        weakref.finalize(self, uninterrupted(self.engine.close)).atexit = False


@functools.cache
def host_target() -> Target:
    """The CPU that this process runs on."""
    features = llvm.get_host_cpu_features()
    if llvm.get_process_triple().startswith(_ARM):
        # LLVM lists few of an Arm's features, and on some systems none. NumPy asks the system.
        extensions = np.show_config("dicts").get("SIMD Extensions", {})
        present = *extensions.get("baseline", ()), *extensions.get("found", ())
        if "ASIMDDP" in present:
            features["dotprod"] = True
    return cpu_target(llvm.get_host_cpu_name(), features.flatten())


def default_target() -> Target:
    """What device "cpu" compiles for: the host, or the x86-64 level that FUSER_CPU names."""
    level = os.environ.get("FUSER_CPU")
    if not level:
        return host_target()
    if level not in _LEVELS:
        raise DeviceError(
            f"FUSER_CPU is {level!r}: unset it, or use one of {', '.join(_LEVELS)} (v3 is AVX2)"
        )
    if not host_target().triple.startswith("x86_64"):
        raise DeviceError(f"FUSER_CPU is {level!r}, but this machine is not x86-64: unset it")
    return cpu_target(level)


def cpu_target(name: str, features: str = "", triple: str = "") -> Target:
    """A CPU by LLVM's name, with the host's cores and caches: `cpu_target("x86-64-v3")` is AVX2.

    The name implies features only if it is an x86-64 level. List the others as "+avx2,+fma".
    """
    enabled = _enabled(name, features)
    vector_bytes, masked_bytes = 16, None
    if enabled >= _V4:
        vector_bytes, masked_bytes = 64, 1
    elif "avx2" in enabled:
        vector_bytes, masked_bytes = 32, 4
    triple = triple or llvm.get_process_triple()
    is_arm = triple.startswith(_ARM)
    return Target(
        name,
        vector_bytes,
        processors=_usable_cores(),
        l1_bytes=_cache_bytes(1) or Target.l1_bytes,
        l2_bytes=_cache_bytes(2) or Target.l2_bytes,
        # What is reported may be the whole socket's, which other dies or virtual machines share.
        l3_bytes=min(_cache_bytes(3) or Target.l3_bytes, Target.l3_bytes),
        vector_registers=32 if is_arm or enabled >= _V4 else 16,
        register_bytes=vector_bytes,
        masked_bytes=masked_bytes,
        has_fma=is_arm or "fma" in enabled,
        has_half_casts=is_arm or "f16c" in enabled,
        has_extremes=not triple.startswith("x86"),
        has_streaming_stores=not is_arm,
        # Older cores have slow ones, and LLVM assembles them only for the host.
        has_string_stores=enabled >= _V4 and triple == llvm.get_process_triple(),
        triple=triple,
        features=features,
        dot=next((dot for dot, needs in _DOTS.items() if needs <= enabled), ""),
        has_amx="amx-bf16" in enabled,
        # Hints make these a quarter quicker on a Xeon with AMX, and up to 70% slower on a Zen.
        dots_need_hints="amx-tile" in enabled,
        scale_lanes=16 if enabled >= _V4 else 0,
        bfloat16_lanes=16 if enabled >= _V4 | {"avx512bf16"} else 0,
        shuffle_lanes=8 if enabled >= _V3 and not enabled >= _V4 else 0,
    )


def llvm_identity(target: Target) -> tuple[object, ...]:
    """What shapes an object file, besides its source and `target`."""
    return llvmlite.__version__, tuple(llvm.llvm_version_info), _triple(target)


@uninterrupted
def load_llvm(source: str, name: str, target: Target, code: bytes | None = None) -> MachineCode:
    """Compile the module `source`, unless its object `code` is given, and find function `name`."""
    _check_runs_here(target)
    if code is None:
        code = object_code(source, target)
    with _lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(target))
        missing = [x for x in undefined_symbols(code) if not llvm.address_of_symbol(x)]
        if missing:
            raise InternalError(
                f"kernel {name} calls {', '.join(missing)}, which this process does not have: "
                f"the operation must be expanded for {target.name}"
            )
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address = engine.get_function_address(name)
    if not address:
        raise InternalError(f"the LLVM module exports no function named {name}")
    return MachineCode(address, engine, code)


@uninterrupted
def object_code(source: str, target: Target) -> bytes:
    """The object file that `load_llvm` would run. `target` need not be this machine."""
    with _verified(source, target) as module:
        return bytes(_shared_machine(target).emit_object(module))


@uninterrupted
def assembly(source: str, target: Target) -> str:
    """The same as text."""
    with _verified(source, target) as module:
        return str(_shared_machine(target).emit_assembly(module))


@contextmanager
def _verified(source: str, target: Target) -> Iterator[Any]:
    _check_intrinsics(source, target)
    try:
        with (
            _lock,
            llvm.create_context() as context,
            llvm.parse_assembly(source, context) as module,
        ):
            module.triple = _triple(target)
            module.verify()
            yield module
    except RuntimeError as error:
        raise InternalError(f"LLVM refused a generated module: {error}") from None


def _check_intrinsics(source: str, target: Target) -> None:
    enabled = _enabled(target.name, target.features)
    for name in re.findall(r"@llvm\.((?:x86|aarch64|arm|nvvm)\.[\w.]+)", source):
        needs = next((x for prefix, x in _INTRINSICS.items() if name.startswith(prefix)), None)
        if needs is None or not needs <= enabled:
            raise InternalError(f"llvm.{name} is not known to exist on {target.name}")


def _check_runs_here(target: Target) -> None:
    host = host_target()
    if not host.triple.startswith(("x86_64-", *_ARM)):
        raise DeviceError(
            f"CPU kernels run on x86-64 and AArch64, but this Python is for {host.triple}: use a "
            "64-bit Python on one of those, or a GPU"
        )
    if target is host:
        return
    lacking = _enabled(target.name, target.features) - _enabled(host.name, host.features)
    architecture = _triple(target).partition("-")[0]
    if not host.triple.startswith(architecture):
        lacking = frozenset({architecture})
    if lacking:
        raise DeviceError(
            f"code for {target.name} needs {', '.join(sorted(lacking))}, which this "
            f"{host.name} lacks: compile for host_target()"
        )


@functools.cache
def _enabled(name: str, features: str) -> frozenset[str]:
    flags = features.split(",")
    added = {flag[1:] for flag in flags if flag.startswith("+")}
    removed = {flag[1:] for flag in flags if flag.startswith("-")}
    enabled = (_LEVELS.get(name, frozenset()) | added) - removed
    # Two extensions have the same instructions up to 256 bits, and "vnni" stands for either.
    has_vnni = "avxvnni" in enabled or enabled >= _V4 | {"avx512vnni"}
    return enabled | {"vnni"} if has_vnni else enabled


def _usable_cores() -> int:
    torch = sys.modules.get("torch")
    if torch and not _PINNING.isdisjoint(os.environ):  # each of its threads has one core
        return int(torch.get_num_threads())
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cache_bytes(level: int) -> int:
    """The size of a data cache, or 0 where the C library does not tell."""
    with suppress(AttributeError, OSError):
        return max(0, os.sysconf(_SC_CACHE_SIZES[level]))
    return 0


def _triple(target: Target) -> str:
    return target.triple or host_target().triple


@functools.cache
def _architecture(triple: str) -> Any:
    if triple == host_target().triple:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


def _new_machine(target: Target) -> Any:
    triple, features = _triple(target), target.features
    if triple.startswith("x86_64"):
        # LLVM takes a CPU that it does not know for a 32-bit one, which is fatal.
        features = f"{features},+64bit".lstrip(",")
    return _architecture(triple).create_target_machine(
        target.name, features, opt=_CODEGEN_LEVEL, jit=True
    )


# A machine that has compiled something is large, so one does it all. Each engine frees its own.
_shared_machine = functools.cache(_new_machine)
