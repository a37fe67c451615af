"""What this machine has, and what its processes need in their environment."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path

import fuser
from fuser.runtime.gpu import nvrtc
from fuser.runtime.gpu.drivers.protocol import Properties
from tools.gpu_check.session import ROOT

BYTES_FOR_A_PROCESS = 4 << 30  # of the GPU: a context, and a test's largest tensors


@dataclass(frozen=True)
class Machine:
    gpu: Properties
    processes: int  # that may work side by side
    torch_has_cuda: bool
    has_xdist: bool
    sanitizer: str | None  # its path
    is_stand_in: bool

    @staticmethod
    def here() -> Machine:
        """A DeviceError says why there is no GPU."""
        gpu = fuser.cuda_device(0).driver.properties
        import torch

        cores = len(os.sched_getaffinity(0))
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        places = os.pathsep.join([*os.get_exec_path(), str(toolkit)])
        return Machine(
            gpu,
            processes=max(1, min(cores - 2, gpu.memory_bytes // BYTES_FOR_A_PROCESS)),
            torch_has_cuda=torch.cuda.is_available(),
            has_xdist=util.find_spec("xdist") is not None,
            sanitizer=shutil.which("compute-sanitizer", path=places),
            is_stand_in=_stand_in() is not None,
        )

    def __str__(self) -> str:
        gpu = self.gpu
        text = "{}, sm_{}{}, with a driver for CUDA {}.{}, NVRTC {}.{} and PyTorch {}.".format(
            gpu.name,
            *gpu.capability,
            *gpu.driver_version,
            *nvrtc.version(),
            metadata.version("torch"),
        )
        warning = " It is no real GPU: each step does a token amount, and its times mean nothing."
        return text + warning * self.is_stand_in


def _stand_in() -> object:
    libcuda = sys.modules.get("tools.libcuda")
    return libcuda and libcuda.installed()


def prepare_environment(site: Path) -> dict[str, str]:
    """The variables under which a process runs this checkout, installed or not, on this driver."""
    if not metadata.entry_points(group="torch_dynamo_backends", name="fuser"):
        # This is how torch.compile finds a backend by its name.
        (info := site / "fuser-0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: fuser\nVersion: 0\n")
        entry = "[torch_dynamo_backends]\nfuser = fuser.pytorch.backend:backend\n"
        (info / "entry_points.txt").write_text(entry)
    if stand_in := _stand_in():
        install = f"from tools import libcuda\nlibcuda.install(**{vars(stand_in.machine)})\n"
        (site / "sitecustomize.py").write_text(install)
    paths = filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")])
    return {
        "PYTHONPATH": os.pathsep.join(paths),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or the first JAX takes 75% of the GPU
        "HF_HUB_OFFLINE": "1",
    }
