"""Elementary functions as branch-free arithmetic, since a CPU has no vector libm.

Each function reduces its argument to a short interval, evaluates a polynomial there, and undoes
the reduction, as in Cody and Waite's manual and in Cephes. The recipe is the same for every
width, so a scalar tail rounds like the vectors before it. It holds for every Float, with or
without a fused multiply-add, to 1 or 2 ulp; the worst case seen is 2.7. Double and the rarer
functions are left to libm.

tools/fit_polynomials.py makes the coefficients, and tools/ulps.py measures the errors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from fuser.lower.legalize.erfinv import expand_erfinv
from fuser.symbolic import DataType, Node, Op, Pattern, RuleSet, apply, bitcast, cast, rule, where
from fuser.target import Target, fills

Float, Double, Int32, Int = DataType.Float, DataType.Double, DataType.Int32, DataType.Int
MultiplyAdd = Callable[[Node, Node | float, Node | float], Node]

# Coefficients, lowest first.
# expm1(r) = r + r**2 * P(r), for |r| <= log(2) / 2
EXPM1_TAIL = (0.49999997, 0.16666546, 0.041667435, 0.008366259, 0.0013870646)
EXP = (1, 1, *EXPM1_TAIL)
# log1p(f) = f + f**2 * P(f), for sqrt(1/2) <= 1 + f <= sqrt(2)
LOG1P_TAIL = (
    -0.4999999,
    0.33333945,
    -0.25001773,
    0.19962235,
    -0.16570395,
    0.149165,
    -0.14307174,
    0.08737681,
)
# log(erfc(a)) = -a + a * P(a), for 0 <= a <= 4
LOG_ERFC_TAIL = (
    -0.12837917,
    -0.63661957,
    -0.102776304,
    0.019147823,
    0.00016950326,
    -0.0016756732,
    0.0006373598,
    -0.000118859614,
    9.387673e-06,
)
# sin(pi * r) = r * P(r**2), for |r| <= 0.7, in Double
SIN_PI = (
    3.1415926489500867,
    -5.167712185894763,
    2.550151203527909,
    -0.5991604624744965,
    0.08175713314211507,
    -0.006688264644251493,
)
INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28B1D5EF5DE2B0  # over 2**256

LN2, LOG2_E, LOG10_E = math.log(2), math.log2(math.e), math.log10(math.e)
# So short that a product with an exponent is exact.
LN2_HEAD, LOG10_2_HEAD = 0.693359375, 0.301025390625

FRACTION_BITS, BIAS = 23, 127  # of a Float
SQRT_HALF_BITS = 0x3F3504F3
EXP_OVERFLOW = 89  # the least whole number whose exponential is infinite
EXP_UNDERFLOW = -104  # the greatest whose exponential is 0
# Adding one of these rounds to an integer, and leaves it in the low bits of the sum.
FLOAT_ROUNDER, DOUBLE_ROUNDER = 1.5 * 2**23, 1.5 * 2**52


def math_rules(target: Target) -> RuleSet:
    """Rules for the functions that `target` lacks. A GPU's compiler brings its own."""
    return _SIMT_RULES if target.simt else _cpu_rules(target)


def _fused(a: Node, b: Node | float, c: Node | float) -> Node:
    return apply(Op.FMA, a, a.like(b), a.like(c))


def _unfused(a: Node, b: Node | float, c: Node | float) -> Node:
    return a * b + c


def _polynomial(x: Node, coefficients: tuple[float, ...], fma: MultiplyAdd) -> Node:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _at_most(x: Node, limit: float) -> Node:
    """MIN for a limit that is not NaN. Unlike MIN, this is one x86 instruction."""
    return where(x > limit, x.like(limit), x)


def _at_least(x: Node, limit: float) -> Node:
    return where(x < limit, x.like(limit), x)


def _clamp(x: Node, low: float, high: float) -> Node:
    return _at_most(_at_least(x, low), high)


# Exponentials: x = n * log(2) + r, so exp(x) = 2**n * exp(r).


def _split_exponent(x: Node, bias: int, fma: MultiplyAdd, *, precise: bool) -> tuple[Node, Node]:
    """An Int32 with `n + bias` in its low bits, and `r`.

    Unless `precise`, the error in `r` grows with `n`, which is harmless where the function
    flattens out.
    """
    rounder = FLOAT_ROUNDER + bias
    rounded = fma(x, LOG2_E, rounder)
    n = rounded - rounder
    r = fma(n, LN2_HEAD - LN2, fma(n, -LN2_HEAD, x)) if precise else fma(n, -LN2, x)
    return bitcast(rounded, Int32), r


def _power_of_two(biased: Node) -> Node:
    return bitcast(biased << FRACTION_BITS, Float)


def _scaled_exp(twice_biased: Node, r: Node, fma: MultiplyAdd) -> Node:
    """2**n * exp(r). 2**n may be no Float, so it is applied in two halves."""
    half = twice_biased >> 1
    value = _polynomial(r, EXP, fma)
    return value * _power_of_two(half) * _power_of_two(twice_biased - half)


def _scaled_expm1(biased: Node, r: Node, one: float, fma: MultiplyAdd) -> Node:
    """scale * exp(r) - one, with no cancellation, where `biased` is the exponent of the scale."""
    scale = _power_of_two(biased)
    expm1_r = fma(r * r, _polynomial(r, EXPM1_TAIL, fma), r)
    return fma(scale, expm1_r, scale - one)


def _exp(x: Node, fma: MultiplyAdd) -> Node:
    # At the lower limit the scale is exactly 0, so the -inf of a mask causes no slow underflow.
    x = _clamp(x, -2 * BIAS * LN2, EXP_OVERFLOW)
    return _scaled_exp(*_split_exponent(x, 2 * BIAS, fma, precise=True), fma)


def _exp_in_part(x: Node, low: float, high: float, fma: MultiplyAdd) -> Node:
    """The same bits as `_exp`, for a range that ends at 0 or starts above -80.

    Either leaves room in the exponent to apply 2**n at once: as the Float 2**(n + shift), times a
    polynomial whose coefficients are divided by 2**shift.
    """
    shift = 32 if high <= 0 else -1
    low = max(low, -(BIAS + shift) * LN2)
    x = _at_least(x, low) if high <= 0 else _clamp(x, low, EXP_OVERFLOW)  # 0 is a promise
    biased, r = _split_exponent(x, BIAS + shift, fma, precise=True)
    coefficients = tuple(math.ldexp(each, -shift) for each in EXP)
    return _polynomial(r, coefficients, fma) * _power_of_two(biased)


def _exp_by_scale(x: Node, low: float, high: float, fma: MultiplyAdd) -> Node:
    """The same bits as `_exp`, where one instruction applies 2**n.

    Lanes that give 0 are masked off, not clamped: Intel's cores underflow in microcode, which
    would make a masked softmax four times slower.
    """
    clamped = x if high <= 0 else _at_most(x, EXP_OVERFLOW)
    biased, r = _split_exponent(clamped, 2 * BIAS, fma, precise=True)
    n = biased.operands[0] - (FLOAT_ROUNDER + 2 * BIAS)
    scaled = apply(Op.SCALE, _polynomial(r, EXP, fma), n)
    return where(x < max(low, EXP_UNDERFLOW), x.like(0), scaled)


def _exp2(x: Node, fma: MultiplyAdd) -> Node:
    x = _clamp(x, -2 * BIAS, 128)
    rounder = FLOAT_ROUNDER + 2 * BIAS
    rounded = x + rounder
    return _scaled_exp(bitcast(rounded, Int32), (x - (rounded - rounder)) * LN2, fma)


def _expm1(x: Node, fma: MultiplyAdd) -> Node:
    # n reaches 128, so compute half of the result. That would spoil a subnormal, or -0.
    clamped = _clamp(x, -20, EXP_OVERFLOW)
    half = _scaled_expm1(*_split_exponent(clamped, BIAS - 1, fma, precise=True), 0.5, fma)
    return where(apply(Op.ABS, x) < 2**-25, x, half + half)


def _small_expm1(x: Node, fma: MultiplyAdd) -> Node:
    """For |x| <= 20 or so, inside a function that levels off at 1."""
    return _scaled_expm1(*_split_exponent(x, BIAS, fma, precise=False), 1, fma)


def _tanh(x: Node, fma: MultiplyAdd) -> Node:
    """expm1(2x) / (expm1(2x) + 2), which does not cancel near 0."""
    a = _at_most(apply(Op.ABS, x), 10)
    grown = _small_expm1(a + a, fma)
    return apply(Op.COPYSIGN, grown / (grown + 2), x)


def _erf(x: Node, fma: MultiplyAdd) -> Node:
    """-expm1(log(erfc(x))): that logarithm is smooth enough for one polynomial throughout."""
    a = _at_most(apply(Op.ABS, x), 4)
    log_erfc = fma(a, _polynomial(a, LOG_ERFC_TAIL, fma), -a)
    return apply(Op.COPYSIGN, _small_expm1(log_erfc, fma), x)


# Logarithms: x = 2**n * (1 + f), so log(x) = n * log(2) + f + tail.


def _split_logarithm(x: Node, fma: MultiplyAdd) -> tuple[Node, Node, Node]:
    """`n`, `f` and the tail, for a positive and finite `x`."""
    subnormal = x < 2.0 ** (1 - BIAS)
    offset = bitcast(where(subnormal, x * 2.0**FRACTION_BITS, x), Int32) - SQRT_HALF_BITS
    n = cast(offset >> FRACTION_BITS, Float)
    f = bitcast((offset & (2**FRACTION_BITS - 1)) + SQRT_HALF_BITS, Float) - 1
    return where(subnormal, n - FRACTION_BITS, n), f, f * f * _polynomial(f, LOG1P_TAIL, fma)


def _with_log_limits(x: Node, logarithm: Node) -> Node:
    not_positive = where(x.eq(0), x.like(-math.inf), math.nan)
    return where(x > 0, where(x < math.inf, logarithm, x), not_positive)


def _log(x: Node, fma: MultiplyAdd) -> Node:
    n, f, tail = _split_logarithm(x, fma)
    return _with_log_limits(x, fma(n, LN2, f + tail))


def _log2(x: Node, fma: MultiplyAdd) -> Node:
    n, f, tail = _split_logarithm(x, fma)
    return _with_log_limits(x, n + fma(f, LOG2_E, tail * LOG2_E))


def _log10(x: Node, fma: MultiplyAdd) -> Node:
    n, f, tail = _split_logarithm(x, fma)
    small = fma(tail, LOG10_E, n * (math.log10(2) - LOG10_2_HEAD))
    return _with_log_limits(x, fma(n, LOG10_2_HEAD, fma(f, LOG10_E, small)))


def _log1p(x: Node, fma: MultiplyAdd) -> Node:
    rounded = x + 1
    n, f, tail = _split_logarithm(rounded, fma)
    lost = (x - (rounded - 1)) / rounded  # what rounding took from the logarithm
    return where(x.eq(0), x, _with_log_limits(rounded, fma(n, LN2, f + (tail + lost))))


# Sine and cosine: x = pi * (n + r), so sin(x) = (-1)**n * sin(pi * r).


def _inverse_pi_window(skipped: int) -> tuple[float, float]:
    """1/pi without its first `skipped` fraction bits, as the sum of two positive Doubles."""
    window = INVERSE_PI % 2 ** (256 - skipped)
    low = window % 2 ** (window.bit_length() - 53)
    return math.ldexp(window - low, -256), math.ldexp(low, -256)


# A Float of at least 2**(k + 24) is a multiple of 2**(k + 1), so the first k bits of 1/pi add
# whole turns only (Payne and Hanek). Skipping them keeps x/pi under 2**50.
_WINDOWS = {2.0 ** (k + 24): _inverse_pi_window(k) for k in (26, 52, 78)}


def _half_turns(x: Node, fma: MultiplyAdd) -> tuple[Node, Node]:
    """A sign bit for (-1)**n, and the Double `r`.

    `r` is good to 2**-54, and no Float is within 2**-31 of a zero. `n` is rounded from the
    leading product alone, so |r| can exceed 1/2, but not 0.7.
    """
    x = cast(x, Double)
    size = apply(Op.ABS, x)
    high, low = map(x.like, _inverse_pi_window(0))
    for start, window in _WINDOWS.items():
        reached = size >= start
        high, low = where(reached, x.like(window[0]), high), where(reached, x.like(window[1]), low)
    rounded = fma(x, high, DOUBLE_ROUNDER)
    n = rounded - DOUBLE_ROUNDER
    if fma is _fused:
        r = fma(x, high, -n)
    else:
        head = bitcast(bitcast(high, Int) & -(2**24), Double)  # 29 bits: both products are exact
        r = x * head - n + x * (high - head)
    return bitcast(rounded, Int) << 63, fma(x, low, r)


def _signed_sin_pi(sign: Node, r: Node, fma: MultiplyAdd) -> Node:
    value = r * _polynomial(r * r, SIN_PI, fma)
    return cast(bitcast(bitcast(value, Int) ^ sign, Double), Float)


def _sin(x: Node, fma: MultiplyAdd) -> Node:
    return _signed_sin_pi(*_half_turns(x, fma), fma)


def _cos(x: Node, fma: MultiplyAdd) -> Node:
    sign, r = _half_turns(x, fma)
    return _signed_sin_pi(sign, 0.5 - apply(Op.ABS, r), fma)


FUNCTIONS: dict[Op, Callable[[Node, MultiplyAdd], Node]] = {
    Op.EXP: _exp,
    Op.EXP2: _exp2,
    Op.EXPM1: _expm1,
    Op.TANH: _tanh,
    Op.ERF: _erf,
    Op.LOG: _log,
    Op.LOG2: _log2,
    Op.LOG10: _log10,
    Op.LOG1P: _log1p,
    Op.SIN: _sin,
    Op.COS: _cos,
}

# The exponents that PyTorch treats so. At -0 and -inf, a square root differs from C's pow.
_POWERS: dict[float, Callable[[Node], Node]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: lambda x: apply(Op.SQRT, x),
    -0.5: lambda x: apply(Op.RSQRT, x),
}


@rule(Pattern(Op.POW, operands=(Pattern(name="x"), Pattern.constant("exponent"))))
def expand_power(x: Node, exponent: Node) -> Node | None:
    expand = _POWERS.get(exponent.uniform_value)
    return expand(x) if expand else None


@rule(Pattern(Op.RSQRT, operands=(Pattern(name="x"),)))
def divide_by_root(x: Node) -> Node:
    return 1 / apply(Op.SQRT, x)


@functools.cache
def _cpu_rules(target: Target) -> RuleSet:
    fma = _fused if target.has_fma else _unfused

    @rule(Pattern(FUNCTIONS, Float, name="call"))
    def expand_function(call: Node) -> Node:
        (x,) = call.operands
        if call.op is Op.EXP:
            low, high = call.arg or (-math.inf, math.inf)  # the range that the scheduler found
            if fills(call.lanes, target.scale_lanes):
                return _exp_by_scale(x, low, high, fma)
            if call.arg:
                return _exp_in_part(x, low, high, fma)
        return FUNCTIONS[call.op](x, fma)

    return RuleSet([expand_power, divide_by_root, expand_function, expand_erfinv])


_SIMT_RULES = RuleSet([expand_power])
