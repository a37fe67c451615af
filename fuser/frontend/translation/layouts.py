"""The strides that eager PyTorch would give each tensor of a traced function.

Nothing is computed from a tensor's `layout`. It decides the order of a result's axes in memory, and
what is refused: a `view` that would need a copy, and a write in place that overlaps itself or an
operand. Symbols have the values of this call, and get no guards. Where strides depend on the kernel
that PyTorch picks they are a guess, which serves only to tell which views share elements.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fuser.errors import DefinitionError
from fuser.frontend.translation.aliasing import VIEWS, unshared
from fuser.frontend.translation.formats import stride_order_of
from fuser.frontend.translation.pointwise import activations, arithmetic, complexes
from fuser.frontend.translation.reducing import windows
from fuser.frontend.translation.typed import Typed, stored
from fuser.ir import Copy, Fusion, Layout, Sizes, TensorView
from fuser.ops.boundary import output_order
from fuser.ops.moving import views
from fuser.ops.moving.strides import VIEWING, View, view_through
from fuser.runtime.call.sharing import share_memory
from fuser.runtime.libraries.arrays import Array
from fuser.symbolic import ONE, ZERO, DataType, Node

# A new tensor is row-major, except that these give it the order of their operands,
_FOLLOWS_OPERANDS = {*activations.FUNCTIONS, *arithmetic.FUNCTIONS, *complexes.FUNCTIONS} - {
    "log_sigmoid", "logsigmoid", "masked_fill",
}  # fmt: skip
# these that of the first,
_FOLLOWS_FIRST = frozenset({
    "argsort", "as_tensor", "clone", "copy", "dropout", "empty_like", "exponential", "fill", "flip",
    "full_like", "ones_like", "rand_like", "randn_like", "sort", "tensor", "to", "zero",
    "zeros_like", "index_fill", "index_put",
})  # fmt: skip
# these are channels-last if their operands are,
_JOINS = frozenset({"interpolate", "roll", "stack"})
# these are only known to be row-major if their operands are (a `cat` then keeps their order, since
# transposing RoPE's heads would take up to 1.7 times as long),
_COMPOSITES = frozenset({
    "binary_cross_entropy_with_logits", "cat", "concat", "concatenate", "cross_entropy", "kl_div",
    "l1_loss", "mse_loss", "normalize", "pad", "rms_norm", "take_along_dim",
})  # fmt: skip
# and nothing is known of these.
_UNKNOWN = frozenset({"einsum", "getitem", "scaled_dot_product_attention"})
_DEPENDENT = _FOLLOWS_OPERANDS | _FOLLOWS_FIRST | _JOINS | _COMPOSITES | _UNKNOWN


class _Guess(TensorView):
    """The source of a layout that may not be PyTorch's."""


def argument(tv: TensorView) -> Typed:
    return Typed(tv, tv.dtype, layout=View.whole(tv))


def with_layout(
    fusion: Fusion, name: str, result: Typed, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Typed:
    """`result` of the function `name`, with its layout."""
    given = (*args, *keywords.values())
    entries = (x for arg in given for x in (arg if isinstance(arg, list | tuple) else [arg]))
    operands = [x for x in entries if isinstance(x, Typed)]
    if name in VIEWS and operands:
        if result is operands[0]:
            return result
        if (chain := _views_between(operands[0].tv, result.tv)) is not None:
            return replace(result, layout=_viewed(fusion, name, operands[0], chain))
    rank = result.tv.ndim
    if (asked := stride_order_of(keywords.get("memory_format"), rank)) is not None:
        return replace(result, layout=_dense(result.tv, views.memory_order(asked, rank)))
    if name in ("max", "min") and len(operands) == 2:
        name = f"{name}imum"
    if name == "pow" and not isinstance(given[0], Typed):  # of a number, which is row-major
        operands = []
    order = _order(fusion, name, result.tv.shape, operands)
    return replace(result, layout=_dense(result.tv, order or range(rank), order is not None))


def fresh(fusion: Fusion, result: Typed, order: Sequence[int]) -> Typed:
    """`result` in memory of its own, with its axes in `order` from the outermost in."""
    return replace(unshared(fusion, result), layout=_dense(result.tv, order))


def _dense(tv: TensorView, order: Sequence[int], is_known: bool = True) -> View:
    """Memory of its own. Its source is only a token, since `tv` may be an operand's too."""
    token = (TensorView if is_known else _Guess)(tv.name, tv.dtype, ())
    return View(token, Layout.dense(tv.shape, order).strides)


def _is_known(layout: View | None) -> bool:
    return layout is not None and not isinstance(layout.source, _Guess)


def _views_between(operand: TensorView, result: TensorView) -> list[Copy] | None:
    chain: list[Copy] = []
    while result is not operand:
        expr = result.definition
        if not (isinstance(expr, Copy) and expr.name in VIEWING and expr.producers):
            return None
        chain.insert(0, expr)
        (result,) = expr.producers
    return chain


def _viewed(fusion: Fusion, name: str, operand: Typed, chain: Sequence[Copy]) -> View | None:
    layout, unguarded = operand.layout, Fusion(Sizes(fusion.sizes.examples))
    for expr in chain:
        if layout is None:
            break
        tv = expr.output
        if found := view_through(unguarded, expr, layout):
            layout = found
        elif isinstance(expr, views.Arrange):
            layout = _dense(tv, expr.order)
        elif tv.dtype is not expr.operands[0].dtype:
            _check_retyping(fusion, name, operand)
            layout = _dense(tv, range(tv.ndim), is_known=False)
        else:
            if _is_known(layout) and name in ("view", "view_as"):
                raise DefinitionError(
                    f"view: no strides give shape {list(chain[-1].output.shape)} to a tensor of "
                    f"shape {list(operand.tv.shape)} and strides {_steps(fusion, operand)}; use "
                    "reshape"
                )
            # At other sizes, the reshape may be a view.
            is_copied = _is_known(layout) and all(x.is_const for x in operand.tv.shape)
            layout = _dense(tv, range(tv.ndim), is_copied)
    return layout


def _check_retyping(fusion: Fusion, name: str, operand: Typed) -> None:
    """Refuse a view between complex and real that PyTorch refuses."""
    if not (operand.layout and _is_known(operand.layout)):
        return
    steps, source = _steps(fusion, operand), operand.layout.source
    if name == "view_as_complex" and (steps[-1] != 1 or any(x % 2 for x in steps[:-1])):
        raise DefinitionError(
            f"view_as_complex: the strides are {steps}, but the last must be 1 and the others "
            "even; call contiguous() first"
        )
    if name == "view_as_real" and source.layout and source.layout.is_conj:
        raise DefinitionError("view_as_real takes no lazy conjugate: call resolve_conj() first")


def _steps(fusion: Fusion, tensor: Typed) -> list[int]:
    """The strides in this call, with 0 for an axis of size 1."""
    assert tensor.layout
    pairs = zip(tensor.tv.shape, tensor.layout.strides)
    return [0 if size is ONE else fusion.sizes.estimate(stride) for size, stride in pairs]


def _outside(fusion: Fusion, tensor: Typed) -> list[int]:
    """The axes along which `tensor` moves, outermost first, counted from its last."""
    steps = _steps(fusion, tensor)
    return sorted((at for at in range(-len(steps), 0) if steps[at]), key=lambda at: -abs(steps[at]))


def _order(
    fusion: Fusion, name: str, shape: Sequence[Node], operands: Sequence[Typed]
) -> list[int] | None:
    """The axes of a new tensor, outermost first, if that is known."""
    rank = len(shape)
    row_major = list(range(rank))
    if name in windows.OF_IMAGES and rank > 3:  # row-major, unless channels are innermost
        known = all(_is_known(x.layout) for x in operands)
        orders = [_outside(fusion, x) for x in operands if known and x.tv.ndim == rank]
        if not known or rank != windows.OF_IMAGES[name] + 2:
            return row_major if known else None
        is_last = any(len(order) > 1 and order[-1] == 1 - rank for order in orders)
        return [0, *range(2, rank), 1] if is_last else row_major
    if rank < 2 or name not in _DEPENDENT or (name in _JOINS and rank not in (4, 5)):
        return row_major
    operands = operands[:1] if name in _FOLLOWS_FIRST else operands
    if name in _UNKNOWN or not all(_is_known(x.layout) for x in operands):
        return None
    orders = [[at + rank for at in _outside(fusion, x)] for x in operands]
    if ONE in shape and all(len(order) < rank - shape.count(ONE) for order in orders):
        return None  # where no operand orders all axes, the stride of one of size 1 has a say
    if all(order == sorted(order) for order in orders):
        return row_major
    if name in _JOINS:  # channels-last has another axis inside the last
        return None if any(order[-1:] != sorted(order)[-1:] for order in orders) else row_major
    if name in _COMPOSITES:
        return None
    # Of two axes, the first operand that moves along both says which is outside.
    outer: dict[frozenset[int], int] = {}
    for order in orders:
        for pair in itertools.combinations(order, 2):
            outer.setdefault(frozenset(pair), pair[0])
    moving = sorted({at for order in orders for at in order})
    wins = {at: list(outer.values()).count(at) for at in moving}
    if sorted(wins.values()) != list(range(len(moving))):
        return None
    ranked = iter(sorted(moving, key=lambda at: -wins[at]))
    return [next(ranked) if at in moving else at for at in row_major]


def check_write(fusion: Fusion, name: str, target: Typed, operands: Sequence[Any]) -> None:
    """Refuse to change `target` in place where PyTorch does, or would read what it has written."""
    if target.layout is None or ZERO in target.tv.shape:
        return
    ours = _array(fusion, target)
    if any(size > 1 and not step for size, step in zip(ours.shape, ours.strides)):
        raise DefinitionError(
            f"a tensor of shape {list(ours.shape)} and strides {list(ours.strides)} is expanded, "
            "so its elements share memory and cannot be changed in place: clone it first"
        )
    for x in operands:
        if not (isinstance(x, Typed) and x.layout and x.layout.source is target.layout.source):
            continue
        if name in ("fill", "masked_fill") and not x.tv.ndim:  # which is read beforehand
            continue
        theirs = _array(fusion, x)
        # Each element reads itself or one that comes later. A copy may also repeat one.
        steps = itertools.zip_longest(ours.strides[::-1], theirs.strides[::-1], fillvalue=0)
        is_in_step = all(a == b or (name == "copy" and not b) for a, b in steps)
        is_safe = is_in_step and ours.address <= theirs.address
        if _is_known(x.layout) and _is_dense(ours) and _is_dense(theirs):  # PyTorch looks at these
            is_safe = is_safe and (ours.address, ours.shape) == (theirs.address, theirs.shape)
        if not is_safe and share_memory(ours, theirs):
            raise DefinitionError(
                f"a tensor of shape {list(ours.shape)} is changed in place, and shares memory with "
                f"an operand of shape {list(theirs.shape)}: clone the operand"
            )


def _array(fusion: Fusion, tensor: Typed) -> Array:
    """The elements of `tensor` as bytes at made-up addresses, which nothing reads."""
    assert tensor.layout
    shape = tuple(map(fusion.sizes.estimate, tensor.tv.shape))
    address = (1 << 40) + fusion.sizes.estimate(tensor.layout.offset)
    return Array(shape, tuple(_steps(fusion, tensor)), DataType.UInt8, address, "numpy")


def _is_dense(array: Array) -> bool:
    return array.span[1] == math.prod(array.shape)


def laid_out(fusion: Fusion, result: Typed) -> TensorView:
    """What to output for `result`, so that its axes lie in the order that they have in PyTorch."""
    tv = stored(fusion, result)
    layout = result.layout
    if not (layout and _is_known(layout)) or layout.source.layout or tv.ndim < 2:  # or an input's
        return tv
    wanted = [at + tv.ndim for at in _outside(fusion, result)]
    if wanted == [at for at in output_order(fusion, tv) if at in wanted]:
        return tv
    ranked = iter(wanted)
    order = [next(ranked) if at in wanted else at for at in range(tv.ndim)]
    return views.arranged(fusion, tv, order)
