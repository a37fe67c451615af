"""Which seams a GPU unrolls, beyond the few that any machine does.

An element of a cat chooses among all the pieces, at a dozen instructions for each. A thread that
takes the same place in every piece chooses nothing, and its code is no longer.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from fuser.ir import Cat, Fusion, TensorView, ancestors, producers
from fuser.ops.moving.resampling import Resample
from fuser.ops.moving.resizes import CAT_OF_SOME, MAX_PIECES
from fuser.scheduler.heuristics.analysis import LARGE, NestFacts
from fuser.scheduler.heuristics.axes import MAX_UNROLL, SHORT_AXIS, Axis, find_seams, volume
from fuser.scheduler.heuristics.gpu.launch import SMALL_CLASS, Launch, affordable
from fuser.scheduler.heuristics.tiling import ACCUMULATORS, Tiler
from fuser.symbolic import ZERO, Node, const_factor, simplify
from fuser.target import LINE_BYTES, WARP

MANY_PIECES = 5  # with fewer, the choice hides behind the memory's time
MAX_JOINED = 2 * MAX_PIECES  # in one kernel; more would take seconds to compile
THIN_BYTES = 2 * LINE_BYTES  # of a row, of which shared memory holds two warps' in and out
MAX_COPIED = 512  # operations that follow a cat, over all of its unrolled pieces


def runs_to_join(fusion: Fusion) -> list[TensorView]:
    """The runs of a long cat's pieces that need not be stored, since no element will choose."""
    runs: list[TensorView] = []
    for tv in (x for x in fusion.outputs if isinstance(x.definition, Cat)):
        if len(lengths := _lengths(tv)) <= MAX_JOINED and len(set(lengths)) == 1:
            runs += filter(_is_run, _pieces(tv))
    return runs


def _pieces(cat: TensorView) -> list[TensorView]:
    assert cat.definition
    return [x for pad in cat.definition.producers for x in producers(pad)]


def _is_run(tv: TensorView) -> bool:
    return tv.definition is not None and tv.definition.name == CAT_OF_SOME


def _lengths(cat: TensorView) -> list[Node]:
    """Those of all its pieces, whether or not they were first joined in runs."""
    assert isinstance(cat.definition, Cat)
    spans = itertools.pairwise((ZERO, *cat.definition.ends))
    each = (
        _lengths(x) if _is_run(x) else [end - start] for x, (start, end) in zip(_pieces(cat), spans)
    )
    return list(map(simplify, itertools.chain(*each)))


def unroll_seams(launch: Launch, nest: NestFacts) -> Tiler:
    """The start of a nest's loops."""
    axes, unrolled = list(nest.axes), list[Axis]()
    is_short = any(x.seam == 1 and x.size <= MAX_UNROLL for x in axes)
    if (nest.reductions or is_short) and any(isinstance(x.definition, Resample) for x in nest.bulk):
        # Each place is a seam, and `share_taps` chooses how many of them a thread takes.
        return replace(Tiler.of(axes, max_unroll=1), max_unroll=MAX_UNROLL)
    seamed = [x for x in axes if x.seam]
    if len(seamed) > 1 and not nest.reductions and 1 < seamed[-1].piece < SHORT_AXIS:
        # Such pieces of a padded image's rows would each be stored to parts of sectors.
        return replace(Tiler.of(axes, max_unroll=1), max_unroll=MAX_UNROLL)
    for at, axis in reversed(list(enumerate(axes))):
        if not (unrolled or nest.reductions) and (count := _count_parts(launch, axis, nest)):
            parts, *inside = axis.split(count, inner_split=False) if count < axis.size else (axis,)
            unrolled, axes[at : at + 1] = [parts], inside
        else:
            axes[at] = _with_fewer_seams(launch, axis, nest)
    return Tiler.of(axes, unrolled=unrolled)


def share_choices(launch: Launch, tiler: Tiler, width: int, nest: NestFacts) -> int:
    """Where many seams fall inside vectors, a thread takes one place in several rows.

    It then chooses its piece once. Returns the lanes that are left.
    """
    last = tiler.outer[-1]
    if nest.reductions or tiler.unrolled or len(tiler.outer) < 2:
        return width
    pieces = sum(len(_lengths(tv)) for tv in _cats_along(launch, last, nest))
    lanes, rows = math.gcd(last.seam, const_factor(last.extent), width), tiler.outer[-2]
    # Rows that a warp takes together end where a warp does, so that its stores fill their sectors.
    together = WARP // math.gcd(WARP, last.size // lanes) if last.is_constant else 1
    spare = affordable(tiler.outer, lanes * launch.target.busy_threads)
    most = min(MAX_UNROLL, 2 * width // lanes, spare, rows.size // (together * ACCUMULATORS))
    if pieces < MANY_PIECES or not last.seam or lanes == width or most < 2:
        return width
    groups, inner = rows.split(together)
    outer, unrolled = groups.split(most)
    tiler.outer[-2:-1], tiler.unrolled = [outer, inner], [unrolled]
    return lanes


def _cats_along(launch: Launch, axis: Axis, nest: NestFacts) -> list[TensorView]:
    group = launch.graph.group
    own = {group(x) for x in axis.sources}  # the loop itself may be a merge, which is in no graph
    return [
        tv
        for tv in _largest(launch, nest)
        if isinstance(x := tv.definition, Cat) and group(tv.root[x.axis]) in own
    ]


def _count_parts(launch: Launch, axis: Axis, nest: NestFacts) -> int:
    """Into how many equal parts with no seam to unroll `axis`, or 0 to leave it to `Tiler`."""
    if not (cats := _cats_along(launch, axis, nest)):
        return 0
    lengths = [x for tv in cats for x in _lengths(tv)]
    if axis.is_constant:
        count = axis.size // axis.piece
        # A thread can take a thin row whole, since those of its block go through shared memory.
        is_thin = axis is nest.axes[-1] and axis.size * max(2, cats[0].dtype.itemsize) <= THIN_BYTES
        is_thin &= volume(nest.axes) >= SMALL_CLASS * launch.target.parallel_work
        is_few = count <= 2 * len(lengths) + MAX_UNROLL
        if len(lengths) < MANY_PIECES or count <= MAX_UNROLL or not (is_few or is_thin):
            return 0
    else:
        count = len(lengths) // len(cats)
        if any(simplify(x * count) is not axis.extent for x in lengths):
            return 0
    return count if count * _operations_after(cats, nest) <= MAX_COPIED else 0


def _operations_after(cats: list[TensorView], nest: NestFacts) -> int:
    return 1 + len(set(nest.tvs).difference(ancestors(cats)))


def _with_fewer_seams(launch: Launch, axis: Axis, nest: NestFacts) -> Axis:
    """Of seams too many to unroll, keep the largest tensors': those spare the most loads."""
    if nest.reductions or axis.size <= axis.piece * MAX_UNROLL:
        return axis
    seam = find_seams(_largest(launch, nest), launch.graph).get(launch.graph.group(axis.id))
    return replace(axis, seam=seam or axis.seam)


def _largest(launch: Launch, nest: NestFacts) -> list[TensorView]:
    least = volume(nest.axes) / LARGE
    return [tv for tv in nest.tvs if math.prod(map(launch.sizes.typical, tv.shape)) > least]
