"""Norms and softmax. Statistics are kept in at least float32, whatever `stash_type` asks for."""

from collections.abc import Sequence

from gpuep.ir import composites
from gpuep.ir import primitives as p
from gpuep.ir.composites import mean, widen
from gpuep.ir.dtypes import FLOAT32
from gpuep.ir.graph import Value
from gpuep.ir.guards import less
from gpuep.ir.passes.log_softmax import log_probabilities
from gpuep.ir.sizes import product
from gpuep.ops.activations import rounded_once
from gpuep.ops.registry import Context, operator
from gpuep.ops.spatial import channels_first, channels_last


def trailing_axes(x: Value, axis: int) -> range:
    return range(p.normalize_axis(axis, x.rank), x.rank)


def affine(x: Value, scale: Value, bias: Value | None = None) -> Value:
    scaled = x * p.broadcast(p.cast(scale, x.dtype), x.shape)
    return scaled if bias is None else scaled + p.broadcast(p.cast(bias, x.dtype), x.shape)


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance."""
    average = mean(widen(x), axes)
    deviation = widen(x) - average
    return average, mean(deviation * deviation, axes)


def inverse_root(variance: Value, epsilon: float) -> Value:
    return 1 / p.apply("sqrt", variance + epsilon)


def _by_channel(parameter: Value, x: Value) -> Value:
    return p.reshape(parameter, (*parameter.shape, *[1] * (x.rank - 1 - parameter.rank)))


@operator("BatchNormalization")
def batch_normalization(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value,
    average: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 1,
) -> list[Value]:
    wide = widen(x)
    running = [average, variance]
    scale, bias, average, variance = (_by_channel(p.cast(each, wide.dtype), x) for each in (scale, bias, *running))
    if not training_mode and not context.wants(1):
        factor = scale * inverse_root(variance, epsilon)
        return [p.cast(affine(wide, factor, bias - average * factor), x.dtype)]
    axes = [0, *range(2, x.rank)] if spatial else [0]
    current = [
        p.reshape(p.cast(moment, old.dtype), old.shape) for moment, old in zip(moments(x, axes), running, strict=True)
    ]
    running = [old * momentum + new * (1 - momentum) for old, new in zip(running, current, strict=True)]
    return [p.cast(affine(composites.normalize(wide, axes, epsilon), scale, bias), x.dtype), *running, *current]


@operator("LayerNormalization")
def layer_normalization(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axes = trailing_axes(x, axis)
    result = affine(composites.normalize(x, axes, epsilon), scale, bias)
    if not context.wants(1) and not context.wants(2):
        return [result]
    average, variance = moments(x, axes)
    return [result, p.cast(average, FLOAT32), p.cast(inverse_root(variance, epsilon), FLOAT32)]


@operator("RMSNormalization")
@operator("SimplifiedLayerNormalization")
def rms_normalization(
    context: Context, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    axes = trailing_axes(x, axis)
    result = affine(p.cast(composites.normalize(x, axes, epsilon, center=False), scale.dtype), scale)
    if not context.wants(1):
        return [result]
    return [result, p.cast(inverse_root(mean(widen(x) * widen(x), axes), epsilon), FLOAT32)]


@operator("InstanceNormalization")
def instance_normalization(context: Context, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return affine(composites.normalize(x, range(2, x.rank), epsilon), _by_channel(scale, x), _by_channel(bias, x))


@operator("GroupNormalization")
def group_normalization(
    context: Context,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    grouped = p.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups * product(x.shape[2:])))
    normalized = composites.normalize(grouped, [2], epsilon)
    if context.node.opset >= 21:  # Scale and bias are per channel; before, they were per group.
        normalized = p.reshape(normalized, x.shape)
    return p.reshape(affine(normalized, _by_channel(scale, normalized), _by_channel(bias, normalized)), x.shape)


@operator("MeanVarianceNormalization")
@rounded_once
def mean_variance_normalization(
    context: Context, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    average, variance = moments(x, axes or range(x.rank))
    return (x - average) / (p.apply("sqrt", variance) + epsilon)


@operator("LpNormalization")
@rounded_once
def lp_normalization(context: Context, x: Value, *, axis: int = -1, **attributes: int) -> Value:
    if attributes.get("p", 2) == 1:
        norm = p.reduce("add", p.apply("abs", x), [axis])
    else:
        norm = p.apply("sqrt", p.reduce("add", x * x, [axis]))
    return p.apply("where", p.apply("equal", norm, 0), 0, x / norm)


@operator("LRN")
@rounded_once
def local_response_normalization(
    context: Context, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if x.size == 0:
        return x
    x = channels_last(x)
    squares = p.reshape(x * x, (product(x.shape[:-1]), x.shape[-1], 1))
    # A window that is wider than the channels gains only zeros.
    before, after = (reach if less(reach, x.shape[-1]) else x.shape[-1] for reach in ((size - 1) // 2, size // 2))
    windows = p.window(p.pad(squares, (0, before, 0), (0, after, 0)), (before + 1 + after,), (1,), (1,))
    sums = p.reshape(p.reduce("add", windows, [2]), x.shape)
    return channels_first(x * p.apply("power", sums * (alpha / size) + bias, -beta))


def _softmax_axes(context: Context, x: Value, axis: int | None) -> Sequence[int]:
    """Before opset 13 these operators treat all the axes from `axis` on as one."""
    if context.node.opset >= 13:
        return [p.normalize_axis(-1 if axis is None else axis, x.rank)]
    return trailing_axes(x, 1 if axis is None else axis)


@operator("Softmax")
def softmax(context: Context, x: Value, *, axis: int | None = None) -> Value:
    return composites.softmax(x, _softmax_axes(context, x, axis))


@operator("LogSoftmax")
@rounded_once
def log_softmax(context: Context, x: Value, *, axis: int | None = None) -> Value:
    return log_probabilities(x, _softmax_axes(context, x, axis))
