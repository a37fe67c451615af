"""What only the GPU has: each vector access is one instruction, and the source is for people."""

import re
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import fuser
from fuser.codegen import emit_cuda
from fuser.errors import InternalError
from fuser.runtime.gpu.simulator import SimDevice
from fuser.symbolic import (
    TRUE,
    ZERO,
    DataType,
    Op,
    apply,
    cast,
    const,
    lane,
    load,
    pack,
    splat,
    store,
    var,
)
from fuser.target import A100, H100, RTX_4090
from tests.codegen.machines import DTYPES, Launch, assert_same, hardware, run_cuda

Float, BFloat16 = DataType.Float, DataType.BFloat16
THREAD = hardware("threadIdx.x", 4)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
def test_a_vector_access_is_one_instruction(dtype, gated):
    launch, body, checks, n = Launch(run_cuda), [], [], var("n")
    gate, active = (n > THREAD, 3) if gated else (TRUE, 4)
    for size in (size for size in (2, 4, 8, 16) if size > dtype.itemsize):
        lanes = size // dtype.itemsize
        data = (np.arange(4 * lanes) * 37 % 11 - 5).astype(dtype.numpy).reshape(4, lanes)
        x = launch.input(data, dtype)
        vector = load(x, THREAD * lanes, gate, lanes)
        data[active:] = 0
        for value, expected, store_gate in [
            (vector, data, TRUE),
            (pack(*(lane(vector, i) for i in reversed(range(lanes)))), data[:, ::-1], TRUE),
            (splat(lane(vector, 1), lanes), data[:, [1] * lanes], gate),
            (splat(const(1, dtype), lanes), np.ones_like(data), gate),
        ]:
            out = launch.output(data.size, dtype)
            body.append(store(out, THREAD * lanes, value, store_gate))
            writers = 4 if store_gate is TRUE else active
            checks.append((x, out, size, writers, expected[:writers].ravel()))
    binary, counts = launch.run(body, {n: 3}, block=(4, 1, 1), index_bits=32)
    assert binary.stack_bytes == 0
    for x, out, size, writers, expected in checks:
        assert_same(launch[out][: expected.size], expected)
        assert counts.ranges[x.arg].loads == {size: active}
        assert counts.ranges[out.arg].stores == {size: writers}


def scale(launch, dtype):
    x, out = launch.input(np.arange(32) - 9, dtype, "x"), launch.output(32, dtype, "out")
    vector = load(x, THREAD * 8, TRUE, 8)
    lanes = (cast(cast(lane(vector, i), Float) * 0.1 + 1, dtype) for i in range(8))
    return out, [store(out, THREAD * 8, pack(*lanes), TRUE)]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [DataType.Half, BFloat16], ids=lambda dtype: dtype.name)
def test_half_lanes_are_rounded_in_pairs(dtype, arch):
    launch = Launch(partial(run_cuda, target=replace(H100, name=arch)))
    out, body = scale(launch, dtype)
    binary, counts = launch.run(body, block=(4, 1, 1))
    expected = (np.arange(32, dtype=np.float32) - 9) * np.float32(0.1) + 1
    assert_same(launch[out], expected.astype(dtype.numpy))
    assert re.findall(r"cvt\.rn\.b?f16(x2)?\.f32", binary.ptx) == ["x2"] * 4
    assert (counts.total.loads, counts.total.stores) == ({16: 4}, {16: 4})


def test_double_rounds_once_to_bfloat16_before_hopper():
    launch = Launch(partial(run_cuda, target=replace(H100, name="sm_80")))
    x, out = launch.input([1 + 2**-8 + 2**-40], DataType.Double), launch.output(1, BFloat16)
    launch.run([store(out, ZERO, cast(load(x, ZERO, TRUE), BFloat16), TRUE)])
    assert float(launch[out][0]) == 1 + 2**-7


def test_the_source_has_no_headers_and_only_the_helpers_it_calls():
    launch = Launch(None)
    source = emit_cuda(launch.kernel(scale(launch, BFloat16)[1], block=(4, 1, 1)), H100)
    assert "#include" not in source
    helpers = re.findall(r"__forceinline__ \w+ (\w+)", source)
    assert helpers == ["low_bf16", "high_bf16", "to_bf16x2"]
    assert 'extern "C" __global__ void __launch_bounds__(4) test(' in source
    assert "const unsigned short* __restrict__ x," in source


def test_values_that_a_paired_instruction_passes_over_are_not_printed():
    launch = Launch(None)
    x, out = launch.input([1, 2], BFloat16, "x"), launch.output(2, BFloat16, "out")
    pair = load(x, ZERO, TRUE, 2)

    def gated(value):
        gate = cast(value / (apply(Op.EXP, -value) + 1), BFloat16)
        return cast(cast(gate, Float) * value, BFloat16)

    lanes = (gated(cast(lane(pair, i), Float)) for i in range(2))
    source = emit_cuda(launch.kernel([store(out, ZERO, pack(*lanes), TRUE)]), H100)
    assert "= mul_bf16x2(" in source
    assert source.count("expf") == 2


def test_a_value_with_one_use_is_printed_there():
    launch = Launch(None)
    x, out = launch.input([1], Float, "x"), launch.output(1, Float, "out")
    value = load(x, ZERO, TRUE)
    kernel = launch.kernel([store(out, ZERO, (value + 1) / (value - 2), TRUE)], index_bits=32)
    assert "out[0] = (x_0 + 1.0f) / (x_0 - 2.0f);" in emit_cuda(kernel, H100)


@pytest.mark.parametrize(
    ("lanes", "function", "message"),
    [(4, lambda x: x + 1, "arithmetic is scalar"), (3, lambda x: x, "no vector of 3 Float")],
)
def test_vectors_that_a_gpu_lacks_are_refused(lanes, function, message):
    launch = Launch(None)
    x, out = launch.output(4, Float), launch.output(4, Float)
    kernel = launch.kernel([store(out, ZERO, function(load(x, ZERO, TRUE, lanes)), TRUE)])
    with pytest.raises(InternalError, match=message):
        emit_cuda(kernel, H100)


def hard_floats():
    """Ties of both half types, their neighbours, both ends of the range, and NaNs of few bits."""
    highs = [0, 0x0001, 0x007F, 0x3380, 0x3F80, 0x3F81, 0x477F, 0x7F7F, 0x7F80, 0x7FFF]
    lows = [0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    bits = [(sign | high) << 16 | low for sign in (0, 0x8000) for high in highs for low in lows]
    return np.array(bits, np.uint32).view(np.float32)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_every_architecture_rounds_and_compares_alike(arch):
    data = hard_floats()
    thread = hardware("threadIdx.x", len(data) // 2)
    launch = Launch(partial(run_cuda, target=replace(H100, name=arch)))
    x, body, checks = launch.input(data, Float), [], []
    vector = load(x, thread * 2, TRUE, 2)
    a, b = lane(vector, 0), lane(vector, 1)

    def expect(value, expected):
        out = launch.output(len(expected), value.dtype)
        body.append(store(out, thread * value.lanes, value, TRUE))
        checks.append((out, expected))

    with np.errstate(all="ignore"):
        for half in (DataType.Half, BFloat16):
            expect(pack(cast(a, half), cast(b, half)), data.astype(half.numpy))
            expect(cast(-a, half), (-data[::2]).astype(half.numpy))
            expect(cast(cast(-b, half), Float), (-data[1::2]).astype(half.numpy).astype("f4"))
        expect(apply(Op.MAX, a, b), np.maximum(data[::2], data[1::2]))
        expect(apply(Op.MIN, a, b), np.minimum(data[::2], data[1::2]))
    launch.run(body, block=(len(data) // 2, 1, 1))

    for out, expected in checks:
        assert_same(launch[out], expected)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [DataType.Half, BFloat16], ids=lambda dtype: dtype.name)
def test_arithmetic_on_halves_is_done_in_pairs(dtype, arch):
    bits = np.random.default_rng(0).integers(0, 1 << 16, (2, 2048), np.uint16)
    a, b = bits.view(dtype.numpy)
    launch = Launch(partial(run_cuda, target=replace(H100, name=arch)))
    at, out = hardware("threadIdx.x", 512) * 4, launch.output(a.size, dtype)
    x, y = (load(launch.input(each, dtype), at, TRUE, 4) for each in (a, b))

    def rounded(op, left, right):
        return cast(apply(op, cast(left, Float), cast(right, Float)), dtype)

    lanes = [
        rounded(Op.SUB, rounded(Op.MUL, lane(x, k), lane(y, 3 - k)), lane(y, k)) for k in range(4)
    ]
    binary, _ = launch.run([store(out, at, pack(*lanes), TRUE)], block=(512, 1, 1))

    with np.errstate(all="ignore"):
        assert_same(launch[out], a * b.reshape(-1, 4)[:, ::-1].ravel() - b)
    has_pairs = dtype is DataType.Half or arch == "sm_90"
    assert len(re.findall(r"(?:mul|sub)\.rn\.b?f16x2", binary.ptx)) == 4 * has_pairs


@pytest.mark.parametrize("card", [H100, RTX_4090, A100], ids=lambda card: card.name)
def test_e4m3_is_one_instruction_where_the_card_has_it(card):
    x = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    with fuser.FusionDefinition() as fd:
        wide = fd.define_tensor([len(x)], True, DataType.Float)
        fd.add_output(fd.ops.cast(wide, DataType.Float8_e4m3fn))
    program = fd.compile([x], device=SimDevice(card))

    expected = np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(program(x)[0].astype(np.float32), expected)
    assert ("e4m3x2" in program.kernels[0].source) == (card is not A100)
