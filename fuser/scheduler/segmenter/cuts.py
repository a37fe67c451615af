"""The cuts that are plain from a graph's shape, before any of it is scheduled.

Some are required: around a library call, before a gather, at a `segment_set`. The others keep the
time of a compile near linear in the graph. The sweep of `propagate.py` copies a tensor once for
each *route* by which stored tensors read it, and k stacked rotations read their input by 3^k
routes. So routes are counted, consumers first, and a tensor is cut where they pass a budget.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from fuser.ir import (
    Copy,
    Delegated,
    Fusion,
    Pad,
    Reduce,
    TensorView,
    ancestors,
    is_cast,
    producers,
)
from fuser.ops.moving.resizes import CAT_OF_SOME, MAX_PIECES
from fuser.scheduler.heuristics.axes import MAX_UNROLL
from fuser.scheduler.heuristics.gpu.products.cuts import after_products
from fuser.scheduler.heuristics.gpu.seams import runs_to_join
from fuser.scheduler.propagate import MAX_COPIES
from fuser.scheduler.segmenter.cascades import around_cascades, wait_together
from fuser.scheduler.segmenter.limits import Limits
from fuser.scheduler.segmenter.stencils import around_windows
from fuser.scheduler.segmenter.summaries import FEW_TERMS, LONG_ROW, summaries
from fuser.target import Target
from fuser.transforms.contractions import Contraction, Role, end_of_epilogue, find_contractions


@dataclass
class _Routes:
    """The ways from one tensor to the stored tensors that read it."""

    distinct: set[int] = field(default_factory=set)  # numbered, so that long ones stay small
    transforms: int = 0  # the most on any of them
    depth: int = 0  # the most ops on any of them


def choose_cuts(
    fusion: Fusion, gathered: Collection[TensorView], target: Target, limits: Limits
) -> dict[TensorView, str]:
    """The tensors to store, producers first, with the reasons. Gathers read `gathered`."""
    tvs, contractions = fusion.tvs, find_contractions(fusion)
    products = after_products(fusion, target) if target.simt else {}
    products |= _between_products(fusion, contractions, target)
    required = summaries(fusion, contractions, products, target)
    required |= products | _required(tvs, gathered)
    for tv in runs_to_join(fusion) if target.simt else ():
        del required[tv]
    required = around_windows(fusion, required, target) | required
    required, whole = around_cascades(fusion, required)
    tvs = fusion.tvs  # with any copies that it has added
    free = _free_to_reread(tvs)
    numbers: dict[Hashable, int] = {}

    def number(*route: Hashable) -> int:
        return numbers.setdefault(route, len(numbers))

    routes: dict[TensorView, _Routes] = defaultdict(_Routes)
    for tv in fusion.outputs:
        routes[tv].distinct.add(number(tv.shape))  # outputs of one shape share their loops
    cuts: dict[TensorView, str] = {}
    for tv in reversed(tvs):
        excess = None if tv in whole else _over_budget(tv, routes[tv], tv in free, limits)
        if reason := required.get(tv) or excess:
            cuts[tv], routes[tv] = reason, _Routes({number(tv)})
        elif isinstance(tv.definition, Reduce):
            # Most routes differ only along its broadcasts; the scheduler counts the others.
            routes[tv].distinct = {number(tv)}
        own, movement = routes[tv], _movement(tv)
        for longer in (routes[x] for x in producers(tv)):
            longer.distinct |= {number(x, movement) if movement else x for x in own.distinct}
            longer.transforms = max(longer.transforms, own.transforms + len(tv.root_to_logical))
            longer.depth = max(longer.depth, own.depth + 1)
    wait_together(fusion, cuts)
    return dict(reversed(cuts.items()))


def _required(tvs: list[TensorView], gathered: Collection[TensorView]) -> dict[TensorView, str]:
    read = {x for tv in tvs for x in producers(tv)}
    delegated = [tv.definition for tv in tvs if isinstance(tv.definition, Delegated)]
    handed_over = {tv: expr.name for expr in delegated for tv in expr.producers}
    cuts = {}
    for tv in tvs:
        if tv.definition is None:
            continue
        if isinstance(tv.definition, Delegated):
            cuts[tv] = f"the delegated {tv.definition.name} writes it"
        elif tv in handed_over:
            cuts[tv] = f"the delegated {handed_over[tv]} reads it"
        elif tv.definition.name == "segment_set" and tv in read:
            cuts[tv] = "segment_set asks for it"
        elif tv.definition.name == CAT_OF_SOME:
            cuts[tv] = f"it joins some of a cat's pieces, of which there are over {MAX_PIECES}"
        elif tv in gathered:
            cuts[tv] = "a gather reads it by value, which only memory allows"
    return cuts


def _between_products(
    fusion: Fusion, found: Collection[Contraction], target: Target
) -> dict[TensorView, str]:
    """Each block of a product needs whole rows of its operand, which another's blocks share out."""
    products = [x for x in found if x.size(Role.k, fusion.sizes) >= LONG_ROW // 2]
    # A sum over a product's columns, such as one that adds up scaled blocks, is its epilogue.
    read = set(ancestors(tv for x in products for tv in x.rows))
    read.update(ancestors(tv for x in products if x.axes(Role.m) for tv in x.weights))
    # A vector is cheap to store. Its reader would compute it an element at a time, without lanes.
    products += (x for x in found if not target.simt and _is_long_vector(x, fusion))
    ends = {end_of_epilogue(x.total, fusion): x.total for x in products if x.total in read}
    return {tv: f"it comes from the product {x.name}, and feeds another" for tv, x in ends.items()}


def _is_long_vector(product: Contraction, fusion: Fusion) -> bool:
    m, n, k = (product.size(x, fusion.sizes) for x in (Role.m, Role.n, Role.k))
    return m == 1 and n > FEW_TERMS and k > MAX_UNROLL


def _over_budget(tv: TensorView, routes: _Routes, is_free: bool, limits: Limits) -> str | None:
    if tv.definition is None or isinstance(tv.definition, Reduce):
        return None
    if len(routes.distinct) > MAX_COPIES and not is_free:
        return f"it is read in {len(routes.distinct)} ways, over the budget of {MAX_COPIES} copies"
    if isinstance(tv.definition, Pad):  # a piece of a cat has no values to store in its padding
        return None
    if routes.transforms > limits.transforms:
        return f"it is read through over {limits.transforms} splits, merges and resizes"
    if routes.depth >= limits.depth and not is_free:
        return f"{limits.depth} ops in a row follow it"
    return None


def _free_to_reread(tvs: list[TensorView]) -> set[TensorView]:
    """The inputs with their views and casts: storing one of these would save no work."""
    free: set[TensorView] = set()
    for tv in tvs:
        expr = tv.definition
        only_moves = isinstance(expr, Copy) or is_cast(tv)
        if expr is None or (only_moves and free.issuperset(producers(tv))):
            free.add(tv)
    return free


def _movement(tv: TensorView) -> Hashable:
    """How the definition of `tv` moves elements, or None if it keeps them in place.

    Routes differ by the index that they read, and an ID graph knows only its range.
    """
    expr = tv.definition
    unpaired = (expr.removed, expr.added) if isinstance(expr, Copy) else ((), ())
    if tv.root == tv.logical and not any(unpaired):
        return None
    kept = tuple(tv.root.index(x) if x in tv.root else x.extent for x in tv.logical)
    return unpaired, kept, tuple(t.key for t in tv.root_to_logical)
