"""How large integers can get, as a polynomial in the symbols.

Intervals forget that `i // n`, for `i` below `m * n`, is below `m`, so that multiplying it by `n`
again does no harm. A *magnitude* remembers: it is a sum of products of *sizes*, with positive
coefficients, where a size is a node of symbols alone that is never negative.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import reduce
from typing import cast

from fuser.symbolic.dtype import DataType
from fuser.symbolic.node import ONE, ZERO, Node, walk
from fuser.symbolic.polynomial import Monomial, add, cancel, multiply, polynomial
from fuser.symbolic.ranges import bounds
from fuser.symbolic.table import BOUNDED, RING, Op

Magnitude = dict[Monomial, Fraction | int]
_add = cast(Callable[[Magnitude, Magnitude], Magnitude], add)
_multiply = cast(Callable[[Magnitude, Magnitude], Magnitude], multiply)

_QUOTIENTS, _REMAINDERS = (Op.FLOORDIV, Op.TRUNCDIV), (Op.FLOORMOD, Op.TRUNCMOD)
_HUGE: Magnitude = {(): 2**64}


def greatest_magnitude(
    nodes: Sequence[Node], chosen: Iterable[Node], example: Callable[[Node], int]
) -> Node:
    """A polynomial of symbols that none of `chosen` exceeds, in either direction.

    `nodes` has them and their operands, operands first. Of two bounds, the one is taken that is
    lower for the `example` of each size.
    """
    finder = _Finder(example)
    for x in nodes:
        if x.dtype.is_integer:
            finder.visit(x)
    greatest: Magnitude = {}
    for x in chosen:
        for monomial, k in finder.found[x].items():
            greatest[monomial] = max(k, greatest.get(monomial, 0))
    terms = finder.in_symbols(greatest).items()
    return sum((math.prod(m, start=ONE) * math.ceil(k) for m, k in terms), ZERO)


def _is_size(x: Node) -> bool:
    if not (x.dtype is DataType.Index and bounds(x)[0] >= 0):
        return False
    has_only_symbols = all(y.op is Op.VAR for y in x.free)
    return has_only_symbols and not any(y.op in (Op.LOAD, Op.REDUCE) for y in walk([x]))


class _Finder:
    def __init__(self, example: Callable[[Node], int]) -> None:
        self.example = example
        self.found: dict[Node, Magnitude] = {}
        self.sizes: dict[Node, Magnitude] = {}  # those that are no symbols, each by smaller ones

    def visit(self, x: Node) -> None:
        low, high = bounds(x)
        most = max(-low, high)
        best: Magnitude = {(): int(most)} if most < math.inf else _HUGE
        if x.op is Op.VAR:
            best = {(x,): 1} if _is_size(x) else best
        elif x.dtype.is_signed and any(y.op is Op.VAR for y in x.free):
            # A signed result that wraps gets no larger by it.
            best = min([*self._by_operands(x, low >= 0), best], key=self._at_examples)
            if _is_size(x) and x.op not in RING and best.keys() != {()}:
                self.sizes[x], best = best, {(x,): 1}
        self.found[x] = best

    def _by_operands(self, x: Node, is_positive: bool) -> list[Magnitude]:
        operands = [self.found.get(y, _HUGE) for y in x.operands]
        if x.op in BOUNDED:
            return operands
        if x.op is Op.MUL:
            return [_multiply(*operands)]
        if x.op is Op.MIN and is_positive:
            return operands
        if x.op in RING or x.op in (Op.ABS, Op.CAST):
            return [reduce(_add, operands)]
        if x.op in (Op.MIN, Op.MAX, Op.WHERE):
            a, b = operands[-2:]
            return [{m: max(a.get(m, 0), b.get(m, 0)) for m in a | b}]
        if x.op in _REMAINDERS:
            return operands[1:]
        if x.op is Op.SHR and x.operands[1].is_const:
            return [self._divided(operands[0], (), 1 << x.operands[1].arg)]
        if x.op in _QUOTIENTS:
            divisor = polynomial(x.operands[1])
            grows = all(k > 0 and all(bounds(y)[0] >= 0 for y in m) for m, k in divisor.items())
            # Such a divisor is at least each of its terms.
            terms = divisor.items() if grows else ()
            return [operands[0], *(self._divided(operands[0], m, k) for m, k in terms)]
        return []

    def _divided(self, value: Magnitude, factor: Monomial, times: int) -> Magnitude:
        """A term that lacks the factor stays as it is. Rounding down may add 1 to a negative."""
        total: Magnitude = {(): 1}
        for monomial, k in value.items():
            if (rest := cancel(monomial, factor)) is not None:
                part: Magnitude = {rest: Fraction(k, times)}
            elif (opened := self._opened(monomial, k)) is not None:
                part = self._divided(opened, factor, times)
            else:
                part = {monomial: k}
            total = _add(total, part)
        return total

    def _opened(self, monomial: Monomial, k: Fraction | int) -> Magnitude | None:
        """A term with its outermost size that is no symbol replaced by its bound, if it has one."""
        size = next((x for x in reversed(monomial) if x in self.sizes), None)
        if size is None:
            return None
        return _multiply({cancel(monomial, (size,)) or (): k}, self.sizes[size])

    def in_symbols(self, value: Magnitude) -> Magnitude:
        total: Magnitude = {}
        for monomial, k in value.items():
            opened = self._opened(monomial, k)
            total = _add(total, {monomial: k} if opened is None else self.in_symbols(opened))
        return total

    def _at_examples(self, value: Magnitude) -> Fraction | int:
        return sum(k * math.prod(map(self.example, m)) for m, k in value.items())
