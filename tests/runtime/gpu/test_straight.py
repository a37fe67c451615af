"""Calls in the GPU's context, as PyTorch's and CuPy's are. Most need no `Call`."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fuser
from fuser.errors import BadIndexError, InputError, OutOfMemoryError
from fuser.runtime.gpu.calls import Call
from fuser.runtime.libraries import GpuArray
from tests.runtime.gpu.graphs import CHAIN, DIAMOND, build, expected, vectors
from tests.standin import under_stand_in

X, Y = vectors(64)


@contextmanager
def straight(gpu):
    with gpu.driver.current(), pytest.MonkeyPatch.context() as patch:
        patch.delattr(Call, "__enter__")
        yield


@pytest.mark.parametrize("library", ["torch", "cupy"])
@under_stand_in
def test_one_kernel_asks_the_driver_for_its_context_and_launches(cuda, gpu, library):
    x, y = map(getattr(gpu, library).array, (X, Y))
    program = fuser.jit(lambda x, y: x * 2 + y).compile(x, y)
    with straight(gpu):
        program(x, y)
        cuda.clear()
        (result,) = program(x, y)
        del cuda.calls["cuCtxGetCurrent"]  # which the mocks call too
        assert dict(cuda.calls) == {"cuLaunchKernelEx": 1}
        with pytest.raises(InputError, match="takes 2 arguments"):
            program(x)
    assert_array_equal(gpu.read(result), X * 2 + Y)
    assert_array_equal(program(X, Y)[0], X * 2 + Y)


@under_stand_in
def test_gpu_arrays_need_a_call_only_if_their_streams_differ(gpu):
    first, second = gpu.simulator.create_stream(), gpu.simulator.create_stream()
    x, y = (GpuArray.from_numpy(values, gpu.driver, first) for values in (X, Y))
    other, add = GpuArray.from_numpy(Y, gpu.driver, second), fuser.jit(lambda x, y: x + y)
    with straight(gpu):
        result = add(x, y)
    assert result.stream == first
    assert_array_equal(result.numpy(), X + Y)
    with gpu.driver.current():
        result = add(x, add(other, other))
    assert_array_equal(result.numpy(), X + (Y + Y))


@under_stand_in
def test_temporaries_follow_the_sizes_the_stream_and_a_capture(gpu):
    program = build(CHAIN, "cuda")
    for length in (64, 0, 1000):
        values = vectors(length)
        with gpu.torch.on(gpu.simulator.create_stream()), straight(gpu):
            inputs = [*map(gpu.torch.array, values)]
            results = program(*inputs, 0.5)
            gpu.torch.scribble()
            with gpu.torch.graph() as graph:
                results += program(*inputs, 0.5)
        graph.replay()
        assert_array_equal([*map(gpu.read, results)], expected(CHAIN, *values, 0.5) * 2)


@under_stand_in
def test_side_streams_are_still_used(cuda, gpu):
    with gpu.driver.current():
        (result,) = build(DIAMOND, "cuda")(gpu.torch.array(X), gpu.torch.array(Y), 0.5)
    assert cuda.calls["cuStreamWaitEvent"]
    assert_array_equal([gpu.read(result)], expected(DIAMOND, X, Y, 0.5))


@under_stand_in
def test_overlapping_arguments_are_separated(gpu):
    with fuser.FusionDefinition() as fd:
        x, y = fd.define_tensor([4096]), fd.define_tensor([4096])
        fd.add_output(x + y, alias_input=x)
    values = vectors(4100)[0]
    whole, other = gpu.torch.array(values), gpu.torch.array(values)
    add = fd.compile([other[4:], whole[:-4]])
    with straight(gpu):
        add(other[4:], whole[:-4])
    with gpu.driver.current():
        add(whole[4:], whole[:-4])
    for result in (whole, other):
        assert_array_equal(gpu.read(result)[4:], values[4:] + values[:-4])


@under_stand_in
def test_a_bad_index_fails_the_next_call(gpu):
    pick, x = fuser.jit(lambda x, i: x[i]), gpu.torch.array(X)
    good, bad = (gpu.torch.array(np.array([1, i])) for i in (2, 64))
    with straight(gpu):
        pick(x, good)
        pick(x, bad)
        gpu.synchronize()
        with pytest.raises(BadIndexError, match="in an earlier call"):
            pick(x, good)
        assert_array_equal(gpu.read(pick(x, good)), X[1:3])


@under_stand_in
def test_each_call_draws_from_pytorchs_generator(gpu):
    noise, x = fuser.jit(lambda x: x + torch.rand_like(x)), gpu.torch.array(X)
    gpu.torch.manual_seed(1)
    general = gpu.read(noise(x))
    gpu.torch.manual_seed(1)
    with straight(gpu):
        first, second = noise(x), noise(x)
    assert_array_equal(gpu.read(first), general)
    assert_allclose(gpu.read(second), X + 0.5, atol=0.501)
    assert (gpu.read(second) != general).any()


@pytest.mark.parametrize(("room", "purpose"), [(0, "of shape"), (512, "temporaries")])
@under_stand_in
def test_a_lack_of_memory_says_what_for(gpu, room, purpose):
    program, x, y = build(CHAIN, "cuda"), gpu.torch.array(X), gpu.torch.array(Y)
    gpu.torch.limit = gpu.torch.allocated + room
    with gpu.driver.current(), pytest.raises(OutOfMemoryError, match=purpose):
        program(x, y, 0.5)
