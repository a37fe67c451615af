"""Named rules, and the engine that applies them to a fixed point, after tinygrad's.

A node is rewritten after its operands. The first rule to return another node wins, and its
result is rewritten in turn. The engine keeps its own stack, so a graph may be of any depth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from fuser.errors import InternalError
from fuser.symbolic.node import Node, node
from fuser.symbolic.pattern import Matcher, Pattern
from fuser.symbolic.table import Op

Callback = Callable[..., Node | None]

STEP_LIMIT = 10_000  # rewrites in a row, each of the result of the one before
_KEYED_OPERANDS = 3  # whose ops are part of the key under which candidate rules are kept

_op = attrgetter("op")


@dataclass(frozen=True)
class Rule:
    """`callback` gets the names that a pattern binds, and returns a replacement or None."""

    name: str
    patterns: tuple[Pattern, ...]
    callback: Callback
    excluded: tuple[Pattern, ...] = ()


def rule(*patterns: Pattern) -> Callable[[Callback], Rule]:
    """Make a function into a rule of the same name, tried on each of `patterns`."""

    def decorate(callback: Callback) -> Rule:
        if any(pattern.ops is None for pattern in patterns):
            raise InternalError(
                f"rule {callback.__name__} matches any op, but rules are indexed by the op at "
                "their root: name the ops that it applies to"
            )
        return Rule(callback.__name__, patterns, callback)

    return decorate


class RuleSet:
    """Rules in the order in which they are tried, indexed by the op, type and width of a root.

    The ops of its first operands narrow the choice further.
    """

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)
        self._by_op: dict[Op, list[tuple[Pattern, Rule]]] = {}
        for each in self.rules:
            for pattern in each.patterns:
                for op in pattern.ops or ():
                    self._by_op.setdefault(op, []).append((pattern, each))
        self._index: dict[tuple[Any, ...], list[tuple[Matcher, Rule]]] = {}

    def __iter__(self) -> Iterator[Rule]:
        return iter(self.rules)

    def __add__(self, other: RuleSet) -> RuleSet:
        return RuleSet(self.rules + other.rules)

    def excluding(self, roots: Pattern) -> RuleSet:
        """These rules, kept away from nodes with the op, type and width of `roots`."""
        return RuleSet(replace(each, excluded=(*each.excluded, roots)) for each in self)

    def step(self, root: Node) -> tuple[Node, Rule] | None:
        """The first replacement that a rule offers for `root`, and that rule."""
        if root.op not in self._by_op:
            return None
        kind = (root.op, root.dtype, root.lanes)
        key: tuple[Any, ...] = (*kind, *map(_op, root.operands[:_KEYED_OPERANDS]))
        candidates = self._index.get(key)
        if candidates is None:
            candidates = self._index[key] = [
                (pattern.matcher, each)
                for pattern, each in self._by_op[root.op]
                if pattern.admits(*kind)
                and pattern.admits_operands(key[3:])
                and not any(roots.admits(*kind) for roots in each.excluded)
            ]
        for matcher, each in candidates:
            for bindings in matcher(root, {}):
                result = each.callback(**bindings)
                if result is not None and result is not root:
                    return result, each
        return None


# A rule has fired, and its result is still being rewritten: a node, that node with rewritten
# operands, the rule's result, and the rule.
_Step = tuple[Node, Node, Node, Rule]


def normalize(
    root: Node,
    rules: RuleSet,
    recall: Callable[[Node], Any],
    remember: Callable[[Node, Node], None],
) -> Node:
    """Rewrite `root`. A memo holds each node's normal form, and recalls None until it has one."""
    stack: list[Node | _Step] = [root]
    unfinished = 0
    while stack:
        current = stack.pop()
        if isinstance(current, tuple):
            unfinished -= 1
            original, rebuilt, replacement, _ = current
            final = recall(replacement)
            remember(rebuilt, final)
            remember(original, final)
            continue
        if recall(current) is not None:
            continue
        operands = tuple(map(recall, current.operands))
        if None in operands:
            stack.append(current)
            stack += current.operands
            continue

        rebuilt, final = current, None
        if operands != current.operands:
            rebuilt = node(current.op, current.dtype, operands, current.arg, current.lanes)
            final = recall(rebuilt)
        if final is None:
            fired = rules.step(rebuilt)
            final = rebuilt if fired is None else recall(fired[0])
            if fired and final is None:
                stack += ((current, rebuilt, *fired), fired[0])
                unfinished += 1
                if unfinished > STEP_LIMIT:
                    raise _endless([step for step in stack if isinstance(step, tuple)])
                continue
            remember(rebuilt, final)
        remember(current, final)
    result: Node = recall(root)
    return result


def _endless(steps: list[_Step]) -> InternalError:
    names = sorted({each.name for *_, each in steps[len(steps) // 2 :]})
    return InternalError(
        f"rewriting did not end within {STEP_LIMIT} steps: the rules {', '.join(names)} keep "
        "matching their own results, so one of them needs a stricter precondition"
    )


class Rewriter:
    """Rewrites nodes with one rule set, and remembers every result while it lives."""

    def __init__(self, rules: RuleSet) -> None:
        self.rules = rules
        self._done: dict[Node, Node] = {}

    def __call__(self, root: Node) -> Node:
        return normalize(root, self.rules, self._done.get, self._done.__setitem__)


def rewrite(root: Node, rules: RuleSet) -> Node:
    return Rewriter(rules)(root)
