"""Check fuser on this machine's first GPU, and write what was found to a folder.

    python -m tools.gpu_check FOLDER [--only STEP ...] [--minutes 9.25]

The exit status is 1 if a step failed or ran out of time, or if none could run.
"""

from __future__ import annotations

import argparse
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from fuser.errors import DeviceError
from tools.gpu_check.machine import Machine, prepare_environment
from tools.gpu_check.session import Session, run_steps
from tools.gpu_check.steps import NAMES, all_steps


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(
        prog="python -m tools.gpu_check", description=__doc__.splitlines()[0]
    )
    add = parser.add_argument
    add("folder", type=Path, help="for the summary, the log and the times")
    add("--only", nargs="+", choices=NAMES, default=NAMES, help="these steps share all the time")
    add("--minutes", type=float, default=9.25, help="for all of it; default: %(default)s")
    add("--seed", type=int, default=random.randrange(1, 1000), help="of the random programs")
    options = parser.parse_args()
    if not options.minutes > 0 or options.seed < 0:
        parser.error("--minutes must be over 0, and --seed at least 0")
    try:
        (folder := options.folder.resolve()).mkdir(parents=True, exist_ok=True)
        machine = Machine.here()
    except (OSError, DeviceError) as error:
        print(f"Nothing was checked: {error}", file=sys.stderr)
        return 1
    steps = [x for x in all_steps(machine, options.seed) if x.name in options.only]
    heading = f"{machine} The seed was {options.seed}."
    if left_out := [name for name in NAMES if name not in options.only]:
        heading += f" Not asked for: {', '.join(left_out)}."
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that our processes end too
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        session = Session(folder, Path(scratch), prepare_environment(Path(scratch)))
        return int(not run_steps(steps, session, start + 60 * options.minutes, heading))


if __name__ == "__main__":
    sys.exit(main())
