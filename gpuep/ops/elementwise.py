"""Arithmetic, comparisons and logic, element by element."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from gpuep.ir import primitives as p
from gpuep.ir.builder import broadcast_shapes
from gpuep.ir.composites import widen
from gpuep.ir.dtypes import FLOAT64, is_float
from gpuep.ir.graph import Operand, Value
from gpuep.ir.simplify import uniform_content
from gpuep.ops.registry import Context, choose, operator

_SAME_NAMES = (
    *("Abs", "Ceil", "Floor", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Sigmoid", "IsNaN", "Equal", "Less", "Where"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_PLAIN = (
    {name: name.lower() for name in _SAME_NAMES}
    | {prefix + name: name.lower() for prefix in ("", "Bitwise") for name in ("Not", "And", "Or", "Xor")}
    | {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
    | {"Neg": "negative", "Round": "rint", "LessOrEqual": "less_equal"}
)
_VARIADIC = {"Sum": "add", "Max": "maximum", "Min": "minimum"}


def _plain(function: str) -> Callable[..., Value]:
    return lambda context, *operands: p.apply(function, *operands)


def _variadic(function: str) -> Callable[..., Value]:
    return lambda context, *operands: reduce(partial(p.apply, function), operands)


for _table, _make in ((_PLAIN, _plain), (_VARIADIC, _variadic)):
    for _op_type, _function in _table.items():
        operator(_op_type)(_make(_function))


def clamp(x: Value, low: Operand | None, high: Operand | None) -> Value:
    """NaN stays NaN, and `high` wins where the bounds cross."""
    x = x if low is None else p.apply("maximum", x, low)
    return x if high is None else p.apply("minimum", x, high)


@operator("Identity")
def identity(context: Context, x: Value) -> Value:
    return x


@operator("Greater")
def greater(context: Context, a: Value, b: Value) -> Value:
    return p.apply("less", b, a)


@operator("GreaterOrEqual")
def greater_or_equal(context: Context, a: Value, b: Value) -> Value:
    return p.apply("less_equal", b, a)


@operator("Mean")
def mean(context: Context, *operands: Value) -> Value:
    return p.cast(reduce(Value.__add__, map(widen, operands)) / len(operands), operands[0].dtype)


@operator("Reciprocal")
def reciprocal(context: Context, x: Value) -> Value:
    return 1 / x


@operator("Erf")
def erf(context: Context, x: Value) -> Value:
    return p.cast(p.apply("erf", x if is_float(x.dtype) else p.cast(x, np.float32)), x.dtype)


@operator("Sign")
def sign(context: Context, x: Value) -> Value:
    capped = p.apply("where", p.apply("less", 0, x), 1, x)
    return capped if x.dtype.kind == "u" else p.apply("where", p.apply("less", x, 0), -1, capped)


@operator("IsInf")
def is_inf(context: Context, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = widen(x)
    if detect_negative and detect_positive:
        return p.apply("equal", p.apply("abs", x), np.inf)
    return p.apply("equal", x, np.inf if detect_positive else -np.inf if detect_negative else np.nan)


@operator("Pow")
def power(context: Context, x: Value, y: Value) -> Value:
    # `power` costs tens of multiplications, and models nearly always ask for a square or a cube.
    if (exponent := uniform_content(y)) in (1, 2, 3):
        result = reduce(Value.__mul__, [widen(x) if exponent == 3 else x] * int(exponent or 1))
        return p.broadcast(p.cast(result, x.dtype), broadcast_shapes(x.shape, y.shape))
    if x.dtype == y.dtype:
        return p.apply("power", x, y)
    if is_float(x.dtype):
        common = FLOAT64 if y.dtype == FLOAT64 else widen(x).dtype
    else:
        common = FLOAT64 if is_float(y.dtype) else x.dtype
    return p.cast(p.apply("power", p.cast(x, common), p.cast(y, common)), x.dtype)


def floor_remainder(a: Value, b: Value) -> Value:
    """The remainder with the divisor's sign, zeros included. It folds on sizes."""
    rest = p.apply("remainder", a, b)
    if a.dtype.kind == "u":
        return rest
    if_positive = p.apply("where", p.apply("less", rest, 0), rest + b, p.apply("abs", rest))
    if_negative = p.apply("where", p.apply("less", 0, rest), rest + b, -p.apply("abs", rest))
    return p.apply("where", p.apply("less", b, 0), if_negative, if_positive)


@operator("Mod")
def modulo(context: Context, a: Value, b: Value, *, fmod: int = 0) -> Value:
    return p.apply("remainder", a, b) if fmod else floor_remainder(a, b)


@operator("BitShift")
def bit_shift(context: Context, x: Value, y: Value, *, direction: str) -> Value:
    return p.apply(choose("direction", direction, {"LEFT": "left_shift", "RIGHT": "right_shift"}), x, y)


@operator("Clip")
def clip_by_attributes(context: Context, x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return clamp(x, min, max)


@operator("Clip", since=11)
def clip(context: Context, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    return clamp(x, low and p.reshape(low, ()), high and p.reshape(high, ()))
