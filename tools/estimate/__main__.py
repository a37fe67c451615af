"""Estimate the time of recorded kernels on an H100. tests/data/h100 has a file of them.

python -m tools.estimate FILE           a line for each program: its kernels' microseconds
python -m tools.estimate FILE --check   how near those are to the measured times
python -m tools.estimate FILE --fit     the same with the card's constants fitted anew
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np

from fuser.sim.timing import H100, estimate
from fuser.sim.timing.card import FITTED
from fuser.sim.timing.model import INPUT_SETS
from tools.estimate import accuracy, launches, read


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    if not options.file.is_file():
        parser.error(f"{options.file} is not a file")
    if not options.check and not options.fit:
        for program in read(options.file):
            found = estimate(launches(program), H100, program.get("input_sets", INPUT_SETS))
            print(json.dumps([round(x.seconds * 1e6, 2) for x in found.kernels]), flush=True)
        return
    programs = list(filter(accuracy.on_one_stream, read(options.file)))
    if not all("name" in x and all("us" in y for y in x["kernels"]) for x in programs):
        parser.error("--check and --fit need each program's `name`, and each kernel's `us`")
    fitted = accuracy.measured(x for x in programs if not accuracy.is_held_out(x))
    held_out = accuracy.measured(filter(accuracy.is_held_out, programs))
    card = accuracy.fit(fitted, H100) if options.fit and fitted else H100
    for name in FITTED if options.fit else ():
        print(f"{name}={getattr(card, name):.3g},")
    print("          kernels  within 1.1x  1.25x     2x  mean ratio")
    for label, part in (("fitted", fitted), ("held out", held_out)):
        if part:
            errors = accuracy.errors(part, card)
            near, fair, far = (accuracy.share_within(x, errors) for x in (1.1, 1.25, 2))
            print(
                f"{label:9} {len(errors):7} {near:12.0%} {fair:6.0%} {far:6.0%}",
                f"{np.exp(errors.mean()):11.2f}",
            )


if __name__ == "__main__":
    main()
