"""ValGraph: IterDomains in groups, joined by groups of transforms.

It is an e-graph (Nelson and Oppen's congruence closure, as in egg) whose relations can be read
both ways. A group may have many definitions, and the graph may be cyclic.

Each rule of `rules.py` is a *signature*: two transforms with equal signatures relate the same
things. A union signs again only the transforms that touch the smaller group, so building a
graph takes near-linear time.

Invariants, between calls:
- no rule can map anything more, unless `keep_apart` refuses it;
- the transforms of an ExprGroup are alike, and their inputs and outputs are mapped in order;
- every order depends only on the order of the calls.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fuser.drawing import drawable, for_notebook, to_dot
from fuser.errors import ScheduleError
from fuser.idmodel import rules
from fuser.idmodel.export import groups_to_networkx
from fuser.ir import IterDomain, TensorView, Transform

if TYPE_CHECKING:
    import networkx as nx


class ValGroup:
    """IDs that range over the same space. It stands for them until the next union."""

    __slots__ = ("_definitions", "_uses", "members")

    def __init__(self, first: IterDomain) -> None:
        self.members = [first]
        # A transform that signs just as a listed one does is left out of these lists.
        self._definitions: list[Transform] = []
        self._uses: list[Transform] = []

    def __repr__(self) -> str:
        more = f" and {len(self.members) - 3} more" if len(self.members) > 3 else ""
        return f"<{', '.join(map(repr, self.members[:3]))}{more}>"


class ExprGroup:
    """Alike transforms between the same groups."""

    __slots__ = ("members",)

    def __init__(self, first: Transform) -> None:
        self.members = [first]

    def __repr__(self) -> str:
        return f"<{self.members[0]}>"


class ValGraph:
    """With `closure=False`, IDs are mapped only on request, and transforms once all theirs are."""

    __slots__ = (
        "_closure", "_domains", "_expr_groups", "_groups", "_signed", "_unsigned", "_widenable",
    )  # fmt: skip

    def __init__(self, closure: bool = True) -> None:
        self._closure = closure
        self._groups: dict[IterDomain, ValGroup] = {}
        self._expr_groups: dict[Transform, ExprGroup] = {}
        self._signed: dict[Hashable, Transform] = {}  # the first transform with each signature
        self._unsigned: list[Transform] = []
        self._widenable: set[IterDomain] = set()  # the IDs with a broadcast in their ancestry
        self._domains: dict[ValGroup, set[int]] = {}  # which `keep_apart` domains a group meets

    def __contains__(self, x: IterDomain) -> bool:
        return x in self._groups

    def group(self, x: IterDomain) -> ValGroup:
        try:
            return self._groups[x]
        except KeyError:
            raise _absent(x) from None

    def expr_group(self, transform: Transform) -> ExprGroup:
        try:
            return self._expr_groups[transform]
        except KeyError:
            raise _absent(transform) from None

    def mapped(self, a: IterDomain, b: IterDomain) -> bool:
        group = self._groups.get(a)
        return group is not None and group is self._groups.get(b)

    def is_widenable(self, x: IterDomain) -> bool:
        return x in self._widenable

    @property
    def groups(self) -> list[ValGroup]:
        return list(dict.fromkeys(self._groups.values()))

    @property
    def expr_groups(self) -> list[ExprGroup]:
        return list(dict.fromkeys(self._expr_groups.values()))

    def inputs(self, expr: ExprGroup) -> tuple[ValGroup, ...]:
        return tuple([self._groups[x] for x in expr.members[0].inputs])

    def outputs(self, expr: ExprGroup) -> tuple[ValGroup, ...]:
        return tuple([self._groups[x] for x in expr.members[0].outputs])

    def definitions(self, group: ValGroup) -> list[ExprGroup]:
        return list({self._expr_groups[t]: None for t in group._definitions})

    def uses(self, group: ValGroup) -> list[ExprGroup]:
        return list({self._expr_groups[t]: None for t in group._uses})

    def add_id(self, x: IterDomain) -> ValGroup:
        """The group of `x`: a new one, if the graph did not hold it."""
        group = self._groups.get(x)
        if group is None:
            group = self._groups[x] = ValGroup(x)
        return group

    def add_transform(self, transform: Transform) -> None:
        """Add a transform with its IDs, after the transforms that define its inputs."""
        if transform in self._expr_groups:
            return
        groups, inputs = self._groups, []
        for x in transform.inputs:
            inputs.append(groups.get(x) or self.add_id(x))
            if x.is_broadcast or x in self._widenable:
                self._widenable.update((x, *transform.outputs))

        # Most transforms repeat one of another tensor. They can teach the rules nothing new.
        if not self._closure:
            twin = self._signed.get((transform.key, *inputs, *map(groups.get, transform.outputs)))
        elif twin := self._signed.get((transform.key, *inputs)):
            is_alike = not self._domains and rules.sign_alike(twin, transform, self._widenable)
            twin = twin if is_alike else None
        if twin:
            expr = self._expr_groups[transform] = self._expr_groups[twin]
            expr.members.append(transform)
            for known, new in zip(twin.outputs, transform.outputs) if self._closure else ():
                self._unite(known, new)
        else:
            self._expr_groups[transform] = ExprGroup(transform)
            for group in inputs:
                group._uses.append(transform)
            for x in transform.outputs:
                self.add_id(x)._definitions.append(transform)
            self._unsigned.append(transform)
        if self._unsigned:
            self._close()

    def map(self, a: IterDomain, b: IterDomain) -> None:
        """Put two IDs, new or not, in one group, with all that follows by the rules."""
        self._unite(a, b)
        if self._unsigned:
            self._close()

    def keep_apart(self, domains: Iterable[Sequence[IterDomain]]) -> None:
        """From now on, refuse any union that joins two IDs of one of `domains`."""
        self._domains = {}
        for number, domain in enumerate(domains):
            for x in domain:
                self._domains.setdefault(self.add_id(x), set()).add(number)

    def dump_dot(self, path: str | os.PathLike[str]) -> None:
        """Write the graph as Graphviz text."""
        Path(path).write_text(to_dot(self.to_networkx()), encoding="utf-8")

    def to_networkx(
        self, name: str = "ID graph", tvs: Sequence[TensorView] = ()
    ) -> nx.MultiDiGraph[str]:
        """In the form that `groups_to_networkx` describes."""
        ids, transforms = [x.members for x in self.groups], [x.members for x in self.expr_groups]
        return groups_to_networkx(ids, transforms, name, tvs)

    def __repr__(self) -> str:
        return "\n".join(map(repr, [*self.groups, *self.expr_groups]))

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        return for_notebook(repr(self), lambda: [drawable(self.to_networkx())])

    def _unite(self, a: IterDomain, b: IterDomain) -> bool:
        """Join two groups without applying the rules. False if that is refused."""
        groups = self._groups
        large, small = groups.get(a) or self.add_id(a), groups.get(b)
        if small is None:
            large.members.append(b)
            groups[b] = large
            return True
        if large is small:
            return True
        if len(large.members) < len(small.members):
            large, small = small, large
        if small in self._domains:
            met = self._domains.setdefault(large, set())
            if not met.isdisjoint(self._domains[small]):
                return False
            met |= self._domains.pop(small)
        for x in small.members:
            groups[x] = large
        large.members += small.members
        large._definitions += small._definitions
        large._uses += small._uses
        self._unsigned += small._definitions + small._uses
        return True

    def _close(self) -> None:
        groups, signed = self._groups, self._signed
        while self._unsigned:
            transform = self._unsigned.pop()
            inputs = [groups[x] for x in transform.inputs]
            outputs = [groups[x] for x in transform.outputs]
            if self._closure:
                signatures = rules.signatures(transform, inputs, outputs, self._widenable)
            else:
                signatures = [(transform.key, *inputs, *outputs)]
            for signature in signatures:
                other = signed.setdefault(signature, transform)
                if other is not transform:
                    self._relate(other, transform)

    def _relate(self, a: Transform, b: Transform) -> None:
        """Map the IDs of two transforms that state one relation, and them too if alike."""
        large, small = self._expr_groups[a], self._expr_groups[b]
        if large is small:
            return
        united = [self._unite(x, y) for x, y in zip(rules.roles(a), rules.roles(b))]
        if a.key != b.key or not all(united):
            return
        if len(large.members) < len(small.members):
            large, small = small, large
        for transform in small.members:
            self._expr_groups[transform] = large
        large.members += small.members


def _absent(item: IterDomain | Transform) -> ScheduleError:
    return ScheduleError(
        f"{item} is not in this ID graph, which knows only the IR that it was built from: "
        "build a new one after scheduling"
    )
