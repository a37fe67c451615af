"""The command line: `python -m fuser demo`, `doctor`, `explain` and `cache`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from fuser.cli.doctor import doctor
from fuser.errors import FuserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m fuser", description="A fusion compiler.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("demo", help="run Llama 3's RoPE beside NumPy")
    command.add_argument("--tokens", type=_positive, default=2048, help="default: %(default)s")
    command.add_argument("--device", default="cpu", help='"cpu" (default), "cuda" or "sim"')
    command = commands.add_parser("doctor", help="tell what this machine lacks, and check its GPUs")
    command.add_argument(
        "--rows", type=_positive, default=32_768, help="of 4 KiB, in a check; default: %(default)s"
    )
    command = commands.add_parser(
        "explain",
        help="run a script, and write an HTML page on the fusions that it compiles",
        usage="%(prog)s [-h] [-o PAGE] [--cuda] script.py [argument ...]",
        allow_abbrev=False,
    )
    command.add_argument("-o", "--output", metavar="PAGE", help="default: script.fuser.html")
    command.add_argument(
        "--cuda",
        action="store_true",
        help="show CPU fusions as an H100 would get them, with no GPU",
    )
    command.add_argument(
        "script", nargs=argparse.PARSER, metavar="script.py", help="and all that follows goes to it"
    )
    command = commands.add_parser("cache", help="tell where compiled programs are kept on disk")
    command.add_argument("action", nargs="?", choices=["clear"], help="remove them all")
    arguments = parser.parse_args(argv)
    if arguments.command == "doctor":
        return 0 if doctor(arguments.rows) else 1
    # Only here, as the doctor must run where the compiler cannot.
    from fuser.cli.cache import cache
    from fuser.cli.demo import demo
    from fuser.cli.explain import explain

    if arguments.command == "cache":
        return cache(arguments.action == "clear")
    try:
        if arguments.command == "explain":
            script, *rest = arguments.script
            return explain(script, rest, arguments.output, arguments.cuda)
        demo(arguments.tokens, arguments.device)
    except FuserError as error:
        print(f"fuser: {error}", file=sys.stderr)
        return 1
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
