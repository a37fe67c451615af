"""What cannot share a kernel with a product on a GPU.

A block has a few columns of the results and all of the rows. So it can make the rows for itself,
but can reduce nothing along the columns.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from fuser.integers import ceil_div
from fuser.ir import Cat, Fusion, Pointwise, Reduce, TensorView, ancestors, producers, typical_count
from fuser.scheduler.heuristics.analysis import CHEAP, Cut, Facts
from fuser.scheduler.heuristics.axes import volume
from fuser.scheduler.heuristics.gpu.products.tiles import MAX_ROWS, SHORT_BYTES, Form, Shape, Tile
from fuser.scheduler.heuristics.gpu.products.weights import Product, Weights, find_products
from fuser.symbolic import Op
from fuser.target import Target
from fuser.transforms.contractions import end_of_epilogue

SPARE_OPERATIONS = 2  # for each byte of weights: a third of what a multiprocessor has time for

_AGAIN = "it comes from a product, and is reduced again"
_APPENDED = "it comes from a product, and is a short piece of a cat that needs many more blocks"


def after_products(fusion: Fusion, target: Target) -> dict[TensorView, str]:
    """The ends of the epilogues that a further reduction reads, and what is appended to a cache."""
    if not (products := find_products(fusion, target)):
        return {}
    read = _read_by_reductions(fusion)
    cuts = dict.fromkeys(_appended(fusion, products), _APPENDED)
    return cuts | {end_of_epilogue(tv, fusion): _AGAIN for tv in products if tv in read}


def _appended(fusion: Fusion, products: Iterable[TensorView]) -> Iterator[TensorView]:
    """The pieces that come from products, if they are a small part of their cat."""
    after, sizes = set(products), fusion.sizes
    for tv in fusion.tvs:
        if isinstance(tv.definition, Cat):
            pieces = [x for pad in producers(tv) for x in producers(pad) if x in after]
            if CHEAP * sum(typical_count(x, sizes) for x in pieces) <= typical_count(tv, sizes):
                yield from pieces
                continue
        if not after.isdisjoint(producers(tv)):
            after.add(tv)


def reason_to_cut(
    products: Mapping[TensorView, Product], facts: Facts, target: Target
) -> Cut | None:
    """Any other reduction in the kernel must be a statistic of the rows."""
    if again := _read_by_reductions(facts.fusion).intersection(products):
        return Cut({tv: _AGAIN for tv in products if tv in again})
    behind = ancestors(tv for x in products.values() for tv in x.contraction.weights)
    if sums := [tv for tv in behind if tv in facts.reductions]:
        return Cut({sums[-1]: "a product's weights need it before they can stream"})
    for nest in facts.nests:
        own = [tv for tv in nest.reductions if tv in products]
        if not own and (nest.reductions or volume(nest.axes) > target.parallel_work):
            return Cut(dict.fromkeys(nest.outputs, "it shares no loops with a product"), apart=True)
        rest = ancestors(nest.outputs, own)
        if others := [tv for tv in rest if tv in nest.reductions and tv not in own]:
            return Cut({others[-1]: "it is read beside a product, in other loops"})
        if repeated := [tv for tv in own if tv in nest.normalizers]:
            return _stored(repeated[0], facts, "its readers would compute a product many times")
    return None


def unsuited(
    products: Mapping[TensorView, Product], shape: Shape, tile: Tile, facts: Facts, target: Target
) -> Cut | None:
    """All products of a kernel share one block, and each block pays for their prologues."""

    def is_unlike(weights: Weights) -> bool:
        lacks_halves = tile.form is Form.mma and not weights.has_halves
        return lacks_halves or weights.is_along_k != shape.weights.is_along_k

    if unlike := [tv for tv, x in products.items() if is_unlike(x.weights)]:
        reason = "its product needs a block of another shape"
        for nest in facts.nests:
            if (own := products.keys() & nest.reductions) and own <= set(unlike):
                return Cut(dict.fromkeys(nest.outputs, reason), apart=True)
        return _stored(unlike[0], facts, reason)
    for contraction, weights in products.values():
        each = weights.prologue * volume(weights.pieces) * tile.height / tile.width
        loaded = shape.columns * shape.k * ceil_div(shape.m, MAX_ROWS)
        is_dear = each > SPARE_OPERATIONS * weights.itemsize or shape.m > MAX_ROWS
        is_dear |= weights.has_statistics and shape.k * weights.itemsize <= 4 * SHORT_BYTES
        is_much = each * loaded > target.processors * target.parallel_work
        computed = [tv for tv in map(_narrowest, contraction.rows) if tv.definition]
        if is_dear and is_much and computed:
            return Cut(dict.fromkeys(computed, "each block of a product would compute it again"))
    return None


def _read_by_reductions(fusion: Fusion) -> set[TensorView]:
    sums = (tv for tv in fusion.tvs if isinstance(tv.definition, Reduce))
    return set(ancestors(x for tv in sums for x in producers(tv)))


def _stored(total: TensorView, facts: Facts, reason: str) -> Cut:
    """With its epilogue, unless that is another product's too, or ends in a store already."""
    end = end_of_epilogue(total, facts.fusion)
    sums = [tv for tv in ancestors([end], [total]) if isinstance(tv.definition, Reduce)]
    return Cut({end if sums == [total] and end in facts.cuttable else total: reason})


def _narrowest(tv: TensorView) -> TensorView:
    """`tv`, or what it only moves or widens."""
    while (expr := tv.definition) and len(expr.producers) == 1:
        (source,) = expr.producers
        is_cast = isinstance(expr, Pointwise) and expr.op is Op.CAST
        is_wider = is_cast and source.dtype.itemsize < tv.dtype.itemsize
        if not (is_wider or expr.name in ("broadcast", "permute")):
            break
        tv = source
    return tv
