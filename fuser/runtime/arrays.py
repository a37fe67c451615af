"""Look at a caller's array where it lies. Nothing is ever copied or converted.

PyTorch is never imported: if a caller holds a tensor, it is in `sys.modules` already.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fuser.errors import InputError
from fuser.runtime import private
from fuser.symbolic import ELEMENT_TYPES, DataType

Library = Literal["numpy", "torch"]

_FROM_NUMPY = {x.numpy: x for x in ELEMENT_TYPES}

numpy_address = private.numpy_address_reader()


@dataclass(frozen=True, slots=True)
class Array:
    """Where an array's elements are. It does not keep them alive."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, of any sign
    dtype: DataType
    address: int  # of the element whose indices are all 0
    library: Library
    device: str = "cpu"

    @property
    def span(self) -> tuple[int, int]:
        """The lowest address of an element, and the bytes from there to the end of the highest."""
        if 0 in self.shape:
            return self.address, 0
        itemsize = self.dtype.itemsize
        reaches = [(size - 1) * stride * itemsize for size, stride in zip(self.shape, self.strides)]
        return self.address + sum(x for x in reaches if x < 0), sum(map(abs, reaches)) + itemsize


def describe(value: object) -> Array | None:
    """None if `value` is no array, and an InputError if it is one that no kernel can read."""
    if isinstance(value, np.ndarray):
        return _describe_numpy(value)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _describe_torch(value, torch)
    return None


@functools.cache
def torch_dtype(dtype: DataType) -> Any:
    return getattr(sys.modules["torch"], dtype.numpy.name)


@functools.cache
def _from_torch() -> dict[Any, DataType]:
    torch = sys.modules["torch"]  # an older one lacks a Float8 type
    return {torch_dtype(x): x for x in ELEMENT_TYPES if hasattr(torch, x.numpy.name)}


def _unsupported(dtype: object) -> InputError:
    names = ", ".join(x.numpy.name for x in ELEMENT_TYPES)
    return InputError(f"elements of type {dtype} are not supported: convert to one of {names}")


def _describe_numpy(array: np.ndarray[Any, Any]) -> Array:
    if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
        raise InputError("a kernel would ignore the mask of a masked array: pass array.filled()")
    if not array.dtype.isnative:
        raise InputError(
            f"an array of {array.dtype.str} is byte-swapped, and kernels read the native order: "
            "pass array.astype(array.dtype.newbyteorder())"
        )
    dtype = _FROM_NUMPY.get(array.dtype)
    if dtype is None:
        raise _unsupported(array.dtype)
    steps = (stride for size, stride in zip(array.shape, array.strides) if size > 1)
    if array.size and any(stride % dtype.itemsize for stride in steps):
        raise InputError(
            f"the strides of an array, {array.strides} bytes, are not multiples of its item "
            f"size, {dtype.itemsize}: pass array.copy()"
        )
    strides = tuple(stride // dtype.itemsize for stride in array.strides)
    return Array(array.shape, strides, dtype, numpy_address(array), "numpy")


def _describe_torch(tensor: Any, torch: Any) -> Array:
    if tensor.is_meta:
        raise InputError("a tensor on the meta device has no data: pass a tensor on the CPU")
    if not tensor.is_cpu:
        raise InputError(
            f"a tensor is on {tensor.device}, and fuser reads only host memory so far: pass "
            'tensor.cpu(), with device="sim" to run the CUDA kernels'
        )
    if tensor.is_nested:
        raise InputError("a nested tensor has no single shape: pass tensor.to_padded_tensor(0)")
    if tensor.layout is not torch.strided:
        raise InputError(f"a {tensor.layout} tensor has no strides: pass tensor.to_dense()")
    if tensor.is_neg():
        raise InputError(
            "a tensor is a negated view, whose memory holds the opposite of its values: pass "
            "tensor.resolve_neg()"
        )
    dtype = _from_torch().get(tensor.dtype)
    if dtype is None:
        raise _unsupported(tensor.dtype)
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = None
    # A tensor whose storage was freed reports its offset from address 0.
    if address is None or (address <= tensor.storage_offset() * dtype.itemsize and tensor.numel()):
        raise InputError(
            f"a {type(tensor).__name__} has no memory, because its storage was freed or PyTorch is "
            "tracing or transforming it: pass an ordinary tensor"
        )
    return Array(tuple(tensor.shape), tensor.stride(), dtype, address, "torch")
