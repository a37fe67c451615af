"""From a Region to a Fusion, and the programs that serve its calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fuser import ops, pipeline
from fuser.cache import MAX_DEFINITIONS, MAX_PROGRAMS
from fuser.errors import BadIndexError, FuserError, InternalError
from fuser.frontend.binding import LARGEST_SIZE, WIDEST_ACCESS, number_type
from fuser.frontend.declarations import order_by_stride
from fuser.frontend.translation import Typed, as_dtype, stored
from fuser.ir import Copy, Fusion, Layout, TensorView
from fuser.locks import Lock
from fuser.ops.extents import equal, settle
from fuser.ops.views import copy
from fuser.pytorch import aten, nodes, sizes
from fuser.pytorch.nodes import value
from fuser.pytorch.region import Region
from fuser.runtime import Program, resolve_device
from fuser.runtime.direct import write_direct_caller
from fuser.runtime.script import Script
from fuser.symbolic import ONE, ZERO, DataType, Node, const, var

Call = Callable[..., Sequence[Any] | None]  # None for arguments that its program does not serve


class RegionError(FuserError):
    """Fuser failed on a region. `repro` is a script that compiles and runs that region alone."""

    def __init__(self, cause: str, repro: str) -> None:
        super().__init__(cause, repro)
        self.repro = repro

    def __str__(self) -> str:
        return f"{self.args[0]}\n\nThis script runs the failing region alone:\n\n{self.repro}"


@dataclass(frozen=True)
class Settings:
    """The `options` of `torch.compile`."""

    algebra: bool = True
    device: Any = None  # None follows the tensors


class _Programs:
    """Those of one region, latest first. The tuple is replaced whole, so calls need no lock."""

    def __init__(self) -> None:
        self.entries: tuple[tuple[Call, Program], ...] = ()
        self.compiling = Lock()


@functools.lru_cache(MAX_DEFINITIONS)
def _programs_for(key: Hashable, settings: Settings) -> _Programs:
    return _Programs()


class Runner:
    """Runs a region, and compiles it whenever no program of an equal region serves the call."""

    def __init__(self, region: Region, settings: Settings) -> None:
        self.region, self._settings = region, settings
        self._shared = _programs_for(region.key, settings)

    @property
    def programs(self) -> list[Program]:
        return [program for _, program in self._shared.entries]

    def run(self, *arguments: Any) -> Sequence[Any]:
        try:
            for call, _ in self._shared.entries:
                if (results := call(*arguments)) is not None:
                    return results
            return self._compile_and_run(arguments)
        except BadIndexError:
            raise
        except Exception as error:
            options = {k: v for k, v in vars(self._settings).items() if v != getattr(Settings, k)}
            repro = self.region.repro_script(arguments, options)
            raise RegionError(f"{type(error).__name__}: {error}", repro) from error

    def _compile_and_run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        shared, region, settings = self._shared, self.region, self._settings
        with shared.compiling:
            for call, _ in shared.entries:  # another thread may have compiled meanwhile
                if (results := call(*arguments)) is not None:
                    return results
            follows = settings.device is None or region.device.type != "cpu"
            device = resolve_device(region.device if follows else settings.device)
            fusion = bind(region, arguments)
            anchor = torch.empty(0, dtype=torch.float32, device=region.device)
            if device.target.simt:  # results are of an input's kind, and there may be no other
                ops.input(fusion, [0], DataType.Float)
            program = pipeline.compile_fusion(fusion, device, pipeline.Options(settings.algebra))
            if device.target.simt:
                call = _checked_caller(program, anchor)
            else:
                call = write_direct_caller(program.plan)
            shared.entries = ((call, program), *shared.entries[: MAX_PROGRAMS - 1])
        if (results := call(*arguments)) is None:
            raise InternalError("a program refused the arguments that it was compiled for")
        return results


def _checked_caller(program: Program, anchor: Any) -> Call:
    """Give each tensor the layout that the program expects of it, and call that as anyone would."""
    script, inputs = Script(try_call=program.try_call, anchor=anchor), program.plan.inputs[:-1]
    names = [f"in{at}" for at in range(len(inputs))]
    script.variables.update((x, name) for x, name in zip(inputs, names) if isinstance(x, Node))
    for guard in program.plan.guards:  # a size may be a constant only while they hold
        script.line(f"if not {script.value(guard)}: return None")
    for x, name in zip(inputs, names):
        if not isinstance(x, Node):
            layout = f"{script.values(x.shape)}, {script.values(x.strides)}"
            script.line(f"{name} = {name}.detach().as_strided({layout})")
    script.line(f"return try_call([{', '.join([*names, 'anchor'])}])")
    return script.compile("call", names)


def bind(region: Region, arguments: Sequence[Any]) -> Fusion:
    """The fusion of a region, whose symbols have these arguments as their examples."""
    fusion, count = Fusion(), len(region.inputs)
    scalars, atoms = [], {}
    for (expr, name), number in zip(region.atoms.items(), arguments[count:]):
        scalar = _scalar(name, number)
        fusion.sizes.examples[scalar] = const(number, scalar.dtype)
        is_small = expr in region.extents and number in (0, 1)
        atoms[expr] = fusion.sizes.specialize(scalar) if is_small else scalar
        scalars.append(scalar)

    def number_of(x: Any) -> Any:
        return sizes.as_node(sizes.expression(x), atoms)

    values: dict[fx.Node, Any] = {
        node: _input(fusion, value(node), number_of, tensor.data_ptr())
        for node, tensor in zip(region.inputs, arguments)
    }
    fusion.inputs += scalars

    def operand(node: fx.Node) -> Any:
        if node in values:
            return values[node]
        if not isinstance(value(node), nodes.SYMBOLIC):
            return value(node)
        number = number_of(value(node))
        return number.arg if number.is_const else number

    for node in region.body:
        args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
        if nodes.is_item(node):
            values[node] = args[0][args[1]]
        elif node in region.updates:
            new = copy(fusion, "clone", stored(fusion, args[1]))
            ops.output(fusion, new, alias_input=args[0].tv)
        else:
            values[node] = aten.translate(fusion, node, args, kwargs)
    for node in region.outputs:
        _output(fusion, node, values[node], number_of)
    return fusion


def _scalar(name: str, number: Any) -> Node:
    dtype = number_type(number)
    assert dtype
    if dtype is not DataType.Int:
        return var(name, dtype)
    return var(name, low=2, high=LARGEST_SIZE) if 2 <= number <= LARGEST_SIZE else var(name)


def _input(fusion: Fusion, fake: Any, number_of: Callable[[Any], Node], address: int) -> Typed:
    shape = [settle(fusion, "an input", number_of(size)) for size in fake.shape]
    strides = [ZERO if size is ONE else number_of(x) for size, x in zip(shape, fake.stride())]
    order = order_by_stride([*map(fusion.sizes.estimate, strides)])
    expanded = [at for at, x in enumerate(strides) if x is ZERO and shape[at] not in (ZERO, ONE)]
    layout = Layout(tuple(order), tuple(strides), math.gcd(address, WIDEST_ACCESS))
    dtype = as_dtype(fake.dtype)
    return Typed(ops.input(fusion, shape, dtype, layout, expanded=expanded), dtype)


def _output(fusion: Fusion, node: fx.Node, result: Typed, number_of: Callable[[Any], Node]) -> None:
    """Store `result` in memory of its own, laid out as PyTorch would have it."""
    fake = value(node)
    shape = [*map(number_of, fake.shape)]
    agree = len(shape) == result.tv.ndim and all(
        equal(fusion, *pair) for pair in zip(shape, result.tv.shape)
    )
    if not agree or result.dtype is not as_dtype(fake.dtype):
        raise InternalError(
            f"{node.target} was translated to {result.dtype.name}{list(result.tv.shape)}, where "
            f"PyTorch has {fake.dtype}{list(fake.shape)}"
        )
    tv: TensorView = stored(fusion, result)
    if tv.layout or isinstance(tv.definition, Copy):  # or else it might be returned as a view
        tv = copy(fusion, "clone", tv)
    tv = ops.output(fusion, tv)
    strides = [*map(number_of, fake.stride())]
    steps = [0 if size is ONE else fusion.sizes.estimate(x) for size, x in zip(tv.shape, strides)]
    dense = Layout.dense(tv.shape, order_by_stride(steps))
    exact = (
        given if size is ONE or ZERO in tv.shape else step
        for size, given, step in zip(tv.shape, strides, dense.strides)
    )
    assert tv.layout
    tv.layout = Layout(dense.order, tuple(exact), tv.layout.alignment)
