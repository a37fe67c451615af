"""A short sweep, which fails on a cliff. Estimates are deterministic, so it times nothing."""

import pytest

from tools.sweep import KINDS, draw, judge

CLIFF = 2.5  # times the limit


@pytest.mark.parametrize("kind", KINDS)
def test_no_schedule_is_far_from_the_limit(kind):
    for seed in range(3):
        case = draw(kind, seed)
        result = judge(case.function, case.inputs(filled=False))

        assert 0.4 < result.ratio < CLIFF, "\n".join([str(case), *result.kernel_lines()])
