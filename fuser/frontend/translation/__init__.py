"""PyTorch's operations in terms of `fuser.ops`, under PyTorch's names, signatures and rules.

Each function takes the Fusion first. Tensors are `Typed`, and scalars are nodes or numbers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from fuser.frontend.translation import arithmetic, indexing, movement, reductions
from fuser.frontend.translation.aliasing import VIEWS, fresh
from fuser.frontend.translation.typed import Typed, as_dtype, example, stored

__all__ = ["FUNCTIONS", "Typed", "as_dtype", "example", "stored"]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: function if name in VIEWS else partial(fresh, function)
    for module in (arithmetic, indexing, movement, reductions)
    for name, function in module.FUNCTIONS.items()
}
