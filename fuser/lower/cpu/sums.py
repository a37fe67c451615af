"""The results of a tile with lanes along k: each is a vector's sum, and they are made together.

Alone, a vector takes a shuffle and an add for each halving. Two vectors share those, and so do
their sums, until one vector has all the results. That is then stored whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from fuser.integers import power_of_two_within
from fuser.lower.cpu.dots import Widen, add_neighbours, is_dot
from fuser.lower.kernel import gate_of
from fuser.symbolic import Node, Op, load, node, pack, split_constant, store
from fuser.symbolic.combiners import combine


def sum_together(
    stores: Sequence[Node], lanes: Mapping[Node, int], widen: Widen
) -> Iterator[tuple[Sequence[Node], Node]]:
    """Runs of scalar `stores` that sum the lanes of vectors, each with the store to replace it.

    `lanes` has the extents of the lane variables.
    """

    def is_sum(x: Node) -> bool:
        return x.op is Op.REDUCE and x.arg is Op.ADD and x.operands[2] in lanes and not is_dot(x)

    def summed(x: Node) -> Node | None:
        """The lane variable of the sum that `x` is, or that it adds to something."""
        found = (y for y in (x, *(x.operands if x.op is Op.ADD else ())) if is_sum(y))
        return next((y.operands[2] for y in found), None)

    def joined(values: Sequence[Node]) -> Node:
        first, operands = values[0], list(zip(*(x.operands for x in values)))
        if all(is_sum(x) and x.operands[2] is first.operands[2] for x in values):
            count = lanes[first.operands[2]]
            sums = add_neighbours([widen(x, count) for x in operands[1]], count)
            return combine(Op.ADD, joined(operands[0]), sums)
        if all(x.op is Op.ADD for x in values):
            return node(Op.ADD, first.dtype, tuple(map(joined, operands)), None, len(values))
        if all(x.op is Op.LOAD for x in values) and _are_neighbours(values):
            memory, offset, gate = map(one, first.operands[:3])
            return load(memory, offset, gate, len(values))
        return widen(first, len(values)) if len(set(values)) == 1 else pack(*map(one, values))

    def one(x: Node) -> Node:
        return widen(x, 1)

    tiles: dict[tuple[Node, ...], list[Node]] = defaultdict(list)
    for x in stores:
        memory, offset, value, gate = x.operands
        if x.free.isdisjoint(lanes) and (index := summed(value)) is not None:
            tiles[memory, split_constant(offset)[0], gate, index].append(x)
    for (memory, _, gate, index), tile in tiles.items():
        tile.sort(key=lambda x: split_constant(x.operands[1])[1])
        while len(tile) > 1 and lanes[index].bit_count() == 1 and _are_neighbours(tile):
            count = power_of_two_within(min(len(tile), lanes[index]))
            run, tile = tile[:count], tile[count:]
            value = joined([x.operands[2] for x in run])
            yield run, store(memory, one(run[0].operands[1]), value, one(gate))


def _are_neighbours(accesses: Sequence[Node]) -> bool:
    """Whether they go to one element after another, under one gate."""
    places = [(x.operands[0], gate_of(x), *split_constant(x.operands[1])) for x in accesses]
    *same, start = places[0]
    return places == [(*same, start + at) for at in range(len(places))]
