"""PyTorch's symbolic numbers, as Python source and as fuser's expressions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy

from fuser.ir import Sizes
from fuser.pytorch.nodes import SYMBOLIC
from fuser.symbolic import Node, Op, apply, const, simplify

# By SymPy's or PyTorch's name: how two operands are printed, and how they are combined.
_FUNCTIONS: dict[str, tuple[str, Callable[[Node, Node], Node]]] = {
    "Add": ("({} + {})", operator.add),
    "Mul": ("({} * {})", operator.mul),
    "FloorDiv": ("({} // {})", operator.floordiv),
    "CleanDiv": ("({} // {})", operator.floordiv),
    "Mod": ("({} % {})", operator.mod),
    "PythonMod": ("({} % {})", operator.mod),
    "Max": ("max({}, {})", functools.partial(apply, Op.MAX)),
    "Min": ("min({}, {})", functools.partial(apply, Op.MIN)),
}


def expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def _parts(expr: Any) -> tuple[str, list[Any]] | None:
    """The function and operands of an integer expression that fuser can follow."""
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0 and expr.base.is_integer:
        return "Mul", [expr.base] * int(expr.exp)
    name = type(expr).__name__
    known = name in _FUNCTIONS and all(x.is_integer for x in expr.args)
    return (name, list(expr.args)) if known else None


def source(expr: Any, atom: Callable[[Any], str]) -> str:
    """`expr` in Python. `atom` names its symbols, and any parts that fuser cannot follow."""
    if expr.is_Integer:
        return str(expr)
    if parts := _parts(expr):
        operands = sorted if parts[0] in ("Add", "Mul") else list
        texts = operands(source(x, atom) for x in parts[1])
        return functools.reduce(_FUNCTIONS[parts[0]][0].format, texts)
    return atom(expr)


def as_node(expr: Any, atoms: Mapping[Any, Node], sizes: Sizes) -> Node:
    """`expr` for fuser, given a node for each atom that `source` asked about."""
    if expr.is_Integer:
        return const(int(expr))
    if not (parts := _parts(expr)):
        return atoms[expr]
    operands = [as_node(x, atoms, sizes) for x in parts[1]]
    value = simplify(functools.reduce(_FUNCTIONS[parts[0]][1], operands))
    # After a view that cuts `n` into 4, PyTorch may spell the 4 as `n // (n // 4)`.
    is_ratio = parts[0] == "FloorDiv" and parts[1][1].has(type(expr))
    return sizes.specialize(value) if is_ratio and operands[0].free == operands[1].free else value
