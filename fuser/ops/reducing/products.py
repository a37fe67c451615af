"""Matrix products, which a kernel computes or a library does.

Which of the two depends on the device, so a product starts as a `Delegated`. For a kernel it is
then *spelled out*, as a sum of operands that are broadcast along each other's axes:

    c[m, n] = cast(alpha * sum(wide(a)[m, 1, k] * wide(b)[1, n, k] over k) + beta * wide(addend))

Narrow types add in 32 bits, and are rounded once.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fuser.errors import DefinitionError
from fuser.ir import Delegated, Fusion, IterDomain, IterType, Reduce, TensorView, define
from fuser.ops.extents import new_axis, product, stretches
from fuser.ops.library.delegated import agree, check_one_type, is_computable
from fuser.ops.moving import views
from fuser.ops.pointwise.elementwise import tensor_cast, tensor_op, widened
from fuser.ops.reducing.reductions import fold
from fuser.symbolic import ONE, ZERO, Node, Op

PRODUCTS = ("linear", "matmul")  # among the delegated operations


def matmul(fusion: Fusion, arg1: TensorView, arg2: TensorView) -> TensorView:
    """The matrix product, in the operands' type. Vectors and batch axes are as in NumPy."""
    return _product(fusion, "matmul", _matmul_shape(fusion, "matmul", arg1, arg2), [arg1, arg2])


def linear(
    fusion: Fusion, arg1: TensorView, arg2: TensorView, bias: TensorView | None = None
) -> TensorView:
    """`arg1` times the transpose of the weights `arg2`, plus `bias`, rounded once."""
    _check_factors("linear", arg1, arg2)
    if arg2.ndim > 2:
        raise DefinitionError(
            f"linear: the weights {arg2.name} have {arg2.ndim} axes, but may have at most two; "
            "for a batch of weights, use matmul"
        )
    agree(fusion, "linear", arg1, -1, arg2, -1)
    if bias is not None:
        check_one_type("linear", arg1, bias)
        if bias.ndim >= arg2.ndim:
            raise DefinitionError(
                f"linear: the bias has shape {list(bias.shape)} and the weights have "
                f"{list(arg2.shape)}; give one bias for each row of the weights"
            )
        if bias.ndim and bias.shape[0] is not ONE:
            agree(fusion, "linear", bias, 0, arg2, 0)
    operands = [arg1, arg2] if bias is None else [arg1, arg2, bias]
    return _product(fusion, "linear", [*arg1.shape[:-1], *arg2.shape[:-1]], operands)


def addmm(
    fusion: Fusion, addend: TensorView, a: TensorView, b: TensorView, beta: float, alpha: float
) -> TensorView:
    """`beta * addend + alpha * (a @ b)`, rounded once, of two matrices or two batches of them.

    As in BLAS, what a factor of 0 switches off is not read, so its NaN does not get through.
    BLAS has no half types, and PyTorch's own loops for those multiply by `alpha` whatever it is.
    """
    shape = _matmul_shape(fusion, "addmm", a, b)
    check_one_type("addmm", a, addend)
    views.expand(fusion, _stretching(fusion, addend), shape)  # it must broadcast to the result
    if alpha == 0 and not a.dtype.is_reduced:  # a sum of no terms
        a = views.empty(fusion, [*a.shape[:-1], ZERO], a.dtype)
        b = views.empty(fusion, [*b.shape[:-2], ZERO, b.shape[-1]], b.dtype)
    return _product(fusion, "matmul", shape, [a, b, addend], alpha=alpha, beta=beta)


def is_delegated_product(tv: TensorView) -> bool:
    return isinstance(tv.definition, Delegated) and tv.definition.name in PRODUCTS


def sides(tv: TensorView) -> tuple[Node, Node, Node]:
    """M, N and K of a product. A batch axis along which one factor alone varies is its own."""
    assert isinstance(tv.definition, Delegated)
    a, b = _factors(tv.definition)
    pairs = [(a.axis(at), b.axis(at)) for at in range(len(a.places) - 1)]
    m, n = ([own for own, other in x if other is ONE] for x in (pairs, (x[::-1] for x in pairs)))
    return product(m), product(n), a.tv.shape[-1]


def kept_axes(expr: Delegated, operand: TensorView) -> list[tuple[IterDomain, IterDomain]]:
    """The axes of a product's operand that are not summed, each with that of the result."""
    places = [x.places[:-1] for x in _factors(expr) if x.tv is operand]
    places += (tuple(range(operand.ndim)) for x in expr.operands[2:] if x is operand)
    pairs = (pair for x in places for pair in zip(x[::-1], expr.output.axes[::-1]))
    return [(operand.axes[at], new) for at, new in pairs if at is not None]


def spell_out(fusion: Fusion, tvs: Iterable[TensorView], by_hand: bool = False) -> None:
    """Redefine delegated products for a kernel. One that ends with its sum shows that axis.

    A schedule `by_hand` counts on the loop of that sum, even if there is one term.
    """
    placed: dict[_Factor, TensorView] = {}  # which siblings share
    for tv in tvs:
        assert isinstance(tv.definition, Delegated)
        views.redefine(fusion, tv, _spelled(fusion, tv.definition, placed, by_hand))


class _Factor(NamedTuple):
    """An operand, and for each axis of the terms, which of its own goes there. K is last."""

    tv: TensorView
    places: tuple[int | None, ...]

    def axis(self, at: int) -> Node:
        own = self.places[at]
        return ONE if own is None else self.tv.axes[own].extent

    def placed(self, fusion: Fusion) -> TensorView:
        tv, order = widened(fusion, self.tv), [x for x in self.places if x is not None]
        if order != sorted(order):
            tv = views.permute(fusion, tv, order)
        if None in self.places:
            tv = views.broadcast(fusion, tv, [x is None for x in self.places])
        return _stretching(fusion, tv)


def _factors(expr: Delegated) -> tuple[_Factor, _Factor]:
    a, b = expr.operands[:2]
    assert isinstance(a, TensorView) and isinstance(b, TensorView)
    left: list[int | None] = [*range(a.ndim)]
    right: list[int | None] = [*range(b.ndim)]
    if b.ndim > 1:
        if expr.name == "matmul":
            right[-2:] = right[:-3:-1]
        left.insert(-1, None)
        if a.ndim > 1:
            right.insert(-2, None)
    rank = max(len(left), len(right))
    left, right = ([*[None] * (rank - len(x)), *x] for x in (left, right))
    return _Factor(a, tuple(left)), _Factor(b, tuple(right))


def _spelled(
    fusion: Fusion, expr: Delegated, placed: dict[_Factor, TensorView], by_hand: bool = False
) -> TensorView:
    alpha, beta = (expr.options.get(x, 1) for x in ("alpha", "beta"))
    factors = _factors(expr)
    placed.update((x, x.placed(fusion)) for x in factors if x not in placed)
    terms = tensor_op("mul", fusion, *(placed[x] for x in factors))
    if by_hand and terms.shape[-1] is ONE:
        root = [*views.clones(terms)[:-1], IterDomain(ONE, IterType.reduction)]
        total = define(Reduce("sum", fusion.tensor(terms.dtype, root), (terms,), Op.ADD))
    else:
        total = fold(fusion, "sum", terms, (terms.ndim - 1,), is_product=True)
    if isinstance(total.definition, Reduce):
        total.definition.name = expr.name
    if alpha != 1:
        total = tensor_op("mul", fusion, total, alpha)
    for addend in expr.operands[2:] if beta else ():
        assert isinstance(addend, TensorView)
        addend = _stretching(fusion, widened(fusion, addend))
        addend = addend if beta == 1 else tensor_op("mul", fusion, addend, beta)
        total = tensor_op("add", fusion, total, addend)
    return tensor_cast(fusion, total, expr.output.dtype)


def _product(
    fusion: Fusion,
    name: str,
    shape: Sequence[Node],
    operands: Sequence[TensorView],
    **options: float,
) -> TensorView:
    if ZERO in shape:
        return views.empty(fusion, shape, operands[0].dtype)
    output = fusion.tensor(operands[0].dtype, [new_axis(size) for size in shape])
    expr = Delegated(name, output, tuple(operands), options)
    if operands[0].shape[-1] is ZERO:
        return views.stride_order(fusion, _spelled(fusion, expr, {}), ())
    return define(expr)


def _stretching(fusion: Fusion, tv: TensorView) -> TensorView:
    """An axis that was declared with any size, and has size 1, does not stretch by itself."""
    units = [x.size is ONE and not stretches(x) for x in tv.axes]
    if not any(units):
        return tv
    squeezed = views.squeeze(fusion, tv, [at for at, is_unit in enumerate(units) if is_unit])
    return views.broadcast(fusion, squeezed, units)


def _matmul_shape(fusion: Fusion, name: str, a: TensorView, b: TensorView) -> list[Node]:
    _check_factors(name, a, b)
    agree(fusion, name, a, -1, b, -min(b.ndim, 2))
    batch = []
    for axis in range(-max(a.ndim, b.ndim), -2):
        left, right = (tv.shape[axis] if -axis <= tv.ndim else ONE for tv in (a, b))
        if ONE in (left, right):
            batch.append(right if left is ONE else left)
        else:
            batch.append(agree(fusion, name, a, axis, b, axis))
    return [*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())]


def _check_factors(name: str, a: TensorView, b: TensorView) -> None:
    check_one_type(name, a, b)
    if not is_computable(a.dtype):
        raise DefinitionError(f"{name} cannot multiply {a.dtype.name} tensors: cast them first")
    if not (a.ndim and b.ndim):
        raise DefinitionError(f"{name}: a zero-dim tensor has no axis to sum over; use mul")
