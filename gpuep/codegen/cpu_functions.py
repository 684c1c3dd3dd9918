"""The functions and hints of the cpu schedule, which only OpenCL has."""

import math

from gpuep.ir.approximations import ERF, TANH, Rational


def _polynomial(coefficients: tuple[float, ...], variable: str) -> str:
    text = f"{coefficients[0]!r}f"
    for coefficient in coefficients[1:]:
        text = f"({text} * {variable} + {coefficient!r}f)"
    return text


def _rational(name: str, fit: Rational) -> str:
    return f"""\
FUNCTION float {name}(float x) {{
  const float square = x * x;
  const float y = x * {_polynomial(fit.numerator, "square")} / {_polynomial(fit.denominator, "square")};
  return x > {fit.limit}f ? 1.0f : x < -{fit.limit}f ? -1.0f : y;
}}
"""


def cpu_functions(width: int) -> str:
    """A CPU driver's own exp, tanh and erf have branches or calls, which keep a loop from being vectorised."""
    hints = f"vectorize(assume_safety) vectorize_width({width}) interleave_count(1) unroll(disable)"
    if width == 16:  # AVX-512 masks a loop's last vector for free, which spares the scalar loop and its code.
        hints += " vectorize_predicate(enable)"
    return f"""\
#define VECTORIZE _Pragma("clang loop {hints}")
#define VECTORIZE_WHOLE _Pragma("clang loop vectorize(assume_safety) vectorize_width({width}) interleave_count(4)")
#if defined(HAS_VNNI) && defined(__x86_64__)
#define ADD_BYTE_PRODUCTS(sum, left, right) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"((int16)(left)), "v"(right))
#else
#define ADD_BYTE_PRODUCTS(sum, left, right) sum += ((left) & 255) * (right << 24 >> 24) \\
  + ((left) >> 8 & 255) * (right << 16 >> 24) + ((left) >> 16 & 255) * (right << 8 >> 24) \\
  + ((left) >> 24 & 255) * (right >> 24)
#endif
#if defined(__clang__) && !defined(__SPIR__)
#define PREFETCH(address) __builtin_prefetch((const void*)(size_t)(address), 0, 2)
#else
#define PREFETCH(address)
#endif
FUNCTION float float_exp(float x) {{
  x = x < -104.0f ? -104.0f : x;
  x = x > 89.0f ? 89.0f : x;
  const float shifted = x * {1 / math.log(2)!r}f + 12582912.0f;  // Adding 1.5 * 2^23 rounds to an integer.
  const float whole = shifted - 12582912.0f;
  const float rest = x - whole * 0.693359375f + whole * {0.693359375 - math.log(2)!r}f;
  const int power = as_int(shifted) - 0x4b400000, part = power >> 1;  // Two factors, as 2^128 is no float.
  const float series = {_polynomial(tuple(1 / math.factorial(n) for n in range(7, -1, -1)), "rest")};
  return series * as_float((u32)(part + 127) << 23) * as_float((u32)(power - part + 127) << 23);
}}
// Integers in the order of the floats, since only an integer maximum vectorises. The mapping is its own inverse.
FUNCTION int ordered(int bits) {{ return bits ^ (bits >> 31 & 0x7fffffff); }}
{_rational("float_erf", ERF)}{_rational("float_tanh", TANH)}"""
