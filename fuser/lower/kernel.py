"""The kernel IR: loops and branches around `symbolic` nodes.

A statement is a `For`, an `If` or a node. Until the linearizer has run, the only node
statements are effects (STORE, PREFETCH) and VERSION markers, and their operands form a DAG
with no place of its own. Afterwards every computed node is a statement too, ahead of its uses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple, TypeVar

from fuser.ir import BLOCK, ParallelType
from fuser.scheduler.params import Params
from fuser.symbolic import (
    FALSE,
    NOTHING,
    ONE,
    TRUE,
    ZERO,
    DataType,
    Node,
    Op,
    Pattern,
    Rewriter,
    RuleSet,
    buffer,
    node,
    rule,
    simplify,
    walk,
)
from fuser.symbolic.combiners import members

FLAG = buffer("faults", DataType.UInt8)  # see `fuser.ir.faults`
_LEAVES = frozenset({Op.CONST, Op.VAR, Op.LOOP, Op.HARDWARE, Op.BUFFER, Op.CARRIED})
_T = TypeVar("_T")
# What stands for values that a loop or its operands hold, and so is never a statement.
HELD = frozenset({Op.REDUCE, Op.TUPLE, Op.MEMBER})


class Accumulator(NamedTuple):
    """A value that a loop carries from trip to trip. Those with one `name` are the same."""

    name: Node  # how the loop's body reads it, if it does
    result: Node  # and how it is read after the loop
    initial: Node
    term: Node
    op: Op | None  # by which it takes in the term; None if the term replaces it


@dataclass(frozen=True)
class For:
    """Run `body` for each value of `index`, a LOOP node. Back ends see only serial loops.

    The linearizer lists in `reductions` the REDUCE nodes that this loop computes: each starts
    before it, takes in its term at the end of every trip, and is defined after it.

    `stop` ends the loop early, where the remaining trips would have no effect. It is kept apart
    from the extent, which is part of the index, so that all else can reason about a plain loop.
    """

    index: Node
    body: Block
    parallel: ParallelType = ParallelType.serial
    reductions: tuple[Node, ...] = ()
    stop: Node | None = None  # at most the extent

    @property
    def extent(self) -> Node:
        return self.index.operands[0]

    @property
    def trips(self) -> Node:
        return self.extent if self.stop is None else self.stop

    @property
    def accumulators(self) -> list[Accumulator]:
        found: list[Accumulator] = []
        for x in self.reductions:
            names, op = ((x,), x.arg) if isinstance(x.arg, Op) else (carried_in(x), None)
            states = zip(names, members(x), members(x.operands[0]), members(x.operands[1]))
            found += (Accumulator(*each, op) for each in states)
        return found


@dataclass(frozen=True)
class If:
    """A branch on one Bool. A load inside may be safe only because of it.

    So nothing is hoisted out of it, unless `protects` is the index of the enclosing loop. Then it
    guards only what depends on that index, and the rest may leave it and the loop.
    """

    condition: Node
    body: Block
    otherwise: Block = ()
    protects: Node | None = None


@dataclass(frozen=True)
class Bypass:
    """The argument of a STORE that streams past the caches.

    It is a plain store if, within a page, its buffer starts up to `reach` bytes past one of those
    that `clear_of` names.
    """

    clear_of: tuple[str, ...] = ()
    reach: int = 512


FILL = "fill"  # the argument of a STORE of one constant, in far more lanes than a register has


class Hint(IntEnum):
    """The argument of a PREFETCH, or of a GPU's LOAD whose neighbours will soon be wanted."""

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
    has_cell_per_trip: bool = False  # an array does, even for trips that overhang the tensor
    is_tiled: bool = False  # a product's results or operand, whose overhang is never used
    atomic: Op | None = None  # by which each store combines its value with what is there
    start: int | None = None  # in bytes, of an array that shares a CPU's frame with others

    @property
    def nbytes(self) -> int:
        """Of an array."""
        return int(self.size.arg) * self.node.dtype.itemsize


def frame_bytes(arrays: Iterable[Buffer]) -> int:
    return max((x.start + x.nbytes for x in arrays if x.start is not None), default=0)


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
    resident: int = 0  # the blocks that a multiprocessor must have registers for; 0 leaves it open
    is_dependent: bool = False  # it may start early, and so first waits for the kernel before it
    folded: Mapping[Node, ParallelType] = field(default_factory=dict)  # the loops of REDUCEs
    has_states: bool = False  # whether any of them has several accumulators
    # The names of the loops over a reduction's last trips. Those may be none, but the whole loop
    # had some, so a reduction that they do not affect may be computed ahead of it all.
    tails: frozenset[str] = frozenset()
    has_scans: bool = False
    terms: Node = ZERO  # of all the contractions among them
    params: Params | None = field(default=None, repr=False)  # if it was scheduled automatically

    @property
    def has_products(self) -> bool:
        return self.terms is not ZERO

    @property
    def has_tiles(self) -> bool:
        """Whether, on a CPU, products keep their results in arrays."""
        return any(x.is_tiled for x in self.arrays)

    @property
    def is_cooperative(self) -> bool:
        """Whether threads wait for each other, and so may not branch apart."""
        return any(x.shared for x in self.arrays) or any(x in BLOCK for x in self.folded.values())


# Statements


def roots(body: Block) -> Iterator[Node]:
    """The nodes that the statements of `body` hold directly, at any depth."""
    for stmt in body:
        match stmt:
            case For(index, inner, stop=stop):
                yield from (index,) if stop is None else (index, stop)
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
                stop = None if stmt.stop is None else function(stmt.stop)
                new_loop = replace(stmt, index=function(index), body=inner, stop=stop)
                return (new_loop,) if inner else ()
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


# Nodes


def is_leaf(node: Node) -> bool:
    """Whether `node` can be used without being a statement first."""
    if node.op is Op.SPLAT or node.op is Op.PACK:
        return all(operand.op is Op.CONST for operand in node.operands)
    return node.op in _LEAVES


def inputs_of(node: Node) -> tuple[Node, ...]:
    """The operands that are read at run time; the others only bound a value or tell it apart."""
    if node.op is Op.WITHIN:
        return node.operands[1:]
    return () if node.op is Op.VERSION or node.op in _LEAVES else node.operands


def carried_in(reduction: Node) -> tuple[Node, ...]:
    """The state of a REDUCE whose combiner is spelled out, as a trip finds it."""
    _, term, index = reduction.operands
    numbered = zip(members(term), reduction.arg)
    return tuple(node(Op.CARRIED, x.dtype, (index,), number, x.lanes) for x, number in numbered)


def buffer_of(memory: Node) -> Node:
    """The BUFFER node behind a buffer or one of its versions."""
    while memory.op is Op.VERSION:
        memory = memory.operands[0]
    return memory


def buffers_behind(memory: Node) -> list[Node]:
    """Those that a pointer chooses among, or else the one."""
    found = []
    while memory.op is Op.POINTER:
        _, chosen, memory = memory.operands
        found.append(chosen)
    return [*found, buffer_of(memory)]


def gate_of(access: Node) -> Node:
    """The condition under which a LOAD or a STORE touches memory."""
    return access.operands[2 if access.op is Op.LOAD else 3]


def replacing(op: Op, function: Callable[[Node], Node | None]) -> Callable[[Node], Node]:
    """Replaces the nodes of `op` by what `function` gives, if anything, inner ones first."""
    rewriter = Rewriter(RuleSet([rule(Pattern(op, name="root"))(lambda root: function(root))]))
    return lambda root: simplify(rewriter(root))


def reads_memory(root: Node) -> bool:
    return any(x.op is Op.LOAD for x in walk([root]))


def postorder(roots: Iterable[_T], expand: Callable[[_T], Iterable[_T]]) -> list[_T]:
    """Everything reachable from `roots`, each expanded once and listed after its expansion."""
    done: list[_T] = []
    seen: set[_T] = set()
    path: list[_T] = []
    pending: list[Iterator[_T]] = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(expand(item)))
                break
        else:
            pending.pop()
            if path:
                done.append(path.pop())
    return done
