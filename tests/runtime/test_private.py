"""Each shortcut is found in the versions that we test with, and each fallback works."""

import sys
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from fuser.runtime import private

PUBLIC_TORCH = SimpleNamespace(empty_strided=torch.empty_strided, UntypedStorage=object)


def test_an_unfamiliar_ndarray_layout_falls_back_to_numpy():
    array = np.zeros((3, 4))[1:, ::-1]
    fast, slow = private.numpy_address_reader(), private.numpy_address_reader(offset=0)
    assert (fast.__name__, slow.__name__) == ("read_field", "ask_numpy")
    assert fast(array) == slow(array) == array.__array_interface__["data"][0]


@pytest.mark.parametrize("module", [torch, PUBLIC_TORCH], ids=["private", "public"])
def test_fresh_tensors_are_on_the_cpu_whatever_the_default_device(module):
    with torch.device("meta"):
        tensor = private.torch_empty(module)((2, 3), (1, 2), torch.bfloat16)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (1, 2), torch.bfloat16)
    assert tensor.is_cpu
    assert tensor.data_ptr() % 64 == 0


def test_storage_users_counts_tensors():
    count = private.torch_storage_users(torch, storage := torch.UntypedStorage(8))
    tensor = torch.empty(0).set_(storage)
    assert count() == 2
    del tensor
    assert count() == 1
    assert private.torch_storage_users(PUBLIC_TORCH, storage) is None


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch uses libgomp on Linux")
def test_openmp_is_found_only_where_it_is_linked():
    assert private.torch_openmp(torch) is not None
    assert private.torch_openmp(PUBLIC_TORCH) is None
    for path in ("libm.so.6", "no-such-library.so"):
        assert private.torch_openmp(SimpleNamespace(_C=SimpleNamespace(__file__=path))) is None


def test_either_llvm_lock_can_be_taken_twice():
    own = private.llvm_lock(SimpleNamespace())
    assert private.llvm_lock(llvm) is llvm.ffi.lib._lock
    with own:
        assert own.acquire(blocking=False)
        own.release()


@pytest.mark.parametrize("module", [torch, PUBLIC_TORCH], ids=["private", "public"])
def test_likeness_says_yes_only_to_tensors_that_are_alike(module):
    x = torch.ones(3, 3, dtype=torch.complex64)
    is_alike = private.torch_likeness(module)(x)
    assert is_alike(x.clone()) is (module is torch)
    assert not any(map(is_alike, [x.T, x[:2], x.conj(), x.real, x.to("meta")]))
