"""Questions that schedulers and lowering ask about indices and conditions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

from fuser.symbolic.node import TRUE, Node
from fuser.symbolic.polynomial import add, constant, divide, interval, polynomial, spell
from fuser.symbolic.rules.logic import links
from fuser.symbolic.simplify import simplify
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
    p = polynomial(index)
    varying = {m: k for m, k in p.items() if any(variable in atom.free for atom in m)}
    fixed = add(p, varying, -1)
    return simplify(spell(fixed, index.dtype)), simplify(spell(varying, index.dtype))


def conjuncts(condition: Node) -> list[Node]:
    """The conditions that `condition` joins with AND; none for TRUE."""
    return [member for member in links(condition, Op.AND) if member is not TRUE]


def conjunction(conditions: Iterable[Node]) -> Node:
    members = [x for x in dict.fromkeys(conditions) if x is not TRUE]
    return simplify(functools.reduce(operator.and_, members)) if members else TRUE
