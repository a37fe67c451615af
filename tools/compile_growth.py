"""How the cost of a compile grows with the graph: ten times the layers should cost ten times.

    python -m tools.compile_growth [--device sim] [--layers 20] [GRAPH ...]

Time is the compiling thread's. Python's calls are counted too, since they repeat from run to run.
"""

from __future__ import annotations

import argparse
import cProfile
import time
from collections.abc import Callable

import numpy as np

import fuser


def rotate_half(x):
    half = x.shape[-1] // 2
    return fuser.cat([-x[..., half:], x[..., :half]], -1)


LAYERS = {
    "rope": lambda x, cos, sin: x * cos + rotate_half(x) * sin,
    "rotate_and_add": lambda x, cos, sin: x + rotate_half(x),
    "rms_norm": lambda x, cos, sin: x + x * ((x * x).mean(-1, keepdim=True) + 1).rsqrt() * cos,
    "pointwise": lambda x, cos, sin: x * cos + sin,
}


def compile_stack(graph: str, layers: int, device: str) -> None:
    def stack(x, cos, sin):
        for _ in range(layers):
            x = LAYERS[graph](x, cos, sin)
        return x

    shapes = (8, 64, 128), (64, 128), (64, 128)
    fuser.jit(stack).compile(*(np.zeros(shape, np.float32) for shape in shapes), device=device)


def seconds(work: Callable[..., object], *args: object) -> float:
    start = time.thread_time()
    work(*args)
    return time.thread_time() - start


def calls(work: Callable[..., object], *args: object) -> int:
    profile = cProfile.Profile()
    profile.runcall(work, *args)
    return sum(entry.callcount for entry in profile.getstats())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graphs", nargs="*", metavar="GRAPH", help=", ".join(LAYERS))
    parser.add_argument("--device", choices=["cpu", "sim"], default="cpu")
    parser.add_argument("--layers", type=int, default=20, help="in the smaller graph")
    arguments = parser.parse_args()
    if unknown := set(arguments.graphs) - set(LAYERS):
        parser.error(f"no graph is named {', '.join(sorted(unknown))}")
    device, sizes = arguments.device, (arguments.layers, 10 * arguments.layers)
    print(f"| graph | {sizes[0]} layers, s | {sizes[1]} layers, s | growth | growth in calls |")
    print("|---|--:|--:|--:|--:|")
    for graph in arguments.graphs or LAYERS:
        compile_stack(graph, 1, device)  # pays for imports
        small, large = (seconds(compile_stack, graph, n, device) for n in sizes)
        few, many = (calls(compile_stack, graph, n, device) for n in sizes)
        print(f"| {graph} | {small:.2f} | {large:.2f} | {large / small:.1f}x | {many / few:.1f}x |")


if __name__ == "__main__":
    main()
