"""The real CuPy and JAX, host arrays, and arrays that have only a protocol."""

import gc

import numpy as np
import pytest
import torch

import fuser
from tests.on_gpu.card import (
    ON_CARD,
    PLACE,
    assert_index_is_reported,
    assert_near,
    assert_only_queues,
    graphed,
    large,
    late_on,
    noise,
    settle,
    side_stream,
    stall,
    working_on,
)
from tests.runtime.libraries.mocks import Wrapped

VALUES = np.random.default_rng(0).standard_normal((384, 132), np.float32)
VIEWS = (lambda x: x, lambda x: x[::-1, 1::2], lambda x: x.T)


def portable(x):
    return 3 * x - 1, (x * x).sum(0)


def gram(x):
    return ((x - 1).T @ x).cumsum(0) * 2


def assert_host_near(results, expected):
    """Lists of arrays of any library that is on the host."""
    assert_near(*([torch.tensor(np.array(x)) for x in each] for each in (results, expected)))


class Described:
    """Any library's array, of which only `__cuda_array_interface__` shows."""

    def __init__(self, array, stream=None):
        self.array, described = array, array.__cuda_array_interface__
        self.__cuda_array_interface__ = described | {"version": 3, "stream": stream}


def test_host_arrays_are_copied_there_and_back():
    for view in VIEWS:
        results = fuser.jit(portable, device=PLACE)(view(VALUES))
        assert {type(x) for x in results} == {np.ndarray}, "they are not NumPy's"
        assert_host_near(results, portable(view(VALUES)))
    assert_host_near([fuser.jit(gram, device=PLACE)(VALUES)], [gram(VALUES)])

    x = VALUES.copy()
    fuser.jit(lambda x: x.mul_(2), device=PLACE)(x[:, ::2])
    assert_host_near([x[:, ::2], x[:, 1::2]], [2 * VALUES[:, ::2], VALUES[:, 1::2]])

    pick = fuser.jit(lambda x, rows: x.index_select(0, rows), device=PLACE)
    assert_index_is_reported(lambda: pick(x, np.array([2, 1 << 24])), lambda: None)
    assert_host_near([pick(x, np.array([2, 3]))], [x[2:4]])


@pytest.mark.parametrize("protocol", ["DLPack", pytest.param("interface", marks=pytest.mark.card)])
def test_a_late_producer_that_has_only_a_protocol(protocol):
    fast, stream = fuser.jit(portable), side_stream()
    for _ in range(3):
        x, values = noise(384, 200), noise(384, 200)
        with late_on(stream):
            x.copy_(values)
            foreign = Wrapped(x) if protocol == "DLPack" else Described(x, stream.cuda_stream)
            results = [torch.from_dlpack(each).clone() for each in fast(foreign)]
        assert_near(results, portable(values))


@pytest.mark.card
def test_a_large_dlpack_input_is_neither_waited_for_nor_kept():
    fast, before = fuser.jit(lambda x: x[:8] - 1), torch.cuda.memory_allocated()
    inputs = [Wrapped(torch.zeros(80 << 20, device=PLACE))]
    assert_only_queues(lambda: [fast(*inputs) for _ in range(2)])
    inputs.clear()
    stall(0.2)  # for the 20 ms that it may be kept
    settle()
    gc.collect()
    held = torch.cuda.memory_allocated() - before
    assert held < 1 << 20, f"{held} bytes are still held"


# CuPy.


def stall_cupy(stream):
    with working_on(torch.cuda.ExternalStream(stream.ptr)):
        stall()


@pytest.mark.card
def test_cupy_arrays_give_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    x = cupy.asarray(VALUES)
    for view in VIEWS:
        results = fuser.jit(portable)(view(x))
        assert {type(each) for each in results} == {cupy.ndarray}, "they are not CuPy's"
        assert_host_near([each.get() for each in results], portable(view(VALUES)))
    corner, product = fuser.jit(lambda x: x[2:, 7:].T)(x[::-1]), fuser.jit(gram)(x)
    assert_host_near([corner.get(), product.get()], [VALUES[::-1][2:, 7:].T, gram(VALUES)])


@pytest.mark.card
def test_a_call_follows_cupys_current_stream():
    cupy = pytest.importorskip("cupy")
    fast, values = fuser.jit(portable), cupy.asarray(VALUES)
    stream = cupy.cuda.Stream(non_blocking=True)
    for _ in range(3):
        x = cupy.zeros_like(values)
        settle()
        with stream:
            stall_cupy(stream)
            x += values
            results = fast(x)
        settle()
        assert_host_near([each.get() for each in results], portable(VALUES))


@pytest.mark.card
@pytest.mark.parametrize("drops_an_array", [False, True])
def test_cupy_captures_a_call(drops_an_array):
    cupy = pytest.importorskip("cupy")
    fast, x, stream = fuser.jit(portable), cupy.asarray(VALUES), cupy.cuda.Stream()
    ours = [fast(Described(x))] if drops_an_array else []
    with stream:
        fast(x)
        settle()
        stream.begin_capture()
        try:
            results = fast(x)
            ours.clear()
        finally:
            graph = stream.end_capture()
        x *= 2
        graph.launch(stream)
    settle()
    assert_host_near([each.get() for each in results], portable(2 * VALUES))


@pytest.mark.card
def test_one_call_takes_a_tensor_and_a_cupy_array_on_their_own_streams():
    cupy = pytest.importorskip("cupy")
    fast, tensor, array = fuser.jit(lambda x, y: x - y), noise(50_000), cupy.zeros(50_000, "f4")
    pytorchs, cupys = side_stream(), cupy.cuda.Stream(non_blocking=True)
    for value in (3, 4, 5):
        settle()
        with cupys:
            stall_cupy(cupys)
            array.fill(value)
            with working_on(pytorchs):
                result = fast(tensor, array)
            array.fill(-1)
        settle()
        assert_near(result, tensor - value)

    replay = graphed(lambda: fast(tensor, array))
    array.fill(6)
    settle()
    assert_near(replay(), tensor - 6)


# JAX.


def jax_here():
    jax = pytest.importorskip("jax")
    if ON_CARD and jax.default_backend() != "gpu":
        pytest.skip("needs a JAX with CUDA")
    return jax


def test_jax_arrays_that_are_not_ready_give_jax_arrays():
    jax, fast = jax_here(), fuser.jit(portable, device=PLACE)
    slowly = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: jax.numpy.cos(y) * x, x))
    for value in (0.25, 0.5):
        x = slowly(jax.numpy.full((large(4096), 1024), value, "float32"))
        results = fast(x)
        assert all(isinstance(each, jax.Array) for each in results), "they are not JAX's"
        expected = portable(np.asarray(x, np.float64))
        assert_host_near(results, [each.astype(np.float32) for each in expected])
    halves = fuser.jit(lambda x: x + x)(jax.numpy.ones(48, "bfloat16"))
    assert halves.dtype == "bfloat16" and (halves == 2).all(), f"1 + 1 gave {halves}"


def test_a_jax_array_is_never_written_and_can_be_donated():
    jax = jax_here()
    x = jax.numpy.ones((200, 200)) * 3
    with pytest.raises(fuser.FuserError):
        fuser.jit(lambda x: x.add_(1))(x)
    gc.collect()  # the error's frames hold the array

    _, squares = fuser.jit(portable)(x)
    successor = jax.jit(lambda x: x + 1, donate_argnums=0)(x)

    assert_host_near([squares, successor[0]], [np.full(200, n, np.float32) for n in (1800, 4)])
    assert x.is_deleted(), "it could not be donated"
