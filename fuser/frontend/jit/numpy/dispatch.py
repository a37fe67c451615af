"""Where a call of NumPy's goes when an operand is traced."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fuser.errors import DefinitionError
from fuser.frontend.jit.arrays import (
    ArrayContext,
    ArrayProxy,
    stored_in,
    writable,
)
from fuser.frontend.jit.numpy import numerics, shapes
from fuser.frontend.jit.numpy.application import operand
from fuser.frontend.jit.numpy.shapes import asarray
from fuser.frontend.jit.proxies import tensors_in
from fuser.frontend.translation.numpy import METHODS, indexing, reductions, rehearse, ufuncs

Function = Callable[..., Any]

_METHODS = (
    "all", "any", "argmax", "argmin", "argsort", "cumprod", "cumsum", "diagonal", "dot", "max",
    "mean", "min", "prod", "ravel", "repeat", "round", "squeeze", "sum", "swapaxes", "take",
    "trace",
)  # fmt: skip
_SYNONYMS = {"amax": "max", "amin": "min", "around": "round"}
# What these answer depends on types and ranks alone, so stand-ins give the same.
_STATIC = np.can_cast, np.iscomplexobj, np.isrealobj, np.ndim, np.result_type


def _as_method(name: str, a: Any, *args: Any, **keywords: Any) -> Any:
    array = a if isinstance(a, ArrayProxy) else asarray(a)
    return array.owner.apply_rule(name, METHODS[name], array, *args, **keywords)


COMPOSITES = shapes.COMPOSITES | numerics.COMPOSITES
# A method has been rehearsed already, and NumPy would object to stand-ins in the others.
_UNREHEARSED: dict[Function, Function] = {
    **{getattr(np, x): partial(_as_method, _SYNONYMS.get(x, x)) for x in (*_METHODS, *_SYNONYMS)},
    **shapes.UNREHEARSED,
    **numerics.UNREHEARSED,
}
FUNCTIONS = frozenset((*COMPOSITES, *_UNREHEARSED, *_STATIC))
UFUNC_METHODS = reductions.UFUNC_METHODS | indexing.UFUNC_METHODS
UFUNCS = frozenset((*ufuncs.FUNCTIONS, *numerics.UFUNCS, np.matmul))


def _refusal(name: str) -> DefinitionError:
    return DefinitionError(
        f"fuser.jit cannot trace {name}: call it outside the function, and pass the result in"
    )


def _check_operands(trace: ArrayContext, name: str, operands: Any) -> None:
    """NumPy would turn the arrays of other libraries into its own."""
    if trace.kind.is_foreign or not all(isinstance(x, ArrayProxy) for x in tensors_in(operands)):
        raise DefinitionError(
            f"{name} takes only arrays of NumPy's or CuPy's under fuser.jit: use a method, or a "
            "function of fuser's, such as fuser.exp"
        )


def call_ufunc(
    trace: ArrayContext, ufunc: np.ufunc, method: str, operands: Any, keywords: dict[str, Any]
) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    is_reflected = method == "__call__" and not keywords and type(operands[0]) is not ArrayProxy
    special = next((f"__{x}__" for x, y in ufuncs.OPERATORS.items() if y is ufunc), None)
    if trace.kind.is_foreign and is_reflected and special:  # as in `np.float32(2) * x`
        return trace.apply_rule(special, METHODS[special], *operands)
    _check_operands(trace, f"numpy.{name}", (*operands, *keywords.values()))
    if method == "outer":
        left, right = map(asarray, operands)
        return ufunc(left[(..., *[None] * right.ndim)], right, **keywords)
    out, *more = keywords.pop("out", (None,))
    if method == "__call__" and ufunc in ufuncs.FUNCTIONS:
        if out is None:
            return trace.apply_rule(name, ufuncs.FUNCTIONS[ufunc], *operands, **keywords)
        return trace.apply_rule(name, ufuncs.INTO[ufunc], writable(out), *operands, **keywords)
    if more or (keywords and ufunc is np.matmul):
        raise _refusal(f"numpy.{name} with these keywords")
    if method == "__call__" and ufunc in numerics.UFUNCS:
        result = _composite(trace, name, ufunc, numerics.UFUNCS[ufunc], operands, keywords)
    elif rule := UFUNC_METHODS.get((ufunc, method)):
        first = writable(operands[0]) if method == "at" else asarray(operands[0])
        result = trace.apply_rule(name, rule, first, *operands[1:], **keywords)
    else:
        raise _refusal(f"the ufunc {name}")
    return result if out is None else stored_in(out, name, result)


def call_function(
    trace: ArrayContext, function: Function, args: Any, keywords: dict[str, Any]
) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    if function in _STATIC:
        return _rehearsed(trace, function, args, keywords)
    _check_operands(trace, name, (*args, *keywords.values()))
    keywords = dict(keywords)
    out = keywords.pop("out", None)
    if function not in FUNCTIONS:
        raise _refusal(name)
    try:
        if function in _UNREHEARSED:
            result = _UNREHEARSED[function](*args, **keywords)
        else:
            result = _composite(trace, name, function, COMPOSITES[function], args, keywords)
    except DefinitionError as error:
        if function.__name__ not in str(error):  # it names one of a composite's parts
            error.add_note(f"That is a step of {name}.")
        raise
    return result if out is None else stored_in(out, name, result)


def _rehearsed(
    trace: ArrayContext, function: Function, args: Any, keywords: Any, at_full_size: bool = False
) -> Any:
    options = {keyword: operand(trace, x) for keyword, x in keywords.items()}
    return rehearse(trace.fusion, function, operand(trace, args), options, at_full_size)


def _composite(
    trace: ArrayContext, name: str, function: Function, ours: Function, args: Any, keywords: Any
) -> Any:
    """NumPy checks the arguments first, so that a composite need only check sizes."""
    model = _rehearsed(trace, function, args, keywords)
    try:
        inspect.signature(ours).bind(*args, **keywords)
    except TypeError as error:
        raise _refusal(f"{name} with these arguments ({error})") from None
    try:
        result = ours(*args, **keywords)
    except DefinitionError:
        _rehearsed(trace, function, args, keywords, at_full_size=True)  # for NumPy's own error
        raise
    if isinstance(result, ArrayProxy) and result.dtype != getattr(model, "dtype", None):
        raise _refusal(f"{name} with operands of these types")
    return result
