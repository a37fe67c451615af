"""Program: a compiled fusion, to be called on any inputs for which its guards hold."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fuser.errors import DeviceError
from fuser.ir import Fusion, Sizes, TensorView
from fuser.ops.moving.strides import View
from fuser.runtime.call.arguments import check_arguments
from fuser.runtime.call.caller import Caller, write_caller
from fuser.runtime.call.gradients import GradientError, detached
from fuser.runtime.call.mismatches import Mismatch, check_kinds
from fuser.runtime.device import Device
from fuser.runtime.gpu.capture import CapturedCall
from fuser.runtime.gpu.device import GpuDevice
from fuser.runtime.gpu.estimates import estimate_plan
from fuser.runtime.gpu.planning.stream_plan import StreamPlan, estimated_bytes, planner
from fuser.runtime.libraries import default_library
from fuser.runtime.libraries.arrays import describe
from fuser.runtime.measures import Profile
from fuser.runtime.plan import CompiledKernel, Plan, Step
from fuser.runtime.profile import profile
from fuser.sim.timing import Estimate


class Program:
    """A list of launches and library calls. Several threads may call one program at once.

    A result that lies in an argument's memory is of that argument's kind. The others are fresh:
    of the library that owns the GPU arrays if there are any, PyTorch tensors if any input is one,
    and otherwise NumPy arrays. A call on GPU arrays only queues work, on the current stream.
    """

    # Whether it is the builder's, and so keeps two of nvFuser's rules: it takes a tensor that
    # requires grad, and on a GPU it gives PyTorch's tensors if it takes no array at all.
    is_built = False
    # If it suits narrow classes of sizes, the program for the others, compiled when first needed.
    wider: Callable[[], Program] | None = None
    tuning = ""  # what the tuner found, if it was asked

    def __init__(
        self,
        fusion: Fusion,
        steps: Sequence[Step],
        temporaries: Sequence[TensorView],
        device: Device,
        explanation: str,
        views: Mapping[TensorView, View] | None = None,
        shown: Fusion | None = None,
    ) -> None:
        plan = Plan.of(fusion, steps, temporaries, views or {}, shown)
        self._start(plan, fusion.sizes, device, explanation)

    @staticmethod
    def of_plan(plan: Plan, sizes: Sizes, device: Device, explanation: str) -> Program:
        program = object.__new__(Program)
        program._start(plan, sizes, device, explanation)
        return program

    def _start(self, plan: Plan, sizes: Sizes, device: Device, explanation: str) -> None:
        self.device, self._plan, self.explanation = device, plan, explanation
        # The last used for these types, and under None the last to be chosen for any.
        self._callers: dict[tuple[type, ...] | None, Caller] = {}
        self._written: dict[Hashable, Caller] = {}  # by the types and places of the arguments
        self._stream_plan: StreamPlan | None = None
        if device.target.simt:
            nbytes = estimated_bytes(plan.temporaries, sizes.estimate)
            self._stream_plan = planner(plan)(nbytes, False)
            placed = tuple(
                replace(step, stream=launch.stream) if isinstance(step, CompiledKernel) else step
                for step, launch in zip(plan.steps, self._stream_plan.streams.launches)
            )
            self._plan = replace(self._plan, steps=placed)

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def kernels(self) -> list[CompiledKernel]:
        """The generated kernels, in launch order."""
        return self._plan.kernels

    @property
    def stream_plan(self) -> StreamPlan:
        """Streams, waits and the arena at the sizes compiled for, with `explain` and `to_dot`."""
        if self._stream_plan is None:
            raise DeviceError(f'{self.device.name} has no streams: compile for "cuda" or "sim"')
        return self._stream_plan

    def refuse_overlaps(self) -> None:
        """Before its first call. An argument that overlaps an overwritten one becomes an error."""
        self._plan = replace(self._plan, takes_snapshots=False)

    def explain(self) -> str:
        """Kernels with their schedules, library calls, views, and why cuts and copies are made.

        On a GPU, also the stream of each step and the place of each temporary.
        """
        streams = self._stream_plan.explain() if self._stream_plan and self._plan.steps else ""
        return "\n".join(filter(None, [self.explanation, self.tuning, streams]))

    def profile(self, *inputs: object) -> Profile:
        """Each kernel's counts and estimate on "sim", or its time elsewhere.

        The inputs may come as one list. Those that a call would overwrite keep their values.
        """
        if len(inputs) == 1 and isinstance(inputs[0], list | tuple):
            inputs = tuple(inputs[0])
        return profile(self._plan_for(inputs), self.device, inputs)

    def estimate(self) -> Estimate:
        """On "sim", an estimate of the kernels' time on an H100, at the sizes compiled for.

        Nothing runs, and delegated operations are left out.
        """
        return estimate_plan(self._plan, self.device)

    def capture(self, *inputs: object) -> CapturedCall:
        """Record a call on these GPU arrays as a CUDA graph, without running it."""
        return CapturedCall(self._plan_for(inputs), self.device, inputs)

    def _plan_for(self, inputs: Sequence[object]) -> Plan:
        plan = self._plan
        if self.wider is None or check_kinds(plan, inputs, self.device):
            return plan
        script = check_arguments(plan, self.device, [*map(type, inputs)], plan.arrays_in(inputs))
        mismatch = script.compile("check", ["arguments"])(inputs)
        return self.wider().plan if mismatch and mismatch.rule == "guard" else plan

    def __call__(self, *inputs: object) -> list[Any]:
        """The outputs. Inputs that do not fit raise an InputError or a TypeError."""
        try:
            latest = self._callers.get(None)
            if latest and type(result := latest(inputs)) is list:
                return result
            result = self.run(inputs)
        except GradientError:
            if not self.is_built:
                raise
            result = detached(partial(self.run, inputs), warns=True)
        if isinstance(result, Mismatch):
            if self.wider and result.rule == "guard":
                wider = self.wider()
                wider.is_built = self.is_built
                return wider(*inputs)
            raise result.error(self._plan, inputs)
        return result

    def try_call(self, inputs: Sequence[object]) -> list[Any] | None:
        """The outputs, or None if the inputs do not fit. The caller answers for gradients."""
        try:
            result = self.run(inputs)
        except GradientError:
            result = detached(partial(self.run, inputs), warns=self.is_built)
        return None if isinstance(result, Mismatch) else result

    def run(self, inputs: Sequence[object]) -> list[Any] | Mismatch:
        """The outputs, or why the inputs do not fit. It refuses a tensor that requires grad."""
        types = tuple(map(type, inputs))
        caller = self._callers.get(types)
        if caller is not None:
            result = caller(inputs)
            # A type does not tell where an array is, so another function may take these.
            if type(result) is list or result.rule != "memory":  # type: ignore[union-attr]
                return result
        if mismatch := check_kinds(self._plan, inputs, self.device):
            return mismatch
        key = types, tuple(array.device for array in map(describe, inputs) if array)
        if key not in self._written:
            is_cuda = isinstance(self.device, GpuDevice) and self.device.shares_pytorchs_context
            library = default_library() if self.is_built and is_cuda and not key[1] else None
            self._written[key] = write_caller(self._plan, self.device, inputs, library=library)
        caller = self._callers[types] = self._callers[None] = self._written[key]
        return caller(inputs)

    def caller(self, inputs: Sequence[object]) -> Caller:
        """The function that last served arguments of these types.

        Where it gives a Mismatch of the rule "memory", `run` may still take them.
        """
        return self._callers[tuple(map(type, inputs))]

    def __repr__(self) -> str:
        names = ", ".join(kernel.ir.name for kernel in self._plan.kernels)
        return f"<Program on {self.device.name}: [{names}]>"
