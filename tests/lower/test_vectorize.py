"""How accesses are covered and tails are guarded, seen in the kernel IR."""

from dataclasses import replace

import numpy as np
import pytest

import fuser
from fuser.lower.kernel import roots
from fuser.lower.passes import lower, lower_by_stages
from fuser.lower.verify import verify
from fuser.scheduler import partition
from fuser.symbolic import TRUE, Op
from fuser.target import H100, Target

MASKED = Target("x86-64-v4", vector_bytes=64, masked_bytes=1)
UNMASKED = replace(MASKED, masked_bytes=None)


def scheduled(function, target, *inputs):
    (part,) = partition(fuser.jit(function).bind(inputs), target).kernels
    return part


def accesses(op, function, target, *inputs):
    kernel = lower(scheduled(function, target, *inputs), target)
    return [x for x in roots(kernel.body) if x.op is op]


def zeros(*shape):
    return np.zeros(shape, np.float32)


def swap_pairs(x):
    return fuser.stack([x[1::2], x[0::2]], -1).flatten()


@pytest.mark.parametrize(("target", "lanes"), [(MASKED, [32]), (H100, [4])])
def test_even_and_odd_elements_are_loaded_together(target, lanes):
    loads = accesses(Op.LOAD, swap_pairs, target, zeros(4096))
    stores = accesses(Op.STORE, swap_pairs, target, zeros(4096))

    assert [x.lanes for x in loads] == lanes
    assert all(x.operands[1].lanes == 1 and x.lanes > 1 for x in stores)


@pytest.mark.parametrize(("target", "tail"), [(MASKED, (8, False)), (UNMASKED, (5, True))])
def test_a_constant_tail_is_masked_or_else_narrow(target, tail):
    stores = accesses(Op.STORE, lambda x: -x, target, zeros(37))
    found = sorted(((x.lanes, x.operands[3] is TRUE) for x in stores), reverse=True)
    assert found == [(16, True), (16, True), tail]


@pytest.mark.parametrize("target", [MASKED, H100])
def test_whole_tiles_run_with_no_gate(target):
    stores = accesses(Op.STORE, lambda x: -x, target, zeros(100_003))
    assert stores[0].lanes > 1
    assert stores[0].operands[3] is TRUE
    assert stores[-1].operands[3] is not TRUE


@pytest.mark.parametrize(("start", "widths"), [(4, [4, 4]), (2, [2, 2, 4]), (1, [1, 1, 2, 4])])
def test_each_cuda_access_is_as_wide_as_its_own_alignment(start, widths):
    loads = accesses(Op.LOAD, lambda x, y: x[start:][:512] + y, H100, zeros(600), zeros(512))
    assert sorted(x.lanes for x in loads) == widths


@pytest.mark.parametrize("step", [2, 3, 8, 9, 50, -1, -3])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 300])
def test_strided_lanes_stay_inside_the_array(step, length, device):
    x = np.arange((length - 1) * abs(step) + 1, dtype=np.float32)[::step]
    np.testing.assert_array_equal(fuser.jit(lambda x: -x, device=device)(x), -x)


@pytest.mark.parametrize("target", [MASKED, UNMASKED, H100])
def test_the_kernel_is_valid_after_every_pass(target):
    def function(x, y):
        return fuser.exp(fuser.pad(swap_pairs(x), [3, 0])) + y, x.bfloat16()[::3]

    calc = scheduled(function, target, zeros(1002), zeros(5, 1005))
    stages = dict(lower_by_stages(calc, target, "kernel"))

    for kernel in stages.values():
        verify(kernel)
    assert len(stages) > 5


@pytest.mark.parametrize("length", [9, 10, 11, 18, 34])
def test_a_short_tail_survives_a_cast(length):
    x = np.arange(length) + 5
    np.testing.assert_array_equal(fuser.jit(lambda x: x.double())(x), x)
