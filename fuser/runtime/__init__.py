"""What happens after code generation: loading kernels, and calling them on a user's arrays.

In reading order: a `program` holds a `plan`, from which `caller` writes the function that `checks`
the inputs (`arrays`, `sharing`) and runs the steps. On the `cpu` those are `cpu_steps`, through
`llvm`, `threads` and `memory`. On a `gpu` or the `simulator` they are `gpu.steps`, through `nvrtc`
and a driver, by a `timetable` of `streams` and one `arena`.
"""

from fuser.runtime.arrays import Array, describe
from fuser.runtime.cpu import CpuDevice
from fuser.runtime.device import Device, Executable
from fuser.runtime.gpu.capture import CapturedCall
from fuser.runtime.gpu.device import GpuDevice
from fuser.runtime.llvm import MachineCode, assembly, cpu_target, host_target, load_llvm
from fuser.runtime.plan import CompiledKernel
from fuser.runtime.program import Program
from fuser.runtime.resolve import cuda_device, resolve_device
from fuser.runtime.simulator import SimDevice

__all__ = [
    "Array",
    "CapturedCall",
    "CompiledKernel",
    "CpuDevice",
    "Device",
    "Executable",
    "GpuDevice",
    "MachineCode",
    "Program",
    "SimDevice",
    "assembly",
    "cpu_target",
    "cuda_device",
    "describe",
    "host_target",
    "load_llvm",
    "resolve_device",
]
