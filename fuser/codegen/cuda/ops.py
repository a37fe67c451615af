"""What each pointwise op is in CUDA C++: one row an op, for each family of types.

A row is a format string over the operands. None has undefined behaviour or depends on a
compiler flag: signed integers wrap by way of unsigned ones, and a product is `__fmul_rn`, which
no compiler contracts. Reduced floats are their bits, and a few helpers stand in for headers.
"""

from __future__ import annotations

import functools
import math
import re

import numpy as np

from fuser.errors import InternalError
from fuser.symbolic import DataType, Number, Op

TYPES = {
    DataType.Bool: "bool",
    DataType.Int8: "signed char",
    DataType.UInt8: "unsigned char",
    DataType.Int16: "short",
    DataType.Int32: "int",
    DataType.Int: "long long",
    DataType.UInt64: "unsigned long long",
    DataType.Index: "long long",
    DataType.Float8_e4m3fn: "unsigned char",
    DataType.Float8_e5m2: "unsigned char",
    DataType.Float8_e8m0fnu: "unsigned char",
    DataType.Half: "unsigned short",
    DataType.BFloat16: "unsigned short",
    DataType.Float: "float",
    DataType.Double: "double",
}

# A row is spelled for Double. Float's functions have an `f` at `{f}`.
_FLOAT = {
    Op.NEG: "-{0}",
    Op.ABS: "fabs{f}({0})",
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "__dmul_rn({0}, {1})",
    Op.DIV: "{0} / {1}",
    Op.MIN: "minimum{f}({0}, {1})",
    Op.MAX: "maximum{f}({0}, {1})",
    Op.TRUNCMOD: "fmod{f}({0}, {1})",
    Op.FMA: "fma{f}({0}, {1}, {2})",
    Op.POW: "pow{f}({0}, {1})",
    Op.ATAN2: "atan2{f}({0}, {1})",
    Op.COPYSIGN: "copysign{f}({0}, {1})",
    Op.NEXTAFTER: "nextafter{f}({0}, {1})",
    Op.FLOOR: "floor{f}({0})",
    Op.CEIL: "ceil{f}({0})",
    Op.ROUND: "rint{f}({0})",
    Op.TRUNC: "trunc{f}({0})",
    Op.SQRT: "sqrt{f}({0})",
    Op.RSQRT: "rsqrt{f}({0})",
    Op.EXP: "exp{f}({0})",
    Op.EXP2: "exp2{f}({0})",
    Op.EXPM1: "expm1{f}({0})",
    Op.LOG: "log{f}({0})",
    Op.LOG2: "log2{f}({0})",
    Op.LOG10: "log10{f}({0})",
    Op.LOG1P: "log1p{f}({0})",
    Op.SIN: "sin{f}({0})",
    Op.COS: "cos{f}({0})",
    Op.TAN: "tan{f}({0})",
    Op.ASIN: "asin{f}({0})",
    Op.ACOS: "acos{f}({0})",
    Op.ATAN: "atan{f}({0})",
    Op.SINH: "sinh{f}({0})",
    Op.COSH: "cosh{f}({0})",
    Op.TANH: "tanh{f}({0})",
    Op.ASINH: "asinh{f}({0})",
    Op.ACOSH: "acosh{f}({0})",
    Op.ATANH: "atanh{f}({0})",
    Op.ERF: "erf{f}({0})",
    Op.ERFC: "erfc{f}({0})",
    Op.ERFINV: "erfinv{f}({0})",
    Op.ERFCINV: "erfcinv{f}({0})",
    Op.LGAMMA: "lgamma{f}({0})",
}
_INTEGER = {
    Op.NEG: "-{0}",
    Op.ABS: "{0} < 0 ? -{0} : {0}",
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.MIN: "min({0}, {1})",
    Op.MAX: "max({0}, {1})",
    Op.TRUNCMOD: "{0} % {1}",
    Op.TRUNCDIV: "{0} / {1}",
    Op.SHL: "({int})(({unsigned}){0} << {1})",
    Op.SHR: "{0} >> {1}",
    Op.LSHR: "({int})(({unsigned}){0} >> {1})",
    Op.IPOW: "({int})power({0}, ({unsigned}){1})",
    Op.GCD: "euclid<{int}>({0}, {1})",
    Op.NOT: "~{0}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
}
_WRAPPING = _INTEGER | {
    Op.NEG: "({int})(0 - ({unsigned}){0})",
    Op.ABS: "{0} < 0 ? ({int})(0 - ({unsigned}){0}) : {0}",
    Op.ADD: "({int})(({unsigned}){0} + {1})",
    Op.SUB: "({int})(({unsigned}){0} - {1})",
    Op.MUL: "({int})(({unsigned}){0} * {1})",
}
# C++ computes these in `int`, where they cannot overflow.
_NARROW = {
    op: row if row.startswith("({int})") else f"({{int}})({row})" for op, row in _INTEGER.items()
}
_UNSIGNED = {Op.NEG: "0 - {0}", Op.ABS: "+{0}"}
_BOOL = {
    Op.MIN: "{0} && {1}",
    Op.MAX: "{0} || {1}",
    Op.NOT: "!{0}",
    Op.AND: "{0} && {1}",
    Op.OR: "{0} || {1}",
    Op.XOR: "{0} != {1}",
}
_COMPARISONS = {op: f"{{0}} {op.spelling} {{1}}" for op in (Op.LT, Op.LE, Op.EQ, Op.NE)}


def _rows(rows: dict[Op, str], **words: str) -> dict[Op, str]:
    filled = {op: row.format("{0}", "{1}", "{2}", **words) for op, row in rows.items()}
    return filled | _COMPARISONS


_32 = {"int": "int", "unsigned": "unsigned"}
_64 = {"int": "long long", "unsigned": "unsigned long long"}
ROWS = {
    DataType.Bool: _rows(_BOOL),
    DataType.Int8: _rows(_NARROW, int="signed char", unsigned="unsigned char"),
    DataType.UInt8: _rows(_NARROW | {Op.ABS: "+{0}"}, int="unsigned char", unsigned="unsigned"),
    DataType.Int16: _rows(_NARROW, int="short", unsigned="unsigned short"),
    DataType.Int32: _rows(_WRAPPING, **_32),
    DataType.Int: _rows(_WRAPPING, **_64),
    DataType.UInt64: _rows(_INTEGER | _UNSIGNED, int=_64["unsigned"], unsigned=_64["unsigned"]),
    DataType.Float: _rows(_FLOAT | {Op.MUL: "__fmul_rn({0}, {1})"}, f="f"),
    DataType.Double: _rows(_FLOAT, f=""),
}
INDEX_ROWS = {DataType.Int32: _rows(_INTEGER, **_32), DataType.Int: _rows(_INTEGER, **_64)}

HALF_NAMES = {DataType.Half: "f16", DataType.BFloat16: "bf16"}
_PAIRED = {Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul"}


def fill(row: str, *operands: str) -> str:
    """`row` over `operands`, in parentheses only where an operator could bind more tightly."""
    loose = _loose_operands(row)
    return row.format(*(_tight(x) if i in loose else x for i, x in enumerate(operands)))


@functools.cache
def _loose_operands(row: str) -> frozenset[int]:
    """Those that appear anywhere but as a whole argument or subscript."""
    delimited = re.sub(r"(?:^|(?<=[(\[])|(?<=, ))\{\d\}(?=[,)\]]|$)", "", row)
    return frozenset(map(int, re.findall(r"\{(\d)\}", delimited)))


def _tight(text: str) -> str:
    """Parenthesize, unless no operator is at the top level. Binary ones have spaces around them."""
    depth = 0
    for character in text:
        if character in "([":
            depth += 1
        elif character in ")]":
            depth -= 1
        elif depth == 0 and character in " +-":
            return f"({text})"
    return text


def cast_row(source: DataType, dtype: DataType) -> str:
    """A cast between two types other than Index."""
    if source is dtype:
        return "{0}"
    if (source, dtype) == (DataType.Float, DataType.Float8_e4m3fn):
        return "(unsigned char)to_e4m3x2({0}, 0.0f)"
    ends = {source, dtype}
    if any(x.is_float8 for x in ends) or (DataType.UInt64 in ends and dtype.is_half):
        raise InternalError(
            f"CUDA has no cast from {source.name} to {dtype.name}: lowering must expand it"
        )
    if source.is_half:
        return cast_row(DataType.Float, dtype).format(f"from_{HALF_NAMES[source]}({{0}})")
    if dtype is DataType.Bool:
        return "{0} != 0"
    if dtype.is_half:
        name = HALF_NAMES[dtype]
        if source.bits < 32 or source is DataType.Float:
            return f"to_{name}({{0}})"  # exact as a float
        wide = "double" if source.is_float else "int"
        return f"to_{name}({wide}_to_odd({{0}}))"
    if not source.is_float or dtype.is_float:
        return f"({TYPES[dtype]}){{0}}"
    unsigned = "u" if dtype is DataType.UInt64 else ""
    function = f"{TYPES[source]}_to_{unsigned}int{max(dtype.bits, 32)}({{0}})"
    if dtype.bits >= 32:
        return function
    limits = np.iinfo(dtype.numpy)
    return f"({TYPES[dtype]})min(max({function}, {limits.min}), {limits.max})"


def exp_row(low: float, high: float) -> str:
    """A Float's exponential, for arguments of which only this range matters."""
    is_normal = low > math.log(2.0**-126)
    if high <= 0:
        return "exp_flushed({0})" if is_normal else "exp_not_positive({0})"
    return "exp_not_small({0})" if is_normal else "expf({0})"


def bitcast_row(source: DataType, dtype: DataType) -> str:
    rows = {
        (DataType.Float, DataType.Int32): "__float_as_int({0})",
        (DataType.Int32, DataType.Float): "__int_as_float({0})",
        (DataType.Double, DataType.Int): "__double_as_longlong({0})",
        (DataType.Int, DataType.Double): "__longlong_as_double({0})",
    }
    if (source, dtype) == (DataType.Double, DataType.UInt64):
        return f"({TYPES[dtype]}){rows[source, DataType.Int]}"
    source = DataType.Int if source is DataType.UInt64 else source
    return rows.get((source, dtype), f"({TYPES[dtype]}){{0}}")


def literal(dtype: DataType, number: Number) -> str:
    """An exact constant, of `dtype` or of a type that C++ would promote it to."""
    if dtype is DataType.Bool:
        return "true" if number else "false"
    if dtype.is_integer:
        suffix = "" if dtype.bits < 64 else "LL" if dtype.is_signed else "ULL"
        if dtype.bits >= 32 and number == -(1 << dtype.bits - 1):
            return f"{number + 1}{suffix} - 1"  # its magnitude is not of the type
        return f"{number}{suffix}"
    if math.isfinite(number) and not dtype.is_reduced:
        return f"{np.float32(number)!s}f" if dtype is DataType.Float else repr(number)
    bits = f"0x{int(np.array(number, dtype.numpy).view(f'u{dtype.itemsize}')):0{dtype.bits // 4}x}"
    if dtype.is_reduced:
        return bits
    return (
        f"__uint_as_float({bits})" if dtype is DataType.Float else f"__longlong_as_double({bits})"
    )


# Helpers, by name. Each is emitted only if it is called, and none calls another.

_REGISTERS = {"float": "f", "unsigned short": "h", "unsigned": "r", "int": "r"}


def _helper(result: str, name: str, parameters: str, *lines: str) -> tuple[str, str]:
    body = "".join(f"  {line}\n" for line in lines)
    return name, f"static __device__ __forceinline__ {result} {name}({parameters}) {{\n{body}}}\n"


def _ptx(result: str, name: str, instruction: str, type: str, *operands: str) -> tuple[str, str]:
    """A helper that is one instruction."""
    inputs = ", ".join(f'"{_REGISTERS[type]}"({operand})' for operand in operands)
    parameters = ", ".join(f"{type} {operand}" for operand in operands)
    asm = f'asm("{instruction};" : "={_REGISTERS[result]}"(y) : {inputs});'
    return _helper(result, name, parameters, f"{result} y;", asm, "return y;")


def _mma(half: str) -> tuple[str, str]:
    return _helper(
        "float4",
        f"mma_{half}x2",
        "float4 c, int a0, int a1, int a2, int a3, int b0, int b1",
        f'asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 "',
        '    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"',
        '    : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)',
        '    : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));',
        "return c;",
    )


def _saturating(source: str, name: str, result: str, short: str) -> tuple[str, str]:
    """The instruction saturates by itself, but most of its forms turn NaN into the lowest value."""
    line = f"return x != x ? 0 : __{source}2{short}_rz(x);"
    return _helper(result, f"{source}_to_{name}", f"{source} x", line)


def _to_odd(name: str, type: str, convert: str) -> tuple[str, str]:
    return _helper(
        "float",
        name,
        f"{type} x",
        "// Truncate, and set the last bit if that lost any: rounding again is then exact.",
        f"float y = {convert}_rz(x);",
        f"return __int_as_float(__float_as_int(y) | (({type})y != x));",
    )


def _propagating(name: str, ignoring: str, type: str = "double") -> tuple[str, str]:
    line = f"return a != a || b != b ? a + b : {ignoring}(a, b);"
    return _helper(type, name, f"{type} a, {type} b", line)


# Over part of its range, an exponential takes half the PTX of `expf`. With t near x / ln(2), it is
# 2^t * (1 + rest), where rest = x - t * ln(2) is under 2^-15 and takes ln(2) in two pieces. That
# adds half an ulp to the error of ex2, whatever the size of x.
def _exp_not_positive(name: str, flush: str) -> tuple[str, str]:
    return _helper(
        "float",
        name,
        "float x",
        "// The factor is just over 1/ln(2), so the rest is not negative: .sat only clears a NaN.",
        "float t = __fmul_rn(x, 1.4426951f), rest = fmaf(t, -0.6931472f, x), power;",
        'asm("fma.rn.sat.f32 %0, %1, %2, %0;" : "+f"(rest) : "f"(t), "f"(1.9046542e-9f));',
        f'asm("ex2.approx{flush}.f32 %0, %1;" : "=f"(power) : "f"(t));',
        "return fmaf(power, rest, power);",
    )


_EXP_NOT_SMALL = _helper(
    "float",
    "exp_not_small",
    "float x",
    "// The factor is just under 1/ln(2), so an infinite power has a positive rest, and stays so.",
    "float t = __fmul_rn(x, 1.4426949f), rest = fmaf(t, -0.6931472f, x), power;",
    "rest = fminf(fmaf(t, 1.9046542e-9f, rest), 1.0f);  // NaN where t is infinite",
    'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(t));',
    "return fmaf(power, rest, power);",
)

_SHUFFLE = """\
// __shfl_xor_sync, without its moves to and from integer registers.
template <unsigned threads, int distance>
static __device__ __forceinline__ float shuffle_xor(float x) {
  float y;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, %3;"
               : "=f"(y) : "f"(x), "n"(distance), "n"(threads));
  return y;
}
"""


def _load_ahead(name: str, start: str) -> tuple[str, str]:
    text = f"""\
// A load of 8 or 16 bytes, for which the L2 fetches all the 256 around them.
template <typename T> static __device__ __forceinline__ T {name}(const T* p) {{
  union {{ T value; unsigned w[4]; }} y;
  if (sizeof(T) == 8)
    {start}.L2::256B.v2.u32 {{%0, %1}}, [%2];"
        : "=r"(y.w[0]), "=r"(y.w[1]) : "l"(p));
  else
    {start}.L2::256B.v4.u32 {{%0, %1, %2, %3}}, [%4];"
        : "=r"(y.w[0]), "=r"(y.w[1]), "=r"(y.w[2]), "=r"(y.w[3]) : "l"(p));
  return y.value;
}}
"""
    return name, text


_POST = """\
// Each of a block's warps leaves its value in a cell, for all to read after the next barrier.
// The barriers of a scope take turns with two sets of cells, so each protects the readers of the
// one before. Only in a loop do the readers need a barrier of their own.
template <typename T, int warps, int set, int place>
static __device__ __forceinline__ const T* post(T x, unsigned t) {
  alignas(16) __shared__ T cells[warps];
  if (t % 32 == 0) cells[t / 32] = x;
  return cells;
}
"""

_POWER = _helper(
    "unsigned long long",
    "power",
    "unsigned long long square, unsigned long long exponent",
    "unsigned long long result = 1;",
    "for (; exponent != 0; exponent >>= 1, square *= square)",
    "  if (exponent & 1) result *= square;",
    "return result;",
)
_EUCLID = """\
// The greatest common divisor of the magnitudes.
template <typename T> static __device__ __forceinline__ T euclid(T x, T y) {
  unsigned long long a = x > 0 ? x : 0ULL - x, b = y > 0 ? y : 0ULL - y;
  while (b != 0) {
    unsigned long long rest = a % b;
    a = b;
    b = rest;
  }
  return (T)a;
}
"""
# An integer type in a helper's name, in C++, and in an intrinsic's name.
_SATURATED = [
    ("int32", "int", "int"),
    ("int64", "long long", "ll"),
    ("uint64", "unsigned long long", "ull"),
]

HELPERS = dict(
    [
        ("post", _POST),
        _load_ahead("load_ahead", 'asm("ld.global.nc'),
        _load_ahead("load_ahead_in_order", 'asm volatile("ld.global'),  # it stays after a wait
        ("euclid", _EUCLID),
        _POWER,
        ("shuffle_xor", _SHUFFLE),
        _exp_not_positive("exp_not_positive", ""),
        _exp_not_positive("exp_flushed", ".ftz"),  # a subnormal result is 0, in half the time
        _EXP_NOT_SMALL,
        _ptx("float", "from_f16", "cvt.f32.f16 %0, %1", "unsigned short", "x"),
        _helper(
            "float", "from_bf16", "unsigned short x", "return __uint_as_float((unsigned)x << 16);"
        ),
        _ptx("float", "low_bf16", "shl.b32 %0, %1, 16", "unsigned", "pair"),
        _ptx("float", "high_bf16", "and.b32 %0, %1, 0xffff0000", "unsigned", "pair"),
        _ptx("unsigned short", "to_f16", "cvt.rn.f16.f32 %0, %1", "float", "x"),
        _ptx("unsigned short", "to_bf16", "cvt.rn.bf16.f32 %0, %1", "float", "x"),
        _ptx(
            "unsigned short",
            "to_e4m3x2",
            "cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1",
            "float",
            "low",
            "high",
        ),
        _ptx("unsigned", "to_f16x2", "cvt.rn.f16x2.f32 %0, %2, %1", "float", "low", "high"),
        _ptx("unsigned", "to_bf16x2", "cvt.rn.bf16x2.f32 %0, %2, %1", "float", "low", "high"),
        *(
            _ptx("unsigned", f"{op}_{x}x2", f"{op}.rn.{x}x2 %0, %1, %2", "unsigned", "a", "b")
            for op in _PAIRED.values()
            for x in HALF_NAMES.values()
        ),
        *(
            _ptx("int", f"fma_{x}x2", f"fma.rn.{x}x2 %0, %1, %2, %3", "int", "a", "b", "c")
            for x in HALF_NAMES.values()
        ),
        *map(_mma, HALF_NAMES.values()),
        _ptx("float", "minimumf", "min.NaN.f32 %0, %1, %2", "float", "a", "b"),
        _ptx("float", "maximumf", "max.NaN.f32 %0, %1, %2", "float", "a", "b"),
        *(
            _ptx("int", f"dp4a_{a}{b}", f"dp4a.{a}32.{b}32 %0, %1, %2, %3", "int", "a", "b", "c")
            for a in "us"
            for b in "us"
        ),
        _propagating("minimum", "fmin"),
        _propagating("maximum", "fmax"),
        _to_odd("double_to_odd", "double", "__double2float"),
        _to_odd("int_to_odd", "long long", "__ll2float"),
        *(_saturating(source, *names) for source in ("float", "double") for names in _SATURATED),
    ]
)


def _bf16_bits(x: str) -> str:
    bits = f"__float_as_uint({x})"
    return f"{x} != {x} ? 0x7fffu : ({bits} + 0x7fffu + ({bits} >> 16 & 1)) >> 16"


# In place of the instructions that came with sm_80.
_TURING_HELPERS = dict(
    [
        _helper("unsigned short", "to_bf16", "float x", f"return {_bf16_bits('x')};"),
        _helper(
            "unsigned",
            "to_bf16x2",
            "float low, float high",
            f"unsigned a = {_bf16_bits('low')};",
            f"unsigned b = {_bf16_bits('high')};",
            "return a | b << 16;",
        ),
        _helper(
            "unsigned",
            "to_f16x2",
            "float low, float high",
            "unsigned short a, b;",
            'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(a) : "f"(low));',
            'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(b) : "f"(high));',
            "return a | (unsigned)b << 16;",
        ),
        _propagating("minimumf", "fminf", "float"),
        _propagating("maximumf", "fmaxf", "float"),
    ]
)


def _is_before(arch: str, capability: int) -> bool:
    return int(re.sub(r"\D", "", arch)) < capability


def helpers_for(arch: str) -> dict[str, str]:
    return HELPERS | _TURING_HELPERS if _is_before(arch, 80) else HELPERS


def paired_helper(op: Op, dtype: DataType, arch: str) -> str | None:
    """The helper that applies `op` to two pairs of a half type, if `arch` has an instruction."""
    if op not in _PAIRED or _is_before(arch, 53 if dtype is DataType.Half else 90):
        return None
    return f"{_PAIRED[op]}_{HALF_NAMES[dtype]}x2"
