"""Each rule of the verifier refuses a kernel that breaks it, and the dump shows what it holds."""

from dataclasses import replace

import pytest

from fuser.errors import InternalError
from fuser.lower.dump import dump
from fuser.lower.kernel import Buffer, For, If
from fuser.lower.verify import verify
from fuser.symbolic import (
    TRUE,
    ZERO,
    DataType,
    Op,
    apply,
    bitcast,
    buffer,
    cast,
    const,
    lane,
    load,
    loop,
    node,
    pack,
    shuffle,
    splat,
    store,
    var,
    where,
)
from tests.codegen.machines import finish, make_kernel, reduction, version

Float, Int32, Bool = DataType.Float, DataType.Int32, DataType.Bool
IN, OUT, K = buffer("x", Float), buffer("out", Float), loop("k", 4)
X, VECTOR = load(IN, ZERO, TRUE), load(IN, ZERO, TRUE, 4)
N, HALF = cast(X, Int32), cast(X, DataType.Half)
SUM = reduction(Op.ADD, 0, load(IN, K, TRUE), K)
V = version(OUT, 0)


def kernel_of(*body):
    return make_kernel(body, {IN: 4, OUT: 4})


def write(value, offset=ZERO):
    return store(OUT, offset, value, TRUE)


@pytest.mark.parametrize(
    "value",
    [
        cast(cast(VECTOR, Int32) << 2, Float),
        where(X < 0, VECTOR, splat(X, 4)),
        shuffle([VECTOR, X], [4, 0, 0]),
        load(IN, pack(ZERO, const(2)), TRUE, 2),
        cast(where(apply(Op.MAX, X < 0, TRUE), HALF, 1), Float),
        SUM + X,
    ],
)
def test_good_kernels_pass_before_and_after_linearizing(value):
    assert len(finish(kernel_of(write(value))).body) > 1


@pytest.mark.parametrize(
    ("value", "rule"),
    [
        (node(Op.CONST, Float, (), 12345), "holds a Python float"),
        (node(Op.CONST, Float, (), 1.0, 4), "constant is a scalar"),
        (node(Op.ADD, Float, (X,)), "operand count"),
        (node(Op.CAST, Float, (N,), "fast"), "takes no arg"),
        (node(Op.CAST, Float, (VECTOR,)), "keeps the number of lanes"),
        (bitcast(HALF, Float), "keeps the size"),
        (N + X, "share one dtype"),
        (X + VECTOR, "share one dtype and width"),
        (N << cast(X, DataType.Int), "share one dtype"),
        (node(Op.ADD, Float, (N, N)), "keeps its operands' dtype"),
        (X // X, "FLOORDIV is not defined on Float"),
        (N / N, "DIV is not defined on Int32"),
        (HALF + HALF, "ADD is not defined on Half"),
        (TRUE + TRUE, "ADD is not defined on Bool"),
        (node(Op.LT, Bool, (VECTOR, VECTOR)), "Bool for each lane"),
        (where(N, X, X), "a condition is one Bool"),
        (where(TRUE, N, X), "both arms"),
        (pack(X), "several lanes"),
        (pack(X, N), "scalars of the vector's dtype"),
        (lane(VECTOR, 4), "out of range"),
        (node(Op.LANE, Int32, (VECTOR,), 0), "keep their vector's dtype"),
        (reduction(Op.ADD, N, X, K), "accumulator, its initial value"),
        (reduction(Op.LT, 0, X, K), "combines two accumulators"),
        (reduction(Op.ADD, load(IN, K, TRUE), X, K), "precedes the loop"),
        (load(IN, ZERO, const(1)), "a gate is one Bool"),  # a gate that is not computed
        (load(IN, N, TRUE), "an offset is one Index"),
        (node(Op.LOAD, Float, (IN, ZERO, TRUE, N)), "a fallback"),
        (load(X, ZERO, TRUE), "first operand is a buffer"),
        (IN + X, "not a value"),
        (N, "a stored value"),
        (load(buffer("other", Float), ZERO, TRUE), "not declared"),
        (var("free", Float), "one of the scalars"),
        (load(IN, K, TRUE), "outside its loop"),
        (load(V, ZERO, TRUE), "never stated"),
    ],
)
def test_a_bad_value_is_refused(value, rule):
    with pytest.raises(InternalError, match=rule):
        verify(kernel_of(write(value)))


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ([node(Op.STORE, Float, write(X).operands)], "effects have none"),
        ([If(ZERO, ())], "tests one Bool"),
        ([X, write(X + X)], "ADD operand is not defined"),
        ([X + X, X], "LOAD operand is not defined"),
        ([If(TRUE, (X,)), write(X)], "LOAD operand is not defined"),
        ([For(K, (X,)), write(X)], "LOAD operand is not defined"),
        ([For(K, (), reductions=(SUM,))], "LOAD operand is not defined"),
        ([For(K, (SUM.operands[1], write(SUM)), reductions=(SUM,))], "REDUCE operand is not"),
        ([For(loop("j", 4), (), reductions=(SUM,))], "its own index"),
        ([X, V, For(K, (write(X),)), load(V, ZERO, TRUE)], "overwritten"),
        ([For(K, (V,))], "names its enclosing loops"),
        ([SUM], "not a statement"),
    ],
)
def test_a_bad_body_is_refused(body, rule):
    with pytest.raises(InternalError, match=rule):
        verify(kernel_of(*body))


def test_a_store_needs_a_written_buffer():
    buffers = tuple(Buffer(each, const(4), 4, written=False) for each in (IN, OUT))
    with pytest.raises(InternalError, match="read-only"):
        verify(replace(kernel_of(write(X)), buffers=buffers))


def test_the_error_shows_one_node_however_large_its_graph():
    value = X
    for _ in range(2000):
        value = value * value
    with pytest.raises(InternalError, match=r"in ADD Int32 \(MUL: Float, CAST: Int32\)$"):
        verify(kernel_of(write(value + N)))


def test_the_dump_lists_every_node_before_and_after_linearizing():
    kernel = kernel_of(If(X < 1, (write(SUM),)))
    head = """\
kernel test: grid (1, 1, 1), block (1, 1, 1)
  in x: Float[4], aligned 16
  out out: Float[4], aligned 16
  %0 = LOAD Float (x, 0, True, 0.0)
  %1 = LT Bool (%0, 1.0)
  if %1:
"""
    before = """\
    %2 = LOAD Float (x, k, True, 0.0)
    %3 = REDUCE Float (0.0, %2, k) Op.ADD
    %4 = STORE Null (out, 0, %3, True)"""
    after = """\
    %2 = REDUCE from 0.0
    for k in 4 (serial):
      %3 = LOAD Float (x, k, True, 0.0)
      %2 takes ADD with %3
    %4 = STORE Null (out, 0, %2, True)"""
    assert dump(kernel) == head + before
    assert dump(finish(kernel)) == head + after
