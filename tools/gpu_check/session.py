"""Run steps in turn, each within its share of the time that is left, and keep a summary.

The work is done by other processes, so a crash or a hang costs one step. The summary is written
again after each, so it is there however the whole run ends.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 3  # for a process that is interrupted to say what it has found
MOST_DETAILS, LONGEST_DETAIL = 8, 200

PASSED, SKIPPED, FAILED, UNFINISHED = "passed", "skipped", "FAILED", "UNFINISHED"


@dataclass(frozen=True)
class Verdict:
    status: str
    text: str
    details: Sequence[str] = ()


@dataclass(frozen=True)
class Ended:
    """A process that has."""

    status: int | None  # None if it was stopped for want of time
    output: str

    @property
    def last_words(self) -> str:
        how = "was stopped" if self.status is None else f"ended with status {self.status}"
        last = self.output.strip().rpartition("\n")[2]
        return f"it {how}: {last}" if last else f"it {how}"


@dataclass(frozen=True)
class Step:
    name: str
    share: float  # of the time
    run: Callable[[Session], Verdict]


@dataclass
class Session:
    folder: Path  # for what is kept
    scratch: Path
    variables: Mapping[str, str] = field(default_factory=dict)  # of each process's environment
    deadline: float = 0  # of the current step, by `time.monotonic`

    @property
    def seconds_left(self) -> float:
        return self.deadline - GRACE_SECONDS - time.monotonic()

    def log(self, text: str) -> None:
        with (self.folder / "log.txt").open("a") as file:
            print(text, file=file)

    def run(self, *commands: Sequence[object], **variables: str) -> list[Ended]:
        """Run `commands` side by side. Whatever they start ends with them."""
        environment = os.environ | {"PYTHONUNBUFFERED": "1", **self.variables, **variables}
        words = [list(map(str, command)) for command in commands]
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in commands]
            processes = []
            for command, file in zip(words, files):
                streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
                process = subprocess.Popen(
                    command, cwd=ROOT, env=environment, start_new_session=True, **streams
                )
                processes.append(process)
                stack.callback(_kill_group, process)
            statuses = _wait(processes, self.seconds_left)
            for process in processes:
                process.send_signal(signal.SIGINT)
            _wait(processes, GRACE_SECONDS)
            outputs = [os.pread(x.fileno(), os.fstat(x.fileno()).st_size, 0) for x in files]
        ended = [Ended(x, output.decode(errors="replace")) for x, output in zip(statuses, outputs)]
        for command, each in zip(words, ended):
            self.log(f"$ {shlex.join(command)}\n{each.output}")
        return ended


def _wait(processes: Sequence[subprocess.Popen], seconds: float) -> list[int | None]:
    end = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, end - time.monotonic()))
    return [process.poll() for process in processes]


def _kill_group(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    _wait([process], GRACE_SECONDS)  # one that is stuck in the driver may not die


def run_steps(steps: Sequence[Step], session: Session, end: float, heading: str) -> bool:
    """Whether each passed or was skipped, and any passed. `end` is by `time.monotonic`."""
    rows = {step.name: (Verdict(UNFINISHED, "it was not reached"), 0.0) for step in steps}
    summary = session.folder / "summary.md"
    (session.folder / "log.txt").write_text("")
    for at, step in enumerate(steps):
        summary.write_text(_summary(heading, rows))
        start = time.monotonic()
        session.deadline = start + (end - start) * step.share / sum(x.share for x in steps[at:])
        session.log(f"======== {step.name}, with {session.deadline - start:.0f} s")
        try:
            verdict = step.run(session)
        except Exception as error:
            session.log(traceback.format_exc())
            verdict = Verdict(FAILED, f"the check itself raised {error!r}")
        session.log("\n".join([f"{verdict.status}: {verdict.text}", *verdict.details]))
        rows[step.name] = verdict, time.monotonic() - start
        print(f"{step.name}: {verdict.status}", flush=True)
    summary.write_text(_summary(heading, rows))
    print(f"\n{summary.read_text()}")
    statuses = {verdict.status for verdict, _ in rows.values()}
    return PASSED in statuses and statuses <= {PASSED, SKIPPED}


def _summary(heading: str, rows: Mapping[str, tuple[Verdict, float]]) -> str:
    lines = [heading, "", "| Step | Outcome | Seconds | |", "|---|---|--:|---|"]
    lines += [
        f"| {name} | {x.status} | {took:.0f} | {x.text} |" for name, (x, took) in rows.items()
    ]
    for name, (verdict, _) in rows.items():
        details = [" ".join(x.split())[:LONGEST_DETAIL] for x in verdict.details]
        if (more := len(details) - MOST_DETAILS) > 0:
            details[MOST_DETAILS:] = [f"and {more} more, in log.txt"]
        lines += ["", f"{name}:", *(f"- {x}" for x in details)] if details else []
    return "\n".join([*lines, ""])
