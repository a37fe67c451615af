"""The shared library: generated C in which every entry point forwards to one callback.

The driver API passes only integers and pointers, and none that we serve takes more than twelve, so
one C signature fits all. The library is cached by its source under build/.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

SONAME = "libcuda.so.1"
WORDS = 12
_CACHE = Path(__file__).resolve().parents[2] / "build" / "libcuda"
_ARGUMENTS = ", ".join(f"a{i}" for i in range(WORDS))
_PARAMETERS = ", ".join(f"word a{i}" for i in range(WORDS))
_PRELUDE = f"""
#include <string.h>
typedef unsigned long long word;
int (*stand_in_callback)(const char *, word *);
int stand_in_idle_status = 100; /* with no callback, this is a driver without a GPU */
static int forward(const char *name, word *words) {{
    if (stand_in_callback) return stand_in_callback(name, words);
    if (!strncmp(name, "cuGetError", 10)) *(const char **)words[1] = "no stand-in is installed";
    return stand_in_idle_status;
}}
#define ENTRY(name) \\
    int name({_PARAMETERS}) {{ word words[] = {{{_ARGUMENTS}}}; return forward(#name, words); }}
"""


def header_symbols() -> set[str]:
    """What a program built with the toolkit's headers may link, if this machine has them."""
    roots = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_ROOT", "CUDA_PATH")]
    text = "".join(
        path.read_text(errors="replace")
        for root in (*filter(None, roots), "/usr/local/cuda", "/usr")
        for name in ("cuda.h", "cudaProfiler.h")
        if (path := Path(root, "include", name)).exists()
    )
    declared = re.findall(r"CUDAAPI\s+(cu[A-Z]\w+)\s*\(", text)
    renamed = re.findall(r"#define\s+cu[A-Z]\w+\s+(?:__CUDA_API_PT\w+\()?(cu[A-Z]\w+)", text)
    return {*declared, *renamed}


def build(symbols: Iterable[str]) -> Path:
    """A library that exports `symbols` and those of the headers."""
    names = sorted({*symbols, *header_symbols()})
    source = _PRELUDE + "".join(f"ENTRY({name})\n" for name in names)
    path = _CACHE / hashlib.sha256(source.encode()).hexdigest()[:16] / SONAME
    if not path.exists():
        compiler = shutil.which("gcc") or shutil.which("cc")
        if not compiler:
            raise SystemExit("the stand-in driver needs a C compiler: install gcc")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            made = Path(scratch, SONAME)
            flags = ["-shared", "-fPIC", f"-Wl,-soname,{SONAME}", "-o", str(made), "-xc", "-"]
            subprocess.run([compiler, *flags], input=source.encode(), check=True)
            made.replace(path)  # whole or not at all, as other processes may be building too
    return path


def export(symbols: Iterable[str], directory: Path) -> None:
    """Put the library where `-L directory -lcuda` finds it."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in (SONAME, "libcuda.so"):
        shutil.copy(build(symbols), directory / name)
