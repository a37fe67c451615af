"""The table of entry points. A handler takes the StandIn and then the C arguments, as integers."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

Int = int  # a C int or enum: the upper half of its register holds anything


class Needs(IntEnum):
    NOTHING = 0
    INIT = 1
    CONTEXT = 2  # current on this thread, and not broken by a fault


class Entry(NamedTuple):
    handler: Callable[..., None]
    masks: list[int]
    needs: Needs


ENTRIES: dict[str, Entry] = {}  # by symbol


class Refusal(Exception):
    """`status` is a CUresult's name, less "CUDA_ERROR_"."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def require(condition: object, status: str, reason: str) -> None:
    if not condition:
        raise Refusal(status, reason)


def entry(*symbols: str, needs: Needs = Needs.CONTEXT) -> Callable[[Any], Any]:
    def register(handler: Callable[..., None]) -> Callable[..., None]:
        _, *parameters = inspect.signature(handler).parameters.values()
        masks = [(1 << (32 if each.annotation == "Int" else 64)) - 1 for each in parameters]
        ENTRIES.update(dict.fromkeys(symbols, Entry(handler, masks, needs)))
        return handler

    return register


def put(address: int, value: Any, ctype: Any = ctypes.c_uint64) -> None:
    require(address, "INVALID_VALUE", "a result's pointer is null")
    ctype.from_address(address).value = value


def put_int(address: int, value: int) -> None:
    put(address, value, ctypes.c_int)


def word(address: int, index: int = 0) -> int:
    return ctypes.c_uint64.from_address(address + 8 * index).value
