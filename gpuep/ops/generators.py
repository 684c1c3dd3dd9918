"""Operators that make a tensor from attributes and sizes."""

from typing import Any

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.dtypes import FLOAT32, INT64, Array, is_float
from gpuep.ir.graph import Value
from gpuep.ir.simplify import uniform_content
from gpuep.ir.sizes import Size, ceil_divide
from gpuep.ops.casts import element_type
from gpuep.ops.registry import Context, operator

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@operator("Constant")
def constant(context: Context, **attributes: Any) -> Value:
    ((name, content),) = attributes.items()
    dtype = _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s"))
    return context.builder.constant(np.asarray(content, dtype), key=f"constant {context.node.outputs[0]}")


@operator("ConstantOfShape")
def constant_of_shape(context: Context, shape: Value, *, value: Array | None = None) -> Value:
    content = context.builder.constant(np.zeros((), FLOAT32) if value is None else value.reshape(()))
    return context.builder.broadcast(content, context.sizes(shape))


def _as_integer(scalar: Value) -> Value | None:
    """The same number as an int64, if compiling can see that it is whole."""
    if scalar.primitive == "cast" and scalar.inputs[0].primitive == "sizes":
        scalar = scalar.inputs[0]
    content = uniform_content(scalar)
    whole = not is_float(scalar.dtype) or (content is not None and content % 1 == 0)
    return p.cast(scalar, INT64) if whole else None


def _range_length(context: Context, start: Value, limit: Value, delta: Value) -> Size:
    if uniform_content(delta) == 0:
        raise InvalidArgument("delta must not be 0")
    integers = [integer for scalar in (start, limit, delta) if (integer := _as_integer(scalar))]
    if len(integers) < 3:
        return context.sizes(p.cast(p.apply("ceil", (limit - start) / delta), INT64))[0]
    span, step = context.sizes(
        p.concat([p.reshape(each, (1,)) for each in (integers[1] - integers[0], integers[2])], 0)
    )
    if guards.equal(step, 0):
        raise InvalidArgument("delta must not be 0")
    return ceil_divide(span, step) if guards.less(0, step) else ceil_divide(-span, -step)


@operator("Range")
def arange(context: Context, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    start, limit, delta = (widen(p.reshape(scalar, ())) for scalar in (start, limit, delta))
    count = _range_length(context, start, limit, delta)
    steps = p.cast(p.iota(context.builder, count if guards.less(0, count) else 0), start.dtype) * delta
    return p.cast(steps if uniform_content(start) == 0 else steps + start, dtype)


def positions(x: Value, axis: int) -> Value:
    """Each element's index along an axis, in a shape that broadcasts against `x`."""
    return p.reshape(p.iota(x.builder, x.shape[axis]), p.with_size((1,) * x.rank, axis, x.shape[axis]))


@operator("EyeLike")
def eye_like(context: Context, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise InvalidArgument(f"the input must be a matrix, not of rank {x.rank}")
    diagonal = p.apply("equal", positions(x, 0) + k, positions(x, 1))
    return p.cast(diagonal, x.dtype if dtype is None else element_type(dtype))
