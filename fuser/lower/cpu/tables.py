"""A function of integers that have few values, as 4-bit weights do, is looked up in a table.

The table is one register: the function at all those values, with whatever else it needs, such as a
group's scale. One permutation then takes the place of the conversion and all the arithmetic. Each
entry is made by the very operations that it stands for, so no bit changes.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.lower.kernel import Kernel, map_nodes, roots
from fuser.symbolic import (
    DIVISIONS,
    DataType,
    Node,
    Op,
    apply,
    bounds,
    cast,
    const,
    node,
    pack,
    splat,
    walk,
)
from fuser.symbolic.table import POINTWISE
from fuser.target import Target, fills

Float, Int32 = DataType.Float, DataType.Int32


def look_up_in_tables(kernel: Kernel, target: Target) -> Kernel:
    if not (kernel.has_products and (entries := target.scale_lanes)):
        return kernel
    nodes = list(walk(roots(kernel.body)))
    if not any(_is_key(x, entries) for x in nodes):
        return kernel
    keys: dict[Node, Node] = {}  # the one key that each of these vectors depends on
    tables: dict[Node, Node] = {}
    new: dict[Node, Node] = {}

    def as_table(x: Node) -> Node:
        if x.op is Op.SPLAT:
            return splat(new[x.operands[0]], entries)
        return tables[x] if x.lanes > 1 else new[x]

    for x in nodes:
        new[x] = x.with_operands(new[y] for y in x.operands)
        found = {keys.get(y) for y in x.operands if y.lanes > 1 and y.op is not Op.SPLAT}
        key = found.pop() if len(found) == 1 else None
        # A division might fault at a value that the weights never have.
        if key is not None and x.op in POINTWISE and x.op not in DIVISIONS:
            keys[x] = key
            tables[x] = node(x.op, x.dtype, tuple(map(as_table, x.operands)), x.arg, entries)
            if x.dtype is Float and x.operands[0] is not key:  # a conversion alone is as quick
                new[x] = node(
                    Op.PICK, Float, (tables[x], _places(new[key], entries)), None, x.lanes
                )
        elif _is_key(x, entries):
            keys[x], tables[x] = x, _values(x, entries)
    return replace(kernel, body=map_nodes(kernel.body, lambda x: new.get(x, x)))


def _is_key(x: Node, entries: int) -> bool:
    """Whether it is a vector of data, with no more values than a table has entries."""
    is_data = x.dtype.is_integer and x.dtype is not DataType.Index and x.op in POINTWISE
    return is_data and fills(x.lanes, entries) and bounds(x)[1] - bounds(x)[0] < entries


def _values(key: Node, entries: int) -> Node:
    """Each is at the place that its low bits name. Spare places repeat the highest."""
    low, high = map(int, bounds(key))
    return pack(*(const(min(high, low + (at - low) % entries), key.dtype) for at in range(entries)))


def _places(key: Node, entries: int) -> Node:
    """Bytes are widened before their fields are taken, so that all fields share that step.

    A pick reads only the low bits, and so a mask of just those is left out.
    """
    if key.op in (Op.AND, Op.SHR) and key.dtype.itemsize == 1:
        whole, amount = cast(key.operands[0], Int32), key.operands[1].uniform_value
        if key.op is Op.AND and amount == entries - 1:
            return whole
        if amount in range(entries if key.op is Op.AND else key.dtype.bits):
            return apply(key.op, whole, whole.like(amount))
    return cast(key, Int32)
