"""Pools: reductions over the windows of a padded, channels-last tensor."""

from dataclasses import replace
from typing import Any

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.composites import mean, widen
from gpuep.ir.dtypes import is_float, reduction_identity
from gpuep.ir.graph import Value
from gpuep.ir.guards import hints, same_shape
from gpuep.ir.sizes import minimum, product
from gpuep.ops.registry import Context, operator
from gpuep.ops.spatial import Geometry, along, channels_first, channels_last, geometry

_NOWHERE = 2**62  # Beyond every index.


def _round_up(sliding: Geometry, ceil_mode: int) -> Geometry:
    """Pad the end so that a partial last window counts, unless it would start in the padding."""
    if not ceil_mode:
        return sliding
    ends = zip(sliding.after, sliding.strides, sliding.spans, strict=True)
    return replace(sliding, after=tuple(minimum(after + stride - 1, span - 1) for after, stride, span in ends))


def _taps(windows: Value) -> range:
    return range(windows.rank // 2, windows.rank - 1)


def _pool(function: str, windows: Value) -> Value:
    pooled = p.reduce(function, windows, _taps(windows))
    return p.reshape(pooled, (*pooled.shape[: windows.rank // 2], pooled.shape[-1]))


@operator("MaxPool")
def max_pool(
    context: Context,
    x: Value,
    *,
    kernel_shape: tuple[int, ...],
    ceil_mode: int = 0,
    storage_order: int = 0,
    **placement: Any,
) -> list[Value]:
    sliding = _round_up(geometry(x.shape[2:], kernel_shape, **placement), ceil_mode)
    windows = sliding.windows(channels_last(x), reduction_identity("maximum", x.dtype))
    result = channels_first(_pool("maximum", windows))
    if not context.wants(1):
        return [result]
    space = x.shape[2:]
    area = product(space)
    is_peak = p.apply("equal", windows, p.reduce("maximum", windows, _taps(windows)))
    if is_float(x.dtype):
        is_peak = p.apply("or", is_peak, p.apply("isnan", windows))
    places = sliding.windows(p.reshape(p.iota(context.builder, area), (1, *space, 1)), _NOWHERE)
    place = channels_first(_pool("minimum", p.apply("where", is_peak, places, _NOWHERE)))
    if storage_order:
        columns_first = p.reshape(p.iota(context.builder, area), space[::-1])
        place = p.gather(p.reshape(p.transpose(columns_first, range(len(space))[::-1]), (area,)), [place])
    planes = p.reshape(p.iota(context.builder, x.shape[0] * x.shape[1]), (*x.shape[:2], *[1] * len(space)))
    return [result, place + planes * area]


@operator("AveragePool")
def average_pool(
    context: Context,
    x: Value,
    *,
    kernel_shape: tuple[int, ...],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **placement: Any,
) -> Value:
    given = geometry(x.shape[2:], kernel_shape, **placement)
    sliding = _round_up(given, ceil_mode)
    result = _pool("add", sliding.windows(widen(channels_last(x))))
    counts = context.builder.constant(1, result.dtype)
    for axis, (size, taps) in enumerate(zip(x.shape[2:], kernel_shape, strict=True)):
        # Taps count from `low` up to `high`, as places in the padded axis.
        low = 0 if count_include_pad else given.before[axis]
        high = given.before[axis] + size + (given.after[axis] if count_include_pad else 0)
        if low == 0 and high == given.before[axis] + size + sliding.after[axis]:
            counts = counts * taps
            continue
        start = p.iota(context.builder, result.shape[axis + 1]) * sliding.strides[axis]
        dilation = sliding.dilations[axis]
        first, last = (p.apply("maximum", edge + dilation - 1 - start, 0) / dilation for edge in (low, high))
        counts = counts * along(p.cast(p.apply("minimum", last, taps) - first, result.dtype), axis + 1, x.rank)
    return channels_first(p.cast(result / counts, x.dtype))


def _powers(x: Value, order: float) -> Value:
    x = widen(x)
    return x * x if order == 2 else p.apply("power", p.apply("abs", x), order)


def _root(sums: Value, order: float) -> Value:
    return p.apply("sqrt", sums) if order == 2 else p.apply("power", sums, 1 / order)


@operator("LpPool")
def lp_pool(context: Context, x: Value, *, kernel_shape: tuple[int, ...], ceil_mode: int = 0, **others: Any) -> Value:
    order = others.pop("p", 2)
    sliding = _round_up(geometry(x.shape[2:], kernel_shape, **others), ceil_mode)
    return channels_first(
        p.cast(_root(_pool("add", sliding.windows(_powers(channels_last(x), order))), order), x.dtype)
    )


@operator("GlobalAveragePool")
def global_average_pool(context: Context, x: Value) -> Value:
    return channels_first(p.cast(mean(widen(channels_last(x)), range(1, x.rank - 1)), x.dtype))


@operator("GlobalMaxPool")
def global_max_pool(context: Context, x: Value) -> Value:
    return channels_first(p.reduce("maximum", channels_last(x), range(1, x.rank - 1)))


@operator("GlobalLpPool")
def global_lp_pool(context: Context, x: Value, **attributes: float) -> Value:
    order = attributes.get("p", 2)
    sums = p.reduce("add", _powers(channels_last(x), order), range(1, x.rank - 1))
    return channels_first(p.cast(_root(sums, order), x.dtype))


@operator("MaxUnpool")
def max_unpool(
    context: Context,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: tuple[int, ...],
    **placement: Any,
) -> Value:
    if not same_shape(x.shape, indices.shape):
        raise InvalidArgument(f"indices of shape {hints(indices.shape)} do not fit the input of {hints(x.shape)}")
    sliding = geometry(x.shape[2:], kernel_shape, **placement)
    axes = zip(x.shape[2:], sliding.strides, sliding.kernel, sliding.before, sliding.after, strict=True)
    space = [(size - 1) * stride + taps - before - after for size, stride, taps, before, after in axes]
    shape = context.sizes(output_shape) if output_shape else [*x.shape[:2], *space]
    return p.reshape(p.scatter(p.full(context.builder, (product(shape),), 0, x.dtype), [indices], x), shape)
