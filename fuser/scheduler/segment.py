"""The segmenter: which tensors go through memory, and which share a kernel.

Resize propagation copies a tensor once for each way in which it is read, and k stacked rotations
read their input in 3^k ways. Past a budget the tensor is *cut*: stored by one kernel, and read by
the later ones as an input.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import networkx as nx

from fuser.ir import (
    Copy,
    Fusion,
    Layout,
    TensorView,
    ancestors,
    clone_tensor,
    producers,
    replace_operand,
)
from fuser.symbolic import ZERO, Op

MAX_COPIES = 12  # of one computed tensor; this fits three stacked rotations in a kernel


@dataclass(frozen=True)
class Segments:
    kernels: list[Fusion]  # in launch order; tensors in memory keep their names
    cuts: dict[TensorView, str]  # with the reason for each
    temporaries: list[TensorView]  # the cuts that are not outputs


def segment(fusion: Fusion) -> Segments:
    """Cut `fusion` into fusions of one kernel each. Temporaries are given a layout."""
    tvs = fusion.tvs
    cuts = _choose_cuts(fusion, tvs)
    temporaries = [tv for tv in cuts if tv not in fusion.outputs]
    for tv in temporaries:
        tv.layout = Layout.dense(tv.shape, range(tv.ndim))

    # A kernel's stage is the longest chain of cuts before it.
    stage: dict[TensorView, int] = {}
    for tv in tvs:
        stage[tv] = max((stage[x] + (x in cuts) for x in producers(tv)), default=0)
    stored = [tv for tv in (*fusion.outputs, *temporaries) if ZERO not in tv.shape]
    sharing: nx.Graph[Hashable] = nx.Graph()
    for tv in stored:
        sources = (
            x for x in ancestors([tv], cuts) if x is not tv and (x in cuts or not x.definition)
        )
        nx.add_star(sharing, [tv, *((stage[tv], x) for x in sources)])
    component = {x: at for at, found in enumerate(nx.connected_components(sharing)) for x in found}
    groups: dict[tuple[int, int], list[TensorView]] = defaultdict(list)
    for tv in stored:
        groups[stage[tv], component[tv]].append(tv)
    kernels = [_extract(fusion, groups[key], cuts) for key in sorted(groups)]
    return Segments(kernels, cuts, temporaries)


def _choose_cuts(fusion: Fusion, tvs: list[TensorView]) -> dict[TensorView, str]:
    """Count, consumers first, the distinct routes by which stored tensors read each tensor."""
    free: set[TensorView] = set()  # views and casts of inputs: reading them again costs nothing
    for tv in tvs:
        moves = isinstance(tv.definition, Copy) or getattr(tv.definition, "op", None) is Op.CAST
        if tv.definition is None or (moves and free.issuperset(producers(tv))):
            free.add(tv)

    numbers: dict[Hashable, int] = {}  # routes are numbered, so that long ones stay small

    def number(*route: Hashable) -> int:
        return numbers.setdefault(route, len(numbers))

    routes: dict[TensorView, set[int]] = defaultdict(set)
    for tv in fusion.outputs:
        routes[tv].add(number(tv.shape))
    cuts: dict[TensorView, str] = {}
    read = {x for tv in tvs for x in producers(tv)}
    for tv in reversed(tvs):
        if tv.definition and tv.definition.name == "segment_set" and tv in read:
            cuts[tv] = "segment_set asks for it"
        elif tv not in free and len(routes[tv]) > MAX_COPIES:
            cuts[tv] = (
                f"it is read in {len(routes[tv])} ways, over the budget of {MAX_COPIES} copies"
            )
        if tv in cuts:
            routes[tv] = {number(tv)}
        movement = _movement(tv)
        for producer in producers(tv):
            routes[producer] |= {number(x, movement) if movement else x for x in routes[tv]}
    return dict(reversed(cuts.items()))


def _movement(tv: TensorView) -> Hashable:
    """How the definition of `tv` moves elements, or None if it keeps them in place."""
    unpaired = (
        (tv.definition.removed, tv.definition.added)
        if isinstance(tv.definition, Copy)
        else ((), ())
    )
    if tv.root == tv.logical and not any(unpaired):
        return None
    kept = tuple(tv.root.index(x) if x in tv.root else x.extent for x in tv.logical)
    return unpaired, kept, tuple(t.key for t in tv.root_to_logical)


def _extract(fusion: Fusion, outputs: list[TensorView], cuts: dict[TensorView, str]) -> Fusion:
    """A fusion of its own that computes `outputs` from inputs and earlier cuts."""
    part = Fusion(fusion.sizes)
    twins: dict[TensorView, TensorView] = {}
    for tv in ancestors(outputs, cuts):
        if tv in outputs or (tv.definition and tv not in cuts):
            twin = clone_tensor(tv, tv.name)
            for producer in producers(tv):
                replace_operand(twin, producer, twins[producer])
        else:
            axes = [x.clone() for x in tv.axes]
            part.inputs.append(twin := TensorView(tv.name, tv.dtype, axes, axes))
        twin.layout = tv.layout if tv in outputs or twin.definition is None else None
        twins[tv] = twin
    part.outputs = [twins[tv] for tv in outputs]
    return part


def explain(segments: Segments) -> str:
    """The kernels with their schedules, once they have them, and the reason for each cut."""
    lines = []
    for number, part in enumerate(segments.kernels):
        reads = ", ".join(x.name for x in part.inputs if isinstance(x, TensorView)) or "nothing"
        lines.append(f"kernel {number} reads {reads} and writes, by these loops:")
        for tv in part.outputs:
            loops = (f"{x.extent} {x.parallel.name}" for x in tv.loop)
            lines.append(
                f"  {tv.name} {tv.dtype.name}{list(tv.shape)}: {' x '.join(loops) or 'none'}"
            )
    lines += (f"cut at {tv.name}, because {reason}" for tv, reason in segments.cuts.items())
    return "\n".join(lines) or "no kernels: every output is empty"
