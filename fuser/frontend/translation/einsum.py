"""`einsum`, from left to right: each pair of operands is a product or a batched matmul."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuser.errors import DefinitionError
from fuser.frontend.translation import movement, reductions
from fuser.frontend.translation.arithmetic import pointwise
from fuser.frontend.translation.delegated import matmul
from fuser.frontend.translation.typed import Typed, tensor
from fuser.ir import Fusion
from fuser.ops.extents import equal, product

# A letter names an axis. Those of an Ellipsis are numbered from its end, as they broadcast.
Label = str | int
Term = tuple[Typed, list[Label]]


def einsum(fusion: Fusion, equation: str, *operands: Any) -> Typed:
    tensors = [tensor(x) for x in movement.listed(operands)]
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(given.split(",")) != len(tensors):
        raise DefinitionError(f"einsum: {equation!r} must have a term for each of the operands")
    terms = [(x, _labels(text, x.tv.ndim)) for x, text in zip(tensors, given.split(","))]
    every = [label for _, labels in terms for label in labels]
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in given if every.count(x) == 1))
    batch = len({x for x in every if isinstance(x, int)}) if "..." in wanted else 0
    result = _labels(wanted, batch + len(wanted.replace("...", "")))
    if not set(result) <= set(every):
        raise DefinitionError(f"einsum: each letter of {wanted!r} must name an operand's axis")

    term, *pending = terms
    while pending:
        other = pending.pop(0)
        needed = [*result, *(label for _, labels in pending for label in labels)]
        term = _contract(fusion, term, other, needed)
    return _arranged(fusion, _summed(fusion, term, result), result)


def _labels(text: str, rank: int) -> list[Label]:
    before, ellipsis, after = text.partition("...")
    spare = rank - len(before + after)
    labels: list[Label] = [*before, *range(-spare, 0), *after]
    if spare < 0 or (spare and not ellipsis) or len(set(labels)) != len(labels):
        raise DefinitionError(
            f"einsum: {text!r} must name each of {rank} axes, by different letters: diagonals "
            "are not supported"
        )
    return labels


def _summed(fusion: Fusion, term: Term, needed: Sequence[Label]) -> Term:
    value, labels = term
    if axes := [axis for axis, label in enumerate(labels) if label not in needed]:
        value = reductions.FUNCTIONS["sum"](fusion, value, axes)
    return value, [label for label in labels if label in needed]


def _arranged(fusion: Fusion, term: Term, order: Sequence[Label]) -> Typed:
    """The tensor with its axes in `order`, and of size 1 along those that it lacks."""
    value, labels = term
    value = movement.permute(fusion, value, [labels.index(x) for x in order if x in labels])
    return movement.subscript(
        fusion, value, tuple(slice(None) if x in labels else None for x in order)
    )


def _contract(fusion: Fusion, a: Term, b: Term, needed: Sequence[Label]) -> Term:
    a, b = _summed(fusion, a, [*needed, *b[1]]), _summed(fusion, b, [*needed, *a[1]])
    batch = [x for x in a[1] if x in b[1] and x in needed]
    inner = [x for x in a[1] if x in b[1] and x not in needed]
    rows, columns = [x for x in a[1] if x not in b[1]], [x for x in b[1] if x not in a[1]]
    labels = batch + rows + columns
    if not (inner and (rows or columns)):  # as many products as elements, so this can fuse
        factors = (_arranged(fusion, x, labels + inner) for x in (a, b))
        return _summed(fusion, (pointwise("mul", fusion, *factors), labels + inner), labels)

    def matrices(term: Term, first: list[Label], second: list[Label]) -> Typed:
        value = _arranged(fusion, term, batch + first + second)
        shape, start, cut = value.tv.shape, len(batch), len(batch + first)
        joined = product(shape[start:cut]), product(shape[cut:])
        return movement.reshape(fusion, value, [*shape[:start], *joined])

    left, right = (dict(zip(names, value.tv.shape)) for value, names in (a, b))
    if not all(equal(fusion, left[x], right[x]) for x in inner):
        raise DefinitionError(f"einsum: the summed axes {inner} must have one size in each operand")
    result = matmul(fusion, matrices(a, rows, inner), matrices(b, inner, columns))
    shape = [*result.tv.shape[:-2], *(left[x] for x in rows), *(right[x] for x in columns)]
    return movement.reshape(fusion, result, shape), labels


FUNCTIONS: dict[str, Callable[..., Any]] = {"einsum": einsum}
