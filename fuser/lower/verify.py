"""The invariants of the kernel IR, to be checked between any two passes.

Typing is a table with a row for each kind of node, and a row lists what must hold. Scoping is
checked as far as it is decided: once a kernel is linearized, every node must be defined ahead
of its uses, and no load may read a version that has been overwritten.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fuser.errors import InternalError
from fuser.lower.dump import describe
from fuser.lower.kernel import (
    HELD,
    Block,
    For,
    If,
    Kernel,
    Stmt,
    buffer_of,
    buffers_behind,
    inputs_of,
    is_leaf,
    postorder,
    roots,
)
from fuser.lower.legalize.math.floats import LIBRARY
from fuser.symbolic import DataType, Kind, Node, Op, walk
from fuser.symbolic.combiners import Combiner, members

_Rules = Iterator[tuple[bool, str]]  # (whether it holds, the rule); each may assume those before


def verify(kernel: Kernel) -> None:
    """Raise InternalError, showing the offending node, unless `kernel` is well formed."""
    statements = list(_statements(kernel.body))
    reductions = [r for stmt in statements if isinstance(stmt, For) for r in stmt.reductions]
    held = [*roots(kernel.body), *reductions]
    try:
        for node in walk([*held, *kernel.grid]):
            _check(node, _typing(node))
        trips = [stmt.trips for stmt in statements if isinstance(stmt, For)]
        _check_declared(kernel, postorder([*held, *trips], inputs_of))
        computed = [s for s in statements if isinstance(s, Node) and s.op not in _WRITTEN]
        _check_scope(kernel.body, [], set(), frozenset(), linearized=bool(computed or reductions))
    except InternalError as error:
        raise InternalError(f"kernel {kernel.name} is malformed: {error}") from None


def _check(node: Node, rules: _Rules) -> None:
    for holds, rule in rules:
        _require(holds, node, rule)


def _require(holds: bool, node: Node, rule: str) -> None:
    if not holds:
        raise InternalError(f"{rule}, in {describe(node)}")


def _statements(body: Block) -> Iterator[Stmt]:
    for stmt in body:
        yield stmt
        if isinstance(stmt, For):
            yield from _statements(stmt.body)
        elif isinstance(stmt, If):
            yield from _statements(stmt.body + stmt.otherwise)


# Typing


def _is(node: Node, dtype: DataType, *lanes: int) -> bool:
    return node.dtype is dtype and node.lanes in lanes


def _alike(node: Node, *others: Node) -> bool:
    return all(_is(other, node.dtype, node.lanes) for other in others)


def _accepts(op: Op, dtype: DataType) -> bool:
    if dtype is DataType.Bool:
        return op.kind in (Kind.BITWISE, Kind.COMPARISON) or op in (Op.MIN, Op.MAX)
    if dtype.is_integer:
        return op.kind not in (Kind.REAL, Kind.APPROXIMATE)
    return not dtype.is_reduced and op.kind not in (Kind.INTEGER, Kind.BITWISE)


def _typing(node: Node) -> _Rules:
    op, operands = node.op, node.operands
    count = len(operands)
    yield count == op.arity if op.arity is not None else count > 0, "the operand count is wrong"
    yield node.lanes >= 1, "a node has at least one lane"
    is_untyped = op in _EFFECTS or _is_state(node)
    yield (node.dtype is DataType.Null) == is_untyped, "values have a dtype, and effects have none"
    yield op in _WITH_ARG or node.arg in (None, LIBRARY), "this op takes no arg"
    values = operands[1:] if op in _ON_MEMORY else operands[:1] if op is Op.POINTER else operands
    yield all(x.op not in _EFFECTS for x in values), "an effect is not an operand"
    yield (
        op in (Op.REDUCE, Op.MEMBER, Op.SPLAT) or not any(map(_is_state, values)),
        "it takes no state",
    )
    yield not any(map(_is_memory, values)), "a buffer is not a value"
    yield op not in _ON_MEMORY or _is_memory(operands[0]), "the first operand is a buffer"
    yield from _ROWS.get(op, _pointwise)(node, *operands)


def _is_state(node: Node) -> bool:
    if node.op is Op.REDUCE:
        # Once spelled out, only its type tells a state of one member from a sum of products.
        is_spelled = type(node.arg) is tuple and (len(node.arg) > 1 or node.dtype is DataType.Null)
        return isinstance(node.arg, Combiner) or is_spelled
    return node.op is Op.TUPLE or (node.op is Op.SPLAT and any(map(_is_state, node.operands)))


def _is_memory(node: Node) -> bool:
    return node.op in (Op.BUFFER, Op.VERSION, Op.POINTER)


def _pointwise(node: Node, first: Node, *others: Node) -> _Rules:
    yield _alike(first, *others), "operands share one dtype and width"
    yield _accepts(node.op, first.dtype), f"{node.op.name} is not defined on {first.dtype.name}"
    if node.op.kind is Kind.COMPARISON:
        yield _is(node, DataType.Bool, first.lanes), "a comparison gives a Bool for each lane"
    else:
        yield _alike(node, first), "arithmetic keeps its operands' dtype and width"


def _where(node: Node, condition: Node, *arms: Node) -> _Rules:
    yield _is(condition, DataType.Bool, 1, node.lanes), "a condition is one Bool, or one a lane"
    yield _alike(node, *arms), "both arms have the result's dtype and width"


def _cast(node: Node, value: Node) -> _Rules:
    yield node.lanes == value.lanes, "a cast keeps the number of lanes"
    yield node.op is Op.CAST or node.dtype.bits == value.dtype.bits, "a bitcast keeps the size"


def _const(node: Node) -> _Rules:
    python_type = float if node.dtype.is_float else int if node.dtype.is_integer else bool
    yield node.lanes == 1, "a constant is a scalar"
    yield type(node.arg) is python_type, f"this constant holds a Python {python_type.__name__}"


def _scalar(node: Node) -> _Rules:
    yield node.lanes == 1, "this node has no lanes"


def _ranged(node: Node, extent: Node, *value: Node) -> _Rules:
    yield node.dtype is extent.dtype is DataType.Index, "an index and its extent are of type Index"
    yield extent.lanes == 1, "an extent is a scalar"
    yield _alike(node, *value) if value else node.lanes == 1, "the width is wrong"


def _pack(node: Node, *scalars: Node) -> _Rules:
    yield node.lanes > 1, "a vector has several lanes"
    yield node.op is Op.SPLAT or node.lanes == len(scalars), "a pack has an operand for each lane"
    yield all(_is(x, node.dtype, 1) for x in scalars), "lanes are scalars of the vector's dtype"


def _pick(node: Node, vector: Node, places: Node) -> _Rules:
    yield vector.dtype is node.dtype, "lanes keep their vector's dtype"
    yield _is(places, DataType.Int32, node.lanes), "an Int32 names each lane's source"


def _all(node: Node, mask: Node) -> _Rules:
    yield _is(node, DataType.Bool, 1) and mask.dtype is DataType.Bool, "a mask gives one Bool"


def _lanes(node: Node, *vectors: Node) -> _Rules:
    picks = node.arg if node.op is Op.SHUFFLE else (node.arg,)
    available = range(sum(vector.lanes for vector in vectors))
    yield all(x.dtype is node.dtype for x in vectors), "lanes keep their vector's dtype"
    yield isinstance(picks, tuple) and len(picks) == node.lanes, "each lane names its source"
    yield all(pick in available for pick in picks), "a lane is out of range"


def _reduce(node: Node, initial: Node, term: Node, loop: Node) -> _Rules:
    agree = _alike(initial, term) and (_is_state(node) or node.dtype is term.dtype)
    yield agree and node.lanes == term.lanes, "an accumulator, its initial value and its term agree"
    yield loop.op is Op.LOOP, "a reduction is over a LOOP"
    yield loop not in initial.free, "the initial value precedes the loop"
    if _is_state(node) or isinstance(node.arg, tuple):
        types = [[x.dtype for x in members(state)] for state in (initial, term)]
        yield types[0] == types[1], "the initial state and the term have the same members"
        return
    op = node.arg
    binary = isinstance(op, Op) and op.arity == 2 and op.kind not in (Kind.COMPARISON, Kind.SPECIAL)
    yield binary and _accepts(op, node.dtype), "the arg is an op that combines two accumulators"


def _scan(node: Node, term: Node, loop: Node) -> _Rules:
    yield _alike(node, term), "a scan keeps its term's dtype and width"
    yield loop.op in (Op.LOOP, Op.HARDWARE, Op.PACK), "a scan is over a loop's own variable"


def _tuple(node: Node, *state: Node) -> _Rules:
    yield all(x.lanes == node.lanes for x in state), "members have their state's width"


def _member(node: Node, state: Node) -> _Rules:
    yield _is_state(state) and _alike(node, members(state)[node.arg]), "a member keeps its type"


def _carried(node: Node, loop: Node) -> _Rules:
    yield loop.op is Op.LOOP, "a LOOP carries it"


def _words(node: Node, vector: Node) -> _Rules:
    yield node.dtype is DataType.Int32, "a word is an Int32"
    yield vector.dtype.bits * vector.lanes == 32 * node.lanes, "a word is four bytes"


def _on_words(node: Node, *operands: Node) -> _Rules:
    yield node.dtype is DataType.Int32 and _alike(node, *operands), f"{node.op.name} is of words"


def _mma(node: Node, totals: Node, *factors: Node) -> _Rules:
    yield _is(node, DataType.Float, 4) and _alike(node, totals), "a thread has four results"
    yield all(_is(x, DataType.Int32, 1) for x in factors), "the factors are in words"


def _dot_product(node: Node, total: Node, *factors: Node) -> _Rules:
    yield node.dtype in (DataType.Int32, DataType.Float) and _alike(node, total), "it adds words"
    yield all(_is(x, DataType.Int32, node.lanes) for x in factors), "a dot product is of words"


def _traded(node: Node, value: Node) -> _Rules:
    yield node.lanes == 1 and _alike(node, value), "threads trade scalars of one dtype"


def _version(node: Node, memory: Node, *_: Node) -> _Rules:
    yield _alike(node, memory), "a version has its buffer's dtype"


def _access(node: Node, memory: Node, offset: Node, value: Node, gate: Node) -> _Rules:
    yield _is(offset, DataType.Index, 1, node.lanes), "an offset is one Index, or one a lane"
    yield _is(gate, DataType.Bool, 1, node.lanes), "a gate is one Bool, or one a lane"
    role = "a stored value" if node.op is Op.STORE else "a fallback"
    yield _is(value, memory.dtype, node.lanes), f"{role} has the buffer's dtype and the full width"


def _load(node: Node, memory: Node, offset: Node, gate: Node, fallback: Node) -> _Rules:
    yield node.dtype is memory.dtype, "a load has its buffer's dtype"
    yield from _access(node, memory, offset, fallback, gate)


def _prefetch(node: Node, memory: Node, offset: Node) -> _Rules:
    yield offset.dtype is DataType.Index, "an offset is of type Index"


_EFFECTS = frozenset({Op.STORE, Op.PREFETCH, Op.NOTHING})
_WRITTEN = frozenset({Op.STORE, Op.PREFETCH, Op.VERSION})  # statements before linearizing too
_ON_MEMORY = _WRITTEN | {Op.LOAD}
_NAMED = (Op.CONST, Op.VAR, Op.LOOP, Op.HARDWARE, Op.BUFFER, Op.VERSION, Op.MEMBER, Op.CARRIED)
_WITH_ARG = frozenset(
    {*_NAMED, *_WRITTEN, Op.LANE, Op.SHUFFLE, Op.REDUCE, Op.BUTTERFLY, Op.EXCHANGE, Op.DOT, Op.EXP}
    | {Op.PERMUTE, Op.PAIRED_FMA, Op.MMA, Op.LOAD, Op.SCAN}
)
_ROWS: dict[Op, Callable[..., _Rules]] = {
    Op.WHERE: _where,
    Op.CAST: _cast,
    Op.BITCAST: _cast,
    Op.CONST: _const,
    Op.VAR: _scalar,
    Op.LOOP: _ranged,
    Op.HARDWARE: _ranged,
    Op.WITHIN: _ranged,
    Op.PACK: _pack,
    Op.SPLAT: _pack,
    Op.LANE: _lanes,
    Op.SHUFFLE: _lanes,
    Op.PICK: _pick,
    Op.ALL: _all,
    Op.WORDS: _words,
    Op.DOT: _dot_product,
    Op.PERMUTE: _on_words,
    Op.PAIRED_FMA: _on_words,
    Op.MMA: _mma,
    Op.REDUCE: _reduce,
    Op.SCAN: _scan,
    Op.TUPLE: _tuple,
    Op.MEMBER: _member,
    Op.CARRIED: _carried,
    Op.BUTTERFLY: _traded,
    Op.EXCHANGE: _traded,
    Op.BUFFER: _scalar,
    Op.VERSION: _version,
    Op.POINTER: _where,
    Op.LOAD: _load,
    Op.STORE: _access,
    Op.PREFETCH: _prefetch,
    Op.NOTHING: _scalar,
}


# Scoping


def _check_declared(kernel: Kernel, used: list[Node]) -> None:
    memories = {buffer.node for buffer in kernel.buffers + kernel.arrays}
    read_only = {buffer.node for buffer in kernel.buffers if not buffer.written}
    stated = set(roots(kernel.body))
    for array in kernel.arrays:
        _require(array.size.is_const, array.node, "a local array has a constant size")
    for node in used:
        if node.op is Op.VAR:
            _require(node in kernel.scalars, node, "a variable must be one of the scalars")
        elif node.op in _ON_MEMORY:
            memory = buffer_of(node.operands[0])
            is_known = read_only.issuperset(buffers_behind(memory)) or memory in memories
            _require(is_known, node, "the buffer is not declared")
            _require(node.op is not Op.STORE or memory not in read_only, node, "it is read-only")
            _require(node.op is not Op.VERSION or node in stated, node, "it is never stated")


def _check_scope(
    body: Block, terms: list[Node], defined: set[Node], loops: frozenset[Node], linearized: bool
) -> None:
    """`defined` holds the values in scope and the versions that are still current."""

    def use(user: Node, *operands: Node) -> None:
        for node in operands:
            if node.op is Op.VERSION and user.op is not Op.LOAD:
                continue  # it only names the buffer
            closed = any(x.op is Op.LOOP and x not in loops for x in node.free)
            _require(not closed, user, "a loop variable is used outside its loop")
            known = not linearized or is_leaf(node) or node in defined
            problem = "overwritten or out of scope" if node.op is Op.VERSION else "not defined"
            _require(known, user, f"its {node.op.name} operand is {problem}")

    for stmt in body:
        match stmt:
            case For(index, inner, _, reductions):
                _require(index.op is Op.LOOP, index, "a For counts with a LOOP")
                use(index, stmt.trips)
                _require(stmt.stop is None or not reductions, index, "a reduction stops early")
                for node in reductions:
                    own = node.op is Op.REDUCE and node.operands[2] is index
                    _require(own, node, "a For lists only reductions over its own index")
                    use(node, *members(node.operands[0]))
                inside = {node for node in defined if index not in node.free}
                _check_scope(inner, list(reductions), inside, loops | {index}, linearized)
                defined.update(*map(members, reductions))
            case If(condition, inner, otherwise):
                _require(_is(condition, DataType.Bool, 1), condition, "an If tests one Bool")
                use(condition, condition)
                for arm in (inner, otherwise):
                    _check_scope(arm, [], set(defined), loops, linearized)
            case _:
                placed = stmt.op not in (*HELD, Op.NOTHING) and not is_leaf(stmt)
                _require(placed, stmt, "this op is not a statement")
                if stmt.op is Op.VERSION:
                    named = {x for x in stmt.free if x.op is Op.LOOP}
                    _require(named == loops, stmt, "a version names its enclosing loops")
                use(stmt, *inputs_of(stmt))
                defined.add(stmt)
        for written in {buffer_of(x.operands[0]) for x in roots((stmt,)) if x.op is Op.STORE}:
            defined -= {x for x in defined if x.op is Op.VERSION and buffer_of(x) is written}
    for reduction in terms:
        use(reduction, *members(reduction.operands[1]))
