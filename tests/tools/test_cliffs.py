"""A short sweep, which fails on a cliff. Estimates are deterministic, so it times nothing."""

import pytest
import torch

from tools.sweep import KINDS, draw, judge, kinds

CLIFF = 2.5  # times the limit


@pytest.mark.parametrize("kind", KINDS)
def test_no_schedule_is_far_from_the_limit(kind):
    for seed in range(2 if KINDS[kind].__module__ == kinds.__name__ else 1):
        case = draw(kind, seed)
        result = judge(case.function, case.inputs(filled=False))

        report = "\n".join([str(case), *result.kernel_lines()])
        assert 0.4 < result.ratio < CLIFF, report


@pytest.mark.parametrize(
    "name",
    [
        "filter_gradient:80010",  # so long that its taps once took a pass each
        "filter_gradient:79001",  # strided, along odd rows
        "interpolation:80004",
        "interpolation_backward:80008",
        "depthwise:81008",
        "unequal_cat:79005",
    ],
)
def test_a_former_cliff(name):
    kind, seed = name.split(":")
    case = draw(kind, int(seed))

    assert judge(case.function, case.inputs(filled=False)).ratio < CLIFF


@pytest.mark.parametrize("shape", [(4, 4756, 256, 64), (64, 96, 282, 60), (3, 50_000, 2, 128)])
def test_few_symbolic_results_of_a_long_sum_are_divided_like_static_ones(shape):
    x = torch.empty(shape, dtype=torch.bfloat16)
    static, symbolic = (judge(lambda x: x.float().sum((1, 2)), [x], each) for each in (False, True))

    assert symbolic.estimate.seconds < CLIFF * static.estimate.seconds


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_thread_with_an_odd_column_of_its_own_keeps_memory_busy(dtype):
    x = torch.empty(1275, 93_671, dtype=dtype)

    assert judge(lambda x: x.float().sum(0), [x]).ratio < 1.3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_product_is_tiled_along_the_axes_that_a_reshape_merged(dtype):
    x, w = torch.empty(4, 512, dtype=dtype), torch.empty(8, 1024, 512, dtype=dtype)

    assert judge(lambda x, w: ((w * 2).reshape(-1, 1, 512) * x).sum(-1), [x, w]).ratio < 1.3
