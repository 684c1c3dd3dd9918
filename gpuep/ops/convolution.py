"""Convolutions. Each moves its channels last and back again; a later pass cancels those moves between neighbours."""

from collections.abc import Sequence
from typing import Any

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.graph import Value
from gpuep.ir.guards import equal, hints, same_shape
from gpuep.ir.sizes import Shape, Size, ceil_divide, maximum, product
from gpuep.ops.activations import swish
from gpuep.ops.registry import Context, operator
from gpuep.ops.sampling import interpolate, linear_taps
from gpuep.ops.spatial import Geometry, channels_first, channels_last, geometry, kernel_first, ramp, split_padding


@operator("Conv")
def conv(
    context: Context, x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, **placement: Any
) -> Value:
    sliding = geometry(x.shape[2:], weights.shape[2:], **placement)
    return channels_first(sliding.convolve(channels_last(x), kernel_first(weights), bias, group))


@operator("CausalConvWithState")
def causal_conv_with_state(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    if activation not in ("none", "silu", "swish"):
        raise InvalidArgument(f"activation is none, silu or swish, not {activation!r}")
    history = (weights.shape[2] - 1) * dilation
    if past and not equal(past.shape[2], history):
        raise InvalidArgument(f"the past state has shape {hints(past.shape)}, but the kernel needs {history} samples")
    padded = p.concat([past, x], 2) if past else p.pad(x, (0, 0, history), (0, 0, 0))
    present = p.narrow(padded, 2, x.shape[2], history)
    if x.size == 0:
        return [x, present]
    result = conv(context, padded, weights, bias, group=hints(weights.shape)[0], dilations=(dilation,))
    return [result if activation == "none" else swish(context, result), present]


def _transposed_extent(
    space: Shape, sliding: Geometry, auto_pad: str, output_padding: Sequence[int], output_shape: Sequence[Size]
) -> tuple[Shape, Shape]:
    """Where the result starts within the full transposed convolution, and its sizes."""
    axes = zip(space, sliding.strides, sliding.spans, output_padding or [0] * len(space), strict=True)
    full = [(size - 1) * stride + span + extra for size, stride, span, extra in axes]
    if output_shape:
        sizes = tuple(output_shape[-len(space) :])
    elif auto_pad.startswith("SAME"):
        sizes = tuple(size * stride for size, stride in zip(space, sliding.strides, strict=True))
    else:
        return sliding.before, tuple(
            size - a - b for size, a, b in zip(full, sliding.before, sliding.after, strict=True)
        )
    return split_padding([maximum(a - b, 0) for a, b in zip(full, sizes, strict=True)], auto_pad)[0], sizes


def _phase_weights(weights: Value, sliding: Geometry, group: int) -> Value:
    """[channels, features / group, *kernel] as [*taps, channels / group, group * phases * features / group].

    Outputs that lie a stride apart use the same taps. Each such phase is a plain convolution with those taps reversed.
    """
    rank = len(sliding.kernel)
    weights = p.reshape(weights, (group, weights.shape[0] // group, *weights.shape[1:]))
    for axis in reversed(range(rank)):
        place, stride, size = axis + 3, sliding.strides[axis], sliding.kernel[axis]
        if stride > 1:  # Phases leave no room for a dilation, so it becomes zeros.
            gaps = p.reshape(weights, p.with_size(weights.shape, place, size, 1))
            size *= sliding.dilations[axis]
            gaps = _pad_end(gaps, place + 1, sliding.dilations[axis])
            weights = p.reshape(gaps, p.with_size(weights.shape, place, size))
        taps = ceil_divide(sliding.spans[axis], stride) if stride > 1 else size
        weights = p.reshape(_pad_end(weights, place, taps * stride), p.with_size(weights.shape, place, taps, stride))
        weights = p.narrow(weights, place, taps - 1, taps, -1)
    weights = p.transpose(weights, (*range(3, weights.rank, 2), 1, 0, *range(4, weights.rank, 2), 2))
    return p.reshape(weights, (*weights.shape[: rank + 1], product(weights.shape[rank + 1 :])))


def _pad_end(x: Value, axis: int, size: Size) -> Value:
    return p.pad(x, (0,) * x.rank, p.with_size((0,) * x.rank, axis, size - x.shape[axis]))


@operator("ConvTranspose")
def conv_transpose(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **placement: Any,
) -> Value:
    """One plain convolution computes all the phases as features, and views interleave them."""
    batch, space, rank, features = x.shape[0], x.shape[2:], x.rank - 2, weights.shape[1]
    sliding = geometry(space, weights.shape[2:], auto_pad=auto_pad, **placement)
    starts, sizes = _transposed_extent(space, sliding, auto_pad, output_padding, output_shape)
    strides, weights = sliding.strides, _phase_weights(weights, sliding, group)
    dilations = tuple(1 if stride > 1 else each for stride, each in zip(strides, sliding.dilations, strict=True))
    skipped = [start % stride for start, stride in zip(starts, strides, strict=True)]
    counts = [ceil_divide(skipped[axis] + sizes[axis], strides[axis]) for axis in range(rank)]
    before = tuple((weights.shape[axis] - 1) * dilations[axis] - starts[axis] // strides[axis] for axis in range(rank))
    after = tuple(counts[axis] + starts[axis] // strides[axis] - space[axis] for axis in range(rank))
    if bias:
        bias = p.reshape(p.broadcast(p.reshape(bias, (group, 1, features)), (group, product(strides), features)), (-1,))
    plain = Geometry(weights.shape[:rank], (1,) * rank, dilations, before, after)
    phases = p.reshape(
        plain.convolve(channels_last(x), weights, bias, group), (batch, *counts, group, *strides, features)
    )
    order = [each for axis in range(1, rank + 1) for each in (axis, axis + rank + 1)]
    covered = [count * stride for count, stride in zip(counts, strides, strict=True)]
    result = p.reshape(p.transpose(phases, (0, *order, rank + 1, -1)), (batch, *covered, group * features))
    return channels_first(p.strided_slice(result, (0, *skipped, 0), (batch, *sizes, group * features), [1] * x.rank))


@operator("DeformConv")
def deform_conv(
    context: Context,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **placement: Any,
) -> Value:
    """Samples every tap of every position, which leaves a convolution of windows that do not overlap."""
    builder, batch, space, rank = context.builder, x.shape[0], x.shape[2:], x.rank - 2
    sliding = geometry(space, weights.shape[2:], **placement)
    positions = sliding.windows(channels_last(x)).shape[1 : rank + 1]
    if not same_shape(offsets.shape[2:], positions):
        raise InvalidArgument(f"offsets of shape {hints(offsets.shape)} do not fit {hints(positions)} positions")

    def arrange(tensor: Value, entries: int) -> Value:
        """As [batch, *positions, *kernel, offset groups, entries]."""
        tensor = p.reshape(channels_last(widen(tensor)), (batch, *positions, offset_group, *sliding.kernel, entries))
        return p.move_axis(tensor, rank + 1, -2)

    offsets, taps = arrange(offsets, rank), []
    for axis in range(rank):
        start = ramp(builder, positions[axis], 1 + axis, 2 * rank + 2) * sliding.strides[axis] - sliding.before[axis]
        place = start + ramp(builder, sliding.kernel[axis], 1 + rank + axis, 2 * rank + 2) * sliding.dilations[axis]
        shift = p.reshape(p.narrow(offsets, -1, axis, 1), offsets.shape[:-1])
        taps.append(linear_taps(p.cast(place, shift.dtype) + shift))
    grouped = p.reshape(channels_last(x), (batch, *space, offset_group, x.shape[1] // offset_group))
    samples = interpolate(grouped, taps, ramp(builder, batch, 0, 2 * rank + 2), ramp(builder, offset_group, 0, 1))
    if mask:
        samples = samples * arrange(mask, 1)
    rows = p.reshape(p.cast(samples, x.dtype), (batch * product(positions), *sliding.kernel, x.shape[1]))
    result = geometry(sliding.kernel, sliding.kernel).convolve(rows, kernel_first(weights), bias, group)
    return channels_first(p.reshape(result, (batch, *positions, weights.shape[0])))


@operator("Col2Im")
def columns_to_image(context: Context, x: Value, image_shape: Value, block_shape: Value, **placement: Any) -> Value:
    space, kernel = context.sizes(image_shape), context.sizes(block_shape)
    sliding = geometry(space, kernel, **placement)
    batch, channels, area = x.shape[0], x.shape[1] // product(kernel), product(space)
    # What falls on the padding goes to one spare element at the end.
    places = sliding.windows(p.reshape(p.iota(context.builder, area), (1, *space, 1)), -1)
    places = p.transpose(p.reshape(places, (-1, product(kernel))), (1, 0))
    blocks = p.reshape(x, (batch, channels, *places.shape))
    sums = p.scatter(p.full(context.builder, (batch, channels, area + 1), 0, x.dtype), [places], blocks, 2, "add")
    return p.reshape(p.narrow(sums, 2, 0, area), (batch, channels, *space))
