"""Scalar types and expressions, with the rewrite engine that simplifies them.

Read `table` for what each op means and `node` for how expressions are stored, then `pattern`,
`rewrite` and `rules`. Index arithmetic has a canonical form, which `polynomial`, `division` and
`inequality` work out with the help of `ranges`. `evaluate` is the reference that rules must keep.

The compiler's ways in are `simplify`, `queries` and, for several accumulators, `combiners`.
"""

from fuser.symbolic.dtype import ELEMENT_TYPES, TENSOR_TYPES, DataType
from fuser.symbolic.evaluate import evaluate
from fuser.symbolic.magnitudes import greatest_magnitude
from fuser.symbolic.node import (
    FALSE,
    NOTHING,
    ONE,
    TRUE,
    ZERO,
    Node,
    Number,
    apply,
    bitcast,
    buffer,
    cast,
    complex_of,
    const,
    keeping_nodes,
    lane,
    load,
    loop,
    node,
    pack,
    parts_of,
    shuffle,
    splat,
    store,
    var,
    walk,
    where,
)
from fuser.symbolic.pattern import Pattern
from fuser.symbolic.queries import (
    conjunction,
    conjuncts,
    const_factor,
    divides,
    highest_over,
    proves,
    split_constant,
    split_step,
    split_terms,
    weighted_sum,
)
from fuser.symbolic.ranges import bounds, capped_bounds
from fuser.symbolic.rewrite import Rewriter, Rule, RuleSet, rewrite, rule
from fuser.symbolic.rules import SIMPLIFY
from fuser.symbolic.simplify import Substitution, simplify, substitute
from fuser.symbolic.table import APPROXIMATE, DIVISIONS, RING, Kind, Op

__all__ = [
    "APPROXIMATE",
    "DIVISIONS",
    "ELEMENT_TYPES",
    "FALSE",
    "NOTHING",
    "ONE",
    "RING",
    "SIMPLIFY",
    "TENSOR_TYPES",
    "TRUE",
    "ZERO",
    "DataType",
    "Kind",
    "Node",
    "Number",
    "Op",
    "Pattern",
    "Rewriter",
    "Rule",
    "RuleSet",
    "Substitution",
    "apply",
    "bitcast",
    "bounds",
    "buffer",
    "capped_bounds",
    "cast",
    "complex_of",
    "conjunction",
    "conjuncts",
    "const",
    "const_factor",
    "divides",
    "evaluate",
    "greatest_magnitude",
    "highest_over",
    "keeping_nodes",
    "lane",
    "load",
    "loop",
    "node",
    "pack",
    "parts_of",
    "proves",
    "rewrite",
    "rule",
    "shuffle",
    "simplify",
    "splat",
    "split_constant",
    "split_step",
    "split_terms",
    "store",
    "substitute",
    "var",
    "walk",
    "weighted_sum",
    "where",
]
