"""A PyTorch function as a JAX one, so that XLA can be timed on every workload.

The function's ATen graph is interpreted with `jax.numpy` under `jax.jit`. Softmax, layer norm and
the activations stay whole, as a JAX user would write them. What the table lacks is decomposed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

# Every call is waited for, so handing it to another thread would only add to JAX's times.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """64-bit types become 32-bit ones, as they do for any JAX user."""
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def to_jax(x: torch.Tensor) -> jax.Array:
    """A dense copy, since JAX has no strides."""
    return jnp.asarray(np.array(jax.dlpack.from_dlpack(x.contiguous())))


def _slice(x, dim=0, start=None, end=None, step=1):
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, end, step, dim % x.ndim)


def _pad(x, widths, value=0):
    last_first = [(low, high, 0) for low, high in zip(widths[::2], widths[1::2])]
    untouched = [(0, 0, 0)] * (x.ndim - len(last_first))
    return lax.pad(x, jnp.array(value, x.dtype), untouched + last_first[::-1])


def _expand(x, shape):
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, shape)])


def _reduction(function):
    return lambda x, dims=None, keepdim=False, dtype=None: function(
        x, tuple(dims) if dims else None, keepdims=keepdim
    )


def _var(x, dims=None, correction=1, keepdim=False):
    return _reduction(functools.partial(jnp.var, ddof=correction))(x, dims, keepdim)


def _var_mean(x, dims=None, correction=1, keepdim=False):
    return _var(x, dims, correction, keepdim), _reduction(jnp.mean)(x, dims, keepdim)


def _layer_norm(x, shape, weight, bias, eps):
    variance, mean = _var_mean(x, range(-len(shape), 0), 0, True)
    rstd = lax.rsqrt(variance + eps)
    y = (x - mean) * rstd
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, rstd


# These only move values. Every result is then cast to the type that PyTorch gives it.
MOVEMENT: dict[str, Callable] = {
    **dict.fromkeys(["_to_copy", "alias", "clone", "detach", "lift_fresh_copy"], lambda x, **_: x),
    **dict.fromkeys(["view", "_unsafe_view"], jnp.reshape),
    "cat": lambda parts, dim=0: jnp.concatenate(parts, dim),
    "constant_pad_nd": _pad,
    "embedding": lambda table, indices, *_: table[indices],
    "expand": _expand,
    "flip": jnp.flip,
    "gather": lambda x, dim, indices: jnp.take_along_axis(x, indices, dim),
    "index": lambda x, indices: x[tuple(slice(None) if at is None else at for at in indices)],
    "index_select": lambda x, dim, indices: jnp.take(x, indices, dim),
    "permute": jnp.transpose,
    "repeat": jnp.tile,
    "roll": jnp.roll,
    "scalar_tensor": lambda value, **_: value,
    "select": lambda x, dim, at: lax.index_in_dim(x, at, dim % x.ndim, keepdims=False),
    "slice": _slice,
    "split": lambda x, size, dim=0: jnp.split(x, np.arange(size, x.shape[dim], size), dim),
    "split_with_sizes": lambda x, sizes, dim=0: jnp.split(x, np.cumsum(sizes)[:-1], dim),
    "squeeze": jnp.squeeze,
    "stack": lambda parts, dim=0: jnp.stack(parts, dim),
    "t": jnp.transpose,
    "transpose": jnp.swapaxes,
    "unsqueeze": jnp.expand_dims,
    "where": jnp.where,
}

# These compute, and like PyTorch they do so in float32 for the 16-bit floats.
ARITHMETIC: dict[str, Callable] = {
    **{x: getattr(jnp, x) for x in ["abs", "cos", "exp", "log", "log1p", "sin", "sqrt", "tanh"]},
    **{x: getattr(jnp, x) for x in ["maximum", "minimum", "reciprocal", "round", "sign", "pow"]},
    **{x: getattr(lax, x) for x in ["erf", "neg", "rsqrt"]},
    **{x: getattr(jax.nn, x) for x in ["relu", "sigmoid", "silu"]},
    **{x: _reduction(getattr(jnp, x)) for x in ["amax", "amin", "mean", "sum"]},
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "add": lambda x, y, alpha=1: x + (y if alpha == 1 else alpha * y),
    "bitwise_and": jnp.bitwise_and,
    "bitwise_not": jnp.invert,
    "clamp": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "div": jnp.true_divide,
    "eq": jnp.equal,
    "ge": jnp.greater_equal,
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "gt": jnp.greater,
    "le": jnp.less_equal,
    "lt": jnp.less,
    "mul": jnp.multiply,
    "native_layer_norm": _layer_norm,
    "ne": jnp.not_equal,
    "sub": lambda x, y, alpha=1: x - (y if alpha == 1 else alpha * y),
    "var": _var,
    "var_mean": _var_mean,
}


def _widened(x):
    is_half = isinstance(x, jax.Array) and x.dtype in (jnp.bfloat16, jnp.float16)
    return x.astype(jnp.float32) if is_half else x


def _evaluate(node: fx.Node, values: dict):
    args, keywords = fx.node.map_arg((node.args, node.kwargs), values.get)
    if not hasattr(node.target, "overloadpacket"):
        return node.target(*args)  # picks one of several results
    name = node.target.overloadpacket.__name__
    if name in MOVEMENT:
        result = MOVEMENT[name](*args, **keywords)
    elif name in ARITHMETIC:
        result = ARITHMETIC[name](*map(_widened, args), **keywords)
    else:
        raise NotImplementedError(f"{node.target} has no JAX form: add one to tools/jax_peer.py")

    def typed(x, like):
        return jnp.asarray(x, jax_dtype(like.dtype))

    wanted = node.meta["val"]
    is_one = isinstance(wanted, torch.Tensor)
    return typed(result, wanted) if is_one else list(map(typed, result, wanted))


@functools.cache
def _decompositions() -> dict:
    table = torch.export.default_decompositions().materialize()
    known = MOVEMENT.keys() | ARITHMETIC.keys()
    return {op: rule for op, rule in table.items() if op.overloadpacket.__name__ not in known}


def as_jax(function: Callable, inputs: Sequence[torch.Tensor]) -> Callable:
    """`function` for JAX arrays like `inputs`. Its first call traces and compiles."""
    graph = make_fx(function, _decompositions(), tracing_mode="fake")(*inputs).graph

    def interpret(*arrays):
        values = dict(zip(graph.find_nodes(op="placeholder"), arrays, strict=True))
        for node in graph.nodes:
            if node.op == "call_function":
                values[node] = _evaluate(node, values)
        return tuple(values[x] for x in graph.output_node().args[0])

    return jax.jit(interpret)
