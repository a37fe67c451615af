"""What the tests of manual schedules share: small fusions, and ways to run and inspect them."""

import itertools

import numpy as np

from fuser import ops
from fuser.ir import Copy, Fusion, IterDomain, IterType, define
from fuser.lower.kernel import loops_in, roots
from fuser.lower.passes import lower_by_stages
from fuser.lower.verify import verify
from fuser.pipeline import compile_scheduled
from fuser.runtime import resolve_device
from fuser.scheduler import MaxPosCalculator
from fuser.symbolic import DataType, Op, evaluate, walk
from tests.lower.interpreter import interpret


def inputs(*shapes):
    fusion = Fusion()
    return fusion, *(ops.input(fusion, shape, DataType.Float) for shape in shapes)


def extents(ids):
    """Numbers, with "b" for a broadcast and "r8" for a reduction."""
    return [
        "b" if x.is_broadcast else f"r{x.extent}" if x.is_reduction else x.extent.arg for x in ids
    ]


def promoted(f, tv):
    model = MaxPosCalculator(f).model
    return extents(model.promotions(force_full=True)[model.loop.group(x)] for x in tv.loop)


def cut(f, tv, start, end, step=1):
    """`tv[..., start:end:step]`."""
    outer = [size.arg for size in tv.shape[:-1]]
    return ops.slice(f, tv, [0] * len(outer) + [start], [*outer, end], [1] * len(outer) + [step])


def rotate(f, tv):
    size = tv.shape[-1].arg
    return ops.cat(f, [cut(f, tv, size // 2, size), cut(f, tv, 0, size // 2)], -1)


def rotated(x):
    return np.roll(x, x.shape[-1] // 2, -1)


def row_sum(f, tv):
    """The IR of a sum over the last axis. It can be scheduled, but not lowered."""
    *outer, last = tv.axes
    root = [*(x.clone() for x in outer), IterDomain(last.extent, IterType.reduction)]
    return define(Copy("sum", f.tensor(tv.dtype, root), (tv,)))


def stages(f, device="cpu"):
    kernels = dict(lower_by_stages(MaxPosCalculator(f), resolve_device(device).target, "test"))
    for kernel in kernels.values():
        verify(kernel)
    return kernels


def examples(f):
    rng = np.random.default_rng(0)
    shapes = ([size.arg for size in tv.shape] for tv in f.inputs)
    return [np.array(rng.integers(1, 999, shape), np.float32) for shape in shapes]


def check(f, reference, devices=("cpu",), tolerance=0.0):
    """Verify each stage, and compare the compiled kernel with `reference`."""
    arrays = examples(f)
    expected = reference(*arrays)
    for device in devices:
        stages(f, device)
        results = compile_scheduled(f, resolve_device(device))(*arrays)
        wanted = expected if isinstance(expected, tuple) else [expected]
        for result, value in zip(results, wanted, strict=True):
            np.testing.assert_allclose(result, value, rtol=0, atol=tolerance, strict=True)


def writes(f, device="cpu"):
    """For each output, how many times each element is stored."""
    return list(interpret(stages(f, device)["assign hardware"], f, examples(f))[1].values())


def accesses(kernel, name, op=Op.LOAD):
    return [x for x in walk(roots(kernel.body)) if x.op is op and x.operands[0].arg == name]


def table(kernel, access):
    """The offset at each trip of a kernel of one nest, in order, or None where it is gated off."""
    indices = list(dict.fromkeys(loop.index for loop in loops_in(kernel.body)))
    offset, gate = access.operands[1], access.operands[2 if access.op is Op.LOAD else 3]
    trips = itertools.product(*(range(index.operands[0].arg) for index in indices))
    points = (dict(zip(indices, trip)) for trip in trips)
    return [int(evaluate(offset, at)) if evaluate(gate, at) else None for at in points]


def reads(f, tv):
    """A table of offsets for each load from the input `tv`."""
    kernel = stages(f)["simplify"]
    return [table(kernel, load) for load in accesses(kernel, tv.name)]


def array_sizes(f, device="cpu"):
    return [array.size.arg for array in stages(f, device)["simplify"].arrays]
