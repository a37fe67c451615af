"""Count what the CUDA kernels do, in the simulator. Nothing here is a timing.

    python -m tools.bench_cuda [workload ...]
    python -m tools.bench_cuda --triton

Blocks, registers and spills are those of the benchmark's size. The simulator is too slow for that
size, so sectors and bank conflicts are counted on fewer rows: the fewest that still compile to
the same block shapes, accesses, barriers and shuffles.
"""

from __future__ import annotations

import argparse
import inspect
import math
import re
from collections import Counter
from dataclasses import dataclass

from fuser import sim
from fuser.runtime import Program
from fuser.runtime.measures import KernelCounts
from tools.workloads import WORKLOADS, Workload

LARGE = 4  # a large tensor has over a quarter of the bytes of the largest
FRACTIONS = (128, 32, 8, 2, 1)  # of the benchmark's rows, tried in turn
PEER_ROWS = (256, 1024, 4096)  # the first that is scheduled like the last is simulated
_SCHEDULED = re.compile(r"\b(?:(?:ld|st)\.(?:global|shared|local)|bar|shfl)\.\S*")


@dataclass(frozen=True)
class Measures:
    rows: int  # on which the simulator ran
    large_sectors: float  # requested over least, on the large inputs and outputs
    all_sectors: float  # with small tensors and temporaries among the requested
    widths: list[int]  # in bits, of the accesses to the large tensors
    bank_conflicts: int
    spill_bytes: int
    registers: int  # this and the rest are the first kernel's
    blocks: int
    threads: int


def compile_for_sim(workload: Workload) -> Program:
    return workload.define().compile(workload.inputs, "sim")


def schedule_of(program: Program) -> list[object]:
    """What two sizes have in common if they got the same schedule."""
    return [
        (kernel.ir.block, Counter(_SCHEDULED.findall(kernel.executable.binary.ptx)))
        for kernel in program.kernels
    ]


def scaled_down(name: str, full: Program) -> tuple[int, Workload, Program]:
    """The fewest rows that get the schedule of `full`, with their workload and program."""
    make = WORKLOADS[name]
    benchmark_rows = inspect.signature(make).parameters["rows"].default
    for fraction in FRACTIONS:
        # A multiple of 8 keeps the alignment of a tensor that has the rows innermost.
        rows = min(benchmark_rows, math.ceil(benchmark_rows / fraction / 8) * 8)
        workload = make(rows)
        program = compile_for_sim(workload)
        if schedule_of(program) == schedule_of(full):
            break
    return rows, workload, program


def measure(name: str) -> Measures:
    full = compile_for_sim(WORKLOADS[name]())
    rows, workload, program = scaled_down(name, full)
    kernels = [x for x in program.profile(workload.inputs).kernels if isinstance(x, KernelCounts)]

    requested, least, widths = Counter[str](), Counter[str](), dict[str, set[int]]()
    for kernel in kernels:
        for tensor, traffic in kernel.tensors.items():
            read, written = traffic.sectors_read, traffic.sectors_written
            requested[tensor] += read.requested + written.requested
            least[tensor] = max(least[tensor], read.least + written.least)
            widths.setdefault(tensor, set()).update(traffic.loads, traffic.stores)
    for temporary in program.plan.temporaries:
        del least[temporary.name]
    large = [x for x in least if least[x] * LARGE > max(least.values())]

    first, binaries = full.kernels[0], [kernel.executable.binary for kernel in full.kernels]
    return Measures(
        rows,
        sum(requested[x] for x in large) / sum(least[x] for x in large),
        requested.total() / least.total(),
        sorted({8 * width for x in large for width in widths[x]}, reverse=True),
        sum(kernel.bank_conflicts for kernel in kernels),
        sum(binary.spill_bytes for binary in binaries),
        binaries[0].registers,
        math.prod(extent.arg for extent in first.ir.grid),
        math.prod(first.ir.block),
    )


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_head(*titles: str) -> None:
    print_row(*titles)
    print(f"|---|{'--:|' * (len(titles) - 1)}")


def compare_with_triton() -> None:
    """Warp instructions and requested sectors for one row. Both sides' results are checked."""
    from tools import triton_kernels

    def sectors(x: KernelCounts | sim.Traffic) -> int:
        return x.sectors_read.requested + x.sectors_written.requested

    print_head("problem", "instructions", "Triton's", "ratio", "sectors", "Triton's", "ratio")
    for name, make in triton_kernels.PROBLEMS.items():
        wanted = schedule_of(compile_for_sim(make(PEER_ROWS[-1])[0]))
        for rows in PEER_ROWS:
            workload, launch = make(rows)
            program = compile_for_sim(workload)
            if schedule_of(program) == wanted:
                break
        workload.check(program(*workload.inputs))
        ours = program.profile(workload.inputs).kernels
        theirs = triton_kernels.simulate(launch, rows)
        workload.check(launch.results)
        pairs = [
            (sum(x.warp_instructions for x in ours), theirs.warps.instructions),
            (sum(map(sectors, ours)), sectors(theirs.total)),
        ]
        print_row(name, *(x for a, b in pairs for x in (a // rows, b // rows, f"{a / b:.2f}x")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help="by default, all the large ones")
    parser.add_argument("--triton", action="store_true", help="compare with Triton's kernels")
    options = parser.parse_args()
    if options.triton:
        return compare_with_triton()
    names = options.workloads
    if unknown := [name for name in names if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]}: choose from {', '.join(WORKLOADS)}")
    print_head(
        *("workload", "rows", "large", "all", "bits", "conflicts", "spills", "registers", "launch")
    )
    for name in names or [x for x in WORKLOADS if not re.search("^decode|in_cache$", x)]:
        x = measure(name)
        sectors = f"{x.large_sectors:.2f}x", f"{x.all_sectors:.2f}x"
        widths, launch = ", ".join(map(str, x.widths)), f"{x.blocks} x {x.threads}"
        print_row(
            name, x.rows, *sectors, widths, x.bank_conflicts, x.spill_bytes, x.registers, launch
        )


if __name__ == "__main__":
    main()
