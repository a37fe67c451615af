"""Max and average pooling, and their gradients. `kernel_size` has an entry for each pooled axis."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from fuser.errors import DefinitionError
from fuser.ir import Fusion, TensorView, Value
from fuser.ops.extents import Size, less, product, tensor_operand
from fuser.ops.moving import views
from fuser.ops.moving.gathers import iota
from fuser.ops.moving.reshapes import reshape
from fuser.ops.pointwise.elementwise import tensor_cast, tensor_op, where, widened
from fuser.ops.reducing.reductions import fold, identity
from fuser.ops.windows.sliding import (
    Sizes,
    Sweep,
    last_axes,
    per_axis,
    real_taps,
    sweeps_over,
    windows,
    with_last_axes,
)
from fuser.symbolic import ONE, ZERO, DataType, Node, Op, const


def pool_sweeps(
    fusion: Fusion,
    name: str,
    arg: TensorView,
    kernel_size: Sequence[Size],
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[Sweep]:
    """By default, each window starts where the last ends."""
    rank = len(kernel_size)
    if not 0 < rank <= tensor_operand(name, arg).ndim:
        raise DefinitionError(
            f"{name}: kernel_size has {rank} entries, but {arg.name} has {arg.ndim} axes; give "
            "one for each of the last axes that is pooled"
        )
    sizes = per_axis(fusion, name, "kernel_size", kernel_size, rank, 1)
    if stride is None or (isinstance(stride, Sequence) and not stride):
        stride = sizes
    lengths, taps = arg.shape[-rank:], [*map(const, sizes)]
    sweeps = sweeps_over(fusion, name, lengths, taps, stride, padding, dilation, ceil_mode)
    is_known = all(isinstance(x, int) for x in kernel_size) or fusion.sizes.examples
    if ZERO in lengths or (is_known and any(2 * x.slide.left > x.taps.arg for x in sweeps)):
        raise DefinitionError(
            f"{name}: a window would hold only padding; pool axes that are not empty, and pad by "
            f"at most half of the kernel_size {sizes}"
        )
    return sweeps


def max_pool(
    fusion: Fusion,
    arg: TensorView,
    kernel_size: Sequence[Size],
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> TensorView:
    """The greatest element of each window, or NaN if it has one."""
    given = kernel_size, stride, padding, dilation, ceil_mode
    return max_pool_with_indices(fusion, arg, *given)[0]


def max_pool_with_indices(
    fusion: Fusion,
    arg: TensorView,
    kernel_size: Sequence[Size],
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> tuple[TensorView, TensorView]:
    """`max_pool`, and where among the pooled axes, flattened, each result lies.

    As in PyTorch, that is the first of a tie, but the last of several NaNs.
    """
    sweeps = pool_sweeps(fusion, "max_pool", arg, kernel_size, stride, padding, dilation, ceil_mode)
    rank, wide = len(sweeps), widened(fusion, arg)
    if rank > 1 and all(
        x.taps is x.length and x.count is ONE and x.slide[1:3] == (1, 0) for x in sweeps
    ):
        length = product(x.taps for x in sweeps)  # of one row, whose places need no division
        found = max_pool_with_indices(
            fusion, reshape(fusion, arg, [*arg.shape[:-rank], length]), [length]
        )
        return with_last_axes(fusion, found[0], rank - 1), with_last_axes(
            fusion, found[1], rank - 1
        )
    taps = windows(fusion, wide, sweeps, identity(Op.MAX, wide.dtype))
    axes = last_axes(taps, rank)
    peak = fold(fusion, "max", taps, axes)

    offset = _flat(fusion, sweeps, [(x.taps, x.slide.dilation, 0) for x in sweeps])
    hit = tensor_op("eq", fusion, taps, with_last_axes(fusion, peak, rank))
    hit = tensor_op("bitwise_and", fusion, hit, real_taps(fusion, sweeps))
    key = where(fusion, hit, offset, identity(Op.MIN, offset.dtype))
    inverted = partial(tensor_op, "bitwise_not", fusion)
    if wide.dtype.is_float:  # inverted, a NaN's offset is less than any other, and the last least
        key = where(fusion, tensor_op("isnan", fusion, taps), inverted(offset), key)
    least = fold(fusion, "min", tensor_operand("max_pool", key), axes)
    start = _flat(fusion, sweeps, [(x.count, x.slide.stride, -x.slide.left) for x in sweeps])
    place = tensor_op("add", fusion, tensor_op("maximum", fusion, least, inverted(least)), start)
    return tensor_cast(fusion, peak, arg.dtype), tensor_cast(fusion, place, DataType.Int)


def max_pool_backward(
    fusion: Fusion, grad: TensorView, indices: TensorView, sweeps: Sequence[Sweep]
) -> TensorView:
    back, rank = [x.back() for x in sweeps], len(sweeps)
    own = _flat(fusion, sweeps, [(x.length, 1, 0) for x in sweeps])
    # A tap in the padding has no gradient, so its index does not matter.
    chosen = windows(fusion, tensor_cast(fusion, indices, own.dtype), back)
    is_chosen = tensor_op("eq", fusion, chosen, with_last_axes(fusion, own, rank))
    terms = where(fusion, is_chosen, windows(fusion, widened(fusion, grad), back), 0)
    total = fold(fusion, "sum", tensor_operand("max_pool", terms), last_axes(chosen, rank))
    return tensor_cast(fusion, total, grad.dtype)


def avg_pool(
    fusion: Fusion,
    arg: TensorView,
    kernel_size: Sequence[Size],
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Size | None = None,
) -> TensorView:
    """The mean of each window. What overhangs the padding never counts."""
    sweeps = pool_sweeps(fusion, "avg_pool", arg, kernel_size, stride, padding, 1, ceil_mode)
    if not arg.dtype.is_float:
        raise DefinitionError(f"avg_pool: {arg.name} is {arg.dtype.name}; cast it to a float type")
    taps = windows(fusion, widened(fusion, arg), sweeps)
    total = fold(fusion, "sum", taps, last_axes(taps, len(sweeps)))
    divisor = _divisor(fusion, sweeps, count_include_pad, divisor_override)
    return tensor_cast(fusion, tensor_op("truediv", fusion, total, divisor), arg.dtype)


def avg_pool_backward(
    fusion: Fusion,
    grad: TensorView,
    sweeps: Sequence[Sweep],
    count_include_pad: bool = True,
    divisor_override: Size | None = None,
) -> TensorView:
    wide = widened(fusion, grad)
    divisor = _divisor(fusion, sweeps, count_include_pad, divisor_override)
    if isinstance(divisor, Node):  # each tap would divide again
        shares = tensor_op("mul", fusion, wide, 1 / divisor.arg)
    else:
        shares = tensor_op("truediv", fusion, wide, divisor)
    taps = windows(fusion, shares, [x.back() for x in sweeps], const(-0.0, wide.dtype))
    return tensor_cast(fusion, fold(fusion, "sum", taps, last_axes(taps, len(sweeps))), grad.dtype)


def _counted(
    fusion: Fusion, sweeps: Sequence[Sweep], axis: int, count: Node, step: Size, start: Size
) -> TensorView:
    """`start`, `start + step` and so on, along one of the pooled axes."""
    padded = product(x.length + 2 * x.taps * x.slide.dilation + x.slide.stride for x in sweeps)
    # As many lanes as a Float has, and one register of a GPU.
    dtype = DataType.Int32 if fusion.sizes.decide(padded < 2**31) else DataType.Int
    line = tensor_op("mul", fusion, iota(fusion, count, dtype=dtype), step)
    line = tensor_op("add", fusion, line, start)
    return views.broadcast(fusion, line, [at != axis for at in range(len(sweeps))])


def _flat(
    fusion: Fusion, sweeps: Sequence[Sweep], lines: Sequence[tuple[Node, int, int]]
) -> TensorView:
    """The flattened places of a grid, which has a (count, step, start) along each pooled axis."""
    parts = []
    for axis, (count, step, start) in enumerate(lines):
        row = product(x.length for x in sweeps[axis + 1 :])
        steps = (product([row, const(x)]) for x in (step, start))
        parts.append(_counted(fusion, sweeps, axis, count, *steps))
    return reduce(partial(tensor_op, "add", fusion), parts)


def _divisor(
    fusion: Fusion, sweeps: Sequence[Sweep], include_pad: bool, override: Size | None
) -> Value:
    """A constant, or else how many taps of each window count."""
    if override is not None:
        (number,) = per_axis(fusion, "avg_pool", "divisor_override", override, 1, -(2**63))
        if not number:
            raise DefinitionError("avg_pool: divisor_override is 0; give another, or None")
        return const(number)
    whole, clipped = [], []
    for axis, sweep in enumerate(sweeps):
        length, count, taps, slide = sweep.length, sweep.count, sweep.taps, sweep.slide
        margin = slide.left if include_pad else 0
        reach = (count - 1) * slide.stride + taps - slide.left
        if slide.left == margin and less(fusion, length + margin, reach) is False:
            whole.append(taps)
            continue
        start = _counted(fusion, sweeps, axis, count, slide.stride, -slide.left)
        end = tensor_op("minimum", fusion, tensor_op("add", fusion, start, taps), length + margin)
        clipped.append(tensor_op("sub", fusion, end, tensor_op("maximum", fusion, start, -margin)))
    total: Value = product(whole)
    for each in clipped:
        total = tensor_op("mul", fusion, each, total)
    return total
