"""What goes wrong. The inner layers say what happened, and the outer ones add where."""

from fuser.errors import DeviceError


class SimulatorError(DeviceError):
    """The simulator refused a module or a launch, or a thread faulted."""


class Unsupported(Exception):
    """A statement cannot be decoded. Whoever catches this knows its line."""


class Fault(Exception):
    """A lane broke a rule. Whoever catches this knows its thread and instruction."""

    def __init__(self, lane: int, reason: str) -> None:
        super().__init__(reason)
        self.lane = lane


class Race(Fault):
    """A lane's access is not ordered after one by another thread, given by its place and site."""

    def __init__(self, lane: int, reason: str, block: int, thread: int, site: int) -> None:
        super().__init__(lane, reason)
        self.block, self.thread, self.site = block, thread, site


class StaleHandleError(SimulatorError):
    """A stream, event, graph or allocation was never made, or is gone."""


class ExhaustedError(SimulatorError):
    """The simulated GPU is out of memory."""


class CaptureError(SimulatorError):
    """A call broke a rule of stream capture. `code` is the name of CUDA's CUresult for it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = f"CUDA_ERROR_{code}"
