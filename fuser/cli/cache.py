"""`python -m fuser cache`: where the disk cache is, what it holds, and clearing it."""

from __future__ import annotations

import os
import sys

from fuser.disk import folder


def cache(clears: bool) -> int:
    path = folder.location()
    if path is None:
        print("The disk cache is off, because FUSER_CACHE_DIR is empty.")
        return 0
    try:
        if os.path.lexists(path):
            folder.check_private(path)
        files = folder.files(path)
        if clears:
            folder.clear(path)
    except OSError as error:
        print(f"fuser: the disk cache cannot be used: {error}", file=sys.stderr)
        return 1
    entries = f"{len(files):,} {'entry' if len(files) == 1 else 'entries'}"
    size = f"{sum(x.nbytes for x in files) / 2**20:.1f} MiB"
    if clears:
        print(f"{path}: removed {entries}, {size}")
    else:
        print(f"{path}: {entries}, {size} of at most {folder.MAX_BYTES >> 20} MiB")
    return 0
