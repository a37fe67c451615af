"""Legalizing: rewrite rules after which a back end can print every op as its instruction.

`math` expands functions, `integers` divisions and shifts, `casts` conversions, and `masks`
comparisons of lanes.
"""

from fuser.lower.legalize.casts import cast_rules
from fuser.lower.legalize.integers import integer_rules
from fuser.lower.legalize.masks import mask_rules
from fuser.lower.legalize.math import math_rules
from fuser.symbolic import RuleSet
from fuser.target import Target


def legal_rules(target: Target) -> RuleSet:
    return math_rules(target) + integer_rules(target) + cast_rules(target) + mask_rules(target)
