"""ID graphs and fusions as networkx graphs, for drawing or for a reader's own analysis.

Nodes are named by strings. Each has a `kind`, a short `label`, and `details`: more lines of plain
text. networkx is imported on use, as it is slow to load and a plain compile needs none of this.
"""

from __future__ import annotations

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from fuser.idmodel.graph import ValGraph, ValGroup
from fuser.ir import Fusion, IterDomain, IterType, ParallelType, Resize, TensorView

if TYPE_CHECKING:
    import networkx as nx

_LINE = 30  # characters


def graph_to_networkx(
    graph: ValGraph,
    name: str = "ID graph",
    tvs: Iterable[TensorView] = (),
    promotions: Mapping[ValGroup, IterDomain] | None = None,
) -> nx.MultiDiGraph[str]:
    """Nodes of kind "group" and "transform", with `members`; those on a cycle name it in `cycle`.

    A group also has `tensors`, the names of its owners in `tvs`, and a loop has its `promotion`.
    """
    import networkx as nx

    result: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=name)
    owners = {x: tv.name for tv in tvs for x in tv.ids}
    names = {group: f"g{number}" for number, group in enumerate(graph.groups)}
    for group, node in names.items():
        tensors = list(dict.fromkeys(owners[x] for x in group.members if x in owners))
        listed = tensors or [f"{x.kind.value}{x.serial}" for x in group.members]
        result.add_node(
            node,
            kind="group",
            label=" ~ ".join(dict.fromkeys(_axis(x, brackets=True) for x in group.members)),
            details=textwrap.wrap(_abbreviate(listed), _LINE, break_on_hyphens=False),
            members=list(group.members),
            tensors=tensors,
        )
        if promotions and group in promotions:
            result.nodes[node]["promotion"] = promotions[group]
            result.nodes[node]["details"].insert(0, _loop_heading(group, promotions[group]))

    for number, expr in enumerate(graph.expr_groups):
        node, label = f"t{number}", expr.members[0].label
        result.add_node(node, kind="transform", label=label, details=[], members=list(expr.members))
        for group, role in _with_roles(graph.inputs(expr)):
            result.add_edge(names[group], node, label=role)
        for group, role in _with_roles(graph.outputs(expr)):
            result.add_edge(node, names[group], label=role)
    _mark_cycles(result)
    return result


def fusion_to_networkx(fusion: Fusion) -> nx.MultiDiGraph[str]:
    """A node for each tensor, of kind "input", "tensor" or "output", and an edge for each use."""
    import networkx as nx

    result: nx.MultiDiGraph[str] = nx.MultiDiGraph(name="fusion")
    names = {tv: f"n{number}" for number, tv in enumerate(fusion.tvs)}
    for tv, node in names.items():
        expr = tv.definition
        details = [f"{tv.dtype.name} [{', '.join(map(_axis, tv.logical))}]"]
        details += [transform.label for transform in tv.root_to_logical]
        if tv.loop != tv.logical or tv.position:
            inlined = f" at {tv.position}" if tv.position else ""
            details.append(f"loop [{', '.join(map(_axis, tv.loop))}]{inlined}")
        kind = "input" if expr is None else "output" if tv in fusion.outputs else "tensor"
        label = f"{tv.name} = {expr.name}" if expr else tv.name
        result.add_node(node, kind=kind, label=label, details=details, members=[tv])
        for operand in expr.operands if expr else ():
            if isinstance(operand, TensorView):
                result.add_edge(names[operand], node, label="")
    return result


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


def _axis(x: IterDomain, brackets: bool = False) -> str:
    if x.is_broadcast:
        return "b" if x.expanded is None else f"b({x.expanded})"
    kind = "" if x.kind is IterType.iteration else x.kind.value
    return f"{kind}{{{x.extent}}}" if brackets else f"{kind}{x.extent}"


def _loop_heading(group: ValGroup, promotion: IterDomain) -> str:
    types = dict.fromkeys(x.parallel for x in group.members)
    parallel = "".join(f" {p.value}" for p in types if p is not ParallelType.serial)
    return f"loop over {_axis(promotion, brackets=True)}{parallel}"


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
