"""Run a Python script or module under the stand-in driver, or write the library for a linker."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path

from tools.libcuda import SYMBOLS, install, library


def version(text: str) -> tuple[int, int]:
    major, minor = text.split(".")
    return int(major), int(minor)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.libcuda", description=__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--build", type=Path, metavar="DIR", help="write libcuda.so there")
    parser.add_argument("--gpus", type=int)
    parser.add_argument("--capability", type=version, metavar="9.0")
    parser.add_argument("--driver-version", type=version, metavar="13.0")
    parser.add_argument("--memory-bytes", type=int)
    parser.add_argument("--processors", type=int)
    parser.add_argument("--l2-bytes", type=int)
    parser.add_argument("--no-pools", dest="pools", action="store_false")
    parser.add_argument("--seed", type=int, help="of the order in which independent work runs")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="module, arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="script, arguments")
    options = vars(parser.parse_args())
    module, script = options.pop("module", []), options.pop("script", [])
    if "build" in options:
        return library.export(SYMBOLS, options["build"])
    if not module and not script:
        parser.error("name a script, or a module after -m")
    install(**options)
    sys.argv = module + script
    if module:
        runpy.run_module(module[0], run_name="__main__", alter_sys=True)
    elif Path(script[0]).exists():
        sys.path.insert(0, str(Path(script[0]).resolve().parent))
        runpy.run_path(script[0], run_name="__main__")
    else:
        parser.error(f"there is no script {script[0]}")


if __name__ == "__main__":
    main()
