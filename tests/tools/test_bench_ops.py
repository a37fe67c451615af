import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuser.pytorch.aten import table
from tools import bench_ops


@pytest.mark.parametrize("name", ["pow(2.4)", "max(0)", "gather"])
def test_both_contestants_are_timed(name):
    eager, ours = bench_ops.measure(bench_ops.CASES[name], torch.float32, (4, 32), rounds=1)
    assert eager > 0 and ours > 0


@pytest.mark.parametrize(
    ("ratios", "reported"),
    [([0.9], 0.9), ([1.5, 0.7, 1.4, 1.0, 0.9, 1.1], 1.0), ([1.05, 1.3, 0.8, 1.2, 1.4, 1.0], 1.2)],
)
def test_a_close_case_gets_the_median_of_fresh_operands(ratios, reported, monkeypatch):
    times = iter({"eager": 1.0, "fuser": x} for x in ratios)
    monkeypatch.setattr(bench_ops, "take_turns", lambda *_: next(times))
    monkeypatch.setitem(bench_ops.SIZES, "large", (4, 32))
    assert bench_ops.measure(bench_ops.CASES["neg"], torch.float32, (4, 32), 1) == [1, reported]


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(bench_ops.fuser, "jit", lambda function: torch.cos)
    with pytest.raises(AssertionError, match="not close"):
        bench_ops.measure(bench_ops.CASES["sin"], torch.float32, (4, 32), rounds=1)


LEFT_OUT = {
    "views": "alias broadcast_in_dim detach permute split split_with_sizes transpose unbind",
    "no elements": "empty empty_like scalar_tensor sym_numel sym_size",
    "integers": "gcd bitwise_and bitwise_not bitwise_or bitwise_xor",
    "shifts": "__lshift__ __rshift__ bitwise_left_shift bitwise_right_shift",
    "complex": "angle complex conj_physical _conj_physical polar view_as_complex view_as_real",
    "products": f"{table.PRODUCTS} attention _safe_softmax",
    "other spellings": "_unsafe_index _unsafe_index_put _unsafe_view circular_pad copy fill fma "
    "convert_element_type full interpolate interpolate_backward iota lift_fresh_copy new_full "
    "new_ones new_zeros ones rand randn true_divide zero zeros",
}


def test_the_sweep_reaches_each_op_of_the_backend_in_some_rank():
    def kind(overload):
        return re.sub(r"\dd|_$", "", str(overload).split(".")[1])

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reached.add(kind(op))
            return op(*args, **kwargs or {})

    reached = {kind(table.ATTENTION), kind(table.ATTENTION_BACKWARD)}
    for case in bench_ops.CASES.values():
        operands = bench_ops.operands_for(case, torch.float32, bench_ops.SIZES["small"])
        with Noting():
            case.function(*operands)
    left_out = " ".join(LEFT_OUT.values()).split()
    assert set(map(kind, table.ROWS)) - reached <= {kind(f"aten.{x}") for x in left_out}
