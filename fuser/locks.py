"""Locks that a forked child can use, though the thread that held one does not exist there.

State that is whole at every moment takes a `Lock`, which the child finds free. For other state,
such as that of a native compiler, the fork waits.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
L = TypeVar("L", bound=AbstractContextManager[Any])

_generation = 0  # how many forks led to this process
_awaited: weakref.WeakKeyDictionary[AbstractContextManager[Any], None] = weakref.WeakKeyDictionary()
_forking = threading.RLock()  # guards `_awaited` and `_held`
_held = ExitStack()
_thread = threading.local()


class Lock:
    """A reentrant lock, of which each process has its own.

    `with` gets the methods of the lock within. In one written in Python, Ctrl-C could come between
    taking the lock and entering the block that frees it.
    """

    def __init__(self) -> None:
        self._by_generation: dict[int, threading.RLock] = defaultdict(threading.RLock)

    @property
    def __enter__(self) -> Callable[[], bool]:
        return self._by_generation[_generation].__enter__

    @property
    def __exit__(self) -> Callable[[Any, Any, Any], None]:
        return self._by_generation[_generation].__exit__


def held_over_forks(lock: L) -> L:
    """The reentrant `lock`, which each fork now takes first. Later locks are taken earlier."""
    with _forking:
        _awaited[lock] = None
    return lock


def delays_forks(function: Callable[P, T]) -> Callable[P, T]:
    """Let a fork wait for the calls that other threads are in. They do not wait for each other."""

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        if not hasattr(_thread, "lock"):
            _thread.lock = held_over_forks(threading.RLock())
        with _thread.lock:
            return function(*args, **keywords)

    return call


def in_forked_child(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _take_all() -> None:
    _forking.acquire()
    for lock in reversed(list(_awaited)):
        _held.enter_context(lock)


def _free_all() -> None:
    _held.close()
    _forking.release()


def _start_generation() -> None:
    global _generation
    _generation += 1
    _free_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_all, after_in_parent=_free_all, after_in_child=_start_generation
    )
