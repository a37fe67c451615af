"""A choice among many loads becomes one load, through a chosen pointer.

    where(s, A[i], where(t, B[j], C[k]))  ->  (s ? A : t ? B : C)[where(s, i, where(t, j, k))]

Each gated load is issued, whether or not a thread of the warp wants it. A thread that takes one
place of a cat in several rows now chooses once, since those offsets differ by a chosen step.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from fuser.lower.kernel import Kernel, gate_of, map_nodes, roots
from fuser.symbolic import (
    ONE,
    ZERO,
    Node,
    Op,
    Substitution,
    conjunction,
    conjuncts,
    const_factor,
    lane,
    load,
    node,
    simplify,
    walk,
)
from fuser.symbolic.polynomial import polynomial

MANY_SOURCES = 5  # with fewer, the gated loads hide behind the memory's time


def choose_sources(kernel: Kernel) -> Kernel:
    if kernel.folded:
        return kernel
    inputs = {x.node for x in kernel.buffers if not x.written}
    choices = [x for x in walk(roots(kernel.body)) if x.op is Op.WHERE]
    inner = {x.operands[2] for x in choices}
    firsts: dict[Node, list[Node]] = {}  # for each pointer, the first offsets that it had
    found = ((x, _merged(x, inputs, firsts)) for x in choices if x not in inner)
    merged = {x: y for x, y in found if y is not None}
    return replace(kernel, body=map_nodes(kernel.body, Substitution(merged))) if merged else kernel


def _merged(root: Node, inputs: Container[Node], firsts: dict[Node, list[Node]]) -> Node | None:
    tests, arms = [], []
    while root.op is Op.WHERE:
        test, arm, root = root.operands
        tests.append(test)
        arms.append(arm)
    arms.append(root)
    loads = [x.operands[0] if x.op is Op.LANE else x for x in arms]
    if len(arms) < MANY_SOURCES or not all(_reads(x, inputs) for x in loads):
        return None
    if len({(x.arg, y.lanes) for x, y in zip(arms, loads)}) > 1:
        # A piece of one column has been given vectors down its rows.
        places = ((y, y.operands[1] + (x.arg or 0)) for x, y in zip(arms, loads))
        arms = loads = [load(y.operands[0], simplify(at), gate_of(y)) for y, at in places]
    pointer = _chosen(tests, [x.operands[0] for x in loads], Op.POINTER)
    offsets = [x.operands[1] for x in loads]
    first = firsts.setdefault(pointer, offsets)
    steps = [simplify(x - y) for x, y in zip(offsets, first)]
    offset = _chosen_sum(tests, first) + _chosen_sum(tests, steps)

    # An arm's own test holds wherever it is chosen, and those before it fail.
    failed = [simplify(~x) for x in tests]
    gates = [conjuncts(gate_of(x)) for x in loads]
    shared = [x for x in gates[0] if all(x in each for each in gates)]
    known = ({*shared, *failed[:at], *tests[at : at + 1]} for at in range(len(arms)))
    rest = [conjunction(x for x in gate if x not in given) for gate, given in zip(gates, known)]
    gate = conjunction([*shared, _chosen(tests, rest)])
    loaded = load(pointer, offset, gate, loads[0].lanes)
    return lane(loaded, arms[0].arg) if arms[0].op is Op.LANE else loaded


def _reads(x: Node, inputs: Container[Node]) -> bool:
    """Whether `x` is a plain load of one of the `inputs`."""
    if x.op is not Op.LOAD or x.operands[0] not in inputs:
        return False
    memory, offset, gate, _ = x.operands
    return x is simplify(load(memory, offset, gate, x.lanes))


def _chosen(tests: Sequence[Node], values: Sequence[Node], op: Op = Op.WHERE) -> Node:
    *others, result = values
    for test, value in reversed(list(zip(tests, others))):
        result = node(op, value.dtype, (test, value, result))
    return simplify(result)


def _chosen_sum(tests: Sequence[Node], sums: Sequence[Node]) -> Node:
    """Only the factors that all threads share are chosen, such as a piece's width."""
    factors: dict[Node, list[Node]] = defaultdict(lambda: [ZERO] * len(sums))
    for at, each in enumerate(sums):
        for atoms, count in polynomial(each).items():
            own = [x for x in atoms if any(y.op is not Op.VAR for y in x.free)]
            factor = math.prod((x for x in atoms if x not in own), start=ONE * count)
            factors[math.prod(own, start=ONE)][at] += factor
    total = ZERO
    for term, own in factors.items():
        unit = math.gcd(*(const_factor(simplify(x)) for x in own))
        total += term * unit * _chosen(tests, [simplify(x // unit) for x in own])
    return total
