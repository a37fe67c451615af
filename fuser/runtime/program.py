"""Program: a compiled fusion, to be called on any inputs for which its guards hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fuser.ir import Fusion, TensorView
from fuser.ops.strides import View
from fuser.runtime.caller import Caller, write_caller
from fuser.runtime.device import Device
from fuser.runtime.misfits import Misfit, check_kinds
from fuser.runtime.plan import CompiledKernel, Plan, Step


class Program:
    """A list of launches and library calls. Several threads may call one program at once.

    A result that lies in an argument's memory is of that argument's kind. The others are fresh:
    PyTorch tensors if any input is one, and otherwise NumPy arrays.
    """

    def __init__(
        self,
        fusion: Fusion,
        steps: Sequence[Step],
        temporaries: Sequence[TensorView],
        device: Device,
        explanation: str,
        views: Mapping[TensorView, View] | None = None,
    ) -> None:
        self.device = device
        self._plan = Plan.of(fusion, steps, temporaries, views or {})
        self._explanation = explanation
        self._callers: dict[tuple[type, ...], Caller] = {}

    @property
    def kernels(self) -> list[CompiledKernel]:
        """The generated kernels, in launch order."""
        return self._plan.kernels

    def explain(self) -> str:
        """Kernels with their schedules, library calls, views, and why cuts and copies are made."""
        return self._explanation

    def __call__(self, *inputs: object) -> list[Any]:
        """The outputs. Inputs that do not fit raise an InputError or a TypeError."""
        result = self._run(inputs)
        if isinstance(result, Misfit):
            raise result.error(self._plan, inputs)
        return result

    def try_call(self, inputs: Sequence[object]) -> list[Any] | None:
        """The outputs, or None if the inputs do not fit."""
        result = self._run(inputs)
        return None if isinstance(result, Misfit) else result

    def _run(self, inputs: Sequence[object]) -> list[Any] | Misfit:
        types = tuple(map(type, inputs))
        caller = self._callers.get(types)
        if caller is None:
            if misfit := check_kinds(self._plan, inputs):
                return misfit
            caller = self._callers[types] = write_caller(self._plan, self.device, inputs)
        return caller(*inputs)

    def __repr__(self) -> str:
        names = ", ".join(kernel.ir.name for kernel in self._plan.kernels)
        return f"<Program on {self.device.name}: [{names}]>"
