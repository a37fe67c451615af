"""A PTX interpreter in NumPy: it runs CUDA kernels on host memory and checks every access.

It sees only the PTX that NVRTC made, so it is a witness independent of the compiler.

    module = parse(ptx, cuda_source)
    memory = Memory()
    memory.map(x.ctypes.data, x.nbytes, "x", writable=True)
    counts = launch(module, "scale", (4, 1, 1), (128, 1, 1), [pointer_bytes], memory)

In reading order: `syntax` reads the text; `decode` cuts it into basic blocks of `steps`, which
update the `state` of many threads at once; `execute` decides which threads take which steps, and
holds them at `meetings`. The meaning of arithmetic is in the tables of `integer`, `floating`,
`compare` and `convert`, and that of an address in `spaces`. The checks are in `access` (bounds,
alignment, unwritten bytes) and `races`, and `reports` tells the thread and source line.
A launch returns `counts`, to which `profiler` adds sectors and bank conflicts if asked.

`gpu` queues launches as a driver does: `ordering` has its streams, events and graphs, `backlog`
picks what runs next, and `heap` holds its memory.
"""

from fuser.sim.counts import Counts, Sectors, Traffic, Warps
from fuser.sim.decode import Module, parse
from fuser.sim.execute import launch
from fuser.sim.faults import CaptureError, ExhaustedError, SimulatorError, StaleHandleError
from fuser.sim.gpu import Gpu
from fuser.sim.memory import Memory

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
