"""IterDomains, and the four transforms that link them.

An IterDomain (ID) is one axis of iteration. Equality is identity: only an ID graph decides
whether two IDs are equivalent. An ID has at most one defining transform.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from fuser.errors import ScheduleError
from fuser.symbolic import ONE, ZERO, Node, const, simplify, where

_serials = itertools.count()


class IterType(Enum):
    iteration = "i"
    reduction = "r"  # looped over, not stored, and invisible to consumers
    broadcast = "b"  # extent 1 and index 0: never stored or guarded


class ParallelType(Enum):
    """How a loop runs. As in nvFuser's frontend, `block_*` are the threads of a block."""

    serial = "serial"
    unroll = "unroll"
    vectorize = "vectorize"
    mma = "mma"  # the part of a sum that a warp's tensor core adds; see `lower.gpu.products.mma`
    grid_x = "blockIdx.x"
    grid_y = "blockIdx.y"
    grid_z = "blockIdx.z"
    block_x = "threadIdx.x"
    block_y = "threadIdx.y"
    block_z = "threadIdx.z"
    unswitch = "serial"  # lowering takes guards out of every loop that it can

    __hash__ = object.__hash__  # Enum's own is written in Python


GRID = (ParallelType.grid_x, ParallelType.grid_y, ParallelType.grid_z)
BLOCK = (ParallelType.block_x, ParallelType.block_y, ParallelType.block_z)
TILE = (ParallelType.unroll, ParallelType.vectorize, ParallelType.mma)  # lowering expands these
IN_TURN = (ParallelType.serial, ParallelType.unroll)  # the loops that can add into an array
_BROADCAST, _REDUCTION, _SERIAL = IterType.broadcast, IterType.reduction, ParallelType.serial


class IterDomain:
    """An axis. `extent` is a simplified Index expression; `serial` orders all IDs."""

    __slots__ = (
        "_stands_for", "definition", "expanded", "extent", "is_broadcast", "is_reduction", "kind",
        "parallel", "serial",
    )  # fmt: skip

    def __init__(
        self,
        extent: Node,
        kind: IterType = IterType.iteration,
        expanded: Node | None = None,
        stands_for: IterDomain | None = None,
    ) -> None:
        self.kind = kind
        self.is_broadcast, self.is_reduction = kind is _BROADCAST, kind is _REDUCTION
        self.extent = ONE if self.is_broadcast else extent
        self.expanded = expanded  # the visible size of an expanded broadcast
        self.parallel = _SERIAL
        self.serial = next(_serials)
        self.definition: Transform | None = None
        self._stands_for = stands_for

    @property
    def stands_for(self) -> IterDomain | None:
        """The ID that this is a `stand_in` of. The graphs map the two."""
        return self._stands_for

    @staticmethod
    def broadcast(expanded: Node | None = None) -> IterDomain:
        return IterDomain(ONE, IterType.broadcast, expanded)

    @property
    def size(self) -> Node:
        """The size that a user sees."""
        return self.extent if self.expanded is None else self.expanded

    def clone(self) -> IterDomain:
        """A serial ID of the same extent and kind, with no definition."""
        return IterDomain(self.extent, self.kind, self.expanded)

    def stand_in(self, concrete: bool) -> IterDomain:
        """This axis, for a tensor that lacks it: a clone, or else a broadcast placeholder.

        That tensor's value does not depend on its index.
        """
        kind = IterType.iteration if concrete and not self.is_broadcast else _BROADCAST
        return IterDomain(self.extent, kind, stands_for=self)

    def __repr__(self) -> str:
        size = self.extent if self.expanded is None else f"1 ex {self.expanded}"
        parallel = "" if self.parallel is ParallelType.serial else f"@{self.parallel.name}"
        return f"{self.kind.value}{self.serial}{{{size}}}{parallel}"


class Transform:
    """A relation between the indices of some IDs and those of others.

    Transforms are *alike* when their keys are equal. Constructing one links existing IDs;
    `split`, `merge`, `resize`, `window` and `replay` create the outputs too.
    """

    __slots__ = ("inputs", "key", "outputs")

    def __init__(
        self, inputs: Sequence[IterDomain], outputs: Sequence[IterDomain], *parameters: Hashable
    ) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.key: tuple[Hashable, ...] = (type(self), *parameters)
        for output in outputs:
            if output.definition is not None:
                raise ScheduleError(
                    f"{output} is already defined by {output.definition}, and an IterDomain has "
                    "one definition: transform it forward instead"
                )
        for output in outputs:
            output.definition = self

    def replace_parameters(self, equal: Callable[[Node], Node]) -> None:
        """Replace the factor or the amounts by `equal` of them, which must have the same values."""
        self.key = tuple(equal(x) if isinstance(x, Node) else x for x in self.key)
        for name in type(self).__slots__:
            if isinstance(value := getattr(self, name), Node):
                setattr(self, name, equal(value))

    def replay(self, inputs: Sequence[IterDomain]) -> Transform:
        """An alike transform of `inputs`, with new outputs."""
        raise NotImplementedError

    def link(self, inputs: Sequence[IterDomain], outputs: Sequence[IterDomain]) -> Transform:
        """An alike transform that defines the existing `outputs`."""
        raise NotImplementedError

    def forward(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        """The indices of the outputs from those of the inputs, not simplified."""
        raise NotImplementedError

    def backward(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        """The indices of the inputs from those of the outputs, not simplified."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self.label}: {list(self.inputs)} -> {list(self.outputs)}"


class Split(Transform):
    """Visit an axis in tiles: input = outer * extent(inner) + inner.

    `factor` is the extent of the inner output, or of the outer one in an outer split. The last
    tile overhangs unless the split is divisible.
    """

    __slots__ = ("divisible", "factor", "inner_split")

    def __init__(
        self,
        inputs: Sequence[IterDomain],
        outputs: Sequence[IterDomain],
        factor: Node,
        inner_split: bool,
        divisible: bool,
    ) -> None:
        super().__init__(inputs, outputs, factor, inner_split)
        self.factor, self.inner_split, self.divisible = factor, inner_split, divisible

    def replay(self, inputs: Sequence[IterDomain]) -> Split:
        (new,), (old,) = inputs, self.inputs
        if new.extent is old.extent and not (new.is_broadcast or old.is_broadcast):
            # This keeps a promise that the split divides, which the extents may not prove.
            return self.link(inputs, [IterDomain(x.extent, new.kind) for x in self.outputs])
        return split(new, self.factor, self.inner_split)

    def link(self, inputs: Sequence[IterDomain], outputs: Sequence[IterDomain]) -> Split:
        return Split(inputs, outputs, self.factor, self.inner_split, self.divisible)

    def forward(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        return indices[0] // self.outputs[1].extent, indices[0] % self.outputs[1].extent

    def backward(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        return (indices[0] * self.outputs[1].extent + indices[1],)

    @property
    def label(self) -> str:
        return f"{'split' if self.inner_split else 'outer split'}({self.factor})"


class Merge(Transform):
    """Visit two axes as one: output = outer * extent(inner) + inner."""

    __slots__ = ()

    def replay(self, inputs: Sequence[IterDomain]) -> Merge:
        return merge(*inputs)

    def link(self, inputs: Sequence[IterDomain], outputs: Sequence[IterDomain]) -> Merge:
        return Merge(inputs, outputs)

    def forward(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        return (indices[0] * self.inputs[1].extent + indices[1],)

    def backward(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        return indices[0] // self.inputs[1].extent, indices[0] % self.inputs[1].extent

    @property
    def label(self) -> str:
        return "merge"


class Resize(Transform):
    """Pad an axis by positive amounts, or trim it by negative ones: output = input + left."""

    __slots__ = ("left", "right")

    def __init__(
        self, inputs: Sequence[IterDomain], outputs: Sequence[IterDomain], left: Node, right: Node
    ) -> None:
        super().__init__(inputs, outputs, left, right)
        self.left, self.right = left, right

    def replay(self, inputs: Sequence[IterDomain]) -> Resize:
        extent = simplify(inputs[0].extent + self.left + self.right)
        return self.link(inputs, [IterDomain(extent, inputs[0].kind)])

    def link(self, inputs: Sequence[IterDomain], outputs: Sequence[IterDomain]) -> Resize:
        return Resize(inputs, outputs, self.left, self.right)

    def forward(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        return (indices[0] + self.left,)

    def backward(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        return (indices[0] - self.left,)

    @property
    def label(self) -> str:
        return f"resize({self.left}, {self.right})"


class Slide(NamedTuple):
    """Where the taps of a window lie, at `out * stride + tap * dilation - left`.

    A gradient sends each result back to the places that it came from, so its windows slide over an
    axis that is spread out: there an element fills the first `width` of every `spacing` places.
    """

    stride: int = 1
    dilation: int = 1
    left: int = 0
    spacing: int = 1
    width: int = 1


class Window(Transform):
    """Visit an axis as `count` windows of `size` taps each: the outputs are (out, tap).

    Windows may overlap, skip elements and overhang the axis, so indices pass only backward. The
    input's is out of range in the padding, and in the gaps of an axis that is spread out.
    """

    __slots__ = ("count", "size", "slide")

    def __init__(
        self,
        inputs: Sequence[IterDomain],
        outputs: Sequence[IterDomain],
        count: Node,
        size: Node,
        slide: Slide,
    ) -> None:
        super().__init__(inputs, outputs, count, size, slide)
        self.count, self.size, self.slide = count, size, slide

    def replay(self, inputs: Sequence[IterDomain]) -> Window:
        return window(inputs[0], self.count, self.size, self.slide)

    def link(self, inputs: Sequence[IterDomain], outputs: Sequence[IterDomain]) -> Window:
        return Window(inputs, outputs, self.count, self.size, self.slide)

    def forward(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        raise ScheduleError(
            f"an element lies in any number of the windows of {self}: loop over those, and not "
            "over the axis that they slide along"
        )

    def backward(self, indices: Sequence[Node]) -> tuple[Node, ...]:
        stride, dilation, left, spacing, width = self.slide
        place = indices[0] * stride + indices[1] * dilation - left
        index = place // spacing if spacing > 1 else place
        return (where(place % spacing < width, index, -1) if width < spacing else index,)

    @property
    def label(self) -> str:
        usual = Slide._field_defaults
        given = (f", {name}={x}" for name, x in self.slide._asdict().items() if x != usual[name])
        return f"window({self.size}{''.join(given)})"


def _extent(value: Node | int) -> Node:
    return simplify(value) if isinstance(value, Node) else const(value)


def split(
    axis: IterDomain, factor: Node | int, inner_split: bool = True, rest: Node | None = None
) -> Split:
    """Split `axis`. Passing `rest`, the other output's extent, promises that it divides."""
    factor = _extent(factor)
    if factor.is_const and factor.arg < 1:
        raise ScheduleError(f"cannot split {axis} by {factor}: use a positive factor")
    divisible = rest is not None or axis.is_broadcast or simplify(axis.extent % factor) is ZERO
    if rest is None:
        rest = simplify((axis.extent if divisible else axis.extent + factor - 1) // factor)
    extents = (rest, factor) if inner_split else (factor, rest)
    outputs = [IterDomain(extent, axis.kind) for extent in extents]
    return Split([axis], outputs, factor, inner_split, divisible)


def merge(outer: IterDomain, inner: IterDomain) -> Merge:
    if outer.kind is not inner.kind and not (outer.is_broadcast or inner.is_broadcast):
        raise ScheduleError(
            f"cannot merge {outer} with {inner}: a loop either reduces or iterates, so keep "
            "them apart"
        )
    kind = inner.kind if outer.is_broadcast else outer.kind
    return Merge([outer, inner], [IterDomain(simplify(outer.extent * inner.extent), kind)])


def merged(axes: Iterable[IterDomain]) -> IterDomain:
    """One ID for all of `axes`, of which the first is the outermost."""
    return functools.reduce(lambda outer, inner: merge(outer, inner).outputs[0], axes)


def resize(axis: IterDomain, left: Node | int, right: Node | int) -> IterDomain:
    """The resized axis, which is `axis` itself if nothing changes."""
    left, right = _extent(left), _extent(right)
    if left is ZERO and right is ZERO:
        return axis
    output = IterDomain(simplify(axis.extent + left + right), axis.kind)
    Resize([axis], [output], left, right)
    return output


def window(axis: IterDomain, count: Node, size: Node, slide: Slide) -> Window:
    return Window([axis], [IterDomain(x, axis.kind) for x in (count, size)], count, size, slide)


def history(ids: Sequence[IterDomain], sources: Sequence[IterDomain] = ()) -> list[Transform]:
    """The transforms that lead to `ids`, producers first, going no further back than `sources`."""
    found: dict[Transform, None] = {}
    stack = [x.definition for x in reversed(ids) if x.definition and x not in sources]
    while stack:
        for x in stack[-1].inputs:
            if x.definition and x.definition not in found and x not in sources:
                stack.append(x.definition)
                break
        else:
            found[stack.pop()] = None
    return list(found)


def lineage(ids: Sequence[IterDomain], sources: Sequence[IterDomain] = ()) -> list[IterDomain]:
    """`ids`, and then all that their `history` makes them from."""
    return [*ids, *(x for step in history(ids, sources) for x in step.inputs)]
