import numpy as np
import pytest
import torch

from fuser import ops
from fuser.ir import Fusion, Layout
from fuser.symbolic import DataType, const
from tests.ops.building import assert_same, numbered
from tests.ops.invariants import check_invariants

SHAPE = (2, 6, 4)


def output_strides(build, order):
    fusion = Fusion()
    x = ops.input(fusion, SHAPE, DataType.Float, Layout.dense([*map(const, SHAPE)], order))
    return tuple(stride.arg for stride in ops.output(fusion, build(fusion, x)).layout.strides)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0), (1, 0, 2)])
@pytest.mark.parametrize(
    ("build", "eager"),
    [
        (ops.neg, torch.neg),
        (lambda f, x: ops.permute(f, x, [1, 2, 0]), lambda x: x.permute(1, 2, 0)),
        (lambda f, x: ops.slice(f, x, [0, 1, 0], SHAPE, [1, 2, 1]), lambda x: -x[:, 1::2]),
        (lambda f, x: ops.reshape(f, x, [2, 2, 3, 4]), lambda x: x.reshape(2, 2, 3, 4)),
        (lambda f, x: ops.reshape(f, x, [12, 4]), lambda x: x.reshape(12, 4)),
        (lambda f, x: ops.reshape(f, x, [2, 24]), lambda x: x.reshape(2, 24)),
        (
            lambda f, x: ops.add(f, ops.full(f, [4], 1, DataType.Float), x),
            lambda x: torch.ones(4) + x,
        ),
    ],
)
def test_outputs_are_ordered_as_in_pytorch(build, eager, order):
    assert output_strides(build, order) == eager(torch.empty_permuted(SHAPE, order)).stride()


def test_a_repeat_is_row_major():
    def build(f, x):
        return ops.reshape(f, ops.broadcast_in_dim(f, x, [2, 3, 6, 4], [0, 2, 3]), [6, 6, 4])

    assert output_strides(build, (1, 0, 2)) == (24, 4, 1)


def test_stride_order_ranks_axes_from_the_innermost():
    assert output_strides(lambda f, x: ops.stride_order(f, x, [-1, 0, 1]), (1, 2, 0)) == (24, 1, 6)


def test_inputs_repeats_and_expands_become_dense_tensors_of_their_own():
    fusion, data = Fusion(), numbered(3, 1)
    x = ops.input(fusion, data.shape, DataType.Float)
    wide = ops.expand(fusion, x, [3, 2])
    for tv in (x, x, wide, wide):
        ops.output(fusion, tv)
    check_invariants(fusion)
    assert fusion.outputs[2].layout.strides == (const(2), const(1))
    for result, copies in zip(ops.evaluate(fusion, [data]), (1, 1, 2, 2), strict=True):
        assert_same(result, np.tile(data, copies))
