"""Conditions and selections. A chain of ANDs or ORs is a set, spelled in one order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from fuser.symbolic.dtype import DataType
from fuser.symbolic.node import Node, apply, where
from fuser.symbolic.pattern import Pattern
from fuser.symbolic.polynomial import add, as_constant
from fuser.symbolic.rewrite import RuleSet, rule
from fuser.symbolic.rules.arithmetic import EXACT
from fuser.symbolic.rules.index import difference
from fuser.symbolic.table import Op

_LONGEST_SET = 32  # a longer chain is left as written, since sorting it at every link is cubic

test = Pattern(name="test")
a, b = Pattern(name="a"), Pattern(name="b")
exact = Pattern(dtype=EXACT, name="a")


def links(root: Node, op: Op) -> Iterator[Node]:
    """The distinct operands of a chain of `op`, from left to right."""
    seen, stack = set(), [root]
    while stack:
        current = stack.pop()
        if current not in seen:
            seen.add(current)
            if current.op is op:
                stack += current.operands[::-1]
            else:
                yield current


def _is_index_ordering(x: Node) -> bool:
    return x.op is Op.LT and x.lanes == 1 and x.operands[0].dtype is DataType.Index


def _follows(claim: Node, fact: Node, holds: bool) -> bool | None:
    """The value of `claim`, if that of `fact` settles it."""
    if claim is fact:
        return holds
    if (claim.op is Op.NOT and claim.operands[0] is fact) or (
        fact.op is Op.NOT and fact.operands[0] is claim
    ):
        return not holds
    if claim.free != fact.free or not (_is_index_ordering(claim) and _is_index_ordering(fact)):
        return None
    # Ranges are no evidence here: those of a WITHIN rest on the very guards being compared.
    p = difference(claim)  # the claim is p < 0, and the fact is q < 0
    q = difference(fact) if holds else add({(): -1}, difference(fact), -1)
    if (gap := as_constant(add(p, q, -1))) is not None and gap <= 0:
        return True
    if (total := as_constant(add(p, q))) is not None and total >= -1:
        return False
    return None


@rule(Pattern((Op.AND, Op.OR), DataType.Bool, name="root"))
def collect_conditions(root: Node) -> Node | None:
    neutral = root.op is Op.AND
    members = list(itertools.islice(links(root, root.op), _LONGEST_SET + 1))
    if len(members) > _LONGEST_SET:
        return None
    members.sort(key=lambda member: member.order)
    for member in list(members):
        # A member matters only where all the others are neutral.
        value = member.uniform_value
        for other in members:
            if value is None and other is not member:
                value = _follows(member, other, neutral)
        if value == neutral:
            members.remove(member)
        elif value is not None:
            return root.like(value)
    if not members:
        return root.like(neutral)
    return functools.reduce(functools.partial(apply, root.op), members)


@rule(~Pattern((Op.LT, Op.LE), operands=(exact, b), name="test"))
def negate_ordering(test: Node, a: Node, b: Node) -> Node:
    """Not for floats: with a NaN, `a < b` and `b <= a` are both false."""
    return b <= a if test.op is Op.LT else b < a


@rule(~Pattern((Op.EQ, Op.NE), name="test"))
def negate_equation(test: Node) -> Node:
    return apply(Op.NE if test.op is Op.EQ else Op.EQ, *test.operands)


@rule(Pattern((Op.LT, Op.LE, Op.EQ, Op.NE), operands=(exact, exact), name="test"))
def compare_with_itself(test: Node, a: Node) -> Node:
    return test.like(test.op in (Op.LE, Op.EQ))


@rule(Pattern(Op.WHERE, operands=(Pattern.constant("test"), a, b)))
def select_by_constant(test: Node, a: Node, b: Node) -> Node:
    return a if test.uniform_value else b


@rule(Pattern().where(a, a))
def select_between_equals(a: Node) -> Node:
    return a


@rule((~test).where(a, b))
def select_by_negation(test: Node, a: Node, b: Node) -> Node:
    return where(test, b, a)


@rule(Pattern(Op.WHERE, DataType.Bool, (test, Pattern.constant("a"), Pattern.constant())))
def select_truth(test: Node, a: Node) -> Node | None:
    if test.lanes != a.lanes:
        return None
    return test if a.uniform_value else ~test


@rule(Pattern(Op.WHERE, name="root"))
def select_again(root: Node) -> Node | None:
    """Inside an arm, the outer test has a known value."""
    test, *arms = root.operands
    for position, holds in enumerate((True, False)):
        arm = arms[position]
        if arm.op is Op.WHERE and (value := _follows(arm.operands[0], test, holds)) is not None:
            arms[position] = arm.operands[1 if value else 2]
            return where(test, *arms)
    return None


RULES = RuleSet(
    [
        collect_conditions,
        negate_ordering,
        negate_equation,
        compare_with_itself,
        select_by_constant,
        select_between_equals,
        select_by_negation,
        select_truth,
        select_again,
    ]
)
