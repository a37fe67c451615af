"""A kernel as text: a line for each node, with its position, op, type, operands and arg.

Leaves appear inline. A node that is not yet a statement is listed just ahead of its first use
in each scope, so a kernel can be read after any pass, and even if it does not verify.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from fuser.lower.kernel import Block, Buffer, For, If, Kernel, is_leaf, postorder
from fuser.symbolic import Node, Op


def dump(kernel: Kernel) -> str:
    lines = [f"kernel {kernel.name}: grid {kernel.grid}, block {kernel.block}"]
    lines += [f"  {_declare('out' if b.written else 'in', b)}" for b in kernel.buffers]
    lines += [f"  {_declare('array', array)}" for array in kernel.arrays]
    lines += [f"  scalar {scalar}: {_type(scalar)}" for scalar in kernel.scalars]
    positions = itertools.count()

    def visit(body: Block, terms: tuple[Node, ...], outer: dict[Node, str], indent: str) -> None:
        names = dict(outer)

        def name(node: Node) -> str:
            return _leaf(node) if is_leaf(node) else names[node]

        def unlisted(node: Node) -> list[Node]:
            return [x for x in node.operands if x not in names and not is_leaf(x)]

        def define(root: Node) -> None:
            for node in postorder([root], unlisted):
                names[node] = f"%{next(positions)}"
                lines.append(f"{indent}{names[node]} = {_line(node, name)}")

        def use(node: Node) -> str:
            if node not in names and not is_leaf(node):
                define(node)
            return name(node)

        for stmt in body:
            match stmt:
                case For(index, inner, parallel, reductions):
                    trips = use(stmt.trips)
                    for reduction in reductions:
                        initial = use(reduction.operands[0])
                        names[reduction] = f"%{next(positions)}"
                        lines.append(f"{indent}{names[reduction]} = REDUCE from {initial}")
                    lines.append(f"{indent}for {index} in {trips} ({parallel.name}):")
                    visit(inner, reductions, names, f"{indent}  ")
                case If(condition, inner, otherwise):
                    lines.append(f"{indent}if {use(condition)}:")
                    visit(inner, (), names, f"{indent}  ")
                    if otherwise:
                        lines.append(f"{indent}else:")
                        visit(otherwise, (), names, f"{indent}  ")
                case _:
                    define(stmt)
        for reduction in terms:
            term = use(reduction.operands[1])
            step = (
                f"takes {reduction.arg.name} with" if isinstance(reduction.arg, Op) else "becomes"
            )
            lines.append(f"{indent}{names[reduction]} {step} {term}")

    visit(kernel.body, (), {}, "  ")
    return "\n".join(lines)


def describe(node: Node) -> str:
    """One node with its operands' ops and types. Unlike `repr`, this is short for any node."""
    return _line(node, lambda x: f"{_leaf(x) if is_leaf(x) else x.op.name}: {_type(x)}")


def _line(node: Node, name: Callable[[Node], str]) -> str:
    arg = "" if node.arg is None else f" {node.arg!r}"
    return f"{node.op.name} {_type(node)} ({', '.join(map(name, node.operands))}){arg}"


def _leaf(node: Node) -> str:
    vector = node.op in (Op.SPLAT, Op.PACK)
    return f"<{', '.join(map(repr, node.operands))}>" if vector else repr(node)


def _type(node: Node) -> str:
    return node.dtype.name if node.lanes == 1 else f"{node.dtype.name}x{node.lanes}"


def _declare(role: str, buffer: Buffer) -> str:
    return f"{role} {buffer.node}: {_type(buffer.node)}[{buffer.size}], aligned {buffer.alignment}"
