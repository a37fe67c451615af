"""Sweep kernels over random shapes, types and layouts, and list those furthest from the limit.

    python -m tools.sweep [--count 300] [--seed 0] [--kind softmax ...] [--symbolic]
    python -m tools.sweep softmax:3 --source     one case again
    python -m tools.sweep --peers [NAME ...]     named workloads, beside other compilers' times

Every time that it prints is an estimate for an H100, in microseconds.
"""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict

from tools.sweep import KINDS, Case, Result, cases, draw, judge
from tools.sweep.peers import TIMES, beside_peers


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="KIND:SEED")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", nargs="+", default=[], help=f"parts of: {' '.join(KINDS)}")
    parser.add_argument("--symbolic", action="store_true", help="also with all sizes symbolic")
    parser.add_argument("--worst", type=int, default=10, help="how many to list")
    parser.add_argument("--source", action="store_true", help="print parameters and source")
    parser.add_argument(
        "--peers", nargs="*", metavar="NAME", help="parts of names, or none for all"
    )
    options = parser.parse_args()
    if options.peers is not None:
        report_peers(options.peers, options.source)
        return
    kinds = [kind for kind in KINDS if any(part in kind for part in options.kind)]
    if options.kind and not kinds:
        parser.error(f"no kind matches {options.kind}: choose from {', '.join(KINDS)}")
    if options.count < 1:
        parser.error("--count must be at least 1")
    chosen = []
    for name in options.cases:
        kind, _, seed = name.partition(":")
        if kind not in KINDS or not seed.isdigit():
            parser.error(f"{name!r} is no case: give a kind and a seed, as in softmax:3")
        chosen.append(draw(kind, int(seed)))
    chosen = chosen or cases(options.seed, options.count, kinds)
    static = [judge(x.function, x.inputs(filled=False)) for x in chosen]
    if not options.symbolic:
        report(chosen, static, options.worst, options.source)
        return
    symbolic = [judge(x.function, x.inputs(filled=False), symbolic=True) for x in chosen]
    report(chosen, symbolic, options.worst, options.source, static)


def report(
    chosen: list[Case],
    results: list[Result],
    worst: int,
    source: bool,
    static: list[Result] | None = None,
) -> None:
    """Against the limit, or else against the `static` results."""
    bases = [x.estimate.seconds for x in static] if static else [x.limit for x in results]
    base = "static sizes" if static else "the limit"
    ratios = [x.estimate.seconds / y for x, y in zip(results, bases)]
    print(f"Estimated microseconds on an H100, against {base}")
    for at in sorted(range(len(chosen)), key=lambda at: -ratios[at])[:worst]:
        microseconds = results[at].estimate.seconds * 1e6
        print(f"{ratios[at]:6.2f}x {microseconds:.1f} for {bases[at] * 1e6:.1f}  {chosen[at]}")
        print(*results[at].kernel_lines(source), sep="\n")
    by_kind = defaultdict(list)
    for case, ratio in zip(chosen, ratios):
        by_kind[case.kind].append(ratio)
    print(f"\n{'kind':26} cases   mean  worst  within 1.3x  past 2.5x")
    for kind, each in (*by_kind.items(), ("all", ratios)):
        near, far = sum(x <= 1.3 for x in each) / len(each), sum(x > 2.5 for x in each)
        mean = statistics.geometric_mean(each)
        print(f"{kind:26} {len(each):5} {mean:6.2f} {max(each):6.2f} {near:12.0%} {far:10}")


def report_peers(parts: list[str], source: bool) -> None:
    print("Estimated microseconds on an H100, and how many times as long the best peer measured")
    speeds = []
    for name, program, peer, seconds in beside_peers(parts):
        result = Result(program, program.estimate(), 0)
        speeds.append(seconds / result.estimate.seconds)
        times = f"{result.estimate.seconds * 1e6:.1f} against {peer}'s {seconds * 1e6:.1f}"
        print(f"{speeds[-1]:6.2f}x {times}  {name}", *result.kernel_lines(source), sep="\n")
    if not speeds:
        raise SystemExit(f"no workload of {TIMES.name} has any of {parts} in its name")
    print(f"{statistics.geometric_mean(speeds):6.2f}x as a geometric mean of {len(speeds)}")


if __name__ == "__main__":
    main()
