"""Pooled memory is given back on request."""

import weakref

import numpy as np

import fuser
from tests.standin import under_stand_in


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
