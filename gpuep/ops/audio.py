"""Window functions and mel filters."""

import math

import numpy as np

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import FLOAT32, FLOAT64
from gpuep.ir.graph import Value
from gpuep.ops.casts import element_type
from gpuep.ops.registry import Context, operator


def _cosine_sum(context: Context, size: Value, periodic: int, code: int, first: float, *others: float) -> Value:
    (count,) = context.sizes(size)
    dtype = element_type(code)
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    step = math.tau / context.builder.scalar(count if periodic else count - 1, wide)
    angles = p.cast(p.iota(context.builder, count), wide) * step
    waves = [p.apply("cos", angles * harmonic) * weight for harmonic, weight in enumerate(others, 1)]
    return p.cast(sum(waves[1:], waves[0]) + first, dtype)


@operator("HannWindow")
def hann_window(context: Context, size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum(context, size, periodic, output_datatype, 0.5, -0.5)


@operator("BlackmanWindow")
def blackman_window(context: Context, size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum(context, size, periodic, output_datatype, 0.42, -0.5, 0.08)


@operator("HammingWindow")
def exact_hamming_window(context: Context, size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum(context, size, periodic, output_datatype, 25 / 46, -21 / 46)


@operator("HammingWindow", since=29)
def hamming_window(
    context: Context,
    size: Value,
    *,
    periodic: int = 1,
    output_datatype: int = 1,
    alpha: float = 0.54,
    beta: float = 0.46,
) -> Value:
    return _cosine_sum(context, size, periodic, output_datatype, alpha, -beta)


@operator("MelWeightMatrix")
def mel_weight_matrix(context: Context, *settings: Value, output_datatype: int = 1) -> Value:
    """Its inputs are settings, so the matrix is made while compiling."""
    filters, length, rate, low, high = (context.array(setting).item() for setting in settings)
    if min(filters, length, rate) < 1 or not 0 <= low <= high <= rate / 2:
        raise InvalidArgument("counts and the rate must be positive, and the edges between 0 and half the rate")
    # The mel scale is a multiple of log(1 + hertz / 700), and the factor cancels.
    mels = np.linspace(math.log1p(low / 700), math.log1p(high / 700), filters + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    offsets = np.arange(length // 2 + 1)[:, None] - peak
    widths = np.maximum(np.where(offsets < 0, peak - left, right - peak), 1)
    return context.builder.constant(np.maximum(1 - np.abs(offsets) / widths, 0), element_type(output_datatype))
