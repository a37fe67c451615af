"""Keep Python's cycle collector out of a compile."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from fuser.locks import in_forked_child

P = ParamSpec("P")
T = TypeVar("T")

_pausing: set[int] = set()  # the threads that have turned the collector off


def collector_paused(function: Callable[P, T]) -> Callable[P, T]:
    """A compile makes many objects, which would set off a search for cycles in the whole process.

    With PyTorch loaded, one such search takes longer than the compile. This is no context manager,
    because Ctrl-C can cut short the `__exit__` of one.
    """

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        if not gc.isenabled():
            return function(*args, **keywords)
        thread = threading.get_ident()
        try:
            _pausing.add(thread)
            gc.disable()
            return function(*args, **keywords)
        finally:
            try:
                gc.enable()
            finally:
                _pausing.discard(thread)

    return call


def _resume_collector() -> None:
    """A thread that was compiling does not exist in a forked child."""
    if _pausing:
        _pausing.clear()
        gc.enable()


in_forked_child(_resume_collector)
