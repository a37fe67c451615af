"""Loops of a contraction's own, within the block that it inherits from its readers.

The tensors on either side of a product want other loops than it does. So a product keeps only its
reader's loop over blocks. What is left of its axes is merged into four *sides*, the batch, m, n and
k, and tiled anew. Its results then wait in an array, which the epilogue reads as it likes.

An operand is cached in the same way: it keeps the product's outer loops, and tiles the rest.

    output    [blocks, m, n, lanes]
    product   [blocks, chunks of k, tiles, k, rows, lanes]       in an array, one for each block
    operand   [blocks, chunks of k, k, lanes]                    in an array, one for each chunk
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

from fuser import ir
from fuser.errors import ScheduleError
from fuser.ir import GRID, TILE, IterDomain, ParallelType, TensorView, history, lineage, merged
from fuser.scheduler.params import Block, Cache, ProductPlan, Tiling
from fuser.transforms.contractions import Role

Roles = dict[IterDomain, Role]


def keep_only_blocks(tv: TensorView) -> None:
    """Undo all but the loop over blocks. Readers that agree on that one can then share a copy."""
    blocks = _blocks(tv)
    tv.loop = [*blocks, *_left_over(tv, blocks)]


def tile_product(
    tv: TensorView, roles: Sequence[Role], plan: ProductPlan, block: Block
) -> list[Role | None]:
    """`roles` are those of its axes. Returns the role of each of the plan's loops that it has."""
    blocks = _blocks(tv)
    known = _carried(dict(zip(tv.logical, roles)), history(blocks, tv.logical))
    return _retile(tv, len(blocks), known, plan.tiling, block)


def tile_operand(tv: TensorView, loops: Sequence[Role | None], cache: Cache, block: Block) -> None:
    """`tv` has the loops of the product that reads it, for which `tile_product` gave `loops`."""
    outer = cache.position
    if not 0 <= outer <= len(loops):
        raise ScheduleError(
            f"{tv.name} cannot be cached at loop {outer} of its product, which has only "
            f"{len(loops)}: use a position from 0 to that"
        )
    position = len(_blocks(tv)) + sum(x is not None for x in loops[:outer])
    known: Roles = {}
    for x, role in zip(tv.loop[position:], (x for x in loops[outer:] if x is not None)):
        known |= dict.fromkeys(lineage([x], tv.logical), role)
    _retile(tv, position, known, cache.tiling, block)


def stages_of(tv: TensorView, first: Collection[ParallelType]) -> list[list[IterDomain]]:
    """A product's reduction loops, in the order in which they are added.

    Those inside its last serial iteration add up a tile in registers, and each outside adds into
    an array. The outermost is always such a one, and has the block's results.
    """
    reduced = [x for x in tv.loop if x.is_reduction]
    kept = (at for at, x in enumerate(tv.loop) if not x.is_reduction and x.parallel not in TILE)
    outside = [x for x in tv.loop[: max(kept, default=0)] if x.is_reduction] or reduced[:1]
    inside = [x for x in reduced if x not in outside]
    kinds = (first, [ParallelType.serial], TILE)
    return [[x for x in inside if x.parallel in kind] for kind in kinds] + [
        [x] for x in reversed(outside)
    ]


def _blocks(tv: TensorView) -> list[IterDomain]:
    return list(itertools.takewhile(lambda x: x.parallel in GRID, tv.loop))


def _left_over(tv: TensorView, kept: Sequence[IterDomain]) -> list[IterDomain]:
    """The IDs that cover `tv` together with `kept`, by the fewest transforms and in order."""
    ids = list(tv.logical)
    for step in history(kept, tv.logical):
        if places := [at for at, x in enumerate(ids) if x in step.inputs]:
            ids = [x for x in ids if x not in step.inputs]
            ids[places[0] : places[0]] = step.outputs
    left = [x for x in ids if x not in kept and not x.is_broadcast]
    for x in left:
        x.parallel = ParallelType.serial
    return left


def _carried(roles: Mapping[IterDomain, Role], steps: Sequence[ir.Transform]) -> Roles:
    """`roles`, and those of the IDs that `steps` make."""
    known = dict(roles)
    for step in steps:
        if found := [known[x] for x in step.inputs if x in known]:
            known |= dict.fromkeys(step.outputs, found[-1])
    return known


def _retile(
    tv: TensorView, position: int, roles: Roles, tiling: Tiling, block: Block
) -> list[Role | None]:
    """Returns the role of each of the tiling's loops, or None if `tv` has no such side."""
    kept = tv.loop[:position]
    left, sides = _left_over(tv, kept), {}
    for role in Role:
        own = [x for x in left if roles.get(x, Role.batch) is role] or [IterDomain.broadcast()]
        sides[merged(own)] = role
    loops = tiling.applied(list(sides), block)
    tv.loop = [*kept, *(x for x in loops if not x.is_broadcast)]
    known = _carried(sides, history(loops, list(sides)))
    return [None if x.is_broadcast else known[x] for x in loops]
