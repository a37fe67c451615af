"""Nodes, patterns, the engine and substitution."""

import gc
import math
import os
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fuser.errors import InternalError
from fuser.symbolic import (
    SIMPLIFY,
    TRUE,
    DataType,
    Op,
    Pattern,
    Rewriter,
    RuleSet,
    Substitution,
    apply,
    buffer,
    cast,
    const,
    keeping_nodes,
    load,
    loop,
    node,
    pack,
    rewrite,
    rule,
    simplify,
    substitute,
    var,
    where,
)
from fuser.symbolic.node import Node, _Table
from tests.symbolic.test_fuzz import grow, index_leaves

Float = DataType.Float
x, y, z = var("x"), var("y"), var("z")
a, b = Pattern(name="a"), Pattern(name="b")


def test_floats_are_interned_by_their_bits():
    assert const(0.0, Float) is not const(-0.0, Float)
    assert const(math.nan, Float) is const(math.nan, Float)
    assert not Pattern(Op.CONST, arg=0.0).match(const(-0.0, Float))
    assert Pattern(Op.CONST, arg=math.nan).match(const(math.nan, Float))


def test_patterns_constrain_op_type_and_arg():
    pattern = Pattern({Op.CONST, Op.VAR}, {DataType.Index, DataType.Int}, arg=3, name="c")
    assert pattern.match(const(3)) == [{"c": const(3)}]
    for other in (const(4), const(3, DataType.Int32), x + 3):
        assert not pattern.match(other)


def test_a_repeated_name_binds_one_node():
    assert (a - a).match(x - x) == [{"a": x}]
    assert not (a - a).match(x - y)


def test_only_commutative_ops_permute():
    assert (a + 1).match(1 + x) == [{"a": x}]
    assert not (a - 1).match(1 - x)


def test_matching_backtracks_through_nested_choices():
    assert (a * b - a).match(x * y - y) == [{"a": y, "b": x}]


def test_one_pattern_for_all_operands():
    constants = Pattern(Op.PACK, operands=Pattern(Op.CONST))
    assert constants.match(pack(const(1), const(2), const(3)))
    assert not constants.match(pack(const(1), const(2), x))


@pytest.mark.parametrize("kind", [tuple, list])
def test_allowing_extra_operands_does_not_allow_too_few(kind):
    three = kind([a, b, Pattern()])
    assert Pattern(Op.PACK, operands=three, extras=True).match(pack(x, y, z, x))
    assert not Pattern(Op.PACK, operands=three, extras=True).match(pack(x, y))
    assert not Pattern(Op.PACK, operands=three).match(pack(x, y, z, x))


def test_every_binding_reaches_the_callback():
    @rule(a + b)
    def keep_y(a, b):
        return a if a is y else None

    assert rewrite(x + y, RuleSet([keep_y])) is rewrite(y + x, RuleSet([keep_y])) is y


def test_rules_are_tried_in_declared_order():
    general = RuleSet([rule(Pattern(Op.CONST))(lambda: x)])
    specific = RuleSet([rule(Pattern(Op.CONST, arg=3))(lambda: y)])
    assert rewrite(const(3), general + specific) is x
    assert rewrite(const(3), specific + general) is y


def test_a_rule_needs_a_root_op():
    with pytest.raises(InternalError, match="any op"):
        rule(a)(lambda a: a)


def test_results_are_rewritten_and_remembered():
    seen = []

    @rule(a // b)
    def to_product(a, b):
        seen.append(a)
        return a * b

    rewriter = Rewriter(SIMPLIFY + RuleSet([to_product]))
    assert rewriter(x // 3 - x) is rewriter(x // 3 - x) is x * 2
    assert rewriter(x // 3 + y) is simplify(x * 3 + y)
    assert seen == [x]


def test_endless_rewriting_names_its_rules():
    @rule(a // b)
    def bystander(a, b):
        return a + b

    @rule(a + b)
    def ping(a, b):
        return a - b

    @rule(a - b)
    def pong(a, b):
        return a + b

    @rule(-a)
    def swell(a):
        return -(a * y)

    with pytest.raises(InternalError, match="rules ping, pong keep"):
        rewrite(x // y, RuleSet([bystander, ping, pong]))
    with pytest.raises(InternalError, match="rules swell keep"):
        rewrite(-x, RuleSet([swell]))


def test_depth_is_unlimited():
    index, count, test = x, var("count", DataType.Int32), TRUE
    for step in range(1500):
        index, count = index + 1, count * count + 1
        test = test & (count < step)
    assert simplify(index) is x + 1500
    assert substitute(index, {x: y}) is y + 1500
    assert repr(count).endswith("+ 1)")
    assert substitute(test, {var("count", DataType.Int32): count.like(0)}).arg is False


def test_substitution_is_simultaneous():
    swap = Substitution({x: y, y: x + 1})
    assert swap(x - 2 * y) is simplify(y - 2 * x - 2)
    assert swap(x * y) is simplify(y * x + y)


def test_any_node_can_be_replaced():
    first, second = buffer("first", Float), buffer("second", Float)
    assert substitute(where(x < 3, y, z), {x < 3: TRUE}) is y
    assert substitute((x + y) * 2 + x, {x + y: z}) is simplify(z * 2 + x)
    assert substitute(load(first, x, TRUE), {first: second}) is load(second, x, TRUE)


def test_substituting_a_size_changes_its_loops():
    assert substitute(loop("i", x) // 8, {x: const(8)}) is const(0)


def test_a_dead_arm_is_not_built():
    unroll = Substitution({x: const(70)})
    dead = x * y
    assert unroll(where(x < 64, dead, x + z)) is z + 70
    assert dead not in unroll._done


def test_a_reduction_binds_its_loop():
    index = loop("r", 4)

    def total(initial, term):
        return node(Op.REDUCE, Float, (cast(initial, Float), cast(term, Float), index), Op.ADD)

    assert total(z, index * x).free == {x, z}
    result = substitute(total(index, index * x), {index: z, x: const(2)})
    assert result is total(z, index * 2)
    # An outer variable of the same name is not captured.
    moved = substitute(total(z, index * x), {x: index})
    own = moved.operands[2]
    assert own is not index
    assert moved.free == {index, z}
    assert moved.operands[1] is simplify(cast(own * index, Float))


def test_caches_do_not_keep_nodes_alive():
    index = loop("short_lived", 100)
    simplify(apply(Op.MAX, (index * 3 + x) // 5 + index % 7, y) < 9)
    watched = weakref.ref(index)
    del index
    gc.collect()
    assert watched() is None


def test_nodes_are_kept_until_the_outermost_call_ends():
    @keeping_nodes
    def inner():
        return weakref.ref(loop("kept_for_a_while", 100) + 1)

    @keeping_nodes
    def outer():
        watched = inner()
        gc.collect()
        assert watched() is not None
        return watched

    assert outer()() is None


def test_the_table_forgets_dead_nodes():
    table = _Table()
    table.add(("kept",), x)
    for key in range(50_000):
        table.add((key,), Node())
    assert len(table.entries) < 20_000
    assert table.add(("kept",), y) is x


def random_indices(seeds):
    ops = [Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD]
    results = {}
    for seed in seeds:
        rng = random.Random(seed)
        results[seed] = [simplify(x) for x in grow(rng, index_leaves(rng), [2, 3, 4, 8], ops, 9)]
    return results


def test_threads_agree():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(random_indices, [range(1000, 1100)] * 4))
    finally:
        sys.setswitchinterval(interval)
    assert all(result == results[0] for result in results)


def test_results_do_not_depend_on_history_or_hash_seed():
    script = (
        "from tests.symbolic.test_rewrite import random_indices\n"
        "print(sorted(random_indices(range(99, -1, -1)).items()))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "7"},
        text=True,
    )
    assert printed.strip() == repr(sorted(random_indices(range(100)).items()))
