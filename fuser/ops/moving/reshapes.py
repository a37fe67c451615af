"""Reshape, as merges and divisible splits from root to logical.

Axes of size 1 take no part: they are squeezed away before and broadcast in after.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser.errors import DefinitionError
from fuser.ir import Fusion, IterDomain, TensorView, merge, split
from fuser.ops.extents import (
    Size,
    as_index,
    equal,
    new_axis,
    product,
    settle,
    stretches,
    tensor_operand,
    unknown_extent,
)
from fuser.ops.moving import views
from fuser.symbolic import ONE, ZERO, Node, simplify


def reshape(fusion: Fusion, arg: TensorView, new_shape: Sequence[Size]) -> TensorView:
    """The same elements in row-major order. One entry of `new_shape` may be -1."""
    count = product(tensor_operand("reshape", arg).shape)
    shape = _resolve(fusion, [as_index(fusion, x) for x in new_shape], count)
    if equal(fusion, count, product(shape)) is False:
        raise DefinitionError(
            f"reshape: {arg.name} has shape {list(arg.shape)}, and {list(new_shape)} cannot hold "
            f"exactly its {count} elements"
        )
    if ZERO in shape:
        return views.empty(fusion, shape, arg.dtype)
    if any(equal(fusion, extent, ONE) is None for extent in (*arg.shape, *shape)):
        return views.copy(fusion, "reshape", arg, None, [new_axis(x) for x in shape])

    # A leading batch of 1 is common, and simply stays.
    batch = 0
    while batch < min(arg.ndim, len(shape)) and stretches(arg.axes[batch]) and shape[batch] is ONE:
        batch += 1
    units = [axis for axis in range(batch, arg.ndim) if arg.shape[axis] is ONE]
    if units:
        arg = views.squeeze(fusion, arg, units)
    extents = [extent for extent in shape[batch:] if extent is not ONE]
    if list(arg.shape[batch:]) != extents:
        arg = _regrouped(fusion, arg, batch, extents)
    added = [axis >= batch and extent is ONE for axis, extent in enumerate(shape)]
    return views.broadcast(fusion, arg, added) if any(added) else arg


def _resolve(fusion: Fusion, shape: Sequence[Node], count: Node) -> list[Node]:
    """`shape`, settled, with the size that a -1 stands for."""
    known = [settle(fusion, "reshape", x) for x in shape if x is not views.INFERRED]
    if len(known) == len(shape):
        return known
    if len(known) < len(shape) - 1:
        raise DefinitionError(f"reshape: {list(shape)} has several -1 entries; give at most one")
    rest = product(known)
    if count is ZERO or rest is ZERO:
        inferred = ZERO
    elif equal(fusion, rest, ZERO) is None:
        inferred = unknown_extent()
    else:
        inferred = settle(fusion, "reshape", count // rest)
    known.insert(shape.index(views.INFERRED), inferred)
    return known


def _regrouped(fusion: Fusion, arg: TensorView, batch: int, extents: list[Node]) -> TensorView:
    root = views.clones(arg)
    # Or a symbol would divide no constant that was made from it, and all axes would merge.
    concrete = [IterDomain(fusion.sizes.known(axis.size)) for axis in root[batch:]]
    logical = _regroup(fusion, concrete, [*map(fusion.sizes.known, extents)])
    # An expanded axis stays a broadcast unless it is split or merged.
    untouched = {new: old for new, old in zip(concrete, root[batch:]) if new in logical}
    root[batch:] = [untouched.get(axis, axis) for axis in concrete]
    logical = root[:batch] + [untouched.get(axis, axis) for axis in logical]
    return views.copy(fusion, "reshape", arg, root, logical)


def _regroup(
    fusion: Fusion, axes: Sequence[IterDomain], extents: Sequence[Node]
) -> list[IterDomain]:
    """Transform `axes` into IDs of `extents`, whose product is the same.

    From the innermost, merge until the next extent divides, then split it off. Once all axes are
    merged, the equal products prove that it does.
    """
    pending, wanted, made = list(axes), list(extents), []
    while wanted:
        extent, current = wanted.pop(), pending.pop()
        while (rest := _quotient(fusion, current.extent, extent, wanted, bool(pending))) is None:
            current = merge(pending.pop(), current).outputs[0]
        if rest is not ONE:
            outer, current = split(current, extent, rest=rest).outputs
            pending.append(outer)
        made.append(current)
    return made[::-1]


def _quotient(
    fusion: Fusion, whole: Node, part: Node, outer: Sequence[Node], has_more: bool
) -> Node | None:
    """`whole / part`, or None to merge another axis first. The extents `outer` come next."""
    if not has_more:
        return ONE if whole is part else product(outer)
    if not outer:
        return None
    if whole is part or simplify(whole % part) is ZERO:
        return ONE if whole is part else simplify(whole // part)
    if not (whole.free and fusion.sizes.examples):
        return None
    # As in `view(rows, 8, -1)`, the next extents may be made of this one's symbols alone.
    for rest in (product(outer[at:]) for at in range(len(outer), 0, -1)):
        made = rest * part
        # The example is asked first, so that a run which does not fit leaves no guard.
        fits = made.free == whole.free and fusion.sizes.estimate(made - whole) == 0
        if fits and equal(fusion, simplify(made), whole):
            return rest
    return None
