import contextlib
import io
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import fuser
from fuser.cli import main, selfcheck
from fuser.runtime.gpu.capture import CapturedCall
from fuser.runtime.libraries import GpuArray
from tests.standin import under_stand_in

WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))  # importing these now fails
runpy.run_module("fuser", run_name="__main__")
"""


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return main(arguments), printed.getvalue()


def line(printed, start):
    (found,) = (x for x in printed.splitlines() if x.strip().startswith(start))
    return found


@pytest.mark.parametrize(
    ("missing", "status", "part", "remedy"),
    [
        ("torch cuda", 0, "NVRTC", "pip install cuda-bindings"),
        ("torch cuda.bindings.driver", 0, "driver", "'cuda' extra"),
        ("torch llvmlite", 1, "llvmlite", "pip install llvmlite"),
    ],
)
def test_what_is_missing_is_a_line_with_its_remedy(missing, status, part, remedy):
    command = [sys.executable, "-c", WITHOUT, missing, "doctor"]

    done = subprocess.run(command, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (status, "")
    assert remedy in line(done.stdout, part)
    assert "'torch' extra" in line(done.stdout, "PyTorch")
    assert ("no GPU to check" in done.stdout) == (status == 0)


def test_the_cases_reach_several_blocks_and_several_streams():
    cases = {x.name: x for x in selfcheck.cases(64)}

    def kernels(name):
        return fuser.jit(cases[name].function).compile(*cases[name].inputs, device="sim").kernels

    assert len(kernels("sum across blocks")) == 2
    assert len({x.stream for x in kernels("several streams")}) > 1


@under_stand_in(gpus=1)
def test_a_gpu_passes():
    status, printed = run("doctor", "--rows", "8")

    assert status == 0, printed
    assert "1 GPU" in line(printed, "driver") and "mean nothing" in printed
    assert all(" ok " in line(printed, case.name) for case in selfcheck.cases(8))


@under_stand_in(gpus=1)
@pytest.mark.parametrize("fault", ["a call", "a graph's replay"])
def test_a_wrong_result_is_reported(fault):
    case, download = selfcheck.cases(2)[1], GpuArray.numpy

    def one_wrong(array):
        values = download(array)
        values.flat[5] += 0.01
        return values

    def stale(graph):
        return [GpuArray.from_numpy(np.zeros(x.shape, x.dtype), x.driver) for x in graph.outputs]

    patch = (GpuArray, "numpy", one_wrong) if fault == "a call" else (CapturedCall, "replay", stale)
    with mock.patch.object(*patch), mock.patch.object(selfcheck, "cases", lambda _: [case]):
        status, printed = run("doctor", "--rows", "2")

    assert status == 1
    assert f"FAILED {fault} differs from the CPU" in line(printed, "layer norm")
    assert ("element 5 is" in printed) == (fault == "a call")


@under_stand_in(gpus=1)
def test_the_demo_runs_on_a_gpu():
    status, printed = run("demo", "--tokens", "2", "--device", "cuda")

    assert status == 0 and "equal NumPy's" in printed and "GB/s" in printed
