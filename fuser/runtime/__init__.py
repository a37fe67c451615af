"""What happens after code generation: loading kernels, and calling them on a user's arrays.

In reading order: a `program` holds a `plan`, from which `caller` writes the function that checks
the inputs (`arrays`, `sharing`), allocates (`memory`) and launches. A `device` does the launching:
`cpu` through `llvm` and `threads`, or `simulator` through `nvrtc`.
"""

from fuser.runtime.arrays import Array, describe
from fuser.runtime.cpu import CpuDevice
from fuser.runtime.device import Device, Executable
from fuser.runtime.llvm import MachineCode, assembly, cpu_target, host_target, load_llvm
from fuser.runtime.plan import CompiledKernel
from fuser.runtime.program import Program
from fuser.runtime.resolve import resolve_device
from fuser.runtime.simulator import SimDevice

__all__ = [
    "Array",
    "CompiledKernel",
    "CpuDevice",
    "Device",
    "Executable",
    "MachineCode",
    "Program",
    "SimDevice",
    "assembly",
    "cpu_target",
    "describe",
    "host_target",
    "load_llvm",
    "resolve_device",
]
