"""A PTX interpreter in NumPy: it runs CUDA kernels on host memory and checks every access.

It sees only the PTX that NVRTC made, so it is a witness independent of the compiler.

    module = parse(ptx, cuda_source)
    memory = Memory()
    memory.map(x.ctypes.data, x.nbytes, "x", writable=True)
    counts = launch(module, "scale", (4, 1, 1), (128, 1, 1), [pointer_bytes], memory)

`ptx/` turns the text into steps, which update many threads at once. `execute` decides which
threads, or `lanes`, take which steps, and holds them at `barriers`. The meaning of an instruction
is in `arithmetic/` or `memory/`. A failed check raises one of the `faults`, to which `reports` adds
the thread and the source line. `undefined` follows values from unwritten local memory to their use.

A launch returns `counts`, to which `profiler` adds sectors and bank conflicts if asked. `queues/`
orders launches as a driver does.
"""

from fuser.sim.counts import Counts, Sectors, Traffic, Warps
from fuser.sim.execute import launch
from fuser.sim.faults import CaptureError, ExhaustedError, SimulatorError, StaleHandleError
from fuser.sim.memory.regions import Memory
from fuser.sim.ptx.decode import Module, parse
from fuser.sim.queues.gpu import Gpu

__all__ = [
    "CaptureError",
    "Counts",
    "ExhaustedError",
    "Gpu",
    "Memory",
    "Module",
    "Sectors",
    "SimulatorError",
    "StaleHandleError",
    "Traffic",
    "Warps",
    "launch",
    "parse",
]
