"""Who hears of a fault, such as a bad index, that a kernel meets after its call has returned.

Each thread's calls set a flag of its own, and its next call raises. A backward pass counts as the
thread's that began it. A flag that is set when its thread ends is printed then. Any other is
printed when the process ends, and makes that fail.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from fuser.errors import DeviceError, InputError
from fuser.ir import Fault
from fuser.runtime import private
from fuser.runtime.gpu.drivers.protocol import Driver
from fuser.runtime.gpu.mapped import Word, Words

_MAX_GRAPHS = 16  # whose flags a thread's calls look at


class _Watch:
    """The flags that concern one thread: its `own`, and those of the graphs that it replayed."""

    def __init__(self) -> None:
        self.own: list[Word] = []  # one, once it has made a call that can fault
        self.graphs: deque[Word] = deque(maxlen=_MAX_GRAPHS)


class Faults:
    """Those of one GPU."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._flags = driver, Words(driver)
        self._thread = threading.local()
        self._watches: weakref.WeakValueDictionary[int, _Watch] = weakref.WeakValueDictionary()
        self._is_watched_at_exit = False

    def new_flag(self) -> Word:
        """One that no call looks at, until `watch` is told of it."""
        if not self._is_watched_at_exit:
            self._is_watched_at_exit = True
            atexit.register(self._report_at_exit)  # now, to run before the libraries' own handlers
        return self._flags.new()

    def flag(self) -> Word:
        """For the kernels of the call that this thread is making."""
        watch = self._watch()
        if (callers := private.backward_callers()) is not None:
            # Of several, it is better to blame none than the wrong one.
            if len(callers) != 1 or (found := self._watches.get(callers[0])) is None:
                return self._nobodys
            watch = found
        if not watch.own:
            watch.own.append(self.new_flag())
        return watch.own[0]

    def watch(self, flag: Word) -> None:
        """This thread is replaying the graph that sets `flag`, so no other is to be blamed."""
        mine = self._watch()
        if flag not in mine.graphs:
            for reference in self._watches.valuerefs():
                if other := reference():
                    with suppress(ValueError):
                        other.graphs.remove(flag)
            mine.graphs.append(flag)

    def take(self) -> int:
        """The value of a flag of this thread's that is set, or 0."""
        try:
            watch = self._thread.watch  # each call asks
        except AttributeError:
            watch = self._watch()
        return _take([*watch.own, *watch.graphs]) if watch.own or watch.graphs else 0

    @functools.cached_property
    def _nobodys(self) -> Word:
        return self.new_flag()

    def _watch(self) -> _Watch:
        try:
            watch: _Watch = self._thread.watch
        except AttributeError:
            watch = self._thread.watch = self._watches[threading.get_ident()] = _Watch()
            weakref.finalize(watch, self._report_at_end, watch.own, watch.graphs).atexit = False
        return watch

    def _report_at_end(self, own: Iterable[Word], graphs: Iterable[Word]) -> None:
        """It does not wait, which might spoil another thread's capture."""
        if (flags := [*own, *graphs]) and self._driver.is_alive() and (flag := _take(flags)):
            error = self._error(flag, "thread")
            threading.excepthook(threading.ExceptHookArgs([type(error), error, None, None]))

    def _report_at_exit(self) -> None:
        if not self._driver.is_alive():
            return
        with suppress(DeviceError), self._driver.current():
            self._driver.synchronize_all()
        if flag := _take(self._flags):
            traceback.print_exception(self._error(flag, "process"), file=sys.stderr)
            _fail_at_exit()

    def _error(self, flag: int, ended: str) -> InputError:
        return Fault.first_in(flag).error(
            f"in a call on cuda:{self._driver.ordinal}, {{}}. The call went on with a valid value "
            f"in its place, and the {ended} ended before a later call could raise this"
        )


def _take(flags: Iterable[Word]) -> int:
    return next(filter(None, map(Word.take, flags)), 0)


def _fail_at_exit() -> None:
    """Python's handlers cannot set the exit status. C's can, and run once Python has cleaned up."""
    with suppress(AttributeError, OSError, TypeError):  # a C library of another kind
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
