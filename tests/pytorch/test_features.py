"""What PyTorch programs do besides arithmetic, each compared with eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fuser
from tests.pytorch.comparing import Compiled, check, check_training, fresh  # noqa: F401


def norm_rope(x, cos, sin):
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def rope_inputs(batch, tokens, width=16):
    return torch.randn(batch, tokens, width), torch.randn(tokens, width), torch.randn(tokens, width)


def block(width=16):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())


# Dynamic shapes


@pytest.mark.parametrize("dynamic", [True, None])
def test_many_sizes_take_few_compiles(dynamic):
    compiled = Compiled(norm_rope, dynamic=dynamic)
    for sizes in [(2, 5), (3, 7), (4, 9)]:
        check(compiled, *rope_inputs(*sizes))
    before = fuser.cache_info().compiles
    for sizes in [(5, 11), (2, 33), (7, 100), (9, 3), (6, 64)]:
        check(compiled, *rope_inputs(*sizes))
    assert fuser.cache_info().compiles == before


def test_a_marked_axis_is_a_symbol_from_the_first_call():
    compiled = Compiled(lambda x: (x * 0.37).softmax(-1))
    x = torch.randn(5, 24)
    torch._dynamo.mark_dynamic(x, 0)
    check(compiled, x)
    before = fuser.cache_info().compiles
    for rows in (6, 17, 100):
        check(compiled, torch.randn(rows, 24))
    assert fuser.cache_info().compiles == before


def test_sizes_serve_as_numbers_bounds_and_shapes():
    def f(x, start):
        rows, columns = x.shape
        mask = torch.arange(columns) <= torch.arange(rows)[:, None] + start
        y = torch.where(mask, x / columns**0.5, -1.0)
        return y.reshape(rows * columns)[start:] * rows, F.pad(y, (start, 1))[:, ::2] + 1

    compiled = Compiled(f, dynamic=True)
    for rows, columns, start in [(4, 6, 2), (5, 9, 3), (7, 7, 4), (1, 5, 2), (3, 1, 0)]:
        check(compiled, torch.randn(rows, columns), start)


def test_a_float_argument_may_change():
    compiled = Compiled(lambda x, scale: (x * scale).tanh() + scale)
    for scale in (0.5, 1.5, -2.25, 1e-3):
        check(compiled, torch.randn(9), scale)


def test_gradients_with_dynamic_shapes():
    compiled = Compiled(block(), dynamic=True)
    for sizes in [(2, 5), (3, 7), (4, 1)]:
        check_training(compiled, torch.randn(*sizes, 16, requires_grad=True))


def test_a_group_norm_of_any_size_is_wholly_fused():
    compiled = Compiled(lambda x: F.group_norm(x, 2), dynamic=True)
    for length in (5, 9):
        check_training(compiled, torch.randn(3, 4, length, requires_grad=True))
    assert not compiled.report.left


def test_sizes_that_depend_on_data():
    def f(x):
        kept = (x * 2)[x > 0]
        return (kept.exp() + 1).sum(), kept.sin() * 3

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = Compiled(f, fullgraph=True)
        for x in (torch.randn(20), torch.randn(20), -torch.ones(20), torch.eye(20)[3]):
            check(compiled, x)


def test_numbers_that_depend_on_data():
    def f(x, n):
        return (x + 1) * n.item() + x.max().item()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = Compiled(f, fullgraph=True)
        for n in (3, -5, 0):
            check(compiled, torch.randn(6), torch.tensor(n))


# In-place updates


def scale_in_place(x, y):
    x.mul_(2).add_(y)
    return x.sum()


def write_a_slice(x, y):
    x[1:3, ::2] += y[:2, :3].sin()
    return x * 2


def write_through_a_transpose(x, y):
    x.t()[2].copy_(y[0].exp())


def add_own_transpose(x, y):
    x.copy_(x + x.t())


def shift(x, y):
    x[1:] = x[:-1] * 2


def swap(x, y):
    old = x.clone()
    x.copy_(y + 1)
    y.copy_(old - 1)


def keep_the_old_value(x, y):
    old = x.clone()
    x.add_(y)
    return old, old @ y


def multiply_before_writing(x, y):
    new = x * 2 + 1
    product = new @ x
    x.copy_(new)
    return product


def return_the_input_and_a_view(x, y):
    x.sub_(y.abs())
    return x, x[1], x.view(-1)


def write_by_mask_and_index(x, y):
    x[y > 0] = 0.5
    y[torch.tensor([0, -1])] = x[:2] * 3


@pytest.mark.parametrize(
    "f",
    [
        scale_in_place,
        write_a_slice,
        write_through_a_transpose,
        add_own_transpose,
        shift,
        swap,
        keep_the_old_value,
        multiply_before_writing,
        return_the_input_and_a_view,
        write_by_mask_and_index,
    ],
)
def test_inputs_are_updated_as_in_eager(f):
    compiled = Compiled(f)
    for _ in range(2):
        check(compiled, torch.randn(6, 6), torch.randn(6, 6))


@pytest.mark.parametrize(
    "views",
    [
        lambda base: (base[:4], base[2:]),
        lambda base: (base, base),
        lambda base: (base[:, ::2], base[:, 1::2]),
        lambda base: (base, base.t()),
    ],
    ids=["overlapping", "same", "interleaved", "transposed"],
)
def test_a_written_input_may_share_memory_with_another(views):
    def f(x, y):
        x.mul_(2)
        return x + y.cos()

    base = torch.randn(6, 6)
    expected_base, compiled = base.clone(), Compiled(f)
    assert_close(compiled(*views(base)), f(*views(expected_base)))
    assert_close(base, expected_base)
    assert compiled.report.kernels


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    x, weight = torch.randn(8), torch.randn(8, requires_grad=True)
    loss = (x * weight).sum()
    compiled = Compiled(lambda x: x.mul_(2).add_(1))
    compiled(x)
    assert compiled.report.kernels
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_pass_through_an_updated_input():
    def f(x, y):
        x.add_(y.sigmoid())
        return x * 3

    def gradients(f):
        hidden = x * 1
        return torch.autograd.grad((f(hidden, y) + hidden).sum(), [x, y])

    x, y = torch.randn(2, 7, requires_grad=True), torch.randn(7, requires_grad=True)
    compiled = Compiled(f)
    assert_close(gradients(compiled), gradients(f))
    assert compiled.report.kernels


def write_by_index_copy(cache, key, position):
    cache.index_copy_(1, position, key)


def write_by_index(cache, key, position):
    cache[:, position] = key


def write_by_slice(cache, key, position):
    cache[:, position : position + 1] = key


@pytest.mark.parametrize("write", [write_by_index_copy, write_by_index, write_by_slice])
def test_a_static_cache_is_written_where_it_lies(write):
    def step(cache, key, position):
        write(cache, key.tanh() * 2, position)
        return (key @ cache.mT).softmax(-1)

    cache, expected = torch.zeros(2, 8, 4), torch.zeros(2, 8, 4)
    compiled, address = Compiled(step), cache.data_ptr()
    for token in range(8):
        key = torch.randn(2, 1, 4)
        position = token if write is write_by_slice else torch.tensor([token])
        assert_close(compiled(cache, key, position), step(expected, key, position))
        assert_close(cache, expected)
    assert cache.data_ptr() == address
    assert compiled.report.kernels


def test_a_growing_cache_stops_compiling():
    def step(cache, key):
        cache = torch.cat([cache, key.tanh()], 1)
        return cache, (cache * key).sum(-1).softmax(-1)

    compiled, cache, counts = Compiled(step), torch.zeros(2, 0, 4), []
    for _ in range(20):
        cache, _ = check(compiled, cache, torch.randn(2, 1, 4))
        counts.append(fuser.cache_info().compiles)
    assert counts[5] == counts[-1]


@pytest.mark.parametrize(
    "optimiser",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, nesterov=True),
        lambda weights: torch.optim.Adam(weights, torch.tensor(0.01), amsgrad=True, foreach=False),
        lambda weights: torch.optim.AdamW(weights, 0.01, foreach=True),
    ],
    ids=["SGD", "Adam", "AdamW"],
)
def test_a_compiled_optimiser_follows_the_eager_one(optimiser):
    ours = nn.Linear(8, 5)
    theirs = copy.deepcopy(ours)
    compiled = Compiled(optimiser(ours.parameters()).step)
    steps = [(ours, compiled), (theirs, optimiser(theirs.parameters()).step)]
    for _ in range(4):
        x = torch.randn(3, 8)
        for model, step in steps:
            model.zero_grad()
            model(x).square().mean().backward()
            step()
        assert_close(ours.state_dict(), theirs.state_dict())
    assert compiled.report.kernels
    assert not any("fma" in name for name in compiled.report.left)


def test_batch_norm_keeps_its_statistics():
    ours = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    theirs, compiled = copy.deepcopy(ours), Compiled(ours)
    for training in (True, True, True, False):
        x = torch.randn(4, 3, 7, 7)
        ours.train(training), theirs.train(training)
        assert_close(compiled(x), theirs(x))
        assert_close(ours.state_dict(), theirs.state_dict())
    assert not any("batch_norm" in name for name in compiled.report.left)


# Aliases and layouts


def twice(x):
    y = x.exp()
    return y, y


def a_result_and_its_views(x):
    y = x.exp()
    return y, y.t(), y[1:], y.view(-1)


def views_of_one_intermediate(x):
    y = x.exp()
    return y[:3], y[1:], y.expand(2, 4, 6)


def views_of_the_input(x):
    return x.exp(), x, x.t(), x[1:, ::2], x.detach()


def copies(x):
    return x.clone(), x + 0, x * 1, x.t().contiguous(), x.exp(), x.exp(), torch.cat([x])


def equal_constants(x):
    return torch.zeros_like(x), torch.zeros_like(x), x[0].expand(4, 6) + 1, x[:1].repeat(4, 1)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "f",
    [
        twice,
        a_result_and_its_views,
        views_of_one_intermediate,
        views_of_the_input,
        copies,
        equal_constants,
    ],
)
def test_outputs_share_memory_exactly_where_eager_does(f, grad):
    def sharing(f):
        tensors = [x, *f(x)]
        memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return [memory.index(address) for address in memory]

    x, compiled = torch.randn(4, 6, requires_grad=grad), Compiled(f)
    check(compiled, x)
    assert sharing(compiled) == sharing(f)


def test_results_outlive_later_calls():
    compiled = Compiled(lambda x: (x + 1)[1:])
    results = [compiled(torch.full((1 << 17,), float(n))) for n in range(4)]
    assert [result.unique().tolist() for result in results] == [[1], [2], [3], [4]]
    assert compiled.report.kernels


@pytest.mark.parametrize("size", [8, 1 << 17])
def test_a_result_is_an_ordinary_tensor(size):
    x = torch.randn(size, requires_grad=True)
    compiled = Compiled(lambda x: x * 2 + 1)
    compiled(x).mul_(3).sum().backward()
    assert_close(x.grad, torch.full_like(x, 6))
    assert compiled(x.detach()).resize_(2 * size)[:size].equal(x * 2 + 1)
    assert compiled.report.kernels


LAYOUTS = {
    "channels_last": lambda: torch.randn(2, 3, 4, 6).to(memory_format=torch.channels_last),
    "transposed": lambda: torch.randn(2, 3, 6, 4).mT,
    "stepped": lambda: torch.randn(2, 3, 9, 13)[..., 1::2, 1::2],
    "expanded": lambda: torch.randn(3, 1, 6).expand(2, 3, 4, 6),
    "overlapping": lambda: torch.randn(2, 3, 9).unfold(-1, 6, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_have_the_strides_of_eager(layout):
    def f(x):
        y = x.relu() + 1
        return y, y.contiguous(), torch.cat([y, y], 1), x.sum(2), y.permute(3, 0, 2, 1) * 2

    check(Compiled(f), LAYOUTS[layout]())


@pytest.mark.parametrize("layout", ["channels_last", "transposed"])
def test_gradients_through_convolutions_in_any_layout(layout):
    model = nn.Sequential(nn.SiLU(), nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Flatten())
    check_training(Compiled(model), LAYOUTS[layout]().requires_grad_())


def test_an_input_may_start_anywhere_in_its_storage():
    compiled, base = Compiled(lambda x: (x[1:].cos() + 1, x[2:] @ x[:-2])), torch.randn(40)
    for start in (0, 1, 7):
        assert_close(compiled(base[start : start + 20]), compiled.eager(base[start : start + 20]))
    assert compiled.report.kernels


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (0, 0)])
def test_empty_tensors(shape):
    def f(x, y):
        return x.exp() + 1, x.sum(0), x.mean(1), x.softmax(-1), torch.cat([x.flatten(), y]) * 2

    check_training(Compiled(f), torch.randn(shape, requires_grad=True), torch.randn(3))


def test_tensors_without_axes():
    compiled = Compiled(lambda x, y: (x * y + 1, (x * y).sum(), y.softmax(0)))
    check_training(compiled, torch.randn(3, requires_grad=True), torch.tensor(2.0).double())


# Modes


def test_autocast_gives_the_types_of_eager_and_no_more_error():
    def run(f, enabled):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            y = f(x)
        return y, *torch.autograd.grad(y.float().square().sum(), list(model.parameters()))

    model, x = nn.Sequential(block(32), block(32), nn.Softmax(-1)), torch.randn(64, 32)
    compiled = Compiled(model)
    for ours, eager, exact in zip(run(compiled, True), run(model, True), run(model, False)):
        assert ours.dtype == eager.dtype
        assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()
    assert compiled.report.kernels


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode):
    def f(x, total):
        total += model(x).sum(0)
        return total * 2

    model = block()
    with mode():
        result = check(Compiled(f), torch.randn(3, 16), torch.zeros(16))
    assert not result.requires_grad
    assert result.is_inference() == (mode is torch.inference_mode)


def test_the_simulated_gpu_trains():
    compiled = Compiled(block(), options={"device": "sim"})
    check_training(compiled, torch.randn(3, 16, requires_grad=True))
    assert all("__global__" in k.source for x in compiled.report.programs for k in x.kernels)


# Random numbers


@pytest.mark.parametrize("rate", [0.1, 0.75])
def test_dropout_has_its_rate_and_scale_and_one_mask(rate):
    compiled = Compiled(lambda x: F.dropout(x * 2, rate) * 3)
    x = (torch.rand(200, 500) + 1).requires_grad_()
    y = compiled(x)
    y.sum().backward()
    kept = y != 0
    assert abs(kept.float().mean() - (1 - rate)) < 0.007  # five standard deviations
    assert_close(y, kept * x * 6 / (1 - rate))
    assert_close(x.grad, kept * 6 / (1 - rate))
    assert not compiled.report.left


def test_random_numbers_follow_the_seed_and_never_repeat():
    def draw(seed):
        torch.manual_seed(seed)
        return torch.stack([*compiled(x), *compiled(x)])

    def f(x):
        first, second = F.dropout(x), F.dropout(x)
        return first, second, F.dropout(x @ torch.eye(256))

    compiled, x = Compiled(f), torch.ones(4, 256)
    masks = draw(1)
    assert masks.equal(draw(1))
    assert len(torch.cat([masks, draw(2)]).flatten(0, 1).unique(dim=0)) == 2 * 6 * 4
    assert compiled.report.kernels


def test_every_use_of_a_random_tensor_sees_the_same_numbers():
    def f(x):
        noise = torch.randn_like(x)
        return noise + x, (noise @ torch.eye(32)) - noise, noise.t() * 2

    compiled = Compiled(f)
    noise, difference, doubled = compiled(torch.zeros(32, 32))
    assert 0.9 < noise.std() < 1.1
    assert not difference.any()
    assert doubled.equal(noise.t() * 2)
    assert compiled.report.kernels


# Autograd


def test_activation_checkpointing():
    layers = nn.ModuleList([block(), block()])

    def f(x):
        for layer in layers:
            x = x + checkpoint(layer, x, use_reentrant=False)
        return x

    check_training(Compiled(f, fullgraph=True), torch.randn(5, 16, requires_grad=True))


def test_a_checkpoint_recomputes_the_same_dropout_mask():
    def dropped(x):
        return F.dropout(x.exp(), 0.5)

    compiled = Compiled(lambda x: checkpoint(dropped, x, use_reentrant=False) * 2)
    x = torch.randn(1000, requires_grad=True)
    y = compiled(x)
    y.sum().backward()
    assert 400 < y.count_nonzero() < 600
    assert_close(x.grad, y)
    assert compiled.report.kernels


def test_a_retained_graph_runs_backward_again():
    def gradients(f):
        y = f(x)
        return [torch.autograd.grad(y, x, seed, retain_graph=True) for seed in seeds]

    x, compiled = torch.randn(5, 16, requires_grad=True), Compiled(block())
    seeds = [torch.randn(5, 16), torch.randn(16, 5).t(), torch.ones(()).expand(5, 16)]
    assert_close(gradients(compiled), gradients(compiled.eager))
    assert compiled.report.kernels


def test_gradients_accumulate_into_separate_tensors():
    a, b = torch.randn(8, requires_grad=True), torch.randn(8, requires_grad=True)
    compiled = Compiled(lambda a, b: ((a + b) * 3).sum())
    for _ in range(3):
        compiled(a, b).backward()
    assert a.grad.tolist() == b.grad.tolist() == [9] * 8
    assert compiled.report.kernels


def test_graph_breaks():
    def f(x):
        y = (x * 2).softmax(-1)
        torch._dynamo.graph_break()
        return y.log() + x if x.sum() > 0 else y.exp() - x

    compiled = Compiled(f)
    for sign in (1, -1):
        check_training(compiled, (torch.rand(3, 8) * sign).requires_grad_())
    assert compiled.report.kernels >= 6


def test_control_flow_inside_a_graph():
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos() - 1, [x + 0.1]) * 3

    compiled = Compiled(f, fullgraph=True)
    for sign in (1, -1):
        check(compiled, torch.rand(3, 8) * sign)


class RoundStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return (x * 4).round() / 4

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0].abs() < 1)


def test_a_custom_autograd_function():
    compiled = Compiled(lambda x: RoundStraightThrough.apply(x * 2).exp(), fullgraph=True)
    check_training(compiled, torch.randn(50, requires_grad=True))
    assert not compiled.report.left


@torch.library.custom_op("fuser_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda context, gradient: 3 * context.x**2 * gradient,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
)


@torch.library.custom_op("fuser_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.numpy()[...] += x.numpy()


def test_a_custom_op_runs_between_fusions():
    compiled = Compiled(lambda x: cube(x.t().sin() + 1).cos() * 2, fullgraph=True)
    check_training(compiled, torch.randn(4, 6, requires_grad=True))
    assert any("cube" in name for name in compiled.report.left)


def test_a_custom_op_may_write_its_argument():
    def f(total, x):
        before, scratch = total * 2, x + 1
        accumulate(total, x.exp())
        accumulate(scratch, total)
        return before + total, scratch * x

    check(Compiled(f, fullgraph=True), torch.randn(6), torch.randn(6))


def test_function_transforms():
    gradient = torch.func.vmap(torch.func.grad(lambda x: (x.sin() * x).logsumexp(0)))
    check(Compiled(gradient, fullgraph=True), torch.randn(4, 9))


def test_identical_layers_compile_once():
    def compiles(depth):
        model = nn.Sequential(*(block(19) for _ in range(depth)))
        before = fuser.cache_info().compiles
        check_training(Compiled(model), torch.randn(3, 19, requires_grad=True))
        return fuser.cache_info().compiles - before

    assert compiles(3) > 0
    assert compiles(6) == 0
