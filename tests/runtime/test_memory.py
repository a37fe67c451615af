import mmap
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from fuser.runtime import describe
from fuser.runtime.cpu import memory
from fuser.runtime.cpu.memory import POOLED_BYTES, NumpyBlock, Pool, TorchBlock, host_allocator
from fuser.symbolic import DataType

both_kinds = pytest.mark.parametrize("kind", [NumpyBlock, TorchBlock])


@pytest.fixture
def pool():
    return Pool(max_bytes=1 << 16, max_blocks=4)


def take(pool, kind, length=256):
    return pool.allocate(kind, DataType.Float, 64, 4 * length, (length,), (1,))


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("alignment", [2, 64, 4096])
@pytest.mark.parametrize("rows", [0, 3, POOLED_BYTES])
def test_arrays_have_the_layout_that_was_asked_for(library, alignment, rows):
    array, address = host_allocator(library, DataType.BFloat16, alignment)((rows, 2), (1, rows))
    found = describe(array)
    assert (found.shape, found.dtype, found.library) == ((rows, 2), DataType.BFloat16, library)
    if rows:
        assert (found.strides, found.address) == ((1, rows), address)
        assert address % max(alignment, 64) == 0
        array[...] = 1


@both_kinds
def test_a_dropped_block_is_reused_under_any_shape_and_type(pool, kind):
    _, first = take(pool, kind)
    del _
    array, second = pool.allocate(kind, DataType.Double, 64, 8 * 128, (8, 16), (16, 1))
    assert (second, len(pool.blocks), describe(array).dtype) == (first, 1, DataType.Double)


@pytest.mark.parametrize(
    ("kind", "keep", "read"),
    [
        (NumpyBlock, lambda x: x, lambda x: x),
        (NumpyBlock, lambda x: x[1:].reshape(5, -1).T, lambda x: x),
        (NumpyBlock, memoryview, lambda x: x),
        (NumpyBlock, torch.from_numpy, lambda x: x),
        (NumpyBlock, np.from_dlpack, lambda x: x),
        (TorchBlock, lambda x: x, lambda x: x),
        (TorchBlock, lambda x: x.detach(), lambda x: x),
        (TorchBlock, lambda x: x[1:].view(5, -1).t(), lambda x: x),
        (TorchBlock, lambda x: x.numpy(), lambda x: x),
        (TorchBlock, np.from_dlpack, lambda x: x),
        (TorchBlock, lambda x: x.untyped_storage(), lambda x: torch.empty(0).set_(x)),
        (TorchBlock, lambda x: x._lazy_clone(), lambda x: x),
        (
            TorchBlock,
            lambda x: (x * torch.ones(1, requires_grad=True)).grad_fn,
            lambda node: node._saved_self,
        ),
    ],
    ids=range(13),
)
def test_a_block_is_not_reused_while_an_alias_outlives_the_array(pool, kind, keep, read):
    array = take(pool, kind)[0]
    array[:] = 7
    alias = keep(array)
    del array
    other, address = take(pool, kind)
    other[:] = 0
    assert describe(other).address == address
    assert (np.asarray(read(alias)) == 7).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.resize_(1000),
        lambda x: x.untyped_storage().resize_(0),
        lambda x: x.share_memory_(),
        lambda x: x.numpy(),
    ],
    ids=["grown", "freed", "shared", "pinned in size"],
)
def test_a_storage_that_its_user_changed_is_dropped(pool, change):
    change(take(pool, TorchBlock)[0])
    (old,) = pool.blocks
    tensor, address = take(pool, TorchBlock)
    assert old not in pool.blocks
    assert (tensor.data_ptr(), tensor.is_shared()) == (address, False)
    assert tensor.resize_(2000).shape == (2000,)


def test_a_block_that_was_made_read_only_is_dropped(pool):
    take(pool, NumpyBlock)[0].base.flags.writeable = False
    assert take(pool, NumpyBlock)[0].flags.writeable


def test_pooled_tensors_behave_like_any_other(pool):
    tensor = take(pool, TorchBlock)[0].fill_(3)
    assert tensor.untyped_storage().nbytes() == 1024
    assert pickle.loads(pickle.dumps(tensor)).equal(tensor)
    assert (tensor.resize_(512)[:256] == 3).all()
    tensor.fill_(3).requires_grad_().square().sum().backward()
    assert (tensor.grad == 6).all()


@pytest.mark.parametrize("modes", [(True, False), (False, True)])
def test_a_pooled_tensor_owes_nothing_to_the_one_before(pool, modes):
    for is_inference in modes:
        with torch.inference_mode(is_inference):
            tensor = take(pool, TorchBlock)[0]
            assert tensor.is_inference() is is_inference and tensor._base is None
            assert is_inference or tensor._version == 0
            tensor.add_(1)
        del tensor
    assert len(pool.blocks) == 1


def test_without_a_use_count_no_storage_is_reused(pool, monkeypatch):
    monkeypatch.setattr(memory.private, "torch_storage_users", lambda *_: None)
    kept = take(pool, TorchBlock)[0].fill_(7)
    take(pool, TorchBlock)[0].zero_()
    assert (kept == 7).all()
    assert len(pool.blocks) == 1


@both_kinds
def test_the_pool_is_bounded_and_forgotten_blocks_stay_valid(pool, kind):
    arrays = []
    for number, length in enumerate([256] * 6 + [6000] * 4 + [20000]):
        arrays.append(take(pool, kind, length)[0])
        arrays[-1][:] = number
        assert len(pool.blocks) <= 4
        assert sum(block.nbytes for block in pool.blocks) <= 1 << 16
    assert all((array == number).all() for number, array in enumerate(arrays))


def test_a_forgotten_block_is_freed(pool):
    owner = weakref.ref(take(pool, NumpyBlock)[0].base)
    assert owner() is not None
    for length in range(1, 5):
        take(pool, NumpyBlock, length)
    assert owner() is None


@both_kinds
def test_threads_never_get_the_same_block(pool, kind):
    def fill_and_check(number):
        array = take(pool, kind, 2048)[0]
        array[:] = number
        return bool((array == number).all())

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(fill_and_check, range(400)))


@both_kinds
@pytest.mark.skipif(
    not hasattr(mmap, "MADV_HUGEPAGE") or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="the system has no transparent huge pages",
)
def test_fresh_blocks_ask_for_huge_pages(pool, kind):
    array, address = take(pool, kind, 10 << 20)
    middle = address + array.nbytes // 2
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    (flags,) = (flags for low, high, flags in mappings if int(low, 16) <= middle < int(high, 16))
    assert "hg" in flags.split()
