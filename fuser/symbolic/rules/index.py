"""Scalar `Index` arithmetic, which never wraps and so has canonical forms.

Equal polynomials become one node, with the constant outermost. Every ordering becomes
`polynomial < constant`, and every equation `polynomial == constant`.
"""

from __future__ import annotations

import math

from fuser.symbolic.division import (
    common_factors,
    has_positive_divisor,
    quotient,
    recombine,
    remainder,
    split_digits,
)
from fuser.symbolic.dtype import DataType
from fuser.symbolic.inequality import is_negative, is_nonnegative
from fuser.symbolic.node import FALSE, ONE, TRUE, ZERO, Node, apply, const, node
from fuser.symbolic.pattern import Pattern
from fuser.symbolic.polynomial import (
    Polynomial,
    add,
    as_constant,
    divide,
    multiply,
    offset,
    polynomial,
    scale,
    spell,
    without,
)
from fuser.symbolic.ranges import bounds
from fuser.symbolic.rewrite import RuleSet, rule
from fuser.symbolic.table import RING, Op


def _index(*ops: Op) -> Pattern:
    return Pattern(ops, DataType.Index, lanes=1, name="root")


def _comparison(*ops: Op) -> Pattern:
    return Pattern(ops, lanes=1, name="root", test=lambda x: x.operands[0].dtype is DataType.Index)


ALGEBRA = _index(*RING, Op.FLOORDIV, Op.FLOORMOD)  # the nodes whose form these rules alone decide


def difference(root: Node) -> Polynomial:
    """The first operand of `root` minus the second."""
    return add(polynomial(root.operands[0]), polynomial(root.operands[1]), -1)


def canonical(p: Polynomial) -> Node:
    """The one node for `p`, with neighbouring digits joined."""
    while (joined := recombine(p)) is not None:
        p = joined
    root = spell(p)
    if root.cached_simplified is root:
        return root
    # Every part of a canonical sum is canonical, and no other rule applies to it. Saying so
    # spares the engine from collecting the terms of each partial sum again.
    if all(atom.cached_simplified is atom for monomial in p for atom in monomial):
        parts = [root]
        for part in parts:
            if part.cached_simplified is None:
                part.cached_simplified = part
                parts += part.operands
    return root


@rule(_index(*RING))
def collect_terms(root: Node) -> Node:
    return canonical(polynomial(root))


@rule(_index(Op.FLOORDIV))
def reduce_quotient(root: Node) -> Node:
    return canonical(quotient(*map(polynomial, root.operands)))


@rule(_index(Op.FLOORMOD))
def reduce_remainder(root: Node) -> Node:
    return canonical(remainder(*map(polynomial, root.operands)))


@rule(_index(Op.TRUNCDIV, Op.TRUNCMOD))
def truncation_is_floor(root: Node) -> Node | None:
    """The two differ on a negative dividend or divisor."""
    x, d = root.operands
    if bounds(x)[0] < 0 or bounds(d)[0] <= 0:
        return None
    return x // d if root.op is Op.TRUNCDIV else x % d


@rule(_index(Op.MIN, Op.MAX))
def choose_by_proof(root: Node) -> Node | None:
    a, b = root.operands
    gap = difference(root)
    if is_nonnegative(gap):
        return a if root.op is Op.MAX else b
    if is_nonnegative(scale(gap, -1)):
        return b if root.op is Op.MAX else a
    return None


@rule(_index(Op.LOOP, Op.HARDWARE))
def single_trip(root: Node) -> Node | None:
    """A variable that might have no trips must stay: its loop still has to be skipped."""
    return ZERO if root.operands[0] is ONE else None


@rule(_index(Op.WITHIN))
def narrow_within(root: Node) -> Node | None:
    """Drop a promise that adds nothing, and keep low digits, such as lanes, outside of one."""
    extent, value = map(polynomial, root.operands)
    excess = add(value, extent, -1)
    if as_constant(value) is not None or (is_nonnegative(value) and is_negative(excess)):
        return root.operands[1]
    digits = split_digits(value, [extent, *common_factors(value, extent)]) if extent else None
    if digits is None or digits.radix == {(): 1}:
        return None
    inner = (spell(divide(extent, digits.radix)[0]), spell(digits.high))
    return node(Op.WITHIN, root.dtype, inner) * spell(digits.radix) + spell(digits.low)


@rule(_comparison(Op.LT, Op.LE))
def reduce_ordering(root: Node) -> Node:
    low, high = bounds(root)
    if low == high:
        return TRUE if low else FALSE
    p = offset(difference(root), -1 if root.op is Op.LE else 0)  # the claim is p < 0
    while True:
        if is_nonnegative(p):
            return FALSE
        if is_negative(p):
            return TRUE
        simpler = _without_low_digits(p) or _without_division(p)
        if simpler is None:
            return canonical(without(p, ())) < const(-p.get((), 0))
        p = simpler


def _without_low_digits(p: Polynomial) -> Polynomial | None:
    """Only the high digits decide a sign: `16*v + lane < 64` is `v < 4`."""
    size = 0
    for coefficient in sorted((abs(k) for monomial, k in p.items() if monomial), reverse=True):
        size, previous = math.gcd(size, coefficient), size
        if size not in (1, previous) and (digits := split_digits(p, [{(): size}])):
            return digits.high
    # Likewise `a*N + v < M*N` is `a < M`.
    if sum(len(monomial) > 1 for monomial in p) > 1:
        digits = split_digits(p, common_factors(p, {}))
        return digits.high if digits else None
    return None


def _without_division(p: Polynomial) -> Polynomial | None:
    """`x // d < n` is `x < d*n`, which pays if `n` does not change from trip to trip."""
    terms = [monomial for monomial in p if monomial]
    if len(terms) > 1:
        terms = [m for m in terms if any(x.op is not Op.VAR for atom in m for x in atom.free)]
    if len(terms) != 1 or len(terms[0]) != 1 or abs(p[terms[0]]) != 1:
        return None
    (atom,) = terms[0]
    if atom.op is not Op.FLOORDIV or not has_positive_divisor(atom):
        return None
    x, d = map(polynomial, atom.operands)
    rest = multiply(without(p, (atom,)), d)
    return add(rest, x) if p[atom,] > 0 else add(add(rest, offset(d, -1)), x, -1)


@rule(_comparison(Op.EQ, Op.NE))
def reduce_equation(root: Node) -> Node:
    p = difference(root)
    if not p:
        return const(root.op is Op.EQ, DataType.Bool)
    varying, target = without(p, ()), -p.get((), 0)
    size = math.gcd(*varying.values())
    if is_negative(p) or is_negative(scale(p, -1)) or target % size:
        return const(root.op is Op.NE, DataType.Bool)
    if varying[max(varying, key=lambda monomial: [atom.order for atom in monomial])] < 0:
        size = -size
    return apply(root.op, spell(divide(varying, {(): size})[0]), const(target // size))


RULES = RuleSet(
    [
        collect_terms,
        reduce_quotient,
        reduce_remainder,
        truncation_is_floor,
        choose_by_proof,
        single_trip,
        narrow_within,
        reduce_ordering,
        reduce_equation,
    ]
)
