"""A contraction as a GPU sees it: weights that stream by once, and a few rows that they meet.

Packed weights reach the sum through a reshape, as in `cat((p & 15, p >> 4), -1).flatten(1)`. Its
merges are undone here, so that some axes run along the bytes, and others pick among their *pieces*.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser.idmodel import ValGraph, build_graph
from fuser.idmodel.build import is_exact
from fuser.ir import (
    Fusion,
    IterDomain,
    IterType,
    Merge,
    Pointwise,
    Reduce,
    Sizes,
    Split,
    TensorView,
    Transform,
    ancestors,
    define,
    producers,
    typical_count,
)
from fuser.scheduler.heuristics.analysis import read_along
from fuser.scheduler.heuristics.axes import SHORT_AXIS, Axis, find_seams, volume
from fuser.scheduler.heuristics.gpu.products.halves import common_half
from fuser.scheduler.heuristics.tiling import Tiler
from fuser.symbolic import ONE, Op, const_factor
from fuser.symbolic.table import APPROXIMATE
from fuser.target import ACCESS_BYTES, WARP, Target
from fuser.transforms.contractions import Contraction, Role, find_contraction

SHORTEST = WARP  # terms; a thread adds fewer by itself, unless several rows would load them
MAX_PIECES = 16  # of one stored element: the 2-bit fields of a word
FUNCTION = 8  # operations that a division or a math function counts for


@dataclass(frozen=True)
class Weights:
    """How the largest input behind a contraction's weights lies in memory."""

    tensor: TensorView
    reduced: list[Axis]  # in the order of that memory
    pieces: list[Axis]  # the reduced axes along which it is read again
    is_along_k: bool  # as in `x @ w.T`; or else along n
    lanes: int  # the most elements that one aligned access takes
    row_itemsize: int  # of the widest input behind the rows
    has_halves: bool  # whether a tensor core can take the factors
    is_plain: bool  # whether the factor is only a float that is loaded
    prologue: int  # the operations for each element of the rows
    has_statistics: bool  # whether those include a reduction

    @property
    def itemsize(self) -> int:
        return self.tensor.dtype.itemsize

    @property
    def access(self) -> int:
        """The bytes of the widest aligned load."""
        return self.lanes * self.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether columns of a constant length lie end to end, from an aligned start."""
        (k, *others), layout = self.reduced, self.tensor.layout
        assert layout
        is_run = not others and k.is_constant and k.stride == 1
        return (
            is_run
            and any(x is k.extent for x in layout.strides)
            and layout.alignment % ACCESS_BYTES == 0
        )

    @property
    def is_narrow(self) -> bool:
        """Whether aligned loads take under half of what they could, as where rows are odd."""
        return self.access < ACCESS_BYTES // 2


class Product(NamedTuple):
    contraction: Contraction
    weights: Weights


def find_products(fusion: Fusion, target: Target) -> dict[TensorView, Product]:
    """The contractions of floats whose weights are in memory.

    A sum that is spelled out for one row may be any sum with weights, as in a norm's backward pass.
    It counts only if such sums are all that the fusion does.
    """
    sizes, tvs, found = fusion.sizes, fusion.tvs, {}
    sums = {tv: expr for tv in tvs if isinstance(expr := tv.definition, Reduce)}
    for tv, expr in sums.items():
        each = _contraction(tv, expr, sizes) if tv.dtype.is_float else None
        if not each:
            continue
        m, n, k = (each.size(role, sizes) for role in (Role.m, Role.n, Role.k))
        is_long = k >= SHORTEST or (expr.name != "sum" and m > 1 and n >= WARP and k >= SHORT_AXIS)
        if is_long and (weights := _weights(each, sizes, target)):
            found[tv] = Product(each, weights)
    plain = [tv for tv in found if sums[tv].name == "sum" and not found[tv][0].axes(Role.m)]
    if plain and not _are_all_the_work(found, fusion):
        return {tv: x for tv, x in found.items() if tv not in plain}
    return found


def _are_all_the_work(products: dict[TensorView, Product], fusion: Fusion) -> bool:
    rows = ancestors(tv for x in products.values() for tv in x.contraction.rows)
    others = {tv for tv in fusion.tvs if isinstance(tv.definition, Reduce)}.difference(products)
    stored = {
        tv: typical_count(tv, fusion.sizes) * tv.dtype.itemsize for tv in fusion.tvs if tv.layout
    }
    streamed = sum(stored[tv] for tv in {x.weights.tensor for x in products.values()} - set(rows))
    return others <= set(rows) and 2 * sum(stored.values()) < 3 * streamed


def _contraction(total: TensorView, expr: Reduce, sizes: Sizes) -> Contraction | None:
    """Partial results are a product too, with the chunks of k as a batch."""
    if total.root == total.logical:
        return find_contraction(total, sizes)
    axes = [
        x.clone() if x in total.axes else IterDomain(x.extent, IterType.reduction)
        for x in total.root
    ]
    whole = TensorView(total.name, total.dtype, axes)
    found = find_contraction(define(replace(expr, output=whole)), sizes)
    return found and replace(found, total=total)


def _weights(product: Contraction, sizes: Sizes, target: Target) -> Weights | None:
    total = product.total
    tvs = [*ancestors(product.weights), *reversed(product.between), total]
    stored = [tv for tv in tvs if tv.layout and tv.definition is None]
    if not stored:
        return None
    largest = max(stored, key=lambda tv: typical_count(tv, sizes))
    # In the whole kernel's graph, a residual may map n to k.
    pairs = (x for tv in tvs for p in producers(tv) if p in tvs for x in _pairs(p, tv))
    graph = build_graph(tvs, filter(is_exact, pairs))
    seams = find_seams(tvs, graph)

    def read(ids: list[IterDomain]) -> list[Axis]:
        inputs, axes = read_along(ids, tvs, graph, sizes, seams)
        steps = (x.input_strides[inputs.index(largest)] for x in axes)
        return [replace(x, stride=step, input_strides=()) for x, step in zip(axes, steps)]

    def unmerged(axis: Axis, model: IterDomain) -> list[Axis]:
        if axis.stride is not None or not (merge := _merge_behind(model, graph)):
            return [axis if axis.stride is not None else replace(axis, seam=0)]
        models = read(list(merge.inputs))
        halves = zip(axis.split(models[1].size), models)
        parts = ((replace(x, stride=like.stride, seam=like.seam), like.id) for x, like in halves)
        return [x for part in parts for x in unmerged(*part)]

    summed = [x for x in total.logical if x.is_reduction]
    parts = [x for axis in read(summed) for x in unmerged(axis, axis.id)]
    again = [x for x in parts if x.stride == 0 and x.is_constant]
    again = again if volume(again) <= MAX_PIECES and len(again) < len(parts) else []
    parts = sorted((x for x in parts if x not in again), key=lambda x: -abs(x.stride or math.inf))
    tiler = Tiler.of(parts, MAX_PIECES, again)
    if not tiler.outer:
        return None
    across = [x for x in read(product.axes(Role.n)) if x.stride == 1]
    is_along_k = tiler.outer[-1].stride == 1 or not across
    rows = ancestors(product.rows)
    return Weights(
        largest,
        tiler.outer,
        tiler.unrolled,
        is_along_k,
        _lanes(tiler.outer[-1] if is_along_k else across[0], largest),
        max((tv.dtype.itemsize for tv in rows if tv.definition is None), default=1),
        target.has_mma and _has_two_halves(product),
        len(stored) == 1 and largest.dtype.is_float and not largest.dtype.is_float8,
        sum(map(_operations, rows)),
        any(isinstance(tv.definition, Reduce) for tv in rows),
    )


def _has_two_halves(product: Contraction) -> bool:
    """Whether each term is a half from the rows times one that is the same for all rows."""
    (term,) = producers(product.total)
    others = [tv for tv in producers(term) if tv not in product.rows]
    if len(others) != 1 or len(producers(term)) != 2:
        return False
    along = (x for x, role in zip(others[0].axes, product.roles) if role is Role.m)
    return all(x.is_broadcast for x in along) and common_half(term) is not None


def _pairs(producer: TensorView, consumer: TensorView) -> list[tuple[IterDomain, IterDomain]]:
    assert consumer.definition
    return consumer.definition.pairs(producer)


def _merge_behind(x: IterDomain, graph: ValGraph) -> Merge | None:
    """One that made `x`, or that made an axis of which `x` is the inner part."""

    def definitions(of: IterDomain) -> list[Transform]:
        return [expr.members[0] for expr in graph.definitions(graph.group(of))]

    steps = definitions(x)
    splits = [s for s in steps if isinstance(s, Split) and graph.mapped(s.outputs[1], x)]
    for step in (*steps, *(each for s in splits for each in definitions(s.inputs[0]))):
        if isinstance(step, Merge) and not any(y.is_broadcast for y in step.inputs):
            inner = step.inputs[1].extent
            if inner.is_const and inner is not x.extent and const_factor(x.extent) % inner.arg == 0:
                return step
    return None


def _lanes(run: Axis, tv: TensorView) -> int:
    assert tv.layout
    if run.stride != 1:
        return 1
    steps = (x for x, axis in zip(tv.layout.strides, tv.axes) if ONE not in (x, axis.extent))
    widest = min(ACCESS_BYTES, tv.layout.alignment) // tv.dtype.itemsize
    return math.gcd(widest, const_factor(run.extent), *map(const_factor, steps))


def _operations(tv: TensorView) -> int:
    """Those that are done to every element. A statistic's own are few."""
    expr = tv.definition
    if not (isinstance(expr, Pointwise) and tv.ndim) or tv.axes[-1].is_broadcast:
        return int(isinstance(expr, Reduce))
    if expr.op is Op.CAST:
        return int(tv.dtype.itemsize < 4)
    return FUNCTION if expr.op in APPROXIMATE or expr.op is Op.DIV else 1
