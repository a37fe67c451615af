"""Training under torch.compile, where CUDA has ops, layouts and generators of its own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fuser.pytorch import report
from tests.on_gpu.card import (
    ON_CARD,
    PLACE,
    assert_near,
    assert_only_queues,
    both_frontends,
    compiled,
    indices,
    large,
    noise,
    small_model,
)


def trained_beside_eager(model, loss_of, tolerance, **options):
    """The compiled model, after two passes that agreed in loss, gradients and buffers."""
    model.zero_grad()
    eager = copy.deepcopy(model)
    fast = compiled(model, **options)
    for _ in range(2):
        loss, expected = loss_of(fast), loss_of(eager)
        loss.backward()
        expected.backward()
        assert_near(loss, expected, tolerance)
    ours, eagers = (
        [torch.cat([x.grad.flatten() for x in each.parameters()]), *each.buffers()]
        for each in (model, eager)
    )
    assert_near(ours, eagers, tolerance)
    return fast


def test_backward_with_symbolic_sizes():
    model = small_model(nn.RMSNorm(96), nn.Linear(96, 12))
    for rows in (48, 29):
        x, labels = noise(rows, 96), indices(12, rows)
        fast = trained_beside_eager(
            model, lambda m, x=x, y=labels: F.cross_entropy(m(x), y), 1e-4, dynamic=True
        )
    made = report(fast)
    assert made.forward.kernels and made.backward.kernels, str(made)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=str)
def test_autocast(dtype):
    model = small_model(nn.Softmax(-1), nn.Linear(96, 12), nn.LogSoftmax(-1))
    x, labels = noise(48, 96), indices(12, 48)

    def loss_of(model):
        with torch.autocast(PLACE, dtype):
            return F.nll_loss(model(x), labels)

    trained_beside_eager(model, loss_of, 4e-2)


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_convolutions_and_norms_in_training_and_then_in_inference(layout):
    norms = nn.BatchNorm2d(24), nn.SiLU(), nn.GroupNorm(4, 24)
    model = nn.Sequential(nn.Conv2d(8, 24, 3), *norms, nn.AvgPool2d(2))
    model.to(PLACE, memory_format=getattr(torch, layout))
    x = noise(6, 8, 22, 22).contiguous(memory_format=getattr(torch, layout))
    target = noise(6, 24, 10, 10)

    fast = trained_beside_eager(model, lambda m: F.mse_loss(m(x), target), 2e-3)

    model.eval()
    with torch.inference_mode():
        assert_near(fast(x), model(x), 1e-3)


def test_a_llama_with_the_gpus_fused_attention():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 384, "hidden_size": 256, "intermediate_size": 384}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes, **heads)
    model, ids = (
        transformers.LlamaForCausalLM(config).to(PLACE, torch.bfloat16),
        indices(384, 2, 48),
    )
    trained_beside_eager(model, lambda m: m(input_ids=ids, labels=ids).loss, 6e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float, 1e-3), (torch.bfloat16, 3e-2)])
def test_attention_drops_the_same_weights_in_both_passes(dtype, tolerance):
    @compiled
    def attend(q, k, v):
        return 2 * F.scaled_dot_product_attention(q.tanh(), k / 2, 3 * v, dropout_p=0.25)

    q, k, v, gradient = (noise(3, 2, 64, 64, dtype=dtype).abs() for _ in range(4))
    result = attend(*(x.requires_grad_() for x in (q, k, v)))
    result.backward(gradient)

    # For a map that is linear in v, <map(v), gradient> is <v, its transpose(gradient)>.
    forward, backward = result.float() * gradient, v.float() * v.grad
    assert_near(backward.sum((2, 3)), forward.sum((2, 3)), tolerance)


@pytest.mark.parametrize("where", ["inside", "around"])
def test_a_checkpoint_draws_its_mask_again(where):
    def block(x):
        return x * F.dropout(x * 5, 0.5)

    inner = block if where == "inside" else compiled(block)

    def checkpointed(x):
        return checkpoint(inner, x, use_reentrant=False)

    function = compiled(checkpointed, fullgraph=True) if where == "inside" else checkpointed
    masks = []
    for _ in range(2):
        x = (noise(192, 192).abs() + 1).requires_grad_()
        result = function(x)
        result.sum().backward()
        assert_near(x.grad, 2 * result / x)
        masks.append(result == 0)
    assert not torch.equal(*masks), "two steps had one mask"


@pytest.mark.parametrize(
    "options",
    [{"foreach": True}, {"foreach": False, "capturable": ON_CARD}],
    ids=["counts on the host", "counts on the GPU"],
)
def test_a_compiled_optimiser_agrees_and_never_waits(options):
    ours = [noise(*shape).requires_grad_() for shape in ((48, 33), (33,), (2, 3, 5))]
    eagers = copy.deepcopy(ours)
    fast, slow = (torch.optim.AdamW(each, lr=0.02, **options) for each in (ours, eagers))
    step = compiled(lambda: fast.step())
    for x in ours:
        x.grad = torch.empty_like(x)
    for _ in range(3):
        for x, twin in zip(ours, eagers):
            twin.grad = x.grad.normal_().clone()
        step()
        slow.step()
    assert_near(ours, eagers)
    assert_only_queues(step)


@both_frontends
def test_a_large_product_with_an_odd_side(wrap):
    x, weight = (noise(n, 1024, dtype=torch.bfloat16) for n in (large(2048), large(5000) + 1))
    result = (function := wrap(lambda x, weight: F.linear(x, weight).tanh()))(x / 32, weight)
    assert_near(result, F.linear(x / 32, weight).tanh(), 2e-2)
    assert result.is_contiguous()
    if wrap is compiled:
        assert report(function).fused["aten.constant_pad_nd"] == ON_CARD
