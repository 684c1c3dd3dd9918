"""Conversions between element types."""

import onnx

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import DType
from gpuep.ir.graph import Value
from gpuep.ops.registry import Context, operator


def element_type(code: int) -> DType:
    return onnx.helper.tensor_dtype_to_np_dtype(code)


@operator("Cast")
def cast(context: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return p.cast(x, element_type(to))
