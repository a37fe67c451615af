"""Applies a rule of `translation.numpy` to proxies, and makes a proxy of its result."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuser.errors import DefinitionError, FuserError
from fuser.frontend.jit.arrays import SHARED, ArrayContext, ArrayProxy, ScalarProxy, check_plain
from fuser.frontend.jit.proxies import Derivation, Storage, TensorProxy, call
from fuser.frontend.translation.numpy import (
    Array,
    Overwritten,
    Rule,
    Scalar,
    View,
    perform,
    rehearse,
)
from fuser.frontend.translation.numpy.complexes import rule_for
from fuser.frontend.translation.numpy.foreign import FOREIGN_RULES, is_universal
from fuser.frontend.translation.numpy.operands import Step
from fuser.frontend.translation.numpy.rules import copied

_NUMPY_KEYWORDS = {"axis", "keepdims"}  # which PyTorch's translation would take too


def operand(trace: ArrayContext, value: Any) -> Any:
    """`value` as NumPy's rules take it."""
    if isinstance(value, list | tuple):
        items = [operand(trace, x) for x in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, slice):
        return slice(*operand(trace, (value.start, value.stop, value.step)))
    if issubclass(type(value), np.ndarray):
        check_plain(value)
    found = trace.unwrap(value)
    if isinstance(value, ArrayProxy):
        return value.array
    if isinstance(value, TensorProxy):
        return Array.dense(found)
    if not isinstance(value, ScalarProxy):
        return found
    if value.strong is not None:
        return Scalar(found, value.strong, trace.fusion)
    return found.arg if found.is_const else found


def apply_rule(
    trace: ArrayContext, name: str, rule: Rule, given: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    fusion, kind, first = trace.fusion, trace.kind, given[0]
    args = operand(trace, given)
    keywords = {keyword: operand(trace, x) for keyword, x in options.items()}
    try:
        model = rehearse(fusion, rule.numpy, args, keywords)
    except TypeError as error:
        if name in SHARED and type(error) is TypeError and _NUMPY_KEYWORDS.isdisjoint(options):
            with contextlib.suppress(TypeError, ValueError, FuserError):
                return call(SHARED[name], *given, **options)
        raise
    if kind.is_foreign and not is_universal(fusion, name, args, keywords, model):
        raise DefinitionError(
            f"{name.strip('_')} would change types by NumPy's rules, but {kind.type.__name__} has "
            "its own: give operands and result one type with astype or dtype=, or use PyTorch's "
            "spelling, such as x.double() or fuser.mul(x, y)"
        )
    rule = FOREIGN_RULES.get(name, rule) if kind.is_foreign else rule
    rule = rule_for(name, rule, (model, *args, *keywords.values()))
    result = perform(fusion, rule, model, args, keywords)
    is_scalar = isinstance(model, np.generic) and kind.has_scalars
    match result:
        case Scalar():
            return ScalarProxy(trace, result.node, result.dtype)
        case Overwritten():
            if not args[0].is_scalar:
                first.assign(result.value)
            return first if model is not None else None
        case View(array) if is_scalar or args[0].is_scalar:
            result = copied(fusion, array, model)
        case View(array, is_same):
            return first if is_same else _view(first, array, array.steps[len(args[0].steps) :])
    return ArrayProxy(trace, replace(result, is_scalar=is_scalar), Storage())


def _view(source: ArrayProxy, array: Array, steps: Sequence[Step]) -> ArrayProxy:
    """The proxy of `array`, which `steps` lead to from `source`."""
    trace = source.owner

    def shown(part: Any) -> Any:
        if isinstance(part, slice):
            return slice(*shown((part.start, part.stop, part.step)))
        if isinstance(part, Array):
            return ArrayProxy(trace, part, Storage())
        return tuple(map(shown, part)) if type(part) is tuple else trace.wrap(part)

    above: Any = source if any(step.spelling[0] == "reshape" for step in steps) else None
    while above is not None:
        above.is_reshaped = True
        above = above.parent.source if above.parent else None
    view = ArrayProxy(trace, array, source.memory, source.base_proxy)
    view.parent = Derivation(
        source,
        _spelled,
        tuple(shown(step.spelling) for step in steps) or (("__getitem__", ...),),
        {},
        is_eager=not trace.kind.is_foreign,
        is_strided=all(step.is_strided for step in steps),
    )
    return view


def _spelled(array: Any, *spellings: tuple[Any, ...]) -> Any:
    for name, *args in spellings:
        array = name(array, *args) if callable(name) else getattr(array, name)(*args)
    return array
