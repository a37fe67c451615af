"""Python's operators, as the names of the operations that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

Method: TypeAlias = Callable[..., Any]


def _method(name: str) -> Method:
    return lambda self, *others: self._operate(name, self, *others)


def _methods(name: str) -> tuple[Method, Method]:
    """An operator, and its reflection."""
    return _method(name), lambda self, other: self._operate(name, other, self)


class Operators:
    """Sends every operator to `_operate`. `/` is named "div", and `%` is named "mod"."""

    __array_ufunc__: ClassVar[None] = None  # so that a NumPy scalar on the left defers to us

    def _operate(self, name: str, *operands: Any) -> Any:
        raise NotImplementedError

    __add__, __radd__ = _methods("add")
    __sub__, __rsub__ = _methods("sub")
    __mul__, __rmul__ = _methods("mul")
    __truediv__, __rtruediv__ = _methods("div")
    __floordiv__, __rfloordiv__ = _methods("floor_divide")
    __mod__, __rmod__ = _methods("mod")
    __pow__, __rpow__ = _methods("pow")
    __and__, __rand__ = _methods("bitwise_and")
    __or__, __ror__ = _methods("bitwise_or")
    __xor__, __rxor__ = _methods("bitwise_xor")
    __lshift__, __rlshift__ = _methods("bitwise_left_shift")
    __rshift__, __rrshift__ = _methods("bitwise_right_shift")
    __eq__ = _method("eq")
    __ne__ = _method("ne")
    __lt__ = _method("lt")
    __le__ = _method("le")
    __gt__ = _method("gt")
    __ge__ = _method("ge")
    __neg__ = _method("neg")
    __abs__ = _method("abs")
    __invert__ = _method("bitwise_not")
    __hash__ = object.__hash__
