"""Convolutions. Each moves its channels last and back again; a later pass cancels those moves between neighbours."""

from typing import Any

from gpuep.ir import primitives as p
from gpuep.ir.dtypes import DType
from gpuep.ir.graph import Value
from gpuep.ops.registry import Context, operator
from gpuep.ops.spatial import channels_first, channels_last, geometry


def convolve(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    dtype: DType | None = None,
    *,
    group: int = 1,
    kernel_shape: tuple[int, ...] = (),
    **placement: Any,
) -> Value:
    """ONNX's Conv, with a choice of result type."""
    sliding = geometry(x.shape[2:], weights.shape[2:], **placement)
    result = p.conv(
        channels_last(x),
        p.transpose(weights, (*range(2, weights.rank), 1, 0)),
        bias,
        strides=sliding.strides,
        dilations=sliding.dilations,
        before=sliding.before,
        after=sliding.after,
        groups=group,
        dtype=dtype,
    )
    return channels_first(result)


@operator("Conv")
def conv(context: Context, x: Value, weights: Value, bias: Value | None = None, **attributes: Any) -> Value:
    return convolve(x, weights, bias, **attributes)
