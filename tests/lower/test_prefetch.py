from dataclasses import replace

import numpy as np
import pytest
import torch

import fuser
from fuser.lower import passes
from fuser.lower.cpu.prefetch.sequential import prefetch
from fuser.lower.kernel import Hint, loops_in, roots
from fuser.lower.verify import verify
from fuser.runtime import CpuDevice
from fuser.runtime.cpu.llvm import default_target
from fuser.symbolic import Node, Op, split_constant
from fuser.target import CACHE_LINE


def exponential_passes(monkeypatch, function, x):
    """The hints of each innermost loop that computes a polynomial."""
    kernels = []
    monkeypatch.setattr(
        passes, "prefetch", lambda k, **how: kernels.append(prefetch(k, **how)) or kernels[-1]
    )
    cpu = CpuDevice(replace(default_target(), l2_bytes=1 << 20))
    torch.testing.assert_close(fuser.jit(function, device=cpu)(x), function(x))
    (kernel,) = kernels
    verify(kernel)
    bodies = [[s for s in each.body if isinstance(s, Node)] for each in loops_in(kernel.body)]
    register = default_target().vector_bytes // 4
    long = [
        x for x in bodies if sum(s.lanes for s in x if s.op in (Op.FMA, Op.MUL)) >= 16 * register
    ]
    assert long
    return [[s for s in body if s.op is Op.PREFETCH] for body in long]


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32))


@pytest.mark.parametrize("length", [1024, 4096])
def test_the_longest_pass_asks_for_the_row_to_be_written(monkeypatch, length):
    for hints in exponential_passes(monkeypatch, lambda x: x.softmax(-1), noise(256, length)):
        assert {hint.arg for hint in hints} == {Hint.read, Hint.write}


def test_a_second_pass_over_a_long_row_asks_for_the_next(monkeypatch):
    for hints in exponential_passes(monkeypatch, lambda x: x.logsumexp(-1), noise(256, 16384)):
        assert min(split_constant(hint.operands[1])[1] for hint in hints) == 16384


def test_the_many_rows_of_a_tile_share_the_room_for_hints():
    target = replace(default_target(), vector_bytes=32, l1_bytes=32 << 10, l2_bytes=1 << 20)
    function = fuser.jit(lambda a, b: (a + b.t()).contiguous(), device=CpuDevice(target))
    a, b = noise(136, 2008), noise(2008, 136)
    assert torch.equal(function(a, b), a + b.t())
    (kernel,) = function.compile(a, b).kernels
    hints = [x for x in roots(kernel.ir.body) if x.op is Op.PREFETCH and x.arg == Hint.write]
    distances = {split_constant(x.operands[1])[1] % 2008 * 4 for x in hints}
    assert CACHE_LINE <= min(distances) <= max(distances) <= target.l1_bytes // 4 // 16


@pytest.mark.parametrize(
    ("function", "has_hints"), [(torch.neg, False), (torch.ones_like, True), (torch.triu, True)]
)
def test_a_light_loop_has_hints_only_if_its_own_loads_cannot_run_ahead(function, has_hints):
    cpu = CpuDevice(
        replace(default_target(), processors=2, l2_bytes=1 << 18, has_string_stores=False)
    )
    (kernel,) = fuser.jit(function, device=cpu).compile(noise(512, 512).double()).kernels
    assert any(x.op is Op.PREFETCH for x in roots(kernel.ir.body)) == has_hints


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.bool, True),
        (torch.int8, -3),
        (torch.bfloat16, 1.5),
        (torch.float16, -0.0),
        (torch.float32, 0.1),
        (torch.int64, -(2**40)),
        (torch.float64, 0.1),
    ],
)
@pytest.mark.parametrize("length", [1 << 21, (1 << 21) + 37])
def test_a_long_run_of_a_constant_is_filled_to_its_end(dtype, value, length):
    x = torch.empty(length, dtype=dtype)
    program = fuser.jit(lambda x: torch.full_like(x, value)).compile(x)
    (kernel,) = program.kernels
    verify(kernel.ir)
    assert torch.equal(program(x)[0].view(torch.uint8), torch.full_like(x, value).view(torch.uint8))
    if length % 2 == 0 and 8 * x.nbytes <= default_target().l3_bytes:
        assert ("rep stos" in kernel.source) == default_target().has_string_stores
