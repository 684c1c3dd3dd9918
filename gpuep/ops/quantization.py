"""Conversions between real and quantised tensors. Quantised weights stay narrow in device memory."""

from collections.abc import Callable

import ml_dtypes

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.dtypes import FLOAT32, INT32, DType, is_integer, reduction_identity
from gpuep.ir.evaluate import evaluate_constant
from gpuep.ir.graph import Value
from gpuep.ir.guards import equal, hints, same_shape
from gpuep.ir.sizes import Size, ceil_divide
from gpuep.ops.casts import convert, element_type
from gpuep.ops.elementwise import clamp
from gpuep.ops.packing import UINT8, in_groups, pack_bits, read_as, unpack_bits
from gpuep.ops.registry import Context, operator
from gpuep.ops.spatial import along


def is_zero(x: Value) -> bool:
    return x.key is not None and not evaluate_constant(x).any()


def _limits(dtype: DType) -> tuple[float, float]:
    return reduction_identity("maximum", dtype), reduction_identity("minimum", dtype)


def as_real(x: Value) -> Value:
    """The codes as float32. Constants of 2 and 4 bits, which are loaded one to a byte, are packed again."""
    bits = (ml_dtypes.iinfo if is_integer(x.dtype) else ml_dtypes.finfo)(x.dtype).bits
    if x.key is None or bits not in (2, 4) or x.rank == 0:
        return read_as(x, FLOAT32)
    words = pack_bits(p.apply("and", p.bitcast(x, UINT8), 2**bits - 1), bits)
    codes = p.narrow(unpack_bits(words, bits), -1, 0, x.shape[-1])
    if not is_integer(x.dtype):
        return p.cast(p.bitcast(p.cast(codes, UINT8), x.dtype), FLOAT32)
    sign = -_limits(x.dtype)[0]
    return p.cast(p.apply("xor", codes, sign) - sign if sign else codes, FLOAT32)


def dequantize(x: Value, scale: Value, zero: Value | None = None) -> Value:
    """In float32. The scale and the zero point broadcast."""
    return _scaled(as_real(x), scale, _real_zero(zero))


def _real_zero(zero: Value | None) -> Value | None:
    return None if zero is None or is_zero(zero) else as_real(zero)


def _scaled(codes: Value, scale: Value, zero: Value | None) -> Value:
    return (codes - zero if zero else codes) * read_as(scale, FLOAT32)


def to_codes(steps: Value, zero: Value | None, dtype: DType, *, saturate: bool = True) -> Value:
    """The nearest codes for a number of steps from the zero point."""
    steps = widen(steps)
    offset = None if zero is None or is_zero(zero) else p.cast(zero, steps.dtype)
    if not is_integer(dtype):
        return convert(steps + offset if offset else steps, dtype, saturate=saturate)
    steps = p.apply("rint", steps)
    codes = clamp(steps + offset if offset else steps, *_limits(dtype))
    return p.cast(codes if dtype.kind in "iu" else p.cast(codes, INT32), dtype)


def quantize(x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    """The scale and the zero point broadcast."""
    return to_codes(p.cast(x, FLOAT32) / p.cast(scale, FLOAT32), zero, dtype)


def with_parameters(
    function: Callable[[Value, Value, Value | None], Value],
    x: Value,
    scale: Value,
    zero: Value | None,
    axis: int,
    block_size: Size,
) -> Value:
    """Call a function on a tensor with a scale and a zero point for all of it, along one axis, or for each block."""
    if zero and not equal(zero.size, scale.size):
        raise InvalidArgument(f"the scale has shape {hints(scale.shape)}, but the zero point {hints(zero.shape)}")
    if scale.size == 1 or (scale.rank == 1 and not block_size and equal(scale.size, 1)):
        return function(x, p.reshape(scale, ()), zero and p.reshape(zero, ()))
    axis = p.normalize_axis(axis, x.rank)
    length = x.shape[axis]
    expected = p.with_size(x.shape, axis, ceil_divide(length, block_size)) if block_size else (length,)
    if not same_shape(scale.shape, expected):
        raise InvalidArgument(
            f"a tensor of {hints(x.shape)} needs scales of {hints(expected)}, not {hints(scale.shape)}"
        )
    if not block_size:
        return function(x, along(scale, axis, x.rank), zero and along(zero, axis, x.rank))
    # The tensor takes the shape of the blocks, since a constant scale that was repeated would be stored at full size.
    spread = p.with_size(expected, axis, expected[axis], 1)
    result = function(in_groups(x, axis, block_size), p.reshape(scale, spread), zero and p.reshape(zero, spread))
    return p.narrow(p.reshape(result, p.with_size(x.shape, axis, expected[axis] * block_size)), axis, 0, length)


def dequantize_blocks(codes: Value, scale: Value, zero: Value | None, axis: int, block_size: Size) -> Value:
    """In float32, from codes and zero points that are float32 already."""
    return with_parameters(_scaled, codes, scale, zero, axis, block_size)


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    context: Context,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else UINT8
    if zero and zero.dtype != dtype:
        raise InvalidArgument(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    division = element_type(precision) if precision else x.dtype if x.dtype == scale.dtype != INT32 else FLOAT32

    def encode(x: Value, scale: Value, zero: Value | None) -> Value:
        steps = widen(p.cast(x, division)) / widen(p.cast(scale, division))
        return to_codes(p.cast(steps, division), zero, dtype, saturate=bool(saturate))

    return with_parameters(encode, x, scale, zero, axis, block_size)


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    context: Context,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    result = dequantize_blocks(as_real(x), scale, _real_zero(zero), axis, block_size)
    return p.cast(result, element_type(output_dtype) if output_dtype else scale.dtype)


def _extreme(function: str, x: Value) -> Value:
    """Row by row first, which is work that spreads over a device."""
    rows = p.reduce(function, x, range(x.rank)[-1:])
    return p.apply(function, p.reshape(p.reduce(function, rows, range(x.rank)), ()), 0)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(context: Context, x: Value) -> list[Value]:
    low, high = _extreme("minimum", x), _extreme("maximum", x)
    scale = p.apply("where", p.apply("equal", low, high), 1, (high - low) / 255)
    zero = to_codes(-low / scale, None, UINT8)
    return [quantize(x, scale, zero, UINT8), scale, zero]
