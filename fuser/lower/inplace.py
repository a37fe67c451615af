"""Outputs that overwrite inputs. Every read of such an input must see its old value.

A kernel stores straight into the input only where that is proved safe:

- no later kernel or library call reads the input, and no index remains to be checked;
- each element is stored by one trip of one thread;
- only that trip loads it: every load has the offset and guards of a store in its own scope.

The two buffers then become one, and the linearizer puts a scope's loads ahead of its stores. Any
other such output is *staged*: it goes to a temporary, which one last kernel copies to the input.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fuser.idmodel import IdModel
from fuser.ir import CheckIndex, Copy, Delegated, Fusion, Layout, ParallelType, TensorView, define
from fuser.lower.kernel import Block, For, If, Kernel, gate_of, map_nodes
from fuser.lower.passes import lower
from fuser.ops.extents import new_axis
from fuser.scheduler import MaxPosCalculator, Segments, schedule
from fuser.scheduler.delegation import LibraryCall
from fuser.scheduler.segment import Step
from fuser.symbolic import ONE, Node, Op, Substitution, buffer, conjuncts, walk
from fuser.target import Target


@dataclass(frozen=True)
class Lowered:
    segments: Segments
    steps: list[Kernel | LibraryCall]  # in launch order
    temporaries: list[TensorView]
    notes: list[str]  # what was decided for each alias, and why


def lower_program(fusion: Fusion, segment: Callable[[], Segments], target: Target) -> Lowered:
    """Lower the steps that `segment` makes of `fusion`.

    Only lowering tells which outputs must be staged. Staging may change an output's layout,
    on which its schedule depends, so the work is then redone: at most once for each alias.
    """
    overwrites = _Overwrites(fusion)
    steps = overwrites.lower(segments := segment(), target)
    while overwrites.compact():
        steps = overwrites.lower(segments := segment(), target)
    steps += overwrites.copy_back(target)
    temporaries = [*segments.temporaries, *overwrites.staged]
    return Lowered(segments, steps, temporaries, overwrites.explain())


class _Overwrites:
    """Lowers the kernels of `fusion`, and keeps what was decided for each of its aliases.

    Kernels hold copies of the fusion's tensors, so those are matched by name.
    """

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._reasons: dict[TensorView, str] = {}  # why each staged output is staged
        for tv in fusion.aliases:
            if isinstance(tv.definition, Delegated):
                tv.layout = Layout.dense(tv.shape, range(tv.ndim))
                self._reasons[tv] = "a library call writes only fresh memory"

    @property
    def staged(self) -> list[TensorView]:
        return [tv for tv in self._fusion.aliases if tv in self._reasons]

    def lower(self, segments: Segments, target: Target) -> list[Kernel | LibraryCall]:
        lowered: list[Kernel | LibraryCall] = []
        names = (f"fused{number}" for number in itertools.count())
        for at, step in enumerate(segments.steps):
            if isinstance(step, LibraryCall):
                lowered.append(step)
            else:
                in_place = partial(self._write_in_place, step, segments.steps[at + 1 :])
                lowered.append(lower(step, target, next(names), in_place))
        return lowered

    def compact(self) -> bool:
        """Make the temporaries dense. If that changes any, their kernels must be lowered again."""
        changed = False
        for tv in self.staged:
            assert tv.layout
            dense = Layout.dense(tv.shape, tv.layout.order)
            steps = zip(tv.shape, tv.layout.strides, dense.strides)
            if any(size is not ONE and old is not new for size, old, new in steps):
                tv.layout, changed = dense, True
        return changed

    def copy_back(self, target: Target) -> list[Kernel]:
        """The kernel that copies all staged outputs, if there are any."""
        copies = Fusion(self._fusion.sizes)
        for tv in self.staged:
            source, destination = _placed_as(tv), _placed_as(self._fusion.aliases[tv])
            copies.inputs.append(source)
            copies.outputs.append(define(Copy("set", destination, (source,))))
        return [lower(schedule(copies, target), target, "copy_back")] if copies.outputs else []

    def explain(self) -> list[str]:
        return [
            f"{tv.name} goes to a temporary, which the last kernel copies to {old.name}, because "
            f"{self._reasons[tv]}"
            if tv in self._reasons
            else f"{tv.name} overwrites {old.name} in place, because no read of an element can "
            "follow its store"
            for tv, old in self._fusion.aliases.items()
        ]

    def _write_in_place(
        self, calc: MaxPosCalculator, later: Sequence[Step], kernel: Kernel
    ) -> Kernel:
        """`kernel`, which `calc` schedules, storing into all the inputs that it safely can."""
        stored = {tv.name: tv for tv in calc.model.fusion.outputs}
        merged = {}
        for tv, old in self._fusion.aliases.items():
            if tv.name in stored and tv not in self._reasons:
                if reason := _hazard(stored[tv.name], old, kernel, calc.model, later):
                    self._reasons[tv] = reason
                else:
                    merged[_memory(old)] = _memory(tv)
        if not merged:
            return kernel
        buffers = tuple(x for x in kernel.buffers if x.node not in merged)
        return replace(kernel, buffers=buffers, body=map_nodes(kernel.body, Substitution(merged)))


def _hazard(
    new: TensorView, old: TensorView, kernel: Kernel, model: IdModel, later: Sequence[Step]
) -> str | None:
    """Why `kernel` may not store `new` in the memory of `old`, or None if it may."""
    if new.layout != old.layout:
        return f"its layout differs from that of {old.name}"
    parts = [step.model.fusion for step in later if isinstance(step, MaxPosCalculator)]
    if any(isinstance(expr, CheckIndex) for part in (model.fusion, *parts) for expr in part.exprs):
        return f"a bad gather index must leave {old.name} as it was"
    if any(tv.name == old.name for part in parts for tv in part.tvs):
        return f"a later kernel reads {old.name}"
    for step in later:
        if isinstance(step, LibraryCall) and any(x.name == old.name for x in step.operands):
            return f"a later {step.routine} reads {old.name}"

    for scope in _scopes(kernel.body):
        stores = [x for x in scope if x.op is Op.STORE and x.operands[0] is _memory(new)]
        if _loads(old, [x for x in walk(scope) if x.op is Op.REDUCE]):
            return f"a reduction reads {old.name}"
        for load in _loads(old, scope):
            if not any(_is_stored_by(load, store) for store in stores):
                return (
                    f"an element of {old.name} is read by a thread or trip that does not store it"
                )
            if not _visits_once(new, model):
                return f"an element of {old.name} is read and stored by several threads or trips"
    return None


def _memory(tv: TensorView) -> Node:
    return buffer(tv.name, tv.dtype)


def _scopes(body: Block) -> Iterator[list[Node]]:
    """The nodes that each scope holds directly. A loop over lanes is none: it becomes vectors."""
    own: list[Node] = []
    pending = list(body)
    while pending:
        match stmt := pending.pop():
            case For(_, inner, ParallelType.vectorize):
                pending += inner
            case For(index, inner):
                yield [index]  # nothing is stored where a loop's extent is worked out
                yield from _scopes(inner)
            case If(condition, inner, otherwise):
                yield [condition]
                yield from _scopes(inner)
                yield from _scopes(otherwise)
            case _:
                own.append(stmt)
    yield own


def _loads(tv: TensorView, roots: Sequence[Node]) -> list[Node]:
    memory = _memory(tv)
    return [x for x in walk(roots) if x.op is Op.LOAD and x.operands[0] is memory]


def _is_stored_by(load: Node, store: Node) -> bool:
    """Whether `store` writes the element that `load` reads, whenever that is read."""
    guards = set(conjuncts(gate_of(load)))
    return load.operands[1] is store.operands[1] and guards >= set(conjuncts(gate_of(store)))


def _visits_once(tv: TensorView, model: IdModel) -> bool:
    """Whether an element of `tv` determines the index of every loop around its store."""
    known = {x for x in tv.ids if x.extent is ONE} | set(tv.axes)
    count = 0
    while count < len(known):
        count = len(known)
        for transform in tv.transforms:
            if known.issuperset(transform.inputs) or known.issuperset(transform.outputs):
                known.update(transform.inputs, transform.outputs)
    # A promoted loop also runs over axes that only other tensors have.
    return all(x in known and model.promotion(x).extent is x.extent for x in tv.loop)


def _placed_as(tv: TensorView) -> TensorView:
    """A tensor with no definition, in the memory of `tv`."""
    axes = [new_axis(size) for size in tv.shape]
    twin = TensorView(tv.name, tv.dtype, axes, axes)
    twin.layout = tv.layout
    return twin
