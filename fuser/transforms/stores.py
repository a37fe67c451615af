"""Writes to a part of an input, which cost what that part does.

An input that is overwritten by a chain of updates has a *version* before and after each. Every
later version is a new input, in the same memory, and each update is a `Scatter` that stores its
values alone. `Fusion.waits` keeps the kernels in order:

- whatever reads a version comes after the store that makes it, unless `forwarding` serves it;
- what is computed from the version before, and needed after the store, is a *snapshot*: it is
  stored early, and read back as an input;
- every check is a snapshot too, ahead of all stores, so that a bad index changes nothing. But a
  GPU runs on after one in any case, so there the store at a single index checks that for itself.

Lowering tells whether a store is safe beside the reads of the old version. If not, its values are
*staged*: they are a snapshot, and the store waits for all those reads.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fuser.ir import (
    Check,
    Copy,
    Fusion,
    Layout,
    Pad,
    Put,
    Repeats,
    Scatter,
    TensorView,
    ancestors,
    define,
    folded_axes,
    producers,
    replace_operand,
    tensor_like,
)
from fuser.ops.boundary import OUTPUT_ALIGNMENT, output_order
from fuser.ops.extents import new_axis, product, tensor_operand
from fuser.ops.moving import views
from fuser.ops.moving.strides import VIEWING, View, view_through
from fuser.ops.pointwise.elementwise import tensor_op, where
from fuser.symbolic import ONE, ZERO, proves
from fuser.target import Target
from fuser.transforms.forwarding import forward_values
from fuser.transforms.scatters import Ways, everywhere, indexed_store, is_last, strided

_SAME = frozenset({"broadcast", "clone", "set", "squeeze"})  # copies that move no element


@dataclass(frozen=True)
class Write:
    """One update of an input."""

    new: TensorView  # the whole of the next version
    values: TensorView
    place: View  # of `values` in the input
    put: Put | None = None  # if they go through an index
    repeats: Repeats = Repeats.absent


class Store(NamedTuple):
    """The names under which kernels reach an input's memory, around one write."""

    old: str
    part: str
    new: str


Chains = dict[TensorView, list[Write]]  # by the output that overwrites an input


def find_writes(fusion: Fusion, ways: Ways) -> Chains:
    """The aliases that change only parts of their inputs, each with its writes in order."""
    chains: Chains = {}
    checked = set(ancestors(fusion.checks))
    for alias, target in fusion.aliases.items():
        writes: list[Write] = []
        tv = _behind(alias, ("clone", "set"))
        while write := _write_of(fusion, tv, View.whole(target), ways):
            if not (writes and _covers(writes[0], write)):
                writes.insert(0, write)
            tv = _behind(fusion.updates[tv].old, ("clone", "set"))
        if tv is not target or not writes or any(x.new in checked for x in writes):
            continue
        # One pass over the whole beats several over most of it, and its readers can share it.
        written = sum((product(x.values.shape) for x in writes), ZERO)
        if any(x.put for x in writes) or not proves(2 * written >= product(target.shape)):
            chains[alias] = writes
    return chains


def _behind(tv: TensorView, names: Container[str]) -> TensorView:
    while isinstance(expr := tv.definition, Copy) and expr.name in names and expr.producers:
        (tv,) = expr.producers
    return tv


def _write_of(fusion: Fusion, new: TensorView, memory: View, ways: Ways) -> Write | None:
    """The write that makes `new`, if the version before lies in `memory`."""
    update = fusion.updates.get(new)
    if update is None or not (place := _view_of(fusion, update.region, update.old, memory)):
        return None
    if put := update.put:
        repeats = ways.of(fusion, put, in_place=True)
        return repeats and Write(new, update.values, place, put, repeats)
    write = Write(new, update.values, place)
    # `x[0][2:4] = y` updates a view of x, and then puts all of that view back.
    if (inner := _behind(update.values, _SAME)) in fusion.updates:
        view = _view_of(fusion, fusion.updates[inner].old, update.old, memory)
        if view and _covers(write, Write(inner, inner, view)):
            return replace(_write_of(fusion, inner, view, ways) or write, new=new)
    return write


def _view_of(fusion: Fusion, tv: TensorView, whole: TensorView, memory: View) -> View | None:
    """Where `tv` lies, if it is a view of `whole`, which lies in `memory`."""
    if tv is whole:
        return memory
    expr = tv.definition
    if not (isinstance(expr, Copy) and expr.name in VIEWING and expr.producers):
        return None
    operand = _view_of(fusion, expr.producers[0], whole, memory)
    return operand and view_through(fusion, expr, operand)


def _covers(later: Write, earlier: Write) -> bool:
    """Whether both write the same elements, in the same order."""
    steps = [
        [pair for pair in zip(x.values.shape, x.place.strides) if pair[0] is not ONE]
        for x in (later, earlier)
    ]
    is_plain = not (later.put or earlier.put)
    return is_plain and steps[0] == steps[1] and later.place.offset is earlier.place.offset


def stores_of(fusion: Fusion, chains: Chains) -> dict[Store, TensorView]:
    """Each write's names, in order, with the input that it changes."""
    found = {}
    for alias, writes in chains.items():
        old = (target := fusion.aliases[alias]).name
        for number in range(1, len(writes) + 1):
            store = Store(old, f"{target.name}_part{number}", f"{target.name}_v{number}")
            found[store], old = target, store.new
    return found


def store_parts(
    fusion: Fusion,
    outputs: Sequence[TensorView],
    chains: Chains,
    staged: Container[Any],
    machine: Target,
) -> tuple[Fusion, list[TensorView]]:
    """A copy that stores `outputs`, but of `chains` only the parts. With it come its snapshots."""
    writes = [x for chain in chains.values() for x in chain]
    copy = fusion.computing([*outputs, *(x.values for x in writes), *fusion.checks])
    kept = [tv.name for tv in outputs if tv not in chains]
    own, rewriter = {tv.name: tv for tv in copy.tvs}, _Rewriter(copy, machine)
    for tv in copy.outputs:
        if tv.definition and tv.name not in kept:
            tv.layout = None
    copy.outputs = [own[name] for name in kept]

    versions: dict[TensorView, TensorView] = {}
    stores = stores_of(fusion, chains)
    for write, (store, target) in zip(writes, stores.items()):
        assert target.layout
        values, place = own[write.values.name], write.place
        layout = strided(fusion, place.strides, target.layout.alignment)
        if write.put:
            put = replace(write.put, operands=(target, own[write.put.index.name], values))
            index = rewriter.places(put, write.repeats)
            part = indexed_store(
                copy, store.part, layout, place.offset, index, values, put, write.repeats, machine
            )
        else:
            part = TensorView(store.part, values.dtype, [*map(new_axis, values.shape)])
            part.layout = layout
            define(Scatter("scatter", part, (values,), place.offset))
        own[store.part] = part
        copy.outputs.append(part)
        new = own[store.new] = versions[own[write.new.name]] = tensor_like(target, store.new)
        new.layout = target.layout
        copy.inputs.append(new)
        copy.waits[new], copy.waits[part] = [part], [*copy.waits.get(own[store.old], ())]
        update = fusion.updates[write.new]
        if [write] in chains.values() and not write.put and update.values is write.values:
            rest = tensor_like(target, store.new)  # for what need not wait for the store
            rest.layout = target.layout
            copy.inputs.append(rest)
            overwritten = {own[x.name] for x in fusion.aliases.values()}
            forward_values(copy, own[write.new.name], update.region, values, rest, overwritten)
    for old, new in versions.items():
        rewriter.substitute(old, new, copy.tvs)
    rewriter.check_first(own[x.name] for x in fusion.checks)
    for store in stores:
        rewriter.read_first(own[store.old], own[store.part], store in staged)
    return copy, rewriter.snapshots


class _Rewriter:
    def __init__(self, fusion: Fusion, machine: Target) -> None:
        self.fusion, self.machine = fusion, machine
        self.snapshots: list[TensorView] = []

    def places(self, put: Put, repeats: Repeats) -> TensorView:
        """A checked index, with -1 for each repeat that must be absent, and for all if any is bad.

        So a GPU that runs on after a bad index stores nothing.
        """
        fusion = self.fusion
        given, own = (views.unexpanded(fusion, x) for x in (*producers(put.index), put.index))
        kept = tensor_op("eq", fusion, given, own)
        is_one = all(size is ONE for size in kept.shape)
        if is_one and self.machine.simt and not any(map(folded_axes, ancestors([given]))):
            assert isinstance(put.index.definition, Check)
            put.index.definition.is_gate = True
            return tensor_operand("scatter", where(fusion, kept, own, -1))
        if repeats is not Repeats.absent:  # the index is read again, which beats copying it
            is_valid = self.snapshot(everywhere(fusion, kept))
            return tensor_operand("scatter", where(fusion, is_valid, given, -1))
        stays = is_last(fusion, put, self.machine, kept) or everywhere(fusion, kept)
        return self.snapshot(tensor_operand("scatter", where(fusion, stays, own, -1)))

    def check_first(self, checks: Iterable[TensorView]) -> None:
        """Put `checks` ahead of all else, which can then share kernels as if there were none."""
        fusion, resolved = self.fusion, list(self.snapshots)
        for check in checks:
            if isinstance(check.definition, Check) and check.definition.is_gate:
                continue
            others = ancestors(x for x in fusion.outputs if x not in resolved)
            if check in others or check not in ancestors(resolved):
                self.substitute(check, self.snapshot(check), others)
        before = set(ancestors(self.snapshots))
        for tv in fusion.outputs:
            if tv not in before:
                fusion.waits.setdefault(tv, []).extend(self.snapshots)

    def read_first(self, old: TensorView, part: TensorView, is_staged: bool) -> None:
        """Let nothing that follows the store of `part` read `old`."""
        fusion, late, readers = self.fusion, {part: None}, {old}
        for tv in fusion.in_order():
            if any(x in late for x in (*producers(tv), *fusion.waits.get(tv, ()))):
                late[tv] = None
            elif tv is not part and not readers.isdisjoint(producers(tv)):
                readers.add(tv)
        following = [x for x in late if is_staged or x is not part]
        following += [x for tv in following for x in _pieces(tv) if x in readers]
        readers.difference_update(following)
        for tv in dict.fromkeys(x for y in following for x in producers(y) if x in readers):
            self.substitute(tv, self.snapshot(tv), following)
            readers.add(self.snapshots[-1])
        if is_staged:
            fusion.waits[part] += (x for x in fusion.outputs if x in readers)

    def snapshot(self, tv: TensorView) -> TensorView:
        """Store `tv` without its repeats, and return the input that reads it back."""
        fusion = self.fusion
        units = [at for at, x in enumerate(tv.axes) if x.is_broadcast]
        source = views.squeeze(fusion, tv, units, squeeze_expanded=True) if units else tv
        stored = views.copy(fusion, "snapshot", source)
        stored.layout = Layout.dense(stored.shape, output_order(fusion, stored), OUTPUT_ALIGNMENT)
        fusion.outputs.append(stored)
        self.snapshots.append(stored)
        twin, steps = tensor_like(tv, stored.name), iter(stored.layout.strides)
        kept = [at for at in range(tv.ndim) if at not in units]
        order = (*units, *(kept[at] for at in stored.layout.order))
        strides = tuple(ZERO if at in units else next(steps) for at in range(tv.ndim))
        twin.layout = Layout(order, strides, OUTPUT_ALIGNMENT)
        fusion.inputs.append(twin)
        fusion.waits[twin] = [stored]
        return twin

    @staticmethod
    def substitute(old: TensorView, new: TensorView, readers: Collection[TensorView]) -> None:
        for tv in readers:
            if old in producers(tv):
                replace_operand(tv, old, new)


def _pieces(tv: TensorView) -> Iterator[TensorView]:
    """Those of a cat, which have no values to store in their padding."""
    for x in producers(tv):
        if isinstance(x.definition, Pad) and len(x.definition.operands) == 1:
            yield x
