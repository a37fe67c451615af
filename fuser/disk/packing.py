"""Plans and parameters as bytes. This is no stored format: only the code that packed them reads."""

from __future__ import annotations

import io
import pickle
import zlib
from enum import Enum
from typing import Any

from fuser.lower.kernel import postorder
from fuser.symbolic import Node, node


def pack(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return zlib.compress(file.getvalue(), 1)


def unpack(data: bytes) -> Any:
    """Unpickling runs code, as a kernel does, so `data` must be the user's own."""
    return pickle.loads(zlib.decompress(data))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._listed: set[Node] = set()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Node:
            fields = value.op, value.dtype, value.operands, value.arg, value.lanes
            if value in self._listed:
                return node, fields
            # What lies below goes first, operands ahead of their users, to keep recursion shallow.
            found = postorder([value], lambda x: [y for y in x.operands if y not in self._listed])
            self._listed.update(found)
            return _node_after, (found[:-1], *fields)
        if isinstance(value, Enum):  # whose values may hold functions
            return getattr, (type(value), value.name)
        return NotImplemented


def _node_after(below: list[Node], *fields: Any) -> Node:
    return node(*fields)
