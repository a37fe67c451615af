"""Cancelling reshapes: loop over the axes that a reshape started from.

Loops over a merged axis reach its parts by division and modulo. Loops over the parts need
neither, and show where a part is short, resized, or just a repeat of the same values.
"""

from __future__ import annotations

from collections.abc import Callable

from fuser.idmodel import Dependence, Direction, IdModel, ValGraph, bfs
from fuser.ir import (
    Copy,
    Fusion,
    Resize,
    TensorView,
    Transform,
    Window,
    descendants,
    folded_axes,
)
from fuser.scheduler.replay import schedule_by


def cancel_reshapes(
    fusion: Fusion,
    start: TensorView | None = None,
    *,
    keep_innermost: bool = False,
    keep: Callable[[Transform], bool] = lambda _: False,
    graph: ValGraph | None = None,
) -> None:
    """Undo, in loop domains, the reshapes downstream of `start`, or else all of them.

    A transform stays if it leads to a resize, window, reduction or scan, or if `keep` says so.
    """
    graph = graph or IdModel(fusion, allow_self_mapping=True).exact
    tvs = fusion.tvs
    for tv in reversed(tvs if start is None else descendants([start], tvs)):
        transforms = [t for t in reversed(tv.root_to_logical) if not keep(t)]
        if (
            not transforms
            or not isinstance(tv.definition, Copy)
            or any(isinstance(t, Resize | Window) for t in tv.root_to_logical)
        ):
            continue
        below = descendants([tv], tvs)
        later = (t for x in below for t in x.root_to_logical)
        resized = [t.inputs[0] for t in later if isinstance(t, Resize | Window)]
        folded = [x for other in below for x in folded_axes(other)]
        pinned = [graph.group(x) for x in resized + folded]
        for transform in transforms:
            if keep_innermost and tv.logical[-1] in transform.outputs:
                continue
            outputs = [graph.group(x) for x in transform.outputs]
            leads_to = bfs(
                graph,
                outputs,
                pinned,
                direction=Direction.forward,
                dependence=Dependence.permissive,
                require_all=False,
            )
            if not leads_to.reached:
                _cancel(fusion, transform, below, graph)


def _cancel(fusion: Fusion, transform: Transform, tvs: list[TensorView], graph: ValGraph) -> None:
    outputs = {graph.group(x) for x in transform.outputs}

    def is_free(tv: TensorView) -> bool:
        # Another reshape may have produced the same axis in its own way, and then it stays.
        matched = (x for x in tv.loop if x in graph and graph.group(x) in outputs)
        return all(x.definition in (None, transform) for x in matched)

    free = [tv for tv in tvs if is_free(tv)]
    schedule_by(fusion, free, [(transform, Direction.backward)], graph)
    for tv in free:
        for new in tv.transforms:
            if new.inputs[0] not in graph:
                graph.add_transform(new)
