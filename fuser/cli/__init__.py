"""The command line: `python -m fuser demo`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from fuser.cli.demo import demo
from fuser.errors import FuserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m fuser", description="A fusion compiler.")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("demo", help="run Llama 3's RoPE beside NumPy")
    command.add_argument("--tokens", type=_positive, default=2048, help="default: %(default)s")
    command.add_argument("--device", default="cpu", help='"cpu" (default) or "sim"')
    arguments = parser.parse_args(argv)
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
