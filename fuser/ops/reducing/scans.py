"""Scans: the running results of a fold, such as `cumsum`."""

from __future__ import annotations

from dataclasses import replace

from fuser.errors import DefinitionError
from fuser.ir import Fusion, IterDomain, Scan, TensorView, define, is_cast
from fuser.ops.extents import axis_number, tensor_operand
from fuser.ops.moving import views
from fuser.ops.pointwise.elementwise import build, emit, tensor_cast
from fuser.ops.pointwise.promotion import Operand, as_scalar, cast_scalar
from fuser.symbolic import ONE, ZERO, Node, Op, const, var
from fuser.symbolic.combiners import Combiner, LogAddExp, combine, nothing_like, running_type

SCANS: dict[str, Op | Combiner] = {
    "cumsum": Op.ADD,
    "cumprod": Op.MUL,
    "cummin": Op.MIN,
    "cummax": Op.MAX,
    "logcumsumexp": LogAddExp(),
}


def scan(
    name: str, fusion: Fusion, arg: TensorView, dim: int, init: Operand | None = None
) -> TensorView:
    """The inclusive scan `name` of `SCANS`, starting from `init`, in `arg`'s own type."""
    axis = axis_number(name, dim, max(tensor_operand(name, arg).ndim, 1))
    op, dtype = SCANS[name], arg.dtype
    if isinstance(op, Combiner) and not dtype.is_float:
        raise DefinitionError(f"{name}: {arg.name} is {dtype.name}; cast it to a float type")
    if ZERO in arg.shape:
        return views.empty(fusion, arg.shape, dtype)
    running = running_type(op, dtype)
    start = nothing_like(op, const(0, running))
    if init is not None:
        start = cast_scalar(cast_scalar(as_scalar(name, init), dtype), running)
    if not arg.ndim:
        row = views.broadcast(fusion, arg, [True])
        return views.squeeze(fusion, scan(name, fusion, row, 0, init), [0])
    if arg.shape[axis] is ONE:
        return views.copy(fusion, name, arg) if init is None else _after(fusion, op, start, arg)
    return _define(fusion, Scan(name, arg, (arg, start), op, axis))


def _after(fusion: Fusion, op: Op | Combiner, start: Node, arg: TensorView) -> TensorView:
    """The scan of one term, by pointwise operations."""
    term = var("term", start.dtype)
    built = {term: tensor_cast(fusion, arg, start.dtype)}
    result = build(fusion, "scan", combine(op, start, term), built)
    return tensor_cast(fusion, tensor_operand("scan", result), arg.dtype)


def _define(fusion: Fusion, expr: Scan) -> TensorView:
    """Expanding comes afterwards, so that a result which goes through memory is stored once."""
    arg = expr.producers[0]
    axes = [IterDomain(x.size) if at == expr.axis else x.clone() for at, x in enumerate(arg.axes)]
    root = [IterDomain.broadcast() if x.is_broadcast else x.clone() for x in axes]
    result = define(replace(expr, output=fusion.tensor(arg.dtype, root)))
    if any(x.expanded is not None for x in axes):
        return views.copy(fusion, "expand", result, axes)
    return result


def flipped(fusion: Fusion, tv: TensorView, axis: int) -> TensorView | None:
    """`tv` backwards along `axis`, if it is a flip, or scans and casts of one.

    That is how a gradient spells a scan from the end, which then needs neither flip.
    """
    chain = []
    while (tv, axis) not in fusion.flips:
        expr = tv.definition
        is_along = isinstance(expr, Scan) and expr.axis == axis
        if not (expr and expr.producers and (is_along or is_cast(tv))):
            return None
        chain.append(expr)
        tv = expr.producers[0]
    tv = fusion.flips[tv, axis]
    for expr in reversed(chain):
        operands = (tv, *expr.operands[1:])
        if isinstance(expr, Scan):
            tv = _define(fusion, replace(expr, operands=operands, is_reversed=not expr.is_reversed))
        else:
            tv = emit(fusion, expr.name, Op.CAST, expr.output.dtype, [tv])
    return tv
