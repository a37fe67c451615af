"""The kinds of TensorExpr: how a tensor is computed, and which IDs pair with an operand's.

A reshape, slice or permute is a plain `Copy` whose output has transforms from root to logical.
Those say where the elements move, so few kinds of expression suffice.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from fuser.ir.domain import IterDomain
from fuser.ir.faults import Fault
from fuser.ir.tensor import TensorExpr, TensorView, Value
from fuser.symbolic import ONE, DataType, Node, Op
from fuser.symbolic.combiners import Combiner


@dataclass(eq=False, repr=False)
class Pointwise(TensorExpr):
    """A scalar op on operands of one rank, already of the types that `op` takes."""

    op: Op
    arg: tuple[float, float] | None = None  # for the op's node


@dataclass(eq=False, repr=False)
class Copy(TensorExpr):
    """The one operand's values: set, broadcast, squeeze, expand, permute, reshape, slice, full.

    Axes that are removed from the operand or added to the root are unpaired, with index 0.
    """

    removed: tuple[int, ...] = ()
    added: tuple[int, ...] = ()

    def pairs(self, producer: TensorView) -> list[tuple[IterDomain, IterDomain]]:
        kept = (x for axis, x in enumerate(producer.axes) if axis not in self.removed)
        root = (x for axis, x in enumerate(self.output.root) if axis not in self.added)
        return list(zip(kept, root))


@dataclass(eq=False, repr=False)
class Join(TensorExpr):
    """The complex numbers whose real and imaginary parts are the two operands.

    The ways back are copies that change the type: real, imag and view_as_real.
    """


@dataclass(eq=False, repr=False)
class Pad(TensorExpr):
    """The first operand where the root index is in range, and elsewhere the second, a scalar.

    The pieces of a `Cat` have no second operand: nothing looks at their padding.
    """


@dataclass(eq=False, repr=False)
class Cat(TensorExpr):
    """Of pieces padded to the full extent, the first whose end lies past the index on `axis`.

    It selects, because adding the pieces would lose -0.0 and masking them would leak NaN.
    """

    axis: int
    ends: tuple[Node, ...]


@dataclass(eq=False, repr=False)
class Reduce(TensorExpr):
    """The operand folded by `op` (ADD, MUL, MIN or MAX) over the output's reduction IDs.

    These are concrete and not empty, and the output has the operand's type.

    With a Combiner for `op`, the output is a *state*: each element is a tuple. The operands are
    then one state, or a term for each member. Only a `Member` or such a reduction reads a state,
    and it is never in memory.
    """

    op: Op | Combiner
    is_widened: bool = False  # the operand is a Float's square, in Double; a GPU may do without
    is_divided: bool = False  # it makes or adds partial results, and is not to be divided again
    is_product: bool = False  # a contraction: if the operand is a multiply, it fuses with the add

    @property
    def depends_on_order(self) -> bool:
        """If so, all its copies must take the terms in one order, or differ in their bits."""
        ops = self.op.ops if isinstance(self.op, Combiner) else (self.op,)
        return self.output.dtype.is_float and (Op.ADD in ops or Op.MUL in ops)


@dataclass(eq=False, repr=False)
class Leading(Reduce):
    """A fold whose readers may run inside its own loop, and there see its value so far."""


@dataclass(eq=False, repr=False)
class Earlier(Copy):
    """What a `Leading` fold was before this trip of its loop."""


@dataclass(eq=False, repr=False)
class Following(Reduce):
    """A sum that each trip of its loop first multiplies by the second operand."""


@dataclass(eq=False, repr=False)
class Live(TensorExpr):
    """True. A trip of the last loop that it shares may be skipped, if throughout that trip each
    operand has its value among `identities`. What a scalar named `UNKNOWN` holds is not known.
    """

    identities: tuple[float, ...]

    UNKNOWN = "%unknown"


@dataclass(eq=False, repr=False)
class Member(TensorExpr):
    """One member of a state, cast to the output's type."""

    number: int


def folded_axes(tv: TensorView) -> list[IterDomain]:
    """Those that `tv` reduces or scans."""
    if isinstance(tv.definition, Scan):
        return [tv.logical[tv.definition.axis]]
    return [x for x in tv.logical if x.is_reduction]


def operands_of(value: Value, op: Op) -> tuple[Value, ...]:
    """Those of `value` if it is the pointwise `op`, and otherwise none."""
    expr = value.definition if isinstance(value, TensorView) else None
    return expr.operands if isinstance(expr, Pointwise) and expr.op is op else ()


def is_cast(tv: TensorView) -> bool:
    return bool(operands_of(tv, Op.CAST))


def is_sum(tv: TensorView) -> bool:
    return isinstance(tv.definition, Reduce) and tv.definition.op is Op.ADD


def is_state(tv: TensorView) -> bool:
    return isinstance(tv.definition, Reduce) and isinstance(tv.definition.op, Combiner)


@dataclass(eq=False, repr=False)
class Scan(TensorExpr):
    """The running fold of the first operand along `axis`, which is concrete, in its own type.

    It starts from the second operand, a scalar of the `running_type`. A Combiner has one member.
    A scan that is divided into chunks has a third operand, in memory: the scan of their totals,
    whose last axis counts them, and is unpaired.
    """

    op: Op | Combiner
    axis: int
    is_reversed: bool = False  # it starts at the end
    chunk: int = 0  # the length of each, if it is divided

    @property
    def depends_on_order(self) -> bool:
        return self.output.dtype.is_float and self.op not in (Op.MIN, Op.MAX)

    def tile_type(self, simt: bool) -> DataType:
        """In which the terms of one tile are folded. Most GPUs are slow at Double.

        A Float has digits to spare for a half type. But its products would soon overflow.
        """
        dtype, running = self.output.dtype, self.operands[1].dtype
        is_enough = dtype.is_reduced or (simt and dtype is DataType.Float)
        return DataType.Float if is_enough and self.op is not Op.MUL else running

    def pairs(self, producer: TensorView) -> list[tuple[IterDomain, IterDomain]]:
        if producer is self.operands[0]:
            return super().pairs(producer)
        root = self.output.root
        return list(zip(producer.axes, root[: self.axis] + root[self.axis + 1 :]))


@dataclass(eq=False, repr=False)
class Iota(TensorExpr):
    """The index along the output's one axis, as an Int."""


@dataclass(eq=False, repr=False)
class Check(TensorExpr):
    """The operand's Bools. A false one also sets the flag, and so the call raises `fault`."""

    fault: Fault
    # All that it must protect is a store, which a bad value turns off.
    is_gate: bool = field(default=False, kw_only=True)


@dataclass(eq=False, repr=False)
class CheckIndex(Check):
    """An Int tensor clamped to [0, extent). A value outside is the fault."""

    extent: Node


@dataclass(eq=False, repr=False)
class Gather(TensorExpr):
    """The first operand, read along `axis` at the values of the second, which are in range.

    That axis of the source is unpaired, so the source must be in memory.
    """

    axis: int

    def pairs(self, producer: TensorView) -> list[tuple[IterDomain, IterDomain]]:
        pairs = super().pairs(producer)
        if producer is self.operands[0]:
            del pairs[self.axis]
        return pairs


class Repeats(Enum):
    """How a store copes with several values for one place."""

    absent = "there are none, or they are equal"
    ordered = "one thread takes them in turn"
    atomic = "each is combined by an atomic"


@dataclass(eq=False, repr=False)
class Scatter(TensorExpr):
    """The last operand, stored in a part of some memory: by the output's strides, from `offset`.

    A first operand gives each element's position along `axis`, of `extent` in all, and one with a
    negative position is not stored. `op` combines it with what is there. Nothing reads the output.
    """

    offset: Node
    axis: int | None = None
    extent: Node = ONE
    op: Op | None = None
    repeats: Repeats = Repeats.absent
    has_owners: bool = False  # its first axis has no stride, and only shares out the places


@dataclass(eq=False, repr=False)
class Delegated(TensorExpr):
    """What the routine `name` of the arrays' own library makes of the operands, all tensors.

    No axis is paired, so the operands and the result must be in memory.
    """

    options: Mapping[str, Any]

    def pairs(self, producer: TensorView) -> list[tuple[IterDomain, IterDomain]]:
        return []


@dataclass(eq=False, repr=False)
class Put(Delegated):
    """The first operand, with the third put at the second, an index along the option `axis`.

    `op` combines each value with what is there. Like a product, it only starts as a library call.
    """

    op: Op | None
    any_order: bool  # floats may be added by atomics, as PyTorch adds them
    widens: bool  # a half type is combined in Float, and rounded once

    @property
    def axis(self) -> int:
        return int(self.options["axis"])

    @property
    def tensors(self) -> list[TensorView]:
        return [x for x in self.operands if isinstance(x, TensorView)]

    @property
    def index(self) -> TensorView:
        return self.tensors[1]
