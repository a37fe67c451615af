"""The cuts around windows.

Each tap computes its element again, so what a window reads is stored first unless it is cheap.
And a stencil's loops suit no other reduction, so the two never share a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from fuser.idmodel import IdModel
from fuser.ir import (
    Copy,
    Fusion,
    Layout,
    Pad,
    Pointwise,
    TensorView,
    Window,
    ancestors,
    copy_of,
    is_cast,
    producers,
    replace_operand,
    typical_count,
)
from fuser.ops.boundary import output_order
from fuser.scheduler.heuristics.analysis import CHEAP
from fuser.scheduler.heuristics.gpu.windows import FEW_TAPS
from fuser.scheduler.heuristics.windows import Form, Windows, is_elementwise
from fuser.symbolic import APPROXIMATE, Op
from fuser.target import WARP, Target
from fuser.transforms.contractions import end_of_epilogue

STORING = 64  # operations that take as long as writing an element and reading it back
FUNCTION = 16  # operations that a division or a math function counts for


def around_windows(
    fusion: Fusion, stored: Collection[TensorView], target: Target
) -> dict[TensorView, str]:
    """The cuts to add to `stored`, each with the layout that its readers want."""
    tvs = fusion.tvs
    if not any(x.has_window for x in tvs):
        return {}
    cutter = _Cutter(fusion, stored, target)
    for tv in (x for x in tvs if x.has_window):
        cutter.before_window(tv)
    for tv in tvs:
        if tv in cutter.stored or tv.layout or not is_elementwise(tv):
            cutter.between_reductions(tv)
    for tv in tvs:
        if not is_elementwise(tv) and cutter.is_stencil(tv):
            cutter.turn_weights(tv)
    for tv in fusion.outputs if target.simt else ():
        cutter.turn_images(tv)
    return cutter.cuts


class _Cutter:
    def __init__(self, fusion: Fusion, stored: Collection[TensorView], target: Target) -> None:
        self.fusion, self.target, self.stored = fusion, target, set(stored)
        self.graph = IdModel(fusion, allow_self_mapping=True).exact
        self.cuts: dict[TensorView, str] = {}

    def before_window(self, windows: TensorView) -> None:
        (operand,) = producers(windows)
        behind, count = self._computed(operand), self._count(operand)
        if not all(map(is_elementwise, behind)):
            self._cut(operand, "windows read it, and it comes from a reduction")
            return
        ops = (x.definition for x in behind if self._count(x) * CHEAP > count)
        cost = sum(_cost(x.op) for x in ops if isinstance(x, Pointwise))
        spacings = (x.slide.spacing for x in windows.root_to_logical if isinstance(x, Window))
        times = self._count(windows) / max(count * math.prod(spacings), 1)
        if cost * (times - 1) > STORING and count > self.target.negligible_work // CHEAP:
            self._cut(operand, f"its windows would compute each element {times:.3g} times")

    def between_reductions(self, end: TensorView) -> None:
        """Part the windows on the way to `end` from the reductions that are not theirs."""
        behind = self._on_the_way(end)
        if not any(x.has_window for x in behind):
            return
        if not (is_elementwise(end) or self.is_stencil(end)):
            for total in behind:
                is_live = not is_elementwise(total) and total in self._on_the_way(end)
                if is_live and self.is_stencil(total):
                    last = end_of_epilogue(total, self.fusion)
                    reason = "it is made of windows, and is reduced again"
                    self._cut(last if last in behind else total, reason)
        for _, operand in self._beside_windows(end):
            if not all(map(is_elementwise, self._computed(operand))):
                self._cut(operand, "it comes from a reduction, and meets windows")

    def turn_weights(self, total: TensorView) -> None:
        """Where lanes go along the channels, a copy of the weights has those innermost too."""
        axes = [total.axes[at] for at in output_order(self.fusion, total)]
        windows = Windows.among(self._on_the_way(total), self.graph)
        runs = [self.graph.group(x) for x in axes if not x.is_broadcast][-1:]
        if not runs or runs[0] in windows.places:
            return
        if not self._pays_for_a_copy(total):
            return
        for reader, operand in self._beside_windows(total):
            groups = [self.graph.group(x) if x in self.graph else None for x in operand.axes]
            is_weight = runs[0] in groups and not windows.taps.keys().isdisjoint(groups)
            if is_weight and self._count(operand) * CHEAP < self._count(total):
                order = sorted(range(operand.ndim), key=lambda at: groups[at] is runs[0])
                self._turn(reader, operand, order, "the lanes of windows go along its channels")

    def turn_images(self, end: TensorView) -> None:
        """Where a GPU's threads go along the places, a copy of the images has those innermost."""
        behind, group, typical = self._on_the_way(end), self.graph.group, self.fusion.sizes.typical
        axes = [x for at in output_order(self.fusion, end) if not (x := end.axes[at]).is_broadcast]
        if not axes or group(axes[-1]) not in Windows.among(behind, self.graph).places:
            return
        taps = [
            [x for x in tv.logical if x.is_reduction] for tv in behind if not is_elementwise(tv)
        ]
        counts = [math.prod(typical(x.extent) for x in each) for each in taps]
        if sum(counts) <= FEW_TAPS and len({x.shape for x in self.fusion.outputs}) == 1:
            return  # the results are turned in shared memory
        steps = (x for tv in behind for x in tv.root_to_logical if isinstance(x, Window))
        slid = {group(x.inputs[0]) for x in steps}
        for reader in (x for x in behind if x.has_window):
            (images,) = producers(reader)
            if not all(x in self.graph for x in images.axes):  # it is such a copy already
                continue
            order = output_order(self.fusion, images)
            run = [images.axes[at] for at in order if not images.axes[at].is_broadcast][-1:]
            is_across = any(group(x) not in slid and typical(x.extent) > CHEAP for x in run)
            is_first = not any(x.has_window for x in self._computed(images))
            places = math.prod(typical(x.extent) for x in images.axes if group(x) in slid)
            is_across &= places > 2 * WARP  # or a block has many channels, and uses whole sectors
            if is_across and is_first and self._pays_for_a_copy(images):
                order = sorted(order, key=lambda at: group(images.axes[at]) in slid)
                self._turn(reader, images, order, "its windows would be read across memory")

    def _pays_for_a_copy(self, tv: TensorView) -> bool:
        """On a GPU that takes a launch, in which each multiprocessor does about this much."""
        target = self.target
        least = target.processors * target.parallel_work // 4
        return self._count(tv) >= (least if target.simt else target.negligible_work)

    def _turn(self, reader: TensorView, tv: TensorView, order: list[int], reason: str) -> None:
        turned = copy_of(tv, f"{tv.name}_turned")
        turned.layout = Layout.dense(turned.shape, order)
        replace_operand(reader, tv, turned)
        self.cuts[turned] = reason

    def is_stencil(self, tv: TensorView) -> bool:
        windows = Windows.among(self._on_the_way(tv), self.graph)
        return bool(windows.taps) and windows.form_of(tv, self.fusion.sizes) is Form.stencil

    def _beside_windows(self, end: TensorView) -> list[tuple[TensorView, TensorView]]:
        """The tensors made from windows on the way to `end`, each with an operand that is not."""
        windowed: set[TensorView] = set()
        found = []
        for tv in self._on_the_way(end):
            if tv.has_window:
                windowed.add(tv)
            elif not windowed.isdisjoint(producers(tv)):
                windowed.add(tv)
                found += [(tv, x) for x in producers(tv) if x not in windowed]
        return found

    def _on_the_way(self, end: TensorView) -> list[TensorView]:
        """What the kernel that makes `end` computes."""
        return [x for x in ancestors([end], self.stored) if x is end or x not in self.stored]

    def _computed(self, tv: TensorView) -> list[TensorView]:
        """What a reader of `tv` computes for it."""
        return [] if tv in self.stored else self._on_the_way(tv)

    def _count(self, tv: TensorView) -> int:
        return typical_count(tv, self.fusion.sizes)

    def _cut(self, tv: TensorView, reason: str) -> None:
        """At `tv`, or at what it only rearranges, pads or widens."""
        while len(sources := producers(tv)) == 1 and not tv.has_window:
            expr, (source,) = tv.definition, sources
            moves = isinstance(expr, Copy | Pad) and self._count(source) <= self._count(tv)
            if not (moves or (is_cast(tv) and source.dtype.bits < tv.dtype.bits)):
                break
            tv = source
        tv.layout = tv.layout or Layout.dense(tv.shape, output_order(self.fusion, tv))
        self.cuts[tv] = reason
        self.stored.add(tv)


def _cost(op: Op) -> int:
    return FUNCTION if op in APPROXIMATE or op is Op.DIV else 1
