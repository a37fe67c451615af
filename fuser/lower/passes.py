"""Lowering: the passes from a scheduled and inlined Fusion to a kernel that back ends print."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol

from fuser.errors import ScheduleError
from fuser.idmodel import IdModel
from fuser.ir import Fusion, TensorView
from fuser.lower.build.statements import build_statements
from fuser.lower.cpu.choices import branch_on_choices, merge_chosen_loads
from fuser.lower.cpu.fills import fill_runs
from fuser.lower.cpu.fission import find_statistics_first
from fuser.lower.cpu.gathers import pick_near_lanes
from fuser.lower.cpu.interior import mask_gates, unswitch_interior
from fuser.lower.cpu.loop_bounds import tighten_loop_bounds
from fuser.lower.cpu.nontemporal import stream_stores
from fuser.lower.cpu.overhangs import fill_overhangs
from fuser.lower.cpu.pieces import branch_to_pieces
from fuser.lower.cpu.prefetch.chunks import prefetch_chunks
from fuser.lower.cpu.prefetch.sequential import prefetch
from fuser.lower.cpu.prefetch.strided import prefetch_strided
from fuser.lower.cpu.prefetch.tiles import prefetch_tiles
from fuser.lower.cpu.tables import look_up_in_tables
from fuser.lower.dump import dump
from fuser.lower.gpu.coalesce import coalesce
from fuser.lower.gpu.dependent_launch import launch_dependently
from fuser.lower.gpu.divisions import carry_divisions
from fuser.lower.gpu.early_loads import load_early
from fuser.lower.gpu.exchanges import join_exchanges
from fuser.lower.gpu.grid import fold_grid
from fuser.lower.gpu.guarded_gathers import gate_gathers
from fuser.lower.gpu.length import unroll_within_bounds
from fuser.lower.gpu.narrow import narrow_indices
from fuser.lower.gpu.pieces import branch_by_piece
from fuser.lower.gpu.products.dots import group_products
from fuser.lower.gpu.products.fetch_ahead import fetch_ahead
from fuser.lower.gpu.products.unpack import unpack_weights
from fuser.lower.gpu.registers import spend_registers
from fuser.lower.gpu.rereads import reread_backwards
from fuser.lower.gpu.seeds import load_seeds
from fuser.lower.gpu.sources import choose_sources
from fuser.lower.gpu.whole_blocks import unswitch_blocks
from fuser.lower.kernel import Buffer, Kernel, map_nodes, roots
from fuser.lower.launch import assign_hardware
from fuser.lower.legalize import legal_rules
from fuser.lower.linearize import linearize
from fuser.lower.opt.reductions import spell_out_combines
from fuser.lower.opt.scans import expand_lane_scans, expand_scans
from fuser.lower.opt.tails import peel_tails
from fuser.lower.opt.unroll import unroll
from fuser.lower.opt.unswitch import unswitch, unswitch_loads
from fuser.lower.opt.vectorize import vectorize
from fuser.lower.scatters import combine_stores
from fuser.stages import report
from fuser.symbolic import ONE, ZERO, Node, Op, Rewriter, bounds, buffer, proves, simplify
from fuser.target import Target

Pass = Callable[[Kernel], Kernel]


class Scheduled(Protocol):
    """A ScheduledKernel, or the MaxPosCalculator with which a fusion was inlined by hand."""

    @property
    def model(self) -> IdModel: ...


def _passes(target: Target, fusion: Fusion, write_in_place: Pass | None) -> dict[str, Pass]:
    """The passes that `target` gets, in order."""
    legalize, sizes = Rewriter(legal_rules(target)), fusion.sizes
    has_windows = any(tv.has_window for tv in fusion.tvs)
    always, cpu, gpu = True, not target.simt, target.simt
    clear_of_seams = partial(unswitch_loads, sizes=sizes, target=target)
    table: list[tuple[str, bool, Pass]] = [
        ("simplify", always, _on_nodes(simplify)),
        ("gate gathers", gpu, gate_gathers),
        ("reread backwards", gpu, reread_backwards),
        ("fill overhangs", cpu, fill_overhangs),
        ("peel tails", always, partial(peel_tails, target=target)),
        ("tighten bounds", cpu, tighten_loop_bounds),
        ("assign hardware", always, partial(assign_hardware, simt=gpu)),
        ("merge loads", cpu, merge_chosen_loads),
        ("branch to pieces", cpu, branch_to_pieces),
        ("branch by piece", gpu, branch_by_piece),
        ("unswitch blocks", gpu, unswitch_blocks),
        ("unswitch", always, unswitch),
        ("expand scans", always, partial(expand_scans, target=target)),
        ("unroll", always, partial(unroll_within_bounds if gpu else unroll, target=target)),
        ("write in place", always, write_in_place or (lambda kernel: kernel)),
        ("unswitch interior", cpu and has_windows, unswitch_interior),
        ("unswitch loads", cpu and not has_windows, clear_of_seams),
        ("branch on choices", cpu and not has_windows, branch_on_choices),
        ("vectorize", always, partial(vectorize, target=target)),
        ("pick near lanes", cpu, partial(pick_near_lanes, sizes=sizes, target=target)),
        ("look up in tables", cpu, partial(look_up_in_tables, target=target)),
        ("expand lane scans", cpu, expand_lane_scans),
        ("statistics first", cpu, find_statistics_first),
        ("coalesce", gpu, coalesce),
        ("group products", gpu, group_products),
        ("unpack weights", gpu, unpack_weights),
        ("choose sources", gpu, choose_sources),
        ("carry divisions", gpu, carry_divisions),
        ("fold grid", gpu, partial(fold_grid, sizes=sizes)),
        ("spend registers", gpu, partial(spend_registers, sizes=sizes, target=target)),
        ("load seeds", gpu, load_seeds),
        ("spell out combines", always, spell_out_combines),
        ("legalize", always, _on_nodes(legalize)),
        ("mask gates", cpu and has_windows, partial(mask_gates, target=target)),
        ("narrow indices", gpu, partial(narrow_indices, sizes=sizes)),
        ("fetch ahead", gpu, partial(fetch_ahead, sizes=sizes, target=target)),
        ("linearize", always, partial(_linearize, fusion=fusion, legalize=legalize)),
        ("join exchanges", gpu, join_exchanges),
        ("load early", gpu, partial(load_early, target=target)),
        ("launch dependently", gpu, partial(launch_dependently, sizes=sizes, target=target)),
        ("prefetch", cpu, partial(prefetch, target=target, has_windows=has_windows)),
        ("prefetch strided", cpu, partial(prefetch_strided, target=target, legalize=legalize)),
        ("prefetch tiles", cpu, partial(prefetch_tiles, target=target, legalize=legalize)),
        ("prefetch chunks", cpu, partial(prefetch_chunks, target=target, legalize=legalize)),
        ("stream stores", cpu, partial(stream_stores, sizes=sizes, target=target)),
        ("fill runs", cpu, partial(fill_runs, target=target)),
    ]
    return {name: run for name, applies, run in table if applies}


def lower_by_stages(
    scheduled: Scheduled, target: Target, name: str, write_in_place: Pass | None = None
) -> Iterator[tuple[str, Kernel]]:
    """The kernel after each pass, by the pass's name; the last is the result.

    Writing in place depends on the other kernels of a program, so that pass is the caller's.
    """
    kernel = _first_kernel(scheduled, target, name)
    yield "build statements", kernel
    for stage, run in _passes(target, scheduled.model.fusion, write_in_place).items():
        kernel = run(kernel)
        yield stage, kernel


def lower(
    scheduled: Scheduled, target: Target, name: str = "fused", write_in_place: Pass | None = None
) -> Kernel:
    """The kernel after all the passes."""
    for stage, kernel in lower_by_stages(scheduled, target, name, write_in_place):
        report(stage, kernel, dump, scheduled)
    return kernel


def _linearize(kernel: Kernel, fusion: Fusion, legalize: Callable[[Node], Node]) -> Kernel:
    """A reduction could not leave a loop over `n - 2`, and would be repeated in each trip.

    Binding has made a constant of any empty axis, so these guards refuse no call.
    """
    extents = dict.fromkeys(x.extent for tv in fusion.tvs if kernel.folded for x in tv.loop)
    doubtful = (simplify(x) for x in extents if x.free and bounds(x)[0] < 1)
    positive = {legalize(x) for x in doubtful if fusion.sizes.decide(x > 0)}
    return replace(kernel, body=linearize(kernel.body, positive, kernel.tails))


def _on_nodes(rewrite: Callable[[Node], Node]) -> Pass:
    return lambda kernel: replace(kernel, body=map_nodes(kernel.body, rewrite))


def _first_kernel(scheduled: Scheduled, target: Target, name: str) -> Kernel:
    fusion = scheduled.model.fusion
    kernel = build_statements(scheduled.model, target, name)
    inputs = [_input(tv, scheduled.model) for tv in scheduled.model.tvs if tv.definition is None]
    # Several views of one tensor share its buffer, for which the largest stands.
    largest = {x.node: x for x in sorted(inputs, key=lambda x: fusion.sizes.estimate(x.size))}
    inputs = list(dict.fromkeys(largest[x.node] for x in inputs))
    outputs = [_buffer(tv, written=True) for tv in fusion.outputs]
    scalars = {x for root in roots(kernel.body) for x in root.free if x.op is Op.VAR}
    buffers = (*inputs, *outputs, *kernel.buffers)
    kernel = replace(kernel, params=getattr(scheduled, "params", None))
    kernel = replace(kernel, buffers=buffers, scalars=tuple(sorted(scalars, key=repr)))
    return combine_stores(kernel, scheduled.model, target)


def _input(tv: TensorView, model: IdModel) -> Buffer:
    """Its size is that of its slices, if only those are read, and each has whole rows."""
    whole, readers = _buffer(tv, written=False), model.consumers[tv]
    if not all(x.definition and x.definition.name == "slice" for x in readers):
        return whole
    rows = [tv.axes.index(x) for x in tv.allocation if x.extent is not ONE][-1:]
    if any(x.shape[at] is not tv.shape[at] for x in readers for at in rows):
        return whole
    slices = {
        (x.shape, *(step.key for step in x.root_to_logical)): x for x in readers
    }  # not copies
    part = simplify(sum((_count(x) for x in slices.values()), ZERO))
    return replace(whole, size=part) if readers and proves(part < whole.size) else whole


def _buffer(tv: TensorView, written: bool) -> Buffer:
    assert tv.layout
    if written and (
        expanded := [x for x in tv.logical if x.expanded is not None or x.is_reduction]
    ):
        raise ScheduleError(
            f"output {tv} cannot be stored as it is, because of {expanded[0]}: call "
            "materialize_outputs before scheduling"
        )
    return Buffer(buffer(tv.name, tv.dtype), _count(tv), tv.layout.alignment, written)


def _count(tv: TensorView) -> Node:
    return simplify(math.prod((x.extent for x in tv.axes), start=ONE))
