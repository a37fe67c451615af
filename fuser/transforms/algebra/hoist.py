"""hoist_invariants: reduce what varies, and apply the factors once."""

from __future__ import annotations

from fuser.ir import Fusion, TensorView
from fuser.symbolic import Node, Op, apply, var
from fuser.transforms.algebra.building import Builder, has_terms
from fuser.transforms.algebra.laws import Factoring, converted, factorize
from fuser.transforms.algebra.term import Term, reduction_of


def hoist_invariants(tv: TensorView, fusion: Fusion) -> TensorView | tuple[TensorView, ...]:
    """Insert a reduction for each addend of the term of `tv`, and return it, or a tuple of them.

    Each has the type and the loops of `tv`, which no longer reduces but applies the factors.
    """
    term = Term(reduction_of("hoist_invariants", tv))
    accumulators = hoist(term, factorize(term), fusion)
    return accumulators[0] if len(accumulators) == 1 else tuple(accumulators)


def hoist(term: Term, law: Factoring, fusion: Fusion) -> list[TensorView]:
    """Rewrite a reduction as `law` says. Returns an accumulator for each addend, in order."""
    nonempty, dtype = has_terms("hoist_invariants", term), term.tv.dtype
    builder = Builder("hoist_invariants", term, "h", fusion.sizes)
    accumulators: dict[Node, TensorView] = {}
    results = []
    for body, factor in law.addends.items():
        total = var(f"{len(accumulators)}:total", dtype)
        accumulators[total] = builder.accumulator(converted(body, dtype))
        is_unit = law.op is Op.MUL and factor is factor.like(1)
        results.append(total if is_unit else apply(law.op, factor, converted(total, factor.dtype)))
    value = converted(sum(results[1:], results[0]), dtype)
    if term.op is Op.ADD and dtype.is_float:
        value += 0  # a sum is never -0.0, though a product with a total may be
    builder.finish(value, accumulators, nonempty)
    return list(accumulators.values())
