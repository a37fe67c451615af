"""A pytest plugin that keeps the tests which use the GPU, and notes each outcome at once.

pytest's own report comes at the end, so a run that hangs or is stopped would leave none.
"""

from __future__ import annotations

import json
import math
import re
import sys
import time
from pathlib import Path

import pytest

OUT_OF_TIME = "time ran out"
_ABSENT = re.compile(r"ModuleNotFoundError: No module named '(?!(?:fuser|tests|tools)\b)(\w+)")


def pytest_addoption(parser: pytest.Parser) -> None:
    # No Path: some releases of xdist send the options to their workers, and cannot send one.
    parser.addoption("--outcomes", help="a file that gets a line of JSON for each test")
    parser.addoption("--stop-at", type=float, default=math.inf, help="a time, as `time.time()`'s")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to their controller
        config.pluginmanager.register(_Notes(Path(config.getoption("outcomes"))))


def pytest_collectreport(report: pytest.CollectReport) -> None:
    """pytest keeps half a module, so another that imports it would not name what is absent."""
    if report.failed:
        sys.modules.pop(report.nodeid.removesuffix(".py").replace("/", "."), None)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def uses_gpu(item: pytest.Item) -> bool:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        devices = given.get("device"), given.get("cuda_device")
        return "cuda" in devices or item.path.parent.name == "on_gpu"

    items[:] = filter(uses_gpu, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if time.time() > item.config.getoption("stop_at"):
        pytest.skip(OUT_OF_TIME)


class _Notes:
    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._note(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._note(report)

    def _note(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        outcome, text = report.outcome, report.longreprtext
        if isinstance(report.longrepr, tuple | list):  # a skip's place and reason
            text = report.longrepr[2].removeprefix("Skipped: ")
        elif report.skipped:
            text = "expected to fail"
        elif report.failed and (absent := _ABSENT.search(text)):
            outcome, text = "skipped", f"needs {absent[1]}"
        with self._path.open("a") as file:
            print(json.dumps({"test": report.nodeid, "outcome": outcome, "text": text}), file=file)
