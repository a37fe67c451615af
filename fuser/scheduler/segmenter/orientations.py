"""A copy of a tensor for each way round that it is read.

In `at[:, None] >= at[None, :]` and in `x + x.T`, one axis becomes both the rows and the columns.
The EXACT graph then has those in one group, and the heuristics could not tell a softmax's rows from
its columns. The sweep would make these copies in any case, but only after the loops are chosen.
"""

from __future__ import annotations

from fuser.idmodel.build import is_exact
from fuser.ir import (
    Fusion,
    IterDomain,
    Reduce,
    Scan,
    Sizes,
    TensorView,
    clone_tensor,
    producers,
    replace_operand,
)
from fuser.scheduler.disjoint_sets import DisjointSets
from fuser.scheduler.heuristics.axes import MAX_UNROLL
from fuser.scheduler.segmenter.parts import extract


def separate_orientations(part: Fusion) -> Fusion:
    """`part` itself, if no copy is needed, or if a reduction would be: that is cut instead."""
    if not any(_is_square(tv, part.sizes) for tv in part.tvs):
        return part
    copy = extract(part, part.outputs)
    readers, axes = copy.consumers(), _Axes(part.sizes)
    for tv in reversed(readers):
        versions = [axes.note(tv)]
        for reader in readers[tv]:
            version = next((x for x in versions if axes.can_join(reader, tv, x)), None)
            if version is None:
                if isinstance(tv.definition, Reduce | Scan):
                    return part
                versions.append(version := axes.note(_again(tv, len(versions), copy)))
                for producer in producers(version):
                    readers[producer].append(version)
            axes.join(reader, tv, version)
            replace_operand(reader, tv, version)
    return copy if len(copy.tvs) > len(readers) else part


def _is_square(tv: TensorView, sizes: Sizes) -> bool:
    """Short axes are unrolled, whichever way they are taken to go."""
    long = [size for x in tv.root if (size := sizes.typical(x.extent)) > MAX_UNROLL]
    return len(set(long)) < len(long)


def _again(tv: TensorView, number: int, part: Fusion) -> TensorView:
    if tv.definition:
        return clone_tensor(tv, f"{tv.name}_way{number}")
    part.inputs.append(twin := clone_tensor(tv, tv.name))  # and so in the same memory
    twin.layout = tv.layout
    return twin


class _Axes:
    """The long IDs that have been paired so far, of which no two of one tensor share a set."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes, self._sets = sizes, DisjointSets[IterDomain]()
        self._owners: dict[IterDomain, TensorView] = {}

    def note(self, tv: TensorView) -> TensorView:
        self._owners |= dict.fromkeys(tv.logical, tv)
        return tv

    def can_join(self, reader: TensorView, operand: TensorView, version: TensorView) -> bool:
        return all(
            self._sets.leader(a) is self._sets.leader(b) or self._of(a).isdisjoint(self._of(b))
            for a, b in self._pairs(reader, operand, version)
        )

    def join(self, reader: TensorView, operand: TensorView, version: TensorView) -> None:
        for a, b in self._pairs(reader, operand, version):
            self._sets.join(a, b)

    def _of(self, x: IterDomain) -> set[TensorView]:
        return {self._owners[y] for y in self._sets.members(x) if y in self._owners}

    def _pairs(
        self, reader: TensorView, operand: TensorView, version: TensorView
    ) -> list[tuple[IterDomain, IterDomain]]:
        """Those that `reader` would make, with `version` in place of its `operand`."""
        assert reader.definition
        own = dict(zip(operand.axes, version.axes))
        pairs = filter(is_exact, reader.definition.pairs(operand))
        return [(own[a], b) for a, b in pairs if self._sizes.typical(a.extent) > MAX_UNROLL]
