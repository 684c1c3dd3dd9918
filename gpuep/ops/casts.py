"""Conversions between element types."""

import ml_dtypes
import numpy as np
import onnx

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.dtypes import FLOAT32, DType, is_integer
from gpuep.ir.graph import Value
from gpuep.ops.elementwise import clamp
from gpuep.ops.registry import Context, choose, operator

_POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
_FLOAT32_INFINITY = 0x7F800000
_SMALLEST_POWER = 0x00400000  # 2 ** -127, a subnormal float32.


def element_type(code: int) -> DType:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise InvalidArgument(f"{code} is not an ONNX element type")
    return onnx.helper.tensor_dtype_to_np_dtype(code)


def _to_power_of_two(x: Value, saturate: bool, round_mode: str) -> Value:
    """float8e8m0 is a float32's exponent field."""
    carry, rounds_to_one = choose(
        "round_mode",
        round_mode,
        {"up": (0x7FFFFF, _SMALLEST_POWER + 1), "nearest": (0x400000, 0x600000), "down": (0, 0)},
    )
    bits = p.apply("and", p.bitcast(p.cast(x, FLOAT32), np.dtype(np.uint32)), 0x7FFFFFFF)
    exponent = p.apply("where", p.apply("less", bits, rounds_to_one), 0, p.apply("right_shift", bits + carry, 23))
    if saturate:
        exponent = p.apply("minimum", exponent, 254)
    else:
        exponent = p.apply("where", p.apply("less", bits, _SMALLEST_POWER), 255, exponent)
    exponent = p.apply("where", p.apply("less", _FLOAT32_INFINITY, bits), 255, exponent)
    return p.bitcast(p.cast(exponent, np.uint8), _POWER_OF_TWO)


def convert(x: Value, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Value:
    """ONNX's conversion, which differs from C's for the 8-bit floats."""
    if x.dtype == dtype and not (saturate and dtype == ml_dtypes.float8_e5m2):
        return x
    # numpy has no direct conversion between most pairs of narrow types.
    if x.dtype.itemsize == 1 and x.dtype.kind not in "biu":
        x = p.cast(x, np.int8 if is_integer(x.dtype) else FLOAT32)
    if dtype == _POWER_OF_TWO:
        return _to_power_of_two(x, saturate, round_mode)
    if dtype.itemsize == 1 and dtype.kind not in "biu":
        x = widen(x)
        if saturate and dtype.name.startswith("float8"):
            limit = float(ml_dtypes.finfo(dtype).max)
            x = clamp(x if x.dtype.kind == "f" else p.cast(x, FLOAT32), -limit, limit)
    return p.cast(x, dtype)


def _cast(context: Context, x: Value, dtype: DType, saturate: int, round_mode: str) -> Value:
    if context.node.opset < 24 and dtype.name.endswith("fnuz") and not is_integer(x.dtype) and x.dtype.kind != "b":
        x = widen(x)  # Before opset 24 these types turn infinity into NaN, even when they saturate.
        x = p.apply("where", p.apply("equal", p.apply("abs", x), np.inf), np.nan, x)
    return convert(x, dtype, saturate=bool(saturate), round_mode=round_mode)


@operator("Cast")
def cast(context: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(context, x, element_type(to), saturate, round_mode)


@operator("CastLike")
def cast_like(context: Context, x: Value, model: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(context, x, model.dtype, saturate, round_mode)


@operator("BitCast")
def bit_cast(context: Context, x: Value, *, to: int) -> Value:
    return p.bitcast(x, element_type(to))
