"""A digest of everything that can be reached from some objects.

No list says which fields matter. Every attribute of every object counts, with its exact type and
bits, and so does which references lead to one object. A new field of the IR, the Target or the
Options is thus in the key from the start. A value that cannot be read whole is refused.

Only two things are left out: what a node computes from its own structure, and of an IterDomain's
serial number, which depends on what the process did before, all but the order.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import marshal
from collections.abc import Callable, Iterable
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fuser.ir import IterDomain
from fuser.symbolic import Node

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_MARSHAL_VERSION = 2  # it writes a float's bits, and unlike later ones nothing about identity

# What each kind holds that is not in its attributes.
_CONTENTS: dict[type, Callable[[Any], Any]] = {
    list: lambda x: x,
    dict: lambda x: x.items(),
    itertools.count: lambda x: [repr(x)],
    type: lambda x: [_own_name(x)],
    Node: attrgetter("op", "dtype", "lanes", "operands", "arg"),
}


class _Reader(NamedTuple):
    name: str
    contents: Callable[[Any], Any]
    is_value: bool = False  # whose identity does not count


def fingerprint(*parts: object) -> str:
    """The same in any process for parts that are alike. TypeError for a value of unknown kind."""
    met: list[tuple[Any, _Reader]] = []  # as first seen; this also keeps their ids in use
    numbers: dict[int, tuple[int]] = {}

    def spelled(values: Iterable[Any]) -> list[Any]:
        """Values are written out, and an object is its number, in a tuple."""
        return [x if type(x) in _ATOMS else numbers.get(id(x)) or new(x) for x in values]

    def new(value: Any) -> Any:
        kind: Any = type(value)
        if kind is tuple:
            return spelled(value) if value else ()
        reader = _reader(kind)
        if reader.is_value:
            return reader.name, spelled(reader.contents(value))
        numbers[id(value)] = number = (len(met),)
        met.append((value, reader))
        return number

    lines: list[Any] = [spelled(parts)]
    for value, reader in met:  # which grows meanwhile, so that a deep graph takes no recursion
        lines += reader.name, spelled(reader.contents(value))
    serials = [x.serial for x, _ in met if isinstance(x, IterDomain)]
    lines.append(sorted(range(len(serials)), key=serials.__getitem__))
    return hashlib.sha256(marshal.dumps(lines, _MARSHAL_VERSION)).hexdigest()


@functools.cache
def _reader(kind: type) -> _Reader:
    if kind in _CONTENTS:
        return _Reader(kind.__name__, _CONTENTS[kind])
    if issubclass(kind, np.number | np.bool_):
        return _Reader(f"numpy.{kind.__name__}", lambda x: [x.tobytes()], is_value=True)
    name = _own_name(kind)
    if issubclass(kind, Enum):
        return _Reader(name, lambda x: [x.name])
    for base in kind.__mro__[:-1]:
        if base.__module__ not in ("abc", "typing"):
            _own_name(base)  # another base may hold what no attribute shows
    slots = [x for base in kind.__mro__ for x in vars(base).get("__slots__", ())]
    slots = [x for x in slots if not (issubclass(kind, IterDomain) and x == "serial")]

    def attributes(value: Any) -> list[Any]:
        found = [getattr(value, x) for x in slots]
        if own := getattr(value, "__dict__", None):
            found += (" ".join(own), *own.values())
        return found

    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return _Reader(name, attributes, is_frozen)


def _own_name(kind: type) -> str:
    """The name of a class stands for its code only if that is in fuser's digest."""
    if not kind.__module__.startswith("fuser."):
        raise TypeError(f"a {kind.__qualname__} cannot be part of a key")
    return f"{kind.__module__}.{kind.__qualname__}"
