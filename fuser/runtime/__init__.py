"""What happens after code generation: arrays, devices, memory, threads and the Program."""

from fuser.runtime.arrays import Array, describe
from fuser.runtime.llvm import MachineCode, assembly, cpu_target, host_target, load_llvm

__all__ = [
    "Array",
    "MachineCode",
    "assembly",
    "cpu_target",
    "describe",
    "host_target",
    "load_llvm",
]
