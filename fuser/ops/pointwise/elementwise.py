"""Pointwise operations: promote and broadcast the operands, then spell out a formula in tensors.

Every `Pointwise` made here has operands of its output's rank and of exactly the types that its
op takes. Reduced floats compute in Float, and Bool arithmetic in Int32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from fuser import symbolic
from fuser.errors import DefinitionError
from fuser.ir import Copy, Fusion, Pointwise, TensorView, Value, define
from fuser.ops.extents import common_root, tensor_operand
from fuser.ops.moving import views
from fuser.ops.pointwise import complexes
from fuser.ops.pointwise.complex_formulas import FORMULAS, Pair
from fuser.ops.pointwise.formulas import ROWS, TypeRule
from fuser.ops.pointwise.promotion import (
    Operand,
    as_scalar,
    as_value,
    cast_scalar,
    element_type,
    priority,
    promote,
)
from fuser.symbolic import DIVISIONS, ZERO, DataType, Node, Op, apply, const, simplify, var, walk

ROUNDING = "rounding"  # the name of a cast that may be skipped where nothing can tell
SPARE_ROUNDING = "spare rounding"  # one that nothing can tell, which stays unless it is in the way


def pointwise(name: str, fusion: Fusion, *operands: Operand) -> Value:
    """The operation in row `name` of the table."""
    row = ROWS[name]
    if len(operands) != row.arity:
        raise TypeError(f"{name} takes {row.arity} operands, but {len(operands)} were given")
    values = [as_value(x) for x in operands]
    if any(x.dtype.is_complex for x in values):
        return _of_complex(name, fusion, values)
    if row.on_sizes and (sizes := _as_sizes(values)):
        result = row.formula(*sizes)
        # Kernels trust an Index divisor to be positive. Others divide as Int, which cannot trap.
        if result.op not in DIVISIONS or fusion.sizes.decide(sizes[1] > 0) is not False:
            return simplify(result)
    working, dtype = _types(name, row.rule, promote((x.dtype, priority(x)) for x in values))
    return cast(fusion, spell_out(fusion, name, row.formula, values, working), dtype)


def _of_complex(name: str, fusion: Fusion, values: Sequence[Value]) -> Value:
    """The complex form of a row, spelled out on the operands' parts."""
    if name not in FORMULAS:
        raise complexes.no_complex_form(name)
    dtype = promote((x.dtype, priority(x)) for x in values).part
    parts = {x: _parts(fusion, x, dtype) for x in dict.fromkeys(values)}
    nodes, built = _stand_ins(fusion, [part for x in values for part in parts[x]])
    tensors = list(built.values())
    result = FORMULAS[name](*map(Pair, nodes[::2], nodes[1::2]))
    if isinstance(result, Node):
        return _spelled(fusion, name, result, built)
    re, im = (build(fusion, name, x, built) for x in (result.re, result.im))
    re, im = (simplify(x) if isinstance(x, Node) else x for x in (re, im))
    return complexes.join(fusion, name, re, im, *tensors)


def _parts(fusion: Fusion, value: Value, dtype: DataType) -> tuple[Value, Value]:
    if not value.dtype.is_complex:
        return cast(fusion, value, dtype), const(0, dtype)
    re, im = complexes.real(fusion, value), complexes.imag(fusion, value)
    return cast(fusion, re, dtype), cast(fusion, im, dtype)


def complex(fusion: Fusion, real: Operand, imag: Operand) -> Value:
    values = [as_value(real), as_value(imag)]
    dtype = complexes.complex_type("complex", promote((x.dtype, priority(x)) for x in values))
    re, im = (cast(fusion, x, dtype.part) for x in values)
    return complexes.join(fusion, "complex", re, im)


def cast(fusion: Fusion, arg: Operand, dtype: DataType) -> Value:
    value, stored = as_value(arg), element_type(dtype)
    if isinstance(value, Node):
        return value if value.dtype is dtype else cast_scalar(value, stored)
    if value.dtype is stored:
        return value
    if stored.is_complex:
        return complexes.join(fusion, "cast", *_parts(fusion, value, stored.part))
    if not value.dtype.is_complex:
        return emit(fusion, "cast", Op.CAST, stored, [value])
    if stored is DataType.Bool:
        return pointwise("ne", fusion, value, 0)
    part = tensor_operand("cast", complexes.real(fusion, value))
    return cast(fusion, views.copy(fusion, "clone", part), stored)  # a cast is never a view


def keep_rounding(tv: TensorView) -> None:
    """If `tv` is a rounding or a view of one, make that a cast like any other."""
    while isinstance(tv.definition, Copy) and tv.definition.producers:
        (tv,) = tv.definition.producers
    if tv.definition and tv.definition.name == ROUNDING:
        tv.definition.name = "cast"


def tensor_op(name: str, fusion: Fusion, *operands: Operand) -> TensorView:
    """`pointwise`, for operands among which is a tensor."""
    return tensor_operand(name, pointwise(name, fusion, *operands))


def tensor_cast(fusion: Fusion, arg: TensorView, dtype: DataType) -> TensorView:
    return tensor_operand("cast", cast(fusion, arg, dtype))


def widened(fusion: Fusion, arg: TensorView) -> TensorView:
    """`arg` in a type of at least 32 bits, as accumulators are."""
    if arg.dtype.bits >= 32:
        return arg
    return tensor_cast(fusion, arg, DataType.Float if arg.dtype.is_float else DataType.Int32)


def where(fusion: Fusion, condition: Operand, then: Operand, otherwise: Operand) -> Value:
    test, *branches = (as_value(x) for x in (condition, then, otherwise))
    if test.dtype is not DataType.Bool:
        raise DefinitionError(
            f"where: the condition is {test.dtype.name}, but must be Bool; compare it with zero"
        )
    dtype = promote((x.dtype, priority(x)) for x in branches)
    values = [test, *(cast(fusion, x, dtype) for x in branches)]
    if dtype.is_complex and all(isinstance(x, Node) for x in values):
        parts = zip(*(_parts(fusion, x, dtype.part) for x in values[1:]))
        return complex(fusion, *(where(fusion, test, *pair) for pair in parts))
    return spell_out(fusion, "where", symbolic.where, values)


def clamp(fusion: Fusion, arg: Operand, low: Operand | None, high: Operand | None) -> Value:
    """`arg` limited to scalar bounds, in its own type. None leaves a side open."""
    value = as_value(arg)
    dtype = element_type(value.dtype)
    for op, bound in ((Op.MAX, low), (Op.MIN, high)):
        if bound is not None:
            values = [value, as_scalar("clamp", bound)]
            value = spell_out(fusion, "clamp", partial(apply, op), values, _working(dtype))
    return cast(fusion, value, dtype)


def threshold(fusion: Fusion, arg: Operand, limit: Operand, value: Operand) -> Value:
    """`value` where `arg` is at most `limit`, and elsewhere `arg`, in its own type."""

    def formula(x: Node, limit: Node, value: Node) -> Node:
        return symbolic.where(x <= limit, value, x)

    values = [as_value(arg), as_scalar("threshold", limit), as_scalar("threshold", value)]
    dtype = element_type(values[0].dtype)
    return cast(fusion, spell_out(fusion, "threshold", formula, values, _working(dtype)), dtype)


def _as_sizes(values: Sequence[Value]) -> list[Node] | None:
    """`values` as Index nodes, if they are sizes, perhaps with integer constants."""
    scalars = [x for x in values if isinstance(x, Node)]
    others = [x for x in scalars if x.dtype is not DataType.Index]
    if len(others) == len(values) or len(scalars) < len(values):
        return None
    if not all(x.is_const and DataType.Int.holds(x.dtype) and x.dtype.is_integer for x in others):
        return None
    return [cast_scalar(x, DataType.Index) for x in scalars]


def _working(dtype: DataType) -> DataType:
    if dtype is DataType.Bool:
        return DataType.Int32
    return DataType.Float if dtype.is_reduced else dtype


def _types(name: str, rule: TypeRule, promoted: DataType) -> tuple[DataType, DataType]:
    """The type to compute in, and the type of the result."""
    real = DataType.Double if promoted is DataType.Double else DataType.Float
    match rule:
        case TypeRule.INTEGER | TypeRule.BITWISE if promoted.is_float:
            raise DefinitionError(
                f"{name} takes integers or Bools, not {promoted.name}: cast the operands first"
            )
        case TypeRule.BITWISE:
            return promoted, promoted
        case TypeRule.LOGICAL:
            return DataType.Bool, DataType.Bool
        case TypeRule.PREDICATE:
            return _working(promoted), DataType.Bool
        case TypeRule.REAL:
            return real, real
        case TypeRule.KEEP_REAL:
            return real, promoted if promoted.is_float else real
        case TypeRule.ARITHMETIC if promoted.is_float:
            return real, real
    return _working(promoted), promoted


def spell_out(
    fusion: Fusion,
    name: str,
    formula: Callable[..., Node],
    values: Sequence[Value],
    working: DataType | None = None,
) -> Value:
    """Apply `formula` to `values` cast to `working`: one tensor for each node that needs one."""
    if name != "where":
        complexes.refuse_complex(name, values)
    if working:
        converted = {x: cast(fusion, x, working) for x in dict.fromkeys(values)}
        values = [converted[x] for x in values]
    nodes, built = _stand_ins(fusion, values)
    return _spelled(fusion, name, formula(*nodes), built)


def _stand_ins(
    fusion: Fusion, values: Sequence[Value]
) -> tuple[list[Node], dict[Node, TensorView]]:
    """A node for each value, and the tensors that those stand for, all of one rank."""
    tensors = list(dict.fromkeys(x for x in values if isinstance(x, TensorView)))
    # No C identifier starts with a digit, so these cannot be mistaken for scalar inputs.
    stand_ins = {tv: var(str(number), tv.dtype) for number, tv in enumerate(tensors)}
    rank = max((tv.ndim for tv in tensors), default=0)
    built = {stand_ins[tv]: views.with_rank(fusion, tv, rank) for tv in tensors}
    return [x if isinstance(x, Node) else stand_ins[x] for x in values], built


def _spelled(fusion: Fusion, name: str, result: Node, built: dict[Node, TensorView]) -> Value:
    if not built:
        return simplify(result)
    if result.free.isdisjoint(built):
        shape = [x.size for x in common_root(fusion, name, list(built.values()))]
        return views.filled(fusion, name, shape, simplify(result))
    return build(fusion, name, result, built)


def build(fusion: Fusion, name: str, formula: Node, built: dict[Node, TensorView]) -> Value:
    """`formula`, in which the nodes of `built` stand for tensors. Those that it makes are added."""
    for node in walk([formula]):
        if node not in built and any(x in built for x in node.operands):
            operands = [built[x] if x in built else simplify(x) for x in node.operands]
            built[node] = emit(fusion, name, node.op, node.dtype, operands)
    return built.get(formula, formula)


def emit(
    fusion: Fusion,
    name: str,
    op: Op,
    dtype: DataType,
    operands: Sequence[Value],
    arg: tuple[float, float] | None = None,
) -> TensorView:
    """One `Pointwise`, of operands that have the rank and the types that it needs."""
    root = common_root(fusion, name, [x for x in operands if isinstance(x, TensorView)])
    shape = [x.size for x in root]
    if ZERO in shape:
        return views.empty(fusion, shape, dtype)
    return define(Pointwise(name, fusion.tensor(dtype, root), tuple(operands), op, arg))
