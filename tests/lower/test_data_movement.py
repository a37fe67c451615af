"""Streaming stores, prefetch of streams that hop, merged loads, and the tiles that they serve."""

import pytest
import torch

import fuser
from fuser.lower import hops, streaming
from fuser.lower.kernel import Hint, roots
from fuser.lower.verify import verify
from fuser.symbolic import Op


@pytest.fixture
def all_is_large(monkeypatch):
    for module, name in [(hops, "LARGE"), (streaming, "LARGE"), (streaming, "CACHED")]:
        monkeypatch.setattr(module, name, 0)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def checked(function, *inputs, symbolic_axes=()):
    """The one kernel of `function`, once it has given what PyTorch does."""
    program = fuser.jit(function).compile(*inputs, device="cpu", symbolic_axes=symbolic_axes)
    torch.testing.assert_close(program(*inputs)[0], function(*inputs))
    (kernel,) = program.kernels
    verify(kernel.ir)
    return kernel.ir


def nodes(kernel, op):
    return [x for x in roots(kernel.body) if x.op is op]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_lines_stream_without_being_fetched(dtype, all_is_large):
    kernel = checked(lambda x: x * 2, noise(256, 512, dtype=dtype))

    assert all(x.arg for x in nodes(kernel, Op.STORE))
    assert not any(x.arg == Hint.write for x in nodes(kernel, Op.PREFETCH))


def test_a_result_that_fits_in_cache_stays_there():
    kernel = checked(lambda x: x * 2, noise(512, 1024))
    assert not any(x.arg for x in nodes(kernel, Op.STORE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("width", [17, 24, 48, 49, 80, 96, 1000])
def test_rows_that_start_within_a_line_are_stored_safely(width, dtype, all_is_large):
    checked(lambda x, y: x + y, noise(37, width, dtype=dtype), noise(width, dtype=dtype))


def test_an_argument_that_is_overwritten_may_lie_anywhere(all_is_large):
    target, source = torch.zeros(4096 + 4)[4:], noise(4096)
    fuser.jit(lambda x, y: x.copy_(y * 2), device="cpu")(target, source)
    assert torch.equal(target, source * 2)


@pytest.mark.parametrize(
    ("shape", "symbolic_axes"), [((301, 9, 64), ()), ((301, 9, 64), [(0, 0)]), ((400, 333), ())]
)
def test_a_permuted_input_is_fetched_a_tile_ahead(shape, symbolic_axes, all_is_large):
    kernel = checked(
        lambda x: (x + 1).transpose(0, 1).contiguous(), noise(*shape), symbolic_axes=symbolic_axes
    )
    assert any(x.arg == Hint.read_later for x in nodes(kernel, Op.PREFETCH))


@pytest.mark.parametrize("shifts", [(3, 5), (-1, 18), (0, 7)])
def test_a_roll_of_long_runs_loads_each_from_one_place(shifts):
    kernel = checked(lambda x: torch.roll(x, shifts, (0, 1)), noise(17, 19, 64))
    assert len(nodes(kernel, Op.LOAD)) == len(nodes(kernel, Op.STORE))


def test_planes_share_the_loads_of_their_pixels():
    kernel = checked(lambda x: (x * 2).permute(2, 0, 1).contiguous(), noise(32, 32, 3))
    assert len(nodes(kernel, Op.LOAD)) < len(nodes(kernel, Op.STORE))
