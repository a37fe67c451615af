"""Named rules, and the engine that applies them to a fixed point, after tinygrad's.

A node is rewritten after its operands. The first rule to return another node wins, and its
result is rewritten in turn. The engine keeps its own stack, so a graph may be of any depth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser.errors import InternalError
from fuser.symbolic.dtype import DataType
from fuser.symbolic.node import Node, node
from fuser.symbolic.pattern import Pattern
from fuser.symbolic.table import Op

Callback = Callable[..., Node | None]

STEP_LIMIT = 10_000  # rewrites in a row, each of the result of the one before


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
    """Rules in the order in which they are tried, indexed by the op, type and width of a root."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)
        self._index: dict[tuple[Op, DataType, int], list[tuple[Pattern, Rule]]] = {}

    def __iter__(self) -> Iterator[Rule]:
        return iter(self.rules)

    def __add__(self, other: RuleSet) -> RuleSet:
        return RuleSet(self.rules + other.rules)

    def excluding(self, roots: Pattern) -> RuleSet:
        """These rules, kept away from nodes with the op, type and width of `roots`."""
        return RuleSet(replace(each, excluded=(*each.excluded, roots)) for each in self)

    def step(self, root: Node) -> tuple[Node, Rule] | None:
        """The first replacement that a rule offers for `root`, and that rule."""
        key = (root.op, root.dtype, root.lanes)
        candidates = self._index.get(key)
        if candidates is None:
            candidates = self._index[key] = [
                (pattern, each)
                for each in self.rules
                if not any(roots.admits(*key) for roots in each.excluded)
                for pattern in each.patterns
                if pattern.admits(*key)
            ]
        for pattern, each in candidates:
            for bindings in pattern.matcher(root, {}):
                result = each.callback(**bindings)
                if result is not None and result is not root:
                    return result, each
        return None


class _Step(NamedTuple):
    """A rule has fired, and its result is still being rewritten."""

    original: Node
    rebuilt: Node
    result: Node
    rule: Rule


def normalize(
    root: Node,
    rules: RuleSet,
    recall: Callable[[Node], Node | None],
    remember: Callable[[Node, Node], None],
) -> Node:
    """Rewrite `root`, keeping the normal form of each node in the memo behind the two functions."""
    stack: list[Node | None] = [root]  # None: the latest step's result is now in normal form
    steps: list[_Step] = []
    while stack:
        current = stack.pop()
        if current is None:
            current, rebuilt, result, _ = steps.pop()
            final = recall(result)
        elif recall(current) is not None:
            continue
        else:
            operands = tuple(map(recall, current.operands))
            if None in operands:
                stack.append(current)
                stack += current.operands
                continue
            rebuilt, final = current, None
            if operands != current.operands:
                rebuilt = node(current.op, current.dtype, operands, current.arg, current.lanes)  # type: ignore[arg-type]
                final = recall(rebuilt)
            if final is None:
                fired = rules.step(rebuilt)
                final = rebuilt if fired is None else recall(fired[0])
                if final is None and fired is not None:
                    steps.append(_Step(current, rebuilt, *fired))
                    if len(steps) > STEP_LIMIT:
                        raise _endless(steps)
                    stack += (None, fired[0])
                    continue
        assert final is not None
        remember(current, final)
        remember(rebuilt, final)
    final = recall(root)
    assert final is not None
    return final


def _endless(steps: list[_Step]) -> InternalError:
    names = sorted({step.rule.name for step in steps[len(steps) // 2 :]})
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
