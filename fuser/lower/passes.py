"""Lowering: the passes from a scheduled and inlined Fusion to a kernel that back ends print."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from fuser.errors import ScheduleError
from fuser.ir import ParallelType, Sizes, TensorView
from fuser.lower.choices import merge_chosen_loads
from fuser.lower.coalesce import coalesce
from fuser.lower.convert import conversion_rules
from fuser.lower.dump import dump
from fuser.lower.hops import prefetch_hops
from fuser.lower.kernel import Block, Buffer, Kernel, map_nodes, roots
from fuser.lower.launch import assign_hardware
from fuser.lower.linearize import linearize
from fuser.lower.math import math_rules
from fuser.lower.prefetch import prefetch
from fuser.lower.reductions import peel_tails
from fuser.lower.statements import build_statements
from fuser.lower.streaming import stream_stores
from fuser.lower.unroll import unroll, unswitch, unswitch_loads
from fuser.lower.vectorize import vectorize
from fuser.lower.word_dots import group_products
from fuser.scheduler import MaxPosCalculator
from fuser.stages import report
from fuser.symbolic import ONE, DataType, Op, Rewriter, bounds, buffer, simplify, var, walk
from fuser.target import Target

GROWTHS = (1 << 20, 4096, 256, 32)

Pass = Callable[[Kernel], Kernel]


def lower_by_stages(
    calc: MaxPosCalculator, target: Target, name: str, write_in_place: Pass | None = None
) -> Iterator[tuple[str, Kernel]]:
    """The kernel after each pass, by the pass's name; the last is the result.

    Writing in place depends on the other kernels of a program, so that pass is the caller's.
    """
    expanded = [ParallelType.unroll, *([ParallelType.vectorize] if target.simt else [])]
    sizes = calc.model.fusion.sizes
    legalize = Rewriter(math_rules(target) + conversion_rules(target))
    passes: dict[str, Pass] = {
        "simplify": _on_body(lambda body: map_nodes(body, simplify)),
        "peel tails": peel_tails,
        "assign hardware": lambda kernel: assign_hardware(kernel, target),
        "merge loads": lambda kernel: kernel if target.simt else merge_chosen_loads(kernel),
        "unswitch": unswitch,
        "unroll": lambda kernel: unroll(kernel, expanded, keep_dots=not target.simt),
        "write in place": write_in_place or (lambda kernel: kernel),
        "unswitch loads": lambda kernel: unswitch_loads(kernel, target),
        "vectorize": lambda kernel: vectorize(kernel, target),
        "coalesce": lambda kernel: coalesce(kernel) if target.simt else kernel,
        "group products": lambda kernel: group_products(kernel) if target.simt else kernel,
        "legalize": _on_body(lambda body: map_nodes(body, legalize)),
        "narrow indices": lambda kernel: _narrow_indices(kernel, sizes) if target.simt else kernel,
        "linearize": _on_body(linearize),
        "prefetch": lambda kernel: kernel if target.simt else prefetch(kernel),
        "prefetch hops": lambda kernel: kernel if target.simt else prefetch_hops(kernel, legalize),
        "stream stores": lambda kernel: stream_stores(kernel, sizes, target),
    }
    kernel = _first_kernel(calc, target, name)
    yield "build statements", kernel
    for stage, run in passes.items():
        kernel = run(kernel)
        yield stage, kernel


def lower(
    calc: MaxPosCalculator, target: Target, name: str = "fused", write_in_place: Pass | None = None
) -> Kernel:
    """The kernel of the fusion that `calc` was made for, whose graphs it shares."""
    for stage, kernel in lower_by_stages(calc, target, name, write_in_place):
        report(stage, kernel, dump, calc)
    return kernel


def _on_body(run: Callable[[Block], Block]) -> Callable[[Kernel], Kernel]:
    return lambda kernel: replace(kernel, body=run(kernel.body))


def _first_kernel(calc: MaxPosCalculator, target: Target, name: str) -> Kernel:
    fusion = calc.model.fusion
    kernel = build_statements(calc, target, name)
    inputs = [_buffer(tv, written=False) for tv in calc.model.tvs if tv.definition is None]
    # Several views of one tensor share its buffer, for which the largest stands.
    largest = {x.node: x for x in sorted(inputs, key=lambda x: fusion.sizes.estimate(x.size))}
    inputs = list(dict.fromkeys(largest[x.node] for x in inputs))
    outputs = [_buffer(tv, written=True) for tv in fusion.outputs]
    scalars = {x for root in roots(kernel.body) for x in root.free if x.op is Op.VAR}
    buffers = (*inputs, *outputs, *kernel.buffers)
    return replace(kernel, buffers=buffers, scalars=tuple(sorted(scalars, key=repr)))


def _buffer(tv: TensorView, written: bool) -> Buffer:
    assert tv.layout
    if written and (
        expanded := [x for x in tv.logical if x.expanded is not None or x.is_reduction]
    ):
        raise ScheduleError(
            f"output {tv} cannot be stored as it is, because of {expanded[0]}: call "
            "materialize_outputs before scheduling"
        )
    size = simplify(math.prod((x.extent for x in tv.axes), start=ONE))
    return Buffer(buffer(tv.name, tv.dtype), size, tv.layout.alignment, written)


def _narrow_indices(kernel: Kernel, sizes: Sizes) -> Kernel:
    """Use 32-bit indices where ranges prove that every one fits: a GPU has no 64-bit adder.

    Symbols are guarded to grow by no more than some factor, if a large one will do.
    """
    indices = [x for x in walk(roots(kernel.body)) if x.dtype is DataType.Index]
    symbols = [x for x in kernel.scalars if x.dtype is DataType.Index]
    for growth in GROWTHS if symbols else (1,):
        limits = {x: sizes.estimate(x) * growth for x in symbols}
        limited = {x: var(x.arg[0], low=x.arg[1], high=limit) for x, limit in limits.items()}
        for x in indices if symbols else ():
            limited.setdefault(x, x.with_operands(limited.get(y, y) for y in x.operands))
        ranges = (bounds(limited.get(x, x)) for x in indices)
        if all(low >= -(2**31) and high < 2**31 for low, high in ranges):
            for x, limit in limits.items():
                sizes.decide(x <= limit)
            return replace(kernel, index_bits=32)
    return kernel
