from dataclasses import replace

import numpy as np
import pytest

import fuser
from fuser import FusionDefinition
from fuser.runtime.gpu.simulator import SimDevice
from fuser.target import H100
from tests.scheduler.limited import compile_within


def noise(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def rotations(x, layers, cat):
    for _ in range(layers):
        x = x * 0.5 + cat([-x[:, 8:], x[:, :8]], -1)
    return x


@pytest.mark.parametrize(("layers", "kernels"), [(1, 1), (3, 1), (4, 2), (20, 7)])
def test_stacked_rotations_are_cut_past_the_budget_of_copies(layers, kernels, device):
    x = noise(5, 16)

    program = fuser.jit(lambda x: rotations(x, layers, fuser.cat)).compile(x, device=device)

    np.testing.assert_array_equal(program(x)[0], rotations(x, layers, np.concatenate))
    assert len(program.kernels) == kernels
    assert program.explain().count("over the budget") == kernels - 1


def test_many_slices_of_an_input_are_never_cut(device):
    def pieces(x, cat):
        return cat([x[:, at : at + 2] for at in range(30)], -1)

    x = noise(3, 32)
    program = fuser.jit(lambda x: pieces(x[1:], fuser.cat)).compile(x, device=device)

    np.testing.assert_array_equal(program(x)[0], pieces(x[1:], np.concatenate))
    assert len(program.kernels) == 1


@pytest.mark.parametrize(("shared", "kernels"), [(True, 1), (False, 2)])
def test_outputs_of_different_shapes_share_a_kernel_if_they_share_an_input(shared, kernels, device):
    a, b, w, v = noise(5, 7), noise(3, 2, 7), noise(7), noise(7) + 1
    function = fuser.jit(lambda a, b, w, v: (a * w, b + (w if shared else v)))

    program = function.compile(a, b, w, v, device=device)

    first, second = program(a, b, w, v)
    np.testing.assert_array_equal(first, a * w)
    np.testing.assert_array_equal(second, b + (w if shared else v))
    assert len(program.kernels) == kernels


def test_an_output_that_is_also_a_cut_is_stored_once(device):
    x = noise(4, 5)
    with FusionDefinition() as fd:
        t = fd.from_pytorch(x)
        middle = fd.ops.segment_set(t + 1.0)
        fd.add_output(middle * t)
        fd.add_output(middle)

    program = fd.compile([x], device)

    np.testing.assert_array_equal(program(x), [(x + 1) * x, x + 1])
    assert [sum(b.written for b in kernel.ir.buffers) for kernel in program.kernels] == [1, 1]
    assert "segment_set" in program.explain()


def neighbours(x, i, j):
    y = x * 2
    return [y[:, i, j] + y[:, i - 1, j] + y[:, i, j - 1]]


@pytest.mark.parametrize(
    ("f", "copies"),
    [
        (lambda x, i, j: [x[:, i, j]], 0),
        (lambda x, i, j: [x[i, j] + x[0, 0], x[:4] * 2], 0),
        (lambda x, i, j: [x.reshape(-1, 2)[i * 9] + x[:4].reshape(-1, 2)[j * 3]], 0),
        (lambda x, i, j: [x.swapaxes(0, 2)[i, j]], 1),  # no stride merges these axes
        (lambda x, i, j: [x[1:][i, j]], 1),
        (lambda x, i, j: [y := x.reshape(6, 42), y.reshape(-1)[i * 20]], 0),
        (lambda x, i, j: [y := x + 1, y[i, j]], 1),
        (neighbours, 1),
    ],
)
def test_a_gather_reads_a_view_without_copying_it(f, copies, device):
    function = fuser.jit(f)
    i, j = np.array([0, 4, -1, 2]), np.array([5, 0, -2, 3])
    for x in (noise(6, 6, 7), noise(6, 7, 6), noise(6, 6, 14)[..., ::2]):
        program = function.compile(x, i, j, device=device)
        for result, expected in zip(program(x, i, j), f(x, i, j), strict=True):
            np.testing.assert_array_equal(result, expected)
    assert program.explain().count("cut at") == copies


def test_slices_of_one_row_can_be_cut_side_by_side(device):
    def stencil(x, pad):
        padded = pad(x)
        for row, column in [(2, 2), (2, 2), (2, 1), (0, 1), (0, 1), (2, 2), (0, 1), (1, 0)]:
            x = x + padded[row : row + 1, column : column + 1024]
        return x

    x = noise(1, 1024)
    program = compile_within(
        lambda x: stencil(x, lambda x: fuser.pad(x, [1] * 4)), [x], device, depth=5
    )

    np.testing.assert_array_equal(program(x)[0], stencil(x, lambda x: np.pad(x, 1)))


def test_partial_column_sums_whose_chunks_are_an_axis_of_the_rows():
    def function(x):
        return x - x.max(-1, keepdims=True), x.sum((0, 1))

    device = SimDevice(replace(H100, processors=1, parallel_work=1024))
    x = np.random.default_rng(0).integers(-9, 9, (2, 128, 128)).astype(np.float32)
    for ours, theirs in zip(fuser.jit(function, device=device)(x), function(x), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_one_loaded_index_along_a_symbolic_axis_is_no_size():
    """The sum gives that axis a bound, from which the index is known not to be negative."""
    x, index = np.arange(24, dtype=np.float32).reshape(4, 6), np.array([5])
    function = fuser.jit(lambda x, index: (fuser.index_select(x, 1, index), x.sum(1)), device="sim")
    program = function.compile(x, index, symbolic_axes=[(0, 0), (0, 1)])
    np.testing.assert_array_equal(program(x, index)[0], x[:, 5:])
