"""Proofs that a polynomial is never negative, beyond what intervals can show.

Intervals forget that `i` in `loop("i", N)` is below this very `N`. So atoms are eliminated one
at a time, outermost first, each replaced by the symbolic bound at which the polynomial is least.
A failed proof means "unknown", never "negative".
"""

from __future__ import annotations

from math import inf

from fuser.symbolic.node import Node
from fuser.symbolic.polynomial import (
    Polynomial,
    add,
    constant,
    divide,
    interval,
    multiply,
    offset,
    polynomial,
    scale,
)
from fuser.symbolic.ranges import bounds
from fuser.symbolic.table import BOUNDED, Op

_MOST_ELIMINATIONS = 24  # along one branch of a proof, which bounds its time
_BRANCH_COST = 4  # MIN and MAX split a proof in two, so fewer of them are allowed


def is_nonnegative(p: Polynomial, budget: int = _MOST_ELIMINATIONS) -> bool:
    low, high = interval(p)
    if low >= 0:
        return True
    if high < 0 or budget <= 0:
        return False
    atom = _outermost_correlated_atom(p)
    if atom is None:
        return False

    # p == slope * atom + rest, which is monotonic in the atom if the slope keeps one sign.
    slope, rest = divide(p, {(atom,): 1})
    rising = is_nonnegative(slope, budget // 2)
    if not rising and not is_nonnegative(scale(slope, -1), budget // 2):
        return False

    def holds_at(value: Polynomial, cost: int = 1) -> bool:
        return is_nonnegative(add(rest, multiply(slope, value)), budget - cost)

    if atom.op in (Op.MIN, Op.MAX):
        # The atom is one of its operands, and lies to one side of both.
        quantifier = any if rising == (atom.op is Op.MAX) else all
        return quantifier(holds_at(polynomial(x), _BRANCH_COST) for x in atom.operands)
    if atom.op in BOUNDED and not rising:
        return holds_at(offset(polynomial(atom.operands[0]), -1))
    if atom.op in (Op.FLOORDIV, Op.FLOORMOD) and bounds(atom.operands[1])[0] > 0:
        x, d = map(polynomial, atom.operands)
        largest_remainder = offset(d, -1)
        if atom.op is Op.FLOORDIV:
            # d * atom lies in [x - (d-1), x], and an integer p is >= 0 if d*p + (d-1) is.
            multiple = add(x, largest_remainder, -1) if rising else x
            scaled = add(multiply(rest, d), multiply(slope, multiple))
            return is_nonnegative(add(scaled, largest_remainder), budget - 1)
        if not rising:
            return holds_at(largest_remainder, _BRANCH_COST) or (
                bounds(atom.operands[0])[0] >= 0 and holds_at(x, _BRANCH_COST)
            )
    end = bounds(atom)[0 if rising else 1]
    return abs(end) != inf and holds_at(constant(int(end)))


def is_negative(p: Polynomial) -> bool:
    return is_nonnegative(add({(): -1}, p, -1))


def _outermost_correlated_atom(p: Polynomial) -> Node | None:
    """The last atom that shares a variable with another. With none, intervals were exact."""
    seen: set[Node] = set()
    shared: set[Node] = set()
    for monomial in p:
        for atom in monomial:
            shared |= seen & atom.free
            seen |= atom.free
    if not shared:
        return None
    atoms = (atom for monomial in p for atom in monomial if not shared.isdisjoint(atom.free))
    return max(atoms, key=lambda atom: atom.order)
