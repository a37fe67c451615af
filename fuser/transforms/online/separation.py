"""Scores that are folded along both axes, as in attention's backward pass.

    ds = f(q @ k.T, g @ v.T)            dq = ds @ k            dk = ds.T @ q

A block that owns some rows of dq would add to all of dk. So each *pass*, the folds that can be made
together, gets a copy of the scores, and becomes a cascade of its own. That costs products, but
needs neither atomics nor memory. Folds on which further scores depend, such as a softmax's
statistics, are a pass ahead of the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fuser.ir import (
    Copy,
    Fusion,
    Pointwise,
    Reduce,
    TensorView,
    ancestors,
    clone_tensor,
    producers,
    replace_operand,
    typical_count,
)
from fuser.transforms.online.placements import Dim, Reach, finest

MAX_STEPS = 200  # tensors that follow from the scores, of which each pass gets a copy


class _Folds(Reach):
    """Follows the scores to each of their reductions, whichever its axis, and no further."""

    def find(self) -> dict[TensorView, Dim]:
        """The dim of each. Empty if something else needs the scores."""
        folds: dict[TensorView, list[Dim]] = {}
        pending = set(self.consumers[self.scores])
        while pending and len(self.placed) < MAX_STEPS:
            pending.remove(tv := min(pending, key=self._order.__getitem__))
            expr = tv.definition
            if isinstance(expr, Reduce) and len(expr.operands) == 1 and tv.root == tv.logical:
                axes = zip(tv.root, self.placed[producers(tv)[0]])
                folds[tv] = [dim for x, own in axes if x.is_reduction for dim in own]
            elif isinstance(expr, Pointwise | Copy) and (placement := self._place(tv)):
                self.placed[tv] = placement
                pending.update(self.consumers[tv])
            else:
                return {}
        dims = {tv: finest(own) for tv, own in folds.items()}
        is_needed = bool(pending) or not self.outputs.isdisjoint(self.placed)
        if is_needed or any(len(x) != 1 for x in dims.values()):
            return {}
        return {tv: dim for tv, (dim,) in dims.items()}

    def _comes_from_scores(self, tv: TensorView) -> bool:
        return False  # an earlier pass makes it


def separate(
    fusion: Fusion,
    scores: TensorView,
    consumers: Mapping[TensorView, list[TensorView]],
    order: Mapping[TensorView, int],
) -> tuple[list[TensorView], dict[TensorView, TensorView]]:
    """Give each pass its own scores, in place, if they are folded along two axes.

    Returns the copies of `scores`, and for `rejoin` the term that each fold had.
    """
    reach = _Folds(fusion, scores, consumers, order)
    folds = reach.find()
    if len(set(folds.values())) != 2:
        return [], {}
    early = set(ancestors((x for tv in folds for x in producers(tv)), {scores}))
    passes: dict[tuple[Dim, bool], list[TensorView]] = {}
    for tv, dim in folds.items():
        passes.setdefault((dim, tv in early), []).append(tv)
    others = _other_scores(fusion, reach.placed, scores, consumers).difference(reach.placed)
    terms, copied = {tv: producers(tv)[0] for tv in folds}, others.union(reach.placed)
    copied |= {producers(x)[0] for x in copied if isinstance(x.definition, Reduce)}
    outside, copies = consumers.keys() - copied, []
    needed = [ancestors((terms[x] for x in own), outside) for own in passes.values()]
    if any(len(tvs.intersection(consumers[x])) > 1 for tvs in map(set, needed) for x in others):
        return [], {}  # a cascade must start from those, or they would be stored
    for number, (own, tvs) in enumerate(zip(passes.values(), needed)):
        twins: dict[TensorView, TensorView] = {}
        for tv in filter(copied.__contains__, tvs):
            twins[tv] = clone_tensor(tv, f"{tv.name}_pass{number}", twins)
        for tv in own:
            replace_operand(tv, terms[tv], twins[terms[tv]])
        copies.append(twins[scores])
    return copies, terms


def rejoin(terms: Mapping[TensorView, TensorView]) -> None:
    for tv, term in terms.items():
        replace_operand(tv, producers(tv)[0], term)


def _other_scores(
    fusion: Fusion,
    placed: Iterable[TensorView],
    scores: TensorView,
    consumers: Mapping[TensorView, list[TensorView]],
) -> set[TensorView]:
    """Further products of the same size that join the scores, and all that is on their way."""
    count, inside = typical_count(scores, fusion.sizes), set(placed)
    large = {x for x in consumers if typical_count(x, fusion.sizes) == count}
    joins = [x for x in inside & large if x is not scores]
    ends = {
        x for x in consumers if x not in large or not isinstance(x.definition, Pointwise | Copy)
    }
    found: set[TensorView] = set()
    for tv in ancestors(joins, ends):
        if isinstance(tv.definition, Reduce):
            is_scores = tv.definition.is_product
        else:
            is_scores = not found.isdisjoint(producers(tv))
        if is_scores and tv in large:
            found.add(tv)
    return found
