"""The types of 8 bits and fewer that C lacks. Each element takes one byte, and lies in its low bits as in ml_dtypes."""

from functools import cache

import ml_dtypes
import numpy as np

from gpuep.ir.dtypes import FLOAT32, DType

_POWER_OF_TWO: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
FLOATS: tuple[DType, ...] = (
    *(np.dtype(getattr(ml_dtypes, f"float8_{form}")) for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
    *(np.dtype(getattr(ml_dtypes, f"float{form}fn")) for form in ("6_e2m3", "6_e3m2", "4_e2m1")),
    _POWER_OF_TWO,
)
# The bits of each integer type, and the type that holds it in a register.
INTEGERS: dict[DType, tuple[int, str]] = {
    np.dtype(getattr(ml_dtypes, f"{name}{bits}")): (bits, register)
    for name, register in (("int", "i8"), ("uint", "u8"))
    for bits in (2, 4)
}


def wrap(element: str, dtype: DType) -> str:
    """The narrow integer in an integer's low bits."""
    bits, register = INTEGERS[dtype]
    return f"({register})((u32)({element}) << {8 - bits}) >> {8 - bits}"


def functions_for(source: str) -> str:
    """The conversions that a source calls."""
    return "".join(_conversions(dtype) for dtype in FLOATS if dtype.name in source)


@cache
def _conversions(dtype: DType) -> str:
    decoder, encoder = f"FUNCTION float {dtype}_to_float(u32 bits)", f"FUNCTION u8 float_to_{dtype}(float x)"
    if dtype == _POWER_OF_TWO:  # A float32's exponent field. Cast does its own rounding.
        return f"""\
{decoder} {{ return as_float(bits << 23 | (bits == 0 || bits == 255 ? 0x400000u : 0u)); }}
{encoder} {{ return as_uint(x) >> 23; }}
"""
    info = ml_dtypes.finfo(dtype)
    sign, dropped = 1 << (info.bits - 1), 23 - info.nmant
    rebias = (126 + info.minexp) << info.nmant
    step = float(info.smallest_subnormal)

    def code(number: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.array(number, FLOAT32).astype(dtype).view(np.uint8))

    every = np.arange(2 * sign, dtype=np.uint8).view(dtype).astype(FLOAT32)
    special = "".join(
        f"bits == {bits} ? as_float({every.view(np.uint32)[bits]:#x}u) : "
        for bits in np.flatnonzero(~np.isfinite(every))
    )
    return f"""\
{decoder} {{
  const u32 size = bits & {sign - 1};
  const float x = size < {1 << info.nmant} ? size * {step!r}f : as_float((size + {rebias}) << {dropped});
  return {special}bits & {sign} ? -x : x;
}}
{encoder} {{
  const u32 raw = as_uint(x) & 0x7fffffff, negative = as_uint(x) >> 31;
  const u32 normal = ((raw + {(1 << dropped - 1) - 1} + (raw >> {dropped} & 1)) >> {dropped}) - {rebias};
  const u32 size = fabs(x) < {float(info.smallest_normal)!r}f ? (u32)rint(fabs(x) * {1 / step!r}f) : normal;
  if (x != x) return negative ? {code(-np.nan)} : {code(np.nan)};
  if (size > {code(float(info.max))}) return negative ? {code(-np.inf)} : {code(np.inf)};
  return !negative ? size : size ? size | {sign} : {code(-0.0)};
}}
"""
