"""Reductions and variance, against NumPy and PyTorch."""

import itertools
import warnings
from functools import partial

import numpy as np
import pytest
import torch

from fuser import ops
from fuser.errors import DefinitionError
from fuser.ir import Fusion, Layout
from fuser.symbolic import DataType, const
from tests.ops.building import assert_same, numbered, run, with_symbol

SUBSETS = [list(x) for count in (1, 2, 3) for x in itertools.combinations(range(4), count)]


@pytest.mark.parametrize("name", ["sum", "prod", "min", "max"])
@pytest.mark.parametrize("keepdim", [False, True])
def test_any_axes(name, keepdim):
    x = (numbered(2, 1, 3, 4) * 7 % 5 - 2.5) * 2
    for dims in [*SUBSETS, [-1, 0], 2, -1, None]:
        result = run(partial(ops.OPERATIONS[name], dims=dims, keepdim=keepdim), x)
        axis = tuple(dims) if isinstance(dims, list) else dims
        expected = getattr(np, name)(x.astype(float), axis, keepdims=keepdim)
        assert_same(result, np.asarray(expected, np.float32))


def test_dim_is_a_keyword_too():
    assert_same(run(partial(ops.sum, dim=1), numbered(2, 3)), np.float32([6, 15]))
    with pytest.raises(TypeError, match="both"):
        run(partial(ops.sum, dims=[0], dim=1), numbered(2, 3))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint8, np.int32, np.int64])
def test_integers_sum_as_int_and_keep_their_type_in_max(dtype):
    x = np.array([[100, 0, 120], [0, 0, 0]]).astype(dtype)
    assert_same(run(partial(ops.sum, dims=[1]), x), x.sum(1, dtype=np.int64))
    assert_same(run(partial(ops.prod, dims=[1]), x[:, ::2]), x[:, ::2].prod(1, dtype=np.int64))
    assert_same(run(partial(ops.max, dims=[1]), x), x.max(1))


def test_half_sums_stay_half_but_accumulate_in_float():
    assert_same(run(ops.sum, np.ones(5000, np.float16)), np.array(5000, np.float16))


def test_dtype_casts_beforehand():
    x = np.float32([100.5, 100.5, 0.75])
    assert_same(run(partial(ops.sum, dtype=DataType.Int32), x), np.array(200, np.int32))
    assert_same(run(partial(ops.sum, dtype=DataType.Int8), x), np.array(200 - 256, np.int8))


@pytest.mark.parametrize("name", ["min", "max"])
def test_extremes_propagate_nan(name):
    x = np.float32([[1, np.nan, 3], [2, 2, 2]])
    assert_same(run(partial(ops.OPERATIONS[name], dims=[1]), x), np.float32([np.nan, 2]))


@pytest.mark.parametrize(
    ("name", "dtype", "identity"),
    [
        ("sum", np.float32, 0),
        ("prod", np.int64, 1),
        ("max", np.float16, -np.inf),
        ("min", np.float64, np.inf),
        ("max", np.int8, -128),
        ("min", np.int32, 2**31 - 1),
        ("max", np.bool_, False),
        ("min", np.bool_, True),
    ],
)
def test_an_empty_axis_gives_the_identity(name, dtype, identity):
    x = np.zeros((2, 0, 3), dtype)
    result = run(partial(ops.OPERATIONS[name], dims=[1, 2], keepdim=True), x)
    assert_same(result, np.full((2, 1, 1), identity, dtype))
    assert run(partial(ops.OPERATIONS[name], dims=[0]), x).shape == (0, 3)


def test_every_repeat_of_an_expanded_axis_counts():
    x = numbered(3, 1)
    result = run(lambda f, t: ops.sum(f, ops.expand(f, t, [2, 3, 5]), [2]), x)
    assert_same(result, np.broadcast_to(x[:, 0] * 5, (2, 3)))


@pytest.mark.parametrize("dims", [[0], [-1], None])
def test_a_zero_dim_tensor_is_copied(dims):
    x = np.array(3, np.float32)
    assert_same(run(partial(ops.sum, dims=dims, keepdim=True), x), x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(ops.sum, dims=[]), "dims is empty"),
        (partial(ops.sum, dims=[2]), "out of range"),
        (partial(ops.sum, dims=[1, -1]), "repeats"),
        (partial(ops.max, dtype=DataType.Float), "no dtype"),
        (partial(ops.var, dims=[0], correction=-1), "at least 0"),
        (partial(ops.var_mean, dims=[0]), "too narrow"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(DefinitionError, match=message):
        run(build, numbered(2, 3, dtype=np.float16))


def torch_var(x, dims, correction):
    with warnings.catch_warnings(action="ignore"):  # of too few degrees of freedom
        return torch.var(torch.from_numpy(x), dims, correction=correction).numpy()


@pytest.mark.parametrize("correction", [0, 1, 3, 9, 0.5])
@pytest.mark.parametrize("shape", [(4, 3), (4, 1), (4, 0)])
def test_variance_divides_by_what_the_correction_leaves(shape, correction):
    x = numbered(*shape) ** 2
    result = run(partial(ops.var, dims=[1], correction=correction), x)
    np.testing.assert_allclose(result, torch_var(x, [1], correction), 1e-6, strict=True)


def test_variance_of_special_values():
    rows = [[1, np.inf, 2], [1, np.nan, 2], [np.inf] * 3, [3e30, -1e30, 7e29], [0.1] * 3]
    x = np.float32(rows)
    assert_same(run(partial(ops.var, dims=[1]), x), torch_var(x, [1], 1))


def test_variance_corrects_for_the_rounding_of_the_mean():
    x = np.float32([2**24 - 1, 2**24 - 2] * 3)  # no float lies between them
    assert run(partial(ops.var, correction=0), x) == 0.25


def test_var_mean_and_welford():
    x = numbered(2, 3, 4, dtype=np.float64) ** 2
    var_mean = partial(ops.var_mean, dims=[0, 2], keepdim=True)
    variance, mean = (run(lambda f, t, at=at: var_mean(f, t)[at], x) for at in range(2))
    np.testing.assert_allclose(variance, x.var((0, 2), ddof=1, keepdims=True), strict=True)
    assert_same(mean, x.mean((0, 2), keepdims=True))
    mean, squares, count = (run(lambda f, t, i=i: ops.welford(f, t, [2])[i], x) for i in range(3))
    assert_same(mean, x.mean(2))
    assert_same(squares, x.var(2) * 4)
    assert_same(count, np.full((2, 3), 4))


def test_a_symbolic_count_needs_no_guard():
    fusion, size = with_symbol(5)
    ops.output(fusion, ops.var(fusion, ops.input(fusion, [size], DataType.Double)))
    assert not fusion.sizes.guards
    assert ops.evaluate(fusion, [np.arange(9.0)])[0] == 7.5


def test_the_remaining_axes_keep_their_order_in_memory():
    fusion, shape = Fusion(), [const(size) for size in (2, 3, 4, 5)]
    x = ops.input(fusion, shape, DataType.Float, Layout.dense(shape, [0, 2, 3, 1]))
    assert ops.output(fusion, ops.sum(fusion, x, [2])).layout.order == (0, 2, 1)
