"""What PyTorch refuses of a function's arguments, as tables.

A parameter's annotation says what kind of value it takes, and the tables below which types and
ranks. A rule that relates sizes or values is in the function itself. Where PyTorch only lacks a
kernel for a type, there is no rule.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fuser.errors import DefinitionError
from fuser.frontend.translation.typed import Typed, as_operand
from fuser.ir import Fusion
from fuser.ir.limits import MAX_RANK
from fuser.ops.pointwise.complexes import no_complex_form
from fuser.symbolic import TENSOR_TYPES, ZERO, DataType, Node


def _is_integer(value: Any) -> bool:
    if isinstance(value, Node):
        return value.dtype.is_integer
    return hasattr(value, "__index__") and not isinstance(value, bool | Typed)


def _is_number(value: Any) -> bool:
    return isinstance(value, Node | int | float | complex | np.generic)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Typed)


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Sequence) and all(map(test, value))


_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "None": ("None", lambda value: value is None),
    "Scalar": ("a number", _is_number),
    "Sequence[Size]": ("a list of integers", _list_of(_is_integer)),
    "Sequence[Typed]": ("a list of tensors", _list_of(_is_tensor)),
    "Size": ("an integer", _is_integer),
    "Typed": ("a tensor", _is_tensor),
    "str": ("a string", lambda value: isinstance(value, str)),
    "bool": ("a bool", lambda value: isinstance(value, bool | np.bool_)),
}
_ALIASES = {"Dims": "Size | Sequence[Size] | None", "Operand": "Typed | Scalar"}


class _Takes(NamedTuple):
    """The `parameters` of the `functions`, when they are tensors, must pass `test`."""

    functions: str
    parameters: str
    wanted: str
    test: Callable[[Typed], bool]


def _types(wanted: str, *dtypes: DataType) -> tuple[str, Callable[[Typed], bool]]:
    return f"{wanted}: cast it", lambda x: x.dtype in dtypes


def _ranks(wanted: str, *ranks: int) -> tuple[str, Callable[[Typed], bool]]:
    return f"{wanted}: reshape it", lambda x: x.tv.ndim in ranks


def _is_index(x: Typed) -> bool:
    return x.dtype in (DataType.Int, DataType.Int32) or ZERO in x.tv.shape


_FLOATS = _types("of floats", *(x for x in TENSOR_TYPES if x.is_float))
_NO_BOOLS = _types("of numbers, not Bools", *(x for x in TENSOR_TYPES if x is not DataType.Bool))
_ZERO_DIM = _ranks("zero-dim", 0)
_INDICES = "of int64 or int32: cast it", _is_index

_RULES = (
    _Takes("argmax argmin hardtanh relu relu6 topk", "input", *_NO_BOOLS),
    _Takes("l1_loss sub subtract", "input other target", *_NO_BOOLS),
    _Takes("binary_cross_entropy_with_logits kl_div multinomial", "input target", *_FLOATS),
    _Takes("linalg_norm linalg_vector_norm norm", "input x", *_FLOATS),
    _Takes("gather index_add index_select scatter take_along_dim", "index indices", *_INDICES),
    _Takes("index_reduce scatter_add scatter_reduce", "index", *_INDICES),
    _Takes("embedding", "input", *_INDICES),
    _Takes("index_copy index_fill", "index", *_types("of int64", DataType.Int)),
    _Takes("one_hot", "input", *_types("of int64", DataType.Int)),
    _Takes("add elu index_add leaky_relu sub subtract", "alpha negative_slope", *_ZERO_DIM),
    _Takes("addcdiv addcmul fill index_fill masked_fill", "value", *_ZERO_DIM),
    _Takes("linspace nan_to_num", "end nan neginf posinf start", *_ZERO_DIM),
    _Takes("dot outer", "input other vec2", *_ranks("a vector", 1)),
    _Takes("addmv mv", "vec", *_ranks("a vector", 1)),
    _Takes("addmv", "input", *_ranks("a vector or zero-dim", 0, 1)),
    _Takes("_int_mm", "input", *_types("of int8 or uint8", DataType.Int8, DataType.UInt8)),
    _Takes("_int_mm", "mat2", *_types("of int8", DataType.Int8)),
    _Takes("embedding", "weight", *_ranks("a matrix", 2)),
    _Takes("_int_mm mm mv", "input mat2", *_ranks("a matrix", 2)),
    _Takes("addmm addmv", "mat mat1 mat2", *_ranks("a matrix", 2)),
    _Takes("addbmm baddbmm", "batch1 batch2", *_ranks("a batch of matrices", 3)),
    _Takes("bmm", "input mat2", *_ranks("a batch of matrices", 3)),
    _Takes("multinomial", "input", *_ranks("a vector or a matrix", 1, 2)),
    _Takes(
        "scaled_dot_product_attention",
        "key query value",
        *_ranks("of at least 2 axes", *range(2, MAX_RANK + 1)),
    ),
)

# The parameters that are not promoted, and so must have one type.
_ONE_TYPE = {
    **dict.fromkeys(("index_add", "index_copy", "index_reduce"), ("input", "source")),
    "index_put": ("input", "values"),
    "lerp": ("input", "end"),
    "scaled_dot_product_attention": ("query", "key", "value"),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), ("input", "src")),
}

# The tensor's methods whose `other` must be a tensor. As `fuser.maximum(x, 0)` they take numbers.
OF_TWO_TENSORS = frozenset({
    "atan2", "gcd", "logical_and", "logical_or", "logical_xor", "maximum", "minimum", "nextafter",
})  # fmt: skip


# The functions that take complex tensors, numbers and types.
_TAKERS = (
    "abs absolute add addcdiv addcmul angle conj conj_physical cos cosh div divide eq exp imag "
    "isfinite isinf isnan isreal lerp log log10 log2 logical_and logical_not logical_or "
    "logical_xor masked_fill mean mul multiply ne neg negative pow real reciprocal resolve_conj "
    "rsqrt sgn sigmoid sin sinh sqrt square sub subtract sum tan tanh to true_divide view_as_real "
    "where as_tensor broadcast_to cat chunk clone concat concatenate contiguous copy cpu detach "
    "embedding empty empty_like expand expand_as fill flatten flip full full_like gather getitem "
    "index_select movedim narrow new_empty new_full new_ones new_tensor new_zeros ones ones_like "
    "pad permute repeat reshape reshape_as roll select setitem split squeeze stack swapaxes t "
    "take_along_dim tensor transpose tril triu unbind unflatten unsqueeze view view_as zero zeros "
    "zeros_like count_nonzero outer tile"
)
OF_COMPLEX = frozenset(_TAKERS.split())


def is_complex(value: Any) -> bool:
    """Whether an argument is, names or lists something complex."""
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    kind = value.dtype if isinstance(value, Typed | Node) else value
    if isinstance(kind, DataType) or type(kind).__module__ == "torch":
        return getattr(kind, "is_complex", False) is True
    if isinstance(kind, type | np.dtype):
        return np.dtype(kind).kind == "c"
    return isinstance(value, complex | np.complexfloating)


class _Parameter(NamedTuple):
    kinds: list[str]  # none, if it takes anything
    rules: list[_Takes]


@cache
def _parameters(name: str, function: Callable[..., Any]) -> tuple[list[str], dict[str, _Parameter]]:
    """The names of the positional parameters after the Fusion, and what each parameter takes."""
    _, *declared = inspect.signature(function).parameters.values()
    rules = [rule for rule in _RULES if name in rule.functions.split()]
    found = {}
    for x in declared:
        parts = str(x.annotation).split(" | ")
        kinds = [kind for part in parts for kind in _ALIASES.get(part, part).split(" | ")]
        own = [rule for rule in rules if x.name in rule.parameters.split()]
        found[x.name] = _Parameter(kinds if _KINDS.keys() >= set(kinds) else [], own)
    return [x.name for x in declared if x.kind is x.POSITIONAL_OR_KEYWORD], found


def checked(
    name: str, function: Callable[..., Any], fusion: Fusion, /, *args: Any, **keywords: Any
) -> Any:
    """Call `function`, if PyTorch's function `name` would take these arguments."""
    if name not in OF_COMPLEX and is_complex((*args, *keywords.values())):
        raise no_complex_form(name)
    positional, parameters = _parameters(name, function)
    given = dict(zip(positional, args), **keywords)
    for keyword, value in given.items():
        if keyword in parameters:
            _check(name, keyword, parameters[keyword], value)
    if name in _ONE_TYPE:
        check_one_type(name, {x: given.get(x) for x in _ONE_TYPE[name]})
    return function(fusion, *args, **keywords)


def _check(name: str, keyword: str, parameter: _Parameter, value: Any) -> None:
    if parameter.kinds and not any(_KINDS[kind][1](value) for kind in parameter.kinds):
        for entry in value if isinstance(value, list | tuple) else [value]:
            if _is_tensor(entry) and "Size" in "".join(parameter.kinds):
                operator.index(entry)  # which says why it is no integer
            if hasattr(entry, "shape"):
                as_operand(entry)  # which says more of an array that is no argument
        wanted = " or ".join(_KINDS[kind][0] for kind in parameter.kinds)
        found = "a tensor" if isinstance(value, Typed) else repr(value)
        raise TypeError(f"{keyword} must be {wanted}, not {found}")
    for rule in parameter.rules if isinstance(value, Typed) else ():
        if not rule.test(value):
            raise DefinitionError(
                f"{name}: {keyword} is {value.dtype.name}{list(value.tv.shape)}, but must be "
                f"{rule.wanted}"
            )


def check_method(name: str, arguments: Sequence[Any]) -> None:
    if name.removesuffix("_") in OF_TWO_TENSORS and any(map(_is_number, arguments)):
        raise TypeError(f"a tensor's {name} takes a tensor, not a number: use fuser.{name}")


def check_one_type(name: str, arguments: Mapping[str, Any]) -> None:
    types = {key: x.dtype.name for key, x in arguments.items() if isinstance(x, Typed)}
    if len(set(types.values())) > 1:
        found = ", ".join(f"{key} is {dtype}" for key, dtype in types.items())
        raise DefinitionError(f"{name}: {found}, but they must have one type; cast one of them")
