"""The types of scalars and of tensor elements."""

from __future__ import annotations

from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np


class DataType(Enum):
    """An element type, under nvFuser's name: `Int` has 64 bits.

    Integers wrap around, except `Index`: the type of extents, offsets and loop variables is
    the mathematical integers, and lowering picks a width that holds its values.
    """

    Bool = ("bool", np.bool_)
    Int8 = ("int", np.int8)
    UInt8 = ("uint", np.uint8)
    Int16 = ("int", np.int16)
    Int32 = ("int", np.int32)
    Int = ("int", np.int64)
    Index = ("index", np.int64)
    Half = ("float", np.float16)
    BFloat16 = ("float", ml_dtypes.bfloat16)
    Float = ("float", np.float32)
    Double = ("float", np.float64)
    Null = ("none", np.void)  # unspecified, or the type of a statement

    def __init__(self, kind: str, scalar_type: type) -> None:
        self.numpy: np.dtype[Any] = np.dtype(scalar_type)
        self.itemsize: int = self.numpy.itemsize
        self.bits: int = 8 * self.itemsize
        self.is_float = kind == "float"
        self.is_half = self.is_float and self.bits == 16
        self.is_integer = kind in ("int", "uint", "index")
        self.is_signed = kind in ("int", "index", "float")

    # Enum hashes its name in Python, which is slow for a key of every node.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"DataType.{self.name}"
