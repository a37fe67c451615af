"""`jit`, the builder and torch.compile on CUDA tensors, beside eager PyTorch."""

import pytest
import torch

import fuser
from fuser import DataType
from tests.on_gpu.card import (
    ON_CARD,
    PLACE,
    assert_near,
    assert_only_queues,
    both_frontends,
    compiled,
    graphed,
    noise,
    scaled_rows,
)

TOLERANCES = {torch.double: 1e-6, torch.float: 1e-5, torch.half: 4e-3, torch.bfloat16: 3e-2}
FLOAT8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


def test_one_function_takes_each_float_type_and_then_other_shapes():
    function = fuser.jit(scaled_rows)
    for dtype, tolerance in TOLERANCES.items():
        inputs = noise(200, 1024, dtype=dtype), noise(1024, dtype=dtype)
        assert_near(function(*inputs), scaled_rows(*inputs), tolerance)
    for rows, length in (9, 1024), (1, 1024), (0, 1024), (21, 999), (3, 50_000):
        inputs = noise(rows, length), noise(length)
        assert_near(function(*inputs), scaled_rows(*inputs))


def test_new_tensors_and_views_are_where_the_input_is():
    def function(x):
        return x * torch.arange(x.shape[1], device=x.device), x.new_zeros(4), x.t()[2:]

    x = noise(6, 11)
    assert_near(fuser.jit(function)(x), function(x))


def test_the_builder_takes_numbers_of_each_width_and_updates_in_place():
    x, totals = noise(129, 264), torch.zeros(129, device=PLACE)
    with fuser.FusionDefinition() as fd:
        values, old = fd.from_pytorch(x), fd.from_pytorch(totals)
        types = DataType.Float, DataType.Bool, DataType.Double, DataType.Int
        scale, is_on, factor, shift = (fd.define_scalar(dtype=dtype) for dtype in types)
        result = fd.ops.where(is_on, values * scale + shift, values) * factor
        fd.add_output(result)
        fd.add_output(old + fd.ops.sum(result, [1]), alias_input=old)
    inputs, expected = [x, totals, 0.25, True, -4.0, 2], -x - 8

    assert_near(fd.execute(inputs), [expected])
    fd.execute(inputs)
    profile = fd.compile(inputs).profile(inputs)

    assert all(kernel.seconds > 0 for kernel in profile.kernels)
    assert_near(totals, 2 * expected.sum(1))
    fd.validate(inputs)


def test_a_host_tensor_with_no_axes_is_a_number():
    function, x, scale = fuser.jit(lambda x, s: x * s - 1), noise(48, 80), torch.tensor(1.5)
    assert_near(function(x, scale), x * scale - 1)
    assert_only_queues(lambda: function(x, scale))
    assert_near(graphed(lambda: function(x, scale))(), x * scale - 1)


def reduces_on_the_host(x, host):
    return (x.cos() - host.sum()).relu() * host[1]


def copies_both_ways(x, host):
    made = torch.tensor([3.0, 5.0]).expand(6, 2) / 4
    return x[:6, :2] * made.to(x) + host[2], made - 1, (x + 1).cpu() * host.sum()


def counts_on_the_host(x, host):
    host += 1
    return torch._foreach_div([x, x.sin()], 1 - 0.8 ** host[0])


@pytest.mark.parametrize("function", [reduces_on_the_host, copies_both_ways, counts_on_the_host])
def test_a_compiled_function_mixes_host_tensors_with_the_gpus(function):
    fast, x, ours, eagers = compiled(function), noise(40, 24), torch.arange(4.0), torch.arange(4.0)
    for _ in range(3):
        assert_near(fast(x, ours), function(x, eagers))
    assert_near(ours, eagers)


@both_frontends
def test_dropout_follows_the_gpus_generator_alone(wrap):
    function = wrap(lambda x: torch.nn.functional.dropout(x + 1, 0.5))
    x, generator = torch.ones(96, 96, device=PLACE), torch.cuda if ON_CARD else torch
    function(x)
    for seed in (torch.manual_seed, generator.manual_seed):
        seed(11)
        first = function(x)
        seed(11)
        assert torch.equal(first, function(x)), "one seed gave two masks"
    state, hosts, first = generator.get_rng_state(), torch.get_rng_state(), function(x)
    assert not torch.equal(first, function(x)), "two calls had one mask"
    generator.set_rng_state(state)
    assert torch.equal(first, function(x)), "one state gave two masks"
    assert not ON_CARD or torch.equal(hosts, torch.get_rng_state()), "the host's generator moved"


@FLOAT8
def test_float8_widens_exactly_and_narrows_as_in_eager(dtype):
    codes = torch.arange(256, device=PLACE).byte().view(dtype)
    widened = fuser.jit(lambda x: x.float())(codes)
    torch.testing.assert_close(widened, codes.float(), rtol=0, atol=0, equal_nan=True)

    halves = torch.arange(-(1 << 15), 1 << 15, device=PLACE).short().view(torch.half).float()
    in_range = halves[halves.abs() <= torch.finfo(dtype).max]
    narrowed = fuser.jit(lambda x: x.to(dtype))(in_range)
    assert_near(narrowed.view(torch.uint8), in_range.to(dtype).view(torch.uint8))


@FLOAT8
def test_compiled_rows_quantise_to_float8(dtype):
    def quantise(x):
        return (x / x.abs().amax(1, keepdim=True) * 128).to(dtype)

    x = noise(80, 256)
    differs = compiled(quantise)(x).float() != quantise(x).float()
    assert differs.float().mean() < 1e-3, f"{differs.sum()} values differ"


def test_math_holds_from_subnormals_to_infinity():
    """The simulator rounds the true value where the hardware approximates."""
    sizes = torch.logspace(-44, 38, 16_000, dtype=torch.double).float()
    sizes = torch.cat([sizes, torch.linspace(0, 110, 8001), torch.tensor([torch.inf, torch.nan])])
    x = torch.cat([sizes, -sizes])
    names = ["exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "reciprocal"]
    names += ["sin", "cos", "tanh", "sigmoid", "erf"]

    results = fuser.jit(lambda x: [getattr(x, name)() for name in names])(x.to(PLACE))

    torch.testing.assert_close(
        {name: result.cpu() for name, result in zip(names, results)},
        {name: getattr(x.double(), name)().float() for name in names},
        rtol=2e-6,
        atol=torch.finfo().tiny,
        equal_nan=True,
    )
