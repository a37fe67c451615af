import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fuser.cli import main

ROOT = Path(__file__).parents[2]

WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(torch=None, cuda=None)  # importing either now fails
sys.path.insert(0, sys.argv.pop(1))
import fuser
assert fuser.__file__.startswith(sys.path[0])
runpy.run_module("fuser", run_name="__main__")
"""


def test_the_demo_checks_its_results(device, capsys):
    assert main(["demo", "--tokens", "5", "--device", device]) == 0
    printed = capsys.readouterr().out
    assert "equal NumPy's" in printed
    assert ("times as long" in printed) == (device == "cpu")


def test_an_unknown_device_is_one_line(capsys):
    assert main(["demo", "--tokens", "2", "--device", "tpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "tpu" in line


def test_a_bad_count_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--tokens", "0"])
    assert "positive" in capsys.readouterr().err


def test_the_commands_run_from_a_wheel_with_no_extras(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "fuser", source / "fuser", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    command = [sys.executable, "-c", WITHOUT_EXTRAS, str(tmp_path / "site"), "demo", "--tokens=64"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "equal NumPy's" in done.stdout

    # The explorer's style and script are in the wheel, and it prints CUDA without NVRTC.
    command[-2:] = ["explain", "--cuda", str(ROOT / "examples/schedule_through_broadcast.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    page = (tmp_path / "schedule_through_broadcast.fuser.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("__global__", "color-scheme", "addEventListener"))
