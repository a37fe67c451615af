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
"""

from fuser.sim.decode import Module, parse
from fuser.sim.execute import launch
from fuser.sim.faults import SimulatorError
from fuser.sim.memory import Counts, Memory, Traffic

__all__ = ["Counts", "Memory", "Module", "SimulatorError", "Traffic", "launch", "parse"]
