"""Products of 8-bit integers.

Both operands become int8 and are multiplied as they are. With zero points a and b, the sum of (x - a)(w - b) is
that of xw, less a times the sum of (w - b), which is constant, less b times the sum of x, which is mostly 0.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import FLOAT32, INT32, DType, is_integer
from gpuep.ir.graph import Value
from gpuep.ir.sizes import product
from gpuep.ops.linear import matmul
from gpuep.ops.packing import UINT8
from gpuep.ops.quantization import dequantize, is_zero, quantize, to_codes
from gpuep.ops.registry import Context, operator
from gpuep.ops.spatial import Geometry, channels_first, channels_last, geometry, kernel_first, repeat

_INT8: DType = np.dtype(np.int8)


def _signed(x: Value, zero: Value | None) -> tuple[Value, Value]:
    """The same numbers as int8 codes, and their zero point as int32."""
    zero = p.cast(zero, INT32) if zero else x.builder.constant(0, INT32)
    return (p.bitcast(p.apply("xor", x, 128), _INT8), zero - 128) if x.dtype == UINT8 else (x, zero)


def by_row(parameter: Value) -> Value:
    """A scale or zero point of a left operand, ready to broadcast."""
    if parameter.size == 1:
        return p.reshape(parameter, ())
    return p.reshape(parameter, (*parameter.shape, 1)) if parameter.rank == 1 else parameter


def by_column(parameter: Value) -> Value:
    return p.reshape(parameter, ()) if parameter.size == 1 else parameter


@operator("MatMulInteger")
def matmul_integer(
    context: Context, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    left, a_zero = _signed(p.reshape(a, (1, *a.shape)) if a.rank == 1 else a, a_zero and by_row(a_zero))
    right, b_zero = _signed(p.reshape(b, (*b.shape, 1)) if b.rank == 1 else b, b_zero and by_column(b_zero))
    sums = p.matmul(left, right, dtype=INT32)
    if not is_zero(a_zero):
        sums -= a_zero * (p.reduce("add", p.cast(right, INT32), [-2]) - b_zero * right.shape[-2])
    if not is_zero(b_zero):
        sums -= b_zero * p.reduce("add", p.cast(left, INT32), [-1])
    return p.reshape(sums, (*sums.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())))


def product_scale(a_scale: Value, b_scale: Value) -> Value:
    return p.cast(by_row(a_scale), FLOAT32) * p.cast(by_column(b_scale), FLOAT32)


@operator("QLinearMatMul")
def quantized_matmul(
    context: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    scale, zero = by_row(scale), by_row(zero)
    if not is_integer(a.dtype) or not is_integer(b.dtype):
        a, b = dequantize(a, by_row(a_scale), by_row(a_zero)), dequantize(b, by_column(b_scale), by_column(b_zero))
        return quantize(matmul(context, a, b), scale, zero, zero.dtype)
    sums = p.cast(matmul_integer(context, a, b, a_zero, b_zero), FLOAT32)
    return to_codes(sums * (product_scale(a_scale, b_scale) / p.cast(scale, FLOAT32)), zero, zero.dtype)


def _convolve(
    x: Value, weights: Value, x_zero: Value | None, weights_zero: Value | None, sliding: Geometry, group: int
) -> Value:
    """Channels last."""
    x, x_zero = _signed(x, x_zero and p.reshape(x_zero, ()))
    weights, weights_zero = _signed(kernel_first(weights), weights_zero and by_column(weights_zero))
    if not is_zero(x_zero) and any(amount != 0 for amount in (*sliding.before, *sliding.after)):
        # The padding is the zero point, which may be known only at run time.
        fill, none = p.cast(x_zero, _INT8), (0,) * len(sliding.kernel)
        x = p.apply("xor", sliding.pad(p.apply("xor", x, fill)), fill)
        sliding = replace(sliding, before=none, after=none)
    sums = sliding.convolve(x, weights, None, group, INT32)
    if not is_zero(x_zero):
        totals = p.reshape(p.reduce("add", p.cast(weights, INT32), range(weights.rank - 1)), weights.shape[-1:])
        sums -= x_zero * (totals - weights_zero * product(weights.shape[:-1]))
    if not is_zero(weights_zero):
        grouped = p.reshape(p.cast(x, INT32), (*x.shape[:-1], group, x.shape[-1] // group))
        windows = sliding.windows(p.reshape(p.reduce("add", grouped, [-1]), grouped.shape[:-1]))
        totals = p.reshape(p.reduce("add", windows, range(x.rank - 1, windows.rank - 1)), (*sums.shape[:-1], group))
        sums -= weights_zero * repeat(totals, x.rank - 1, sums.shape[-1] // group)
    return sums


@operator("ConvInteger")
def conv_integer(
    context: Context,
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    *,
    group: int = 1,
    **placement: Any,
) -> Value:
    sliding = geometry(x.shape[2:], weights.shape[2:], **placement)
    return channels_first(_convolve(channels_last(x), weights, x_zero, weights_zero, sliding, group))


@operator("QLinearConv")
@operator("QLinearConv", domain="com.microsoft")
def quantized_conv(
    context: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    **placement: Any,
) -> Value:
    is_last = placement.pop("channels_last", 0)
    x = x if is_last else channels_last(x)
    sums = _convolve(x, weights, x_zero, weights_zero, geometry(x.shape[1:-1], weights.shape[2:], **placement), group)
    steps = p.cast(sums + bias if bias else sums, FLOAT32) * (product_scale(x_scale, weights_scale) / by_row(scale))
    result = to_codes(steps, by_row(zero), zero.dtype)
    return result if is_last else channels_first(result)
