"""How large a definition may be. Each limit is far above real use, and is checked as it grows."""

from __future__ import annotations

from collections.abc import Sequence, Sized

from fuser.errors import DefinitionError
from fuser.ir.domain import IterDomain

MAX_RANK = 32
MAX_TENSORS = 100_000  # inputs and intermediates included
MAX_ARGUMENTS = 10_000  # inputs, and as many outputs
MAX_ELEMENTS = 2**60  # so that an offset in bytes fits 64 bits


def check_tensor(number: int, axes: Sequence[IterDomain]) -> None:
    if number >= MAX_TENSORS:
        raise DefinitionError(
            f"a fusion has at most {MAX_TENSORS:,} tensors, intermediates included: divide it into "
            "several, or call one of them in a loop"
        )
    if len(axes) > MAX_RANK:
        raise DefinitionError(
            f"T{number} would have {len(axes)} axes, but a tensor has at most {MAX_RANK}: merge "
            "some, or squeeze out those of size 1"
        )
    elements = 1
    for axis in axes:
        elements *= size.arg if (size := axis.size).is_const else 1
    if elements > MAX_ELEMENTS:
        raise DefinitionError(
            f"T{number} would have shape {[x.size for x in axes]}, but a tensor has at most 2^60 "
            "elements, stored or not: make only the part that is needed"
        )


def check_room(what: str, arguments: Sized) -> None:
    """Whether one more can join these inputs or outputs."""
    if len(arguments) >= MAX_ARGUMENTS:
        raise DefinitionError(
            f"a fusion has at most {MAX_ARGUMENTS:,} {what}: stack them, or divide it into several"
        )
