"""Calls inside PyTorch's captures, and a program's own graph."""

import copy
import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuser
from tests.on_gpu.card import (
    ON_CARD,
    PLACE,
    assert_index_is_reported,
    assert_near,
    both_frontends,
    compiled,
    forked,
    forked_inputs,
    graphed,
    indices,
    late_on,
    noise,
    side_stream,
    small_model,
)


@pytest.mark.fresh
def test_the_first_call_of_a_process_can_be_captured():
    fast, (x, y) = fuser.jit(forked), forked_inputs()
    replay = graphed(lambda: fast(x, y), warm_calls=0)
    for _ in range(3):
        fast(x.normal_() + 1, y.normal_() + 1)
        assert_near(replay(), forked(x, y))


def test_a_graph_outlives_the_function_that_it_called():
    def accumulate(total, x, weight):
        total += (x.sin() @ weight).sum(0)

    total, x, weight = torch.zeros(24, device=PLACE), noise(96, 40), noise(40, 24)
    functions = [fuser.jit(accumulate)]
    replay = graphed(lambda: functions[0](total, x, weight))
    if ON_CARD:
        functions.clear()
    gc.collect()
    total.zero_()
    for turn in range(4):
        fuser.jit(lambda x, turn=turn: x + (turn + 0.5))(
            x
        )  # its code might take the old one's place
        replay()
    assert_near(total, 4 * (x.sin() @ weight).sum(0))


def test_a_capture_survives_a_compile_while_many_kernels_wait_to_be_unloaded():
    x = noise(128)
    for number in range(40):
        fuser.jit(lambda x, factor=number + 1.5: x * factor)(x)
    before, inside = fuser.jit(lambda x: x - 77), fuser.jit(lambda x: x - 78)
    gc.collect()
    before(x)
    assert_near(graphed(lambda: inside(x), warm_calls=0)(), x - 78)


@both_frontends
def test_each_replay_draws_another_mask(wrap):
    function, x = wrap(lambda x: F.dropout(x * 2, 0.5)), torch.ones(200, 300, device=PLACE)
    replay = graphed(lambda: function(x))
    masks = [replay() == 0 for _ in range(3)]
    assert all(abs(mask.float().mean() - 0.5) < 0.02 for mask in masks), "it did not drop half"
    assert not any(torch.equal(*pair) for pair in itertools.combinations(masks, 2)), "equal masks"


def test_replays_check_their_indices_and_go_on_after_a_bad_one():
    def look_up(ids, table):
        return F.embedding(ids, table) - 1

    fast, ids, table = fuser.jit(look_up), indices(700, 6, 20), noise(700, 48)
    replay = graphed(lambda: fast(ids, table))
    for _ in range(2):
        ids.random_(700)
        assert_near(replay(), look_up(ids, table))
        ids[2, 5] = 1 << 30
        assert_index_is_reported(replay, lambda: fast(ids % 700, table))


def test_a_whole_training_step_is_one_graph():
    model = nn.Sequential(nn.Embedding(40, 96), small_model(nn.Linear(96, 40))).to(PLACE)
    eager, ids, labels = copy.deepcopy(model), indices(40, 56), indices(40, 56)
    loss_of = compiled(lambda ids, labels: F.cross_entropy(model(ids), labels))

    def descend(owner, loss):
        weights = list(owner.parameters())
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            torch._foreach_sub_(weights, gradients, alpha=0.125)
        return loss.detach()

    replay = graphed(lambda: descend(model, loss_of(ids, labels)))
    eager.load_state_dict(model.state_dict())
    for _ in range(3):
        expected = descend(eager, F.cross_entropy(eager(ids.random_(40)), labels.random_(40)))
        assert_near(replay(), expected)
    assert_near(list(model.parameters()), list(eager.parameters()))


@pytest.mark.card
def test_a_programs_own_graph_replays_on_the_current_stream():
    inputs, stream = forked_inputs(), side_stream()
    graph = fuser.jit(forked).compile(*inputs).capture(*inputs)
    for _ in range(3):
        values = forked_inputs()
        torch.cuda.empty_cache()  # which must not take the graph's memory
        with late_on(stream):
            torch._foreach_copy_(inputs, values)
            results = [x.clone() for x in graph.replay()]
        assert_near(results, forked(*values))
