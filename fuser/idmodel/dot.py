"""Graphviz text for the graphs of `export.py`. Render it with `dot -Tpng`.

Red is kept for cycles, so that they are the first thing a reader sees.
"""

from __future__ import annotations

import html
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fuser.idmodel.export import fusion_to_networkx
from fuser.ir import Fusion

if TYPE_CHECKING:
    import networkx as nx

_RED = "#c62828"
_BOX = {"shape": "box", "style": "rounded,filled"}
_STYLES: dict[str, dict[str, Any]] = {
    "group": {**_BOX, "fillcolor": "#e3eefb"},
    "transform": {"shape": "ellipse", "style": "filled", "fillcolor": "white", "margin": 0.03},
    "input": {**_BOX, "fillcolor": "#d5efd6"},
    "tensor": {**_BOX, "fillcolor": "#f4f4f4"},
    "output": {**_BOX, "fillcolor": "#ffe9b3"},
}
_LOOP: dict[str, Any] = {"fillcolor": "#ffe9b3", "peripheries": 2}
_CYCLE: dict[str, Any] = {"color": _RED, "fontcolor": _RED, "bgcolor": "#fdeceb", "labeljust": "l"}
_ON_CYCLE: dict[str, Any] = {"color": _RED, "penwidth": 2.5}


def fusion_to_dot(fusion: Fusion) -> str:
    return to_dot(fusion_to_networkx(fusion))


def to_dot(graph: nx.MultiDiGraph[str]) -> str:
    import pydot  # slow to import

    dot = pydot.Dot("G", graph_type="digraph", label=html_label(graph.name), labelloc="t")
    dot.set_graph_defaults(fontname="Helvetica", ranksep=0.3, nodesep=0.25)
    dot.set_node_defaults(fontname="Helvetica", color="#78828c", height=0.3)
    dot.set_edge_defaults(fontname="Helvetica", fontsize=9, color="#78828c", fontcolor="#555555")

    boxes: dict[str, pydot.Subgraph] = {}
    for name, data in graph.nodes(data=True):
        node = pydot.Node(name, label=html_label(data["label"], *data["details"]), **_style(data))
        cycle = data.get("cycle")
        if cycle and cycle not in boxes:
            boxes[cycle] = pydot.Subgraph(
                f"cluster_{len(boxes)}", label=html_label(cycle), **_CYCLE
            )
            dot.add_subgraph(boxes[cycle])
        (boxes[cycle] if cycle else dot).add_node(node)

    for source, target, data in graph.edges(data=True):
        cycle = graph.nodes[source].get("cycle")
        style = dict(_ON_CYCLE) if cycle and cycle == graph.nodes[target].get("cycle") else {}
        if data["label"]:
            style["label"] = data["label"]
        dot.add_edge(pydot.Edge(source, target, **style))

    # Graphviz would put all unconnected nodes in one long row: stack them instead.
    alone = [name for name in graph if not graph.degree(name)]
    columns = max(1, math.isqrt(len(alone) // 2))
    for above, below in zip(alone, alone[columns:]):
        dot.add_edge(pydot.Edge(above, below, style="invis"))
    return dot.to_string()


def _style(data: Mapping[str, Any]) -> dict[str, Any]:
    style = _STYLES[data["kind"]]
    if "promotion" in data:
        style = style | _LOOP
    return style | _ON_CYCLE if "cycle" in data else style


def html_label(heading: str, *details: str) -> str:
    """A label that Graphviz draws as these lines of text, whatever they contain."""
    lines = [f"<b>{_escape(heading)}</b>"]
    lines += [f'<font point-size="10">{_escape(line)}</font>' for line in details]
    return f"<{'<br/>'.join(lines)}>"


def _escape(text: str) -> str:
    """`text` as it must be written to be drawn literally. Graphviz refuses an empty element."""
    printable = "".join(c if c.isprintable() else " " for c in text)
    return html.escape(printable).replace("\\", "\\\\") or " "
