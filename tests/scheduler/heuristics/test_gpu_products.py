"""Products of few rows on a GPU: their values, their kernels, and their estimated times."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.errors import ScheduleError
from fuser.ir import ParallelType
from fuser.runtime.gpu.simulator import SimDevice
from fuser.scheduler.params import Loop
from fuser.target import A100, H100, T4
from fuser.tuning.neighbours import neighbours
from tools.sweep import judge

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def small(*shape, dtype=BF16):
    """Whole numbers, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def compiled(function, inputs, device="sim", symbolic=(), **options):
    jitted = fuser.jit(function, products="fuser", **options)
    return jitted.compile(*inputs, device=device, symbolic_axes=symbolic)


def in_doubles(function, inputs):
    results = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    return [x.to(inputs[0].dtype) for x in (results if isinstance(results, tuple) else [results])]


def assert_exact(program, function, inputs):
    torch.testing.assert_close(program(*inputs), in_doubles(function, inputs), rtol=0, atol=0)


def uses_mma(program):
    return "mma.sync" in program.kernels[0].source


def rms(x, weight):
    wide = x if x.dtype is torch.float64 else x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def rotate(x, cos, sin):
    return x * cos + torch.cat((-x[..., 32:], x[..., :32]), -1) * sin


def gated_mlp(x, norm, gate, up, down):
    h = rms(x, norm)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def attention_inputs(x, norm, q, k, v, cos, sin):
    h = rms(x, norm)
    q, k, v = (F.linear(h, w).view(len(x), -1, 64) for w in (q, k, v))
    return rotate(q, cos, sin), rotate(k, cos, sin), v


def halves(packed):
    return torch.cat((packed & 15, packed >> 4), -1)


@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"),
    [
        (BF16, 1, 40, 520),
        (BF16, 5, 100, 1000),
        (BF16, 3, 37, 259),
        (F16, 16, 48, 128),
        (BF16, 21, 24, 64),
        (F32, 3, 36, 300),
        (BF16, 3, 34008, 12),
    ],
)
def test_both_layouts_at_any_size(dtype, m, n, k, is_transposed, cuda_device):
    w = small(n, k, dtype=dtype).T if is_transposed else small(k, n, dtype=dtype)
    inputs = [small(m, k, dtype=dtype), w]
    assert_exact(compiled(torch.matmul, inputs, cuda_device), torch.matmul, inputs)


@pytest.mark.parametrize(
    ("card", "dtype", "rows", "expected"),
    [(A100, BF16, 4, True), (A100, F16, 16, True), (A100, F32, 4, False), (T4, F16, 4, False)],
)
def test_tensor_cores_take_only_halves_and_only_from_sm_80(card, dtype, rows, expected):
    inputs = [small(rows, 64, dtype=dtype), small(32, 64, dtype=dtype)]
    program = compiled(F.linear, inputs, SimDevice(card))
    assert uses_mma(program) == expected
    assert_exact(program, F.linear, inputs)


def test_a_batch_that_shares_its_weights_may_overhang(cuda_device):
    def function(w, x):
        return w.expand(2, 3, 64, 32).mT @ x.mT

    inputs = [small(2, 1, 64, 32), small(2, 3, 33, 64)]
    program = compiled(function, inputs, cuda_device, [(1, 2)])
    assert uses_mma(program)
    assert_exact(program, function, inputs)


def test_floats_that_no_half_holds_are_not_rounded_for_a_tensor_core():
    def function(x, w):
        return (x.float()[:, None] * (w.float() + 2.0**-10)).sum(-1)

    x, w = small(4, 64), small(32, 64)
    (result,) = compiled(function, [x, w])(x, w)
    assert torch.equal(result.double(), x.double() @ (w.double() + 2.0**-10).T)


def test_what_lies_past_the_sum_or_in_another_row_stays_out(cuda_device):
    def function(x, w):
        return F.linear(1 / x, 1 / w)  # of a zero that fills a tail, this would be infinite

    x, w = torch.ones(3, 72, dtype=BF16), torch.ones(20, 72, dtype=BF16)
    x[1, 5] = w[7, 71] = torch.nan
    program = compiled(function, [x, w], cuda_device)
    torch.testing.assert_close(program(x, w), [function(x, w)], rtol=0, atol=0, equal_nan=True)


def test_one_program_serves_symbolic_sizes(cuda_device):
    def inputs(batch, m, n, k):
        return [small(batch, m, k), small(batch, n, k).mT]

    axes = [(at, axis) for at in range(2) for axis in range(3)]
    program = compiled(torch.matmul, inputs(3, 7, 40, 208), cuda_device, axes)
    assert uses_mma(program)
    for sizes in [(3, 7, 40, 208), (2, 5, 24, 136), (4, 8, 56, 256)]:
        assert_exact(program, torch.matmul, inputs(*sizes))


# From 16 x 2 groups of 64 bytes, to as many groups of whole numbers.
PACKINGS = {
    "signed bytes": lambda p, dtype: p.to(dtype),
    "bytes": lambda p, dtype: p.to(dtype),
    "bytes less 100": lambda p, dtype: p.to(dtype) - 100,
    "halves": lambda p, dtype: halves(p).to(dtype) - 8,
    "a zero point": lambda p, dtype: halves(p).to(dtype) - (p[..., :1] & 7),
    "in turn": lambda p, dtype: torch.stack((p & 15, p >> 4), -1).flatten(2).to(dtype) - 8,
    "signed nibbles": lambda p, dtype: torch.cat((p << 4 >> 4, p >> 4), -1).to(dtype),
    "two bits": lambda p, dtype: torch.cat([p >> x & 3 for x in (0, 2, 4, 6)], -1).to(dtype) - 1,
}


@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("packing", PACKINGS)
def test_each_weight_is_dequantised_as_pytorch_does_it(packing, dtype, cuda_device):
    def weights(packed, scale):
        return (PACKINGS[packing](packed, dtype) * scale).flatten(1)

    packed, scale = random_bytes(16, 2, 64), torch.randn(16, 2, 1).to(dtype)
    packed = packed.view(torch.int8) if packing.startswith("signed") else packed
    expected = weights(packed, scale)
    picks = torch.eye(expected.shape[1], dtype=dtype)  # each of whose rows picks out one column
    program = compiled(
        lambda x, *rest: F.linear(x, weights(*rest)), [picks[:4], packed, scale], cuda_device
    )

    assert uses_mma(program) == (dtype is not F32)
    for start in (0, 60, len(picks) - 4):
        (result,) = program(picks[start : start + 4], packed, scale)
        assert torch.equal(result, expected.T[start : start + 4])


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_bytes_of_different_rows_make_pairs(dtype, cuda_device):
    def function(x, w):
        return x @ w.to(x.dtype)

    inputs = [small(4, 96, dtype=dtype), random_bytes(96, 64).view(torch.int8)]
    assert_exact(compiled(function, inputs, cuda_device), function, inputs)


def test_nibbles_of_a_word_are_loaded_as_vectors(cuda_device):
    def function(x, words):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32)
        return F.linear(x, (words[..., None] >> shifts & 15).flatten(1).to(x.dtype) - 8)

    inputs = [small(2, 256), random_bytes(24, 128).view(torch.int32)]
    program = compiled(function, inputs, cuda_device)
    assert "int4 T1_0" in program.kernels[0].source
    assert_exact(program, function, inputs)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    ("function", "shapes", "kernels"),
    [
        (gated_mlp, [(128,), (256, 128), (256, 128), (128, 256)], 2),
        (attention_inputs, [(128,), (128, 128), (64, 128), (64, 128), (64,), (64,)], 1),
        (lambda x, norm, w: x + F.linear(rms(x, norm), w), [(128,), (128, 128)], 1),
        (lambda x, w: F.linear(x, w).softmax(-1), [(1024, 128)], 2),
    ],
)
def test_prologues_and_epilogues_share_the_kernel(function, shapes, kernels, rows, cuda_device):
    weights = (torch.randn(x) * (x[-1] ** -0.5 if len(x) > 1 else 1) for x in shapes)
    inputs = [x.to(BF16) for x in (torch.randn(rows, 128), *weights)]
    program = compiled(function, inputs, cuda_device)

    assert len(program.kernels) == kernels
    for result, expected in zip(program(*inputs), in_doubles(function, inputs), strict=True):
        assert (result - expected).double().norm() < 0.01 * expected.double().norm()


@pytest.mark.parametrize("rows", [1, 4])
def test_blocks_divide_a_long_sum_that_has_few_columns(rows, cuda_device):
    inputs = [torch.rand(rows, 65536), torch.rand(8, 65536)]
    program = compiled(F.linear, inputs, cuda_device)

    assert len(program.kernels) == 2
    torch.testing.assert_close(program(*inputs), in_doubles(F.linear, inputs), rtol=2.5e-7, atol=0)


def test_other_parameters_give_the_same_answer_or_are_refused():
    def function(x, w):
        return F.linear(x - x.amax(-1, keepdim=True), w)

    inputs, legal = [small(5, 328), small(40, 328)], 0
    for _, params in neighbours(compiled(function, inputs).kernels[0].params):
        try:
            program = compiled(function, inputs, params=params)
        except ScheduleError:
            continue
        assert_exact(program, function, inputs)
        legal += 1
    assert legal >= 6


def by_hand(m, n, k):
    with fuser.FusionDefinition() as fd:
        x, w = (fd.define_tensor([rows, k], dtype=fuser.DataType.BFloat16) for rows in (m, n))
        wide = (fd.ops.cast(each, fuser.DataType.Float) for each in (x, w))
        fd.add_output(total := fd.ops.linear(*wide))
    total.split(2, 8).split(2, 4).split(1, 2).split(1, 8).split(0, 2).split(0, 4)
    total.reorder({0: 0, 3: 1, 1: 2, 4: 3, 6: 4, 7: 5, 8: 6, 5: 7, 2: 8})
    fd.sched.transform_like(total)
    types = ["grid_y", "grid_x", "block_x", "block_y", "serial", "mma", *["unroll"] * 3]
    for at, name in enumerate(types):
        total.axis(at).parallelize(ParallelType[name])
    fd.sched.parallelize_like(total)
    fd.sched.inline_most()
    return fd


def test_a_schedule_by_hand_uses_tensor_cores(cuda_device):
    x, w = small(11, 72), small(40, 72)
    program = by_hand(11, 40, 72).compile([x, w], cuda_device)

    assert uses_mma(program)
    assert torch.equal(program(x, w)[0], x.float() @ w.float().T)
    with pytest.raises(ScheduleError, match="takes a GPU of sm_80 or later"):
        by_hand(11, 40, 72).compile([x, w], "cpu")


def test_mma_is_refused_where_it_would_round():
    params = compiled(F.linear, [small(4, 64), small(32, 64)]).kernels[0].params
    floats = [small(4, 64, dtype=F32), small(32, 64, dtype=F32)]
    with pytest.raises(ScheduleError, match="that one half type holds exactly"):
        compiled(F.linear, floats, params=params)

    (nest,) = params.nests
    (plan,) = nest.reductions
    loops = (
        Loop(x.axis, ParallelType.unroll) if x.parallel is ParallelType.mma else x
        for x in plan.alone.loops
    )
    plan = replace(plan, alone=replace(plan.alone, loops=tuple(loops)))
    unrolled = replace(params, nests=(replace(nest, reductions=(plan,)),))
    assert_exact(compiled(F.linear, floats, params=unrolled), F.linear, floats)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(
    ("weights", "stored", "scales", "microseconds"),
    [
        (lambda w, _: w, ((14336, 4096), BF16), (1,), 43),
        (lambda w, scale: w.to(BF16) * scale, ((14336, 4096), torch.int8), (14336, 1), 25),
        (
            lambda w, scale: ((halves(w).to(BF16) - 8) * scale).flatten(1),
            ((14336, 32, 64), torch.uint8),
            (14336, 32, 1),
            16,
        ),
    ],
)
def test_the_estimate_is_near_the_time_to_read_the_weights(
    weights, stored, scales, microseconds, rows
):
    shapes = [((rows, 4096), BF16), stored, (scales, BF16)]
    inputs = [torch.empty(shape, dtype=dtype) for shape, dtype in shapes]
    program = compiled(lambda x, *rest: F.linear(x, weights(*rest)), inputs)
    assert program.estimate().seconds <= microseconds * 1e-6


def test_weights_are_loaded_before_the_norm_is_waited_for():
    inputs = [small(4, 256), small(256), small(64, 256)]
    source = compiled(lambda x, norm, w: F.linear(rms(x, norm), w), inputs).kernels[0].source
    assert source.rindex("&T2[") < source.index("__syncthreads")


@pytest.mark.parametrize(("card", "is_dependent"), [(H100, True), (A100, False)])
def test_a_chain_is_launched_dependently_from_sm_90(card, is_dependent):
    def function(x, w):
        return F.linear(F.linear(x, w).clamp(-2, 2), w)

    inputs = [small(4, 64), small(64, 64)]
    program = compiled(function, inputs, SimDevice(card))
    assert [x.executable.binary.is_dependent for x in program.kernels] == [is_dependent] * 2
    assert_exact(program, function, inputs)


@pytest.mark.parametrize("is_transposed", [True, False])
def test_fetching_ahead_changes_no_value(is_transposed, cuda_device):
    inputs = [small(4, 256), small(4096, 256).T if is_transposed else small(256, 4096)]
    params = replace(compiled(torch.matmul, inputs).kernels[0].params, fetch_ahead=True)
    program = compiled(torch.matmul, inputs, cuda_device, params=params)
    assert "= load_ahead" in program.kernels[0].source
    assert_exact(program, torch.matmul, inputs)


@pytest.mark.parametrize(
    ("card", "dtype", "precision", "most"),
    [
        (A100, BF16, "highest", 16),
        (A100, F32, "highest", 16),
        (A100, F32, "high", 8),
        (A100, torch.float64, "highest", 4),
        (T4, F16, "highest", 4),
    ],
)
def test_the_library_takes_more_where_only_it_has_tensor_cores(card, dtype, precision, most):
    def is_ours(rows):
        inputs = small(rows, 32, dtype=dtype), small(32, 32, dtype=dtype)
        return bool(fuser.jit(F.linear).compile(*inputs, device=SimDevice(card)).kernels)

    torch.set_float32_matmul_precision(precision)
    try:
        assert is_ours(most) and not is_ours(most + 1)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("rows", [4, 7])
def test_a_thread_takes_whole_columns_of_bytes_where_they_are_short(rows):
    def function(x, pairs, scale):
        return F.linear(x, ((torch.cat([pairs & 15, pairs >> 4], -1) - 8.0) * scale).flatten(1))

    inputs = [small(rows, 64, dtype=F32), random_bytes(1601, 2, 16), small(1601, 2, 1, dtype=F32)]
    program = compiled(function, inputs, SimDevice(replace(A100, processors=1)))
    assert program.kernels[0].ir.block == (1, 128, 1)
    assert_exact(program, function, inputs)


@pytest.mark.parametrize("rows", [3, 11])
def test_threads_y_share_the_rows_of_long_columns_of_bytes(rows):
    def function(x, pairs, scale):
        return F.linear(x, ((halves(pairs) - 8.0) * scale).flatten(1))

    inputs = [small(rows, 1120, dtype=F32), random_bytes(75, 35, 16), small(75, 35, 1, dtype=F32)]
    program = compiled(function, inputs, SimDevice(replace(A100, processors=2)))
    x, _, z = program.kernels[0].ir.block
    assert x == 8 and z > 1
    assert_exact(program, function, inputs)


@pytest.mark.parametrize(
    ("dtype", "m", "k", "n", "is_transposed", "block"),
    [
        (F32, 5, 37, 1101, True, (1, 128, 1)),  # whole columns
        (BF16, 9, 259, 131, True, (4, 8, 2)),
        (BF16, 9, 259, 131, False, (4, 8, 2)),
    ],
)
def test_odd_sides_of_a_product_that_fills_the_machine(dtype, m, k, n, is_transposed, block):
    w = small(n, k, dtype=dtype) if is_transposed else small(k, n, dtype=dtype).T
    inputs = [small(m, k, dtype=dtype), w]
    program = compiled(F.linear, inputs, SimDevice(replace(A100, processors=2)))
    assert program.kernels[0].ir.block == block
    assert_exact(program, F.linear, inputs)


@pytest.mark.parametrize(
    ("dtype", "m", "k", "n", "is_transposed"),
    [
        (F32, 12, 1664, 27, True),  # the rows are shared out
        (F32, 16, 516, 39, True),
        (F16, 8, 3245, 229, False),  # narrow loads divide k
        (BF16, 3, 8076, 6, False),
        (BF16, 2, 3222, 36, True),  # and do without tensor cores
        (BF16, 4, 8192, 12, False),
        (BF16, 16, 4888, 2, False),
    ],
)
def test_few_columns_are_right_and_take_little_longer_than_their_launches(
    dtype, m, k, n, is_transposed
):
    w = small(n, k, dtype=dtype) if is_transposed else small(k, n, dtype=dtype).T
    inputs = [small(m, k, dtype=dtype), w]
    result = judge(F.linear, inputs)

    assert_exact(result.program, F.linear, inputs)
    assert result.ratio < 1.5


def test_very_long_columns_of_nibbles_do_not_spill():
    def function(x, pairs, scale):
        return F.linear(x, ((halves(pairs) - 8.0) * scale).flatten(1))

    pairs = torch.empty(6738, 654, 16, dtype=torch.uint8)
    (kernel,) = compiled(
        function, [torch.empty(8, 20928), pairs, torch.empty(6738, 654, 1)]
    ).kernels
    assert kernel.executable.binary.spill_bytes < 200  # a second set of totals makes it 1,024
