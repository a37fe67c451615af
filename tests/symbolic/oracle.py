"""A second evaluator of nodes, in Python integers and fractions, sharing no code with fuser's."""

import math
import operator
import struct
from fractions import Fraction

from fuser.symbolic import DataType, Op, walk

INTEGERS = {  # bits, signed
    DataType.Int8: (8, True),
    DataType.UInt8: (8, False),
    DataType.Int16: (16, True),
    DataType.Int32: (32, True),
    DataType.Int: (64, True),
}
FLOATS = {  # significant bits, greatest exponent
    DataType.Half: (11, 15),
    DataType.BFloat16: (8, 127),
    DataType.Float: (24, 127),
    DataType.Double: (53, 1023),
}


def limits(dtype):
    bits, signed = INTEGERS.get(dtype, (64, True))
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)


def fit(value, dtype):
    """Wrap or round an exact value."""
    if dtype is DataType.Bool:
        return bool(value)
    if dtype is DataType.Index:
        return int(value)
    if dtype in INTEGERS:
        low, high = limits(dtype)
        return (value - low) % (high - low + 1) + low
    if value == 0 or (isinstance(value, float) and not math.isfinite(value)):
        return float(value)
    digits, top = FLOATS[dtype]
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, 1 - top) - digits + 1)
    size = round(size / unit) * unit
    result = math.inf if size >= 2 ** (top + 1) else float(size)
    return result if value > 0 else -result


def cast(value, dtype):
    if isinstance(value, float) and dtype.is_integer:
        low, high = limits(dtype)
        return 0 if math.isnan(value) else int(min(max(value, low), high))
    return fit(value, dtype)


def truncate(a, b):
    return 0 if b == 0 else int(Fraction(a, b))


def divide(a, b):
    if b != 0:
        return a / b
    return math.nan if a == 0 or math.isnan(a) else math.copysign(math.inf, a) * math.copysign(1, b)


def fma(a, b, c):
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    return Fraction(a) * Fraction(b) + Fraction(c) if math.isfinite(c) else c


def extreme(choose):
    return lambda a, b: math.nan if a != a or b != b else choose(a, b)


# Doubles are wide enough that rounding these again to a narrower float is harmless.
PLAIN = {
    Op.NEG: operator.neg,
    Op.ABS: abs,
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: divide,
    Op.FMA: fma,
    Op.MIN: extreme(min),
    Op.MAX: extreme(max),
    Op.FLOORDIV: lambda a, b: a // b if b else 0,
    Op.FLOORMOD: lambda a, b: a % b if b else 0,
    Op.TRUNCDIV: truncate,
    Op.TRUNCMOD: lambda a, b: a - b * truncate(a, b) if b else 0,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.WHERE: lambda test, a, b: a if test else b,
}
INTEGER_BINARY_OPS = [
    *(op for op in PLAIN if op.arity == 2 and op is not Op.DIV),
    *(Op.SHL, Op.SHR, Op.LSHR),
]


def pointwise(op, dtype, operands):
    if op in PLAIN:
        return fit(PLAIN[op](*operands), dtype)
    if op is Op.CAST:
        return cast(operands[0], dtype)
    if op is Op.NOT:
        return not operands[0] if dtype is DataType.Bool else fit(-1 - operands[0], dtype)
    a, amount = operands
    bits = INTEGERS.get(dtype, (64, True))[0]
    if not 0 <= amount < bits:
        return -1 if op is Op.SHR and a < 0 else 0
    if op is Op.SHL:
        return fit(a * 2**amount, dtype)
    return fit((a % 2**bits if op is Op.LSHR and amount else a) // 2**amount, dtype)


def run(root, values):
    """The value of `root`: a number, or a tuple of them for a vector."""
    done = dict(values)

    def visit(x):
        if x not in done:
            done[x] = compute(x)
        return done[x]

    def lanes(x, count=1):
        return visit(x) if x.lanes > 1 else (visit(x),) * count

    def compute(x):
        if x.op is Op.CONST:
            return x.arg
        if x.op is Op.WITHIN:
            return visit(x.operands[1])
        if x.op is Op.REDUCE:
            initial, term, index = x.operands
            total = visit(initial)
            for i in range(visit(index.operands[0])):
                total = pointwise(x.arg, x.dtype, (total, run(term, {**values, index: i})))
            return total
        if x.op in (Op.PACK, Op.SPLAT, Op.LANE, Op.SHUFFLE):
            row = [value for operand in x.operands for value in lanes(operand)]
            chosen = {Op.PACK: range(x.lanes), Op.SPLAT: [0] * x.lanes, Op.LANE: [x.arg]}
            result = [row[i] for i in chosen.get(x.op, x.arg)]
        else:
            columns = zip(*(lanes(operand, x.lanes) for operand in x.operands))
            result = [pointwise(x.op, x.dtype, column) for column in columns]
        return tuple(result) if x.lanes > 1 else result[0]

    for x in walk([root]):  # operands first, which keeps the recursion shallow
        if x.free <= values.keys():
            visit(x)
    return visit(root)


def bits(value):
    """Something equal for equal bits, the payload of a NaN aside."""
    if isinstance(value, tuple):
        return tuple(map(bits, value))
    if isinstance(value, float):
        return "nan" if math.isnan(value) else struct.pack("d", value)
    return value


def domain(leaf, values):
    """Every value of a small domain, and the awkward ones of a large domain."""
    if leaf.op is not Op.VAR:
        return range(run(leaf.operands[0], values))
    if leaf.dtype is DataType.Bool:
        return [False, True]
    if leaf.dtype in FLOATS:
        special = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -3.0, 0.1, 1e-40, 3e38, 2.0**24]
        return [fit(value, leaf.dtype) for value in special]
    _, low, high = leaf.arg
    if leaf.dtype is DataType.Index:
        low = -9 if low is None else low
        return range(low, low + 19 if high is None else high + 1)
    least, greatest = limits(leaf.dtype)
    low, high = least if low is None else low, greatest if high is None else high
    if high - low < 256:
        return range(low, high + 1)
    return sorted({low, low + 1, high - 1, high, *(x for x in range(-3, 4) if low <= x <= high)})


def variables(root):
    """The free variables, each after those that its extent mentions."""
    return [x for x in walk([root]) if x in root.free]


def all_inputs(root):
    inputs = [{}]
    for leaf in variables(root):
        inputs = [{**values, leaf: x} for values in inputs for x in domain(leaf, values)]
    return inputs


def some_inputs(root, rng, count):
    """Random points, favouring the ends of each domain."""
    leaves = variables(root)
    for _ in range(count):
        values = {}
        for leaf in leaves:
            choices = domain(leaf, values)
            if not choices:
                break
            values[leaf] = choices[rng.choice([0, -1, *[rng.randrange(len(choices))] * 3])]
        else:
            yield values
