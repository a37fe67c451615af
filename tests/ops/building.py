"""Build a fusion for some arrays and interpret it, with no compiler involved."""

import numpy as np

from fuser import ops
from fuser.ir import Fusion
from fuser.symbolic import DataType, const, var
from tests.ops.invariants import check_invariants

TYPES = {x.numpy: x for x in DataType if x is not DataType.Index}


def numbered(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape).astype(dtype)


def run(build, *arrays):
    """The value of `build(fusion, *tensors)`."""
    fusion = Fusion()
    tensors = [ops.input(fusion, x.shape, TYPES[x.dtype]) for x in arrays]
    ops.output(fusion, build(fusion, *tensors))
    check_invariants(fusion)
    return ops.evaluate(fusion, arrays)[0]


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def with_symbol(example):
    """A fusion, and a size in it that is at least 2."""
    fusion, size = Fusion(), var("n", low=2)
    fusion.sizes.examples[size] = const(example)
    return fusion, size
