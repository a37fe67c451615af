"""Run a function of traced tensors eagerly, on real ones that hold only zeros or ones."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from fuser.pytorch import nodes


class Result(NamedTuple):
    dtype: torch.dtype
    order: list[int]  # of the axes, from the outermost in; none for a view or an empty tensor


Outcome = Result | Exception | None  # or no answer

_SMALL = 4  # the largest size with which a call is tried first
_MAX_OUTCOMES = 4096
_outcomes: dict[Hashable, Outcome] = {}


@dataclass(frozen=True)
class _StandIn:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage: int  # equal for those that share one
    dtype: Any
    device: Any

    @property
    def end(self) -> int:
        steps = (max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides))
        return self.offset + sum(steps) + 1

    def shrunk(self) -> _StandIn:
        """With the same order of the axes, and the same ones expanded."""
        steps = [stride for size, stride in zip(self.shape, self.strides) if size > 1 and stride]
        if len(set(steps)) < len(steps):  # then the sizes decide the order
            return self
        shape, strides, step = [min(x, _SMALL) for x in self.shape], list(self.strides), 1
        for at in reversed(_order(self.strides)):
            if strides[at]:
                strides[at], step = step, step * max(shape[at], 1)
        return replace(self, shape=tuple(shape), strides=tuple(strides))


def rehearse(function: Callable[..., Any], args: Any, kwargs: Any, shares: bool = False) -> Outcome:
    """What eager does. Only with `shares` do the stand-ins overlap as the operands do.

    An error may be due to this call's sizes, so the graph is then guarded to have just those.
    """
    given = nodes.leaves((args, kwargs))
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    if not tensors or not all(map(nodes.has_memory, tensors)):
        return None
    given += (y for x in tensors for y in (*x.shape, *x.stride(), x.storage_offset()))
    symbols = [x for x in given if isinstance(x, nodes.SYMBOLIC)]
    if any(x.node.hint is None for x in symbols):
        return None
    owners = [x.untyped_storage() if shares else x for x in tensors]

    def described(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x.node.hint if isinstance(x, nodes.SYMBOLIC) else x
        shape, strides = (tuple(nodes.estimates(y)) for y in (x.shape, x.stride()))
        storage = [*map(id, owners)].index(id(x.untyped_storage() if shares else x))
        offset = described(x.storage_offset()) if shares else 0
        return _StandIn(shape, strides, offset, storage, x.dtype, x.device)

    call, kind = map_aggregate((args, kwargs), described), tensors[0].device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    key = function, repr(call), autocast, torch.get_default_dtype()
    if key not in _outcomes:
        if len(_outcomes) >= _MAX_OUTCOMES:
            _outcomes.clear()
        with ThreadPoolExecutor(1) as elsewhere:  # a new thread is under none of PyTorch's modes
            _outcomes[key] = elsewhere.submit(_try, function, call, shares, kind, autocast).result()
    if isinstance(outcome := _outcomes[key], Exception):
        for x in symbols:
            bool(x == x.node.hint)
    return outcome


def _try(
    function: Callable[..., Any], call: Any, shares: bool, kind: str, autocast: Any
) -> Outcome:
    """An error counts only if it owes nothing to the stand-ins' sizes or values."""
    small = map_aggregate(call, lambda x: x.shrunk() if isinstance(x, _StandIn) else x)
    outcome: Outcome = None
    with torch.autocast(kind, autocast) if autocast else contextlib.nullcontext():
        for each in (call,) if shares else (small, call):
            for fill in (0, 1):
                outcome = _run(function, each, fill)
                if not isinstance(outcome, Exception):
                    return outcome
    return outcome


def _run(function: Callable[..., Any], call: Any, fill: int) -> Outcome:
    stand_ins = [x for x in nodes.leaves(call) if isinstance(x, _StandIn)]
    longest = {x.storage: x for x in sorted(stand_ins, key=lambda x: x.end)}
    if any(x.dtype is not longest[x.storage].dtype for x in stand_ins):
        return None

    def real(x: Any) -> Any:
        is_tensor = isinstance(x, _StandIn)
        return memory[x.storage].as_strided(x.shape, x.strides, x.offset) if is_tensor else x

    try:
        memory = {
            storage: torch.full([x.end], fill, dtype=x.dtype, device=x.device)
            for storage, x in longest.items()
        }
    except (AssertionError, RuntimeError):  # the device is missing, or full
        return None
    try:
        args, kwargs = map_aggregate(call, real)
        result = function(*args, **kwargs)
    except (MemoryError, torch.OutOfMemoryError):
        return None
    except Exception as error:
        return error.with_traceback(None)
    if not nodes.is_strided(result):
        return None
    is_fresh = all(result.untyped_storage() is not x.untyped_storage() for x in memory.values())
    return Result(result.dtype, _order(result.stride()) if is_fresh and result.numel() else [])


def _order(strides: Any) -> list[int]:
    return sorted(range(len(strides)), key=lambda at: -strides[at])
