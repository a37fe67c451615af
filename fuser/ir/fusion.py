"""Fusion: a graph of tensor expressions between inputs and outputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING

from fuser.drawing import drawable, for_notebook, to_dot
from fuser.ir.domain import IterDomain
from fuser.ir.export import tensors_to_networkx
from fuser.ir.exprs import Copy, Pointwise, Put
from fuser.ir.limits import check_tensor
from fuser.ir.sizes import Sizes
from fuser.ir.tensor import TensorExpr, TensorView, Value
from fuser.symbolic import DataType, Node, Op

if TYPE_CHECKING:
    import networkx as nx


@dataclass(frozen=True)
class Update:
    """What a tensor stands for: `old`, with `values` in the place of its view `region`."""

    old: TensorView
    region: TensorView
    values: TensorView
    put: Put | None = None  # of the values into the region, if they go through an index


class Fusion:
    """The graph is whatever the outputs depend on; dead tensors are simply not reached."""

    def __init__(self, sizes: Sizes | None = None) -> None:
        self.inputs: list[Value] = []  # tensors, and VAR nodes for scalars
        self.seeds: list[Node] = []  # hidden scalar inputs, which each call draws at random
        self.outputs: list[TensorView] = []  # what is stored
        self.aliases: dict[TensorView, TensorView] = {}  # outputs, with the input each overwrites
        self.checks: list[TensorView] = []  # those that may fail, even if no output needs them
        self.updates: dict[TensorView, Update] = {}
        self.flips: dict[tuple[TensorView, int], TensorView] = {}  # by axis: what each reverses
        self.waits: dict[TensorView, list[TensorView]] = {}  # for outputs of earlier kernels
        self.sizes = sizes or Sizes()
        self._results: list[TensorView] = []
        self._numbers = itertools.count()
        self._is_derived = sizes is not None  # by the compiler, to which the limits do not apply

    @property
    def results(self) -> list[TensorView]:
        """The outputs that a call returns, in order. One that overwrites an input need not be.

        A fusion with no aliases and no `add_result`, such as a part of another, returns them all.
        """
        return self._results if self._results or self.aliases else self.outputs

    def add_result(self, output: TensorView) -> None:
        self._results.append(output)

    def tensor(
        self,
        dtype: DataType,
        root: Sequence[IterDomain],
        logical: Sequence[IterDomain] | None = None,
    ) -> TensorView:
        """A new tensor that owns the given IDs, with no definition yet."""
        number = next(self._numbers)
        if not self._is_derived:
            check_tensor(number, root if logical is None else logical)
        return TensorView(f"T{number}", dtype, root, logical)

    @property
    def tvs(self) -> list[TensorView]:
        """The input tensors, then the others with producers first."""
        inputs = [x for x in self.inputs if isinstance(x, TensorView)]
        return list(dict.fromkeys(inputs + ancestors(self.outputs)))

    @property
    def exprs(self) -> list[TensorExpr]:
        return [tv.definition for tv in ancestors(self.outputs) if tv.definition]

    def in_order(self) -> list[TensorView]:
        """`tvs`, each also after those that it waits for."""
        if not self.waits:
            return self.tvs
        graph = {tv: [*producers(tv), *self.waits.get(tv, ())] for tv in self.tvs}
        return list(TopologicalSorter(graph).static_order())

    def consumers(self) -> dict[TensorView, list[TensorView]]:
        """Each tensor of `tvs`, in that order, with the tensors computed from it."""
        found: dict[TensorView, list[TensorView]] = {tv: [] for tv in self.tvs}
        for tv in found:
            for producer in producers(tv):
                found[producer].append(tv)
        return found

    def with_sizes(self, sizes: Sizes) -> Fusion:
        """The same tensors, for another compile, in which new ones are numbered as in the first."""
        twin, number = object.__new__(Fusion), next(self._numbers)
        self._numbers = itertools.count(number)
        vars(twin).update(vars(self), sizes=sizes, _numbers=itertools.count(number))
        return twin

    def computing(self, outputs: Sequence[TensorView]) -> Fusion:
        """An unscheduled copy that stores only `outputs`. Tensors keep their names."""
        copy = Fusion(self.sizes)
        copy._numbers = self._numbers
        inputs = [x for x in self.inputs if isinstance(x, TensorView)]
        twins: dict[TensorView, TensorView] = {}
        for tv in ancestors([*inputs, *outputs]):
            twins[tv] = clone_tensor(tv, tv.name, twins)
        for tv in (*inputs, *outputs):
            twins[tv].layout = tv.layout
        copy.inputs = [twins[x] if isinstance(x, TensorView) else x for x in self.inputs]
        copy.outputs = [twins[tv] for tv in outputs]
        return copy

    def __repr__(self) -> str:
        inputs = [f"input {x}" for x in self.inputs]
        into = {tv: f" into {target.name}" for tv, target in self.aliases.items()}
        outputs = [f"output {tv.name}{into.get(tv, '')}" for tv in self.outputs]
        return "\n".join([*inputs, *map(repr, self.exprs), *outputs])

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        return for_notebook(repr(self), lambda: [drawable(fusion_to_networkx(self))])


def fusion_to_networkx(fusion: Fusion) -> nx.MultiDiGraph[str]:
    return tensors_to_networkx(fusion.tvs, fusion.outputs)


def fusion_to_dot(fusion: Fusion) -> str:
    return to_dot(fusion_to_networkx(fusion))


def define(expr: TensorExpr) -> TensorView:
    """Make `expr` the definition of its output, and return that."""
    expr.output.definition = expr
    return expr.output


def producers(tv: TensorView) -> list[TensorView]:
    return tv.definition.producers if tv.definition else []


def ancestors(tvs: Iterable[TensorView], boundary: Container[TensorView] = ()) -> list[TensorView]:
    """`tvs` and all that they depend on, producers first.

    A producer in `boundary` is listed, but not entered.
    """
    found: dict[TensorView, None] = {}
    stack = [(tv, False) for tv in tvs][::-1]
    while stack:
        tv, expanded = stack.pop()
        if expanded:
            found[tv] = None
        elif tv not in found:
            stack.append((tv, True))
            for x in reversed(tv.definition.operands) if tv.definition else ():
                if isinstance(x, TensorView) and x not in found:
                    stack.append((x, x in boundary))
    return list(found)


def descendants(starts: Iterable[TensorView], tvs: Iterable[TensorView]) -> list[TensorView]:
    """Of `tvs`, whose producers come first, the `starts` and all that is computed from them."""
    reached, found = set(starts), []
    for tv in tvs:
        if tv in reached or not reached.isdisjoint(producers(tv)):
            reached.add(tv)
            found.append(tv)
    return found


def typical_count(tv: TensorView, sizes: Sizes) -> int:
    """The distinct elements of `tv`, for choices that only affect speed."""
    return math.prod(sizes.typical(x.extent) for x in tv.axes)


def tensor_like(tv: TensorView, name: str, dtype: DataType | None = None) -> TensorView:
    """A new tensor with the axes that consumers of `tv` see, and no definition."""
    return TensorView(name, dtype or tv.dtype, [x.clone() for x in tv.axes])


def copy_of(tv: TensorView, name: str) -> TensorView:
    return define(Copy("set", tensor_like(tv, name), (tv,)))


def cast_of(tv: TensorView, name: str, dtype: DataType) -> TensorView:
    return define(Pointwise("cast", tensor_like(tv, name, dtype), (tv,), Op.CAST))


def clone_tensor(tv: TensorView, name: str, twins: Mapping[TensorView, Value] = {}) -> TensorView:
    """An unscheduled twin of `tv`. It reads the `twins` of the operands that have one."""
    ids = {x: x.clone() for x in tv.root}
    for transform in tv.root_to_logical:
        for x in transform.inputs:
            if x not in ids:  # rfactor may put a schedule's extra IDs ahead of logical
                ids[x] = IterDomain(x.extent, x.kind, x.expanded, x.stands_for)
        ids.update((x, x.clone()) for x in transform.outputs)
        transform.link([ids[x] for x in transform.inputs], [ids[x] for x in transform.outputs])
    twin = TensorView(name, tv.dtype, [ids[x] for x in tv.root], [ids[x] for x in tv.logical])
    if tv.definition:
        twin.definition = expr = tv.definition.making(twin)
        expr.operands = tuple(
            [x if isinstance(x, Node) else twins.get(x, x) for x in expr.operands]
        )
    return twin


def replace_operand(consumer: TensorView, old: TensorView, new: TensorView) -> None:
    assert consumer.definition
    operands = consumer.definition.operands
    consumer.definition.operands = tuple([new if x is old else x for x in operands])
