"""The scalar op table: what each node means.

A new function of floats is one row here and one in each back end. `ops` offers it by its spelling.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

from fuser.symbolic import special
from fuser.symbolic.numerics import fused_multiply_add


class Kind(Enum):
    """Which types an op takes and gives."""

    ARITHMETIC = auto()  # operands and result share any numeric type
    REAL = auto()  # operands and result share a float type
    APPROXIMATE = auto()  # as REAL, with last bits that differ between implementations
    INTEGER = auto()  # operands and result share an integer type
    BITWISE = auto()  # as INTEGER, or Bool
    COMPARISON = auto()  # operands share a type, and the result is Bool
    SPECIAL = auto()  # described beside its row


def _truncated_quotient(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _scale(x: Any, exponent: Any) -> Any:
    return (x * np.exp2(exponent, dtype=np.float64)).astype(x.dtype)


def _as_unsigned(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def reference(a: Any, b: Any) -> Any:
        unsigned = np.dtype(f"u{a.dtype.itemsize}")
        return function(a.astype(unsigned), b.astype(unsigned)).astype(a.dtype)

    return reference


class Op(Enum):
    """A row is (spelling, kind, arity, NumPy reference); arity None is variadic.

    Every op is total. Integer division by zero and its remainder give 0, and the lowest value
    over -1 wraps. A shift by the type's width or more, or by a negative amount, shifts all
    bits out. MIN and MAX propagate NaN. Reduced floats are only cast, selected and moved.
    """

    NEG = ("neg", Kind.ARITHMETIC, 1, np.negative)
    ABS = ("abs", Kind.ARITHMETIC, 1, np.abs)
    ADD = ("+", Kind.ARITHMETIC, 2, np.add)
    SUB = ("-", Kind.ARITHMETIC, 2, np.subtract)
    MUL = ("*", Kind.ARITHMETIC, 2, np.multiply)
    MIN = ("min", Kind.ARITHMETIC, 2, np.minimum)  # also on Bool
    MAX = ("max", Kind.ARITHMETIC, 2, np.maximum)  # also on Bool
    TRUNCMOD = ("fmod", Kind.ARITHMETIC, 2, np.fmod)  # C's %, with the dividend's sign
    TRUNCDIV = ("tdiv", Kind.INTEGER, 2, _truncated_quotient)  # C's /
    FLOORMOD = ("%", Kind.INTEGER, 2, np.remainder)  # Python's %, with the divisor's sign
    FLOORDIV = ("//", Kind.INTEGER, 2, np.floor_divide)
    SHL = ("<<", Kind.INTEGER, 2, np.left_shift)
    SHR = (">>", Kind.INTEGER, 2, np.right_shift)  # keeps the sign
    LSHR = ("lshr", Kind.INTEGER, 2, _as_unsigned(np.right_shift))  # shifts zeros in
    IPOW = ("ipow", Kind.INTEGER, 2, _as_unsigned(np.power))  # the exponent's bits are unsigned
    GCD = ("gcd", Kind.INTEGER, 2, np.gcd)  # of the magnitudes
    NOT = ("not", Kind.BITWISE, 1, np.invert)
    AND = ("&", Kind.BITWISE, 2, np.bitwise_and)
    OR = ("|", Kind.BITWISE, 2, np.bitwise_or)
    XOR = ("^", Kind.BITWISE, 2, np.bitwise_xor)
    LT = ("<", Kind.COMPARISON, 2, np.less)
    LE = ("<=", Kind.COMPARISON, 2, np.less_equal)
    EQ = ("==", Kind.COMPARISON, 2, np.equal)
    NE = ("!=", Kind.COMPARISON, 2, np.not_equal)
    DIV = ("/", Kind.REAL, 2, np.divide)
    FMA = ("fma", Kind.REAL, 3, fused_multiply_add)  # a * b + c, rounded once
    NEXTAFTER = ("nextafter", Kind.REAL, 2, np.nextafter)
    COPYSIGN = ("copysign", Kind.REAL, 2, np.copysign)
    FLOOR = ("floor", Kind.REAL, 1, np.floor)
    CEIL = ("ceil", Kind.REAL, 1, np.ceil)
    ROUND = ("round", Kind.REAL, 1, np.rint)  # ties to even
    TRUNC = ("trunc", Kind.REAL, 1, np.trunc)
    SQRT = ("sqrt", Kind.REAL, 1, np.sqrt)
    POW = ("pow", Kind.APPROXIMATE, 2, np.power)
    ATAN2 = ("atan2", Kind.APPROXIMATE, 2, np.arctan2)
    RSQRT = ("rsqrt", Kind.APPROXIMATE, 1, lambda x: 1 / np.sqrt(x))
    # An arg (low, high) says that operands below `low` may be raised to it, and that none is above
    # `high`. See `transforms/exponentials.py`.
    EXP = ("exp", Kind.APPROXIMATE, 1, np.exp)
    EXP2 = ("exp2", Kind.APPROXIMATE, 1, np.exp2)
    EXPM1 = ("expm1", Kind.APPROXIMATE, 1, np.expm1)
    LOG = ("log", Kind.APPROXIMATE, 1, np.log)
    LOG2 = ("log2", Kind.APPROXIMATE, 1, np.log2)
    LOG10 = ("log10", Kind.APPROXIMATE, 1, np.log10)
    LOG1P = ("log1p", Kind.APPROXIMATE, 1, np.log1p)
    SIN = ("sin", Kind.APPROXIMATE, 1, np.sin)
    COS = ("cos", Kind.APPROXIMATE, 1, np.cos)
    TAN = ("tan", Kind.APPROXIMATE, 1, np.tan)
    ASIN = ("asin", Kind.APPROXIMATE, 1, np.arcsin)
    ACOS = ("acos", Kind.APPROXIMATE, 1, np.arccos)
    ATAN = ("atan", Kind.APPROXIMATE, 1, np.arctan)
    SINH = ("sinh", Kind.APPROXIMATE, 1, np.sinh)
    COSH = ("cosh", Kind.APPROXIMATE, 1, np.cosh)
    TANH = ("tanh", Kind.APPROXIMATE, 1, np.tanh)
    ASINH = ("asinh", Kind.APPROXIMATE, 1, np.arcsinh)
    ACOSH = ("acosh", Kind.APPROXIMATE, 1, np.arccosh)
    ATANH = ("atanh", Kind.APPROXIMATE, 1, np.arctanh)
    ERF = ("erf", Kind.APPROXIMATE, 1, special.erf)
    ERFC = ("erfc", Kind.APPROXIMATE, 1, special.erfc)
    ERFINV = ("erfinv", Kind.APPROXIMATE, 1, special.erfinv)
    ERFCINV = ("erfcinv", Kind.APPROXIMATE, 1, special.erfcinv)
    LGAMMA = ("lgamma", Kind.APPROXIMATE, 1, special.lgamma)

    WHERE = ("where", Kind.SPECIAL, 3, np.where)  # (Bool, a, b); one Bool may select all lanes
    SCALE = ("scale", Kind.SPECIAL, 2, _scale)  # Floats: a * 2**b for a whole b, rounded once
    # Rounds to nearest even, lane by lane. Float to integer truncates and saturates, with NaN
    # giving 0; anything to Bool is `!= 0`. `numerics.convert` says how Float8 types overflow.
    CAST = ("cast", Kind.SPECIAL, 1, None)
    BITCAST = ("bitcast", Kind.SPECIAL, 1, None)  # between types of one width, lane by lane

    CONST = ("const", Kind.SPECIAL, 0, None)  # arg: a Python bool, int or float
    VAR = ("var", Kind.SPECIAL, 0, None)  # a size or scalar input; arg: (name, low, high)
    # These three have an extent as first operand, and lie in [0, extent).
    LOOP = ("loop", Kind.SPECIAL, 1, None)  # a loop variable; arg: its name
    HARDWARE = ("hardware", Kind.SPECIAL, 1, None)  # arg: "blockIdx.x", "threadIdx.y", ...
    WITHIN = ("within", Kind.SPECIAL, 2, None)  # (extent, value) where a guard has proved it

    PACK = ("pack", Kind.SPECIAL, None, None)  # a vector of its scalar operands
    SPLAT = ("splat", Kind.SPECIAL, 1, None)  # one scalar in every lane
    LANE = ("lane", Kind.SPECIAL, 1, None)  # arg: which lane to read
    SHUFFLE = ("shuffle", Kind.SPECIAL, None, None)  # arg: lanes of the operands laid end to end
    PICK = ("pick", Kind.SPECIAL, 2, None)  # (vector, Int32s): the lanes that their low bits name
    ALL = ("all", Kind.SPECIAL, 1, None)  # whether a mask holds in every lane

    WORDS = ("words", Kind.SPECIAL, 1, None)  # narrow lanes as Int32s, the first lowest
    # (total, a, b), all Int32: `total` plus the four products of the bytes of `a` and `b`, which
    # wraps; arg: whether the bytes of `a` are signed, and whether those of `b` are. A Float
    # `total` takes the two products of their BFloat16s, with subnormals as zeros.
    DOT = ("dot", Kind.SPECIAL, 3, None)
    PERMUTE = ("permute", Kind.SPECIAL, 2, None)  # arg: four of the eight bytes of two Int32s
    PAIRED_FMA = ("paired_fma", Kind.SPECIAL, 3, None)  # on both halves of Int32s; arg: their type

    # (initial, term, loop): `term` folded over a LOOP into an accumulator; arg: the combining Op,
    # or for states a Combiner. Once that is spelled out, `term` is the next state, and the arg has
    # the numbers of the CARRIED nodes by which it reads the last one.
    REDUCE = ("reduce", Kind.SPECIAL, 3, None)
    TUPLE = ("tuple", Kind.SPECIAL, None, None)  # a complex scalar, or a state; see `combiners`
    MEMBER = ("member", Kind.SPECIAL, 1, None)  # of a REDUCE of states; arg: which
    CARRIED = ("carried", Kind.SPECIAL, 1, None)  # an accumulator as this trip of a LOOP finds it
    # (term, loop): `term` folded over some trips of a tile's loop, which it does not bind; arg: a
    # lower.opt.scans.Running
    SCAN = ("scan", Kind.SPECIAL, 2, None)

    # Threads trade values. Every thread of the block must reach these together.
    BUTTERFLY = ("butterfly", Kind.SPECIAL, 1, None)  # that of the lane whose number is own ^ arg
    # With `arg` = (warps, at): in a group of so many neighbouring warps, that of the first thread
    # of warp `at`. If that is None, thread t gets warp t % warps's.
    EXCHANGE = ("exchange", Kind.SPECIAL, 1, None)
    # (four Floats, four words of A, two of B): a warp's `mma.sync.m16n8k16`; arg: the half type.
    MMA = ("mma", Kind.SPECIAL, 7, None)

    BUFFER = ("buffer", Kind.SPECIAL, 0, None)  # memory as the kernel found it; arg: its name
    # (buffer, *enclosing loops): the buffer after the stores that precede this statement, so
    # that no load merges across a store; arg: a number that tells versions apart.
    VERSION = ("version", Kind.SPECIAL, None, None)
    POINTER = ("pointer", Kind.SPECIAL, 3, None)  # (test, buffer, buffer or pointer): only to load
    # Offsets count elements. A scalar offset addresses consecutive lanes, and a vector offset
    # each lane by itself. A gate is one Bool or a mask; memory behind a false one is untouched.
    LOAD = ("load", Kind.SPECIAL, 4, None)  # (buffer or version, offset, gate, fallback)
    # A lower.Bypass as arg makes it stream; it is then ungated, and aligned to its size.
    # With lower.FILL it is one instruction, however many lanes it has.
    STORE = ("store", Kind.SPECIAL, 4, None)  # (buffer or version, offset, value, gate)
    PREFETCH = ("prefetch", Kind.SPECIAL, 2, None)  # (buffer, any offset); arg: a lower.Hint
    NOTHING = ("nothing", Kind.SPECIAL, 0, None)  # what a deleted statement becomes

    def __init__(
        self, spelling: str, kind: Kind, arity: int | None, reference: Callable[..., Any] | None
    ) -> None:
        self.spelling = spelling
        self.kind = kind
        self.arity = arity
        self.reference = reference

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Op.{self.name}"


RING = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG})  # what polynomials are made of
COMMUTATIVE = frozenset({Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.EQ, Op.NE, Op.AND, Op.OR, Op.XOR})
DIVISIONS = frozenset({Op.TRUNCDIV, Op.TRUNCMOD, Op.FLOORDIV, Op.FLOORMOD})
POINTWISE = frozenset(op for op in Op if op.reference) | {Op.CAST, Op.BITCAST}
BOUNDED = frozenset({Op.LOOP, Op.HARDWARE, Op.WITHIN})  # in [0, first operand)
APPROXIMATE = frozenset(op for op in Op if op.kind is Kind.APPROXIMATE)
