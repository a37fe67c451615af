"""`python -m fuser explain`: run a script as Python would, and write a page on its fusions."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from fuser import drawing
from fuser.errors import FuserError
from fuser.explorer import Page

_INTERRUPTED = 130  # as a shell reports Ctrl-C


def explain(script: str, arguments: Sequence[str], output: str | None, cuda: bool) -> int:
    """Returns the script's exit status. However it ends, the page holds what it had compiled."""
    name = output or f"{Path(script).stem}.fuser.html"
    path = Path(name).resolve()  # now, as the script may change directory
    _check_paths(Path(script), path)
    page, process, stderr = Page(Path(script).name, cuda), os.getpid(), sys.stderr
    with page.recording():
        status, ending = _run(script, arguments)
        if os.getpid() != process:  # a child that the script forked
            return status
    if ending:
        page.alerts.append(ending)
    try:
        page.write(path)
    except OSError as error:
        raise FuserError(f"cannot write {name}: {error.strerror}") from error

    lines = [alert.partition("\n")[0] for alert in page.alerts]
    if not page.fusions:
        lines.append(f"{script} compiled no fusion: one is compiled when it is first called")
    elif not drawing.has_dot():
        lines.append(drawing.NO_DOT)
    if output is None and {"-o", "--output", "--cuda"} & set(arguments):
        lines.append("the arguments after the script went to it: put those for explain before it")
    for line in [*lines, f"wrote {name}, on {page.summary}"]:
        print(f"fuser: {line}", file=stderr)
    return status


def _check_paths(script: Path, page: Path) -> None:
    """Before the script runs, which may take long."""
    if not script.is_file():
        what = "is not a file" if script.exists() else "does not exist"
        raise FuserError(f"{script} {what}: name a Python script")
    if page.exists() and (not page.is_file() or page.samefile(script)):
        what = "the script itself" if page.is_file() else "not a regular file"
        raise FuserError(f"{page} is {what}: name another page with -o")
    if not page.parent.is_dir() or not os.access(page.parent, os.W_OK):
        raise FuserError(f"{page.parent} is no directory that can be written: choose one with -o")


def _run(script: str, arguments: Sequence[str]) -> tuple[int, str]:
    """The exit status, and words on any but a normal end."""
    saved = sys.argv, sys.path[:], sys.modules["__main__"]
    # Not by runpy, which cannot give an absolute `__file__` and leave `argv[0]` as it was typed.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = file = os.path.abspath(script)
    sys.argv = [script, *arguments]
    # `python -m` has put the current directory there, unless it was told not to.
    sys.path[: not sys.flags.safe_path] = [str(Path(script).resolve().parent)]
    try:
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            status = int(request.code or 0)
            return status, f"The script exited with status {status}." if status else ""
        print(request.code, file=sys.stderr)
        return 1, f"The script exited with a message.\n{request.code}"
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != file:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        print(text, end="", file=sys.stderr)
        if isinstance(error, KeyboardInterrupt):
            return _INTERRUPTED, "The script was interrupted."
        return 1, f"The script failed with {type(error).__name__}.\n\n{text.rstrip()}"
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"] = saved
    return 0, ""
