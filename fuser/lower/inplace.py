"""Outputs that overwrite inputs. Every read of such an input must see its old value.

A kernel stores straight into the input only where that is proved safe:

- no later kernel reads the input, and no gather index remains to be checked;
- each element is stored by one trip of one thread;
- only that trip loads it: every load has the offset and guards of a store in its own scope.

The two buffers then become one, and the linearizer puts a scope's loads ahead of its stores. Any
other such output is *staged*: it goes to a temporary, which one last kernel copies to the input.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from fuser.idmodel import IdModel
from fuser.ir import CheckIndex, Copy, Fusion, Layout, ParallelType, TensorView, define
from fuser.lower.kernel import Block, For, If, Kernel, map_nodes
from fuser.lower.passes import lower
from fuser.ops.extents import new_axis
from fuser.scheduler import MaxPosCalculator, schedule
from fuser.symbolic import ONE, Node, Op, Substitution, buffer, conjuncts, walk
from fuser.target import Target


class Overwrites:
    """Lowers the kernels of `fusion`, and keeps what was decided for each of its aliases.

    Kernels hold copies of the fusion's tensors, so those are matched by name.
    """

    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._reasons: dict[TensorView, str] = {}  # why each staged output is staged

    @property
    def staged(self) -> list[TensorView]:
        return [tv for tv in self._fusion.aliases if tv in self._reasons]

    def lower(self, scheduled: Sequence[MaxPosCalculator], target: Target) -> list[Kernel]:
        """A kernel for each of `scheduled`, which are in launch order."""
        return [
            lower(calc, target, f"fused{at}", partial(self._write_in_place, scheduled[at:]))
            for at, calc in enumerate(scheduled)
        ]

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

    def _write_in_place(self, remaining: Sequence[MaxPosCalculator], kernel: Kernel) -> Kernel:
        """`kernel`, the first of `remaining`, storing into all the inputs that it safely can."""
        stored = {tv.name: tv for tv in remaining[0].model.fusion.outputs}
        merged = {}
        for tv, old in self._fusion.aliases.items():
            if tv.name in stored and tv not in self._reasons:
                if reason := _hazard(stored[tv.name], old, kernel, remaining):
                    self._reasons[tv] = reason
                else:
                    merged[_memory(old)] = _memory(tv)
        if not merged:
            return kernel
        buffers = tuple(x for x in kernel.buffers if x.node not in merged)
        return replace(kernel, buffers=buffers, body=map_nodes(kernel.body, Substitution(merged)))


def _hazard(
    new: TensorView, old: TensorView, kernel: Kernel, remaining: Sequence[MaxPosCalculator]
) -> str | None:
    """Why `kernel` may not store `new` in the memory of `old`, or None if it may."""
    if new.layout != old.layout:
        return f"its layout differs from that of {old.name}"
    parts = [calc.model.fusion for calc in remaining]
    if any(isinstance(expr, CheckIndex) for part in parts for expr in part.exprs):
        return f"a bad gather index must leave {old.name} as it was"
    if any(tv.name == old.name for part in parts[1:] for tv in part.tvs):
        return f"a later kernel reads {old.name}"

    for scope in _scopes(kernel.body):
        stores = [x for x in scope if x.op is Op.STORE and x.operands[0] is _memory(new)]
        if _loads(old, [x for x in walk(scope) if x.op is Op.REDUCE]):
            return f"a reduction reads {old.name}"
        for load in _loads(old, scope):
            if not any(_is_stored_by(load, store) for store in stores):
                return (
                    f"an element of {old.name} is read by a thread or trip that does not store it"
                )
            if not _visits_once(new, remaining[0].model):
                return f"an element of {old.name} is read and stored by several threads or trips"
    return None


def _memory(tv: TensorView) -> Node:
    return buffer(tv.name, tv.dtype)


def _scopes(body: Block) -> Iterator[list[Node]]:
    """The nodes that each scope holds directly. A loop over lanes is about to dissolve into its."""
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
    guards = set(conjuncts(load.operands[2]))
    return load.operands[1] is store.operands[1] and guards >= set(conjuncts(store.operands[3]))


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
