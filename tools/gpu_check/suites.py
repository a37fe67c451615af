"""The steps that run pytest, by itself or under compute-sanitizer."""

from __future__ import annotations

import json
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tools.gpu_check.machine import Machine
from tools.gpu_check.plugin import OUT_OF_TIME
from tools.gpu_check.session import FAILED, PASSED, SKIPPED, UNFINISHED, Ended, Session, Verdict

NO_CUDA_TORCH = Verdict(SKIPPED, "this PyTorch has no CUDA, or sees no GPU")
# The first copies many GB from the host, where tests/on_gpu has those sizes in place. The rest use
# no GPU, and are slow to import.
LEFT_OUT = ("test_large_tensors.py", "pytorch/test_models.py", "tools", "explorer", "on_gpu")
TOKEN_TESTS = "tests/runtime/test_gradients.py"
MOST_CASE_WORKERS = 8  # each keeps the GPU waiting on purpose, in its share of the GPU's time

SANITIZERS = ("memcheck", "racecheck", "synccheck")
# Between them they have every kind of schedule. Each process gets some, and goes as far as it can.
SANITIZED = (
    "tests/test_workloads.py",
    "tests/scheduler/heuristics",
    "tests/frontend/test_scheduling_memory.py",
    "tests/frontend/test_scheduling.py",
)
SANITIZER_OPTIONS = (
    *("--launch-timeout", "0"),  # imports take longer than it would wait for the first call
    *("--report-api-errors", "no"),  # asking whether an address is a GPU's, say, counts as one
    *("--target-processes", "application-only"),
    *("--show-backtrace", "device"),
    *("--print-limit", "20"),
)
# Its lines may begin among pytest's dots.
_TOTAL = re.compile(r"={9} (?:ERROR|RACECHECK) SUMMARY: (\d+)")
_FINDING = re.compile(r"(?<!=)={9} (?!COMPUTE-SANITIZER|\w+ SUMMARY)(\S.*[^=\n])$", re.MULTILINE)
_REFUSAL = re.compile(r"={9} .*?(Device not supported.*)")


def run_pytest(
    session: Session, runs: Sequence[tuple[Sequence[str], Sequence[str]]], may_stop: bool = False
) -> tuple[Verdict, list[Ended]]:
    """Each run is what goes before Python, and pytest's arguments. With `may_stop`, any number of
    tests will do."""
    notes = Path(tempfile.mkdtemp(dir=session.scratch))
    stop = time.time() + max(0.75 * session.seconds_left, session.seconds_left - 12)
    pytest = sys.executable, "-m", "pytest", "-p", "tools.gpu_check.plugin", "-pno:cacheprovider"
    options = "-q", "--tb=short", "--device=cuda", "--continue-on-collection-errors"
    commands = [
        [*before, *pytest, *options, f"--stop-at={stop}", f"--outcomes={notes}/{at}", *arguments]
        for at, (before, arguments) in enumerate(runs)
    ]
    ended = session.run(*commands, OMP_NUM_THREADS="2")
    lines = [line for path in sorted(notes.iterdir()) for line in path.read_text().split("\n")[:-1]]
    outcomes = list(map(json.loads, lines))
    failures = [x for x in outcomes if x["outcome"] == "failed"]
    session.log("".join(f"---- {x['test']}\n{x['text']}\n" for x in failures))

    passed = sum(x["outcome"] == "passed" for x in outcomes)
    skips = Counter(x["text"] for x in outcomes if x["outcome"] == "skipped")
    # Status 1 is for failed tests, which may only have lacked a package.
    crashes = [x for x in ended if x.status not in (None, 0, 1) or (x.status and not outcomes)]
    is_cut = OUT_OF_TIME in skips or any(x.status is None for x in ended)
    details = [f"{x['test']}: {_cause(x['text'])}" for x in failures]
    details += [x.last_words for x in ended if x in crashes or x.status is None]
    details += [f"{count} skipped: {reason}" for reason, count in skips.most_common()]
    status = PASSED if passed else SKIPPED
    if failures or crashes:
        status = FAILED
    elif is_cut and not (may_stop and passed):
        status = UNFINISHED
    text = f"{passed} passed, {len(failures)} failed, {skips.total()} skipped"
    return Verdict(status, text, details), ended


def _cause(report: str) -> str:
    errors = re.findall(r"^(?:E +)?([\w.]*(?:Error|Exception|Failed)\b.*)", report, re.MULTILINE)
    return errors[-1] if errors else report.strip().rpartition("\n")[2]


def _workers(machine: Machine, most: int) -> list[str]:
    return [f"-n{most}"] if machine.has_xdist and most > 1 else []


def tests(machine: Machine, session: Session) -> Verdict:
    """Every test that takes a device."""
    arguments = ["tests", *(f"--ignore=tests/{x}" for x in LEFT_OUT)]
    arguments = [TOKEN_TESTS] if machine.is_stand_in else arguments
    return run_pytest(session, [((), arguments + _workers(machine, machine.processes))])[0]


def cases(machine: Machine, session: Session) -> Verdict:
    if not machine.torch_has_cuda:
        return NO_CUDA_TORCH
    workers = _workers(machine, min(machine.processes, MOST_CASE_WORKERS))
    # One test at a time to each, or the slow ones at the end all fall to one worker.
    workers += ["--maxschedchunk=1"] * bool(workers)
    return run_pytest(session, [((), ["tests/on_gpu", "-m", "not alone", *workers])])[0]


def leaks(machine: Machine, session: Session) -> Verdict:
    if not machine.torch_has_cuda:
        return NO_CUDA_TORCH
    return run_pytest(session, [((), ["tests/on_gpu", "-m", "alone"])])[0]


def sanitizer(machine: Machine, session: Session) -> Verdict:
    if not machine.sanitizer:
        return Verdict(SKIPPED, "compute-sanitizer, of the CUDA toolkit, is not on the PATH")
    tools, paths = (
        (SANITIZERS[:1], [TOKEN_TESTS]) if machine.is_stand_in else (SANITIZERS, SANITIZED)
    )
    count = max(1, min(len(paths), machine.processes // len(tools)))
    runs = [
        ([machine.sanitizer, "--tool", tool, *SANITIZER_OPTIONS], paths[at::count])
        for tool in tools
        for at in range(count)
    ]
    verdict, ended = run_pytest(session, runs, may_stop=True)
    return judge_sanitizer(verdict, [(x[2], each) for (x, _), each in zip(runs, ended)])


def judge_sanitizer(tests: Verdict, runs: Sequence[tuple[str, Ended]]) -> Verdict:
    """A run that was stopped has printed what it found, but no total."""
    findings = []
    for tool, ended in runs:
        if refusal := _REFUSAL.search(ended.output):
            return Verdict(SKIPPED, f"compute-sanitizer says: {refusal[1]}")
        total, found = _TOTAL.search(ended.output), _FINDING.findall(ended.output)
        if total and int(total[1]):
            findings += [f"{tool}: {x}" for x in found or [f"{total[1]} errors"]]
        elif not total and (found or ended.status is not None):
            findings += [f"{tool}: {x}" for x in found or [f"no total, and {ended.last_words}"]]
    tools = ", ".join(dict.fromkeys(tool for tool, _ in runs))
    text = f"{tools}: {len(findings)} findings; {tests.text}"
    details = [*dict.fromkeys(findings), *tests.details]
    return Verdict(FAILED if findings else tests.status, text, details)
