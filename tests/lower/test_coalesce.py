"""Tiles that go through shared memory. The simulator checks bounds, alignment and barriers."""

import pytest
import torch
from torch.nn import functional

import fuser
from fuser.lower.gpu import coalesce

F16, F32, F64 = torch.float16, torch.float32, torch.float64


def noise(*shape, dtype=F32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)


def run(function, *inputs):
    """The first kernel's counts, and the tensors that it stages, once its results are checked."""
    program = fuser.jit(function).compile(*inputs, device="sim")
    torch.testing.assert_close(program(*inputs)[0], function(*inputs))
    staged = {x.node.arg.split("_")[0] for x in program.kernels[0].ir.arrays}
    return program.profile(inputs).kernels[0], staged


def assert_coalesced(kernel):
    for traffic in kernel.tensors.values():
        read, written = traffic.sectors_read, traffic.sectors_written
        assert read.requested + written.requested == read.least + written.least
        assert {*traffic.loads, *traffic.stores} == {16}
    assert kernel.bank_conflicts == 0


@pytest.mark.parametrize("length", [9, 25, 49, 81, 197])
def test_odd_rows_are_normalised_from_a_tile(length):
    kernel, _ = run(lambda x: torch.softmax(x, -1), noise(64, length))
    assert {*kernel.tensors["T0"].loads} == {16}
    assert kernel.bank_conflicts == 0
    if length < 128:  # four longer rows may end in the middle of a sector
        assert_coalesced(kernel)


@pytest.mark.parametrize(
    ("dtype", "length", "seam"),
    [(F16, 80, 10), (F16, 96, 12), (F32, 24, 3), (F32, 40, 10), (F64, 12, 3), (torch.int8, 96, 12)],
)
def test_rows_whose_seams_split_vectors_are_turned_in_a_tile(dtype, length, seam):
    def turn(x):
        return torch.cat((-x[:, seam : 2 * seam], x[:, :seam], x[:, 2 * seam :]), -1)

    kernel, _ = run(turn, noise(64, length, dtype=dtype))
    assert_coalesced(kernel)


@pytest.mark.parametrize("start", [0, 1, 8, 13])
def test_a_tile_of_sliced_rows_reads_nothing_outside_its_array(start, monkeypatch):
    monkeypatch.setattr(coalesce, "RUINOUS", 0)

    def turn(x):
        return torch.cat((x[:, start + 10 : start + 80], x[:, start : start + 10]), -1)

    _, staged = run(turn, noise(64, 96, dtype=F16)[:, : start + 80])
    assert "T0" in staged


def test_planes_are_interleaved_and_parted():
    kernel, staged = run(lambda x: (x * 2).t().contiguous(), noise(1024, 3))
    assert staged == {"T0"}
    assert_coalesced(kernel)
    run(lambda x: (x * 2).t().contiguous(), noise(3, 1024))


@pytest.mark.parametrize(("rows", "is_staged"), [(1400, True), (200, False)])
def test_only_whole_blocks_are_staged(rows, is_staged):
    _, staged = run(lambda x: (x * 2).t().contiguous(), noise(rows, 3))
    assert bool(staged) == is_staged


def test_an_unaligned_input_is_not_staged():
    _, staged = run(lambda x: torch.softmax(x, -1), noise(64 * 49 + 1)[1:].view(64, 49))
    assert "T0" not in staged


def test_nests_share_their_tiles():
    def turn(q, k, scale):
        return tuple(functional.pad(x[..., :70] * scale, (10, 0)) for x in (q, k))

    inputs = noise(96, 80, dtype=F16), noise(32, 80, dtype=F16), noise(70, dtype=F16)
    program = fuser.jit(turn).compile(*inputs, device="sim")

    torch.testing.assert_close(tuple(program(*inputs)), turn(*inputs))
    (kernel,) = program.kernels
    assert 0 < kernel.executable.binary.shared_bytes <= 2 * 32 * 80 * 2
