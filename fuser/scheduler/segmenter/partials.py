"""Reductions in two kernels, and the types that a GPU's accumulators have.

A reduction never spans blocks: there are no atomics or grid barriers. One with too few results to
keep the machine busy is divided by rfactor, and the segmenter cuts at the *partial results*.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fuser.idmodel import IdModel, ValGraph
from fuser.ir import (
    Fusion,
    Layout,
    Pointwise,
    Reduce,
    TensorView,
    Value,
    cast_of,
    define,
    descendants,
    producers,
    tensor_like,
)
from fuser.scheduler.heuristics.analysis import Reduction, describe_reduction
from fuser.scheduler.heuristics.axes import Axis, volume
from fuser.scheduler.heuristics.cpu import loops as cpu
from fuser.scheduler.heuristics.cpu.products import tiled_products
from fuser.scheduler.heuristics.gpu import division as gpu
from fuser.scheduler.heuristics.gpu.products.tiles import parts_for
from fuser.scheduler.heuristics.gpu.products.weights import find_products
from fuser.scheduler.heuristics.stencils import divide_windows
from fuser.scheduler.heuristics.tiling import Division, in_parts
from fuser.scheduler.heuristics.windows import windowed_reductions
from fuser.symbolic import DataType, Op
from fuser.symbolic.combiners import Combiner
from fuser.target import WARP, Target
from fuser.transforms.online.rewrite import member
from fuser.transforms.rfactor import rfactor


def divide_long_reductions(fusion: Fusion, target: Target) -> dict[TensorView, str]:
    """Divide the reductions that need more blocks. Returns where to cut, with the reasons."""
    whole = [x for x in fusion.exprs if isinstance(x, Reduce) and not x.is_divided]
    windowed = windowed_reductions(fusion) if whole else {}
    tiled = tiled_products(fusion, target) if whole and not target.simt else ()
    if not (whole := [x for x in whole if x.output in windowed or x.output not in tiled]):
        return {}
    graph = IdModel(fusion, allow_self_mapping=True).exact
    described = {
        expr: describe_reduction(expr.output, graph, fusion.sizes, target.simt) for expr in whole
    }
    pointwise = _pointwise_outputs(fusion)
    products = find_products(fusion, target) if target.simt else {}
    cuts: dict[TensorView, str] = {}
    for expr, reduction in described.items():
        tv, results = expr.output, volume(reduction.kept)
        if tv in windowed:
            reduction, (apart, together) = divide_windows(*windowed[tv], target)
        elif product := products.get(tv):
            apart, together = in_parts(reduction.reduced, parts_for(product, fusion.sizes, target))
            # A block's many results would each fill only part of a sector, were the parts a row.
            reduction = replace(reduction, is_inner=reduction.is_inner and results < 8 * WARP)
        else:
            part = _beside(expr, described, fusion) if target.simt else ()
            apart, together = division(reduction, part, graph, target, pointwise)
        if apart:
            terms, partial = expr.operands, _divide(expr, reduction, apart, together, target)
            count = math.prod(map(fusion.sizes.typical, partial.shape)) // results
            reason = (
                f"{tv.name} reduces {volume(reduction.reduced)} values into each of only "
                f"{results}, so each goes through {count} partial results"
            )
            if isinstance(expr.op, Combiner):
                cuts |= dict.fromkeys(_through_members(expr, terms, partial), reason)
                continue
            cuts[partial] = reason
            if target.simt and tv.dtype is DataType.Float and expr.op is Op.ADD:
                _reduce_and_cast(expr, _widened(partial), f"{tv.name}_wide")
    return cuts


def division(
    reduction: Reduction,
    part: Collection[Reduction],
    graph: ValGraph,
    target: Target,
    stored: Collection[TensorView] = (),
) -> Division:
    """`part` has the reductions that would share a kernel, and `stored` the pointwise outputs."""
    if target.simt:
        return gpu.divide(reduction, part, graph, target, stored)
    return cpu.divide(reduction, target)


def _beside(expr: Reduce, described: Mapping[Reduce, Reduction], fusion: Fusion) -> list[Reduction]:
    """Those that may share its kernel. A sum of rows cannot, if it needs these column sums."""
    has_both = not described[expr].is_inner and any(x.is_inner for x in described.values())
    later = set(descendants([expr.output], fusion.tvs)) if has_both else ()
    return [x for other, x in described.items() if not (x.is_inner and other.output in later)]


def _pointwise_outputs(fusion: Fusion) -> list[TensorView]:
    tvs = fusion.tvs
    later = set(descendants((x for x in tvs if isinstance(x.definition, Reduce)), tvs))
    return [tv for tv in fusion.outputs if tv not in later]


def _through_members(expr: Reduce, terms: Sequence[Value], partial: TensorView) -> list[TensorView]:
    """Let the last stage read the members of `partial`, which can be stored, and list those."""
    assert isinstance(expr.op, Combiner)
    stored = [member(partial, number, x.dtype) for number, x in enumerate(terms)]
    for tv in stored:
        tv.layout = partial.layout
    partial.layout = None
    expr.operands = tuple(_widened(x) if expr.op.is_sum(at) else x for at, x in enumerate(stored))
    return stored


def _divide(
    expr: Reduce, reduction: Reduction, apart: list[Axis], together: list[Axis], target: Target
) -> TensorView:
    """Make a partial result for each index of `apart`, laid out in the order of the input.

    A GPU's threads finish the parts of a row as a row, so there those lie side by side.
    """
    tv, expr.is_divided = expr.output, True
    tv.loop = [*tv.axes, *(axis.id for axis in apart + together)]
    kept = [tv.axes.index(axis.id) for axis in reduction.kept]
    partial = rfactor(tv, range(len(tv.loop) - len(together), len(tv.loop)), f"{tv.name}_partial")
    order = [at for at in range(partial.ndim) if at not in kept]
    inside = len(order) - (reduction.reduced[-1].id in apart[-1].sources - together[-1].sources)
    if target.simt and reduction.is_inner and inside == len(order):
        inside = 0
    elif target.simt and inside == len(order):  # rows that are taken abreast stay end to end
        around = sum(abs(x.stride or 0) > abs(apart[-1].stride or 0) for x in reduction.kept)
        kept.insert(around, order.pop())
    partial.layout = Layout.dense(partial.shape, order[:inside] + kept + order[inside:])
    return partial


def narrow_accumulators(fusion: Fusion) -> None:
    """Add in Float what was widened to Double for accuracy: most GPUs are slow at Double."""
    for expr in fusion.exprs:
        if isinstance(expr, Reduce) and expr.is_widened:
            (square,) = expr.producers
            if not (sources := [x for wide in producers(square) for x in producers(wide)]):
                continue  # a cut has come between
            (source,) = sources
            narrow = tensor_like(square, f"{square.name}_narrow", source.dtype)
            define(Pointwise("mul", narrow, (source, source), Op.MUL))
            _reduce_and_cast(expr, narrow, f"{expr.output.name}_narrow")


def _widened(partial: TensorView) -> TensorView:
    """Partial sums are few and large, so adding them in Double is cheap and spares most error."""
    return cast_of(partial, f"{partial.name}_wide", DataType.Double)


def _reduce_and_cast(expr: Reduce, source: TensorView, name: str) -> None:
    """Redefine a reduction's result as a cast of the same reduction of `source`."""
    tv = expr.output
    total = TensorView(name, source.dtype, [x.clone() for x in tv.root])
    define(replace(expr, output=total, operands=(source,), is_widened=False))
    tv.root = tv.logical = tv.loop = tv.axes
    define(Pointwise("cast", tv, (total,), Op.CAST))
