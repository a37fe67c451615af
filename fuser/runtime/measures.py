"""What a profile holds: times from a machine, or else the simulator's counts and estimate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fuser.runtime.gpu.nvrtc import CudaBinary
from fuser.runtime.gpu.occupancy import Occupancy
from fuser.sim import Counts, Sectors, Traffic, Warps
from fuser.sim.timing import Estimate


@dataclass(frozen=True)
class KernelTime:
    """The median of several runs. A kernel with nothing to do is not launched, and takes 0."""

    name: str
    seconds: float
    bytes_moved: int  # distinct bytes, at the sizes that were profiled

    @property
    def bandwidth(self) -> float:
        """In bytes a second."""
        return self.bytes_moved / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class KernelCounts:
    """One simulated launch. Instructions are the PTX's; registers and spills are the cubin's."""

    name: str
    sectors_read: Sectors
    sectors_written: Sectors
    tensors: dict[str, Traffic]
    shared_wavefronts: int
    bank_conflicts: int
    warp_instructions: int
    thread_instructions: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    occupancy: Occupancy

    @staticmethod
    def of(name: str, counts: Counts | None, binary: CudaBinary, fit: Occupancy) -> KernelCounts:
        counts = counts or Counts()
        warps = counts.warps or Warps()
        return KernelCounts(
            name,
            counts.total.sectors_read,
            counts.total.sectors_written,
            counts.ranges,
            warps.shared_wavefronts,
            warps.bank_conflicts,
            warps.instructions,
            counts.instructions,
            binary.registers,
            binary.spill_bytes,
            binary.shared_bytes,
            fit,
        )

    def __str__(self) -> str:
        rows = [("tensor", "access", "requested", "distinct", "least", "widths")]
        for name, traffic in self.tensors.items():
            for kind, widths, sectors in (
                ("read", traffic.loads, traffic.sectors_read),
                ("write", traffic.stores, traffic.sectors_written),
            ):
                if widths:
                    sizes = ", ".join(f"{width} B" for width in sorted(widths, reverse=True))
                    rows.append((name, kind, *_cells(sectors), sizes))
        rows.append(("all", "read", *_cells(self.sectors_read), ""))
        rows.append(("all", "write", *_cells(self.sectors_written), ""))
        fit = self.occupancy
        lines = [
            *_table(rows, left=2),
            f"instructions: {self.warp_instructions:,} by warps, "
            f"{self.thread_instructions:,} by threads",
            f"shared memory: {self.shared_bytes:,} bytes, {self.shared_wavefronts:,} wavefronts, "
            f"{self.bank_conflicts:,} bank conflicts",
            f"registers: {self.registers}, with {self.spill_bytes} bytes spilled",
            f"occupancy: at most {fit.fraction:.0%} ({fit.blocks} blocks), limited by {fit.limit}",
        ]
        return "\n  ".join([self.name, *lines])


@dataclass(frozen=True)
class Profile:
    """An entry for each of a Program's kernels, in launch order."""

    device: str
    kernels: tuple[KernelCounts, ...] | tuple[KernelTime, ...]
    delegated: tuple[str, ...]  # the library routines, which ran but were not measured
    estimate: Estimate | None = None  # on "sim", at the sizes that were profiled

    def __str__(self) -> str:
        timed = [x for x in self.kernels if isinstance(x, KernelTime)]
        if not self.kernels:
            lines = ["The program has no kernels."]
        elif timed:
            rows = [
                (
                    x.name,
                    f"{x.seconds * 1e6:,.1f}",
                    f"{x.bytes_moved:,}",
                    f"{x.bandwidth / 1e9:.1f}",
                )
                for x in timed
            ]
            lines = [f"Median times on {self.device}, each with the cost of its launch."]
            lines += _table([("kernel", "microseconds", "bytes", "GB/s"), *rows], left=1)
        else:
            lines = ["Counts from the simulator, not times. The tables count 32-byte sectors."]
            lines += map(str, (*self.kernels, self.estimate))
        if self.delegated:
            lines.append(f"Delegated, and not measured: {', '.join(self.delegated)}")
        return "\n".join(lines)


def _cells(sectors: Sectors) -> tuple[str, str, str]:
    return f"{sectors.requested:,}", f"{sectors.distinct:,}", f"{sectors.least:,}"


def _table(rows: Sequence[Iterable[str]], left: int) -> Iterator[str]:
    """Aligned lines. The first `left` columns are flush left."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        cells = (f"{x:{'<' if at < left else '>'}{widths[at]}}" for at, x in enumerate(row))
        yield "  ".join(cells).rstrip()
