"""What a warm call costs under torch.compile on a CPU, where the tensors are too small to count.

python -m tools.bench_calls
"""

from __future__ import annotations

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import fuser.pytorch  # noqa: F401

_BACKENDS = ("fuser", "inductor")
_TURNS, _CALLS = 200, 20


def one_region(x: Any, weights: Sequence[Any]) -> Any:
    return torch.relu(x * 2 + weights[0][0])


def twenty_layers(x: Any, weights: Sequence[Any]) -> Any:
    for weight in weights:
        x = torch.relu(x @ weight) * 0.5 + 1
    return x


def twenty_residuals(x: Any, weights: Sequence[Any]) -> Any:
    for _ in range(20):
        x = x + torch.tanh(x @ weights[0])
    return x


def microseconds(function: Callable[..., Any], *inputs: Any) -> list[float]:
    """For each backend, the best of turns that they take alternately."""
    calls = [partial(torch.compile(function, backend=x), *inputs) for x in _BACKENDS]
    for call in calls:
        torch.testing.assert_close(call(), function(*inputs), atol=1e-3, rtol=1e-3)
    turns = [[timeit.timeit(call, number=_CALLS) for call in calls] for _ in range(_TURNS)]
    return [min(times) / _CALLS * 1e6 for times in zip(*turns)]


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    x, weights = torch.randn(4, 16), [torch.randn(16, 16) / 4 for _ in range(20)]
    print("| µs a call | fuser | Inductor |\n|---|--:|--:|")
    for function in (one_region, twenty_layers, twenty_residuals):
        ours, theirs = microseconds(function, x, weights)
        print(f"| {function.__name__} | {ours:.1f} | {theirs:.1f} |")


if __name__ == "__main__":
    main()
