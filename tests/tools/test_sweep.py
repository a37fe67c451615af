"""The sweep finds cliffs, and its cases can be drawn again."""

import sys

import pytest
import torch

import fuser
from tools.sweep import draw, judge
from tools.sweep.__main__ import main


def test_a_bad_schedule_is_a_cliff():
    """One thread goes down each of 64 columns."""
    x = torch.empty(1 << 19, 64)
    good = judge(lambda x: x.sum(0), [x])

    class Serial(fuser.FusionDefinition):
        def definition(self):
            self.total = self.ops.sum(self.from_pytorch(x), [0])
            self.add_output(self.total)

        def schedule(self):
            self.sched.parallelize(self.total, 1, fuser.ParallelType.block_x)

    program = Serial().compile([x], "sim")

    assert program.estimate().kernels[0].limit == "too few blocks"
    assert program.estimate().seconds > 100 * good.limit


def test_a_case_is_drawn_again_from_its_name_and_is_right():
    case = draw("batch_norm_backward_nhwc", 1, largest=1e5)
    assert str(case) == str(draw("batch_norm_backward_nhwc", 1, largest=1e5))

    torch.manual_seed(0)
    inputs = case.inputs()
    assert inputs[0].is_contiguous(memory_format=torch.channels_last)
    results = fuser.jit(case.function, device="sim")(*inputs)
    torch.testing.assert_close(results, case.function(*inputs), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--count 2 --kind row_sum", ["against the limit", "row_sum:1", "within 1.3x"]),
        ("softmax:3 --symbolic --source", ["against static sizes", "__global__"]),
        ("--peers row_sum_8192", ["inductor's 43.6", "geometric mean of 1"]),
    ],
)
def test_the_tool_says_that_it_estimates(arguments, words, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sweep", *arguments.split()])
    main()

    printed = capsys.readouterr().out
    assert all(x in printed for x in ["Estimated", *words])


@pytest.mark.parametrize("arguments", ["--kind nothing", "softmax", "--count 0", "--peers nothing"])
def test_the_tool_refuses_what_it_does_not_know(arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["sweep", *arguments.split()])
    with pytest.raises(SystemExit):
        main()
