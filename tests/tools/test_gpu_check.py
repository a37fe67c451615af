"""`tools.gpu_check`, whole on the stand-in driver, and its parts on processes that misbehave."""

import json
import os
import re
import subprocess
import sys
import time
import tomllib
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

import fuser
from tests.standin import under_stand_in
from tools import gpu_timing
from tools.estimate import records
from tools.gpu_check import session as sessions
from tools.gpu_check import steps, suites
from tools.gpu_check.machine import prepare_environment
from tools.gpu_check.session import ROOT, Ended, Session, Step, Verdict, run_steps

# It runs the program that follows its options, each of which has a value.
SANITIZER = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift 2; done
echo "========= COMPUTE-SANITIZER"
"$@"
echo "========= ERROR SUMMARY: 0 errors"
"""


def check(folder, *driver_options, **variables):
    command = [sys.executable, "-m", "tools.libcuda", *driver_options, "-m", "tools.gpu_check"]
    options = {"cwd": ROOT, "env": os.environ | variables, "capture_output": True, "text": True}
    return subprocess.run([*command, folder, "--seed=1", "--minutes=30"], **options)


@pytest.fixture
def session(tmp_path):
    return Session(tmp_path, tmp_path, {"PYTHONPATH": str(ROOT)}, time.monotonic() + 600)


def test_a_whole_check_on_the_stand_in(tmp_path):
    (sanitizer := tmp_path / "compute-sanitizer").write_text(SANITIZER)
    sanitizer.chmod(0o755)
    folder, path = tmp_path / "new" / "folder", f"{tmp_path}{os.pathsep}{os.environ['PATH']}"

    ended = check(folder, "--gpus=1", "--capability=8.0", PATH=path)

    summary = (folder / "summary.md").read_text()
    assert ended.returncode == 0, summary + (folder / "log.txt").read_text()
    assert summary in ended.stdout and "sm_80" in summary and "no real GPU" in summary
    rows = {
        name: rest for name, *rest in re.findall(r"\| (\w+) \| (\w+) \| \d+ \| (.*) \|", summary)
    }
    skipped = ["skipped", "this PyTorch has no CUDA, or sees no GPU"]
    assert [rows.pop(name) for name in ("cases", "leaks", "benchmark")] == [skipped] * 3
    assert list(rows) == ["doctor", "tests", "sanitizer", "kernels", "fuzzer"]
    assert {status for status, _ in rows.values()} == {"passed"}
    assert rows["fuzzer"][1] == "2 cases, 0 failed"

    programs = list(records.read(folder / "kernels.jsonl.gz"))
    measured = next(records.read(ROOT / "tests/data/h100/kernels.jsonl.gz"))
    assert len(programs) == 2
    for program in programs:
        assert list(program) == list(measured) and program["us"] > 0
        for kernel, launch in zip(program["kernels"], records.launches(program), strict=True):
            assert list(kernel) == list(measured["kernels"][0]) and kernel["us"] > 0
            assert not launch.buffers[0].written and launch.buffers[-1].written


def test_no_gpu_is_a_failure(tmp_path):
    ended = check(tmp_path, "--gpus=0")
    assert ended.returncode == 1 and "Nothing was checked" in ended.stderr


def test_torch_compile_finds_the_backend_of_a_checkout_that_is_not_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda **_: [])
    paths = prepare_environment(tmp_path)["PYTHONPATH"].split(os.pathsep)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    (found,) = metadata.distributions(path=[paths[1]])

    entries = {x.group: {x.name: x.value} for x in found.entry_points}
    assert paths[0] == str(ROOT) and entries == project["entry-points"]


def test_steps_go_on_after_a_failure_and_share_the_time_that_is_left(session):
    budgets = []

    def passes(session):
        budgets.append(round(session.deadline - time.monotonic(), -1))
        return Verdict("passed", "fine", [f"note {n}" for n in range(11)])

    work = [Step("a", 1, passes), Step("b", 6, lambda _: 1 / 0), Step("c", 3, passes)]
    assert not run_steps(work, session, time.monotonic() + 1000, "A card.")

    summary = (session.folder / "summary.md").read_text()
    assert budgets == [100, 1000]
    assert re.findall(r"\| ([abc]) \| (\w+)", summary) == list(
        zip("abc", ["passed", "FAILED", "passed"])
    )
    assert "ZeroDivisionError" in summary and "- note 7\n- and 3 more" in summary
    assert "note 10" in (session.folder / "log.txt").read_text()


@pytest.mark.parametrize(
    ("statuses", "is_well"),
    [(["passed", "skipped"], True), (["skipped"], False), (["passed", "UNFINISHED"], False)],
)
def test_what_counts_as_success(session, statuses, is_well):
    work = [Step(x, 1, lambda _, x=x: Verdict(x, "")) for x in statuses]
    assert run_steps(work, session, time.monotonic() + 60, "") == is_well


def test_a_process_that_hangs_is_ended_with_its_children(session, monkeypatch):
    monkeypatch.setattr(sessions, "GRACE_SECONDS", 0.1)
    os.mkfifo(pipe := session.scratch / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    session.deadline = time.monotonic() + 1.5
    deaf = ["sh", "-c", f"trap '' INT; exec 3>{pipe}; sleep 600 & echo stuck; wait"]

    stuck, failed = session.run(deaf, ["sh", "-c", "echo no; exit 3"])

    assert (stuck, failed) == (Ended(None, "stuck\n"), Ended(3, "no\n"))
    os.set_blocking(reader, True)
    assert os.read(reader, 1) == b""  # once no process has the pipe open
    os.close(reader)


TESTS = """
import os, pytest
on = pytest.mark.parametrize("device", ["cuda", "sim"])
@on
def test_right(device): pass
@on
def test_lacks_a_package(device): import no_such_package
@on
def test_wrong(device): raise ValueError("a wrong sum")
@on
def test_lacks_our_own_module(device): import tools.no_such_module
@on
def test_crashes(device): os._exit(9)
"""


def test_pytests_outcomes_survive_its_crash(session, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (folder := session.scratch / "suite").mkdir()
    (folder / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--device')"
    )
    (folder / "pytest.ini").write_text("[pytest]\npythonpath = .")
    (folder / "test_absent.py").write_text("import no_such_package")
    (folder / "test_borrows.py").write_text("from test_absent import anything")
    (folder / "test_some.py").write_text(TESTS)

    verdict, _ = suites.run_pytest(session, [((), [folder, "--import-mode=importlib"])])

    assert (verdict.status, verdict.text) == ("FAILED", "1 passed, 2 failed, 3 skipped")
    wrong, _, crash, skips = verdict.details
    assert wrong.endswith("test_wrong[cuda]: ValueError: a wrong sum") and "status 9" in crash
    assert skips == "3 skipped: needs no_such_package"
    assert "a wrong sum" in (session.folder / "log.txt").read_text()


BAD_WRITE = "========= Invalid __global__ write of size 4 bytes\n=========     at fused_mul+0x70\n"
RACE = "========= Error: Race reported between Write access at fused_mul+0x90\n"


@pytest.mark.parametrize(
    ("status", "output", "expected", "shown"),
    [
        (0, "========= ERROR SUMMARY: 0 errors", "passed", "0 findings"),
        (0, "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors)", "passed", "0 findings"),
        (None, "", "passed", "0 findings"),
        (0, f"{BAD_WRITE}========= ERROR SUMMARY: 1 error", "FAILED", "Invalid __global__ write"),
        (0, f"{RACE}========= RACECHECK SUMMARY: 1 hazard displayed", "FAILED", "Race reported"),
        (None, f"..{BAD_WRITE}", "FAILED", "Invalid __global__ write"),
        (0, "3 passed", "FAILED", "no total"),
        (1, "========= Error: Device not supported.", "skipped", "Device not supported"),
    ],
)
def test_the_sanitizers_words(status, output, expected, shown):
    ended = Ended(status, f"========= COMPUTE-SANITIZER\n{output}\n")
    verdict = suites.judge_sanitizer(Verdict("passed", "3 passed"), [("memcheck", ended)])
    assert verdict.status == expected and shown in str(verdict)


def test_the_benchmark_is_summed_up_as_far_as_it_got(session):
    ours = {"swiglu": 1, "layer_norm": 4, "decode_rope": 1000}
    run = {x: {"fuser": ours[x], "torch.compile": 4, "eager": 16, "copy": 1} for x in ours}

    def run_the_benchmark(command):
        command[-1].write_text(json.dumps({"runs": {"full size": run}}))
        return [Ended(None, "| swiglu |")]

    session.run = run_the_benchmark
    verdict = steps.benchmark(SimpleNamespace(torch_has_cuda=True), session)

    assert verdict.status == "UNFINISHED" and verdict.text.startswith("over 2 of ")
    assert verdict.text.endswith("2.00x Inductor's, 8.00x eager's, 0.50x a copy's")
    assert "slowest beside Inductor: 1.00x layer_norm, 4.00x swiglu" in verdict.details


@under_stand_in(l2_bytes=4096)
@pytest.mark.parametrize(("rows", "count"), [(2, 8), (64, 5), (1024, 2)])
def test_timed_calls_go_round_copies_that_outgrow_the_l2(cuda, rows, count):
    x = torch.randn(rows, 20)[:, 3:19]
    program, results = fuser.jit(lambda x: x * 2).compile(x, device="cuda"), []
    sets = gpu_timing.input_sets([x])

    calls = [lambda each=each: results.extend(program(*each)) for each in sets]
    seconds = gpu_timing.Rotation(calls).seconds()

    assert len({copy.layout.address for (copy,) in sets}) == count
    assert seconds > 0 and len(cuda.launches) == len(results) >= 3 * gpu_timing.CALLS
    assert all(torch.equal(torch.from_numpy(each.numpy()), x * 2) for each in results[-count:])
