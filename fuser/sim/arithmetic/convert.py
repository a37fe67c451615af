"""cvt: every conversion among the integer types, f16, bf16, f32 and f64, and from f32 to e4m3."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from fuser.sim.arithmetic import rounding
from fuser.sim.ptx.rules import Compute, Semantics, canonical, flushing, saturate, then
from fuser.sim.ptx.types import TYPES, DType, Value, bits_of, uniform

_TO_WHOLE: dict[str, Callable[[Value], Value]] = {
    "rni": np.rint,
    "rzi": np.trunc,
    "rmi": np.floor,
    "rpi": np.ceil,
}


def _keep_finite(a: Value) -> Value:
    """The largest finite value has the bits just below those of infinity."""
    bits: Value = bits_of(a) - np.isinf(a)
    return bits.view(a.dtype)


_CLAMPS: dict[str, Callable[[Value], Value]] = {
    "sat": saturate,
    "relu": lambda a: np.where(a <= 0, np.zeros(1, a.dtype), a),
    "satfinite": _keep_finite,
}


def conversion(modifiers: list[str]) -> Semantics | None:
    """The meaning of cvt with these modifiers, if it has one."""
    if sorted(modifiers) == ["e4m3x2", "f32", "rn", "satfinite"]:
        return Semantics((TYPES["b16"],), (TYPES["f32"],) * 2, _to_e4m3x2)
    types = [word for word in modifiers if word in TYPES]
    options = set(modifiers) - set(types)
    if len(types) != 2 or "pred" in types or types[1].endswith("x2"):
        return None
    target, source = TYPES[types[0].removesuffix("x2")], TYPES[types[1]]
    if _is_integer(target):
        compute = _to_integer(target, source, options - {"ftz"})
    else:
        compute = _to_float(target, source, options - {"ftz"})
    if compute is None:
        return None
    if "ftz" in options:
        compute = flushing(compute)
    if types[0].endswith("x2"):
        return Semantics((TYPES["b32"],), (source, source), _paired(compute))
    return Semantics((target,), (source,), compute)


def _is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def _paired(compute: Compute) -> Compute:
    return lambda high, low: bits_of(compute(high)).astype(np.uint32) << 16 | bits_of(compute(low))


def _to_e4m3x2(high: Value, low: Value) -> Value:
    def bits(a: Value) -> Value:
        finite = np.clip(a, -448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        return np.where(np.isnan(a), 0x7F, finite).astype(np.uint16)

    pair: Value = bits(high) << 8 | bits(low)
    return pair


def _to_integer(target: DType, source: DType, options: set[str]) -> Compute | None:
    if not _is_integer(source):
        modes = options - {"sat"}  # which these do anyway
        to_whole = _TO_WHOLE.get(modes.pop()) if len(modes) == 1 else None
        return (lambda a: _saturating_cast(a, to_whole, target)) if to_whole else None
    if options == {"sat"}:
        low = max(np.iinfo(target).min, np.iinfo(source).min)
        high = min(np.iinfo(target).max, np.iinfo(source).max)
        return lambda a: np.clip(a, low, high).astype(target)
    return None if options else lambda a: a.astype(target)


def _saturating_cast(a: Value, to_whole: Callable[[Value], Value], target: DType) -> Any:
    whole, limits = to_whole(a.astype(np.float64)), np.iinfo(target)
    result = np.maximum(whole, limits.min).astype(target)
    result = np.where(whole >= float(limits.max), limits.max, result)
    # NaN gives 0 only when both types are narrow. Otherwise it gives the top bit alone.
    wide = 8 in (a.itemsize, target.itemsize)
    return np.where(np.isnan(whole), uniform(wide << limits.bits - 1, target), result)


def _to_float(target: DType, source: DType, options: set[str]) -> Compute | None:
    mode, *others = sorted(options - _CLAMPS.keys()) or ["rn"]
    if others or mode not in (*rounding.MODES, *(_TO_WHOLE if source == target else ())):
        return None

    def rounded(a: Value) -> Value:
        if mode in _TO_WHOLE:
            return _TO_WHOLE[mode](a)
        change = rounding.from_integer if _is_integer(source) else rounding.narrow
        return change(a, target, mode)

    compute: Compute = rounded
    for name, clamp in _CLAMPS.items():
        if name in options:
            compute = then(compute, clamp)
    return then(compute, canonical)
