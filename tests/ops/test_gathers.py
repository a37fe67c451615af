"""Iota and the gathers, and how far up the graph a gather moves."""

from functools import partial

import numpy as np
import pytest
import torch

from fuser import ops
from fuser.errors import DefinitionError, InputError
from fuser.ir import Fusion, Gather
from fuser.symbolic import DataType
from tests.ops.building import TYPES, assert_same, numbered, run


def indices(shape, below, dtype=np.int64):
    return np.random.default_rng(0).integers(0, below, shape).astype(dtype)


@pytest.mark.parametrize("length", [0, 1, 7])
def test_iota(length):
    assert_same(run(partial(ops.iota, length=length)), np.arange(length))
    narrow = run(partial(ops.iota, length=length, start=5, step=-2, dtype=DataType.Int8))
    assert_same(narrow, (5 - 2 * np.arange(length)).astype(np.int8))
    halves = run(partial(ops.iota, length=length, start=1.0, step=0.5, dtype=DataType.Half))
    assert_same(halves, (1 + np.arange(length) / 2).astype(np.float16))


@pytest.mark.parametrize(
    "keywords",
    [{"start": 0.5}, {"step": 2, "dtype": DataType.Float}, {"dtype": DataType.Bool}],
)
def test_iota_counts_in_its_own_category(keywords):
    with pytest.raises(DefinitionError, match="iota"):
        run(partial(ops.iota, length=3, **keywords))


@pytest.mark.parametrize("shape", [(3, 9, 5), (2, 9, 5), (1, 1, 4), (3, 0, 5), (0, 2, 5)])
def test_gather_has_the_shape_of_its_index(shape):
    x, index = numbered(3, 4, 5), indices(shape, 4)
    expected = torch.gather(torch.from_numpy(x), 1, torch.from_numpy(index)).numpy()
    assert_same(run(partial(ops.gather, dim=-2), x, index), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_take_along_axis_broadcasts_either_side(dtype):
    x, index = numbered(1, 4, 5), indices((3, 2, 1), 4, dtype)
    result = run(partial(ops.take_along_axis, dim=1), x, index)
    assert_same(result, np.take_along_axis(x, index, 1))


@pytest.mark.parametrize("shape", [(), (0,), (1,), (6,)])
def test_index_select_keeps_the_axis(shape):
    x, index = numbered(3, 4, 5), indices(shape, 4)
    assert_same(run(partial(ops.index_select, dim=1), x, index), x[:, index.reshape(-1)])


@pytest.mark.parametrize(
    ("name", "source", "index", "message"),
    [
        ("gather", (3, 4), indices((4, 4), 4), "larger only"),
        ("gather", (3, 4), indices(4, 4), "rank"),
        ("gather", (3, 4), numbered(3, 4), "integer"),
        ("gather", (3, 0), indices((3, 1), 1), "is empty"),
        ("take_along_axis", (3, 4), indices((2, 4), 4), "disagree"),
        ("index_select", (3, 4), indices((2, 2), 4), "only one"),
    ],
)
def test_refusals(name, source, index, message):
    with pytest.raises(DefinitionError, match=message):
        run(partial(ops.OPERATIONS[name], dim=1), numbered(*source), index)


def repeated_column(f, x):
    return ops.expand(f, ops.sum(f, x, [1], keepdim=True), [4, 4])


def with_transposes(f, x):
    for _ in range(40):
        x = ops.maximum(f, x, ops.permute(f, x, [1, 0]))
    return x


def long_chain(f, x):
    for _ in range(1500):
        x = ops.neg(f, x)
    return x


def through_unit_axes(f, x):
    wide = ops.permute(f, ops.broadcast(f, x, [False, True, False]), [2, 0, 1])
    return ops.squeeze(f, ops.neg(f, wide), [2])


# How to make a source from a 4 x 4 input, and what defines each tensor that is then gathered.
SOURCES = {
    "normalised": (lambda f, x: ops.sub(f, x, repeated_column(f, x)), [None]),
    "shared": (lambda f, x: ops.mul(f, ops.abs(f, x), ops.set(f, x)), [None]),
    "transposes": (with_transposes, [None, None]),
    "long chain": (long_chain, [None]),
    "unit axes": (through_unit_axes, [None]),
    "broadcast": (repeated_column, []),
    "full": (lambda f, x: ops.full(f, [4, 4], 2.0, DataType.Float), []),
    "padded": (lambda f, x: ops.neg(f, ops.pad(f, x, [1, -1])), ["pad"]),
    "cut": (lambda f, x: ops.neg(f, ops.segment_set(f, x)), ["segment_set"]),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_gather_moves_up_to_the_inputs(name):
    make, sources = SOURCES[name]
    x, index = numbered(4, 4) * 7 % 11, indices((4, 3), 4)

    def build(fusion, x, index):
        return ops.gather(fusion, make(fusion, x), index, 1)

    assert_same(run(build, x, index), np.take_along_axis(run(make, x), index, 1))
    fusion = Fusion()
    ops.output(
        fusion, build(fusion, *(ops.input(fusion, a.shape, TYPES[a.dtype]) for a in (x, index)))
    )
    read = [expr.operands[0].definition for expr in fusion.exprs if isinstance(expr, Gather)]
    assert [expr and expr.name for expr in read] == sources
    for bad in (-1, 4):
        index[2, 1] = bad
        with pytest.raises(InputError, match="out of range"):
            run(build, x, index)


def test_selecting_from_an_outer_sum_reads_the_vectors():
    def build(fusion, column, index):
        table = ops.add(fusion, column, ops.iota(fusion, 5))
        return ops.index_select(fusion, table, index, 1)

    column, index = numbered(3, 1, dtype=np.int64), indices(7, 5)
    assert_same(run(build, column, index), column + index)
