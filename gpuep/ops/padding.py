"""Operators that grow or crop a tensor at its edges."""

from collections.abc import Callable, Sequence

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.dtypes import BOOL, INT32
from gpuep.ir.graph import Value
from gpuep.ir.simplify import uniform_content
from gpuep.ir.sizes import Size, maximum
from gpuep.ops.elementwise import clamp, floor_remainder
from gpuep.ops.registry import Context, choose, operator


def _reflect(index: Value, size: Size) -> Value:
    period = maximum(2 * size - 2, 1)
    index = p.apply("remainder", p.apply("abs", index), period)
    return p.apply("minimum", index, period - index)


# For each mode that copies elements: where an index outside an axis of some size reads.
_SOURCES: dict[str, Callable[[Value, Size], Value] | None] = {
    "constant": None,
    "edge": lambda index, size: clamp(index, 0, size - 1),
    "reflect": _reflect,
    "wrap": lambda index, size: floor_remainder(index, index.builder.sizes(size)),
}


def _spread(x: Value, axes: Sequence[int], amounts: Sequence[Size]) -> list[Size]:
    by_axis = {p.normalize_axis(axis, x.rank): amount for axis, amount in zip(axes, amounts, strict=True)}
    return [by_axis.get(axis, 0) for axis in range(x.rank)]


def _pad(x: Value, pads: Sequence[Size], axes: Sequence[int], mode: str, fill: Value | float) -> Value:
    if len(pads) != 2 * len(axes):
        raise InvalidArgument(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    before, after = _spread(x, axes, pads[: len(axes)]), _spread(x, axes, pads[len(axes) :])
    if (source := choose("mode", mode, _SOURCES)) is None:
        if not isinstance(fill, Value):
            return p.pad(x, before, after, fill)
        if (content := uniform_content(fill)) is not None:
            return p.pad(x, before, after, content)
        inside = p.pad(p.full(x.builder, x.shape, True, BOOL), before, after)
        return p.apply("where", inside, p.pad(x, before, after), p.reshape(fill, ()))
    for axis, amounts in enumerate(zip(before, after, strict=True)):
        low, high = (0 if guards.less(amount, 0) else amount for amount in amounts)
        kept = x.shape[axis] + amounts[0] - low + amounts[1] - high
        x = p.narrow(x, axis, low - amounts[0], kept)
        if low != 0 or high != 0:
            places = source(p.iota(x.builder, low + kept + high) - low, kept)
            x = p.gather(x, [p.cast(places, INT32) if guards.less(kept, 2**31) else places], axis)
    return x


@operator("Pad")
def pad_by_attributes(
    context: Context, x: Value, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Value:
    return _pad(x, pads, range(x.rank), mode, value)


@operator("Pad", since=11)
def pad_by_inputs(
    context: Context,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    chosen = context.integers(axes) if axes else range(x.rank)
    return _pad(x, context.sizes(pads), chosen, mode, fill if fill and fill.size != 0 else 0)


@operator("CenterCropPad")
def center_crop_pad(context: Context, x: Value, shape: Value, *, axes: Sequence[int] | None = None) -> Value:
    axes = range(x.rank) if axes is None else axes
    growth = [size - x.shape[axis] for axis, size in zip(axes, context.sizes(shape), strict=True)]
    # Whether it is added or taken, the odd element is at the end.
    before = [-(-amount // 2) if guards.less(amount, 0) else amount // 2 for amount in growth]
    after = [amount - first for amount, first in zip(growth, before, strict=True)]
    return _pad(x, [*before, *after], axes, "constant", 0)
