"""Reductions that do not wait for each other share a barrier.

The printer gives one barrier to a run of EXCHANGE statements, so this pass brings them together.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.lower.kernel import Block, Kernel, Stmt, inputs_of, map_bodies, postorder
from fuser.symbolic import Node, Op


def join_exchanges(kernel: Kernel) -> Kernel:
    """Move each exchange of a linearized kernel up to the first one that it does not need."""
    return replace(kernel, body=_joined(kernel.body)) if kernel.is_cooperative else kernel


def _joined(body: Block) -> Block:
    done: list[Stmt] = []
    moved: set[Node] = set()
    for at, stmt in enumerate(body):
        if not isinstance(stmt, Node):
            done.append(map_bodies(stmt, _joined))
            moved.clear()
        elif stmt.op is Op.EXCHANGE and stmt not in moved:
            later = [x for x in _straight(body[at:]) if x not in moved]
            group = _independent(later)
            ahead = set(postorder(group, lambda x, own=set(later): own.intersection(inputs_of(x))))  # type: ignore[misc]
            done += [*(x for x in later if x in ahead and x not in group), *group]
            moved |= ahead
        elif stmt not in moved:
            done.append(stmt)
    return tuple(done)


def _straight(body: Block) -> list[Node]:
    """The statements before the first loop, branch or barrier. A load may pass a store upwards."""
    nodes = []
    for stmt in body:
        if not isinstance(stmt, Node) or stmt.op is Op.VERSION:
            break
        nodes.append(stmt)
    return nodes


def _independent(nodes: list[Node]) -> list[Node]:
    """The exchanges among `nodes` that need no other."""
    waiting: set[Node] = set()
    found = []
    for x in nodes:
        if not waiting.isdisjoint(inputs_of(x)):
            waiting.add(x)
        elif x.op is Op.EXCHANGE:
            waiting.add(x)
            found.append(x)
    return found
