"""Questions that schedulers and lowering ask about indices and conditions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

from fuser.symbolic.dtype import DataType
from fuser.symbolic.node import TRUE, Node
from fuser.symbolic.polynomial import (
    Polynomial,
    add,
    constant,
    divide,
    interval,
    multiply,
    polynomial,
    spell,
)
from fuser.symbolic.ranges import bounds
from fuser.symbolic.rules.index import canonical
from fuser.symbolic.rules.logic import links
from fuser.symbolic.simplify import simplify, substitute
from fuser.symbolic.table import Op


def proves(condition: Node) -> bool:
    """Whether `condition` is known to hold always. False means only that no proof was found."""
    return simplify(condition).uniform_value is True


def const_factor(value: Node) -> int:
    """A number that divides every value of an integer node; 0 if that is always zero."""
    return math.gcd(*polynomial(simplify(value)).values())


def divides(value: Node, divisor: Node | int) -> Node | None:
    """`value / divisor`, if the division is known to be exact."""
    d = polynomial(simplify(divisor)) if isinstance(divisor, Node) else constant(divisor)
    low, high = interval(d)
    if low <= 0 <= high:
        return None
    whole, rest = divide(polynomial(simplify(value)), d)
    return None if rest else simplify(spell(whole, value.dtype))


def split_constant(index: Node) -> tuple[Node, int]:
    """`rest` and `c` with `index == rest + c`. Indices a constant apart have the same `rest`."""
    index = simplify(index)
    if index.is_const:
        return index.like(0), index.arg
    if index.op is Op.ADD and index.operands[1].is_const:
        return index.operands[0], index.operands[1].arg
    return index, 0


def split_terms(index: Node, variable: Node) -> tuple[Node, Node]:
    """The sum of the terms of `index` that are free of `variable`, and the sum of the others."""
    index = simplify(index)
    if variable not in index.free:
        return index, index.like(0)
    if index is variable:
        return index.like(0), index
    p = polynomial(index)
    varying = {m: k for m, k in p.items() if any(variable in atom.free for atom in m)}
    fixed = add(p, varying, -1)
    return _simplified(fixed, index.dtype), _simplified(varying, index.dtype)


def split_step(index: Node, variable: Node) -> tuple[Node, int]:
    """`rest` and a number `step` with `index == rest + step * variable`; failing that, step 0."""
    rest, part = split_terms(index, variable)
    step = substitute(part, {variable: variable.like(1)})
    is_linear = step.is_const and part is simplify(variable * step)
    return (rest, step.arg) if is_linear else (index, 0)


def highest_over(index: Node, variables: Iterable[Node]) -> Node | None:
    """An upper bound on `index` for all values of `variables`, in terms of its other variables."""
    for variable in sorted(index.free.intersection(variables), key=lambda x: x.order):
        index, part = split_terms(index, variable)
        if not math.isfinite(highest := bounds(part)[1]):
            return None
        index = simplify(index + highest)
    return index


def _simplified(p: Polynomial, dtype: DataType) -> Node:
    """`canonical` marks what it spells as simplified, which spares a visit to each partial sum."""
    return simplify(canonical(p) if dtype is DataType.Index else spell(p, dtype))


def conjuncts(condition: Node) -> list[Node]:
    """The conditions that `condition` joins with AND; none for TRUE."""
    return [member for member in links(condition, Op.AND) if member is not TRUE]


def weighted_sum(terms: Iterable[tuple[Node, Node]]) -> Node:
    """The simplified sum of products of Index nodes, with no node made for any partial sum."""
    total: Polynomial = {}
    for value, weight in terms:
        total = add(total, multiply(polynomial(simplify(value)), polynomial(simplify(weight))))
    return _simplified(total, DataType.Index)


def conjunction(conditions: Iterable[Node]) -> Node:
    members = [x for x in dict.fromkeys(conditions) if x is not TRUE]
    return simplify(functools.reduce(operator.and_, members)) if members else TRUE
