"""PyTorch's sorts, whose cores a library computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuser import ops
from fuser.frontend.translation.moving.indexing import gather
from fuser.frontend.translation.moving.movement import integer
from fuser.frontend.translation.typed import (
    Selected,
    Typed,
)
from fuser.ir import Fusion
from fuser.ops.checks import trusting
from fuser.ops.extents import Size
from fuser.symbolic import DataType


def argsort(
    fusion: Fusion, input: Typed, dim: Size = -1, descending: bool = False, *, stable: bool = False
) -> Typed:
    return Typed(ops.argsort(fusion, input.tv, integer(fusion, dim), descending), DataType.Int)


def sort(
    fusion: Fusion, input: Typed, dim: Size = -1, descending: bool = False, *, stable: bool = False
) -> Selected:
    order = argsort(fusion, input, dim, descending)
    with trusting(fusion):
        return Selected(gather(fusion, input, dim, order), order)


def topk(
    fusion: Fusion, input: Typed, k: Size, dim: Size = -1, largest: bool = True, sorted: bool = True
) -> Selected:
    values, indices = ops.topk(fusion, input.tv, k, integer(fusion, dim), largest)
    return Selected(input.moved(values), Typed(indices, DataType.Int))


FUNCTIONS: dict[str, Callable[..., Any]] = {"argsort": argsort, "sort": sort, "topk": topk}
