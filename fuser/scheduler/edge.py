"""Which loops of a producer may be loops of one consumer.

The question is put to that one edge, because on a whole-fusion graph two IDs can share a group
and still hold different indices.
"""

from __future__ import annotations

from functools import cached_property

from fuser.idmodel import IdMappingMode, ValGraph, edge_graph
from fuser.ir import IterDomain, Merge, TensorView

Pair = tuple[IterDomain, IterDomain]


class Edge:
    """A producer and one of its consumers, both with their final loop domains."""

    def __init__(self, producer: TensorView, consumer: TensorView) -> None:
        assert consumer.definition
        self.producer, self.consumer = producer, consumer
        self.pairs = consumer.definition.pairs(producer)
        self._matches: dict[Pair, list[Pair] | None] = {
            (p, c): [(p, c)] for p, c in self.pairs if p.is_broadcast or not c.is_broadcast
        }

    @cached_property
    def exact(self) -> ValGraph:
        return edge_graph(self.producer, self.consumer, IdMappingMode.exact)

    def match(self, p: IterDomain, c: IterDomain) -> list[Pair] | None:
        """The pairs of IDs that share a loop if `p` and `c` do, or None if these cannot."""
        if (p, c) not in self._matches:
            below = self._match_inputs(p, c)
            if below is None and self._match_directly(p, c):
                below = []
            if below is None:
                below = self._match_forwarded(p, c)
            self._matches[p, c] = None if below is None else [(p, c), *below]
        return self._matches[p, c]

    def same_index(self, p: IterDomain, c: IterDomain) -> bool:
        """Whether they match with no broadcast of the producer standing for a real axis."""
        pairs = self.match(p, c)
        return pairs is not None and all(a.extent is b.extent for a, b in pairs)

    def _match_inputs(self, p: IterDomain, c: IterDomain) -> list[Pair] | None:
        """The same output of alike transforms matches if all their inputs do."""
        ours, theirs = p.definition, c.definition
        if ours is None or theirs is None or p in self.producer.logical:
            return None
        if ours.key != theirs.key or ours.outputs.index(p) != theirs.outputs.index(c):
            return None
        pairs: list[Pair] = []
        for a, b in zip(ours.inputs, theirs.inputs):
            if (found := self.match(a, b)) is None:
                return None
            pairs += found
        return pairs

    def _match_directly(self, p: IterDomain, c: IterDomain) -> bool:
        # The producer has one value along a broadcast, and along the clone of an axis it lacks.
        if p.is_broadcast or (p.stands_for and p.extent is c.extent):
            return True
        return p.extent is c.extent and self.exact.mapped(p, c)

    def _match_forwarded(self, p: IterDomain, c: IterDomain) -> list[Pair] | None:
        """Merging with an axis that this op adds or removes changes no index."""
        paired = {x for pair in self.pairs for x in pair}
        one_sided = {*self.producer.logical, *self.consumer.root} - paired
        for merged in (p, c):
            if isinstance(merged.definition, Merge):
                outer, inner = merged.definition.inputs
                for kept, dropped in ((outer, inner), (inner, outer)):
                    if dropped in one_sided and not dropped.is_reduction:
                        found = self.match(kept, c) if merged is p else self.match(p, kept)
                        if found is not None:
                            return found
        return None
