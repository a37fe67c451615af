"""Estimates of named workloads, beside the times that other compilers took on an H100.

The names are those of tests/data/h100/times.csv that the benchmark has, or that spell a shape.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from fuser.runtime.program import Program
from tools.sweep import kinds
from tools.sweep.judge import compile_for_sim
from tools.workloads import WORKLOADS

TIMES = Path(__file__).parents[2] / "tests" / "data" / "h100" / "times.csv"
PEERS = "eager", "inductor", "nvfuser", "xla"

_BF16, _F32 = torch.bfloat16, torch.float32
# Each function, and from rows and columns the shape and type of its inputs.
_MATRICES = {
    "rms_norm": (kinds.normalise, lambda r, n: [((r, n), _BF16), ((n,), _BF16)]),
    "softmax": (kinds.probabilities, lambda r, n: [((r, n), _BF16)]),
    "row_sum": (kinds.sum_over(1), lambda r, n: [((r, n), _F32)]),
    "column_sum": (kinds.sum_over(0), lambda r, n: [((r, n), _BF16)]),
    "rms_norm_backward": (
        kinds.norm_gradients(has_bias=False),
        lambda r, n: [((r, n), _BF16), ((r, n), _BF16), ((r, 1), _F32), ((n,), _BF16)],
    ),
    "bias_silu": (kinds.add_silu, lambda r, n: [((r, n), _BF16), ((n,), _BF16)]),
    "transpose": (kinds.turn, lambda r, n: [((r, n), _BF16)]),
}
_IMAGES = {
    "batch_norm_nchw": kinds.Input((64, 128, 56, 56), _BF16),
    "batch_norm_nchw_7x7": kinds.Input((256, 2048, 7, 7), _BF16),
    "batch_norm_nhwc": kinds.Input((64, 128, 56, 56), _BF16, (0, 2, 3, 1)),
}


def beside_peers(parts: Sequence[str] = ()) -> Iterator[tuple[str, Program, str, float]]:
    """Each name that has one of `parts`, with its program, its best peer, and its seconds."""
    with TIMES.open() as file:
        rows = [x for x in csv.DictReader(file) if x["group"] in ("workloads", "shapes")]
    for row in rows:
        name = row["name"]
        if (not parts or any(x in name for x in parts)) and (program := _compile(name)):
            microseconds, peer = min((float(row[x]), x) for x in PEERS if row[x])
            yield name, program, peer, microseconds * 1e-6


def _compile(name: str) -> Program | None:
    if name in WORKLOADS:
        workload = WORKLOADS[name]()
        return workload.define().compile(workload.inputs, "sim")
    if name in _IMAGES:
        return compile_for_sim(kinds.normalise_batch, [_IMAGES[name].make("cpu", filled=False)])
    if spelled := re.fullmatch(r"(\w+)_(\d+)x(\d+)", name):
        function, inputs = _MATRICES[spelled[1]]
        specs = inputs(int(spelled[2]), int(spelled[3]))
        return compile_for_sim(function, [torch.empty(x, dtype=dtype) for x, dtype in specs])
    return None
