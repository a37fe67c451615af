"""Integer expressions seen as polynomials, and the one node that spells each polynomial.

A polynomial maps monomials to non-zero coefficients. A monomial is a sorted tuple of *atoms*:
nodes that are not sums or products, or that might wrap around. The empty monomial holds the
constant. Polynomials are shared, so none is changed once it has been returned.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from fuser.symbolic.dtype import DataType
from fuser.symbolic.node import Node, const, node
from fuser.symbolic.ranges import Range, bounds, may_wrap, product
from fuser.symbolic.table import RING, Op

Monomial = tuple[Node, ...]
Polynomial = dict[Monomial, int]

# Looking up a member of an Enum is slow, and these are on every compile's hottest path.
_ADD, _SUB, _MUL, _NEG, _CONST, _INDEX = Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.CONST, DataType.Index

# A larger product stays an atom, or repeated squaring would take exponential time.
_MOST_TERMS, _HIGHEST_DEGREE = 512, 32

_order = attrgetter("order")


def polynomial(root: Node) -> Polynomial:
    stack = [root]
    while root.cached_polynomial is None:
        current = stack.pop()
        if current.cached_polynomial is not None:
            continue
        if not _expands(current):
            is_number = current.op is _CONST and current.dtype.is_integer
            current.cached_polynomial = constant(current.arg) if is_number else {(current,): 1}
            continue
        first, last = current.operands[0], current.operands[-1]
        if first.cached_polynomial is None or last.cached_polynomial is None:
            stack += (current, first, last)
        else:
            current.cached_polynomial = _expand(
                current, first.cached_polynomial, last.cached_polynomial
            )
    return root.cached_polynomial


def _expands(root: Node) -> bool:
    if root.op not in RING or root.lanes > 1:
        return False
    return root.dtype is _INDEX or (root.dtype.is_integer and not may_wrap(root))


def _expand(root: Node, p: Polynomial, q: Polynomial) -> Polynomial:
    if root.op is _NEG:
        return scale(p, -1)
    if root.op is not _MUL:
        return add(p, q, 1 if root.op is _ADD else -1)
    if as_constant(p) is None and as_constant(q) is None:
        degree = max(map(len, p)) + max(map(len, q))
        if len(p) * len(q) > _MOST_TERMS or degree > _HIGHEST_DEGREE:
            return {(root,): 1}
    return multiply(p, q)


def spell(p: Polynomial, dtype: DataType = DataType.Index) -> Node:
    """The canonical node of `p`: added terms, then subtracted ones, then the constant."""
    total = None
    for monomial, coefficient in sorted_terms(p):
        term = monomial[0]
        for atom in monomial[1:]:
            term = node(_MUL, dtype, (term, atom))
        size = coefficient if total is None else abs(coefficient)
        if size == -1:
            term = node(_NEG, dtype, (term,))
        elif size != 1:
            term = node(_MUL, dtype, (term, const(size, dtype)))
        if total is None:
            total = term
        else:
            total = node(_ADD if coefficient > 0 else _SUB, dtype, (total, term))
    if total is None:
        return const(p.get((), 0), dtype)
    return node(_ADD, dtype, (total, const(p[()], dtype))) if () in p else total


def sorted_terms(p: Polynomial) -> list[tuple[Monomial, int]]:
    """The terms other than the constant, in canonical order."""
    terms = [term for term in p.items() if term[0]]
    if len(terms) > 1:
        terms.sort(key=_term_order)
    return terms


def _term_order(term: tuple[Monomial, int]) -> tuple[Any, ...]:
    monomial, coefficient = term
    if len(monomial) == 1:
        return coefficient < 0, monomial[0].order
    return coefficient < 0, *map(_order, monomial)


def constant(value: int) -> Polynomial:
    return {(): value} if value else {}


def as_constant(p: Polynomial) -> int | None:
    return p.get(()) if len(p) == 1 else None if p else 0


def without(p: Polynomial, monomial: Monomial) -> Polynomial:
    rest = p.copy()
    rest.pop(monomial, None)
    return rest


def add(p: Polynomial, q: Polynomial, times: int = 1) -> Polynomial:
    """`p + times * q`."""
    total = p.copy()
    for monomial, coefficient in q.items():
        if coefficient := total.get(monomial, 0) + times * coefficient:
            total[monomial] = coefficient
        else:
            total.pop(monomial, None)
    return total


def offset(p: Polynomial, value: int) -> Polynomial:
    return add(p, {(): value}) if value else p


def scale(p: Polynomial, factor: int) -> Polynomial:
    return {monomial: factor * coefficient for monomial, coefficient in p.items()} if factor else {}


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    if (factor := as_constant(q)) is not None:
        return scale(p, factor)
    if (factor := as_constant(p)) is not None:
        return scale(q, factor)
    total: Polynomial = {}
    for left, a in p.items():
        for right, b in q.items():
            monomial = tuple(sorted(left + right, key=_order))
            total[monomial] = total.get(monomial, 0) + a * b
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def cancel(monomial: Monomial, factor: Monomial) -> Monomial | None:
    """`monomial / factor`, if that is a monomial."""
    rest = list(monomial)
    for atom in factor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def divide(p: Polynomial, d: Polynomial) -> tuple[Polynomial, Polynomial]:
    """`whole` and `rest` with `p == whole * d + rest`, taking out the evident multiples of `d`.

    A term that is `d` but for its coefficient is reduced too, so that equal residues look alike.
    """
    if len(d) > 1:
        return _long_division(p, d)
    ((factor, divisor),) = d.items()
    whole: Polynomial = {}
    rest: Polynomial = {}
    for monomial, coefficient in p.items():
        times, left = divmod(coefficient, divisor)
        reduced = cancel(monomial, factor) if factor else monomial
        if reduced is None or (left and reduced):
            rest[monomial] = coefficient
            continue
        if times:
            whole[reduced] = times
        if left:
            rest[monomial] = left
    return whole, rest


def _long_division(p: Polynomial, d: Polynomial) -> tuple[Polynomial, Polynomial]:
    leading = max(d, key=lambda monomial: (len(monomial), *map(_order, monomial)))
    whole: Polynomial = {}
    rest = p
    while step := divide(rest, {leading: d[leading]})[0]:
        whole, rest = add(whole, step), add(rest, multiply(step, d), -1)
    # Unless terms went away, the multiple was not there: `a*N` is no better as `a*(N+1) - a`.
    return (whole, rest) if len(rest) < len(p) else ({}, p)


def interval(p: Polynomial) -> Range:
    low: float = 0
    high: float = 0
    for monomial, coefficient in p.items():
        term = (monomial[0].cached_bounds or bounds(monomial[0])) if monomial else (1, 1)
        for atom in monomial[1:]:
            term = product(term, bounds(atom))
        least, greatest = term if coefficient > 0 else term[::-1]
        low += coefficient * least
        high += coefficient * greatest
    return low, high
