"""What one compile knows about its symbols: an example of each, and the guards it relied on.

    decide, specialize, narrow   exact answers, each of which adds a guard
    classify                     the same, unless this is the program for all other sizes
    known, upper_bound           exact, from guards that are there already
    estimate, typical            guesses that add no guard, for choices that are right at any size

Nodes are interned and shared between compiles, so none of this can be kept on them.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field

from fuser.integers import ceil_div
from fuser.symbolic import TRUE, Node, bounds, capped_bounds, const, simplify, substitute, var, walk

_UNBOUND = 1024  # what a symbol with no example is guessed to be


@dataclass
class Sizes:
    """Answers questions about symbols from their examples, recording each answer as a guard.

    Compiled code may be reused while its guards hold. Before inputs are bound there are no
    examples, and a question that ranges cannot settle has no answer yet.
    """

    examples: dict[Node, Node] = field(default_factory=dict)  # VAR -> CONST
    guards: list[Node] = field(default_factory=list)
    # What must hold at every launch, each with the rule and a way out in words.
    checks: dict[Node, tuple[str, str]] = field(default_factory=dict)
    limits: dict[Node, int] = field(default_factory=dict)  # the most that guards let a symbol be
    typicals: dict[Node, Node] = field(default_factory=dict)  # for `typical`, in place of examples
    # The symbols that `narrow` made, each in terms of the inputs' own.
    derived: dict[Node, Node] = field(default_factory=dict)
    # A GPU's kernels and products are faster for narrow classes of sizes, at more compiles.
    wide_below: float = 0  # with fewer elements than this in each tensor, the classes stay wide
    is_narrow: bool = False

    def copy(self) -> Sizes:
        return Sizes(**{name: copy.copy(value) for name, value in vars(self).items()})

    def decide(self, condition: Node) -> bool | None:
        condition = simplify(condition)
        if not condition.free.isdisjoint(self.derived):
            condition = substitute(condition, self.derived)
        answer = substitute(condition, self.examples) if self.examples else condition
        if not answer.is_const:
            return None
        guard = condition if answer is TRUE else simplify(~condition)
        if guard is not TRUE and guard not in self.guards:
            self.guards.append(guard)
        return answer is TRUE

    def classify(self, condition: Node) -> bool:
        """`decide`, for a question that only affects speed. False is right at any size.

        The wider program that serves calls outside the class asks again, and must add no guard.
        """
        if (condition := simplify(condition)).is_const or self.wide_below == math.inf:
            return condition is TRUE
        self.is_narrow = True
        return bool(self.decide(condition))

    def specialize(self, value: Node) -> Node:
        """`value` as a guarded constant, or unchanged while it has no example."""
        if value.is_const:
            return value
        example = substitute(value, self.examples)
        if not example.is_const:
            return simplify(value)
        self.decide(value.eq(example))
        return example

    def known(self, value: Node) -> Node:
        """`value`, with a constant for each symbol that a guard has already fixed."""
        given = (x for x in value.free if x in self.examples)
        fixed = {
            x: self.examples[x] for x in given if simplify(x.eq(self.examples[x])) in self.guards
        }
        return substitute(value, fixed) if fixed else value

    def narrow(self, symbol: Node, divisor: int, low: int, high: int | None) -> Node:
        """`symbol` as a multiple of a new one, whose bounds keep it from `low` to `high`.

        The example must be such a multiple.
        """
        least, most = bounds(symbol)
        self.decide((symbol % divisor).eq(0))
        self.decide(symbol >= low)
        if high is not None:
            self.decide(symbol <= high)
            most = min(most, high)
        ends = (
            ceil_div(int(max(low, least)), divisor),
            int(most) // divisor if most < math.inf else None,
        )
        part = var(f"{symbol.arg[0]}_by{divisor}", symbol.dtype, *ends)
        self.derived[part] = simplify(symbol // divisor)
        self.examples[part] = const(self.estimate(symbol) // divisor)
        return simplify(part * divisor)

    def estimate(self, value: Node) -> int:
        """The example of an extent, with no guard."""
        if value.is_const:
            return int(value.arg)
        unknown = {x: const(_UNBOUND, x.dtype) for x in value.free}
        return int(substitute(value, unknown | self.examples).arg)

    def typical(self, value: Node) -> int:
        """What an extent or a stride is taken to be, for choices that only affect speed."""
        example = self.estimate(value)
        if self.typicals.keys().isdisjoint(value.free):
            return example
        typical = self.estimate(substitute(value, self.typicals))
        # A difference of symbols could vanish or change its sign.
        return typical if typical * example > 0 else example

    def upper_bound(self, extent: Node) -> float:
        """The most that `extent` can be while the guards hold, which may be infinite."""
        *_, (_, high) = capped_bounds(walk([extent]), self.limits)
        return high
