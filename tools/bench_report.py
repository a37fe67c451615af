"""The tables and the chart of `tools.bench`, from its raw figures: seconds, by contestant."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from statistics import geometric_mean

from tools.workloads import WORKLOADS, built, traced

Times = dict[str, float]
Run = dict[str, Times]  # by workload

PEERS = ("eager", "torch.compile", "JAX")
COMPILERS = ("fuser", "torch.compile", "JAX")
# Not bound by memory, and so in no mean.
SMALL = ("int8_matvec_in_cache", "decode_rope", "decode_add_rms_norm")
LARGE = [name for name in WORKLOADS if name not in SMALL]
GROUPS = {
    "core": [name for name in LARGE if hasattr(built, name)],
    "other models": [name for name in LARGE if hasattr(traced, name)],
    "all": LARGE,
}


def speed_up(t: Times) -> float:
    return min(t[peer] for peer in PEERS if peer in t) / t["fuser"]


def of_copy(t: Times) -> float:
    return t["fuser"] / t["copy"]


def first_speed_up(peer: str) -> Callable[[Times], float]:
    return lambda t: t[f"first {peer}"] / t["first fuser"]


def in_ms(taken: float | None) -> str:
    """To three figures."""
    if taken is None:
        return ""
    return f"{1e3 * taken:.{max(0, 2 - math.floor(math.log10(1e3 * taken)))}f}"


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def heading(*titles: str) -> str:
    return f"\n{line(titles)}\n|---{'|--:' * (len(titles) - 1)}|"


def header(symbolic: bool) -> str:
    firsts = [f"first: {who}" for who in COMPILERS]
    extra = ["symbolic"] if symbolic else []
    return heading("workload", "fuser", *PEERS, "copy", "speed-up", "of copy", *firsts, *extra)


def row(name: str, t: Times) -> str:
    cells = [name, *(in_ms(t.get(who)) for who in ("fuser", *PEERS, "copy"))]
    cells += [f"{speed_up(t):.2f}x", f"{of_copy(t):.2f}x"]
    cells += [in_ms(t.get(f"first {who}")) for who in COMPILERS]
    return line([*cells, f"{t['symbolic'] / t['fuser']:.2f}x"] if "symbolic" in t else cells)


def summary(runs: dict[str, Run]) -> str:
    """Geometric means of the ratios, each with its worst case."""

    def cells(run: Run, ratio: Callable[[Times], float], worst: Callable) -> list[str]:
        ratios = {name: ratio(t) for name, t in run.items()}
        name = worst(ratios, key=ratios.get)
        return [f"{geometric_mean(ratios.values()):.2f}x", f"{ratios[name]:.2f}x {name}"]

    lines = [heading("geometric mean", "workloads", "speed-up", "worst", "of copy", "worst")]
    for setting, whole in runs.items():
        for group, names in GROUPS.items():
            if run := {name: whole[name] for name in names if name in whole}:
                ratios = [*cells(run, speed_up, min), *cells(run, of_copy, max)]
                lines.append(line([f"{setting}, {group}", str(len(run)), *ratios]))
    full = runs.get("full size", {})
    lines.append(heading("first call, over", "speed-up", "worst"))
    for peer in COMPILERS[1:]:
        if run := {name: t for name, t in full.items() if f"first {peer}" in t}:
            lines.append(line([peer, *cells(run, first_speed_up(peer), min)]))
    # The workloads that the reduction algebra rewrites, beside themselves without it.
    if rewritten := {name: t for name, t in full.items() if "as written" in t}:
        lines.append(heading("workload", "fuser", "algebra=False", "speed-up"))
    for name, t in rewritten.items():
        on, off = t["fuser"], t["as written"]
        lines.append(line([name, in_ms(on), in_ms(off), f"{off / on:.2f}x"]))
    return "\n".join(lines)


def draw(run: Run, machine: str, path: str) -> None:
    """Bars start at a tie, on a log scale, so that a loss is as long as the same win."""
    import matplotlib
    from matplotlib.figure import Figure

    run = dict(sorted(run.items(), key=lambda item: item[0] in SMALL))
    panels: dict[str, Callable[[Times], float]] = {
        "over the best peer": speed_up,
        "over a plain copy": lambda t: 1 / of_copy(t),
    }
    for peer in COMPILERS[1:]:
        if all(f"first {peer}" in t for t in run.values()):
            panels[f"first call, over {peer}"] = first_speed_up(peer)
    figure = Figure(figsize=(11, 1.2 + 0.24 * len(run)), layout="constrained")
    caption = "fuser's speed-up, each panel on a log scale of its own; orange is a loss"
    figure.suptitle(f"{caption}\n{machine}", fontsize=10)
    for axes, (title, ratio) in zip(figure.subplots(1, len(panels), sharey=True), panels.items()):
        ratios = [ratio(t) for t in run.values()]
        lengths = [math.log2(x) for x in ratios]
        colours = ["#2b6cb0" if x >= 0 else "#dd6b20" for x in lengths]
        bars = axes.barh(list(run), lengths, color=colours)
        axes.bar_label(bars, [f"{x:.{2 if x < 10 else 0}f}x" for x in ratios], padding=2, size=8)
        reach = 1.45 * max(1, *map(abs, lengths))
        axes.set(xlim=(-reach, reach), ylim=(len(run) - 0.4, -0.6), xticks=[])
        axes.set_title(title, fontsize=10)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fuser"}):
        figure.savefig(path, dpi=110, metadata={"Date": None} if path.endswith(".svg") else None)
