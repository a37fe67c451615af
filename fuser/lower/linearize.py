"""Give every computed node a place: first its scope, then its position in that scope.

A node goes to the outermost scope that its operands allow, but nothing that an `If` protects
leaves it, and nothing that can fault leaves a loop that may be empty. A scope computes whatever
it needs that no enclosing scope has, so one node may be computed in several scopes.

Within a scope, the written statements keep their order, a loop or branch being one item, and
loads precede the next write to their buffer. The rest is decided by a priority key taken from
tinygrad's linearizer: work that only matters after a loop waits for it, and loads go early.
Only the vector polynomials and folds of an innermost scope are ordered otherwise, to take turns.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fuser.errors import InternalError
from fuser.lower.kernel import (
    HELD,
    Block,
    For,
    If,
    Stmt,
    buffer_of,
    inputs_of,
    is_leaf,
    loops_in,
    postorder,
)
from fuser.symbolic import DIVISIONS, Node, Op, bounds

# Loads are issued together to overlap their latency, but each holds a register until its use.
LOADS_IN_A_BATCH = 8
# Vector multiply-adds are interleaved where they form several chains of at least this length,
SHORTEST_POLYNOMIAL = 5
# unless a scope has more than this many, whose values would mostly spill.
MAX_INTERLEAVED = 160


def linearize(body: Block, positive: Container[Node] = (), tails: Container[str] = ()) -> Block:
    """`body` with each computed node as a statement ahead of its uses.

    Guards keep the `positive` extents above 0, though their ranges may not show that. `tails` are
    those of `Kernel.tails`.
    """
    summaries = partial(_Summaries, partial(_hoistable_from, positive=positive, tails=tails))
    return _Emitter(summaries).scope([summaries().of(stmt) for stmt in body], (), set())


# Scopes: each statement is summarized from the inside out.

_Test = Callable[[Node], bool]


@dataclass(eq=False)
class _Step:
    """A written statement, as the scope around it sees it."""

    stmt: Stmt
    needs: list[Node]  # must be computed outside
    arms: tuple[list[_Step], ...] = ()
    shares: list[Node] = field(default_factory=list)  # computed inside, unless the outside has it
    writes: set[Node] = field(default_factory=set)  # buffers that it stores to or gives a version


@dataclass
class _Summaries:
    hoistable_from: Callable[[Node], _Test]  # by a loop's index
    # The loops of reductions, which a chain of them reaches by many paths.
    nested: dict[Node, _Step] = field(default_factory=dict)

    def of(self, stmt: Stmt) -> _Step:
        match stmt:
            case For(index, body, _, reductions):
                step = _Step(stmt, [stmt.trips], ([*map(self.of, body)],))
                step.needs += [reduction.operands[0] for reduction in reductions]
                terms = [reduction.operands[1] for reduction in reductions]
                self._classify_uses(step, terms, self.hoistable_from(index))
            case If(condition, body, otherwise):
                step = _Step(stmt, [condition], ([*map(self.of, body)], [*map(self.of, otherwise)]))
                self._classify_uses(step, [], partial(_can_leave, stmt))
            case _:
                step = _Step(stmt, list(inputs_of(stmt)))
                if stmt.op is Op.STORE or stmt.op is Op.VERSION:
                    step.writes.add(buffer_of(stmt.operands[0]))
        return step

    def loop_of(self, reduction: Node) -> _Step:
        """A loop that computes `reduction` and nothing else."""
        return self.of(For(reduction.operands[2], (), reductions=(reduction,)))

    def _classify_uses(self, step: _Step, terms: list[Node], hoistable: _Test) -> None:
        """Divide the nodes used inside `step` between its `needs` and its `shares`."""
        inner = [each for arm in step.arms for each in arm]
        step.writes.update(*(each.writes for each in inner))

        def expand(node: Node) -> Sequence[Node]:
            if hoistable(node):
                step.needs.append(node)
                return ()
            if node.op is Op.REDUCE:
                if node not in self.nested:
                    self.nested[node] = self.loop_of(node)
                inner.append(self.nested[node])
                return inner[-1].needs
            return inputs_of(node)

        used = postorder([node for each in inner for node in each.needs] + terms, expand)
        used += [node for each in inner for node in each.shares]
        step.shares = list(dict.fromkeys(used))


def _can_leave(branch: If, node: Node) -> bool:
    """Whether `node` can be computed before `branch`, which does not protect it."""
    if branch.protects is None or branch.protects in node.free:
        return False
    return node.free.isdisjoint(x.index for x in loops_in((branch,)))


def _hoistable_from(index: Node, positive: Container[Node], tails: Container[str]) -> _Test:
    """A test for nodes that can leave a loop. If it may be empty, they must be unable to fault."""
    extent = index.operands[0]
    if bounds(extent)[0] > 0 or extent in positive:
        return lambda node: index not in node.free
    safe: dict[Node, bool] = {}

    def unjudged(node: Node) -> list[Node]:
        if node.op is Op.VERSION:  # it computes nothing, and the loop must wait for its statement
            return []
        if node.op is Op.REDUCE and index.arg in tails:
            return []
        # A reduction over as many trips does not run its term if this loop is empty.
        idle = node.op is Op.REDUCE and node.operands[2].operands[0] is extent
        operands = node.operands[:1] if idle else node.operands
        return [operand for operand in operands if not safe.get(operand) and not is_leaf(operand)]

    def hoistable(root: Node) -> bool:
        if index in root.free:
            return False
        for node in postorder([root], lambda node: () if node in safe else unjudged(node)):
            if node not in safe:
                divides = node.op in DIVISIONS and bounds(node.operands[1])[0] <= 0
                faults = node.op is Op.LOAD or divides
                safe[node] = not faults and not unjudged(node)
        return safe[root]

    return hoistable


# Order: each scope is a graph of items, sorted from the outside in.

_Item = Node | _Step
_Graph = dict[_Item, list[_Item]]  # from an item to those that must precede it


@dataclass
class _Emitter:
    summaries: Callable[[], _Summaries]  # each scope has its own

    def scope(self, steps: list[_Step], terms: Sequence[Node], outer: set[Node]) -> Block:
        """One scope in its final order. It also computes `terms`, and may use the nodes `outer`."""
        graph, loops = _dependences(steps, terms, outer, self.summaries().loop_of)
        _join_reductions(graph, steps, loops)
        known = outer | {item for item in graph if isinstance(item, Node)}
        known |= {x.stmt for x in steps if isinstance(x.stmt, Node) and x.stmt.op is Op.VERSION}
        block: list[Stmt] = []
        for item in _sort(graph, [*steps, *(term for term in terms if term in graph)]):
            if isinstance(item, _Step):
                block.append(self._statement(item, known))
            elif item.op not in HELD and item.op is not Op.VERSION:
                block.append(item)
        return tuple(block)

    def _statement(self, step: _Step, known: set[Node]) -> Stmt:
        match step.stmt:
            case For(index, _, _, reductions) as loop:
                # A reduction under a branch may reopen a loop that is already open.
                outer = {node for node in known if index not in node.free}
                terms = _by_factor([reduction.operands[1] for reduction in reductions])
                return replace(loop, body=self.scope(step.arms[0], terms, outer))
            case If(condition):
                body, otherwise = (self.scope(arm, (), known) for arm in step.arms)
                return If(condition, body, otherwise)
        return step.stmt


def _by_factor(terms: list[Node]) -> list[Node]:
    """A tile's vector products, with those together that share a factor of the longer side.

    Only the shorter side's factors then stay in registers throughout.
    """
    if not all(x.op in (Op.FMA, Op.DOT) and x.lanes > 2 for x in terms):
        return terms
    uses = Counter(x for term in terms for x in term.operands)
    groups: dict[Node, list[Node]] = {}
    for term in terms:
        shared = (x for x in term.operands if uses[x] > 1)
        groups.setdefault(min(shared, key=uses.__getitem__, default=term), []).append(term)
    return [term for group in groups.values() for term in group]


def _dependences(
    steps: list[_Step], terms: Sequence[Node], outer: set[Node], loop_of: Callable[[Node], _Step]
) -> tuple[_Graph, dict[Node, _Step]]:
    """The items of a scope with their order constraints, and a loop for each reduction."""
    graph: _Graph = {}
    loops: dict[Node, _Step] = {}
    stated = {step.stmt: step for step in steps if isinstance(step.stmt, Node)}

    def missing(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node not in outer and not is_leaf(node)]

    def expand(node: Node) -> list[Node]:
        if node.op is Op.VERSION:
            if node not in stated:
                raise InternalError(f"{node} is read outside the scope that states it")
            graph[node] = [stated[node]]
            return []
        if node.op is Op.REDUCE:
            loops[node] = loop_of(node)
        needs = missing(loops[node].needs if node in loops else inputs_of(node))
        graph[node] = [*needs]
        return needs

    postorder(missing([*(node for step in steps for node in step.needs), *terms]), expand)

    def used_by(step: _Step) -> list[_Item]:
        shares = step.shares
        if isinstance(step.stmt, For):
            shares = [node for node in shares if step.stmt.index not in node.free]
        return [node for node in step.needs + shares if node in graph]

    for reduction, loop in loops.items():
        graph[reduction] = used_by(loop)
    for position, step in enumerate(steps):
        graph[step] = [*steps[max(position - 1, 0) : position], *used_by(step)]
    _read_before_writes(graph, steps, loops)
    return graph, loops


def _read_before_writes(graph: _Graph, steps: list[_Step], loops: dict[Node, _Step]) -> None:
    """Make each load or reduction precede the first write after the version that it reads."""
    first_writer: dict[Node, _Step] = {}  # by buffer
    overwriter: dict[Node, _Step | None] = {}  # by the versions stated in this scope
    for step in reversed(steps):
        if isinstance(step.stmt, Node) and step.stmt.op is Op.VERSION:
            overwriter[step.stmt] = first_writer.get(buffer_of(step.stmt))
        first_writer.update(dict.fromkeys(step.writes, step))
    readers = [(n, n) for n in graph if isinstance(n, Node) and n.op is Op.LOAD]
    for reduction, loop in loops.items():
        readers += [(reduction, node) for node in loop.shares if node.op is Op.LOAD]
    for reader, load in readers:
        memory = load.operands[0]
        if reader is not load and reader.operands[2] in memory.free:
            continue  # the version is stated inside the reduction's own loop
        writer = overwriter.get(memory, first_writer.get(buffer_of(memory)))
        if writer is not None:
            graph[writer].append(reader)


def _join_reductions(graph: _Graph, steps: list[_Step], loops: dict[Node, _Step]) -> None:
    """Put each reduction in the first loop over its index where neither waits for the other."""
    hosts = list(steps)

    def waits(item: _Item, other: _Item) -> bool:
        return other in postorder([item], graph.__getitem__)

    for reduction, own in loops.items():
        index = reduction.operands[2]
        versions = [node for node in own.shares if node.op is Op.VERSION and index in node.free]
        for host in hosts:
            loop = host.stmt
            if not (isinstance(loop, For) and loop.index is index):
                continue
            stated = all(version in host.shares or version in loop.body for version in versions)
            if stated and not waits(host, reduction) and not waits(reduction, host):
                host.stmt = replace(loop, reductions=(*loop.reductions, reduction))
                graph[host] += graph[reduction]
                break
        else:
            host = own
            hosts.append(host)
            graph[host] = graph[reduction]
        graph[reduction] = [host]


def _sort(graph: _Graph, last: list[_Item]) -> list[_Item]:
    """Order by (most loops downstream, batch of loads, feeds a load, depth-first position).

    No part of the key can decrease along an edge, so a plain sort respects them all. The last
    part finishes one store's chain before it starts the next.
    """
    items = postorder(last, graph.__getitem__)
    position = {item: number for number, item in enumerate(items)}
    downstream = dict.fromkeys(items, 0)  # a bit for each loop or branch
    urgent: set[_Item] = {item for item in items if isinstance(item, Node) and item.op is Op.LOAD}
    batch, loads = {}, 0
    for item in items:
        loads += item in urgent
        batch[item] = max(loads - 1, 0) // LOADS_IN_A_BATCH
    for item in reversed(items):
        if isinstance(item, _Step) and item.arms:
            downstream[item] |= 1 << position[item]
            urgent.discard(item)
        for earlier in graph[item]:
            if position[earlier] >= position[item]:
                raise InternalError(
                    "a load must both precede a write and depend on what follows it"
                )
            downstream[earlier] |= downstream[item]
        if item in urgent:
            urgent.update(graph[item])
    if not any(downstream.values()) and _has_parallel_polynomials(graph, items):
        return _interleaved(graph, items)
    return sorted(items, key=lambda i: (-downstream[i].bit_count(), batch[i], i not in urgent))


def _has_parallel_polynomials(graph: _Graph, items: list[_Item]) -> bool:
    """Whether the vector multiply-adds would fill two or more chains as long as their longest.

    The halvings of a fold over lanes count too.
    """
    steps = {x for x in items if isinstance(x, Node) and x.op is Op.FMA and x.lanes > 1}
    halves = {x for x in items if isinstance(x, Node) and _is_upper_half(x)}
    if not (steps or halves) or len(steps) > MAX_INTERLEAVED:
        return False
    steps |= halves
    chain: dict[_Item, int] = {}
    for item in items:
        chain[item] = (item in steps) + max((chain[x] for x in graph[item]), default=0)
    return SHORTEST_POLYNOMIAL <= max(chain.values()) <= len(steps) // 2


def _is_upper_half(x: Node) -> bool:
    return x.op is Op.SHUFFLE and x.arg[0] == x.lanes and x.operands[0].lanes == 2 * x.lanes


def _interleaved(graph: _Graph, items: list[_Item]) -> list[_Item]:
    """Longest remaining chain first, so that chains take turns.

    Laid end to end, they would be too far apart for a core to overlap them by itself.
    """
    remaining = dict.fromkeys(items, 0)
    for item in reversed(items):
        for earlier in graph[item]:
            remaining[earlier] = max(
                remaining[earlier], remaining[item] + isinstance(earlier, Node)
            )
    return sorted(items, key=lambda item: -remaining[item])
