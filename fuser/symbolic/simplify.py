"""Simplification and substitution: the two ways in which the compiler uses the standard rules.

Simplifying relies on the ranges of variables, so whatever replaces a variable afterwards must
stay within that variable's range.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter

from fuser.symbolic.dtype import DataType
from fuser.symbolic.node import FALSE, Node, node
from fuser.symbolic.polynomial import Polynomial, add, constant, multiply, polynomial
from fuser.symbolic.rewrite import normalize
from fuser.symbolic.rules import SIMPLIFY
from fuser.symbolic.rules.index import canonical
from fuser.symbolic.rules.memory import GATE, closed_access
from fuser.symbolic.table import RING, Op

# The memo of `normalize` is a slot of each node, read and written without a call into Python.
_recall = attrgetter("cached_simplified")
_remember = vars(Node)["cached_simplified"].__set__
_CONDITION = {Op.WHERE: 0, **GATE}  # the operand that may make others dead


def simplify(root: Node) -> Node:
    """The normal form of `root`. It is kept on the node, so asking again costs nothing."""
    known = root.cached_simplified
    return normalize(root, SIMPLIFY, _recall, _remember) if known is None else known


def substitute(root: Node, values: Mapping[Node, Node]) -> Node:
    """Replace all of `values` at once, and simplify."""
    return Substitution(values)(root) if values else simplify(root)


class Substitution:
    """`substitute` for many roots, sharing the work on what they have in common.

    Any node may be replaced, except one that depends on the loop of an enclosing REDUCE.
    """

    def __init__(self, values: Mapping[Node, Node]) -> None:
        self._values = dict(values)
        self._done = {old: simplify(new) for old, new in values.items()}
        # A subgraph with none of these variables holds no key, unless some key has no variable.
        self._variables = {x for old in values for x in ((old,) if old in old.free else old.free)}
        self._search_everywhere = not all(old.free for old in values)
        self._flatten_sums = not any(old.op in RING for old in values)

    def __call__(self, root: Node) -> Node:
        done, stack = self._done, [root]
        while stack:
            current = stack.pop()
            if current in done:
                continue
            if self._variables.isdisjoint(current.free) and not self._search_everywhere:
                result: Node | Sequence[Node] = current
            elif current.op in RING and self._is_flat_sum(current):
                result = self._replace_atoms(polynomial(current))
            else:
                result = self._replace_operands(current)
            if isinstance(result, Node):
                done[current] = simplify(result)
            else:
                stack.append(current)
                stack += result
        return done[root]

    def _is_flat_sum(self, root: Node) -> bool:
        is_index = root.dtype is DataType.Index
        return is_index and self._flatten_sums and (root,) not in polynomial(root)

    def _replace_atoms(self, p: Polynomial) -> Node | Sequence[Node]:
        """A whole sum at once, which skips its partial sums; or the atoms to replace first."""
        done = self._done
        if missing := [atom for monomial in p for atom in monomial if atom not in done]:
            return missing
        total: Polynomial = {}
        for monomial, coefficient in p.items():
            term = polynomial(done[monomial[0]]) if monomial else constant(1)
            for atom in monomial[1:]:
                term = multiply(term, polynomial(done[atom]))
            total = add(total, term, coefficient)
        return canonical(total)

    def _replace_operands(self, root: Node) -> Node | Sequence[Node]:
        """`root` with new operands, or the operands to replace first."""
        done, operands = self._done, root.operands
        if root.op is Op.REDUCE:
            return self._replace_in_reduction(root)
        if root.op in _CONDITION:
            condition = operands[_CONDITION[root.op]]
            if condition not in done:
                return [condition]
            live = _live_part(root, done[condition])
            if live is not None:
                return done.get(live, [live])
        missing = [operand for operand in operands if operand not in done]
        return missing or root.with_operands(map(done.__getitem__, operands))

    def _replace_in_reduction(self, root: Node) -> Node | Sequence[Node]:
        initial, term, loop = root.operands
        outer = {old: new for old, new in self._values.items() if loop not in old.free}
        if any(loop in new.free and old.free <= term.free for old, new in outer.items()):
            # What comes in has a variable of the same name, so this loop needs another.
            fresh = node(Op.LOOP, loop.dtype, loop.operands, f"{loop.arg}_")
            return self(root.with_operands((initial, substitute(term, {loop: fresh}), fresh)))
        if len(outer) == len(self._values):
            missing = [operand for operand in root.operands if operand not in self._done]
            return missing or root.with_operands(self._done[x] for x in root.operands)
        if initial not in self._done:
            return [initial]
        inside = Substitution(outer)
        return root.with_operands((self._done[initial], inside(term), inside(loop)))


def _live_part(root: Node, condition: Node) -> Node | None:
    """All that is left of a selection or an access, if its new condition decides that."""
    if root.op in GATE:
        return closed_access(root) if condition is FALSE else None
    value = condition.uniform_value
    return None if value is None else root.operands[1 if value else 2]
