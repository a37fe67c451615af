"""change_type: accumulate in another type, once it is proved to hold every partial result."""

from __future__ import annotations

from fuser.errors import ScheduleError
from fuser.ir import Fusion, TensorView
from fuser.symbolic import (
    ELEMENT_TYPES,
    FALSE,
    RING,
    TRUE,
    DataType,
    Node,
    Op,
    apply,
    const,
    simplify,
    var,
    where,
)
from fuser.transforms.algebra.building import Builder, has_terms
from fuser.transforms.algebra.laws import converted
from fuser.transforms.algebra.ranges import (
    Range,
    capacity,
    fits_in,
    integer_range,
    integer_ranges,
    is_exact_cast,
    wraps,
)
from fuser.transforms.algebra.term import Term, reduction_of


def change_type(
    tv: TensorView, dtype: DataType, fusion: Fusion, unsafe: bool = False
) -> TensorView:
    """Insert and return a copy of the reduction that accumulates in `dtype`; `tv` casts it back.

    A proof that depends on a symbolic extent is left in `fusion`, as a check before each launch.
    Floats narrower than Float have no arithmetic, so their values are carried in Float.
    """
    term = Term(reduction_of("change_type", tv))
    tv = term.tv
    if dtype not in ELEMENT_TYPES or dtype is DataType.Bool:
        raise ScheduleError(f"change_type: {tv} cannot accumulate in {dtype}: name a numeric type")
    only_widens = dtype.is_float and tv.dtype.is_float and dtype.holds(tv.dtype)
    fits, rule = (TRUE, "") if unsafe or only_widens else _prove(term, dtype)
    # An empty min or max gives the identity of its own type.
    nonempty = has_terms("change_type", term) if term.op in (Op.MIN, Op.MAX) else TRUE
    builder = Builder("change_type", term, "t", fusion.sizes)
    carrier = DataType.Float if dtype.is_reduced else dtype
    copy = builder.accumulator(
        converted(term.value, carrier) if only_widens else _computed_in(term, dtype)
    )
    total = value = var("0:total", carrier)
    if dtype.is_float and tv.dtype.is_integer:  # the original wraps, where this cast saturates
        value = converted(total, DataType.Int)
    value = converted(value, tv.dtype)
    builder.finish(value, {total: copy}, nonempty)
    if fits is not TRUE:
        fusion.sizes.checks.setdefault(fits, (rule, "accumulate in a wider type, or in blocks"))
    return copy


def most_terms(values: Range, dtype: DataType) -> int | None:
    """How many terms within `values` a sum in `dtype` can take: None if there is no limit."""
    limits = [limit // end for end, limit in zip(values, capacity(dtype)) if end * limit > 0]
    return 0 if not fits_in(values, dtype) else min(limits, default=None)


def _prove(term: Term, dtype: DataType) -> tuple[Node, str]:
    """The condition on sizes under which nothing overflows, and the same in words."""
    start = f"change_type: {term.tv} cannot accumulate in {dtype.name}"
    way_out = "use a wider type, or pass unsafe=True"
    values = integer_range(term.value)
    if term.op is Op.MUL:
        raise ScheduleError(f"{start}: it is a product, whose range is not bounded; {way_out}")
    if values is None:
        raise ScheduleError(
            f"{start}: its term is not an exact integer, since it has a float factor or a cast "
            "that may round; call hoist_invariants first, or pass unsafe=True"
        )
    if not fits_in(values, dtype) or not fits_in((0, 0), dtype):
        raise ScheduleError(f"{start}: a term in {list(values)} does not fit; {way_out}")
    most = most_terms(values, dtype) if term.op is Op.ADD else None
    fits = TRUE if most is None else simplify(term.count <= most)
    rule = f"holds a sum of at most {most} terms in {list(values)}, and there are {term.count}"
    if fits is FALSE:
        raise ScheduleError(f"{start}, which may overflow: it {rule}; rfactor blocks, {way_out}")
    return fits, f"{term.tv.name} may overflow: change_type gave it {dtype.name}, which {rule}"


def _computed_in(term: Term, dtype: DataType) -> Node:
    """The term in `dtype`, by integer arithmetic as far down as the values are exact integers."""
    value = term.value
    ranges = integer_ranges(value)
    if ranges[value] is None:
        result = converted(value, dtype)
    else:
        # Sums and products may wrap on the way, since the end is in range. Comparisons may not.
        compared = (x for x in ranges if x.dtype.is_float and x.op in (Op.MIN, Op.MAX, Op.ABS))
        needed = [ranges[y] for x in compared if ranges[x] for y in (x, *x.operands)]
        needed.append(ranges[value])
        types = [DataType.Int32 if dtype.is_float else dtype, DataType.Int32, DataType.Int]
        working = next((x for x in types if all(fits_in(y, x) for y in needed)), DataType.Int)
        result = converted(_as_integers(ranges, working)[value], dtype)
    return converted(result, DataType.Float) if dtype.is_reduced else result


def _as_integers(ranges: dict[Node, Range | None], dtype: DataType) -> dict[Node, Node]:
    done: dict[Node, Node] = {}
    for x in (x for x, values in ranges.items() if values):
        if x.is_const:
            done[x] = const(int(x.arg), dtype)
        elif x.op is Op.CAST and (x.dtype.is_float or is_exact_cast(x)):
            done[x] = done[x.operands[0]]
        elif x.op is Op.WHERE:
            done[x] = where(x.operands[0], done[x.operands[1]], done[x.operands[2]])
        elif x.dtype.is_float or (x.op in RING and not wraps(x)):
            done[x] = apply(x.op, *(done[y] for y in x.operands))
        else:
            done[x] = converted(x, dtype)
    return done
