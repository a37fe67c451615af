"""Software prefetch for the loops of a CPU kernel that stream through large buffers.

A core's own prefetchers stop at each page, lose count of many streams, and idle while a row that
is already in cache is worked on. A kernel such as softmax makes several *passes* over each row,
one loop for each. So there are three rules:

1. An innermost loop asks for what it will need some trips on, unless it is too light to gain.
2. A later pass over a row, which finds that row in cache, asks for the next row.
3. The pass with the most arithmetic also asks for the row that a later pass will write.

The kernel is linearized, so the loops of reductions are statements, and so must be each node of a
hint's offset. A hint cannot fault, and may point anywhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuser.integers import ceil_div
from fuser.lower.cpu.streams import AHEAD, Stream, hints_for, reach, streams_in, worth_prefetching
from fuser.lower.kernel import (
    Block,
    For,
    Hint,
    If,
    Kernel,
    Stmt,
    buffer_of,
    inputs_of,
    is_leaf,
    loops_in,
    map_bodies,
    postorder,
    reads_memory,
    roots,
)
from fuser.symbolic import DataType, Node, Op, split_step, walk
from fuser.target import DOT_TERMS, Target

# A loop with no more work than this keeps memory busy by itself, and hints only get in its way.
LIGHT_DOTS = 2  # products of bytes, for each element of a dense stream
LIGHT_OPS = 0.5  # lanes of arithmetic, for each byte that a single pass moves
FEW_STREAMS = 4  # that a core follows by itself
ABSORBED = 3  # times its L2, under which a core that only stores gains nothing from hints

# The buffers that earlier passes have read, each with the loop over its rows; None for blocks.
Seen = dict[Node, Node | None]


def prefetch(kernel: Kernel, target: Target, has_windows: bool = False) -> Kernel:
    """Windows move on through memory, whichever way their taps go, and many lie at a border."""
    large = worth_prefetching(kernel, target)
    if not any(x.op is Op.LOAD and buffer_of(x.operands[0]) in large for x in roots(kernel.body)):
        room = ABSORBED * target.processors * target.l2_bytes
        large = worth_prefetching(kernel, replace(target, l2_bytes=room))
    if kernel.has_tiles:  # a block's results leave in one burst, which hints only hold up
        large -= {x.node for x in kernel.buffers if x.written}

    def visit(body: Block, row: Node | None, seen: Seen) -> Block:
        new: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, If):
                stmt = map_bodies(stmt, lambda arm: visit(arm, row, dict(seen)))
            elif isinstance(stmt, For):
                if any(loops_in(stmt.body)):
                    inner = visit(stmt.body, stmt.index, dict(seen))
                else:
                    inner = _with_hints(stmt.body, stmt, large, seen, target, has_windows)
                for x in roots(inner):
                    if x.op is Op.LOAD:
                        seen.setdefault(x.operands[0], row)
                stmt = replace(stmt, body=inner)
            new.append(stmt)
        return _ask_in_longest_pass(tuple(new))

    return replace(kernel, body=visit(kernel.body, None, {})) if large else kernel


# Rules 1 and 2


def _with_hints(
    body: Block, loop: For, large: set[Node], seen: Seen, target: Target, has_windows: bool
) -> Block:
    """`body`, which lies in the innermost loop `loop`, with hints ahead of its accesses."""
    streams = streams_in(body, large)
    work = [x for x in body if isinstance(x, Node)]
    is_only_pass = not (seen or loop.reductions)
    has_light_dots = not target.dots_need_hints and _has_light_dots(work, streams, loop)
    if has_light_dots or (is_only_pass and _is_light(work, streams, loop)):
        return body
    before: dict[Stmt, Block] = {}
    ahead = reach(streams, target)
    for stream in streams:
        if stream.is_dense(loop.index) and stream.elements == 1:
            continue  # a scalar loop is slower than memory, and would ask for each line many times
        distance = _distance(stream, loop, seen, ahead, target.cached_row_bytes)
        if not distance and loop.index in stream.base.free and (has_windows or _resamples(stream)):
            # Its step is unknown, but its rows run on from each other: ask for those after them.
            rows = min(FEW_STREAMS, sum(x.memory is stream.memory for x in streams))
            distance = rows * AHEAD // stream.itemsize
        if distance:
            before.update(hints_for(stream, abs(distance) if has_windows else distance, Hint.read))

    def hinted(arm: Block) -> Block:
        return _with_hints(arm, loop, large, seen, target, has_windows)

    def visit(stmt: Stmt) -> Block:
        if isinstance(stmt, If):  # its other arm is otherwise a tail, and seldom runs
            return (
                map_bodies(stmt, hinted) if has_windows else replace(stmt, body=hinted(stmt.body)),
            )
        return (*before.get(stmt, ()), stmt)

    return tuple(new for stmt in body for new in visit(stmt))


def _resamples(stream: Stream) -> bool:
    """Whether vectors are read at a computed index of 32 bits, along a symbolic axis."""
    indices = (x for x in walk([stream.base]) if x.dtype is DataType.Int32)
    has_index = any(y.op is Op.VAR for x in indices for y in x.free)
    return has_index and stream.accesses[0].lanes > 1 and not reads_memory(stream.base)


def _has_light_dots(work: Sequence[Node], streams: Sequence[Stream], loop: For) -> bool:
    products = sum(DOT_TERMS * x.lanes for x in work if x.op is Op.DOT)
    return any(0 < products <= LIGHT_DOTS * x.elements and x.is_dense(loop.index) for x in streams)


def _is_light(work: Sequence[Node], streams: Sequence[Stream], loop: For) -> bool:
    if not (0 < len(streams) <= FEW_STREAMS and all(x.is_dense(loop.index) for x in streams)):
        return False
    # Stores alone ask for their lines late. Scalar work for each vector, as a mask takes, fills
    # the core's window, which then holds too few loads.
    if all(x.op is not Op.LOAD for x in work) or any(x.op is Op.SPLAT for x in work):
        return False
    arithmetic = (x for x in work if x.lanes > 1 and x.op not in (Op.LOAD, Op.STORE))
    nbytes = sum(x.elements * x.itemsize for x in streams)
    return sum(x.lanes for x in arithmetic) <= LIGHT_OPS * nbytes


def _distance(stream: Stream, loop: For, seen: Seen, ahead: int, longest_row: int) -> int:
    """How many elements ahead to ask, or 0 if the stream does not move by a known step."""
    step = stream.step(loop.index).uniform_value
    if not step:
        return 0
    bytes_each_trip = min(abs(step), stream.elements) * stream.itemsize
    trips = ceil_div(ahead, bytes_each_trip)
    if stream.memory not in seen:
        return int(trips * step)
    if loop.extent.is_const and loop.extent.arg * bytes_each_trip <= longest_row:
        trips = max(trips, loop.extent.arg)  # past the end of this row
    next_row = _next_row(stream, seen[stream.memory])
    is_in_reach = abs(trips * step) < abs(next_row) <= longest_row // stream.itemsize
    return next_row if is_in_reach else int(trips * step)


def _next_row(stream: Stream, row: Node | None) -> int:
    """How many elements on the next row lies, or 0 if that is not one known distance."""
    if row is None:
        row = next((x for x in stream.base.free if x.op is Op.HARDWARE), None)
    return 0 if row is None else split_step(stream.base, row)[1]


# Rule 3


def _ask_in_longest_pass(body: Block) -> Block:
    """Give the pass with the most statements a hint for each write hint of the later passes."""
    passes = {at: nest for at, x in enumerate(body) if isinstance(x, For) and (nest := _nest(x))}
    if len(passes) < 2:
        return body
    place = max(passes, key=lambda at: len(passes[at][-1].body))
    longest = passes[place]
    hints = [x for at, nest in passes.items() if at > place for x in _write_hints(nest, longest)]
    if not hints:
        return body
    needed = [x for x in postorder(hints, inputs_of) if not is_leaf(x)]
    inner = {x.index for x in longest}
    stmt = replace(longest[-1], body=(*(x for x in needed if x.free & inner), *longest[-1].body))
    for outer in reversed(longest[:-1]):
        stmt = replace(outer, body=tuple(stmt if isinstance(x, For) else x for x in outer.body))
    return (*body[:place], *(x for x in needed if not x.free & inner), stmt, *body[place + 1 :])


def _nest(loop: For) -> list[For]:
    """The loops of a pass, outermost first. Empty, unless each holds one loop at most and no If.

    A loop that may be empty is no pass: a division in its offsets might not be safe outside it.
    """
    if not loop.extent.is_const:
        return []
    match [x for x in loop.body if not isinstance(x, Node)]:
        case []:
            return [loop]
        case [For() as inner] if nest := _nest(inner):
            return [loop, *nest]
    return []


def _write_hints(writer: list[For], host: list[For]) -> Iterator[Node]:
    """Hints for the lines that the pass `writer` stores, at the same trips of the pass `host`."""
    if [x.extent for x in writer] != [x.extent for x in host]:
        return
    indices = {x.index: y.index for x, y in zip(writer, host)}
    for hint in writer[-1].body:
        if isinstance(hint, Node) and hint.op is Op.PREFETCH and hint.arg == Hint.write:
            memory, ahead = hint.operands
            stored = ahead.operands[0]  # `hints_for` added the distance to it
            if (moved := _renamed(stored, indices)) is not None:
                yield hint.with_operands((memory, moved))


def _renamed(offset: Node, indices: dict[Node, Node]) -> Node | None:
    """`offset` in other loops, if it is only arithmetic. Simplifying would undo its legalizing."""
    new = dict(indices)
    for x in postorder([offset], inputs_of):
        if x.op in (Op.LOAD, Op.REDUCE, Op.WITHIN):
            return None
        if not is_leaf(x):
            new[x] = x.with_operands(new.get(y, y) for y in x.operands)
    return new.get(offset, offset)
