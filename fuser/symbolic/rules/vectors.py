"""Moving lanes about, and keeping scalar what is the same in every lane."""

from __future__ import annotations

from fuser.symbolic.node import Node, lane, node, pack, splat, where
from fuser.symbolic.pattern import Pattern
from fuser.symbolic.rewrite import RuleSet, rule
from fuser.symbolic.table import POINTWISE, Op

_SPLAT = Op.SPLAT


def _source(vector: Node, which: int) -> tuple[Node, int]:
    """The node that computes one lane of `vector`, and the lane that it has there."""
    while True:
        if vector.op is Op.SHUFFLE:
            which, parts = vector.arg[which], iter(vector.operands)
            while which >= (vector := next(parts)).lanes:
                which -= vector.lanes
        elif vector.op in (Op.PACK, Op.SPLAT):
            return vector.operands[which if vector.op is Op.PACK else 0], 0
        else:
            return vector, which


def _read(vector: Node, which: int) -> Node:
    return vector if vector.lanes == 1 else lane(vector, which)


@rule(Pattern(Op.LANE, name="root"))
def read_lane(root: Node) -> Node:
    return _read(*_source(root.operands[0], root.arg))


@rule(Pattern(Op.PACK, operands=Pattern(name="x"), name="root"))
def pack_equal_values(root: Node, x: Node) -> Node:
    return splat(x, root.lanes)


@rule(Pattern(Op.PACK, operands=Pattern(Op.LANE, operands=(Pattern(name="vector"),)), name="root"))
def pack_all_lanes(root: Node, vector: Node) -> Node | None:
    return vector if [x.arg for x in root.operands] == list(range(vector.lanes)) else None


@rule(Pattern(Op.SHUFFLE, name="root"))
def undo_shuffle(root: Node) -> Node | None:
    """Shuffles are not merged in general: lowering chose them for the target."""
    sources = [_source(root, which) for which in range(root.lanes)]
    vector = sources[0][0]
    if sources == [(vector, which) for which in range(vector.lanes)]:
        return vector
    if root.lanes == 1:
        return _read(*sources[0])
    if all(x.op in (Op.PACK, Op.SPLAT) for x in root.operands):
        return pack(*(x for x, _ in sources))
    return None


@rule(Pattern(POINTWISE, name="root", test=lambda x: x.operands[-1].op is _SPLAT))
def compute_once_for_all_lanes(root: Node) -> Node | None:
    if any(x.lanes > 1 and x.op is not _SPLAT for x in root.operands):
        return None
    scalars = tuple(x.operands[0] if x.op is _SPLAT else x for x in root.operands)
    return splat(node(root.op, root.dtype, scalars), root.lanes)


@rule(
    Pattern(Op.SPLAT, operands=(Pattern(name="test"),)).where(Pattern(name="a"), Pattern(name="b"))
)
def select_whole_vectors(test: Node, a: Node, b: Node) -> Node:
    return where(test, a, b)


RULES = RuleSet(
    [
        read_lane,
        pack_equal_values,
        pack_all_lanes,
        undo_shuffle,
        compute_once_for_all_lanes,
        select_whole_vectors,
    ]
)
