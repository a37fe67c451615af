"""Compute once what the graph computes twice, such as the mask that each layer converts."""

from __future__ import annotations

from torch import fx

from fuser.pytorch import nodes


def merge_repeats(graph: fx.Graph) -> None:
    """A tensor that is returned or overwritten keeps memory of its own, as in eager PyTorch."""
    changed = {nodes.owner(x) for node in graph.nodes for x in nodes.written(node)}
    returned = set(map(nodes.owner, graph.output_node().all_input_nodes))
    seen: dict[tuple[object, str], fx.Node] = {}
    for node in graph.nodes:
        if nodes.written(node):
            seen.clear()
        elif _is_function(node) and node not in changed:
            # By their text, 1, 1.0 and True differ, as do 0.0 and -0.0.
            first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node and node not in returned:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _is_function(node: fx.Node) -> bool:
    """Whether equal arguments give equal results, all of them traced with known sizes."""
    if getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return False
    if nodes.is_random(node) or node.meta.get("unbacked_bindings"):
        return False
    return nodes.is_strided(nodes.value(node)) and "empty" not in nodes.name_of(node)
