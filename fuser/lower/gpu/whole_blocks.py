"""Whole blocks: those that lie inside their tensors get a body of their own, without the guards.

Threads that wait for each other cannot branch apart, so `opt.unswitch` leaves them their guards.
Here the test is one that holds for all threads of a block, which therefore stay together.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from fuser.ir import BLOCK, TILE, ParallelType
from fuser.lower.kernel import Block, If, Kernel, gate_of, loops_in, map_nodes, reads_memory, roots
from fuser.lower.opt.unswitch import MANY_GATES, for_all
from fuser.symbolic import FALSE, TRUE, Node, Op, Substitution, conjunction, conjuncts

_THREADS = {x.value for x in BLOCK}
_LANES = ParallelType.vectorize


def is_thread_index(x: Node) -> bool:
    return x.op is Op.HARDWARE and x.arg in _THREADS


def assuming(body: Block, guards: Iterable[Node]) -> tuple[Node, Block]:
    """A test that a block shares, and `body` without those of `guards` which that test implies."""
    tile = {x.index for x in loops_in(body) if x.parallel in TILE}
    tests = {x: for_all(x, tile | set(filter(is_thread_index, x.free))) for x in guards}
    facts = [x for x, test in tests.items() if test is not FALSE and _is_of_a_block(test)]
    assumed = map_nodes(body, Substitution(dict.fromkeys(facts, TRUE))) if facts else body
    return conjunction(tests[x] for x in facts), assumed


def _is_of_a_block(test: Node) -> bool:
    return all(x.op in (Op.HARDWARE, Op.VAR) for x in test.free) and not reads_memory(test)


def store_guards(body: Block) -> list[Node]:
    gates = (gate_of(x) for x in roots(body) if x.op is Op.STORE)
    return list(dict.fromkeys(guard for gate in gates for guard in conjuncts(gate)))


def unswitch_blocks(kernel: Kernel) -> Kernel:
    """For a transpose or a scan, if its guards are many, or cut through vectors."""
    if (kernel.folded and not kernel.has_scans) or not kernel.is_cooperative:
        return kernel
    body, guards = kernel.body, store_guards(kernel.body)
    tile = (x for x in loops_in(body) if x.parallel in TILE and x.extent.is_const)
    many = 2 if kernel.has_scans else MANY_GATES  # a scan's unrolled rows join into vectors
    dear = {x.index for x in tile if x.parallel is _LANES or x.extent.arg >= many}
    if all(dear.isdisjoint(x.free) for x in guards):
        return kernel
    test, whole = assuming(body, guards)
    return kernel if test.is_const else replace(kernel, body=(If(test, whole, body),))
