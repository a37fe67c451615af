"""Floor division and remainder of polynomials: the algebra of splits and merges.

Think of an index as a number in a mixed radix. A split writes digits, `x // d` and `x % d` read
them, and a merge puts them together again. The normal form of a run of digits is `(x // a) % b`,
with every multiple of the divisor, and every term too small to carry, taken out of `x`.

Division by zero gives zero, so most laws need a divisor that is known to be positive.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fuser.symbolic.dtype import DataType
from fuser.symbolic.inequality import is_negative, is_nonnegative
from fuser.symbolic.node import Node, node
from fuser.symbolic.polynomial import (
    Monomial,
    Polynomial,
    add,
    as_constant,
    cancel,
    divide,
    interval,
    multiply,
    offset,
    polynomial,
    scale,
    sorted_terms,
    spell,
    without,
)
from fuser.symbolic.ranges import bounds
from fuser.symbolic.table import Op

_DIV, _MOD = Op.FLOORDIV, Op.FLOORMOD


class Digits(NamedTuple):
    """A value as `high * radix + low`, with `0 <= low < radix`."""

    high: Polynomial
    radix: Polynomial
    low: Polynomial


def quotient(p: Polynomial, d: Polynomial) -> Polynomial:
    """`p // d`."""
    if not p or not d:
        return {}
    least, greatest = interval(d)
    if greatest < 0:
        return quotient(scale(p, -1), scale(d, -1))
    if digits := split_digits(p, [d]):
        return digits.high
    if least <= 0:
        return _atom(_DIV, p, d)
    whole, rest = divide(p, d)
    return add(whole, _reduced_quotient(rest, d)) if rest else whole


def _reduced_quotient(p: Polynomial, d: Polynomial) -> Polynomial:
    # (16*v + lane) // 48 is v // 3.
    if digits := split_digits(p, common_factors(p, d)):
        return quotient(digits.high, divide(d, digits.radix)[0])
    for atom in _unit_atoms(p):
        if atom.op not in (_DIV, _MOD) or not has_positive_divisor(atom):
            continue
        x, a = map(polynomial, atom.operands)
        # (x // a + y) // d is (x + a*y) // (a*d).
        if atom.op is _DIV:
            return quotient(add(x, multiply(a, without(p, (atom,)))), multiply(a, d))
        # (x % (d*b)) // d is (x // d) % b.
        b, left = divide(a, d)
        if len(p) == 1 and not left:
            return remainder(quotient(x, d), b)
    return _atom(_DIV, p, d)


def remainder(p: Polynomial, d: Polynomial) -> Polynomial:
    """`p % d`."""
    if not p or not d:
        return {}
    least, greatest = interval(d)
    if greatest < 0:
        return scale(remainder(scale(p, -1), scale(d, -1)), -1)
    if digits := split_digits(p, [d]):
        return digits.low
    p = divide(p, d)[1]
    if not p:
        return {}
    if least <= 0:
        return _atom(_MOD, p, d)
    # (k * (x % a) + y) % d is (k*x + y) % d if d divides k*a.
    for monomial, k in sorted_terms(p):
        atom = monomial[0]
        if len(monomial) == 1 and atom.op is _MOD and has_positive_divisor(atom):
            x, a = map(polynomial, atom.operands)
            if not divide(scale(a, k), d)[1]:
                return remainder(add(without(p, monomial), x, k), d)
    # (16*v + lane) % 48 is 16 * (v % 3) + lane.
    if digits := split_digits(p, common_factors(p, d)):
        high = remainder(digits.high, divide(d, digits.radix)[0])
        return add(multiply(high, digits.radix), digits.low)
    return _atom(_MOD, p, d)


def split_digits(p: Polynomial, radices: Iterable[Polynomial]) -> Digits | None:
    """Split `p` at the first of `radices` where that takes no division at run time."""
    for radix in radices:
        whole, rest = divide(p, radix)
        carry = _period(rest, radix)
        if carry is not None:
            return Digits(offset(whole, carry), radix, add(rest, radix, -carry) if carry else rest)
    return None


def _period(p: Polynomial, d: Polynomial) -> int | None:
    """The `k` with `k*d <= p < (k+1)*d` throughout, which also proves `d` positive."""
    if (size := as_constant(d)) is not None:
        low, high = interval(p)
        return int(low // size) if high - low < size and low // size == high // size else None
    if is_nonnegative(p):
        return 0 if is_negative(add(p, d, -1)) else None
    return -1 if is_negative(p) and is_nonnegative(add(p, d)) else None


def common_factors(p: Polynomial, d: Polynomial) -> Iterator[Polynomial]:
    """The proper factors that `d` shares with ever more of the largest terms of `p`.

    Zero is a multiple of everything, so an empty `d` leaves `p` alone to choose them.
    """
    atoms, size = None, 0
    for monomial, coefficient in d.items():
        atoms, size = _shared(atoms, monomial), math.gcd(size, coefficient)
    terms = sorted_terms(p)
    # Against a constant, a term is as large as its coefficient.
    terms.sort(key=lambda term: (0 if atoms == () else -len(term[0]), -abs(term[1])))
    previous = d
    for monomial, coefficient in terms:
        atoms, size = _shared(atoms, monomial), math.gcd(size, coefficient)
        if size == 1 and not atoms:
            return
        factor = {atoms: size}
        if factor != previous:
            yield factor
        previous = factor


def _shared(a: Monomial | None, b: Monomial) -> Monomial:
    if a is None:
        return b
    return tuple(atom for i, atom in enumerate(a) if a[:i].count(atom) < b.count(atom)) if a else a


def recombine(p: Polynomial) -> Polynomial | None:
    """Join one pair of neighbouring digits, `k*d*high + k*(x % d)`, if `p` holds any."""
    digits = [(m, atom) for m in p for atom in m if atom.op is _MOD or atom.op is _DIV]
    if len(digits) < 2:
        return None
    digits.sort(key=lambda digit: digit[1].order)
    for monomial, low in digits:
        if low.op is not _MOD or not has_positive_divisor(low):
            continue
        weight = {cancel(monomial, (low,)) or (): p[monomial]}
        high_weight = multiply(weight, polynomial(low.operands[1]))
        for term, high in digits:
            if high is low or p[term] not in high_weight.values():
                continue
            upper = multiply(high_weight, {(high,): 1})
            if upper.items() <= p.items() and (joined := _join(high, low)) is not None:
                return add(add(without(p, monomial), upper, -1), multiply(weight, joined))
    return None


@functools.lru_cache(maxsize=1024)
def _join(high: Node, low: Node) -> Polynomial | None:
    """`d*high + low`, where `low` is `x % d`, if that has fewer digits."""
    x, d = map(polynomial, low.operands)
    y, b = map(polynomial, high.operands)
    # Either digit may have lost terms that the other kept, so each is derived from the other.
    excess = as_constant(add({(high,): 1}, quotient(x, d), -1))
    if excess is not None:
        return add(x, d, excess)
    if high.op is _DIV:
        return y if b == d and remainder(y, d) == {(low,): 1} else None
    # d * (y % b) + low is (d*y + low) % (d*b), which helps if `low` joins a term of `y`.
    for atom in _unit_atoms(y) if has_positive_divisor(high) else ():
        if atom.op is _DIV and (joined := _join(atom, low)) is not None:
            return remainder(add(multiply(without(y, (atom,)), d), joined), multiply(d, b))
    return None


def has_positive_divisor(atom: Node) -> bool:
    return bounds(atom.operands[1])[0] > 0


def _unit_atoms(p: Polynomial) -> list[Node]:
    """The atoms that are terms by themselves."""
    return [monomial[0] for monomial, k in sorted_terms(p) if k == 1 and len(monomial) == 1]


def _atom(op: Op, p: Polynomial, d: Polynomial) -> Polynomial:
    return {(node(op, DataType.Index, (spell(p), spell(d))),): 1}
