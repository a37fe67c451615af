"""ID graphs as networkx graphs, for drawing or for a reader's own analysis.

Nodes are named by strings. Each has a `kind`, a short `label`, and `details`: more lines of plain
text. networkx is imported on use, as it is slow to load and a plain compile needs none of this.
"""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from fuser.idmodel.graph import ValGraph, ValGroup
from fuser.ir import IterDomain, ParallelType, Resize, TensorView
from fuser.ir.export import axis_label

if TYPE_CHECKING:
    import networkx as nx

_LINE = 30  # characters


def graph_to_networkx(
    graph: ValGraph,
    name: str = "ID graph",
    tvs: Sequence[TensorView] = (),
    promotions: Mapping[ValGroup, IterDomain] | None = None,
) -> nx.MultiDiGraph[str]:
    """Nodes of kind "group" and "transform", with `members`; those on a cycle name it in `cycle`.

    A group also has `tensors`, the names of its owners in `tvs`, and a loop has its `promotion`.
    If that is wider than some of the loop's IDs, they are listed as `promoted`.
    """
    import networkx as nx

    result: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=name)
    owners = {x: tv.name for tv in tvs for x in tv.ids}
    loop_ids = {x for tv in tvs for x in tv.loop}
    names = {group: f"g{number}" for number, group in enumerate(graph.groups)}
    for group, node in names.items():
        tensors = list(dict.fromkeys(owners[x] for x in group.members if x in owners))
        listed = tensors or [f"{x.kind.value}{x.serial}" for x in group.members]
        result.add_node(
            node,
            kind="group",
            label=" ~ ".join(dict.fromkeys(axis_label(x, True) for x in group.members)),
            details=_wrap(_abbreviate(listed)),
            members=list(group.members),
            tensors=tensors,
        )
        if promotions and group in promotions:
            data, promotion = result.nodes[node], promotions[group]
            data["promotion"] = promotion
            if narrow := [x for x in group.members if x in loop_ids and is_promoted(x, promotion)]:
                data["promoted"] = narrow
                extents = dict.fromkeys(axis_label(x, brackets=True) for x in narrow)
                data["details"].insert(0, f"promoted from {', '.join(extents)}")
            data["details"].insert(0, _loop_heading(group, promotion))

    for number, expr in enumerate(graph.expr_groups):
        node, label = f"t{number}", expr.members[0].label
        result.add_node(node, kind="transform", label=label, details=[], members=list(expr.members))
        for group, role in _with_roles(graph.inputs(expr)):
            result.add_edge(names[group], node, label=role)
        for group, role in _with_roles(graph.outputs(expr)):
            result.add_edge(node, names[group], label=role)
    _mark_cycles(result)
    return result


def fold_private_groups(graph: nx.MultiDiGraph[str], exact: ValGraph) -> nx.MultiDiGraph[str]:
    """Draw as one the groups that differ only in which single tensor has them.

    Each tensor has its own inner loops, which would make a LOOP graph as wide as its kernel is
    long. A node that stands for several groups has their number as `copies`.
    """
    result = type(graph)(name=graph.name)
    firsts: dict[Hashable, str] = {}
    into: dict[str, str] = {}
    for node, data in graph.nodes.items():  # groups come before transforms
        if data["kind"] == "transform":
            sides = (tuple(map(into.get, side[node])) for side in (graph.pred, graph.succ))
            key: Hashable = data["label"], *sides
        elif len(data["tensors"]) == 1 and "cycle" not in data:
            first = data["members"][0]
            key = None if first.is_broadcast else exact.group(first), *data["details"][:-1]
        else:
            key = node
        into[node] = firsts.setdefault(key, node)
        if into[node] == node:
            result.add_node(node, **data)
        else:
            kept = result.nodes[into[node]]
            kept["members"] = kept["members"] + data["members"]
            if data["kind"] == "group":
                kept["tensors"] = kept["tensors"] + data["tensors"]
                kept["copies"] = kept.get("copies", 1) + 1
    for data in result.nodes.values():
        if "copies" in data:
            owners = f"{data['copies']} groups: {_abbreviate(dict.fromkeys(data['tensors']))}"
            data["details"] = [*data["details"][:-1], *_wrap(owners)]
    for source, target, data in graph.edges(data=True):
        transform = source if graph.nodes[source]["kind"] == "transform" else target
        if into[transform] == transform:
            result.add_edge(into[source], into[target], **data)
    return result


def is_promoted(x: IterDomain, promotion: IterDomain) -> bool:
    """Whether the loop of `x` runs over another range than its own."""
    return x.extent is not promotion.extent


def _mark_cycles(result: nx.MultiDiGraph[str]) -> None:
    import networkx as nx

    # In ALMOSTEXACT a merge with a unit axis leads straight back to its input: no news to anyone.
    proper = result.copy()
    for node, data in result.nodes(data=True):
        if data["kind"] == "transform" and any(result.has_edge(out, node) for out in result[node]):
            proper.remove_node(node)
    components = nx.strongly_connected_components(proper)
    component_of = {node: frozenset(c) for c in components if len(c) > 1 for node in c}
    in_order = dict.fromkeys(component_of[node] for node in result if node in component_of)
    for number, nodes in enumerate(in_order, 1):
        resizes = any(isinstance(result.nodes[node]["members"][0], Resize) for node in nodes)
        name = "resize cycle" if resizes else "reshape cycle"
        for node in nodes:
            result.nodes[node]["cycle"] = f"{name} {number}" if len(in_order) > 1 else name


def _with_roles(groups: tuple[ValGroup, ...]) -> Iterable[tuple[ValGroup, str]]:
    return zip(groups, ("outer", "inner") if len(groups) == 2 else ("",))


def _loop_heading(group: ValGroup, promotion: IterDomain) -> str:
    types = dict.fromkeys(x.parallel for x in group.members)
    parallel = "".join(f" {p.value}" for p in types if p is not ParallelType.serial)
    return f"loop over {axis_label(promotion, brackets=True)}{parallel}"


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _LINE, break_long_words=False, break_on_hyphens=False)


def _abbreviate(names: Iterable[str]) -> str:
    """`T1 T2 T3 T5` as `T1-3 T5`, and the copies `T1_0 T2_0` as `T(1-2)_0`."""
    words = []
    families: dict[tuple[str, str], list[int]] = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"([^0-9]*)(0|[1-9][0-9]*)(.*)", name):
            families[match[1], match[3]].append(int(match[2]))
        else:
            words.append(name)
    for (stem, suffix), numbers in sorted(families.items()):
        for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0]):
            first, *rest = (number for _, number in run)
            span = f"{first}-{rest[-1]}" if rest else str(first)
            words.append(f"{stem}({span}){suffix}" if rest and suffix else f"{stem}{span}{suffix}")
    return " ".join(words)
