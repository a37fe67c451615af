"""rfactor: a reduction in two stages, which is how every reduction becomes parallel.

    total[i] = sum(x[i, r])   with r split into (a, b), and rfactor of a, becomes

    partial[i, b] = sum(x[i, a * B + b] over a)
    total[i] = sum(partial[i, b] over b)

In the first stage b iterates, so it can be lanes, threads or blocks.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from fuser.errors import ScheduleError
from fuser.ir import IterDomain, IterType, Reduce, TensorView, check_not_inlined, define, history


def rfactor(tv: TensorView, axes: Collection[int], name: str | None = None) -> TensorView:
    """Insert and return a producer that reduces the loops at `axes`; `tv` reduces the rest."""
    if not isinstance(tv.definition, Reduce):
        raise ScheduleError(
            f"cannot rfactor {tv}, which is not a reduction: it has no reduction loops"
        )
    first = {tv.loop[axis] for axis in axes if -len(tv.loop) <= axis < len(tv.loop)}
    rest = [x for x in tv.loop if x.is_reduction and x not in first]
    if len(first) != len(axes) or not all(x.is_reduction for x in first) or not (first and rest):
        raise ScheduleError(
            f"cannot rfactor loops {list(axes)} of {tv}: name some of its reduction loops, each "
            "once, and leave at least one"
        )
    check_not_inlined("rfactor", tv)
    return factor(tv, first, name or f"{tv.name}_rf")[0]


def in_stages(tv: TensorView, groups: Iterable[Collection[IterDomain]]) -> list[TensorView]:
    """Give each group of reduction loops in turn a producer of its own, and `tv` the last."""
    stages: list[TensorView] = []
    for group in groups:
        reducing = [at for at, x in enumerate(tv.loop) if x.is_reduction]
        first = [at for at in reducing if tv.loop[at] in group]
        if first and first != reducing:
            stages.append(rfactor(tv, first, f"{tv.name}_rf{len(stages)}"))
    return stages


def factor(
    tv: TensorView, first: Collection[IterDomain], name: str
) -> tuple[TensorView, dict[IterDomain, IterDomain]]:
    """The new producer, which reduces the loops `first`, and its twin of each ID of `tv`."""
    assert tv.definition
    rest = [x for x in tv.loop if x.is_reduction and x not in first]
    twins = twin_ids(tv, [x for x in tv.ids if x.is_reduction and x not in first])
    kept, reduced = tv.axes, [x for x in tv.loop if x.is_reduction]
    root, logical = [twins[x] for x in tv.root], [twins[x] for x in (*kept, *reduced)]
    partial = TensorView(name, tv.dtype, root, logical)
    partial.loop = [twins[x] for x in tv.loop]
    define(replace(tv.definition, output=partial))

    # What led to the logical IDs now belongs to the partial result.
    for transform in tv.root_to_logical + history(reduced, tv.logical):
        for x in transform.outputs:
            x.definition = None
    tv.root = tv.logical = (*kept, *rest)
    tv.loop = [x for x in tv.loop if x not in first]
    tv.definition.operands = (partial,)
    return partial, twins


def twin_ids(
    tv: TensorView, iterating: Collection[IterDomain] = ()
) -> dict[IterDomain, IterDomain]:
    """A new ID for each of `tv`, linked as those are. The twins of `iterating` do not reduce."""
    twins = {x: _twin(x, x in iterating) for x in tv.ids}
    for transform in tv.transforms:
        transform.link([twins[x] for x in transform.inputs], [twins[x] for x in transform.outputs])
    return twins


def _twin(x: IterDomain, iterates: bool) -> IterDomain:
    twin = IterDomain(
        x.extent, IterType.iteration if iterates else x.kind, x.expanded, x.stands_for
    )
    twin.parallel = x.parallel
    return twin
