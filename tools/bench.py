"""Time the workloads beside PyTorch eager, torch.compile and a plain copy of as many bytes.

    python -m tools.bench [--device cuda] [WORKLOAD ...]

Results are checked first. The contestants then take turns in one process, so that a noisy
machine slows them alike: trust the ratios within a run, not times across runs. A first call is
timed with cold caches, after each compiler has compiled something else to pay for its start-up.
On a GPU, a time is that of calls queued back to back, until the last of them has finished.
"""

from __future__ import annotations

import argparse
import ctypes
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace

import torch

import fuser
from tools.workloads import WORKLOADS, Workload

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
TURN_SECONDS = 0.02


def keep_freed_memory() -> None:
    """Stop glibc returning memory, or the peers would pay page faults that we do not."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is None or not (mallopt(M_TRIM_THRESHOLD, -1) and mallopt(M_MMAP_MAX, 0)):
        print("This is not glibc: the peers' times may include page faults.")


def now() -> float:
    """The time once the GPU, if one is in use, has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    start = now()
    for _ in range(repeats):
        call()
    return (now() - start) / repeats


def take_turns(contestants: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median time of each."""
    repeats = {
        name: max(1, int(TURN_SECONDS / min(seconds(call) for _ in range(3))))
        for name, call in contestants.items()
    }
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            times[name].append(seconds(call, repeats[name]))
    return {name: statistics.median(taken) for name, taken in times.items()}


def moved_to(device: str, x: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset, which `x.to` does not keep for a slice or an expansion."""
    storage = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    return storage.to(device).as_strided(x.shape, x.stride(), x.storage_offset())


def measure(make: Callable[..., Workload], rounds: int, device: str) -> dict[str, float]:
    workload = make()
    inputs = [moved_to(device, x) for x in workload.inputs]
    workload = replace(workload, inputs=inputs)
    varying = [
        (position, axis)
        for position, (x, other) in enumerate(zip(inputs, make(3).inputs))
        for axis in range(x.ndim)
        if x.shape[axis] != other.shape[axis]
    ]
    torch.compiler.reset()
    compiled = torch.compile(workload.reference, dynamic=False)
    theirs = seconds(lambda: compiled(*inputs))
    start = now()
    fd = workload.define()
    results = fd.execute(inputs)
    ours = now() - start

    workload.check(results)
    workload.check(compiled(*inputs))
    del results
    program = fd.compile(inputs)
    moved = sum(kernel.bytes_moved for kernel in program.kernels)
    source, destination = (torch.ones(moved // 8, device=device) for _ in range(2))
    # As a server would get it, once it had seen two numbers of rows.
    general = fd.compile(inputs, symbolic_axes=varying)
    workload.check(general(*inputs))
    contestants = {
        "fuser": lambda: fd.execute(inputs),
        "symbolic": lambda: general(*inputs),
        "eager": lambda: workload.reference(*inputs),
        "compile": lambda: compiled(*inputs),
        "copy": lambda: destination.copy_(source),
    }
    if program.explain() != fd.compile(inputs, algebra=False).explain():
        workload.check(fd.execute(inputs, algebra=False))
        contestants["as written"] = lambda: fd.execute(inputs, algebra=False)
    return take_turns(contestants, rounds) | {"first": ours, "first compile": theirs}


def start_up(device: str) -> None:
    x = torch.ones(64, 64, device=device)
    torch.compile(lambda x: x.abs() + 1)(x)
    fuser.jit(lambda x: x.abs() + 1)(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contestant takes")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("this PyTorch sees no GPU: `python -m fuser doctor` tells what is missing")
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}")

    keep_freed_memory()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        start_up(arguments.device)
        machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} threads"
        print(f"torch {torch.__version__}, {machine}; times in ms\n")
        header = ["workload", "fuser", "eager", "torch.compile", "copy", "speed-up", "of copy"]
        header += ["symbolic", "first call", "its first call", "speed-up"]
        print(f"| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|")
        times = {}
        for name in arguments.names or WORKLOADS:
            t = times[name] = measure(WORKLOADS[name], arguments.rounds, arguments.device)
            cells = [name, *(in_ms(t[who]) for who in ("fuser", "eager", "compile", "copy"))]
            cells += [f"{t['compile'] / t['fuser']:.2f}x", f"{t['fuser'] / t['copy']:.2f}x"]
            cells += [f"{t['symbolic'] / t['fuser']:.2f}x"]
            cells += [in_ms(t["first"]), in_ms(t["first compile"])]
            print(f"| {' | '.join(cells)} | {t['first compile'] / t['first']:.0f}x |", flush=True)
        print_algebra({name: t for name, t in times.items() if "as written" in t})


def print_algebra(times: dict[str, dict[str, float]]) -> None:
    """The workloads that the reduction algebra rewrites, beside themselves without it."""
    if times:
        print("\n| workload | fuser | algebra=False | speed-up |\n|---|--:|--:|--:|")
    for name, t in times.items():
        on, off = t["fuser"], t["as written"]
        print(f"| {name} | {in_ms(on)} | {in_ms(off)} | {off / on:.2f}x |")


def in_ms(taken: float) -> str:
    """To three figures."""
    return f"{1e3 * taken:.{max(0, 2 - math.floor(math.log10(1e3 * taken)))}f}"


if __name__ == "__main__":
    main()
