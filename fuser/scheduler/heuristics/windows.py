"""What the heuristics know of windows: which axes are their places and taps, and who reduces those.

A *stencil* reduces the taps, as a pool does. A *correlation* keeps them and reduces the places, as
the gradient of a convolution's weights does. `stencils.py` has the loops of both.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

from fuser.idmodel import IdModel, ValGraph, ValGroup
from fuser.ir import (
    Cat,
    Check,
    Copy,
    Fusion,
    Gather,
    Iota,
    IterDomain,
    Pad,
    Pointwise,
    Reduce,
    Resize,
    Sizes,
    Slide,
    TensorView,
    Window,
    ancestors,
)
from fuser.scheduler.heuristics.analysis import NestFacts, Reduction, describe_reduction
from fuser.scheduler.heuristics.axes import (
    Axis,
)
from fuser.symbolic import bounds
from fuser.transforms.contractions import Role, find_contraction

WIDEST_STRIDE = 8  # between lanes, up to which shuffles of dense loads serve them
FEW_ROWS = 16  # of a contraction; more pay for a product's packing and register tiles


class Form(Enum):
    stencil = "it is made of windows, and the others are not"
    correlation = "it has a sum for each tap of a window, and the others have not"


@dataclass(frozen=True)
class Windows:
    """The groups that are taps, and those that are places, or are made from places."""

    graph: ValGraph  # EXACT
    taps: dict[ValGroup, ValGroup]  # each with the places of its window
    places: dict[ValGroup, Slide]

    @staticmethod
    def among(tvs: Iterable[TensorView], graph: ValGraph) -> Windows:
        taps, places = {}, {}
        for step in (x for tv in tvs for x in tv.root_to_logical):
            if isinstance(step, Window):
                out, tap = map(graph.group, step.outputs)
                places[out] = step.slide
                taps[tap] = out
            elif slide := places.get(graph.group(step.inputs[-1])):
                for x in step.outputs:
                    places.setdefault(
                        graph.group(x), slide if isinstance(step, Resize) else Slide()
                    )
        return Windows(graph, taps, places)

    @property
    def has_phases(self) -> bool:
        return any(x.spacing > 1 for x in self.places.values())

    def is_tap(self, axis: Axis) -> bool:
        return all(self.graph.group(x) in self.taps for x in axis.sources)

    def overlap_along(self, tap: Axis, axes: Iterable[Axis]) -> bool:
        """Whether one of `axes` has places of the window of `tap`, and so reads what it does."""
        places = {self.graph.group(x) for axis in axes for x in axis.sources}
        return any(self.taps.get(self.graph.group(x)) in places for x in tap.sources)

    def slide(self, axis: Axis) -> Slide | None:
        return next(
            filter(None, (self.places.get(self.graph.group(x)) for x in axis.sources)), None
        )

    def taps_along(self, axis: Axis) -> int:
        """The most taps of the windows that have their places along `axis`."""
        places = set(map(self.graph.group, axis.sources))
        taps = (x.members[0].extent for x, own in self.taps.items() if own in places)
        return max((int(bounds(x)[0]) for x in taps), default=1)

    def unmerged(self, axes: Iterable[Axis]) -> list[Axis]:
        """Padding lies between the rows of windows, so no axis continues into places or taps."""
        return [replace(x, stride=None) if self.slide(x) or self.is_tap(x) else x for x in axes]

    def form_of(self, total: TensorView, sizes: Sizes) -> Form | None:
        def any_of(groups: Iterable[ValGroup], ids: Iterable[IterDomain]) -> bool:
            return not set(groups).isdisjoint(map(self.graph.group, ids))

        product, reduced = find_contraction(total, sizes), set(total.logical) - set(total.axes)
        if not isinstance(total.definition, Reduce) or (
            product and product.size(Role.m, sizes) > FEW_ROWS
        ):
            return None
        if any_of(self.taps, reduced):
            return None if any_of(self.places, reduced) else Form.stencil
        is_correlation = any_of(self.taps, total.axes) and any_of(self.places, reduced)
        return Form.correlation if is_correlation else None

    def run_of(self, reduction: Reduction) -> Axis | None:
        """The axis, other than a tap, along which the largest input is densest."""
        axes = [x for x in reduction.kept + reduction.reduced if x.stride and not self.is_tap(x)]
        return min(axes, key=lambda x: abs(x.stride or 0), default=None)


def is_elementwise(tv: TensorView) -> bool:
    """Whether an element of `tv` needs only one of each operand, and has its own place."""
    return isinstance(tv.definition, Pointwise | Copy | Pad | Cat | Gather | Iota | Check | None)


def _form_here(
    windows: Windows, total: TensorView, reduction: Reduction, sizes: Sizes
) -> Form | None:
    """Windows that lie far apart, with their taps along memory, are rows like any others."""
    form, run = windows.form_of(total, sizes), windows.run_of(reduction)
    is_far = run is None or abs(run.stride or 0) > WIDEST_STRIDE
    return None if is_far and abs(reduction.reduced[-1].stride or 0) == 1 else form


def windowed_reductions(fusion: Fusion) -> dict[TensorView, tuple[Windows, Reduction, Form]]:
    """The stencils and the correlations."""
    tvs = fusion.tvs
    if not any(x.has_window for x in tvs):
        return {}
    graph, found = IdModel(fusion, allow_self_mapping=True).exact, {}
    for tv in (x for x in tvs if isinstance(x.definition, Reduce)):
        windows = Windows.among(ancestors([tv]), graph)
        reduction = describe_reduction(tv, graph, fusion.sizes, simt=False)
        if form := _form_here(windows, tv, reduction, fusion.sizes):
            found[tv] = windows, reduction, form
    return found


def form_of_nest(windows: Windows, nest: NestFacts, sizes: Sizes) -> Form | None:
    is_plain = all(tv in nest.reductions or is_elementwise(tv) for tv in nest.tvs)
    if not (windows.taps and nest.axes and is_plain) or nest.row:
        return None
    if not nest.reductions:
        return Form.stencil if windows.has_phases or windows.slide(nest.axes[-1]) else None
    form, *others = {_form_here(windows, *pair, sizes) for pair in nest.reductions.items()}
    return None if others or (form is Form.correlation and len(nest.reductions) > 1) else form
