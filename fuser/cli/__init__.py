"""The command line: `python -m fuser demo` and `python -m fuser doctor`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from fuser.cli.doctor import doctor
from fuser.errors import FuserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fuser", description="A fusion compiler.")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("demo", help="run Llama 3's RoPE beside NumPy")
    command.add_argument("--tokens", type=_positive, default=2048, help="default: %(default)s")
    command.add_argument("--device", default="cpu", help='"cpu" (default), "cuda" or "sim"')
    command = commands.add_parser("doctor", help="tell what this machine lacks, and check its GPUs")
    command.add_argument(
        "--rows", type=_positive, default=32_768, help="of 4 KiB, in a check; default: %(default)s"
    )
    arguments = parser.parse_args(argv)
    if arguments.command == "doctor":
        return 0 if doctor(arguments.rows) else 1
    from fuser.cli.demo import demo  # only here, as the doctor must run where the compiler cannot

    try:
        demo(arguments.tokens, arguments.device)
    except FuserError as error:
        print(f"fuser: {error}", file=sys.stderr)
        return 1
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
