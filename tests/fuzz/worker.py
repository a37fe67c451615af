"""A process that runs cases, so that a fault or a hang ends only the case that had it."""

import faulthandler
import multiprocessing
import signal
import traceback
from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    kind: str  # what a smaller case must also show
    report: str


def attempt(function, *arguments):
    """What `function` returns, or a Failure for what it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)
        inside = [frame.name for frame in place if "/fuser/" in frame.filename]
        kind = f"{type(error).__name__} in {inside[-1]}" if inside else type(error).__name__
        return Failure(kind, traceback.format_exc(limit=-4)[:3000])


def _serve(pipe):
    faulthandler.enable()
    pipe.send("ready")
    try:
        while True:
            pipe.send(attempt(*pipe.recv()))
    except EOFError:
        return


class Worker:
    """It is spawned, since a forked process would run its kernels on one thread."""

    def __init__(self, seconds=60):
        self.seconds, self._process = seconds, None

    def attempt(self, function, *arguments):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
            self._pipe.recv()
        self._pipe.send((function, *arguments))
        if not self._pipe.poll(self.seconds):
            self.close()
            return Failure("hang", f"no answer in {self.seconds} s")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            self.close()
            kind = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            return Failure(kind, f"the process ended with {kind}")

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
