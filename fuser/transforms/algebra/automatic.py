"""The automatic scheduler's use of the algebra: wherever it makes an accumulator an exact integer.

    sum(s[k // 32] * w[k] * x[k])  =  sum(s[b] * float(sum(int32(w[b, i]) * int32(x[b, i]))))

A sum is cut into *blocks*: the largest sets of its terms in which every float factor is invariant,
and which cannot overflow Int32. Blocks are tried on a scratch copy of the sum, so the fusion
changes only once all the directives are known to succeed.

A matrix product with float activations has no such blocks, but still loses the scales of its rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fuser.errors import ScheduleError
from fuser.ir import (
    Delegated,
    Fusion,
    Gather,
    Pointwise,
    Reduce,
    Sizes,
    TensorView,
    ancestors,
    clone_tensor,
    is_sum,
    producers,
)
from fuser.ops.extents import product
from fuser.ops.moving.reshapes import reshape
from fuser.symbolic import DataType, Node, Op, const, loop, simplify, substitute, var, walk
from fuser.target import DOT_TERMS
from fuser.transforms.algebra.hoist import hoist
from fuser.transforms.algebra.laws import Addends, Factoring, dequantising_scales, factorize
from fuser.transforms.algebra.pieces import join_as_bytes
from fuser.transforms.algebra.ranges import fits_in, integer_range, integer_ranges
from fuser.transforms.algebra.retype import change_type, most_terms
from fuser.transforms.algebra.term import Read, Subscript, Term
from fuser.transforms.rfactor import rfactor

BYTES = (DataType.Int8, DataType.UInt8)
SHORTEST_CHUNK = 256  # if Int32 holds fewer terms than this, they are too wide to be worth it

# For each reduced axis, how many neighbouring indices a block has, or WHOLE for all of them.
# That is 0 because gcd(0, n) is n.
Block = tuple[int, ...]
WHOLE = 0


def use_integer_sums(fusion: Fusion, access_bytes: int | None = None) -> list[str]:
    """Rewrite, in place, the sums that can add integers. Returns a line about each.

    Where one thread adds each block, `access_bytes` is the most that it can load at once.
    """
    tvs = fusion.tvs
    if not any(tv.dtype in BYTES for tv in tvs):
        return []
    from_bytes: set[TensorView] = set()
    notes = []
    for tv in tvs:
        if tv.dtype in BYTES or not from_bytes.isdisjoint(producers(tv)):
            if not (tv.dtype.is_float and isinstance(tv.definition, Reduce | Delegated)):
                from_bytes.add(tv)
            is_wide = is_sum(tv) and tv.dtype is not DataType.Int32
            if is_wide and (note := _rewrite(tv, fusion, access_bytes)):
                notes.append(note)
    return notes


def _rewrite(tv: TensorView, fusion: Fusion, access_bytes: int | None) -> str | None:
    scratch = join_as_bytes(fusion, tv)
    block = _choose_block(scratch, fusion)
    if block is None:
        return _hoist_scales(tv, scratch, fusion)
    if access_bytes:
        block = _one_access(scratch, block, access_bytes, fusion)
    assert tv.definition
    tv.definition.operands = tuple(producers(scratch))

    inner = _rfactor(tv, block)
    term = _Dequantised(inner, fusion)
    count, addends = term.count, _addends(term)
    # Addends may cancel, as those of a float zero point do. Double has the bits to spare.
    is_widened = len(addends) > 1 and inner.dtype is DataType.Float
    if is_widened:
        term = _Dequantised(change_type(inner, DataType.Double, fusion), fusion)
        addends = _addends(term)
    has_factors = list(addends.values()) != [const(1, term.tv.dtype)]
    accumulators = hoist(term, Factoring(Op.MUL, addends), fusion) if has_factors else [term.tv]
    # Guards already bound a symbolic count, so a longer one recompiles, and no launch need check.
    unchecked = Fusion(replace(fusion.sizes, checks={}))
    for accumulator in accumulators:
        change_type(accumulator, DataType.Int32, unchecked)
    terms = f"its {count} terms" if inner is tv else f"blocks of {count} terms"
    note = f"algebra: {tv.name} adds {terms} in Int32"
    if len(accumulators) > 1:
        note += f", with {len(accumulators)} accumulators"
    if has_factors:
        note += f", and applies the factors once{' in Double' if is_widened else ''}"
    return note


def _hoist_scales(tv: TensorView, scratch: TensorView, fusion: Fusion) -> str | None:
    """A matrix product of floats then takes the bytes as they are, if one scale serves a row."""
    assert isinstance(tv.definition, Reduce)
    if not (tv.definition.is_product and tv.dtype.is_float and dequantising_scales(Term(scratch))):
        return None
    tv.definition.operands = tuple(producers(scratch))
    law = dequantising_scales(term := Term(tv))
    assert law
    hoist(term, law, fusion)
    return f"algebra: {tv.name} applies the scales of its quantised operands once"


class _Dequantised(Term):
    """A term whose byte-sized zero points count as varying, so that they are not hoisted.

    `w - z` is then one exact integer: it needs no second accumulator, and nothing can cancel.
    """

    def __init__(self, tv: TensorView, fusion: Fusion) -> None:
        super().__init__(tv)
        for leaf, read in self.leaves.items():
            if not super().is_invariant(leaf) and (view := self._unflattened(read, fusion)):
                self.add_invariant_read(leaf, view)
        self._zero_points: set[Node] = set()
        ranges = integer_ranges(self.value)
        for x, values in ranges.items():
            if values and x.op in (Op.ADD, Op.SUB) and not super().is_invariant(x):
                for y in filter(super().is_invariant, x.operands):
                    if any(fits_in(ranges[y], byte) for byte in BYTES):
                        self._zero_points.update(filter(ranges.get, walk([y])))

    def is_invariant(self, value: Node) -> bool:
        return value not in self._zero_points and super().is_invariant(value)

    def _unflattened(self, read: Read, fusion: Fusion) -> Read | None:
        """`scale[row * blocks + block]`, as `w.view(-1, 32)` needs it, as `view[row, block]`."""
        subscripts: list[Subscript] = []
        shape: list[Node] = []
        for axis, subscript in zip(read.tensor.axes, read.subscripts):
            own = [x for x in subscript.at.free if x.op is Op.LOOP]
            if len(own) < 2:
                subscripts.append(subscript)
                shape.append(axis.size)
                continue
            if len(own) > 2 or not self.reduced.isdisjoint(own):
                return None
            for outer, inner in (own, own[::-1]):
                extents = [outer.operands[0], inner.operands[0]]
                is_flattened = subscript.at is simplify(outer * extents[1] + inner)
                if is_flattened and product(extents) is axis.extent:
                    subscripts += [Subscript(outer, True), Subscript(inner, True)]
                    shape += extents
                    break
            else:
                return None
        if len(shape) == read.tensor.ndim:
            return None
        view = Read(reshape(fusion, read.tensor, shape), tuple(subscripts), None)
        return view if self.irregular(view) == [] else None


def _addends(term: Term) -> Addends:
    try:
        return factorize(term).addends
    except ScheduleError:  # there is no factor, and none may be needed
        return {term.value: const(1, term.tv.dtype)}


def _rfactor(tv: TensorView, block: Block) -> TensorView:
    """The reduction over one block, which is `tv` itself if there is only one."""
    inside = []
    for x, length in zip([x for x in tv.logical if x.is_reduction], block):
        if length == WHOLE:
            inside.append(x)
        elif length > 1:
            at = tv.loop.index(x)
            inside.append(tv.split(at, length).loop[at + 1])
    if not any(block):
        return tv
    return rfactor(tv, [tv.loop.index(x) for x in inside], f"{tv.name}_block")


def _choose_block(tv: TensorView, fusion: Fusion) -> Block | None:
    """The largest block whose bodies are dot products, or else the largest with integer ones."""
    sizes, extents = fusion.sizes, [x.extent for x in tv.logical if x.is_reduction]

    def volume(block: Block) -> int:
        return math.prod(length or sizes.estimate(x) for length, x in zip(block, extents))

    found: list[tuple[bool, Block, int | None]] = []  # not a dot product?, block, most terms
    for block in sorted(dict.fromkeys(_blocks(Term(tv))), key=volume, reverse=True):
        if any(block) and volume(block) < DOT_TERMS:
            break
        trial = _rfactor(clone_tensor(tv, tv.name), block)
        bodies = list(_addends(_Dequantised(trial, fusion)))
        ranges = [values for values in map(integer_range, bodies) if values]
        if len(ranges) < len(bodies) or not any(body.free for body in bodies):
            continue
        # A variance or a distance must not be multiplied out: it could come out negative.
        if len(bodies) > 1 and any(map(_has_square, bodies)):
            continue
        limits = [x for values in ranges if (x := most_terms(values, DataType.Int32)) is not None]
        if min(limits, default=SHORTEST_CHUNK) >= SHORTEST_CHUNK:
            found.append((max(map(_degree, bodies)) > 2, block, min(limits, default=None)))
    if not found:
        return None
    _, block, most = min(found, key=lambda x: x[0])
    return block if most is None else _at_most(most, block, extents, sizes)


def _one_access(tv: TensorView, block: Block, access_bytes: int, fusion: Fusion) -> Block:
    """Cut a short block of whole bytes, so that neighbouring threads load neighbouring bytes."""
    last = [x.extent for x in tv.logical if x.is_reduction][-1]
    length = block[-1] or (last.arg if last.is_const else 0)
    is_one_run = any(block) and all(x == 1 for x in block[:-1])  # and only part of the sum
    if not (is_one_run and access_bytes < length <= SHORTEST_CHUNK) or length % access_bytes:
        return block
    shorter = (*block[:-1], access_bytes)
    bodies = list(_addends(_Dequantised(_rfactor(clone_tensor(tv, tv.name), shorter), fusion)))
    is_packed = any(x.op in (Op.AND, Op.SHR) for x in walk(bodies))
    return shorter if all(map(integer_range, bodies)) and not is_packed else block


def _blocks(term: Term) -> Iterator[Block]:
    """The largest block in which all float factors are invariant, and its parts in which one
    more leaf is, such as an integer scale.
    """
    variables = [at for x, at in term.variables.items() if x.is_reduction]
    runs = {x: tuple(_run(read, at) for at in variables) for x, read in term.leaves.items()}
    ranges = integer_ranges(term.value)
    floats = {term.value}
    for x in reversed(ranges):
        if x in floats and not ranges[x]:
            floats.update(x.operands)
    scales = [run for x, run in runs.items() if x in floats and not ranges.get(x)]
    largest = tuple(map(math.gcd, [WHOLE] * len(variables), *scales))
    yield largest
    for run in runs.values():
        yield tuple(map(math.gcd, largest, run))


def _run(read: Read, variable: Node) -> int:
    """How many neighbouring values of `variable` read one element: 32 for `scale[k // 32]`."""
    indices = [x.at for x in read.subscripts if variable in x.at.free]
    if not indices:
        return WHOLE
    if isinstance(gather := read.tensor.definition, Gather):
        along = read.subscripts[gather.axis].at
        return _divisor(gather.producers[-1]) if variable in along.free else 1
    divisors = (x.operands[1] for x in walk(indices) if x.op in (Op.FLOORDIV, Op.TRUNCDIV))
    for length in sorted({x.arg for x in divisors if x.is_const and x.arg > 1}, reverse=True):
        inner = loop("inner", const(length))
        split = {variable: var("outer", low=0) * length + inner}
        if not any(inner in substitute(at, split).free for at in indices):
            return int(length)
    return 1


def _divisor(index: TensorView) -> int:
    """The runs of an index like `arange(n) // 32`. It is a guess, which trying the block tests."""
    length = 1
    for expr in (tv.definition for tv in ancestors([index])):
        if isinstance(expr, Pointwise) and isinstance(by := expr.operands[-1], Node):
            if expr.op in (Op.FLOORDIV, Op.TRUNCDIV) and by.is_const and by.arg > 0:
                length *= by.arg
            elif expr.op is Op.SHR and by.is_const and 0 < by.arg < 32:
                length <<= by.arg
    return length


def _at_most(most: int, block: Block, extents: list[Node], sizes: Sizes) -> Block:
    """`block`, cut down from its outermost axis to `most` terms. Symbols get guards."""
    lengths = list(block)
    for axis in range(len(block)):
        counts = [const(length) if length else x for length, x in zip(lengths, extents)]
        if sizes.decide(product(counts) <= most):
            break
        rest = product(counts[axis + 1 :])
        room = most // rest.arg if rest.is_const else 0
        # A power of two keeps chunks aligned, and they must not straddle the runs of a scale.
        lengths[axis] = math.gcd(block[axis], 1 << max(room.bit_length() - 1, 0))
    return tuple(lengths)


def _has_square(body: Node) -> bool:
    products = (x.operands for x in walk([body]) if x.op is Op.MUL)
    return any(a.free & b.free for a, b in products)


def _degree(body: Node) -> int:
    """How many varying integers are multiplied together."""
    degrees: dict[Node, int] = {}
    for x in walk([body]):
        own = [degrees[y] for y in x.operands]
        degrees[x] = sum(own) if x.op is Op.MUL else max(own, default=int(not x.is_const))
    return degrees[body]
