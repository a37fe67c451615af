"""`Program.estimate`, and the estimate in a profile."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fuser
from fuser.errors import DeviceError

RATE = 3.05e12  # of a copy on an H100, in bytes a second


def add(x, y):
    return x + y


def test_a_gigabyte_is_estimated_without_being_touched():
    x = torch.empty(1 << 14, 1 << 14)
    estimate = fuser.jit(add).compile(x, torch.empty_like(x), device="sim").estimate()

    (kernel,) = estimate.kernels
    assert kernel.seconds == pytest.approx(3 * x.nbytes / RATE, rel=0.03)
    assert kernel.limit == "bandwidth"
    assert 1e-6 < estimate.seconds - kernel.seconds < 2e-6
    assert "estimate" in str(estimate) and "H100" in str(estimate)


@pytest.mark.parametrize(
    ("view", "share"),
    [(lambda x: x[:, :1024], 1 / 4), (lambda x: x[:, ::2], 1), (lambda x: x[:1].expand_as(x), 0)],
    ids=["a slice", "every other", "expanded"],
)
def test_a_view_costs_the_sectors_that_it_reaches(view, share):
    whole = torch.empty(1 << 15, 4096)
    x = view(whole)
    (kernel,) = fuser.jit(lambda x: x * 2).compile(x, device="sim").estimate().kernels

    (result,) = fuser.jit(lambda x: x * 2).compile(x, device="sim").plan.results
    written = 4 * np.prod([n.arg for n, step in zip(result.shape, result.strides) if step.arg])
    assert kernel.parts["memory"] == pytest.approx(
        (share * whole.nbytes + written) / RATE, rel=0.05, abs=1e-7
    )


def test_a_gather_reads_its_rows_and_not_the_table():
    table, ids = torch.empty(1 << 18, 1024), torch.empty(1 << 14, dtype=torch.int64)
    program = fuser.jit(F.embedding).compile(ids, table, device="sim")

    assert program.estimate().seconds == pytest.approx(2 * 4096 * len(ids) / RATE, rel=0.15)


def test_a_profile_estimates_the_sizes_that_it_was_given():
    small, large = np.ones((8, 256), np.float32), np.ones((2048, 256), np.float32)
    axes = [(0, 0), (1, 0)]
    program = fuser.jit(add).compile(large, large, device="sim", symbolic_axes=axes)

    profile = program.profile(small, small)

    assert profile.estimate.seconds < program.estimate().seconds
    assert program.profile(large, large).estimate == program.estimate()
    assert "An estimate for an H100, not a measurement" in str(profile)


def test_only_the_simulator_estimates():
    x = np.ones(8, np.float32)
    program = fuser.jit(add).compile(x, x, device="cpu")

    assert program.profile(x, x).estimate is None
    with pytest.raises(DeviceError, match='compile for "sim"'):
        program.estimate()


def test_a_program_with_no_work_takes_no_time():
    x = np.ones((0, 8), np.float32)
    assert fuser.jit(add).compile(x, x, device="sim").estimate().seconds == 0
