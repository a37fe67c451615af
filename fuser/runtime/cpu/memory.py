"""Host memory for outputs and temporaries.

Touching fresh pages costs several times what a memory-bound kernel does, so large blocks are
kept and handed out again. A block is reused only while nothing refers to its *storage*. The
array that was handed out says nothing about that: a view or a `detach()` can outlive it.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from fuser.locks import in_forked_child
from fuser.runtime import private
from fuser.runtime.libraries.arrays import Ints, Library, numpy_address, torch_dtype
from fuser.symbolic import DataType
from fuser.target import CACHE_LINE  # also the alignment of PyTorch's allocator

Allocation = tuple[Any, int]  # an array, and the address of its first element
Allocator = Callable[[Ints, Ints], Allocation]  # from a shape, and dense strides in elements

POOLED_BYTES = 256 << 10  # malloc reuses smaller blocks by itself
_HUGE_PAGE = 2 << 20
_BYTE = np.dtype(np.uint8)


def _aligned_bytes(nbytes: int, alignment: int) -> tuple[Any, int, int]:
    """A new ndarray with room for them, where in it they start, and their address."""
    owner = np.empty(nbytes + alignment, _BYTE)
    offset = -(start := numpy_address(owner)) % alignment
    return owner, offset, start + offset


class NumpyBlock:
    """Bytes owned by one ndarray, which every view and exported buffer refers to in the end."""

    def __init__(self, nbytes: int, alignment: int) -> None:
        self.nbytes, self.alignment = nbytes, alignment
        self.is_lost = False  # its user changed it, so it can never be handed out again
        self._owner, self._offset, self.address = _aligned_bytes(nbytes, alignment)
        self._idle_references = sys.getrefcount(self._owner)

    def is_idle(self) -> bool:
        if sys.getrefcount(self._owner) != self._idle_references:
            return False
        self.is_lost = not self._owner.flags.writeable
        return not self.is_lost

    def view(self, shape: Ints, strides: Ints, dtype: DataType) -> Any:
        steps = _in_bytes(strides, dtype.itemsize)
        return np.ndarray(shape, dtype.numpy, self._owner, self._offset, steps)


@functools.lru_cache(maxsize=1024)
def _in_bytes(strides: Ints, itemsize: int) -> Ints:
    return tuple(stride * itemsize for stride in strides)


class TorchBlock:
    """An ordinary storage, so that `resize_`, autograd and pickling work on its tensors."""

    def __init__(self, nbytes: int, alignment: int) -> None:
        self.nbytes, self.alignment = nbytes, alignment
        self._torch = torch = sys.modules["torch"]
        self._reinterpret = _torch_reinterpret(torch)
        self.is_lost = False
        self._size = nbytes + alignment - CACHE_LINE
        self._storage = self._torch.UntypedStorage(self._size, device="cpu")
        self._count_users = private.torch_storage_users(torch, self._storage)
        self._start = self._storage.data_ptr()
        self._offset = -self._start % alignment
        self.address = self._start + self._offset
        self._retype(DataType.UInt8)
        self._idle_references = sys.getrefcount(self._storage)

    def _retype(self, dtype: DataType) -> None:
        """Keep a tensor from which others are made, since that needs no dispatcher."""
        with self._torch.inference_mode(False):
            first = _torch_empty(self._torch)((0,), (1,), torch_dtype(dtype))
            first.set_(self._storage, self._offset // dtype.itemsize, (0,), (1,))
        self._first, self._dtype = first, dtype

    def is_idle(self) -> bool:
        if self._count_users is None:
            self.is_lost = True
            return False
        # Tensors are counted in C++, and a held `untyped_storage()` only in Python.
        if self._count_users() != 2:  # the storage, and `_first`
            return False
        if sys.getrefcount(self._storage) != self._idle_references:
            return False
        storage = self._storage
        unchanged = storage.nbytes() == self._size and storage.data_ptr() == self._start
        # `.numpy()` pins a storage's size for good, and another process may map a shared one.
        self.is_lost = not (unchanged and storage.resizable()) or storage.is_shared()
        return not self.is_lost

    def view(self, shape: Ints, strides: Ints, dtype: DataType) -> Any:
        if dtype is not self._dtype:
            self._retype(dtype)
        return self._reinterpret(self._first, shape, strides, 0)


Block = NumpyBlock | TorchBlock

_torch_reinterpret = functools.cache(private.torch_reinterpret)
_torch_empty = functools.cache(private.torch_empty)


class Pool:
    """The most recently used blocks, busy or idle. One that drops out lives on with its users."""

    def __init__(self, max_bytes: int, max_blocks: int) -> None:
        self.max_bytes, self.max_blocks = max_bytes, max_blocks
        self.blocks: list[Block] = []  # latest first, since those may still be in cache
        self.reset_lock()

    def reset_lock(self) -> None:
        self._lock = threading.Lock()  # not reentrant, or two callers could get one block

    def allocate(
        self,
        kind: type[Block],
        dtype: DataType,
        alignment: int,
        nbytes: int,
        shape: Ints,
        strides: Ints,
    ) -> Allocation:
        """This runs just after a kernel has emptied the caches, so each call in it counts."""
        # Until it has a view a block looks idle, so that is made before the lock is released.
        with self._lock:
            for block in self.blocks:
                fits = block.nbytes == nbytes and block.alignment == alignment
                if fits and type(block) is kind and block.is_idle():
                    if block is not self.blocks[0]:
                        self.blocks.remove(block)
                        self.blocks.insert(0, block)
                    break
            else:
                block = self._add(kind, nbytes, alignment)
            return block.view(shape, strides, dtype), block.address

    def clear(self) -> None:
        with self._lock:
            self.blocks.clear()

    def _add(self, kind: type[Block], nbytes: int, alignment: int) -> Block:
        self.blocks[:] = (x for x in self.blocks if not x.is_lost)
        try:
            block = kind(nbytes, alignment)
        except (MemoryError, RuntimeError):
            self.blocks.clear()  # the idle ones may be what stands in the way
            block = kind(nbytes, alignment)
        _advise_huge_pages(block.address, nbytes)
        if nbytes <= self.max_bytes:
            self.blocks.insert(0, block)
            del self.blocks[self.max_blocks :]
            while sum(x.nbytes for x in self.blocks) > self.max_bytes:
                self.blocks.pop()
        return block


pool = Pool(max_bytes=1 << 30, max_blocks=64)
in_forked_child(pool.reset_lock)


def small_tensor_maker(
    dtype: DataType, alignment: int, elements: int, pooled_bytes: int
) -> tuple[Callable[..., Any], Any] | None:
    """PyTorch's own function, and its last argument, if `host_allocator` would only call that."""
    if elements >= pooled_bytes // dtype.itemsize or alignment > CACHE_LINE:
        return None
    return _torch_empty(sys.modules["torch"]), torch_dtype(dtype)


def large_tensor_maker(dtype: DataType, alignment: int, elements: int) -> Allocator:
    """The pool's own function, if `host_allocator` would only call that."""
    nbytes = elements * dtype.itemsize
    return functools.partial(pool.allocate, TorchBlock, dtype, max(alignment, CACHE_LINE), nbytes)


def host_allocator(
    library: Library, dtype: DataType, alignment: int, pooled_bytes: int = POOLED_BYTES
) -> Allocator:
    """A maker of uninitialised arrays, which start on a cache line at least."""
    alignment = max(alignment, CACHE_LINE)
    itemsize, pooled_elements = dtype.itemsize, pooled_bytes // dtype.itemsize

    if library == "numpy":
        numpy_type = np.dtype(dtype.numpy)

        def allocate_array(shape: Ints, strides: Ints) -> Allocation:
            elements = math.prod(shape)
            if elements >= pooled_elements:
                return pool.allocate(
                    NumpyBlock, dtype, alignment, elements * itemsize, shape, strides
                )
            # Making a NumpyBlock would take twice as long.
            owner, offset, address = _aligned_bytes(elements * itemsize, alignment)
            steps = _in_bytes(strides, itemsize)
            return np.ndarray(shape, numpy_type, owner, offset, steps), address

        return allocate_array
    empty, element_type = _torch_empty(sys.modules["torch"]), torch_dtype(dtype)

    def allocate_tensor(shape: Ints, strides: Ints) -> Allocation:
        if (elements := math.prod(shape)) >= pooled_elements or alignment > CACHE_LINE:
            return pool.allocate(TorchBlock, dtype, alignment, elements * itemsize, shape, strides)
        tensor = empty(shape, strides, element_type)
        return tensor, tensor.data_ptr()

    return allocate_tensor


def _advise_huge_pages(address: int, nbytes: int) -> None:
    """Ask for one fault in place of 512. A system that has no huge pages just declines."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    first = address + -address % _HUGE_PAGE
    length = (address + nbytes - first) // _HUGE_PAGE * _HUGE_PAGE
    if advice is not None and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), advice)
