"""Pieces of language models, written as their authors would, against eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import fuser
from tests.frontend.interpreting import BF16, noise

B, T, H, D, V = 2, 5, 4, 8, 11
CASES = {}


def case(*makers):
    """Each maker is a shape, or a function that gives the argument."""

    def register(function):
        CASES[function.__name__] = function, makers
        return function

    return register


def tokens():
    return torch.tensor([[3, 10, 0, 7, 7], [1, 2, 9, 4, 0]])


def lengths():
    return torch.tensor([3, 5])


def rotate_half(x):
    x1, x2 = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return torch.cat((-x2, x1), dim=-1)


@case((B, H, T, D), (B, 2, T, D), (V, D), (V, D), tokens)
def rope_by_position(q, k, cos, sin, position_ids, unsqueeze_dim=1):
    cos, sin = cos[position_ids].unsqueeze(unsqueeze_dim), sin[position_ids].unsqueeze(1)
    return (q * cos) + (rotate_half(q) * sin), (k * cos) + (rotate_half(k) * sin)


@case((B, T, H, D), (T, D // 2, 2))
def rope_in_pairs(x, freqs):
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    freqs = freqs.view(1, pairs.size(1), 1, pairs.size(3), 2)
    (a, b), (cos, sin) = pairs.unbind(-1), freqs.unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3).type_as(x)


@case((B, T, D), (T, D // 2), (T, D // 2))
def rope_by_assignment(x, cos, sin):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    out[..., 1::2] = x[..., 1::2] * cos + x[..., 0::2] * sin
    return out


@case((B, T, D))
def rope_with_its_own_tables(x, base=10000.0):
    dim = x.size(-1)
    inv_freq = 1.0 / (base ** (torch.arange(0, dim, 2, device=x.device).float() / dim))
    freqs = torch.outer(torch.arange(x.shape[1], dtype=inv_freq.dtype), inv_freq)
    emb = torch.cat((freqs, freqs), dim=-1)
    return x * emb.cos().to(x.dtype) + rotate_half(x) * emb.sin().to(x.dtype)


@case((B, T, D), (T, 4), (T, 4))
def partial_rope(x, cos, sin):
    rotated, passed = x.split([4, x.size(-1) - 4], dim=-1)
    sign = torch.where(torch.arange(4) < 2, -1.0, 1.0)
    return torch.cat([rotated * cos + rotated.roll(2, -1) * sign * sin, passed], -1)


@case(lambda: noise(B, T, D, dtype=BF16), lambda: noise(D, dtype=BF16))
def rms_norm(hidden, weight, eps=1e-6):
    dtype = hidden.dtype
    hidden = hidden.to(torch.float32)
    hidden *= torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + eps)
    return weight * hidden.to(dtype)


@case((B, T, D), (B, T, D), (D,), (D,))
def add_layer_norm(x, residual, weight, bias):
    h = x + residual
    y = h - h.mean(dim=-1, keepdim=True)
    y /= (h.var(dim=-1, unbiased=False, keepdim=True) + 1e-5).sqrt()
    return {"out": y.mul_(weight).add_(bias), "residual": h}


@case((B, H, T, D), (B, H, T, D))
def qk_norm(q, k):
    return F.normalize(q, dim=-1) @ (k / k.norm(dim=-1, keepdim=True)).transpose(-1, -2)


@case((B, T, 3 * H * D))
def causal_attention(qkv):
    b, t, c = qkv.size()
    q, k, v = (x.view(b, t, H, -1).transpose(1, 2) for x in qkv.split(c // 3, dim=2))
    att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    att = att.masked_fill(torch.tril(torch.ones(t, t)).view(1, 1, t, t) == 0, float("-inf"))
    return (F.softmax(att, dim=-1) @ v).transpose(1, 2).contiguous().view(b, t, c // 3)


@case((B, H, T, D), (B, 2, T, D), (B, 2, T, D), lambda: noise(T, T) > 0.8)
def grouped_attention(q, k, v, mask):
    attend = F.scaled_dot_product_attention
    return attend(q, k, v, is_causal=True, enable_gqa=True), attend(q, q, q, mask, scale=0.3)


@case((B, H, T, T), lengths)
def sliding_window_mask(scores, lengths, window=3):
    i = torch.arange(scores.shape[-1], device=scores.device)
    allowed = (i[None, :] <= i[:, None]) & (i[:, None] - i[None, :] < window)
    allowed = allowed & (i < lengths[:, None, None, None])
    return scores.masked_fill(~allowed, torch.finfo(scores.dtype).min).softmax(-1)


@case((B, H, T, T))
def alibi_and_soft_cap(scores, cap=30.0):
    _, heads, t, _ = scores.shape
    slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
    distance = (torch.arange(t) - torch.arange(t).unsqueeze(1)).abs()
    scores = torch.tanh(scores / cap) * cap
    scores -= slopes.view(-1, 1, 1) * distance
    return scores + torch.full((t, t), -math.inf).triu_(1)


@case((B, H, 9, D), (B, H, 2, D), lambda: 3)
def update_cache(cache, k, start):
    cache[:, :, start : start + k.size(2)] = k
    return cache[:, :, : start + k.size(2)].repeat_interleave(2, dim=1)


@case(tokens, (V, D), (9, D))
def embed(ids, table, places):
    return F.embedding(ids, table) * D**0.5 + places[: ids.size(1)]


@case(tokens)
def position_ids(ids):
    mask = ids.ne(0).int()
    return (mask.long().cumsum(-1) - 1).masked_fill_(mask == 0, 1)


@case((B, T, D), (12, D), (D, 6))
def swiglu(x, up, down):
    gate, value = F.linear(x, up).chunk(2, dim=-1)
    return F.linear(F.silu(gate) * value, down)


@case((T, D))
def moe_gate(logits, k=2):
    weights, experts = torch.topk(F.softmax(logits, dim=1, dtype=torch.float), k, dim=-1)
    weights /= weights.sum(dim=-1, keepdim=True)
    return torch.zeros_like(logits).scatter_(1, experts, weights), experts


@case((T, D))
def moe_balance_loss(logits):
    probs = logits.softmax(-1)
    load = F.one_hot(probs.argmax(-1), num_classes=logits.size(-1)).float().mean(0)
    return logits.size(-1) * torch.sum(load * probs.mean(0)) + logits.logsumexp(-1).square().mean()


@case((B, T, V), tokens)
def next_token_loss(logits, labels):
    logits, labels = logits[..., :-1, :].contiguous(), labels[..., 1:].clone()
    labels[labels == 0] = -100
    return F.cross_entropy(logits.view(-1, V), labels.view(-1), label_smoothing=0.1)


@case((B, T, V), (B, T, V), tokens)
def preference_loss(policy, reference, labels, beta=0.1):
    def logps(logits):
        return torch.gather(logits.log_softmax(-1), 2, labels.unsqueeze(2)).squeeze(2).sum(-1)

    chosen, rejected = logps(policy) - logps(reference)
    return -F.logsigmoid(beta * (chosen - rejected))


@case((T, V), (T, V), lambda: 2.0)
def distillation_loss(student, teacher, tau):
    soft = F.softmax(teacher / tau, dim=-1)
    return F.kl_div(F.log_softmax(student / tau, dim=-1), soft, reduction="batchmean") * tau**2


@case((T, V), lambda: tokens()[0])
def accuracy(logits, target):
    picked = logits[torch.arange(len(target)), target]
    return (logits.argmax(dim=-1) == target).float().mean(), picked - logits.max(dim=1).values


@case((B, V), lambda: 3, lambda: 0.7)
def top_k_filter(logits, k, temperature):
    logits = logits / max(temperature, 1e-5)
    best, _ = torch.topk(logits, min(k, logits.size(-1)))
    logits[logits < best[:, [-1]]] = -float("inf")
    return F.softmax(logits, dim=-1)


@case((B, V), lambda: 0.6)
def top_p_filter(logits, p):
    ordered, order = torch.sort(logits, descending=True)
    remove = ordered.softmax(dim=-1).cumsum(dim=-1) > p
    remove[..., 1:] = remove[..., :-1].clone()
    remove[..., 0] = False
    return logits.masked_fill(remove.scatter(1, order, remove), -math.inf)


@case((B, V), tokens)
def repetition_penalty(logits, seen, penalty=1.3):
    score = torch.gather(logits, 1, seen)
    return logits.scatter(1, seen, torch.where(score < 0, score * penalty, score / penalty))


@case((T, D))
def quantise_int8(x):
    scale = x.abs().max(dim=-1, keepdim=True)[0].clamp_(min=1e-5).div_(127)
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


@case((T, D))
def quantise_float8(x):
    limits = torch.finfo(torch.float8_e4m3fn)
    scale = limits.max / x.abs().amax().clamp(min=1e-12)
    return (x * scale).clamp(limits.min, limits.max).to(torch.float8_e4m3fn).float() / scale


@case(lambda: noise(T, D, dtype=torch.int32).byte(), (T, 2))
def dequantise_int4(packed, scales):
    nibbles = torch.stack([packed & 0xF, packed >> 4], dim=-1).view(packed.shape[0], -1)
    return (nibbles.to(scales.dtype) - 8) * scales.repeat_interleave(D, dim=1)


@case((T, D), (T, D), lambda: {"m": noise(T, D), "v": noise(T, D).abs()}, lambda: 3)
def adamw(p, grad, state, step, lr=1e-2, betas=(0.9, 0.999), eps=1e-8, decay=0.01):
    p.mul_(1 - lr * decay)
    state["m"].lerp_(grad, 1 - betas[0])
    state["v"].mul_(betas[1]).addcmul_(grad, grad, value=1 - betas[1])
    denominator = (state["v"].sqrt() / (1 - betas[1] ** step) ** 0.5).add_(eps)
    p.addcdiv_(state["m"], denominator, value=-lr / (1 - betas[0] ** step))


@case(lambda: [noise(T, D), noise(D, seed=1)], lambda: 1.0)
def clip_gradients(grads, limit):
    total = torch.linalg.vector_norm(torch.stack([g.norm(2) for g in grads]))
    return [g * torch.clamp(limit / (total + 1e-6), max=1.0) for g in grads], total


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_eager(name):
    function, makers = CASES[name]
    ours = [x() if callable(x) else noise(*x, seed=seed) for seed, x in enumerate(makers)]
    theirs = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, ours)
    torch.testing.assert_close(fuser.jit(function)(*ours), function(*theirs))
    torch.testing.assert_close(ours, theirs)


def test_dropout(device):
    drop, x = fuser.jit(F.dropout, device=device), torch.full((4000,), 3.0)
    torch.manual_seed(1)
    first, second = drop(x, 0.25), drop(x, 0.25)
    torch.manual_seed(1)
    assert torch.equal(drop(x, 0.25), first) and not torch.equal(first, second)
    assert first.unique().tolist() == [0, 4] and abs((first == 0).float().mean() - 0.25) < 0.03
    assert torch.equal(drop(x, 0.25, training=False), x) and not drop(x, 1.0).any()


@pytest.mark.parametrize(
    "draw",
    [
        lambda p: torch.multinomial(p, 1)[:, 0],
        lambda p: torch.multinomial(p, num_samples=2)[:, 0],
        lambda p: (p / torch.empty_like(p).exponential_(1)).argmax(-1),
        lambda p: (p.log() - (-torch.rand_like(p).log()).log()).argmax(-1),
    ],
)
def test_samplers_follow_the_distribution(draw):
    weights = torch.tensor([0.1, 0.0, 0.6, 0.3])
    shares = fuser.jit(draw)(weights.repeat(4000, 1)).bincount(minlength=4) / 4000
    assert shares[1] == 0 and (shares - weights).abs().max() < 0.03
