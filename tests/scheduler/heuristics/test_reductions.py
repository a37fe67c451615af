"""Reductions under the automatic scheduler: what fuses, what is cut, and how it fills a machine."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import fuser
from fuser import ParallelType
from fuser.lower.kernel import For, If, roots
from fuser.scheduler import analyze, choose, partition
from fuser.symbolic import TRUE, Op
from fuser.target import H100
from tests.scheduler.heuristics.choosing import AVX512


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def run(function, *inputs, device):
    """The program, after checking it against PyTorch in float64."""
    program = fuser.jit(function).compile(*inputs, device=device)
    expected = function(*(x.double() for x in inputs))
    expected = expected if isinstance(expected, tuple) else (expected,)
    for result, wanted in zip(program(*inputs), expected, strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=1e-4, atol=1e-3)
    return program


def statements(body):
    for stmt in body:
        yield stmt
        if isinstance(stmt, For | If):
            yield from statements(stmt.body)


def rotate(x):
    half = x.shape[-1] // 2
    return x + torch.cat([-x[..., half:], x[..., :half]], -1)


def rms(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


ONE_KERNEL = {
    "a norm and then RoPE": lambda x: rotate(rms(x)),
    "RoPE and then a norm": lambda x: rms(rotate(x)),
    "strided slices, a cat, a layer norm": lambda x: functional.layer_norm(
        torch.cat([x[..., 1::2], x[..., 0::2]], -1), x.shape[-1:]
    ),
    "a sum over repeats and then RoPE": lambda x: rotate(x.sum(1)),
    "a pad of a sum of a pad": lambda x: functional.pad(functional.pad(x, (3, 1)).sum(-1), (1, 2)),
    "a group norm": lambda x: rms(x.reshape(9, 2, -1)).reshape(x.shape) * x[0],
    "a softmax down columns": lambda x: torch.softmax(x, 1),
    "a sum of row maxima": lambda x: x.amax(-1).sum(1),
    "three norms": lambda x: rms(torch.softmax(rms(x), -1) + x),
}


@pytest.mark.parametrize("width", [6, 96, 250])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_reductions_and_resizes_share_a_kernel(name, width, device):
    assert len(run(ONE_KERNEL[name], noise(9, 4, width), device=device).kernels) == 1


def test_a_bias_is_loaded_after_the_loop_of_the_reduction_that_it_follows(device):
    inputs = noise(200, 8192 * 5), noise(200)
    program = fuser.jit(lambda x, bias: x.sum(1) + bias).compile(*inputs, device=device)

    order = list(statements(program.kernels[0].ir.body))
    loops = [at for at, x in enumerate(order) if isinstance(x, For) and x.reductions]
    end = max(at + len(list(statements(order[at].body))) for at in loops)
    (bias,) = (
        at
        for at, x in enumerate(order)
        if getattr(x, "op", None) is Op.LOAD and x.operands[0].arg == "T1"
    )
    assert bias > end


def test_a_norm_returns_its_statistics_from_the_same_pass():
    x = noise(40, 512)
    program = run(lambda x: (x - x.mean(-1, keepdim=True), x.mean(-1)), x, device="sim")
    assert program.kernels[0].executable.counts.total.bytes_loaded == x.nbytes


@pytest.mark.parametrize("shape", [(3, 1 << 22), (1 << 21, 8), (1 << 18, 48)])
@pytest.mark.parametrize("axis", [0, 1])
def test_few_long_rows_and_many_short_ones_fill_the_machine(shape, axis):
    def blocks_and_threads(target):
        fusion = fuser.jit(lambda x: x.sum(axis)).bind([torch.empty(shape)])
        first = partition(fusion, target).kernels[0]
        blocks = first.model.fusion.outputs[0].loop[0]
        assert blocks.parallel is ParallelType.grid_x
        return blocks.extent.arg, math.prod(first.params.block)

    blocks, threads = blocks_and_threads(H100)
    assert blocks >= 132 and blocks * threads >= 132 * 256
    assert blocks_and_threads(replace(AVX512, processors=16))[0] >= 16


@pytest.mark.parametrize("shape", [(300_001,), (3, 100_003), (70_001, 5)])
def test_a_reduction_across_blocks_is_two_kernels_with_the_same_bits_each_time(shape, device):
    x = noise(*shape)
    program = run(lambda x: x.sum(max(range(x.ndim), key=shape.__getitem__)), x, device=device)

    if device != "cpu" or shape[0] != 3:  # three rows may be enough for this machine's cores
        assert len(program.kernels) == 2
        assert "partial results" in program.explain()
    assert all(torch.equal(program(x)[0], program(x)[0]) for _ in range(3))


@pytest.mark.parametrize("name", ["x", "x_partial"])
def test_a_long_reduction_is_divided_once_whatever_its_operand_is_named(name):
    fusion = fuser.jit(lambda x: x.sum()).bind([torch.empty(1 << 22)])
    fusion.inputs[0].name = name
    assert len(partition(fusion, H100).kernels) == 2


def test_normalising_rows_and_then_columns_is_cut_with_a_reason(device):
    def sinkhorn(x):
        for axis in (0, 1, 0, 1):
            x = x / x.sum(axis, keepdim=True)
        return x

    program = run(sinkhorn, noise(60, 700).abs(), device=device)

    assert len(program.kernels) > 1
    assert program.explain().count("because") >= len(program.kernels) - 1


def test_a_tail_is_peeled_off_the_loop_of_a_reduction():
    program = run(lambda x: x.sum(1), noise(4, 1003), device="cpu")

    loops = [x for x in statements(program.kernels[0].ir.body) if isinstance(x, For)]
    loads = [x for x in roots(loops[-1].body) if x.op is Op.LOAD]
    assert loops[-1].reductions
    assert loads
    assert all(x.operands[2] is TRUE for x in loads)


def test_softmax_keeps_its_exponentials_on_a_cpu():
    program = run(lambda x: torch.softmax(x, -1), noise(8, 2048), device="cpu")
    assert [array.size.arg for array in program.kernels[0].ir.arrays] == [2048]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(64, 128), (101, 67)])
def test_a_transpose_is_tiled(shape, dtype, device):
    a, b = noise(*shape).to(dtype), noise(*shape[::-1]).to(dtype)

    program = fuser.jit(lambda a, b: torch.maximum(a, b.t())).compile(a, b, device=device)

    assert torch.equal(program(a, b)[0], torch.maximum(a, b.t()))
    kernel = program.kernels[0]
    if device != "cpu":
        (tile,) = kernel.ir.arrays
        assert tile.shared
    elif shape == (64, 128):
        assert "gather" not in kernel.source


def test_a_long_chain_of_norms_is_cut_into_parts_of_bounded_size():
    def chain(x):
        for _ in range(40):
            x = rms(x) + 1
        return x

    x = noise(4, 32)
    program = fuser.jit(chain).compile(x)

    torch.testing.assert_close(program(x)[0], chain(x))
    assert 1 < len(program.kernels) <= 10


def test_a_reduction_is_not_covered_with_the_loads_of_a_branch_around_it():
    """Only inside the branch for whole tiles do the loads after the last element exist."""
    function = fuser.jit(lambda x: x.long() - x.long().sum())

    for size in (6, 10, 254, 258):
        x = torch.ones(2 * size - 1, dtype=torch.bool)[::2]
        (result,) = function.compile(x, device="sim", symbolic_axes=[(0, 0)])(x)
        assert result.tolist() == [1 - size] * size


def test_an_expanded_result_that_goes_through_memory(device):
    def function(x):
        return x * x.amax(0, keepdim=True).expand(x.shape).sum(1, keepdim=True)

    run(function, noise(33, 9000), device=device)


def test_short_rows_do_not_take_the_block_of_long_ones():
    x = noise(20_000, 8)
    program = run(lambda x: (torch.softmax(x, 1), x.sum()), x, device="sim")

    threads = sum(k.ir.grid[0].arg * math.prod(k.ir.block) for k in program.kernels)
    assert threads < x.numel()


def test_a_reduction_of_a_reshape_that_merges_a_repeat(device):
    def function(x):
        return x[:, None].expand(70, 86, 51).reshape(70, -1).sum(0)

    run(function, noise(70, 51), device=device)


def test_a_sum_over_three_merged_axes_keeps_its_lanes_along_the_channels(device):
    x = noise(8, 23, 23, 64).permute(0, 3, 1, 2)

    program = run(lambda x: x.sum((0, 2, 3)), x, device=device)

    assert len(program.kernels) == 2
    for kernel in program.kernels:
        ((plan,),) = (nest.reductions for nest in kernel.params.nests)
        assert bool(plan.together) == (device != "cpu") != bool(plan.alone)
        kinds = {x.parallel.name for x in (plan.alone or plan.together).loops}
        assert kinds <= {"serial", "unroll", "block_y", "block_z"}


def test_a_large_softmax_down_columns_is_written_along_its_rows():
    program = run(lambda x: x.softmax(0), noise(300, 1001), device="cpu")

    assert "go down columns" in program.explain()
    assert not any(nest.reductions for nest in program.kernels[-1].params.nests)


def test_nests_add_a_sum_that_they_share_in_one_order():
    def function(x):
        total = x.sum(0)
        return total, total.amax()

    params = choose(analyze(fuser.jit(function).bind([torch.empty(50, 64)])), AVX512)

    first, second = (nest.reductions[0] for nest in params.nests)
    assert first == second and first.alone
