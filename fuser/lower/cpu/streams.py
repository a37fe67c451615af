"""Streams: how a loop of a linearized kernel moves through memory, and when that is worth help.

A *stream* is the dense accesses of one body that lie constant distances apart in one buffer, as
the unrolled vectors of a row do. The passes that prefetch and that bypass the caches both decide
stream by stream, and both leave alone what probably stays in cache.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from fuser.ir import Sizes
from fuser.lower.kernel import (
    Block,
    Hint,
    Kernel,
    Stmt,
    buffer_of,
    inputs_of,
    is_leaf,
    postorder,
    roots,
)
from fuser.symbolic import ONE, DataType, Node, Op, node, split_constant, split_terms, substitute
from fuser.target import CACHE_LINE, Target

AHEAD = 2048  # bytes that memory delivers to one stream in the time that it takes to answer
MOSTLY_KEPT = 1.25  # times L3: a cache that is only just too small still serves most accesses


def worth_prefetching(kernel: Kernel, target: Target) -> set[Node]:
    """The buffers that outgrow L2. One of symbolic size counts, as a needless hint costs little."""
    return {
        x.node
        for x in kernel.buffers
        if not x.size.is_const or x.size.arg * x.node.dtype.itemsize >= target.l2_bytes
    }


def worth_bypassing(kernel: Kernel, sizes: Sizes, target: Target) -> set[Node]:
    """The outputs that the caches would not keep anyway, if they would take an eighth of L3.

    Symbolic sizes go by their examples, as a needless bypass makes the next reader wait for memory.
    """
    nbytes = {x.node: sizes.estimate(x.size) * x.node.dtype.itemsize for x in kernel.buffers}
    if sum(nbytes.values()) <= MOSTLY_KEPT * target.l3_bytes:
        return set()
    read = {buffer_of(x.operands[0]) for x in roots(kernel.body) if x.op is Op.LOAD}
    outputs = {x.node for x in kernel.buffers if x.written} - read
    return {x for x in outputs if 8 * nbytes[x] >= target.l3_bytes}


@dataclass(frozen=True)
class Stream:
    memory: Node
    base: Node  # the offset of each access, less a constant
    accesses: list[Node] = field(default_factory=list)  # LOADs and STOREs, in the body's order

    @property
    def itemsize(self) -> int:
        return self.memory.dtype.itemsize

    @property
    def line(self) -> int:
        """The elements in a cache line."""
        return CACHE_LINE // self.itemsize

    @property
    def elements(self) -> int:
        """How many one run of the body accesses."""
        return sum(x.lanes for x in self.accesses)

    def step(self, index: Node) -> Node:
        """How many elements it moves in one trip of a loop, if it moves evenly."""
        return substitute(split_terms(self.base, index)[1], {index: ONE})

    def is_dense(self, index: Node) -> bool:
        """Whether each trip goes on where the last one stopped."""
        return bool(self.step(index).uniform_value == self.elements)


def streams_in(body: Block, buffers: Container[Node]) -> list[Stream]:
    """Those of `buffers` among the statements that `body` holds directly. A gather is in none."""
    streams: dict[tuple[Node, Node], Stream] = {}
    for x in body:
        if isinstance(x, Node) and x.op in (Op.LOAD, Op.STORE):
            memory, offset = x.operands[:2]
            if memory in buffers and offset.lanes == 1:
                key = memory, split_constant(offset)[0]
                streams.setdefault(key, Stream(*key)).accesses.append(x)
    return list(streams.values())


def reach(streams: Iterable[Stream], target: Target) -> int:
    """How many bytes ahead a body asks along its runs: all share a quarter of L1."""
    runs = sum(len({start_of(y) * x.itemsize // AHEAD for y in x.accesses}) for x in streams)
    return min(AHEAD, target.l1_bytes // 4 // max(1, runs))


def start_of(access: Node) -> int:
    """Where an access lies in its stream: the elements from the base to its first lane."""
    return split_constant(access.operands[1])[1]


def hints_for(
    stream: Stream, distance: Node | int, read: Hint
) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Each access with the statements to go before it: one hint for each line that it enters."""
    asked: set[int] = set()
    for access in stream.accesses:
        offset, kind = access.operands[1], Hint.write if access.op is Op.STORE else read
        statements: list[Node] = []
        for lane in range(0, access.lanes, stream.line):
            if (line := (start_of(access) + lane) // stream.line) not in asked:
                asked.add(line)
                here = offset + lane if lane else offset
                ahead = here + distance
                statements += (here, ahead) if lane else (ahead,)
                statements.append(node(Op.PREFETCH, DataType.Null, (stream.memory, ahead), kind))
        yield access, tuple(statements)


def with_hints(body: Block, hints: dict[Node, tuple[Node, ...]], known: set[Node]) -> Block:
    """Put hints and their offsets before their accesses, in place of those buffers' old hints.

    No offset is computed twice, so one that a hint needs early loses its later statement.
    """
    hinted = {access.operands[0] for access in hints}
    new: list[Stmt] = []
    known = set(known)
    for stmt in body:
        if isinstance(stmt, Node):
            if stmt in known or (stmt.op is Op.PREFETCH and stmt.operands[0] in hinted):
                continue
            if stmt in hints:
                needed = postorder(hints[stmt], lambda x: () if x in known else inputs_of(x))
                new += (x for x in needed if not is_leaf(x) and x not in known)
                known.update(needed)
            if stmt.dtype is DataType.Index:
                known.add(stmt)
        new.append(stmt)
    return tuple(new)
