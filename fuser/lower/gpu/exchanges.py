"""Reductions that do not wait for each other share a barrier.

Threads wait at an EXCHANGE, and at a VERSION of a shared array. The printer gives one barrier to a
run of either, so this pass brings them together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from itertools import takewhile

from fuser.lower.kernel import Block, Kernel, Stmt, buffer_of, inputs_of, map_bodies, postorder
from fuser.symbolic import Node, Op

_Needs = dict[Node, list[Node]]  # for each statement, those that must stay ahead of it


def join_exchanges(kernel: Kernel) -> Kernel:
    """Move each wait of a linearized kernel up to the first one that it does not need."""
    shared = {x.node for x in kernel.arrays if x.shared}

    def is_straight(stmt: Stmt) -> bool:
        return isinstance(stmt, Node) and (stmt.op is not Op.VERSION or buffer_of(stmt) in shared)

    def joined(body: Block) -> Block:
        done: list[Stmt] = []
        while body:
            if run := [x for x in takewhile(is_straight, body) if isinstance(x, Node)]:
                done += _in_rounds(run, shared)
            else:
                done.append(map_bodies(body[0], joined))
            body = body[max(len(run), 1) :]
        return tuple(done)

    return replace(kernel, body=joined(kernel.body)) if kernel.is_cooperative else kernel


def _in_rounds(run: list[Node], shared: Container[Node]) -> list[Node]:
    """Only what the waits need moves up. So a load may pass a store to another buffer."""
    needs = _needs(run, shared)
    rounds: dict[Node, int] = {}  # how many waits, one after another, lead up to and include each
    groups: dict[int, list[Node]] = defaultdict(list)
    for x in run:
        rounds[x] = _waits(x) + max((rounds[y] for y in needs[x]), default=0)
        groups[rounds[x]] += [x] * _waits(x)
    place = {x: at for at, x in enumerate(run)}
    done: dict[Node, None] = {}

    def missing(x: Node) -> list[Node]:
        return [y for y in needs[x] if y not in done]

    for x in run:
        if _waits(x) and x not in done:  # so it is the first of its round, and all before are done
            ahead = postorder(groups[rounds[x]], missing)
            done.update(dict.fromkeys(sorted(ahead, key=lambda y: (_waits(y), place[y]))))
        done[x] = None
    return list(done)


def _waits(stmt: Node) -> bool:
    return stmt.op in (Op.EXCHANGE, Op.VERSION)


def _needs(run: list[Node], shared: Container[Node]) -> _Needs:
    """A store or a barrier follows all earlier accesses to its shared array."""
    needs: _Needs = {}
    accesses: dict[Node, list[Node]] = defaultdict(list)  # since the last of those
    for x in run:
        needs[x] = [y for y in inputs_of(x) if y in needs]
        if (
            x.op in (Op.LOAD, Op.STORE, Op.VERSION)
            and (array := buffer_of(x.operands[0])) in shared
        ):
            if x.op is not Op.LOAD:
                needs[x] += accesses.pop(array, [])
            accesses[array].append(x)
    return needs
