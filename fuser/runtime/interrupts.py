"""Put off Ctrl-C, for code that cannot be left at just any line."""

from __future__ import annotations

import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Let the handler of SIGINT run only once `function` has ended."""

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        handler = signal.getsignal(signal.SIGINT)
        # Python runs handlers in the main thread alone.
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            return function(*args, **keywords)
        received: list[FrameType | None] = []
        signal.signal(signal.SIGINT, lambda _, frame: received.append(frame))
        try:
            return function(*args, **keywords)
        finally:
            signal.signal(signal.SIGINT, handler)
            if received:
                handler(signal.SIGINT, received.pop())

    return call
