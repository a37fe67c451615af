"""`jit`: compile a function that is written as for PyTorch, by running it on proxies.

The function is traced again for each new combination of types, shapes and strides. Whatever it
reads besides its arguments is fixed in each program as it was when that was traced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from fuser import ops, pipeline
from fuser.cache import ProgramCache
from fuser.errors import DefinitionError
from fuser.frontend.binding import Binder, SymbolicAxes
from fuser.frontend.proxies import Proxy, TensorProxy, Trace
from fuser.frontend.translation import Typed, stored
from fuser.idmodel import IdModel
from fuser.ir import Fusion, TensorView
from fuser.runtime import Program, resolve_device

Function = Callable[..., Any]


class Jitted:
    """A function that takes tensors and numbers, and returns a tensor, a tuple or a list."""

    def __init__(self, function: Function, device: object = None) -> None:
        functools.update_wrapper(self, function)
        self._function, self._device = function, device
        # A program would take an int for a float, but the function may tell them apart.
        self._programs: dict[tuple[type, ...], ProgramCache] = {}
        self._containers: dict[int, type] = {}  # what holds the results, by their number

    def __call__(self, *args: Any) -> Any:
        types = tuple(map(type, args))
        programs = self._programs.get(types)
        if programs is None:
            if any(isinstance(x, Proxy) for x in args):  # one jit function calls another
                return self._function(*args)
            programs = self._programs[types] = ProgramCache()
        results = programs.run(args, self._device, lambda axes: self.bind(args, axes))
        container = self._containers[len(results)]
        return results[0] if container is TensorProxy else container(results)

    def compile(
        self, *args: Any, device: object = None, symbolic_axes: SymbolicAxes = ()
    ) -> Program:
        """A program for arguments like these, and of other sizes along `symbolic_axes`."""
        resolved = resolve_device(self._device if device is None else device, args)
        return pipeline.compile_fusion(self.bind(args, symbolic_axes), resolved)

    def id_model(self, *args: Any, scheduled: bool = False) -> IdModel:
        """The ID graphs for these arguments, before or after scheduling."""
        return pipeline.id_model(self.bind(args), resolve_device(self._device, args), scheduled)

    def bind(self, args: Sequence[Any], symbolic_axes: SymbolicAxes = ()) -> Fusion:
        """New, unscheduled IR for these arguments."""
        binder = Binder(args, symbolic_axes)
        has_torch = any(array and array.library == "torch" for array in binder.arrays)
        trace = Trace(binder.fusion, "torch" if has_torch else "numpy")
        inputs = [binder.undeclared() for _ in args]
        typed = tuple(Typed(x, x.dtype) if isinstance(x, TensorView) else x for x in inputs)
        for result in self._unpacked(trace.run(self._function, typed)):
            ops.output(trace.fusion, stored(trace.fusion, trace.unwrap(result)))
        return trace.fusion

    def _unpacked(self, returned: Any) -> Sequence[TensorProxy]:
        container = type(returned)
        results = returned if container in (list, tuple) else [returned]
        if not results or not all(isinstance(x, TensorProxy) for x in results):
            raise TypeError(
                "a function under fuser.jit must return a tensor computed from its arguments, or "
                f"a tuple or list of them, not {returned!r}"
            )
        earlier = self._containers.setdefault(len(results), container)
        if earlier is not container:
            raise DefinitionError(
                f"a function under fuser.jit returned a {earlier.__name__} before and a "
                f"{container.__name__} now: hold its results in the same way in every call"
            )
        return results


@overload
def jit(function: Function, *, device: object = None) -> Jitted: ...
@overload
def jit(*, device: object = None) -> Callable[[Function], Jitted]: ...
def jit(function: Function | None = None, *, device: object = None) -> Any:
    """Decorate a function with `@jit`, or with `@jit(device="sim")`."""
    return (
        functools.partial(Jitted, device=device) if function is None else Jitted(function, device)
    )
