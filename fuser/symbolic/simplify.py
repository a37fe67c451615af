"""Fold constant index arithmetic."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fuser.symbolic.node import Node, const, walk


def substitute(root: Node, values: Mapping[Node, Node]) -> Node:
    """Replace all of `values` at once, and simplify."""
    done: dict[Node, Node] = {}
    for old in walk([root]):
        new = values[old] if old in values else old.with_operands(done[x] for x in old.operands)
        if new.op.reference and all(x.is_const for x in new.operands):
            new = const(new.op.reference(*(np.array(x.arg) for x in new.operands)), new.dtype)
        done[old] = new
    return done[root]


def simplify(root: Node) -> Node:
    return substitute(root, {})
