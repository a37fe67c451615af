"""One call of a PyTorch function, for `jit`, by way of the ATen ops that it is made of.

The call is traced on fake tensors with the backend's decompositions, and each node goes through
the backend's table. So `jit` takes whatever the backend would fuse whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate

from fuser.frontend.jit.pytorch.expansions import Expansion, Made, Refused
from fuser.frontend.translation import FUNCTIONS, Typed, as_dtype, as_operand, example, layouts
from fuser.ir import Fault, Fusion
from fuser.ops.checks import require
from fuser.pytorch import aten, nodes
from fuser.pytorch.aten.composites import IMPROBABLE
from fuser.pytorch.passes.rehearsal import DOUBTFUL
from fuser.pytorch.passes.stand_ins import rehearse
from fuser.runtime import private
from fuser.runtime.libraries.arrays import torch_dtype
from fuser.symbolic import Node

# Types and shapes alone decide what these answer.
_QUESTIONS = (
    "element_size", "is_complex", "is_floating_point", "is_same_size", "is_signed", "ndimension",
    "nelement", "numel", "result_type",
)  # fmt: skip


def expand(fusion: Fusion, function: Callable[..., Any], call: Any, place: str) -> Expansion:
    """`call` is the arguments and the keywords. Their sizes and numbers are specialised."""
    operands = [*{id(x): x for x in nodes.leaves(call) if isinstance(x, Typed)}.values()]

    def given(tensors: Sequence[torch.Tensor]) -> Any:
        def real(x: Any) -> Any:
            if isinstance(x, Typed):
                return tensors[[*map(id, operands)].index(id(x))]
            return example(fusion, x) if isinstance(x, Node) else x

        return map_aggregate(call, real)

    def run(*tensors: torch.Tensor) -> Any:
        args, keywords = given(tensors)
        return function(*args, **keywords)

    for x in nodes.leaves(call):
        if isinstance(x, torch.Tensor):
            as_operand(x)  # which refuses a tensor that is no argument
    with private.torch_faking():
        fakes = [_fake(fusion, x, place) for x in operands]
        before = [(x.shape, x.stride()) for x in fakes]
        is_doubtful = function.__name__.partition(".")[0].strip("_") in DOUBTFUL
        eager = rehearse(function, *given(fakes)) if is_doubtful else None
        try:
            if isinstance(eager, Exception):
                raise eager
            expected = run(*fakes)
            if function.__name__ in _QUESTIONS:
                return Expansion([], None, [], expected)
            graph = _traced(lambda *xs: _flat(run(*xs)), fakes)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise Refused(f"PyTorch says: {error}") from error
    if before != [(x.shape, x.stride()) for x in fakes]:
        raise Refused("it changes a shape or strides in place")
    if not all(nodes.is_strided(x) and not x.requires_grad for x in _flat(expected)):
        raise Refused("it gives something other than plain tensors")
    if any(x.device.type != torch.device(place).type for x in _flat(expected)):
        raise Refused("it moves a tensor to another device")
    results, writes = _translated(fusion, graph, operands)
    made: dict[int, Made] = {}
    for result, fake in zip(results, _flat(expected), strict=True):
        bases = (
            (x, y) for x, y in zip(operands, fakes) if y.untyped_storage() is fake.untyped_storage()
        )
        base, its_fake = next(bases, (None, None))
        if base is None:
            own = sorted(range(fake.ndim), key=lambda at: -fake.stride(at))
            if eager and (dtype := as_dtype(eager.dtype)) is not result.dtype:
                result = FUNCTIONS["to"](fusion, result, dtype)
            result = layouts.fresh(fusion, result, (eager and eager.order) or own)
        made[id(fake)] = Made(base if its_fake is fake and base else result, base)
    kind = type(expected) if isinstance(expected, tuple | list) else None
    return Expansion([made.get(id(x)) for x in (expected if kind else [expected])], kind, writes)


def _flat(result: Any) -> list[Any]:
    return [x for x in (result if isinstance(result, tuple | list) else [result]) if x is not None]


def _traced(function: Callable[..., Any], fakes: Sequence[torch.Tensor]) -> fx.Graph:
    """Writes are removed from the graph, since some appear only as an op breaks down."""
    table = aten.decompositions()
    module = make_fx(function, table, "fake")(*fakes)
    if any(map(nodes.written, module.graph.nodes)):
        module = make_fx(torch.func.functionalize(module), table, "fake")(*fakes)
    graph: fx.Graph = module.graph
    return graph


def _fake(fusion: Fusion, tensor: Typed, place: str) -> torch.Tensor:
    shape = [int(example(fusion, x)) for x in tensor.tv.shape]
    dtype = torch_dtype(tensor.dtype)
    if tensor.layout is None:
        return torch.empty(shape, dtype=dtype, device=place)
    strides = [fusion.sizes.estimate(x) for x in tensor.layout.strides]
    # A layout has no stride for a batch of one, which PyTorch reads to tell the memory format.
    if shape[:1] == [1]:
        strides[0] = max([1, *(size * step for size, step in zip(shape[1:], strides[1:]))])
    return torch.empty_strided(shape, strides, dtype=dtype, device=place)


def _translated(
    fusion: Fusion, graph: fx.Graph, operands: Sequence[Typed]
) -> tuple[list[Typed], list[tuple[Typed, Typed]]]:
    """The graph's results, and each operand that it overwrites with its new value."""
    inputs = dict(zip(graph.find_nodes(op="placeholder"), operands))
    values: dict[fx.Node, Any] = dict(inputs)
    tests: list[Typed] = []
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        args, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "get_attr":  # a list of numbers, of which the function has made a tensor
            constant = getattr(graph.owning_module, node.target)
            values[node] = FUNCTIONS["tensor"](fusion, constant.tolist(), constant.dtype)
        elif node.target is nodes.aten._assert_async.msg and args[1] == IMPROBABLE:
            tests.append(args[0])
        elif node.target is nodes.aten.copy_.default and node.args[0] in inputs:
            values[node] = values[node.args[0]] = FUNCTIONS["copy"](fusion, *args[:2])
        elif reason := aten.why_unsupported(node):
            raise Refused(f"it needs {nodes.name_of(node)}, which is not fused: {reason}")
        else:
            values[node] = aten.translate(fusion, node, args, keywords)
    writes = [(old, values[node]) for node, old in inputs.items() if values[node] is not old]
    results = [values[x] for x in nodes.leaves(graph.output_node().args[0])]
    for test in tests:
        results = [x.moved(require(fusion, x.tv, test.tv, Fault.PROBABILITY)) for x in results]
    return results, writes
