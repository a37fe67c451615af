"""Stores through an index: what becomes of a `Put`.

One kernel fills the result's memory, its *home*, with the old values. A `Scatter` of the same name
then stores into it, and readers take it back as an input. `stores.py` needs no fill for an input.

Indices may repeat, and a machine has these ways to cope:

    ordered   one core or thread takes all the values for a place, in turn. Where the other axes
              give too few of them work, *owners* share out the places: each reads every index,
              and skips those of the others
    atomic    on a GPU, for integers, and for the sums of floats that may take any order
    absent    a value that a later one would replace is dropped beforehand

A GPU's sum of many floats in a fixed order needs a sort, and stays with the library. So does a
half type's sum in Float, where the library can do without a Float copy of a large tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fuser.ir import (
    Copy,
    Fusion,
    Gather,
    Layout,
    Put,
    Repeats,
    Scatter,
    TensorView,
    define,
    replace_operand,
    tensor_like,
)
from fuser.ops.boundary import OUTPUT_ALIGNMENT
from fuser.ops.extents import new_axis, product, tensor_operand
from fuser.ops.moving import gathers, scatters, views
from fuser.ops.moving.strides import reshaped_strides
from fuser.ops.pointwise.elementwise import emit, tensor_cast, tensor_op, where
from fuser.ops.reducing.reductions import reduction
from fuser.symbolic import ONE, ZERO, DataType, Node, Op, simplify
from fuser.target import CACHE_LINE, PAGE, Target

# Repeats are found by comparing all indices with each other, which may cost what the store does.
_FEW_INDICES = 16
_COMPARISONS_PER_ELEMENT = 2
_LAUNCH_COMPARISONS = 1 << 14  # that a multiprocessor makes while a tally's kernels would start
_SORTED_ROW = 16  # elements of the shortest rows that PyTorch sorts on a CPU
IN_TURN = 512  # indices that a GPU's thread reads in the time that a sort takes to launch
MAX_OWNERS = 8  # on a CPU; more would spend most of their time skipping indices
STRIP_BYTES = 4 * CACHE_LINE  # of a row: the least for which a core's look at the index pays

_KEEPING = frozenset({"clone", "permute", "reshape", "set", "stride_order"})  # every element
_WHOLE_WORDS = (DataType.Int32, DataType.Int, DataType.UInt64)
_HALF_SUMS = {DataType.Half: 70, DataType.BFloat16: 90}  # the compute capability that each needs


def is_cheap_to_resolve(count: Any, row: Any) -> Any:
    """Whether to look for repeats among `count` indices, each of which places `row` elements."""
    return count <= _FEW_INDICES + _COMPARISONS_PER_ELEMENT * row


@dataclass(frozen=True)
class Ways:
    """How a machine copes with repeated indices."""

    target: Target
    is_deterministic: bool = False

    def to_combine(
        self, dtype: DataType, op: Op, any_order: bool, is_few: Callable[[], Any]
    ) -> Repeats | None:
        """For values of `dtype` as they are, or None if there is no quick way."""
        if not self.target.simt:
            return Repeats.ordered
        has_sums = not dtype.is_float8 and self.target.capability >= _HALF_SUMS.get(dtype, 0)
        if dtype.is_float and op is Op.ADD and has_sums and any_order and not self.is_deterministic:
            return Repeats.atomic
        if dtype in _WHOLE_WORDS and op is not Op.MUL:
            return Repeats.atomic
        return Repeats.ordered if is_few() else None

    def of(self, fusion: Fusion, put: Put, in_place: bool = False) -> Repeats | None:
        """A store into an input has a kernel for its check anyway, which can drop repeats too."""
        if put.widens:
            return None
        if put.op:
            count = put.index.shape[put.axis]
            return self.to_combine(
                put.output.dtype,
                put.op,
                put.any_order,
                lambda: fusion.sizes.decide(count <= IN_TURN),
            )
        if self.target.simt or (in_place and _has_few_pairs(fusion, put.index, put.axis)):
            return Repeats.absent
        return Repeats.ordered


def is_worth_widening(
    shape: Sequence[int], axis: int, row: int, values: int, target: Target
) -> bool:
    """Whether a Float copy of a tensor is no loss. Each index places `row` of the `values`.

    A CPU's library makes that copy too, unless it can sort whole rows and add up one at a time.
    """
    is_sorted = target.simt or (axis == 0 and _SORTED_ROW <= row == math.prod(shape[1:]))
    return not is_sorted or math.prod(shape) <= max(target.negligible_work, values // 2)


def needs_a_sort(dtype: DataType, op: Op) -> bool:
    """Whether the order of the values matters, so that no atomic of integers can stand in."""
    return op is Op.MUL or (op is Op.ADD and dtype.is_float)


def take_scatters(
    fusion: Fusion, ways: Ways, overwriting: Collection[str]
) -> tuple[list[str], list[TensorView]]:
    """Spell out, in place, the `Put`s for kernels. No output that is `overwriting` is a home.

    Returns a line about each of the others, and the homes that are temporaries.
    """
    if not _puts(fusion):
        return [], []
    left: dict[Put, str] = {}
    for put in _puts(fusion):
        if put.widens and put.op:
            old, index, values = put.tensors
            shared = scatters.placed_by_each(index, put.axis)
            row, added = (fusion.sizes.estimate(product(x)) for x in (shared, values.shape))
            sizes = [*map(fusion.sizes.estimate, old.shape)], put.axis, row, added
            if put.op is Op.ADD and not is_worth_widening(*sizes, ways.target):
                left[put] = "a Float copy of the whole would cost more than its values do"
            else:
                new = scatters.in_floats(
                    fusion, old, index, values, put.axis, put.op, put.any_order
                )
                views.redefine(fusion, put.output, new)
    for put in _puts(fusion):
        old, index, values = put.tensors
        if (repeats := ways.of(fusion, put)) is Repeats.absent:
            if last := is_last(fusion, put, ways.target):
                put.operands = old, _where(fusion, last, index, -1), values
        elif put.op and not repeats and not needs_a_sort(old.dtype, put.op):
            views.redefine(fusion, put.output, _in_whole_words(fusion, put))
        elif put.op is Op.ADD and not repeats:
            left.setdefault(put, f"it has over {IN_TURN} indices, which may not take any order")
            once = views.copy(fusion, "clone", views.unexpanded(fusion, index))  # to store no more
            put.operands = old, views.expand(fusion, once, index.shape), values
    notes = [f"the sum {x.output.name} is left to the library, because {left[x]}" for x in left]
    taken = [x for x in _puts(fusion) if x not in left]
    return notes, _store_in_homes(fusion, taken, ways, overwriting)


def _puts(fusion: Fusion) -> list[Put]:
    return [x for x in fusion.exprs if isinstance(x, Put)]


def _store_in_homes(
    fusion: Fusion, puts: list[Put], ways: Ways, overwriting: Collection[str]
) -> list[TensorView]:
    consumers, temporaries = fusion.consumers(), []
    heirs = {x.tensors[0]: x.output for x in puts if x.tensors[0] not in x.tensors[1:]}
    heirs = {x: y for x, y in heirs.items() if consumers[x] == [y] and x not in fusion.outputs}
    homes: dict[TensorView, tuple[TensorView, Layout]] = {}  # what it is named for, and where in it
    for tv in reversed([x.output for x in puts]):
        homes[tv] = homes[heirs[tv]] if tv in heirs else _home(fusion, tv, consumers, overwriting)
    stores: dict[TensorView, TensorView] = {}
    for put in puts:
        tv, (old, index, values) = put.output, put.tensors
        named, layout = homes[tv]
        if not (before := stores.get(old) if old in heirs else None):
            before = TensorView(named.name, tv.dtype, [*map(new_axis, tv.shape)])
            before.layout = layout
            temporaries += [] if named in fusion.outputs else [before]
            fusion.outputs.append(define(Copy("set", before, (old,))))
        repeats = ways.of(fusion, put) or Repeats.ordered
        store = stores[tv] = indexed_store(
            fusion, named.name, layout, ZERO, index, values, put, repeats, ways.target
        )
        fusion.outputs.append(store)
        fusion.waits[store] = [before, *fusion.waits.get(named, ())]
        if tv in heirs:
            continue
        new = tensor_like(tv, named.name)
        new.layout = layout
        for reader in consumers[tv]:
            replace_operand(reader, tv, new)
        fusion.inputs.append(new)
        if named in fusion.outputs:
            fusion.outputs.remove(named)
            fusion.waits.pop(named, None)
        for waited in fusion.waits.values():
            waited[:] = [store if x is named else x for x in waited]
        fusion.waits[new] = [store]
    return temporaries


def _home(
    fusion: Fusion,
    tv: TensorView,
    consumers: dict[TensorView, list[TensorView]],
    overwriting: Collection[str],
) -> tuple[TensorView, Layout]:
    """The output that is only `tv` in another shape, or else `tv`, and where `tv` lies in that."""
    chain = [tv]
    while not chain[-1].layout and len(readers := consumers[chain[-1]]) == 1:
        expr = readers[0].definition
        if not isinstance(expr, Copy) or expr.name not in _KEEPING:
            break
        chain.append(readers[0])
    end = chain[-1]
    if end.layout and (end is tv or not (consumers[end] or end.name in overwriting)):
        strides: tuple[Node, ...] | None = end.layout.strides
        for earlier, later in reversed(list(pairwise(chain))):
            if strides is not None and later.definition and later.definition.name == "reshape":
                strides = reshaped_strides(fusion, later.shape, strides, earlier.shape)
            elif strides is not None:
                strides = tuple(strides[later.logical.index(x)] for x in later.root)
        if strides is not None:
            return end, strided(fusion, strides, end.layout.alignment)
    return tv, Layout.dense(tv.shape, range(tv.ndim), OUTPUT_ALIGNMENT)


def strided(fusion: Fusion, strides: tuple[Node, ...], alignment: int) -> Layout:
    steps = [abs(fusion.sizes.estimate(x)) for x in strides]
    return Layout(tuple(sorted(range(len(steps)), key=lambda at: -steps[at])), strides, alignment)


def indexed_store(
    fusion: Fusion,
    name: str,
    layout: Layout,
    offset: Node,
    index: TensorView,
    values: TensorView,
    put: Put,
    repeats: Repeats,
    target: Target,
) -> TensorView:
    """The store of `put`, into memory that holds its old values. A negative index is skipped."""
    axis, shape, strides = put.axis, list(values.shape), list(layout.strides)
    extent = put.output.shape[axis]
    if extent is ONE:  # no step is taken, but loops are ordered by their strides
        strides[axis] = product([*shape, *put.output.shape])
    owners = _count_owners(fusion, put, strides, target) if repeats is Repeats.ordered else 1
    if owners > 1:
        added = [at == 0 for at in range(len(shape) + 1)]
        index, values = (views.broadcast(fusion, x, added) for x in (index, values))
        share = simplify((extent + (owners - 1)) // owners)
        starts = tensor_op("mul", fusion, gathers.iota(fusion, owners), share)
        starts = views.broadcast(fusion, starts, [not x for x in added])
        within = tensor_op("sub", fusion, index, starts)
        tests = tensor_op("ge", fusion, within, 0), tensor_op("lt", fusion, within, share)
        index = _where(fusion, tensor_op("bitwise_and", fusion, *tests), index, -1)
        axis, shape, strides = axis + 1, [starts.shape[0], *shape], [ZERO, *strides]
    elif repeats is not Repeats.absent:  # so that it is loaded once, and not for each lane
        index = views.copy(fusion, "set", index)
    part = TensorView(name, values.dtype, [*map(new_axis, shape)])
    part.layout = strided(fusion, tuple(strides), layout.alignment)
    return define(
        Scatter("scatter", part, (index, values), offset, axis, extent, put.op, repeats, owners > 1)
    )


def count_strips(row_bytes: int) -> int:
    """How many cores may share a row. Strips that end within a line would fight over that."""
    return max(1, row_bytes // (PAGE // 4 if row_bytes % CACHE_LINE else STRIP_BYTES))


def _count_owners(fusion: Fusion, put: Put, strides: list[Node], target: Target) -> int:
    typical, axis = fusion.sizes.typical, put.axis
    sizes, steps = [*map(typical, put.index.shape)], [abs(typical(x)) for x in strides]
    count, extent = sizes[axis], typical(put.output.shape[axis])
    others = math.prod(sizes) // count
    if target.simt:
        return min(extent, count, target.busy_threads // others)
    inside = [at for at, step in enumerate(steps) if step < steps[axis]]
    row = math.prod(sizes[at] for at in inside)
    row_bytes, wanted = row * put.output.dtype.itemsize, min(target.processors, MAX_OWNERS)
    is_whole = row_bytes >= CACHE_LINE and all(put.index.axes[at].is_broadcast for at in inside)
    # An owner finds its rows in its own cache, where filling them left them. A strip does not.
    owns_more = target.processors <= MAX_OWNERS and extent * row_bytes > target.l2_bytes
    blocks = others // row * (1 if owns_more else count_strips(row_bytes))
    pays = is_whole and blocks < wanted and count * others >= target.parallel_work
    return min(wanted, extent) if pays else 1


# Repeats that are dropped


def _has_few_pairs(fusion: Fusion, index: TensorView, axis: int) -> bool:
    row = product(scatters.placed_by_each(index, axis))
    return bool(fusion.sizes.decide(is_cheap_to_resolve(index.shape[axis], row)))


def everywhere(fusion: Fusion, test: TensorView) -> TensorView:
    is_one = all(size is ONE for size in test.shape)
    return test if is_one else reduction("min", fusion, test, keepdim=True)


def is_last(
    fusion: Fusion, put: Put, target: Target, is_valid: TensorView | None = None
) -> TensorView | None:
    """Which values stay, since no later one that may differ goes to their place. None if all do.

    The test also fails for all of them, unless `is_valid` holds for every index.
    """
    (_, index, values), axis = put.tensors, put.axis
    count, own = index.shape[axis], views.unexpanded(fusion, index)
    if count is ONE or values.axes[axis].is_broadcast:
        return None

    def if_valid(test: TensorView) -> TensorView:
        if is_valid is None:
            return test
        return tensor_op("bitwise_and", fusion, everywhere(fusion, is_valid), test)

    def turns(rank: int, along: int) -> TensorView:
        numbers = gathers.iota(fusion, count)
        return views.broadcast(fusion, numbers, [at != along for at in range(rank)])

    most = math.isqrt(target.processors * _LAUNCH_COMPARISONS)
    if not _has_few_pairs(fusion, index, axis) or (
        target.simt and fusion.sizes.decide(count > most)
    ):
        mine = turns(own.ndim, axis)
        last = scatters.tally(fusion, index, axis, put.output.shape[axis], mine, Op.MAX)
        found = fusion.tensor(last.dtype, views.clones(own))  # by an index that needs no new check
        define(Gather("gather", found, (last, own), axis))
        return if_valid(tensor_op("eq", fusion, found, mine))
    rank, order = own.ndim + 1, [*(at for at in range(own.ndim) if at != axis), axis]
    mine, others = (
        views.broadcast(fusion, tv, [at == added for at in range(rank)])
        for tv, added in ((own, own.ndim), (views.permute(fusion, own, order), axis))
    )
    is_earlier = tensor_op("le", fusion, turns(rank, own.ndim), turns(rank, axis))
    is_harmless = tensor_op("bitwise_or", fusion, tensor_op("ne", fusion, mine, others), is_earlier)
    if is_valid and target.simt and all(own.shape[at] is ONE for at in order[:-1]):
        # Each row of pairs meets every index, so one reduction serves for both questions.
        along = views.permute(fusion, is_valid, order)
        along = views.broadcast(fusion, along, [at == axis for at in range(rank)])
        is_harmless, is_valid = tensor_op("bitwise_and", fusion, is_harmless, along), None
    return if_valid(reduction("min", fusion, is_harmless, [own.ndim]))


# Atomics of integers, in place of others


def _in_whole_words(fusion: Fusion, put: Put) -> TensorView:
    """`put` by way of integers of a word or two. A float becomes one that is ordered as it is."""
    old, index, values = put.tensors
    is_double = old.dtype is DataType.Double
    real, word = (DataType.Double, DataType.Int) if is_double else (DataType.Float, DataType.Int32)
    most = 2 ** (word.bits - 1) - 1

    def ordered(bits: TensorView) -> TensorView:
        flipped = tensor_cast(fusion, tensor_op("bitwise_xor", fusion, bits, most), word)
        return _where(fusion, tensor_op("lt", fusion, bits, 0), flipped, bits)

    def as_word(tv: TensorView) -> TensorView:
        if not tv.dtype.is_float:
            return tensor_cast(fusion, tv, word)
        bits = emit(fusion, "bitcast", Op.BITCAST, word, [tensor_cast(fusion, tv, real)])
        winner = most if put.op is Op.MAX else -most - 1  # each is a NaN too
        return _where(fusion, tensor_op("isnan", fusion, tv), winner, ordered(bits))

    new = scatters.put(fusion, as_word(old), index, as_word(values), put.axis, put.op)
    if old.dtype.is_float:
        new = emit(fusion, "bitcast", Op.BITCAST, real, [ordered(new)])
    return tensor_cast(fusion, new, old.dtype)


def _where(fusion: Fusion, test: TensorView, then: Any, otherwise: Any) -> TensorView:
    return tensor_operand("scatter", where(fusion, test, then, otherwise))
