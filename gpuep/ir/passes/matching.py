"""Questions that several passes ask of a value."""

from collections.abc import Iterator

import ml_dtypes

from gpuep.ir.dtypes import FLOAT32, HALVES, DType, is_float
from gpuep.ir.graph import Value
from gpuep.ir.simplify import unbroadcast, uniform_content


def number(value: Value) -> float | None:
    """The number in every element of a constant, if there is just one."""
    return None if unbroadcast(value).key is None else uniform_content(value)


def is_close(actual: float, expected: float, dtype: DType) -> bool:
    """Whether a constant is the expected one, but for rounding to its type and a few products in it."""
    roundings = 1 if dtype in HALVES else 16
    return abs(actual - expected) <= roundings * float(ml_dtypes.finfo(dtype).eps) * abs(expected)


def operands(value: Value, function: str) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative function, in both orders; nothing for any other value."""
    if value.operation == function:
        left, right = value.inputs
        yield left, right
        yield right, left


def scaled(value: Value) -> tuple[Value, float] | None:
    """`x` and the factor, for a float `x` that is multiplied or divided by one number."""
    if value.operation not in ("multiply", "divide") or not is_float(value.dtype):
        return None
    if value.operation == "divide":
        divisor = number(value.inputs[1])
        return (value.inputs[0], 1 / divisor) if divisor else None
    for x, other in operands(value, "multiply"):
        if (factor := number(other)) is not None:
            return x, factor
    return None


def is_half_cast(value: Value) -> bool:
    """Whether the value converts between a half type and float32, in which arithmetic on halves happens anyway."""
    if value.primitive != "cast":
        return False
    types = (value.dtype, value.inputs[0].dtype)
    return FLOAT32 in types and any(each in HALVES for each in types)


def bare(value: Value, dtype: DType) -> Value:
    """The value under broadcasts and, in a computation of a half type, under casts to and from float32."""
    while value.primitive == "broadcast" or (dtype in HALVES and is_half_cast(value)):
        value = value.inputs[0]
    return value


def quotients(value: Value) -> Iterator[tuple[Value, Value]]:
    """The dividend and the bare divisor of `a / b` or `a * (1 / b)`."""
    if value.operation == "divide":
        yield value.inputs[0], bare(value.inputs[1], value.dtype)
    for dividend, other in operands(value, "multiply"):
        inverse = bare(other, value.dtype)
        if inverse.operation == "divide" and number(inverse.inputs[0]) == 1:
            yield dividend, bare(inverse.inputs[1], value.dtype)


def is_reduction(value: Value, function: str) -> bool:
    return value.primitive == "reduce" and value.attributes["function"] == function


def reduces(value: Value, function: str, x: Value, dtype: DType) -> bool:
    """Whether the value is a reduction of `x` itself. One of a broadcast of it counts elements many times."""
    return is_reduction(value, function) and bare(value.inputs[0], dtype) is x and value.inputs[0].shape == x.shape
