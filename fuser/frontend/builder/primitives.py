"""The calls of `fd.sched` that are logged, with nvFuser's names and keywords.

Like the operations, each is a function of a Fusion and its values. An empty selection of tensors
means all of them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from fuser import scheduler
from fuser.errors import ScheduleError
from fuser.idmodel import Direction
from fuser.ir import Fusion, IterDomain, MemoryType, ParallelType, TensorView
from fuser.ops.extents import Size, as_index
from fuser.scheduler import caches, domains, manual
from fuser.symbolic import DataType
from fuser.transforms import algebra

T = TypeVar("T")
Selection = Sequence[TensorView]
Place = tuple[str, int]  # of an ID: one of `_DOMAINS`, and a position there

_DOMAINS = ("logical", "root", "loop", "ids")

PRIMITIVES: dict[str, Callable[..., Any]] = {}


def _primitive(function: Callable[..., T]) -> Callable[..., T]:
    PRIMITIVES[function.__name__] = function
    return function


def _checked(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"a schedule takes a {kind.__name__} here, not {value!r}")
    return value


def _used(fusion: Fusion, tensor: object) -> TensorView:
    tv = _checked(tensor, TensorView)
    if tv not in fusion.tvs:
        raise ScheduleError(f"no output depends on {tv}: add the outputs before scheduling")
    return tv


def _selected(fusion: Fusion, tensors: Selection) -> list[TensorView]:
    chosen = {_checked(x, TensorView) for x in tensors}
    return [tv for tv in fusion.tvs if tv in chosen or not chosen]


@_primitive
def split(
    fusion: Fusion, tensor: TensorView, dim: int, factor: Size, inner_split: bool = True
) -> None:
    """Make the loops `[ceil(n / factor), factor]`, or in an outer split the other way round."""
    _checked(tensor, TensorView).split(dim, as_index(fusion, factor), bool(inner_split))


@_primitive
def merge(fusion: Fusion, tensor: TensorView, dim: int, inner: int | None = None) -> None:
    """Merge a loop with `inner`, by default the next."""
    tv = _checked(tensor, TensorView)
    try:
        tv.merge(dim, inner)
    except ScheduleError as error:
        raise ScheduleError(f"{tv.name}: {error}") from None


@_primitive
def flatten(fusion: Fusion, tensor: TensorView, first: int = 0, last: int = -1) -> None:
    """Merge the loops from `first` to `last`."""
    tv = _checked(tensor, TensorView)
    start, end = map(tv.position_of, (first, last)) if tv.loop else (0, 0)
    for _ in range(start, end):
        merge(fusion, tv, start)


@_primitive
def reorder(fusion: Fusion, tensor: TensorView, old2new: Mapping[int, int] | Sequence[int]) -> None:
    moves = old2new if isinstance(old2new, Mapping) else dict(enumerate(old2new))
    _checked(tensor, TensorView).reorder(moves)


@_primitive
def parallelize(fusion: Fusion, tensor: TensorView, axis: int, parallel_type: ParallelType) -> None:
    _checked(tensor, TensorView).parallelize(axis, _checked(parallel_type, ParallelType))


@_primitive
def rfactor(fusion: Fusion, tensor: TensorView, dims: Sequence[int]) -> TensorView:
    """A new producer that reduces the loops `dims` first."""
    name = fusion.tensor(_checked(tensor, TensorView).dtype, ()).name
    return scheduler.rfactor(tensor, [*map(operator.index, dims)], name)


PRIMITIVES["reduction_factor"] = rfactor


@_primitive
def eager_inline(fusion: Fusion, tensor: TensorView, producers: Selection) -> None:
    """Give `tensor` its own copies of these pointwise producers."""
    listed = [producers] if isinstance(producers, TensorView) else producers
    algebra.eager_inline(_checked(tensor, TensorView), [_checked(x, TensorView) for x in listed])


@_primitive
def hoist_invariants(fusion: Fusion, tensor: TensorView) -> TensorView | tuple[TensorView, ...]:
    """A new producer that reduces the term without its factors, or a tuple: one for each addend."""
    return algebra.hoist_invariants(_checked(tensor, TensorView), fusion)


@_primitive
def change_type(
    fusion: Fusion, tensor: TensorView, dtype: DataType, unsafe: bool = False
) -> TensorView:
    """A new producer that accumulates in `dtype`, which must hold the result unless `unsafe`."""
    tv = _checked(tensor, TensorView)
    return algebra.change_type(tv, _checked(dtype, DataType), fusion, bool(unsafe))


@_primitive
def cache_after(fusion: Fusion, tensor: TensorView) -> TensorView:
    return caches.cache_after(fusion, _checked(tensor, TensorView))


@_primitive
def cache_before(fusion: Fusion, tensor: TensorView) -> TensorView:
    return caches.cache_before(fusion, _checked(tensor, TensorView))


@_primitive
def cache_fork(fusion: Fusion, tensor: TensorView) -> TensorView:
    return caches.cache_fork(fusion, _checked(tensor, TensorView))


@_primitive
def set_memory_type(fusion: Fusion, tensor: TensorView, memory_type: MemoryType) -> None:
    tv = _checked(tensor, TensorView)
    if _checked(memory_type, MemoryType) is not MemoryType["global"] and tv.layout:
        raise ScheduleError(
            f"{tv} cannot be in {memory_type.name} memory, since the inputs and outputs are "
            "global: cache it, and place the cache"
        )
    if not tv.layout:
        tv.memory = memory_type


@_primitive
def set_loop_domain(fusion: Fusion, tensor: TensorView, loop_domain: Sequence[Place]) -> None:
    """Loop over these IDs of the tensor, which must cover each of its axes once."""
    tv = _checked(tensor, TensorView)
    domains.set_loop_domain(tv, [_at(tv, *place) for place in loop_domain])


@_primitive
def set_allocation_domain(
    fusion: Fusion,
    tensor: TensorView,
    allocation_domain: Sequence[Place],
    contiguity: object = True,
) -> None:
    """Lay the tensor out by these of its IDs. It is dense, whatever `contiguity` would allow."""
    tv = _checked(tensor, TensorView)
    domains.set_allocation_domain(fusion, tv, [_at(tv, *place) for place in allocation_domain])


def place_of(tv: TensorView, x: IterDomain) -> Place:
    """How the log names an ID, so that a replay at other sizes finds it too."""
    for name in _DOMAINS:
        if x in (ids := getattr(tv, name)):
            return name, ids.index(x) - len(ids)
    raise ScheduleError(
        f"{x} is no ID of {tv}, or is no longer: take IDs from its own domains, and use "
        "schedule_like to follow another tensor's"
    )


def _at(tv: TensorView, name: str, index: int) -> IterDomain:
    ids: Sequence[IterDomain] = getattr(tv, name) if name in _DOMAINS else ()
    if not -len(ids) <= index < len(ids):
        raise ScheduleError(f"{tv} has no ID {name}[{index}] at these sizes")
    return ids[index]


@_primitive
def transform_like(fusion: Fusion, tensor: TensorView, selected_tensors: Selection = ()) -> None:
    """Give tensors the splits, merges and order of `tensor`'s loops, as far as they map."""
    manual.transform_like(fusion, _used(fusion, tensor), _selected(fusion, selected_tensors))


@_primitive
def parallelize_like(
    fusion: Fusion,
    tensor: TensorView,
    pos: int = -1,
    selected_tensors: Selection = (),
    selected_parallel_types: Collection[ParallelType] = (),
    propagate_padding: bool = True,
) -> None:
    """Give the types of `tensor`'s first `pos` loops to the loops that map to them.

    Lowering pads a block wherever it must, so `propagate_padding` makes no difference.
    """
    types = {_checked(x, ParallelType) for x in selected_parallel_types}
    types = types or set(ParallelType) - {ParallelType.serial}
    tvs = _selected(fusion, selected_tensors)
    manual.parallelize_like(fusion, _used(fusion, tensor), pos, tvs, types)


@_primitive
def inline_at(
    fusion: Fusion,
    tensor: TensorView,
    pos: int = -1,
    best_effort: bool = False,
    selected_tensors: Selection = (),
) -> None:
    """Inline tensors in the first `pos` loops of `tensor`."""
    tvs = _selected(fusion, selected_tensors)
    manual.inline_like(fusion, _used(fusion, tensor), pos, tvs, best_effort)


@_primitive
def inline_most(fusion: Fusion, selected_tensors: Selection = ()) -> None:
    scheduler.inline_most(manual.calculator(fusion), _selected(fusion, selected_tensors))


@_primitive
def inline_tensor_at(
    fusion: Fusion, tensor: TensorView, pos: int, best_effort: bool = False
) -> None:
    """Inline just `tensor`, which then shares its first `pos` loops with its consumers."""
    tv = _used(fusion, tensor)
    scheduler.inline_at(manual.calculator(fusion), [tv], operator.index(pos), bool(best_effort))


@_primitive
def cancel_reshapes(
    fusion: Fusion, tensor: TensorView | None = None, skip_innermost_id: bool = False
) -> None:
    """Loop over the axes that reshapes started from: all, or those downstream of `tensor`."""
    start = None if tensor is None else _used(fusion, tensor)
    scheduler.cancel_reshapes(fusion, start, keep_innermost=bool(skip_innermost_id))


@_primitive
def schedule_like(
    fusion: Fusion,
    tensor: TensorView,
    selected_tensors: Selection = (),
    update_loop_domain_only: bool = False,
) -> None:
    """Give tensors the very loops of `tensor`, or with the flag, extend their own to match."""
    scheduler.schedule_like(
        fusion,
        _used(fusion, tensor),
        _selected(fusion, selected_tensors),
        update_loop_domain_only=update_loop_domain_only,
    )


@_primitive
def schedule_by(
    fusion: Fusion,
    path: Sequence[tuple[TensorView, int, Direction | None]],
    selected_tensors: Selection = (),
) -> None:
    """Apply transforms, each given as a tensor, a number among its own, and a direction."""
    steps = []
    for tensor, number, direction in path:
        own = _used(fusion, tensor).transforms
        if not -len(own) <= number < len(own):
            raise ScheduleError(f"{tensor} has no transform {number} at these sizes")
        steps.append((own[number], direction and _checked(direction, Direction)))
    scheduler.schedule_by(fusion, _selected(fusion, selected_tensors), steps)


@_primitive
def propagate_to_inputs(fusion: Fusion) -> None:
    """Schedule all that the outputs read like them, with a copy for each way in which it is read.

    This passes through slices, pads and cats. A tensor that is read in several ways is then gone.
    """
    manual.propagate(fusion)


@_primitive
def output(fusion: Fusion, index: int) -> TensorView:
    """A tensor that is stored, which may be a copy of the one that was added as an output."""
    return fusion.outputs[index]


@_primitive
def operand(fusion: Fusion, tensor: TensorView, index: int) -> TensorView:
    """An operand of `tensor`, which may be a cast or broadcast that an operation added."""
    expr = _checked(tensor, TensorView).definition
    found = expr.operands[index] if expr and index < len(expr.operands) else None
    if not isinstance(found, TensorView):
        raise ScheduleError(
            f"at these sizes {tensor} has no tensor as operand {index}: declare the sizes, or "
            "schedule in a subclass's `schedule` method, which sees them"
        )
    return found


LOOK_UPS = (output, operand)  # these change nothing
REWRITES = (propagate_to_inputs, eager_inline, hoist_invariants, change_type)  # may drop tensors
