import itertools
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fuser
from fuser.runtime.cpu.device import CpuDevice
from fuser.runtime.cpu.llvm import assembly, host_target
from fuser.symbolic import Op
from tests.codegen.machines import assert_same
from tools.ulps import compiled, every_float, reference, ulps

HOST = host_target()
PLAIN = CpuDevice(replace(HOST, scale_lanes=0, bfloat16_lanes=0))

pytestmark = pytest.mark.skipif(not HOST.scale_lanes, reason="this CPU has no AVX-512")


def run(build, arrays, instruction, device="cpu"):
    with fuser.FusionDefinition() as fd:
        inputs = [fd.define_tensor(list(x.shape), contiguity=True) for x in arrays]
        fd.add_output(build(fd.ops, *inputs))
    program = fd.compile(arrays, device=device)
    assert (instruction in program.kernels[0].source) == (device == "cpu")
    return program(*arrays)[0]


def test_exp_has_the_bits_of_the_plain_recipe():
    limits = np.array([np.inf, -np.inf, np.nan, 0], "f")
    x = np.concatenate([limits, every_float(step=10_007), np.linspace(-110, 90, 99_999, dtype="f")])
    scaled, plain = (run(lambda ops, x: ops.exp(x), [x], "scalef", on) for on in ("cpu", PLAIN))
    assert_same(scaled, plain)


def test_erf_by_pieces_is_accurate_at_their_edges_and_the_same_in_any_lane():
    edges = (np.arange(17, dtype="f")[:, None] + np.linspace(0.499, 0.501, 99, dtype="f")) / 3.9
    x = np.concatenate([[np.inf, -0.0], every_float(10_007), edges.ravel()], dtype="f")
    x = np.where(np.isnan(x), np.nan, x)
    actual = run(lambda ops, x: ops.erf(x), [x], "permvar")
    assert ulps(actual, reference(Op.ERF, x)).max() < 2
    assert np.nanmax(np.abs(actual)) == actual[0] == 1
    for count in (1, 3, 21):
        assert_same(compiled(Op.ERF, x[::-90][:count].copy()), actual[::-90][:count])


@pytest.mark.parametrize("function", [lambda x: x.exp(), lambda x: x.softmax(-1)])
def test_lanes_that_would_underflow_are_masked_off(function):
    (kernel,) = fuser.jit(function).compile(np.zeros((4, 256), "f"), device=CpuDevice(HOST)).kernels
    scales = re.findall(r"vscalefps.*", assembly(kernel.source, HOST))
    assert scales and all("{%k" in line for line in scales)


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_extremes_keep_nan_and_order_the_zeros(name):
    rising = np.array([-np.inf, -1, -1e-45, -0.0, 0, 1e-45, 1, np.inf, np.nan], "f")
    a, b = np.array(list(itertools.product(range(9), repeat=2))).T
    expected = rising[np.where((a == 8) | (b == 8), 8, getattr(np, name)(a, b))]
    actual = run(lambda ops, *xs: getattr(ops, name)(*xs), [rising[a], rising[b]], "range.ps")
    assert_same(actual, expected)


@pytest.mark.skipif(not HOST.bfloat16_lanes, reason="this CPU cannot cast to bfloat16")
@pytest.mark.parametrize("shuffled", [False, True])
def test_bfloat16_rounds_to_even_and_keeps_subnormals(shuffled):
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    x = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | low).ravel().view("f")
    if shuffled:  # so that a vector has a single subnormal
        x = np.random.default_rng(0).permutation(x)
    actual = run(lambda ops, x: ops.cast(x, fuser.DataType.BFloat16), [x], "ps2bf16")
    with np.errstate(invalid="ignore"):
        assert_same(actual, x.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8"])
@pytest.mark.parametrize("length", [3, 64])
def test_a_chosen_load_does_not_wait_for_its_choice(dtype, length):
    x, y = (np.arange(length).astype(dtype) % n for n in (5, 7))
    function = fuser.jit(lambda x, y: np.where((x < 1) | (x > 3), np.zeros_like(y), y))
    assert_same(function(x, y), np.where((x < 1) | (x > 3), np.zeros_like(y), y))
    text = assembly(function.compile(x, y).kernels[0].source, HOST)
    assert length == 3 or not re.search(r"\), %[xyz]mm\d+ \{%k", text)
