"""PyTorch's operations in terms of `fuser.ops`, under PyTorch's names, signatures and rules.

Each function takes the Fusion first. Tensors are `Typed`, and scalars are nodes or numbers.
"""

from collections.abc import Callable
from typing import Any

from fuser.frontend.translation import arithmetic, indexing, movement, reductions
from fuser.frontend.translation.typed import Typed, as_dtype, example, stored

__all__ = ["FUNCTIONS", "Typed", "as_dtype", "example", "stored"]

FUNCTIONS: dict[str, Callable[..., Any]] = (
    arithmetic.FUNCTIONS | indexing.FUNCTIONS | movement.FUNCTIONS | reductions.FUNCTIONS
)
