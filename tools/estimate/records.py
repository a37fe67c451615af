"""Files of recorded programs: a JSON object on each line, which may be gzipped.

A program has `kernels`. Each has its `source`, `entry`, `grid`, `block`, `stream` and `buffers`,
and the values of its `scalars` if it has any. `name`, `input_sets` and `us` are optional.
"""

from __future__ import annotations

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fuser.runtime.gpu.estimates import launch_of
from fuser.runtime.gpu.nvrtc import compile_cuda
from fuser.sim.timing import Buffer, Launch

_SCALARS = {
    "float": "f4",
    "double": "f8",
    "bool": "?",
    "char": "i1",
    "short": "i2",
    "int": "i4",
    "unsigned": "i4",
    "long": "i8",
}


def read(path: Path) -> Iterator[dict]:
    data = path.read_bytes()
    text = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    return (json.loads(line) for line in text.splitlines() if line.strip())


def launches(program: dict) -> list[Launch]:
    return [_launch(kernel) for kernel in program["kernels"]]


def _launch(kernel: dict) -> Launch:
    source, entry = kernel["source"], kernel["entry"]
    parameters = re.search(rf"\b{re.escape(entry)}\(([^)]*)\)", source)[1].split(",")
    types, names = zip(*(x.strip().rpartition(" ")[::2] for x in parameters))
    # A tensor has one name in all the kernels of a program.
    buffers = [Buffer(name, x["bytes"], x["written"]) for name, x in zip(names, kernel["buffers"])]
    values = zip(kernel.get("scalars", ()), types[len(buffers) :])
    scalars = [
        np.array(value).astype(_SCALARS[kind.split()[-1]]).tobytes() for value, kind in values
    ]
    shape = tuple(kernel["grid"]), tuple(kernel["block"])
    binary = compile_cuda(source, "sm_90")
    return launch_of(binary, entry, shape, buffers, scalars, kernel.get("stream", 0))
