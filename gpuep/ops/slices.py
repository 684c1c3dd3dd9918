"""Operators that keep a part of a tensor."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from gpuep.errors import InvalidArgument
from gpuep.ir import guards
from gpuep.ir import primitives as p
from gpuep.ir.graph import Value
from gpuep.ir.sizes import Size, ceil_divide, total
from gpuep.ops.generators import positions
from gpuep.ops.registry import Context, operator


def _bound(position: Size, size: Size, low: Size, high: Size) -> Size:
    # Guards, not min and max: a slice nearly always stays on one side, and plain sizes let its users fuse.
    position = position + size if guards.less(position, 0) else position
    return low if guards.less(position, low) else high if guards.less(high, position) else position


def slice_axis(x: Value, axis: int, start: Size, end: Size, step: int = 1) -> Value:
    """Negative positions count from the end, and those outside are clamped."""
    size = x.shape[p.normalize_axis(axis, x.rank)]
    if step == 0:
        raise InvalidArgument("a step must not be 0")
    if size == 0:
        return x
    if step > 0:
        start = _bound(start, size, 0, size)
        span = _bound(end, size, 0, size) - start
    else:
        start = _bound(start, size, 0, size - 1)
        span = start - _bound(end, size, -1, size - 1)
    if not guards.less(0, span):
        return p.narrow(x, axis, 0, 0)
    if abs(step) >= 2**31 and not guards.less(abs(step), span):  # Such a step would overflow a kernel's indices.
        return p.narrow(x, axis, start, 1)
    return p.narrow(x, axis, start, ceil_divide(span, abs(step)), step)


def reverse_axis(x: Value, axis: int) -> Value:
    size = x.shape[p.normalize_axis(axis, x.rank)]
    return p.narrow(x, axis, size - 1, size, -1)


def _slice(
    x: Value, starts: Sequence[Size], ends: Sequence[Size], axes: Sequence[int] | None, steps: Sequence[int] | None
) -> Value:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(steps) == len({p.normalize_axis(axis, x.rank) for axis in axes}):
        raise InvalidArgument("starts, ends and steps must each have one entry for every distinct axis")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = slice_axis(x, axis, start, end, step)
    return x


@operator("Slice")
def slice_by_attributes(
    context: Context, x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Value:
    return _slice(x, starts, ends, axes, None)


@operator("Slice", since=10)
def slice_by_inputs(
    context: Context, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    exact = [context.integers(each) if each else None for each in (axes, steps)]
    return _slice(x, context.sizes(starts), context.sizes(ends), *exact)


@operator("Split")
def split(
    context: Context,
    x: Value,
    lengths: Value | None = None,
    *,
    axis: int = 0,
    split: Sequence[Size] = (),
    num_outputs: int | None = None,
) -> list[Value]:
    size, count = x.shape[p.normalize_axis(axis, x.rank)], len(context.node.outputs)
    sizes = context.sizes(lengths) if lengths else split
    if not sizes:
        part = ceil_divide(size, count)
        sizes = [*[part] * (count - 1), size - part * (count - 1) if num_outputs else part]
    if len(sizes) != count or num_outputs not in (None, count) or not guards.equal(total(sizes), size):
        raise InvalidArgument(f"cannot split {guards.hint(size)} elements into {count} parts of {guards.hints(sizes)}")
    starts: Iterable[Size] = accumulate(sizes, lambda start, length: start + length, initial=0)
    return [p.narrow(x, axis, start, length) for start, length in zip(starts, sizes, strict=False)]


@operator("Trilu")
def triangle(context: Context, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = positions(x, -1) - positions(x, -2)
    offset = p.reshape(k, ()) if k else 0
    kept = p.apply("less_equal", offset, diagonal) if upper else p.apply("less_equal", diagonal, offset)
    return p.apply("where", kept, x, 0)
