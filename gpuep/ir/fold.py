"""Shape arithmetic: small integer tensors whose elements are symbolic sizes are computed while compiling."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuep.ir import guards, sizes
from gpuep.ir.dtypes import BOOL, INT32, INT64, Array, DType
from gpuep.ir.evaluate import evaluate_constant, prepare
from gpuep.ir.graph import VIEWS, Value
from gpuep.ir.sizes import Size

SMALL = 256  # Elements. Constants up to this size are folded at once.
_MOST_SIZES = 32
_GROWING = frozenset({"add", "subtract", "multiply", "reduce", "cast"})


def _magnitude(size: Size) -> Size:
    return -size if guards.less(size, 0) else size


def _divide(left: Size, right: Size) -> Size:
    """Rounds toward zero, as the tensor function does."""
    if guards.equal(right, 0):
        return 0
    quotient = _magnitude(left) // _magnitude(right)
    return quotient if guards.less(left, 0) == guards.less(right, 0) else -quotient


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "abs": _magnitude,
    "divide": _divide,
    "remainder": lambda left, right: 0 if guards.equal(right, 0) else left - _divide(left, right) * right,
    "minimum": sizes.minimum,
    "maximum": sizes.maximum,
    "equal": guards.equal,
    "less": guards.less,
    "less_equal": lambda left, right: not guards.less(right, left),
    "where": lambda condition, left, right: left if condition else right,
}


def known_content(value: Value) -> Array | None:
    """The elements, if compiling can know them. Where some are symbolic the array holds objects."""
    if value.primitive == "sizes":
        return np.array(value.attributes["entries"], dtype=object).reshape(guards.hints(value.shape))
    return None if value.key is None else evaluate_constant(value)


def fold_sizes(value: Value) -> Value | None:
    if value.dtype not in (INT64, INT32, BOOL) or not any(operand.primitive == "sizes" for operand in value.inputs):
        return None
    if any(operand.key is None and operand.primitive != "sizes" for operand in value.inputs):
        return None
    if any(guards.hint(each.size) > _MOST_SIZES for each in (value, *value.inputs)):
        return None
    arrays: list[Any] = [known_content(operand) for operand in value.inputs]
    if value.primitive == "gather" and all(operand.key for operand in value.inputs[1:]):
        return value.builder.sizes(prepare(value, guards.concrete)(arrays[0].astype(object), *arrays[1:]), value.dtype)
    arrays = [array.astype(object) for array in arrays]
    if value.primitive in VIEWS:
        result = prepare(value, guards.concrete)(*arrays)
    elif value.operation in _FUNCTIONS:
        result = np.frompyfunc(_FUNCTIONS[value.operation], len(arrays), 1)(*arrays)
    elif value.primitive == "cast" and value.dtype != BOOL:
        result = arrays[0]
    elif value.primitive == "reduce":
        function = np.frompyfunc(_FUNCTIONS[value.attributes["function"]], 2, 1)
        result = arrays[0]
        for axis in value.attributes["axes"]:
            result = function.reduce(result, axis, keepdims=True)
    else:
        return None
    # A size never wraps, and a tensor's element does.
    may_grow = value.operation in _GROWING and value.dtype != BOOL
    if may_grow and not all(_fits(size, value.dtype) for size in np.ravel(np.array(result, object))):
        return None
    return value.builder.sizes(result, value.dtype)


def _fits(size: Size, dtype: DType) -> bool:
    limit = 1 << 8 * dtype.itemsize - 1
    return not guards.less(size, -limit) and guards.less(size, limit)
