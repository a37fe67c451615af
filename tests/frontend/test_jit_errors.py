"""What PyTorch refuses, jit refuses. Each case first shows that PyTorch does."""

import math

import pytest
import torch
from torch.nn import functional

import fuser
from fuser.errors import DefinitionError, InputError
from tests.frontend.interpreting import interpret, noise

X, LABELS = noise(3, 4), torch.tensor([2, 0, 1])
attention = functional.scaled_dot_product_attention


def assigned(target, key, value):
    target[key] = value
    return target


# Of a float matrix of 3 x 4, and three labels.
REFUSED = {
    "a flag that is a type": lambda x, i: x.sum(0, torch.float64),
    "a flag that is a number": lambda x, i: x.sort(0, 1),
    "an axis that is a bool": lambda x, i: x.softmax(True),
    "several axes for one": lambda x, i: x.argmax((0, 1)),
    "a size that is a bool": lambda x, i: x.reshape(True, 12),
    "no sizes": lambda x, i: x.new_zeros(),
    "a diagonal that is a float": lambda x, i: x.tril(1.0),
    "a tensor for a number": lambda x, i: functional.leaky_relu(x, x),
    "a number for a tensor": lambda x, i: x.maximum(0),
    "a number as a target": lambda x, i: functional.mse_loss(x, 0.5),
    "two corrections": lambda x, i: x.var(unbiased=True, correction=0),
    "relu of bools": lambda x, i: (x > 0).relu(),
    "argmax of bools": lambda x, i: (x > 0).argmax(),
    "one less a mask": lambda x, i: 1 - (x > 0),
    "less a bool": lambda x, i: x - True,
    "a bool as alpha": lambda x, i: x.add(x, alpha=True),
    "addcdiv of integers": lambda x, i: i.addcdiv(i, i + 1),
    "lerp between types": lambda x, i: x.lerp(x.double(), 0.5),
    "lerp by another type": lambda x, i: x.lerp(x, x.double()),
    "bounds of two kinds": lambda x, i: x.clamp(0, x),
    "crossed bounds": lambda x, i: functional.hardtanh(x, 1, -1),
    "a negative bound for bytes": lambda x, i: functional.hardtanh(i.byte()),
    "a vector as a masked value": lambda x, i: x.masked_fill(x > 0, x[0]),
    "a vector as a fill": lambda x, i: x.clone().fill_(x[0]),
    "a copy with more axes": lambda x, i: x.clone().copy_(x[None]),
    "a new type in place": lambda x, i: x.clone().cumsum_(0, dtype=torch.float64),
    "full overflows": lambda x, i: torch.full_like(x.half(), 1e9),
    "fill overflows": lambda x, i: i.char().fill_(300),
    "pad overflows": lambda x, i: functional.pad(x.half(), (1, 1), value=1e9),
    "assignment overflows": lambda x, i: assigned(i.byte(), 0, 300),
    "scatter overflows": lambda x, i: x.half().scatter(1, i[:, None], 1e9),
    "a literal overflows": lambda x, i: torch.tensor([1, 300], dtype=torch.uint8),
    "a literal of vectors": lambda x, i: torch.tensor([x[0], x[1]]),
    "a step that truncates to 0": lambda x, i: torch.arange(0, 3, 0.5, dtype=torch.int64),
    "a vector as an end": lambda x, i: torch.linspace(x[0, :1], 1, 3),
    "an ambiguous size": lambda x, i: x[:0].reshape(0, -1),
    "parts of another size": lambda x, i: x[:0].unflatten(1, (2, 3)),
    "no parts": lambda x, i: x[:1].unflatten(0, ()),
    "no size to keep": lambda x, i: x.expand(-1, 3, 4),
    "an axis twice": lambda x, i: x.squeeze((0, 0)),
    "an axis of a scalar": lambda x, i: x[0, 0].flip(1),
    "argmin along an axis of a scalar": lambda x, i: x[0, 0].argmin(2),
    "a crop past the end": lambda x, i: functional.pad(x, (-5, 5)),
    "nothing to stack": lambda x, i: torch.stack([]) + x,
    "bytes as an index": lambda x, i: x.index_select(0, i.byte()),
    "a table of three axes": lambda x, i: functional.embedding(i, x[..., None]),
    "padding past the table": lambda x, i: functional.embedding(i, x, padding_idx=3),
    "one_hot of int32": lambda x, i: functional.one_hot(i.int(), 3),
    "take_along_dim of int32": lambda x, i: x.take_along_dim(i.int()[:, None], 1),
    "a mask that would broadcast": lambda x, i: assigned(x * 2, x[:1] > 0, 1.0),
    "index_add of another type": lambda x, i: x.index_add(0, i, x.long(), alpha=2.0),
    "batches that would broadcast": lambda x, i: torch.bmm(x.expand(2, 3, 4), x.T[None]),
    "a digit in an equation": lambda x, i: torch.einsum("1j,1j", x, x),
    "a contraction of two types": lambda x, i: torch.einsum("ij,ij->i", x, x.double()),
    "attention of two types": lambda x, i: attention(x, x, x.double()),
    "a mask of integers": lambda x, i: attention(x, x, x, i.expand(3, 3)),
    "a mask with more axes": lambda x, i: attention(x, x, x, x[:, :3].expand(2, 3, 3)),
    "a causal mask twice": lambda x, i: attention(x, x, x, x[:, :3], is_causal=True),
    "more keys than heads": lambda x, i: attention(
        x[None], *[x.expand(2, 3, 4)] * 2, enable_gqa=True
    ),
    "a norm that narrows": lambda x, i: x.double().norm(dtype=torch.float32),
    "a norm of integers": lambda x, i: torch.linalg.vector_norm(i, dtype=torch.float32),
    "a negative norm of nothing": lambda x, i: x[:0].norm(-1),
    "a matrix norm of a vector": lambda x, i: torch.linalg.norm(x[0], "fro"),
    "weights of another type": lambda x, i: functional.layer_norm(x, [4], x[0].double()),
    "a target that would broadcast": lambda x, i: functional.binary_cross_entropy_with_logits(
        x[:, :1], x[:, 0]
    ),
    "labels that are floats": lambda x, i: functional.cross_entropy(x[:, :3], i.float()),
    "labels of int32": lambda x, i: functional.nll_loss(x, i.int()),
    "probabilities for one row": lambda x, i: functional.cross_entropy(x, x[:1]),
    "ignoring a probability": lambda x, i: functional.cross_entropy(x, x, ignore_index=1),
    "too much smoothing": lambda x, i: functional.cross_entropy(x, i, label_smoothing=1.5),
    "a mean of integers": lambda x, i: functional.l1_loss(i, i),
    "a divergence of integers": lambda x, i: functional.kl_div(i, i, reduction="sum"),
    "a chance above 1": lambda x, i: x.clone().bernoulli_(1.5),
    "a rate of 0": lambda x, i: x.clone().exponential_(0),
    "weights of three axes": lambda x, i: x[None].abs().multinomial(1),
    "no samples": lambda x, i: x.abs().multinomial(0),
    "a view of a transpose": lambda x, i: x.T.view(-1),
    "a view of a slice": lambda x, i: (x * 2)[:, 1:].view_as(i.repeat(3)),
    "a view of what follows a transpose": lambda x, i: (x.T + 1).exp().view(-1),
    "a write to an expanded tensor": lambda x, i: (x[0] * 2).expand(3, 4).add_(x),
    "a sum with its own row": lambda x, i: x.add_(x[0]),
    "a product with its own transpose": lambda x, i: (y := x @ x.T).mul_(y.T),
    "a shift of whole rows": lambda x, i: assigned(x, slice(1, None), x[:-1]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_pytorch_refuses_is_refused(name):
    function = REFUSED[name]
    with pytest.raises(
        (RuntimeError, TypeError, ValueError, LookupError, AssertionError, AttributeError)
    ):
        function(X.clone(), LABELS)
    with pytest.raises((DefinitionError, InputError, TypeError)):
        fuser.jit(function).bind([X, LABELS])


NEEDING_A_VALUE = {
    "an assigned slice": lambda x, i: assigned(x, slice(i, i + 2), x[:2] * 2),
    "a slice": lambda x, i: x[:, i : i + 2],
    "a step": lambda x, i: x[::i],
    "a size": lambda x, i: x.reshape(i, -1),
    "an axis": lambda x, i: x.sum(i),
    "a count of trips": lambda x, i: sum(x for _ in range(i)),
    "an entry of a list": lambda x, i: [x, -x][i],
}


@pytest.mark.parametrize("library", [torch.clone, lambda x: x.numpy().copy()], ids=["torch", "np"])
@pytest.mark.parametrize("name", NEEDING_A_VALUE)
def test_a_tensor_that_eager_takes_for_an_integer_is_refused_for_having_no_value(name, library):
    function, inputs = NEEDING_A_VALUE[name], [library(X), library(torch.tensor(1))]
    function(*inputs)
    with pytest.raises(DefinitionError, match="has no value while the function is traced"):
        fuser.jit(function).bind(inputs)


def test_a_slice_at_a_tensor_can_be_written_as_its_error_advises():
    def function(x, i):
        return assigned(x, i + torch.arange(2), x[:2] * 2)

    expected = assigned(X.clone(), slice(1, 3), X[:2] * 2)
    assert fuser.jit(function)(X.clone(), torch.tensor(1)).equal(expected)


# Each function, with an argument that it takes and some that it does not.
BY_VALUE = {
    "bernoulli": (torch.bernoulli, [0.0, 1.0], [1.5, 0.5], [0.5, -0.1], [0.5, math.nan]),
    "bernoulli_": (lambda p: torch.ones(3, 2).bernoulli_(p), [1.0, 0.0], [0.0, 2.0]),
    "an unused bernoulli": (lambda p: (p.bernoulli(), -p)[1], [0.0, 1.0], [0.0, 2.0]),
    "multinomial": (
        lambda p: p.multinomial(1),
        [0.0, 7.0], [0.5, math.nan], [-0.5, 1.0], [math.inf, 1.0], [0.0, 0.0],
    ),
    "multinomial in rows": (
        lambda p: p.multinomial(2).sort().values,
        [[1.0, 0.0, 2.0]] * 2, [[1.0, 0.0, 2.0], [0.0] * 3],
    ),
    "a masked value": (lambda v: v.half().masked_fill(v > 0, v[0]), [9.0, 0.0], [1e9, 0.0]),
    "one_hot": (lambda i: functional.one_hot(i, 3)[0], [0, 2], [0, 3], [0, -1]),
    "a label": (lambda i: functional.nll_loss(torch.eye(2), i), [1, -100], [1, -1], [2, 0]),
    "a label in a byte": (lambda i: functional.nll_loss(torch.eye(2), i.byte()), [1, 0], [1, 156]),
    "a subscript": (lambda i: torch.arange(3)[i], [-3, 2], [-4, 2], [0, 3]),
    "two subscripts": (lambda i: torch.eye(2, 3)[i[:1], i[1:]], [-2, -3], [0, 3], [1, -4]),
    "a zero-dim subscript of nothing": (lambda i: torch.eye(2, 0)[i[0]], [-2], [2]),
    "gather": (lambda i: torch.arange(3).gather(0, i), [0, 2], [0, -1]),
    "index_select of nothing": (lambda i: torch.eye(2, 0).index_select(0, i), [1], [2]),
    "scatter": (lambda i: torch.zeros(3).scatter(0, i, 1.0), [0, 2], [0, -1]),
}  # fmt: skip


@pytest.mark.parametrize("name", BY_VALUE)
def test_values_are_checked_on_every_call(name):
    function, good, *bad = BY_VALUE[name]
    jitted, good = fuser.jit(function), torch.tensor(good)
    for values in map(torch.tensor, bad):
        torch.testing.assert_close(jitted(good), function(good))
        with pytest.raises((RuntimeError, IndexError)):
            function(values)
        with pytest.raises(InputError):
            jitted(values)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: assigned(x, (..., slice(1, None)), x[:, :-1]),
        lambda x: x[:, 1:].add_(x[:, :-1]),
        lambda x: x.sub_(x[:, :1]),
        lambda x: assigned((x[0] * 2).expand(3, 4), 0, 1.0),
    ],
)
def test_a_write_that_pytorch_would_read_back_is_refused(function):
    with pytest.raises(DefinitionError, match="clone"):
        fuser.jit(function).bind([X])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, generator: torch.rand(3, generator=generator),
        lambda x, generator: x.abs().multinomial(1, generator=generator),
        lambda x, generator: x.clone().exponential_(generator=generator),
    ],
)
def test_a_generator_is_never_ignored(function):
    assert interpret(fuser.jit(lambda x: function(x, None)), X)
    with pytest.raises(DefinitionError, match="generator"):
        fuser.jit(lambda x: function(x, torch.Generator())).bind([X])


def relu(x):
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(relu, (x,), x)
    return -x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: torch.embedding(i.expand(3, 3), i.expand(2, 3)),
        lambda x, i: relu(x),
    ],
)
def test_another_function_of_a_known_name_keeps_its_own_meaning(function):
    torch.testing.assert_close(fuser.jit(function)(X, LABELS), function(X, LABELS))


def test_a_primitive_of_a_known_name_is_refused():
    with pytest.raises(DefinitionError, match="cannot trace"):
        fuser.jit(lambda i: torch.ops.prims.div(i, i + 1)).bind([LABELS])
