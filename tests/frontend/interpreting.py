"""Run what a front end builds on the NumPy reference, and compare PyTorch tensors."""

import ml_dtypes
import numpy as np
import torch

import fuser
from fuser import ops
from tests.ops.invariants import check_invariants

BF16 = torch.bfloat16
DTYPES = [torch.bool, torch.int32, torch.int64, torch.half, BF16, torch.float32, torch.float64]


def noise(*shape, dtype=torch.float32, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (values if dtype.is_floating_point else values * 9).to(dtype)


def to_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype is torch.bfloat16:
        return value.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return value.numpy()


def interpret(builder, *inputs):
    """The outputs of a FusionDefinition or a jit function, as NumPy arrays."""
    fusion = builder.bind(inputs)
    check_invariants(fusion)
    return ops.evaluate(fusion, [to_numpy(x) for x in inputs])


def assert_close(results, expected, rtol=0.0, atol=0.0):
    """Shapes and dtypes too."""
    assert len(results) == len(expected)
    for result, wanted in zip(map(to_numpy, results), map(to_numpy, expected)):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if rtol:
            np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol, atol)
        else:
            np.testing.assert_array_equal(result, wanted)


def check(function, *inputs, **tolerances):
    """`function` must give under jit what it gives when PyTorch runs it."""
    returned = function(*inputs)
    expected = returned if isinstance(returned, tuple | list) else [returned]
    assert_close(interpret(fuser.jit(function), *inputs), expected, **tolerances)
