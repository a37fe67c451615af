"""What eager refuses, the compiled function refuses, and it does not blame fuser."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fuser.pytorch import RegionError, programs
from tests.pytorch.comparing import Compiled


def shift(x):
    x[1:] = x[:-1]
    return x


def asserts(x):
    torch._assert((x > 2).all(), "too small")
    return x + 1


REFUSED = {
    "zero divisor": lambda x, n: n // n,
    "bound overflows": lambda x, n: n.char().clamp(0, 255),
    "pad overflows": lambda x, n: F.pad(x.half(), (1, 1), value=1e9),
    "entropy of no probability": lambda x, n: F.binary_cross_entropy(x + 1, x),
    "entropy of two types": lambda x, n: F.binary_cross_entropy(x, x.double()),
    "celu without alpha": lambda x, n: F.celu(x, 0),
    "negative beta": lambda x, n: F.smooth_l1_loss(x, x, beta=-1),
    "integer hardswish": lambda x, n: F.hardswish(n),
    "narrow labels": lambda x, n: F.nll_loss(x, n.int() * 0),
    "overlapping copy": lambda x, n: shift(x * 2),
    "write to an expanded tensor": lambda x, n: (x * 2)[:1].expand(3, 4).add_(1),
    "assert": lambda x, n: asserts(x),
    "assert without a message": lambda x, n: (torch._assert_async(x.sum() < 0), x + 1)[1],
    "unused lookup": lambda x, n: (F.embedding(n, x), x + 1)[1],
    "unused quotient": lambda x, n: (n % n, x + 1)[1],
    "unused loss": lambda x, n: (F.cross_entropy(x, n), x + 1)[1],
    "unused draw": lambda x, n: (torch.bernoulli(x + 1), x + 1)[1],
    "unused rows": lambda x, n: x[n][:1] * 2,
}


@pytest.mark.parametrize("name", REFUSED)
def test_eagers_errors_are_kept(name):
    x, n = torch.rand(3, 4, requires_grad=name.startswith("unused")), torch.tensor([0, 9, 1])
    with pytest.raises((RuntimeError, IndexError, AssertionError)) as eager:
        REFUSED[name](x, n)
    with pytest.raises((eager.type, RuntimeError)) as ours:
        Compiled(REFUSED[name])(x, n)
    assert not isinstance(ours.value, RegionError | torch._dynamo.exc.TorchDynamoException)


def test_an_unused_lookup_is_not_repeated_in_backward():
    compiled = Compiled(lambda x, n: (F.embedding(n, x), x * 2)[1])
    compiled(torch.rand(3, 4, requires_grad=True), torch.tensor([1])).sum().backward()
    assert compiled.report.forward.fused["aten.embedding"] == 1
    assert list(compiled.report.backward.fused + compiled.report.backward.left) == ["aten.mul"]


def test_unused_work_that_cannot_fail_is_dropped():
    compiled = Compiled(lambda x: (x.sin() / x, x * 2)[1])
    compiled(torch.ones(3))
    assert list(compiled.report.fused + compiled.report.left) == ["aten.mul"]


def test_an_error_that_comes_with_a_size_leaves_other_sizes_alone():
    def f(x):
        x[2 : len(x) // 2 + 2] = x[: len(x) // 2]

    compiled, x = Compiled(f, dynamic=True), torch.arange(4.0)
    with pytest.raises(RuntimeError, match="single memory location"):
        compiled(torch.arange(8.0))
    compiled(x)
    assert x.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError])
def test_running_out_of_memory_is_no_fault_of_a_region(error, monkeypatch):
    def run_out(*arguments):
        raise error("no memory")

    compiled, x = Compiled(lambda x: x.sin()), torch.randn(3)
    compiled(x)
    (region,) = compiled.report.regions
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(region.runner, "launch", lambda *_: False)
        patch.setattr(region.runner._shared, "entries", ((run_out, None, None),))
        compiled(x)
    assert_close(compiled(x), x.sin())


def test_a_result_too_large_for_the_host_is_no_fault_of_a_region():
    with pytest.raises((RuntimeError, MemoryError), match=r"(?i)memory|allocate") as caught:
        Compiled(lambda x: x.expand(1 << 24, 1 << 24, 1) + 1)(torch.ones(1))
    assert not isinstance(caught.value, RegionError)


def test_what_the_translation_refuses_is_eagers_error_or_fusers(monkeypatch):
    def refuse(*arguments):
        raise ValueError("sabotaged")

    programs._programs_for.cache_clear()
    monkeypatch.setattr(programs, "bind", refuse)
    x = torch.tensor([0, 5])
    with pytest.raises(IndexError, match="out of range"):
        Compiled(lambda x: x.index_select(0, x) + 1)(x)
    with pytest.raises(RegionError, match="sabotaged"):
        Compiled(lambda x: x.add_(1))(x)
    assert x.tolist() == [0, 5]
