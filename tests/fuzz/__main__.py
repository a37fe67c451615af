"""Run many random graphs: python -m tests.fuzz --count 5000 --device cpu"""

import argparse
import sys
import time
import traceback
from collections import Counter

from fuser import ops
from tests.fuzz.graphs import Graph


def check(graph, device, all_symbolic):
    if device != "reference":
        return graph.run(device, all_symbolic)
    fusion = graph.fd.bind(graph.inputs[0], graph.symbolic_axes)
    return graph.check(ops.evaluate(fusion, graph.inputs[0]))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=500, help="how many seeds to run")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--device", default="cpu", help="cpu, sim, cuda, or reference (NumPy)")
    parser.add_argument("--symbolic", action="store_true", help="make every free size a symbol")
    arguments = parser.parse_args()

    began, failed, reuse = time.perf_counter(), [], Counter()
    for seed in range(arguments.start, arguments.start + arguments.count):
        graph = None
        try:
            graph = Graph(seed)
            reuse[check(graph, arguments.device, arguments.symbolic)] += 1
        except Exception:
            failed.append(seed)
            print(f"seed {seed} failed\n{traceback.format_exc(limit=-4)}{graph}\n", flush=True)
    print(
        f"{arguments.count - len(failed)} of {arguments.count} graphs passed on "
        f"{arguments.device} in {time.perf_counter() - began:.0f} s; {reuse[True]} of "
        f"{reuse[True] + reuse[False]} symbolic programs also ran at a second size"
    )
    if failed:
        print("failing seeds:", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
