"""These tests need the real PyCUDA, and a driver for it: `make test-pycuda` provides both."""

import gc

import pycuda.driver as cuda
import pytest


@pytest.fixture(params=["own context", "primary context"])
def context(request):
    cuda.init()
    device = cuda.Device(cuda.Device.count() - 1)
    if request.param == "own context":
        context = device.make_context()
    else:
        context = device.retain_primary_context()
        context.push()
    yield context
    context.synchronize()
    gc.collect()  # a GPUArray and its flags are a cycle, which another thread could not free
    context.pop()
