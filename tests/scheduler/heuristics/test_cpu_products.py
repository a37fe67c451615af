"""Products on a CPU: right at every shape and layout, and scheduled as their sizes call for."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser import ParallelType
from fuser.lower.kernel import roots
from fuser.runtime.cpu.device import CpuDevice
from fuser.runtime.cpu.llvm import assembly, cpu_target, default_target, host_target
from fuser.scheduler.params import Loop, ReductionPlan, Split, Tiling
from fuser.symbolic import Op, walk

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
TOLERANCES = {F16: 2e-3, BF16: 2e-2, F32: 1e-5, F64: 1e-13}
IS_X86 = host_target().triple.startswith("x86")


def fenced(*shape, dtype=F32):
    """A view with NaN all around each matrix, which a read past its end would let in."""
    return F.pad(torch.randn(shape).to(dtype), (3, 18, 1, 17), value=torch.nan)[..., 1:-17, 3:-18]


def matrix(rows, columns, order, dtype=F32):
    return (
        fenced(rows, columns, dtype=dtype) if order == "n" else fenced(columns, rows, dtype=dtype).T
    )


def agrees(function, *inputs, **options):
    """Compare with PyTorch in double precision. Returns the program."""
    program = fuser.jit(function, products="fuser", **options).compile(*inputs)
    check(program, function, inputs)
    return program


def check(program, function, inputs):
    wanted = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    wanted = [wanted] if isinstance(wanted, torch.Tensor) else wanted
    for got, want in zip(program(*inputs), wanted, strict=True):
        room = TOLERANCES.get(got.dtype, 0) * want.abs().max().item()
        torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=room)


def plans(program):
    return [x for kernel in program.kernels for nest in kernel.params.nests for x in nest.products]


SHAPES = [(1, 300, 70), (3, 131, 517), (13, 50, 33), (37, 45, 70), (100, 203, 301), (200, 7, 90)]


@pytest.mark.parametrize("orders", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_every_layout_and_tail(m, n, k, orders):
    program = agrees(torch.matmul, matrix(m, k, orders[0]), matrix(k, n, orders[1]))
    assert len(program.kernels) == len(plans(program)) == 1


@pytest.mark.parametrize("dtype", [F16, BF16, F64])
@pytest.mark.parametrize(("m", "orders"), [(1, "nt"), (5, "nn"), (9, "nt"), (70, "nt"), (70, "tn")])
def test_every_type(m, orders, dtype):
    agrees(torch.matmul, matrix(m, 131, orders[0], dtype), matrix(131, 301, orders[1], dtype))


@pytest.mark.skipif(not IS_X86, reason="these are x86-64's levels")
@pytest.mark.parametrize("level", ["x86-64", "x86-64-v3"])
@pytest.mark.parametrize(("m", "orders"), [(1, "nt"), (5, "nn"), (9, "nt"), (70, "nt"), (70, "tn")])
def test_narrower_machines(m, orders, level):
    a, b = matrix(m, 131, orders[0]), matrix(131, 301, orders[1])
    agrees(torch.matmul, a, b, device=CpuDevice(cpu_target(level)))


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "cores"),
    [(540, 1020, 557, F64, 1), (3648, 736, 247, F64, 2), (1584, 2447, 560, F16, 2)],
)
def test_the_largest_blocks_fit_the_stack_with_their_caches(m, n, k, dtype, cores):
    device = CpuDevice(replace(host_target(), processors=cores))
    agrees(torch.matmul, matrix(m, k, "t", dtype), matrix(k, n, "n", dtype), device=device)


@pytest.mark.parametrize(("m", "orders"), [*itertools.product([1, 6, 40], ["nt", "nn", "tn"])])
def test_integers_are_exact(m, orders):
    a, b = (
        matrix(*x, order).mul(60).to(torch.int8) for x, order in zip([(m, 203), (203, 150)], orders)
    )
    a[0], b[:, 0] = -128, -128
    agrees(lambda a, b: a.int() @ b.int(), a, b)


def rms(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def rotate(x, cos):
    return x * cos + torch.cat([-x[..., 16:], x[..., :16]], -1) * (1 - cos)


def gated(x, w, v):
    h = rms(x, v)
    return F.silu(F.linear(h, w[:96])) * F.linear(h, w[96:])


def roped(x, w, v):
    q, k, values = F.linear(x, w).unflatten(-1, (6, 32)).split([4, 1, 1], -2)
    return rotate(q, v[:32]), rotate(k, v[:32]), values.contiguous()


# Each with its kernels for few rows and for many. There a norm's sum is taken first.
FUSED = {
    "bias and gelu": (lambda x, w, v: F.gelu(F.linear(x, w, v.repeat(3)[:192])), 1, 1),
    "prologues": (lambda x, w, v: F.linear(x.cos() * v, w.sigmoid()), 1, 1),
    "norm": (lambda x, w, v: F.linear(rms(x, v), w), 1, 2),
    "gate and up": (gated, 1, 2),
    "q, k and v": (lambda x, w, v: [F.linear(x, y) for y in w.split([96, 64, 32])], 1, 1),
    "rope": (roped, 1, 1),
    "merged rows": (lambda x, w, v: F.linear(x, w).relu().view(-1), 1, 1),
    "nearest": (lambda x, w, v: (x[..., None, :] - w).square().sum(-1).amin(-1), 1, 1),
    "softmax": (lambda x, w, v: F.linear(x, w).softmax(-1), 1, 1),
    "two in a row": (lambda x, w, v: x + F.linear(x, w).relu() @ w, 2, 2),
}


FEW = (2, 3) if host_target().vector_bytes == 64 else (2, 2)  # rows, up to half a register


@pytest.mark.parametrize("rows", [(1,), FEW, (3, 50)])
@pytest.mark.parametrize("name", FUSED)
def test_prologues_and_epilogues_fuse(name, rows):
    function, few, many = FUSED[name]
    inputs = torch.randn(*rows, 80), torch.randn(192, 80) / 9, torch.randn(80)
    program = agrees(function, *inputs)
    assert len(program.kernels) == (many if rows[-1] > 16 else few)
    assert bool(plans(program)) == ((name, rows) != ("nearest", (1,)))  # which reuses nothing


def test_one_row_is_normalised_by_its_product_in_either_layout():
    inputs = torch.randn(1, 80), torch.randn(80, 192) / 9
    assert len(agrees(lambda x, w: F.layer_norm(x, [80]) @ w, *inputs).kernels) == 1


def test_a_norm_of_long_rows_does_not_make_blocks_pack_all_the_weights():
    def normed(x, w):
        return F.layer_norm(F.linear(x, w), [384])

    program = agrees(normed, torch.randn(256, 1536), torch.randn(384, 1536) / 40)
    assert len(program.kernels) == 2
    assert "too often" in program.explain()


@pytest.mark.parametrize("heads", [40, 37])
def test_tiles_that_overhang_a_block_of_heads_choose_no_terms(heads):
    def function(x, w, tables):
        y = F.linear(x, w).view(8, heads + 9, 64)[:, 5:-4]
        return y + torch.cat([-y[..., 32:], y[..., :32]], -1) * tables

    program = agrees(function, fenced(8, 256), fenced((heads + 9) * 64, 256), torch.randn(8, 1, 64))
    nodes = walk(roots(program.kernels[0].ir.body))
    assert not any(x.op is Op.WHERE and x.operands[1].op is Op.FMA for x in nodes)


def halves(packed):
    return torch.cat([packed & 15, packed >> 4], -1)


def in_turn(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize("unpack", [halves, in_turn])
def test_packed_weights_are_never_written_out(unpack, group, rows):
    def function(x, packed, zero, scale):
        return F.linear(x, ((unpack(packed) - zero) * scale).flatten(1))

    shape = 150, 256 // group
    packed = torch.randint(256, (*shape, group // 2), dtype=torch.uint8)
    program = agrees(function, torch.randn(rows, 256), packed, *torch.rand(2, *shape, 1) * 8)
    assert len(program.kernels) == 1
    assert "gather" not in program.kernels[0].source or rows > 1


@pytest.mark.parametrize("level", [None, "x86-64-v3"][: 1 + IS_X86])
@pytest.mark.parametrize(("m", "dtype"), [(1, BF16), (2, F64), (3, F16), (7, F32), (7, BF16)])
def test_few_long_rows_are_summed_together_in_chunks(m, dtype, level):
    """Small integers add exactly, so a sum in another's place would show."""
    x, w = (matrix(rows, 6077, "n").clamp(-1, 1).round().to(dtype) for rows in (m, 47))
    device = CpuDevice(cpu_target(level) if level else host_target())
    program = fuser.jit(F.linear, products="fuser", device=device).compile(x, w)
    assert program(x, w)[0].equal(F.linear(x.double(), w.double()).to(dtype))


@pytest.mark.skipif(default_target().vector_bytes < 64, reason="these tiles are AVX-512's")
@pytest.mark.parametrize(
    ("widen", "k"),
    [
        (lambda w: w.flatten(1).float(), 512),
        (lambda w: ((halves(w).float() - 8) * 0.1).flatten(1), 1024),
    ],
)
def test_a_tile_along_k_stays_in_registers_and_stores_vectors(widen, k):
    x, w = torch.randn(8, k), torch.randint(256, (96, 32, 16), dtype=torch.uint8)
    (kernel,) = agrees(lambda x, w: F.linear(x, widen(w).to(x.dtype)), x, w).kernels
    assert all(x.lanes > 1 for x in roots(kernel.ir.body) if x.op is Op.STORE)
    loops = [x for x in assembly(kernel.source, default_target()).split(".LBB") if "vfmadd" in x]
    assert loops
    assert not any(re.search(r"%zmm\d+, -?\d*\(%r[sb]p\)", x) for x in loops)


@pytest.mark.parametrize(
    "unpack",
    [
        lambda x: halves(x.to(torch.uint8)),
        lambda x: torch.cat([x << 4 >> 4, x >> 4], -1),
        lambda x: torch.cat([(x & 7) + 3, x >> 6], -1),
    ],
)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_weights_of_few_values_are_looked_up_with_their_very_bits(unpack, dtype):
    def function(x, packed, scale):
        return F.linear(x, ((unpack(packed).to(dtype) - 0.375) * scale).flatten(1))

    packed = torch.randint(-128, 128, (77, 2, 16), dtype=torch.int8)
    scale, rows = torch.randn(77, 2, 1).to(dtype), torch.eye(64, dtype=dtype)
    program = fuser.jit(function, products="fuser").compile(rows[:1], packed, scale)
    assert ("permvar" in program.kernels[0].source) == bool(default_target().scale_lanes)
    for row in rows[:, None]:
        assert program(row, packed, scale)[0].equal(function(row, packed, scale))


@pytest.mark.parametrize(("m", "k", "is_tiled"), [(50, 5, True), (50, 4, False), (2, 6, False)])
def test_a_short_sum_has_tiles_unless_it_or_its_matrices_are_tiny(m, k, is_tiled):
    assert bool(plans(agrees(torch.matmul, fenced(3, m, k), fenced(3, k, m)))) == is_tiled


@pytest.mark.parametrize(("dtype", "k"), [(F32, 8), (BF16, 3), (BF16, 8)])
def test_a_short_sum_packs_a_ragged_side_without_gathers(dtype, k):
    program = agrees(F.linear, torch.randn(90, k).to(dtype), torch.randn(333, k).to(dtype))
    assert bool(plans(program)) == (k > 4 or bool(default_target().bfloat16_lanes))
    if k > 4:
        loads = (x for x in walk(roots(program.kernels[0].ir.body)) if x.op is Op.LOAD)
        assert all(x.operands[1].lanes == 1 for x in loads)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (y := a @ b) + y.mT,
        lambda a, b: ((y := a @ b), y.sum(-2), y.sum()),
        lambda a, b: (a @ b).flatten()[5:],
        lambda a, b: (y := a @ b + b[0, 0], F.gelu(y).softmax(-1)),
        lambda a, b: a[0, 0] @ (b / b.square().sum(1, keepdim=True)),
        lambda a, b: (a @ a.mT, a @ a + a),
        lambda a, b: (a @ b)[..., :5, 7:],
        lambda a, b: torch.cat([a @ b, b @ a], -1),
        lambda a, b: a @ b + b.mT @ a[0],
        lambda a, b: (a @ b)[:, None].expand(3, 2, 70, 70) * 2,
        lambda a, b: (a @ b).reshape(3, 49, 100).softmax(-1),
        lambda a, b: (a @ b).mT.contiguous(),
        lambda a, b: (a @ b.softmax(-2)).var(-2),
        lambda a, b: torch.einsum("bmk,bkn->mn", a, b),
        lambda a, b: (a[..., None] - b[:, None]).abs().sum(-2),
    ],
)
def test_awkward_readers_never_store_the_terms(function):
    program = agrees(function, fenced(3, 70, 70), fenced(3, 70, 70))
    assert all(len(x.shape) <= 3 for x in program.plan.temporaries)


@pytest.mark.parametrize("orders", ["nn", "nt", "tn"])
@pytest.mark.parametrize("rows", [(3, 2, 4), (9, 5, 16), (40, 33, 150)])
def test_one_program_serves_a_class_of_sizes(rows, orders):
    def function(a, b):
        return ((a.T if orders[0] == "t" else a) @ (b.T if orders[1] == "t" else b)).relu()

    def inputs(m, n, k):
        shapes = zip([(m, k), (k, n)], orders)
        return [torch.randn(shape[:: -1 if order == "t" else 1]) for shape, order in shapes]

    sets = list(map(inputs, rows, [170, 533, 64], [90, 700, 17]))
    symbols = list(itertools.product([0, 1], [0, 1]))
    program = fuser.jit(function, products="fuser").compile(*sets[0], symbolic_axes=symbols)
    assert plans(program)
    for each in sets:
        check(program, function, each)


@pytest.mark.parametrize(("m", "orders"), [(7, "nt"), (70, "nt"), (70, "nn"), (70, "tn")])
@pytest.mark.parametrize("dtype", [BF16, torch.int8, torch.uint8])
def test_narrow_factors_use_dot_instructions(dtype, m, orders):
    target, is_float = host_target(), dtype.is_floating_point
    if not (target.bfloat16_lanes if is_float else target.dot):
        pytest.skip("this CPU has no such instruction")
    a, b = (matrix(*x, order).mul(60).to(dtype) for x, order in zip([(m, 203), (203, 150)], orders))
    program = agrees(torch.matmul if is_float else lambda a, b: a.int() @ b.int(), a, b)
    names = {"vpdpbusd": "vpdpbusd", "sdot": "dot.", "pmaddwd": "pmadd"}
    assert ("dpbf16ps" if is_float else names[target.dot]) in program.kernels[0].source


def test_terms_that_overhang_an_unrolled_loop_are_not_added():
    """Here a short sum adds into an array at each trip, as a tile's results do."""
    x, w = torch.randn(7), torch.randn(7, 64)
    (kernel,) = fuser.jit(torch.matmul).compile(x, w).kernels
    (nest,) = kernel.params.nests
    in_threes = Tiling((Split(0, 3),), (Loop(1), Loop(2, ParallelType.unroll)))
    by_lanes = Tiling((Split(0, 4),), (Loop(1), Loop(2, ParallelType.vectorize)))
    plan = ReductionPlan(0, alone=in_threes, into_array=True)
    nest = replace(nest, tiling=by_lanes, reductions=(plan,))
    agrees(torch.matmul, x, w, params=replace(kernel.params, nests=(nest,)))


def test_a_long_sum_of_the_bias_is_no_sum_of_columns():
    x, w, bias = (torch.randint(-9, 9, x, dtype=torch.int32) for x in [(8,), (130, 8), (130,)])
    eager_to_divide = CpuDevice(replace(host_target(), processors=2, parallel_work=4))
    agrees(
        lambda x, w, bias: (F.linear(x, w, bias), bias.sum()), x, w, bias, device=eager_to_divide
    )


@pytest.mark.parametrize("rows", [1, 4])
def test_blocks_share_out_the_axes_that_a_reshape_merged(rows):
    def spelled(x, w):
        return ((x * 2).reshape(-1, 1, x.shape[-1]) * w).sum(-1)

    program = agrees(spelled, torch.randn(2, 192, 512), torch.randn(rows, 512))

    (kernel,) = program.kernels
    assert plans(program) and kernel.sizes.estimate(kernel.ir.grid[0]) > 1
