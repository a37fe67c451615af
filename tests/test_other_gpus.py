"""Launches fit and fill GPUs that are smaller than an H100, whose limits come from the driver."""

import math
from dataclasses import replace

import pytest
import torch

import fuser
from fuser.runtime import SimDevice
from fuser.runtime.gpu.device import gpu_target
from fuser.runtime.gpu.drivers.bindings import BindingsDriver
from fuser.runtime.gpu.occupancy import occupancy
from fuser.target import A100, H100, RTX_4090, T4, WARP
from tests.standin import under_stand_in
from tools.workloads import WORKLOADS

CARDS = {"A100": A100, "RTX 4090": RTX_4090, "T4": T4}
# One for each form of launch.
NAMES = [
    *("swiglu", "qk_norm_rope", "rope_head80_partial", "transpose_add", "int8_matvec"),
    *("layer_norm", "window_softmax", "cross_entropy", "layer_norm_backward", "bias_gradient"),
]


@under_stand_in
def test_a_target_has_the_limits_that_the_driver_reports(cuda):
    usual = cuda.machine
    try:
        for card, capability, processors, l2_mib in (
            (H100, (9, 0), 132, 50),
            (A100, (8, 0), 108, 40),
            (RTX_4090, (8, 9), 128, 72),
            (T4, (7, 5), 40, 4),
        ):
            facts = {"capability": capability, "processors": processors, "l2_bytes": l2_mib << 20}
            cuda.machine = replace(usual, **facts)
            assert gpu_target(BindingsDriver(0).properties) == card
    finally:
        cuda.machine = usual


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", NAMES)
def test_a_workloads_launches_fit_the_card_and_fill_it(name, card, monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda shape, generator: torch.empty(shape))  # never read
    workload, target = WORKLOADS[name](), CARDS[card]

    kernels = workload.define().compile(workload.inputs, SimDevice(target)).kernels

    for kernel in kernels:
        binary, threads = kernel.executable.binary, math.prod(kernel.ir.block)
        resident = occupancy(target, threads, binary.registers, binary.shared_bytes).blocks
        assert f".target {target.name}" in binary.ptx and binary.spill_bytes == 0
        assert threads <= target.max_threads and binary.shared_bytes <= target.shared_bytes
        assert resident >= 1
        if kernel.bytes_moved > max(x.bytes_moved for x in kernels) / 4:
            blocks = math.prod(map(kernel.sizes.estimate, kernel.ir.grid))
            assert blocks >= target.processors
            # A warp for each of a multiprocessor's four schedulers, or all but one.
            assert min(resident, blocks // target.processors) * threads >= 3 * WARP


@pytest.mark.parametrize("card", CARDS)
def test_sums_that_are_divided_by_the_size_of_the_card_are_right(card):
    def sums(x):
        return x.sum(0), x.sum(1), x.sum()

    x = torch.randint(-9, 10, (1500, 56), dtype=torch.int32)
    torch.testing.assert_close(fuser.jit(sums, device=SimDevice(CARDS[card]))(x), sums(x))
