"""Programs of any shape, made of one kernel by hand, with their values from NumPy."""

import numpy as np

from fuser.ir import Fusion
from fuser.runtime import Program, resolve_device
from tests.runtime.handmade import AXPY, SCALE, TILE, N, compiled, tensor

# Each step is `result = first * scale + second`. Capitals are outputs, and x and y inputs.
CHAIN = ["axy", "bay", "cby", "dcy", "Edy"]
DIAMOND = ["axy", "bax", "cay", "Dbc"]
FIVE = ["Axy", "Byx", "Cxx", "Dyy", "Exy"]
TWO_CHAINS = ["axy", "Bax", "cyx", "Dcy"]
LADDER = ["axy", "byx", "cab", "dba", "Ecd", "Fdx"]


def build(steps, device="sim"):
    device, fusion = resolve_device(device), Fusion()
    tensors = {name: tensor(fusion, [N]) for name in ["x", "y", *(step[0] for step in steps)]}
    fusion.inputs = [tensors["x"], tensors["y"], SCALE]
    fusion.outputs = [tensors[step[0]] for step in steps if step[0].isupper()]
    temporaries = [tensors[step[0]] for step in steps if step[0].islower()]
    blocks = (N + (TILE - 1)) // TILE
    kernels = [
        compiled(
            device, AXPY["sim"], [tensors[a], tensors[b]], [tensors[z]], [SCALE, N], blocks, TILE
        )
        for z, a, b in steps
    ]
    return Program(fusion, kernels, temporaries, device, "by hand")


def expected(steps, x, y, scale):
    values = {"x": x, "y": y}
    for z, a, b in steps:
        values[z] = values[a] * np.float32(scale) + values[b]
    return [value for name, value in values.items() if name.isupper()]


def vectors(length, seed=0):
    return np.random.default_rng(seed).standard_normal((2, length)).astype(np.float32)
