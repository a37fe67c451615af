"""Every use of another library's private names, each with a fallback that needs none.

A function here looks for its shortcut once and returns something to call, so a release that
drops a name makes fuser slower, and never wrong. Those that only the cache of traces needs are in
`pytorch/traces/internals.py`.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

_DATA_OFFSET = object.__basicsize__  # an ndarray's first field is its data pointer
_THREAD_WORDS = 20  # the first of a PyThreadState, which hold its profiler


def _find(owner: Any, path: str) -> Any:
    """The attribute at a dotted path, or None."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def llvm_lock(binding: Any) -> AbstractContextManager[Any]:
    """The lock around every llvmlite call, or one that covers fuser's own compiles."""
    lock: AbstractContextManager[Any] | None = _find(binding, "ffi.lib._lock")
    return lock or threading.RLock()


def numpy_address_reader(offset: int = _DATA_OFFSET) -> Callable[[Any], int]:
    """A function from an ndarray to the address of its first element."""
    word_at = ctypes.c_size_t.from_address

    def read_field(array: Any) -> int:
        return word_at(id(array) + offset).value

    def ask_numpy(array: Any) -> int:
        return int(array.ctypes.data)

    probe = np.empty(2)[1:]
    return read_field if read_field(probe) == ask_numpy(probe) else ask_numpy


def torch_empty(torch: Any) -> Callable[[tuple[int, ...], tuple[int, ...], Any], Any]:
    """A function from shape, strides and dtype to a fresh CPU tensor."""

    def through_dispatcher(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    return _find(torch, "_C._dynamo.guards._empty_strided_cpu") or through_dispatcher


def torch_gpu_empty(torch: Any, ordinal: int) -> Callable[[Any, Any, Any], Any]:
    """As `torch_empty`, on a GPU. Inductor's shortcut allocates on the current one."""
    device = torch.device("cuda", ordinal)
    empty = _find(torch, "_C._dynamo.guards._empty_strided_cuda")
    current = _find(torch, "_C._cuda_getDevice")

    def through_dispatcher(shape: Any, strides: Any, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def if_current(shape: Any, strides: Any, dtype: Any) -> Any:
        return (empty if current() == ordinal else through_dispatcher)(shape, strides, dtype)

    if not (empty and current and torch.version.cuda and torch.cuda.is_initialized()):
        return through_dispatcher
    return empty if torch.cuda.device_count() == 1 else if_current


def torch_current_stream(torch: Any) -> Callable[[int], int]:
    """A function from a GPU's ordinal to the handle of PyTorch's current stream there."""

    def through_stream_object(ordinal: int) -> int:
        return int(torch.cuda.current_stream(ordinal).cuda_stream)

    return _find(torch, "_C._cuda_getCurrentRawStream") or through_stream_object


def torch_storage_users(torch: Any, storage: Any) -> Callable[[], int] | None:
    """A function that counts the C++ references to `storage`, which the caller keeps alive.

    Without one, no storage is reused.
    """
    count = _find(torch, "_C._storage_Use_Count")
    if count is None or not hasattr(storage, "_cdata"):
        return None
    return functools.partial(count, storage._cdata)


class OpenMP(NamedTuple):
    parallel: Callable[[Any, Any, int, int], None]
    thread_number: int  # the address of `omp_get_thread_num`


def torch_openmp(torch: Any) -> OpenMP | None:
    """The runtime that PyTorch uses. Without it, fuser starts threads."""
    path = _find(torch, "_C.__file__")
    if path is None:
        return None
    try:
        library = ctypes.CDLL(path)
        parallel, number = library.GOMP_parallel, library.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return OpenMP(parallel, ctypes.cast(number, ctypes.c_void_p).value or 0)


def torch_layout_check(torch: Any) -> Callable[[Any, Any, Any], None]:
    """A function that raises AssertionError unless a tensor has a shape and strides."""

    def in_python(tensor: Any, shape: Any, strides: Any) -> None:
        if tensor.shape != shape or tensor.stride() != strides:
            raise AssertionError

    return _find(torch, "_C._dynamo.guards.assert_size_stride") or in_python


def torch_likeness(torch: Any) -> Callable[..., Callable[..., bool]]:
    """A function from tensors to a test of whether others have their types, places and layouts.

    The test sees negated and conjugated views too. It may say no to tensors that are alike, and
    must be given only ones with strides.
    """
    guards = _find(torch, "_C._dynamo.guards.TensorGuards")

    def by_guards(*tensors: Any) -> Any:
        sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
        return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check

    return by_guards if guards else lambda *_: lambda *_: False


def torch_reinterpret(torch: Any) -> Callable[[Any, Any, Any, int], Any]:
    """A function from a tensor, a shape, strides and a further offset to a tensor in its memory."""

    def through_dispatcher(tensor: Any, shape: Any, strides: Any, offset: int) -> Any:
        return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)

    return _find(torch, "_C._dynamo.guards._reinterpret_tensor") or through_dispatcher


def torch_operator(target: Any) -> Any:
    """`target` without the Python method that only passes its arguments on."""
    return getattr(target, "_op", target) if type(target).__name__ == "OpOverload" else target


def is_torch_overload(target: Any) -> bool:
    """Whether `target` is one overload of an operator, such as `aten.add.Tensor`."""
    return isinstance(target, import_module("torch._ops").OpOverload)


def torch_schema(operator: Any) -> Any:
    """An operator's signature, with what it changes in place. PyTorch has no public name for it."""
    return operator._schema


def python_of_sympy(expr: Any) -> str:
    """Source that needs `math` and `torch`. Only PyTorch's printer knows its own functions."""
    return str(import_module("torch.utils._sympy.printers").PythonPrinter().doprint(expr))


def aot_autograd() -> SimpleNamespace:
    """The parts from which PyTorch's manual says to build a backend. None has a public name."""

    def boxed(function: Any) -> Any:
        function._boxed_call = True  # it takes its arguments as one list
        return function

    config = import_module("torch._functorch.config")
    partitioners = import_module("torch._functorch.partitioners")

    def min_cut(*args: Any, **keywords: Any) -> Any:
        # Its own merging of repeats takes two draws for one, and -0.0 for 0.0.
        with config.patch(cse=False):
            return partitioners.min_cut_rematerialization_partition(*args, **keywords)

    return SimpleNamespace(
        backend=import_module("torch._dynamo.backends.common").aot_autograd,
        min_cut=min_cut,
        without_view_replay=partial(config.patch, view_replay_for_aliased_outputs=False),
        decompositions=import_module("torch._decomp").get_decompositions,
        boxed=boxed,
    )


def is_of_backward(node: Any) -> bool:
    """Whether eager's backward pass would run this node of a joint graph."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_dynamos_input(node: Any) -> bool:
    """Whether AOTAutograd says that it passes this input on as it is, with no base in its place."""
    return node.op == "placeholder" and type(node.meta.get("desc")).__name__ == "PlainAOTInput"


def aot_written_inputs() -> list[bool]:
    """For each input of the graph that AOTAutograd has just traced, whether it is written."""
    context = import_module("torch._guards").TracingContext.try_get()
    return [x.mutates_data for x in _find(context, "fw_metadata.input_info") or ()]


def aot_donate_nothing() -> None:
    """Backward overwrites nothing that forward saved, so it may run again with `retain_graph`."""
    context = import_module("torch._guards").TracingContext.try_get()
    if metadata := _find(context, "fw_metadata"):
        metadata.bw_donated_idxs = []


@contextmanager
def torch_effects(operators: Iterable[Any], have: bool) -> Iterator[None]:
    """Meanwhile FX takes `operators` to have effects, and so never drops one as dead. Or not to."""
    impure = import_module("torch.fx.node")._side_effectful_functions
    changed = {x for x in operators if (x in impure) != have}
    try:
        impure ^= changed
        yield
    finally:
        impure ^= changed


def torch_base(tensor: Any) -> Any:
    """The tensor of which autograd knows this one to be a view, or None."""
    return tensor._base


def dynamo_enabled(function: Any) -> Any:
    """`function` without a wrapper of `torch.compiler.disable`, which costs a microsecond."""
    is_disabled = getattr(function, "_torchdynamo_disable", False)
    return getattr(function, "__wrapped__", function) if is_disabled else function


def dynamo_object(number: int) -> Any:
    """The stream or event that the running graph refers to by a number."""
    return import_module("torch._dynamo.graph_bytecode_inputs").get_external_object_by_index(number)


def dynamo_object_number(node: Any) -> int | None:
    """The number of the stream or event that a node of Dynamo's graph stands for."""
    is_lookup = getattr(node.target, "__name__", None) == "get_external_object_by_index"
    return node.args[0] if is_lookup else None


def dynamo_running() -> list[Any]:
    """The functions under `torch.compile` that this thread is inside. Only reports need them."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    wrappers = (x for x in frames if x.f_code.co_name == "compile_wrapper")
    return [x.f_locals["fn"] for x in wrappers if "fn" in x.f_locals]


def dynamo_wrapped(wrapper: Any) -> Any:
    """The module or function just inside one of `torch.compile`'s wrappers, or else None."""
    own = getattr(wrapper, "__dict__", {})
    module = own.get("_modules", {}).get("_orig_mod")
    return own.get("__wrapped__") if module is None else module


def suspend_profiler() -> Callable[[], None]:
    """Turn off this thread's profiler, if it has one. The result turns it on again.

    `sys.setprofile` cannot put back one that is written in C, such as cProfile. Its function lies
    two words before its object in the thread's state, with the tracing function between them.
    """
    profiler = sys.getprofile()
    if profiler is None or callable(profiler):
        sys.setprofile(None)
        return functools.partial(sys.setprofile, profiler)
    state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))()
    words = list((ctypes.c_size_t * _THREAD_WORDS).from_address(state))
    if id(profiler) not in words[2:]:
        return getattr(profiler, "enable", lambda: None)
    signature = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)
    install = signature(("PyEval_SetProfile", ctypes.pythonapi))
    install(None, ctypes.py_object())
    return functools.partial(install, words[words.index(id(profiler), 2) - 2], profiler)


def torch_generator_state(generator: Any) -> bytes:
    """Read with no call that a function mode would see."""
    with sys.modules["torch"]._C.DisableTorchFunction():
        return bytes(generator.get_state().numpy())


def torch_observers(torch: Any) -> SimpleNamespace:
    """Functions that tell what is watching this thread's tensor operations. Few are public."""
    return SimpleNamespace(
        any_function_mode=torch._C._is_torch_function_mode_enabled,
        function_modes=torch.overrides._get_current_function_mode_stack,
        dispatch_modes=torch._C._len_torch_dispatch_stack,
        is_script_tracing=torch._C._is_tracing,
        any_autocast=torch._C._is_any_autocast_enabled,
        plain_function=torch._C._disabled_torch_function_impl,
    )


def torch_default_device(mode: Any) -> Any:
    """The device that a function mode makes the default, or None if it does something else."""
    kind = getattr(sys.modules.get("torch.utils._device"), "DeviceContext", None)
    return mode.device if type(mode) is kind else None


def dynamo_probes() -> tuple[Callable[[], bool], Callable[[], Any]]:
    """Functions that tell whether Dynamo traces their caller, and whether it is offered frames."""
    torch = sys.modules["torch"]
    return torch.compiler.is_dynamo_compiling, torch._C._dynamo.eval_frame.get_eval_frame_callback


def dynamo_skip(function: Any) -> None:
    """Spare Dynamo the attempt to compile `function`, and those that it calls, if it can be."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def dynamo_backend(name: str) -> Any:
    """What `torch.compile` would call for the backend of this name."""
    return import_module("torch._dynamo.backends.registry").lookup_backend(name)


@contextmanager
def torch_faking() -> Iterator[None]:
    """Meanwhile new tensors are fake, ops break down as for AOTAutograd, and no mode looks on."""
    with (
        sys.modules["torch"]._C.DisableTorchFunction(),
        import_module("torch._dispatch.python").enable_python_dispatcher(),
        import_module("torch._subclasses").FakeTensorMode(),
    ):
        yield


def dynamo_runs(function: Callable[[], None]) -> Callable[[], None]:
    """`torch.compiler.assume_constant_result` without PyTorch: Dynamo calls it as it traces."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def dynamo_strictly(graphs: int) -> SimpleNamespace:
    """Settings under which Dynamo also guards on hooks and keeps so many graphs, and its errors."""
    config, errors = import_module("torch._dynamo.config"), import_module("torch._dynamo.exc")
    changes = {"recompile_limit": graphs, "skip_nnmodule_hook_guards": False}
    return SimpleNamespace(
        settings=partial(config.patch, changes),
        too_many_graphs=errors.FailOnRecompileLimitHit,
        untraceable=(errors.Unsupported, errors.TorchRuntimeError, errors.UserError),
    )


def torch_module_call_reads(kind: type) -> tuple[str, ...]:
    """The attributes that calling one of `kind` reads, if it is a module. Each spares a trace."""
    if not issubclass(kind, _find(sys.modules.get("torch"), "nn.Module") or ()):
        return ()
    hooks = "_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks"
    return "_compiled_call_impl", "_call_impl", "forward", *hooks


def signal_functions() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`getsignal` and `signal`, without the search for an enum that takes most of their time."""
    module = sys.modules.get("_signal") or import_module("signal")
    return module.getsignal, module.signal


def torch_transforms_gradients() -> bool:
    """Whether `torch.func` or forward mode is at work, which a custom operator cannot serve."""
    torch = sys.modules["torch"]
    is_transformed = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)()
    return is_transformed or getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def torch_dual_mode_source(forward_ad: str) -> str:
    """Source that is false only if no tensor can have a tangent, given a name for that module."""
    is_known = hasattr(sys.modules["torch"].autograd.forward_ad, "_current_level")
    return f"{forward_ad}._current_level >= 0" if is_known else "True"


def backward_callers() -> list[int] | None:
    """On a thread of autograd's own, the threads that wait for a backward pass. Elsewhere None."""
    task = _find(sys.modules.get("torch"), "_C._current_graph_task_id")
    foreign = getattr(threading, "_DummyThread", ())  # one that Python did not start
    if task is None or task() < 0 or not isinstance(threading.current_thread(), foreign):
        return None
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    return [
        thread
        for thread, top in stacks.items()
        if any(x.f_code.co_name == "_engine_run_backward" for x, _ in traceback.walk_stack(top))
    ]


def cupy_seeds(cupy: Any, count: int) -> list[int]:
    """Unsigned seeds from the current GPU's generator, with the state that CuPy's samplers use.

    That is on the host. cuRAND's, in the fallback, makes the call wait, and refuses a capture.
    """
    state = cupy.random.get_random_state()
    if not hasattr(state, "_rk_seed"):
        return [int(x) for x in state.randint(2**63, size=count, dtype="int64").get()]
    with getattr(state, "_lock", None) or threading.Lock():
        # CuPy's own steps are small, so a long one keeps nearby seeds' sequences apart.
        steps = (int(state._rk_seed) + at * 0x9E3779B97F4A7C15 for at in range(count + 1))
        *seeds, last = (x % (2**64 - 1) for x in steps)
        state._rk_seed = type(state._rk_seed)(last)
    return seeds


def aot_static_inputs() -> list[int]:
    """The parameters, buffers and marked tensors among the inputs of the graph being compiled."""
    context = import_module("torch._guards").TracingContext.try_get()
    return list(_find(context, "fw_metadata.static_input_indices") or ())


def aot_saved_inputs(backward: Any) -> list[int]:
    """The inputs of a backward graph that come from forward."""
    return list(range(import_module("torch._inductor.utils").count_tangents(backward)))


def is_uncapturable(node: Any) -> bool:
    """Whether Inductor would keep this node of an ATen graph out of a CUDA graph."""
    return bool(import_module("torch._inductor.utils").is_cudagraph_unsafe_fx_node(node))


def cuda_graph_recorder(graph: Any, **keywords: Any) -> Callable[..., Any]:
    """From a boxed function, its arguments and its static inputs to one that the trees replay."""
    return partial(
        import_module("torch._inductor.cudagraph_trees").cudagraphify_impl,
        placeholders=tuple(
            import_module("torch._inductor.cudagraph_utils").get_placeholder_info(graph)
        ),
        compile_id=import_module("torch._guards").CompileContext.current_compile_id(),
        **keywords,
    )


def cuda_graphs_begin_backward(ordinal: int) -> None:
    """Tell the trees of a GPU that a backward graph runs without them."""
    trees = import_module("torch._inductor.cudagraph_trees")
    if manager := trees.get_manager(ordinal, create_if_none_exists=False):
        manager.set_to_running_backward()


def reset_cuda_graphs() -> None:
    """Free this thread's trees, if there are any."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
