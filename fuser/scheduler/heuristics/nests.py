"""Which nests run inside another's loops, and so read the same inputs only once.

A nest with fewer axes *follows* a larger one if it holds a result for each of its rows, such as a
norm's mean, or partial sums down its columns, such as the gradient of a norm's weight.
A pointwise nest has no rows of its own, and takes those of the sums: a bias's gradient is added up
while the activation's is stored.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fuser.idmodel import ValGraph, ValGroup
from fuser.ir import IterDomain, Split, TensorView, producers
from fuser.scheduler.heuristics.analysis import Facts, NestFacts, distinct_groups
from fuser.scheduler.heuristics.axes import volume
from fuser.scheduler.heuristics.machine import Machine
from fuser.scheduler.heuristics.tiling import MIN_CHUNK, Chunks


@dataclass
class Leader:
    number: int
    facts: NestFacts  # with those of the followers that hold row results
    followers: tuple[int, ...] = ()
    chunk: Chunks | None = None  # the rows of a block, if followers add down its columns


def adopt_followers(facts: Facts, machine: Machine, column_sums: bool) -> list[Leader]:
    """Move a nest into a larger one if it only reduces that one's rows, or its columns."""
    leaders: list[Leader] = []
    for number, nest in sorted(enumerate(facts.nests), key=lambda x: -volume(x[1].axes)):
        for leader in leaders if nest.reductions else ():
            in_rows = with_rows_of(nest, leader.facts, facts.graph)
            if joint := _with_row_results(leader, nest, facts, machine):
                leader.facts = joint
            elif column_sums and (chunk := _with_column_sums(in_rows, nest, facts.graph, machine)):
                if leader.chunk not in (None, chunk):
                    continue
                leader.facts, leader.chunk = in_rows, chunk
            else:
                continue
            leader.followers += (number,)
            break
        else:
            leaders.append(Leader(number, nest))
    return sorted(leaders, key=lambda leader: leader.number)


def holds_row_results(nest: NestFacts, leader: NestFacts, graph: ValGraph) -> bool:
    own, theirs = (distinct_groups(x.outputs[0].loop, graph) for x in (nest, leader))
    return own is not None and theirs is not None and own < theirs


def with_rows_of(nest: NestFacts, leader: NestFacts, graph: ValGraph) -> NestFacts:
    """`leader`, whose row, if it is pointwise, is the axes that a reduction of `nest` keeps."""
    if leader.reductions or leader.row or not nest.reductions:
        return leader
    total = next(iter(nest.reductions))
    kept = {graph.group(x) for x in total.root if x in total.logical and not x.is_reduction}
    axes = [replace(x, level=int(graph.group(x.id) in kept)) for x in leader.axes]
    return replace(leader, axes=axes)


def rows_in_a_chunk(nest: NestFacts, leader: NestFacts, graph: ValGraph) -> Chunks | None:
    """How the rows are divided, if `nest` holds partial sums down `leader`'s columns."""
    if any(distinct_groups(x.outputs[0].loop, graph) is None for x in (leader, nest)):
        return None
    stored = {x for tv in nest.outputs for x in producers(tv)}
    if len(nest.reductions) != len(nest.outputs) or nest.reductions.keys() - stored:
        return None
    leader = with_rows_of(nest, leader, graph)
    chunk, *others = {_chunk_of(tv, leader, graph) for tv in nest.reductions}
    # Chunks of a set length were made for strips of columns, and are too few for whole rows.
    is_for_strips = chunk and chunk[1] and not leader.reductions
    return None if others or is_for_strips else chunk


def _with_row_results(
    leader: Leader, nest: NestFacts, facts: Facts, machine: Machine
) -> NestFacts | None:
    """Results with one value for each row that `leader` normalises can be stored on the way."""
    if leader.chunk or not holds_row_results(nest, leader.facts, facts.graph):
        return None
    joint = facts.joined(leader.facts, *(facts.nests[x] for x in leader.followers), nest)
    # Lanes and threads cannot go along rows, and down columns too.
    columns = [volume(x.reduced) for x in joint.reductions.values() if not x.is_inner]
    needs_threads = facts.simt and max(columns, default=0) > MIN_CHUNK
    if joint.inner_reductions and (needs_threads or not nest.only_inner_reductions):
        return None
    rows = distinct_groups([axis.id for axis in joint.independent], facts.graph)
    one_for_each_row = rows == distinct_groups(nest.outputs[0].loop, facts.graph)
    row_has_lanes = any(axis.level == joint.row_level for axis in joint.axes)
    suits = one_for_each_row and row_has_lanes
    return joint if suits and not machine.leaves_processors_idle(joint) else None


def _with_column_sums(
    leader: NestFacts, nest: NestFacts, graph: ValGraph, machine: Machine
) -> Chunks | None:
    """Partial sums over chunks of `leader`'s rows can be taken on the way."""
    rows = leader.independent
    if not (rows and leader.has_rows and machine.can_sum_columns(leader)):
        return None
    if holds_row_results(nest, leader, graph):  # its chunks are whole axes
        return None
    return None if any(axis.seam for axis in rows) else rows_in_a_chunk(nest, leader, graph)


def _chunk_of(total: TensorView, leader: NestFacts, graph: ValGraph) -> Chunks | None:
    """How the rows are divided, if `total` is partial sums down `leader`'s columns."""
    reduced, *others = (x for x in total.logical if x.is_reduction)
    if others or not isinstance(split := reduced.definition, Split):
        return None
    kept = distinct_groups([x for x in total.root if x in total.logical], graph)
    keeps_columns = kept and kept == distinct_groups([axis.id for axis in leader.row], graph)
    rows = [graph.group(axis.id) for axis in leader.independent]
    takes_rows = _merged_groups(split.inputs[0], graph) == rows
    return (split.factor.arg, split.inner_split) if keeps_columns and takes_rows else None


def _merged_groups(x: IterDomain, graph: ValGraph) -> list[ValGroup]:
    """The groups of the IDs that were merged into `x`, outermost first.

    Only the tensor's own merges tell: in the graph, the group of `x` may have others too.
    """
    if x.definition is None:
        return [graph.group(x)]
    return [group for part in x.definition.inputs for group in _merged_groups(part, graph)]
