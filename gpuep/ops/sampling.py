"""Reading an image between its pixels: GridSample, the grids for it, and pools over regions."""

import itertools
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, mul

from gpuep.errors import InvalidArgument
from gpuep.ir import primitives as p
from gpuep.ir.composites import widen
from gpuep.ir.dtypes import FLOAT32, INT64, is_float
from gpuep.ir.graph import Value
from gpuep.ir.guards import equal, hints
from gpuep.ir.sizes import Size, maximum
from gpuep.ops.elementwise import clamp
from gpuep.ops.registry import Context, operator
from gpuep.ops.spatial import along, channels_first, channels_last, ramp

# The pixels that contribute along one axis: for each its place, a whole float, and its weight.
Taps = list[tuple[Value, Value]]


def as_real(x: Value) -> Value:
    return widen(x) if is_float(x.dtype) else p.cast(x, FLOAT32)


def pixel_index(place: Value, size: Size) -> Value:
    """The nearest index within the axis. It is clamped again as an integer, since NaN converts to anything."""
    return clamp(p.cast(clamp(place, 0, size - 1), INT64), 0, size - 1)


def is_within(place: Value, low: Size | Value, high: Size | Value) -> Value:
    return p.apply("and", p.apply("less_equal", low, place), p.apply("less_equal", place, high))


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel, for a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (distance - 1) * (distance - 2) * (distance - 2) * a
    return p.apply("where", p.apply("less", distance, 1), near, p.apply("where", p.apply("less", distance, 2), far, 0))


def linear_taps(place: Value) -> Taps:
    low = p.apply("floor", place)
    return [(low, 1 - (place - low)), (low + 1, place - low)]


def _cubic_taps(place: Value) -> Taps:
    low = p.apply("floor", place)
    return [(low + step, cubic_weight(p.apply("abs", place - low - step), -0.75)) for step in range(-1, 3)]


def _nearest_taps(place: Value) -> Taps:
    return [(p.apply("rint", place), place.builder.constant(1, place.dtype))]


def interpolate(
    x: Value,
    taps: Sequence[Taps],
    batch: Value,
    *trailing: Value,
    combine: Callable[[Value, Value], Value] = add,
) -> Value:
    """Weighted pixels of a channels-last tensor, which is zero outside. `trailing` indexes axes after the space."""
    axes = [
        [(pixel_index(place, size), weight, is_within(place, 0, size - 1)) for place, weight in axis]
        for axis, size in zip(taps, x.shape[1:], strict=False)
    ]
    terms = []
    for corner in itertools.product(*axes):
        indices, weights, inside = zip(*corner, strict=True)
        pixels = p.cast(p.gather(x, [batch, *indices, *trailing]), weights[0].dtype)
        weight, present = reduce(mul, weights), reduce(lambda a, b: p.apply("and", a, b), inside)
        weight, present = (p.reshape(each, (*each.shape, 1)) for each in (weight, present))
        terms.append(p.apply("where", present, pixels * weight, 0))
    return reduce(combine, terms)


def _reflect(place: Value, size: Size, align_corners: int) -> Value:
    """Mirror at the centres of the outer pixels, or at their edges."""
    low, span = (0.0, maximum(size - 1, 1)) if align_corners else (-0.5, size)
    folded = p.apply("remainder", p.apply("abs", place - low), 2 * span)
    return clamp(p.apply("minimum", folded, 2 * span - folded) + low, 0, size - 1)


@operator("GridSample")
def grid_sample(
    context: Context,
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    find_taps = {"nearest": _nearest_taps, "linear": linear_taps, "cubic": _cubic_taps}.get(mode.removeprefix("bi"))
    if find_taps is None or padding_mode not in ("zeros", "border", "reflection"):
        raise InvalidArgument(f"there is no mode {mode!r} with padding_mode {padding_mode!r}")
    if grid.rank != x.rank or not equal(grid.shape[-1], x.rank - 2) or not equal(grid.shape[0], x.shape[0]):
        raise InvalidArgument(f"a grid of shape {hints(grid.shape)} does not fit the input of {hints(x.shape)}")

    def confine(place: Value, size: Size) -> Value:
        if padding_mode == "zeros":
            return place
        return clamp(place, 0, size - 1) if padding_mode == "border" else _reflect(place, size, align_corners)

    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = p.reshape(p.narrow(widen(grid), -1, x.rank - 3 - axis, 1), grid.shape[:-1]) + 1
        place = unit * 0.5 * (size - 1) if align_corners else (unit * size - 1) * 0.5
        if find_taps is _cubic_taps:
            taps.append([(confine(pixel, size), weight) for pixel, weight in find_taps(place)])
        else:
            taps.append(find_taps(confine(place, size)))
    batch = ramp(context.builder, x.shape[0], 0, x.rank - 1)
    return channels_first(p.cast(interpolate(channels_last(x), taps, batch), x.dtype))


@operator("AffineGrid")
def affine_grid(context: Context, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    batch, _, *space = context.sizes(size)
    rank = len(space)
    matrix = p.reshape(widen(theta), (batch, *[1] * rank, rank, rank + 1))
    columns = [p.reshape(p.narrow(matrix, -1, column, 1), matrix.shape[:-1]) for column in range(rank + 1)]
    result = columns[rank]
    for axis, count in enumerate(space):
        steps = ramp(context.builder, count, axis + 1, rank + 2, matrix.dtype) * 2
        place = steps / maximum(count - 1, 1) - 1 if align_corners else (steps + 1) / count - 1
        result = result + place * columns[rank - 1 - axis]
    return p.cast(result, theta.dtype)


def _columns(rois: Value, count: int) -> list[Value]:
    """Each column of a table of regions, as [regions, 1, 1, 1, 1]."""
    if rois.rank != 2 or not equal(rois.shape[1], count):
        raise InvalidArgument(f"regions need {count} numbers each, but have shape {hints(rois.shape)}")
    return [along(p.narrow(widen(rois), 1, column, 1), 0, 5) for column in range(count)]


def _greatest(context: Context, counts: Sequence[Value]) -> list[Size]:
    """The most samples that any bin needs along each axis. Every bin gets that many, and ignores the excess."""
    peaks = [p.reshape(p.reduce("maximum", each, range(each.rank)), (1,)) for each in counts]
    return context.sizes(p.cast(p.apply("maximum", p.concat(peaks, 0), 1), INT64))


def _pool_bins(function: str, samples: Value, used: Value, blank: float) -> Value:
    """[regions, rows, columns, samples down, samples across, channels] as [regions, rows, columns, channels]."""
    pooled = p.reduce(function, p.apply("where", p.reshape(used, (*used.shape, 1)), samples, blank), (3, 4))
    return p.reshape(pooled, (*pooled.shape[:3], pooled.shape[5]))


def _per_bin(x: Value) -> Value:
    return p.reshape(x, x.shape[:4])


@operator("RoiAlign")
def roi_align(
    context: Context,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    if mode not in ("avg", "max"):
        raise InvalidArgument(f"mode is avg or max, not {mode!r}")
    builder, bins = context.builder, (output_height, output_width)
    centered = context.node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    left, top, right, bottom = (each * spatial_scale - 0.5 * centered for each in _columns(rois, 4))
    extents = [each if centered else p.apply("maximum", each, 1) for each in (bottom - top, right - left)]
    steps = [extent / count for extent, count in zip(extents, bins, strict=True)]
    if sampling_ratio > 0:
        counts = [p.full(builder, (1,) * 5, sampling_ratio, top.dtype)] * 2
    else:
        counts = [p.apply("ceil", step) for step in steps]
    taps, used = [], []
    for axis, (start, most) in enumerate(zip((top, left), _greatest(context, counts), strict=True)):
        size, step, sample = x.shape[2 + axis], steps[axis], ramp(builder, most, 3 + axis, 5, top.dtype)
        place = start + ramp(builder, bins[axis], 1 + axis, 5, top.dtype) * step + (sample + 0.5) * step / counts[axis]
        # Within a pixel of the image a sample takes the edge's value; further out it is zero.
        taps.append(linear_taps(p.apply("where", is_within(place, -1, size), clamp(place, 0, size - 1), -2)))
        used.append(p.apply("less", sample, counts[axis]))
    combine = add if mode == "avg" else lambda a, b: p.apply("maximum", a, b)
    samples = interpolate(channels_last(x), taps, along(batch_indices, 0, 5), combine=combine)
    total = _per_bin(p.apply("maximum", counts[0], 0) * counts[1])
    if mode == "avg":
        result = _pool_bins("add", samples, p.apply("and", *used), 0) / p.apply("maximum", total, 1)
    else:
        peaks = _pool_bins("maximum", samples, p.apply("and", *used), float("-inf"))
        result = p.apply("where", p.apply("less", 0, total), peaks, 0)
    return channels_first(p.cast(result, x.dtype))


@operator("MaxRoiPool")
def max_roi_pool(
    context: Context, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    batch, *corners = _columns(rois, 5)
    corners = [corner * spatial_scale for corner in corners]
    left, top, right, bottom = (  # Halves round away from zero.
        p.apply("where", p.apply("less", each, 0), p.apply("ceil", each - 0.5), p.apply("floor", each + 0.5))
        for each in corners
    )
    firsts, counts = [], []
    for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
        step = p.apply("maximum", end - start + 1, 1) / pooled_shape[axis]
        bins = ramp(context.builder, pooled_shape[axis], 1 + axis, 5, top.dtype)
        firsts.append(clamp(p.apply("floor", bins * step) + start, 0, x.shape[2 + axis]))
        counts.append(clamp(p.apply("ceil", (bins + 1) * step) + start, 0, x.shape[2 + axis]) - firsts[axis])
    offsets = [
        ramp(context.builder, most, 3 + axis, 5, top.dtype) for axis, most in enumerate(_greatest(context, counts))
    ]
    indices = [pixel_index(firsts[axis] + offsets[axis], x.shape[2 + axis]) for axis in (0, 1)]
    pixels = p.gather(channels_last(x), [p.cast(batch, INT64), *indices])
    used = p.apply("and", *(p.apply("less", offsets[axis], counts[axis]) for axis in (0, 1)))
    peaks = _pool_bins("maximum", pixels, used, float("-inf"))
    return channels_first(p.apply("where", p.apply("less", 0, _per_bin(counts[0] * counts[1])), peaks, 0))
