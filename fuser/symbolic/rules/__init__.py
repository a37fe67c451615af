"""The standard rules. Each keeps every bit of every value, the payload of a NaN aside."""

from fuser.symbolic.rules import arithmetic, index, logic, memory, vectors

SIMPLIFY = (
    index.RULES
    + (arithmetic.RULES + logic.RULES).excluding(index.ALGEBRA)
    + vectors.RULES
    + memory.RULES
)
