"""float32 functions without branches. A CPU driver's own have branches or calls, which keep a loop from vectorising.

Their relative error is below 1e-6.
"""

import math
from collections.abc import Sequence

from gpuep.ir.approximations import ERF, TANH, Rational

# The first 192 bits of 1 / (2 pi). A float times 24 of them is exact in a double, which reduces any angle exactly.
_INVERSE_TURN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410
_TURN_PARTS = [math.ldexp(_INVERSE_TURN >> 168 - 24 * part & 0xFFFFFF, -24 * (part + 1)) for part in range(8)]


def _polynomial(coefficients: Sequence[float], variable: str, suffix: str = "f") -> str:
    """Highest power first."""
    text = f"{float(coefficients[0])!r}{suffix}"
    for coefficient in coefficients[1:]:
        text = f"({text} * {variable} + {float(coefficient)!r}{suffix})"
    return text


def _rational(name: str, fit: Rational) -> str:
    return f"""\
FUNCTION float {name}(float x) {{
  const float square = x * x;
  const float y = x * {_polynomial(fit.numerator, "square")} / {_polynomial(fit.denominator, "square")};
  return x > {fit.limit}f ? 1.0f : x < -{fit.limit}f ? -1.0f : y;
}}
"""


_PORTABLE = f"""\
FUNCTION float float_exp(float x) {{
  x = x < -104.0f ? -104.0f : x;
  x = x > 89.0f ? 89.0f : x;
  const float shifted = x * {1 / math.log(2)!r}f + 12582912.0f;  // Adding 1.5 * 2^23 rounds to an integer.
  const float whole = shifted - 12582912.0f;
  const float rest = x - whole * 0.693359375f + whole * {0.693359375 - math.log(2)!r}f;
  const int power = as_int(shifted) - 0x4b400000, part = power >> 1;  // Two factors, as 2^128 is no float.
  const float series = {_polynomial([1 / math.factorial(n) for n in range(7, -1, -1)], "rest")};
  return series * as_float((u32)(part + 127) << 23) * as_float((u32)(power - part + 127) << 23);
}}
{_rational("float_erf", ERF)}{_rational("float_tanh", TANH)}"""


def _logarithm(kind: str, terms: int) -> str:
    """Of a positive float, as 2 atanh((m - 1) / (m + 1)) for a mantissa m between sqrt(1/2) and sqrt(2)."""
    suffix = "f" * (kind == "float")
    return f"""\
FUNCTION {kind} logarithm_as_{kind}(float x) {{
  const int exponent = (int)(as_uint(x) - 0x3f3504f3u) >> 23;
  const {kind} mantissa = as_float(as_uint(x) - ((u32)exponent << 23));
  const {kind} ratio = (mantissa - 1) / (mantissa + 1), square = ratio * ratio;
  const {kind} series = {_polynomial([2 / (2 * n + 1) for n in reversed(range(terms))], "square", suffix)};
  return x == 0 ? -INFINITY : x < INFINITY ? ratio * series + exponent * {math.log(2)!r}{suffix} : x;
}}
"""


_REPLACEMENTS = {
    "rint": "return __builtin_rintf(x);",
    "floor": "return __builtin_floorf(x);",
    "ceil": "return __builtin_ceilf(x);",
    "log": "return x < 0 ? NAN : logarithm_as_float(x);",
    "log1p": "const float sum = 1 + x; return sum == 1 || x == INFINITY ? x : log(sum) * (x / (sum - 1));",
    "expm1": f"""
  const float series = x * {_polynomial([1 / math.factorial(n) for n in range(9, 0, -1)], "x")};
  return fabs(x) < 0.5f ? series : float_exp(x) - 1;""",
    "sin": "return x == 0 ? x : sine_of_turns(turns(x));",
    "cos": "return sine_of_turns(turns(x) + 0.25);",
    "tan": "return sin(x) / cos(x);",
    "atan": f"""
  const float size = fabs(x);
  const int eighths = size > {math.sqrt(2) + 1}f ? 2 : size > {math.sqrt(2) - 1}f;  // Of a turn, taken off the angle.
  const float rest = (eighths == 2 ? -1 : size - eighths) / (eighths == 2 ? size : size * eighths + 1);
  const float square = rest * rest;
  const float series = {_polynomial([(-1) ** n / (2 * n + 1) for n in reversed(range(9))], "square")};
  return __builtin_copysignf(rest * series + eighths * {math.pi / 4}f, x);""",
    "asin": "return atan(x / sqrt((1 - x) * (1 + x)));",
    "acos": "return 2 * atan(sqrt((1 - x) / (1 + x)));",
}
_OVERLOAD = "FUNCTION __attribute__((overloadable))"


def _replace(name: str, body: str, parameters: str = "x") -> str:
    """The driver's function still serves doubles."""
    floats, doubles = (", ".join(f"{kind} {each}" for each in parameters) for kind in ("float", "double"))
    return f"""\
{_OVERLOAD} double own_{name}({doubles}) {{ return {name}({", ".join(parameters)}); }}
{_OVERLOAD} float own_{name}({floats}) {{ {body} }}
#undef {name}
#define {name} own_{name}
"""


_POWER = """
  const double exact = y * logarithm_as_double(fabs(x));
  const float high = exact, scale = fabs(high) < 200 ? 1 + (float)(exact - high) : 1;
  const float size = y == 0 || fabs(x) == 1 ? 1 : float_exp(high) * scale;
  const bool is_whole = rint(y) == y, is_odd = is_whole && rint(y / 2) != y / 2;
  return x < 0 && x > -INFINITY && !is_whole ? NAN : is_odd ? __builtin_copysignf(size, x) : size;"""

# Compilers that go through SPIR vectorise the standard functions themselves, or refuse these built-ins.
MATH = f"""\
{_PORTABLE}\
#if defined(__clang__) && !defined(__SPIR__) && defined(cl_khr_fp64)
FUNCTION float own_half_to_float(u16 bits) {{ return __builtin_load_halff((const half*)&bits); }}
FUNCTION u16 own_float_to_half(float x) {{ u16 bits; __builtin_store_halff(x, (half*)&bits); return bits; }}
#undef load_half
#undef store_half
#define half_to_float own_half_to_float
#define float_to_half own_float_to_half
#define load_half(pointer, offset) half_to_float((pointer)[offset])
#define store_half(pointer, offset, x) (pointer)[offset] = float_to_half(x)
{_logarithm("float", 5)}{_logarithm("double", 7)}\
FUNCTION double fraction(double x) {{ return x - __builtin_rint(x); }}
FUNCTION double turns(double x) {{ return {" + ".join(f"fraction(x * {part.hex()})" for part in _TURN_PARTS)}; }}
FUNCTION float sine_of_turns(double x) {{
  x = fraction(x);
  const float angle = (x > 0.25 ? 0.5 - x : x < -0.25 ? -0.5 - x : x) * {math.tau!r}, square = angle * angle;
  return angle * {_polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(7))], "square")};
}}
{"".join(_replace(name, body) for name, body in _REPLACEMENTS.items())}{_replace("pow", _POWER, "xy")}\
#endif
"""
