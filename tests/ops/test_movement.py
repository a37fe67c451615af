import itertools

import numpy as np
import pytest
import torch

from fuser import jit, ops
from fuser.errors import DefinitionError
from fuser.ir import Cat, Fusion, Merge, Resize, Split
from fuser.symbolic import DataType, const, simplify
from tests.ops.building import assert_same, numbered, run, with_symbol

Float = DataType.Float


def transforms(tv):
    return [type(transform) for transform in tv.root_to_logical]


def test_broadcast_inserts_and_expand_stretches():
    x = numbered(3, 1)
    assert_same(run(lambda f, t: ops.broadcast(f, t, [1, 0, 1, 0]), x), x[None, :, None])
    assert_same(run(lambda f, t: ops.expand(f, t, [2, -1, 4]), x), np.tile(x, (2, 1, 4)))
    assert run(lambda f, t: ops.expand(f, t, [3, 0]), x).shape == (3, 0)


def test_broadcast_dims_are_where_the_existing_axes_go():
    x = numbered(3, 1)
    result = run(lambda f, t: ops.broadcast_in_dim(f, t, [3, 2, 4], [0, 2]), x)
    assert_same(result, np.tile(x[:, None], (1, 2, 4)))


def test_squeeze_drops_an_expanded_axis_only_when_asked():
    def build(f, t, **flags):
        return ops.squeeze(f, ops.expand(f, t, [4, 3]), [0], **flags)

    x = numbered(1, 3)
    assert_same(run(lambda f, t: build(f, t, squeeze_expanded=True), x), x[0])
    with pytest.raises(DefinitionError, match="squeeze_expanded"):
        run(build, x)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("broadcast", ([False, True],), "one False for each"),
        ("broadcast_in_dim", ([6, 4], [1, 0]), "permute first"),
        ("expand", ([4, 12],), "only a broadcast axis"),
        ("expand", ([6],), "fewer axes"),
        ("squeeze", ([0],), "size 4, not 1"),
        ("permute", ([0, 0],), "repeats an axis"),
        ("permute", ([0, 2],), "out of range"),
        ("stride_order", ([1, -1],), "repeats an axis"),
        ("reshape", ([5, 5],), "cannot hold"),
        ("reshape", ([5, -1],), "cannot hold"),
        ("reshape", ([0, -1],), "cannot hold"),
        ("reshape", ([-1, -1],), "at most one"),
        ("reshape", ([-2, -12],), "at least 0"),
        ("slice", ([0], [4]), "one for each axis"),
        ("slice", ([-1, 0], [4, 6]), "0 <= start <= end"),
        ("slice", ([3, 0], [2, 6]), "0 <= start <= end"),
        ("slice", ([0, 0], [4, 6], [1, 0]), "at least 1"),
        ("pad", ([1, 1, 1],), "pairs"),
        ("pad", ([0] * 6,), "pairs"),
        ("pad", ([-4, -3],), "size -1"),
        ("pad", ([1, 1], 1), "both must be floats"),
    ],
)
def test_refusals(name, arguments, message):
    with pytest.raises(DefinitionError, match=message):
        run(lambda f, t: ops.OPERATIONS[name](f, t, *arguments), numbered(4, 6))


SHAPES = [(24,), (4, 6), (6, 4), (2, 12), (2, 3, 4), (1, 24), (3, 1, 8, 1), (1, 1, 2, 2, 6)]


def test_reshape_between_any_two_shapes():
    for old, new in itertools.product(SHAPES, repeat=2):
        result = run(lambda f, t, new=new: ops.reshape(f, t, new), numbered(*old))
        assert_same(result, numbered(*new))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ((1, 5, 12), (1, 5, 3, 4), [Split]),
        ((5, 3, 4), (15, 4), [Merge]),
        ((2, 3, 35), (6, 5, 7), [Merge, Split]),
        ((4, 6), (6, 4), [Merge, Split]),
    ],
)
def test_reshape_touches_only_the_axes_that_change(old, new, expected):
    fusion = Fusion()
    assert transforms(ops.reshape(fusion, ops.input(fusion, old, Float), new)) == expected


def test_reshape_follows_logical_order_through_permutes_and_expands():
    x = numbered(3, 1, 2)

    def build(f, t):
        return ops.reshape(f, ops.permute(f, ops.expand(f, t, [3, 4, 2]), [2, 1, 0]), [-1, 6])

    assert_same(run(build, x), x.repeat(4, 1).T.reshape(-1, 6))


def test_the_inferred_size_of_an_empty_tensor_is_zero():
    assert run(lambda f, t: ops.reshape(f, t, [5, -1]), numbered(0, 3)).shape == (5, 0)


def test_every_slice_matches_python():
    x = numbered(7)
    for start, end, step in itertools.product(range(-9, 10), range(-9, 10, 2), (1, 2, 3)):
        bounds = [const(start)], [const(end)], [step]  # as sizes, which wrap
        result = run(lambda f, t, bounds=bounds: ops.slice(f, t, *bounds), x)
        assert_same(result, x[start:end:step])


def test_literal_bounds_clamp():
    x = numbered(4, 6)
    assert_same(run(lambda f, t: ops.slice(f, t, [1, 2], [99, 2**62]), x), x[1:, 2:])
    assert run(lambda f, t: ops.slice(f, t, [9, 0], [12, 6]), x).shape == (0, 6)


def test_a_strided_slice_is_four_transforms():
    fusion = Fusion()
    sliced = ops.slice(fusion, ops.input(fusion, [20], Float), [4], [17], [3])
    assert transforms(sliced) == [Resize, Split, Resize, Merge]


@pytest.mark.parametrize(
    "shrink",
    [
        lambda f, t: ops.slice(f, t, [0, 2], [3, 3]),
        lambda f, t: ops.pad(f, t, [-2, -2]),
        lambda f, t: ops.reshape(f, ops.squeeze(f, ops.pad(f, t, [-2, -2]), [1]), [3, 1]),
    ],
)
def test_an_axis_made_size_one_stretches(shrink):
    x, y = numbered(3, 5), numbered(3, 7)
    assert_same(run(lambda f, a, b: ops.add(f, shrink(f, a), b), x, y), x[:, 2:3] + y)


@pytest.mark.parametrize("shape", [(3, 4), (3, 1), (1, 4), (0, 4)])
@pytest.mark.parametrize("widths", [[2, 1], [1, 0, 0, 2], [-1, 3], [1, -1], [0, 0]])
def test_pad_widths_start_at_the_last_axis(shape, widths):
    x = numbered(*shape)
    grown = torch.nn.functional.pad(torch.from_numpy(x), [max(n, 0) for n in widths], value=0.5)
    expected = grown[:, max(-widths[0], 0) : grown.shape[1] + min(widths[1], 0)].numpy()
    assert_same(run(lambda f, t: ops.pad(f, t, widths, 0.5), x), expected)


def test_an_expanded_axis_is_padded_with_zeros_by_default():
    result = run(lambda f, t: ops.pad(f, ops.expand(f, t, [3]), [1, 2]), numbered(1))
    assert_same(result, np.array([0, 1, 1, 1, 0, 0], np.float32))


@pytest.mark.parametrize("widths", [(2, 0, 1), (0, 3), (0, 0), (1, 1), (0, 1), (4,)])
@pytest.mark.parametrize("manual", [False, True])
def test_cat_takes_empty_and_unit_pieces(widths, manual):
    pieces = [numbered(2, width) * 10**at for at, width in enumerate(widths)]

    def build(f, *tensors):
        if manual:  # the padding's value must not show
            tensors = [
                ops.pad(f, t, [sum(widths[:at]), sum(widths[at + 1 :])], 9.0)
                for at, t in enumerate(tensors)
            ]
        return ops.cat(f, tensors, -1, manual_padding=manual)

    assert_same(run(build, *pieces), np.concatenate(pieces, 1))


def test_cat_keeps_negative_zero_and_contains_nan():
    a, b = np.array([-0.0, np.nan], np.float32), np.array([-0.0, 1.0], np.float32)
    result = run(lambda f, *ts: ops.cat(f, ts), a, b)
    assert result.tobytes() == np.concatenate([a, b]).tobytes()


@pytest.mark.parametrize(
    ("other", "message"),
    [(numbered(2, 3, dtype=np.float64), "one type"), (numbered(1, 3), "disagree")],
)
def test_cat_neither_promotes_nor_broadcasts(other, message):
    with pytest.raises(DefinitionError, match=message):
        run(lambda f, *ts: ops.cat(f, ts, 1), numbered(2, 3), other)


@pytest.mark.parametrize("widths", [[0, 2], [1, 1], None])
def test_manually_padded_pieces_must_lie_end_to_end(widths):
    def build(f, a, whole):
        second = whole if widths is None else ops.pad(f, a, widths)
        return ops.cat(f, [ops.pad(f, a, [0, 2]), second], manual_padding=True)

    with pytest.raises(DefinitionError, match="end to end"):
        run(build, numbered(2), numbered(4))


def test_a_symbolic_outer_axis_passes_through_everything_with_no_guard():
    fusion, n = with_symbol(5)
    x = ops.reshape(fusion, ops.input(fusion, [1, n, 24], Float), [1, n, -1, 8])
    x = ops.slice(fusion, ops.permute(fusion, x, [0, 2, 1, 3]), [0] * 4, [1, 3, n, 8], [1, 1, 1, 2])
    x = ops.cat(fusion, [x, ops.pad(fusion, ops.neg(fusion, x), [0, 0, 1, 0])], 2)
    assert isinstance(x.definition, Cat)
    x = ops.output(fusion, ops.reshape(fusion, x, [3, -1]))
    assert x.shape == (const(3), simplify(n * 8 + 4))
    assert not fusion.sizes.guards

    data = numbered(1, 9, 24)
    part = data.reshape(9, 3, 8).transpose(1, 0, 2)[..., ::2]
    expected = np.concatenate([part, np.zeros_like(part[:, :1]), -part], 1).reshape(3, -1)
    assert_same(ops.evaluate(fusion, [data])[0], expected)


def test_padding_whose_constants_are_stored_as_an_interleave_does_not_abort_llvm():
    x = torch.tensor([[[3.0, 7.0]]], dtype=torch.float64)

    def padded(x):
        return torch.nn.functional.pad(x, (-1, 3, 16, 3), value=0.5)

    torch.testing.assert_close(jit(padded)(x), padded(x))
