"""Indices as values: iota makes them, and the gathers read a tensor at them.

The source of a `Gather` must be in memory, so a gather is moved up towards the inputs as it is
built: gather(f(a, b)) = f(gather(a), gather(b)) for a pointwise f, and an operand that is a
broadcast along the gathered axis needs no gather at all. Thus gather(x - logsumexp(x)) reads x.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from fuser.errors import DefinitionError
from fuser.ir import (
    CheckIndex,
    Copy,
    Fault,
    Fusion,
    Gather,
    Iota,
    IterDomain,
    Pointwise,
    Reduce,
    TensorView,
    define,
    producers,
)
from fuser.ops.extents import (
    Size,
    as_index,
    axis_number,
    common_root,
    equal,
    less,
    settle,
    stretches,
    tensor_operand,
)
from fuser.ops.moving import resizes, views
from fuser.ops.pointwise.elementwise import emit, tensor_cast, tensor_op
from fuser.ops.pointwise.promotion import Operand, as_scalar, category, element_type
from fuser.symbolic import ONE, ZERO, DataType, Op, const

# For each axis of a tensor, the axis of the index that runs along with it, if any.
Frame = tuple[int | None, ...]
Site = tuple[TensorView, Frame]  # paths that meet in one frame share their work
Sites = dict[Site, list[Site]]  # each with those above it, which come first

_NEAR = 8  # steps, as from a variance's sums to the variance


def iota(
    fusion: Fusion,
    length: Size,
    start: Operand | None = None,
    step: Operand | None = None,
    dtype: DataType = DataType.Int,
) -> TensorView:
    """start, start + step, and so on: by default 0, 1, 2."""
    dtype = element_type(dtype)
    if dtype is DataType.Bool:
        raise DefinitionError("iota: Bools cannot count; use an integer or a float type")
    extent = settle(fusion, "iota", as_index(fusion, length))
    if extent in (ZERO, ONE):
        result = views.filled(fusion, "full", [extent], const(0, DataType.Int))
    else:
        result = define(Iota("iota", fusion.tensor(DataType.Int, [IterDomain(extent)]), ()))
    if dtype.is_float:
        result = tensor_cast(fusion, result, DataType.Float if dtype.is_reduced else dtype)
    for name, operand in (("mul", step), ("add", start)):
        if operand is None:
            continue
        scalar = as_scalar("iota", operand)
        if category(scalar.dtype) != category(dtype):
            raise DefinitionError(
                f"iota: the result is {dtype.name} but {scalar} is {scalar.dtype.name}; start "
                "and step must be floats for a float result, and integers otherwise"
            )
        result = tensor_op(name, fusion, result, scalar)
    return tensor_cast(fusion, result, dtype)


def gather(fusion: Fusion, arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """`arg` at `index` along `dim`, in the shape of `index`, which may cover only a corner."""
    axis = indexed_axis("gather", arg, index, dim)
    ends = [*index.shape[:axis], arg.shape[axis], *index.shape[axis + 1 :]]
    if any(less(fusion, size, end) for size, end in zip(arg.shape, ends)):
        raise DefinitionError(
            f"gather: the index has shape {list(index.shape)} and {arg.name} has "
            f"{list(arg.shape)}, but the index may be larger only along axis {axis}; to "
            "broadcast, use take_along_axis"
        )
    if not all(equal(fusion, size, end) for size, end in zip(arg.shape, ends)):
        arg = resizes.slice(fusion, arg, [ZERO] * arg.ndim, ends)
    return _take(fusion, "gather", arg, index, axis)


def take_along_axis(fusion: Fusion, arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """`arg` at `index` along `dim`. Their other axes broadcast against each other."""
    axis = indexed_axis("take_along_axis", arg, index, dim)
    return _take(fusion, "take_along_axis", arg, index, axis)


def index_select(fusion: Fusion, arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """The slices of `arg` along `dim` that `index`, of one axis or none, lists."""
    name = "index_select"
    axis = axis_number(name, dim, tensor_operand(name, arg).ndim)
    if tensor_operand(name, index).ndim > 1:
        raise DefinitionError(
            f"{name}: the index {index.name} has {index.ndim} axes, but may have only one; "
            "reshape it, or use gather"
        )
    added = [at != axis or index.ndim == 0 for at in range(arg.ndim)]
    return _take(fusion, name, arg, views.broadcast(fusion, index, added), axis)


def flip(fusion: Fusion, arg: TensorView, axis: int) -> TensorView:
    """The index needs no check and no clamp, so lowering sees it for a stride of -1."""
    size = arg.shape[axis]
    backwards = tensor_op("sub", fusion, as_scalar("flip", size - 1), iota(fusion, size))
    index = views.broadcast(fusion, backwards, [at != axis for at in range(arg.ndim)])
    return _take(fusion, "flip", arg, index, axis, is_inside=True)


def indexed_axis(name: str, arg: TensorView, index: TensorView, dim: int) -> int:
    if tensor_operand(name, arg).ndim != tensor_operand(name, index).ndim:
        raise DefinitionError(
            f"{name}: {arg.name} has {arg.ndim} axes and the index has {index.ndim}; broadcast "
            "one of them to the rank of the other"
        )
    return axis_number(name, dim, arg.ndim)


def checked(fusion: Fusion, name: str, arg: TensorView, index: TensorView, axis: int) -> TensorView:
    """`index` as Ints, of which any that lies outside `axis` of `arg` makes the call raise."""
    if not index.dtype.is_integer:
        raise DefinitionError(
            f"{name}: the index {index.name} is {index.dtype.name}; cast it to an integer type"
        )
    extent = arg.shape[axis]
    if extent is ZERO and ZERO not in index.shape:
        raise DefinitionError(
            f"{name}: axis {axis} of {arg.name} is empty, so no index is in range; pass an "
            "empty index"
        )
    index = tensor_cast(fusion, index, DataType.Int)
    output = fusion.tensor(DataType.Int, views.clones(index))
    if ZERO not in index.shape:
        fusion.checks.append(output)
    return define(CheckIndex("check_index", output, (index,), Fault.INDEX, extent))


def _take(
    fusion: Fusion,
    name: str,
    arg: TensorView,
    index: TensorView,
    axis: int,
    is_inside: bool = False,
) -> TensorView:
    shape = [x.size for x in common_root(fusion, name, [arg, index], indexed=axis)]
    index = index if is_inside else checked(fusion, name, arg, index, axis)
    if ZERO in shape:
        return views.empty(fusion, shape, arg.dtype)
    reader = _Reader(fusion, name, index, axis)
    varying = [at for at, x in enumerate(index.axes) if not x.is_broadcast]
    result = moved(fusion, sites_above(arg, [axis], varying), reader.read)
    if not (reader.indices or is_inside):
        # No value depends on the index, but a bad one must still raise.
        always = tensor_op("ge", fusion, index, 0)
        result = emit(fusion, name, Op.WHERE, result.dtype, [always, result, result])
    return views.expand(fusion, result, shape)


def sites_above(tv: TensorView, axes: Collection[int], varying: Collection[int]) -> Sites:
    """Where a gather of `tv` along `axes` moves to, if its index varies along `varying`."""
    sites: Sites = {}
    stack: list[Site] = [(tv, tuple(range(tv.ndim)))]
    while stack:
        if (site := stack.pop()) not in sites:
            above = _above(*site, axes, varying)
            if missing := [x for x in above if x not in sites]:
                stack += [site, *missing]
            else:
                sites[site] = above
    return sites


def _above(
    tv: TensorView, frame: Frame, axes: Collection[int], varying: Collection[int]
) -> list[Site]:
    """Where the gather moves to from `tv`: nowhere, if it stops here."""
    expr = tv.definition
    if all(stretches(tv.axes[frame.index(axis)]) for axis in axes):
        return []
    if isinstance(expr, Pointwise):
        # One tensor to store is better than two reductions' results, each from a kernel of its own.
        is_joined = sum(map(_is_summary, set(expr.producers))) > 1
        return [] if is_joined else [(producer, frame) for producer in expr.producers]
    if not isinstance(expr, Copy) or not expr.producers or expr.name == "segment_set":
        return []
    if set(tv.root) != set(tv.logical):  # a reshape or a slice
        return []
    (producer,) = expr.producers
    along = dict(zip(tv.axes, frame))
    if any(along[tv.root[at]] in (*axes, *varying) for at in expr.added):
        return []
    if not all(producer.axes[at].is_broadcast for at in expr.removed):
        return []
    inherited = {old: along[new] for old, new in expr.pairs(producer)}
    return [(producer, tuple(inherited.get(axis) for axis in producer.axes))]


def _is_summary(tv: TensorView) -> bool:
    """Whether `tv` is a few steps from a reduction's result, and no larger."""

    def rank(x: TensorView) -> int:
        return sum(not axis.is_broadcast for axis in x.axes)

    near = {tv}
    for _ in range(_NEAR):
        if any(isinstance(x.definition, Reduce) for x in near):
            return True
        steps = (x for x in near if isinstance(x.definition, Pointwise | Copy))
        near = {y for x in steps for y in producers(x) if rank(y) == rank(tv)}
    return False


def moved(
    fusion: Fusion, sites: Sites, read: Callable[[TensorView, Frame], TensorView]
) -> TensorView:
    """The last of `sites`, computed from what `read` gathers at those that have none above them.

    The result for a site has the rank of its tensor, and the right values once its broadcast
    axes are stretched.
    """
    done: dict[Site, TensorView] = {}
    for site, above in sites.items():
        operands = {x[0]: done[x] for x in above}
        done[site] = _repeated(fusion, site[0], operands) if above else read(*site)
    return done.popitem()[1]


def _repeated(fusion: Fusion, tv: TensorView, gathered: dict[TensorView, TensorView]) -> TensorView:
    """The definition of `tv`, applied to its gathered producers."""
    expr = tv.definition
    if isinstance(expr, Pointwise):
        operands = [gathered[x] if isinstance(x, TensorView) else x for x in expr.operands]
        return emit(fusion, expr.name, expr.op, tv.dtype, operands)
    assert isinstance(expr, Copy)
    (operand,) = gathered.values()
    order = [tv.root.index(axis) for axis in tv.logical]
    return rearranged(fusion, operand, expr.removed, expr.added, order)


@dataclass
class _Reader:
    """Reads tensors at `index` along `axis`."""

    fusion: Fusion
    name: str
    index: TensorView
    axis: int
    indices: dict[Frame, TensorView] = field(default_factory=dict)  # in each frame that reads it

    def read(self, tv: TensorView, frame: Frame) -> TensorView:
        fusion, expr, at = self.fusion, tv.definition, frame.index(self.axis)
        if stretches(tv.axes[at]):
            return tv
        if tv.axes[at].is_broadcast:
            return rearranged(fusion, tv, (at,), (at,), range(tv.ndim))
        if isinstance(expr, Copy) and not expr.producers:
            return views.full(fusion, [ONE] * tv.ndim, expr.operands[0], tv.dtype)
        index = self._index_in(frame)
        if isinstance(expr, Iota):
            return index
        root = common_root(fusion, self.name, [tv, index], indexed=at)
        return define(Gather(self.name, fusion.tensor(tv.dtype, root), (tv, index), at))

    def _index_in(self, frame: Frame) -> TensorView:
        if frame not in self.indices:
            kept = sorted(at for at in frame if at is not None)
            removed = tuple(at for at in range(self.index.ndim) if at not in kept)
            added = tuple(range(len(kept), len(frame)))
            spare = iter(added)
            order = [next(spare) if at is None else kept.index(at) for at in frame]
            self.indices[frame] = rearranged(self.fusion, self.index, removed, added, order)
        return self.indices[frame]


def rearranged(
    fusion: Fusion,
    tv: TensorView,
    removed: Sequence[int],
    added: Sequence[int],
    order: Sequence[int],
) -> TensorView:
    """`tv` without some broadcast axes, then with others, then permuted."""
    if removed:
        tv = views.squeeze(fusion, tv, removed, squeeze_expanded=True)
    if added:
        tv = views.broadcast(fusion, tv, [at in added for at in range(len(order))])
    return tv if list(order) == sorted(order) else views.permute(fusion, tv, order)
