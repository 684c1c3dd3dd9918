"""Finds GELU. Exporters order its products in many ways, so expressions are multiplied out and compared."""

import math
from collections import defaultdict

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import DType, is_float
from gpuep.ir.graph import Value
from gpuep.ir.passes.matching import is_close, number, scaled
from gpuep.ir.rewrite import Readers

Polynomial = dict[tuple[Value, ...], float]  # The coefficient of each product of values.

_DEPTH = 5
_MOST_TERMS = 4
# For each form: its name, and the coefficient of each power of x inside the curve.
_FORMS = {
    "erf": ("gelu", {1: math.sqrt(0.5)}),
    "tanh": ("gelu_tanh", {1: math.sqrt(2 / math.pi), 3: 0.044715 * math.sqrt(2 / math.pi)}),
}


def find_gelu(value: Value, readers: Readers) -> Value | None:
    if value.operation not in ("multiply", "divide", "add") or not is_float(value.dtype):
        return None
    outer = _expand(value, readers, _DEPTH)
    if sorted(map(len, outer)) != [1, 2]:
        return None
    (x,), pair = sorted(outer, key=len)
    curve = pair[pair[0] is x]
    if curve.operation not in _FORMS or not readers.sole(curve) or not readers.sole(curve.inputs[0]):
        return None
    name, powers = _FORMS[curve.operation]
    inner = _expand(curve.inputs[0], readers, _DEPTH)
    if _matches(outer, {(x,): 0.5, _product(x, curve): 0.5}, value.dtype) and _matches(
        inner, {(x,) * power: coefficient for power, coefficient in powers.items()}, value.dtype
    ):
        return p.apply(name, x)
    return None


def _product(*factors: Value) -> tuple[Value, ...]:
    return tuple(sorted(factors, key=id))


def _matches(actual: Polynomial, expected: Polynomial, dtype: DType) -> bool:
    return actual.keys() == expected.keys() and all(is_close(actual[term], expected[term], dtype) for term in actual)


def _expand(value: Value, readers: Readers, depth: int) -> Polynomial:
    """Multiply out sums and products, down to the values that something else reads too."""

    def part(operand: Value) -> Polynomial:
        if (constant := number(operand)) is not None:
            return {(): constant}
        return _expand(operand, readers, depth - 1) if depth and readers.sole(operand) else {(operand,): 1.0}

    if scaling := scaled(value):
        return {term: coefficient * scaling[1] for term, coefficient in part(scaling[0]).items()}
    if value.operation not in ("add", "multiply") or value.key is not None:
        return {(value,): 1.0}
    left, right = (part(operand).items() for operand in value.inputs)
    terms = [*left, *right]
    if value.operation == "multiply":
        terms = [(_product(*one, *other), a * b) for one, a in left for other, b in right]
    result: Polynomial = defaultdict(float)
    for term, coefficient in terms:
        result[term] += coefficient
    return result if len(result) <= _MOST_TERMS else {(value,): 1.0}
