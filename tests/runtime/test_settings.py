"""The number of threads and the pooled memory, which belong to the whole process."""

import ctypes
import threading
import weakref

import numpy as np
import pytest
import torch

import fuser
from fuser.runtime.cpu.threads import cores
from fuser.target import Target
from tests.standin import under_stand_in

CPU = Target("cpu", vector_bytes=16)


@pytest.fixture
def three_torch_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
    fuser.set_num_threads(None)


@pytest.mark.parametrize(("count", "team"), [(1, 1), (2, 2), (3, 3), (4, 4), (None, 3)])
def test_a_kernel_runs_on_the_threads_that_were_asked_for(count, team, three_torch_threads):
    fuser.set_num_threads(count)
    barrier, members = threading.Barrier(team, timeout=30), set()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def entry(arguments):
        barrier.wait()
        members.add(threading.get_native_id())

    cores.run(entry, (ctypes.c_int64 * 1)(), cores.team_size(1 << 30, limit=8, target=CPU))

    assert len(members) == fuser.get_num_threads() == team
    assert torch.get_num_threads() == 3


def test_no_sum_depends_on_the_threads(three_torch_threads):
    x, total = torch.randn(1 << 22), fuser.jit(lambda x: x.sum())
    usual = total(x)
    for count in (1, 2):
        fuser.set_num_threads(count)
        assert torch.equal(total(x), usual)


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)])
def test_a_count_is_a_positive_integer(count, error):
    with pytest.raises(error):
        fuser.set_num_threads(count)


def test_emptying_the_cache_frees_only_what_is_unused():
    double, x = fuser.jit(lambda x: x * 2), np.ones(1 << 20, np.float32)
    kept, dropped = double(x), double(x)
    memory = weakref.ref(dropped.base)
    del dropped
    assert memory() is not None

    fuser.empty_cache()

    assert memory() is None
    assert (double(x + 1) == 4).all() and (kept == 2).all()


@under_stand_in
def test_emptying_the_cache_waits_for_each_gpu_in_use(cuda):
    fuser.jit(lambda x: x * 2, device="cuda")(np.ones(8, np.float32))
    cuda.calls.clear()
    fuser.empty_cache()
    assert cuda.calls["cuCtxSynchronize"] >= 1
