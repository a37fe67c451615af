"""The steps, in order. Those that take whatever time there is come last."""

from __future__ import annotations

import json
import re
import shutil
import sys
from functools import partial
from statistics import geometric_mean

from tools.gpu_check import suites
from tools.gpu_check.machine import Machine
from tools.gpu_check.session import FAILED, PASSED, UNFINISHED, Ended, Session, Step, Verdict

NAMES = ("doctor", "tests", "cases", "leaks", "benchmark", "sanitizer", "kernels", "fuzzer")
START_UP_SECONDS = 12  # for a process to import PyTorch and fuser, and to end
SEEDS_FOR_A_FUZZER = 100_000
PEERS = {"Inductor": "torch.compile", "eager": "eager", "a copy": "copy"}


def all_steps(machine: Machine, seed: int) -> list[Step]:
    """The shares are the seconds that each is likely to need at most, on 16 cores."""
    runs = (
        (30, doctor),
        (120, suites.tests),
        (105, suites.cases),
        (35, suites.leaks),
        (135, benchmark),
        (50, suites.sanitizer),
        (55, partial(kernels, seed=seed)),
        (30, partial(fuzzer, seed=seed)),
    )
    return [
        Step(name, x, partial(run, machine)) for name, (x, run) in zip(NAMES, runs, strict=True)
    ]


def _python(module: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", module, *arguments]


def _judged(ended: Ended, text: str, notes: list[str] | None = None) -> Verdict:
    """For a process that prints a line with FAILED for each failure."""
    details = re.findall(r"^.*\bFAILED\b.*", ended.output, re.MULTILINE)
    status = FAILED if details or ended.status else PASSED if ended.status == 0 else UNFINISHED
    if ended.status != 0 and not details:
        details = [ended.last_words]
    return Verdict(status, text, details + (notes or []))


def doctor(machine: Machine, session: Session) -> Verdict:
    rows = 4 if machine.is_stand_in else 8192  # more would only be slower to compare on the host
    (ended,) = session.run(_python("fuser", "doctor", f"--rows={rows}"))
    count = len(re.findall(r" ok .* of the copy's$", ended.output, re.MULTILINE))
    verdict = _judged(ended, f"{count} fusions agree with the CPU")
    # The doctor does not mind a machine with no GPU.
    return verdict if count or ended.status != 0 else Verdict(FAILED, ended.last_words)


def benchmark(machine: Machine, session: Session) -> Verdict:
    if not machine.torch_has_cuda:
        return suites.NO_CUDA_TORCH
    from tools.bench_report import LARGE

    (path := session.folder / "bench.json").unlink(missing_ok=True)
    (ended,) = session.run(_python("tools.bench", "--device=cuda", "--rounds=3", "--json", path))
    run = json.loads(path.read_text())["runs"]["full size"] if path.exists() else {}
    if not (large := {name: times for name, times in run.items() if name in LARGE}):
        return _judged(ended, "no large workload was timed")
    means, notes = [], re.findall(r"^NOTE (.*)", ended.output, re.MULTILINE)
    for peer, key in PEERS.items():
        ratios = {name: times[key] / times["fuser"] for name, times in large.items()}
        means.append(f"{geometric_mean(ratios.values()):.2f}x {peer}'s")
        worst = ", ".join(f"{ratios[x]:.2f}x {x}" for x in sorted(ratios, key=ratios.get)[:3])
        notes += [f"slowest beside {peer}: {worst}"] * (key != "eager")
    text = f"over {len(large)} of {len(LARGE)} large workloads, our speed is {', '.join(means)}"
    return _judged(ended, text, notes)


def kernels(machine: Machine, session: Session, seed: int) -> Verdict:
    path, seconds = session.folder / "kernels.jsonl.gz", session.seconds_left - START_UP_SECONDS
    options = [f"--seed={seed}", f"--seconds={seconds:.0f}"]
    options += ["--count=2", "--largest=1e4"] * machine.is_stand_in
    (ended,) = session.run(_python("tools.gpu_check.record", path, *options))
    count = len(re.findall(r"^recorded ", ended.output, re.MULTILINE))
    if count and ended.status is None:  # any number will do
        ended = Ended(0, ended.output)
    notes = ["with no CUDA in PyTorch, these times are by events and include the host's delays"]
    text = f"{count} programs are in {path.name}"
    return _judged(ended, text, [] if machine.torch_has_cuda else notes)


def fuzzer(machine: Machine, session: Session, seed: int) -> Verdict:
    repros, minutes = (
        session.scratch / "repros",
        max(1, session.seconds_left - START_UP_SECONDS) / 60,
    )
    options = (
        "--device=cuda",
        f"--minutes={minutes:.2f}",
        "--shrink=5",
        "--timeout=30",
        f"--repros={repros}",
    )
    first = seed * machine.processes
    seeds = [[f"--start={(first + at) * SEEDS_FOR_A_FUZZER}"] for at in range(machine.processes)]
    seeds = [["--seeds", "1", "2", "--timeout=600"]] if machine.is_stand_in else seeds
    commands = (_python("tests.fuzz", *options, *each) for each in seeds)
    ended = session.run(*commands, OMP_NUM_THREADS="1")

    count, details = 0, []
    for each in ended:
        total = re.search(r"^cuda: (\d+) cases", each.output, re.MULTILINE)
        count += int(total[1]) if total else 0
        details += re.findall(r"^seed \d+ failed.*", each.output, re.MULTILINE)
        details += [each.last_words] * (not total and each.status is not None)
    text = f"{count} cases, {len(details)} failed"
    (session.folder / "repros.zip").unlink(missing_ok=True)
    if repros.exists():
        shutil.make_archive(str(session.folder / "repros"), "zip", repros)
        text += "; their scripts are in repros.zip"
    return Verdict(FAILED if details else PASSED if count else UNFINISHED, text, details)
