"""`jit`: compile a function that is written as for PyTorch, by running it on proxies.

A call's *signature* is the structure of its arguments and the types of their leaves. Each has
its own programs. A program serves a call if it accepts the leaves, and if the facts about whatever
else its trace read still hold (see `state`). When none does, the function is traced again.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar, cast, overload

import numpy as np

from fuser import ops, pipeline
from fuser.cache import Axes, ProgramCache
from fuser.errors import DefinitionError
from fuser.frontend.binding import SymbolicAxes, number_type
from fuser.frontend.jit import trees
from fuser.frontend.jit.attempts import Job, Run, settled_run
from fuser.frontend.jit.context import running
from fuser.frontend.jit.proxies import Proxy
from fuser.frontend.jit.pytorch import gradients, modules
from fuser.frontend.jit.pytorch.gradients import Differentiable, Untraceable
from fuser.frontend.jit.results import Packer, add_outputs
from fuser.frontend.jit.spellings import is_dynamo_tracing
from fuser.frontend.jit.standins import Irreplaceable, Restart, Unread
from fuser.frontend.jit.state import LEAVES, Fact, ReadSet, pytorch, write_guard
from fuser.frontend.jit.trees import Structure
from fuser.frontend.translation import stored
from fuser.idmodel import IdModel
from fuser.ir import Fusion, TensorView
from fuser.locks import Lock
from fuser.ops.moving.views import copy
from fuser.pipeline import DEFAULTS, Options
from fuser.runtime import CompiledKernel, Program, describe, private, resolve_device
from fuser.runtime.call.caller import Caller
from fuser.runtime.call.gradients import GradientError
from fuser.runtime.call.mismatches import Mismatch
from fuser.runtime.call.sharing import find_clashes, overlap_error, share_memory
from fuser.runtime.libraries.arrays import library_of
from fuser.symbolic import DataType
from fuser.tuning import compile_for

T = TypeVar("T")
Function = Callable[..., Any]

MAX_SIGNATURES = 256  # for one function
MANY_CHANGES = 16  # of state, in one signature, after which the user is told

# Whether Dynamo is looking at a call. The first after it is imported finds the real probes.
_dynamo = SimpleNamespace(is_tracing=lambda: True, frame_hook=None)


class Jitted:
    """A function or a method of tensors, numbers and static values, nested in any way."""

    __wrapped__: Function

    def __init__(
        self, function: Function, device: object = None, options: Options = DEFAULTS
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._bound: tuple[object, ...] = ()  # an object whose attributes are arguments too
        if isinstance(function, MethodType):
            self._bound, function = (function.__self__,), function.__func__
        elif hasattr(function, "forward"):  # a module
            self._bound, function = (function,), operator.call
        self._function: Function = function
        self._device, self._options = device, options
        self._attributes: dict[type, tuple[str, ...]] = {}
        self._pinned: dict[int, object] = {}  # objects and classes that take no stand-in
        self._signatures: dict[Hashable, _Signature] = {}
        self._differentiable: Differentiable | None = None
        self._lock = Lock()

    def __reduce__(self) -> Any:
        """A decorated function goes by its name, like a plain one. A copy has no programs yet."""
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(name)(sys.modules.get(self.__module__)) is self:
                return name
        return Jitted, (self.__wrapped__, self._device, self._options)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        if owner is None:
            return self
        return functools.partial(self, owner) if is_dynamo_tracing() else MethodType(self, owner)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if "torch._dynamo" in sys.modules and (_dynamo.is_tracing() or _dynamo.frame_hook()):
            _meet_dynamo()
            if is_dynamo_tracing():  # the function becomes a part of its graph
                return self._function(*self._bound, *args, **keywords)
            return sys.modules["torch"].compiler.disable(_call_unseen)(self, args, keywords)
        if running() is not None:  # one jit function calls another
            return self._function(*self._bound, *args, **keywords)
        signature = self._signatures.get(tuple(map(type, args)))
        if signature is None or keywords:
            return self._with_leaves(args, keywords, functools.partial(self._run, args, keywords))
        try:
            outputs = None if signature.writes else signature.try_call(args, self._device)
        except GradientError:
            outputs = None
        return self._run(args, keywords, signature, args) if outputs is None else outputs[0]

    def _run(
        self,
        args: Sequence[Any],
        keywords: dict[str, Any],
        signature: _Signature,
        leaves: Sequence[Any],
        reads: ReadSet | None = None,
    ) -> Any:
        try:
            return signature.run(leaves, reads)
        except GradientError:
            pass  # so that it is not the context of another error
        if self._differentiable is None:
            self._differentiable = Differentiable(self._function, self._device, self._options)
        try:
            return self._differentiable((*self._bound, *args), keywords, leaves)
        except Untraceable as error:
            untraceable = error
        # A fault of the function's own raises here what it would without gradients.
        with sys.modules["torch"].no_grad(), contextlib.suppress(GradientError):
            self._with_leaves(args, keywords, _Signature.bind)
        raise untraceable

    def compile(
        self, *args: Any, device: object = None, symbolic_axes: SymbolicAxes = (), **keywords: Any
    ) -> Program:
        """A program for arguments like these, and of other sizes along `symbolic_axes`.

        It takes and returns tensors and numbers in flat lists, in which the axes count too.
        """

        def compiled(
            signature: _Signature, leaves: Sequence[Any], reads: ReadSet | None
        ) -> Program:
            resolved = resolve_device(self._device if device is None else device, leaves)
            fusion = signature.bind(leaves, reads, symbolic_axes)
            return compile_for(leaves, fusion, resolved, self._options)

        return self._with_leaves(args, keywords, compiled)

    def id_model(self, *args: Any, scheduled: bool = False, **keywords: Any) -> Any:
        """The ID graphs before scheduling, or after: then a list if there are several kernels."""

        def modelled(
            signature: _Signature, leaves: Sequence[Any], reads: ReadSet | None
        ) -> IdModel | list[IdModel]:
            device = resolve_device(self._device, leaves)
            return pipeline.id_model(
                signature.bind(leaves, reads), device, scheduled, self._options
            )

        return self._with_leaves(args, keywords, modelled)

    def bind(self, args: Sequence[Any], symbolic_axes: SymbolicAxes = ()) -> Fusion:
        """New, unscheduled IR for these arguments."""
        return self._with_leaves(args, {}, functools.partial(_Signature.bind, axes=symbolic_axes))

    def _with_leaves(
        self,
        args: Sequence[Any],
        keywords: dict[str, Any],
        action: Callable[[_Signature, Sequence[Any], ReadSet | None], T],
    ) -> T:
        """`action(signature, leaves, reads)`, once the leaves hold each attribute that is read."""
        tree, reads = ((*self._bound, *args), keywords), None
        while True:
            leaves, structure = trees.flatten(tree, _is_argument, self._attributes, self._pinned)
            # A program would take an int for a float, but the function may tell them apart.
            types = tuple(map(type, leaves))
            # Plain calls are keyed so that `__call__` can find them without flattening anything.
            positional, _ = trees.branches_of(structure)
            is_plain = not keywords and not self._bound and trees.flat_container(positional)
            key = types if is_plain else (structure, types)
            try:
                signature = self._signatures.get(key) or self._add(key, structure, leaves)
                return action(signature, leaves, reads)
            except Restart as restart:
                reads = restart.progress
                self._learn(restart, key)

    def _learn(self, restart: Restart, key: Hashable) -> None:
        with self._lock:
            if isinstance(restart, Irreplaceable):
                self._pinned.update((id(x), x) for x in restart.values)
            elif isinstance(restart, Unread):
                known = self._attributes.get(restart.owner, ())
                known = known or private.torch_module_call_reads(restart.owner)
                self._attributes[restart.owner] = tuple(dict.fromkeys((*known, restart.name)))
                self._signatures.pop(key, None)

    def _add(self, key: Hashable, structure: Structure, leaves: Sequence[Any]) -> _Signature:
        job = functools.partial(Job, self._function, structure, device=self._device)
        signature = _Signature(job, self._pinned, self._device, leaves, self._options)
        with self._lock:
            if len(self._signatures) >= MAX_SIGNATURES:
                del self._signatures[next(iter(self._signatures))]
            return self._signatures.setdefault(key, signature)


@private.dynamo_runs
def _meet_dynamo() -> None:
    """Where a graph breaks at a call, Dynamo must not go on to compile the function in pieces."""
    _dynamo.is_tracing, _dynamo.frame_hook = private.dynamo_probes()
    private.dynamo_skip(Jitted.__call__)


def _call_unseen(function: Jitted, args: Any, keywords: Any) -> Any:
    """For a call between two of Dynamo's graphs, which runs its own kernels."""
    return function(*args, **keywords)


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_argument(value: object) -> bool:
    """Whether a program takes `value` at run time. Not a bool: `x is True` cannot be traced."""
    if type(value) in (int, float, np.ndarray) or _is_tensor(value):
        return True
    if isinstance(value, Proxy):
        raise DefinitionError(f"{value!r} was kept from a call of a jit function that has ended")
    if library_of(value):
        return True
    return isinstance(value, np.generic) and number_type(value) is not None


def _is_result(value: object) -> bool:
    return isinstance(value, Proxy) or _is_argument(value)


class _Traced:
    """A program in a cache, which takes a call only while its trace's facts hold.

    Its one output is what the function returns.
    """

    def __init__(self, program: Program, facts: list[Fact], pack: Packer) -> None:
        self.device, self._program, self._pack = program.device, program, pack
        self.facts, self._guard = facts, write_guard(facts)
        self._caller: Caller = _unwritten

    @property
    def kernels(self) -> list[CompiledKernel]:
        return self._program.kernels

    def __call__(self, *leaves: Any) -> list[Any]:
        results = self._program(*leaves)
        self._caller = self._program.caller(leaves)  # a signature's leaves keep their types
        return [self._pack(results, leaves)]

    def try_call(self, leaves: Sequence[Any]) -> list[Any] | None:
        if not self._guard(leaves):
            return None
        results: Any = self._caller(leaves)
        if type(results) is not list and results.rule == "memory":
            results = self._program.run(leaves)
        return [self._pack(results, leaves)] if type(results) is list else None


def _unwritten(leaves: Sequence[object]) -> Mismatch:
    return Mismatch("memory", None)


class _Signature:
    """The programs for arguments of one structure, whose leaves have the same types."""

    def __init__(
        self,
        job: Callable[..., Job],
        pinned: Collection[int],
        device: object,
        leaves: Sequence[Any],
        options: Options,
    ) -> None:
        self._job, self._pinned, self._device = job, pinned, device
        self._programs = ProgramCache(options)
        self.try_call = self._programs.try_call
        self._changes = 0
        self.writes = False  # whether any of the programs overwrites an argument
        for kind in set(map(type, filter(_is_tensor, leaves))):
            pytorch.check_subclass(kind)

    def run(self, leaves: Sequence[Any], reads: ReadSet | None = None) -> Any:
        if self.writes:  # a program could only refuse to overwrite what autograd follows
            gradients.require_none(leaves)
        outputs = self.try_call(leaves, self._device)
        if outputs is None:
            compile = functools.partial(self._compile, leaves, reads)
            outputs = self._programs.run_or_compile(leaves, self._device, compile)
        return outputs[0]

    def _compile(self, leaves: Sequence[Any], reads: ReadSet | None) -> Program:
        gradients.require_none(leaves)
        self._count_change()
        hooks: list[Any] = []

        def bind(axes: Axes) -> Fusion:
            job = self._job(leaves, axes, is_guarded=True)
            run, returned, structure = self._traced(job, reads)
            hooks[:] = run.facts, add_outputs(run.trace, returned, structure, Jitted)
            fusion = run.trace.fusion
            if not fusion.outputs:  # the function only hands back its arguments
                ops.output(fusion, ops.full(fusion, [0], False, DataType.Bool))
            return fusion

        program = self._programs.compile(leaves, self._device, bind)
        program.refuse_overlaps()
        return cast(Program, _Traced(program, *hooks))

    def _count_change(self) -> None:
        latest: Any = self._programs.latest
        facts = (
            (x for x in latest.facts if all(y is not LEAVES for y in x.operands)) if latest else ()
        )
        if changed := next((x for x in facts if not x.holds()), None):
            self._changes += 1
            if self._changes == MANY_CHANGES:
                warnings.warn(
                    f"fuser.jit has compiled a function {MANY_CHANGES} times for changes in what "
                    f"it reads, now in {changed.label}: pass that as an argument",
                    stacklevel=2,
                )

    def bind(self, leaves: Sequence[Any], reads: ReadSet | None, axes: SymbolicAxes = ()) -> Fusion:
        """A fusion with an output for each leaf that is returned."""
        run, returned, _ = self._traced(self._job(leaves, [*axes], is_guarded=False), reads)
        for leaf in returned:
            ops.output(run.trace.fusion, run.trace.result(leaf)[0])
        return run.trace.fusion

    def _traced(self, job: Job, reads: ReadSet | None) -> tuple[Run, list[Any], Structure]:
        """A run whose fusion has its writes, and the leaves and structure that it returned."""
        run = settled_run(job, reads, self._pinned)
        written = _write_back(run.trace.fusion, run.arguments)
        _check_apart(job.leaves, written)
        self.writes |= bool(written)
        leaves, structure = trees.flatten(run.returned, _is_result, {})
        for form, kind, _ in trees.parts(structure):
            if form == "object":
                raise TypeError(
                    f"a function under fuser.jit cannot return a {kind.__name__}: return a tuple, "
                    "a list, a namedtuple or a dict"
                )
        if not (leaves or written):
            raise TypeError(
                "a function under fuser.jit must return a tensor or a number, or change an "
                f"argument in place, but this one returned {run.returned!r}"
            )
        return run, leaves, structure


def _write_back(fusion: Fusion, arguments: Sequence[Any]) -> frozenset[int]:
    """Store the arguments that were changed in place, and return their positions."""
    written = []
    for position, (proxy, target) in enumerate(zip(arguments, fusion.inputs)):
        if isinstance(target, TensorView) and proxy.value.tv is not target:
            # A copy, so that no other result with these values lies in the argument's memory.
            final = copy(fusion, "clone", stored(fusion, proxy.value))
            proxy.restate(final)
            ops.output(fusion, final, alias_input=target)
            written.append(position)
    return frozenset(written)


def _check_apart(leaves: Sequence[Any], written: Collection[int]) -> None:
    """Refuse a write to an argument that overlaps another, which a trace could not follow."""
    arrays = {at: x for at, x in enumerate(map(describe, leaves)) if x and x.span[1]}
    spans = [(x.span[0], sum(x.span), at) for at, x in arrays.items()]
    for target, other in find_clashes(spans, written):
        if share_memory(arrays[target], arrays[other]):
            raise overlap_error(target, other)


@overload
def jit(
    function: Function,
    *,
    device: object = None,
    algebra: bool = True,
    params: Any = None,
    products: str = "auto",
    tune: bool = False,
) -> Jitted: ...
@overload
def jit(
    *,
    device: object = None,
    algebra: bool = True,
    params: Any = None,
    products: str = "auto",
    tune: bool = False,
) -> Callable[[Function], Jitted]: ...
def jit(
    function: Function | None = None,
    *,
    device: object = None,
    algebra: bool = True,
    params: Any = None,
    products: str = "auto",
    tune: bool = False,
) -> Any:
    """Decorate a function or a method with `@jit` or `@jit(device="sim")`, or wrap a module.

    With `algebra=False`, each reduction is computed as it is written, in a pass of its own.
    `params` are a kernel's, or a list with those of each kernel, to be used in place of the chosen.
    `products` gives all matrix products to "fuser" or to the "library", and not to the faster.
    With `tune=True`, each compile times other parameters on its arguments, and keeps the fastest.
    """
    options = Options.of(algebra, params, products, tune)

    def decorate(function: Function) -> Any:
        if modules.is_module(function):
            return modules.twin(function, Jitted, device, options)
        return Jitted(function, device, options)

    return decorate if function is None else decorate(function)
