"""The kernel IR: loops and branches around `symbolic` nodes.

A statement is a `For`, an `If` or a node. Until the linearizer has run, the only node
statements are effects (STORE, PREFETCH) and VERSION markers, and their operands form a DAG
with no place of its own. Afterwards every computed node is a statement too, ahead of its uses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum

from fuser.ir import BLOCK, ParallelType
from fuser.symbolic import FALSE, NOTHING, ONE, TRUE, DataType, Node, buffer

# One element, zero before a call, to which any thread that meets a bad gather index writes 1.
BAD_INDEX = buffer("bad_index", DataType.Int32)


@dataclass(frozen=True)
class For:
    """Run `body` for each value of `index`, a LOOP node. Back ends see only serial loops.

    The linearizer lists in `reductions` the REDUCE nodes that this loop computes: each starts
    before it, takes in its term at the end of every trip, and is defined after it.
    """

    index: Node
    body: Block
    parallel: ParallelType = ParallelType.serial
    reductions: tuple[Node, ...] = ()

    @property
    def extent(self) -> Node:
        return self.index.operands[0]


@dataclass(frozen=True)
class If:
    """A branch on one Bool. A load inside may be safe only because of it.

    If `protects` names the enclosing loop, that is so only for loads that depend on its index.
    """

    condition: Node
    body: Block
    otherwise: Block = ()
    protects: Node | None = None


class Hint(IntEnum):
    """The argument of a PREFETCH."""

    read = 0
    write = 1
    read_later = 2  # so far ahead that it would only crowd the nearest cache


Stmt = Node | For | If
Block = tuple[Stmt, ...]


@dataclass(frozen=True)
class Buffer:
    """An array that a kernel reads or writes."""

    node: Node  # its BUFFER node, which has the name and the element type
    size: Node  # distinct elements; constant for a local array
    alignment: int  # a divisor of the first element's address, in bytes
    written: bool
    shared: bool = False  # an array of the whole block; each of its VERSIONs is a barrier


@dataclass(frozen=True)
class Kernel:
    """One launch. On a CPU, only `grid[0]` exceeds 1, and a block is a unit of work for a core.

    The parameters are the addresses of `buffers`, then the values of `scalars`.
    """

    name: str
    buffers: tuple[Buffer, ...]
    scalars: tuple[Node, ...]  # VAR nodes
    body: Block
    arrays: tuple[Buffer, ...] = ()  # each thread's own, unless shared
    grid: tuple[Node, Node, Node] = (ONE, ONE, ONE)
    block: tuple[int, int, int] = (1, 1, 1)
    index_bits: int = 64  # the width of Index values
    folded: Mapping[Node, ParallelType] = field(default_factory=dict)  # the loops of REDUCEs

    @property
    def is_cooperative(self) -> bool:
        """Whether threads wait for each other, and so may not branch apart."""
        return any(x.shared for x in self.arrays) or any(x in BLOCK for x in self.folded.values())


def roots(body: Block) -> Iterator[Node]:
    """The nodes that the statements of `body` hold directly, at any depth."""
    for stmt in body:
        match stmt:
            case For(index, inner):
                yield index
                yield from roots(inner)
            case If(condition, inner, otherwise):
                yield condition
                yield from roots(inner + otherwise)
            case _:
                yield stmt


def loops_in(body: Block) -> Iterator[For]:
    for stmt in body:
        match stmt:
            case For(_, inner):
                yield stmt
                yield from loops_in(inner)
            case If(_, inner, otherwise):
                yield from loops_in(inner + otherwise)


def map_bodies(stmt: Stmt, function: Callable[[Block], Block]) -> Stmt:
    """`stmt` with `function` applied to each block directly inside it."""
    match stmt:
        case For(_, inner):
            return replace(stmt, body=function(inner))
        case If(_, inner, otherwise):
            return replace(stmt, body=function(inner), otherwise=function(otherwise))
    return stmt


def map_nodes(body: Block, function: Callable[[Node], Node]) -> Block:
    """Apply `function` to all `roots`, and drop the statements that are left with no effect."""

    def visit(stmt: Stmt) -> Block:
        match stmt:
            case For(index, inner):
                inner = map_nodes(inner, function)
                return (replace(stmt, index=function(index), body=inner),) if inner else ()
            case If(condition, inner, otherwise):
                condition = function(condition)
                inner = () if condition is FALSE else map_nodes(inner, function)
                otherwise = () if condition is TRUE else map_nodes(otherwise, function)
                if condition.is_const or not (inner or otherwise):
                    return inner + otherwise
                protects = None if stmt.protects is None else function(stmt.protects)
                return (If(condition, inner, otherwise, protects),)
            case _:
                new = function(stmt)
                return () if new is NOTHING else (new,)

    return tuple(new for stmt in body for new in visit(stmt))
