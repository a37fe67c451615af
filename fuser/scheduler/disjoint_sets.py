"""Union-find that can list a set in constant time, which networkx's cannot."""

from __future__ import annotations

from typing import Generic, TypeVar

T = TypeVar("T")


class DisjointSets(Generic[T]):
    """Every item starts out alone. Joining moves the smaller set, so n joins cost n log n."""

    def __init__(self) -> None:
        self._sets: dict[T, list[T]] = {}

    def members(self, x: T) -> list[T]:
        return self._sets.get(x) or [x]

    def leader(self, x: T) -> T:
        """The member that stands for the set of `x`, until the next join."""
        return self.members(x)[0]

    def join(self, a: T, b: T) -> None:
        large, small = self._sets.setdefault(a, [a]), self._sets.setdefault(b, [b])
        if large is not small:
            if len(large) < len(small):
                large, small = small, large
            large += small
            self._sets.update(dict.fromkeys(small, large))
