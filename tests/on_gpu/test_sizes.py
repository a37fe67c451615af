"""Sizes that the simulator is too slow for, where indices overflow and races show."""

import torch

import fuser
from tests.on_gpu.card import PLACE, assert_near, both_frontends, large, noise

LENGTH = 8192
ROWS = large((1 << 18) + (1 << 12))  # with which there are over 2^31 elements
SLAB = 2048  # rows that eager PyTorch takes at once, as it widens them all to 64 bits


def random_bytes(rows):
    x = torch.empty(rows, LENGTH, dtype=torch.int8, device=PLACE)
    for slab in x.split(SLAB):
        slab.random_(-40, 40)
    return x


def test_pointwise_past_31_bits_after_a_kernel_with_32_bit_indices():
    function = fuser.jit(lambda x: 3 * x.flip(0) - 1)
    for rows in (32, 80, ROWS):
        x = random_bytes(rows)
        result = function(x)
    last = x[-4:].clone()
    fuser.jit(lambda x: x.mul_(3).sub_(1))(x)

    assert_near(x[-4:], 3 * last - 1)
    for start in range(0, ROWS, SLAB):
        mirrored = x[max(0, ROWS - start - SLAB) : ROWS - start].flip(0)
        assert torch.equal(result[start : start + SLAB], mirrored), f"after row {start}"


def test_reductions_past_31_bits():
    x = random_bytes(ROWS)
    x[-1, -5] = 99
    rows = torch.cat([slab.sum(1) for slab in x.split(SLAB)])
    columns = sum(slab.sum(0) for slab in x.split(SLAB))

    assert_near(fuser.jit(lambda x: x.sum(1))(x), rows)
    assert_near(fuser.jit(lambda x: x.sum(0))(x), columns)
    assert_near(fuser.jit(lambda x: x.sum())(x), rows.sum())
    assert fuser.jit(lambda x: x.argmax())(x).item() == x.numel() - 5, "argmax"


def test_gathers_views_and_transposes_past_31_bits():
    x, rows = random_bytes(ROWS), [ROWS - 1, 0, ROWS - 77]
    picks = torch.tensor(rows, dtype=torch.int32, device=PLACE)
    gathered = fuser.jit(lambda x, picks: x.index_select(0, picks))(x, picks)
    transposed = fuser.jit(lambda x: x.t().contiguous())(x)

    assert_near(gathered, torch.stack([x[row] for row in rows]))
    assert_near(fuser.jit(lambda x: x - 1)(x[:, 9]), x[:, 9] - 1)
    for band in (slice(32), slice(5000, 5032), slice(-32, None)):
        assert torch.equal(transposed[band], x[:, band].t()), f"the columns {band}"


def test_more_blocks_than_a_grids_second_axis_takes():
    long, many = large((1 << 22) + 5), large(66_000)
    for function, shape in (
        (lambda x: x.softmax(1), (long, 7)),
        (lambda x: x.log_softmax(1), (2, long)),
        (lambda x: x.t().contiguous(), (long, 5)),
        (lambda x: x.t().contiguous(), (5, long)),
        (lambda x: x.mT.contiguous(), (many, 20, 35)),
        (lambda x: x.sum(1), (many, 36, 11)),
    ):
        x = noise(*shape)
        assert_near(fuser.jit(function)(x), function(x))


@both_frontends
def test_misaligned_inputs_after_aligned_ones(wrap):
    def rotate(x):
        return x - 2 * torch.cat([x[:, 64:], -x[:, :64]], 1)

    fast, memory = wrap(rotate), noise(400 * 140, dtype=torch.half)
    for offset, pitch in [*((n, 128) for n in (0, 8, 4, 2, 1)), (0, 132), (0, 129)]:
        x = memory.as_strided((384, 128), (pitch, 1), offset)
        assert_near(fast(x), rotate(x), 2e-3)


def test_more_inputs_than_4_kb_of_parameters_hold():
    x = noise(560, 32)
    assert_near(fuser.jit(lambda rows: sum(rows[1:], rows[0]))(list(x)), x.sum(0))


def test_hundreds_of_outputs():
    def shifts(x):
        return [x + number for number in range(1, 281)]

    x = noise(32)
    assert_near(fuser.jit(shifts)(x), shifts(x))


@both_frontends
def test_updates_in_place_that_read_other_elements(wrap):
    for update in (
        lambda x: x[1:].copy_(x[:-1] - 1),
        lambda x: x[:, :-1].copy_(x[:, 1:].clone()),
        lambda x: x.copy_(x.t() * 4),
        lambda x: x.add_(x.flip(0)),
        lambda x: x.sub_(x[:1].clone()),
    ):
        x = noise(large(5120), large(5120))
        expected = x.clone()
        wrap(update)(x)
        update(expected)
        assert_near(x, expected, 0)


def test_reductions_over_many_blocks_give_the_same_bits_each_time():
    def statistics(x):
        return x.sum(), x.sum(0), x.var(0), x.logsumexp((0, 1)), (x - x.mean(0)).amax(1)

    fast, x = fuser.jit(statistics), noise(large(20_021), 1033) + 1
    first = fast(x)
    assert_near(first, [each.float() for each in statistics(x.double())], 1e-5)
    for _ in range(30):
        assert_near(fast(x), first, 0)
