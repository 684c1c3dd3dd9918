"""Resize and Upsample, one axis at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from operator import add
from typing import Any

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import FLOAT32, INT64, is_float, reduction_identity
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size, ceil_divide, maximum
from gpuep.ops.elementwise import clamp
from gpuep.ops.registry import Context, operator
from gpuep.ops.sampling import as_real, cubic_weight, is_within, pixel_index
from gpuep.ops.spatial import along, channels_first, channels_last, repeat

_LARGEST_EXACT_TERM = 256  # A scale that is a ratio of such numbers multiplies a size without rounding.
_MOST_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class _Axis:
    size: Size
    resized: Size
    scale: Value  # A float32 scalar.
    crop: tuple[Value, Value] | None = None

    @property
    def whole_factor(self) -> int | None:
        factor = guards.hint(self.resized) // max(guards.hint(self.size), 1)
        known = self.scale.primitive == "constant" and self.scale.attributes["array"] == factor
        return factor if known and self.resized == self.size * factor else None


@dataclass(frozen=True)
class _Method:
    """Resize's attributes, with their defaults."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0

    def places(self, axis: _Axis) -> Value:
        """Where each element of the result lies in the input."""
        index = p.cast(p.iota(axis.scale.builder, axis.resized), FLOAT32)
        centers, gaps = (index + 0.5) / axis.scale, maximum(axis.resized - 1, 1)
        several = p.apply("less", 1, index.builder.scalar(axis.resized, FLOAT32))
        match self.coordinate_transformation_mode:
            case "half_pixel":
                return centers - 0.5
            case "half_pixel_symmetric":
                return (1 - axis.resized / (axis.scale * axis.size)) * 0.5 * axis.size + centers - 0.5
            case "pytorch_half_pixel":
                return p.apply("where", several, centers - 0.5, 0)
            case "tf_half_pixel_for_nn":
                return centers
            case "asymmetric":
                return index / axis.scale
            case "align_corners":
                return index * (axis.size - 1) / gaps
            case "tf_crop_and_resize" if axis.crop:
                start, end = axis.crop
                spread = start * (axis.size - 1) + index * (end - start) * (axis.size - 1) / gaps
                return p.apply("where", several, spread, (start + end) * 0.5 * (axis.size - 1))
        raise InvalidArgument(f"there is no coordinate_transformation_mode {self.coordinate_transformation_mode!r}")

    def nearest(self, x: Value, position: int, axis: _Axis) -> Value:
        transformation, rounding = self.coordinate_transformation_mode, self.nearest_mode
        repeats = (transformation == "asymmetric" and rounding in ("floor", "upsample")) or (
            transformation in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
        )
        if repeats and axis.whole_factor:
            return repeat(x, position, axis.whole_factor)
        place = self.places(axis)
        match rounding:
            case "floor" | "ceil":
                place = p.apply(rounding, place)
            case "round_prefer_floor":
                place = p.apply("ceil", place - 0.5)
            case "round_prefer_ceil":
                place = p.apply("floor", place + 0.5)
            case "upsample":  # onnxruntime's rule for the opsets that name none.
                place = p.apply(
                    "where", p.apply("less", axis.scale, 1), p.apply("ceil", place), p.apply("floor", place)
                )
            case _:
                raise InvalidArgument(f"there is no nearest_mode {rounding!r}")
        return p.gather(x, [pixel_index(place, axis.size)], position)

    def filter(self, x: Value, position: int, axis: _Axis) -> Value:
        radius = 2 if self.mode == "cubic" else 1
        reach: Size = radius
        if self.antialias:  # The filter widens by 1 / scale, and no scale is below (resized - 1/2) / size.
            reach = maximum(ceil_divide(2 * radius * axis.size, maximum(2 * axis.resized - 1, 1)), radius)
        place = p.reshape(self.places(axis), (axis.resized, 1))
        pixels = p.apply("floor", place) + p.cast(p.iota(x.builder, 2 * reach) + (1 - reach), FLOAT32)
        distance = p.apply("abs", pixels - place)
        if self.antialias:
            distance = distance * p.apply("minimum", axis.scale, 1)
        weights = cubic_weight(distance, self.cubic_coeff_a) if radius == 2 else p.apply("maximum", 1 - distance, 0)
        if self.exclude_outside:
            weights = p.apply("where", is_within(pixels, 0, axis.size - 1), weights, 0)
        if self.exclude_outside or self.antialias:
            total = p.reduce("add", weights, [1])
            weights = weights / p.apply("where", p.apply("equal", total, 0), 1, total)
        return _weigh(x, position, pixel_index(pixels, axis.size), p.cast(weights, x.dtype))

    def apply(self, x: Value, axes: dict[int, _Axis]) -> Value:
        if self.mode not in ("nearest", "linear", "bilinear", "cubic"):
            raise InvalidArgument(f"mode is nearest, linear or cubic, not {self.mode!r}")
        result = x if self.mode == "nearest" or not axes else as_real(x)
        for position, axis in axes.items():
            result = (self.nearest if self.mode == "nearest" else self.filter)(result, position, axis)
        for position, axis in axes.items():
            if axis.crop:
                inside = along(is_within(self.places(axis), 0, axis.size - 1), position, x.rank)
                result = p.apply("where", inside, result, self.extrapolation_value)
        if result.dtype != x.dtype and not is_float(x.dtype):
            low, high = (reduction_identity(function, x.dtype) for function in ("maximum", "minimum"))
            result = clamp(p.apply("rint", result), low, high)
        return p.cast(result, x.dtype)


def _weigh(x: Value, position: int, indices: Value, weights: Value) -> Value:
    """Weighted sums along an axis, by tables of [resized, taps]."""
    resized, taps = weights.shape
    if isinstance(taps, int) and taps <= _MOST_UNROLLED_TAPS:
        pixels = (p.gather(x, [along(p.narrow(indices, 1, tap, 1), 0, 1)], position) for tap in range(taps))
        return reduce(
            add, (each * along(p.narrow(weights, 1, tap, 1), position, x.rank) for tap, each in enumerate(pixels))
        )
    weights = p.reshape(weights, p.with_size((1,) * x.rank, position, resized, taps))
    sums = p.reduce("add", p.gather(x, [indices], position) * weights, [position + 1])
    return p.reshape(sums, p.with_size(x.shape, position, resized))


def _entries(vector: Value, count: int) -> list[Value]:
    if not guards.equal(vector.size, count):
        raise InvalidArgument(f"{guards.hint(vector.size)} scales or bounds are given where {count} are needed")
    return [p.reshape(p.narrow(p.cast(vector, FLOAT32), 0, entry, 1), ()) for entry in range(count)]


def _scaled(context: Context, sizes: Sequence[Size], scales: Value) -> list[_Axis]:
    """Sizes stay arithmetic where that is exact. Otherwise they are computed in float32, and read back."""
    factors = _entries(scales, len(sizes))
    if scales.key:
        ratios = [Fraction(float(each)) for each in context.array(scales)]
        if min(ratios) <= 0:
            raise InvalidArgument(f"scales must be positive, not {list(map(float, ratios))}")
        if all(max(ratio.as_integer_ratio()) <= _LARGEST_EXACT_TERM for ratio in ratios):
            resized = [size * ratio.numerator // ratio.denominator for size, ratio in zip(sizes, ratios, strict=True)]
            return list(map(_Axis, sizes, resized, factors))
    scaled = p.cast(p.cast(context.builder.sizes(sizes), FLOAT32) * scales, INT64)
    changes = p.cast(p.apply("not", p.apply("equal", scales, 1)), INT64)
    answers = context.sizes(p.concat([scaled, changes], 0))
    return [
        _Axis(size, size, context.builder.constant(1, FLOAT32)) if changed == 0 else _Axis(size, resized, factor)
        for size, factor, resized, changed in zip(sizes, factors, answers, answers[len(sizes) :], strict=False)
    ]


def _fitted(context: Context, sizes: Sequence[Size], wanted: Sequence[Size], policy: str) -> list[_Axis]:
    if len(wanted) != len(sizes) or policy not in ("stretch", "not_larger", "not_smaller"):
        raise InvalidArgument(f"cannot fit {guards.hints(sizes)} to {guards.hints(wanted)} by the policy {policy!r}")

    def ratio(new: Size, old: Size) -> Value:
        if isinstance(whole := new // maximum(old, 1), int) and new == old * whole:
            return context.builder.constant(whole, FLOAT32)
        return context.builder.scalar(new, FLOAT32) / old

    if policy == "stretch":
        wanted = [old if guards.equal(new, old) else new for new, old in zip(wanted, sizes, strict=True)]
        return [_Axis(old, new, ratio(new, old)) for new, old in zip(wanted, sizes, strict=True)]
    new, old = wanted[0], sizes[0]
    for other_new, other_old in zip(wanted[1:], sizes[1:], strict=True):
        if guards.less(other_new * old, new * other_old) == (policy == "not_larger"):
            new, old = other_new, other_old
    return [_Axis(size, (2 * size * new + old) // (2 * old), ratio(new, old)) for size in sizes]


def _resize(x: Value, positions: Sequence[int], axes: Sequence[_Axis], method: _Method) -> Value:
    changed = {
        position: axis for position, axis in zip(positions, axes, strict=True) if axis.crop or axis.whole_factor != 1
    }
    if x.rank < 4 or not changed or min(changed) < 2:
        return method.apply(x, changed)
    return channels_first(method.apply(channels_last(x), {position - 1: axis for position, axis in changed.items()}))


@operator("Resize", since=11)
def resize(
    context: Context,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Value:
    method = _Method(**attributes)
    positions = [p.normalize_axis(axis, x.rank) for axis in axes or range(x.rank)]
    old = [x.shape[position] for position in positions]
    if sizes and sizes.size != 0:
        plan = _fitted(context, old, context.sizes(sizes), keep_aspect_ratio_policy)
    elif scales and scales.size != 0:
        plan = _scaled(context, old, scales)
    else:
        raise InvalidArgument("either scales or sizes must be given")
    if method.coordinate_transformation_mode == "tf_crop_and_resize":
        if roi is None:
            raise InvalidArgument("tf_crop_and_resize needs the input roi")
        bounds = _entries(roi, 2 * len(plan))
        plan = [replace(axis, crop=(bounds[number], bounds[len(plan) + number])) for number, axis in enumerate(plan)]
    return _resize(x, positions, plan, method)


@operator("Resize", since=10)
@operator("Upsample", since=7)
def upsample(
    context: Context, x: Value, factors: Value | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Value:
    plan = _scaled(context, x.shape, factors or context.builder.constant(scales, FLOAT32))
    return _resize(x, range(x.rank), plan, _Method(mode, "asymmetric", "upsample"))
