"""Build the real PyCUDA against the stand-in driver: python -m tools.build_pycuda DIRECTORY.

PyCUDA has no wheels. It needs a C++ compiler, two CUDA headers and a libcuda to link with, but no
GPU. The package and its dependencies end up in DIRECTORY/site, to be put on PYTHONPATH.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

VERSION = "2026.1"
HEADERS = ("cuda.h", "cudaProfiler.h")
HEADER_WHEELS = ("nvidia-cuda-runtime==13.0.*", "nvidia-cuda-profiler-api==13.0.*")


def python(*arguments: str | Path, **environment: str) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True, env=os.environ | environment)


def find_headers(directory: Path) -> Path:
    """An installed toolkit's, or else those in NVIDIA's wheels."""
    roots = [Path(home)] if (home := os.environ.get("CUDA_HOME")) else []
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parent.parent)
    for root in roots:
        if all((root / "include" / name).exists() for name in HEADERS):
            return root / "include"
    wheels = directory / "headers"
    python("pip", "install", "-q", "--no-deps", "--upgrade", "--target", wheels, *HEADER_WHEELS)
    return next(wheels.rglob("cudaProfiler.h")).parent


def fetch_source(directory: Path) -> Path:
    # Without isolation, pip reads the metadata with the setuptools and NumPy that are here.
    options = ("-q", "--no-deps", "--no-build-isolation", "--no-binary", "pycuda")
    python("pip", "download", *options, "--dest", directory, f"pycuda=={VERSION}")
    with tarfile.open(directory / f"pycuda-{VERSION}.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return directory / f"pycuda-{VERSION}"


def build(directory: Path, driver_directory: Path) -> None:
    source = fetch_source(directory)
    settings = {
        "CUDA_ROOT": str(directory),
        "CUDA_INC_DIR": [str(find_headers(directory))],
        "CUDADRV_LIB_DIR": [str(driver_directory)],
        "CUDA_ENABLE_CURAND": False,
        "CXXFLAGS": ["-O0", "-g0", "-w"],  # only the build's time matters
    }
    (source / "siteconf.py").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
    options = ("-q", "--no-build-isolation", "--upgrade")
    python("pip", "install", *options, "--target", directory / "site", source)


def main() -> None:
    directory = Path(sys.argv[1]).resolve()
    python("tools.libcuda", "--build", directory / "driver")
    build(directory, directory / "driver")


if __name__ == "__main__":
    main()
