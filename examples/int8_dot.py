"""A block-scaled int8 matrix times a vector, written naively, becomes integer dot products.

Once by hand, with the four directives that fuser takes from Halide, and once automatically.
"""

import numpy as np

from fuser import DataType, FusionDefinition, ParallelType

ROWS, BLOCKS, BLOCK = 16, 32, 32

random = np.random.default_rng(0)
inputs = [
    random.integers(-128, 128, (ROWS, BLOCKS * BLOCK), np.int8),
    random.random((ROWS, BLOCKS), np.float32) / 127,
    random.integers(-128, 128, (1, BLOCKS * BLOCK), np.int8),
    random.random((1, BLOCKS), np.float32) / 127,
]


def define():
    """y[n] = sum over k of (sw[n, k // 32] * w[n, k]) * (sx[k // 32] * x[k])"""
    with FusionDefinition() as fd:

        def dequantised(values, scales):
            rows = len(values)
            q, s = (fd.from_pytorch(x, static_sizes=True) for x in (values, scales))
            s = fd.ops.broadcast_in_dim(s, [rows, BLOCKS, BLOCK], [0, 1])
            return fd.ops.reshape(s, [rows, -1]) * fd.ops.cast(q, DataType.Float)

        w, x = dequantised(*inputs[:2]), dequantised(*inputs[2:])
        y = fd.ops.sum(w * x, [1])
        fd.add_output(y)
    return fd, w, x, y


def by_hand(lanes, parallel):
    fd, w, x, y = define()
    y.eager_inline([w, x])
    blocks = y.split(1, BLOCK).rfactor([2])  # y[n] = sum(blocks[n, b])
    dots = blocks.hoist_invariants()  # blocks[n, b] = sw[n, b] * sx[b] * dots[n, b]
    dots = dots.change_type(DataType.Int32)  # proved: 32 products of bytes cannot overflow

    # Neighbouring lanes, or threads, take neighbouring blocks. Lowering adds their bytes in fours.
    y.split(1, lanes).rfactor([1])
    dots.split(1, lanes).reorder({2: -1})  # [row, step, k, lane]
    fd.sched.transform_like(dots)
    dots.axis(0).parallelize(ParallelType.grid_x)
    dots.axis(2).parallelize(ParallelType.unroll)
    dots.axis(3).parallelize(parallel)
    fd.sched.parallelize_like(dots)
    fd.sched.inline_most()
    return fd


w, sw, x, sx = (a.astype(float) for a in inputs)
expected = ((w * sw.repeat(BLOCK, 1)) * (x * sx.repeat(BLOCK, 1))).sum(1)

for device, instruction, scheduled in (
    ("cpu", "vpdpbusd", by_hand(16, ParallelType.vectorize)),  # VNNI, if this CPU has it
    ("sim", "dp4a", by_hand(32, ParallelType.block_x)),
):
    naive, *_ = define()
    for way, program in (
        ("by hand", scheduled.compile(inputs, device)),
        ("automatically", naive.compile(inputs, device)),
        ("with the algebra off", naive.compile(inputs, device, algebra=False)),
    ):
        np.testing.assert_allclose(program(*inputs)[0], expected, atol=1e-3)
        (kernel,) = program.kernels
        print(f"{device}, {way}: {'uses' if instruction in kernel.source else 'no'} {instruction}")
