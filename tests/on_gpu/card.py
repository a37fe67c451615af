"""Helpers for tests on CUDA tensors. In a rehearsal, streams and graphs are only imitated."""

import contextlib
import gc
import os

import pytest
import torch

import fuser
from fuser.pytorch.backend import backend

ON_CARD = torch.cuda.is_available()
PLACE = "cuda" if ON_CARD else "cpu"
CYCLES_A_SECOND = 2e9  # near enough, for any GPU


def run_test(test, arguments):
    """In the worker. Returns why the test was skipped, if it was."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes 75% of the GPU
    torch.backends.cudnn.allow_tf32 = False
    torch.compiler.reset()
    torch.manual_seed(0)
    try:
        test(**arguments)
    except pytest.skip.Exception as skip:
        return skip.msg
    except pytest.fail.Exception as failure:  # which is no Exception
        raise AssertionError(failure.msg) from failure
    settle()
    gc.collect()
    torch.cuda.empty_cache()
    return None


def compiled(function, **options):
    return torch.compile(function, backend=backend, **options)


both_frontends = pytest.mark.parametrize("wrap", [fuser.jit, compiled], ids=["jit", "compile"])


# Values.


def large(size):
    """A rehearsal makes do with less."""
    return size if ON_CARD else size // 256 + 3


def noise(*shape, dtype=None):
    return torch.randn(shape, dtype=dtype, device=PLACE)


def indices(bound, *shape):
    return torch.randint(bound, shape, device=PLACE)


def assert_near(results, expected, tolerance=1e-4):
    """Tensors, or lists of them. `tolerance` is a share of the largest expected value."""
    if isinstance(expected, torch.Tensor):
        results, expected = [results], [expected]
    for result, wanted in zip(results, expected, strict=True):
        is_exact = not (tolerance and wanted.is_floating_point() and wanted.numel())
        room = 0 if is_exact else tolerance * wanted.detach().abs().max().item() + 1e-6
        torch.testing.assert_close(result, wanted, rtol=0, atol=room)


def scaled_rows(x, weight):
    return weight * x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def forked(x, y):
    """Kernels that do not depend on each other, with temporaries between some."""
    centred = x - x.mean(0)
    spread = (y - y.mean(0)).square().sum()
    return centred / centred.square().sum(1, keepdim=True), spread, y.amin(1), x.sum(0)


def forked_inputs():
    return [noise(large(4096), 384), noise(large(3072), 640)]


def small_model(*more):
    layers = torch.nn.LayerNorm(96), torch.nn.Linear(96, 96), torch.nn.GELU(), *more
    return torch.nn.Sequential(*layers).to(PLACE)


# Streams and graphs.


def settle():
    if ON_CARD:
        torch.cuda.synchronize()


def stall(seconds=0.1):
    """What is queued next on the current stream starts late."""
    if ON_CARD:
        torch.cuda._sleep(int(seconds * CYCLES_A_SECOND))


def side_stream():
    return torch.cuda.Stream() if ON_CARD else None


def working_on(stream):
    return torch.cuda.stream(stream) if stream else contextlib.nullcontext()


@contextlib.contextmanager
def late_on(stream):
    """Work that runs long after it is queued. Whatever strays from `stream` runs too early."""
    settle()
    with working_on(stream):
        stall()
        yield
    settle()


def assert_only_queues(call, warm_calls=3):
    for _ in range(warm_calls):
        call()
    gc.collect()
    settle()
    if ON_CARD:
        stall(1)
        (stall_ended := torch.cuda.Event()).record()
    call()
    assert not (ON_CARD and stall_ended.query()), "the call waited for the work queued before it"
    settle()


def graphed(call, warm_calls=3):
    """A function that replays `call` from a graph of PyTorch's, and returns its results."""
    settle()
    with working_on(side_stream()):
        for _ in range(warm_calls):
            call()
    settle()
    if not ON_CARD:
        return call
    graph, errors = torch.cuda.CUDAGraph(), []
    try:
        with torch.cuda.graph(graph):
            try:
                results = call()
            except Exception as error:
                errors.append(error)
    finally:
        if errors:  # it says more than the error that ends a spoilt capture
            raise errors[0]
    return lambda: (graph.replay(), results)[1]


def assert_index_is_reported(bad_call, good_call):
    with pytest.raises(IndexError, match="out of range"):
        bad_call()
        settle()
        good_call()
