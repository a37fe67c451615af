"""Try some calls of Dynamo's graph eagerly, on stand-ins, and hold the graph to what they do.

Tracing replaces a function by fake tensors and decompositions. For some functions, those order a
result's axes unlike the kernel, promote its type, or accept what the kernel refuses. The kernels'
own rules differ between devices and releases, so they are asked, once for each kind of call, while
the graph is traced.
"""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fuser.pytorch import nodes
from fuser.pytorch.passes.stand_ins import rehearse

# Each is safe to run on zeros, and takes little longer than to read its operands.
_NAMES = (
    "all aminmax any batch_norm binary_cross_entropy binary_cross_entropy_with_logits celu "
    "channel_shuffle complex copysign cross_entropy div divide elu floor_divide floordiv glu "
    "group_norm hardshrink hardsigmoid hardswish heaviside huber_loss instance_norm interpolate "
    "ldexp log_sigmoid log_softmax logaddexp logaddexp2 logical_and logical_or logical_xor "
    "logsigmoid max_pool1d max_unpool2d mse_loss multi_margin_loss multilabel_margin_loss "
    "multilabel_soft_margin_loss native_batch_norm native_dropout native_group_norm nll_loss "
    "normal one_hot pad pixel_shuffle pixel_unshuffle pow prelu roll rot90 rpow rrelu selu "
    "smooth_l1_loss soft_margin_loss softshrink special_xlog1py special_xlogy threshold "
    "_threshold upsample_bilinear upsample_nearest xlogy"
)
DOUBTFUL = frozenset(_NAMES.split())
_ASSIGNMENTS = frozenset(
    getattr(operator, name)
    for name in ("setitem", "iadd", "isub", "imul", "itruediv", "iand", "ior", "ixor", "ipow")
)


def _fail(kind: str, message: str) -> None:
    raise getattr(builtins, kind, RuntimeError)(message)


_FAIL = nodes.define_effect("fail", _fail)


def follow_eager(graph: fx.Graph) -> None:
    """Put a step after each doubtful call, which AOTAutograd runs as it traces."""
    for node in list(graph.nodes):
        name = None if node.kwargs.get("generator") else _name_of(node)
        if name in DOUBTFUL:
            with graph.inserting_after(node):
                step = graph.call_function(_mender(node), (node, node.args, node.kwargs))
            step.meta = {k: v for k, v in node.meta.items() if k != "unbacked_bindings"}
            node.replace_all_uses_with(step, functools.partial(operator.is_not, step))
        elif name and _writes_over_itself(node, name):
            args, kwargs = fx.map_arg(
                (node.args, node.kwargs), lambda x: x.meta.get("example_value")
            )
            error = rehearse(_function(node), args, kwargs, shares=True)
            if isinstance(error, Exception) and "memory location" in str(error):
                with graph.inserting_before(node):
                    graph.call_function(_FAIL, (type(error).__name__, str(error)))


def _name_of(node: fx.Node) -> str | None:
    """The name of the function or method of PyTorch's that a node calls."""
    if node.op == "call_method" and hasattr(torch.Tensor, node.target):
        return str(node.target).removeprefix("__").removesuffix("__")
    home = getattr(node.target, "__module__", None) or ""
    is_pytorchs = home in ("torch", "_operator") or home.startswith(
        ("torch._C", "torch._ops.aten", "torch._tensor", "torch.functional", "torch.nn.functional")
    )
    if node.op != "call_function" or not is_pytorchs:
        return None
    return str(node.target.__name__).partition(".")[0]


def _function(node: fx.Node) -> Callable[..., Any]:
    is_method = node.op == "call_method"
    return getattr(torch.Tensor, node.target) if is_method else node.target  # type: ignore[no-any-return]


def _writes_over_itself(node: fx.Node, name: str) -> bool:
    """Whether a call writes to an expanded tensor, or to memory that holds another operand."""
    if node.target not in _ASSIGNMENTS and not name.endswith("_"):
        return False
    given = [x.meta.get("example_value") for x in nodes.leaves(node.args) if isinstance(x, fx.Node)]
    target, *others = [*filter(nodes.is_strided, given)] or [None]
    if target is None:
        return False
    is_shared = any(x.untyped_storage() is target.untyped_storage() for x in others)
    return is_shared or 0 in nodes.estimates(target.stride())


def _mender(node: fx.Node) -> Callable[..., Any]:
    function = _function(node)

    def as_in_eager(result: Any, args: Any, kwargs: Any) -> Any:
        found = rehearse(function, args, kwargs)
        if isinstance(found, Exception):
            _FAIL(type(found).__name__, str(found))
        elif found and nodes.is_strided(result):
            result = result if result.dtype is found.dtype else result.to(found.dtype)
            return _in_order(result, found.order) if result.ndim == len(found.order) else result
        return result

    return as_in_eager


def _in_order(result: torch.Tensor, order: list[int]) -> torch.Tensor:
    sizes, strides = nodes.estimates(result.shape), nodes.estimates(result.stride())
    steps = [strides[at] for at in order if sizes[at] > 1]
    if steps == sorted(steps, reverse=True):
        return result
    back = sorted(range(result.ndim), key=order.__getitem__)
    # The copy makes it no view, in autograd's eyes too.
    return result.permute(order).contiguous().permute(back).clone()
