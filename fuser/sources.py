"""A digest of the code that this process runs. `import fuser` loads this module before all else."""

from __future__ import annotations

import functools
import os
import time

_IMPORTED = time.time_ns()


@functools.cache
def code_digest() -> str | None:
    """Of all the package's source files. Ask only once the compiler's modules are loaded.

    None if there are none, or if any has changed since `import fuser`, as in an upgrade: the
    files may then hold other code than the modules do.
    """
    import hashlib

    root, digest = os.path.dirname(__file__), hashlib.sha256()
    paths = [os.path.join(at, x) for at, _, names in os.walk(root) for x in names]
    sources = sorted(x for x in paths if x.endswith(".py"))
    for path in sources:
        with open(path, "rb", buffering=0) as file:
            text = file.read()
            if os.fstat(file.fileno()).st_ctime_ns > _IMPORTED:
                return None
        digest.update(b"%s %d\0%s" % (os.fsencode(path.removeprefix(root)), len(text), text))
    return digest.hexdigest() if sources else None
