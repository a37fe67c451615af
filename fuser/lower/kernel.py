"""The kernel IR: loops and branches around `symbolic` nodes.

A statement is a `For`, an `If` or a node. Until the linearizer has run, the only node
statements are effects (STORE, PREFETCH) and VERSION markers, and their operands form a DAG
with no place of its own. Afterwards every computed node is a statement too, ahead of its uses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fuser.ir import ParallelType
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
    """A branch on one Bool. A load inside may be safe only because of it."""

    condition: Node
    body: Block
    otherwise: Block = ()


Stmt = Node | For | If
Block = tuple[Stmt, ...]


@dataclass(frozen=True)
class Buffer:
    """An array that a kernel reads or writes."""

    node: Node  # its BUFFER node, which has the name and the element type
    size: Node  # distinct elements; constant for a local array
    alignment: int  # a divisor of the first element's address, in bytes
    written: bool


@dataclass(frozen=True)
class Kernel:
    """One launch. On a CPU, only `grid[0]` exceeds 1, and a block is a unit of work for a core.

    The parameters are the addresses of `buffers`, then the values of `scalars`.
    """

    name: str
    buffers: tuple[Buffer, ...]
    scalars: tuple[Node, ...]  # VAR nodes
    body: Block
    arrays: tuple[Buffer, ...] = ()  # private to each thread
    grid: tuple[Node, Node, Node] = (ONE, ONE, ONE)
    block: tuple[int, int, int] = (1, 1, 1)
    index_bits: int = 64  # the width of Index values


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
        case If(condition, inner, otherwise):
            return If(condition, function(inner), function(otherwise))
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
                return (If(condition, inner, otherwise),)
            case _:
                new = function(stmt)
                return () if new is NOTHING else (new,)

    return tuple(new for stmt in body for new in visit(stmt))
