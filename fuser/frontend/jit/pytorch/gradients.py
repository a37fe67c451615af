"""A call that autograd must follow goes through `torch.compile`, with fuser as the backend.

So the derivatives are PyTorch's own, both passes are fused as the backend fuses them, and Dynamo's
guards follow the state that the function reads. PyTorch finds the backend by its name.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from fuser.errors import DefinitionError, InputError
from fuser.frontend.jit.state import pytorch
from fuser.pipeline import Options
from fuser.runtime import private
from fuser.runtime.call.gradients import GradientError
from fuser.runtime.libraries.arrays import library_of

MAX_GRAPHS = 64  # for one function, which then starts afresh

_serials = itertools.count()


class Untraceable(DefinitionError):
    """Dynamo could make no graph of a function."""


def require_none(leaves: Sequence[Any]) -> None:
    """Raise what a program would, if autograd must follow one of `leaves`."""
    if (torch := sys.modules.get("torch")) and torch.is_grad_enabled():
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                raise GradientError("an argument requires grad")


class Differentiable:
    """`function`, with a forward and a backward graph for each kind of call."""

    def __init__(self, function: Callable[..., Any], device: object, options: Options) -> None:
        if any(options.params):
            raise InputError(
                "an argument requires grad, but params are for the kernels of a call without "
                "gradients: leave them out, or call the function under torch.no_grad()"
            )
        self._function = function
        self._options = {"device": device} | {
            name: getattr(options, name) for name in ("algebra", "products", "tune")
        }
        self._dynamo = private.dynamo_strictly(MAX_GRAPHS)
        self._compiled = self._compile()

    def _compile(self) -> Any:
        """Dynamo keeps graphs with a code object, and the sizes that varied with its name."""
        code = _enter.__code__.replace(co_name=f"jit_{next(_serials)}")
        entry: Any = FunctionType(code, globals())
        entry.__wrapped__ = self._function  # for `fuser.pytorch.report`
        compile = sys.modules["torch"].compile
        return compile(entry, backend="fuser", fullgraph=True, options=self._options)

    def __call__(self, args: Sequence[Any], keywords: dict[str, Any], leaves: Sequence[Any]) -> Any:
        _check(leaves)
        earlier = {x.grad_fn for x in _tensors(leaves)}
        try:
            with self._dynamo.settings():
                result = self._compiled(self._function, args, keywords)
        except self._dynamo.too_many_graphs:
            self._compiled = self._compile()
            return self(args, keywords, leaves)
        except self._dynamo.untraceable as error:
            raise Untraceable(
                "an argument requires grad, so PyTorch must trace the function too, and it cannot: "
                "write only what a plain tensor takes, such as F.silu(x) or fuser.silu(x) for "
                f"x.silu(), or call it under torch.no_grad(). PyTorch says:\n\n{error}"
            ) from error
        for step in {x.grad_fn for x in _tensors((result, leaves))} - earlier - {None}:
            step.register_prehook(_refuse_second_derivative)
        return result


def _enter(function: Callable[..., Any], args: Any, keywords: Any) -> Any:
    return function(*args, **keywords)


def _check(leaves: Sequence[Any]) -> None:
    pytorch.refuse_observers()
    if private.torch_transforms_gradients():
        raise InputError(
            "torch.func and forward-mode AD must see each operation, and a fuser.jit function "
            "would hide them in its kernels: call the plain function, which is its __wrapped__"
        )
    if any(library_of(x) not in (None, "torch") for x in leaves):
        raise InputError(
            "one argument requires grad, and another is an array that is not PyTorch's: pass "
            "torch.as_tensor(array)"
        )


def _tensors(tree: Any) -> Iterator[Any]:
    for x in tree.values() if isinstance(tree, dict) else tree:
        if library_of(x) == "torch":
            yield x
        elif isinstance(x, tuple | list | dict):
            yield from _tensors(x)


def _refuse_second_derivative(gradients: Any) -> None:
    """Backward runs in grad mode only for `create_graph`. PyTorch might drop terms in silence."""
    if sys.modules["torch"].is_grad_enabled():
        raise InputError(
            "a fuser.jit function has no second derivative, so create_graph=True cannot pass "
            "through it: call the plain function, which is its __wrapped__"
        )
