"""GPU kernels that only move data: right at awkward sizes, and near a copy's time by estimate."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import fuser
from fuser.lower.gpu import length
from fuser.lower.kernel import roots
from fuser.runtime.gpu.simulator import SimDevice
from fuser.scheduler.params import Loop, Params, Split, Tiling
from fuser.symbolic import Op, walk
from fuser.target import A100, H100, RTX_4090, T4
from tests.scheduler.limited import compile_within
from tools.sweep import judge

BF16, F32, F64, I8 = torch.bfloat16, torch.float32, torch.float64, torch.int8
# With one multiprocessor, small tensors get the schedules that an H100 gives to large ones.
SMALL = SimDevice(replace(H100, processors=1))


def noise(*shape, dtype=F32):
    return (torch.randn(shape) * 20).to(dtype)


def every_axis(inputs):
    return [(at, axis) for at, x in enumerate(inputs) for axis, n in enumerate(x.shape) if n > 1]


def checked(function, *inputs, symbolic=False, device=SMALL):
    axes = every_axis(inputs) if symbolic else ()
    program = fuser.jit(function).compile(*inputs, device=device, symbolic_axes=axes)
    expected = function(*inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    torch.testing.assert_close(tuple(program(*inputs)), expected)
    return program


def transpose(x):
    return (x.transpose(-1, -2) + 1).contiguous()


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((131, 301), BF16),
        ((302, 136), BF16),
        ((701, 72), BF16),
        ((3, 2900), BF16),
        ((2901, 3), F32),
        ((34, 333), F32),
        ((5, 96, 49), BF16),
        ((67, 3, 49), F32),
        ((67, 49, 24), BF16),
        ((130, 77), I8),
        ((37, 50), F64),
    ],
)
def test_a_transpose_is_turned_in_shared_memory_at_any_size(shape, dtype, symbolic):
    (kernel,) = checked(transpose, noise(*shape, dtype=dtype), symbolic=symbolic).kernels
    assert any(x.shared for x in kernel.ir.arrays)


@pytest.mark.parametrize("dtype", [F32, BF16, F64])
def test_a_large_tile_is_a_line_by_a_line_and_a_bank_more(dtype):
    (tile,) = checked(transpose, noise(128, 192, dtype=dtype)).kernels[0].ir.arrays
    side = 128 // dtype.itemsize
    assert tile.size.arg == side * (side + max(1, 4 // dtype.itemsize))


@pytest.mark.parametrize("card", [A100, RTX_4090, T4], ids=lambda x: x.name)
def test_transposed_inputs_fit_the_shared_memory_of_any_card(card):
    def total(*xs):
        return sum(x[1:, 3:].t() for x in xs).contiguous()

    inputs = [noise(96, 98, dtype=BF16).round() % 8 for _ in range(5)]
    (kernel,) = checked(total, *inputs, device=SimDevice(replace(card, processors=1))).kernels
    assert 0 < kernel.executable.binary.shared_bytes <= card.shared_bytes


def test_channels_move_with_their_pixels():
    for shape in (37, 45, 3), (5, 20, 33, 9):
        program = checked(lambda x: x.transpose(-2, -3).contiguous(), noise(*shape, dtype=BF16))
        assert any(x.shared for x in program.kernels[0].ir.arrays)


def test_an_output_across_the_others_has_its_own_kernel():
    program = checked(lambda x: (x + 1, transpose(x), x.amax(1)), noise(260, 256))
    assert [any(x.shared for x in k.ir.arrays) for k in program.kernels].count(True) == 1


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("join", "count", "shape"),
    [
        (lambda xs: torch.cat(xs), 13, (3, 701)),
        (lambda xs: torch.cat(xs, 1) * 2, 12, (301, 3)),
        (lambda xs: torch.stack(xs, 1), 9, (70, 24)),
        (lambda xs: torch.stack(xs, 2), 20, (5, 131)),
    ],
    ids=["odd", "thin", "stacked", "interleaved"],
)
def test_a_thread_takes_the_same_place_in_all_equal_pieces(join, count, shape, symbolic):
    pieces = [noise(*shape, dtype=BF16) for _ in range(count)]
    (kernel,) = checked(lambda *xs: join(xs), *pieces, symbolic=symbolic).kernels
    assert not any(x.op is Op.WHERE and x.dtype.is_float for x in walk(roots(kernel.ir.body)))


@pytest.mark.parametrize(("join", "symbolic"), [(torch.stack, False), (torch.cat, True)])
def test_over_64_equal_pieces_need_no_temporary(join, symbolic):
    (kernel,) = checked(lambda *xs: join(xs), *noise(65, 33), symbolic=symbolic).kernels
    assert not any(x.op is Op.WHERE and x.dtype.is_float for x in walk(roots(kernel.ir.body)))


@pytest.mark.parametrize("grain", [1, 4])
def test_a_block_loads_only_from_its_own_pieces(grain):
    lengths = 700, 3, 5, 1301, 512, 900, 1, 2047, 640, 777, 1100, 515, 998
    pieces = [noise(n * grain) for n in lengths]
    (kernel,) = checked(lambda *xs: torch.cat(xs) + 1, *pieces).kernels
    assert kernel.source.count("} else {") >= 8


@pytest.mark.parametrize("columns", [2, 3, 7, 49, 1001])
def test_vectors_straddle_symbolic_rows_with_one_division(columns):
    def shifted(x, column, row):
        return x * column + row

    inputs = noise(601, columns, dtype=BF16).sign(), noise(601, 1), noise(columns)
    (kernel,) = checked(shifted, *inputs, symbolic=True).kernels
    assert max(kernel.executable.counts.total.stores) == 16
    assert len(re.findall(r" / n\d", kernel.source)) <= 2  # one is for the last vector


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (transpose, [(3001, 2001)]),
        (transpose, [(100_001, 72)]),
        (transpose, [(3, 2_000_001)]),
        (transpose, [(512, 256, 49)]),
        (lambda x, bias: x + bias, [(3_000_001, 3), (3,)]),
        (lambda x, mean: x - mean, [(128, 1024, 7, 7), (1024, 1, 1)]),
        (lambda *xs: torch.cat(xs, 1), [(2000, 162)] * 24),
        (lambda *xs: torch.cat(xs, 1), [(200_001, 3)] * 12),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_the_estimate_is_near_a_copy(function, shapes, symbolic):
    inputs = [torch.empty(shape, dtype=BF16) for shape in shapes]
    result = judge(function, inputs, symbolic)
    assert result.ratio < 1.4
    assert [x.ir.index_bits for x in result.program.kernels] == [32]


def test_small_symbolic_images_share_a_tile():
    (kernel,) = judge(transpose, [torch.empty(30_000, 49, 3, dtype=BF16)], True).program.kernels
    assert kernel.sizes.estimate(kernel.ir.grid[0]) <= 30_000 // 8


@pytest.mark.parametrize("threads", [1, 24, 1024])
def test_a_tile_is_right_under_other_parameters(threads):
    x = noise(3, 37, 50)
    (kernel,) = checked(transpose, x).kernels
    (nest,) = kernel.params.nests
    by_rows = Tiling((), (Loop(1, fuser.ParallelType.block_x), Loop(0)))
    for turned in nest.turned, by_rows, None:
        params = Params((threads, 1, 1), (replace(nest, turned=turned),))
        torch.testing.assert_close(
            fuser.jit(transpose, device=SMALL, params=params)(x), transpose(x)
        )


def test_a_large_symbolic_transpose_keeps_32_bits_and_whole_stores():
    for rows, bits in (1 << 14, 32), (1 << 18, 64):
        x = np.lib.stride_tricks.as_strided(np.zeros(4, "f4"), (rows, 1 << 13), (4 << 13, 4))
        function = fuser.jit(lambda x: (x.T * 2).copy())  # which is compiled, and never run
        (kernel,) = function.compile(x, device="sim", symbolic_axes=every_axis([x])).kernels
        assert kernel.ir.index_bits == bits
        assert "st.global.f32" not in kernel.executable.binary.ptx


def test_transposes_of_many_sizes_share_a_few_programs():
    function, before = fuser.jit(transpose, device=SMALL), fuser.cache_info().compiles
    for rows in range(40, 400, 23):
        x = noise(rows, 500 - rows)
        torch.testing.assert_close(function(x), transpose(x))
    assert fuser.cache_info().compiles - before <= 4


def test_a_symbolic_schedule_for_small_tensors_is_not_given_large_ones():
    for function in transpose, lambda x: x[:, 1:] + 1:
        small = torch.empty(50, 70, dtype=BF16)
        program = fuser.jit(function).compile(small, device="sim", symbolic_axes=[(0, 0), (0, 1)])
        (kernel,) = judge(function, [torch.empty(2050, 4070, dtype=BF16)], True).program.kernels
        assert kernel.params != program.kernels[0].params


@pytest.mark.parametrize("widths", [[8] * 25, [16, 8, 24, 8, 32, 8, 16, 40, 8, 8, 24, 8]])
def test_a_block_takes_no_more_rows_of_a_cat_than_it_can_store_in_order(widths):
    def function(*pieces):
        return torch.cat(pieces, 1)

    checked(function, *(noise(200, n, dtype=BF16) for n in widths), device=SMALL)
    assert judge(function, [torch.empty(1 << 18, n, dtype=BF16) for n in widths]).ratio < 1.2


def turned_softmax(x, axes):
    """A rotation, an interleave and a softmax: each element reads many places, by seams."""
    half, y = x.shape[-1] // 2, x.float()
    y = y * 2 + torch.cat([-y[..., half:], y[..., :half]], -1)
    even, odd = y[..., 0::2], y[..., 1::2]
    y = torch.stack([even - odd, odd + even], -1).flatten(-2) / 64
    powers = (y - y.amax(axes, keepdim=True)).exp()
    return (powers / powers.sum(axes, keepdim=True)).to(x.dtype)


@pytest.mark.parametrize("axes", [(0, 1), (1, 2)])
def test_a_kernel_is_of_bounded_length(axes):
    x = noise(4, 8, 96, dtype=BF16)
    program = checked(lambda x: turned_softmax(x, axes), x, symbolic=True, device="sim")
    assert max(kernel.source.count("\n") for kernel in program.kernels) < 1500


def test_many_lanes_of_states_are_of_bounded_length():
    x, function = noise(2, 40, 64, dtype=F64), lambda x: x[0].var(0) + x[1].var(0)
    (kernel,) = compile_within(function, [x], "sim", two_passes=0).kernels
    (nest,) = kernel.params.nests
    loops = Loop(1, fuser.ParallelType.grid_x), Loop(2, fuser.ParallelType.vectorize)
    plans = [replace(y, alone=Tiling((), (Loop(0),)), together=None) for y in nest.reductions]
    nest = replace(nest, tiling=Tiling((Split(0, 64),), loops), reductions=tuple(plans))
    program = compile_within(function, [x], "sim", (Params((1, 1, 1), (nest,)),), two_passes=0)
    assert "in one pass" in program.explain() and program.kernels[0].source.count("\n") < 500
    torch.testing.assert_close(program(x)[0], function(x))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.softmax(-1), (5, 1000)),
        (lambda x: x.softmax(0), (70, 40)),
        (lambda x: x.var(0), (70, 40)),
        (transpose, (70, 131)),
        (lambda x: turned_softmax(x, (2,)), (3, 5, 64)),
    ],
)
def test_loops_that_stay_loops_give_the_same_values(function, shape, symbolic, monkeypatch):
    monkeypatch.setattr(length, "LONGEST", 0)
    device = SimDevice(replace(H100, processors=2))  # whose programs no other test shares
    checked(function, noise(*shape), symbolic=symbolic, device=device)


@pytest.mark.parametrize("widths", [(3, 11, 1, 7, 16, 5, 9, 2, 13, 4, 10, 6), (31, 57, 9, 44, 70)])
def test_unequal_thin_pieces_are_not_chosen_for_each_element(widths):
    def function(*pieces):
        return torch.cat(pieces, 1)

    eager = SimDevice(replace(SMALL.target, parallel_work=1024))
    checked(function, *(noise(333, n, dtype=BF16) for n in widths), device=eager)
    assert judge(function, [torch.empty(200_000, n, dtype=BF16) for n in widths]).ratio < 1.3


@pytest.mark.parametrize(("grain", "symbolic"), [(1, False), (1, True), (2, False)])
def test_a_thread_loads_long_rows_of_unequal_pieces_through_one_pointer(grain, symbolic):
    pieces = [noise(531, grain * n, dtype=BF16) for n in (31, 1, 57, 9, 44, 1, 70)]
    (kernel,) = checked(lambda *x: torch.cat(x, 1), *pieces, symbolic=symbolic).kernels

    memories = {x.operands[0].op for x in walk(roots(kernel.ir.body)) if x.op is Op.LOAD}
    assert memories == {Op.POINTER}
