"""Keep Python's cycle collector out of a compile."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausing: set[int] = set()  # the threads that have turned the collector off


@contextmanager
def collector_paused() -> Iterator[None]:
    """A compile makes many objects, which would set off a search for cycles in the whole process.

    With PyTorch loaded, one such search takes longer than the compile.
    """
    if not gc.isenabled():
        yield
        return
    _pausing.add(threading.get_ident())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(threading.get_ident())


def _resume_collector() -> None:
    """A thread that was compiling does not exist in a forked child."""
    if _pausing:
        _pausing.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_collector)
