"""Patterns over nodes, written with ordinary operators, after tinygrad's UPat.

A pattern compiles to a closure that returns *every* way to bind its names, so a rule that
declines one binding is offered the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fuser.symbolic.dtype import DataType
from fuser.symbolic.node import Node, Number
from fuser.symbolic.table import COMMUTATIVE, Kind, Op

Bindings = dict[str, Node]
Matcher = Callable[[Node, Bindings], list[Bindings]]

_ANY_ARG: Any = object()


@dataclass(frozen=True, eq=False)
class Pattern:
    """A description of nodes; a field left out constrains nothing.

    `operands` is a tuple to match in order, a list to match in any order, or one pattern that
    all must match. A name that appears twice must bind the same node.
    """

    op: Op | Iterable[Op] | None = None
    dtype: DataType | Iterable[DataType] | None = None
    operands: tuple[Pattern, ...] | list[Pattern] | Pattern | None = None
    arg: Any = _ANY_ARG
    name: str | None = None
    lanes: int | None = None
    extras: bool = False  # whether the node may have more operands than are listed
    test: Callable[[Node], bool] | None = None

    @staticmethod
    def constant(name: str | None = None, value: Number | None = None) -> Pattern:
        """A constant or its SPLAT, equal to `value` if that is given."""

        def test(node: Node) -> bool:
            found = node.uniform_value
            return found is not None and (value is None or found == value)

        return Pattern((Op.CONST, Op.SPLAT), name=name, test=test)

    def named(self, name: str) -> Pattern:
        return replace(self, name=name)

    @cached_property
    def ops(self) -> frozenset[Op] | None:
        if self.op is None:
            return None
        return frozenset([self.op] if isinstance(self.op, Op) else self.op)

    @cached_property
    def dtypes(self) -> frozenset[DataType] | None:
        if self.dtype is None:
            return None
        return frozenset([self.dtype] if isinstance(self.dtype, DataType) else self.dtype)

    def admits(self, op: Op, dtype: DataType, lanes: int) -> bool:
        """Whether a node of this op, type and width could match."""
        return (
            (self.ops is None or op in self.ops)
            and (self.dtypes is None or dtype in self.dtypes)
            and self.lanes in (None, lanes)
        )

    def admits_operands(self, ops: Sequence[Op]) -> bool:
        """Whether a node whose first operands have these ops could match."""
        listed = self.operands
        if isinstance(listed, Pattern):
            listed = (listed,) * len(ops)
        if listed is None or (isinstance(listed, list) and (self.extras or len(listed) > len(ops))):
            return True
        orders = itertools.permutations(listed) if isinstance(listed, list) else [listed]
        return any(
            all(x.ops is None or op in x.ops for x, op in zip(order, ops)) for order in orders
        )

    def match(self, node: Node) -> list[Bindings]:
        return self.matcher(node, {})

    @cached_property
    def matcher(self) -> Matcher:
        ops, dtypes, lanes, name, test = self.ops, self.dtypes, self.lanes, self.name, self.test
        arg, match_operands = self.arg, self._operand_matcher()

        def match(node: Node, bound: Bindings) -> list[Bindings]:
            if (
                (ops is not None and node.op not in ops)
                or (dtypes is not None and node.dtype not in dtypes)
                or (lanes is not None and node.lanes != lanes)
                or (arg is not _ANY_ARG and not _same_arg(node.arg, arg))
                or (test is not None and not test(node))
            ):
                return []
            if name is not None:
                if bound.get(name, node) is not node:
                    return []
                bound = {**bound, name: node}
            return [bound] if match_operands is None else match_operands(node, bound)

        return match

    def _operand_matcher(self) -> Matcher | None:
        if self.operands is None:
            return None
        if isinstance(self.operands, Pattern):
            repeated = itertools.repeat(self.operands.matcher)
            return lambda node, bound: _match_each(repeated, node.operands, bound)

        matchers = [operand.matcher for operand in self.operands]
        count, extras, ordered = len(matchers), self.extras, isinstance(self.operands, tuple)

        def match(node: Node, bound: Bindings) -> list[Bindings]:
            operands = node.operands
            if len(operands) < count or (len(operands) > count and not extras):
                return []
            if ordered:
                return _match_each(matchers, operands, bound)
            found = []
            for arrangement in itertools.permutations(operands, count):
                found += _match_each(matchers, arrangement, bound)
            return found

        return match

    def apply(self, op: Op, *others: Pattern | Number) -> Pattern:
        """The pointwise `op` of this and `others`, in any order if it commutes."""
        operands = [self, *map(_as_pattern, others)]
        dtype = next((x.dtype for x in operands if x.dtype is not None), None)
        return Pattern(
            op,
            DataType.Bool if op.kind is Kind.COMPARISON else dtype,
            operands if op in COMMUTATIVE else tuple(operands),
        )

    def where(self, then: Pattern | Number, otherwise: Pattern | Number) -> Pattern:
        return Pattern(Op.WHERE, operands=(self, _as_pattern(then), _as_pattern(otherwise)))

    def __add__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.SUB, other)

    def __rsub__(self, other: Number) -> Pattern:
        return _as_pattern(other).apply(Op.SUB, self)

    def __mul__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.MUL, other)

    def __truediv__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.DIV, other)

    def __floordiv__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.FLOORDIV, other)

    def __mod__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.FLOORMOD, other)

    def __and__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.AND, other)

    def __or__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.OR, other)

    def __xor__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.XOR, other)

    def __lshift__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.SHL, other)

    def __rshift__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.SHR, other)

    def __lt__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.LT, other)

    def __le__(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.LE, other)

    def __gt__(self, other: Pattern | Number) -> Pattern:
        return _as_pattern(other).apply(Op.LT, self)

    def __ge__(self, other: Pattern | Number) -> Pattern:
        return _as_pattern(other).apply(Op.LE, self)

    def eq(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.EQ, other)

    def ne(self, other: Pattern | Number) -> Pattern:
        return self.apply(Op.NE, other)

    def __neg__(self) -> Pattern:
        return self.apply(Op.NEG)

    def __invert__(self) -> Pattern:
        return self.apply(Op.NOT)

    __radd__, __rmul__ = __add__, __mul__


def _as_pattern(value: Pattern | Number) -> Pattern:
    return value if isinstance(value, Pattern) else Pattern.constant(value=value)


def _same_arg(a: Any, b: Any) -> bool:
    # Text tells 0.0 from -0.0, and equates NaNs.
    return repr(a) == repr(b) if type(a) is type(b) is float else bool(a == b)


def _match_each(
    matchers: Iterable[Matcher], nodes: Iterable[Node], bound: Bindings
) -> list[Bindings]:
    found = [bound]
    for matcher, node in zip(matchers, nodes):
        if len(found) == 1:
            found = matcher(node, found[0])
        else:
            found = [after for before in found for after in matcher(node, before)]
        if not found:
            break
    return found
