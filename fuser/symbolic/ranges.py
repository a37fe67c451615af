"""Inclusive value ranges, by interval arithmetic.

The ends are Python integers, or infinite for an unbounded `Index`. A range that leaves its type
may have wrapped, and becomes the whole type. A float may be NaN, so it has no range to reason
with. A vector's range covers all its lanes. A loop variable's range holds wherever the variable
exists, and so says nothing about whether its loop runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf

import numpy as np

from fuser.symbolic.dtype import DataType
from fuser.symbolic.node import Node, var
from fuser.symbolic.table import Op

Range = tuple[float, float]

_EVERYTHING: Range = (-inf, inf)
_HUGE = 1 << 256  # larger ends are dropped before they can overflow a float


def _limits(dtype: DataType) -> Range:
    if dtype is DataType.Bool:
        return 0, 1
    if dtype.is_integer and dtype is not DataType.Index:
        return int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)
    return _EVERYTHING


LIMITS = {dtype: _limits(dtype) for dtype in DataType}


def bounds(root: Node) -> Range:
    """The least and greatest value that `root` can take."""
    stack = [root]
    while root.cached_bounds is None:
        current = stack.pop()
        if current.cached_bounds is not None:
            continue
        if _has_range(current):
            missing = [x for x in current.operands if x.cached_bounds is None]
            if missing:
                stack += [current, *missing]
                continue
        low, high = _unwrapped_bounds(current)
        least, greatest = LIMITS[current.dtype]
        if low < least or high > greatest:
            low, high = least, greatest
        current.cached_bounds = (
            low if abs(low) < _HUGE else -inf,
            high if abs(high) < _HUGE else inf,
        )
    return root.cached_bounds


def capped_bounds(nodes: Iterable[Node], caps: Mapping[Node, int]) -> Iterator[Range]:
    """The bounds of each of `nodes`, operands first, while no variable exceeds its cap."""
    capped = {
        x: var(x.arg[0], x.dtype, x.arg[1], int(min(cap, bounds(x)[1]))) for x, cap in caps.items()
    }
    for x in nodes:
        if x not in capped and not caps.keys().isdisjoint(x.free):
            capped[x] = x.with_operands(capped.get(y, y) for y in x.operands)
        yield bounds(capped.get(x, x))


def may_wrap(root: Node) -> bool:
    """Whether the exact result of this one op might not fit its type."""
    low, high = _unwrapped_bounds(root)
    least, greatest = LIMITS[root.dtype]
    return low < least or high > greatest


def transfer(root: Node, *operands: Range) -> Range:
    """The range of the exact result of this one op, on integers within `operands`."""
    return _TRANSFER[root.op](root, *operands)


def product(a: Range, b: Range) -> Range:
    # Zero times an unbounded integer is zero, not NaN.
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _has_range(root: Node) -> bool:
    return root.op in _TRANSFER and not root.dtype.is_float


def _unwrapped_bounds(root: Node) -> Range:
    if not _has_range(root):
        return _EVERYTHING
    return transfer(root, *map(bounds, root.operands))


def _hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _negated(a: Range) -> Range:
    return -a[1], -a[0]


def _absolute(a: Range) -> Range:
    return max(a[0], -a[1], 0), max(-a[0], a[1])


def _variable(root: Node) -> Range:
    _, low, high = root.arg
    least, greatest = LIMITS[root.dtype]
    return least if low is None else low, greatest if high is None else high


def _below(_: Node, extent: Range, value: Range = _EVERYTHING) -> Range:
    last = max(extent[1] - 1, 0)
    low, high = max(value[0], 0), min(value[1], last)
    return (low, high) if low <= high else (0, last)


def _floor_divide(x: float, y: float) -> float:
    if x in _EVERYTHING:
        return x
    return -(x < 0) if y == inf else x // y


def _floor_quotient(_: Node, a: Range, b: Range) -> Range:
    parts: list[Range] = [(0, 0)] if b[0] <= 0 <= b[1] else []
    for dividend, (low, high) in ((a, b), (_negated(a), _negated(b))):
        if high > 0:
            corners = [_floor_divide(x, y) for x in dividend for y in (max(low, 1), high)]
            parts.append((min(corners), max(corners)))
    return _hull(*parts)


def _truncated_quotient(root: Node, a: Range, b: Range) -> Range:
    # Truncation is floor for a positive quotient and ceiling for a negative one.
    floor, ceiling = _floor_quotient(root, a, b), _negated(_floor_quotient(root, _negated(a), b))
    return floor[0] if floor[0] >= 0 else ceiling[0], ceiling[1] if ceiling[1] <= 0 else floor[1]


def _floor_remainder(_: Node, a: Range, b: Range) -> Range:
    high = max(b[1] - 1, 0)
    return min(b[0] + 1, 0), min(high, a[1]) if a[0] >= 0 else high


def _truncated_remainder(_: Node, a: Range, b: Range) -> Range:
    largest = max(_absolute(b)[1] - 1, 0)
    return max(min(a[0], 0), -largest), min(max(a[1], 0), largest)


def _shift(root: Node, a: Range, amount: Range) -> Range:
    if root.op is Op.LSHR and a[0] < 0:
        if amount[0] < 1 or root.dtype is DataType.Index:
            return _EVERYTHING
        a = (0, (1 << root.dtype.bits) - 1)
    if amount[0] < 0 or amount[1] >= root.dtype.bits:
        return _EVERYTHING if root.op is Op.SHL else _hull(a, (0, 0))
    scale = (1 << int(amount[0]), 1 << int(amount[1]))
    return product(a, scale) if root.op is Op.SHL else _floor_quotient(root, a, scale)


def _and(root: Node, a: Range, b: Range) -> Range:
    if root.dtype is DataType.Bool:
        return min(a[0], b[0]), min(a[1], b[1])
    masks = [high for low, high in (a, b) if low >= 0]
    return (0, min(masks)) if masks else _EVERYTHING


def _or(root: Node, a: Range, b: Range) -> Range:
    high = max(a[1], b[1])
    if min(a[0], b[0]) < 0 or high == inf:
        return _EVERYTHING
    return max(a[0], b[0]) if root.op is Op.OR else 0, (1 << int(high).bit_length()) - 1


def _not(root: Node, a: Range) -> Range:
    all_ones = -1 if root.dtype.is_signed else LIMITS[root.dtype][1]
    return all_ones - a[1], all_ones - a[0]


def _truth(always: bool, never: bool) -> Range:
    return int(always), int(not never)


def _less_or_equal(_: Node, a: Range, b: Range) -> Range:
    return _truth(a[1] <= b[0], a[0] > b[1])


def _equal(_: Node, a: Range, b: Range) -> Range:
    return _truth(a[0] == a[1] == b[0] == b[1], a[1] < b[0] or b[1] < a[0])


def _less(root: Node, a: Range, b: Range) -> Range:
    return _not(root, _less_or_equal(root, b, a))


def _cast(root: Node, a: Range) -> Range:
    if root.dtype is DataType.Int and root.operands[0].dtype is DataType.Index:
        # No size or position is really unbounded: a kernel holds each in 64 bits.
        least, greatest = LIMITS[root.dtype]
        return least if a[0] == -inf else a[0], greatest if a[1] == inf else a[1]
    return _not(root, _equal(root, a, (0, 0))) if root.dtype is DataType.Bool else a


def _where(_: Node, condition: Range, then: Range, otherwise: Range) -> Range:
    if condition[0] == condition[1]:
        return then if condition[0] else otherwise
    return _hull(then, otherwise)


# From a node and its operands' ranges to the range of its exact result.
_TRANSFER: dict[Op, Callable[..., Range]] = {
    Op.CONST: lambda root: (int(root.arg), int(root.arg)),
    Op.VAR: _variable,
    Op.LOOP: _below,
    Op.HARDWARE: _below,
    Op.WITHIN: _below,
    Op.NEG: lambda _, a: _negated(a),
    Op.ABS: lambda _, a: _absolute(a),
    Op.ADD: lambda _, a, b: (a[0] + b[0], a[1] + b[1]),
    Op.SUB: lambda _, a, b: (a[0] - b[1], a[1] - b[0]),
    Op.MUL: lambda _, a, b: product(a, b),
    Op.MIN: lambda _, a, b: (min(a[0], b[0]), min(a[1], b[1])),
    Op.MAX: lambda _, a, b: (max(a[0], b[0]), max(a[1], b[1])),
    Op.FLOORDIV: _floor_quotient,
    Op.FLOORMOD: _floor_remainder,
    Op.TRUNCDIV: _truncated_quotient,
    Op.TRUNCMOD: _truncated_remainder,
    Op.SHL: _shift,
    Op.SHR: _shift,
    Op.LSHR: _shift,
    Op.NOT: _not,
    Op.AND: _and,
    Op.OR: _or,
    Op.XOR: _or,
    Op.LT: _less,
    Op.LE: _less_or_equal,
    Op.EQ: _equal,
    Op.NE: lambda root, a, b: _not(root, _equal(root, a, b)),
    Op.WHERE: _where,
    Op.CAST: _cast,
    **dict.fromkeys((Op.PACK, Op.SPLAT, Op.LANE, Op.SHUFFLE), lambda _, *lanes: _hull(*lanes)),
}
