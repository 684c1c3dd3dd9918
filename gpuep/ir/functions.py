"""The elementwise functions, defined by numpy. Operands have one type, which is also the result's, bar comparisons."""

import math
from collections.abc import Callable

import numpy as np

from gpuep.ir.approximations import ERF
from gpuep.ir.dtypes import BOOL, FLOAT64, Array, DType, is_float


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    result = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        result += coefficient
        result *= x
    result += coefficients[-1]
    return result


def _erf(x: Array) -> Array:
    if x.dtype == FLOAT64:
        return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), FLOAT64)
    # Just past the limit the fit passes 1, so that the clipped result saturates exactly.
    x = np.clip(x, -ERF.limit - 0.3, ERF.limit + 0.3)
    square = x * x
    result = _polynomial(ERF.numerator, square)
    result *= x
    result /= _polynomial(ERF.denominator, square)
    return np.clip(result, -1, 1)


def _divide(left: Array, right: Array) -> Array:
    """Integers round toward zero, and give 0 for a divisor of 0."""
    quotient: Array = left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right
    return quotient


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "i":
        result: Array = base**exponent
        return result
    # A negative power of an integer rounds to 0 unless the base is 1 or -1.
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, base ** np.abs(exponent))


COMPARISONS = frozenset({"equal", "less", "less_equal", "isnan"})
_ON_BITS = frozenset({"not", "and", "or", "xor", "left_shift", "right_shift"})
_ON_BOOLEANS = frozenset({"not", "and", "or", "xor", "where", "minimum", "maximum", "add", "multiply"})

FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{
        name: getattr(np, name)
        for name in (
            *("negative", "abs", "floor", "ceil", "rint", "sqrt", "exp", "expm1", "log", "log1p", "isnan"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
            *("add", "subtract", "multiply", "minimum", "maximum", "equal", "less", "less_equal", "where"),
            *("left_shift", "right_shift"),
        )
    },
    "divide": _divide,
    "remainder": np.fmod,  # Takes the dividend's sign.
    "power": _power,
    # Logical on booleans, bitwise on integers.
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))),
}


def is_defined(function: str, dtype: DType) -> bool:
    if dtype == BOOL:
        return function in COMPARISONS or function in _ON_BOOLEANS
    return function not in _ON_BITS or not is_float(dtype)
