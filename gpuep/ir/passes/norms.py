"""Finds layer norm and RMS norm that are spelled out in means, a root and a quotient."""

from gpuep.ir import composites
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import DType, is_float
from gpuep.ir.graph import Value
from gpuep.ir.passes.matching import bare, is_close, is_reduction, number, operands, quotients, scaled
from gpuep.ir.rewrite import Readers
from gpuep.ir.sizes import product


def find_norm(value: Value, readers: Readers) -> Value | None:
    if value.operation not in ("multiply", "divide") or not is_float(value.dtype):
        return None
    dtype = value.dtype
    for dividend, root in quotients(value):
        if root.operation != "sqrt":
            continue
        x = bare(dividend, dtype)
        variance, epsilon = _without_epsilon(bare(root.inputs[0], dtype))
        square, axes = _mean(variance, dtype) or (variance, ())
        if not axes or square.operation != "multiply" or any(bare(each, dtype) is not x for each in square.inputs):
            continue
        center = x.operation == "subtract" and _mean(x.inputs[1], dtype) == (bare(x.inputs[0], dtype), axes)
        x = bare(x.inputs[0], dtype) if center else x
        if x.shape == value.shape and readers.private(value, x):
            return p.cast(composites.normalize(x, axes, epsilon, center=center), dtype)
    return None


def _without_epsilon(value: Value) -> tuple[Value, float]:
    for variance, other in operands(value, "add"):
        if (epsilon := number(other)) is not None and 0 <= epsilon <= 1:
            return variance, epsilon
    return value, 0.0


def _mean(value: Value, dtype: DType) -> tuple[Value, tuple[int, ...]] | None:
    """What the value is the mean of, and along which axes."""
    value = bare(value, dtype)
    scaling = scaled(value)
    if not scaling and value.operation != "divide":
        return None
    total = bare(scaling[0] if scaling else value.inputs[0], dtype)
    if not is_reduction(total, "add"):
        return None
    x, axes = total.inputs[0], total.attributes["axes"]
    count = product(x.shape[axis] for axis in axes)
    if isinstance(count, int):
        divides_by_count = scaling is not None and is_close(scaling[1], 1 / count, value.dtype)
    else:
        divides_by_count = value is value.inputs[0] / count
    # A mean of something repeated has lost its axes under `bare`.
    return (bare(x, dtype), axes) if divides_by_count and bare(x, dtype).shape == x.shape else None
