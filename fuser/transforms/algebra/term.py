"""The term of a reduction, as one scalar expression over elements of tensors.

Each logical ID of the reduction gets a variable. Indices travel from there towards the inputs over
the pairs of IDs that the IdModel maps, so an axis that maps to a broadcast, or to nothing, leaves
no trace in a read. Reshapes and slices transform indices, and the simplifier may then cancel a
variable: in blocks of 32, `scale[(block * 32 + k) // 32]` is `scale[block]`.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from fuser.errors import ScheduleError
from fuser.ir import (
    CheckIndex,
    Copy,
    Gather,
    Iota,
    IterDomain,
    Pointwise,
    Reduce,
    Split,
    TensorView,
    is_cast,
    is_sum,
)
from fuser.ops.extents import product
from fuser.ops.pointwise.elementwise import SPARE_ROUNDING
from fuser.symbolic import (
    DIVISIONS,
    ONE,
    ZERO,
    DataType,
    Node,
    Op,
    bounds,
    conjunction,
    const,
    loop,
    node,
    proves,
    simplify,
    var,
    walk,
)
from fuser.symbolic.ranges import may_wrap
from fuser.transforms.algebra.ranges import Range, fits_in, integer_range

_POLYNOMIAL = (Op.ADD, Op.SUB, Op.MUL)


class Subscript(NamedTuple):
    at: Node
    mapped: bool = False  # whether the axis maps exactly to the logical ID whose variable `at` is


Subscripts = tuple[Subscript, ...]


@dataclass(frozen=True)
class Read:
    """The element of `tensor` that one term uses."""

    tensor: TensorView
    subscripts: Subscripts
    # The copies that bring it to the shape of the terms, or None behind a gather.
    path: tuple[TensorView, ...] | None


def reduction_of(name: str, tv: TensorView) -> TensorView:
    """`tv`, or the reduction behind the casts and broadcasts with which its operation ended."""
    found = tv
    while not isinstance(expr := found.definition, Reduce):
        is_spread = expr and expr.name in ("broadcast", "expand")
        if not (expr and expr.producers and (is_spread or is_cast(found))):
            raise ScheduleError(f"{name}: {tv} is not a reduction: name a sum, a min or a max")
        found = expr.producers[0]
    return found


class Term:
    """What `tv` reduces. Making one changes nothing.

    The ranges of integer sums among the leaves are worked out through `depth` reductions.
    """

    def __init__(self, tv: TensorView, depth: int = 3) -> None:
        assert isinstance(tv.definition, Reduce) and isinstance(tv.definition.op, Op)
        self.tv, self.op, self._depth = tv, tv.definition.op, depth
        self.variables = {
            x: ZERO if x.extent is ONE else loop(f"{x.kind.value}{at}", x.extent)
            for at, x in enumerate(tv.logical)
        }
        self.reduced = {at for x, at in self.variables.items() if x.is_reduction} - {ZERO}
        self.count = product(x.extent for x in tv.logical if x.is_reduction)  # at most
        self.reads: dict[Node, list[Read]] = defaultdict(list)  # what has each node's value
        self.leaves: dict[Node, Read] = {}  # the variables of `value` that are elements
        self._values: dict[tuple[TensorView, Subscripts], Node] = {}

        own = tuple(Subscript(self.variables[x], True) for x in tv.logical)
        indices = _indices(tv, dict(zip(tv.logical, own)))
        tails = [
            t.inputs[0] for t in tv.root_to_logical if isinstance(t, Split) and not t.divisible
        ]
        # Whether the term is there at all, and not in the overhang of a split.
        self.exists = conjunction(simplify(indices[x].at < x.extent) for x in tails)
        self.value = self._value_of(_across(tv, tv.definition.producers[0], indices, ()))
        self._invariant: set[Node] = set()
        for x in walk([self.value]):
            if x in self.leaves:
                by_parts = self.irregular(self.leaves[x]) is not None
            else:
                by_parts = self._invariant.issuperset(x.operands)
            # A slice on two axes is not one gather, but the sliced tensor can be read as it is.
            if by_parts or any(self.irregular(read) == [] for read in self.reads.get(x, ())):
                self._invariant.add(x)

    def is_invariant(self, value: Node) -> bool:
        """Whether `value` is the same in all the terms of one result."""
        return value in self._invariant or (self.leaves.keys() & value.free) <= self._invariant

    def add_invariant_read(self, leaf: Node, read: Read) -> None:
        """Take note of another way to read `leaf`, by which it is invariant."""
        self.reads[leaf].append(read)
        self._invariant.add(leaf)

    def is_scalar(self, value: Node) -> bool:
        """Whether `value` reads no tensor."""
        return self.leaves.keys().isdisjoint(value.free)

    def irregular(self, read: Read) -> list[int] | None:
        """The axes of an invariant read that are not simply axes of the result: at most one.

        None if the read is not invariant, or if no single gather can make it.
        """
        used: list[Node] = []
        found = []
        for axis, (x, (at, mapped)) in enumerate(zip(read.tensor.axes, read.subscripts)):
            if x.extent is ONE:
                continue
            own = [y for y in at.free if y.op is Op.LOOP]
            used += own
            if len(own) > 1:
                return None
            if not (at.op is Op.LOOP and (mapped or at.operands[0] is x.extent)):
                found.append(axis)
        is_invariant = self.reduced.isdisjoint(used)
        is_diagonal = len(set(used)) < len(used)
        in_memory = read.tensor.definition is None or read.path is None
        gathers = 1 if in_memory else 0  # the most that can be made
        return found if is_invariant and not is_diagonal and len(found) <= gathers else None

    def _value_of(self, start: Read) -> Node:
        values, stack = self._values, [start]
        while stack:
            read = stack[-1]
            if (read.tensor, read.subscripts) in values:
                stack.pop()
                continue
            above = _operands(read)
            if missing := [x for x in above or () if (x.tensor, x.subscripts) not in values]:
                stack += reversed(missing)
                continue
            expr, dtype = read.tensor.definition, read.tensor.dtype
            if above is None or expr is None:
                value = self._leaf(read)
            else:
                known = {x.tensor: values[x.tensor, x.subscripts] for x in above}
                operands = tuple(x if isinstance(x, Node) else known[x] for x in expr.operands)
                value = operands[0]
                is_idle = is_cast(read.tensor) and value.dtype is dtype
                if isinstance(expr, Pointwise) and not (is_idle or expr.name == SPARE_ROUNDING):
                    value = node(expr.op, dtype, operands)
            values[read.tensor, read.subscripts] = value
            if value.dtype is dtype:
                self.reads[value].append(read)
        return values[start.tensor, start.subscripts]

    def _leaf(self, read: Read) -> Node:
        tv = read.tensor
        source = self._gathered(read) if isinstance(tv.definition, Gather) else None
        low, high = _range_of(tv, self._depth) or (None, None)
        # No C identifier starts with a digit, so this cannot be mistaken for a scalar input.
        leaf = var(f"{len(self.leaves)}:{tv.name}", tv.dtype, low, high)
        self.leaves[leaf] = source or read
        if source:
            self.reads[leaf].append(source)
        return leaf

    def _gathered(self, read: Read) -> Read | None:
        """The element of the source, if the index is a function of positions that is in range."""
        tv, expr = read.tensor, read.tensor.definition
        assert isinstance(expr, Gather)
        if len(expr.producers) != 2:
            return None
        source, index = expr.producers
        indices = dict(zip(tv.axes, read.subscripts))
        at = self._as_index(self._value_of(_across(tv, index, indices, None)))
        if at is None:
            return None
        subscripts = list(_across(tv, source, indices, None).subscripts)
        subscripts[expr.axis] = Subscript(at)
        found = Read(source, tuple(subscripts), None)
        return None if self.irregular(found) is None else found

    def _as_index(self, value: Node) -> Node | None:
        """An integer made of iotas, in the variables of the IDs."""
        value = simplify(value)  # ranges show that no position is wrapped round as negative
        done: dict[Node, Node | None] = {}
        for x in walk([value]):
            operands = tuple(y for y in map(done.get, x.operands) if y is not None)
            done[x] = None
            if not x.dtype.is_integer or len(operands) < len(x.operands):
                continue
            if x in self.leaves:
                done[x] = self._position(self.leaves[x])
            elif x.is_const:
                done[x] = const(x.arg)
            elif x.op is Op.CAST and not may_wrap(x):
                done[x] = operands[0]
            elif x.op is Op.SHR and operands[1].is_const and 0 <= operands[1].arg < x.dtype.bits:
                done[x] = simplify(operands[0] // (1 << operands[1].arg))
            elif x.op in _POLYNOMIAL or (x.op in DIVISIONS and proves(operands[1] > 0)):
                done[x] = None if may_wrap(x) else simplify(node(x.op, DataType.Index, operands))
        return done[value]

    def _position(self, read: Read) -> Node | None:
        """The value of an iota, or of a checked index that is proved to pass its check."""
        tv, expr = read.tensor, read.tensor.definition
        if isinstance(expr, Iota):
            return read.subscripts[0].at
        if not isinstance(expr, CheckIndex):
            return None
        indices = dict(zip(tv.axes, read.subscripts))
        at = self._as_index(self._value_of(_across(tv, expr.producers[0], indices, None)))
        return at if at is not None and proves(at >= 0) and proves(at < expr.extent) else None


def _indices(tv: TensorView, logical: dict[IterDomain, Subscript]) -> dict[IterDomain, Subscript]:
    """`logical`, with the IDs between those and the root."""
    found = dict(logical)
    for transform in reversed(tv.root_to_logical):
        inputs = transform.backward([found[x].at for x in transform.outputs])
        found.update((x, Subscript(simplify(at))) for x, at in zip(transform.inputs, inputs))
    return found


def _across(
    consumer: TensorView,
    producer: TensorView,
    indices: dict[IterDomain, Subscript],
    path: tuple[TensorView, ...] | None,
) -> Read:
    assert consumer.definition
    paired = {p: indices[c] for p, c in consumer.definition.pairs(producer) if not p.is_broadcast}
    return Read(producer, tuple(paired.get(x, Subscript(ZERO)) for x in producer.axes), path)


def _operands(read: Read) -> list[Read] | None:
    """What a pointwise op or a copy reads. Any other tensor is a leaf."""
    tv, expr, path = read.tensor, read.tensor.definition, read.path
    if not isinstance(expr, Pointwise | Copy) or expr.name == "segment_set":
        return None
    indices = _indices(tv, dict(zip(tv.axes, read.subscripts)))
    if not all(x in indices for x in tv.root):  # a reshape whose sizes are not yet known
        return None
    if isinstance(expr, Copy) and path is not None:
        path = (tv, *path)
    return [_across(tv, producer, indices, path) for producer in expr.producers]


def _range_of(tv: TensorView, depth: int) -> Range | None:
    """The values of an integer leaf, where its definition tells more than its type."""
    expr = tv.definition
    if isinstance(expr, Iota):
        return 0, int(min(bounds(tv.shape[0])[1], 2**63)) - 1
    if not (depth and is_sum(tv) and tv.dtype.is_integer):
        return None
    term = Term(tv, depth - 1)
    each = integer_range(term.value)
    if each is None or not term.count.is_const:
        return None
    total = min(each[0], 0) * term.count.arg, max(each[1], 0) * term.count.arg
    return total if fits_in(total, tv.dtype) else None
