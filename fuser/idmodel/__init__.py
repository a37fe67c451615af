"""ID graphs: which IterDomains are equivalent, in four senses, and how to walk between them.

The design is nvFuser's IdModel. Read `graph` and `rules`, then `build` and `model`.

    loops     edge, promotion, coverage
    walks     traversal, visitor
    pictures  export, export_loops
"""

from fuser.idmodel.build import IdMappingMode, Pair, build_graph, edge_graph
from fuser.idmodel.edge import Edge
from fuser.idmodel.graph import ExprGroup, ValGraph, ValGroup
from fuser.idmodel.model import IdModel, PromotionError
from fuser.idmodel.promotion import Conflict
from fuser.idmodel.traversal import Dependence, Direction, Path, Step, bfs
from fuser.idmodel.visitor import ValGraphStmtSort, ValGraphVisitor, is_cyclic
from fuser.ir.fusion import fusion_to_dot, fusion_to_networkx

__all__ = [
    "Conflict",
    "Dependence",
    "Direction",
    "Edge",
    "ExprGroup",
    "IdMappingMode",
    "IdModel",
    "Pair",
    "Path",
    "PromotionError",
    "Step",
    "ValGraph",
    "ValGraphStmtSort",
    "ValGraphVisitor",
    "ValGroup",
    "bfs",
    "build_graph",
    "edge_graph",
    "fusion_to_dot",
    "fusion_to_networkx",
    "is_cyclic",
]
