"""Identifiers for generated code: close to the kernel's own names, legal and distinct."""

from __future__ import annotations

import re
from collections.abc import Container


class Names:
    """Hands out identifiers, none twice and none of the `reserved` ones."""

    def __init__(self, reserved: Container[str] = ()) -> None:
        self._reserved = reserved
        self._taken: set[str] = set()
        self._next: dict[str, int] = {}

    def like(self, hint: str) -> str:
        """`hint` itself if that is legal and free, and otherwise something close."""
        name = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")
        if not name[:1].isalpha():
            name = f"x{name}"
        return name if self._claim(name) else self.numbered(f"{name}_")

    def numbered(self, prefix: str) -> str:
        """The next of `prefix`0, `prefix`1, ..."""
        number = self._next.get(prefix, 0)
        while not self._claim(name := f"{prefix}{number}"):
            number += 1
        self._next[prefix] = number + 1
        return name

    def _claim(self, name: str) -> bool:
        if name in self._taken or name in self._reserved:
            return False
        self._taken.add(name)
        return True
