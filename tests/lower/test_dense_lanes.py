"""On a CPU, neighbouring elements are moved by whole vectors, whatever the sizes are."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.lower.kernel import FLAG, For, If, loops_in, roots
from fuser.lower.verify import verify
from fuser.runtime.cpu.device import CpuDevice
from fuser.runtime.cpu.llvm import default_target
from fuser.symbolic import DIVISIONS, TRUE, Op, walk


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def compiled(function, *inputs, symbolic=()):
    program = fuser.jit(function).compile(*inputs, symbolic_axes=symbolic)
    torch.testing.assert_close(program(*inputs)[0], function(*inputs))
    return program


def nodes(program):
    return [x for kernel in program.kernels for x in walk(roots(kernel.ir.body))]


@pytest.mark.parametrize(
    ("function", "shape", "symbolic"),
    [
        (torch.tril, (3, 41, 41), ()),
        (torch.tril, (3, 41, 41), [(0, 1), (0, 2)]),
        (lambda x: x.flip(1), (5, 101), ()),
        (lambda x: x.flip(1), (5, 101), [(0, 1)]),
        (lambda x: x[:, ::2] * 2, (5, 402), [(0, 1)]),
        (lambda x: F.batch_norm(x, None, None, training=True), (2, 3, 9, 9), [(0, 2), (0, 3)]),
    ],
)
def test_no_lane_of_a_whole_vector_has_an_offset_of_its_own(function, shape, symbolic):
    found = nodes(compiled(function, noise(*shape), symbolic=symbolic))
    assert not [x for x in found if x.op in DIVISIONS and x.lanes > 1]
    loads = [x for x in found if x.op is Op.LOAD and not x.operands[2].free]
    assert loads and all(x.operands[1].lanes == 1 for x in loads)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_symbolic_cat_has_a_body_for_each_piece(axis):
    def function(*pieces):
        return torch.cat(pieces, axis)

    def pieces(*lengths):
        return [noise(n, 37).movedim(0, axis).contiguous() for n in lengths]

    def pieces_read(body):
        """By each block with no branch or loop in it."""
        arms = [x.body for x in body if isinstance(x, For | If)]
        arms += [x.otherwise for x in body if isinstance(x, If)]
        own = frozenset(x.operands[0] for x in walk(roots(body)) if x.op is Op.LOAD)
        return set().union(*map(pieces_read, arms)) if arms else {own}

    program = compiled(function, *pieces(300, 170, 410), symbolic=[(at, axis) for at in range(3)])
    assert sum(len(x) == 1 for x in pieces_read(program.kernels[0].ir.body)) == 3
    for lengths in (32, 48, 17), (19, 33, 200):
        assert torch.equal(program(*pieces(*lengths))[0], function(*pieces(*lengths)))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_inside_of_a_symbolic_padding_is_loaded_as_it_lies(mode, dtype):
    def function(x):
        return F.pad(x, (17, 3), mode)

    program = compiled(function, noise(5, 300).to(dtype), symbolic=[(0, 1)])
    stored = [x.operands[2] for x in nodes(program) if x.op is Op.STORE]
    assert any(x.op is Op.LOAD and x.operands[1].lanes == 1 < x.lanes for x in stored)
    for length in 18, 31, 47, 48, 62, 129:
        x = noise(5, length).to(dtype)
        assert torch.equal(program(x)[0], function(x))


def test_a_symbolic_flip_serves_every_length(device):
    program = fuser.jit(lambda x: x.flip(1)).compile(
        noise(3, 21), device=device, symbolic_axes=[(0, 1)]
    )
    for length in (2, 16, 17, 1100):
        assert torch.equal(program(noise(3, length))[0], noise(3, length).flip(1))


def test_a_long_row_has_no_mask_in_its_loops():
    pieces = [noise(3, n) for n in (100, 137, 170)]
    (kernel,) = compiled(lambda *xs: torch.cat(xs, 1), *pieces).kernels
    inner = [x for x in loops_in(kernel.ir.body) if not any(isinstance(y, For) for y in x.body)]
    assert len(inner) == len(pieces)
    assert all(sorted(y.op.name for y in x.body if y.lanes > 1) == ["LOAD", "STORE"] for x in inner)


def test_a_check_of_many_lanes_raises_its_flag_once():
    x, index = noise(3, 64), torch.arange(192).view(3, 64) * 7 % 64
    program = compiled(lambda x, index: x.gather(1, index), x, index)
    assert {y.lanes for y in nodes(program) if y.op is Op.STORE and y.operands[0] is FLAG} == {1}
    index[2, 37] = 64
    with pytest.raises(IndexError):
        program(x, index)


def test_a_large_tensor_with_a_short_symbolic_row_is_specialised_and_serves_other_rows():
    def bias(x, b):
        return x + b

    program = compiled(bias, noise(90_000, 3), noise(3), symbolic=[(0, 0), (0, 1), (1, 0)])
    assert [len(kernel.ir.scalars) for kernel in program.kernels] == [1]
    assert torch.equal(program(noise(7, 50), noise(50))[0], noise(7, 50) + noise(50))


def test_a_block_takes_several_symbolic_rows():
    program = compiled(lambda x: F.pad(x, (1, 2)), noise(640, 61), symbolic=[(0, 0), (0, 1)])
    (kernel,) = program.kernels
    assert kernel.sizes.estimate(kernel.ir.grid[0]) <= 640 // 8
    assert torch.equal(program(noise(3, 5000))[0], F.pad(noise(3, 5000), (1, 2)))


@pytest.mark.parametrize("length", [10, 16])
def test_short_rows_that_take_turns_end_with_a_partial_group(length):
    x = noise(300_000 // length // 8 * 8 + 3, length)
    (kernel,) = compiled(lambda x: F.layer_norm(x, (length,)).softmax(-1), x).kernels
    bodies = (y.body for y in loops_in(kernel.ir.body))
    assert max(sum(y.op is Op.SQRT for y in walk(roots(body))) for body in bodies) > 1


@pytest.mark.parametrize("groups", [8, 20])
def test_groups_of_innermost_channels_are_first_reduced_as_columns(groups):
    x = noise(2, 45, 45, 80).permute(0, 3, 1, 2)
    first, *_ = compiled(lambda x: F.group_norm(x, groups), x).kernels
    register = default_target().vector_bytes // 4
    assert max(y.lanes for y in walk(roots(first.ir.body)) if y.op is Op.LOAD) % register == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_one_hot_row_compares_narrow_lanes_and_ignores_far_labels(dtype):
    def one_hot(labels):
        return (torch.arange(200) == labels[:, None]).to(dtype)

    far = [-(2**63), 2**63 - 1, 2**32, 2**32 + 5, 2**16 + 5, 261, -1, 200]
    program = compiled(one_hot, torch.tensor([*range(200), *far]))
    if default_target().masked_bytes:
        assert all(x.operands[0].dtype.bits < 64 for x in nodes(program) if x.op is Op.EQ)


def test_a_long_row_of_windows_has_masks_only_at_its_ends():
    def causal(x, w):
        return F.silu(F.conv1d(x, w, padding=3, groups=3)[..., :1001])

    (kernel,) = compiled(causal, noise(2, 3, 1001), noise(3, 1, 4)).kernels
    *_, along = loops_in(kernel.ir.body)
    assert all(x.operands[2] is TRUE for x in along.body if x.op is Op.LOAD)


def test_a_group_norms_gradient_reads_its_images_twice_by_whole_vectors():
    def gradients(grad, x, mean, weight):
        sizes = 2, 80, 45 * 45, 8
        backward = torch.ops.aten.native_group_norm_backward
        return backward(grad, x, mean, mean, weight, *sizes, [True] * 3)

    x = noise(2, 45, 45, 80).permute(0, 3, 1, 2)
    inputs = x.cos(), x, noise(2, 8), noise(80)
    target = replace(default_target(), l2_bytes=1 << 20)
    program = fuser.jit(gradients, device=CpuDevice(target)).compile(*inputs)
    expected = gradients(*(y.double() for y in inputs))
    torch.testing.assert_close(
        program(*inputs), [y.float() for y in expected], atol=1e-3, rtol=1e-4
    )
    large = [kernel for kernel in program.kernels if kernel.bytes_moved > x.nbytes]
    assert len(large) == 2
    stores = (y for y in walk(roots(large[1].ir.body)) if y.op is Op.STORE)
    assert max(y.lanes for y in stores) * 4 == target.vector_bytes


def test_a_symbolic_reshape_leaves_no_seam():
    def scaled(x, scale):
        return (x.flatten(1) * scale).view(x.shape)

    inputs = noise(3, 20, 21), noise(3, 1)
    (kernel,) = compiled(scaled, *inputs, symbolic=[(0, 1), (0, 2)]).kernels
    assert "merge(1, 2)" in str(kernel.params)


def test_a_reshape_by_a_specialised_size_keeps_its_strides():
    def totals(x):
        return x.reshape(2, 8, 10, int(x.shape[2]) ** 2).sum(-1)

    x = noise(2, 9, 9, 80).permute(0, 3, 1, 2)
    found = nodes(compiled(totals, x, symbolic=[(0, 2), (0, 3)]))
    assert all(y.operands[1].lanes == 1 for y in found if y.op is Op.LOAD)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_statistics_of_short_rows_are_found_first(in_place):
    def norm(x, weight):
        y = x.float()
        y = (y * (y * y).mean(-1, keepdim=True).rsqrt() * weight).to(x.dtype)
        return x.copy_(y) if in_place else y

    x, weight = noise(2, 256, 32).bfloat16(), noise(2, 1, 32)
    expected, program = norm(x.clone(), weight), fuser.jit(norm).compile(x, weight)
    kernel = program.kernels[0]
    verify(kernel.ir)
    assert len(kernel.ir.arrays) == 1
    results = program(x, weight)
    torch.testing.assert_close(x if in_place else results[0], expected)


def test_rows_that_share_their_indices_end_with_a_partial_group():
    def larger(x):
        return F.interpolate(x, scale_factor=1.5)

    (kernel,) = compiled(larger, noise(1, 2, 130, 203)).kernels
    assert "split(1, 4)" in str(kernel.params)
