"""Scans are kernels, on both devices and from every front end."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from fuser import FusionDefinition, ParallelType
from fuser.errors import ScheduleError
from fuser.lower.verify import verify
from fuser.runtime import CpuDevice, host_target
from tests.fuzz import scans
from tests.ops.running import noise
from tests.pytorch.comparing import Compiled, check_training

MANY_CORES = CpuDevice(replace(host_target(), processors=16, parallel_work=256))


def whole(*shape):
    return (noise(*shape) * 2).round()


def kernels_of(function, x, device, **tolerances):
    """How many it takes, once the results are checked. None is a library call."""
    jitted = fuser.jit(function, device=device)
    assert_close(jitted(x), function(x), equal_nan=True, **tolerances)
    program = jitted.compile(x)
    assert len(program.plan.steps) == len(program.kernels)
    return len(program.kernels)


def from_the_end(x, dim):
    return x.flip(dim).cumsum(dim).flip(dim)


FUSED = {
    "softmax": (lambda x: x.softmax(1).cumsum(1), (3, 700)),
    "columns": (lambda x: F.logsigmoid(x).cumsum(0).exp(), (37, 21)),
    "short rows": (lambda x: x.cumsum(1) * 2, (70, 3)),
    "count": (lambda x: (x.abs().cumsum(1) < 100).sum(1), (3, 300)),
    "exclusive": (lambda x: F.pad(x.cumsum(1)[:, :-1], (1, 0)), (3, 131)),
    "from the end": (lambda x: from_the_end(x + 1, 1), (3, 131)),
    "twice": (lambda x: torch.cat([x, -x], 1).cumsum(1).cumsum(1), (3, 40)),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_scan_fuses_with_its_neighbours(name, device):
    function, shape = FUSED[name]
    assert kernels_of(function, whole(*shape), device) == 1


def test_what_needs_other_loops_is_cut_off(device):
    def function(x):
        rows = x.cumsum(1)
        return rows.cumsum(0), rows - rows[:, -1:], rows.amax(0), from_the_end(rows, 1)

    assert kernels_of(function, whole(13, 13), device) > 1


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.cumsum(0), (17001,)),
        (lambda x: from_the_end(x, 0), (1301, 3)),
        (lambda x: x.logcumsumexp(0), (17001,)),
    ],
)
def test_a_scan_of_few_rows_is_divided(function, shape, device):
    assert kernels_of(function, whole(*shape), MANY_CORES if device == "cpu" else device) == 3


@pytest.mark.parametrize(
    ("shape", "dtype", "kernels"),
    [((2, 200, 5), torch.float32, 1), ((1, 1029, 7), torch.float32, 3)],
)
def test_a_gpu_moves_narrow_columns_as_whole_rows(shape, dtype, kernels):
    def function(x):
        return x.float().cumsum(1).to(dtype)

    x = whole(*shape).to(dtype)
    assert kernels_of(function, x, "sim", rtol=0, atol=0) == kernels
    last = fuser.jit(function).compile(x, device="sim").kernels[-1]
    assert last.params.nests[0].tiling.loops[-1].parallel is ParallelType.unroll
    assert kernels == 1 or any(array.shared for array in last.ir.arrays)


@pytest.mark.parametrize("function", [lambda x: x.cumsum(1), lambda x: from_the_end(x, 1)])
@pytest.mark.parametrize("symbolic_axes", [[], [(0, 1)]])
def test_the_warps_of_an_odd_row_exchange_their_totals_once(function, symbolic_axes):
    x = whole(2, 3001)
    program = fuser.jit(function).compile(x, device="sim", symbolic_axes=symbolic_axes)
    assert_close(program(x)[0], function(x), rtol=0, atol=0)
    assert program.kernels[0].source.count("= post<") == 1 + len(symbolic_axes)  # and in a tail


def test_a_transpose_has_a_kernel_of_its_own():
    x, machine = whole(20, 24), CpuDevice(replace(host_target(), processors=1, parallel_work=256))
    assert kernels_of(lambda x: x.cumsum(1), x.t(), machine) == 2
    assert kernels_of(lambda x: x.cumsum(1).t().contiguous(), x, machine) == 2


def test_types(device):
    def function(small):
        flags, x = small > 99, small.bfloat16() / 256
        return (
            flags.cumsum(-1),
            small.cumsum(0, dtype=torch.int8),
            (x * 4).cumsum(-1, dtype=torch.int32),
            torch.ones_like(flags).cumsum(-1, dtype=torch.bfloat16),
            x.cumsum(-1),
            flags.cummin(-1).values,
        )

    kernels_of(function, noise(2, 300, dtype=torch.int32).to(torch.uint8), device, rtol=0, atol=0)


def test_special_values(device):
    x = whole(5, 70)
    x[0, 9] = x[0, 40] = torch.nan
    x[1, :33], x[2, 20], x[2, 50] = -torch.inf, torch.inf, torch.inf
    x[3, 0], x[3, 1:] = 0, 1e4

    def function(x):
        return x.cumsum(1), x[3:].cumprod(1), *x.cummax(1), x.logcumsumexp(1)

    kernels_of(function, x, device)
    zeros = -torch.zeros(2, 5)
    assert not fuser.jit(lambda x: x.cumsum(1), device=device)(zeros).signbit().any()
    assert np.signbit(fuser.jit(lambda x: x.cumsum(1), device=device)(zeros.numpy())).all()


@pytest.mark.parametrize("machine", ["cpu", MANY_CORES])
def test_a_cpu_rounds_each_sum_once(machine):
    x = torch.full((100_000,), 0.1)
    kernels_of(lambda x: x.cumsum(0), x, machine, rtol=0, atol=0)


def test_gradients_with_zeros(device):
    def function(x):
        return x.cumprod(-1), x.cumprod(0), x.cumsum(1)

    x = 1 + noise(3, 5) / 9
    x[0, 0] = x[1, 1] = x[1, 3] = x[2, -1] = 0
    check_training(compiled := Compiled(function, options={"device": device}), x.requires_grad_())
    assert not any("cum" in name for name in compiled.report.left)


def by_hand(x, schedule):
    with FusionDefinition() as fd:
        total = fd.ops.cumsum(fd.from_pytorch(x), 1)
        fd.add_output(result := fd.ops.neg(total))
    schedule(fd.sched, result)
    fd.sched.propagate_to_inputs()
    fd.sched.inline_most()
    return fd


def test_a_manual_schedule(device):
    def schedule(sched, tv):
        for factor in (2, 8, 3):
            sched.split(tv, 1, factor)
        sched.parallelize(tv, 0, ParallelType.grid_x)
        sched.parallelize(tv, 3, ParallelType.block_x)
        sched.parallelize(tv, 4, ParallelType.vectorize)

    x = whole(3, 101)
    assert_close(by_hand(x, schedule).compile([x], device)(x)[0], -x.cumsum(1))


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (lambda s, tv: s.merge(tv, 0), "merge its axis"),
        (lambda s, tv: s.parallelize(tv, 1, ParallelType.grid_x), "among blocks"),
        (lambda s, tv: (s.split(tv, 1, 2), s.reorder(tv, {1: 2})), "in order"),
        (lambda s, tv: s.parallelize(tv, 1, ParallelType.block_x), "by shuffles"),
    ],
)
def test_a_schedule_that_upsets_the_order_is_refused(schedule, reason):
    x = whole(3, 12)
    with pytest.raises(ScheduleError, match=reason):
        by_hand(x, schedule).compile([x], "sim")


@pytest.mark.parametrize("seed", range(4))
def test_random_scans(seed):
    scans.check(seed, "cpu" if seed % 3 else "sim")


def test_the_totals_of_a_divided_logcumsumexp_are_a_state_of_one_member():
    x = torch.randn(24576)
    machine = CpuDevice(replace(host_target(), processors=3, parallel_work=1024))
    program = fuser.jit(lambda x: x.logcumsumexp(0)).compile(x, device=machine)

    assert len(program.kernels) == 3
    for kernel in program.kernels:
        verify(kernel.ir)
    torch.testing.assert_close(program(x)[0], x.double().logcumsumexp(0).float())
