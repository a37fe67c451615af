"""Places temporaries in one block of memory, reusing the bytes of those that are dead.

Sharing bytes orders two temporaries' launches. So by default they share only if the dataflow
orders those launches already, and the arena takes no concurrency from the streams. Plan streams
on `arena.resolve(uses)` in either case, and give each call in flight an arena of its own.

Sets of launches are the bits of an int.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fuser.errors import InternalError
from fuser.runtime.streams import Use, predecessors

ALIGNMENT = 256


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[str, int]
    sizes: Mapping[str, int]
    nbytes: int

    def resolve(self, uses: Sequence[Use]) -> list[Use]:
        """The same uses, with each temporary's bytes in place of its name."""
        ranges = {name: range(at, at + self.sizes[name]) for name, at in self.offsets.items()}
        return [use.renamed(ranges) for use in uses]

    def explain(self) -> str:
        lines = [f"arena of {self.nbytes} bytes, for {sum(self.sizes.values())} of temporaries"]
        for name, offset in sorted(self.offsets.items(), key=lambda item: item[1]):
            lines.append(f"  {name}: {self.sizes[name]} bytes at {offset}")
        return "\n".join(lines)


def place(sizes: Mapping[str, int], uses: Sequence[Use], tight: bool = False) -> Arena:
    """Place the temporaries named in `sizes`, each of which is fully written before any read.

    `tight` is for when memory is short: bytes are reused as soon as the serial order allows,
    though launches that were independent may then have to take turns.
    """
    earlier = [(1 << j) - 1 for j in range(len(uses))] if tight else _ancestors(uses)
    users = dict.fromkeys(sizes, 0)
    done = dict.fromkeys(sizes, -1)  # the launches that come before all of its users
    for j, use in enumerate(uses):
        for name in sizes.keys() & (use.reads | use.writes):
            if not users[name] and name not in use.writes:
                raise InternalError(
                    f"launch {j} reads the temporary {name} before anything writes it: "
                    "keep inputs out of the arena"
                )
            users[name] |= 1 << j
            done[name] &= earlier[j]

    offsets: dict[str, int] = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        alongside = [x for x in offsets if users[x] & ~done[name] and users[name] & ~done[x]]
        offset = 0
        for other in sorted(alongside, key=offsets.__getitem__):
            if offset + sizes[name] <= offsets[other]:
                break
            offset = max(offset, -(-(offsets[other] + sizes[other]) // ALIGNMENT) * ALIGNMENT)
        offsets[name] = offset
    nbytes = max((offsets[name] + size for name, size in sizes.items()), default=0)
    return Arena({name: offsets[name] for name in sizes}, dict(sizes), nbytes)


def _ancestors(uses: Sequence[Use]) -> list[int]:
    """For each launch, those that are done before it under any plan."""
    ancestors: list[int] = []
    for before in predecessors(uses):
        found = 0
        for launch in before:
            found |= ancestors[launch] | 1 << launch
        ancestors.append(found)
    return ancestors
