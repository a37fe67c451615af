"""The parts of a fusion between its cuts, each as a Fusion of its own.

A part has its own copies of tensors, so scheduling one never changes another. Only a name says
that one part's output is another's input, and so no two tensors in memory may have the same.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping

from fuser.ir import (
    Delegated,
    Fusion,
    Gather,
    Reduce,
    Scan,
    TensorView,
    ancestors,
    clone_tensor,
    is_state,
    producers,
    replace_operand,
    tensor_like,
)
from fuser.ops.moving.strides import View, view_behind
from fuser.scheduler.disjoint_sets import DisjointSets
from fuser.symbolic import ONE, ZERO
from fuser.transforms.scatters import strided

Part = Fusion | TensorView  # the second is the result of a library call
Tables = Mapping[TensorView, View]  # where in memory the sources of gathers are found


def split_at(
    fusion: Fusion, cuts: Collection[TensorView], earlier: Mapping[str, Hashable] = {}
) -> list[list[TensorView]]:
    """What each part between `cuts` stores, in an order in which they can run.

    A delegated tensor is a part by itself. `earlier` has, by name, the kernel that wrote an input.
    """
    # A part's stage is the longest chain of cuts before it.
    stage: dict[TensorView, int] = {}
    for tv in fusion.in_order():
        waited = (stage[x] + 1 for x in fusion.waits.get(tv, ()))
        stage[tv] = max((*(stage[x] + (x in cuts) for x in producers(tv)), *waited), default=0)
    by_stage: dict[int, list[TensorView]] = defaultdict(list)
    for tv in dict.fromkeys((*fusion.outputs, *cuts)):
        if ZERO not in tv.shape:
            by_stage[stage[tv]].append(tv)

    parts: list[list[TensorView]] = []
    writer: dict[TensorView, Hashable] = {
        tv: earlier[tv.name] for tv in stage if tv.definition is None and tv.name in earlier
    }
    read_back = {tv: x[0] for tv, x in fusion.waits.items() if tv.definition is None}
    for _, stored in sorted(by_stage.items()):
        writer |= {tv: writer[x] for tv, x in read_back.items() if x in writer}
        # Library calls go first, so that a kernel may then overwrite what they read.
        parts += ([tv] for tv in stored if isinstance(tv.definition, Delegated))
        stored = [tv for tv in stored if not isinstance(tv.definition, Delegated)]
        for outputs in _sharers(stored, cuts, writer):
            writer.update(dict.fromkeys(outputs, len(parts)))
            parts.append(outputs)
    return parts


def boundaries(
    fusion: Fusion, parts: list[list[TensorView]], cuts: Collection[TensorView]
) -> Iterator[Collection[TensorView]]:
    """What each part may read: the cuts, and earlier parts' outputs if that is fewer bytes."""

    def bytes_read(outputs: list[TensorView], boundary: Collection[TensorView]) -> int:
        read = (x for x in ancestors(outputs, boundary) if x in boundary or not x.definition)
        sizes = (
            (x.dtype.itemsize, *(fusion.sizes.typical(y.extent) for y in x.axes)) for x in read
        )
        return sum(map(math.prod, sizes))

    consumers, wider = fusion.consumers(), set(cuts)
    for outputs in parts:
        is_less = len(wider) > len(cuts) and bytes_read(outputs, wider) < bytes_read(outputs, cuts)
        yield set(wider) if is_less else cuts
        wider.update(tv for tv in outputs if consumers[tv])


def shared_sums(
    parts: list[list[TensorView]], cuts: Collection[TensorView]
) -> dict[TensorView, int]:
    """The sums that several parts need, each with the first of those parts, which should store it.

    Another kernel might add in another order, and a value has the same bits wherever it is used.
    Each comes after those that it is computed from.
    """
    first: dict[TensorView, int] = {}
    shared, boundary = set(), set(cuts)
    for at, outputs in enumerate(parts):
        for tv in ancestors(outputs, boundary):
            if tv in first:
                shared.add(tv)
            elif tv not in cuts and _depends_on_order(tv):
                first[tv] = at
                boundary.add(tv)
    # All that is read of a state comes from one kernel.
    needed = ancestors(itertools.chain(*parts), cuts) if any(map(is_state, shared)) else []
    members = {tv: x for tv in needed for x in producers(tv) if is_state(x) and x in shared}
    sums = {tv: at for tv, at in first.items() if tv in shared and not is_state(tv)}
    sums |= {tv: first[state] for tv, state in members.items()}
    return {tv: sums[tv] for tv in needed if tv in sums} if members else sums


def _depends_on_order(tv: TensorView) -> bool:
    return isinstance(tv.definition, Reduce | Scan) and tv.definition.depends_on_order


def _sharers(
    stored: list[TensorView], cuts: Collection[TensorView], writer: Mapping[TensorView, Hashable]
) -> list[list[TensorView]]:
    """Tensors of a stage share a kernel if they read one input, or what one kernel wrote.

    So do all that read nothing but single integers, such as counters, since each is only a launch.
    """
    sets: DisjointSets[Hashable] = DisjointSets()
    own = set(stored)
    source: dict[TensorView, Hashable] = {}  # one of the things in memory that a tensor reads
    loaded = []
    for tv in ancestors(stored, cuts):
        if tv not in own and (tv in cuts or not tv.definition):
            source[tv] = writer.get(tv, tv)
            loaded.append(tv)
        elif read := [source[x] for x in producers(tv) if x in source]:
            source[tv] = read[0]
            for other in read[1:]:
                sets.join(read[0], other)
    others = (tv for tv in loaded if tv.dtype.is_float or any(x is not ONE for x in tv.shape))
    busy = {sets.leader(source[tv]) for tv in others}
    counters = [source[tv] for tv in loaded if sets.leader(source[tv]) not in busy]
    for other in counters[1:]:
        sets.join(counters[0], other)
    groups = defaultdict(list)
    for tv in stored:
        groups[sets.leader(source.get(tv, tv))].append(tv)
    return list(groups.values())


def find_tables(fusion: Fusion) -> Tables:
    """A gather reads through strides, so `x[i, j]` needs no copy of the flattened `x`."""
    tables = {}
    for expr in fusion.exprs:
        if isinstance(expr, Gather):
            view = view_behind(fusion, table := expr.producers[0])
            tables[table] = view if view.offset is ZERO else View.whole(table)
    return tables


def _as_input(fusion: Fusion, table: TensorView, view: View) -> TensorView:
    """A tensor of the shape of `table`, in the memory of the one that it views."""
    assert view.source.layout
    window = tensor_like(table, view.source.name)
    window.layout = strided(fusion, view.strides, view.source.layout.alignment)
    return window


def extract(
    fusion: Fusion,
    outputs: list[TensorView],
    cuts: Collection[TensorView] = (),
    tables: Tables | None = None,
) -> Fusion:
    """A fusion of its own that computes `outputs` from inputs and earlier cuts."""
    part, stored = Fusion(fusion.sizes), set(outputs)
    twins: dict[TensorView, TensorView] = {}
    for tv in ancestors(outputs, cuts):
        if tv in stored or (tv.definition and tv not in cuts):
            twin = clone_tensor(tv, tv.name, twins)
            if isinstance(tv.definition, Gather) and tables:
                table = tv.definition.producers[0]
                if table in tables and table not in cuts and table.definition:
                    part.inputs.append(window := _as_input(fusion, table, tables[table]))
                    replace_operand(twin, twins[table], window)
        else:
            part.inputs.append(twin := tensor_like(tv, tv.name))
        twin.layout = tv.layout if tv in stored or twin.definition is None else None
        twins[tv] = twin
    part.outputs = [twins[tv] for tv in outputs]
    read = set(ancestors(part.outputs))
    part.inputs = [x for x in part.inputs if x in read]
    return part
