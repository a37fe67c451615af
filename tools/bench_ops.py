"""Time each op alone against eager PyTorch on a CPU, and list those that are slower.

    python -m tools.bench_ops [NAME ...] [--dtypes float32 ...] [--sizes large]

An op runs under `jit`, which translates it as the backend does. Its result is first checked against
eager's. Views, which move nothing, are left out, as are ops of only integers or complex numbers.
tools/bench_products.py has the products, and tools/bench_layers.py attention.

Where the arrays lie in memory can decide a close case. So one that fuser does not win is timed
again, on several fresh sets of operands, and the set with the median ratio counts, better or worse.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import fuser
from fuser.pytorch.aten import resampling
from tools.timing import keep_freed_memory, take_turns

SIZES = {"small": (16, 256), "large": (2048, 1024)}
aten = torch.ops.aten

DTYPES = ("float32", "float64", "bfloat16")
# We do not fuse the first, and eager lacks the others.
NO_BFLOAT16 = ("nextafter", "avg_pool3d", "avg_pool3d_backward")
TOLERATED = 1.1  # our time over eager's, at the large size
FRESH_SETS = 5  # of operands, for a close case


@dataclass(frozen=True)
class Case:
    function: Callable[..., object]
    operands: int = 1
    low: float = -4  # the operands are uniform from here
    high: float = 4
    is_random: bool = False
    places: Callable[[torch.Tensor], object] | None = None  # makes the last operands of the first
    drifts: bool = False  # eager's roundings add up, so the reference is computed in float64
    ours: Callable[..., object] | None = None  # how the backend spells it, if that differs


def named(names: str, *arguments: object, module: object = torch, **fields: float) -> dict:
    """Cases that call functions of `module` on their operands, and then on `arguments`."""

    def case(function: Callable[..., object]) -> Case:
        return Case(lambda *xs: function(*xs, *arguments), **fields)

    suffix = f"({', '.join(map(str, arguments))})" if arguments else ""
    return {name + suffix: case(getattr(module, name)) for name in names.split()}


def as_images(x: torch.Tensor) -> torch.Tensor:
    return x.view(1, 4, -1, x.shape[1])


def scattering(function: Callable[..., object], places: Callable[..., torch.Tensor]) -> Case:
    """A case of a tensor, an index and values."""
    return Case(lambda x, y, index: function(x, index, y), 2, places=places)


def each_row(x: torch.Tensor) -> torch.Tensor:
    return torch.randint(len(x), x.shape[:1])


def few_rows(x: torch.Tensor) -> torch.Tensor:
    return torch.randint(3, x.shape[:1])


def each_element(x: torch.Tensor) -> torch.Tensor:
    return torch.randint(min(x.shape), x.shape)


def anywhere(x: torch.Tensor) -> torch.Tensor:
    return torch.randint(x.numel(), (x.numel(),))


def few_places(x: torch.Tensor) -> torch.Tensor:
    return torch.randint(3, (x.numel(),))


def flat_sum(x: torch.Tensor, index: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x.view(-1).index_add(0, index, y.view(-1))


def rows_of(x: torch.Tensor) -> torch.Tensor:
    return torch.arange(x.shape[0]) * 7 % x.shape[0]


def images(x: torch.Tensor) -> torch.Tensor:
    return x.view(2, 8, -1, 64)


def depthwise(x: torch.Tensor, w: torch.Tensor, stride: int) -> torch.Tensor:
    return F.conv2d(images(x), w[:8, :9].reshape(8, 1, 3, 3), None, stride, 1, groups=8)


def volumes(x: torch.Tensor) -> torch.Tensor:
    return x.view(2, 4, -1, 8, 32)


def gradient(name: str, *arguments: object, **fields: float) -> dict:
    """The case of ATen's op that takes a gradient, a tensor of its shape, and `arguments`."""
    op = getattr(aten, name)
    return {name: Case(lambda g, x: op(g, x, *arguments), 2, **fields)}


def pool_gradient(name: str, shaped: Callable[..., torch.Tensor], *arguments: object) -> dict:
    """The same for a pool, whose result serves as the gradient. Some have indices to pass on."""
    forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
    is_adaptive = "adaptive" in name

    def function(x: torch.Tensor, first: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        return backward(first, shaped(x), *(() if is_adaptive else arguments), *indices)

    return {f"{name}_backward": Case(function, places=lambda x: forward(shaped(x), *arguments))}


def pad_gradient(name: str, shaped: Callable[..., torch.Tensor], rank: int) -> dict:
    forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
    widths = [1, 1] * rank
    case = Case(
        lambda x, g: backward(g, shaped(x), widths), places=lambda x: forward(shaped(x), widths)
    )
    return {f"{name}_backward": case}


def resize_gradient(mode: str, *options: object) -> dict:
    """Of an interpolation to twice the size. The backend has an op of its own for it."""
    name = f"upsample_{mode}2d_backward"

    def halved(g: torch.Tensor) -> list[int]:
        return [size // 2 for size in as_images(g).shape[2:]]

    def theirs(g: torch.Tensor) -> torch.Tensor:
        sizes = as_images(g).shape[2:], [1, 4, *halved(g)]
        return getattr(aten, name)(as_images(g), *sizes, *options)

    def ours(g: torch.Tensor) -> torch.Tensor:
        return resampling._BACKWARD(as_images(g), halved(g), None, mode, False)

    return {name: Case(theirs, low=-1, high=1, drifts=True, ours=ours)}


def depthwise_gradients(x: torch.Tensor, g: torch.Tensor) -> object:
    w, ones = x[:8, :9].reshape(8, 1, 3, 3), [1, 1]
    wanted = [True, True, True]
    return aten.convolution_backward(
        images(g), images(x), w, [8], ones, ones, ones, False, [0, 0], 8, wanted
    )


def layer_norm_gradients(x: torch.Tensor, g: torch.Tensor) -> object:
    mean, scale = (x[:, at : at + 1].contiguous() for at in (0, 1))
    return aten.native_layer_norm_backward(g, x, x.shape[1:], mean, scale, x[0], x[1], [True] * 3)


def batch_norm_gradients(x: torch.Tensor, g: torch.Tensor) -> object:
    weight, mean, scale = x[:3, :8]
    arguments = weight, None, None, mean, scale, True, 1e-5, [True] * 3
    return aten.native_batch_norm_backward(images(g), images(x), *arguments)


def group_norm_gradients(x: torch.Tensor, g: torch.Tensor) -> object:
    mean, scale = x[0, :16].view(2, 2, 4)
    sizes = 2, 8, x.numel() // 16, 4
    return aten.native_group_norm_backward(
        images(g), images(x), mean, scale, x[1, :8], *sizes, [True] * 3
    )


def each_label(x: torch.Tensor) -> torch.Tensor:
    return torch.randint(x.shape[1], x.shape[:1])


_REDUCTIONS = "amax amin argmax argmin all any logsumexp max mean min std sum var"
CASES: dict[str, Case] = {
    **named("abs asinh atan ceil clone cos cosh erf erfc exp exp2 expm1 floor frac isinf isnan"),
    **named("isneginf isposinf logical_not nan_to_num neg reciprocal relu round sigmoid sign"),
    **named("signbit sin sinh tan tanh tril triu trunc ones_like zeros_like"),
    **named("acos asin atanh erfinv", low=-0.99, high=0.99),
    **named("acosh lgamma log log10 log1p log2 rsqrt sqrt", low=1, high=20),
    **named("gelu hardtanh leaky_relu mish silu softplus", module=F),
    **named("add atan2 copysign div eq floor_divide fmod ge gt le lt maximum minimum", operands=2),
    **named("logical_and logical_or logical_xor mul ne nextafter remainder sub", operands=2),
    **named("addcdiv addcmul lerp clamp", operands=3),
    **named("pow", operands=2, low=0.1),
    **named("pow", 2.4, low=0.1),
    **named(f"{_REDUCTIONS} softmax log_softmax", 1),
    **named(f"{_REDUCTIONS} softmax", 0),
    **named("max mean sum var"),
    **named("prod", 1, low=0.99, high=1.01, drifts=True),
    **named("cumsum cummax cummin logcumsumexp", 1),
    **named("cumsum cummax cummin logcumsumexp", 0),
    **named("cumprod", 1, low=0.99, high=1.01),
    **named("cumprod", 0, low=0.99, high=1.01),
    **named("flip", (1,)),
    **named("roll", 3, 1),
    "vector_norm": Case(lambda x: torch.linalg.vector_norm(x, dim=1)),
    "layer_norm": Case(lambda x: F.layer_norm(x, x.shape[1:])),
    "where": Case(lambda x, y: torch.where(x > 0, x, y), 2),
    "masked_fill": Case(lambda x: x.masked_fill(x > 0, 1)),
    "to": Case(lambda x: x.to(torch.float16)),
    "cat": Case(lambda *xs: torch.cat(xs, 1), 2),
    "stack": Case(lambda *xs: torch.stack(xs, 1), 2),
    "pad": Case(lambda x: F.pad(x, (1, 2))),
    **{
        f"pad({mode})": Case(lambda x, mode=mode: F.pad(as_images(x), (1, 2, 1, 2), mode))
        for mode in ("reflect", "replicate", "circular")
    },
    **{
        f"interpolate({mode}, {scale})": Case(
            lambda x, mode=mode, scale=scale: F.interpolate(as_images(x), None, scale, mode),
            low=-1,
            high=1,
        )
        for mode in ("nearest", "bilinear", "bicubic")
        for scale in (0.5, 0.7, 1.5, 2)
    },
    "repeat": Case(lambda x: x.repeat(2, 1)),
    "transpose": Case(lambda x: x.t().contiguous()),
    "index_select": Case(lambda x: x.index_select(0, rows_of(x))),
    "gather": Case(lambda x: x.gather(1, rows_of(x.t()).expand(x.shape))),
    "max_pool2d": Case(lambda x: F.max_pool2d(images(x), 3, 2, 1, return_indices=True)),
    "max_pool1d": Case(lambda x: F.max_pool1d(x, 2)),
    "avg_pool2d": Case(lambda x: F.avg_pool2d(images(x), 3, 1, 1, count_include_pad=False)),
    "adaptive_avg_pool2d": Case(lambda x: F.adaptive_avg_pool2d(images(x), 4)),
    "conv2d": Case(partial(depthwise, stride=1), 2, -1, 1),
    "conv2d(stride 2)": Case(partial(depthwise, stride=2), 2, -1, 1),
    "unfold": Case(lambda x: x.unfold(1, 8, 4).contiguous()),
    "im2col": Case(lambda x: F.unfold(images(x), 3, padding=1, stride=2)),
    "index_add": scattering(lambda x, i, y: x.index_add(0, i, y), each_row),
    "index_add(crowded)": scattering(lambda x, i, y: x.index_add(0, i, y), few_rows),
    "index_add(columns)": scattering(lambda x, i, y: x.index_add(1, i[0], y), each_element),
    "index_add(flat)": scattering(flat_sum, anywhere),
    "index_add(flat, crowded)": scattering(flat_sum, few_places),
    "index_copy": scattering(lambda x, i, y: x.index_copy(0, i, y), rows_of),
    "index_fill": scattering(lambda x, i, y: x.index_fill(0, i, 1), each_row),
    "index_put": scattering(lambda x, i, y: x.index_put((i,), y, accumulate=True), each_row),
    "scatter": scattering(lambda x, i, y: x.scatter(1, i, y), each_element),
    "scatter_add(0)": scattering(lambda x, i, y: x.scatter_add(0, i, y), each_element),
    "scatter_add(1)": scattering(lambda x, i, y: x.scatter_add(1, i, y), each_element),
    "scatter_reduce": scattering(lambda x, i, y: x.scatter_reduce(1, i, y, "amax"), each_element),
    **named("celu elu glu hardshrink hardsigmoid hardswish logsigmoid softshrink", module=F),
    **named("deg2rad rad2deg sgn sinc aminmax count_nonzero norm rot90 std_mean"),
    **named("nansum", drifts=True),
    **named("heaviside logaddexp logaddexp2 rsub clamp_max clamp_min", operands=2),
    **named("var_mean", 1),
    **named("full_like", 2),
    **named("threshold", 1, 0),
    **named("logit", low=0.01, high=0.99),
    **named("entr", module=torch.special, low=0.1),
    **named("xlog1py xlogy", module=torch.special, operands=2, low=0.1),
    **named(
        "huber_loss mse_loss smooth_l1_loss soft_margin_loss", module=F, operands=2, drifts=True
    ),
    **named(
        "binary_cross_entropy binary_cross_entropy_with_logits",
        module=F,
        operands=2,
        low=0.01,
        high=0.99,
        drifts=True,
    ),
    "cross_entropy": Case(F.cross_entropy, places=each_label, drifts=True),
    "prelu": Case(lambda x: F.prelu(x, x[0])),
    "rms_norm": Case(lambda x: F.rms_norm(x, x.shape[1:], eps=1e-6)),
    "batch_norm": Case(lambda x: F.batch_norm(images(x), None, None, training=True)),
    "group_norm": Case(lambda x: F.group_norm(images(x), 4)),
    "pixel_shuffle": Case(lambda x: F.pixel_shuffle(images(x), 2)),
    "pixel_unshuffle": Case(lambda x: F.pixel_unshuffle(images(x), 2)),
    "arange": Case(lambda x: torch.arange(x.numel(), dtype=x.dtype)),
    "linspace": Case(lambda x: torch.linspace(0, 1, x.numel(), dtype=x.dtype)),
    "eye": Case(lambda x: torch.eye(*x.shape, dtype=x.dtype)),
    "embedding": Case(lambda x, i: F.embedding(i, x), places=each_row),
    "index": Case(lambda x, i: x[:, i[0]], places=each_element),
    "index_reduce": scattering(lambda x, i, y: x.index_reduce(0, i, y, "amax"), each_row),
    "select_scatter": Case(lambda x, y: x.select_scatter(y[0], 0, 1), 2),
    "slice_scatter": Case(lambda x, y: x.slice_scatter(y[:, 8:], 1, 8), 2),
    "avg_pool3d": Case(lambda x: F.avg_pool3d(volumes(x), 2)),
    "max_pool3d": Case(lambda x: F.max_pool3d(volumes(x), 2)),
    "adaptive_avg_pool3d": Case(lambda x: F.adaptive_avg_pool3d(volumes(x), 2), drifts=True),
    "adaptive_max_pool2d": Case(lambda x: F.adaptive_max_pool2d(images(x), 4)),
    "adaptive_max_pool3d": Case(lambda x: F.adaptive_max_pool3d(volumes(x), 2)),
    "col2im": Case(lambda x: F.fold(x.view(2, 8, -1), (x.numel() // 256, 64), 2, stride=2)),
    **gradient("gelu_backward"),
    **gradient("mish_backward"),
    **gradient("sigmoid_backward"),
    **gradient("silu_backward"),
    **gradient("tanh_backward"),
    **gradient("hardsigmoid_backward"),
    **gradient("hardswish_backward"),
    **gradient("hardtanh_backward", -1, 1),
    **gradient("leaky_relu_backward", 0.1, False),
    **gradient("softplus_backward", 1, 20),
    **gradient("threshold_backward", 0),
    **gradient("logit_backward", low=0.1, high=0.9),
    "elu_backward": Case(lambda g, x: aten.elu_backward(g, 1, 1, 1, False, x), 2),
    "glu_backward": Case(lambda g, x: aten.glu_backward(g[:, : g.shape[1] // 2], x, 1), 2),
    "softmax_backward": Case(
        lambda g, y: aten._softmax_backward_data(g, y, 1, y.dtype), 2, -1, 1, drifts=True
    ),
    "log_softmax_backward": Case(
        lambda g, y: aten._log_softmax_backward_data(g, y, 1, y.dtype), 2, -1, 1, drifts=True
    ),
    "mse_loss_backward": Case(lambda g, x, y: aten.mse_loss_backward(g, x, y, 0), 3),
    "layer_norm_backward": Case(layer_norm_gradients, 2, -1, 1, drifts=True),
    "batch_norm_backward": Case(batch_norm_gradients, 2, -1, 1, drifts=True),
    "group_norm_backward": Case(group_norm_gradients, 2, -1, 1, drifts=True),
    "convolution_backward": Case(depthwise_gradients, 2, -1, 1, drifts=True),
    "embedding_backward": Case(
        lambda g, i: aten.embedding_dense_backward(g, i, len(g), -1, False), places=each_row
    ),
    "slice_backward": Case(
        lambda g: aten.slice_backward(g, [len(g), 2 * g.shape[1]], 1, 0, g.shape[1], 1)
    ),
    "select_backward": Case(lambda g: aten.select_backward(g, [2, *g.shape], 0, 1)),
    "unfold_backward": Case(
        lambda g: aten.unfold_backward(
            g.view(len(g), -1, 8), [len(g), g.shape[1] // 2 + 4], 1, 8, 4
        )
    ),
    **pool_gradient("avg_pool2d", images, [3, 3], [1, 1], [1, 1], False, True, None),
    **pool_gradient("avg_pool3d", volumes, [2] * 3, [2] * 3, [0] * 3, False, True, None),
    **pool_gradient("max_pool2d_with_indices", images, [3, 3], [2, 2], [1, 1], [1, 1], False),
    **pool_gradient("max_pool3d_with_indices", volumes, [2] * 3, [2] * 3, [0] * 3, [1] * 3, False),
    **pool_gradient("_adaptive_avg_pool2d", images, [4, 4]),
    **pool_gradient("adaptive_max_pool2d", images, [4, 4]),
    **pad_gradient("reflection_pad2d", images, 2),
    **pad_gradient("replication_pad2d", images, 2),
    **pad_gradient("reflection_pad3d", volumes, 3),
    **resize_gradient("nearest"),
    **resize_gradient("bilinear", False),
    **resize_gradient("bicubic", False),
    "dropout": Case(lambda x: F.dropout(x, 0.1), is_random=True),
    "exponential": Case(lambda x: torch.empty_like(x).exponential_(), is_random=True),
    "rand_like": Case(lambda x: torch.rand_like(x), is_random=True),
    "randn_like": Case(lambda x: torch.randn_like(x), is_random=True),
    "bernoulli": Case(lambda x: torch.bernoulli(x), low=0, high=1, is_random=True),
}


def operands_for(case: Case, dtype: torch.dtype, shape: tuple[int, ...]) -> list:
    operands = [
        torch.empty(shape).uniform_(case.low, case.high).to(dtype) for _ in range(case.operands)
    ]
    last = case.places(operands[0]) if case.places else ()
    return [*operands, *(last if isinstance(last, tuple) else (last,))]


def measure(case: Case, dtype: torch.dtype, shape: tuple[int, ...], rounds: int) -> list[float]:
    """The median seconds of eager, and of fuser."""
    operands = operands_for(case, dtype, shape)
    functions = case.function, fuser.jit(case.ours or case.function)
    expected, actual = (each(*operands) for each in functions)
    if case.drifts:
        wide = case.function(*(x.double() if x.is_floating_point() else x for x in operands))
        expected = tuple(x.to(dtype) for x in wide) if isinstance(wide, tuple) else wide.to(dtype)
    if not case.is_random:
        tolerance = torch.finfo(dtype).eps ** 0.5  # sums are added in another order
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)

    def times(operands: list) -> list[float]:
        calls = (partial(each, *operands) for each in functions)
        return list(take_turns(dict(zip(("eager", "fuser"), calls)), rounds).values())

    eager, ours = times(operands)
    if ours <= eager or shape != SIZES["large"]:
        return [eager, ours]
    sets = [operands_for(case, dtype, shape) for _ in range(FRESH_SETS)]  # alive, so all differ
    return sorted(map(times, sets), key=lambda x: x[1] / x[0])[FRESH_SETS // 2]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    chosen = [x for x in CASES if not options.names or x.partition("(")[0] in options.names]
    if not chosen:
        parser.error(f"no op is named {options.names}: choose from {', '.join(CASES)}")
    keep_freed_memory()
    torch.manual_seed(0)
    slower = []
    print(f"{'':50}{'eager, us':>10}{'fuser':>10}{'ratio':>8}")
    for name, dtype, size in itertools.product(chosen, options.dtypes, options.sizes):
        if dtype == "bfloat16" and name in NO_BFLOAT16:
            continue
        eager, ours = measure(CASES[name], getattr(torch, dtype), SIZES[size], options.rounds)
        line = (
            f"{name:34}{dtype:10}{size:6}{eager * 1e6:10.0f}{ours * 1e6:10.0f}{ours / eager:8.2f}"
        )
        print(line, flush=True)
        if size == "large" and ours > TOLERATED * eager:
            slower.append((ours / eager, line))
    print(f"\n{len(slower)} take over {TOLERATED} times as long as eager at the large size")
    print(*(line for _, line in sorted(slower, reverse=True)), sep="\n")


if __name__ == "__main__":
    main()
